"""Elementwise operators of two operands, with numpy's broadcasting."""

from typing import Annotated

import numpy as np

from ...tensors.dtypes import NUMBERS, Array
from ...tensors.errors import TensoropError
from ...tensors.rounding import Rounding
from ...tensors.tensor import Spec
from ..elementwise import CodeRounding, elementwise
from ..kernel.expr import Expr, where
from ..kernel.numerics import minimum
from ..parameters import Params


@elementwise(NUMBERS, lambda params, a, b: minimum(a, b), quantized=True)
def min_(a: Array, b: Array, *, rounding: CodeRounding = None) -> Array:
    """The smaller of a and b.

    NaN propagates from either side, and -0 is below +0.
    """
    if a.dtype.kind != "f":
        return np.asarray(np.minimum(a, b))
    return np.where((a == b) & np.signbit(a), a, np.where(a == b, b, np.minimum(a, b)))


def _settle_div(params: Params, out: Spec) -> None:
    if out.dtype.is_float and params.rounding:
        raise TensoropError("rounding is for integer and quantized operands; floats divide by IEEE")
    if out.dtype.is_integer and not out.quant:
        params["rounding"] = params.rounding or "toward_zero"
        if params.rounding not in ("toward_zero", "floor"):
            raise TensoropError(f"integers round toward_zero or floor, not {params.rounding}")


def _divide(params: Params, a: Expr, b: Expr) -> Expr:
    if a.dtype.is_float:
        return a / b
    if a.dtype.kind == "uint":
        return where(b.equals(0), 0, a / where(b.equals(0), 1, b))
    divisor = where(b.equals(0) | b.equals(-1) & a.equals(a.dtype.min), 1, b)
    quotient = a / divisor
    if params.rounding == "floor":
        quotient -= (~(quotient * divisor).equals(a) & ((a ^ divisor) < 0)).to(a.dtype)
    return where(b.equals(0), 0, quotient)


@elementwise(NUMBERS, _divide, _settle_div, quantized=True)
def div(
    a: Array,
    b: Array,
    *,
    rounding: Annotated[
        Rounding | None,
        "Integers: toward_zero (default) or floor. Quantized: any (default half_away).",
    ] = None,
) -> Array:
    """a / b.

    Floats follow IEEE 754. Between integers x / 0 is 0 and MIN / -1 is MIN. Between quantized
    operands x / 0 saturates and 0 / 0 gives the zero point.
    """
    if a.dtype.kind == "f":
        return np.asarray(a / b)
    floor, remainder = np.divmod(a, b)  # numpy defines both special cases as above
    if rounding == "floor":
        return np.asarray(floor)
    return np.asarray(floor + ((remainder != 0) & (floor < 0)))
