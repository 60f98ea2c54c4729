"""Plans reductions and windows as passes over blocks that stay in the cache."""

import math
from collections.abc import Callable, Sequence

from ...ops.kernel.expr import Expr, literal, load
from ...ops.kernel.launches import Map, Pool, Reduce, Window, overlap
from ...ops.kernel.views import View
from ...tensors.dtypes import DType
from ..staging import padding, scratch_like, split_reduction
from .program import Program
from .sweeps import TASK_ELEMENTS, Pass, accumulating, mapping, plan_alone, plan_fused, windowed

_VERTICAL_ITEMS = 1024  # columns that a task takes when it reduces down them
_PARTS = 64  # fixed, so that no result depends on the number of threads


def plan_reduce(program: Program, launch: Reduce, may_split: bool = True) -> None:
    shape = launch.shape
    kept = [axis for axis in range(len(shape)) if axis not in launch.axes]
    totals_shape = [1 if axis in launch.axes else size for axis, size in enumerate(shape)]
    order = [*kept, *launch.axes]
    totals: list[View] = []
    passes: list[Pass] = []
    for fold in launch.folds:
        term = fold.term(*map(load, totals))
        totals.append(total := scratch_like(term.dtype, totals_shape, order))
        passes.append(mapping(Map(total, literal(fold.neutral, term.dtype))))
        passes.append(accumulating(total, shape, fold, term))
    passes.append(mapping(Map(launch.out, launch.finish(*map(load, totals)))))

    last = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    least = _VERTICAL_ITEMS if last in kept else 1
    tasks = math.prod(totals_shape) / least
    if may_split and tasks < 8 and math.prod(shape) > 8 * TASK_ELEMENTS:
        for part in split_reduction(launch, _PARTS):
            if isinstance(part, Map):
                plan_alone(program, mapping(part))
            else:
                plan_reduce(program, part, may_split=False)
        return
    if last in kept:  # a block of columns must not reach into the next part's rows
        least = min(least, math.prod(shape[max(launch.axes, default=-1) + 1 :]))
    passes = [work.changed(lambda view: view.transpose(*order)) for work in passes]
    plan_fused(program, passes, len(kept), [total.buffer for total in totals], least)


def plan_pool(program: Program, launch: Pool) -> None:
    dtype = launch.element(load(launch.x)).dtype

    def fold(taps: View) -> Pass:
        return windowed(
            launch.out,
            launch.window.kernel,
            literal(launch.neutral, dtype),
            lambda total: launch.combine(total, load(taps)),
            launch.finish,
        )

    def value(view: View) -> Expr:
        return launch.element(load(view))

    plan_windows(
        program, launch.out, launch.x, launch.window, value, launch.neutral, fold, launch.x.rank - 2
    )


def staged_image(
    out: View,
    x: View,
    window: Window,
    value: Callable[[View], Expr],
    fill: float,
    order: Sequence[int],
) -> tuple[View, list[Map]]:
    """value(x) with the padding that `out` needs, and the launches that make it, if any do."""
    shape = (*x.shape[:-2], *window.span(out.shape))
    dtype: DType = value(x).dtype
    padded = scratch_like(dtype, shape, order)
    inside, source = overlap(padded, x, window.before)
    if inside.shape == shape and value(x).op == "load":
        return source, []
    return padded, padding(padded, x, window.before, value, fill)


def plan_windows(
    program: Program,
    out: View,
    x: View,
    window: Window,
    value: Callable[[View], Expr],
    fill: float,
    fold: Callable[[View], Pass],
    planes: int,
) -> None:
    """Pad x, then run fold(its windows). The first `planes` axes of x and out are the same."""
    channels_last = any(0 < x.strides[a] < x.strides[-1] and x.shape[a] > 1 for a in range(planes))
    axes = range(x.rank)
    order = sorted(axes, key=lambda axis: -x.strides[axis]) if channels_last else list(axes)
    padded, maps = staged_image(out, x, window, value, fill, order)
    passes = [*map(mapping, maps), fold(window.taps(padded, out.shape))]
    if maps and not channels_last and fits_cache(padded, planes):
        plan_fused(program, passes, planes, [padded.buffer])
    else:
        for work in passes:
            plan_alone(program, work)


def fits_cache(view: View, shared: int) -> bool:
    """Whether the items of the first `shared` axes are small enough to be tasks."""
    return math.prod(view.shape[shared:]) <= TASK_ELEMENTS
