"""Convolutions and matrix products."""

from typing import Annotated, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...tensors.dtypes import Array
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant
from ...tensors.tensor import Spec, Tensor
from ..contraction import (
    MultiplierType,
    RawOutput,
    Scheme,
    centred,
    contraction,
    convolve,
    product_spec,
)
from ..kernel.launches import Launch, Window
from ..kernel.views import View
from ..parameters import Count, Padding, Pair, Params
from ..products import Terms

Stride = Annotated[Pair, "Step between windows: one number, or height and width."]
Pad = Annotated[Padding, "One number, two (height, width) or four (top, left, bottom, right)."]
Dilation = Annotated[Pair, "Step between taps: one number, or height and width."]
Layout = Annotated[Literal["nchw", "nhwc"], "nchw goes with OIHW weights, nhwc with OHWI."]


def _conv2d_rule(
    params: Params, out_quant: Quant | None, x: Spec, weights: Spec, bias: Spec | None = None
) -> Spec:
    if len(x.shape) not in (3, 4) or len(weights.shape) != 4:
        raise TensoropError(
            f"x has 3 or 4 axes and weights 4, but the shapes are {list(x.shape)} "
            f"and {list(weights.shape)}"
        )
    order = (-3, -2, -1) if params.layout == "nchw" else (-1, -3, -2)
    channels, *image = (x.shape[axis] for axis in order)
    depth, *kernel = (weights.shape[axis] for axis in order)
    filters, groups = weights.shape[0], params.groups
    if channels != depth * groups or filters % groups:
        raise TensoropError(
            f"x has {channels} channels in layout {params.layout}, but weights "
            f"{list(weights.shape)} have {filters} filters of {depth} channels for groups={groups}"
        )
    sizes = []
    for axis in (0, 1):
        padded = image[axis] + params.pad[axis] + params.pad[axis + 2]
        span = params.dilation[axis] * (kernel[axis] - 1) + 1
        if not 0 < span <= padded:
            raise TensoropError(
                f"a {kernel[0]}x{kernel[1]} kernel with dilation {list(params.dilation)} does not "
                f"fit a {image[0]}x{image[1]} image with pad {list(params.pad)}"
            )
        sizes.append((padded - span) // params.stride[axis] + 1)
    shape = (filters, *sizes) if params.layout == "nchw" else (*sizes, filters)
    return product_spec(params, out_quant, (*x.shape[:-3], *shape), 0, x, weights, bias)


def _conv2d_kernel(
    params: Params, out: View, x: View, weights: View, bias: View | None = None
) -> list[Launch]:
    def channels_first(view: View) -> View:
        view = view.expand(0) if view.rank == 3 else view
        return view.transpose(0, 3, 1, 2) if params.layout == "nhwc" else view

    def grouped(view: View, axis: int) -> View:
        return channels_first(view).split(axis, groups, channels_first(view).shape[axis] // groups)

    groups = params.groups
    out, x = (grouped(view, 1).transpose(1, 0, 2, 3, 4) for view in (out, x))
    weights = grouped(weights, 0)
    kernel = weights.shape[-2], weights.shape[-1]
    window = Window(kernel, params.stride, params.dilation, params.pad[:2])
    return [convolve(params, out, x, weights, bias, window)]


@contraction(_conv2d_rule, _conv2d_kernel)
def conv2d(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Stride = (1, 1),
    pad: Pad = (0, 0, 0, 0),
    dilation: Dilation = (1, 1),
    groups: Annotated[Count, "Independent groups of channels; one a channel is depthwise."] = 1,
    layout: Layout = "nchw",
    rounding: Scheme = None,
    multiplier_dtype: MultiplierType = None,
    to: RawOutput = None,
) -> Terms:
    """2-D cross-correlation: out[n,o,i,j] = bias[o] + sum of x[n,c,i*s+u*d-p,j*s+v*d-p] * w[o,c,u,v].

    An x of three axes has no batch. Padding is real zeros, which take part in the products.

    Floats: all operands have one type. The reference gives the exact sum, rounded once; the
    fast backends accumulate in float32 (float64 for float64) in any order.

    Quantized: x and weights are int8 or uint8, in any mix, and weights may have a scale for each
    output channel. The bias is int32, and the accumulator a wrapping int32. The output has x's
    type and needs its own quantization.

    Fixed point: int8 or int16 with one fractional_bits. Each product is rounded half up and added
    to a saturating accumulator of twice the width, by channel, row and column, the bias last.
    """
    image, filters = centred(x), centred(weights)
    image = image if image.ndim == 4 else image[None]
    if layout == "nhwc":
        image, filters = np.moveaxis(image, 3, 1), np.moveaxis(filters, 3, 1)
    count, depth, height, width = filters.shape
    top, left, bottom, right = pad
    if any(pad):
        image = np.pad(image, ((0, 0), (0, 0), (top, bottom), (left, right)))
    span = (dilation[0] * (height - 1) + 1, dilation[1] * (width - 1) + 1)
    windows = sliding_window_view(image, span, axis=(2, 3))  # type: ignore[call-overload]
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    taps = windows.transpose(1, 4, 5, 0, 2, 3)

    def arrange(sums: Array) -> Array:
        planes = sums.reshape(count, *sums.shape[2:])
        batch = np.moveaxis(planes, 0, 1 if layout == "nchw" else 3)
        return batch if x.data.ndim == 4 else batch[0]

    return Terms(
        taps.reshape(groups, depth, *taps.shape[1:]),
        filters.reshape(groups, count // groups, depth * height * width),
        (centred(bias) if bias else np.zeros(count)).reshape(groups, count // groups),
        3,
        arrange,
    )
