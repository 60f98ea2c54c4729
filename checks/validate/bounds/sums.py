"""Bounds for sums of products, sums, means and products."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ....ops import Job
from ....ops.declaration import Inputs
from ....ops.generic import Value, absolute, clip, maximum, minimum, rounded, sqrt, where
from ....ops.pieces import piece_around, taps_of
from ....tensors.dtypes import FLOAT32, Array
from ....tensors.tensor import Tensor, boxes
from ...compare.precision import Narrowing, accepted_narrowings
from ..engines import PLAIN, Engine
from ..estimates import Coordinates, Estimate, Formula, coordinates_of, gather
from ..variants import narrowed
from .bound import Bound, operand, stepwise
from .losses import close_loss, length_of, quick_noise, quick_truncation

_SORTED_AT_ONCE = 1 << 21  # terms

# Orders in which partial sums dwarf the result, whatever the inputs' own order.
_ORDERS: dict[str, Callable[[Array], Array]] = {
    "in ascending order": lambda terms: _in_sequence(np.sort(terms)),
    "in descending order": lambda terms: _in_sequence(-np.sort(-terms)),
    "by sign": lambda terms: _in_sequence(terms.clip(min=0)) + _in_sequence(terms.clip(max=0)),
}


def _in_sequence(terms: Array) -> Array:
    return np.asarray(terms.cumsum(axis=1)[:, -1], np.float64)


@lru_cache(256)
def bare(job: Job) -> Job:
    """The job without its bias and its clamp. The bias is its last operand."""
    count = job.slot(job.op.roles.bias) or len(job.inputs)
    return replace(job.unclamped(), names=job.names[:count], inputs=job.inputs[:count])


@dataclass(frozen=True, eq=False, repr=False)
class SumBound(Bound):
    """A sum or a mean. The formula works on the sum, and divides by `count` last."""

    order: Callable[[Array], Array] | None = None  # sums rows of terms, in place of the reference
    rounds_sum: bool = False  # before the bias is added or the count divides it

    @cached_property
    def terms(self) -> int:
        blank = np.broadcast_to(0.0, self.job.inputs[0].shape)
        return math.prod(self.accuracy.terms(self.job, blank).shape[len(self.job.out.shape) :])

    @cached_property
    def text(self) -> str:
        return f"what a sum of {self.terms:,} terms in {self.accumulator} loses, and half an ulp"

    @property
    def truncating(self) -> bool:
        return False

    def variants(self) -> Iterator[Bound]:
        if self.narrow and self.accuracy.counts:
            name = f"the sum rounded to {self.narrow} before the division"
            yield replace(self, variant=name, rounds_sum=True)
        yield from self._orders()

    def _orders(self) -> Iterator[Bound]:
        if self.accumulator.size >= 4 and 1 < self.terms <= _SORTED_AT_ONCE:
            reach = 2 * math.sqrt(self.terms)
            for name, order in _ORDERS.items():
                yield replace(self, variant=f"the terms summed {name}", order=order, reach=reach)

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        sums, factors = bare(job), inputs[: len(bare(job).inputs)]
        count = self.count(job)
        total = self._ordered(job, inputs) / count if self.order else engine.values(sums, factors)
        operands = {
            "total": total,
            "squares": engine.squares(sums, factors),
            "count": count,
            "bias": operand(job, inputs, job.op.roles.bias, 0.0),
            "root": math.sqrt(self.terms),
            "thorough": 0.0 if engine.is_rough else 1.0,
            "underflow": (self.terms + 1) * self.accumulator.tiny,
            "noise": 0.0,
            "drift": 0.0,
        }
        if job.limits:
            operands["low"], operands["high"] = job.limits
        return Formula(self._estimate, operands)

    def count(self, job: Job) -> Value:
        return np.multiply(self.accuracy.counts(job), 1.0) if self.accuracy.counts else 1.0

    def _estimate(
        self,
        total: Value,
        squares: Value,
        count: Value,
        bias: Value,
        root: Value,
        thorough: Value,
        underflow: Value,
        noise: Value,
        drift: Value,
        low: Value = None,
        high: Value = None,
    ) -> Estimate:
        """All but `count` are in units of the result. `noise` and `drift` are the least allowed."""
        roundoff, centre, length = self.roundoff, total + bias, sqrt(squares * (1 / count))
        size = maximum(absolute(total), absolute(centre))  # the bias may come first or last
        noise = maximum(quick_noise(size, length, root, roundoff), noise)
        if self.truncating:
            alike = thorough * where(size < root * length, size / (root * length), 1.0)
            drift = maximum(roundoff * quick_truncation(size, length, root, alike), drift)
        drift = drift + 2 * roundoff * size + underflow
        if self.rounds_sum and self.narrow:
            error = (noise + drift) * count
            sums, spread = stepwise(lambda round: round.inexact(total * count, error), self.narrow)
            centre, drift = sums / count + bias, drift + spread / count
        if low is not None:
            lowest, highest = (clip(centre + sign * (noise + drift), low, high) for sign in (-1, 1))
            room = minimum((highest - lowest) / (noise + drift), 1.0)  # none well inside the clamp
            return Estimate(clip(centre, low, high), noise * room, drift * room + underflow)
        return Estimate(centre, noise, drift)

    def rows(self, job: Job, inputs: Inputs, at: Coordinates) -> Array:
        """The terms of some outputs, as [output, *terms]."""
        x = inputs[0]
        stored = self.accuracy.terms(job, x.data)
        return Tensor(stored[at] if job.out.shape else stored[None][at], x.dtype).values()

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        terms, count = self.rows(job, inputs, at), gather(self.count(job), at, job.out.shape)
        bias = gather(operand(job, inputs, job.op.roles.bias, 0.0), at, job.out.shape)
        first = np.broadcast_to(bias, len(terms))[:, None]
        # A window's channels may come first or last.
        orders = [terms, np.moveaxis(terms, 1, -1)] if terms.ndim > 2 else [terms]
        rows = [np.hstack([first, order.reshape(len(terms), -1)]) for order in orders]
        if terms.ndim > 2 or first.any():  # the kernel may be flipped, and the bias come last
            rows.append(rows[-1][:, ::-1])
        losses = [close_loss(row, self.accumulator, self.truncating) for row in rows]
        noise, drift = np.max(losses, axis=0)
        total, length, root = rows[0].sum(axis=1), length_of(rows[0]), math.sqrt(self.terms)
        noise = np.maximum(noise, quick_noise(total, length, root, self.roundoff))
        squares = np.square(length_of(rows[0][:, 1:])) / count
        return {
            "squares": np.where(squares < math.inf, squares, 0),
            "thorough": np.ones(len(terms)),
            "noise": noise / count,
            "drift": drift / count,
        }

    def typical(self, job: Job, inputs: Inputs, at: Coordinates) -> float:
        """What the smaller terms would add up to, so that a few huge ones do not count."""
        sizes = np.abs(self.rows(job, inputs, at)).ravel()
        sizes = sizes[sizes > 0]
        small = np.quantile(sizes, 0.25, method="lower") if sizes.size else 0
        return float(small * math.sqrt(self.terms) / np.max(self.count(job)))

    def _ordered(self, job: Job, inputs: Inputs) -> Array:
        assert self.order
        sums = np.empty(job.out.size)
        step = max(1, _SORTED_AT_ONCE // self.terms)
        for start in range(0, sums.size, step):
            indices = np.arange(start, min(start + step, sums.size))
            terms = self.rows(job, inputs, coordinates_of(indices, job.out.shape))
            terms = terms.reshape(indices.size, -1).astype(self.accumulator.storage)
            sums[indices] = self.order(terms)
        return sums.reshape(job.out.shape)


@dataclass(frozen=True, eq=False, repr=False)
class ProductBound(SumBound):
    """A convolution or a matrix product."""

    narrowing: Narrowing | None = None  # of the factors, before they are multiplied
    by_tap: bool = False  # each tap's sum over channels is rounded, and so is their running total
    largest_product: float = 0.0  # for the global bound

    @cached_property
    def terms(self) -> int:
        return taps_of(self.job)

    @cached_property
    def text(self) -> str:
        terms = f"{self.terms:,} products"
        if self.tolerance.bound == "global":
            terms += ", each as large as the largest,"
        return f"what a sum of {terms} in {self.accumulator} loses, and half an ulp"

    @property
    def truncating(self) -> bool:
        """Whether matrix units may have done the work."""
        is_narrow = self.job.inputs[0].dtype.size <= 2 or bool(self.tolerance.input_precision)
        return is_narrow and self.accumulator is FLOAT32

    def count(self, job: Job) -> Value:
        return 1.0

    def for_inputs(self, inputs: Inputs) -> Bound:
        if self.tolerance.bound != "global":
            return self
        return replace(self, largest_product=_largest(inputs[0]) * _largest(inputs[1]))

    def variants(self) -> Iterator[Bound]:
        factors = self.job.inputs[0].dtype
        for narrowing in accepted_narrowings(factors, self.tolerance.input_precision):
            yield replace(self, variant=f"the factors {narrowing}", narrowing=narrowing)
        if self.narrow and self.job.slot(self.job.op.roles.bias) is not None:
            name = f"the sum rounded to {self.narrow} before the bias"
            yield replace(self, variant=name, rounds_sum=True)
        if self.narrow and (window := self.job.op.roles.window) and window.transposed:
            name = f"each tap's sum rounded to {self.narrow}, and added up in it"
            yield replace(self, variant=name, by_tap=True)
        yield from self._orders()

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        inputs = self._factors(job, inputs)
        formula = super().formula(job, inputs, engine)
        if self.largest_product:
            formula = formula.replacing({"squares": self._global_squares})
        if self.by_tap:
            total, spread = self._by_tap(job, inputs)
            formula = formula.replacing({"total": total, "drift": spread})
        return formula

    @property
    def _global_squares(self) -> float:
        return self.terms * self.largest_product * self.largest_product

    def _factors(self, job: Job, inputs: Inputs) -> Inputs:
        return narrowed(self.narrowing, job, inputs)[1] if self.narrowing else inputs

    def rows(self, job: Job, inputs: Inputs, at: Coordinates) -> Array:
        return np.asarray(np.multiply(*_factors_at(job, inputs, at)))

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        if self.by_tap:
            return {}
        inputs = self._factors(job, inputs)
        operands = dict(super().closer(job, inputs, at))
        operands["squares"] = np.maximum(operands["squares"], self._global_squares)
        if self.truncating:
            operands["drift"] = operands["drift"] + self._subnormal_loss(job, inputs, at)
        return operands

    def _subnormal_loss(self, job: Job, inputs: Inputs, at: Coordinates) -> Array:
        """Matrix units align products by exponent, and a subnormal has the least normal one."""
        least = 2.0 ** job.inputs[0].dtype.min_exponent
        x, weights = (np.abs(side).reshape(len(side), -1) for side in _factors_at(job, inputs, at))
        has_subnormal = (x * weights > 0) & (np.minimum(x, weights) < least)
        raised = np.maximum(x, least) * np.maximum(weights, least) * has_subnormal
        return np.asarray(self.roundoff * min(self.terms, 16) * raised.max(axis=1, initial=0))

    def _by_tap(self, job: Job, inputs: Inputs) -> tuple[Array, Array]:
        narrow = self.narrow
        assert job.op.terms and narrow
        terms = job.op.terms(job, inputs)
        channels = terms.x.shape[1]
        low, high = np.zeros((2, *terms.shape))
        for box, weights, x, _ in terms.blocks():
            taps = terms.taps // max(channels, 1)
            for tap in reversed(range(taps)):  # the reference has flipped the kernel
                left, right = weights[:, :, tap::taps], x[:, tap::taps]
                total, length = left @ right, np.sqrt(np.square(left) @ np.square(right))
                error = quick_noise(total, length, math.sqrt(channels), self.roundoff)
                for sums, part in ((low, total - error), (high, total + error)):
                    part = rounded(part, narrow).reshape(sums[box].shape)
                    sums[box] = rounded(sums[box] + part, narrow)
        return terms.arrange((low + high) / 2), terms.arrange((high - low) / 2)


def _factors_at(job: Job, inputs: Inputs, at: Coordinates) -> tuple[Array, Array]:
    """Both factors of some outputs' products, each as [output, *taps]."""
    if not job.out.shape or max(x.size for x in job.inputs) < len(at[0]) << 16:
        return _factors_in(job, inputs, at)
    found = []  # for so few, widening only what each reads is quicker
    for index in zip(*at, strict=True):
        piece = piece_around(job, list(map(int, index)), 1, 1)
        inside = tuple(np.array([i - cut.start]) for i, cut in zip(index, piece.box, strict=True))
        found.append(_factors_in(piece.job, piece.inputs(inputs), inside))
    x, weights = map(np.concatenate, zip(*found, strict=True))
    return x, weights


def _factors_in(job: Job, inputs: Inputs, at: Coordinates) -> tuple[Array, Array]:
    assert job.op.terms
    terms = job.op.terms(job, inputs)
    origins = terms.arrange(np.arange(job.out.size).reshape(terms.shape))
    group, channel, *position = np.unravel_index(gather(origins, at, job.out.shape), terms.shape)
    x = np.moveaxis(terms.x, range(1, 1 + terms.tap_axes), range(-terms.tap_axes, 0))
    windows = x[(group, *position)]
    return windows, terms.weights[group, channel].reshape(windows.shape)


def _largest(x: Tensor) -> float:
    blocks = (np.abs(x[box].values()) for box in boxes(x.shape, 1 << 20))
    return max(float(sizes.max(initial=0, where=np.isfinite(sizes))) for sizes in blocks)


class MultiplicationBound(Bound):
    """A product of many factors, each of whose roundings is a share of the result."""

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        # A kernel's own float64 product could leave its range on the way.
        operands = {"result": PLAIN.values(job, inputs), "leaning": 0.0}
        return Formula(self._estimate, operands)

    def _estimate(self, result: Value, leaning: Value) -> Estimate:
        size, underflow = absolute(result), (self.terms + 1) * self.accumulator.tiny
        noise = self.roundoff * min(self.terms, 4 * math.sqrt(self.terms))
        return Estimate(result, noise * size, leaning * size + underflow)

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        """Factors near 1 barely change the product, so they round as the terms of a sum do."""
        assert job.op.roles.reduced_axes
        axes = job.op.roles.reduced_axes(job)
        moved = np.moveaxis(inputs[0].values(), axes, range(-len(axes), 0))
        factors = np.abs(moved.reshape(*job.out.shape or (1,), self.terms)[at])
        before = np.exp2(np.log2(factors).cumsum(axis=1) % 1) / factors
        before = rounded(before, self.accumulator)
        exact = before * factors
        lost = np.nan_to_num(rounded(exact, self.accumulator) / exact - 1)
        return {"leaning": 2 * np.abs(lost.cumsum(axis=1)).max(axis=1, initial=0)}
