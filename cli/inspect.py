"""tensorop inspect."""

import json
import sys
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from typer import Argument, Exit, Option

from ..checks.compare.matching import Selection
from ..checks.compare.results import element_text
from ..checks.compare.summary import Summary, summarise
from ..checks.progress import part_of
from ..checks.wording import safe, table
from ..tensors.dtypes import Array
from ..tensors.dumps import Dump, open_dump
from ..tensors.errors import TensoropError, Unreadable
from ..tensors.rounding import decode
from ..tensors.subscripts import sliced
from ..tensors.tensor import Spec, Tensor
from . import options
from .compare import DUMP_HELP, Ignore, Only
from .terminal import print_json, progress, remark, say

MAX_SLICE = 1 << 20
QUICK = 1 << 28  # elements that are summarised in a second or two
_CASE_KEYS = ("op", "params", "tolerance", "source")
_HEADINGS = ["min", "max", "mean", "NaN", "inf", "zeros"]


def inspect(
    file: Annotated[str, Argument(metavar="FILE", help=DUMP_HELP)],
    subscript: Annotated[
        str | None,
        Option("--slice", metavar="INDEX", help="Print these elements, such as 0,:,2:5 or ..."),
    ] = None,
    stats: Annotated[
        bool | None,
        Option("--stats/--no-stats", help="Read every element (default: up to 2^28 of them)."),
    ] = None,
    only: Only = None,
    ignore: Ignore = None,
    dtype: options.Dtypes = None,
    shape: options.Shapes = None,
    as_json: options.Json = False,
) -> None:
    """Show each tensor's type, shape, quantization, range, mean and special values.

    Range and mean are of the finite elements; for a quantized tensor, of its codes.
    """
    dump = replace(
        open_dump(file),
        dtype=options.input_dtypes(dtype, ()).get(""),
        shape=options.input_shapes(shape, ()).get(""),
    )
    names = Selection(only or (), ignore or ()).pick(dump.sources, dump.ordered)
    if not names:
        raise TensoropError(f"{file}: no tensors to show")
    if subscript is not None and len(names) > 1:
        raise TensoropError(f"--slice takes one tensor, not {len(names)}; pick it as FILE:NAME")
    values = None if subscript is None else _values(dump.read(names[0], guess=True), subscript)
    specs, errors = _listing(dump, names)
    elements = sum(spec.size for spec in specs.values())
    summaries = {}
    if stats or (stats is None and elements <= QUICK):
        with progress("reading") as advance:
            for name in specs:
                tensor = dump.read(name, guess=True)
                summaries[name] = summarise(tensor, part_of(advance, len(specs)))
    elif stats is None:
        remark(f"note: {elements:,} elements are only listed; --stats reads them all")
    case = {key: dump.metadata[key] for key in _CASE_KEYS if key in dump.metadata}
    if as_json:
        tensors = [_json(name, spec, summaries.get(name), values) for name, spec in specs.items()]
        unread = [{"name": name, "reason": str(error)} for name, error in errors.items()]
        print_json({"tensors": tensors, "case": case or None, "unread": unread})
    else:
        _print(case, specs, summaries, values)
        for name, error in errors.items():
            say(f"not read: {safe(name)} ({safe(error)})")
    if any(_is_fault(dump, name, error) for name, error in errors.items()):
        raise Exit(2)


def _listing(dump: Dump, names: list[str]) -> tuple[dict[str, Spec], dict[str, TensoropError]]:
    """One tensor that cannot be read hides no other."""
    specs, errors = {}, {}
    for name in names:
        try:
            specs[name] = dump.read(name, guess=True, listing=True).spec
        except TensoropError as error:
            errors[name] = error
    if not specs:
        raise errors[names[0]]
    return specs, errors


def _is_fault(dump: Dump, name: str, error: TensoropError) -> bool:
    """Whether a file is damaged, and not merely of a kind that cannot be shown."""
    source = dump.sources[name]
    return not (isinstance(error, Unreadable) or source.spare or source.headerless)


def _values(tensor: Tensor, subscript: str) -> Array:
    part = sliced(tensor, subscript)
    if part.data.size > MAX_SLICE:
        raise TensoropError(f"a slice has at most {MAX_SLICE:,} elements, not {part.data.size:,}")
    return decode(part.dense(), part.dtype)


def _json(name: str, spec: Spec, summary: Summary | None, values: Array | None) -> dict[str, Any]:
    figures = summary._asdict() if summary else dict.fromkeys(Summary._fields)
    shown = {} if values is None else {"values": values.tolist()}
    return {"name": name, **spec.to_json(), **figures, **shown}


def _print(
    case: dict[str, Any],
    specs: dict[str, Spec],
    summaries: dict[str, Summary],
    values: Array | None,
) -> None:
    if case:
        rows = [[key, safe(_case_text(value))] for key, value in case.items() if value != {}]
        say(table(rows) + "\n")
    headings = ["tensor", "type", "shape", *(_HEADINGS if summaries else [])]
    headings.append("quantization" if any(spec.quant for spec in specs.values()) else "")
    say(table([headings, *(_row(name, spec, summaries.get(name)) for name, spec in specs.items())]))
    if values is not None:
        say("\n" + np.array2string(values, 100, threshold=sys.maxsize, floatmode="unique"))


def _case_text(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    return "  ".join(
        f"{key}={json.dumps(item, separators=(',', ':'))}" for key, item in value.items()
    )


def _row(name: str, spec: Spec, summary: Summary | None) -> list[str]:
    cells, quant = [safe(name), spec.dtype.name, str(list(spec.shape))], str(spec.quant or "")
    if summary:
        cells += ("" if end is None else element_text(end, spec.dtype) for end in summary[:2])
        cells.append("" if summary.mean is None else f"{summary.mean:.6g}")
        cells += (f"{n:,}" for n in (summary.nans, summary.infinities, summary.zeros))
        if summary.real_range:
            quant += "; real {:.6g} to {:.6g}".format(*summary.real_range)
    return [*cells, quant]
