"""Bounds for softmax and the normalizations, whose results share the sums of their row."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from ....ops import Job
from ....ops.accuracy import Rounder
from ....ops.declaration import Inputs
from ....ops.generic import Value, absolute, exp, log, maximum, sqrt
from ....ops.kernel.numerics import compute_type
from ....tensors.dtypes import FLOAT64, Array
from ....tensors.tensor import Shape, Tensor
from ..engines import Engine, reduction
from ..estimates import Coordinates, Estimate, Formula, gather
from .bound import Bound, operand, stepwise
from .losses import Loss, close_loss, length_of, quick_noise

# Up to a mean of so many deviations, E[x^2] - E[x]^2 is a right way to take a variance.
_ONE_PASS_MEAN = 2


class RowBound(Bound):
    @cached_property
    def axes(self) -> Shape:
        assert self.job.op.roles.reduced_axes
        return self.job.op.roles.reduced_axes(self.job)

    @cached_property
    def text(self) -> str:
        return f"what sums of {self.terms:,} terms in {self.accumulator} lose, and half an ulp"

    def step(self, round: Rounder, name: str, value: Value, error: Value = None) -> Value:
        """An intermediate with its error, or an exact one, rounded if this variant rounds it."""
        if name not in self.rounds:
            return value
        return round(value) if error is None else round.inexact(value, error)

    def rows(self, x: Tensor, at: Coordinates) -> tuple[Array, Array]:
        """The rows that hold these elements, each once, and the row of each element."""
        kept = [axis for axis in range(x.data.ndim) if axis not in self.axes]
        places = self._row_numbers(x.shape, at)
        first = np.unique(places, return_index=True)[1]
        moved = x.data.transpose(*kept, *self.axes)[None]
        rows = Tensor(moved[(0 * first, *(at[axis][first] for axis in kept))], x.dtype).values()
        return rows.reshape(first.size, self.terms), places

    def sum_numbers(self, job: Job, at: Coordinates) -> Array:
        return self._row_numbers(job.out.shape, at)

    def _row_numbers(self, shape: Shape, at: Coordinates) -> Array:
        starts = tuple(0 * index if axis in self.axes else index for axis, index in enumerate(at))
        return np.unique(np.ravel_multi_index(starts, shape), return_inverse=True)[1]

    def quick_share(self) -> float:
        """The noise in a sum of terms of one sign, as a share of it."""
        root = math.sqrt(max(self.terms, 1))
        return float(quick_noise(1.0, 1 / root, root, self.roundoff))

    def loss(self, terms: Array) -> Loss:
        noise, drift = close_loss(terms, self.accumulator)
        quick = quick_noise(terms.sum(1), length_of(terms), math.sqrt(self.terms), self.roundoff)
        return Loss(np.maximum(noise, quick), drift)


class SoftmaxBound(RowBound):
    def variants(self) -> Iterator[Bound]:
        if self.accuracy.logarithm:
            yield from self.that_round(("sum", "logarithm"), ("logarithm",))
        else:
            yield from self.that_round(("sum",), ("exponentials",))
            yield from map(self.in_tails, self.that_round(("exponentials",)))

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        result = engine.values(job, inputs)
        operands = {
            "result": result,
            "noise": self.quick_share(),
            "drift": 0.0,
            # For exp and the division, and for the errors of the exponents that make up the sum.
            "rest": self.roundoff * (8 + 4 * math.log(max(self.terms, 1))),
        }
        if self.rounds:
            wide = Tensor(result, FLOAT64)
            operands["top"] = engine.values(reduction("reduce_max", wide.spec, self.axes), [wide])
        return Formula(self._estimate, operands)

    def _estimate(
        self, result: Value, noise: Value, drift: Value, rest: Value, top: Value = None
    ) -> Estimate:
        """`noise` and `drift` are shares of the sum, and `top` is the row's largest result."""
        flushed = 2.0 ** compute_type(self.job.out.dtype).min_exponent
        logarithm = result if self.accuracy.logarithm else log(maximum(result, flushed))
        drift = drift + rest + 4 * self.roundoff * absolute(logarithm)
        scale, spread = 1.0 if self.accuracy.logarithm else result, 0.0

        def steps(round: Rounder) -> Value:
            total = exp(-top) if self.accuracy.logarithm else 1 / top
            divisor = self.step(round, "sum", total, total * (noise + rest))
            if self.accuracy.logarithm:
                error = rest if "sum" in self.rounds else noise + rest
                return result - top - self.step(round, "logarithm", log(divisor), error)
            power = result * total
            return self.step(round, "exponentials", power, power * drift) / divisor

        if self.rounds and self.narrow:
            result, spread = stepwise(steps, self.narrow)
        return Estimate(result, scale * noise, scale * drift + flushed + spread)

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        rows, places = self.rows(inputs[0], at)
        powers = np.exp((rows - rows.max(axis=1, keepdims=True)) * job.params.beta)
        noise, drift = self.loss(powers) / powers.sum(axis=1)
        return {"noise": noise[places], "drift": drift[places]}


class NormBound(RowBound):
    """A row's errors are a `gain` on its normalized values and a `shift` of them."""

    def variants(self) -> Iterator[Bound]:
        roles = self.job.op.roles
        ways: list[tuple[str, ...]] = []
        weighted, biased = (self.job.slot(name) is not None for name in (roles.weight, roles.bias))
        value = ("normalized value",) if weighted or biased else ()
        if value:
            ways.append(value)
        if weighted and biased:
            ways += [(*value, "scaled value"), ("scaled value",)]
        for divisor in ("denominator", "reciprocal"):
            ways += dict.fromkeys([(divisor,), (divisor, *value)])
        if self.accuracy.centred:
            ways += [("mean", "reciprocal"), ("mean", "sum of squares", "variance", "reciprocal")]
        elif not self.accuracy.unit_length:
            ways.append(("mean square", "reciprocal", *value))
        yield from self.that_round(*ways)

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        x, roles = inputs[0], job.op.roles
        means = reduction("reduce_mean", x.spec, self.axes)
        square = engine.squares(means, [x])
        mean = engine.values(means, [x]) if self.accuracy.centred else np.zeros(square.shape)
        # Where the difference is all rounding, too large a variance gives too small a radius.
        variance = np.maximum(square - mean * mean, square * 2.0**-44)
        root = math.sqrt(max(self.terms, 1))
        of_mean = Loss(quick_noise(mean, np.sqrt(square) / root, root, self.roundoff), 0.0)
        operands = {
            "result": engine.values(job, inputs),
            "weight": operand(job, inputs, roles.weight, 1.0),
            "bias": operand(job, inputs, roles.bias, 0.0),
            **self._row_errors(mean, variance, of_mean, Loss(self.quick_share(), 0.0)),
        }
        if self.rounds:
            operands |= {"x": x, "mean": mean, "variance": variance}
        return Formula(self._estimate, operands)

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        rows, places = self.rows(inputs[0], at)
        # A power of two moves no rounding, and keeps the squares of float64 in range.
        peak = np.abs(rows).max(axis=1, initial=math.sqrt(job.params.epsilon))
        scale = np.where(np.abs(np.log2(peak)) < 200, 1, np.ldexp(1.0, -np.frexp(peak)[1]))
        rows = rows * scale[:, None]
        mean = rows.mean(axis=1) if self.accuracy.centred else np.zeros(len(rows))
        squares = np.square(rows - mean[:, None])
        shares = np.nan_to_num(self.loss(squares) / squares.sum(axis=1))
        of_mean = Loss(*np.divide(self.loss(rows), self.terms))
        errors = self._row_errors(mean, squares.mean(axis=1), of_mean, Loss(*shares), scale)
        return {name: np.broadcast_to(error, len(rows))[places] for name, error in errors.items()}

    def typical(self, job: Job, inputs: Inputs, at: Coordinates) -> float:
        weight = gather(operand(job, inputs, job.op.roles.weight, 1.0), at, job.out.shape)
        size = float(np.median(np.abs(weight)))
        return size / math.sqrt(self.terms) if self.accuracy.unit_length else size

    def _divisor(self, variance: Value, scale: Value = 1.0) -> Value:
        """The square of what a row is divided by."""
        epsilon = self.job.params.epsilon * scale * scale
        if self.accuracy.unit_length:
            return maximum(variance * self.terms, epsilon)
        return variance + epsilon

    def _row_errors(
        self, mean: Array, variance: Array, of_mean: Loss, of_squares: Loss, scale: Value = 1.0
    ) -> dict[str, Value]:
        """From the loss of the row's mean, and that of its sum of squares as a share of it."""
        gain_noise, gain_drift = of_squares.noise / 2, of_squares.drift / 2 + 8 * self.roundoff
        if not self.accuracy.centred:
            return {"gain_noise": gain_noise, "gain_drift": gain_drift}
        deviation = np.sqrt(self._divisor(variance, scale))
        offset = np.abs(mean) / deviation
        shift_noise, shift_drift = of_mean.noise / deviation, of_mean.drift / deviation
        may_be_one_pass = (offset <= _ONE_PASS_MEAN) | (self.tolerance.bound == "global")
        one_pass = offset * may_be_one_pass
        # The mean's error reaches a one-pass variance, and in part a running (Welford) one.
        coupling, growth = one_pass + 2 / math.sqrt(max(self.terms, 1)), 1 + one_pass * one_pass
        shift = shift_noise + shift_drift
        return {
            "gain_noise": gain_noise * growth + shift_noise * coupling,
            "gain_drift": gain_drift * growth + shift_drift * coupling + shift * shift,
            "shift_noise": shift_noise,
            "shift_drift": shift_drift + 8 * self.roundoff * offset,  # the mean may join the bias
        }

    def _estimate(
        self,
        result: Value,
        weight: Value,
        bias: Value,
        gain_noise: Value,
        gain_drift: Value,
        shift_noise: Value = 0.0,
        shift_drift: Value = 0.0,
        x: Value = None,
        mean: Value = None,
        variance: Value = None,
    ) -> Estimate:
        scaled, size = absolute(result - bias), absolute(weight)
        noise = scaled * gain_noise + size * shift_noise
        drift = scaled * gain_drift + size * shift_drift + 2 * self.roundoff * absolute(bias)
        gain, shift = gain_noise + gain_drift, shift_noise + shift_drift

        def steps(round: Rounder) -> Value:
            square = self._divisor(variance)
            if "mean square" in self.rounds and self.narrow:
                # Of squares that are rounded themselves, which moves their mean a little.
                moved = 2 * gain + 4 * self.narrow.roundoff / math.sqrt(self.terms)
                square = round(self._divisor(round.inexact(variance, variance * moved)))
            if "sum of squares" in self.rounds:
                total = variance * self.terms
                square = self._divisor(round(round.inexact(total, 2 * gain * total) / self.terms))
            deviation = sqrt(square)
            centred = x - self.step(round, "mean", mean, shift * deviation)
            deviation = self.step(round, "denominator", deviation, gain * deviation)
            factor = self.step(round, "reciprocal", 1 / deviation, gain / deviation)
            normal = centred * factor
            normal = self.step(round, "normalized value", normal, gain * absolute(normal) + shift)
            error = None if "normalized value" in self.rounds else noise + drift
            return self.step(round, "scaled value", normal * weight, error) + bias

        spread = 0.0
        if self.rounds and self.narrow:
            result, spread = stepwise(steps, self.narrow)
        return Estimate(result, noise, drift + spread + 2 * self.accumulator.tiny)
