"""What may have happened to a sum of products on its way out."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ...ops.clamping import Limits
from ...ops.reference import products
from ...ops.reference.terms import Terms
from ...tensors.dtypes import Array
from ...tensors.tensor import Spec
from ..validate.variants import Variant
from .failure import TILES, Failure
from .reruns import Hypothesis, varying


def accumulators(failure: Failure) -> Iterator[Hypothesis]:
    def summing(kind: str, name: str, accumulate: Callable[..., Array], *given: Any) -> Hypothesis:
        return varying(failure, Variant(kind, name, accumulate=partial(accumulate, *given)))

    job = failure.job
    if not job.op.terms:
        return
    if failure.is_integer:
        for width in range(16, 29):
            for verb, narrow in (("wraps", _wrapping), ("saturates", _saturating)):
                name = f"an accumulator of {width} bits that {verb}"
                yield summing("overflow", name, narrow, 2.0 ** (width - 1))
        if both := math.prod(x.quant.zero_point[0] if x.quant else 0 for x in job.inputs[:2]):
            for verb, times in (("leaving out", -1), ("subtracting", -2)):
                name = f"{verb} K times the product of the zero points"
                yield summing("zero_point", name, _adding, times * failure.taps * both)
    elif job.limits:
        for channels, is_bias_first in product(TILES[1:], (True, False)):
            name = f"applying the activation after each {channels} input channels"
            yield summing("activation", name, _clamping, job.limits, channels, is_bias_first)


def _wrapping(half: float, terms: Terms, out: Spec) -> Array:
    return (products.accumulate(terms, out) + half) % (2 * half) - half


def _saturating(half: float, terms: Terms, out: Spec) -> Array:
    return products.accumulate(terms, out).clip(-half, half - 1)


def _adding(constant: int, terms: Terms, out: Spec) -> Array:
    return products.accumulate(terms, out) + constant


def _clamping(limits: Limits, channels: int, is_bias_first: bool, terms: Terms, out: Spec) -> Array:
    run, sums = channels * terms.taps // terms.x.shape[1], np.empty(terms.shape)
    for box, weights, x, bias in terms.blocks():
        total = bias * is_bias_first
        for start in range(0, terms.taps, run):
            total = total.clip(*limits) if start else total
            total = total + weights[:, :, start : start + run] @ x[:, start : start + run]
        sums[box] = (total + bias * (not is_bias_first)).reshape(sums[box].shape)
    return sums
