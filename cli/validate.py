"""tensorop validate."""

import os
import sys
from contextlib import redirect_stdout
from inspect import getdoc
from typing import Annotated, Any

from typer import Argument, Option

from ..api.validating import NO_OUTPUT, validate_jobs
from ..api.validating import validate as validate_arrays
from ..ops import Job
from ..tensors.dtypes import parse_dtype
from ..tensors.errors import TensoropError, about
from ..tensors.files import load_tensor
from ..tensors.tensor import Tensor
from . import options, reporting
from .groups import LazyGroup, command, load_command
from .operators import operator_command, operator_summaries
from .report_files import check_report_paths
from .terminal import progress


@reporting.tolerance_options()
def _validate(
    jobs: list[Job],
    inputs: list[Tensor],
    actual: Annotated[
        str | None, Option(metavar="FILE", help="Your own output, to check in place of a backend.")
    ] = None,
    actual_dtype: Annotated[
        str | None,
        Option(metavar="TYPE", help="Read its bits as this type, as for bfloat16 kept in uint16."),
    ] = None,
    backend: options.CheckedBackend = None,
    device: options.Device = None,
    threads: options.Threads = None,
    explain: reporting.Explain = True,
    as_json: options.Json = False,
    junit: reporting.Junit = None,
    html: reporting.Html = None,
    force: options.Force = False,
    **tolerance: Any,
) -> None:
    """Check a backend, or your own output, against the reference.

    The tolerance is derived from the operator and its inputs; tensorop validate OPERATOR --help
    states it. With --actual, a failure is explained by rerunning the reference with known mistakes.

    OPERATOR may also be FILE.py:NAME, your own numpy or torch function as the reference.
    """
    check_report_paths(junit, html, force=force)
    output: Any = NO_OUTPUT
    if actual is not None:
        with about("--actual-dtype"):
            dtype = None if actual_dtype is None else parse_dtype(actual_dtype)
        if len(jobs) == 1:
            output = load_tensor(actual, dtype, like=jobs[0].out)
        elif dtype:
            raise TensoropError("--actual-dtype is for an operator with one output")
        else:
            output = actual
    with progress("checking") as advance:
        report = validate_jobs(
            jobs, inputs, output, backend, device, threads, explain, advance, **tolerance
        )
    title = f"{jobs[0].op.name}: {actual or backend or 'numba'}"
    reporting.present(report, title, as_json, junit, html)


def _own_command(reference: str) -> Any:
    @reporting.tolerance_options(("atol", "rtol", "ulp"))
    def own(
        inputs: Annotated[list[str], Argument(metavar="INPUT...", help="FILE or FILE:NAME.")],
        actual: Annotated[str, Option(metavar="FILE", help="The output to check.")],
        param: reporting.Params = None,
        explain: reporting.Explain = True,
        as_json: options.Json = False,
        junit: reporting.Junit = None,
        html: reporting.Html = None,
        force: options.Force = False,
        **tolerance: Any,
    ) -> None:
        """Check an output against your own numpy or torch function.

        The tolerance is measured: the function runs in float64, and again at the inputs' precision.
        """
        check_report_paths(junit, html, force=force)
        with redirect_stdout(sys.stderr):
            keywords = reporting.named_values(param) | tolerance
            report = validate_arrays(reference, *inputs, actual=actual, explain=explain, **keywords)
        reporting.present(report, f"{reference}: {actual}", as_json, junit, html)

    return command(own, reference)


def _summaries() -> dict[str, str]:
    return {"cases": "Check suites and golden files.", **operator_summaries()}


def _build(name: str) -> Any:
    if name == "cases":
        return load_command(name)
    if ":" in name:
        return _own_command(name)
    found = operator_command(_validate, name)
    if found is None and (os.path.isdir(name) or name.endswith(("case", ".toml", ".safetensors"))):
        raise TensoropError(f"{name} is no operator; suites and goldens go to validate cases")
    return found


validate = LazyGroup("operator", _summaries, _build, help=getdoc(_validate))
