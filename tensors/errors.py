"""The errors that users are meant to read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TensoropError(ValueError):
    """Bad input. The message names the cause and, where there is one, the way out."""


class Unsupported(TensoropError):
    """A valid job that the chosen backend or device cannot do."""


class Note(UserWarning):
    """Something that was assumed, and that the user can overrule."""


def unknown(what: str, name: object, valid: Iterable[str]) -> TensoropError:
    """The error for a misspelt name, offering the nearest valid one."""
    import difflib

    names = list(valid)
    message = f"unknown {what} {name!r}"
    for nearest in difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.4):
        message += f"; did you mean {nearest!r}?"
    if 0 < len(names) <= 12:
        message += f" (valid: {', '.join(names)})"
    return TensoropError(message)


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put the file, case or option concerned in front of any error inside."""
    try:
        yield
    except TensoropError as error:
        raise type(error)(f"{subject}: {error}") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TensoropError(f"{subject}: {error.strerror or error}") from None
