"""The two ways in which most mistakes alter a job: other parameters, or other operands."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ...ops import Job
from ...ops.declaration import Inputs
from ...tensors.dtypes import Array
from ...tensors.errors import TensoropError
from ...tensors.rounding import encode
from ...tensors.tensor import Tensor
from ..compare.results import Settings
from ..validate.variants import Setup, Variant

Change = Callable[[Tensor], Tensor]


def with_parameters(job: Job, kind: str, name: str, settings: Settings) -> Iterator[Variant]:
    """Nothing, unless the settings change the job and leave its output's type and shape."""

    def setup(job: Job, inputs: Inputs) -> Setup:
        return replace(job, params=other.params, scheme=other.scheme), inputs

    try:
        other = job.rebind(settings)
    except TensoropError:
        return
    if other.out == job.out and other.params != job.params:
        yield Variant(kind, name, settings, setup)


def with_operands(kind: str, name: str, change: Change, *operands: str) -> Variant:
    def setup(job: Job, inputs: Inputs) -> Setup:
        altered = [
            change(x) if n in operands else x for n, x in zip(job.names, inputs, strict=True)
        ]
        return replace(job, inputs=tuple(x.spec for x in altered)), altered

    return Variant(kind, name, setup=setup)


def on_data(change: Callable[[Array], Array]) -> Change:
    """A change to the stored elements."""
    return lambda x: replace(x, data=change(x.data))


def on_values(change: Callable[[Array], Array]) -> Change:
    """A change to the numbers, which are then rounded to the operand's type."""
    return lambda x: replace(x, data=encode(np.asarray(change(x.values())), x.dtype))
