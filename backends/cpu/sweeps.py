"""Plans loops over views: which axes become tasks, which a tile, and which runs along vectors."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ...ops.kernel.expr import Expr, Formula, literal, load, trace, variable
from ...ops.kernel.launches import Fold, Map, copy
from ...ops.kernel.views import Buffer, View, merge_axes
from ...tensors.tensor import Shape
from .host import AHEAD_BYTES, LINE_BYTES, lanes_for
from .loader import kernel
from .program import Program
from .records import MAX_OPERANDS, Operand, Phase, Sweep, Tile

TASK_ELEMENTS = 1 << 16
FUSED_ELEMENTS = 1 << 13  # a task of several passes should stay in the first-level cache
STREAMING_BYTES = 28 << 20  # an output this large would leave the cache before it is read
_LONG_ROW_BYTES = 4096
_CROSSWISE = 64


class Pass(NamedTuple):
    """A loop over views of one shape, the output first.

    The last `taps` axes, none or two, are folded inside the kernel. If the output repeats along
    other axes, the pass accumulates into it, with `across` as the kernel for such an axis.
    """

    views: list[View]
    kernel: tuple[Any, ...]
    across: tuple[Any, ...] = ()
    taps: int = 0

    def changed(self, change: Callable[[View], View]) -> "Pass":
        return self._replace(views=[change(view) for view in self.views])


def lanes_of(*formulas: Formula) -> int:
    """64-bit steps between narrower loads and stores do not shorten the vectors."""
    steps = [step for formula in formulas for step in formula]
    ends = [formulas[0][-1], *(step for step in steps if step.op in ("load", "take", "variable"))]
    return lanes_for(
        max(step.dtype.size if step in ends else min(step.dtype.size, 4) for step in steps)
    )


def mapping(launch: Map) -> Pass:
    views = [launch.out]
    value = trace(literal(launch.value, launch.out.dtype), views)
    shape = launch.out.shape
    return Pass([view.broadcast(shape) for view in views], ("mapping", lanes_of(value), value))


def accumulating(total: View, shape: Shape, fold: Fold, term: Expr) -> Pass:
    """total = combine(total, term) over `shape`, against which `total` is broadcast."""
    dtype, views = total.dtype, [total]
    across = (
        trace(literal(fold.neutral, dtype), []),
        trace(term, views),
        trace(fold.combine(variable("a", dtype), variable("b", dtype)), []),
    )
    along = trace(fold.combine(load(total), term), views)
    return Pass(
        [view.broadcast(shape) for view in views],
        ("mapping", lanes_of(along), along),
        ("folding", lanes_of(along), dtype, *across),
    )


def windowed(
    out: View,
    taps: Shape,
    start: Expr,
    step: Callable[[Expr], Expr],
    finish: Callable[[Expr], Expr],
) -> Pass:
    """out = finish(total), where `step` folds over two more axes, `taps`, from `start`."""
    total, views = variable("total", start.dtype), [out]
    value = trace(finish(total), views)
    views = [view.broadcast(out.shape).expand(-1).expand(-1) for view in views]
    formulas = value, trace(start, []), trace(step(total), views)
    views = [view.broadcast((*out.shape, *taps)) for view in views]
    return Pass(views, ("mapping", lanes_of(*formulas), *formulas), taps=2)


def plan_map(program: Program, work: Pass) -> None:
    """Where short rows repeat in large blocks, as in tile, one block is made and then copied."""
    out, *inputs = views = merge_axes(work.views)
    for axis in range(out.rank - 2):
        block = out.transpose(*range(axis + 1, out.rank))
        repeats = all(view.strides[axis] == 0 for view in inputs) and block.is_dense()
        if repeats and out.shape[-1] < _LONG_ROW_BYTES // out.dtype.size <= block.size:
            plan_map(program, work._replace(views=[view.slice(axis, 0, 1) for view in views]))
            work = mapping(copy(out.slice(axis, 1, out.shape[axis] - 1), out.slice(axis, 0, 1)))
            break
    plan_alone(program, work)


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
    weight = max(math.prod(work.views[0].shape[len(sizes) :]) for work in passes)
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
            cycles += work.views[0].size * (traffic + len(work.kernel[2])) / 32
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


def _cycles_per_element(work: Pass, axis: int) -> float:
    """A rough cost of running vectors along this axis."""
    out, lanes = work.views[0], work.kernel[1]
    length = out.shape[axis]
    per_row = 40 if out.strides[axis] == 0 else 16
    gathers = sum(
        _is_strided(view, axis) + (view.strides[axis] == 2) / 8 for view in work.views[1:]
    )
    return float(
        (per_row + 4 * -(-length // lanes)) / length
        + gathers
        + 1.5 * (out.strides[axis] not in (0, 1))
    )


def _sweep(program: Program, work: Pass, grid: int, following: int, fused: bool) -> int:
    """Lay out a pass whose first `grid` axes number the tasks."""
    assert len(work.views) <= MAX_OPERANDS
    whole, end = work.views, work.views[0].rank - work.taps
    order = sorted(range(grid, end), key=lambda a: -sum(abs(view.strides[a]) for view in whole))
    inner = merge_axes([view.transpose(*order) for view in whole])
    while inner[0].rank < 2:
        inner = [view.expand(0) for view in inner]
    shape, axes = inner[0].shape, list(range(inner[0].rank))
    candidates = [axis for axis in reversed(axes) if shape[axis] > 1] or [axes[-1]]
    columns = min(candidates, key=lambda a: _cycles_per_element(work._replace(views=inner), a))
    axes.remove(columns)
    rows = _crosswise_axis(inner, axes, columns)
    width = shape[columns] if rows is None else work.kernel[1]
    if rows is None:  # the nearest axis, unless that makes tiles too small to repay a call
        large = shape[axes[-1]] * shape[columns] >= 256
        rows = axes[-1] if large else max(reversed(axes), key=shape.__getitem__)
    axes.remove(rows)

    table: list[int] = []
    for view, part in zip(whole, inner, strict=True):
        buffer, offset = program.place(view)
        own = (part.strides[rows], part.strides[columns], *view.strides[end:])
        outer = (*view.strides[:grid], *(part.strides[axis] for axis in axes))
        ahead = _ahead(view, part, rows, columns, width, grid if fused else 0)
        operand = Operand(offset, *(stride * view.dtype.size for stride in own))
        table += (buffer, *operand._replace(ahead=ahead))
        table += (stride * view.dtype.size for stride in outer)
    out, across = whole[0], bool(work.across) and inner[0].strides[columns] == 0
    row_bytes, aligned = width * out.dtype.size, width * out.dtype.size % LINE_BYTES == 0
    long_rows = (
        row_bytes >= (256 if aligned else _LONG_ROW_BYTES) and inner[0].strides[columns] == 1
    )
    streaming = long_rows and is_streamed(out)
    tile = Tile(shape[rows], shape[columns], width, *out.shape[end:])._replace(streaming=streaming)
    outer = (*out.shape[:grid], *(shape[axis] for axis in axes))
    template, lanes, *formulas = work.across if across else work.kernel
    if work.taps and 2 * shape[columns] <= lanes:  # idle lanes would be paid for at every tap
        lanes //= 2
    sweep = Sweep(
        kernel(template, lanes, *formulas),
        program.table(tile),
        math.prod(outer[grid:]),
        len(outer),
        program.table(outer),
        len(whole),
        program.table(table),
        following,
    )
    return program.table(sweep)


def _ahead(view: View, part: View, rows: int, columns: int, width: int, grid: int) -> int:
    """How far past a load lies the memory that the loop will want a little later."""
    size = view.dtype.size
    if grid and part.size <= TASK_ELEMENTS:  # later passes have time to fetch the next task's block
        return view.strides[grid - 1] * size
    if width < part.shape[columns]:  # a transposition comes back for the next strip of columns
        return width * part.strides[columns] * size
    if part.shape[rows] > 1 and width * size <= _LONG_ROW_BYTES:
        return part.strides[rows] * size * -(-AHEAD_BYTES // (width * size))
    return AHEAD_BYTES


def is_streamed(out: View) -> bool:
    return out.buffer.slot is not None and out.size * out.dtype.size >= STREAMING_BYTES
