"""Running dispatches on a device: its programs, its memory and the transfers."""

import ctypes
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...ops import Job
from ...ops.kernel.launches import Launch
from ...ops.kernel.views import Buffer
from ...tensors.dtypes import Array
from ...tensors.errors import Unsupported
from ..integers import ceil_div, floor_power_of_two
from .device import Device
from .drivers import describe, describe_devices, find_device, kernel_limits, opencl, query
from .plans import plan
from .ptx import HOPPER_ONLY, for_hopper
from .source import Dispatch
from .transfers import Transfers

# Buffers are reused, so an element that a kernel missed could hold an earlier, right answer. A
# small output therefore starts as the caller's array, and a large one as NaNs and odd integers.
_SMALL_OUTPUT = 1 << 18
_POISON = np.uint32(0x7FA57FA5)
_SPARE_BUFFERS = 64


class Seconds(NamedTuple):
    kernels: float
    transfers: float


class OpenCLBackend:
    def __init__(self, handle: Any, device: Device, threads: int | None = None) -> None:
        cl = opencl()
        self.device = device
        self.programs: dict[str, Any] = {}
        self._context = cl.Context([handle])
        profiled = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._context, properties=profiled)
        self._transfers = Transfers(self._queue, device.gpu, threads)
        self._lock = threading.Lock()
        self._plans: WeakKeyDictionary[Job, list[Dispatch]] = WeakKeyDictionary()
        self._spare: list[Any] = []  # oldest first
        self._constant = lru_cache(1024)(self._upload_constant)

    def describe(self) -> str:
        """This device, and a line for each if there are more."""
        lines, names = [describe(self.device.name, self.device.subnormals)], describe_devices()
        if len(names) > 1:
            lines += [f"--device {number}: {name}" for number, name in enumerate(names)]
        return "\n".join(lines)

    def run(self, job: Job, inputs: Sequence[Array], out: Array) -> None:
        self.measure(job, inputs, out, rounds=1)

    def measure(self, job: Job, inputs: Sequence[Array], out: Array, rounds: int) -> Seconds:
        """Run a job, its kernels `rounds` times. Each round after the first finds cold caches."""
        if job not in self._plans:
            self._plans[job] = self._plan(job.launches())
        return self._execute(self._plans[job], [*inputs, out], out.nbytes > _SMALL_OUTPUT, rounds)

    def run_launches(self, launches: Sequence[Launch], arrays: Sequence[Array]) -> None:
        """Run a kernel description over dense arrays, one for each slot."""
        self._execute(self._plan(launches), arrays, poison=False, rounds=1)

    def _plan(self, launches: Sequence[Launch]) -> list[Dispatch]:
        with self._exclusively():
            return [dispatch for launch in launches for dispatch in self._fitted(launch)]

    def _fitted(self, launch: Launch) -> list[Dispatch]:
        """A kernel may allow a smaller group than its device does, which shows once it is built.
        The launch is then planned again, as for a device with that limit."""
        device = self.device
        while True:
            dispatches = plan(device, [launch])
            unfit = next((d for d in dispatches if self._group_limit(d) < d.group_size), None)
            if unfit is None:
                return dispatches
            if not (limit := self._group_limit(unfit)):
                raise Unsupported(f"{device.name} has no room for even one work-item of a kernel")
            device = replace(device, group_size=floor_power_of_two(limit))

    def _group_limit(self, dispatch: Dispatch) -> int:
        group_size, local_bytes = kernel_limits(self._kernel(dispatch), self._context.devices[0])
        # The matrix units' tiles fill local memory, and NVIDIA's count adds a few bytes to that.
        if local_bytes > self.device.local_bytes and not self.device.matrix_units:
            return min(group_size, dispatch.group_size // 2)  # smaller groups share less
        return group_size

    def _execute(
        self, dispatches: Sequence[Dispatch], arrays: Sequence[Array], poison: bool, rounds: int
    ) -> Seconds:
        used = {a for dispatch in dispatches for a in dispatch.arguments if isinstance(a, Buffer)}
        written = {dispatch.arguments[0] for dispatch in dispatches}
        hosts = {b: arrays[b.slot] for b in used if b.slot is not None and b.nbytes}
        with self._memory(used) as memory:
            start = perf_counter()
            for buffer, array in hosts.items():
                if poison and buffer in written:
                    self._poison(memory[buffer])
                else:
                    self._transfers.upload(memory[buffer], array)
            uploaded = perf_counter()
            calls = [[self._enqueue(dispatch, memory) for dispatch in dispatches]]
            for _ in range(rounds - 1):
                for _ in dispatches:  # keeps the device busy until the whole round is queued
                    self._poison(self._evictor)
                calls.append([self._enqueue(dispatch, memory) for dispatch in dispatches])
            self._queue.finish()
            computed = perf_counter()
            for buffer in hosts.keys() & written:
                self._transfers.download(hosts[buffer], memory[buffer])
            transfers = uploaded - start + perf_counter() - computed
            return Seconds(median(map(_span, calls[1:] or calls)), transfers)

    @contextmanager
    def _memory(self, used: set[Buffer]) -> Iterator[dict[Buffer, Any]]:
        """The device to one thread alone, and memory on it for these buffers."""
        self._check_sizes([buffer.nbytes for buffer in used])
        with self._exclusively():
            owned = [buffer for buffer in used if buffer.data is None]
            blocks = self._allocate([buffer.nbytes for buffer in owned])
            shared = {b: self._constant(b.data.tobytes()) for b in used if b.data is not None}
            yield shared | dict(zip(owned, blocks, strict=True))
            self._spare = [*self._spare, *blocks][-_SPARE_BUFFERS:]

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Hold the device's lock, and turn the driver's errors into refusals."""
        cl = opencl()  # ahead of the lock, which a fork may have copied while it was held
        with self._lock:
            try:
                yield
            except cl.Error as error:
                self._spare.clear()
                raise Unsupported(f"{self.device.name} failed: {error}") from None
            except BaseException:
                self._queue.finish()  # an interrupted copy must not run into the next job's
                raise

    def _enqueue(self, dispatch: Dispatch, memory: dict[Buffer, Any]) -> Any:
        kernel, group = self._kernel(dispatch), dispatch.group_size
        kernel.set_args(*(memory[a] if isinstance(a, Buffer) else a for a in dispatch.arguments))
        items = dispatch.groups * group
        return opencl().enqueue_nd_range_kernel(self._queue, kernel, (items,), (group,))

    def _poison(self, block: Any) -> None:
        opencl().enqueue_fill_buffer(self._queue, block, _POISON, 0, block.size)

    @cached_property
    def _evictor(self) -> Any:
        """Memory whose filling pushes all else out of the caches."""
        return self._allocate([min(1 << 28, self.device.largest_buffer // 4)])[0]

    def _check_sizes(self, sizes: Sequence[int]) -> None:
        device = self.device
        if max(sizes, default=0) > device.largest_buffer or sum(sizes) > device.memory:
            raise Unsupported(
                f"the job needs {sum(sizes):,} bytes, {max(sizes):,} of them in one buffer, but "
                f"{device.name} has {device.memory:,} and allows {device.largest_buffer:,} in one; "
                "use the numba backend"
            )

    def _kernel(self, dispatch: Dispatch) -> Any:
        if dispatch.source not in self.programs:
            cl = opencl()
            program = cl.Program(self._context, dispatch.source)
            options = ["-cl-std=CL1.2", "-w"]
            if self.device.exact_division:
                options.append("-cl-fp32-correctly-rounded-divide-sqrt")
            if not self.device.subnormals:  # or it would be free to keep some
                options.append("-cl-denorms-are-zero")
            # NVIDIA's build log is never empty.
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = program.build(options)
                if HOPPER_ONLY in dispatch.source:
                    binaries = [for_hopper(ptx) for ptx in program.binaries]
                    program = cl.Program(self._context, program.devices, binaries).build(options)
                kernel = cl.Kernel(program, "run")
            # Left to find out each argument's kind at each call, pyopencl is several times slower.
            kernel.set_scalar_arg_dtypes(
                [None if isinstance(a, Buffer) else f"V{len(a)}" for a in dispatch.arguments]
            )
            self.programs[dispatch.source] = kernel
        return self.programs[dispatch.source]

    def _allocate(self, sizes: Sequence[int]) -> list[Any]:
        """Spare buffers of these very sizes, or new ones."""
        cl = opencl()
        buffers = []
        for nbytes in sizes:
            size = nbytes or 8  # OpenCL has no empty buffers
            if size > _SMALL_OUTPUT:  # it is poisoned in 4-byte words
                size = ceil_div(size, 4) * 4
            fitting = next((spare for spare in self._spare if spare.size == size), None)
            self._spare = [spare for spare in self._spare if spare is not fitting]
            buffers.append(fitting or cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size))
        # Other programs need memory too, so the spares are kept to a small share.
        while self._spare and sum(b.size for b in self._spare + buffers) > self.device.memory // 32:
            del self._spare[0]
        return buffers

    def _upload_constant(self, data: bytes) -> Any:
        flags = opencl().mem_flags
        copied = flags.READ_ONLY | flags.COPY_HOST_PTR
        return opencl().Buffer(self._context, copied, hostbuf=data.ljust(8, b"\0"))


def _span(events: Sequence[Any]) -> float:
    """From the start of the first kernel to the end of the last, by the device's clock."""
    return float(events[-1].profile.end - events[0].profile.start) / 1e9 if events else 0.0


_opening = threading.Lock()


def open_backend(device: str | None, threads: int | None) -> OpenCLBackend:
    cl = opencl()
    with _opening:  # drivers start up badly from two threads at once
        handle = find_device(device)
        try:
            backend = OpenCLBackend(handle, query(handle), threads)
        except cl.Error as error:
            raise Unsupported(
                f"{handle.name.strip()} cannot be opened ({error}); other processes may hold it "
                "or its memory, as each of --jobs does"
            ) from None
    # A forked child that frees its parent's OpenCL objects crashes, so there they are never freed.
    os.register_at_fork(
        after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    )
    return backend
