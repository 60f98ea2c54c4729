"""The simplest subjects: one of our backends, and an output in hand."""

from dataclasses import replace
from typing import NamedTuple

from ..backends import check_choice, choose, execute, flushes_subnormals, open_backend
from ..checks.validate.expectation import Expectation
from ..tensors.subnormals import Flushed
from ..tensors.tensor import Tensor
from .case import Case


class OurBackend(NamedTuple):
    name: str = "numba"
    device: str | None = None
    threads: int | None = None

    @property
    def is_ours(self) -> bool:
        return True

    def start(self) -> None:
        """Refuse a backend that no case could use, once and before any work."""
        check_choice(self.name, self.device, self.threads)
        if self.name != "auto":
            open_backend(self.name, self.device, self.threads)

    @property
    def is_flushing(self) -> bool:
        if self.name == "auto":
            return False
        return flushes_subnormals(open_backend(self.name, self.device, self.threads))

    def output(self, case: Case, expectation: Expectation) -> Tensor:
        job, inputs = case.job, list(case.inputs)
        backend = choose(job, self.name, self.device, self.threads)
        if case.in_place:
            slot = job.inputs.index(job.out)
            inputs[slot] = replace(inputs[slot], data=inputs[slot].dense().copy())
            out = execute(job, inputs, backend, inputs[slot].data)
        else:
            out = execute(job, inputs, backend, expectation.wrong_values())
        return Flushed(out.data, out.dtype, out.quant) if flushes_subnormals(backend) else out


class Given:
    is_ours = False

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def output(self, case: Case, expectation: Expectation) -> Tensor:
        return self.tensor
