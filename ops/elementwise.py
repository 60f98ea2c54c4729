"""What all elementwise operators share: broadcasting, widening, quantization, one rounding."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from ..tensors.dtypes import Array, DType
from ..tensors.errors import TensoropError
from ..tensors.quant import Quant
from ..tensors.rounding import Rounding, encode
from ..tensors.tensor import Shape, Spec
from .codes import dequantized, quantized
from .declaration import Function, Inputs, Job, operator
from .kernel.expr import Expr
from .kernel.launches import Launch, Map
from .kernel.quantized import read, stored
from .kernel.views import View
from .parameters import Params

CodeRounding = Annotated[Rounding | None, "How quantized results round (default half_away)."]


def elementwise(
    types: tuple[DType, ...],
    formula: Callable[..., Expr],
    settle: Callable[[Params, Spec], None] = lambda params, out: None,
    **traits: Any,
) -> Callable[[Function], Function]:
    """Declare a function of numpy arrays, and `formula(params, *operands)` for the kernels.

    The function sees floats as float64, integers as they are, and quantized operands as real
    values in float32. The formula sees the same, but with floats in their compute type.
    `settle` checks and completes the parameters once the output is known.
    """

    def rule(params: Params, out_quant: Quant | None, *inputs: Spec) -> Spec:
        out = Spec(common_type(*inputs), broadcast(*inputs), output_quant(out_quant, *inputs))
        if out.quant:
            params["rounding"] = params.rounding or "half_away"
        settle(params, out)
        return out

    def kernel(params: Params, out: View, *inputs: View) -> list[Launch]:
        value = formula(params, *map(read, inputs))
        return [Map(out, stored(value, out, params.get("rounding", "half_away")))]

    return operator(types, rule, kernel, _reference, elementwise=True, **traits)


def _reference(job: Job, inputs: Inputs) -> Array:
    result: Array = job.call_declared([dequantized(x) if x.quant else x.values() for x in inputs])
    if job.out.quant:
        return quantized(result, job.out, job.params.rounding)
    return encode(result, job.out.dtype) if job.out.dtype.is_float else result


def common_type(*inputs: Spec) -> DType:
    if any(spec.dtype is not inputs[0].dtype for spec in inputs):
        types = " and ".join(spec.dtype.name for spec in inputs)
        raise TensoropError(f"the operands' types differ ({types}); convert one with cast")
    return inputs[0].dtype


def broadcast(*inputs: Spec) -> Shape:
    try:
        return np.broadcast_shapes(*(spec.shape for spec in inputs))
    except ValueError:
        shapes = " and ".join(str(list(spec.shape)) for spec in inputs)
        raise TensoropError(f"shapes {shapes} do not broadcast") from None


def output_quant(out_quant: Quant | None, *inputs: Spec) -> Quant | None:
    """The output's quantization: as given, or else the inputs' if they agree on one."""
    quants = {spec.quant for spec in inputs}
    if quants == {None}:
        return None
    if None in quants:
        raise TensoropError("either every operand is quantized or none is")
    if out_quant:
        return out_quant
    quant = quants.pop()
    if quants or (quant and quant.axis is not None and len({x.shape for x in inputs}) > 1):
        raise TensoropError("the operands' quantizations differ, so out needs its own")
    return quant
