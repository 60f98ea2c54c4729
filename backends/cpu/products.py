"""Lays a matrix product out for the kernel in `gemm`: its tables, blocks and scratch."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...ops.kernel.expr import Expr, load, trace, variable
from ...ops.kernel.views import View, merge_axes, scratch
from ...tensors.dtypes import Array, DType
from .host import BLOCK_BYTES, BLOCK_ROWS
from .loader import kernel
from .passes import lanes_of
from .program import Program
from .records import LOCAL, NO_TAP, Finishing, Phase, Product, Side
from .sweeps import is_streamed

_DEPTH_BLOCK = 384  # taps between visits to the sums
_PANEL_BYTES = 192 << 10  # the packed columns of a task, which stay in the second-level cache
_SUM_BYTES = 256 << 10


class Factors(NamedTuple):
    """The rows or the columns: [*groups, three axes of its own, three axes of taps]."""

    view: View
    axes: tuple[int, ...]  # the output's axes that the last of its own stand for

    @property
    def size(self) -> int:
        return math.prod(self.view.shape[-6:-3])


def plan_product(
    program: Program,
    out: View,
    rows: Factors,
    columns: Factors,
    dtype: DType,
    step: Callable[[Expr, Expr, Expr], Expr] | None,
    finish: Callable[[Expr], Expr],
) -> None:
    """out = finish(sums of `dtype`). Without a step, the factors are int16, taken in pairs."""
    sums = scratch(dtype, ())  # stands for the strip that the kernel passes as operand 1
    views, scalars = [out, sums], list[View]()
    finishing = trace(finish(load(sums)), views)
    stepping = (
        trace(step(*(variable(n, dtype) for n in ("total", "a", "b"))), scalars) if step else ()
    )
    views = [view.broadcast(out.shape) for view in views]

    row_taps, column_taps = _tap_tables(rows.view, columns.view, pairs=not step)
    depth, groups = len(row_taps), math.prod(out.shape[:-4])
    depth_block, tall, wide = _blocks(program, dtype, groups, rows.size, columns.size, depth)
    row_side, row_strides = _side(program, rows, row_taps, tall, views)
    column_side, column_strides = _side(program, columns, column_taps, wide, views)
    operands = [
        Finishing(*_groups(program, view, out.rank - 4), *along_rows, *along_columns)
        for view, along_rows, along_columns in zip(views, row_strides, column_strides, strict=True)
    ]
    pitch = wide * dtype.size + BLOCK_BYTES
    plan = Product(
        rows=program.table(row_side),
        columns=program.table(column_side),
        depth=depth,
        depth_block=depth_block,
        scalars=program.table([program.place(view)[1] for view in scalars]),
        finish=kernel("mapping", lanes_of(finishing), finishing),
        streaming=is_streamed(views) and min(column_side.run, wide) >= 1024,
        operand_count=len(operands),
        operands=program.table(operands),
        row_offsets=program.reserve(LOCAL, 8 * (tall + BLOCK_ROWS)),
        column_offsets=program.reserve(LOCAL, 8 * wide),
        runs=program.reserve(LOCAL, 24 * wide),
        panels=program.reserve(LOCAL, (depth_block + 1) * wide * dtype.size),
        sums=program.reserve(LOCAL, pitch * (tall if depth > depth_block else BLOCK_ROWS)),
    )
    tasks = groups * -(-rows.size // tall) * -(-columns.size // wide)
    phase = Phase(kernel("product", dtype, stepping), program.table(plan), tasks)
    program.add(phase, cycles=groups * (rows.size + 8) * columns.size * (depth + 8) / 16)


def _offsets(view: View) -> Array:
    """The byte offset of each element from the first, in C order."""
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(view.shape, view.strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * (stride * view.dtype.size)).ravel()
    return offsets


def _groups(program: Program, view: View, rank: int) -> tuple[int, int]:
    buffer, offset = program.place(view)
    return buffer, program.table(offset + _offsets(view.transpose(*range(rank))))


def _tap_tables(rows: View, columns: View, pairs: bool) -> tuple[Array, Array]:
    """Each side's tap offsets. Pairs are taps that are neighbours in the rows' memory; where a
    run of those is odd, its last pairs with a zero in the columns."""
    row_taps, column_taps = (side.transpose(-3, -2, -1) for side in (rows, columns))
    if not pairs or not row_taps.size:
        return _offsets(row_taps), _offsets(column_taps)
    merged = merge_axes([row_taps])[0]
    run = merged.shape[-1] if merged.strides[-1:] == (1,) else 1
    both = np.pad(
        _offsets(column_taps).reshape(-1, run), ((0, 0), (0, run % 2)), constant_values=NO_TAP
    )
    return _offsets(row_taps).reshape(-1, run)[:, ::2].ravel(), both.ravel()


def _side(
    program: Program, factors: Factors, taps: Array, block: int, views: Sequence[View]
) -> tuple[Side, list[list[int]]]:
    """The record for rows or columns, and the finishing views' strides along its three axes."""
    side, axes = factors
    own = side.transpose(*range(-3 - len(axes), -3))
    parts = merge_axes([own, *(view.transpose(*axes) for view in views)])
    run = math.prod(merge_axes(parts[1:])[0].shape[-1:])
    _, middle, inner = (1, 1, 1, *parts[0].shape)[-3:]
    strides = [[s * part.dtype.size for s in (0, 0, 0, *part.strides)[-3:]] for part in parts]
    buffer, groups = _groups(program, side, side.rank - 6)
    outer_stride, middle_stride, inner_stride = strides[0]
    safe_offset = program.end_of(side) - int(taps.max(initial=0)) - 2 * BLOCK_BYTES
    layout = middle, inner, outer_stride, middle_stride, inner_stride, safe_offset, run
    return Side(buffer, groups, program.table(taps), own.size, block, *layout), strides[1:]


def _blocks(
    program: Program, dtype: DType, groups: int, height: int, breadth: int, depth: int
) -> tuple[int, int, int]:
    """Taps, rows and columns to take at a time. Each sum runs in tap order whatever these are."""
    width = BLOCK_BYTES // dtype.size

    def even(size: int, limit: int, unit: int, least: int = 1) -> int:
        pieces = max(least, -(-size // max(limit, unit)))
        return -(-max(size, 1) // (pieces * unit)) * unit

    depth_block = even(depth, _DEPTH_BLOCK, 1)
    wanted = -(-4 * program.threads // groups) if program.threads > 1 else 1
    widest = min(1024, _PANEL_BYTES // (depth_block * dtype.size))
    column_block = even(breadth, widest, width, min(wanted, -(-breadth // 64)))
    column_tasks = -(-breadth // column_block)
    tallest = _SUM_BYTES // (column_block * dtype.size) if depth > depth_block else 1024
    # Each block of rows packs the columns anew, so rows are split only to keep every thread busy.
    others = groups * column_tasks
    row_tasks = (
        program.threads // math.gcd(program.threads, others) if others < 4 * program.threads else 1
    )
    row_tasks = min(row_tasks, height // 32 or 1)
    return depth_block, even(height, tallest, BLOCK_ROWS, row_tasks), column_block
