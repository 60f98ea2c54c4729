"""Plans pools and depthwise convolutions: a task pads a piece of x, and folds its windows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....ops.kernel.expr import Expr, literal, load
from ....ops.kernel.launches import Map, Pool, Window, copy, overlap
from ....ops.kernel.views import View, scratch
from ...staging import interior, padding, scratch_like
from ..runtime.program import Program
from .passes import Pass, mapping, windowed
from .tasks import TASK_ELEMENTS, by_stride, plan_fused, plan_single

_BAND_ELEMENTS = 1 << 15  # of the padded piece, which should stay in the second-level cache
_SHORT_ROW = 16  # in output rows up to this long, vectors run across small planes instead
_SMALL_PLANE = 2048


@dataclass(frozen=True)
class Windows:
    """fold(out, the windows of value(x) padded with `fill`), for views like `out` and `x`.
    The first `planes` axes of the two are the same."""

    out: View
    x: View
    window: Window
    value: Callable[[View], Expr]
    fill: float
    fold: Callable[[View, View], Pass]
    planes: int
    in_any_order: bool = True  # False if the taps must be folded row by row


def plan_pool(program: Program, launch: Pool) -> None:
    out, x, window, neutral = launch.out, launch.x, launch.window, launch.neutral

    def value(view: View) -> Expr:
        return launch.element(load(view))

    def fold(out: View, taps: View) -> Pass:
        return windowed(
            out,
            window.kernel,
            literal(neutral, taps.dtype),
            lambda total: launch.combine(total, load(taps)),
            launch.finish,
        )

    plan_windows(program, Windows(out, x, window, value, neutral, fold, x.rank - 2))


def plan_windows(program: Program, job: Windows) -> None:
    out, x, window = job.out, job.x, job.window
    order = memory_order(x)
    outer = by_stride(x, [axis for axis in order[: order.index(x.rank - 2)] if axis < job.planes])
    inner = [axis for axis in order if axis not in outer]
    padded, maps = staged_image(out, x, window, job.value, job.fill, order)
    plane = math.prod(padded.shape[axis] for axis in inner)
    row, reach = plane // padded.shape[-2], window.span((1, 1))[0]

    many = order == sorted(order) and x.size and outer and x.shape[outer[-1]] >= _SHORT_ROW
    if many and out.shape[-1] <= _SHORT_ROW and plane <= _SMALL_PLANE:
        _plan_across_planes(program, job, outer, inner)
    elif maps and row * reach <= 8 * _BAND_ELEMENTS:
        rows = max(4 * window.stride[0], reach, _BAND_ELEMENTS // max(row, 1)) // window.stride[0]
        with program.together():
            for region in _regions(out.shape[-2], x.shape[-2], window, rows):
                _plan_bands(program, job, outer, inner, *region)
    else:
        fold = _for_sliding(job, job.fold(out, window.taps(padded, out.shape)))
        for work in (*map(mapping, maps), fold):
            plan_single(program, work)


def _for_sliding(job: Windows, fold: Pass) -> Pass:
    """The fold with its inner loop down a window's columns, if vectors run along x's rows. Then
    neighbouring rows of the output share their loads."""
    along_rows = memory_order(job.x)[-1] == job.x.rank - 1
    if not (job.in_any_order and along_rows and job.window.kernel[0] > 1):
        return fold
    return fold.map_views(lambda view: view.transpose(*range(view.rank - 2), -1, -2))


def _plan_across_planes(program: Program, job: Windows, outer: list[int], inner: list[int]) -> None:
    """A task transposes a vector's worth of planes, folds them together, and transposes back."""
    out, x, order = job.out, job.x, outer + inner
    source, result = (scratch_like(view.dtype, view.shape, order) for view in (x, out))
    padded, maps = staged_image(out, source, job.window, job.value, job.fill, order)
    passes = [mapping(launch) for launch in (copy(source, x), *maps)]
    passes += job.fold(result, job.window.taps(padded, out.shape)), mapping(copy(out, result))
    local = {source.buffer, padded.buffer, result.buffer}
    plan_fused(
        program, [work.with_leading(outer) for work in passes], len(outer), local, interleaved=True
    )


def _plan_bands(
    program: Program,
    job: Windows,
    outer: list[int],
    inner: list[int],
    first: int,
    count: int,
    rows: int,
) -> None:
    """`count` bands of `rows` rows of the output, from row `first`, as a new first axis."""
    out, x, window = job.out, job.x, job.window

    def banded(view: View) -> View:
        axis = out.rank - 2
        view = view.slice(axis, first, count * rows).split(axis, count, rows)
        return view.transpose(axis, *range(axis), *range(axis + 1, view.rank))

    stride, (above, beside) = window.stride[0], window.before
    moved = window._replace(before=(above - first * stride, beside))
    bands = x.laid((count, *x.shape), (rows * stride * x.strides[-2], *x.strides))
    shared, target = [*(axis + 1 for axis in outer), 0], banded(out)
    order = shared + [axis + 1 for axis in inner]
    padded, maps = staged_image(target, bands, moved, job.value, job.fill, order)
    taps = moved.taps(padded, target.shape).broadcast((*target.shape, *window.kernel))
    # The fold's other operands are laid out for the whole of out, so the taps join it afterwards.
    stand_in = scratch(taps.dtype, ())
    fold = job.fold(out, stand_in).map_views(
        lambda view: taps if view.buffer is stand_in.buffer else banded(view)
    )
    passes = [work.with_leading(shared) for work in (*map(mapping, maps), _for_sliding(job, fold))]
    plan_fused(program, passes, len(shared), [padded.buffer] if maps else [])


def _regions(height: int, source: int, window: Window, band: int) -> list[tuple[int, int, int]]:
    """The output's rows as (first, bands, rows in each). Bands that come several at a time read
    no padding above or below, so that they are all alike."""
    top, bottom = interior(window, -2, source, height)
    bands = (bottom - top) // band
    end = top + bands * band
    regions = [(0, 1, height)]
    if bands > 1:
        regions = [(0, 1, top), (top, bands, band), (end, 1, height - end)]
    return [(first, count, rows) for first, count, rows in regions if rows]


def unpadded(out: View, x: View, window: Window) -> View | None:
    """The part of x that `out` reads, unless it reads padding too."""
    shape = (*x.shape[:-2], *window.span(out.shape))
    _, source = overlap(scratch(x.dtype, shape), x, window.before)
    return source if source.shape == shape else None


def staged_image(
    out: View,
    x: View,
    window: Window,
    value: Callable[[View], Expr],
    fill: float,
    order: Sequence[int],
) -> tuple[View, list[Map]]:
    """value(x) with the padding that `out` needs, and the launches that make it, if any do."""
    if value(x).op == "load" and (source := unpadded(out, x, window)):
        return source, []
    padded = scratch_like(value(x).dtype, (*x.shape[:-2], *window.span(out.shape)), order)
    return padded, padding(padded, x, window.before, value, fill)


def plan_staging(program: Program, maps: Sequence[Map], order: Sequence[int]) -> None:
    """The launches that pad an image whose axes lie in this order. Small planes go in one piece."""
    passes = [mapping(launch) for launch in maps]
    plane = sum(math.prod(work.shape[-2:]) for work in passes)
    if len(passes) > 1 and list(order) == sorted(order) and plane <= TASK_ELEMENTS:
        plan_fused(program, passes, len(order) - 2)
        return
    with program.together():
        for work in passes:
            plan_single(program, work)


def memory_order(view: View) -> list[int]:
    """The axes, outermost first: by stride, but as they are if each image is contiguous."""
    axes = list(range(view.rank))
    order = by_stride(view, axes)
    image = [axis for axis in axes[-2:] if view.shape[axis] > 1]
    return axes if image and order[-len(image) :] == image else order
