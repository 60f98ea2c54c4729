"""Holding a finding's settings to their promise: that the output passes under them."""

from dataclasses import replace

from ...tensors.errors import TensoropError
from ...tensors.tensor import Tensor
from ..compare.results import Settings
from ..compare.tolerance import OPTIONS, Tolerance
from ..validate.expectation import Expectation
from ..validate.verdict import passes


def passes_under(expectation: Expectation, actual: Tensor, settings: Settings) -> bool:
    rule = {name: value for name, value in settings.items() if name in OPTIONS}
    params = {name: value for name, value in settings.items() if name not in OPTIONS}
    try:
        tolerance = Tolerance.parse(expectation.tolerance.to_json() | rule)
        other = replace(expectation, tolerance=tolerance)
        if params:
            other = replace(other, job=expectation.job.rebind(params), stored=None)
        out = other.job.out
        return (out.dtype, out.shape) == (actual.dtype, actual.shape) and passes(other, actual)
    except TensoropError:
        return False
