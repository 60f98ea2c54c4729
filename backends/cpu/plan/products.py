"""Lays a matrix product out for the kernels in `gemm` and `packing`: tables, blocks and scratch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....ops.kernel.expr import Expr, Formula, load, trace, variable
from ....ops.kernel.launches import Convolve
from ....ops.kernel.views import View, merge_axes, scratch
from ....tensors.dtypes import Array, DType
from ...integers import ceil_div, floor_power_of_two
from ..emit.host import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    DOT_COLUMNS,
    DOT_ROWS,
    LINE_BYTES,
    LONG_ROW_STEPS,
    PREFETCHED_ROWS,
    TRANSPOSED_BYTES,
)
from ..emit.records import (
    LOCAL,
    NO_TAP,
    PIECE_COLUMNS,
    PIECE_PITCH,
    Conversion,
    Dots,
    Epilogue,
    EpilogueOperand,
    Layout,
    Operand,
    Packing,
    Phase,
    Product,
    Side,
)
from ..runtime.loader import kernel
from ..runtime.program import Program
from .loop_nests import SPECIALIZED_ELEMENTS, is_streamed, layout_of, short_stride
from .passes import lanes_of
from .tasks import TASKS_PER_THREAD

# A task's packed columns and partial sums stay in the second-level cache, which is larger where
# vectors are wider.
_PANEL_BYTES, _SUM_BYTES = (384 << 10, 384 << 10) if BLOCK_BYTES > 128 else (192 << 10, 256 << 10)
_COLUMN_BLOCKS = (64, 128, 192, 256, 384, 512, 1024)
_FEW_ROWS = 24  # with no more rows, packing an image once for each tap costs more than it saves
# Runs of memory that the hardware prefetches side by side, as measured on Zen 5 and Zen 3.
_STREAMS, _STREAM_BYTES = (32, 32 << 10) if BLOCK_BYTES > 128 else (16, 8 << 10)
_STRIP_PRODUCTS = 1 << 16  # so many hide the fixed cost of finishing a strip
_STRIP_BLOCKS = 8  # of rows, at most
_DOT_BYTES = 1 << 20  # of the matrix that a task multiplies by a few vectors

Step = Callable[[Expr, Expr, Expr], Expr] | None  # without one, int16 factors are taken in pairs
_Strided = tuple[Side, list[list[int]]]  # a side, and the epilogue's strides along its three axes


class Factors(NamedTuple):
    """The rows or the columns: [*groups, three axes of its own, three axes of taps]."""

    view: View
    axes: tuple[int, ...]  # of the output, that the last of its own axes correspond to
    value: Callable[[Expr], Expr]  # converts an element; rows that need converting must be a matrix

    @property
    def size(self) -> int:
        return math.prod(self.view.shape[-6:-3])

    @property
    def taps(self) -> View:
        return self.view.transpose(-3, -2, -1)


class _Finish(NamedTuple):
    """The epilogue's formula, and its views: the output, the sums and any others."""

    formula: Formula
    views: list[View]


def plan_product(
    program: Program, launch: Convolve, rows: Factors, columns: Factors, step: Step
) -> None:
    """The launch's output, from the sums of these factors' products."""
    out, dtype = launch.out, launch.accumulator
    ending, scalars = _traced_finish(launch), list[View]()
    stepping = _traced_step(step, dtype, scalars)
    row_taps, column_taps = _tap_tables(rows.taps, columns.taps, pairs=not step)
    depth, groups = len(row_taps), math.prod(out.shape[:-4])
    transposes = is_transposed(out, rows.axes, columns.axes)
    ready = columns.view.dtype is dtype and columns.value(load(columns.view)).op == "load"
    streams = ready and rows.size <= BLOCK_ROWS and _is_wide_matrix(columns)
    if streams:  # a few long runs of memory at a time, read in place
        tasks, width = ceil_div(program.threads, groups), BLOCK_BYTES // dtype.size
        blocks = (
            _STREAMS,
            BLOCK_ROWS,
            _piece(columns.size, _STREAM_BYTES // dtype.size, width, tasks),
        )
    else:
        blocks = _blocks(program.threads, dtype, groups, rows.size, columns.size, depth, transposes)
    depth_block, row_block, column_block = blocks
    row_side, row_strides = _side(program, rows, row_taps, row_block, ending.views)
    column_side, column_strides = _side(program, columns, column_taps, column_block, ending.views)
    sides = [(row_side, row_strides), (column_side, column_strides)]
    keeps_sums = transposes or depth > depth_block
    down, across = sides[::-1] if transposes else sides
    epilogue = _epilogue(program, ending, down, across, by_strips=not keeps_sums)

    panels = column_block * dtype.size // BLOCK_BYTES
    pitch = panels * BLOCK_BYTES + LINE_BYTES
    conversion = _conversion(program, rows, row_side, dtype, depth_block)
    short_rows = row_side.inner_stride <= 2048 and panels <= 4 and not conversion
    by_strip = short_rows and not PREFETCHED_ROWS
    slides = rows.size <= _FEW_ROWS and columns.taps.strides[-1] == 1 < columns.taps.shape[-1]
    contiguous = column_side.inner_stride == dtype.size
    in_place = (slides or streams) and contiguous and ready
    block_products = BLOCK_ROWS * min(column_block, columns.size) * (depth + 8)
    strip_blocks = min(max(_STRIP_PRODUCTS // block_products, 1), _STRIP_BLOCKS)
    strip_rows = BLOCK_ROWS if conversion else strip_blocks * BLOCK_ROWS
    # The transposer reads a line's worth of rows, however few there are.
    sum_rows = row_block + LINE_BYTES // dtype.size if keeps_sums else strip_rows
    plan = Product(
        rows=program.table(row_side),
        columns=program.table(column_side),
        depth=depth,
        depth_block=depth_block,
        scalars=_addresses(program, scalars),
        packing=_packing(program, columns, column_side, depth, depth_block, not step, in_place),
        conversion=conversion,
        epilogue=epilogue,
        prefetch_bytes=BLOCK_ROWS * row_side.inner_stride // panels if by_strip else 0,
        strip_rows=strip_rows,
        pitch=pitch,
        keeps_sums=keeps_sums,
        transposer=kernel("transposing", LINE_BYTES // dtype.size, dtype.size) if transposes else 0,
        row_addresses=program.reserve(LOCAL, 8 * (row_block + BLOCK_ROWS + PREFETCHED_ROWS)),
        sums=program.reserve(LOCAL, pitch * sum_rows),
        transposed=program.reserve(LOCAL, PIECE_COLUMNS * PIECE_PITCH),
    )
    tasks = groups * ceil_div(rows.size, row_block) * ceil_div(columns.size, column_block)
    phase = Phase(kernel("product", dtype, stepping, in_place), program.table(plan), tasks)
    program.add(phase, cycles=groups * (rows.size + 8) * (columns.size + 8) * (depth + 8) / 16)


def plan_dots(
    program: Program, launch: Convolve, rows: Factors, columns: Factors, step: Step
) -> None:
    """As `plan_product`, for few rows that need no converting, and long runs of contiguous taps."""
    out, dtype = launch.out, launch.accumulator
    ending, scalars = _traced_finish(launch), list[View]()
    source, depth, groups = columns.view.dtype, rows.taps.size, math.prod(out.shape[:-4])
    value = trace(columns.value(variable("x", source)), scalars)
    widest = min(_DOT_BYTES // (depth * source.size), _SUM_BYTES // (rows.size * dtype.size))
    tasks = ceil_div(TASKS_PER_THREAD * program.threads, groups)
    column_block = _piece(columns.size, widest, DOT_COLUMNS, tasks)
    taps = merge_axes([rows.taps, columns.taps])
    row_runs, column_runs = (_offsets(view.slice(-1, 0, 1)) for view in taps)
    row_side = _side(program, rows, row_runs, _piece(rows.size, DOT_ROWS, 1), ending.views)
    column_side = _side(program, columns, column_runs, column_block, ending.views)
    plan = Dots(
        rows=program.table(row_side[0]),
        columns=program.table(column_side[0]),
        runs=len(row_runs),
        depth=taps[0].shape[-1],
        scalars=_addresses(program, scalars),
        epilogue=_epilogue(program, ending, row_side, column_side, by_strips=False),
        pitch=column_block * dtype.size,
        row_addresses=program.reserve(LOCAL, 8 * rows.size),
        column_addresses=program.reserve(LOCAL, 8 * (column_block + DOT_COLUMNS)),
        sums=program.reserve(LOCAL, rows.size * column_block * dtype.size),
    )
    overlapping = launch.window.kernel != (1, 1)
    code = kernel("dots", dtype, _traced_step(step, dtype, []), source, value, overlapping)
    phase = Phase(code, program.table(plan), groups * ceil_div(columns.size, column_block))
    program.add(phase, cycles=groups * (rows.size + 2) * columns.size * depth / 16)


def inner_stride(view: View, axes: Sequence[int]) -> int:
    """The stride of the last of these axes that has more than one element."""
    return next((view.strides[a] for a in reversed(axes) if view.shape[a] > 1), 1)


def is_transposed(out: View, rows: Sequence[int], columns: Sequence[int]) -> bool:
    """Whether the output's elements lie closer together along the axes of a product's rows."""
    height = math.prod(out.shape[axis] for axis in rows)
    return height > 4 and inner_stride(out, rows) < inner_stride(out, columns)


def _is_wide_matrix(columns: Factors) -> bool:
    """Whether each tap is a long run of memory, which no other tap shares."""
    run = merge_axes([columns.view.transpose(-6, -5, -4)])[0]
    is_long = run.strides[-1:] == (1,) and run.shape[-1] >= 64
    return is_long and abs(inner_stride(columns.taps, range(3))) >= run.shape[-1]


def _traced_step(step: Step, dtype: DType, scalars: list[View]) -> Formula:
    if not step:
        return ()
    return trace(step(*(variable(name, dtype) for name in ("total", "a", "b"))), scalars)


def _traced_finish(launch: Convolve) -> _Finish:
    sums = scratch(launch.accumulator, ())  # stands for the strip that the kernel passes
    views = [launch.out, sums]
    formula = trace(launch.finish(load(sums)), views)
    return _Finish(formula, [view.broadcast(launch.out.shape) for view in views])


def _epilogue(
    program: Program, finish: _Finish, rows: _Strided, columns: _Strided, by_strips: bool
) -> int:
    """The address of the `Epilogue`. Only sums that are made and finished `by_strips` can go
    straight to the output."""
    (formula, views), out = finish, finish.views[0]
    operands = [
        EpilogueOperand(*_groups(program, view, out.rank - 4), *along_rows, *along_columns)
        for view, along_rows, along_columns in zip(views, rows[1], columns[1], strict=True)
    ]
    steps = [Operand(0, 0, operand.column_inner) for operand in operands]
    steps[1] = Operand(0, 0, views[1].dtype.size)
    layout = layout_of(views, steps) if out.size >= SPECIALIZED_ELEMENTS else Layout()
    contiguous = steps[0].column == out.dtype.size
    side, loop, lanes = columns[0], "mapping", lanes_of(formula)
    width = min(side.run, side.block)  # of the rectangles that the kernel gets, at most
    streaming = contiguous and is_streamed(views) and width >= 1024
    fills_panel = width * out.dtype.size >= BLOCK_BYTES
    is_copy = len(formula) == 1 and contiguous and not streaming and by_strips and fills_panel
    whole_rows = by_strips and width >= side.size and not is_copy
    if whole_rows and layout.columns and 4 <= side.size < LONG_ROW_STEPS * lanes:
        loop, lanes = "overlapping", min(lanes, floor_power_of_two(side.size))
    epilogue = Epilogue(
        kernel=kernel(loop, lanes, layout, formula),
        rows=program.table(rows[0]),
        columns=program.table(columns[0]),
        streaming=streaming,
        is_copy=is_copy,
        prefetches=contiguous and not streaming,
        operand_count=len(operands),
        operands=program.table(operands),
    )
    return program.table(epilogue)


def _packing(
    program: Program,
    columns: Factors,
    side: Side,
    depth: int,
    depth_block: int,
    pairs: bool,
    in_place: bool,
) -> int:
    source, scalars = columns.view.dtype, list[View]()
    value = trace(columns.value(variable("x", source)), scalars)
    stride = short_stride(columns.view, side.inner_stride) or None
    per_word = 2 if pairs else 1  # taps
    in_order = columns.taps.is_dense() and depth == ceil_div(columns.taps.size, per_word)
    holds_square = BLOCK_BYTES // value[-1].dtype.size * source.size >= TRANSPOSED_BYTES
    dense = in_order and holds_square and not stride
    panel_bytes = (depth_block + 1) * BLOCK_BYTES  # the last copy may run into a spare line
    panels = side.block * value[-1].dtype.size * per_word // BLOCK_BYTES
    last_group = program.place(columns.view)[1] + _reach(columns.view, slice(-6))
    room = program.end_of(columns.view) - last_group - _reach(columns.view, slice(-3, None))
    plan = Packing(
        kernel=kernel("packing", source, value, pairs, stride, dense),
        scalars=_addresses(program, scalars),
        dense_depth=columns.taps.size // per_word,
        in_place=in_place,
        safe_offset=room - 4 * LINE_BYTES,
        panel_bytes=panel_bytes,
        panel_taps=program.table(np.arange(depth_block) * BLOCK_BYTES),
        panels=program.reserve(LOCAL, panels * panel_bytes),
        unpacked=program.reserve(LOCAL, 8 * panels),
        runs=program.reserve(LOCAL, 24 * side.block),
    )
    return program.table(plan)


def _conversion(program: Program, rows: Factors, side: Side, dtype: DType, depth_block: int) -> int:
    """The `Conversion` of each strip of rows, or 0 if they can be read as they are."""
    value = rows.value(load(rows.view))
    if value.op == "load":
        return 0
    views = [scratch(value.dtype, ()), rows.view]
    formula = trace(value, views)
    pitch = (depth_block * dtype.size // LINE_BYTES + 3) * LINE_BYTES
    operands = [
        Operand(program.reserve(LOCAL, BLOCK_ROWS * pitch), pitch, value.dtype.size),
        Operand(0, side.inner_stride, rows.view.dtype.size, ahead=BLOCK_ROWS * side.inner_stride),
        *(Operand(program.place(view)[1], 0, 0) for view in views[2:]),
    ]
    plan = Conversion(
        kernel("mapping", lanes_of(formula), layout_of(views, operands, [1]), formula),
        tap_count=rows.taps.size,
        taps=program.table(np.arange(depth_block) * dtype.size),
        operand_count=len(operands),
        operands=program.table(operands),
    )
    return program.table(plan)


def _addresses(program: Program, scalars: Sequence[View]) -> int:
    return program.table([program.place(view)[1] for view in scalars])


def _reach(view: View, axes: slice) -> int:
    """How many bytes past the first element these axes lead."""
    steps = zip(view.shape[axes], view.strides[axes], strict=True)
    return sum(max(0, (size - 1) * stride) for size, stride in steps) * view.dtype.size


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
    if not pairs or not rows.size:
        return _offsets(rows), _offsets(columns)
    merged = merge_axes([rows])[0]
    run = merged.shape[-1] if merged.strides[-1:] == (1,) else 1
    both = np.pad(
        _offsets(columns).reshape(-1, run), ((0, 0), (0, run % 2)), constant_values=NO_TAP
    )
    return _offsets(rows).reshape(-1, run)[:, ::2].ravel(), both.ravel()


def _side(
    program: Program, factors: Factors, taps: Array, block: int, views: Sequence[View]
) -> _Strided:
    """The record for rows or columns."""
    side, axes, _ = factors
    own = side.transpose(*range(-3 - len(axes), -3))
    parts = merge_axes([own, *(view.transpose(*axes) for view in views)])
    run = math.prod(merge_axes(parts[1:])[0].shape[-1:])
    _, middle, inner = (1, 1, 1, *parts[0].shape)[-3:]
    strides = [[s * part.dtype.size for s in (0, 0, 0, *part.strides)[-3:]] for part in parts]
    buffer, groups = _groups(program, side, side.rank - 6)
    record = Side(
        buffer, groups, program.table(taps), own.size, block, run, middle, inner, *strides[0]
    )
    return record, strides[1:]


def _piece(size: int, limit: int, unit: int, least: int = 1) -> int:
    """The size, in whole units, of `least` or more equal pieces of up to about `limit`."""
    pieces = max(least, ceil_div(size, max(limit, unit)))
    return ceil_div(max(size, 1), pieces * unit) * unit


def _blocks(
    threads: int, dtype: DType, groups: int, height: int, breadth: int, depth: int, kept: bool
) -> tuple[int, int, int]:
    """Taps, rows and columns to take at a time, where a task's sums are all `kept` or need not be.
    Each sum runs in tap order whatever these are."""

    def candidates() -> Iterator[tuple[int, int, int]]:
        width = BLOCK_BYTES // dtype.size
        for columns in {_piece(breadth, widest, width) for widest in _COLUMN_BLOCKS}:
            taps = _piece(depth, _PANEL_BYTES // (columns * dtype.size), 16)
            tallest = _SUM_BYTES // (columns * dtype.size) if kept or depth > taps else 1024
            across = groups * ceil_div(breadth, columns)
            for pieces in {1, *(rounds * threads // across for rounds in (1, 2, 3, 4))}:
                yield taps, _piece(height, tallest, BLOCK_ROWS, pieces), columns

    def cost(blocks: tuple[int, int, int]) -> float:
        """Fitted on 2 cores of a Zen 5 and 16 of a Sapphire Rapids, in multiplications."""
        passes, down, across = map(ceil_div, (max(depth, 1), height, breadth), blocks)
        rows, columns, tasks = height / down, breadth / across, groups * down * across
        packing, reading, storing = 15 * columns * depth, 6 * rows * depth, 8 * rows * columns
        task = rows * columns * depth + packing + reading + passes * storing + 20_000
        # Cores run unevenly, and the last to end is late by a part of a task.
        rounds = 0.7 * max(1, tasks / threads) + 0.3 * ceil_div(tasks, threads)
        return task * (rounds + (1 - 1 / threads) ** 2 * 0.6)

    return min(sorted(candidates()), key=cost)
