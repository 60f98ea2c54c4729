"""The backends, behind one function: `execute` writes a job's result into an array."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from ..ops import Job, Operator
from ..ops.kernel.launches import Convolve, Launch, Pool
from ..ops.pieces import piece_of
from ..tensors.dtypes import FLOAT64, Array
from ..tensors.errors import TensoropError, Unsupported, unknown
from ..tensors.tensor import Box, Tensor, boxes
from .memory import allocate

_MODULES = {"reference": ".reference", "numba": ".cpu", "opencl": ".opencl"}
BACKENDS = ("auto", *_MODULES)

# Below this much work, the reference is done before a cached kernel would be loaded.
_SMALL_JOB = 1 << 21
_works: WeakKeyDictionary[Job, float] = WeakKeyDictionary()


class Backend(Protocol):
    def run(self, job: Job, inputs: Sequence[Array], out: Array) -> None:
        """Fill `out`. Arrays are dense, hold `dtype.storage` and may be unaligned; `out` is not
        empty, and overlaps an input only by being that input, of an elementwise operator."""

    def describe(self) -> str:
        """The hardware and software behind it, in a line."""


def flushes_subnormals(backend: Backend) -> bool:
    """Only a backend that has a `device` can, and only in float32."""
    return hasattr(backend, "device") and not backend.device.subnormals


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


@cache
def open_backend(name: str, device: str | None = None, threads: int | None = None) -> Backend:
    """Import and start a backend, or raise `Unsupported` saying what to install."""
    backend: Backend = import_module(_MODULES[name], __name__).open_backend(device, threads)
    return backend


def check_choice(name: str, device: str | None, threads: int | None) -> None:
    if name not in BACKENDS:
        raise unknown("backend", name, BACKENDS)
    if device is not None and name != "opencl":
        raise TensoropError(f"a device is for the opencl backend, not for {name}")
    if threads is not None and not 1 <= threads <= 1024:
        raise TensoropError(f"threads must be 1 to 1024, not {threads}")


def backends_for(op: Operator) -> tuple[str, ...]:
    return tuple(_MODULES) if op.kernel else ("reference",)


@lru_cache(64)
def resolve(job: Job, name: str, device: str | None, threads: int | None) -> str:
    """The backend that a name stands for, if it can run the job. `auto` goes by the job alone."""
    check_choice(name, device, threads)
    if name == "auto":
        name = "numba" if job.op.kernel and _work(job) >= _SMALL_JOB else "reference"
    if name not in backends_for(job.op):
        raise Unsupported(f"{job.op.name} has no kernel for {name}; only the reference runs it")
    return name


def choose(job: Job, name: str, device: str | None = None, threads: int | None = None) -> Backend:
    return open_backend(resolve(job, name, device, threads), device, threads)


def _work(job: Job) -> float:
    """Roughly the elements that the reference would pass over."""
    if job not in _works:
        total: float = max(spec.size for spec in (*job.inputs, job.out))
        if total < _SMALL_JOB and job.out.size and not job.op.elementwise:
            total += job.out.size * sum(map(_window_work, job.launches()))
        _works[job] = total
    return _works[job]


def _window_work(launch: Launch) -> float:
    """The work for each output. BLAS shares the reading of a window among the filters."""
    if isinstance(launch, Pool):
        return math.prod(launch.window.kernel)
    if not isinstance(launch, Convolve):
        return 0
    filters, *taps = launch.weights.view.shape[-4:]
    by_blas = launch.accumulator is not FLOAT64 and not launch.step
    return math.prod(taps) / (min(filters + 1, 32) if by_blas else 1)


def execute(
    job: Job, inputs: Sequence[Tensor], backend: Backend, out: Array | None = None
) -> Tensor:
    """Run a job. `out`, of the output's storage type and shape, may overlap the inputs."""
    spec = job.out
    if job.op.check:
        job.op.check(job, inputs)
    arrays = [x.dense() for x in inputs]
    direct = out is not None and _is_safe_target(job, arrays, out)
    target = out if direct and out is not None else allocate(spec)
    if target.size:
        backend.run(job, arrays, target)
    if out is not None and not direct:
        out[...] = target
    return Tensor(target if out is None else out, spec.dtype, spec.quant)


def _is_safe_target(job: Job, inputs: Sequence[Array], out: Array) -> bool:
    def is_same(x: Array) -> bool:
        return x.ctypes.data == out.ctypes.data and (x.shape, x.nbytes) == (out.shape, out.nbytes)

    return (out.flags.c_contiguous and out.dtype.isnative) and all(
        not np.may_share_memory(x, out) or (job.op.elementwise and is_same(x)) for x in inputs
    )


def blocks(
    job: Job, inputs: Sequence[Tensor], limit: int
) -> Iterator[tuple[Box, Job, list[Tensor]]]:
    """An elementwise job as consecutive jobs of at most `limit` outputs, or as few as its scales
    allow; any other job whole."""
    if not job.op.elementwise or job.out.size <= limit or job.arithmetic:
        yield (), job, list(inputs)
        return
    if job.op.roles.alignment and (whole := job.op.roles.alignment(job).whole):
        limit = max(limit, math.prod(job.out.shape[min(whole) :]))
    jobs: dict[object, Job] = {}
    for box in boxes(job.out.shape, limit):
        piece = piece_of(job, box)
        yield (
            box,
            jobs.setdefault((piece.job.inputs, piece.job.out), piece.job),
            piece.inputs(inputs),
        )
