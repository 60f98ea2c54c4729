"""Operators that move elements without changing them. Quantization carries over."""

from typing import Annotated

import numpy as np

from ...tensors.dtypes import ALL, Array
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant
from ...tensors.tensor import Shape, Spec, Tensor
from ..declaration import operator
from ..kernel.launches import Launch, copy
from ..kernel.views import View
from ..parameters import Integers, Params


def _tile_axes(shape: Shape, multiples: Shape) -> list[tuple[int, int]]:
    """(multiple, size) for each output axis, with the shorter list extended by leading ones."""
    rank = max(len(shape), len(multiples))
    return list(
        zip(*(((1,) * rank + sizes)[len(sizes) :] for sizes in (multiples, shape)), strict=True)
    )


def _tile_rule(params: Params, out_quant: Quant | None, x: Spec) -> Spec:
    if any(multiple < 1 for multiple in params.multiples):
        raise TensoropError(f"every multiple must be at least 1, not {list(params.multiples)}")
    axes = _tile_axes(x.shape, params.multiples)
    quant = x.quant
    if quant and quant.axis is not None:
        axis = quant.axis % len(x.shape) + len(axes) - len(x.shape)
        repeats = axes[axis][0]
        zero_point = quant.zero_point * (repeats if len(quant.zero_point) > 1 else 1)
        quant = Quant(quant.scale * repeats, zero_point, axis)
    return Spec(x.dtype, tuple(multiple * size for multiple, size in axes), quant)


def _tile_kernel(params: Params, out: View, x: View) -> list[Launch]:
    axes = _tile_axes(x.shape, params.multiples)
    out = out.reshape(*(length for axis in axes for length in axis))
    return [copy(out, x.reshape(*(length for _, size in axes for length in (1, size))))]


@operator(ALL, _tile_rule, _tile_kernel, quantized=True)
def tile(
    x: Tensor, *, multiples: Annotated[Integers, "Copies along each axis, in numpy's order."]
) -> Array:
    """x repeated along each axis, as numpy.tile does it.

    Multiples line up with the last axes; whichever list is shorter gains leading ones.
    """
    return np.tile(x.data, multiples)
