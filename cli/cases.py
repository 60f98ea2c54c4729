"""tensorop validate cases."""

from typing import Annotated, Any

from typer import Argument, Option

from ..api.subjects import TIMEOUT, is_code
from ..api.suites import list_cases, validate_cases
from ..backends import usable_cpus
from ..cases.results import CaseResult, CasesReport
from ..checks.wording import safe
from . import kernels, options, reporting
from .report_files import check_report_paths, write_report
from .terminal import conclude, print_json, progress, say, use_colour

_OPENCL_PROCESSES = 8  # by default, since each holds a context on the device


@kernels.parameter_options
@reporting.tolerance_options()
def cases(
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Suites, golden files, or folders of either.")
    ],
    actual: Annotated[
        str | None,
        Option(metavar="DIR", help="Check your own outputs, DIR/CASE.npy, .hex, .bin or the like."),
    ] = None,
    lanes: options.Lanes = "little",
    kernel: kernels.Kernels = None,
    exec: kernels.Exec = None,
    arrays: kernels.Arrays = "numpy",
    timeout: kernels.Timeout = TIMEOUT,
    reference: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Your own operator, for goldens that fuzz saved."),
    ] = None,
    backend: options.CheckedBackend = None,
    device: options.Device = None,
    threads: Annotated[
        int | None, Option(metavar="N", help="Kernel threads in each process (default 1).")
    ] = None,
    jobs: options.Jobs = None,
    only: options.OnlyCases = None,
    tag: options.Tags = None,
    shard: options.Shard = None,
    list_only: Annotated[bool, Option("--list", help="Print the cases' names and stop.")] = False,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Stop at the first failure.")] = False,
    allow_unsupported: Annotated[
        bool, Option("--allow-unsupported", help="Succeed though the backend lacks some cases.")
    ] = False,
    default_tolerance: Annotated[
        bool, Option("--default-tolerance", help="Use the operators' tolerances, not the cases'.")
    ] = False,
    explain: reporting.Explain = True,
    as_json: options.Json = False,
    junit: reporting.Junit = None,
    force: options.Force = False,
    **given: Any,
) -> None:
    """Check suites and golden files on a backend or your own kernel, or your outputs for them.

    On --backend reference, a golden that tensorop wrote must match exactly, which finds stale and
    edited files. A missing output fails. The exit code is 2 if a case is unsupported or unreadable,
    or if nothing was checked.

    Any option of an operator, such as --rounding, --profile or --pad, replaces that parameter in
    the cases that take it. Their inputs stay the same, and their results are computed anew.
    """
    check_report_paths(junit, force=force)
    if list_only:
        entries = list_cases(paths, only, tag, shard)
        if as_json:
            records = [{"name": e.name, "file": e.path, "tags": e.tags} for e in entries]
            print_json({"cases": records})
        else:
            for entry in entries:
                say(safe(entry.name))
        return
    results = []

    def on_result(result: CaseResult) -> None:
        if as_json or junit:
            results.append(result)
        if result.rerun and not as_json:
            say(result.text(use_colour()))

    processes = min(usable_cpus(), _OPENCL_PROCESSES) if backend == "opencl" else usable_cpus()
    if exec or any(map(is_code, kernel or ())):  # it may need a whole device or board
        processes = 1
    with progress("checking") as advance:
        report = validate_cases(
            paths,
            actual=actual,
            lanes=lanes,
            kernel=kernel,
            exec=exec,
            arrays=arrays,
            timeout=timeout,
            reference=reference,
            backend=backend,
            device=device,
            threads=threads,
            jobs=jobs or processes,
            fail_fast=fail_fast,
            allow_unsupported=allow_unsupported,
            default_tolerance=default_tolerance,
            explain=explain,
            on_result=on_result,
            progress=advance,
            only=only,
            tags=tag,
            shard=shard,
            **given,
        )
    report.cases = results
    if junit:
        write_report(junit, junit_of(report, "tensorop cases"))
    conclude(report, as_json, report.summary)


def junit_of(report: CasesReport, title: str) -> bytes:
    from ..checks.report.junit import Outcome, junit_xml

    outcomes = (
        Outcome(case.name, report.status_of(case), case.message, case.text() if case.rerun else "")
        for case in report.cases
    )
    return junit_xml(title, outcomes)
