"""One pass over an output under a derived bound, a piece at a time."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from ...ops.declaration import Inputs
from ...ops.pieces import Piece, pieces
from ...tensors.dtypes import Array
from ...tensors.tensor import Tensor
from ..compare.statistics import Tally, in_threads
from ..progress import Progress, no_progress
from .bounds.bound import Bound
from .engines import PLAIN, Engine, Usage
from .estimates import Formula, coordinates_of, gather, shares
from .sample import Sampled, sample_of

_CLEAR = 0.99  # nearer to the edge than this, the last digits of a fused centre could matter
_MOST_ACQUITTED = 1 << 12  # in a piece of an output that has failed anyway
_FEW = 1 / 2000  # of a piece; more elements take longer to look at than all its squares do

Result = TypeVar("Result")


@dataclass(eq=False, repr=False)
class Scan:
    """What a verdict needs. `first` is the index of a mismatch."""

    tally: Tally = field(default_factory=Tally)
    first: tuple[int, ...] | None = None
    samples: list[Sampled] = field(default_factory=list)


class Mismatches(NamedTuple):
    """What a failure's report needs. `worst` is the largest share of its bound that one uses."""

    expected: Array
    wrong: Array
    worst: float
    samples: list[Sampled]


class Scanner(NamedTuple):
    """`engines` begin with the quickest, and each later one settles what that leaves open."""

    bound: Bound
    inputs: Inputs
    actual: Tensor
    engines: tuple[Engine, ...]

    def verdict(self, allowed: int, progress: Progress = no_progress) -> Scan:
        """Stop as soon as more than so many elements are known to be wrong."""
        total = Scan()
        for piece, scan in self._each(lambda piece: self._judged(piece, allowed, self.engines)):
            total.tally.add(scan.tally)
            total.first = total.first or scan.first
            total.samples += scan.samples
            progress(piece.job.out.size / self.actual.data.size)
            if total.tally.misplaced or total.tally.mismatches > allowed:
                break
        return total

    def mismatches(self) -> Mismatches:
        """Every mismatch, and the expected output. Where a piece has too many for a closer look
        at each, they are those of the quick bound."""
        out = self.bound.job.out
        expected, wrong = np.empty(out.shape, out.dtype.storage), np.empty(out.shape, bool)
        worst, samples = 0.0, []
        engine = next(engine for engine in self.engines if not engine.is_rough)
        for piece, found in self._each(lambda piece: self._marked(piece, engine)):
            expected[piece.box], wrong[piece.box] = found.expected, found.wrong
            worst = max(worst, found.worst)
            samples += found.samples
        return Mismatches(expected, wrong, worst, samples)

    def may_pass(self, piece: Piece, allowed: int) -> bool:
        tally = self._judged(piece, allowed, (PLAIN,)).tally
        return not tally.misplaced and tally.mismatches <= allowed

    @np.errstate(all="ignore")
    def misfit(self, piece: Piece) -> float:
        """How many elements of a piece are outside the quick bound, plus a fraction for ties."""
        used = self._used(piece, PLAIN)[1].shares
        return float(np.count_nonzero(used > 1) + np.minimum(used, 1).mean())

    def _each(self, work: Callable[[Piece], Result]) -> Iterable[tuple[Piece, Result]]:
        job, engine = self.bound.job, self.engines[0]
        parts = pieces(job, *engine.limits(job))
        # Kernels and BLAS have threads of their own.
        threaded = engine is PLAIN and not job.op.terms and len(parts) > 4
        return zip(parts, in_threads(work, parts) if threaded else map(work, parts), strict=True)

    def _used(self, piece: Piece, engine: Engine) -> tuple["_Look", Usage]:
        inputs, actual = piece.inputs(self.inputs), self.actual[piece.box]
        formula = self.bound.formula_for(piece.job, inputs, engine, actual)
        look = _Look(self.bound, piece, inputs, actual, formula)
        return look, engine.usage(formula, actual, self._key(piece, engine))

    def _key(self, piece: Piece, engine: Engine) -> Hashable:
        return self.bound, piece.job, engine.is_rough

    @np.errstate(all="ignore")
    def _judged(self, piece: Piece, allowed: int, engines: tuple[Engine, ...]) -> Scan:
        engine, *later = engines
        look, usage = self._used(piece, engine)
        scan = Scan(Tally(max_abs_error=usage.error, bound_used=usage.worst))
        if usage.worst > _CLEAR:
            # The worst element alone settles most failures.
            doubtful = np.array([usage.shares.argmax()])
            used = look.shares(doubtful)
            if allowed or used[0] <= 2 - _CLEAR:
                doubtful = np.flatnonzero(usage.shares > _CLEAR)
                if engine.is_rough and doubtful.size > _FEW * usage.shares.size:
                    return self._judged(piece, allowed, tuple(later))
                used = look.shares(doubtful, allowed)
            if later and not look.is_certain(doubtful, used):
                return self._judged(piece, allowed, (PLAIN,))
            scan.tally = look.tally(doubtful, used, usage)
            if scan.tally.mismatches:
                at = coordinates_of(doubtful[used > 1][0], piece.job.out.shape)
                scan.first = tuple(int(cut.start + at[axis]) for axis, cut in enumerate(piece.box))
        scan.samples = look.sampled()
        return scan

    @np.errstate(all="ignore")
    def _marked(self, piece: Piece, engine: Engine) -> Mismatches:
        look, usage = self._used(piece, engine)
        wrong = np.array(usage.shares > 1)
        unsettled = np.flatnonzero(usage.shares == math.inf)
        if engine is not PLAIN and not look.is_certain(unsettled, np.zeros(1)):
            return self._marked(piece, PLAIN)
        flat, used = wrong.reshape(-1), usage.shares.reshape(-1)
        flat[unsettled] = look.shares(unsettled, unsettled.size) > 1
        suspects = np.flatnonzero(flat & (used < math.inf))
        if suspects.size <= _MOST_ACQUITTED:
            flat[look.acquitted(suspects[used[suspects].argsort()])] = False
        worst = usage.shares.max(initial=0, where=wrong & (usage.shares < math.inf))
        expected = engine.expected(look.formula, piece.job.out, self._key(piece, engine))
        return Mismatches(expected, wrong, float(worst), look.sampled())


class _Look(NamedTuple):
    """Some elements of a piece, judged one by one."""

    bound: Bound
    piece: Piece
    inputs: Inputs
    actual: Tensor
    formula: Formula

    def shares(self, indices: Array, allowed: int = 0) -> Array:
        """Their final shares. Once more than `allowed` have failed, the others are left at 0."""
        job, bound = self.piece.job, self.bound
        at = coordinates_of(indices, job.out.shape)
        formula, actual = self.formula.at(at, job.out.shape), gather(self.actual, at, job.out.shape)
        estimate = formula.evaluate()
        used = shares(actual, estimate, job.out.dtype)
        is_number = np.isfinite(estimate.centre) & ~np.isnan(actual)
        pending = np.flatnonzero((used > _CLEAR) & is_number)
        twins = _first_twins(pending, actual, formula)
        distinct, failed = pending[twins == pending], 0
        for places in bound.batches(job, tuple(axis[distinct] for axis in at)):
            batch = distinct[places]
            if failed > allowed:
                used[batch] = 0
            elif closer := bound.closer(job, self.inputs, tuple(axis[batch] for axis in at)):
                close = formula.at((batch,), indices.shape).replacing(closer).evaluate()
                used[batch] = shares(actual[batch], close, job.out.dtype)
            failed += int(np.count_nonzero(used[batch] > 1))
        used[pending] = used[twins]
        return used

    def acquitted(self, suspects: Array) -> Array:
        """Those that pass a closer look. The mildest come first, and it ends once none does."""
        passes, start, batch = np.zeros(suspects.size, bool), 0, 1
        while start < suspects.size:
            looked = slice(start, start + batch)
            passes[looked] = self.shares(suspects[looked], batch) <= 1
            if not passes[looked].any():
                break
            start, batch = start + batch, 4 * batch
        return np.asarray(suspects[passes])

    def is_certain(self, indices: Array, used: Array) -> bool:
        """Whether a fused centre will do for these: it is finite, and none lies at the edge."""
        centre = self._at(indices)[1]
        return bool(np.isfinite(centre).all() and not (np.abs(used - 1) < 1 - _CLEAR).any())

    def tally(self, indices: Array, used: Array, usage: Usage) -> Tally:
        """The piece's, given the final shares of these and that all others pass."""
        actual, centre = self._at(indices)
        wrong, others = used > 1, usage.shares.max(initial=0, where=usage.shares <= _CLEAR)
        return Tally(
            mismatches=int(wrong.sum()),
            misplaced=int((wrong & ~(np.isfinite(actual) & np.isfinite(centre))).sum()),
            nans=int((np.isnan(actual) & ~wrong).sum()),
            infinities=int((np.isinf(actual) & ~wrong).sum()),
            max_abs_error=usage.error,
            bound_used=float(max(used.max(), others)),
        )

    def _at(self, indices: Array) -> tuple[Array, Array]:
        shape = self.piece.job.out.shape
        at = coordinates_of(indices, shape)
        return gather(self.actual, at, shape), self.formula.at(at, shape).evaluate().centre

    def sampled(self) -> list[Sampled]:
        places, at = sample_of(self.bound.job).within(self.piece.box)
        if not places.size:
            return []
        shape = self.piece.job.out.shape
        actual = gather(self.actual, at, shape)
        return [Sampled(self.piece, places, at, actual, self.formula.at(at, shape))]


def _first_twins(places: Array, actual: Array, formula: Formula) -> Array:
    """For each place, the first with the same output and the same operands of the formula.

    Constant inputs put every element in doubt, and one closer look then does for all.
    """
    operands = [x for x in formula.operands.values() if isinstance(x, np.ndarray)]
    keys = np.array([x[places] for x in (actual, *operands)])
    order = np.lexsort(keys)
    is_first = np.diff(keys[:, order], prepend=np.nan).any(axis=0)
    twins = np.empty_like(places)
    twins[order] = places[order[is_first]][is_first.cumsum() - 1]
    return twins
