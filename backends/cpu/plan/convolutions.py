"""Plans a convolution: stage the factors, then pick the loop that suits its shape."""

import math
from collections.abc import Callable

from ....ops.kernel.expr import Expr, literal, load
from ....ops.kernel.launches import Convolve, Factor, Map, Window, copy
from ....ops.kernel.numerics import add_product
from ....ops.kernel.views import View, merge_axes, scratch
from ....tensors.dtypes import FLOAT32, INT16, INT32, DType
from ....tensors.tensor import Shape
from ...integers import ceil_div, floor_power_of_two
from ...staging import distinct, factor_value, scratch_like, split_at_padding, split_channels
from ..emit.host import BLOCK_BYTES, BLOCK_ROWS, HAS_VNNI, LINE_BYTES, VECTOR_BYTES
from ..runtime.program import Program
from .passes import Pass, mapping, windowed
from .products import Factors, Step, inner_stride, is_transposed, plan_dots, plan_product
from .quads import add_byte_products, in_quads
from .reductions import plan_reduce
from .tasks import TASK_ELEMENTS, plan_single
from .windows import Windows, memory_order, plan_staging, plan_windows, staged_image, unpadded

_POINT = Window((1, 1))
_PIXELS, _CHANNELS = (-4, -2, -1), (-3,)  # the output's axes on each side of the product
_FEW_COLUMNS = 1024  # up to here, rows are converted as each task needs them
_COPIED_ELEMENTS = 1 << 21  # a larger image is read in place, and only its borders are padded
_PART_DEPTH = 128  # taps for each vector, which repay storing a partial sum
_MOST_PARTS = 16  # of all groups together
_REREADS = 64  # a vector that is read so often is worth aligning


def plan_convolve(program: Program, launch: Convolve) -> None:
    filters, channels = launch.weights.view.shape[-4:-2]
    if channels == 1 and filters <= 2:
        _plan_depthwise(program, launch)
        return
    quads = _suits_quads(launch)
    packed = min(_packed_cycles(launch, along) for along in (False, True))
    if _dot_cycles(launch) < packed * (0.7 if quads else 1):
        x = launch.x.view
        is_large = x.strides[-3] == 1 and x.size > _COPIED_ELEMENTS
        for part in split_at_padding(launch) if is_large else [launch]:
            _plan_dots(program, part)
    elif (parts := _depth_parts(launch)) > 1:
        products, total = split_channels(launch, parts)
        for part in products:
            _plan_packed(program, part)
        plan_reduce(program, total)
    else:
        _plan_packed(program, in_quads(program, launch) if quads else launch)


def _depth_parts(launch: Convolve) -> int:
    """A few vectors by a deep matrix have too few columns to share out, so threads share the sum.
    The parts do not follow the number of threads, since they decide its order."""
    channels, groups = launch.x.view.shape[-3], math.prod(launch.out.shape[:-4])
    few, many = sorted((_pixels(launch), launch.out.shape[-3]))
    is_plain = all(f.element is None and f.zero_point is None for f in (launch.x, launch.weights))
    if not (is_plain and launch.accumulator.is_float and _is_matrix(launch) and few <= BLOCK_ROWS):
        return 1
    repaid = min(channels // (_PART_DEPTH * (few + 1)), channels * many // TASK_ELEMENTS)
    return floor_power_of_two(max(min(repaid, _MOST_PARTS // groups), 1))


def _pixels(launch: Convolve) -> int:
    return math.prod(launch.out.shape[axis] for axis in _PIXELS)


def _plan_depthwise(program: Program, launch: Convolve) -> None:
    """With one channel there is nothing to pack for: this is a window like a pool's."""
    dtype, view = launch.accumulator, launch.weights.view
    if dtype is INT32 and not launch.step and math.prod(launch.window.kernel) * 255**2 < 2**24:
        dtype = FLOAT32  # exact for so few taps, and floats have a fused multiply-add
    groups = view.rank - 4  # innermost in the staged weights, as vectors may run along them
    weights = scratch_like(dtype, view.shape, [*range(groups, view.rank), *range(groups)])
    plan_single(program, mapping(Map(weights, factor_value(launch.weights, load(view), dtype))))
    weights = weights.expand(-5).expand(-3)  # [*G, N, O, Ho, Wo, Kh, Kw]

    def fold(out: View, taps: View) -> Pass:
        return windowed(
            out,
            launch.window.kernel,
            literal(0, dtype),
            lambda total: (launch.step or add_product)(total, load(taps), load(weights)),
            lambda total: launch.finish(total.to(launch.accumulator)),
        )

    def value(view: View) -> Expr:
        return factor_value(launch.x, load(view), dtype)

    out, x, window = launch.out, launch.x.view, launch.window
    job = Windows(out, x, window, value, 0, fold, planes=groups + 1, in_any_order=not launch.step)
    plan_windows(program, job)


def _staged(
    program: Program, factor: Factor, out: View, window: Window, dtype: DType, taps: Shape
) -> View:
    """A factor's values as `dtype`, with the padding that `out` needs: in place if they are so.

    The axes keep their order in memory, except that `taps` are made the innermost.
    """
    view = distinct(factor.view)
    order = memory_order(view)
    if taps:
        order = [*range(view.rank - 3), *(axis % view.rank for axis in taps)]
    staged, maps = staged_image(
        out, view, window, lambda v: factor_value(factor, load(v), dtype), 0, order
    )
    if taps and not maps and not staged.transpose(*taps).is_dense():
        maps = [copy(dense := scratch_like(dtype, staged.shape, order), staged)]
        staged = dense
    plan_staging(program, maps, order)
    return staged.broadcast((*factor.view.shape[:-2], *staged.shape[-2:]))


def _tap_order(launch: Convolve, along_filters: bool) -> Shape:
    """The order of the sum's axes: that of the weights in memory. But integers are multiplied in
    pairs, which must be neighbours in the rows, and a launch's own `step` prescribes C, Kh, Kw."""
    by_channel = launch.weights.view.strides[-3] == 1 or launch.window.kernel == (1, 1)
    paired = along_filters and _in_pairs(launch)
    is_free = launch.step in (None, add_byte_products)
    return (-2, -1, -3) if (by_channel or paired) and is_free else (-3, -2, -1)


def _packed_cycles(launch: Convolve, along_filters: bool) -> float:
    """A rough cost of a group's product, with vectors along its filters or along its pixels."""
    out, x, weights = launch.out, launch.x.view, launch.weights.view
    sides = [(x, _pixels(launch), _PIXELS), (weights, out.shape[-3], (-4,))]
    (rows, height, _), (columns, breadth, axes) = sides if along_filters else sides[::-1]
    dense = columns.transpose(*_tap_order(launch, along_filters)).is_dense()
    transposable = dense and (along_filters or launch.window == _POINT)
    if inner_stride(columns, axes) <= 2:
        packing = 0.1 + 0.12 * inner_stride(columns, axes)  # by whole vectors
    elif transposable:
        packing = 0.5  # by transposed squares
    else:
        packing = 1.5  # element by element
    vectors = ceil_div(breadth * launch.accumulator.size, VECTOR_BYTES)
    # A last panel of one vector waits for its loads.
    is_lone = vectors % (BLOCK_BYTES // VECTOR_BYTES) == 1
    multiplying = max(height, 4) * (vectors + (0.7 if is_lone else 0)) / 2
    if inner_stride(rows, (-3,)) > 1 and weights.shape[-1] == 1:
        multiplying *= 1.25  # each tap of a row is in another cache line
    row_axes, column_axes = (_PIXELS, _CHANNELS) if along_filters else (_CHANNELS, _PIXELS)
    if is_transposed(out, row_axes, column_axes):
        # Pairs would need the factors transposed as well, element by element.
        storing = 8 if _in_pairs(launch) else 0.2 + 22 / VECTOR_BYTES
    else:
        storing = 0.2 if inner_stride(out, column_axes) == 1 else 1.5
    depth = math.prod(weights.shape[-3:])
    return depth * (multiplying + breadth * packing) + height * (12 + breadth * storing)


def _dot_cycles(launch: Convolve) -> float:
    """The same with vectors along the taps. A matrix must have them contiguous, while an image
    under a window can be staged with its channels last."""
    x, weights = launch.x.view, launch.weights.view
    sides = [(x, _pixels(launch)), (weights, launch.out.shape[-3])]
    (few, height), (many, breadth) = sorted(sides, key=lambda side: side[1])
    depth, lanes = math.prod(weights.shape[-3:]), VECTOR_BYTES // launch.accumulator.size
    run, by_channel = _run_length(launch), many.strides[-3] == 1
    is_matrix = _is_matrix(launch)
    if launch.step or run < 2 * lanes or not (by_channel if is_matrix else many is x):
        return math.inf
    staging = height * depth * (0.2 if few.strides[-3] == 1 else 1.5)
    if not by_channel:  # what transposing costs beyond padding, which packed columns need too
        staging += math.prod(x.shape[-4:]) * (0.1 if x.dtype.is_float else 0.5)
    per_vector = 0.7 if is_matrix else 0.6  # neighbouring windows share their memory
    return staging + height * breadth * (depth // run * ceil_div(run, lanes) * per_vector + 4)


def _is_matrix(launch: Convolve) -> bool:
    return launch.window == _POINT and launch.x.view.shape[-2:] == launch.out.shape[-2:]


def _run_length(launch: Convolve) -> int:
    """How many taps are neighbours in a dense image whose channels come last."""
    channels, _, width = launch.weights.view.shape[-3:]
    return channels * width if launch.window.dilation[1] == 1 else channels


def _suits_quads(launch: Convolve) -> bool:
    """Whether halving the multiplying repays the passes over both factors that quads take."""
    filters, channels, *window = launch.weights.view.shape[-4:]
    is_deep = channels >= 3 and channels * math.prod(window) >= 64
    is_wide = min(filters, _pixels(launch)) >= 8
    return HAS_VNNI and _in_pairs(launch) and is_deep and is_wide and launch.x.view.size > 0


def _in_pairs(launch: Convolve) -> bool:
    return launch.accumulator.is_integer and not launch.step


def _element(launch: Convolve) -> DType:
    """The type in which the factors are multiplied."""
    return INT16 if _in_pairs(launch) else launch.accumulator


def _step(launch: Convolve, x_is_rows: bool = True) -> Step:
    """The launch's step, as a function of the total, a row's factor and a column's."""
    if not (step := launch.step):
        return None if _in_pairs(launch) else add_product
    return step if x_is_rows else lambda total, a, b: step(total, b, a)


def _windows(launch: Convolve, view: View, taps: Shape) -> View:
    """A padded image as the view of `Factors`."""
    groups, view = range(view.rank - 4), launch.window.taps(view, launch.out.shape)
    return view.transpose(*groups, -6, -4, -3, *((-5, -2, -1)[axis] for axis in taps))


def _filters(launch: Convolve, view: View, taps: Shape) -> View:
    return view.transpose(*range(view.rank - 4), -4, *taps).expand(-5).expand(-5)


def _factors(
    program: Program,
    launch: Convolve,
    axes: Shape,
    taps: Shape,
    may_stay: Callable[[Factors], bool],
    dense: bool,
) -> Factors:
    """The pixels or the filters: in place, if the product's tasks can convert them and they
    `may_stay`; otherwise a staged copy, with `dense` taps if so asked."""
    factor, reach, window, arranged = launch.x, launch.out, launch.window, _windows
    if axes is _CHANNELS:
        factor, reach, window, arranged = launch.weights, launch.weights.view, _POINT, _filters
    element, source = _element(launch), unpadded(reach, factor.view, window)
    if source and (factor.zero_point is None or factor.zero_point.op == "scalar"):
        view = arranged(launch, source, taps)
        if may_stay(direct := Factors(view, axes, lambda x: factor_value(factor, x, element))):
            return direct
    staged = _staged(program, factor, reach, window, element, taps if dense else ())
    return Factors(arranged(launch, staged, taps), axes, lambda x: x)


def _plan_packed(program: Program, launch: Convolve) -> None:
    along_filters = _packed_cycles(launch, True) < _packed_cycles(launch, False)
    out, taps = launch.out, _tap_order(launch, along_filters)
    row_axes, column_axes = (_PIXELS, _CHANNELS) if along_filters else (_CHANNELS, _PIXELS)
    breadth = math.prod(out.shape[axis] for axis in column_axes)

    def is_convertible(rows: Factors) -> bool:
        evenly_spaced = merge_axes([rows.view.transpose(-6, -5, -4)])[0].rank <= 1
        return evenly_spaced and rows.taps.is_dense() and breadth <= _FEW_COLUMNS

    # Rows are read tap by tap. Pairs need contiguous taps, and a row that many columns share is
    # worth copying to get them.
    without_window = not along_filters or launch.window == _POINT
    dense = _in_pairs(launch) or (without_window and breadth >= 256)
    rows = _factors(program, launch, row_axes, taps, is_convertible, dense)
    columns = _factors(program, launch, column_axes, taps, lambda columns: True, dense=False)
    plan_product(program, launch, rows, columns, _step(launch, along_filters))


def _plan_dots(program: Program, launch: Convolve) -> None:
    """A matrix by a few vectors uses each element too seldom for packing to pay, and a few filters
    would leave a vector's lanes empty."""
    taps, pixels, filters = (-2, -1, -3), _pixels(launch), launch.out.shape[-3]
    few_pixels = pixels <= filters and _is_matrix(launch)
    axes = (_PIXELS, _CHANNELS) if few_pixels else (_CHANNELS, _PIXELS)
    x = launch.x.view
    if x.strides[-3] != 1 and x.dtype.is_float and not (few_pixels or launch.x.element):
        launch = _with_staged_bits(program, launch, taps)

    def has_runs(columns: Factors) -> bool:
        run = merge_axes([columns.taps])[0]
        return run.strides[-1] == 1 and run.shape[-1] >= _run_length(launch)

    if max(pixels, filters) < _REREADS:
        rows = _factors(program, launch, axes[0], taps, lambda rows: False, dense=True)
    else:
        factor, arranged = (launch.x, _windows) if few_pixels else (launch.weights, _filters)
        view = _aligned(program, factor, _element(launch), launch.window.kernel[1])
        rows = Factors(arranged(launch, view, taps), axes[0], lambda x: x)
    columns = _factors(program, launch, axes[1], taps, has_runs, dense=True)
    plan_dots(program, launch, rows, columns, _step(launch))


def _with_staged_bits(program: Program, launch: Convolve, taps: Shape) -> Convolve:
    """The launch on a padded copy of x with dense taps. Only a plain copy is transposed in
    squares, so converting is left to the product."""
    x = launch.x.view
    bits = _staged(program, Factor(x.bits()), launch.out, launch.window, x.bits().dtype, taps)
    window = launch.window._replace(before=(0, 0))
    return launch._replace(x=Factor(bits._replace(dtype=x.dtype)), window=window)


def _aligned(program: Program, factor: Factor, dtype: DType, kernel_width: int) -> View:
    """A copy of a factor's values with channels last, in which each row of a window begins a
    cache line. The factor is as wide as the kernel, unless that is 1."""
    view, line = distinct(factor.view), LINE_BYTES // dtype.size
    *outer, channels, height, width = view.shape
    pitch = ceil_div(kernel_width * channels, line) * line
    lines = scratch(dtype, (*outer, height, width // kernel_width, pitch))
    *strides, row = lines.strides[:-2]
    staged = lines.laid(view.shape, (*strides, 1, row, channels if kernel_width > 1 else pitch))
    plan_single(program, mapping(Map(staged, factor_value(factor, load(view), dtype))))
    return staged.broadcast(factor.view.shape)
