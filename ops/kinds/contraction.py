"""What convolutions and matrix products share: their types, and all that follows the sum."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np

from ...tensors.dtypes import (
    BFLOAT16,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    signed,
)
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant, parse_quant
from ...tensors.tensor import Shape, Spec, Tensor
from ..accuracy import Products
from ..declaration import Function, Inputs, Job, Roles, operator
from ..drafts import Draft
from ..kernel.expr import Expr, load, scalar, table, where
from ..kernel.launches import Convolve, Factor, Launch, Window
from ..kernel.numerics import add_saturating, compute_type, convert, saturate, widen
from ..kernel.quantized import fixed_point_product, requantize
from ..kernel.views import View
from ..multipliers import Requantization, in_whole_eights, real_multipliers
from ..parameters import OpenParams, Params, Type
from ..reference.products import evaluate
from .elementwise import common_type, result_type

_ROUNDING = "Quantized only: how the sum is scaled (default double, or reduced for int16)."
ProductRounding = Annotated[Requantization | None, _ROUNDING]
ConvolutionRounding = Annotated[Literal[Requantization, "double_up_8"] | None, _ROUNDING]
MultiplierType = Annotated[
    Literal["float32", "float64"] | None,
    "Quantized only: the type in which the scales are combined (default float32).",
]
ProductType = Annotated[
    Type | None,
    "The output's type: float32 for 16-bit floats; float16, bfloat16 or float32 for float8 or "
    "scaled factors; int32 for the raw accumulator of 8-bit integers, and int64 for that of int16.",
]

SUMMED = Products("what a sum of K products loses in any usual order, and half an ulp")


def contraction(
    rule: Callable[..., Spec],
    kernel: Callable[..., Sequence[Launch]] | None,
    roles: Roles,
    check: Callable[[Job, Inputs], None] = lambda job, inputs: None,
    more_types: tuple[DType, ...] = (),
    **traits: Any,
) -> Callable[[Function], Function]:
    """Declare a function that lays its operands out as the `Terms` of a sum of products."""

    def check_all(job: Job, inputs: Inputs) -> None:
        check(job, inputs)
        slot = job.slot(roles.bias)
        if slot and inputs[slot].dtype is INT64 and (np.abs(centred(inputs[slot])) > 2**47).any():
            raise TensoropError(f"{job.op.name}: an int64 bias must lie within 2^47 of zero")

    types = (*FLOATS, *FLOAT8S, UINT8, INT8, INT16, *more_types)
    return operator(
        types,
        rule,
        kernel,
        _reference,
        roles=roles,
        quantized=True,
        clamps=True,
        check=check_all,
        accuracy=SUMMED,
        terms=Job.call_declared,
        **traits,
    )


def _reference(job: Job, inputs: Inputs) -> Array:
    return evaluate(job, job.call_declared(inputs))


def centred(x: Tensor) -> Array:
    """Floats as they are and codes less their zero point, in float64."""
    values = np.asarray(x.values(), np.float64)
    return np.asarray(values - x.quant.zero_points(values.ndim)) if x.quant else values


def product_spec(
    params: OpenParams,
    out_quant: Quant | None,
    shape: Shape,
    channels: int,
    channel_axis: int,
    x: Spec,
    weights: Spec,
    bias: Spec | None,
) -> Spec:
    """The output of a product. `channel_axis` is the weights' axis of output channels."""
    operands = [x, weights, bias] if bias else [x, weights]
    if bias and bias.shape != (channels,):
        raise TensoropError(f"bias must have shape [{channels}], not {list(bias.shape)}")
    fixed = [
        spec.quant for spec in operands if spec.quant and spec.quant.fractional_bits is not None
    ]
    if x.dtype.is_float:
        out = Spec(_float_type(params, x, weights, bias), shape)
    elif fixed:
        out = Spec(common_type(*operands), shape, out_quant or x.quant)
        if out.dtype.kind != "int" or {x.quant, weights.quant, out.quant, *fixed} != {fixed[0]}:
            raise TensoropError("fixed point is int8 or int16, with one fractional_bits throughout")
        if bias and bias.quant not in (None, x.quant):
            raise TensoropError(f"a fixed-point bias is {x.quant} too, not {bias.quant}")
    else:
        out = _affine_spec(params, out_quant, shape, channel_axis, x, weights, bias)
    if params.to not in (None, out.dtype):
        raise TensoropError(f"to cannot be {params.to} here: the output is {out.dtype}")
    if fixed or not out.quant:
        params.update(rounding=None, multiplier_dtype=None)
    return out


def _float_type(params: Params, x: Spec, weights: Spec, bias: Spec | None) -> DType:
    dtype: DType
    if any(spec and spec.quant for spec in (x, weights, bias)):
        raise TensoropError("a float product takes no scales here; dequantize its operands first")
    if x.dtype in FLOAT8S and weights.dtype in FLOAT8S:
        if params.to not in (FLOAT16, BFLOAT16, FLOAT32):
            raise TensoropError("float8 factors need to=float16, bfloat16 or float32")
        dtype = params.to
    else:
        dtype = result_type(common_type(x, weights), params.to)
    if bias and bias.dtype is not dtype:
        common_type(x, weights, bias)
    return dtype


def _affine_spec(
    params: OpenParams,
    out_quant: Quant | None,
    shape: Shape,
    channel_axis: int,
    x: Spec,
    weights: Spec,
    bias: Spec | None,
) -> Spec:
    is_wide = (x.dtype, weights.dtype) == (INT16, INT8)
    if not is_wide and {x.dtype, weights.dtype} - {INT8, UINT8}:
        raise TensoropError(
            f"the types are {x.dtype} and {weights.dtype}: quantized operands are int8 or uint8, "
            "or int16 with int8 weights; int16 weights need fixed point, such as q8"
        )
    if is_wide and weights.quant and any(weights.quant.zero_point):
        raise TensoropError("the weights of an int16 product have no zero point")
    accumulator = INT64 if is_wide else INT32
    if bias and (bias.dtype is not accumulator or (bias.quant and any(bias.quant.zero_point))):
        raise TensoropError(
            f"a product of {x.dtype} takes an {accumulator} bias with no zero point, not {bias}"
        )
    for name, quant in (("x", x.quant), ("out", out_quant)):
        if quant and quant.axis is not None:
            raise TensoropError(f"{name} takes one scale, not {quant}")
    rank = len(weights.shape)
    if weights.quant and weights.quant.axis not in (None, channel_axis, channel_axis - rank):
        raise TensoropError(f"per-channel scales must run along the weights' axis {channel_axis}")
    if params.to is accumulator:
        return Spec(accumulator, shape)
    if not (x.quant and weights.quant and out_quant) or out_quant.fractional_bits is not None:
        raise TensoropError(
            "integer operands need a scale for both factors and for out (--quant NAME=SCALE,ZERO), "
            f"or to={accumulator} for the raw accumulator"
        )
    rounding = params.rounding or ("reduced" if is_wide else "double")
    if is_wide and rounding not in ("reduced", "float", "float64"):
        raise TensoropError(f"an int16 product rounds as reduced, float or float64, not {rounding}")
    params.update(rounding=rounding, multiplier_dtype=params.multiplier_dtype or "float32")
    real_multipliers(x.quant, weights.quant, out_quant, params.multiplier_dtype)
    return Spec(x.dtype, shape, out_quant)


def convolve(
    params: Params, out: View, x: View, weights: View, bias: View | None, window: Window
) -> Convolve:
    """The launch for views laid out as `Convolve` wants them. `bias` is dense, one a channel."""
    channels = weights.shape[-4]
    addend = load(bias.reshape(bias.size // max(channels, 1), 1, channels, 1, 1)) if bias else None
    if x.dtype.is_float:
        return Convolve(
            out,
            Factor(x),
            Factor(weights),
            window,
            compute_type(x.dtype),
            lambda total: convert(total if addend is None else total + widen(addend), out.dtype),
        )
    if x.quant and x.quant.fractional_bits is not None:
        wide = signed(2 * x.dtype.size)
        x_factor, weight_factor, step = fixed_point_product(x, weights, x.quant.fractional_bits)

        def narrowed(total: Expr) -> Expr:
            total = total if addend is None else add_saturating(total, addend.to(wide))
            return saturate(total, out.dtype)

        return Convolve(out, x_factor, weight_factor, window, wide, narrowed, step)

    def factor(view: View) -> Factor:
        zero_points = view.quant.zero_points() if view.quant else np.array(0)
        shaped = zero_points.reshape(-1, channels, 1, 1, 1) if zero_points.ndim else zero_points
        return Factor(view, table(shaped, INT16) if zero_points.any() else None)

    def requantized(total: Expr) -> Expr:
        total = total if addend is None else total + addend
        if not (x.quant and weights.quant and out.quant):
            return total
        multipliers = real_multipliers(x.quant, weights.quant, out.quant, params.multiplier_dtype)
        if multipliers.ndim:
            multipliers = multipliers.reshape(-1, 1, channels, 1, 1)
        if params.rounding != "double_up_8":
            return requantize(total, multipliers, out, params.rounding)
        upward = in_whole_eights(weights.shape[0] * channels).reshape(-1, 1, channels, 1, 1)
        code = requantize(total, multipliers, out, "double_up")
        if upward.all():
            return code
        return where(table(upward, INT32) > 0, code, requantize(total, multipliers, out, "double"))

    if x.dtype is INT16:  # float64 holds every such sum exactly, and has the fast kernels
        zero_point = scalar(x.quant.zero_point[0] if x.quant else 0, FLOAT64)
        return Convolve(
            out,
            Factor(x, element=lambda code: code.to(FLOAT64) - zero_point),
            Factor(weights, element=lambda code: code.to(FLOAT64)),
            window,
            FLOAT64,
            lambda total: requantized(total.to(INT64)),
        )
    return Convolve(out, factor(x), factor(weights), window, INT32, requantized)


def sample_product(
    draft: Draft, x: Sequence[int], weights: Sequence[int], channel_axis: int, biases: int | None
) -> None:
    """Draw factors of these shapes, and a bias of so many elements."""
    dtype = draft.dtype
    if draft.coding == "affine":
        draft.add(x, quant=draft.quant())
        weight_type = INT8 if dtype is INT16 else draft.pick((dtype, INT8))
        channels = weights[channel_axis] if len(weights) > 1 else 0
        quant = draft.quant(weight_type, channels, channel_axis)
        if dtype is INT16:
            quant = replace(quant, zero_point=(0,))
        draft.add(weights, weight_type, quant)
        if "to" not in draft.params:
            scale = draft.pick((0.3, 4.0, 30.0, 0.001, 1e12))
            draft.out_quant = parse_quant({"scale": scale, "zero_point": 7})
            draft.vary("multiplier_dtype")
    elif draft.coding == "fixed":
        quant, special = parse_quant(f"q{draft.integer(0, dtype.bits - 1)}"), draft.flip()
        draft.add(x, quant=quant, special=special)
        draft.add(weights, quant=quant, special=special)
    else:
        draft.add(x)
        draft.add(weights)
        if dtype in FLOAT8S:
            draft.suggest(to=FLOAT32)
    if biases is None:
        return
    if draft.coding != "affine":
        draft.add([biases], draft.params.get("to"))
    elif dtype is INT16:
        bias = draft.rng.integers(-(2**33), 2**33, biases) >> draft.pick((0, 20))
        draft.inputs.append(Tensor(bias, INT64))
    else:
        draft.add([biases], INT32, special=True)
