"""What all bounds have in common."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from typing import Any

import numpy as np

from ....ops import Job
from ....ops.accuracy import Rounder
from ....ops.declaration import Inputs
from ....ops.generic import Value, absolute, maximum, minimum, rounded, where
from ....ops.pieces import aligned
from ....tensors.dtypes import FLOAT32, FLOAT64, Array, DType
from ....tensors.tensor import Tensor
from ...compare.tolerance import Tolerance
from ..engines import Engine
from ..estimates import Coordinates, Estimate, Formula, shares

_FEW_ROUNDOFFS = 8 * FLOAT32.roundoff
_CLOSE_TERMS = 1 << 20  # looked at in one go


@dataclass(frozen=True, eq=False, repr=False)
class Bound:
    """The bound of a whole `job`. Its methods take that job, or a piece of it, with its inputs.

    `variant` names a known way of computing the operator that moves the bound's centre.
    """

    job: Job
    tolerance: Tolerance
    variant: str = ""
    reach: float = math.inf  # how far the variant can move the centre, in radii
    elsewhere: "Bound | None" = None  # what the rows follow that do not follow the variant
    rounds: tuple[str, ...] = ()  # the intermediates that the variant rounds to the `narrow` type

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        """A bound that is quick to work out, and holds for ordinary data."""
        raise NotImplementedError

    def formula_for(self, job: Job, inputs: Inputs, engine: Engine, actual: Tensor) -> Formula:
        """The formula, in which each row takes the nearer of two ways if there are two."""
        formula = self.formula(job, inputs, engine)
        if not self.elsewhere:
            return formula
        ways = formula.function, self.elsewhere.formula(job, inputs, engine).function
        row = job.op.roles.reduced_axes(job) if job.op.roles.reduced_axes else ()
        own, other = (
            shares(actual.values(), Formula(way, formula.operands).evaluate(), actual.dtype)
            for way in ways
        )
        follows = own.max(row, keepdims=True) < other.max(row, keepdims=True)

        def either(follows: Value, **operands: Value) -> Estimate:
            ours, theirs = (way(**operands) for way in ways)
            centre = where(follows > 0, ours.centre, theirs.centre)
            return Estimate(centre, theirs.noise, where(follows > 0, ours.drift, theirs.drift))

        return Formula(either, {**formula.operands, "follows": np.asarray(follows, np.float64)})

    def that_round(self, *ways: tuple[str, ...]) -> Iterator["Bound"]:
        """A variant for each set of intermediates."""
        if self.narrow:
            for rounds in ways:
                name = f"the {' and the '.join(rounds)} rounded to {self.narrow}"
                yield replace(self, variant=name, rounds=rounds)

    def in_tails(self, variant: "Bound") -> "Bound":
        """A vector loop may work in float32, and leave its tail to scalar code that rounds more."""
        name = f"{variant.variant} in places, as in the tails of vector loops"
        return replace(variant, variant=name, elsewhere=self)

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        """Operands of the formula for these elements, from a look at each of their terms.

        They never give a smaller radius than the quick ones, so only what fails those needs them.
        """
        return {}

    def batches(self, job: Job, at: Coordinates) -> list[Array]:
        """Positions in `at`, in groups that are small enough for one closer look."""
        numbers = self.sum_numbers(job, at) // max(1, _CLOSE_TERMS // max(self.terms, 1))
        order = numbers.argsort(kind="stable")
        return np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if order.size else []

    def sum_numbers(self, job: Job, at: Coordinates) -> Array:
        """Counting from 0, with one number for the elements that share their terms."""
        return np.arange(len(at[0]))

    def typical(self, job: Job, inputs: Inputs, at: Coordinates) -> float:
        """The size of these results if they did not cancel."""
        return 0.0

    def variants(self) -> Iterator["Bound"]:
        """The other ways in which right kernels compute this."""
        yield from ()

    def for_inputs(self, inputs: Inputs) -> "Bound":
        """The bound, once it knows what it must of the whole inputs."""
        return self

    @property
    def accuracy(self) -> Any:
        return self.job.accuracy

    @cached_property
    def text(self) -> str:
        return f"{self.accuracy.reason}, for work in {self.accumulator}"

    @cached_property
    def terms(self) -> int:
        """How many are combined into one result."""
        axes = self.job.op.roles.reduced_axes
        return math.prod(self.job.inputs[0].shape[axis] for axis in axes(self.job)) if axes else 1

    @cached_property
    def accumulator(self) -> DType:
        return self.tolerance.accumulator or (FLOAT64 if self.job.out.dtype is FLOAT64 else FLOAT32)

    @cached_property
    def roundoff(self) -> float:
        """Beside a float64 accumulator the centre errs too, and perhaps the other way."""
        return self.accumulator.roundoff * (2 if self.accumulator is FLOAT64 else 1)

    @property
    def narrow(self) -> DType | None:
        """The operands' type, if it is one to which kernels round intermediates."""
        dtype = self.job.inputs[0].dtype
        return dtype if dtype.is_float and dtype.size == 2 and dtype is self.job.out.dtype else None


def operand(job: Job, inputs: Inputs, name: str | None, absent: float) -> Tensor | float:
    """One of the inputs, shaped to broadcast against the output."""
    if (slot := job.slot(name)) is None:
        return absent
    return Tensor(aligned(job, slot, inputs[slot].data), inputs[slot].dtype)


@dataclass(eq=False, repr=False)
class _Corner:
    """A `Rounder` that pushes each inexact intermediate to one end of its error."""

    dtype: DType
    signs: tuple[int, ...]
    count: int = 0

    def __call__(self, value: Value) -> Value:
        return rounded(value, self.dtype)

    def inexact(self, value: Value, error: Value | None = None) -> Value:
        error = _FEW_ROUNDOFFS * absolute(value) if error is None else error
        sign = self.signs[self.count % len(self.signs)]
        self.count += 1
        return self(value + sign * where(error < math.inf, error, 0.0))  # infinities stay so


def stepwise(steps: Callable[[Rounder], Value], dtype: DType) -> tuple[Value, Value]:
    """The middle of the results of steps with rounded intermediates, and half their spread.

    The spread is nothing except where an intermediate lies so near a tie that it may round either
    way. Beyond three such intermediates, they share their directions.
    """
    results = [steps(first := _Corner(dtype, (-1,)))]
    _, *others = product((-1, 1), repeat=min(first.count, 3))
    results += [steps(_Corner(dtype, signs)) for signs in others]
    low, high = reduce(minimum, results), reduce(maximum, results)
    return (low + high) * 0.5, (high - low) * 0.5
