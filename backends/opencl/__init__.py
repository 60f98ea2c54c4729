"""The OpenCL backend: launches become dispatches of the kernels in `templates/`.

`source` spells a launch's formulas as C, `walks` tells each work-item where its elements lie,
`plans` and `gemm` choose the template and its sizes, and `runtime` moves the data and runs them.
"""

from .drivers import list_devices
from .runtime import OpenCLBackend, open_backend

__all__ = ["OpenCLBackend", "list_devices", "open_backend"]
