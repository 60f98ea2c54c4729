"""tensorop compare."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from ..api import comparing
from ..api.comparing import SIDES
from ..checks.compare.tolerance import COMPARE_OPTIONS
from ..tensors.dumps import Dump, open_dump
from ..tensors.errors import TensoropError, about
from ..tensors.quant import Quant
from . import options, reporting
from .report_files import check_report_paths
from .terminal import progress, remark

DUMP_HELP = "FILE, FILE:NAME, -, a model.safetensors.index.json or a folder."
Only = Annotated[
    list[str] | None, Option("--only", metavar="GLOB", help="Take only tensors of such names.")
]
Ignore = Annotated[
    list[str] | None, Option("--ignore", metavar="GLOB", help="Leave out tensors of such names.")
]
Everything = Annotated[bool, Option("--all", help="List every layer, however many there are.")]


@reporting.tolerance_options(COMPARE_OPTIONS)
def compare(
    actual: Annotated[str, Argument(metavar="ACTUAL", help=DUMP_HELP)],
    expected: Annotated[str, Argument(metavar="EXPECTED", help="The side that is trusted.")],
    baseline: Annotated[
        str | None,
        Option(metavar="DUMP", help="Pass what is about as close to EXPECTED as this trusted run."),
    ] = None,
    rel_l2: Annotated[
        float | None, Option("--rel-l2", metavar="X", help="Allow each row this relative L2 error.")
    ] = None,
    kl: Annotated[
        float | None,
        Option("--kl", metavar="X", help="Allow each row of logits this KL divergence."),
    ] = None,
    top_k: Annotated[
        int | None,
        Option(metavar="K", help="Each side's top logit must be among the other's top K."),
    ] = None,
    only: Only = None,
    ignore: Ignore = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="REGEX=TEXT", help="Rewrite the names in ACTUAL before pairing."),
    ] = None,
    order: Annotated[
        str | None,
        Option(metavar="FILE|GLOB,GLOB", help="The order of the layers; a file has one a line."),
    ] = None,
    common: Annotated[
        bool, Option("--common", help="Take only the names that both sides have; count the rest.")
    ] = False,
    subscripts: Annotated[
        list[str] | None,
        Option("--slice", metavar="[SIDE=]INDEX", help="Take a part, such as actual=0,:,2:5."),
    ] = None,
    quant: Annotated[
        list[str] | None,
        Option(metavar="SIDE=SCALE[,ZERO]", help="Quantize actual or expected, as run does."),
    ] = None,
    dtype: options.Dtypes = None,
    shape: options.Shapes = None,
    everything: Everything = False,
    explain: reporting.Explain = True,
    as_json: options.Json = False,
    junit: reporting.Junit = None,
    html: reporting.Html = None,
    force: options.Force = False,
    **tolerance: Any,
) -> None:
    """Compare tensors or whole dumps, and explain how they differ.

    Tensors pair by name, and two lone tensors whatever their names. A missing tensor or another
    shape is a mismatch. By default integers must be equal, and floats within the coarser type's
    rtol: float64 1e-7, float32 1.3e-6, float16 1e-3, bfloat16 1.6e-2, float8 one ulp. A quantized
    tensor meets a float one by real value, within half a step.

    The NAME of --dtype and --shape is actual or expected.
    """
    check_report_paths(junit, html, force=force)
    if actual == expected == "-":
        raise TensoropError("only one side can be standard input")
    if os.path.realpath(actual) == os.path.realpath(expected):
        remark(f"note: both sides are {expected}")
    mine, theirs = _overridden(
        {"actual": open_dump(actual), "expected": open_dump(expected)}, dtype, shape, quant
    )
    parts = options.subscripts(subscripts, SIDES)
    with progress("comparing") as advance:
        report = comparing.compare(
            mine,
            theirs,
            baseline=baseline,
            rel_l2=rel_l2,
            kl=kl,
            top_k=top_k,
            only=only,
            ignore=ignore,
            rename=rename,
            order=_order(order),
            common=common,
            slice={side: part for side in SIDES if (part := parts.of(side))},
            explain=explain,
            progress=advance,
            **tolerance,
        )
    report.is_brief = not everything
    reporting.present(report, f"{actual} against {expected}", as_json, junit, html)


def _overridden(
    dumps: Mapping[str, Dump],
    dtype: list[str] | None,
    shape: list[str] | None,
    quant: list[str] | None,
) -> tuple[Dump, Dump]:
    dtypes, shapes = options.input_dtypes(dtype, SIDES), options.input_shapes(shape, SIDES)
    quants = options.parse_quants(quant, SIDES)
    headerless = [s for s in SIDES if any(x.headerless for x in dumps[s].sources.values())]

    def override(side: str) -> Dump:
        def quant(stored: Quant | None) -> Quant | None:
            return quants[side]

        # A type or shape without a name is meant for the side that cannot tell its own.
        if headerless and side not in headerless:
            given = dtypes.get(side), shapes.get(side)
        else:
            given = dtypes.of(side), shapes.of(side)
        return replace(
            dumps[side], dtype=given[0], shape=given[1], quant=quant if side in quants else None
        )

    return override("actual"), override("expected")


def _order(text: str | None) -> list[str]:
    if text is None or not os.path.exists(text):
        return [name.strip() for name in (text or "").split(",") if name.strip()]
    with about(text), open(text, encoding="utf-8-sig", errors="replace") as file:
        return [line.strip() for line in file if line.strip()]
