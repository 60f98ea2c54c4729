"""One fused pass that clears the blocks of a large pair; numpy judges those that it does not.

The kernel may fail to clear a block that passes, but never clears one that does not.
"""

import math
from dataclasses import replace

import numpy as np

from ...tensors.dtypes import BOOL, FLOAT64, Array
from ...tensors.tensor import Spec, Tensor
from ..progress import Progress
from .elements import Pair
from .statistics import Tally, tally

WORTHWHILE = 1 << 24  # elements in a tensor or dump; for fewer, loading the kernel takes too long
_ROW = 1 << 13  # elements that are cleared together
_ROWS = 1 << 12  # rows to a launch, between reports of progress


def fused_tally(pair: Pair, progress: Progress, earlier: int = 0) -> Tally:
    """What `tally` gives, sooner. `earlier` counts the elements that a dump had before."""
    is_large = earlier + pair.size >= WORTHWHILE and pair.size >= 8 * _ROW
    flat = _flattened(pair) if is_large else None
    if flat is None:
        return tally(pair, progress)
    total = Tally()
    whole = pair.size // _ROW * _ROW
    for start in range(0, whole, _ROW * _ROWS):
        part = _between(flat, start, min(start + _ROW * _ROWS, whole))
        errors = row_errors(part, _ROW)
        cleared = np.isfinite(errors)
        worst = errors[cleared].max(initial=0)
        total.add(Tally(max_abs_error=float(worst) if pair.actual.dtype.is_float else int(worst)))
        progress(part.size / pair.size)
        edges = np.flatnonzero(np.diff(~cleared, prepend=False, append=False)) * _ROW
        for low, high in edges.reshape(-1, 2).tolist():
            total.add(tally(_between(part, low, high)))
            if not total.passes(pair):
                return total
    total.add(tally(_between(flat, whole, pair.size)))
    return total


def _flattened(pair: Pair) -> Pair | None:
    """The pair along one axis, if the kernel can read it in place."""
    sides, dtype = (pair.actual.data, pair.expected.data), pair.actual.dtype
    if pair.marked is not None or pair.by_real_value or pair.rule.signed_zeros:
        return None
    if dtype is not pair.expected.dtype or not all(side.dtype.isnative for side in sides):
        return None
    in_c_order = all(side.flags.c_contiguous for side in sides)
    if not (in_c_order or all(side.flags.f_contiguous for side in sides)):
        return None
    # A count, so that a part's allowance is never less than the whole's.
    rule = replace(pair.rule, max_mismatch=pair.rule.allowed(pair.size))
    actual, expected = (Tensor(side.ravel("K"), dtype) for side in sides)
    return Pair(actual, expected, rule)


def _between(flat: Pair, start: int, stop: int) -> Pair:
    return flat[(slice(start, stop),)]


def row_errors(flat: Pair, row: int) -> Array:
    """The largest error in each row of so many elements, or infinity if it is not cleared."""
    from ...backends.cpu import open_backend
    from ...ops.kernel.expr import Expr, load, scalar, where
    from ...ops.kernel.launches import Fold, Reduce
    from ...ops.kernel.numerics import greater, lesser, magnitude, widen
    from ...ops.kernel.views import argument

    dtype = flat.actual.dtype
    shape = (flat.size // row, row)
    errors = np.empty((shape[0], 1))
    actual, expected = (widen(load(argument(slot, Spec(dtype, shape)))) for slot in (0, 1))

    def term() -> Expr:
        if dtype is BOOL or (dtype.is_integer and dtype.size == 8):  # float64 would lose bits
            return where(actual.equals(expected), scalar(0, FLOAT64), math.inf)
        error = magnitude(actual.to(FLOAT64) - expected.to(FLOAT64))
        relative = magnitude(expected.to(FLOAT64)) * scalar(flat.rule.rtol, FLOAT64)
        limit = lesser(relative + scalar(flat.rule.atol, FLOAT64), FLOAT64.max)
        # A float's error is rounded, so one that equals its limit may truly exceed it.
        cleared = (error < limit) | error.equals(0) if dtype.is_float else error <= limit
        return where(cleared, error, math.inf)

    out = argument(2, Spec(FLOAT64, errors.shape))
    launch = Reduce(out, shape, (1,), [Fold(greater, 0, term)], lambda worst: worst)
    open_backend(None, None).run_launches([launch], [flat.actual.data, flat.expected.data, errors])
    return errors[:, 0]
