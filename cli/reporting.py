"""The options for tolerances and reports, which compare and validate share."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from typer import Option

from ..checks.compare.tolerance import OPTIONS
from ..checks.report import Report
from ..checks.report.text import render
from ..tensors.errors import TensoropError
from .groups import keyword, set_parameters
from .report_files import write_report
from .terminal import conclude, use_colour

Command = TypeVar("Command", bound=Callable[..., None])

Explain = Annotated[bool, Option("--explain/--no-explain", help="Look for the cause of a failure.")]
Junit = Annotated[str | None, Option("--junit", metavar="FILE", help="Also write JUnit XML.")]
Html = Annotated[
    str | None, Option("--html", metavar="FILE", help="Also write a page with charts and maps.")
]
Params = Annotated[
    list[str] | None,
    Option("--param", metavar="NAME=VALUE", help="A keyword argument of your own reference."),
]


def named_values(texts: list[str] | None) -> dict[str, Any]:
    """Each value is a Python literal, or else text."""
    from ast import literal_eval

    values = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals:
            raise TensoropError(f"--param takes NAME=VALUE, not {text!r}")
        values[name] = value
        with suppress(ValueError, SyntaxError):
            values[name] = literal_eval(value)
    return values


def tolerance_options(names: Iterable[str] = OPTIONS) -> Callable[[Command], Command]:
    """Give a command these options of `Tolerance`, which arrive as text in its `**tolerance`."""

    def option(name: str) -> inspect.Parameter:
        declared = OPTIONS[name]
        flag = "--" + name.replace("_", "-")
        details = Option(flag, metavar=declared["metavar"], help=declared["help"])
        return keyword(name, Annotated[str | None, details])

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        set_parameters(command, [*own, *map(option, names)])
        return command

    return decorate


def present(report: Report, title: str, as_json: bool, junit: str | None, html: str | None) -> None:
    """Write the reports that were asked for, and exit with the verdict."""
    if junit:
        from ..checks.report.junit import junit_xml, outcomes

        write_report(junit, junit_xml(title, outcomes(report)))
    if html:
        from ..checks.report.page import page

        write_report(html, page(report, title).encode())
    conclude(report, as_json, lambda: render(report, use_colour()))
