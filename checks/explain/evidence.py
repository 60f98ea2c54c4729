"""A failed comparison as the finders of patterns see it: samples of bounded size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.rounding import ulp
from ...tensors.tensor import index_of
from ..compare.elements import Block, Pair
from ..compare.measurement import Measurement
from ..compare.results import HeatMap
from ..compare.statistics import Statistics, Tally, distinct
from ..compare.tolerance import coarser_float
from ..wording import amount

Found = TypeVar("Found")

PROBE = 1 << 16
CHANCE = 1e-5  # a pattern is reported only if scattered errors would form it less often
_GROSS = 12  # times the size of the noise
_CELLS = 64  # along each side of a heat map


@dataclass(frozen=True)
class Evidence:
    """`positions` are the C-order indices of the `mismatches`: all, or a uniform sample.

    If it `is_gross`, those are only the large errors, which stand out of noise.
    """

    pair: Pair
    tally: Tally
    statistics: Statistics
    positions: Array
    mismatches: int
    is_gross: bool = False
    found: dict[object, Any] = field(default_factory=dict, init=False)  # by `remembered`

    @staticmethod
    def of(measurement: Measurement) -> "Evidence":
        pair, report, positions = measurement
        assert report.tally and report.statistics and positions is not None
        mismatches = report.tally.mismatches
        return Evidence(pair, report.tally, report.statistics, positions, mismatches)

    def gross(self) -> "Evidence":
        """The large errors alone, if they stand out of noise."""
        wrong, is_slight = self.wrong, self._is_slight(self.wrong)
        if is_slight.all() or not is_slight.any():
            return self
        stand_out = np.median(wrong.error[~is_slight]) > _GROSS * np.median(wrong.error[is_slight])
        # Small values that are all error are gross too, though noise elsewhere is as large.
        shares = wrong.error / np.maximum(wrong.magnitude, 1e-300)
        are_lost = np.median(shares[~is_slight]) > max(0.5, _GROSS * np.median(shares[is_slight]))
        if not (wrong.nonfinite.size or stand_out or are_lost):
            return self
        positions, mismatches = self.positions[~is_slight], self.mismatches * np.mean(~is_slight)
        return replace(self, positions=positions, mismatches=round(mismatches), is_gross=True)

    def counted(self, block: Block) -> Array:
        """Which elements of another block are mismatches that count."""
        return block.wrong & ~self._is_slight(block) if self.is_gross else block.wrong

    def _is_slight(self, block: Block) -> Array:
        usual = np.median(self.probe.error[:: self.probe.error.size // 4096 + 1])
        limit = np.maximum(8 * usual, self.slack(block.magnitude, steps=1))
        if self.pair.expected.dtype.is_float:
            limit = np.maximum(limit, block.magnitude / 64)
        is_slight: Array = block.error <= limit
        is_slight[block.nonfinite] = False
        return is_slight

    def slack(self, values: Array, steps: int = 0) -> Array:
        """How far from these values a kernel's own rounding may take it, with so many `steps`
        of the type if the rule has none."""
        rule, sizes = self.pair.rule, np.nan_to_num(np.abs(values), posinf=0)
        dtype = coarser_float(self.pair.actual.dtype, self.pair.expected.dtype)
        step: Array | float = ulp(sizes, dtype) if dtype else 1.0
        if self.pair.by_real_value:
            step = float(np.median(self.probe.step))
        return np.asarray(2 * (rule.atol + rule.rtol * sizes) + max(rule.ulp, steps) * step)

    @property
    def is_complete(self) -> bool:
        return self.positions.size == self.mismatches

    @property
    def all_mismatches(self) -> str:
        """The subject of a claim that was checked on `positions`."""
        if self.mismatches == 1:
            return "The one large error" if self.is_gross else "The one mismatch"
        noun = "large errors" if self.is_gross else "mismatches"
        return f"All {amount(self.positions.size, not self.is_complete)} {noun}"

    @cached_property
    def focus(self) -> tuple[int, ...]:
        """The index of a mismatch of the larger sort, from the middle of them."""
        errors = self._errors
        some = np.sort(errors[scattered(errors.size, 1024)])  # np.median would overflow on some
        larger = self.positions[errors >= some[some.size // 2]]
        return index_of(larger[larger.size // 2], self.pair.shape)

    @cached_property
    def _errors(self) -> Array:
        """Of the mismatches, and infinite where a side is not finite."""
        errors = self.wrong.error.copy()
        errors[self.wrong.nonfinite] = np.inf
        return errors

    @cached_property
    def coordinates(self) -> tuple[Array, ...]:
        return np.unravel_index(self.positions, self.pair.shape) if self.pair.shape else ()

    @cached_property
    def wrong(self) -> Block:
        return self.pair.take(self.positions)

    @cached_property
    def probe(self) -> Block:
        """Elements from all over the pair, right and wrong alike."""
        return self.pair.take(scattered(self.pair.size))

    @cached_property
    def is_varied(self) -> bool:
        """False for a few values of few kinds, such as bools, which match anything by chance."""
        return self.mismatches >= 16 or np.unique(self.probe.expected).size >= 4

    def is_unlikely(self, elements: float, alternatives: int = 1) -> bool:
        """Whether scattered mismatches would rarely all fall among so many given elements."""
        count = self.positions.size
        return count > 1 and chance(count, elements, self.pair.size) * alternatives < CHANCE

    def heat_maps(self) -> list[HeatMap]:
        """One map for each two neighbouring axes, among the last four that are longer than 1."""
        shape = self.pair.shape
        axes = [axis for axis, size in enumerate(shape) if size > 1][-4:]
        errors, maps = self._errors, []
        for plane in [tuple(axes)] if len(axes) == 1 else pairwise(axes):
            sizes = [min(shape[axis], _CELLS) for axis in plane]
            cells = np.full(sizes, -1.0)
            where = (self.coordinates[a] * n // shape[a] for a, n in zip(plane, sizes, strict=True))
            np.maximum.at(cells.reshape(-1), np.ravel_multi_index(tuple(where), sizes), errors)
            maps.append(HeatMap(plane, cells, not self.is_complete))
        return maps


def remembered(find: Callable[[Evidence], Found]) -> Callable[[Evidence], Found]:
    """For a search that several others draw on: it runs once on each `Evidence`."""

    @wraps(find)
    def recall(evidence: Evidence) -> Found:
        if find not in evidence.found:
            evidence.found[find] = find(evidence)
        found: Found = evidence.found[find]
        return found

    return recall


def unclamped(values: Array) -> Array:
    """False at the two ends of their range, which a clamp may have set."""
    return np.asarray((values > values.min()) & (values < values.max()))


def scattered(size: int, most: int = PROBE) -> Array:
    """Every index below `size`, or a fixed random choice of up to `most`, in order."""
    if size <= most:
        return np.arange(size)
    return distinct(np.random.default_rng(0).integers(0, size, most))


def chance(count: int, among: float, total: int) -> float:
    """That so many scattered items all fall among given ones."""
    among = min(max(among, count), total)
    return math.exp(_log_arrangements(among, count) - _log_arrangements(total, count))


def bits(values: Array, errors: Array, slack: Array) -> float:
    """How much it says to predict these wrong values to within the slack. A repeat says nothing."""
    first = np.unique(values, return_index=True)[1]
    ratios = np.nan_to_num(np.abs(errors) / slack, nan=2)[first]
    return float(np.log2(ratios.clip(1, 2**20)).sum())


def _log_arrangements(elements: float, count: int) -> float:
    if elements > 2**32:  # where the difference of two lgammas would be all rounding
        return count * math.log(elements)
    return math.lgamma(elements + 1) - math.lgamma(elements - count + 1)
