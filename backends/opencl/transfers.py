"""Copies between the host's arrays and a device's memory."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from ...tensors.dtypes import Array
from .drivers import opencl

_PIECE = 1 << 20
_STAGING = 64 * _PIECE


class Transfers:
    """A GPU copies at full speed only from pinned memory. Drivers pass other memory through a
    pinned buffer on one thread; here several threads do it, piece by piece, as the GPU copies."""

    def __init__(self, queue: Any, staged: bool, threads: int | None) -> None:
        self._queue, self._staged = queue, staged
        self._threads = ThreadPoolExecutor(threads or min(8, os.cpu_count() or 1))

    @cached_property
    def _pinned(self) -> Array:
        cl = opencl()
        self._mapped = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, _STAGING)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        pinned: Array = cl.enqueue_map_buffer(self._queue, self._mapped, access, 0, _STAGING, "u1")[
            0
        ]
        return pinned

    def _batches(self, array: Array) -> list[list[tuple[int, Array, Array]]]:
        """Pieces of the array as (offset, its bytes, pinned bytes), as many at a time as fit."""
        data = array.reshape(-1).view(np.uint8)
        size = min(4 * _PIECE, max(_PIECE, data.size // 16))
        pieces = [(start, data[start : start + size]) for start in range(0, data.size, size)]
        room = _STAGING // size
        return [
            [
                (start, piece, self._pinned[seat * size :][: piece.size])
                for seat, (start, piece) in enumerate(pieces[first : first + room])
            ]
            for first in range(0, len(pieces), room)
        ]

    def upload(self, block: Any, array: Array) -> None:
        cl, queue = opencl(), self._queue
        if not self._staged or array.nbytes < 2 * _PIECE:
            cl.enqueue_copy(queue, block, array)
            return
        for batch in self._batches(array):
            copied = self._threads.map(lambda piece: np.copyto(piece[2], piece[1]), batch)
            events = [
                cl.enqueue_copy(queue, block, pinned, dst_offset=start, is_blocking=False)
                for _, (start, _, pinned) in zip(copied, batch, strict=True)
            ]
            cl.wait_for_events(events)

    def download(self, array: Array, block: Any) -> None:
        cl, queue = opencl(), self._queue
        if not self._staged or array.nbytes < 2 * _PIECE:
            cl.enqueue_copy(queue, array, block)
            return
        for batch in self._batches(array):
            events = [
                cl.enqueue_copy(queue, pinned, block, src_offset=start, is_blocking=False)
                for start, _, pinned in batch
            ]
            copies = []
            for event, (_, piece, pinned) in zip(events, batch, strict=True):
                event.wait()
                copies.append(self._threads.submit(np.copyto, piece, pinned))
            for copy in copies:
                copy.result()
