"""Plans a convolution: stage the factors, then pick the loop that suits its shape."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ...ops.kernel.expr import Expr, literal, load, remap, trace, variable
from ...ops.kernel.launches import Convolve, Factor, Fold, Reduce, Window, copy
from ...ops.kernel.numerics import multiply_add
from ...ops.kernel.views import View, merge_axes, scratch
from ...tensors.dtypes import FLOAT32, INT16, INT32, Array, DType
from ...tensors.tensor import Shape
from ..staging import factor_value, scratch_like
from .host import BLOCK_BYTES, BLOCK_ROWS
from .loader import kernel
from .program import Program
from .records import LOCAL, NO_TAP, Finishing, Phase, Product, Side
from .reductions import fits_cache, memory_order, plan_reduce, plan_windows, staged_image
from .sweeps import Pass, is_streamed, lanes_of, mapping, plan_alone, plan_fused, windowed

_DEPTH_BLOCK = 384  # taps between visits to the sums
_PANEL_BYTES = 192 << 10  # the packed columns of a task, which stay in the second-level cache
_SUM_BYTES = 256 << 10
_POINT = Window((1, 1))
_PIXELS, _CHANNELS = (-4, -2, -1), (-3,)  # the output's axes on each side of the product


def plan_convolve(program: Program, launch: Convolve) -> None:
    x, weights = launch.x.view, launch.weights.view
    filters, channels = weights.shape[-4:-2]
    pixels = math.prod(launch.out.shape[axis] for axis in _PIXELS)
    pointwise = launch.window == _POINT and x.shape[-2:] == launch.out.shape[-2:]
    contiguous = x.strides[-3] == weights.strides[-3] == 1 and channels >= 64
    if channels == 1 and filters <= 2:
        _plan_depthwise(program, launch)
    elif pointwise and contiguous and min(filters, pixels) <= 2 and not launch.step:
        _plan_dot_products(program, launch)
    else:
        _plan_product(program, launch)


def _step(launch: Convolve, dtype: DType) -> Callable[[Expr, Expr, Expr], Expr]:
    if dtype.is_float:
        return lambda total, a, b: multiply_add(a, b, total)
    return launch.step or (lambda total, a, b: total + a * b)


def _plan_depthwise(program: Program, launch: Convolve) -> None:
    """With one channel there is nothing to pack for: vectors slide along the image."""
    dtype = launch.accumulator
    if dtype is INT32 and not launch.step and math.prod(launch.window.kernel) * 255**2 < 2**24:
        dtype = FLOAT32  # exact for so few taps, and it has a multiply-add
    weights = _staged(program, launch.weights, launch.weights.view, _POINT, dtype)
    weights = weights.expand(-5).expand(-3)  # [*G, N, O, Ho, Wo, Kh, Kw]

    def fold(taps: View) -> Pass:
        return windowed(
            launch.out,
            launch.window.kernel,
            literal(0, dtype),
            lambda total: _step(launch, dtype)(total, load(taps), load(weights)),
            lambda total: launch.finish(total.to(launch.accumulator)),
        )

    def value(view: View) -> Expr:
        return factor_value(launch.x, view, dtype)

    plan_windows(
        program, launch.out, launch.x.view, launch.window, value, 0, fold, launch.out.rank - 3
    )


def _plan_dot_products(program: Program, launch: Convolve) -> None:
    """A matrix by a vector or two reads each element once, so packing would double the work."""
    out, dtype = launch.out, launch.accumulator

    def terms(factor: Factor, missing_axis: int) -> Expr:  # over [*G, N, O, H, W, C]
        def arranged(view: View) -> View:
            view = view.broadcast(factor.view.shape)
            return view.transpose(*range(view.rank - 3), -2, -1, -3).expand(missing_axis)

        return remap(factor_value(factor, factor.view, dtype), arranged)

    def finish(total: Expr) -> Expr:
        view = total.payload
        plain = launch.finish(load(view.laid(view.shape[:-1], view.strides[:-1])))
        return remap(plain, lambda view: view.expand(-1))

    fold = Fold(operator.add, 0, lambda: terms(launch.x, -4) * terms(launch.weights, -5))
    shape = (*out.shape, launch.x.view.shape[-3])
    plan_reduce(program, Reduce(out.expand(-1), shape, (out.rank,), [fold], finish))


def _distinct(view: View) -> View:
    """A view without the repeats that broadcasting gave its groups."""
    sizes = (1 if view.strides[a] == 0 else view.shape[a] for a in range(view.rank - 4))
    return view.laid((*sizes, *view.shape[-4:]), view.strides)


def _staged(
    program: Program, factor: Factor, out: View, window: Window, dtype: DType, taps: Shape = ()
) -> View:
    """A factor's values as `dtype`, with the padding that `out` needs: in place if they are so.

    The axes keep their order in memory, except that `taps` are made the innermost.
    """
    view = _distinct(factor.view)
    order = memory_order(view)
    if taps:
        order = [*range(view.rank - 3), *(axis % view.rank for axis in taps)]
    staged, maps = staged_image(
        out, view, window, lambda v: factor_value(factor, v, dtype), 0, order
    )
    if taps and not maps and window is _POINT and not staged.transpose(*taps).is_dense():
        maps = [copy(dense := scratch_like(dtype, staged.shape, order), staged)]
        staged = dense
    planes = view.rank - 2
    if len(maps) > 1 and order == sorted(order) and fits_cache(staged, planes):
        plan_fused(program, [mapping(launch) for launch in maps], planes)
    else:
        for launch in maps:
            plan_alone(program, mapping(launch))
    return staged.broadcast((*factor.view.shape[:-2], *staged.shape[-2:]))


def _plan_product(program: Program, launch: Convolve) -> None:
    out, dtype = launch.out, launch.accumulator
    pairs = dtype.is_integer and not launch.step
    # Vectors run along whichever side is contiguous in the output, if that is long enough.
    planar = out.strides[-3] != 1 and math.prod(out.shape[-2:]) > 1
    channels_last = not planar and out.shape[-3] >= 8
    element = INT16 if pairs else dtype
    taps = (-2, -1, -3) if channels_last and not launch.step else (-3, -2, -1)
    # The rows are read in place, tap by tap, so their taps should be neighbours.
    image_taps, weight_taps = (taps, ()) if channels_last else ((), taps)
    image = _staged(program, launch.x, out, launch.window, element, image_taps)
    weights = _staged(program, launch.weights, launch.weights.view, _POINT, element, weight_taps)

    # Both sides as [*G, three axes of rows or columns, three axes of taps].
    groups = range(out.rank - 4)
    image = launch.window.taps(image, out.shape).transpose(*groups, -6, -4, -3, -5, -2, -1)
    sides = [
        (image.transpose(*groups, -6, -5, -4, *taps), _PIXELS),
        (weights.transpose(*groups, -4, *taps).expand(-5).expand(-5), _CHANNELS),
    ]
    (rows, row_axes), (columns, column_axes) = sides if channels_last else sides[::-1]
    row_taps, column_taps = _tap_tables(rows, columns, pairs)

    sums = scratch(dtype, ())  # stands for the strip that the kernel passes as operand 1
    views = [out, sums]
    finish = trace(launch.finish(load(sums)), views)
    views = [view.broadcast(out.shape) for view in views]
    scalars: list[View] = []
    step = (
        ()
        if pairs
        else trace(
            _step(launch, dtype)(*(variable(n, dtype) for n in ("total", "a", "b"))), scalars
        )
    )

    depth, group_count = len(row_taps), math.prod(out.shape[:-4])
    height, breadth = (math.prod(side.shape[-6:-3]) for side in (rows, columns))
    depth_block, row_block, column_block = _blocks(
        program, dtype, group_count, height, breadth, depth
    )
    row_side, row_strides = _side(program, rows, row_taps, row_block, views, row_axes)
    column_side, column_strides = _side(
        program, columns, column_taps, column_block, views, column_axes
    )
    operands = [
        Finishing(*_groups(program, view, len(groups)), *along_rows, *along_columns)
        for view, along_rows, along_columns in zip(views, row_strides, column_strides, strict=True)
    ]
    pitch = column_block * dtype.size + BLOCK_BYTES
    plan = Product(
        rows=program.table(row_side),
        columns=program.table(column_side),
        depth=depth,
        depth_block=depth_block,
        scalars=program.table([program.place(view)[1] for view in scalars]),
        finish=kernel("mapping", lanes_of(finish), finish),
        streaming=is_streamed(out) and min(column_side.run, column_block) >= 1024,
        operand_count=len(operands),
        operands=program.table(operands),
        row_offsets=program.reserve(LOCAL, 8 * (row_block + BLOCK_ROWS)),
        column_offsets=program.reserve(LOCAL, 8 * column_block),
        runs=program.reserve(LOCAL, 24 * column_block),
        panels=program.reserve(LOCAL, (depth_block + 1) * column_block * dtype.size),
        sums=program.reserve(LOCAL, pitch * (row_block if depth > depth_block else BLOCK_ROWS)),
    )
    tasks = group_count * -(-height // row_block) * -(-breadth // column_block)
    phase = Phase(kernel("product", dtype, step), program.table(plan), tasks)
    program.add(phase, group_count * (height + 8) * breadth * (depth + 8) / 16)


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
    program: Program,
    side: View,
    taps: Array,
    block: int,
    views: Sequence[View],
    axes: Sequence[int],
) -> tuple[Side, list[list[int]]]:
    """The record for rows or columns, and the finishing views' strides along its three axes."""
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
    column_block = even(breadth, widest, width, min(wanted, breadth // (4 * width) or 1))
    column_tasks = -(-breadth // column_block)
    tallest = _SUM_BYTES // (column_block * dtype.size) if depth > depth_block else 1024
    # Each block of rows packs the columns anew, so rows are split only to keep every thread busy.
    others = groups * column_tasks
    row_tasks = (
        program.threads // math.gcd(program.threads, others) if others < 4 * program.threads else 1
    )
    row_tasks = min(row_tasks, height // 32 or 1)
    return depth_block, even(height, tallest, BLOCK_ROWS, row_tasks), column_block
