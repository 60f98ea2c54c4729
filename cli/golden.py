"""tensorop golden."""

import os
from typing import Annotated

from typer import Argument, Option

from ..api import goldens
from ..backends import usable_cpus
from ..checks.wording import safe
from ..tensors.errors import TensoropError
from . import options
from .terminal import conclude, progress, remark

Inputs = Annotated[
    list[str] | None,
    Option("--input", metavar="[NAME=]FILE", help="An input of the model; repeat it for each."),
]
Profile = Annotated[
    str | None, Option(metavar="NAME", help="The runtime whose arithmetic a model's layers have.")
]


def golden(
    paths: Annotated[
        list[str], Argument(metavar="SUITE...", help="Suites, folders of them, or one model.")
    ],
    output: Annotated[
        str | None, Option("-o", "--output", metavar="DIR", help="The folder for the goldens.")
    ] = None,
    inputs: Inputs = None,
    profile: Profile = None,
    score: Annotated[
        bool, Option("--score", help="Say which known mistakes the cases would catch.")
    ] = False,
    fail_under: Annotated[
        float | None,
        Option(
            metavar="N",
            help="Score, and exit 1 if under N% of the mistakes that can apply are caught.",
        ),
    ] = None,
    only: options.OnlyCases = None,
    tag: options.Tags = None,
    shard: options.Shard = None,
    jobs: options.Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Write each case of the suites as DIR/CASE.safetensors, from the reference.

    The bytes are the same on every run. A rerun redoes only what is missing or out of date, deletes
    nothing, and replaces no file but the same case's golden. Cases that are saturated, or that a
    constant would pass, are named.

    For an ONNX or TFLite model, each layer is a case, and --input gives the model's inputs.
    """
    with progress("writing" if output else "scoring") as advance:
        report = goldens.golden(
            paths,
            output,
            inputs=named_inputs(inputs),
            profile=profile,
            score=score,
            fail_under=fail_under,
            only=only,
            tags=tag,
            shard=shard,
            jobs=jobs or usable_cpus(),
            progress=advance,
        )
    for error in report.errors:
        remark(f"error: {safe(error)}")
    conclude(report, as_json, lambda: str(report))


def named_inputs(texts: list[str] | None) -> dict[str, str] | None:
    """A file without a name has the empty one."""
    named = {}
    for text in texts or ():
        name, path = text.split("=", 1) if "=" in text and not os.path.exists(text) else ("", text)
        if name in named:
            raise TensoropError(f"--input {name or 'without a name'} is given twice")
        named[name] = path
    return named or None
