"""What did the kernel find beyond the end of an image or of a row?"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ...ops.pieces import alignment_of, image_axes
from ...tensors.dtypes import Array
from ...tensors.tensor import dense_strides
from .failure import COPIED, Failure, tile_paddings
from .reruns import Hypothesis
from .substitutes import other_job

_PADDINGS: dict[Any, str] = {
    "edge": "the nearest element",
    "reflect": "reflected elements",
    "wrap": "elements of the opposite side",
}


def overruns(failure: Failure) -> Iterator[Hypothesis]:
    job, roles = failure.job, failure.job.op.roles
    if not all(0 < x.size <= COPIED for x in job.inputs):
        return
    if (window := roles.window) and not window.transposed:
        for words, data in _paddings(failure, job.params[window.padding], window.axes):
            operands = failure.operands | {job.names[0]: replace(failure.inputs[0], data=data)}
            words = f"padding with {words}"
            yield from other_job(failure, "padding", words, {window.padding: 0}, operands)
    elif roles.factors and not window:
        yield from _longer_rows(failure, len(job.inputs[0].shape) - 1)
    elif roles.reduced_axes and (axes := roles.reduced_axes(job)):
        yield from _longer_rows(failure, axes[-1])


def _paddings(failure: Failure, pad: tuple[int, ...], axes: int) -> Iterator[tuple[str, Array]]:
    if not any(pad):
        return
    x = failure.inputs[0]
    widths = [(0, 0)] * x.data.ndim
    for place, axis in enumerate(image_axes(failure.job)[1:]):
        widths[axis] = pad[place], pad[place + axes]
    zero = np.array(x.quant.zero_point[0] if x.quant else 0, x.data.dtype)
    yield "zeros", np.pad(x.data, widths, constant_values=zero)
    if zero:
        yield "the code 0", np.pad(x.data, widths)
    for mode, words in _PADDINGS.items():
        yield words, np.pad(x.data, widths, mode)
    for axis, (before, after) in enumerate(widths):
        ends = {(before, after): "on", (before, 0): "at the start of", (0, after): "at the end of"}
        for (start, end), where in ends.items():
            if start or end:
                rest = [*widths[:axis], (before - start, after - end), *widths[axis + 1 :]]
                words = f"what lies there in memory, as with no bounds check {where} axis {axis},"
                yield words, np.pad(_overrun(x.data, axis, start, end), rest, constant_values=zero)


def _longer_rows(failure: Failure, reduced: int) -> Iterator[Hypothesis]:
    """A reduced axis that is taken in whole tiles, or with an element more."""
    aligned, length = alignment_of(failure.job).axes, failure.inputs[0].shape[reduced]
    along = aligned[0][reduced]
    axes = [reduced, *(list(own).index(along) if along in own else None for own in aligned[1:])]
    for more in sorted({1, *tile_paddings(length)}):
        for is_zero, extra in ((True, "the extra ones 0"), (False, "running on in memory")):
            operands = failure.operands
            for (name, x), axis in zip(failure.operands.items(), axes, strict=True):
                if axis is not None and x.shape[axis] == length:
                    widths = [(0, more * (other == axis)) for other in range(x.data.ndim)]
                    data = np.pad(x.data, widths) if is_zero else _overrun(x.data, axis, 0, more)
                    operands[name] = replace(x, data=data)
            words = f"taking {length + more} elements where there are {length}, {extra},"
            yield from other_job(failure, "terms", words, operands=operands, may_grow=True)


def _overrun(data: Array, axis: int, before: int, after: int) -> Array:
    """With an axis read so far past its ends, and zeros outside the whole array."""
    steps = dense_strides(data.shape)
    memory = np.pad(data.ravel(), (before * steps[axis], after * steps[axis]))
    shape = [size + (before + after) * (other == axis) for other, size in enumerate(data.shape)]
    return as_strided(memory, shape, [step * data.itemsize for step in steps], writeable=False)
