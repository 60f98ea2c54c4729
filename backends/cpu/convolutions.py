"""Plans a convolution: stage the factors, then pick the loop that suits its shape."""

import math
import operator

from ...ops.kernel.expr import Expr, literal, load, remap
from ...ops.kernel.launches import Convolve, Factor, Fold, Reduce, Window, copy
from ...ops.kernel.numerics import add_product
from ...ops.kernel.views import View
from ...tensors.dtypes import FLOAT32, INT16, INT32, DType
from ...tensors.tensor import Shape
from ..staging import factor_value, scratch_like
from .passes import Pass, mapping, windowed
from .products import Factors, plan_product
from .program import Program
from .reductions import fits_cache, memory_order, plan_reduce, plan_windows, staged_image
from .sweeps import plan_alone, plan_fused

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
        _plan_packed(program, launch)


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
            lambda total: (launch.step or add_product)(total, load(taps), load(weights)),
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


def _runs_along_filters(launch: Convolve) -> bool:
    """Vectors run along whichever side is contiguous in the output, if that is long enough."""
    out, weights = launch.out, launch.weights.view
    filters, pixels = out.shape[-3], math.prod(out.shape[axis] for axis in _PIXELS)
    if filters < 8 or (out.strides[-3] != 1 and math.prod(out.shape[-2:]) > 1):
        return False
    # Where packing must transpose either side, the smaller is worth scattered stores.
    transposed = launch.window == _POINT and weights.strides[-3] == 1 and weights.shape[-3] >= 256
    return not (transposed and 32 <= pixels <= filters // 4)


def _plan_packed(program: Program, launch: Convolve) -> None:
    out, dtype = launch.out, launch.accumulator
    pairs = dtype.is_integer and not launch.step
    channels_last = _runs_along_filters(launch)
    element = INT16 if pairs else dtype
    taps = (-2, -1, -3) if channels_last and not launch.step else (-3, -2, -1)
    # The rows are read in place, tap by tap, so their taps should be neighbours.
    image_taps, weight_taps = (taps, ()) if channels_last else ((), taps)
    image = _staged(program, launch.x, out, launch.window, element, image_taps)
    weights = _staged(program, launch.weights, launch.weights.view, _POINT, element, weight_taps)

    groups = range(out.rank - 4)
    image = launch.window.taps(image, out.shape).transpose(*groups, -6, -4, -3, -5, -2, -1)
    sides = [
        Factors(image.transpose(*groups, -6, -5, -4, *taps), _PIXELS),
        Factors(weights.transpose(*groups, -4, *taps).expand(-5).expand(-5), _CHANNELS),
    ]
    rows, columns = sides if channels_last else sides[::-1]
    step = None if pairs else launch.step or add_product
    plan_product(program, out, rows, columns, dtype, step, launch.finish)
