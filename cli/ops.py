"""tensorop ops."""

from itertools import groupby
from typing import Annotated, Any

from typer import Option

from ..backends import backends_for
from ..checks.wording import table
from ..ops import Operator, all_operators
from ..ops.parameters import REQUIRED, Parameter, Params
from . import options
from .describe import default_text, operand_usage, summary, tolerance_text, types_text
from .terminal import print_json, say

_INTRODUCTION = """\
# Operators

`make docs` writes this page from the operators' declarations; `tensorop run OPERATOR --help` prints
one entry. The types are the first operand's: integers are int8 to int64 and uint8 to uint64, and
floats are float16, bfloat16, float32 and float64. A parameter `zero_point` is `--zero-point` in the
shell. The tolerance is the one that `tensorop validate` applies by default."""


def ops(
    as_json: options.Json = False,
    markdown: Annotated[bool, Option("--markdown", help="Print the full reference page.")] = False,
) -> None:
    """List the operators with their operands, types and backends."""
    operators = sorted(all_operators().values(), key=lambda op: (_family(op), op.name))
    if as_json:
        print_json({"operators": [_record(op) for op in operators]})
    elif markdown:
        say(_page(operators))
    else:
        say(table([["OPERATOR", "FAMILY", "OPERANDS", "TYPES", "BACKENDS"], *map(_row, operators)]))


def _family(op: Operator) -> str:
    return op.declared.__module__.rpartition(".")[2]


def _row(op: Operator) -> list[str]:
    backends = ", ".join(backends_for(op))
    return [op.name, _family(op), operand_usage(op).lower(), types_text(op, brief=True), backends]


def _record(op: Operator) -> dict[str, Any]:
    defaults = {name: p.default for name, p in op.parameters.items() if p.default is not REQUIRED}
    return {
        "name": op.name,
        "family": _family(op),
        "summary": summary(op),
        "operands": [p.name for p in op.operands],
        "types": [dtype.name for dtype in op.types],
        "quantized": op.quantized,
        "parameters": list(op.parameters),
        "defaults": Params(defaults).to_json(),
        "tolerance": tolerance_text(op),
        "backends": backends_for(op),
    }


def _page(operators: list[Operator]) -> str:
    rows = [[f"[{op.name}](#{op.name})", *_row(op)[1:]] for op in operators]
    parts = [
        _INTRODUCTION,
        _markdown(["Operator", "Family", "Operands", "Types", "Backends"], rows),
    ]
    for family, members in groupby(operators, _family):
        parts.append(f"## {family.capitalize()} operators")
        for op in members:
            parts += [f"### {op.name}", _escaped(op.doc)]
            parts.append(f"Tolerance: {_escaped(tolerance_text(op))}.")
            if rows := [_parameter_row(p) for p in op.parameters.values()]:
                parts.append(_markdown(["Parameter", "Value", "Default", "Meaning"], rows))
    return "\n\n".join(parts)


def _parameter_row(parameter: Parameter) -> list[str]:
    value = ", ".join(parameter.choices) or f"`{parameter.syntax.metavar}`"
    default = "" if parameter.default is None else default_text(parameter)
    if parameter.default is REQUIRED:
        default = "required"
    return [f"`{parameter.name}`", value, default, _escaped(parameter.help)]


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _escaped(text: str) -> str:
    return text.translate({ord(mark): "\\" + mark for mark in "*|<"})
