"""The tensorop command: its table of subcommands, and what every error becomes."""

import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated, Any

import typer

from .. import __version__
from ..checks.wording import safe
from ..tensors.errors import TensoropError
from ..tensors.float_environment import with_subnormals
from .groups import LazyGroup, load_command
from .report_files import show_error
from .terminal import remark, say, silence

COMMANDS = {
    "run": "Run an operator on tensor files.",
    "validate": "Check a backend, or your own output, against the reference.",
    "fuzz": "Find the smallest case that your kernel gets wrong.",
    "stub": "Write a C file from which to start a kernel for fuzz.",
    "compare": "Compare tensors or whole dumps, and explain how they differ.",
    "replay": "Find the node of a model where the error in its dump arises.",
    "inspect": "Show what a file holds.",
    "golden": "Write the cases of suites as golden files.",
    "export": "Turn goldens or tensors into npy, raw, C or hex files.",
    "bench": "Time an operator on each backend.",
    "ops": "List the operators.",
    "backends": "List the backends and their devices.",
}
HELP = """Run tensor operators exactly, check your kernel against them, and learn why it differs.

An input is FILE, FILE:NAME or - for standard input. The exit code is 0 for success, 1 for a
mismatch and 2 for anything else."""
# Job schedulers warn of a time limit with SIGXCPU, SIGUSR1 or SIGUSR2.
_STOPPING = (
    *(signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGXCPU, signal.SIGUSR1, signal.SIGUSR2),
)


@with_subnormals
def main(args: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit code."""
    words = sys.argv[1:] if args is None else list(args)
    if args is None:
        _prepare_process(words)
    try:
        _root(words).main(args, prog_name="tensorop")
    except SystemExit as stop:
        return int(stop.code or 0)
    except OSError:  # typer could not print a usage error
        silence(sys.stderr)
        return 2
    return 0


def _prepare_process(words: list[str]) -> None:
    for number in _STOPPING:
        if signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
            signal.signal(number, _interrupt)
    is_only_a_question = words in (["--version"], ["--help"], ["-h"])  # which runs no native code
    if not (is_only_a_question or os.environ.get("TENSOROP_TRACEBACK")):
        from .crashes import catch_crashes

        catch_crashes(partial(_fail, words))
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # idle BLAS threads would spin on


def _interrupt(number: int, frame: object) -> None:
    """Unwind as Ctrl-C does, which removes temporary files."""
    raise KeyboardInterrupt(f"by {signal.Signals(number).name}")


def _root(words: list[str]) -> LazyGroup:
    def build(name: str) -> Any:
        return load_command(name) if name in COMMANDS else None

    params = []
    if not (words and words[0] in COMMANDS):  # they go before a command, and take time to build
        app = typer.Typer(rich_markup_mode=None)  # adds the options for shell completion
        app.command()(_options)
        params = typer.main.get_command(app).params
    root = _Root("command", lambda: COMMANDS, build, help=HELP, params=params)
    root.words = words
    return root


def _print_version(asked: bool) -> None:
    if asked:
        say(f"tensorop {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The options that go before a command."""


class _Root(LazyGroup):
    """Takes errors before typer does, which would give some of them the exit code of a mismatch."""

    words: list[str]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _reported(self.words):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _reported(self.words), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: remark(f"note: {safe(message)}")
            show_error(self.words, "the command did not finish", create=False)  # if it is killed
            return super().invoke(ctx)


@contextmanager
def _reported(words: list[str]) -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except BrokenPipeError:
        silence(sys.stdout)
        raise typer.Exit(2) from None
    except BaseException as error:
        if isinstance(error, typer.TyperException) and getattr(error, "exit_code", 1) == 2:
            show_error(words, str(error))  # a usage error, which typer prints
            raise
        if os.environ.get("TENSOROP_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        try:
            _fail(words, _message(error))
        finally:
            raise typer.Exit(2) from None


def _fail(words: list[str], message: str) -> None:
    with suppress(OSError):
        remark(f"error: {safe(message)}")
    show_error(words, message)


def _message(error: BaseException) -> str:
    match error:
        case TensoropError():
            return str(error)
        case KeyboardInterrupt():
            return f"interrupted {error}".rstrip()
        case MemoryError():
            return f"not enough memory; use smaller tensors, or allow it more. {error}".rstrip()
        case RuntimeError(args=("can't start new thread",)):
            return "no thread could be started; allow more memory or more processes"
        case SystemExit():
            return f"a library or your own code called sys.exit({error.code!r})"
        case ModuleNotFoundError():
            return f"a package is not installed ({error})"
        case ImportError():
            cause = str(error).strip().rpartition("\n")[2]  # numpy puts a page of advice first
            return f"a library could not be loaded, perhaps for lack of memory ({cause})"
        case OSError(filename=str(path)):
            return f"{path}: {error.strerror}"
        case UnicodeEncodeError():
            return f"{error.object!r} cannot be spelled in this locale; use a UTF-8 one"
        case OSError():
            return str(error.strerror or error)
    return f"a bug in tensorop ({error!r}); set TENSOROP_TRACEBACK=1 and report what it prints"
