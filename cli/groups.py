"""Typer commands that are built only when asked for, which keeps start-up independent of them."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from inspect import Parameter, Signature
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from ..tensors.errors import TensoropError, unknown

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
# These say what to check. If the last one won, the others would seem to have passed.
_GIVEN_ONCE = ("actual", "exec", "dtype", "shapes", "without")


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [word.partition("=")[0] for word in args]
        for option in self.params:
            is_single = option.name in _GIVEN_ONCE and not option.multiple
            if is_single and flags.count(option.opts[0]) > 1 and not ctx.resilient_parsing:
                raise TensoropError(
                    f"{option.opts[0]} is given twice; it takes one {option.metavar}"
                )
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [piece.strip("{}") for piece in super().collect_usage_pieces(ctx)]


def command(function: Callable[..., None], name: str, **settings: Any) -> Any:
    """A function with typer's annotations as a command with plain help."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, cls=_Command, **settings)(function)
    return typer.main.get_command(app)


def keyword(name: str, annotation: Any, default: Any = None) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def set_parameters(function: Any, parameters: Iterable[Parameter]) -> None:
    """Have typer see these in place of the function's own."""
    function.__signature__ = signature = Signature(list(parameters))
    function.__annotations__ = {name: p.annotation for name, p in signature.parameters.items()}


def load_command(name: str) -> Any:
    """The function or group of this name in the module of this name."""
    found = getattr(import_module(f".{name}", __package__), name)
    return found if isinstance(found, LazyGroup) else command(found, name)


class LazyGroup(TyperGroup):
    """`noun` is what its members are called in help and errors, and `summaries` lists them.

    `build` gives the command or group of a name, or None if there is none.
    """

    def __init__(
        self,
        noun: str,
        summaries: Callable[[], Mapping[str, str]],
        build: Callable[[str], Any],
        **settings: Any,
    ) -> None:
        super().__init__(
            rich_markup_mode=None,
            no_args_is_help=True,
            subcommand_metavar=f"{noun.upper()} [ARGS]...",
            context_settings=SETTINGS,
            **settings,
        )
        self.noun, self.summaries, self.build = noun, cache(summaries), build

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.summaries())

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        """A stand-in that is enough for lists; `resolve_command` builds the real one."""
        summary = self.summaries().get(cmd_name)
        return None if summary is None else TyperCommand(cmd_name, help=summary)

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        if found := self.build(args[0]):
            return args[0], found, args[1:]
        if ctx.resilient_parsing:  # shell completion
            return None, None, args[1:]
        if self.noun == "operator":
            from ..ops import find_operator

            try:
                find_operator(args[0])  # knows what other frameworks call it
            except TensoropError as error:
                raise TensoropError(f"{error} (tensorop ops lists them)") from None
        raise unknown(self.noun, args[0], self.summaries())
