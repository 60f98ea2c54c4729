"""The verdict on one dumped tensor: as a case where its inputs are known, or else for a span."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..cases.case import Case, check_case
from ..cases.subjects import Given
from ..checks.compare.results import Finding, TensorReport
from ..checks.compare.rows import measured_limits, row_errors
from ..checks.compare.tolerance import Tolerance
from ..checks.comparison import compare_rows, compare_tensors
from ..checks.explain.conditions import Traits, traits_of
from ..ops import Job
from ..tensors.dtypes import BFLOAT16, FLOAT16, Array
from ..tensors.rounding import round_to_float
from ..tensors.tensor import Tensor
from .steps import Operand, Step, computes, element_limits, profiled, result, strayed

MARGIN = 2  # the runs that stray already err several times as much as real ones
_MEASURED = f"measured: {MARGIN} times the error, by row, of runs that stray as right kernels may"
_BY_ELEMENT = f"{_MEASURED}; in each element, what a step in its inputs makes"


class Way(NamedTuple):
    steps: Operand
    profile: str


@dataclass(frozen=True)
class Output:
    """A tensor that the node at `index` writes, and the ways to compute it."""

    name: str
    index: int
    span: frozenset[int]  # the nodes that it comes through since the dump
    ways: Mapping[str, Way]  # for each profile that is tried, the likeliest first
    strays: Sequence[Operand]  # from the inputs of each run that strays
    has_known_inputs: bool  # no undumped one is rounded
    is_quantized_anew: bool  # somewhere in the span

    @property
    def likeliest(self) -> Way:
        return next(iter(self.ways.values()))

    def results(self) -> dict[str, Tensor]:
        """For each profile. They share most of their schemes, and each is run once."""
        made: dict[object, Tensor] = {}
        results = {}
        for name, (steps, profile) in self.ways.items():
            key = id(steps), *(id(step.under(profile).scheme) for step in profiled(steps))
            results[name] = made[key] = made.get(key) or result(steps, profile)
        return results

    def strayed_results(self, tolerance: Tolerance) -> list[Tensor]:
        profile, seed = self.likeliest.profile, self.index << 8
        return [strayed(x, profile, tolerance, seed, run) for run, x in enumerate(self.strays)]


@dataclass
class Check:
    """The verdict on one dumped tensor, which the node at `index` wrote."""

    index: int
    span: frozenset[int]
    report: TensorReport
    fits: dict[str, bool]  # the profiles under which it passes, and whether bit for bit
    is_measured: bool = False
    is_recomputed: bool = False  # to within a step, from the digits that its inputs' dumps lack
    own: float | None = None
    accumulated: float | None = None
    case: tuple[Case, Tensor] | None = None  # if it was judged as one: that, and the dumped output
    traits: Traits | None = None  # of that case
    reads_wider: bool | None = None  # whether a 16-bit node passes only with inputs a step off


def judge(out: Output, actual: Tensor, tolerance: Tolerance, explain: bool) -> tuple[Check, Tensor]:
    """The check, and the result that was expected."""
    steps, profile = out.likeliest
    if not (out.has_known_inputs and isinstance(steps, Step) and steps.tensors is not None):
        return _judge_span(out, actual, tolerance, explain)
    check, expected = _judge_case(out, actual, tolerance)
    assert check.case
    case, given = check.case
    # Moving or picking elements gives the same before rounding as after.
    may_be_unrounded = actual.dtype.is_float and out.strays[0] is not steps and computes(case.job)
    if not check.report and may_be_unrounded:
        elements = _element_limits(steps, out.strays[0], tolerance)
        check, expected = _judge_span(out, actual, tolerance, explain, elements)
        check.case = case, given
    elif not check.report and profile != "acl" and _is_unknown_rounding(case.job, check.report):
        check.report.status = "inconclusive"
        check.report.problem = f"it is one code off, and {profile} has no scheme for this job"
    elif not check.report and explain:
        check.report = check_case(case, Given(given))
    if check.report and may_be_unrounded:
        check.reads_wider = check.is_measured
    return check, expected


def _judge_case(out: Output, actual: Tensor, tolerance: Tolerance) -> tuple[Check, Tensor]:
    cases, reports, verdicts = {}, {}, {}
    for name, (step, profile) in out.ways.items():
        assert isinstance(step, Step) and step.tensors is not None
        cases[name] = case = Case(step.under(profile), step.tensors, tolerance, out.name)
        given = actual.reshaped(case.job.out.shape) if actual.shape == step.shape else actual
        if (key := (id(step), id(case.job.scheme))) not in verdicts:
            verdicts[key] = check_case(case, Given(given), explain=False)
        reports[name] = verdicts[key]
    if any(case.job.scheme for case in cases.values()):
        # The default's slack of a code is no evidence for a profile that lacks the operator.
        lacking = [name for name in cases if name != "acl" and not cases[name].job.scheme]
        reports = {n: r for n, r in reports.items() if n not in lacking or r.relative_l2 == 0}
    check, best = _best(out, reports)
    check.case, check.traits = (cases[best], given), traits_of(cases[best].job)
    return check, actual if check.report.relative_l2 == 0 else result(*out.ways[best])


def _element_limits(step: Step, stray: Operand, tolerance: Tolerance) -> Array | None:
    """A row's limit follows its large elements, and would hide an error in the small ones."""
    if not (isinstance(stray, Step) and step.tensors and stray.tensors):
        return None
    pairs = enumerate(zip(step.tensors, stray.tensors, strict=True))
    return element_limits(step, [slot for slot, pair in pairs if not is_same(*pair)], tolerance)


def _judge_span(
    out: Output, actual: Tensor, tolerance: Tolerance, explain: bool, elements: Array | None = None
) -> tuple[Check, Tensor]:
    results = out.results()
    centre, limits = next(iter(results.values())), None
    if not tolerance.is_explicit:
        runs = [x for x in out.strayed_results(tolerance) if x.shape == centre.shape]
        if not all(is_same(x, centre) for x in runs):
            limits = measured_limits(runs, centre, MARGIN, out.is_quantized_anew)
            limits = limits._replace(elements=elements)
            results = {name: _overflowing_as(actual, x, runs) for name, x in results.items()}
        tolerance = replace(tolerance, ulp=0)

    def compare(expected: Tensor, explain: bool) -> TensorReport:
        if limits and actual.shape == expected.shape:
            text = _MEASURED if elements is None else _BY_ELEMENT
            return compare_rows(actual, expected, limits, text, out.name, explain)
        return compare_tensors(actual, expected, tolerance, name=out.name, explain=explain)

    check, best = _best(out, {name: compare(x, False) for name, x in results.items()})
    check.is_measured = limits is not None
    if not check.report and explain:
        check.report = compare(results[best], True)
    if limits and check.report:
        sizes = row_errors(centre, centre).sizes
        if sizes.any() and (limits.errors >= sizes).all():  # zeros would pass
            check.report.status = "inconclusive"
            check.report.problem = "right runs differ too much over so long a span; dump more of it"
        elif _is_narrowed(actual, centre):
            check.report.status = "failed"
            check.report.problem = "its errors are within the limit, but are no rounding noise"
            check.report.findings.append(Finding("precision", "All values are cut to bfloat16."))
    return check, results[best]


def _is_narrowed(actual: Tensor, expected: Tensor) -> bool:
    """A measured limit for float16 may be as wide as a step of bfloat16, so look at the bits."""

    def is_finer(values: Array) -> Array:
        return np.asarray(np.isfinite(values) & (round_to_float(values, BFLOAT16) != values))

    if actual.dtype is not FLOAT16 or is_finer(actual.values()).any():
        return False
    finer = is_finer(np.unique(expected.values()))
    return bool(finer.sum() >= 16 and finer.mean() > 0.5)


def _overflowing_as(actual: Tensor, expected: Tensor, runs: Sequence[Tensor]) -> Tensor:
    """Where right runs disagree on whether an element overflows, either answer is expected."""
    is_comparable = actual.dtype is expected.dtype and actual.shape == expected.shape
    if not (is_comparable and actual.dtype.is_float):
        return expected
    values = actual.values()
    is_open = np.isinf(values) != np.isinf(expected.values())
    if not is_open.any():
        return expected
    is_open &= np.any([x.values() == values for x in runs if x.shape == actual.shape], axis=0)
    return Tensor(np.where(is_open, actual.data, expected.data), expected.dtype, expected.quant)


def _best(out: Output, reports: Mapping[str, TensorReport]) -> tuple[Check, str]:
    """The check under the profile that fits best, and that profile."""
    order = sorted(reports, key=lambda name: (not reports[name], reports[name].derived))
    fits = {name: reports[name].relative_l2 == 0 for name in order if reports[name]}
    return Check(out.index, out.span, reports[order[0]], fits), order[0]


def _is_unknown_rounding(job: Job, report: TensorReport) -> bool:
    """Whether codes are off by one, in an operator that no scheme or specification pins down."""
    is_near = report.tally is not None and report.tally.max_abs_error == 1
    is_pinned = job.scheme or job.op.name == "quantize" or job.op.terms
    return is_near and bool(job.out.quant) and computes(job) and not is_pinned


def is_same(a: Tensor, b: Tensor) -> bool:
    return a is b or np.array_equal(a.data, b.data, equal_nan=a.dtype.is_float)
