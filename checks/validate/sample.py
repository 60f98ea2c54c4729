"""A fixed sample of an output, by rows, on which it is judged as a whole."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...ops import Job
from ...ops.pieces import Piece
from ...tensors.dtypes import Array
from ...tensors.tensor import Box, Shape
from .estimates import Coordinates, Formula

_ROWS = 32
_ELEMENTS = 2048


class Sample(NamedTuple):
    """The coordinates of the elements of a grid [rows, columns], in C order."""

    grid: tuple[int, int]
    coordinates: Coordinates
    shape: Shape

    def within(self, box: Box) -> tuple[Array, Coordinates]:
        """The places in the grid of those inside a box, and their coordinates in it."""
        inside = np.ones(math.prod(self.grid), bool)
        cuts = [axis for axis, cut in enumerate(box) if cut.stop - cut.start < self.shape[axis]]
        if not cuts:
            return np.arange(inside.size), self.coordinates
        for axis in cuts:
            at, cut = self.coordinates[axis], box[axis]
            inside &= (cut.start <= at) & (at < cut.stop)
        places = np.flatnonzero(inside)
        return places, tuple(
            at[places] - cut.start for at, cut in zip(self.coordinates, box, strict=True)
        )


class Sampled(NamedTuple):
    """The part of the sample that lies in one piece."""

    piece: Piece
    places: Array
    at: Coordinates
    actual: Array
    formula: Formula


def shares_sums(job: Job) -> bool:
    """Whether the results of a row share its sums, and so their errors."""
    return job.op.roles.reduced_axes is not None and job.out.shape == job.inputs[0].shape


@lru_cache(256)
def sample_of(job: Job) -> Sample:
    """A row is what a softmax or a norm works on, and otherwise the last axis longer than 1."""
    shape = job.out.shape or (1,)
    if job.op.roles.reduced_axes and shares_sums(job):
        along = list(job.op.roles.reduced_axes(job))
    else:
        along = [axis for axis, size in enumerate(shape) if size > 1][-1:]
    order = [axis for axis in range(len(shape)) if axis not in along] + along
    length = math.prod(shape[axis] for axis in along)
    rows = spread(math.prod(shape) // length, _ROWS)
    columns = spread(length, _ELEMENTS // rows.size)
    moved = np.unravel_index((rows[:, None] * length + columns).ravel(), [shape[a] for a in order])
    coordinates = tuple(moved[order.index(axis)] for axis in range(len(shape)))
    return Sample((rows.size, columns.size), coordinates, shape)


def spread(size: int, count: int) -> Array:
    """Up to `count` indices below `size`, by the golden ratio so as to keep no period."""
    if size <= count:
        return np.arange(size)
    picked = (np.arange(count) * 0.6180339887498949 % 1 * size).astype(np.intp)
    return np.array(sorted(set(picked.tolist())), np.intp)  # np.unique would import numpy.ma
