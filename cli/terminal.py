"""Printing. Results go to stdout, remarks and progress to stderr."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TextIO

from typer import Exit

from ..checks.progress import Progress


def say(text: str) -> None:
    """Print a result. If nobody reads any more the command goes on, so its exit code holds."""
    _write(sys.stdout, text + "\n")


def remark(text: str) -> None:
    _write(sys.stderr, text + "\n")


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # closed before the start
        return
    try:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    except OSError as error:
        silence(stream)
        if not isinstance(error, BrokenPipeError):
            raise


def silence(stream: TextIO) -> None:
    """Discard a broken stream's output, which Python would otherwise retry when it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def print_json(value: Any) -> None:
    """Print strict JSON, in which NaN and the infinities are strings."""
    import json

    from ..checks.report.json import finite

    say(json.dumps(finite(value), allow_nan=False))


def conclude(report: Any, as_json: bool, text: Callable[[], str]) -> NoReturn:
    """Print a report, and exit with its verdict."""
    if as_json:
        print_json(report.to_json())
    else:
        say(text())
    raise Exit(report.exit_code)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def use_colour() -> bool:
    return is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A bar that shows on a terminal once the work proves long."""
    done, due, drawn = 0.0, time.monotonic() + 0.5, False

    def advance(amount: float) -> None:
        nonlocal done, due, drawn
        done += amount
        if time.monotonic() >= due and is_terminal(sys.stderr):
            due, drawn = time.monotonic() + 0.1, True
            share = min(done, 1)
            _write(sys.stderr, f"\r\x1b[K{label} [{'#' * int(30 * share):-<30}] {share:.0%}\r")

    try:
        yield advance
    finally:
        if drawn:
            _write(sys.stderr, "\r\x1b[K")
