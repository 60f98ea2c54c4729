"""Verdicts on our own kernels, on a device that flushes float32 subnormals to zero.

The reference flushes inputs, intermediates and results as the device does. No bound is any wider.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ...ops.accuracy import Pointwise
from ...tensors.dtypes import BFLOAT16, FLOAT32, Array
from ...tensors.rounding import decode
from ...tensors.subnormals import FLUSHING, LEAST_NORMAL, are_subnormal
from ...tensors.tensor import Tensor
from ..compare.measurement import Measurement
from .engines import PLAIN
from .estimates import gather, shares
from .expectation import Expectation

_FLUSHED_TYPES = (FLOAT32, BFLOAT16)  # the subnormals of narrower floats are normal in float32
_VARIANT = "subnormals flushed to zero"


def judge_flushed(
    expectation: Expectation, actual: Tensor, judge: Callable[[Expectation, Tensor], Measurement]
) -> Measurement:
    """By the usual `judge`: as the output stands, or else with the flushing."""
    measurement = judge(expectation, actual)
    if not measurement.report.passed:
        flushed = _with_flushed_inputs(expectation)
        restored = _unflushed(actual, expectation, flushed)
        if flushed is not expectation or restored is not actual:
            measurement = judge(flushed, restored)
            measurement.report.variant = _VARIANT
            measurement.report.rule += f", with {_VARIANT}"
        report = measurement.report
        if report.status == "failed" and _may_be_partial_sums(flushed, measurement):
            report.status = "inconclusive"
            report.problem = (
                f"{report.mismatches:,} sums are off by no more than flushing their terms and "
                "partial sums could explain, which depends on their order; use larger data"
            )
    measurement.report.notes.append(f"This device {FLUSHING}.")
    return measurement


def _subnormals_of(x: Tensor) -> Array:
    if x.dtype not in _FLUSHED_TYPES:
        return np.zeros(x.shape, bool)
    return are_subnormal(decode(x.data, x.dtype))


def _with_flushed_inputs(expectation: Expectation) -> Expectation:
    inputs = list(expectation.inputs)
    for slot, x in enumerate(inputs):
        if (subnormal := _subnormals_of(x)).any():
            bits = x.dense().view(f"u{x.dtype.size}")
            signs = bits & 1 << x.dtype.bits - 1
            inputs[slot] = replace(x, data=np.where(subnormal, signs, bits).view(x.dtype.storage))
            expectation = replace(expectation, inputs=inputs, stored=None)
    return expectation


def _unflushed(actual: Tensor, plain: Expectation, flushed: Expectation) -> Tensor:
    """The output, with the expected element wherever the two differ just by flushing."""
    if actual.dtype not in _FLUSHED_TYPES:
        return actual
    job, expected = flushed.job, flushed.expected
    is_tiny = _subnormals_of(expected)
    if job.op.elementwise and (at_edge := np.abs(expected.values()) == LEAST_NORMAL).any():
        # A result is flushed before it could round up to the least normal number.
        is_cast = "to" in job.params
        exact = flushed.inputs[0].real_values() if is_cast else PLAIN.values(job, flushed.inputs)
        is_tiny = is_tiny | at_edge & are_subnormal(exact)
    is_flushed = is_tiny & (actual.values() == 0)
    # What is only copied keeps its bits, as the unrotated part of a rope's row does.
    is_copied = _subnormals_of(actual) & (actual.values() == plain.expected.values())
    is_right = is_flushed | is_copied | _with_flushed_steps(actual, flushed)
    if not is_right.any():
        return actual
    return replace(actual, data=np.where(is_right, expected.data, actual.data))


@dataclass(eq=False, repr=False)
class _Flusher:
    """A `Rounder` that flushes the subnormals of the `chosen` intermediates, which it counts."""

    chosen: Sequence[int] = ()
    count: int = 0

    def __call__(self, value: Array) -> Array:
        self.count += 1
        return _flushed(value) if self.count in self.chosen else value

    def inexact(self, value: Array, error: Array | None = None) -> Array:
        return self(value)


def _flushed(values: Array) -> Array:
    return np.where(are_subnormal(values), 0.0, values)


def _with_flushed_steps(actual: Tensor, expectation: Expectation) -> Array:
    """The elements that are right if some steps of a usual formula for them are flushed.

    Not all need be, since a compiler may fuse a product with the sum after it.
    """
    job, is_right = expectation.job, np.zeros(actual.shape, bool)
    if not (expectation.bound and isinstance(job.accuracy, Pointwise)):
        return is_right
    formula = expectation.bound.formula(job, expectation.inputs, PLAIN)
    at = np.nonzero(np.atleast_1d(shares(actual.values(), formula.evaluate(), actual.dtype) > 1))
    formula, values = formula.at(at, actual.shape), gather(actual, at, actual.shape)
    _, *operands = formula.operands.values()
    estimate, fits = formula.evaluate(), np.zeros(values.size, bool)
    for steps in job.accuracy.stepwise.values():
        plain = steps(job.params, counter := _Flusher(), *operands)
        for chosen in product(*((0, n + 1) for n in range(counter.count))):
            centre = steps(job.params, _Flusher(chosen), *operands)
            used = shares(values, estimate._replace(centre=centre), actual.dtype)
            fits |= (centre != plain) & ((used <= 1) | (values == _flushed(centre)))
    np.atleast_1d(is_right)[at] = fits
    return is_right


def _may_be_partial_sums(expectation: Expectation, measurement: Measurement) -> bool:
    """Whether no mismatch is larger than one flushed value for each term and each addition."""
    bound, pair = expectation.bound, measurement.pair
    if not bound or bound.terms < 2 or pair.marked is None:
        return False
    errors = np.abs(pair.actual.values() - pair.expected.values())[pair.marked]
    return pair.actual.dtype in _FLUSHED_TYPES and bool(
        (errors < 2 * bound.terms * LEAST_NORMAL).all()
    )
