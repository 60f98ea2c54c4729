"""A planned job, laid out in memory for the compiled loops, and the threads that run it."""

import ctypes
import os
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from ....ops.kernel.views import Buffer, View
from ....tensors.dtypes import Array
from ...integers import ceil_div
from ..emit.host import LINE_BYTES
from ..emit.records import (
    ABSOLUTE,
    CONDITION,
    COUNTER_WORDS,
    FIRST_ARGUMENT,
    LOCAL,
    MUTEX,
    POOL_BYTES,
    SHARED,
    SLACK,
    Phase,
    Run,
)
from .loader import kernel

_CYCLES_PER_THREAD = 40_000  # with less work than this, waking a thread costs more than it saves
_KEPT_SCRATCH = 128 << 20  # bytes that a thread holds on to, to spare the next call's page faults
# `x.ctypes.data` at a fifth of the cost: in numpy's ABI it follows the object's header.
_pointer_at, _DATA = ctypes.c_size_t.from_address, object.__basicsize__


class Program:
    """Phases, with the tables and scratch that they refer to. Each waits for all before it, unless
    they were added `together`."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.cycles = 0.0
        self.scratch_bytes = {SHARED: 0, LOCAL: 0}
        self._phases: list[Phase] = []
        self._tasks = 0
        self._together_after: int | None = None
        self._places: dict[Buffer, tuple[int, int]] = {}
        self._tables: dict[bytes, Array] = {}
        self._reserved = {SHARED: 0, LOCAL: 0}

    def table(self, words: Any) -> int:
        """The address of these int64, which live as long as the program."""
        table = np.array(words, np.int64, order="C")
        return int(self._tables.setdefault(table.tobytes(), table).ctypes.data)

    def reserve(self, scratch: int, nbytes: int) -> int:
        """The offset of new LOCAL or SHARED scratch, with room for vectors to run past its end."""
        offset = self._reserved[scratch]
        self._reserved[scratch] += ceil_div(nbytes, LINE_BYTES) * LINE_BYTES + SLACK
        self.scratch_bytes[scratch] = max(self.scratch_bytes[scratch], self._reserved[scratch])
        return offset

    def end_launch(self) -> None:
        """No launch reads another's LOCAL scratch, so the next may have the same."""
        self._reserved[LOCAL] = 0

    def make_local(self, buffer: Buffer, nbytes: int) -> None:
        self._places[buffer] = LOCAL, self.reserve(LOCAL, nbytes)

    def place(self, view: View) -> tuple[int, int]:
        """The buffer number and byte offset of a view's first element."""
        buffer = view.buffer
        if buffer not in self._places:
            if buffer.slot is not None:
                self._places[buffer] = FIRST_ARGUMENT + buffer.slot, 0
            elif buffer.data is not None:
                self._places[buffer] = ABSOLUTE, buffer.data.ctypes.data
            else:
                self._places[buffer] = SHARED, self.reserve(SHARED, buffer.nbytes)
        number, offset = self._places[buffer]
        return number, offset + view.offset * view.dtype.size

    def end_of(self, view: View) -> int:
        """The offset at which the readable memory behind a view ends."""
        number, start = self.place(view._replace(offset=0))
        return start + view.buffer.nbytes + (SLACK if number == SHARED else 0)

    def add(self, phase: Phase, cycles: float) -> None:
        after = self._tasks if self._together_after is None else self._together_after
        self._phases.append(phase._replace(after=after))
        self._tasks += phase.tasks
        self.cycles += cycles

    @contextmanager
    def together(self) -> Iterator[None]:
        """The phases added within do not wait for each other, so none may touch what another
        writes, LOCAL scratch aside."""
        outer = self._together_after
        self._together_after = self._tasks if outer is None else outer
        yield
        self._together_after = outer

    def seal(self) -> None:
        """End the planning, and settle how many threads the work is worth."""
        threads = max(1, min(self.threads, int(self.cycles // _CYCLES_PER_THREAD)))
        phases, local_bytes = self._phases, self.scratch_bytes[LOCAL]
        self._workers = threads - 1
        self._nbytes = self.scratch_bytes[SHARED] + threads * local_bytes
        run = Run(
            phases=self.table(phases),
            phase_count=len(phases),
            tasks=self._tasks,
            threads=threads,
            local=self.scratch_bytes[SHARED],
            local_bytes=local_bytes,
        )
        counters = [0] * (COUNTER_WORDS * (1 + threads * len(phases)))
        self._head = array("q", [*run, *counters, 0])  # the first buffer, ABSOLUTE, lies at 0

    def run(self, arrays: Sequence[Array]) -> None:
        """One native call, during which ctypes frees the GIL."""
        _memory, shared = _scratch(self._nbytes)  # held until the return
        arguments = [_pointer_at(id(x) + _DATA).value for x in arrays]
        words = self._head + array("q", [shared, *arguments])
        pool = _pool().with_threads(self._workers) if self._workers else 0
        _entry()(words.buffer_info()[0], pool)


@cache
def _entry() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(kernel("entry"))


class _ThreadScratch(threading.local):
    kept: tuple[Array, int] = np.empty(0, np.uint8), 0


_thread_scratch = _ThreadScratch()


def _scratch(nbytes: int) -> tuple[Array, int]:
    """Memory of the calling thread, and its first aligned address."""
    scratch = _thread_scratch.kept
    if nbytes and scratch[0].size < nbytes + LINE_BYTES:
        memory = np.empty(nbytes + LINE_BYTES, np.uint8)
        scratch = memory, ceil_div(memory.ctypes.data, LINE_BYTES) * LINE_BYTES
        if nbytes <= _KEPT_SCRATCH:
            _thread_scratch.kept = scratch
    return scratch


class _Pool:
    """Threads that live in native code, and their shared counters, which are never freed."""

    def __init__(self) -> None:
        library = ctypes.CDLL(None)
        library.calloc.restype = ctypes.c_void_p
        self._address, self._size = int(library.calloc(1, POOL_BYTES)), 0
        library.pthread_mutex_init(ctypes.c_void_p(self._address + MUTEX), None)
        library.pthread_cond_init(ctypes.c_void_p(self._address + CONDITION), None)

    def with_threads(self, count: int) -> int:
        """The pool's address, once it has `count` workers."""
        while self._size < count:
            self._size += 1
            threading.Thread(None, _entry(), "tensorop", [None, self._address], daemon=True).start()
        return self._address


@cache
def _pool() -> _Pool:
    return _Pool()


os.register_at_fork(after_in_child=_pool.cache_clear)  # threads do not survive a fork
