"""Validation: an output against the reference, under a tolerance derived from the job."""

from dataclasses import replace
from functools import partial

import numpy as np

from ..backends import Backend, execute
from ..ops import Job
from ..ops.declaration import Inputs
from ..tensors.tensor import Spec, Tensor
from .bounds import is_float_product
from .comparison import DEFAULT, judge
from .diagnosis import known_mistakes, narrowed_inputs
from .expectation import Expectation, expect
from .mistakes import narrowed
from .pairs import Pair
from .precision import NARROWINGS, narrowings_of
from .reports import TensorReport
from .survey import tally
from .tolerance import Tolerance, plain_rule, same_quantization


def validate_job(
    job: Job,
    inputs: Inputs,
    *,
    actual: Tensor | None = None,
    backend: Backend | None = None,
    tolerance: Tolerance = DEFAULT,
    stored: Tensor | None = None,
    name: str = "out",
    explain: bool = True,
) -> TensorReport:
    """Check either `actual` or what `backend` writes. `stored` is as for `expect`."""
    expectation = expect(job, inputs, tolerance, stored)
    if backend is not None:
        assert actual is None
        actual = execute(job, inputs, backend, expectation.wrong_values())
    assert actual is not None
    return check(expectation, actual, own=backend is not None, name=name, explain=explain)


@np.errstate(all="ignore")
def check(
    expectation: Expectation,
    actual: Tensor,
    *,
    own: bool = False,
    name: str = "out",
    explain: bool = True,
) -> TensorReport:
    """Judge one output. `own` marks it as the work of one of our backends."""
    if problem := _wrong_type(actual.spec, expectation.job.out):
        rule = str(expectation.pair(actual, own).rule)
        return TensorReport(name, "failed", actual.spec, expectation.job.out, rule, problem)
    expectation = _nearest_accepted(expectation, actual)
    report = _check(expectation, actual, own, name, explain)
    if explain and report.statistics and not report.findings:
        report.notes += _narrow_accumulator_remarks(expectation, actual)
    return report


def _check(
    expectation: Expectation, actual: Tensor, own: bool, name: str, explain: bool
) -> TensorReport:
    pair = expectation.pair(actual, own)
    mistakes = None if own else partial(known_mistakes, expectation)
    report = judge(pair, name, explain, known_mistakes=mistakes)
    if not (report.passed and pair.envelope):
        return report
    if not tally(Pair(actual, pair.expected, plain_rule())).mismatches:
        return report
    if is_float_product(expectation.job) and (finding := narrowed_inputs(expectation, actual)):
        report.status, report.findings = "failed", [finding]
        report.problem = "within the bound, but computed from inputs of lower precision"
    elif expectation.weakness:
        report.status, report.problem = "inconclusive", expectation.weakness
        report.notes.append(
            "Give a tolerance (--atol, --rtol or --ulp), or use data whose sums are exact, "
            "such as small integers."
        )
    return report


def _wrong_type(actual: Spec, out: Spec) -> str | None:
    if actual.dtype is not out.dtype:
        return f"the type is {actual.dtype}, not {out.dtype}"
    if actual.quant and not same_quantization(actual._replace(shape=out.shape), out):
        return f"the quantization is {actual.quant}, not {out.quant or 'none'}"
    return None


def _nearest_accepted(expectation: Expectation, actual: Tensor) -> Expectation:
    """With `input_precision`, the best fit among the ways of cutting the factors to it.

    Moving the bound's centre keeps it tight; widening it enough would hide real bugs.
    """
    job, tolerance = expectation.job, expectation.tolerance
    if not (tolerance.input_precision and expectation.bound.envelope and is_float_product(job)):
        return expectation
    least = next(n.fraction_bits for n in NARROWINGS if n.precision == tolerance.input_precision)
    accepted = [n for n in narrowings_of(job.inputs[0].dtype) if n.fraction_bits >= least]
    misses: dict[tuple[int, bool, int], Expectation] = {}
    for narrowing in (None, *accepted):
        candidate = expectation
        if narrowing:
            candidate = expect(*narrowed(narrowing, job, expectation.inputs), tolerance)
            rule = candidate.bound.rule
            rule = replace(rule, text=f"{rule.text}, inputs {narrowing}")
            candidate = replace(candidate, bound=candidate.bound._replace(rule=rule))
        report = _check(candidate, actual, False, "", False)
        if report.passed:
            return candidate
        misses[report.mismatches, report.status == "failed", len(misses)] = candidate
    return misses[min(misses)]


def _narrow_accumulator_remarks(expectation: Expectation, actual: Tensor) -> list[str]:
    job, tolerance = expectation.job, expectation.tolerance
    if job.out.dtype.size != 2 or not expectation.bound.envelope or tolerance.accumulator:
        return []
    narrow = expect(job, expectation.inputs, replace(tolerance, accumulator=job.out.dtype))
    if not _check(narrow, actual, False, "", False).passed:
        return []
    return [f"If your kernel sums in {job.out.dtype}, --accumulator {job.out.dtype} accepts this."]
