"""Which constant differs? Each real parameter is fitted, and a factor or offset on each operand."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...ops.accuracy import Normalized
from ...tensors.dtypes import Array
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant
from ..validate.variants import with_input
from .alterations import on_values, with_operands
from .failure import Failure
from .reruns import Hypothesis, running, varying
from .substitutes import other_job

Maker = Callable[[float], Hypothesis | None]
_OUTPUTS = 2048  # on which a constant is fitted
_LARGEST = 1 << 17  # operand of a job that cannot be cut, for which that is worth the time
_STEPS = 8
_DECADES = tuple(10.0**power for power in range(-12, 3))


def constants(failure: Failure) -> Iterator[Hypothesis]:
    job = failure.job
    piece = failure.piece(_OUTPUTS, _LARGEST).job
    if max(spec.size for spec in (*piece.inputs, piece.out)) > 2 * _LARGEST:
        return
    for name, parameter in job.op.own_parameters.items():
        if parameter.syntax.metavar == "X" and (value := job.params[name]) is not None:
            others = _DECADES if name == "epsilon" else (value / 2, 2 * value + 0.25, -value)
            starts = (0, *others)
            # Any factor on a few rows is some epsilon, so only a round one is believed.
            digits = 1 if isinstance(job.accuracy, Normalized) else 7
            yield from _fitted(failure, partial(_parameter, failure, name), value, starts, digits)
    for slot, x in enumerate(failure.inputs):
        is_factor = job.names[slot] in (job.op.roles.factors or ())
        if x.dtype.is_float and not x.quant:
            yield from _fitted(failure, partial(_operand, failure, slot, False), 0, (1,))
        elif type(x.quant) is Quant and x.quant.axis is None and x.quant.fractional_bits is None:
            zero = x.quant.zero_point[0]
            yield from _fitted(failure, partial(_zero_point, failure, slot), zero, (zero + 16,))
        # A factor on the whole result is no fault of one operand.
        may_scale = (x.dtype.is_float or job.names[slot] == job.op.roles.bias) and not is_factor
        if may_scale and not _is_proportional(failure, slot):
            yield from _fitted(failure, partial(_operand, failure, slot, True), 1, (2, -1))


def _parameter(failure: Failure, name: str, value: float) -> Hypothesis | None:
    words = f"using {name}={value:.7g} in place of {failure.job.params[name]:.7g}"
    return next(other_job(failure, "parameter", words, {name: value}), None)


def _operand(failure: Failure, slot: int, is_factor: bool, value: float) -> Hypothesis:
    name = failure.job.names[slot]
    if is_factor:
        words, change = f"multiplying {name} by {value:.7g}", partial(np.multiply, float(value))
    else:
        words, change = f"adding {value:.7g} to {name}", partial(np.add, value)
    return varying(failure, with_operands("operand", words, on_values(change), name))


def _zero_point(failure: Failure, slot: int, value: float) -> Hypothesis | None:
    x, zero = failure.inputs[slot], round(value)
    if not x.quant or abs(zero) > 2**16:
        return None
    words = f"a zero point of {zero} for {failure.job.names[slot]}, not {x.quant.zero_point[0]},"
    altered = replace(x, quant=replace(x.quant, zero_point=(zero,)))
    return running("zero_point", words, *with_input(failure.job, failure.inputs, slot, altered))


def _is_proportional(failure: Failure, slot: int) -> bool:
    once, twice = (_operand(failure, slot, True, factor) for factor in (1, 2))
    piece = once.trial(failure)
    return bool(np.allclose(2 * once.compute(piece).values(), twice.compute(piece).values()))


def _fitted(
    failure: Failure, make: Maker, right: float, starts: Sequence[float], digits: int = 7
) -> Iterator[Hypothesis]:
    """By least squares with secant steps, then rounded to the fewest digits that fit as well."""
    tried: dict[float, tuple[float, Array]] = {}

    def cost(value: float) -> float:
        if value not in tried and (hypothesis := make(value)):
            try:
                part, values = hypothesis.results(failure, hypothesis.trial(failure, _OUTPUTS))
            except TensoropError:
                return np.inf
            residuals = np.nan_to_num(part.actual - values, posinf=1e30, neginf=-1e30)
            tried[value] = float(residuals @ residuals), residuals
        return tried[value][0] if value in tried else np.inf

    for value in (right, *starts):
        cost(value)
    for step in range(_STEPS if len(tried) > 1 else 0):
        best, *others = sorted(tried, key=cost)
        slopes = ((tried[n][1] - tried[best][1]) / (n - best) for n in others)
        if (slope := next((slope for slope in slopes if slope.any()), None)) is None:
            break
        value = float(best - (slope @ tried[best][1]) / (slope @ slope))
        if not np.isfinite(value) or value in tried or (cost(value) > cost(right) / 2 and step > 1):
            break
    if not tried or cost(best := min(tried, key=cost)) * 16 >= cost(right):
        return
    floor = 1.3 * cost(best) + 1e-12 * cost(right)
    for value in (0, *(float(f"{best:.{count}g}") for count in range(1, digits + 1))):
        if cost(value) <= floor and (hypothesis := make(value)):
            yield hypothesis._replace(is_fitted=True)
            return
