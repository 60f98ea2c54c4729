"""Testing a hypothesis about a kernel: compute as it says, and hold the result to the output."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...ops import Job
from ...ops.declaration import Inputs
from ...ops.pieces import Piece, piece_around, pieces
from ...tensors.dtypes import Array
from ...tensors.errors import TensoropError
from ...tensors.tensor import Tensor
from ..compare.results import Finding, Settings
from ..validate.engines import PLAIN
from ..validate.sample import spread
from ..validate.variants import Variant
from ..wording import sentence
from .evidence import bits
from .failure import Failure, Part
from .regions import unwritten

_CLOSER = 4  # an explanation must leave at most 1/4 of the error, as RMS
_TRIAL_OUTPUTS, _TRIAL_INPUTS = 256, 1 << 13  # of the piece on which each is tried first
_TRIAL_WORK = 1 << 25  # elements that the trials of one search may read
_RERUN_ELEMENTS, _RERUN_PRODUCTS = 1 << 19, 1 << 29  # beyond which a rerun takes a sample
_PARTIAL_RERUNS = 4
_MOST = 0.75  # of the large errors, which a partial explanation must give
_BITS, PARTIAL_BITS = 14, 40  # of evidence, so that one of hundreds does not fit by chance
_FITTED = 4  # mismatches, since some constant gives any one of them
_piece_around = lru_cache(4)(piece_around)  # most hypotheses share their job


class Hypothesis(NamedTuple):
    """What the kernel may have done. `compute` gives that result for a piece of `job`, whose
    output begins with the user's and may go on beyond it.

    `name` can begin a sentence. `settings` would make validation accept the result.
    """

    kind: str
    name: str
    job: Job
    compute: Callable[[Piece], Tensor]
    settings: Settings | None = None
    is_known: bool = False  # a common mistake, for which a few elements are evidence enough
    is_fitted: bool = False  # to the output, so that it must give all of it
    is_stepwise: bool = False  # summed tap by tap, which is slow and magnifies any other rounding

    def trial(self, failure: Failure, outputs: int = _TRIAL_OUTPUTS) -> Piece:
        return _piece_around(self.job, failure.evidence.focus, outputs, _TRIAL_INPUTS)

    def results(self, failure: Failure, piece: Piece) -> tuple[Part, Array]:
        """The user's elements within a piece, and the hypothesis' values for them."""
        ends = zip(piece.box, failure.job.out.shape, strict=True)
        box = tuple(slice(min(cut.start, end), min(cut.stop, end)) for cut, end in ends)
        output = self.compute(piece)[tuple(slice(cut.stop - cut.start) for cut in box)]
        values = output.values().ravel()
        return failure.part(box), values if output.dtype.size == 8 else values.astype(np.float64)


def running(kind: str, name: str, job: Job, inputs: Inputs) -> Hypothesis:
    """That the kernel did this other job."""
    return Hypothesis(kind, name, job, lambda piece: PLAIN.output(piece.job, piece.inputs(inputs)))


def varying(failure: Failure, variant: Variant) -> Hypothesis:
    """That it did this variant of the job. The variant is set up for each piece, so that no large
    operand is copied."""

    def compute(piece: Piece) -> Tensor:
        return variant.output(piece.job, piece.inputs(failure.inputs))

    return Hypothesis(variant.kind, variant.name, failure.job, compute)


class Claim(NamedTuple):
    finding: Finding
    is_whole: bool
    is_exact: bool = False


def claims(failure: Failure, hypotheses: Iterable[Hypothesis]) -> Iterator[Claim]:
    """Those that give the whole output, in their order; then the best that give most errors."""
    work, partial = 0, []
    for hypothesis in hypotheses:
        piece = hypothesis.trial(failure)
        work += piece.job.out.size * (1 + failure.taps // 8) + sum(x.size for x in piece.job.inputs)
        if work > _TRIAL_WORK and not hypothesis.is_known:
            break
        fit = Fit(failure, hypothesis)
        if not fit.add(piece):
            continue
        if fit.is_whole and (claim := _rerun(failure, hypothesis)):
            yield claim
        elif fit.share >= _MOST and not hypothesis.is_fitted:
            partial.append(fit)
    if not partial or unwritten(failure.evidence):  # which says more than any of them would
        return
    partial.sort(key=lambda fit: (-fit.share, fit.strays))
    yield from filter(None, (_rerun(failure, fit.hypothesis) for fit in partial[:_PARTIAL_RERUNS]))


def _rerun(failure: Failure, hypothesis: Hypothesis) -> Claim | None:
    job, fit = hypothesis.job, Fit(failure, hypothesis)
    products = _RERUN_PRODUCTS // (8 if hypothesis.is_stepwise else 1)
    most = max(min(_RERUN_ELEMENTS, products // max(failure.taps, 1)), 1)
    is_sampled = failure.job.out.size > most
    limits = min(most // 4 + 1, 1 << 14) if is_sampled else 1 << 16, 1 << 18
    chosen = pieces(job, *limits)
    if is_sampled:
        first = piece_around(job, failure.evidence.focus, *limits)
        others = (chosen[n] for n in spread(len(chosen), 3))
        chosen = [first, *(piece for piece in others if piece.box != first.box)]
    for piece in chosen:
        if not fit.add(piece) or (fit.large >= 64 and fit.share < _MOST / 2 and not fit.is_whole):
            return None
    return fit.claim()


@dataclass
class Fit:
    """Counts and sums over the elements on which a hypothesis has been tried."""

    failure: Failure
    hypothesis: Hypothesis
    elements: int = 0
    unequal: int = 0
    strays: int = 0  # further from the hypothesis than rounding takes them
    wrong: int = 0
    wrong_strays: int = 0
    large: int = 0
    large_given: int = 0
    squared_error: float = 0.0
    squared_residual: float = 0.0
    bits: float = 0.0

    def add(self, piece: Piece) -> bool:
        """False if the operator refuses what the hypothesis gives it."""
        try:
            part, values = self.hypothesis.results(self.failure, piece)
        except TensoropError:
            return False
        is_integer = self.failure.is_integer
        is_equal = (values == part.actual) | (np.isnan(values) & np.isnan(part.actual))
        residuals = np.where(is_equal, 0, np.abs(part.actual.astype(np.float64) - values))
        slack = 0 if is_integer and self.hypothesis.kind == "rounding" else part.slack
        is_given = is_equal | ((residuals > 0) & (residuals <= slack))
        is_finite = np.isfinite(part.errors) & np.isfinite(residuals)
        self.elements += values.size
        self.unequal += _count(~is_equal)
        self.strays += _count(~is_given)
        self.wrong += _count(part.wrong)
        self.wrong_strays += _count(part.wrong & ~is_given)
        self.large += _count(part.large)
        self.large_given += _count(part.large & is_given)
        self.squared_error += float(np.square(part.errors[is_equal | is_finite]).sum())
        self.squared_residual += float(np.square(residuals[is_finite]).sum())
        if self.bits < PARTIAL_BITS and (at := np.flatnonzero(part.wrong & is_given)[:256]).size:
            precision = np.maximum(part.slack[at] * np.where(is_equal[at], 0.5, 1), is_integer / 2)
            self.bits += bits(part.actual[at], part.errors[at], precision)
        return True

    @property
    def share(self) -> float:
        return self.large_given / self.large if self.large else 0.0

    @property
    def is_whole(self) -> bool:
        # Radii may lie far to either side of the rule's median, so a few elements may stray.
        has_radii = self.failure.expectation.bound and not self.failure.is_integer
        may_stray = 0.05 * self.wrong if has_radii or self.hypothesis.is_stepwise else 0
        is_closer = self.squared_residual * _CLOSER**2 <= self.squared_error
        return not self.unequal or (self.strays <= may_stray and is_closer)

    def claim(self) -> Claim | None:
        hypothesis = self.hypothesis
        kind, name, is_fitted = hypothesis.kind, hypothesis.name, hypothesis.is_fitted
        if is_fitted and self.wrong < _FITTED:
            return None
        tried = " tried" if self.elements < self.failure.job.out.size else ""
        places = min(self.wrong, self.elements - self.wrong)  # which are evidence too
        is_likely = hypothesis.is_known or self.bits + places >= _BITS
        if self.is_whole and (places >= _BITS if self.failure.is_inherited_nan else is_likely):
            text = sentence(f"{name} {self._whole_words(tried)}")
            finding = Finding(kind, text).under(hypothesis.settings)
            return Claim(finding, is_whole=True, is_exact=not self.unequal)
        if self.share < _MOST or self.bits < PARTIAL_BITS or is_fitted:
            return None
        where = f"all {self.wrong:,} mismatches{tried}"
        if self.wrong_strays:
            where = f"{self.large_given:,} of the {self.large:,} large errors{tried}"
        if self.strays > self.wrong_strays:
            where += ", though not everywhere else"
        return Claim(Finding(kind, sentence(f"{name} gives your value at {where}")), is_whole=False)

    def _whole_words(self, tried: str) -> str:
        how = "to within rounding" if self.unequal else "exactly"
        if self.strays:
            return f"matches all but {self.strays:,} of the {self.elements:,} elements{tried} {how}"
        if tried:
            return f"matches your output {how} on all {self.elements:,} elements tried"
        if self.unequal and self.failure.is_integer:
            return "comes within one code of your output everywhere"
        return f"reproduces your output {how}"


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))
