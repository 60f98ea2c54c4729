"""tensorop fuzz."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

from typer import Argument, Context, Option

from ..api import fuzzing
from ..api.subjects import TIMEOUT
from ..cases.fuzzing.limits import LARGEST, TRAITS
from ..cases.saving import FAILURES
from . import kernels, options, reporting
from .cases import junit_of
from .report_files import check_report_paths, write_report
from .terminal import conclude, progress, use_colour


def _flag(name: str, text: str) -> Any:
    return Option(f"--{name}", help=text)


@kernels.parameter_options
@reporting.tolerance_options()
def fuzz(
    context: Context,
    op: Annotated[
        str,
        Argument(metavar="OPERATOR", help="An operator, or your own reference as FILE.py:NAME."),
    ],
    kernel: kernels.Kernels = None,
    exec: kernels.Exec = None,
    arrays: kernels.Arrays = "numpy",
    backend: Annotated[str | None, Option(metavar="NAME", help="Fuzz numba or opencl.")] = None,
    device: options.Device = None,
    dtype: Annotated[
        str | None,
        Option(
            metavar="TYPE,...",
            help="The data's type (default float32), and any other operand's as NAME=TYPE.",
        ),
    ] = None,
    quantized: Annotated[bool, _flag("quantized", "Give integers scales and zero points.")] = False,
    in_place: Annotated[bool, _flag("in-place", "The output is written over an input.")] = False,
    rank: Annotated[
        int | None, Option(metavar="N", help="The first operand has so many axes.")
    ] = None,
    shapes: Annotated[
        str | None,
        Option(
            metavar="TEXT", help="Patterns such as 'a=M,16*K b=16*K,64', or one for all: 'M,N'."
        ),
    ] = None,
    multiple: Annotated[
        int, Option(metavar="N", help="Each operand's last axis is a multiple of this.")
    ] = 1,
    max_size: Annotated[int, Option(metavar="N", help="No axis is longer.")] = LARGEST,
    contiguous: Annotated[bool, _flag("contiguous", "Inputs are dense and aligned.")] = False,
    finite: Annotated[bool, _flag("finite", "Inputs hold no NaN or infinity.")] = False,
    without: Annotated[
        str, Option(metavar="NAME,...", help=f"Leave out any of {', '.join(TRAITS)}.")
    ] = "",
    empty: Annotated[bool, _flag("empty", "Try scalars and empty tensors too.")] = False,
    param: reporting.Params = None,
    seconds: Annotated[
        float | None, Option(metavar="S", help="Search this long (default 10, without --cases).")
    ] = None,
    cases: Annotated[int | None, Option(metavar="N", help="Stop after so many cases.")] = None,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same cases.")] = 0,
    shard: options.Shard = None,
    timeout: kernels.Timeout = TIMEOUT,
    save: Annotated[str, Option(metavar="DIR", help="The folder for the failing case.")] = FAILURES,
    as_json: options.Json = False,
    junit: reporting.Junit = None,
    force: options.Force = False,
    **given: Any,
) -> None:
    """Find the smallest case that your kernel gets wrong.

    Sizes, values, memory layouts and the parameters that your kernel takes are all varied. Any
    option of the operator, such as --axis or --stride, fixes that parameter. A failure is shrunk,
    explained and saved as a golden file.

    A kernel refuses a case by raising NotImplementedError, or by returning or exiting with 77. The
    exit code is 2 if no case was checked.
    """
    check_report_paths(junit, force=force)
    own = ("op", "param", "as_json", "junit", "force")  # the other options are the verb's keywords
    keywords = {name: x for name, x in context.params.items() if name not in own and x is not None}
    with progress("fuzzing") as advance, redirect_stdout(sys.stderr):
        report = fuzzing.fuzz(
            op, params=reporting.named_values(param), progress=advance, **keywords
        )
    if junit:
        write_report(junit, junit_of(report, "tensorop fuzz"))
    conclude(report, as_json, lambda: report.text(use_colour()))
