"""The reference for sums of products: `accumulate`, then `finish`.

Float results are the exact sum, correctly rounded, so they do not depend on the BLAS, the CPU or
the thread count.
"""

import math
from collections.abc import Callable

import numpy as np

from ...tensors.dtypes import FLOAT64, INT16, Array, DType, signed
from ...tensors.rounding import encode, round_to_float, saturate
from ...tensors.tensor import Spec
from ..declaration import Job
from ..multipliers import in_whole_eights, real_multipliers
from .codes import scaled
from .terms import BLOCK, Terms


def accumulate(terms: Terms, out: Spec) -> Array:
    """The sums, bias included, in float64: exact for integers, and for floats so near that
    rounding them to the output's type gives what rounding the exact sum would."""
    sums = np.empty(terms.shape)
    for box, weights, x, bias in terms.blocks():
        if out.quant and out.quant.fractional_bits is not None:
            block = _fixed_point_sums(weights, x, bias, out.dtype, out.quant.fractional_bits)
        elif out.dtype is FLOAT64:
            block = _ordered_sums(weights, x, bias)
        else:
            block = weights @ x + bias
            if out.dtype.is_float:
                _redo_doubtful(block, weights, x, bias, out.dtype)
        sums[box] = block.reshape(sums[box].shape)
    sums += 0.0  # a zero's sign would depend on the order
    return sums


def finish(job: Job, sums: Array) -> Array:
    """Sums in the layout of `Terms.shape`, as the output's elements."""
    return job.clamped(_unclamped(job, sums))


def _unclamped(job: Job, sums: Array) -> Array:
    out = job.out
    if out.dtype.is_float:
        return encode(sums, out.dtype)
    if out.quant and out.quant.fractional_bits is not None:
        return saturate(sums, out.dtype)
    totals = sums.astype(np.int64)
    if job.inputs[0].dtype is not INT16:
        totals = totals.astype(np.int32)
    if out.quant is None:
        return totals
    return saturate(requantized(job, totals), out.dtype)


def evaluate(
    job: Job,
    terms: Terms,
    accumulate: Callable[[Terms, Spec], Array] = accumulate,
    finish: Callable[[Job, Array], Array] = finish,
) -> Array:
    """Accumulate, then finish. A caller that models another kernel replaces either step."""
    return terms.arrange(finish(job, accumulate(terms, job.out)))


def requantized(job: Job, totals: Array) -> Array:
    """Integer totals as output codes that are not yet saturated."""
    multipliers = multipliers_for(job, totals)
    assert job.out.quant
    if job.params.rounding == "double_up_8":
        upward = in_whole_eights(math.prod(totals.shape[:2]))
        steps = np.where(
            upward.reshape(*totals.shape[:2], *[1] * (totals.ndim - 2)),
            scaled(totals, multipliers, "double_up"),
            scaled(totals, multipliers, "double"),
        )
    else:
        steps = scaled(totals, multipliers, job.params.rounding)
    return np.asarray(steps + job.out.quant.zero_points())


def multipliers_of(job: Job) -> Array:
    x, weights = (spec.quant for spec in job.inputs[:2])
    assert x and weights and job.out.quant
    return real_multipliers(x, weights, job.out.quant, job.params.multiplier_dtype)


def multipliers_for(job: Job, sums: Array) -> Array:
    """Shaped to broadcast against sums in the layout of `Terms.shape`."""
    multipliers = multipliers_of(job)
    if not multipliers.ndim:
        return multipliers
    return multipliers.reshape(-1, sums.shape[1], *[1] * (sums.ndim - 2))


def _ordered_sums(weights: Array, x: Array, bias: Array) -> Array:
    total = np.zeros((*weights.shape[:2], x.shape[2]))
    for k in range(x.shape[1]):
        total += weights[:, :, k, None] * x[:, None, k]
    return np.asarray(total + bias)


def _fixed_point_sums(weights: Array, x: Array, bias: Array, dtype: DType, bits: int) -> Array:
    wide = signed(2 * dtype.size)
    half = 2**bits // 2
    can_saturate = x.shape[1] * ((dtype.min**2 + half) >> bits) > wide.max
    weights, x = weights.astype(wide.storage), x.astype(wide.storage)  # which holds any product
    room = signed(2 * wide.size) if can_saturate else wide
    total = np.zeros((*weights.shape[:2], x.shape[2]), room.storage)
    lowest, highest = np.array([wide.min, wide.max], room.storage)
    term = np.empty(total.shape, wide.storage)
    for k in range(x.shape[1]):
        np.multiply(weights[:, :, k, None], x[:, None, k], out=term)
        term += half
        term >>= bits
        total += term
        if can_saturate:
            total.clip(lowest, highest, out=total)
    return np.asarray(np.clip(total + bias, wide.min, wide.max))


def _redo_doubtful(sums: Array, weights: Array, x: Array, bias: Array, dtype: DType) -> None:
    """Sum exactly the few elements whose error interval holds a rounding boundary."""
    # By Cauchy-Schwarz the norms' product bounds the sum of |terms|, without a second product.
    weight_norms = np.sqrt(np.einsum("gok,gok->go", weights, weights) + bias[..., 0] ** 2)
    bias_factor = 1 if bias.any() else 0  # the bias is one more weight, whose x is 1
    x_norms = np.sqrt(np.einsum("gkp,gkp->gp", x, x) + bias_factor)
    error = (weight_norms * (x.shape[1] + 4) * 2.0**-52)[:, :, None] * x_norms[:, None]
    doubtful = np.flatnonzero(_straddles(sums, error, dtype))
    batch = BLOCK // (x.shape[1] + 1) + 1
    for start in range(0, doubtful.size, batch):
        g, o, p = np.unravel_index(doubtful[start : start + batch], sums.shape)
        # Products of float32 or narrower are exact in float64.
        sums[g, o, p] = exact_sums(np.hstack([weights[g, o] * x[g, :, p], bias[g, o]]), dtype)


def _straddles(values: Array, error: Array, dtype: DType) -> Array:
    low, high = values - error, values + error
    if dtype.in_numpy:
        low, high = low.astype(dtype.storage), high.astype(dtype.storage)
    else:
        low, high = round_to_float(low, dtype), round_to_float(high, dtype)
    bits = f"u{low.itemsize}"  # bits, since a sum that underflows keeps its sign
    return np.asarray((low.view(bits) != high.view(bits)) & np.isfinite(values) & (error != 0))


def exact_sums(rows: Array, dtype: DType) -> Array:
    """Sums of finite float64 rows that round to `dtype`, float32 or narrower, as exact ones do."""
    count = rows.shape[1]
    # Cut each term at a power of two so high that the upper parts add up without any error.
    _, exponent = np.frexp(np.abs(rows).max(axis=1, keepdims=True, initial=0) * (count + 2))
    cut = np.ldexp(2.0, exponent)
    upper = rows + cut - cut
    lower = rows - upper
    sums: Array = upper.sum(axis=1) + lower.sum(axis=1)
    remainder = np.abs(lower).sum(axis=1)
    error = (remainder * count + np.where(remainder > 0, np.abs(sums), 0)) * 2.0**-51
    for row in np.flatnonzero(_straddles(sums, error, dtype)):
        terms = rows[row].tolist()
        sums[row] = math.fsum(terms)
        residue = math.fsum([*terms, -sums[row]])
        if residue and sums[row].view(np.int64) % 2 == 0:  # round to odd: never a false tie
            sums[row] = math.nextafter(sums[row], math.copysign(math.inf, residue))
    return sums
