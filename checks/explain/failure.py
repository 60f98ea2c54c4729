"""A wrong output together with the job and the inputs that it is from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...ops import Job
from ...ops.declaration import Inputs
from ...ops.kinds.mixed import is_mixed_job
from ...ops.pieces import Piece, piece_around, taps_of
from ...tensors.dtypes import Array
from ...tensors.tensor import Box, Tensor
from ..validate.expectation import Expectation
from .evidence import Evidence

TILES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)  # that kernels work in
COPIED = 1 << 21  # elements of an operand, beyond which no altered copy of it is made
_KEPT_PARTS = 4


def tile_paddings(length: int, tiles: Iterable[int] = TILES) -> list[int]:
    """The numbers of elements that would fill up a last tile."""
    return sorted({-length % tile for tile in tiles} - {0})


class Part(NamedTuple):
    """A box of the output, flat. `slack` is how far a kernel's own rounding may take an element,
    and the `large` errors are far beyond that. A misplaced NaN is an infinite error."""

    actual: Array
    errors: Array
    slack: Array
    wrong: Array
    large: Array

    @property
    def expected(self) -> Array:
        return np.asarray(self.actual - self.errors)


@dataclass
class Failure:
    expectation: Expectation
    evidence: Evidence
    _parts: dict[tuple[int, ...], Part] = field(default_factory=dict)

    @property
    def job(self) -> Job:
        return self.expectation.job

    @property
    def inputs(self) -> Inputs:
        return self.expectation.inputs

    @property
    def operands(self) -> dict[str, Tensor]:
        return dict(zip(self.job.names, self.inputs, strict=True))

    @property
    def is_integer(self) -> bool:
        return not self.job.out.dtype.is_float

    @cached_property
    def taps(self) -> int:
        return taps_of(self.job) if self.job.op.terms else 1

    @cached_property
    def is_inherited_nan(self) -> bool:
        """Whether every mismatch is a NaN, and an input is not finite: many ways lead to that."""
        if not np.isnan(self.evidence.wrong.actual).all():
            return False
        small = (x for x in self.inputs if x.data.size <= COPIED)
        return not all(np.isfinite(x.values()).all() for x in small)

    def piece(self, outputs: int, inputs: int) -> Piece:
        """One of at most these sizes, if the job can be cut, that holds a typical mismatch."""
        return piece_around(self.job, self.evidence.focus, outputs, inputs)

    def part(self, box: Box) -> Part:
        key = tuple(end for cut in box for end in (cut.start, cut.stop))
        if key not in self._parts:
            if len(self._parts) >= _KEPT_PARTS:
                self._parts.popitem()
            block = self.evidence.pair[box].block()
            errors, slack = block.difference.copy(), self._slack(block.actual)
            errors[block.nonfinite] = np.where(block.wrong[block.nonfinite], np.inf, 0)
            large = block.wrong & (np.abs(errors) > 4 * np.maximum(slack, 0.5 * self.is_integer))
            self._parts[key] = Part(block.actual, errors, slack, block.wrong, large)
        return self._parts[key]

    def _slack(self, actual: Array) -> Array:
        job, norms = self.job, self.evidence.statistics.norms
        if self.is_integer:
            return np.full(actual.shape, float(bool(job.out.quant)))
        slack = self.evidence.slack(actual, steps=2)
        if is_mixed_job(job):  # whose kernel may round its weights
            size = math.sqrt(norms.actual / job.out.size)
            return np.asarray(slack + size * max(8 * job.out.dtype.roundoff, 1e-5))
        # A bug that makes the results larger does the same to their rounding errors.
        growth = math.sqrt(norms.actual / norms.expected) if norms.expected else 1
        return np.asarray(slack + 2 * self.evidence.pair.rule.atol * np.clip(growth - 1, 0, 64))
