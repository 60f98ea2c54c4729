"""What do the inputs of the wrong elements share: a range, a tie, an intermediate too large?"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...ops.accuracy import Attended, Normalized, Pointwise, Scattered, Softmax, Summed
from ...ops.pieces import aligned
from ...ops.reference import attention
from ...tensors.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, UINT8, Array, DType
from ...tensors.tensor import Tensor
from ..compare.results import Finding
from ..validate.engines import PLAIN
from .evidence import CHANCE, chance
from .failure import Failure
from .normalizers import rows_of

Features = dict[str, Array]
_OVERFLOW_CHANCE = 0.02  # the limit is not fitted, and ordinary data comes nowhere near it
_MOST = 0.25  # of the elements that have the trait must be wrong


class Triggers:
    """The elements of a piece, or its rows where those share their inputs, and which are wrong."""

    def __init__(self, failure: Failure) -> None:
        self.failure, job = failure, failure.job
        self.piece = failure.piece(1 << 16, 1 << 18)
        self.inputs = self.piece.inputs(failure.inputs)
        self.shape = self.piece.job.out.shape
        self.wrong: Any = failure.evidence.counted(failure.evidence.pair[self.piece.box].block())
        self.noun = "elements"
        if job.op.roles.reduced_axes and job.out.shape == job.inputs[0].shape and self.shape:
            self.wrong = rows_of(self.piece, self.wrong.reshape(self.shape)).any(axis=1)
            self.noun = "rows"

    def overflow(self) -> Finding | None:
        if not self._is_searchable():
            return None
        is_float = self.piece.job.inputs[0].dtype.is_float
        limit = _OVERFLOW_CHANCE if is_float else CHANCE
        if is_float and self.failure.evidence.tally.misplaced:
            limit = np.inf  # where all overflow, only the NaN or infinity speaks for it
        intermediates = list(self._intermediates())
        for dtype in (FLOAT32, FLOAT16) if is_float else (INT32, INT16, INT8, UINT8):
            for name, values in intermediates:
                for words, beyond in _beyond(values, dtype, name.startswith("every")):
                    if self._separates(beyond, limit, 0.5):
                        return self._finding("overflow", beyond, f"{name} {words}")
        return None

    def threshold(self) -> Finding | None:
        if not self._is_searchable():
            return None
        found = [trait for item in self._features() for trait in self._ranges(*item)]
        telling = [trait for trait in found if self._separates(trait[0], CHANCE / 100, _MOST)]
        # Among many elements, a range that leaves out only a few is unlikely too, but says little.
        telling = [trait for trait in telling if trait[0].mean() < 0.9]
        curve = self._curve() if not telling or self.failure.evidence.is_gross else None
        if curve or not telling:
            return curve
        return self._finding("inputs", *min(telling, key=lambda trait: trait[0].sum()))

    def _is_searchable(self) -> bool:
        return max(x.data.size for x in self.inputs) <= 1 << 22 and bool(self.wrong.any())

    def _curve(self) -> Finding | None:
        """Errors that vary smoothly with the one operand."""
        job, part = self.piece.job, self.failure.part(self.piece.box)
        if not job.op.elementwise or len(job.inputs) > 1 or part.wrong.sum() < 32:
            return None
        ((name, x),) = self._operands().items()
        values, first = np.unique(x, return_index=True)
        errors = part.errors[first]
        is_smooth = np.sum(np.diff(errors) ** 2) < np.sum(errors**2) / 8 < np.inf
        if first.size < 32 or not is_smooth:
            return None
        worst = np.abs(errors).argmax()
        return Finding(
            "formula",
            f"The error is a smooth function of {name} alone, so the right elements are read and "
            f"the formula differs: most by {errors[worst]:+.3g} at {name} = {values[worst]:.4g}.",
        )

    def _separates(self, has: Array, limit: float, share: float) -> bool:
        wrong, having = int(self.wrong.sum()), int(has.sum())
        if (self.wrong & ~has).any() or wrong < share * having:
            return False
        return chance(wrong, having, has.size) < limit

    def _finding(self, kind: str, has: Array, words: str) -> Finding:
        wrong, having = int(self.wrong.sum()), int(has.sum())
        where = f"the {having:,} {self.noun}"
        if self.noun == "rows" and having <= 4 and self.shape == self.failure.job.out.shape:
            where = f"the rows ({', '.join(map(str, np.flatnonzero(has)))})"
        tried = f", of {has.size:,} tried" if self.shape != self.failure.job.out.shape else ""
        verb = "Far off" if self.failure.evidence.is_gross else "Wrong"
        if wrong == having:
            return Finding(kind, f"{verb} are exactly {where} where {words}{tried}.")
        text = f"{verb} are {wrong:,} of {where} where {words}, and no others{tried}."
        return Finding(kind, text)

    def _operands(self, as_codes: bool = False) -> Features:
        """Of an elementwise job, flat."""
        job, found = self.piece.job, {}
        for slot, (name, x) in enumerate(zip(job.names, self.inputs, strict=True)):
            values = x.values().astype(np.float64) if as_codes else x.real_values()
            if (job.op.elementwise and not job.op.roles.alignment) or slot == 0:
                found[name] = np.broadcast_to(aligned(job, slot, values), self.shape).ravel()
        return found

    def _rows(self) -> Array | None:
        job = self.piece.job
        if not job.op.roles.reduced_axes or not job.inputs[0].size:
            return None
        return rows_of(self.piece, self.inputs[0].real_values())

    def _intermediates(self) -> Iterator[tuple[str, Array]]:
        job, accuracy = self.piece.job, self.piece.job.op.accuracy
        if job.op.elementwise:
            (name, x), *others = self._operands(as_codes=True).items()
            if isinstance(accuracy, Pointwise) and job.inputs[0].dtype.is_float:
                yield f"exp({name})", np.exp(x)
                yield f"exp(-{name})", np.exp(-x)
                yield f"exp(2{name})", np.exp(2 * x)
                yield f"{name}^2", x**2
                yield f"{name}^3", x**3
            for other, y in others[:1]:
                yield f"{name} + {other}", x + y
                yield f"{name} - {other}", x - y
                yield f"{name} * {other}", x * y
            if job.inputs[0].dtype.size > 2:
                yield name, x
        elif isinstance(accuracy, Attended):
            yield from self._scores()
        elif job.op.terms and self.failure.evidence.tally.misplaced:
            yield "a partial sum", self._largest_partial_sums()
        elif (rows := self._rows()) is not None:
            if isinstance(accuracy, Softmax):
                powers = np.exp(rows * job.params.beta)
                yield "some exp(x), with no maximum subtracted,", powers.max(axis=1)
                yield "the sum of exp(x), with no maximum subtracted,", powers.sum(axis=1)
                yield "every exp(x), with no maximum subtracted,", powers.max(axis=1)
            elif isinstance(accuracy, Normalized):
                yield "some x^2", np.square(rows).max(axis=1)
                yield "the sum of x^2", np.square(rows).sum(axis=1)
            if isinstance(accuracy, Normalized | Summed):
                codes = rows_of(self.piece, self.inputs[0].values().astype(np.float64))
                yield "a partial sum", np.abs(codes.cumsum(axis=1)).max(axis=1)

    def _largest_partial_sums(self) -> Array:
        """After each sixteenth of the terms."""
        job = self.piece.job
        assert job.op.terms
        terms = job.op.terms(job, self.inputs)
        largest = np.zeros(terms.shape)
        for box, weights, x, _ in terms.blocks():
            runs = np.array_split(np.arange(terms.taps), min(16, terms.taps))
            totals = np.cumsum([weights[:, :, run] @ x[:, run] for run in runs], axis=0)
            largest[box] = np.abs(totals).max(axis=0).reshape(largest[box].shape)
        return terms.arrange(largest).ravel()

    def _scores(self) -> Iterator[tuple[str, Array]]:
        job = self.piece.job
        products, scores = np.zeros(self.shape), np.full(self.shape, -np.inf)
        axes = attention.head_axes(job.params)
        for block in attention.blocks(job, self.inputs):
            raw = block.q @ block.k.T
            products.transpose(axes)[block.at] = np.abs(raw).max(axis=1, keepdims=True)
            seen = block.scores(job.params, raw * job.params.scale)
            scores.transpose(axes)[block.at] = seen.max(axis=1, keepdims=True)
        yield "some product of q and k, before the scale,", products.ravel()
        yield "some exp(score), with no maximum subtracted,", np.exp(scores).ravel()
        sees_a_key = scores.ravel() != -np.inf
        yield "every exp(score), as the query sees no key,", sees_a_key.astype(np.float64)

    def _features(self) -> Iterator[tuple[str, Array]]:
        job = self.piece.job
        if job.op.elementwise:
            (name, x), *others = operands = self._operands().items()
            yield from operands
            yield from ((f"|{name}|", np.abs(values)) for name, values in operands)
            for other, y in others[:1]:
                yield f"{name} - {other}", x - y
                yield f"{name} * {other}", x * y
            yield f"the fraction of {name}", x - np.floor(x)
        elif isinstance(job.op.accuracy, Scattered):
            yield "the number of updates", self._updates()
        elif (rows := self._rows()) is not None:
            yield "the largest x", rows.max(axis=1)
            yield "the index of the largest x", rows.argmax(axis=1)
            yield "the smallest x", rows.min(axis=1)
            yield "|mean| / deviation", np.abs(rows.mean(axis=1)) / rows.std(axis=1)
            yield "the deviation", rows.std(axis=1)
        if self.noun == "elements":
            expected = self.failure.evidence.pair.expected[self.piece.box].real_values().ravel()
            yield "the expected value", expected
            yield "|expected|", np.abs(expected)

    def _updates(self) -> Array:
        job, (x, indices, updates) = self.piece.job, self.inputs
        zeros, ones = Tensor(np.zeros(x.shape), FLOAT64), Tensor(np.ones(updates.shape), FLOAT64)
        counted = [zeros, indices, ones]
        params = job.params.to_json() | {"reduction": "add"}
        return PLAIN.output(job.op.bind([y.spec for y in counted], params), counted).data.ravel()

    def _ranges(self, name: str, values: Array) -> Iterator[tuple[Array, str]]:
        """The narrowest that holds the wrong ones."""
        if np.isnan(values[self.wrong]).any() or np.isinf(values[self.wrong]).all():
            yield np.isnan(values), f"{name} is NaN"
            yield ~np.isfinite(values), f"{name} is not finite"
            return
        low, high = values[self.wrong].min(), values[self.wrong].max()
        finite = values[np.isfinite(values)]
        below, above = finite[finite < low], finite[finite > high]
        inside = (values >= low) & (values <= high)
        if low == high:
            yield inside, f"{name} = {low:.6g}"
            return
        limits = [f"{name} > {_roundest(below.max(), low):.7g}"] if below.size else []
        limits += [f"{name} < {_roundest(above.min(), high):.7g}"] if above.size else []
        # Noise of one size vanishes beside large values, whatever the kernel does.
        is_small = not below.size if name.startswith("|") else low < 0 < high and len(limits) == 2
        if limits and not is_small:
            yield inside, " and ".join(limits)


def _beyond(values: Array, dtype: DType, is_small: bool) -> Iterator[tuple[str, Array]]:
    if is_small:
        yield f"is 0 or subnormal in {dtype}", values < 2.0**dtype.min_exponent
    elif dtype.is_float:
        yield f"overflows {dtype} (beyond {dtype.max:,.6g})", np.abs(values) > dtype.max
    else:
        yield f"overflows {dtype}", (values > dtype.max) | (values < dtype.min)


def _roundest(outside: float, inside: float) -> float:
    """The number of the fewest digits from `outside` up to, but not, `inside`."""
    middle, low, high = (outside + inside) / 2, *sorted((outside, inside))
    numbers = (0.0, *(float(f"{middle:.{digits}g}") for digits in range(1, 8)))
    return next((n for n in numbers if low <= n <= high and n != inside), outside)
