"""Checking suites and goldens.

The verbs on many cases take `jobs` processes. They are spawned, so a script that asks for more than
one needs Python's usual `if __name__ == "__main__"`.
"""

from collections.abc import Callable
from contextlib import closing
from typing import Any

from ..cases.causes import Causes
from ..cases.overrides import PARAMETERS, refuse_unused
from ..cases.references import own_operator
from ..cases.results import CaseResult, CasesReport
from ..cases.runner import Runner
from ..cases.selection import Entries, Filter
from ..cases.subjects import OurBackend
from ..cases.workers import with_progress
from ..checks.compare.tolerance import OPTIONS, Tolerance
from ..checks.explain.conditions import Outcomes
from ..checks.progress import Progress, no_progress
from ..tensors.errors import unknown
from ..tensors.float_environment import with_subnormals
from .arguments import Path, Several, several
from .subjects import TIMEOUT, Code, started, subject_of, take_kernel


def list_cases(paths: Several, only: Several, tags: Several, shard: str | None) -> Entries:
    """The name, path and tags of each chosen case in suites, goldens and folders of either."""
    return Entries(several(paths), Filter.parse(several(only), several(tags), shard))


@with_subnormals
def validate_cases(
    paths: Several,
    *,
    actual: Path | None = None,
    lanes: str = "little",
    exec: str | None = None,
    arrays: str = "numpy",
    timeout: float = TIMEOUT,
    reference: Code | None = None,
    backend: str | None = None,
    device: str | None = None,
    threads: int | None = None,
    jobs: int = 1,
    only: Several = None,
    tags: Several = None,
    shard: str | None = None,
    fail_fast: bool = False,
    allow_unsupported: bool = False,
    default_tolerance: bool = False,
    explain: bool = True,
    on_result: Callable[[CaseResult], None] | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> CasesReport:
    """Check suites and goldens on a backend (numba by default), a `kernel`, or outputs in a folder.

    The keywords are the options of `tensorop validate cases`, with tolerances and any operator's
    parameters among them. With `on_result`, each case's result goes there as it comes, and the
    report keeps only the counts.
    """
    kernel = take_kernel(options)
    subject = subject_of(kernel, exec, actual, backend, device, threads, arrays, timeout, lanes)
    for name in options.keys() - OPTIONS.keys() - PARAMETERS.keys():
        raise unknown("option", name, [*OPTIONS, *PARAMETERS])
    tolerance = Tolerance.parse({name: options.pop(name, None) for name in OPTIONS})
    overrides = {name: value for name, value in options.items() if value is not None}
    own = None if reference is None else own_operator(reference)
    runner = Runner(subject, tolerance.to_json(), default_tolerance, overrides, own)
    entries = list_cases(paths, only, tags, shard)
    refuse_unused(overrides, entries.in_every_shard())
    report = CasesReport(subject.name, entries.count, allow_unsupported)
    causes, outcomes = Causes(), Outcomes()
    with started(subject), closing(runner.results(entries, jobs, explain, causes)) as results:
        report.flushes_subnormals = isinstance(subject, OurBackend) and subject.is_flushing
        for result in with_progress(results, entries.count, progress):
            report.counts[result.status] += 1
            if explain and result.traits:
                outcomes.add(result.operator, result.traits, result.status)
            if result.loose_rule:
                report.loose_rules[result.loose_rule] += 1
            (on_result or report.cases.append)(result)
            if fail_fast and report.status_of(result) not in ("passed", "skipped"):
                break
    if explain:
        report.causes, report.conditions = list(causes.groups.values()), outcomes.conditions()
    return report
