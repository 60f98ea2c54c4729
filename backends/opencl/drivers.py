"""Finding OpenCL devices, and learning what they can do."""

import atexit
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ...tensors.errors import Unsupported
from ...tensors.subnormals import FLUSHING
from .. import cache_home
from ..integers import floor_power_of_two
from .device import Device

_POCL = "Portable Computing Language"
_PROBE = """
import sys, pyopencl as cl
device = cl.get_platforms()[int(sys.argv[1])].get_devices()[int(sys.argv[2])]
context = cl.Context([device])
program = cl.Program(context, "__kernel void probe() {}")
try:
    program.build()
except cl.Error as error:
    sys.exit(program.get_build_info(device, cl.program_build_info.LOG) or error)
program.probe(cl.CommandQueue(context), (1,), (1,)).wait()
"""
_SYSTEM_POCL = "your system's PoCL (apt install pocl-opencl-icd)"


@cache
def _start() -> tuple[Any, int]:
    # Drivers cache programs by themselves; pyopencl's second cache only adds ways to fail.
    os.environ.setdefault("PYOPENCL_NO_CACHE", "1")
    folder = Path(cache_home()) / "pocl"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if "POCL_CACHE_DIR" not in os.environ and not os.access(folder, os.W_OK):
        # PoCL lists no device unless it can write its cache.
        os.environ["POCL_CACHE_DIR"] = spare = tempfile.mkdtemp(prefix="tensorop-")
        atexit.register(shutil.rmtree, spare, ignore_errors=True)
    try:
        import pyopencl
    except ImportError as error:
        raise Unsupported(f"the opencl backend needs pyopencl: {error}") from None
    return pyopencl, os.getpid()


def opencl() -> Any:
    """The pyopencl module, in a process that may use it."""
    module, process = _start()
    if process != os.getpid():
        raise Unsupported(
            "OpenCL drivers do not survive a fork, and the parent process has started them: "
            "use multiprocessing's 'spawn' method, or another backend"
        )
    return module


def _handles() -> list[Any]:
    """Every device, GPUs first."""
    cl = opencl()
    found = []
    with suppress(cl.Error):  # no driver at all
        for driver in cl.get_platforms():
            with suppress(cl.Error):  # a driver without its hardware
                found += driver.get_devices()
    # A driver may be registered twice.
    return sorted(dict.fromkeys(found), key=lambda handle: not handle.type & cl.device_type.GPU)


def _name(handle: Any) -> str:
    return f"{handle.name.strip()} ({handle.platform.name}, driver {handle.driver_version})"


def list_devices() -> list[str]:
    """The devices by name. A position in this list, or part of a name, picks one."""
    return [_name(handle) for handle in _handles()]


def describe_devices() -> list[str]:
    """`list_devices`, with what a user should know of each."""
    return [describe(_name(handle), _has_subnormals(handle)) for handle in _handles()]


def describe(name: str, subnormals: bool) -> str:
    return name if subnormals else f"{name}, which {FLUSHING}"


def _has_subnormals(handle: Any) -> bool:
    return bool(handle.single_fp_config & opencl().device_fp_config.DENORM)


def find_device(wanted: str | None) -> Any:
    """The first device that matches `wanted` and can build kernels, as pyopencl knows it."""
    faults = []
    for handle in _matching(wanted):
        error = _build_error(handle)
        if error is None:
            return handle
        faults.append(f"{_name(handle)} cannot build kernels: {error}. {_remedy(error)}")
    raise Unsupported(" ".join(faults))


def _matching(wanted: str | None) -> list[Any]:
    handles = _handles()
    if not handles:
        raise Unsupported(
            "no OpenCL device was found: install your GPU's OpenCL driver, or for a CPU device "
            f"{_SYSTEM_POCL} or pip install 'pyopencl[pocl]'"
        )
    text = (wanted or "").strip().lower()
    if text.isdigit():
        found = [handle for number, handle in enumerate(handles) if text == str(number)]
    else:
        found = [handle for handle in handles if text in _name(handle).lower()]
    if not found:
        listed = "; ".join(f"{number}: {name}" for number, name in enumerate(list_devices()))
        raise Unsupported(
            f"no OpenCL device is {wanted!r}; give a number or part of a name: {listed}"
        )
    return found


def _build_error(handle: Any) -> str | None:
    """What PoCL says if it cannot build and run an empty kernel. Other drivers are trusted.

    PoCL lists the CPU whether or not its compiler knows it, and aborts the process if it cannot
    link. So another process tries, and a file in the cache remembers a success.
    """
    if handle.platform.name != _POCL:
        return None
    setting = repr((platform.node(), sys.prefix, _name(handle), shutil.which("ld")))
    digest = hashlib.sha256(setting.encode()).hexdigest()[:16]
    proof = Path(cache_home(), "tensorop", f"pocl-{digest}")
    if os.path.exists(proof):
        return None
    platform_number = opencl().get_platforms().index(handle.platform)
    device_number = handle.platform.get_devices().index(handle)
    probe = subprocess.run(
        [sys.executable, "-P", "-c", _PROBE, str(platform_number), str(device_number)],
        env=os.environ | {"POCL_KERNEL_CACHE": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if probe.returncode:
        said = "; ".join(line.strip() for line in probe.stderr.splitlines() if line.strip())
        return said.rstrip(".") or f"it ended with code {probe.returncode} and no message"
    with suppress(OSError):
        proof.parent.mkdir(parents=True, exist_ok=True)
        proof.touch()
    return None


def _remedy(error: str) -> str:
    if "unknown target CPU" in error:
        return f"Its compiler is older than this CPU. Install a later one, such as {_SYSTEM_POCL}."
    if re.search(r"(?i)\b(ld|link\w*)\b", error):
        return "It links with ld and gcc's libraries. Install them (apt install gcc libc6-dev)."
    return f"Install another driver, such as {_SYSTEM_POCL}."


def query(handle: Any) -> Device:
    cl = opencl()
    extensions = handle.extensions.split()
    most = min(256, handle.max_work_group_size, handle.max_work_item_sizes[0])
    gpu = bool(handle.type & cl.device_type.GPU)
    capability = 0, 0
    if handle.platform.name == "NVIDIA CUDA":
        capability = handle.compute_capability_major_nv, handle.compute_capability_minor_nv
    rusticl = handle.platform.name == "rusticl"
    rounding = cl.device_fp_config
    return Device(
        name=_name(handle),
        group_size=floor_power_of_two(most),
        compute_units=handle.max_compute_units,
        local_bytes=handle.local_mem_size,
        parameter_bytes=handle.max_parameter_size,
        largest_buffer=handle.max_mem_alloc_size,
        memory=handle.global_mem_size,
        float64="cl_khr_fp64" in extensions,
        subnormals=_has_subnormals(handle),
        exact_division=bool(handle.single_fp_config & rounding.CORRECTLY_ROUNDED_DIVIDE_SQRT),
        matrix_units=capability >= (8, 0),
        warpgroups=capability == (9, 0) and _version(handle) >= 550,  # PTX 8.4 mixes int8 and uint8
        rusticl_version=_version(handle) if rusticl else 0,
        gpu=gpu,
        specialized_outputs=1 << (17 if gpu else 14),
    )


def _version(handle: Any) -> int:
    return int(handle.driver_version.split(".")[0])


def kernel_limits(kernel: Any, handle: Any) -> tuple[int, int]:
    """The largest work-group that a built kernel allows, and the local memory that it takes."""
    info = opencl().kernel_work_group_info
    return (
        kernel.get_work_group_info(info.WORK_GROUP_SIZE, handle),
        kernel.get_work_group_info(info.LOCAL_MEM_SIZE, handle),
    )
