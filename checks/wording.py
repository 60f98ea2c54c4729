"""Numbers, names and tables as text."""

from collections.abc import Mapping, Sequence
from typing import Any


def safe(text: object) -> str:
    """Text from a file or an argument, with the characters that could steer a terminal escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def count(amount: int, noun: str, plural: str | None = None) -> str:
    return f"{amount:,} {noun if amount == 1 else plural or noun + 's'}"


def percent(share: float) -> str:
    """Three digits, but never 100% for less than all."""
    return f"{100 * (share if share >= 1 else min(share, 0.999)):.3g}%"


def size(error: float) -> str:
    """An error, of which three digits are enough unless it is an exact int."""
    return str(error) if isinstance(error, int) else f"{error:.3g}"


def amount(number: int, sampled: bool) -> str:
    return f"{number:,} sampled" if sampled else f"{number:,}"


def listed(names: Sequence[str], most: int) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(safe, names[:most])) + more


def value_text(value: Any) -> str:
    """A parameter's value as the command line takes it."""
    return ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def option_words(settings: Mapping[str, Any]) -> list[str]:
    """The arguments that give these settings. None stands for one that is not given."""
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", value_text(value)]
    return words
