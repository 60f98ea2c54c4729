"""An output of another shape: under which parameters would it be right?"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product

from ...ops import Job
from ...tensors.errors import TensoropError
from ...tensors.tensor import Shape, Tensor
from ..compare.results import Finding, Settings
from ..validate.expectation import Expectation
from ..wording import value_text
from .options import passes_under

_VERDICTS = 8  # of the settings that give the shape, so many are tried on the values
_STRIDES, _PADDINGS = (1, 2, 3, 4), (0, 1, 2, 3)


def other_shape(expectation: Expectation, actual: Tensor) -> list[Finding]:
    job = expectation.job
    fitting = (s for s in (*_flags(job), *_windows(job)) if _shape_under(job, s) == actual.shape)
    for settings in islice(fitting, _VERDICTS):
        if passes_under(expectation, actual, settings):
            words = " and ".join(f"{name}={value_text(value)}" for name, value in settings.items())
            return [Finding("parameter", f"It is the right result for {words}.").under(settings)]
    return []


def _shape_under(job: Job, settings: Settings) -> Shape | None:
    with suppress(TensoropError):
        return job.rebind(settings).out.shape
    return None


def _flags(job: Job) -> list[Settings]:
    return [{name: not value} for name, value in job.params.items() if isinstance(value, bool)]


def _windows(job: Job) -> list[Settings]:
    """The usual strides and paddings, the fewest changes first."""
    if not (window := job.op.roles.window):
        return []

    def per_axis(numbers: Shape) -> Iterator[Shape]:
        if window.axes > 2:  # too many ways to mix them
            return ((number,) * window.axes for number in numbers)
        return product(numbers, repeat=window.axes)

    params = job.params
    strides = [params.stride, params.get("kernel", params.stride), *per_axis(_STRIDES)]
    pads = [params[window.padding], *(side + side for side in per_axis(_PADDINGS)), "same"]
    changes = (
        {n: value for n, value in (("stride", stride), (window.padding, pad)) if value != params[n]}
        for stride, pad in dict.fromkeys(product(strides, pads))
    )
    return sorted(changes, key=len)
