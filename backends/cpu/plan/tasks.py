"""Splits passes into tasks, each of which takes one block through them all."""

import math
from collections.abc import Collection, Sequence
from itertools import takewhile

from ....ops.kernel.launches import copy
from ....ops.kernel.views import Buffer, View, merge_axes, scratch
from ....tensors.tensor import Shape
from ...integers import ceil_div
from ..emit.records import Phase
from ..runtime.loader import kernel
from ..runtime.program import Program
from .loop_nests import LONG_ROW_BYTES, SPECIALIZED_ELEMENTS, plan_loop_nest, transposed_axis
from .passes import Pass, mapping

TASK_ELEMENTS = 1 << 16
TASKS_PER_THREAD = 3  # so that threads which run unevenly have some to steal
_FUSED_ELEMENTS = 1 << 12  # a task of several passes should stay in the first-level cache
_RUN_BYTES = 16 << 10  # of repeated rows, made once and then copied
_TRANSPOSED_ROWS = 64  # rows that a task of a transposition takes at least


def plan_maps(program: Program, passes: Sequence[Pass]) -> None:
    """Passes that fill parts of the same small planes, as in pad, take each plane in one go."""
    written = {work.views[0].buffer for work in passes}
    axes = zip(*(work.shape[:-1] for work in passes), strict=False)
    shared = len(list(takewhile(lambda sizes: len(set(sizes)) == 1, axes)))  # leading axes
    if (
        len(passes) > 1
        and not any(view.buffer in written for work in passes for view in work.views[1:])
        and shared
        and sum(math.prod(work.shape[shared:]) for work in passes) <= TASK_ELEMENTS
    ):
        plan_fused(program, passes, shared)
    else:
        for work in passes:
            _plan_map(program, work)


def _plan_map(program: Program, work: Pass) -> None:
    """Where short rows repeat along outer axes, as in tile, a task makes a long run of them once,
    in its cache, and copies that to every place."""
    out, *inputs = views = merge_axes(work.views)
    outer = range(out.rank - 2)
    repeated = [axis for axis in outer if all(view.strides[axis] == 0 for view in inputs)]
    shared = [axis for axis in outer if axis not in repeated]
    short = shared and out.shape[-1] * out.dtype.size < LONG_ROW_BYTES
    if not (short and repeated and out.is_dense() and math.prod(out.shape[-2:]) <= TASK_ELEMENTS):
        plan_single(program, work)
        return
    out, *inputs = (view.transpose(*shared, *repeated, -2, -1) for view in views)
    once = (*out.shape[: len(shared)], *[1] * len(repeated), *out.shape[-2:])
    run = scratch(out.dtype, once)
    making = work._replace(views=[run, *(view.laid(once, view.strides) for view in inputs)])
    least = ceil_div(_RUN_BYTES, math.prod(once[-2:]) * out.dtype.size)
    plan_fused(program, [making, mapping(copy(out, run))], len(shared), [run.buffer], least)


def by_stride(view: View, axes: Sequence[int]) -> list[int]:
    """The axes in memory order, outermost first. Those of size 1 come before all others."""
    return sorted(axes, key=lambda axis: (view.shape[axis] > 1, -abs(view.strides[axis])))


def plan_single(program: Program, work: Pass) -> None:
    """One pass in which every element of the output is independent, split in its memory order."""
    out = work.views[0]
    rank = out.rank - work.taps
    order = by_stride(out, range(rank))
    [work], _ = _merged([work.with_leading(order)], rank)
    out = work.views[0]
    rank, least = out.rank - work.taps, 1
    order = list(range(rank))
    if (transposed := transposed_axis(work.views, order[:-1], rank - 1)) is not None:
        # A transposition: a task needs enough of both axes to use whole cache lines.
        order.remove(transposed)
        order.insert(rank if out.shape[transposed] <= 256 else -1, transposed)
        least = _TRANSPOSED_ROWS * out.shape[order[-1]]
        work = work.with_leading(order)
    plan_fused(program, [work], rank, least=least)


def plan_fused(
    program: Program,
    passes: Sequence[Pass],
    shared: int,
    local: Collection[Buffer] = (),
    least: int = 1,
    interleaved: bool = False,
) -> None:
    """Fuse passes whose first `shared` axes are the same and independent.

    A task takes a block of at least `least` items of those axes through all the passes. `local`
    scratch is dense in the shared axes, and shrinks to one block for each thread. If it is
    `interleaved`, a block has one item for each lane of a vector, and its axis is the innermost.
    """
    passes, sizes = _merged([work for work in passes if work.views[0].size], shared)
    if not passes:
        return
    item_elements = max(
        math.prod(work.shape[len(sizes) : len(work.shape) - work.taps]) for work in passes
    )
    # A reduction has several passes. Its blocks decide the order of its sums, so they must not
    # follow the number of threads.
    task_elements = _FUSED_ELEMENTS
    if len(passes) == 1:
        even = math.prod(sizes) * item_elements // (TASKS_PER_THREAD * program.threads)
        task_elements = min(max(even, _FUSED_ELEMENTS), TASK_ELEMENTS)
    items = max(least, task_elements // item_elements)
    if interleaved:
        items = max(work.lanes for work in passes if work.taps)
        axis = len(sizes) - 1
    else:
        axis = next(axis for axis in range(len(sizes)) if math.prod(sizes[axis + 1 :]) <= items)
    block = min(sizes[axis], items // math.prod(sizes[axis + 1 :]))
    if 64 < block < sizes[axis]:
        block -= block % 64
    for buffer in local:
        share = block * math.prod(sizes[axis + 1 :]) * buffer.nbytes // math.prod(sizes)
        program.make_local(buffer, share)
    elements = sorted(work.views[0].size for work in passes)
    # Where one pass dwarfs the others, it is a plain stream that nothing reads again.
    rereads = len(passes) > 1 and 16 * elements[-2] >= elements[-1]
    schedule: Sequence[tuple[Pass, list[int] | None]] = [(work, None) for work in passes]
    if rereads and item_elements <= TASK_ELEMENTS:
        schedule = _with_prefetching(passes, local)

    def add_blocks(start: int, count: int, length: int) -> None:
        def blocked(view: View) -> View:
            if view.buffer not in local:
                return view.slice(axis, start, count * length).split(axis, count, length)
            view = view.split(axis, count, length)
            own, skip = view.strides[axis + 1 :], 0
            if interleaved:
                own, skip = (1, *(stride * block for stride in own[1:])), view.offset * (block - 1)
            return view.laid(view.shape, (0,) * (axis + 1) + own, skip)

        plan, cycles, tasks = 0, 0.0, math.prod(sizes[:axis]) * count
        for whole, prefetch_list in reversed(schedule):
            specialized = whole.views[0].size >= SPECIALIZED_ELEMENTS
            work = whole.map_views(blocked)
            plan = plan_loop_nest(program, work, axis + 1, plan, specialized, prefetch_list)
            traffic = sum(view.dtype.size for view in work.views if any(view.strides))
            cycles += work.views[0].size * (traffic + len(work.formulas[0])) / 32
        batch = max(1, tasks // (16 * program.threads))
        program.add(Phase(kernel("loop_nests"), plan, tasks, batch), cycles)

    whole, rest = divmod(sizes[axis], block)
    with program.together():
        add_blocks(0, whole, block)
        if rest:
            add_blocks(whole * block, 1, rest)


def _with_prefetching(
    passes: Sequence[Pass], local: Collection[Buffer]
) -> Sequence[tuple[Pass, list[int] | None]]:
    """Each pass with its prefetch list: the operands whose next block it prefetches.

    An operand goes to the pass with the most arithmetic to hide the wait behind, and is added to
    that pass's views if it is not among them.
    """
    schedule = [(work._replace(views=[*work.views]), list[int]()) for work in passes]
    for view in dict.fromkeys(view for work in reversed(passes) for view in work.views):
        if view.buffer not in local and view.size * view.dtype.size <= view.buffer.nbytes:
            work, prefetch_list = max(
                ((work, indices) for work, indices in schedule if work.shape == view.shape),
                key=lambda entry: entry[0].operations / (1 + len(entry[1])),
            )
            if view not in work.views:
                work.views.append(view)
            prefetch_list.append(work.views.index(view))
    return schedule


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

    return [work.map_views(joined) for work in passes], heads[0].shape
