"""Bounds for attention and for rope.

A result is the sum of p * v over the keys. Three things move it: the rounding of each probability
p to the operands' type, the error of each score, which changes p by that share of itself, and the
sums. docs/tolerances.md has the measured margins.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from ....ops import Job
from ....ops.declaration import Inputs
from ....ops.generic import Value, maximum
from ....ops.reference.attention import Block, blocks, head_axes, powers
from ....tensors.dtypes import FLOAT32, Array, DType
from ....tensors.rounding import round_to_float
from ...compare.precision import accepted_narrowings
from ..engines import PLAIN, Engine
from ..estimates import Coordinates, Estimate, Formula
from .bound import Bound
from .functions import PointwiseBound
from .losses import close_loss, length_of, quick_noise, quick_truncation

_ROUNDINGS = 3  # roundoffs of the terms' 2-norm: a rounding's deviation is 0.43, and this is seven
_WAYS = (  # in which model code writes attention out in a 16-bit type
    ("products", "scores"),
    ("scores",),
    ("scaled queries",),
    ("queries scaled for exp2",),
    ("scaled queries", "scores"),
    ("scaled queries", "scaled keys", "scores"),
)
_CAPPED_AT_ONCE = ("scores", "capped scores")  # as onnxruntime does, in float32 between the two


class AttentionBound(Bound):
    @cached_property
    def terms(self) -> int:
        return self.job.inputs[1].shape[head_axes(self.job.params)[2]]

    @property
    def narrow(self) -> DType | None:
        """Probabilities are rounded for the second product, whatever the output's type."""
        dtype = self.job.inputs[0].dtype
        return dtype if dtype.size == 2 else None

    @cached_property
    def text(self) -> str:
        rounded = f", probabilities rounded to {self.narrow}" if self.narrow else ""
        return f"what scores and sums in {self.accumulator} lose{rounded}, and half an ulp"

    @cached_property
    def cut(self) -> float:
        """The share that a product may lose where its factors are cut to `input_precision`."""
        narrowings = accepted_narrowings(self.job.inputs[0].dtype, self.tolerance.input_precision)
        return 4 * max((narrowing.roundoff for narrowing in narrowings), default=0)

    @cached_property
    def rounding(self) -> float:
        """The share by which a term of the result may be rounded."""
        return self.cut + (self.narrow.roundoff if self.narrow else 0)

    @cached_property
    def truncating(self) -> bool:
        """Whether matrix units may have done the work."""
        return self.accumulator is FLOAT32 and self.rounding > 0

    def variants(self) -> Iterator[Bound]:
        yield from self.that_round(*_WAYS)
        if self.job.params.softcap:
            yield from self.that_round(_CAPPED_AT_ONCE)

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        arrays = np.zeros((3, *job.out.shape))
        result, noise, drift = (x.transpose(head_axes(job.params)) for x in arrays)
        # Beside the rounding of probabilities, float32 is close enough to clear most elements.
        is_quick = self.narrow and engine is not PLAIN and not self.rounds
        pending = np.full(result.shape[:3], not is_quick)
        if is_quick:
            for block in blocks(job, inputs, np.float32):
                (result[block.at], noise[block.at], drift[block.at]), slip = self._quick(block)
                pending[block.at] = slip > self.rounding / 20
        for block in blocks(job, inputs, np.float64, pending):
            result[block.at], noise[block.at], drift[block.at] = self._quick(block)[0]
        operands = dict(zip(("result", "noise", "drift"), arrays, strict=True))
        return Formula(self._estimate, operands | {"close_noise": 0.0, "close_drift": 0.0})

    def _estimate(
        self, result: Value, noise: Value, drift: Value, close_noise: Value, close_drift: Value
    ) -> Estimate:
        underflow = (self.terms + 1) * self.accumulator.tiny
        return Estimate(result, maximum(noise, close_noise), drift + close_drift + underflow)

    def _slip(self, product: Array, length: Array, score: Array | float) -> Array:
        """The error of a score, from its scaled product and the 2-norm of that one's terms."""
        root, size = math.sqrt(self.job.inputs[0].shape[3]), np.abs(product)
        slip = quick_noise(size, length, root, self.roundoff) + self.cut * (size + 2 * length)
        if self.truncating:
            slip += self.roundoff * quick_truncation(size, length, root, 0.5)
        capped = self.job.params.softcap or 0  # tanh is approximated to a share of its range
        return np.asarray(slip + self.roundoff * (8 + 4 * np.abs(score) + 2 * capped))

    def _scores(self, block: Block) -> tuple[Array, Array | None]:
        """And for a variant that rounds them, how far apart two right ones may lie."""
        params, q, k, factor = self.job.params, block.q, block.k, self.job.params.scale
        if not (self.rounds and (narrow := self.narrow)):
            return block.scores(params, (q * factor) @ k.T), None

        def step(name: str, values: Array) -> Array:
            return round_to_float(values, narrow) if name in self.rounds else values

        if "scaled keys" in self.rounds:
            root = step("scaled keys", np.array(math.sqrt(abs(factor))))
            k, factor = step("scaled keys", k * root), np.copysign(root, factor)
        if "scaled queries" in self.rounds:
            q, factor = step("scaled queries", q * factor), 1.0
        if "queries scaled for exp2" in self.rounds:
            q, factor = step("queries scaled for exp2", q * (factor / math.log(2))), math.log(2)
        products = q @ k.T
        error = self._slip(products, np.sqrt(np.square(q) @ np.square(k).T), products)

        def pushed(sign: int) -> Array:
            """With each inexact value at one end of its error."""
            scaled, rest = step("products", products + sign * error) * factor, params
            # Multiplying by the factor and dividing by its inverse differ next to a tie.
            is_inexact = scaled != scaled.astype(np.float32)
            scaled = step("scores", scaled + is_inexact * sign * 3 * self.roundoff * np.abs(scaled))
            if "capped scores" in self.rounds:
                capped = np.tanh(scaled / params.softcap) * params.softcap
                scaled = step("capped scores", capped + sign * 8 * self.roundoff * np.abs(capped))
                rest = params | {"softcap": None}
            return block.scores(rest, scaled, lambda values: step("scores", values))

        low, high = pushed(-1), pushed(1)
        spread = np.where(low > -np.inf, np.abs(high - low), 0) if "scores" in self.rounds else None
        return (low + high) / 2, spread

    def _quick(self, block: Block) -> tuple[Estimate, Array]:
        """The estimate, and each row's score error. The heaviest key stands for all in that."""
        scores, spread = self._scores(block)
        heaviest = np.arange(len(scores)), scores.argmax(axis=1)
        peak = scores[heaviest][:, None]
        weights = powers(scores, peak)
        share = 1 / np.maximum(weights.sum(axis=1, keepdims=True), 1)
        result = block.mix(weights, scores) * share
        size, drift = np.abs(result), np.zeros_like(result)
        if spread is not None:
            moved = weights * np.expm1(np.minimum(spread, 30)) * share
            drift = block.mix(moved, scores, np.abs) + moved.sum(axis=1, keepdims=True) * size
        is_empty, value = peak == -np.inf, block.v[heaviest[1]]
        top = np.where(is_empty, 0, value * share)
        weights[heaviest] = 0
        others = np.sqrt(block.mix(np.square(weights, out=weights), scores, np.square)) * share
        products = block.q * block.k[heaviest[1]] * self.job.params.scale
        slip = self._slip(products.sum(1)[:, None], length_of(products)[:, None], peak)
        slip = np.where(is_empty, 0, slip)
        length = others + np.abs(top)
        root = np.sqrt(block.high - block.low)[:, None].astype(top.dtype)
        noise = self.rounding * (_ROUNDINGS * others + np.abs(top))
        noise += slip * (others + np.abs(top - share * result))
        noise += quick_noise(size, length, root, self.roundoff)
        # A whole row shares the error of its divisor.
        drift += size * (self.cut + self.roundoff * (8 + 2 * root))
        if self.truncating:
            drift += self.roundoff * quick_truncation(size, length, root, 0.0)
        return _within_values(result, noise, drift, np.abs(block.v).max(axis=0)), slip[:, 0]

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        batch, head, query, column = (at[axis] for axis in head_axes(job.params))
        wanted = np.zeros([job.out.shape[axis] for axis in head_axes(job.params)[:3]], bool)
        wanted[batch, head, query] = True
        found = np.zeros((3, query.size))
        for block in blocks(job, inputs, wanted=wanted):
            chosen = (batch == block.at[0]) & (head == block.at[1]) & np.isin(query, block.at[2])
            rows = np.searchsorted(block.at[2], query[chosen])
            found[:, chosen] = self._close(block, rows, block.v.T[column[chosen]])
        return dict(zip(("result", "close_noise", "close_drift"), found, strict=True))

    def _close(self, block: Block, rows: Array, values: Array) -> Estimate:
        """For elements of these rows, each with its own column of values."""
        scores, q = self._scores(block)[0], block.q * self.job.params.scale
        slips = self._slip(q @ block.k.T, np.sqrt(np.square(q) @ np.square(block.k).T), scores)
        exponentials = powers(scores, scores.max(axis=1, keepdims=True))
        total = np.maximum(exponentials.sum(axis=1, keepdims=True), 1)
        weights = exponentials / total
        swings = _swings(scores, slips)[rows]
        slips = np.where(weights > 0, slips * weights, 0)
        values = np.where(weights[rows] + swings > 0, values, 0)
        result = (weights[rows] * values).sum(axis=1)
        deviations = values - result[:, None]
        # Probabilities that are equal, or round to one value, may all err the same way.
        dtype = self.narrow or self.accumulator
        keys = np.stack([round_to_float(weights, each) for each in (self.accumulator, dtype)], 1)
        bins = np.array([[np.unique(way, return_inverse=True)[1] for way in row] for row in keys])
        errors = np.maximum(self.rounding * weights, np.minimum(weights, dtype.tiny / 2))
        # The divisor is the sum of the rounded probabilities, or of those before.
        rounded = [_binned_length(errors[rows] * x, bins[rows]) for x in (values, deviations)]
        noise = _ROUNDINGS * np.maximum(*rounded)
        noise += _binned_length(slips[rows] * deviations, bins[rows])
        of_terms = close_loss(exponentials[rows] * values, self.accumulator, self.truncating)
        of_total = close_loss(exponentials, self.accumulator).drift / total[:, 0]
        # The additions of a token that repeats round alike, in a way that depends on the scaling.
        repeats = self.roundoff * _binned_length(np.sign(weights), bins)
        leaning = (of_total + repeats + _binned_length(errors, bins) + length_of(slips) / 2)[rows]
        drift = of_terms.drift / total[rows, 0] + leaning * np.abs(result)
        noise += of_terms.noise / total[rows, 0] + (swings * np.abs(deviations)).sum(axis=1)
        return _within_values(result, noise, drift, np.abs(values).max(axis=1))


def _swings(scores: Array, slips: Array) -> Array:
    """Where a score's error is over 1, the probability that its key may get, however light."""
    heaviest = scores.argmax(axis=1, keepdims=True)
    peak = scores.max(axis=1, keepdims=True)
    slips = slips + np.take_along_axis(slips, heaviest, axis=1)
    is_vague = np.isfinite(scores) & (slips > 1)
    return np.where(is_vague, np.exp(np.minimum(scores - peak + slips, 0)), 0)


def _within_values(result: Array, noise: Array, drift: Array, largest: Array) -> Estimate:
    """Even where the scores have no digits left, a result is some mean of the values."""
    reach = np.abs(result) + largest
    return Estimate(result, np.fmin(noise, reach), np.fmin(drift, reach))


def _binned_length(terms: Array, bins: Array) -> Array:
    """The 2-norm of each row, or if more, that of its sums under any of its [way, key] bins."""
    binned = [
        max(np.linalg.norm(np.bincount(way, row)) for way in ways)
        for row, ways in zip(terms, bins, strict=True)
    ]
    return np.maximum(length_of(terms), binned)


class RotationBound(PointwiseBound):
    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        a, cos, b, sin = self.accuracy.factors(job, inputs)
        operands = {"result": engine.values(job, inputs), "a": a, "cos": cos, "b": b, "sin": sin}
        return Formula(self._estimate, operands)
