"""Passes over a pair: a quick `Tally` for the verdict, and `Statistics` once it has failed."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.tensor import Box, boxes, dense_strides, index_of
from ..progress import Progress, no_progress
from .elements import Block, Pair

Item = TypeVar("Item")
Result = TypeVar("Result")

BLOCK = 1 << 17
FIRST_MISMATCHES = 5
SAMPLE = 1 << 17  # mismatches whose positions are kept: all of them, up to this many


@dataclass(eq=False, repr=False)
class Tally:
    """`misplaced` counts the mismatches that involve NaN or infinity; `nans` and `infinities`
    those that stand on both sides. Neither kind counts toward an error."""

    mismatches: int = 0
    misplaced: int = 0
    nans: int = 0
    infinities: int = 0
    max_abs_error: int | float = 0
    bound_used: float = 0.0

    @staticmethod
    def of(block: Block) -> "Tally":
        tally = Tally(int(np.count_nonzero(block.wrong)), max_abs_error=block.largest_error()[0])
        if block.nonfinite.size:
            agreed = block.actual[block.nonfinite][~block.wrong[block.nonfinite]]
            tally.misplaced = block.nonfinite.size - agreed.size
            tally.nans = int(np.isnan(agreed).sum())
            tally.infinities = int(np.isinf(agreed).sum())
        return tally

    def add(self, other: "Tally") -> None:
        self.mismatches += other.mismatches
        self.misplaced += other.misplaced
        self.nans += other.nans
        self.infinities += other.infinities
        self.max_abs_error = max(self.max_abs_error, other.max_abs_error)
        self.bound_used = max(self.bound_used, other.bound_used)

    def passes(self, pair: Pair) -> bool:
        return not self.misplaced and self.mismatches <= pair.rule.allowed(pair.size)


class Element(NamedTuple):
    """One position's values, and its error by some measure."""

    at: tuple[int, ...]
    actual: int | float
    expected: int | float
    error: int | float


class Norms(NamedTuple):
    """Sums over the finite pairs: of the three squares, and of actual * expected."""

    error: float = 0.0
    actual: float = 0.0
    expected: float = 0.0
    product: float = 0.0

    @staticmethod
    def of(block: Block) -> "Norms":
        d, a, e = block.difference, block.finite(block.actual), block.finite(block.expected)
        # Not BLAS, whose own threads would fight ours.
        return Norms(*(float(np.einsum("i,i", *two)) for two in ((d, d), (a, a), (e, e), (a, e))))

    def plus(self, other: "Norms") -> "Norms":
        return Norms(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def relative_l2(self) -> float:
        if not self.expected:
            return math.inf if self.error else 0.0
        return math.sqrt(self.error / self.expected)

    @property
    def cosine(self) -> float:
        lengths = math.sqrt(self.actual) * math.sqrt(self.expected)
        return self.product / lengths if lengths else math.nan

    @property
    def snr_db(self) -> float:
        return -20 * math.log10(self.relative_l2) if self.relative_l2 else math.inf


@dataclass(eq=False, repr=False)
class Statistics:
    """`worst` has the largest absolute, relative and ulp error. `histogram[n]` counts the errors
    from 2^n up to 2^(n+1)."""

    worst: dict[str, Element] = field(default_factory=dict)
    first: list[Element] = field(default_factory=list)
    histogram: Counter[int] = field(default_factory=Counter)
    norms: Norms = field(default_factory=Norms)

    def add(self, other: "Statistics") -> None:
        for measure, element in other.worst.items():
            if element.error > self.worst.setdefault(measure, element).error:
                self.worst[measure] = element
        self.first = (self.first + other.first)[:FIRST_MISMATCHES]
        self.histogram.update(other.histogram)
        self.norms = self.norms.plus(other.norms)


def tally(pair: Pair, progress: Progress = no_progress) -> Tally:
    """Count the mismatches, but stop once the pair has failed."""
    total = Tally()
    for size, part in _by_block(pair, lambda block, start: Tally.of(block)):
        total.add(part)
        progress(size / pair.size)
        if not total.passes(pair):
            break
    return total


def norms(pair: Pair) -> Norms:
    total = Norms()
    for _, part in _by_block(pair, lambda block, start: Norms.of(block)):
        total = total.plus(part)
    return total


def full_statistics(
    pair: Pair, progress: Progress = no_progress
) -> tuple[Tally, Statistics, Array]:
    """Everything about a pair, and the C-order positions of its mismatches, in order.

    If they are more than `SAMPLE`, the positions are a uniform sample with the first and last.
    """

    def work(block: Block, start: int) -> tuple[Tally, Statistics, Array]:
        wrong = np.flatnonzero(block.wrong)
        return Tally.of(block), _statistics(pair, block, start, wrong), wrong + start

    total, statistics, sample = Tally(), Statistics(), _Sample()
    for size, (part, details, positions) in _by_block(pair, work):
        total.add(part)
        statistics.add(details)
        sample.add(positions)
        progress(size / pair.size)
    return total, statistics, sample.positions()


def _statistics(pair: Pair, block: Block, start: int, wrong: Array) -> Statistics:
    whole = [
        not (x.dtype.is_float or (x.quant and pair.by_real_value))
        for x in (pair.actual, pair.expected)
    ]

    def element(at: int, error: Any = None) -> Element:
        index = index_of(start + at, pair.shape)
        sides = zip(whole, (block.actual[at], block.expected[at]), strict=True)
        actual, expected = (int(value) if exact else float(value) for exact, value in sides)
        return Element(index, actual, expected, abs(actual - expected) if error is None else error)

    statistics = Statistics(norms=Norms.of(block))
    statistics.first = [element(at) for at in wrong[:FIRST_MISMATCHES]]
    error, at = block.largest_error()
    if error:
        statistics.worst["absolute"] = element(at, error)
        at = int(block.relative.argmax())
        statistics.worst["relative"] = element(at, float(block.relative[at]))
        ulps, at = block.largest_ulps()
        statistics.worst["ulp"] = element(at, ulps)
        statistics.histogram = _exponents(block.error)
    return statistics


def _exponents(errors: Array) -> Counter[int]:
    """How many of those that are not zero have each binary exponent."""
    is_error = errors != 0
    count = np.count_nonzero(is_error)
    if count < errors.size / 8:  # counting zeros takes longer than leaving them out
        errors = errors[is_error]
    counts = np.bincount(errors.view(np.int64) >> 52)
    counts[0] -= errors.size - count
    return Counter({int(n) - 1023: int(counts[n]) for n in counts.nonzero()[0]})


class _Sample:
    """A uniform sample of a stream of positions, halved whenever it grows too large."""

    def __init__(self) -> None:
        self.parts: list[Array] = [np.empty(0, np.intp)]
        self.ends: list[int] = []
        self.size, self.rate = 0, 1.0
        self.random: np.random.Generator | None = None

    def add(self, positions: Array) -> None:
        if not positions.size:
            return
        self.ends = [(self.ends or positions)[0], positions[-1]]
        self.parts.append(self._thinned(positions, self.rate))
        self.size += self.parts[-1].size
        if self.size > SAMPLE:
            self.parts = [self._thinned(np.concatenate(self.parts), 0.5)]
            self.size, self.rate = self.parts[0].size, self.rate / 2

    def _thinned(self, positions: Array, rate: float) -> Array:
        if rate == 1:
            return positions
        self.random = self.random or np.random.default_rng(0)
        count = self.random.binomial(positions.size, rate)
        return self.random.choice(positions, count, replace=False, shuffle=False)

    def positions(self) -> Array:
        kept = np.concatenate(self.parts)
        return kept if self.rate == 1 else distinct(np.append(kept, self.ends))


def distinct(indices: Array) -> Array:
    """What `np.unique` gives, many times sooner than its hash table does."""
    ordered = np.sort(indices)
    return np.asarray(ordered[np.diff(ordered, prepend=-1) > 0])


def _by_block(pair: Pair, work: Callable[[Block, int], Result]) -> Iterator[tuple[int, Result]]:
    """Each block's size and `work(block, position of its first element)`, in order."""
    strides = dense_strides(pair.shape)

    @np.errstate(all="ignore")
    def run(box: Box) -> tuple[int, Result]:
        block = pair.block(box)
        start = sum(cut.start * step for cut, step in zip(box, strides, strict=False))
        return block.expected.size, work(block, start)

    cuts = boxes(pair.shape, BLOCK) if pair.size else ()
    return map(run, cuts) if pair.size <= 4 * BLOCK else in_threads(run, cuts)


def in_threads(run: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Unlike `Executor.map`, this keeps only a few results in memory and can stop early."""
    from concurrent.futures import Future, ThreadPoolExecutor

    from ...backends import usable_cpus  # a small comparison starts sooner without the operators
    from ...backends.memory import keep_freed_memory

    keep_freed_memory()
    threads = min(usable_cpus(), 8)  # more would only queue for the interpreter's lock
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(run, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
