"""What reductions, pooling and normalization share in the reference: extremes and error bounds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..tensors.dtypes import Array, DType
from ..tensors.tensor import Spec
from .codes import rounded
from .declaration import Accuracy, Function, Inputs, Job, operator
from .kernel.launches import Launch
from .kernel.numerics import compute_type


class Estimate(NamedTuple):
    """A float64 result, and the error allowed around it for an accumulator's unit roundoff."""

    value: Array
    radius: Callable[[float], Array]


def estimated(
    types: tuple[DType, ...],
    rule: Callable[..., Spec],
    kernel: Callable[..., Sequence[Launch]],
    reason: str,
    **traits: Any,
) -> Callable[[Function], Function]:
    """Declare a function from tensors to an `Estimate`, which is both reference and tolerance."""

    def reference(job: Job, inputs: Inputs) -> Array:
        return rounded(job.call_declared(inputs).value, job.out)

    def envelope(job: Job, inputs: Inputs, roundoff: float) -> tuple[Array, Array]:
        value, radius = job.call_declared(inputs)
        underflow = 2 * compute_type(job.out.dtype).tiny
        return np.asarray(value), np.broadcast_to(radius(roundoff) + underflow, job.out.shape)

    return operator(
        types, rule, kernel, reference, accuracy=Accuracy(reason, envelope=envelope), **traits
    )


def gamma(roundings: int, roundoff: float) -> float:
    """The relative error that so many roundings can build up; infinite if it has no bound."""
    share = roundings * roundoff
    return share / (1 - share) if share < 1 else math.inf


def lowest(dtype: DType) -> float:
    return -math.inf if dtype.is_float else dtype.min


def highest(dtype: DType) -> float:
    return math.inf if dtype.is_float else dtype.max


def extreme(
    pick: Callable[..., Array], values: Array, axes: tuple[int, ...], start: float
) -> Array:
    """`np.min` or `np.max` over axes, with -0 below +0. NaN propagates."""
    result = np.asarray(pick(values, axes, initial=start))
    if values.dtype.kind != "f":
        return result
    signs = pick(np.copysign(1, values), axes, initial=start, where=values == 0)
    return np.where(result == 0, np.copysign(0, signs), result)
