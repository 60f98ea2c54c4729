"""Errors that are a factor or an offset: one in all, or one for each channel, row or tile."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.tensor import Box, Shape, boxes, dense_strides
from ..compare.results import Finding
from ..wording import amount
from .evidence import PROBE, Evidence, unclamped

FEWEST = 8  # values, below which a fitted line or a shared format may be chance


def linear(evidence: Evidence) -> Finding | None:
    return _line(evidence, 0.001) or _by_slice(evidence) or _line(evidence, 0.1)


def _line(evidence: Evidence, leaving: float) -> Finding | None:
    """A scale, an offset or both that account for the error at most elements, `leaving` a share."""
    pair, probe = evidence.pair, evidence.probe
    usable = np.isfinite(probe.actual) & np.isfinite(probe.expected)
    if whole := pair.actual.dtype.is_integer and not pair.by_real_value:
        usable &= (probe.actual != pair.actual.dtype.max) & (probe.actual != pair.actual.dtype.min)
    expected, errors = probe.expected[usable].astype(np.float64), probe.difference[usable]
    wrong = probe.wrong[usable]
    if wrong.sum() < FEWEST / 2:
        return None
    slope, offset = _fitted_line(expected, errors, np.unique(expected[wrong]).size > 2)
    rest = errors - slope * expected - offset
    share = 1 - np.sum(rest**2) / np.sum(errors**2)
    is_close = share > 1 - min(leaving, 1e-4 * wrong.sum() ** 2)  # a few must fit all the better
    is_general = np.mean(np.abs(rest[wrong]) <= np.abs(errors[wrong]) / 3 + whole / 2) > 0.75
    # An unrelated output that is merely small would otherwise pass for a factor near zero.
    is_related = not slope or np.mean(rest**2) < 0.1 * np.var(expected + errors)
    if not (is_close and is_general and is_related):
        return None
    digits = max(4, 3 - math.floor(math.log10(abs(slope) or 1)))
    formula = f"{1 + slope:.{digits}g} * expected" if slope else "expected"
    if offset:
        formula += f" {'-' if offset < 0 else '+'} {abs(offset):.4g}"
    return Finding(
        "scale" if slope else "offset",
        f"actual = {formula} accounts for {math.floor(share * 1e4) / 100:g}% of the squared error "
        f"on {amount(errors.size, probe.actual.size < pair.size)} elements.",
    )


def _fitted_line(x: Array, y: Array, may_slope: bool) -> tuple[float, float]:
    """The least-squares slope and intercept, with one of them 0 if that does nearly as well."""
    lines = [(0.0, float(y.mean()))]
    if may_slope:
        centred = x - x.mean()
        slope = float(np.sum(y * centred) / np.sum(centred**2))
        lines += [
            (float(np.sum(y * x) / np.sum(x**2)), 0.0),
            (slope, float(np.mean(y - slope * x))),
        ]

    def cost(line: tuple[float, float]) -> float:
        rest = np.sum((y - line[0] * x - line[1]) ** 2) + 1e-12 * np.sum(y**2)
        return float(rest) * (16 if all(line) else 1)

    return min(lines, key=cost)


def _by_slice(evidence: Evidence) -> Finding | None:
    pair = evidence.pair
    box = next(box for box in boxes(pair.shape, PROBE) if _holds(box, evidence.focus))
    block, shape = pair.block(box), pair.expected[box].shape
    usable = np.isfinite(block.actual) & np.isfinite(block.expected)
    quant = None if pair.by_real_value else pair.expected.quant
    if pair.expected.dtype.is_integer:
        usable &= unclamped(block.actual) & unclamped(block.expected)
    expected = block.finite(block.expected) - (quant.zero_point[0] if quant else 0)
    errors, slack = block.difference * usable, evidence.slack(block.finite(block.actual), steps=1)
    if block.wrong.sum() < 2 * FEWEST or not 0 < (total := np.sum(errors**2)) < np.inf:
        return None
    for (words, slices), kind in product(_slicings(shape), ("offset", "scale")):
        basis = usable * (expected if kind == "scale" else 1.0)
        fitted = np.nan_to_num(np.bincount(slices, basis * errors) / np.bincount(slices, basis**2))
        rest = errors - fitted[slices] * basis
        is_telling = np.count_nonzero(fitted[slices] * basis) >= 4 * np.count_nonzero(fitted)
        is_telling &= np.std(fitted) > np.abs(np.mean(fitted)) / 16  # else it is one line
        # The rounding of the expected value grows with the factor.
        is_near = np.abs(rest) <= 2 * slack * (1 + np.abs(fitted[slices]) * (kind == "scale"))
        if is_telling and np.sum(rest**2) < total / 50 and is_near.mean() > 0.95:
            how = "times one factor" if kind == "scale" else "plus one constant"
            shown = fitted[:12] * (np.abs(fitted[:12]) > 1e-4 * np.abs(fitted).max()) + 0
            digits = 3 if kind == "offset" or np.abs(fitted).max() > 0.1 else 7
            first = ", ".join(f"{value + (kind == 'scale'):.{digits}g}" for value in shown)
            tried = f" ({errors.size:,} elements tried)" if errors.size < pair.size else ""
            end = ", ..." if fitted.size > 12 else "."
            return Finding(kind, f"actual = expected {how} for each {words}{tried}: {first}{end}")
    return None


def _holds(box: Box, index: tuple[int, ...]) -> bool:
    return all(cut.start <= at < cut.stop for cut, at in zip(box, index, strict=False))


def _slicings(shape: Shape) -> Iterator[tuple[str, Array]]:
    """Ways to cut a tensor, with the number of each element's slice."""
    flat = np.arange(math.prod(shape))
    steps = {axis: step for axis, step in enumerate(dense_strides(shape)) if shape[axis] > 1}
    for axis, step in steps.items():
        yield f"index of axis {axis}", flat // step % shape[axis]
    for tile in (flat.size, 1024, 512, 256, 128, 64, 32, 16, 8):
        for axis, step in reversed(steps.items()):
            if tile < shape[axis] or tile == flat.size:
                row, index = np.divmod(flat // step, shape[axis])
                runs = row * math.ceil(shape[axis] / tile) + index // tile
                words = f"run of {tile}" if tile < shape[axis] else "row"
                yield f"{words} along axis {axis}", runs * step + flat % step
