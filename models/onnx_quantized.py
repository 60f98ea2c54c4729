"""ONNX's quantized operators, and onnxruntime's, in terms of ours."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..tensors.dtypes import FLOAT64, INT32, UINT8, DType
from ..tensors.errors import TensoropError
from ..tensors.formats.checkpoints import matmul_nbits
from ..tensors.quant import Quant, parse_quant
from ..tensors.tensor import Tensor
from .graph import Lowering, Node, padded
from .onnx_operators import OPERATORS, dtype_of, window
from .steps import Step, step

_BY_TYPE = ("rounding", "to")  # parameters that binding fills in


def _affine(scale: Tensor | None, zero_point: Tensor | None, axis: int = 0) -> Quant:
    zero_points = zero_point.values() if zero_point else np.zeros(1, int)
    scales = scale.values() if scale else np.ones(zero_points.size)
    return parse_quant({"scale": scales, "zero_point": zero_points, "axis": axis})


def _is_affine(node: Node, codes: DType, scale: Tensor) -> bool:
    """Whether the scales can be the codes' own quantization, which dequantized dumps need."""
    return (
        codes.is_integer
        and not node.attributes.get("block_size")
        and (scale.values() > 0).all().item()
    )


def _scale_operands(node: Node, x: Tensor, *parts: Tensor | None) -> list[Tensor | None]:
    """Those along one axis get x's rank."""
    shape = [1] * x.data.ndim
    if any(part and part.data.size > 1 for part in parts):
        shape[node.attributes.get("axis", 1)] = -1
    return [y.reshaped(tuple(shape)) if y and y.data.ndim < 2 else y for y in parts]


def _quantize(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Step:
    code, block = node.attributes.get("output_dtype"), node.attributes.get("block_size") or None
    to = dtype_of(code) if code else UINT8
    if zero_point:
        to = zero_point.dtype
    if not _is_affine(node, to, scale):
        return step("quantize", x, *_scale_operands(node, x, scale, zero_point), to=to, block=block)
    quant = _affine(scale, zero_point, node.attributes.get("axis", 1))
    return step("quantize", x, quant=quant, to=to, rounding="half_even")


def _dequantize(node: Node, x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Step:
    code, block = node.attributes.get("output_dtype"), node.attributes.get("block_size") or None
    to = dtype_of(code) if code else scale.dtype
    if not _is_affine(node, x.dtype, scale):
        operands = _scale_operands(node, x, scale, zero_point)
        return step("dequantize", x, *operands, to=to, block=block)
    quant = _affine(scale, zero_point, node.attributes.get("axis", 1))
    return step("dequantize", x.with_quant(quant), to=to)


def _matmul_nbits(node: Node, *inputs: Tensor | None) -> Step:
    x, packed, scales, zero_points, groups, bias = padded(inputs, 6)
    if groups:
        raise TensoropError("its channels are reordered")
    attributes = node.attributes
    sizes = attributes["K"], attributes["N"], attributes.get("bits", 4), attributes["block_size"]
    weights = matmul_nbits(packed, scales, zero_points, *sizes)
    is_coarse = attributes.get("accuracy_level") == 4
    return step("fully_connected", x, weights, bias, quantize_x="int8" if is_coarse else None)


def _product(node: Node, x: Tensor, weights: Tensor, *bias: Any, **params: Any) -> Step:
    if "Conv" in node.op:
        return window("conv", node, x, weights, *bias, **params)
    return step("matmul", x, weights, **params)


def _integer_product(node: Node, x: Tensor, weights: Tensor, *zero_points: Any) -> Step:
    ours, theirs = padded(zero_points, 2)
    weights = weights.with_quant(_affine(None, theirs, 0 if "Conv" in node.op else -1))
    return _product(node, x.with_quant(_affine(None, ours)), weights, to=INT32)


def _linear_product(node: Node, *inputs: Tensor) -> Step:
    x, x_scale, x_zero, weights, w_scale, w_zero, scale, zero_point, *bias = inputs
    x = x.with_quant(_affine(x_scale, x_zero))
    weights = weights.with_quant(_affine(w_scale, w_zero, 0 if "Conv" in node.op else -1))
    has_profiles = "Conv" not in node.op or x.data.ndim == 4
    params = {} if has_profiles else {"rounding": "float"}
    return _product(node, x, weights, *bias, quant=_affine(scale, zero_point), **params)


def _linear_gemm(node: Node, *inputs: Any) -> Step:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero_point = padded(inputs, 9)
    if not scale or node.attributes.get("transA") or node.attributes.get("alpha", 1) != 1:
        raise TensoropError("it has a float output, an alpha or a transposed A")
    weights = b if node.attributes.get("transB") else replace(b, data=b.data.T)
    factors = a.with_quant(_affine(a_scale, a_zero)), weights.with_quant(_affine(b_scale, b_zero))
    return step("fully_connected", *factors, bias, quant=_affine(scale, zero_point))


def _linear_binary(op: str, node: Node, *inputs: Tensor) -> Step:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = padded(inputs, 8)
    a, b = a.with_quant(_affine(a_scale, a_zero)), b.with_quant(_affine(b_scale, b_zero))
    return step(op, a, b, quant=_affine(scale, zero_point))


def _linear_unary(lower: Lowering, node: Node, x: Tensor, *numbers: Tensor) -> Step:
    """The float operator's lowering gives the job, which is then bound to codes."""
    if node.attributes.get("channels_last"):
        raise TensoropError("its channels are last")
    attributes = {n: value for n, value in node.attributes.items() if n != "channels_last"}
    found = lower(node._replace(attributes=attributes), Tensor(x.real_values(), FLOAT64))
    real = found[0] if isinstance(found, list) else found
    assert isinstance(real, Step)
    x_scale, x_zero, scale, zero_point = padded(numbers, 4)
    codes = x.reshaped(real.job.inputs[0].shape).with_quant(_affine(x_scale, x_zero))
    quant = _affine(scale, zero_point)
    params = {n: value for n, value in real.job.params.to_json().items() if n not in _BY_TYPE}
    return step(real.job.op.name, codes, quant=quant, **params).reshaped(real.shape)


QUANTIZED: dict[str, Lowering] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), _integer_product),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), _linear_product),
    "com.microsoft.QGemm": _linear_gemm,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    **{f"com.microsoft.QLinear{op}": partial(_linear_binary, op.lower()) for op in ("Add", "Mul")},
    **{
        f"com.microsoft.QLinear{name}": partial(_linear_unary, OPERATORS[name])
        for name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
}
