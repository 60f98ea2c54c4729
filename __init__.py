"""Run tensor operators exactly, and check other implementations against them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api.asserting import assert_close as assert_close
    from .api.asserting import assert_valid as assert_valid
    from .api.capturing import capture as capture
    from .api.comparing import compare as compare
    from .api.exporting import export as export
    from .api.fuzzing import fuzz as fuzz
    from .api.goldens import golden as golden
    from .api.replaying import replay as replay
    from .api.running import run as run
    from .api.suites import validate_cases as validate_cases
    from .api.validating import validate as validate
    from .tensors.errors import TensoropError as TensoropError
    from .tensors.errors import Unsupported as Unsupported
    from .tensors.tensor import Tensor as Tensor

__version__ = "0.2.0"

# Imported on first use, so that `import tensorop` loads nothing heavy.
_MODULES = {
    "run": ".api.running",
    "compare": ".api.comparing",
    "validate": ".api.validating",
    "assert_close": ".api.asserting",
    "assert_valid": ".api.asserting",
    "validate_cases": ".api.suites",
    "replay": ".api.replaying",
    "capture": ".api.capturing",
    "fuzz": ".api.fuzzing",
    "golden": ".api.goldens",
    "export": ".api.exporting",
    "Tensor": ".tensors.tensor",
    "TensoropError": ".tensors.errors",
    "Unsupported": ".tensors.errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_MODULES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
