"""Other ways of computing an operator, right or wrong, as wrappers around the reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...backends import execute, open_backend
from ...ops import Job
from ...ops.declaration import Inputs
from ...ops.reference import products
from ...ops.reference.terms import Terms
from ...tensors.dtypes import Array
from ...tensors.tensor import Spec, Tensor
from ..compare.precision import Narrowing
from ..compare.results import Settings

Setup = tuple[Job, Inputs]


@dataclass(frozen=True, repr=False)
class Variant:
    """It alters the job, its inputs or its `Terms`, or replaces `accumulate` or `finish`.

    `name` can begin a sentence. `settings` would make validation accept the result.
    """

    kind: str
    name: str
    settings: Settings | None = None
    setup: Callable[[Job, Inputs], Setup] = lambda job, inputs: (job, inputs)
    terms: Callable[[Terms], Terms] = lambda terms: terms
    accumulate: Callable[[Terms, Spec], Array] = products.accumulate
    finish: Callable[[Job, Array], Array] = products.finish

    def output(self, job: Job, inputs: Inputs) -> Tensor:
        """What a kernel that computes this way gives. On some inputs that is the right result."""
        altered, inputs = self.setup(job, inputs)
        data = execute(self.wrapped(altered), inputs, open_backend("reference")).data
        narrow = data.astype(job.out.dtype.storage, copy=False)  # the setup may have widened it
        return Tensor(narrow, job.out.dtype, job.out.quant)

    def wrapped(self, job: Job) -> Job:
        """The job with this way of summing products in its reference."""
        return replace(job, op=replace(job.op, reference=self._product)) if job.op.terms else job

    def _product(self, job: Job, inputs: Inputs) -> Array:
        assert job.op.terms
        terms = self.terms(job.op.terms(job, inputs))
        return products.evaluate(job, terms, self.accumulate, self.finish)


REFERENCE = Variant("none", "the reference")


def with_input(job: Job, inputs: Inputs, slot: int, x: Tensor) -> Setup:
    altered = [*inputs[:slot], x, *inputs[slot + 1 :]]
    return replace(job, inputs=tuple(x.spec for x in altered)), altered


def narrowed(narrowing: Narrowing, job: Job, inputs: Inputs) -> Setup:
    """Both factors cut to a narrower format; the bias is left alone, as hardware leaves it."""
    return job, [*map(narrowing.tensor, inputs[:2]), *inputs[2:]]
