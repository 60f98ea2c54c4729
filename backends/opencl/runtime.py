"""Running dispatches on a device: its programs, its memory and the transfers."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...ops import Job
from ...ops.kernel.launches import Launch
from ...ops.kernel.views import Buffer
from ...tensors.dtypes import Array
from ...tensors.errors import Unsupported
from .device import Device
from .drivers import find_device, opencl, query
from .plans import plan
from .source import Dispatch

# Buffers are reused, so an element that a kernel missed could hold an earlier, right answer. A
# small output therefore starts as the caller's array, and a large one as NaNs and odd integers.
_SMALL_OUTPUT = 1 << 20
_POISON = np.uint32(0x7FA57FA5)
_SPARE_BUFFERS = 64


class Timing(NamedTuple):
    """Seconds by the device's own clock."""

    kernels: float
    transfers: float


class OpenCLBackend:
    def __init__(self, handle: Any, device: Device) -> None:
        cl = opencl()
        self.device = device
        self.programs: dict[str, Any] = {}
        self._context = cl.Context([handle])
        profiled = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._context, properties=profiled)
        self._lock = threading.Lock()
        self._plans: WeakKeyDictionary[Job, list[Dispatch]] = WeakKeyDictionary()
        self._spare: list[Any] = []  # oldest first
        self._constant = lru_cache(1024)(self._upload_constant)

    def describe(self) -> str:
        return self.device.name

    def run(self, job: Job, inputs: Sequence[Array], out: Array) -> None:
        self.run_timed(job, inputs, out)

    def run_timed(self, job: Job, inputs: Sequence[Array], out: Array) -> Timing:
        if job not in self._plans:
            self._plans[job] = plan(self.device, job.launches())
        return self._execute(self._plans[job], [*inputs, out], out.nbytes > _SMALL_OUTPUT)

    def run_launches(self, launches: Sequence[Launch], arrays: Sequence[Array]) -> None:
        """Run a kernel description over dense arrays, one for each slot."""
        self._execute(plan(self.device, launches), arrays, poison=False)

    def _execute(self, dispatches: list[Dispatch], arrays: Sequence[Array], poison: bool) -> Timing:
        cl = opencl()  # ahead of the lock, which a fork may have copied while it was held
        used = {a: None for d in dispatches for a in d.arguments if isinstance(a, Buffer)}
        self._check_sizes([buffer.nbytes for buffer in used])
        with self._lock:
            try:
                return self._enqueue(dispatches, list(used), arrays, poison)
            except cl.Error as error:
                self._spare.clear()
                raise Unsupported(f"{self.device.name} failed: {error}") from None

    def _enqueue(
        self, dispatches: list[Dispatch], used: list[Buffer], arrays: Sequence[Array], poison: bool
    ) -> Timing:
        cl, queue = opencl(), self._queue
        kernels = [self._kernel(dispatch.source) for dispatch in dispatches]
        owned = [buffer for buffer in used if buffer.data is None]
        memory = dict(zip(owned, self._allocate([b.nbytes for b in owned]), strict=True))
        hosts = {b: arrays[b.slot] for b in owned if b.slot is not None and b.nbytes}
        written = {dispatch.arguments[0] for dispatch in dispatches}
        transfers, calls = [], []
        for buffer, array in hosts.items():
            if poison and buffer in written:
                cl.enqueue_fill_buffer(queue, memory[buffer], _POISON, 0, memory[buffer].size)
            else:
                transfers.append(cl.enqueue_copy(queue, memory[buffer], array))
        memory |= {b: self._constant(b.data.tobytes()) for b in used if b.data is not None}
        for kernel, (_, _, arguments, groups, group) in zip(kernels, dispatches, strict=True):
            kernel.set_args(*(memory[a] if isinstance(a, Buffer) else a for a in arguments))
            calls.append(cl.enqueue_nd_range_kernel(queue, kernel, (groups * group,), (group,)))
        for buffer, array in hosts.items():
            if buffer in written:
                transfers.append(cl.enqueue_copy(queue, array, memory[buffer]))
        queue.finish()
        self._spare = [*self._spare, *(memory[buffer] for buffer in owned)][-_SPARE_BUFFERS:]
        return Timing(_seconds(calls), _seconds(transfers))

    def _check_sizes(self, sizes: Sequence[int]) -> None:
        device = self.device
        if max(sizes, default=0) > device.largest_buffer or sum(sizes) > device.memory:
            raise Unsupported(
                f"the job needs {sum(sizes):,} bytes, {max(sizes):,} of them in one buffer, but "
                f"{device.name} has {device.memory:,} and allows {device.largest_buffer:,} in one; "
                "use the numba backend"
            )

    def _kernel(self, source: str) -> Any:
        if source not in self.programs:
            cl = opencl()
            exact = ["-cl-fp32-correctly-rounded-divide-sqrt"] * self.device.exact_division
            program = cl.Program(self._context, source).build(["-cl-std=CL1.2", "-w", *exact])
            self.programs[source] = cl.Kernel(program, "run")
        return self.programs[source]

    def _allocate(self, sizes: Sequence[int]) -> list[Any]:
        """Buffers of whole 8-byte words: spare ones of that very size, or new ones."""
        cl = opencl()
        buffers = []
        for nbytes in sizes:
            size = max(8, nbytes + -nbytes % 8)
            fitting = next((spare for spare in self._spare if spare.size == size), None)
            self._spare = [spare for spare in self._spare if spare is not fitting]
            buffers.append(fitting or cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size))
        # Other programs need memory too, so spares take at most an eighth with the job's own.
        while self._spare and sum(b.size for b in self._spare + buffers) > self.device.memory // 8:
            del self._spare[0]
        return buffers

    def _upload_constant(self, data: bytes) -> Any:
        flags = opencl().mem_flags
        copied = flags.READ_ONLY | flags.COPY_HOST_PTR
        return opencl().Buffer(self._context, copied, hostbuf=data.ljust(8, b"\0"))


def _seconds(events: Sequence[Any]) -> float:
    return float(sum(event.profile.end - event.profile.start for event in events)) / 1e9


_opening = threading.Lock()


def open_backend(device: str | None, threads: int | None) -> OpenCLBackend:
    opencl()
    with _opening:  # drivers start up badly from two threads at once
        handle = find_device(device)
        return OpenCLBackend(handle, query(handle))
