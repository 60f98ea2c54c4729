"""Memory for outputs. Faulting in fresh pages can cost more than computing what goes in them,
so the memory of the last few large outputs serves again once nothing refers to it."""

import contextlib
import weakref
from collections import deque

import numpy as np

from ..tensors.dtypes import Array
from ..tensors.tensor import Spec

_REUSED_BYTES = range(128 << 10, 256 << 20)
_PAGE = 4096
_idle: deque[Array] = deque(maxlen=2)


def allocate(spec: Spec) -> Array:
    """An uninitialised dense array."""
    nbytes = spec.nbytes
    if nbytes not in _REUSED_BYTES:
        return np.empty(spec.shape, spec.dtype.storage)
    block = _block(nbytes + _PAGE)
    # Large inputs start just after a page does. A store at the same place in its page would look
    # to the CPU as if it fed the next load, and stall it.
    start = (_PAGE // 2 - block.ctypes.data) % _PAGE
    # The memoryview stops numpy from tying later views to `block` itself: they all hold `owner`.
    owner = np.frombuffer(block.data[start : start + nbytes], spec.dtype.storage)
    weakref.finalize(owner, _idle.append, block).atexit = False
    return owner.reshape(spec.shape)


def _block(nbytes: int) -> Array:
    with contextlib.suppress(IndexError):  # another thread took it
        for _ in range(len(_idle)):
            block = _idle.pop()
            if nbytes <= block.size <= 2 * nbytes:
                return block
            _idle.appendleft(block)
    return np.empty(nbytes, np.uint8)


def keep_freed_memory() -> None:
    """Once glibc has freed a large block, it stops returning smaller ones to the system, where
    every temporary array would cost page faults anew."""
    np.empty(30 << 20, np.uint8)
