"""Regressing the errors of sums on runs of their terms, taps or lanes."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from ..compare.results import Finding
from ..wording import listed, sentence
from .evidence import bits

_ENDS = 256  # that a run in the middle of the terms may have
_LANES = (2, 3, 4, 8, 16, 32, 64, 96, 128, 256, 512, 1024)
_BITS = 26  # of evidence, for each run that is fitted
_FEW_GROUPS = 64


class Sums(NamedTuple):
    """Some wrong sums: their `terms` [sums, *taps], `errors`, and the `slack` of rounding.

    `axes` names those of the taps, and `subject` the sums.
    """

    terms: Array
    errors: Array
    slack: Array
    axes: tuple[str, ...] = ("term",)
    subject: str = "mismatches"

    def finding(self, kind: str, words: str) -> Finding:
        tried = f"all {self.errors.size:,} {self.subject} tried"
        return Finding(kind, sentence(f"{words} accounts for the error in {tried}"))

    def is_explained(self, effect: Array, guesses: int = 1) -> bool:
        rest = self.errors - effect
        is_near = (np.abs(rest) <= 2 * self.slack).all()
        if not is_near or 16 * rest @ rest > self.errors @ self.errors:
            return False
        evidence = bits(self.errors, self.errors, self.slack)
        return evidence >= _BITS * guesses or self.errors.size >= 32 * guesses


class Grouping(NamedTuple):
    """Terms added up by group [sums, groups], with what a group is called.

    If they are `lanes`, a group has the terms at one place in each vector.
    """

    terms: Array
    noun: str
    remark: str = ""
    lanes: bool = False

    def words(self, start: int, stop: int) -> str:
        length = self.terms.shape[1]
        noun, which = self.noun, f"{start:,}"
        if stop - start > 1:
            noun, which = f"{noun}s", f"{which} to {stop - 1:,}"
        if self.lanes:
            return f"{noun} {which} in each {length}"
        if start and stop < length:
            return f"{noun} {which} of {length:,}{self.remark}"
        side = "last" if start else "first"
        return f"the {side} {stop - start:,} of the {length:,} {self.noun}s ({which}){self.remark}"


def groupings(terms: Array, axes: tuple[str, ...]) -> Iterator[Grouping]:
    count, *taps = terms.shape
    if len(taps) == len(axes) > 1:
        for axis, name in enumerate(axes):
            along = np.moveaxis(terms, axis + 1, 1).reshape(count, taps[axis], -1)
            yield Grouping(along.sum(axis=2), name)
    if axes[0] == "input channel":
        if len(taps) > 2:
            yield Grouping(terms.sum(axis=1).reshape(count, -1), "kernel tap")
        channels_last = np.moveaxis(terms, 1, -1).reshape(count, -1)
        yield Grouping(channels_last, "term", ", counted with channels last,")
    flat, noun = terms.reshape(count, -1), axes[0] if len(axes) == 1 else "term"
    yield Grouping(flat, noun)
    for lanes in _LANES:
        if lanes < flat.shape[1]:
            padded = np.pad(flat, ((0, 0), (0, -flat.shape[1] % lanes)))
            yield Grouping(padded.reshape(count, -1, lanes).sum(axis=1), noun, lanes=True)


class Run(NamedTuple):
    """What happened to a run of terms, and its effect on each sum."""

    words: str
    effect: Array


def regressed(sums: Sums) -> Finding | None:
    """One run of terms that accounts for the errors, or two; or else one for each sum."""
    if not (sums.errors.size and sums.terms[0].size > 1 and np.isfinite(sums.terms).all()):
        return None
    whole = sums.terms.reshape(sums.errors.size, -1).sum(axis=1)
    if sums.is_explained(-whole) or sums.is_explained(whole):  # which says nothing of terms
        return None
    scale = np.maximum(sums.slack, np.median(np.abs(sums.errors)) * 1e-4)
    ways = [way for way in groupings(sums.terms, sums.axes) if way.terms.shape[1] > 1]
    totals = [np.pad(way.terms.cumsum(axis=1), ((0, 0), (1, 0))) for way in ways]

    def misfit(errors: Array) -> float:
        return round(float(np.sqrt(np.mean(np.square(errors / scale)))), 3)

    def best(errors: Array, verbs: dict[int, str]) -> Run:
        runs = []
        for way, running in zip(ways, totals, strict=True):
            start, stop, sign = _best_run(running / scale[:, None], errors / scale)
            effect = sign * (running[:, stop] - running[:, start])
            runs.append(Run(verbs[sign].format(way.words(start, stop)), effect))
        return min(runs, key=lambda run: misfit(errors - run.effect))

    verbs = {-1: "leaving out {}", 1: "adding {} twice"}
    first = best(sums.errors, verbs)
    if sums.is_explained(first.effect):
        return sums.finding("terms", first.words)
    alone = best(sums.errors + whole, {1: "keeping only {}", -1: "keeping only {}, negated,"})
    if sums.is_explained(alone.effect - whole):
        return sums.finding("terms", alone.words)
    if misfit(sums.errors - first.effect) < 0.85 * misfit(sums.errors):
        for _ in range(2):  # each run's ends are found better once the other's effect is gone
            second = best(sums.errors - first.effect, verbs)
            first = best(sums.errors - second.effect, verbs)
            if sums.is_explained(first.effect + second.effect, 2):
                return sums.finding("terms", f"{first.words} and {second.words}")
    each = (_each_by_itself(sums, way, running) for way, running in zip(ways, totals, strict=True))
    return _by_tile(sums) or next(filter(None, each), None)


def _best_run(totals: Array, errors: Array) -> tuple[int, int, int]:
    """The ends and the sign, from the running totals [sums, groups + 1]."""
    length = totals.shape[1] - 1
    every = np.arange(length + 1)
    coarse = every[:: 1 << (length // _ENDS).bit_length()]
    squares, along = np.einsum("sg,sg->g", totals, totals), errors @ totals
    found = []
    for starts, stops in ((every, every[-1:]), (every[:1], every), (coarse, coarse)):
        sizes = squares[starts, None] + squares[stops] - 2 * totals[:, starts].T @ totals[:, stops]
        products = along[stops] - along[starts, None]
        costs = np.where(starts[:, None] < stops, sizes - 2 * np.abs(products), np.inf)
        i, j = np.unravel_index(costs.argmin(), costs.shape)
        found.append((costs[i, j], int(starts[i]), int(stops[j]), 1 if products[i, j] > 0 else -1))
    return min(found, key=lambda item: item[0])[1:]


def _each_by_itself(sums: Sums, way: Grouping, totals: Array) -> Finding | None:
    """Sums that each keep one run of their terms, but not all the same one."""
    length = way.terms.shape[1]
    if way.lanes or sums.errors.size < 16:
        return None
    ends = [n for n in range(1, length) if length <= _FEW_GROUPS or n % 8 == 0 or n > length - 8]
    runs = [(0, end) for end in ends] + [(end, length) for end in ends]
    for tile in {-(-length // parts) for parts in (3, 4, 8, 16, 32)}:
        runs += [(start, min(start + tile, length)) for start in range(0, length, tile)]
    starts, stops = np.array(runs).T
    effects = totals[:, stops] - totals[:, starts] - totals[:, -1:]
    fits = np.abs(sums.errors[:, None] - effects) <= 2 * sums.slack[:, None]
    # Among many runs one may fit by chance, and as often fits another sum's result.
    others = np.roll(sums.errors + totals[:, -1], 1) - totals[:, -1]
    by_chance = np.abs(others[:, None] - effects) <= 2 * sums.slack[:, None]
    if fits.any(axis=1).mean() < 0.97 or by_chance.any(axis=1).mean() > 0.5:
        return None
    common = Counter(fits.argmax(axis=1)[fits.any(axis=1)].tolist()).most_common(3)
    examples = "; ".join(f"{times} hold {way.words(*runs[run])}" for run, times in common)
    subject = f"{fits.any(axis=1).sum()} of the {sums.errors.size} {sums.subject} tried"
    return Finding("terms", f"{subject} hold the sum of only a part of their terms: {examples}.")


def _by_tile(sums: Sums) -> Finding | None:
    """How many times each tile of the terms is counted, by least squares."""
    flat = sums.terms.reshape(sums.errors.size, -1)
    for tile in (2**power for power in range(10, -1, -1)):
        if not 2 < (tiles := -(-flat.shape[1] // tile)) <= min(_FEW_GROUPS, len(flat) // 2):
            continue
        totals = np.add.reduceat(flat, np.arange(tiles) * tile, axis=1)
        changes = np.rint(np.linalg.lstsq(totals, sums.errors)[0]).astype(int)
        if sums.is_explained(totals @ changes, 2):
            times = listed([str(change + 1) for change in changes], 24)
            what = f"tiles of {tile} terms" if tile > 1 else "terms"
            return sums.finding("terms", f"counting the {tiles} {what} {times} times")
    return None


def whole_divisor(totals: Array, right: Array | int, sums: Sums) -> int | None:
    """The whole number that gives the errors, if it divides the totals in place of the right."""
    fitted = (totals @ totals) / (totals @ (totals / right + sums.errors))
    if not 0.5 < fitted < 2**31:
        return None
    divisor, most = round(fitted), int(np.max(right))
    fits = [sums.is_explained(totals / n - totals / right) for n in (divisor, divisor + 1)]
    # Where rounding hides the difference from the next, any slight gain would be some divisor.
    is_natural = abs(divisor - most) <= 1 or divisor in (most + -most % n for n in _LANES)
    return divisor if fits[0] and (is_natural or not fits[1]) else None
