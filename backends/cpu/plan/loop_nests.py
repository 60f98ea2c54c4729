"""Lays out one task's share of a pass: which axes form the tile, and which kernel runs it."""

import math
from collections.abc import Sequence

from ....ops.kernel.views import View, merge_axes
from ...integers import ceil_div, floor_power_of_two
from ..emit.host import (
    LINE_BYTES,
    LONG_ROW_STEPS,
    PREFETCH_BYTES,
    SLIDING_ROWS,
    TRANSPOSED_BYTES,
    VECTOR_BYTES,
)
from ..emit.records import MAX_OPERANDS, Layout, LoopNest, Operand, Tile
from ..runtime.loader import kernel
from ..runtime.program import Program
from .passes import Pass

SPECIALIZED_ELEMENTS = 1 << 14  # a smaller pass takes one kernel for all layouts
LONG_ROW_BYTES = 4096
_STREAMING_BYTES = 40 << 20  # of operands, more than a last-level cache is taken to hold
_MEMORY_BOUND = 12  # a formula of fewer operations waits for memory, not for arithmetic
_UNROLLED_TAPS = 7


def plan_loop_nest(
    program: Program,
    work: Pass,
    grid: int,
    following: int,
    specialized: bool,
    prefetch_list: Sequence[int] | None,
) -> int:
    """The address of the `LoopNest` for a pass whose first `grid` axes number the tasks.

    A `specialized` kernel has the operands' layout compiled in. With a `prefetch_list`, the pass
    prefetches the next task's block of those operands and nothing else.
    """
    assert len(work.views) <= MAX_OPERANDS
    out = work.views[0]
    end = out.rank - work.taps
    parts, width = _tiled([view.transpose(*range(grid, end)) for view in work.views], work)
    *repeats, rows, columns = parts[0].shape
    row_bytes = width * out.dtype.size
    streaming = (
        parts[0].strides[-1] == 1
        and row_bytes >= (LONG_ROW_BYTES if row_bytes % LINE_BYTES else 256)
        and is_streamed(work.views)
        and (prefetch_list is None or 0 in prefetch_list)
    )
    tile = Tile(rows, columns, width, *out.shape[end:])._replace(streaming=streaming)

    operands, table = [], list[int]()
    for view, part in zip(work.views, parts, strict=True):
        size, (buffer, offset) = view.dtype.size, program.place(view)
        own = (stride * size for stride in (*part.strides[-2:], *view.strides[end:]))
        if prefetch_list is None:
            ahead = _prefetch_distance(part, width)
        else:
            ahead = view.strides[grid - 1] * size
        operands.append(Operand(offset, *own)._replace(ahead=ahead))
        table += (buffer, *operands[-1])
        table += (stride * size for stride in (*view.strides[:grid], *part.strides[:-2]))

    if prefetch_list is None:
        prefetch_list = _worth_prefetching(work, parts, transposes=width < columns)
    prefetched = [index for index in prefetch_list if not (streaming and index == 0)]
    layout = (
        layout_of(work.views, operands, prefetched, tile.tap_columns) if specialized else Layout()
    )
    nest = LoopNest(
        kernel=_tile_kernel(work, tile, operands, layout),
        tile=program.table(tile),
        repeats=math.prod(repeats),
        rank=grid + len(repeats),
        shape=program.table((*out.shape[:grid], *repeats)),
        operand_count=len(work.views),
        operands=program.table(table),
        next=following,
    )
    return program.table(nest)


def _worth_prefetching(work: Pass, tiles: Sequence[View], transposes: bool) -> list[int]:
    """The hardware prefetches dense inputs well enough, unless arithmetic delays their loads or
    a fold goes back and forth between two rows. A row that repeats is in the cache already."""
    if transposes:
        return list(range(len(tiles)))
    repeats = [tile.shape[-2] > 1 and tile.strides[-2] == 0 for tile in tiles]
    inputs = [index for index in range(1, len(tiles)) if not repeats[index]]
    if work.operations >= _MEMORY_BOUND or (work.horizontal and tiles[0].strides[-1] == 0):
        return inputs
    return [index for index in inputs if not tiles[index].transpose(-2, -1).is_dense()]


def layout_of(
    views: Sequence[View],
    operands: Sequence[Operand],
    prefetched: Sequence[int] = (),
    taps: int = 1,
) -> Layout:
    """All that a kernel can take for granted about these operands at any size."""
    pairs = list(zip(views, operands, strict=True))
    columns = tuple(short_stride(view, operand.column) for view, operand in pairs)
    return Layout(
        columns=columns,
        tap_columns=tuple(short_stride(view, operand.tap_column) for view, operand in pairs),
        unrolled_taps=taps if taps <= _UNROLLED_TAPS else 0,
        overreadable=tuple(
            index
            for index, (view, stride) in enumerate(zip(views, columns, strict=True))
            if stride == 0 or (stride and _is_scratch(view))
        ),
        prefetched=tuple(index for index in prefetched if columns[index]),
    )


def _is_scratch(view: View) -> bool:
    return view.buffer.slot is None and view.buffer.data is None


def short_stride(view: View, stride: int) -> int | None:
    """The stride, in bytes, if loading whole vectors and shuffling them suits it."""
    return stride if 0 <= stride <= 4 * view.dtype.size else None


def _tile_kernel(work: Pass, tile: Tile, operands: Sequence[Operand], layout: Layout) -> int:
    out, size, lanes = operands[0], work.views[0].dtype.size, work.lanes
    if work.horizontal and out.column == 0:
        # Reading two rows at once gets about 1.5 times the bandwidth of reading one.
        paired = layout.columns and tile.rows > 1 and out.row and work.operations < _MEMORY_BOUND
        return kernel("folding", lanes, 2 if paired else 1, layout, *work.horizontal)
    assert out.column or tile.columns == 1
    if layout.columns and work.views[0].size >= SPECIALIZED_ELEMENTS and not tile.streaming:
        transposes = work.is_copy and out.column == operands[1].row == size
        if transposes and min(tile.rows, tile.columns) * size >= TRANSPOSED_BYTES:
            return kernel(
                "transposing", min(LINE_BYTES // size, floor_power_of_two(tile.columns)), size
            )
        if slides := _slides(work, tile, operands):
            two_vectors = 2 * VECTOR_BYTES // work.formulas[-1][-1].dtype.size
            count = min(lanes, two_vectors, floor_power_of_two(tile.columns))
            return kernel("overlapping", count, layout._replace(slides=slides), *work.formulas)
        if 4 <= tile.width == tile.columns < LONG_ROW_STEPS * lanes:
            return kernel("overlapping", _lanes_for_row(work, tile.columns), layout, *work.formulas)
    return kernel("mapping", lanes, layout, *work.formulas)


def _slides(work: Pass, tile: Tile, operands: Sequence[Operand]) -> tuple[int | None, ...]:
    """The `Layout`'s, if the windows of a tile's rows overlap along their inner loop."""
    steps = [(operand.row, operand.tap_column) for operand in operands]
    slides = tuple(row // tap if tap and row in (0, tap, 2 * tap) else None for row, tap in steps)
    reads_out = any(step.op == "load" and step.payload == 0 for step in work.formulas[0])
    fits = tile.rows >= SLIDING_ROWS and 4 <= tile.width == tile.columns
    return slides if any(slides) and fits and not reads_out else ()


def _lanes_for_row(work: Pass, columns: int) -> int:
    """The number of lanes that covers a short row in the fewest estimated cycles."""

    def cycles(count: int) -> float:
        vectors = max(1, 4 * count / work.lanes)
        return ceil_div(columns, count) * (4 + work.operations * (vectors + 0.5))

    widest = min(work.lanes, floor_power_of_two(columns))
    return min((count for count in (widest, widest // 2, widest // 4) if count > 1), key=cycles)


def _is_strided(view: View, axis: int) -> bool:
    return not 0 <= view.strides[axis] <= 2


def transposed_axis(views: Sequence[View], axes: Sequence[int], columns: int) -> int | None:
    """The axis along which a view that is strided along the columns is contiguous."""
    strided = [view for view in views if _is_strided(view, columns)]
    return next((a for view in strided for a in axes if abs(view.strides[a]) == 1), None)


def _cycles_per_element(views: Sequence[View], axis: int, lanes: int) -> float:
    """A rough cost of running vectors along this axis."""
    out, *inputs = views
    per_row = (14 if out.strides[axis] == 0 else 16) + 4 * ceil_div(out.shape[axis], lanes)
    gathers = sum(_is_strided(view, axis) for view in inputs)
    shuffles = sum(view.strides[axis] == 2 for view in inputs)
    scatter = 0 if out.strides[axis] in (0, 1) else 1.5
    return per_row / out.shape[axis] + (gathers + shuffles / 8) + scatter


def _merged_by_stride(views: Sequence[View], deciding: Sequence[View]) -> list[View]:
    order = sorted(range(views[0].rank), key=lambda a: -sum(abs(v.strides[a]) for v in deciding))
    return merge_axes([view.transpose(*order) for view in views])


def _tiled(views: Sequence[View], work: Pass) -> tuple[list[View], int]:
    """A task's views as [..., rows, columns], and the columns to take down the rows at once."""
    views = _merged_by_stride(views, views[:1])
    views = _merged_by_stride(views, views)
    if not work.horizontal and not any(views[0].strides):
        views = [view.expand(-1) for view in views]
    while views[0].rank < 2:
        views = [view.expand(0) for view in views]
    out, shape, axes = views[0], views[0].shape, list(range(views[0].rank))
    # Only the folding kernel can run along an axis where the output's stride is 0.
    usable = [axis for axis in reversed(axes) if work.horizontal or out.strides[axis]]
    candidates = [axis for axis in usable if shape[axis] > 1] or [axes[-1]]
    long = [axis for axis in axes if shape[axis] * out.dtype.size >= TRANSPOSED_BYTES]
    if work.is_copy and any(views[1].strides[axis] == 1 for axis in long):
        # Transposing whole squares is faster than gathering or scattering elements.
        candidates = [axis for axis in long if out.strides[axis] == 1] or candidates
    columns = min(candidates, key=lambda axis: _cycles_per_element(views, axis, work.lanes))
    axes.remove(columns)
    rows = transposed_axis(views, axes, columns)
    width = shape[columns] if rows is None else work.lanes
    if rows is None:
        # The nearest axis, unless that makes tiles so small that calling the kernel dominates.
        large = shape[axes[-1]] * shape[columns] >= 256
        rows = axes[-1] if large else max(reversed(axes), key=shape.__getitem__)
    axes.remove(rows)
    return [view.transpose(*axes, rows, columns) for view in views], width


def _prefetch_distance(tile: View, width: int) -> int:
    """How far past a load lies the memory that the loop will want a little later."""
    row, column = (stride * tile.dtype.size for stride in tile.strides[-2:])
    if width < tile.shape[-1]:  # a transposition comes back for the next strip of columns
        return width * column
    if tile.shape[-2] > 1 and (row_bytes := width * tile.dtype.size) <= LONG_ROW_BYTES:
        return row * ceil_div(PREFETCH_BYTES, row_bytes)
    return PREFETCH_BYTES * (4 if VECTOR_BYTES == 64 else 1)  # as measured on Zen 5 and Zen 3


def is_streamed(views: Sequence[View]) -> bool:
    """Whether a large output would be gone from the cache before anything could read it."""
    out = views[0]
    if out.buffer.slot is None or out.size * out.dtype.size < _STREAMING_BYTES // 5:
        return False
    return sum(buffer.nbytes for buffer in {view.buffer for view in views}) >= _STREAMING_BYTES
