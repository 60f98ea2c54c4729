"""tensorop backends."""

from typing import Any

from ..backends import BACKENDS, flushes_subnormals, open_backend
from ..checks.wording import safe, table
from ..tensors.errors import TensoropError
from . import options
from .terminal import print_json, say


def backends(as_json: options.Json = False) -> None:
    """List the backends: what each runs on here, or what it lacks."""
    found = [_examine(name) for name in BACKENDS[1:]]
    if as_json:
        print_json({"backends": found})
        return
    rows = []
    for entry in found:
        state = "ready" if entry["available"] else "missing"
        first, *more = map(safe, entry["description"].splitlines())
        rows += [[entry["name"], state, first], *(["", "", line] for line in more)]
    say(table(rows))


def _examine(name: str) -> dict[str, Any]:
    try:
        backend = open_backend(name)
    except TensoropError as error:
        return {"name": name, "available": False, "description": str(error)}
    entry = {"name": name, "available": True, "description": backend.describe()}
    return entry | {"flushes_subnormals": flushes_subnormals(backend)}
