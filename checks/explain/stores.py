"""How may a right real result have become a wrong element: rounded, scaled or clamped?"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter

import numpy as np

from ...ops.accuracy import REQUANTIZED
from ...ops.pieces import Piece
from ...tensors.dtypes import Array
from ...tensors.quant import Quant
from ...tensors.rounding import encode, saturate
from ...tensors.tensor import Tensor
from ..validate.engines import PLAIN
from .failure import Failure
from .reruns import Hypothesis

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rounding down": np.floor,
    "truncating toward zero": np.trunc,
    "rounding up": np.ceil,
    "adding 0.5 even to negative values, and truncating,": lambda steps: np.trunc(steps + 0.5),
}


def stores(failure: Failure) -> Iterator[Hypothesis]:
    job, dtype = failure.job, failure.job.out.dtype
    is_real = job.accuracy is REQUANTIZED or not job.accuracy.is_exact
    if dtype.is_float and dtype.size == 2 and (is_real or job.op.clamps):
        name = f"truncating the result to {dtype}, in place of rounding it,"
        yield Hypothesis("rounding", name, job, partial(_truncated, failure))
    is_conversion = job.op.name == "quantize" and len(job.inputs) == 1
    rounds_reals = (is_real or is_conversion) and not (job.op.terms or job.scheme)
    if type(job.out.quant) is Quant and dtype.is_integer and rounds_reals:
        yield from _codes(failure, job.out.quant, is_conversion)


def _truncated(failure: Failure, piece: Piece) -> Tensor:
    values, dtype = PLAIN.values(piece.job, piece.inputs(failure.inputs)), piece.job.out.dtype
    return Tensor(encode(values, dtype, "toward_zero"), dtype)


def _codes(failure: Failure, quant: Quant, is_conversion: bool) -> Iterator[Hypothesis]:
    job, dtype = failure.job, failure.job.out.dtype
    shape, scales = job.out.shape, quant.scales().ravel()
    zeros = np.broadcast_to(quant.zero_points().ravel(), scales.shape)

    def hypothesis(
        kind: str,
        name: str,
        rounding: Callable[[Array], Array] = np.rint,
        stored: Callable[[Array, Array], Array] = lambda steps, zero: saturate(steps + zero, dtype),
        channel: Callable[[tuple[Array, ...]], Array] = lambda index: index[quant.axis or 0],
    ) -> Hypothesis:
        def compute(piece: Piece) -> Tensor:
            inputs = piece.inputs(failure.inputs)
            if is_conversion:
                real = inputs[0].real_values()
            else:
                real = PLAIN.values(piece.job.unclamped(), inputs)
            at = channel(piece.indices) % scales.size if scales.size > 1 else 0
            # To six places, so that an exact tie stays one.
            steps = rounding(np.nan_to_num(real / scales[at]).clip(-(2**31), 2**31).round(6))
            return Tensor(piece.job.clamped(np.asarray(stored(steps, zeros[at]))), dtype)

        return Hypothesis(kind, name, job, compute)

    def late(steps: Array, zero: Array) -> Array:
        return np.asarray(saturate(steps, dtype) + zero).astype(dtype.storage)

    for name, rounding in _ROUNDINGS.items():
        yield hypothesis("rounding", name, rounding)
    name = "saturating before the zero point is added, so that the sum wraps,"
    yield hypothesis("wraparound", name, stored=late)
    if scales.size > 1:
        channels: dict[str, Callable[[tuple[Array, ...]], Array]] = {
            "channel 0": lambda index: 0 * index[0],
            "the flat index": lambda index: np.asarray(np.ravel_multi_index(index, shape)),
        }
        channels |= {f"axis {axis}": itemgetter(axis) for axis in range(len(shape))}
        for words, channel in channels.items():
            name = f"taking the scale and zero point of out by {words}, not by axis {quant.axis},"
            yield hypothesis("scale", name, channel=channel)
