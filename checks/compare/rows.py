"""Errors row by row, so that one huge row hides nothing, and the rules that rest on them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.tensor import Shape, Tensor, boxes
from .elements import Pair
from .measurement import Measurement, measure
from .statistics import BLOCK
from .tolerance import Rule

_LEAST_WIDTH = 32  # the error of fewer elements is too much a matter of luck
ENOUGH_ROWS = 8  # for a median to be steady
MARGIN = 3  # times a trusted run's error


class RowErrors(NamedTuple):
    """For each row, norms of the error and of the expected values. What is not finite counts 0."""

    errors: Array
    sizes: Array
    peaks: Array  # the largest error of an element
    tops: Array  # and the largest expected size

    @property
    def relative(self) -> Array:
        return np.asarray(self.errors[self.sizes > 0] / self.sizes[self.sizes > 0])

    @property
    def median(self) -> float:
        """The relative error of the middle row."""
        return float(np.median(self.relative)) if self.relative.size else 0.0

    @property
    def worst(self) -> float:
        return float(self.relative.max(initial=0))

    @property
    def overall(self) -> float:
        error, size = (float(_norms(norms[None])[0]) for norms in (self.errors, self.sizes))
        return error / size if size else math.inf if error else 0.0


class RowLimits(NamedTuple):
    """For each row, the largest L2 error that passes, and the largest of an element."""

    errors: Array
    peaks: Array | float = math.inf
    elements: Array | None = None  # in the tensor's shape, where each has a limit of its own too


def width_of(shape: Shape) -> int:
    """A row is the last axis, with as many before it as make it wide enough."""
    widths = (math.prod(shape[axis:]) for axis in reversed(range(len(shape))))
    return max(1, next((width for width in widths if width >= _LEAST_WIDTH), math.prod(shape)))


def row_blocks(*tensors: Tensor, width: int = 0) -> Iterator[list[Array]]:
    """The real values of tensors of one shape, some whole rows at a time."""
    width = width or width_of(tensors[0].shape)
    for box in boxes(tensors[0].shape, max(BLOCK, width)):
        yield [x[box].real_values().reshape(-1, width) for x in tensors]


@np.errstate(all="ignore")
def row_errors(actual: Tensor, expected: Tensor) -> RowErrors:
    parts = []
    for mine, theirs in row_blocks(actual, expected):
        errors = np.abs(mine - theirs)
        if not (finite := np.isfinite(errors)).all():
            errors, theirs = np.where(finite, errors, 0), np.where(finite, theirs, 0)
        largest = (x.max(axis=1, initial=0) for x in (errors, np.abs(theirs)))
        parts.append((_norms(errors), _norms(theirs), *largest))
    return RowErrors(*map(np.concatenate, zip(*parts, strict=True)))


def _norms(rows: Array) -> Array:
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    extreme = (norms > 1e150) | (norms < 1e-150)  # their squares leave float64's range
    norms[extreme] = np.hypot.reduce(rows[extreme], axis=1, initial=0)
    return np.asarray(norms)


@np.errstate(all="ignore")
def measured_limits(
    trusted: Sequence[Tensor], expected: Tensor, margin: float = MARGIN, is_lumpy: bool = False
) -> RowLimits:
    """So many times the error of trusted runs, in that row or in a typical one.

    Error `is_lumpy` if it comes of a few codes that round the other way, in any row by chance.
    A trusted run may be exact by luck, so a few roundings of its type always pass.
    """
    runs = [row_errors(x, expected) for x in trusted]
    sizes, dtype = runs[0].sizes, trusted[0].dtype

    def typical(errors: Array) -> Array:
        if is_lumpy or not sizes.any():
            return np.full_like(errors, errors.max())
        share = np.quantile(errors[sizes > 0] / sizes[sizes > 0], 0.9, method="lower")
        return np.asarray(np.maximum(np.maximum(errors, share * sizes), np.median(errors)))

    errors, _, peaks, _ = np.max(runs, axis=0)
    errors, peaks = typical(errors), typical(peaks)
    if dtype.is_float:
        errors = np.maximum(errors, dtype.roundoff * sizes + dtype.tiny)
        peaks = np.maximum(peaks, dtype.roundoff * runs[0].tops + dtype.tiny)
    # The worst element of a row varies more from run to run than the row's norm does.
    return RowLimits(margin * errors, 2 * margin * peaks)


@np.errstate(all="ignore")
def row_marks(actual: Tensor, expected: Tensor, limits: RowLimits) -> Array:
    """The mismatches: in a row beyond its limit, the elements with more than their share of it."""
    rows, width = row_errors(actual, expected), width_of(expected.shape)
    shares = np.where(rows.errors > limits.errors, limits.errors / math.sqrt(width), math.inf)
    allowed, marks, start = np.minimum(shares, limits.peaks)[:, None], [], 0
    for mine, theirs in row_blocks(actual, expected):
        errors = np.abs(mine - theirs)
        block = slice(start, start + len(errors))
        is_close = np.isfinite(errors) & (errors <= allowed[block])
        if limits.elements is not None:
            is_close &= errors <= limits.elements.reshape(-1, width)[block]
        marks.append(~(is_close | (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))))
        start += len(errors)
    return np.concatenate(marks).reshape(expected.shape)


def measure_rows(
    actual: Tensor, expected: Tensor, limits: RowLimits, text: str, name: str
) -> Measurement:
    # Findings compare elements out of place, by the usual size of the limits.
    usual = 2 * float(np.median(limits.errors)) / math.sqrt(width_of(expected.shape))
    marked = row_marks(actual, expected, limits)
    return measure(Pair(actual, expected, Rule(text, atol=usual), marked), name)
