"""A convolution as an implicit matrix product: pack both factors, then multiply tile by tile.

Packing puts 16 bytes of neighbouring channels side by side, as a chunk, and writes the padding
out. The chunks of any pixel's sum, or filter's, then lie at offsets that one table lists.
Factors that lie in chunks already can be read in place.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...ops.kernel.expr import Expr, literal, load, remap, trace, variable
from ...ops.kernel.launches import Convolve, Factor, Launch, Map, RowsColumns, Window
from ...ops.kernel.numerics import add_product, widen
from ...ops.kernel.views import View, constant
from ...tensors.dtypes import FLOAT64, INT16, INT32, Array
from ..integers import ceil_div
from ..staging import (
    by_filter,
    distinct,
    factor_value,
    partial_sums,
    scratch_like,
    zero_point_corrections,
)
from . import ptx, tiles
from .device import VECTOR_BYTES, Device
from .source import Dispatch, KernelBuilder, c_type
from .walks import COLUMN, OUT, ROW, Axis, Walk, axes_of, merged, runs, tiled


@dataclass(frozen=True)
class _Side:
    """The pixels or the filters, of which one becomes the tiles' rows and one their columns."""

    axes: tuple[int, ...]  # of the output
    first_chunks: View  # laid over the output
    offsets: Array  # of a sum's chunks from its first

    @property
    def count(self) -> int:
        return math.prod(self.first_chunks.shape[axis] for axis in self.axes)


def suits(device: Device, launch: Convolve) -> bool:
    """Whether this is a plain sum of products, with enough reuse to make packing worth it."""
    x, weights = launch.x, launch.weights
    *_, filters, channels, height, width = weights.view.shape
    pixels = _pixels(launch)
    products = channels * height * width
    return (
        device.gpu
        and not (launch.step or x.element or weights.element)
        and x.view.dtype.size == weights.view.dtype.size  # or their chunks would not pair up
        and _has_one_zero_point(x, range(x.view.rank))
        and _has_one_zero_point(weights, (-3, -2, -1))
        and x.view.size > 0
        and (min(filters, pixels) >= 16 or _is_thin(device, launch))
        and (filters > 16 or channels > 8)
        and (channels >= 3 and products >= 16)  # docs/opencl.md: the matrix units' error bound
        and launch.out.size * products >= device.specialized_outputs * 128
        and tiles.SMALLEST.fits(device)
    )


def _pixels(launch: Convolve) -> int:
    return launch.out.shape[-4] * math.prod(launch.out.shape[-2:])


def _is_pointwise(launch: Convolve) -> bool:
    window, span = launch.window, launch.window.span(launch.out.shape)
    return window.kernel == (1, 1) and not any(window.before) and _covers(launch.x.view, span)


def _lies_in_chunks(view: View) -> bool:
    """Whether the channels of [..., C, H, W] are neighbours, in whole and aligned chunks."""
    *outer, channel, row, column = view.broadcast(view.shape).strides
    numbers = view.offset, view.shape[-3], *outer, row, column
    return channel == 1 and not any(n * view.dtype.size % VECTOR_BYTES for n in numbers)


def _needs_no_packing(launch: Convolve) -> bool:
    return _is_pointwise(launch) and all(map(_lies_in_chunks, (launch.x.view, launch.weights.view)))


def _is_thin(device: Device, launch: Convolve) -> bool:
    """Whether this is a large matrix times a few vectors, with work for all of thin.cl's teams."""
    weights = launch.weights.view
    few, many = sorted((_pixels(launch), weights.shape[-4]))
    return (
        4 <= few <= 32
        and many * math.prod(launch.out.shape[:-4]) >= 4 * device.compute_units
        and many >= 32
        and weights.shape[-3] * weights.dtype.size >= 64 * VECTOR_BYTES
        and launch.accumulator is not FLOAT64
        and _needs_no_packing(launch)
    )


def _has_one_zero_point(factor: Factor, axes: Iterable[int]) -> bool:
    views: list[View] = []
    if factor.zero_point is not None:
        trace(factor.zero_point, views)
    return not any(v.broadcast(factor.view.shape).strides[axis] for axis in axes for v in views)


def lower(device: Device, launch: Convolve) -> list[Launch | Dispatch]:
    x, window, out = launch.x.view, launch.window, launch.out
    span = window.span(out.shape)
    if _is_pointwise(launch):
        for axis in (-2, -1):  # what a stride skips is not packed
            x = x.slice(axis, 0, out.shape[axis], window.stride[axis])
        window, span = Window((1, 1)), (out.shape[-2], out.shape[-1])
    sums, finish = zero_point_corrections(
        launch, lambda code: factor_value(launch.x, code, INT32), lambda code: code.to(INT32)
    )
    thin = _is_thin(device, launch)
    # The portable step gains more from packed factors than packing costs.
    if thin or (_uses_matrix_units(device, launch) and _needs_no_packing(launch)):
        packs, x, weights = [], _as_chunks(x), _as_chunks(launch.weights.view)
    else:
        # pack.cl makes the filters' sums, in place of their own launch.
        weight_sums = None if launch.x.zero_point is None else sums.pop(0).out
        pack, x, weights = _pack(device, launch, x, span, window.before, weight_sums)
        packs = [pack]

    x = window.taps(x, out.shape)  # [*G, N, chunks, Ho, Wo, Kh, Kw]
    by_pixel = x.laid(out.shape, (*x.strides[:-5], 0, *x.strides[-4:-2]))
    sides = [
        _Side((-4, -2, -1), by_pixel, _offsets(x, (-5, -2, -1))),
        _Side((-3,), by_filter(weights, out), _offsets(weights, (-3, -2, -1))),
    ]
    launch = launch._replace(finish=finish)
    if thin:
        return [*sums, _multiply_thin(device, launch, sides)]
    # Neighbouring work-items hold neighbouring rows, so rows are what lies together in out.
    sides.sort(key=lambda side: min(abs(out.strides[a]) for a in side.axes if out.shape[a] > 1))
    return [*sums, *packs, *_multiply(device, launch, sides)]


def _as_chunks(view: View) -> View:
    lanes = VECTOR_BYTES // view.dtype.size
    return view.slice(-3, 0, view.shape[-3] // lanes, lanes)


def _covers(x: View, span: RowsColumns) -> bool:
    return span[0] <= x.shape[-2] and span[1] <= x.shape[-1]


def _offsets(view: View, axes: tuple[int, ...]) -> Array:
    strides = np.array([view.strides[axis] for axis in axes]) * view.dtype.size // VECTOR_BYTES
    return np.asarray(strides @ np.indices([view.shape[a] for a in axes]).reshape(len(axes), -1))


def _same(value: Expr) -> Expr:
    return value


def _pack(
    device: Device,
    launch: Convolve,
    x: View,
    span: RowsColumns,
    before: RowsColumns,
    sums: View | None,
) -> tuple[Dispatch, View, View]:
    """x with its padding, and the weights, as chunks. Each filter's sum goes to `sums`."""
    weights, zero = launch.weights.view, literal(0, INT16)
    packed_x, packed_weights = _packed(x, span), _packed(weights, launch.window.kernel, True)
    skip = -before[0] * x.strides[-2] - before[1] * x.strides[-1]
    factors = {
        "x": (packed_x, x.laid(x.shape, x.strides, skip), launch.x.zero_point),
        "weight": (packed_weights, weights, None),
    }
    kernel = KernelBuilder(device, _first(packed_x.bits()), "runs", "pack")
    kernel.define(WIDTH=VECTOR_BYTES // x.dtype.size)
    kernel.supply(height=x.shape[-2], width=x.shape[-1], top=before[0], left=before[1])
    for name, (packed, source, fill) in factors.items():
        value, fill = load(_first(source.bits())), zero if fill is None else remap(fill, _first)
        kernel.define(**{f"{name}_track": kernel.track(_first(packed.bits()), written=True)})
        kernel.formula(f"{name}_value", value)
        kernel.formula(f"{name}_fill", fill.to(value.dtype))
    summing = _summing_walks(kernel, weights, sums) if sums else {}
    padded = span != x.shape[-2:] or any(before)
    walks = {
        f"{name}_chunks": _packing_walk(kernel, packed, source, padded and name == "x")
        for name, (packed, source, _) in factors.items()
    }
    items = sum(walk.count for walk in walks.values())
    if sums:
        items += sums.size * device.group_size  # a group for each filter
    return (
        kernel.dispatch(items, walks | summing),
        packed_x.broadcast((*x.shape[:-3], *packed_x.shape[-3:])),
        packed_weights.broadcast((*weights.shape[:-3], *packed_weights.shape[-3:])),
    )


def _first(view: View) -> View:
    """The factors' shapes differ, so pack.cl's views have none and its walks hold their strides."""
    return view.laid((), ())


def _packed(view: View, size: RowsColumns, filters: bool = False) -> View:
    """[*G, N, C, H, W] as chunks [*G, N, C / lanes, *size]. What groups share is packed once."""
    lanes, rank = VECTOR_BYTES // view.dtype.size, view.rank - 4
    shape = (*distinct(view).shape[:-3], ceil_div(view.shape[-3], lanes), *size)
    # The rows of a tile, be they pixels or filters, become neighbours.
    inner = (1, 2, 3, 0, 4) if filters else (1, 0, 2, 3, 4)
    order = [*range(rank), *(rank + axis for axis in inner)]
    packed = scratch_like(view.dtype, (*shape, lanes), order)
    return packed.laid(shape, packed.strides[:-1])


def _packing_walk(kernel: KernelBuilder, packed: View, source: View, padded: bool) -> Walk:
    views = [view.broadcast(packed.shape) for view in kernel.views]
    target, track = (kernel.track(_first(view.bits())) for view in (packed, source))
    views[target - OUT], views[track - OUT] = packed, source.laid(packed.shape, source.strides)
    *batch, chunk, down, right = axes_of(views)
    if padded:
        down, right = down.along(ROW), right.along(COLUMN)
    walk = runs([chunk.first(source.shape[-3])], VECTOR_BYTES // source.dtype.size)
    starts = walk.axes[0].along(target, chunk.strides[target])
    walk = replace(walk, axes=merged([starts, *batch, down, right], track))
    return tiled(walk, 0, 4) if walk.axes[0] == starts else walk


def _summing_walks(kernel: KernelBuilder, weights: View, sums: View) -> dict[str, Walk]:
    source, target = kernel.track(_first(weights.bits())), kernel.track(_first(sums), written=True)
    kernel.formula("term", load(_first(weights.bits())).bitcast(weights.dtype).to(INT32))
    kernel.define(sum_track=target)
    views = [view.broadcast(weights.shape) for view in kernel.views]
    views[source - OUT], views[target - OUT] = weights, sums.broadcast(weights.shape)
    axes = axes_of(views)
    return {"filters": Walk(merged(axes[:-3], source)), "terms": Walk(merged(axes[-3:], source))}


def _uses_matrix_units(device: Device, launch: Convolve) -> bool:
    factors = launch.x, launch.weights
    return device.matrix_units and all(factor.view.dtype in ptx.TYPES for factor in factors)


def _multiply_thin(device: Device, launch: Convolve, sides: list[_Side]) -> Dispatch:
    rows, columns = sorted(sides, key=lambda side: -side.count)
    matrix, groups = _uses_matrix_units(device, launch), math.prod(launch.out.shape[:-4])
    tile = tiles.thin(
        device, matrix, rows.first_chunks.dtype, groups * rows.count, len(rows.offsets)
    )
    launch = launch._replace(out=launch.out.expand(0))
    return _dispatch(device, launch, (rows, columns), tile, "thin")


def _multiply(device: Device, launch: Convolve, sides: list[_Side]) -> list[Launch | Dispatch]:
    out, dtype, (rows, columns) = launch.out, launch.accumulator, sides
    matrix = _uses_matrix_units(device, launch)
    problem = math.prod(out.shape[:-4]), rows.count, columns.count, len(rows.offsets)
    tile, parts = tiles.choose(device, matrix, rows.first_chunks.dtype, dtype, *problem)
    if parts == 1:
        return [_dispatch(device, launch._replace(out=out.expand(0)), sides, tile)]
    partial = partial_sums(launch, parts)
    total = sum(
        (load(partial.slice(0, part, 1)) for part in range(1, parts)), load(partial.slice(0, 0, 1))
    )
    return [
        _dispatch(device, launch._replace(out=partial, finish=_same), sides, tile),
        Map(out.expand(0), launch.finish(total)),
    ]


def _step(
    device: Device, launch: Convolve, sides: Sequence[_Side], tile: tiles.Tile
) -> tuple[list[str], dict[str, str]]:
    """The templates that fill and multiply a stage, and their macros."""
    if not _uses_matrix_units(device, launch):
        return ["step"], {}
    rows, columns = (side.first_chunks.dtype for side in sides)
    # Only windows read a chunk twice, and other copies are faster past the first-level cache.
    caching = {"CACHING": '"cg"' if launch.window.kernel == (1, 1) else '"ca"'}
    if tile.warpgroups:
        return ["copies", "step_wgmma"], caching | ptx.wgmma_macros(rows, columns, tile.columns)
    return ["copies", "step_mma"], caching | ptx.mma_macros(rows, columns)


def _dispatch(
    device: Device,
    launch: Convolve,
    sides: Sequence[_Side],
    tile: tiles.Tile,
    template: str = "gemm",
) -> Dispatch:
    """The launch's out has a first axis for the parts of the sums."""
    out, dtype, parts = launch.out, launch.accumulator, launch.out.shape[0]
    step, macros = _step(device, launch, sides, tile)
    kernel = KernelBuilder(device, out, "runs", *step, "tile", template)
    total, a, b = (variable(name, dtype) for name in ("total", "a", "b"))
    kernel.formula("finish", launch.finish(total), total)
    kernel.formula("accumulate", add_product(total, a, b), total, a, b)
    kernel.define(TOTAL=c_type(dtype), SLOTS=tile.rows + tile.columns, DEPTH=tile.depth)
    kernel.define(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, STAGES=tile.stages)
    kernel.define(ROWS=tile.item_rows, COLUMNS=tile.item_columns)
    consecutive = all((np.diff(side.offsets) == 1).all() for side in sides)
    sharers = tile.depth if consecutive and _uses_matrix_units(device, launch) else 1
    kernel.define(SHARERS=sharers, **macros)

    stored = OUT + len(kernel.views)  # the tracks that the finish needs
    chunks = len(sides[0].offsets)
    kernel.define(RAGGED=int(chunks % (parts * tile.teams * tile.depth) > 0))
    if template == "thin":
        kernel.formula("plus", a + b, a, b)
        kernel.supply(chunks=chunks)
    else:
        taps = _taps(sides, parts, tile.depth)
        by_part = taps.laid(out.shape, (taps.strides[0], *[0] * (out.rank - 1)))
        kernel.define(TAPS=kernel.track(by_part), TAP=c_type(taps.dtype))
        kernel.supply(steps=taps.shape[1])
    tracks = [kernel.track(side.first_chunks.expand(0, parts)) for side in sides]

    axes = axes_of(kernel.views)
    grid: list[Axis] = []
    walks: dict[str, Walk] = {}
    roles = ("row", ROW, tile.rows), ("column", COLUMN, tile.columns)
    for (name, coordinate, size), side, track in zip(roles, sides, tracks, strict=True):
        code = variable("code", side.first_chunks.dtype)
        kernel.formula(f"{name}_value", widen(code).to(dtype), code)
        reading = merged([axes[axis] for axis in side.axes])
        writing = merged([axis.only(stored) for axis in reading])  # more of these merge
        walks |= {f"{name}s_in": Walk(reading), f"{name}s_out": Walk(writing)}
        varying = {t for axis in writing for t, stride in enumerate(axis.strides) if stride}
        prefix = name.upper()
        kernel.define(**{f"{prefix}_FACTOR": track, f"{prefix}_CODE": c_type(code.dtype)})
        mask = sum(1 << number for number in varying)
        kernel.define(**{f"{prefix}_RANK": len(writing), f"{prefix}_TRACKS": f"{mask}ul"})
        kernel.define(LANES=VECTOR_BYTES // code.dtype.size)
        grid.append(axes[0].only(0).first(side.count).along(coordinate).every(size))
    # Tiles that run at the same time should share what they read.
    order = Walk([*sorted(grid, key=lambda axis: axis.size), *merged(axes[:-4])])
    return kernel.dispatch(
        order.count * tile.group_size, {"tiles": order, **walks}, tile.group_size
    )


def _taps(sides: Sequence[_Side], parts: int, depth: int) -> View:
    """The offsets as [parts, steps, sides, depth], filled up with -1."""
    offsets = np.stack([side.offsets for side in sides])
    table = np.pad(offsets, ((0, 0), (0, -offsets.shape[1] % (parts * depth))), constant_values=-1)
    table = table.reshape(len(sides), parts, -1, depth).transpose(1, 2, 0, 3)
    return constant(table.astype(np.int32 if table.max() < 2**31 else np.int64))
