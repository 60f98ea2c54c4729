"""The OpenCL backend: launches become dispatches of the kernels in `templates/`.

`plans` hands each launch to `maps`, `windows` or `gemm`, which choose a template and its sizes.
`source` spells the launch's formulas as C, and `walks` tells each work-item where its elements
lie. `drivers` finds a device, and `runtime` moves the data and runs the kernels.
"""

from .runtime import OpenCLBackend, open_backend

__all__ = ["OpenCLBackend", "open_backend"]
