"""Run tensor operators exactly, and check other implementations against them."""

from importlib import import_module
from typing import TYPE_CHECKING

from .tensors.errors import TensoropError, Unsupported

if TYPE_CHECKING:
    from .checking import compare, validate
    from .running import run
    from .tensors.tensor import Tensor

__version__ = "0.1.0"
__all__ = ["Tensor", "TensoropError", "Unsupported", "compare", "run", "validate"]

# Imported on first use, so that `import tensorop` loads nothing heavy.
_HOMES = {
    "run": ".running",
    "compare": ".checking",
    "validate": ".checking",
    "Tensor": ".tensors.tensor",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
