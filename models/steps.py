"""What a node does, as one of our operators or a few, and the results that right kernels give."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..checks.compare.tolerance import Tolerance
from ..checks.validate.engines import PLAIN
from ..checks.validate.expectation import Expectation
from ..ops import Job, find_operator
from ..ops.scaling import scales_as_operands
from ..tensors.dtypes import FLOAT32, FLOAT64, Array, DType
from ..tensors.errors import TensoropError
from ..tensors.quant import Quant
from ..tensors.rounding import encode, ulp
from ..tensors.tensor import Shape, Spec, Tensor, as_tensor

RUNS = 3  # that stray, which is to err as far as right kernels may
_LARGEST = 1 << 30  # elements; a few bytes of a model can ask for any number
# In steps. A kernel that is fused with its quantization does float32 arithmetic on whole codes.
_FUSED_CODES = 4 * 256 * FLOAT32.roundoff


@dataclass(frozen=True, eq=False)
class Step:
    """A job that is yet to run. Its result is read in `shape`."""

    job: Job
    inputs: Sequence["Operand"]
    shape: Shape
    has_profile: bool  # runtimes differ in its integer arithmetic

    @property
    def dtype(self) -> DType:
        return self.job.out.dtype

    @property
    def spec(self) -> Spec:
        return self.job.out._replace(shape=self.shape)

    @property
    def tensors(self) -> list[Tensor] | None:
        """The inputs, unless other steps must make them first."""
        tensors = [x for x in self.inputs if isinstance(x, Tensor)]
        return tensors if len(tensors) == len(self.inputs) else None

    def reshaped(self, shape: Shape) -> "Step":
        return replace(self, shape=np.broadcast_to(0, self.shape).reshape(shape).shape)

    def under(self, profile: str) -> Job:
        """With a profile that has no scheme for it, the job keeps the default arithmetic."""
        if self.has_profile:
            with suppress(TensoropError):
                return self.job.rebind({"profile": profile})
        return self.job


Operand = Tensor | Step


def steps(
    op: str, *inputs: Operand | None, quant: Quant | None = None, **params: Any
) -> list[Step]:
    """One for each output. `quant` is the output's. A tensor or an array may give a parameter."""
    for name, value in params.items():
        if isinstance(value, Tensor | np.ndarray):
            params[name] = as_tensor(value).values().tolist()
    operator, made = find_operator(op), []
    named = operator.name_operands(inputs, {})
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    operands, settled = scales_as_operands(operator, tensors, params)
    named = operator.name_operands((), named | dict(operands))
    for job in operator.bind_outputs({name: x.spec for name, x in named.items()}, settled, quant):
        check_size(job.out.size)
        rounds = job.params.get("rounding") or job.limits or not job.accuracy.is_exact
        has_profile = bool(job.out.quant and rounds) and "rounding" not in params
        made.append(Step(job, list(named.values()), job.out.shape, has_profile))
    return made


def step(op: str, *inputs: Operand | None, **params: Any) -> Step:
    return steps(op, *inputs, **params)[0]


def is_narrow(dtype: DType) -> bool:
    return dtype.is_float and dtype.size == 2


def has_fractions(x: Tensor) -> bool:
    return not ((values := x.values()) == np.rint(values)).all()


def computes(job: Job) -> bool:
    """Whether it does more than move or pick elements."""
    return job.op.elementwise or not job.accuracy.is_exact


def check_size(elements: float) -> None:
    if not elements <= _LARGEST:
        raise TensoropError(f"its output has {elements:,} elements, and the limit is 2^30")


def profiled(x: Operand) -> list[Step]:
    """The steps whose arithmetic a profile decides."""
    if isinstance(x, Tensor):
        return []
    earlier = [found for operand in x.inputs for found in profiled(operand)]
    return [*earlier, x] if x.has_profile else earlier


@np.errstate(all="ignore")
def result(x: Operand, profile: str) -> Tensor:
    """The reference's result, but for the last bit of a rare sum of products."""
    if isinstance(x, Tensor):
        return x
    job, inputs = x.under(profile), [result(operand, profile) for operand in x.inputs]
    # Summing exactly takes several times as long.
    if job.op.terms and all(spec.dtype.is_float for spec in (*job.inputs, job.out)):
        data = encode(PLAIN.values(job, inputs), job.out.dtype)
        return Tensor(data.reshape(x.shape), x.dtype)
    return PLAIN.output(job, inputs).reshaped(x.shape)


@np.errstate(all="ignore")
def strayed(x: Operand, profile: str, tolerance: Tolerance, seed: int, run: int) -> Tensor:
    """The result if each element of each step errs by as much as a right kernel's may.

    The seed and the run pick each element's direction.
    """
    if isinstance(x, Tensor):
        return x
    inputs = [strayed(operand, profile, tolerance, seed + 1, run) for operand in x.inputs]
    directions = random_signs(seed, run, x.job.out.shape)
    if x.job.op.name == "quantize" and inputs[0].dtype is FLOAT32 and (quant := x.job.out.quant):
        moved = inputs[0].values() + directions * quant.scales(directions.ndim) * _FUSED_CODES
        inputs[0] = Tensor(encode(moved, FLOAT32), FLOAT32)
    if not (x.dtype.is_float and (room := _room(x.job, inputs, tolerance))):
        return result(replace(x, inputs=inputs), profile)
    centre, radius = room
    moved = np.clip(centre + directions * np.nan_to_num(radius), x.dtype.min, x.dtype.max)
    data = encode(np.where(np.abs(centre) <= x.dtype.max, moved, centre), x.dtype)
    return Tensor(x.job.clamped(data).reshape(x.shape), x.dtype)


@np.errstate(all="ignore")
def element_limits(x: Step, unrounded: Sequence[int], tolerance: Tolerance) -> Array | None:
    """How far each result of an elementwise step may be off if these inputs are a step off."""
    job, inputs = x.job, x.tensors
    if inputs is None or not _is_real_function(job):
        return None
    centre, radius = _room(job, inputs, tolerance) or (_exact(job, inputs), 0.0)
    limits = ulp(centre, x.dtype) + np.nan_to_num(radius)
    for slot in unrounded:
        values, moves = inputs[slot].values(), []
        for sign in (-1, 1):
            moved = Tensor(np.asarray(values + sign * ulp(values, inputs[slot].dtype)), FLOAT64)
            moves.append(_exact(job, [*inputs[:slot], moved, *inputs[slot + 1 :]]) - centre)
        limits = limits + np.nan_to_num(np.fmax(*np.abs(moves)))
    return np.asarray(limits).reshape(x.shape)


def random_signs(seed: int, run: int, shape: Shape) -> Array:
    """Runs 0 and 1 are opposite, so one of them crosses any boundary that a right kernel can.

    Where their errors happen to cancel, those of run 2 seldom do.
    """
    bits = np.random.default_rng([seed, run // 2]).integers(2, size=shape, dtype=np.int8)
    return np.asarray(2 * (bits ^ run % 2) - 1)


def _room(job: Job, inputs: Sequence[Tensor], tolerance: Tolerance) -> tuple[Array, Array] | None:
    """The unrounded result of a float job that rounds, and how far from it a right one may lie."""
    roundoff = job.out.dtype.roundoff
    if bound := Expectation(job, inputs, tolerance).bound:
        estimate = bound.formula(job, inputs, PLAIN).evaluate()
        return estimate.centre, estimate.radius + roundoff * np.abs(estimate.centre)
    if not (_is_real_function(job) and all(x.dtype.is_float for x in inputs)):
        return None
    # A kernel that is fused with the next one skips this rounding.
    exact = _exact(job, inputs)
    rounded = Tensor(encode(exact, job.out.dtype), job.out.dtype).values()
    is_rounded = (rounded != exact) | (job.out.dtype is FLOAT64)
    return exact, is_rounded * roundoff * np.abs(exact)


def _is_real_function(job: Job) -> bool:
    """Whether it is elementwise, and does not convert to or from codes."""
    return job.op.elementwise and ("to" not in job.params or job.op.name == "cast")


def _exact(job: Job, inputs: Sequence[Tensor]) -> Array:
    return inputs[0].values() if job.op.name == "cast" else PLAIN.values(job, inputs)
