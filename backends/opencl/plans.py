"""Launches as dispatches of the map, reduce and window templates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...ops.kernel.expr import Expr, literal, load, variable
from ...ops.kernel.launches import Convolve, Factor, Fold, Launch, Map, Pool, Reduce, Window
from ...ops.kernel.numerics import multiply_add, widen
from ...ops.kernel.views import View, scratch
from ...tensors.dtypes import INT16, DType
from .device import Device
from .source import Dispatch, Kernel, c_type
from .walks import ALONG, COLUMN, OUT, ROW, Axis, Walk, axes_of, count, merged, runs, tiled

_RUN_BYTES = 16  # the widest load of a work-item
_LONGEST_FOLD = 4096  # runs that one work-item folds in a row


def plan(device: Device, launches: Sequence[Launch]) -> list[Dispatch]:
    dispatches = []
    for launch in launches:
        match launch:
            case _ if not launch.out.size:
                pass
            case Map():
                dispatches.append(_map(device, launch))
            case Reduce():
                dispatches += _reduce(device, launch)
            case Pool():
                dispatches.append(_pool(device, launch))
            case Convolve():
                dispatches.append(_convolve(device, launch))
    return dispatches


def _width(device: Device, views: Sequence[View]) -> int:
    """The elements in a run. Constants are few and stay in cache, so they have no say."""
    sizes = (view.dtype.size for view in views if view.buffer.data is None)
    return _RUN_BYTES // max(sizes, default=_RUN_BYTES) if device.gpu else 1


def _map(device: Device, launch: Map) -> Dispatch:
    kernel = Kernel(device, launch.out)
    kernel.formula("value", launch.value)
    width = _width(device, kernel.views)
    walk = _map_walk(merged(axes_of(kernel.views)), width)
    return kernel.dispatch(["map"], walk.count, {"outputs": walk}, {"WIDTH": width})


def _map_walk(axes: Sequence[Axis], width: int) -> Walk:
    if len(axes) < 2:
        return runs(axes, width)
    inner = axes[0]
    for number, axis in enumerate(axes[1:], 1):
        # A transposition: read in runs, and let neighbouring work-items write neighbours.
        crossed = any(b == 1 < abs(a) for a, b in zip(inner.strides, axis.strides, strict=True))
        if crossed and axis.size >= width:
            return tiled(runs(axes, width, number), number, max(1, 16 // width))
    aligned = all(axis.strides[OUT] % width == 0 for axis in axes[1:])
    if inner.size >= width:
        return runs(axes, width, apart=not (aligned and inner.strides[OUT] == 1))
    longest = max(range(len(axes)), key=lambda number: axes[number].size)
    return runs(axes, width, longest, apart=True)


def _reduce(device: Device, launch: Reduce, parts: int = 1) -> list[Dispatch]:
    """With `parts`, out has a last axis for that many partial results."""
    shape, out = launch.shape, launch.out
    part_stride = out.strides[-1] if parts > 1 else 0
    out = out.laid(out.shape[: len(shape)], out.strides[: len(shape)])
    kernel = Kernel(device, out.broadcast(shape))
    results: list[Expr] = []
    for number, fold in enumerate(launch.folds):
        term = fold.term(*results)
        a, b = variable("a", term.dtype), variable("b", term.dtype)
        kernel.formula(f"term{number}", term)
        kernel.formula(f"neutral{number}", literal(fold.neutral, term.dtype))
        kernel.formula(f"combine{number}", fold.combine(a, b), None, a, b)
        results.append(variable(f"result{number}", term.dtype))
    kernel.formula("finish", launch.finish(*results))

    # The order of the largest view decides which neighbours are worth reading together.
    views = kernel.views
    main = kernel.track(max(views[1:] or views, key=_distinct_elements))
    folded = {axis % len(shape) for axis in launch.axes}
    axes = list(enumerate(axes_of(views)))
    inner = merged([axis for number, axis in axes if number in folded], main)
    outer = merged([axis for number, axis in axes if number not in folded], main)
    spread = any(out.shape[axis] != 1 for axis in folded)
    width = _width(device, views if spread else views[1:])
    terms, outputs = runs(inner, width), Walk(outer)
    across = bool(inner and outer and 0 < abs(outer[0].strides[main]) < abs(inner[0].strides[main]))
    lanes = _lanes(device, terms.count, outputs.count, across)
    if parts == 1 and (wanted := _parts(device, terms.count // lanes, outputs.count * lanes)) > 1:
        return _reduce_in_parts(device, launch, [result.dtype for result in results], wanted)

    folds = " ".join(f"DO({n}, {c_type(result.dtype)})" for n, result in enumerate(results))
    defines = {
        "WIDTH": width,
        "EACH_FOLD(DO)": folds,
        "SPREAD": int(spread),
        "TEAMS": int(device.gpu),
    }
    teams = device.group // lanes
    numbers = {
        "lane_bits": lanes.bit_length() - 1,
        "pitch_bits": teams.bit_length() - 1 if across else 0,
        "parts": parts,
        "part_stride": part_stride,
    }
    items = -(-outputs.count // teams) * parts * device.group
    walks = {"outputs": outputs, "terms": terms}
    return [kernel.dispatch(["reduce"], items, walks, defines, numbers)]


def _distinct_elements(view: View) -> int:
    return math.prod(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)


def _filling(device: Device) -> int:
    """The work-items that keep a device busy."""
    return device.units * device.group * (8 if device.gpu else 1)


def _lanes(device: Device, terms: int, outputs: int, across: bool) -> int:
    """How many work-items share an output's runs: a power of two."""
    if not device.gpu:
        return 1
    if across:  # leave 32 neighbouring outputs to a group, if there are so many
        lanes = min(terms // 4, _filling(device) // outputs, device.group // min(outputs, 32))
    else:
        lanes = min(max(terms // 4, min(terms, 4)), device.group)
    return 1 << max(lanes, 1).bit_length() - 1


def _parts(device: Device, serial: int, items: int) -> int:
    """Into how many pieces to cut folds of `serial` runs each, given `items` work-items."""
    idle = _filling(device) // items if device.gpu and serial >= 64 else 0
    return max(min(idle, serial // 8), serial // _LONGEST_FOLD)


def _reduce_in_parts(
    device: Device, launch: Reduce, dtypes: Sequence[DType], parts: int
) -> list[Dispatch]:
    """Each fold as partial results and then their fold; a map finishes."""
    rank = len(launch.shape)
    folded = {axis % rank for axis in launch.axes}
    kept = tuple(1 if axis in folded else size for axis, size in enumerate(launch.shape))
    dispatches: list[Dispatch] = []
    results: list[Expr] = []

    def only(fold: Fold, term: Expr) -> list[Fold]:
        return [replace(fold, term=lambda: term)]

    for fold, dtype in zip(launch.folds, dtypes, strict=True):
        partial, result = scratch(dtype, (*kept, parts)), scratch(dtype, kept)
        first = Reduce(partial, launch.shape, launch.axes, only(fold, fold.term(*results)), _same)
        second = Reduce(
            result.expand(rank), partial.shape, (rank,), only(fold, load(partial)), _same
        )
        dispatches += _reduce(device, first, parts) + _reduce(device, second)
        results.append(load(result))
    return [*dispatches, _map(device, Map(launch.out, launch.finish(*results)))]


def _same(total: Expr) -> Expr:
    return total


def _pool(device: Device, launch: Pool) -> Dispatch:
    """A pool is a convolution of one channel, without weights."""
    term = launch.element(load(launch.x))
    total, x, weight = (variable(name, term.dtype) for name in ("total", "x", "weight"))
    shape = (*launch.out.shape[:-2], 1, *launch.out.shape[-2:], 1, *launch.window.kernel)

    def lay_out(view: View) -> View:
        *batch, row, column = view.broadcast(launch.out.shape).strides
        return view.laid(shape, (*batch, 0, row, column, 0, 0, 0))

    def lay_x(view: View) -> View:
        *batch, row, column = _strides(view, launch.x)
        return view.laid(shape, (*batch, 0, 0, 0, 0, row, column))

    kernel = Kernel(device, lay_out(launch.out))
    kernel.formula("x_term", term, lay_x)
    kernel.formula("weight_term", literal(0, term.dtype))
    kernel.formula("neutral", literal(launch.neutral, term.dtype))
    kernel.formula("accumulate", launch.combine(total, x), None, total, x, weight)
    kernel.formula("finish", launch.finish(total), lay_out, total)
    return _window(kernel, launch.window, launch.x, term.dtype)


def _convolve(device: Device, launch: Convolve) -> Dispatch:
    dtype = launch.accumulator
    total, x, weight = (variable(name, dtype) for name in ("total", "x", "weight"))
    shape = (*launch.out.shape, *launch.weights.view.shape[-3:])

    def lay_out(view: View) -> View:
        return view.laid(shape, (*view.broadcast(launch.out.shape).strides, 0, 0, 0))

    def lay_x(view: View) -> View:
        strides = _strides(view, launch.x.view)
        return view.laid(shape, (*strides[:-3], 0, 0, 0, *strides[-3:]))

    def lay_weights(view: View) -> View:
        strides = _strides(view, launch.weights.view)
        return view.laid(shape, (*strides[:-4], 0, strides[-4], 0, 0, *strides[-3:]))

    step: Callable[[Expr, Expr, Expr], Expr] = launch.step or _add_product
    kernel = Kernel(device, lay_out(launch.out))
    kernel.formula("x_term", _term(launch.x, dtype), lay_x)
    kernel.formula("weight_term", _term(launch.weights, dtype), lay_weights)
    kernel.formula("neutral", literal(0, dtype))
    kernel.formula("accumulate", step(total, x, weight), None, total, x, weight)
    kernel.formula("finish", launch.finish(total), lay_out, total)
    return _window(kernel, launch.window, launch.x.view, dtype)


def _add_product(total: Expr, x: Expr, weight: Expr) -> Expr:
    return multiply_add(x, weight, total) if total.dtype.is_float else total + x * weight


def _term(factor: Factor, dtype: DType) -> Expr:
    value = (factor.element or widen)(load(factor.view))
    if factor.zero_point is not None:
        value = value.to(INT16) - factor.zero_point
    return value.to(dtype)


def _strides(view: View, against: View) -> tuple[int, ...]:
    """Padding reads the nearest element and discards it; an empty image offers just one."""
    return view.broadcast(against.shape).strides if against.size else (0,) * against.rank


def _window(kernel: Kernel, window: Window, x: View, dtype: DType) -> Dispatch:
    """Dispatch a kernel whose views are laid over [..., O, Ho, Wo, C, Kh, Kw]."""
    *batch, filters, down, right, channels, tap_row, tap_column = axes_of(kernel.views)
    filters, down, right = filters.counted(ALONG), down.counted(ROW), right.counted(COLUMN)
    sizes = {
        f"{name}_{side}": getattr(window, name)[axis]
        for name in ("kernel", "stride", "dilation")
        for axis, side in enumerate(("height", "width"))
    }
    device = kernel.device
    outputs = count([*batch, filters, down, right])
    unrolled = device.gpu and outputs >= device.large and max(sizes.values()) <= 7
    depth = min(1 << (filters.size - 1).bit_length(), 8) if unrolled else 1
    rows = min(4, down.size) if unrolled else 1
    walk = Walk(merged([*batch, filters.every(depth), down.every(rows), right]))
    numbers = {
        "height": x.shape[-2],
        "width": x.shape[-1],
        "top": window.before[0],
        "left": window.before[1],
        "span": max(window.span((down.size + rows, right.size))),
    }
    defines = {"TOTAL": c_type(dtype), "FILTERS": depth, "ROWS": rows, "UNROLLED": int(unrolled)}
    walks = {"outputs": walk, "inner": Walk([filters, down, channels, tap_row, tap_column])}
    if unrolled:
        return kernel.dispatch(["window"], walk.count, walks, defines | sizes, numbers)
    return kernel.dispatch(["window"], walk.count, walks, defines, numbers | sizes)
