"""Plans loops over views: which axes become tasks, which a tile, and which runs along vectors."""

import math
from collections.abc import Collection, Sequence

from ...ops.kernel.launches import copy
from ...ops.kernel.views import Buffer, View, merge_axes, scratch
from ...tensors.tensor import Shape
from .host import AHEAD_BYTES, LINE_BYTES
from .loader import kernel
from .passes import Pass, mapping
from .program import Program
from .records import LOCAL, MAX_OPERANDS, SHARED, SLACK, Operand, Phase, Sweep, Tile

TASK_ELEMENTS = 1 << 16
FUSED_ELEMENTS = 1 << 13  # a task of several passes should stay in the first-level cache
_STREAMING_BYTES = 32 << 20
_LONG_ROW_BYTES = 4096
_RUN_BYTES = 16 << 10
_CROSSWISE = 64  # rows that a task of a transposition takes at least


def plan_map(program: Program, work: Pass) -> None:
    """Where short rows repeat along outer axes, as in tile, a task makes a long run of them once,
    in its cache, and copies that to every place."""
    out, *inputs = views = merge_axes(work.views)
    outer = range(out.rank - 2)
    repeated = [axis for axis in outer if all(view.strides[axis] == 0 for view in inputs)]
    shared = [axis for axis in outer if axis not in repeated]
    short = shared and out.shape[-1] * out.dtype.size < _LONG_ROW_BYTES
    if not (short and repeated and out.is_dense() and math.prod(out.shape[-2:]) <= TASK_ELEMENTS):
        plan_alone(program, work)
        return
    out, *inputs = (view.transpose(*shared, *repeated, -2, -1) for view in views)
    once = (*out.shape[: len(shared)], *[1] * len(repeated), *out.shape[-2:])
    run = scratch(out.dtype, once)
    making = work._replace(views=[run, *(view.laid(once, view.strides) for view in inputs)])
    least = -(-_RUN_BYTES // (math.prod(once[-2:]) * out.dtype.size))
    plan_fused(program, [making, mapping(copy(out, run))], len(shared), [run.buffer], least)


def plan_alone(program: Program, work: Pass) -> None:
    """One pass in which every element of the output is independent, split in its memory order."""
    out = work.views[0]
    rank = out.rank - work.taps
    order = sorted(range(rank), key=lambda axis: (out.shape[axis] > 1, -abs(out.strides[axis])))
    work = work.changed(lambda view: view.transpose(*order, *range(rank, out.rank)))
    [work], _ = _merged([work], rank)
    out = work.views[0]
    rank, least = out.rank - work.taps, 1
    order = list(range(rank))
    if (crosswise := _crosswise_axis(work.views, order[:-1], rank - 1)) is not None:
        # A transposition: a task needs enough of both axes to use whole cache lines.
        order.remove(crosswise)
        order.insert(rank if out.shape[crosswise] <= 256 else -1, crosswise)
        least = _CROSSWISE * out.shape[order[-1]]
        work = work.changed(lambda view: view.transpose(*order, *range(rank, out.rank)))
    plan_fused(program, [work], rank, least=least)


def plan_fused(
    program: Program,
    passes: Sequence[Pass],
    shared: int,
    local: Collection[Buffer] = (),
    least: int = 1,
) -> None:
    """Passes whose first `shared` axes are the same and independent: a task takes a block of at
    least `least` such items through them all. `local` scratch is dense in the shared axes, and
    shrinks to one block for each thread."""
    passes, sizes = _merged([work for work in passes if work.views[0].size], shared)
    if not passes:
        return
    weight = max(math.prod(work.views[0].shape[len(sizes) : -work.taps or None]) for work in passes)
    items = max(least, (TASK_ELEMENTS if len(passes) == 1 else FUSED_ELEMENTS) // weight)
    axis = next(axis for axis in range(len(sizes)) if math.prod(sizes[axis + 1 :]) <= items)
    block = min(sizes[axis], items // math.prod(sizes[axis + 1 :]))
    if 64 < block < sizes[axis]:
        block -= block % 64
    for buffer in local:
        share = block * math.prod(sizes[axis + 1 :]) * buffer.nbytes // math.prod(sizes)
        program.make_local(buffer, share)

    def add_blocks(start: int, count: int, length: int) -> None:
        def blocked(view: View) -> View:
            if view.buffer not in local:
                return view.slice(axis, start, count * length).split(axis, count, length)
            view = view.split(axis, count, length)
            return view.laid(view.shape, (0,) * (axis + 1) + view.strides[axis + 1 :])

        plan, cycles, tasks = 0, 0.0, math.prod(sizes[:axis]) * count
        for work in reversed(passes):
            plan = _sweep(program, work := work.changed(blocked), axis + 1, plan, len(passes) > 1)
            traffic = sum(view.dtype.size for view in work.views if any(view.strides))
            cycles += work.views[0].size * (traffic + len(work.formulas[0])) / 32
        batch = max(1, tasks // (16 * program.threads))
        program.add(Phase(kernel("sweeps"), plan, tasks, batch), cycles)

    whole, rest = divmod(sizes[axis], block)
    add_blocks(0, whole, block)
    if rest:
        add_blocks(whole * block, 1, rest)


def _merged(passes: Sequence[Pass], shared: int) -> tuple[list[Pass], Shape]:
    """The passes with their shared axes merged as far as all allow, and those axes' sizes."""
    heads = [v.laid(v.shape[:shared], v.strides[:shared]) for work in passes for v in work.views]
    if not heads:
        return [], ()
    heads = [head if head.rank else head.expand(0) for head in merge_axes(heads)]
    remaining = iter(heads)

    def joined(view: View) -> View:
        head = next(remaining)
        return view.laid(head.shape + view.shape[shared:], head.strides + view.strides[shared:])

    return [work.changed(joined) for work in passes], heads[0].shape


def _is_strided(view: View, axis: int) -> bool:
    return not 0 <= view.strides[axis] <= 2


def _crosswise_axis(views: Sequence[View], axes: Sequence[int], columns: int) -> int | None:
    """The axis along which a view that is strided along the columns is contiguous."""
    strided = [view for view in views if _is_strided(view, columns)]
    return next((a for view in strided for a in axes if abs(view.strides[a]) == 1), None)


def _cycles_per_element(views: Sequence[View], axis: int, lanes: int) -> float:
    """A rough cost of running vectors along this axis."""
    out, *inputs = views
    per_row = (40 if out.strides[axis] == 0 else 16) + 4 * -(-out.shape[axis] // lanes)
    gathers = sum(_is_strided(view, axis) + (view.strides[axis] == 2) / 8 for view in inputs)
    return per_row / out.shape[axis] + gathers + 1.5 * (out.strides[axis] not in (0, 1))


def _tiled(views: Sequence[View], lanes: int) -> tuple[list[View], int]:
    """A task's views as [..., rows, columns], and the columns to take down the rows at once."""
    order = sorted(range(views[0].rank), key=lambda a: -sum(abs(view.strides[a]) for view in views))
    views = merge_axes([view.transpose(*order) for view in views])
    while views[0].rank < 2:
        views = [view.expand(0) for view in views]
    shape, axes = views[0].shape, list(range(views[0].rank))
    candidates = [axis for axis in reversed(axes) if shape[axis] > 1] or [axes[-1]]
    columns = min(candidates, key=lambda axis: _cycles_per_element(views, axis, lanes))
    axes.remove(columns)
    rows = _crosswise_axis(views, axes, columns)
    width = shape[columns] if rows is None else lanes
    if rows is None:  # the nearest axis, unless that makes tiles too small to repay a call
        large = shape[axes[-1]] * shape[columns] >= 256
        rows = axes[-1] if large else max(reversed(axes), key=shape.__getitem__)
    axes.remove(rows)
    return [view.transpose(*axes, rows, columns) for view in views], width


def _sweep(program: Program, work: Pass, grid: int, following: int, fused: bool) -> int:
    """Lay out a pass whose first `grid` axes number the tasks."""
    assert len(work.views) <= MAX_OPERANDS
    out, lanes = work.views[0], work.lanes
    end = out.rank - work.taps
    parts, width = _tiled([view.transpose(*range(grid, end)) for view in work.views], lanes)
    table: list[int] = []
    for view, part in zip(work.views, parts, strict=True):
        size, (buffer, offset) = view.dtype.size, program.place(view)
        own = (stride * size for stride in (*part.strides[-2:], *view.strides[end:]))
        # Later passes find their block in the cache, and have time to fetch the next task's.
        next_task = fused and part.size <= TASK_ELEMENTS
        ahead = view.strides[grid - 1] * size if next_task else _ahead(part, width)
        if view is out and not next_task and width == part.shape[-1]:
            ahead = 0  # prefetching only slows a plain stream of stores
        slack = SLACK if buffer in (LOCAL, SHARED) else 0
        table += (buffer, *Operand(offset, *own)._replace(ahead=ahead, slack=slack))
        table += (stride * size for stride in (*view.strides[:grid], *part.strides[:-2]))

    *repeats, rows, columns = parts[0].shape
    step, row_bytes = parts[0].strides[-1], width * out.dtype.size
    whole_lines = row_bytes >= (_LONG_ROW_BYTES if row_bytes % LINE_BYTES else 256)
    streaming = step == 1 and whole_lines and is_streamed(work.views)
    tile = Tile(rows, columns, width, *out.shape[end:])._replace(streaming=streaming)
    if work.taps and 2 * columns <= lanes:  # idle lanes would be paid for at every tap
        lanes //= 2
    folds = work.across and step == 0
    sweep = Sweep(
        kernel=kernel("folding", lanes, *work.across)
        if folds
        else kernel("mapping", lanes, *work.formulas),
        tile=program.table(tile),
        repeats=math.prod(repeats),
        rank=grid + len(repeats),
        shape=program.table((*out.shape[:grid], *repeats)),
        operand_count=len(work.views),
        operands=program.table(table),
        next=following,
    )
    return program.table(sweep)


def _ahead(tile: View, width: int) -> int:
    """How far past a load lies the memory that the loop will want a little later."""
    row, column = (stride * tile.dtype.size for stride in tile.strides[-2:])
    if width < tile.shape[-1]:  # a transposition comes back for the next strip of columns
        return width * column
    if tile.shape[-2] > 1 and (row_bytes := width * tile.dtype.size) <= _LONG_ROW_BYTES:
        return row * -(-AHEAD_BYTES // row_bytes)
    return AHEAD_BYTES


def is_streamed(views: Sequence[View]) -> bool:
    """Whether a large output would be gone from the cache before anything could read it."""
    out = views[0]
    if out.buffer.slot is None or out.size * out.dtype.size < _STREAMING_BYTES // 4:
        return False
    return sum(buffer.nbytes for buffer in {view.buffer for view in views}) >= _STREAMING_BYTES
