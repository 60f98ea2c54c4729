"""Requantization multipliers, derived from scales as runtimes derive them before they run."""

from typing import Literal

import numpy as np

from ..tensors.dtypes import Array
from ..tensors.errors import TensoropError
from ..tensors.quant import Quant

Requantization = Literal["double", "double_up", "single", "float"]


@np.errstate(all="ignore")
def real_multipliers(x: Quant, weights: Quant, out: Quant, precision: str) -> Array:
    """x's scale * the weights' / the output's in float32 or float64: one, or one a channel."""
    x_scale, weight_scales, out_scale = (q.scales().astype(precision) for q in (x, weights, out))
    multipliers = np.asarray(x_scale * weight_scales / out_scale)
    if not np.isfinite(multipliers.astype(np.float32)).all():
        raise TensoropError("the scales of x, weights and out give a multiplier beyond float32")
    return multipliers


def split_multipliers(multipliers: Array) -> tuple[Array, Array]:
    """Significands M below 2^31 and right shifts s, with multiplier = M / 2^(31 + s)."""
    fraction, exponent = np.frexp(multipliers.astype(np.float64))
    significands = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
    carry = significands >> 31
    return np.asarray(significands >> carry), np.asarray(-exponent - carry)
