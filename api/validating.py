"""Validating one output, or one of our backends, against the reference."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import permutations
from typing import Any

from ..cases.case import Case, Subject, check_case
from ..cases.subjects import Given, OurBackend
from ..checks.compare.results import exchanged
from ..checks.compare.tolerance import OPTIONS, Tolerance
from ..checks.progress import Progress, no_progress, part_of
from ..checks.report import Report
from ..ops import Job
from ..tensors.errors import TensoropError
from ..tensors.float_environment import with_subnormals
from ..tensors.tensor import Tensor
from .arguments import tensor_of
from .jobs import bind_call, split_arguments

NO_OUTPUT: Any = object()  # not None, which a kernel that returns nothing would pass for


@with_subnormals
def validate(
    op: str | Callable[..., Any],
    /,
    *inputs: Any,
    actual: Any = NO_OUTPUT,
    quant: Mapping[str, Any] | None = None,
    backend: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    explain: bool = True,
    progress: Progress = no_progress,
    **keywords: Any,
) -> Report:
    """Check `actual`, or else a backend (numba by default), against the reference.

    The tolerance is derived from the inputs. The keywords atol, rtol, ulp, max_mismatch,
    accumulator, bound and input_precision change it; others are the operator's parameters.

    `op` may be your own reference: a numpy or torch function, or FILE.py:NAME. The tolerance is
    then measured from its own rounding errors.
    """
    tolerance = {name: keywords.pop(name) for name in OPTIONS if name in keywords}
    if callable(op) or ":" in str(op):
        return _validate_own(op, inputs, actual, keywords, Tolerance.parse(tolerance), explain)
    jobs, tensors = bind_call(op, inputs, keywords, quant)
    return validate_jobs(
        jobs, tensors, actual, backend, device, threads, explain, progress, **tolerance
    )


def _validate_own(
    reference: str | Callable[..., Any],
    inputs: Sequence[Any],
    actual: Any,
    keywords: dict[str, Any],
    tolerance: Tolerance,
    explain: bool,
) -> Report:
    from ..cases.references import own_operator

    if actual is NO_OUTPUT:
        raise TensoropError("with your own reference, give the output to check as --actual")
    op = own_operator(reference)
    tensors, params = split_arguments(op, inputs, keywords)
    case = op.case(tensors, params, tolerance)
    return Report([check_case(case, Given(tensor_of(actual, like=case.job.out)), explain)])


def validate_jobs(
    jobs: Sequence[Job],
    inputs: Sequence[Tensor],
    actual: Any = NO_OUTPUT,
    backend: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    explain: bool = True,
    progress: Progress = no_progress,
    **tolerance: Any,
) -> Report:
    """`validate`, for jobs that are already bound: one for each output."""
    if actual is not NO_OUTPUT and (backend or device):
        raise TensoropError("give either --actual or a backend, not both")
    limits, reports = Tolerance.parse(tolerance), []
    for job in jobs:
        subject: Subject
        if actual is NO_OUTPUT:
            subject = OurBackend(backend or "numba", device, threads)
        else:
            subject = Given(tensor_of(_output(actual, job, jobs), like=job.out))
        case = Case(job, inputs, limits, job.output)
        reports.append(check_case(case, subject, explain, part_of(progress, len(jobs))))
    for (job, report), (other, theirs) in permutations(zip(jobs, reports, strict=True), 2):
        if explain and actual is not NO_OUTPUT and not (report or theirs):
            given = Given(tensor_of(_output(actual, job, jobs), like=job.out))
            if check_case(Case(other, inputs, limits), given, explain=False):
                report.findings = [exchanged(other.output)]
    # A forgotten --actual can turn the output into an operand.
    if actual is NO_OUTPUT and not (backend or device):
        note = "This checked tensorop's numba backend; give your own output as --actual."
        reports[0].notes.append(note)
    return Report(reports)


def _output(actual: Any, job: Job, jobs: Sequence[Job]) -> Any:
    """Several outputs come by name, from a mapping or a file, or else in order."""
    if len(jobs) == 1:
        return actual
    if isinstance(actual, str | os.PathLike):
        return f"{os.fspath(actual)}:{job.output}"
    if isinstance(actual, Mapping) and job.output in actual:
        return actual[job.output]
    if isinstance(actual, tuple | list) and len(actual) == len(jobs):
        return actual[jobs.index(job)]
    outputs = " and ".join(job.output for job in jobs)
    raise TensoropError(f"{job.op.name} gives {outputs}, so actual must hold each of them")
