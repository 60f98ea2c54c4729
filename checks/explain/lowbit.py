"""Known mistakes with low-bit codes and their scales."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ...ops import Job
from ...ops.kinds.mixed import is_mixed_job
from ...ops.scaling import part_name
from ...tensors.dtypes import FLOAT32, Array
from ...tensors.packing import from_low_bits
from ...tensors.quant import Quant
from ...tensors.tensor import Tensor
from ..validate.variants import Variant
from .alterations import with_operands

_IN_32 = np.arange(32)
# The element that a kernel takes for each one of a run.
_NIBBLE_ORDERS = {
    "the high nibble of each byte first": np.array([1, 0]),
    "the second half of each 32 first (GGUF's high nibbles)": _IN_32 ^ 16,
    "the two nibbles of a byte as neighbours, where they lie 16 apart": _IN_32.reshape(2, 16).T,
    "the two nibbles of a byte as 16 apart, where they are neighbours": _IN_32.reshape(16, 2).T,
}


def low_bit_mistakes(job: Job) -> Iterator[Variant]:
    if not (is_mixed_job(job) or job.op.name == "dequantize"):
        return
    for name in job.op.roles.factors or job.names[:1]:
        spec, scale = job.specs[name], part_name(job.op, name, "scale")
        if spec.dtype.width == 4 and spec.shape:
            for words, order in _NIBBLE_ORDERS.items():
                if spec.shape[-1] % order.size == 0:
                    change = partial(_reordered, order.ravel())
                    text = f"taking, in {name}, {words},"
                    yield with_operands("nibble_order", text, change, name)
        if spec.dtype.width == 4 and spec.dtype.is_integer:
            words = f"mixing up two's complement and an offset of 8 in {name}"
            yield with_operands("zero_point", words, _top_bit_flipped, name)
        if spec.dtype.is_integer:
            for step, way in ((1, "high"), (-1, "low")):
                words = f"a zero point of {name} that is one too {way}"
                yield with_operands("zero_point", words, partial(_moved_zero_point, step), name)
        if scale in job.names:
            words = f"dividing by {scale} instead of multiplying"
            yield with_operands("scale", words, _inverse, scale)
        if spec.quant and set(spec.quant.scale) != {1}:
            words = f"dividing by the scale of {name} instead of multiplying"
            yield with_operands("scale", words, _inverse_quant, name)


def _reordered(order: Array, x: Tensor) -> Tensor:
    return replace(x, data=x.data.reshape(-1, order.size)[:, order].reshape(x.shape))


def _top_bit_flipped(x: Tensor) -> Tensor:
    return replace(x, data=from_low_bits(np.asarray(x.data ^ 8), x.dtype))


def _moved_zero_point(step: int, x: Tensor) -> Tensor:
    quant = x.quant or Quant((1.0,))
    return replace(x, quant=replace(quant, zero_point=tuple(z + step for z in quant.zero_point)))


def _inverse(scale: Tensor) -> Tensor:
    return Tensor(np.asarray(1 / scale.values(), np.float32), FLOAT32)


def _inverse_quant(x: Tensor) -> Tensor:
    assert x.quant
    return replace(x, quant=replace(x.quant, scale=tuple(1 / scale for scale in x.quant.scale)))
