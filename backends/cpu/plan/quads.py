"""8-bit products on CPUs with VNNI, whose one instruction adds four products of bytes.

Four channels become one int32, and the product of those runs as any other with a step of its own.
"""

from functools import partial

from ....ops.kernel.expr import Expr, apply, literal, load, remap, trace
from ....ops.kernel.launches import Convolve, Factor, Map, Reduce, RowsColumns
from ....ops.kernel.views import View
from ....tensors.dtypes import INT8, INT32, UINT8, DType
from ...integers import ceil_div
from ...staging import distinct, padding, scratch_like, zero_point_corrections
from ..runtime.program import Program
from .reductions import plan_reduce
from .tasks import by_stride
from .windows import memory_order, plan_pool, plan_staging

_QUAD = 4
_SIGNS = 0x80808080 - 2**32  # of a quad's bytes, as an int32


def add_byte_products(total: Expr, unsigned: Expr, signed: Expr) -> Expr:
    return apply("add_byte_products", total, unsigned, signed)


def in_quads(program: Program, launch: Convolve) -> Convolve:
    """Plan the staging of an 8-bit product's factors, and give the launch that is left."""
    # The instruction takes x as unsigned and the weights as signed.
    x = _with_staged_zero_point(launch.x, INT8, 128)
    weights = _with_staged_zero_point(launch.weights, UINT8, -128)
    zero, window = literal(0, INT32), launch.window
    fill, span = zero if x.zero_point is None else x.zero_point, window.span(launch.out.shape)
    launch = launch._replace(
        x=x._replace(view=_staged(program, x.view, INT8, span, window.before, fill)),
        weights=weights._replace(
            view=_staged(program, weights.view, UINT8, window.kernel, (0, 0), zero)
        ),
        window=window._replace(before=(0, 0)),
    )
    sums, finish = zero_point_corrections(
        launch,
        x_sum=lambda quad: _sum_of_bytes(quad) - fill * _QUAD,
        weight_sum=lambda quad: _sum_of_bytes(quad ^ _SIGNS) - 128 * _QUAD,
    )
    for each in sums:
        if isinstance(each, Reduce):
            plan_reduce(program, _in_memory_order(each))
        else:
            plan_pool(program, each)
    x, weights = Factor(launch.x.view), Factor(launch.weights.view)
    return launch._replace(x=x, weights=weights, finish=finish, step=add_byte_products)


def _with_staged_zero_point(factor: Factor, flipped: DType, shift: int) -> Factor:
    """As int32. Staging flips the sign bits of codes of the type `flipped`, which adds `shift`."""
    zero_point = None if factor.zero_point is None else factor.zero_point.to(INT32)
    if factor.view.dtype is flipped:
        zero_point = literal(shift, INT32) if zero_point is None else zero_point + shift
    return factor._replace(zero_point=zero_point)


def _sum_of_bytes(quad: Expr) -> Expr:
    """Taken as unsigned."""
    pairs = (quad & 0x00FF00FF) + (quad >> 8 & 0x00FF00FF)
    return (pairs & 0xFFFF) + (pairs >> 16)


def _in_memory_order(launch: Reduce) -> Reduce:
    """The sum of a view, with its axes as they lie, which is how `plan_reduce` takes them."""
    [fold], views = launch.folds, list[View]()
    trace(fold.term(), views)
    order = by_stride(views[0], range(len(launch.shape)))
    term = remap(fold.term(), lambda view: view.transpose(*order))
    return launch._replace(
        out=launch.out.transpose(*order),
        shape=views[0].transpose(*order).shape,
        axes=tuple(sorted(order.index(axis) for axis in launch.axes)),
        folds=[fold._replace(term=lambda: term)],
    )


def _staged(
    program: Program,
    codes: View,
    flipped: DType,
    size: RowsColumns,
    before: RowsColumns,
    fill: Expr,
) -> View:
    """The codes as quads, with their sign bits flipped if their type is `flipped`. `fill` pads
    them to `size`, and fills up the last quad of channels."""
    view, sign = distinct(codes).bits(), 0x80 if codes.dtype is flipped else 0
    order, (*outer, channels, _, _) = memory_order(view), view.shape
    quads = scratch_like(INT32, (*outer, ceil_div(channels, _QUAD), *size), order)
    whole, rest = divmod(channels, _QUAD)

    def quad(length: int, first: View) -> Expr:
        value = literal(0, INT32)
        for byte in range(_QUAD):
            code = first.laid(first.shape, first.strides, byte * view.strides[-3])
            value |= ((load(code) ^ sign).to(INT32) if byte < length else fill) << 8 * byte
        return value

    if order[-1] == view.rank - 3:  # with channels last, the quads' bytes are a plain copy
        strides = (1 if axis == order[-1] else _QUAD * s for axis, s in enumerate(quads.strides))
        copied = View(quads.buffer, UINT8, (*outer, channels, *size), tuple(strides))
        maps = padding(copied, view, before, lambda part: load(part) ^ sign, fill.to(UINT8))
        spare = copied.slice(-3, channels, -channels % _QUAD)  # the bytes past the last channel
        maps.append(Map(spare, fill.to(UINT8)))
        plan_staging(program, maps, order)
    else:
        for start, count, length in ((0, whole, _QUAD), (whole, min(rest, 1), rest)):
            part = quads.slice(-3, start, count)
            firsts = view.slice(-3, _QUAD * start, count, _QUAD)
            maps = padding(part, firsts, before, partial(quad, length), fill * 0x01010101)
            plan_staging(program, maps, order)
    return quads.broadcast((*codes.shape[:-3], *quads.shape[-3:]))
