"""The verdict on one output."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...tensors.rounding import ulp
from ...tensors.subnormals import Flushed
from ...tensors.tensor import Spec, Tensor
from ..compare.elements import Pair
from ..compare.measurement import Measurement, measure
from ..compare.results import TensorReport
from ..compare.tolerance import DEFAULT, Rule, same_quantization
from ..progress import Progress, no_progress
from .derived import decide, judge_by_bound, trial_piece
from .engines import PLAIN
from .exact import judge_by_rule
from .expectation import Expectation


@np.errstate(all="ignore")
def judge(
    expectation: Expectation,
    actual: Tensor,
    name: str = "out",
    own: bool = False,
    progress: Progress = no_progress,
) -> Measurement:
    """`own` marks the output as the work of one of our backends."""
    if isinstance(actual, Flushed):
        from .flushing import judge_flushed  # which few devices need

        output = Tensor(actual.data, actual.dtype, actual.quant)
        return judge_flushed(expectation, output, partial(judge, name=name, own=own))
    job, bound = expectation.job, expectation.bound
    rule = expectation.tolerance.rule(Rule(bound.text if bound else "exact"))
    if problem := _wrong_type(actual.spec, job.out):
        report = TensorReport(name, "failed", actual.spec, job.out, str(rule), problem)
        return Measurement(Pair(actual, actual, rule), report)
    if job.op.check:
        job.op.check(job, expectation.inputs)
    if bound and actual.shape != job.out.shape:
        near = replace(rule, ulp=1, rtol=2.0**-12)  # enough to recognize values that were moved
        return measure(Pair(actual, expectation.expected, near), name)
    judge_by = judge_by_bound if bound else judge_by_rule
    measurement = judge_by(expectation, actual, name, own, progress)
    report = measurement.report
    report.expected = job.out
    if report.passed and expectation.tolerance != DEFAULT and _is_loose(expectation):
        report.loose = True
        report.notes.append("That is looser than the operator's own rule.")
    return measurement


@np.errstate(all="ignore")
def passes(expectation: Expectation, actual: Tensor) -> bool:
    """Only the verdict, on an output of the right type and shape."""
    if expectation.bound:
        return decide(expectation, actual).status == "passed"
    return judge(expectation, actual).report.passed


def _wrong_type(actual: Spec, out: Spec) -> str | None:
    if actual.dtype is not out.dtype:
        return f"the type is {actual.dtype}, not {out.dtype}"
    if actual.quant and not same_quantization(actual._replace(shape=out.shape), out):
        return f"the quantization is {actual.quant}, not {out.quant or 'none'}"
    return None


def _is_loose(expectation: Expectation) -> bool:
    """Whether the tolerance that was given allows more than the default, for most elements."""
    job, given = expectation.job, expectation.tolerance
    atol, rtol, steps = given.atol or 0, given.rtol or 0, given.ulp or 0
    if Rule("", max_mismatch=given.max_mismatch).allowed(job.out.size):
        return True
    if given.is_explicit and not (atol or rtol or steps):
        return False
    own = Expectation(job, expectation.inputs).bound
    if not own:
        return given.is_explicit and (job.out.dtype.is_float or atol >= 1 or rtol > 0 or steps > 0)
    piece = trial_piece(own, None)
    inputs = piece.inputs(expectation.inputs)
    default = own.formula(piece.job, inputs, PLAIN).evaluate()
    if expectation.bound:
        radius = expectation.bound.formula(piece.job, inputs, PLAIN).evaluate().radius
        return bool(np.mean(radius > default.radius) > 0.5)
    step = ulp(default.centre, job.out.dtype) if job.out.dtype.is_float else 1
    limit = np.maximum(atol + rtol * np.abs(default.centre), steps * step)
    return bool(np.mean(np.floor(limit / step) > np.ceil(default.radius / step)) > 0.5)
