"""Checking case after case until one fails or the budget is spent."""

import math
import time
from collections.abc import Iterable
from itertools import chain

from ...checks.compare.results import TensorReport
from ...checks.explain.conditions import Outcomes, traits_of
from ...checks.progress import Progress
from ...checks.validate.sample import shares_sums
from ...tensors.errors import Unsupported
from ..case import UNSTEADY, Case, Subject, check_case
from ..kernels.kernel import Kernel
from .drawing import Space
from .report import Failure, FuzzReport, case_text
from .shrinking import Shrinker, specials_in, way_of

SECONDS = 10.0
_LEAST_CASES = 70  # by which sizes have reached their largest
_OTHERS, _CONDITION_SECONDS = 120, 1.5  # for finding what the failing cases share
_TELLING = 24  # elements of an output, in fewer of which a finding may be chance
_TELLING_ROWS = 4  # of a softmax or a norm, which has one sum to go by in each


def _extent(case: Case) -> tuple[int, int]:
    """The bits in its counts of rows and of elements. A kernel's time may go with either."""
    specs = (*case.job.inputs, case.job.out)
    rows = max(math.prod(x.shape[:-1]) for x in specs)
    return rows.bit_length(), max(x.size for x in specs).bit_length()


def _is_telling(case: Case) -> bool:
    job = case.job
    if job.op.roles.reduced_axes and shares_sums(job):
        length = math.prod(job.out.shape[axis] for axis in job.op.roles.reduced_axes(job))
        return job.out.size >= max(_TELLING, _TELLING_ROWS * length)
    return job.out.size >= _TELLING


class Search:
    def __init__(self, space: Space, subject: Subject, report: FuzzReport) -> None:
        self.space, self.subject, self.report = space, subject, report
        own = space.op.own_parameters
        report.unvaried = [name for name in space.held if name in own and name not in space.fixed]
        self.times: dict[tuple[int, int], float] = {}  # the best for cases of each extent
        self.first_passed: Case | None = None

    def run(
        self, numbers: Iterable[int], seconds: float | None, cases: int | None, progress: Progress
    ) -> None:
        is_default = seconds is None and cases is None
        seconds = seconds or (math.inf if cases else SECONDS)
        most = cases or math.inf
        report, start, done = self.report, time.monotonic(), 0.0
        for number in numbers:
            case = self.space.draw(report.seed, number, special=report.smallest is None)
            report.total += 1
            if self._fits(case, seconds / 10) and self._ends_at(case, seconds):
                break
            if report.total == 1:
                start = time.monotonic()  # a JIT's first compilation is not the search's time
                self.times.clear()
            share = max((time.monotonic() - start) / seconds, report.total / most)
            if is_default:  # a JIT that compiles for each new size gets up to thrice the time
                share = max(min(share, report.total / _LEAST_CASES), share / 3)
            progress(share - done)
            if (done := share) >= 1:
                break

    def _fits(self, case: Case, seconds: float) -> bool:
        """On an interpreter or a simulator, one large case could take the whole budget."""
        rows, elements = _extent(case)
        seconds = max(seconds, 4 * min(self.times.values(), default=math.inf))
        return not self.times or any(
            taken * 2 ** max(rows - its_rows, elements - its_elements) <= seconds
            for (its_rows, its_elements), taken in self.times.items()
        )

    def _ends_at(self, case: Case, seconds: float) -> bool:
        """A failure that needs special values ends nothing, since it may hide an ordinary one."""
        report, result = self.report, self._check(case)
        report.counts["skipped" if result is None else result.status] += 1
        if result:
            self.first_passed = self.first_passed or case
            report.longest = max([report.longest, *(n for x in case.inputs for n in x.shape)])
            report.unsteady += UNSTEADY in result.findings
            if result.loose:
                report.loose_rules[result.rule] += 1
        if result is None or result.status != "failed":
            return False
        report.smallest = self._shrunk(case, result, min(max(seconds, SECONDS), 6 * SECONDS))
        return not specials_in(report.smallest.case)

    def _check(self, case: Case, explain: bool = False) -> TensorReport | None:
        start, extent = time.monotonic(), _extent(case)
        try:
            result = check_case(case, self.subject, explain)
        except Unsupported as refusal:
            self.report.refusal = self.report.refusal or str(refusal)
            return None
        if result.actual:
            self.times[extent] = min(self.times.get(extent, math.inf), time.monotonic() - start)
        return result

    def _shrunk(self, found: Case, result: TensorReport, seconds: float) -> Failure:
        shrinker = Shrinker(self.space, self._check, found, result)
        # If what passed before fails now, the kernel or its device is broken for good.
        if self.first_passed is None or self._check(self.first_passed):
            if way_of(result) == "hang" and isinstance(self.subject, Kernel) and self.times:
                patience = max(10 * max(self.times.values()), 0.5)
                self.subject.timeout = min(self.subject.timeout, patience)
            shrinker.shrink(self.report.seed, seconds)
        case, result = shrinker.case, shrinker.report
        failure = Failure(case, result, found, shrinker.nearest_passing or self.first_passed)
        if way_of(result) == "values":
            failure.report = self._explained(case, result, found)
            failure.condition = None if specials_in(case) else self._condition(failure)
        return failure

    def _condition(self, failure: Failure) -> str | None:
        """From further cases of up to twice the sizes at which it was found."""
        outcomes, deadline = Outcomes(), time.monotonic() + _CONDITION_SECONDS
        largest = 2 * max([8, *(size for x in failure.found.inputs for size in x.shape)])
        others = (self.space.draw(self.report.seed, n, False, largest) for n in range(_OTHERS))
        for case in chain([failure.case], filter(None, [failure.passing]), others):
            result = self._check(case) if self._fits(case, _CONDITION_SECONDS / 10) else None
            if result is not None:
                outcomes.add(case.job.op.name, traits_of(case.job), result.status)
            if time.monotonic() > deadline:
                break
        return next(iter(outcomes.conditions()), None)

    def _explained(self, case: Case, result: TensorReport, found: Case) -> TensorReport:
        """A few elements fit many mistakes and show no pattern, so a larger case has the say."""
        again = self._check(case, explain=True)
        if again is None or again.status != "failed":
            result.notes.append("It passed when it was run again: look for a race or stale state.")
            return result
        if _is_telling(case) or specials_in(case):
            return again
        deadline = time.monotonic() + 2
        largest = max([9, *(2 * size for x in case.inputs for size in x.shape)])
        others = (self.space.draw(self.report.seed, n, False, largest) for n in range(100))
        for other in (found, *others):
            if not _is_telling(other) or specials_in(other) or other.layouts != case.layouts:
                continue
            if (larger := self._check(other, explain=True)) is not None and larger.statistics:
                kinds, where = {finding.kind for finding in larger.findings}, case_text(other)
                again.findings = [f for f in again.findings if f.kind in {*kinds, UNSTEADY.kind}]
                kinds -= {finding.kind for finding in again.findings}
                new = (f for f in larger.findings if f.kind in kinds)
                again.findings += [f._replace(text=f"On {where}: {f.text}") for f in new]
                break
            if time.monotonic() > deadline:
                break
        return again
