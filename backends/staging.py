"""Rewrites of launches that any backend may want before it runs its own loop templates."""

from collections.abc import Callable, Sequence

from ..ops.kernel.expr import Expr, Operand, literal, load, remap, rewrite, variable
from ..ops.kernel.launches import (
    Convolve,
    Factor,
    Fold,
    Map,
    Pool,
    Reduce,
    RowsColumns,
    Window,
    overlap,
)
from ..ops.kernel.numerics import widen
from ..ops.kernel.views import View, scratch
from ..tensors.dtypes import INT16, INT32, DType
from .integers import ceil_div


def factor_value(factor: Factor, element: Expr, dtype: DType) -> Expr:
    """What one of a factor's stored elements contributes to its products."""
    if factor.element:
        return factor.element(element)
    if factor.zero_point is None:
        return widen(element).to(dtype)
    return (element.to(INT16) - factor.zero_point).to(dtype)


def distinct(view: View) -> View:
    """A factor's view without the repeats that broadcasting gave its groups."""
    sizes = (1 if view.strides[a] == 0 else view.shape[a] for a in range(view.rank - 4))
    return view.laid((*sizes, *view.shape[-4:]), view.strides)


def by_filter(view: View, out: View) -> View:
    """The first elements of filters [*G, O, C, Kh, Kw], laid over the output."""
    *groups, stride = view.broadcast((*out.shape[:-4], out.shape[-3], 1, 1, 1)).strides[:-3]
    return view.laid(out.shape, (*groups, 0, stride, 0, 0))


def zero_point_corrections(
    launch: Convolve, x_sum: Callable[[Expr], Expr], weight_sum: Callable[[Expr], Expr]
) -> tuple[list[Reduce | Pool], Callable[[Expr], Expr]]:
    """The launches and the finish for a product of codes, x padded by its zero point p:

    sum (x - p)(w - q) = sum x w - p sum w - q sum (x - p).

    A stored element may hold several codes. The functions give its sum of x - p, or of w, as int32.
    If x has a zero point, the first launch makes the sums of w.
    """
    x, weights, out = launch.x, launch.weights, launch.out
    launches: list[Reduce | Pool] = []
    corrections: list[Expr] = []

    def sum_over(view: View, term: Expr, *axes: int) -> View:
        folded = tuple(axis % view.rank for axis in axes)
        sums = scratch(INT32, tuple(1 if a in folded else n for a, n in enumerate(view.shape)))
        launches.append(_plain(sums, view.shape, folded, Fold(Expr.__add__, 0, lambda: term), term))
        return sums

    if x.zero_point is not None:
        sums = sum_over(weights.view, weight_sum(load(weights.view)), -3, -2, -1)
        corrections.append(x.zero_point.to(INT32) * load(by_filter(sums, out)))
    if weights.zero_point is not None:
        pixels = sum_over(x.view, x_sum(load(x.view)), -3)
        sums = scratch(INT32, (*pixels.shape[:-2], *out.shape[-2:]))
        launches.append(Pool(sums, pixels, launch.window, _same, Expr.__add__, 0, _same))
        zero_point = weights.zero_point.to(INT32)
        corrections.append(remap(zero_point, lambda view: by_filter(view, out)) * load(sums))
    return launches, lambda total: launch.finish(total - sum(corrections) if corrections else total)


def _same(value: Expr) -> Expr:
    return value


def padding(
    padded: View, x: View, before: RowsColumns, value: Callable[[View], Expr], fill: Operand
) -> list[Map]:
    """Launches that write value(x) into `padded` from `before` on, and `fill` all around it."""
    inside, source = overlap(padded, x, before)
    maps = [Map(inside, value(source))]
    for axis in (-2, -1):
        size = padded.shape[axis]
        start = min(max(before[axis], 0), size)
        end = start + inside.shape[axis]
        for border in (padded.slice(axis, 0, start), padded.slice(axis, end, size - end)):
            maps.append(Map(border, literal(fill, padded.dtype)))
        padded = padded.slice(axis, start, end - start)
    return [launch for launch in maps if launch.out.size]


def interior(window: Window, axis: int, inputs: int, outputs: int) -> tuple[int, int]:
    """The start and end of the outputs along an axis, -2 or -1, that read no padding."""
    stride, before = window.stride[axis], window.before[axis]
    room = inputs + before - window.span((1, 1))[axis]
    start = min(max(ceil_div(before, stride), 0), outputs)
    return start, min(max(room // stride + 1, start), outputs)


def split_at_padding(launch: Convolve) -> list[Convolve]:
    """The part of a convolution that reads no padding, and the borders around it."""
    borders: list[Convolve] = []
    for axis in (-2, -1):
        size = launch.out.shape[axis]
        start, end = interior(launch.window, axis, launch.x.view.shape[axis], size)
        borders += _part(launch, axis, 0, start), _part(launch, axis, end, size - end)
        launch = _part(launch, axis, start, end - start)
    return [part for part in (launch, *borders) if part.out.size]


def _part(launch: Convolve, axis: int, start: int, count: int) -> Convolve:
    """The convolution for some rows or columns of the output."""

    def cut(view: View) -> View:
        return view.broadcast(launch.out.shape).slice(axis, start, count)

    def finish(total: Expr) -> Expr:
        value = remap(launch.finish(variable("total", total.dtype)), cut)
        return rewrite(value, lambda node: total if node.op == "variable" else None)

    before = list(launch.window.before)
    before[axis] -= start * launch.window.stride[axis]
    window = launch.window._replace(before=(before[0], before[1]))
    return launch._replace(out=cut(launch.out), window=window, finish=finish)


def split_channels(launch: Convolve, parts: int) -> tuple[list[Convolve], Reduce]:
    """A product of plain factors as products over `parts` equal ranges of channels and over any
    that are left, and the sum of their results."""
    chunk, rest = divmod(launch.x.view.shape[-3], parts)
    partial = partial_sums(launch, parts + 1 if rest else parts)

    def products(first: int, count: int, length: int) -> Convolve:
        def pieces(factor: Factor) -> Factor:
            view = factor.view
            return Factor(_Pieces(view.shape, view.rank - 3, first * chunk, count, length).of(view))

        sums, x, weights = partial.slice(0, first, count), pieces(launch.x), pieces(launch.weights)
        return launch._replace(out=sums, x=x, weights=weights, finish=_same)

    launches = [products(0, parts, chunk)]
    if rest:
        launches.append(products(parts, 1, rest))
    total = Fold(Expr.__add__, 0, lambda: load(partial))
    return launches, Reduce(launch.out.expand(0), partial.shape, (0,), [total], launch.finish)


def partial_sums(launch: Convolve, parts: int) -> View:
    """Scratch [parts, *out] for the sums of a product's parts, each laid out as the output is."""
    out = launch.out
    order = sorted(range(out.rank), key=lambda axis: -abs(out.strides[axis]))
    return scratch_like(launch.accumulator, (parts, *out.shape), [0, *(axis + 1 for axis in order)])


def scratch_like(dtype: DType, shape: Sequence[int], order: Sequence[int]) -> View:
    """Scratch of this shape whose axes lie in memory in `order`, outermost first."""
    dense = scratch(dtype, tuple(shape[axis] for axis in order))
    return dense.transpose(*(order.index(axis) for axis in range(len(order))))


def split_reduction(launch: Reduce, parts: int) -> list[Reduce | Map]:
    """A reduction with few outputs as partial folds of about `parts` pieces and their folds."""
    axis = max(launch.axes, key=lambda axis: min(launch.shape[axis], parts))
    chunk = ceil_div(launch.shape[axis], parts)
    whole, rest = divmod(launch.shape[axis], chunk)
    ragged = 1 if rest else 0  # a last, shorter piece
    kept = tuple(1 if a in launch.axes else size for a, size in enumerate(launch.shape))
    launches: list[Reduce | Map] = []
    results: list[Expr] = []
    for fold in launch.folds:
        term = fold.term(*results)
        partial = scratch(term.dtype, (whole + ragged, *kept))
        for first, count, length in ((0, whole, chunk), (whole, ragged, rest)):
            pieces = _Pieces(launch.shape, axis, first * chunk, count, length)
            if count:
                axes = tuple(a + 1 for a in launch.axes)
                out = partial.slice(0, first, count)
                launches.append(_plain(out, pieces.shape, axes, fold, remap(term, pieces.of)))
        total = scratch(term.dtype, kept)
        launches.append(_plain(total.expand(0), partial.shape, (0,), fold, load(partial)))
        results.append(load(total))
    return [*launches, Map(launch.out, launch.finish(*results))]


class _Pieces:
    """`count` pieces of one axis, `length` long from `start` on, along a new first axis."""

    def __init__(self, whole: tuple[int, ...], axis: int, start: int, count: int, length: int):
        self.whole, self.axis, self.start = whole, axis, start
        self.shape = (count, *whole[:axis], length, *whole[axis + 1 :])

    def of(self, view: View) -> View:
        view = view.broadcast(self.whole)
        stride = view.strides[self.axis]
        strides = (stride * self.shape[self.axis + 1], *view.strides)
        return view.laid(self.shape, strides, stride * self.start)


def _plain(
    out: View, shape: tuple[int, ...], axes: tuple[int, ...], fold: Fold, term: Expr
) -> Reduce:
    return Reduce(out, shape, axes, [Fold(fold.combine, fold.neutral, lambda: term)], _same)
