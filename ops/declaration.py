"""An operator's one declaration, and a job: the operator bound to types, shapes and parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..tensors.dtypes import Array, DType
from ..tensors.errors import TensoropError, about
from ..tensors.quant import Quant
from ..tensors.tensor import Shape, Spec, Tensor, check_shape
from . import clamping
from .accuracy import EXACT, Accuracy, Codes
from .drafts import Sampler, one_shape
from .kernel.launches import Launch
from .kernel.views import argument
from .parameters import Parameter, Params, declared_parameter
from .profiles import ProfileName, settle_profile
from .profiles.scheme import Arithmetic, Layer, Scheme, half_away_limit
from .reference.terms import Terms
from .signature import Signature

Function = TypeVar("Function", bound=Callable[..., Any])
Inputs = Sequence[Tensor]
Operands = Mapping[str, Spec] | Sequence[Spec]  # by name, or the first few in order
Rule = Callable[..., Spec | dict[str, Spec]]

OUT = "out"  # the name of an operator's only output
SET_BY_PROFILES = ("rounding", "multiplier_dtype")  # unless they are given


class Sliding(NamedTuple):
    """A window that slides over so many spatial `axes`.

    `padding` names the parameter that holds the padding before each of them, then after each.
    In a sum of products they are the last of `Terms.tap_axes`.
    """

    padding: str
    axes: int
    transposed: bool = False  # each input is scattered over a window of the output


class Rows(NamedTuple):
    """The output's axis along which windows of `span` rows lie `stride` apart."""

    axis: int
    stride: int
    span: int


class Alignment(NamedTuple):
    """How the operands line up with the output, so that a job can be cut into pieces.

    `axes` has, for each axis of each operand, the output's axis that it runs along, or None.
    """

    axes: Sequence[Sequence[int | None]]
    whole: Sequence[int] = ()  # the output's axes that cannot be cut
    last: Sequence[int] = ()  # and those that are better not cut
    rows: Rows | None = None
    is_placed: bool = False  # a piece must know where it lies, by `Job.part_of`


class Roles(NamedTuple):
    """What an operator's operands and parameters mean, so that checks never guess from names."""

    factors: tuple[str, str] | None = None  # the data and the weights of a sum of products
    bias: str | None = None  # the operand that is added last
    weight: str | None = None  # the operand that multiplies a normalized value
    window: Sliding | None = None
    indices: str | None = None  # the output that points into the first operand, along `axis`
    reduced_axes: Callable[["Job"], Shape] | None = None  # of the first operand; none is negative
    alignment: Callable[["Job"], Alignment] | None = None  # or else only elementwise jobs are cut


@dataclass(frozen=True, eq=False, repr=False)
class Operator(Signature):
    """A declared function, with what its decorator adds.

    `rule(params, out_quant, *input_specs)` gives the output's spec or refuses the job, and fills
    in the parameters whose default depends on the inputs. `kernel(params, out, *input_views)`
    describes the work to the fast backends. `accuracy` holds for float outputs, and
    `quantized_accuracy` for quantized ones; all else is exact.

    An optional operand that a job lacks reaches the function, the rule and the kernel as None.
    For several outputs, the function and the rule each give a dict by name, and the kernel is
    told which one to write by a keyword `output`.
    """

    declared: Callable[..., Any]
    types: tuple[DType, ...]  # of the first operand
    rule: Rule
    reference: Callable[["Job", Inputs], Array]
    kernel: Callable[..., Sequence[Launch]] | None
    sampler: Sampler = one_shape  # draws valid operands and parameters, for tests and fuzzing
    roles: Roles = field(default_factory=Roles)
    quantized: bool = False  # and so it takes a `profile`
    clamps: bool = False  # takes a fused `activation` or `clamp`
    accuracy: Accuracy = EXACT
    quantized_accuracy: Accuracy = EXACT
    is_exact: Callable[[Params], bool] = lambda params: False  # overrides both accuracies
    elementwise: bool = False  # each output depends on the inputs at its own index alone
    check: Callable[["Job", Inputs], object] | None = None  # refuses bad values before a kernel
    terms: Callable[["Job", Inputs], Terms] | None = None  # for a sum of products

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The function's own, then those that a `Job` applies around it."""
        shared: dict[str, Any] = {}
        if self.clamps:
            shared |= {"activation": clamping.Activation, "clamp": clamping.Clamp}
        if self.quantized:
            shared["profile"] = ProfileName
        return self.own_parameters | {n: declared_parameter(n, shared[n], None) for n in shared}

    def bind_outputs(
        self, inputs: Operands, params: Mapping[str, Any], out_quant: Quant | None = None
    ) -> list["Job"]:
        """A job for each output, checked from headers alone.

        Nothing that passes here can fail on shapes or types.
        """
        if isinstance(inputs, Mapping):
            specs = self.name_operands((), inputs)
        else:
            specs = self.name_operands(inputs, {})
        names, operands = tuple(specs), tuple(specs.values())
        with about(self.name):
            self._check_inputs(specs)
            parsed = self._parse(params)
            result = self.rule(parsed, out_quant, *self.arguments(names, operands))
            outs = result if isinstance(result, dict) else {OUT: result}
            jobs = [Job(self, names, operands, Params(parsed), outs[name], name) for name in outs]
            if parsed.get("profile"):
                jobs = [_under_profile(job, _names_given(params)) for job in jobs]
            _check_outputs(jobs, out_quant)
        return jobs

    def bind(
        self, inputs: Operands, params: Mapping[str, Any], out_quant: Quant | None = None
    ) -> "Job":
        """The job of an operator that has one output."""
        return only_job(self.bind_outputs(inputs, params, out_quant))

    def _check_inputs(self, inputs: Mapping[str, Spec]) -> None:
        for position, (name, spec) in enumerate(inputs.items()):
            check_shape(spec.shape)
            if position == 0 and spec.dtype not in self.types:
                accepted = ", ".join(dtype.name for dtype in self.types)
                raise TensoropError(f"{name} is {spec.dtype}; the types are {accepted}")
            if spec.quant and not self.quantized:
                raise TensoropError(f"{name} is quantized, which this operator does not take")


@dataclass(frozen=True, eq=False)
class Job:
    """The work of making one of an operator's outputs."""

    op: Operator
    names: tuple[str, ...]  # of the operands that are present, in the declared order
    inputs: tuple[Spec, ...]
    params: Params
    out: Spec
    output: str = OUT
    scheme: Scheme | None = None  # the profile's, for this job
    part_of: "tuple[Job, Shape] | None" = None  # the whole job, and this piece's first index in it
    options: frozenset[str] = frozenset()  # the parameters that the user's own call or command set

    @property
    def whole(self) -> "Job":
        return self.part_of[0] if self.part_of else self

    @property
    def specs(self) -> dict[str, Spec]:
        return dict(zip(self.names, self.inputs, strict=True))

    def rebind(self, changes: Mapping[str, Any]) -> "Job":
        """The job for the same operands and output with some parameters changed, checked anew.

        A new profile replaces the rounding of codes, which binding may have filled in.
        """
        if self.part_of:
            whole = self.whole.rebind(changes)
            if changes.get("layout"):  # it was cut along the axes of the old one
                raise TensoropError("a piece of a job cannot change its layout")
            return replace(self, params=whole.params)
        if changes.get("profile") and self.out.quant:
            changes = {name: None for name in SET_BY_PROFILES if name in self.params} | {**changes}
        params = {**self.params.to_json(), **changes}
        jobs = self.op.bind_outputs(self.specs, params, self.out.quant)
        job = next(job for job in jobs if job.output == self.output)
        return replace(job, options=self.options.difference(changes) | _names_given(changes))

    def with_options(self, params: Mapping[str, Any]) -> "Job":
        return replace(self, options=_names_given(params))

    @property
    def accuracy(self) -> Accuracy:
        if self.scheme or self.op.is_exact(self.params):
            return EXACT
        if self.out.quant:
            return self.op.quantized_accuracy
        return self.op.accuracy if self.out.dtype.is_float else EXACT

    @cached_property
    def arithmetic(self) -> Arithmetic | None:
        """What takes the place of the operator's own reference and kernel, under a profile."""
        build = self.scheme.build if self.scheme else None
        return build(Layer(self.inputs, self.params, self.out)) if build else None

    @property
    def is_divisible(self) -> bool:
        """Whether any part of the output is a job of its own. A scheme may heed positions."""
        return self.op.elementwise and not (self.arithmetic or self.op.roles.alignment)

    @property
    def limits(self) -> clamping.Limits | None:
        """The real values between which a fused activation holds the result."""
        return clamping.limits_of(self.params, self.out)

    def unclamped(self) -> "Job":
        if not self.limits:
            return self
        return replace(self, params=self.params | {"activation": None, "clamp": None})

    @cached_property
    def stored_limits(self) -> list[Array]:
        """Those limits as the output's elements; none if there is no activation."""
        code = self.scheme.limit if self.scheme else half_away_limit
        return clamping.stored_limits(self.limits, self.out, code) if self.limits else []

    def clamped(self, data: Array) -> Array:
        return clamping.clamped(data, self.out, *self.stored_limits) if self.limits else data

    def compute(self, inputs: Inputs) -> Array:
        """The output's elements, by the reference."""
        if self.arithmetic:
            return self.clamped(self.arithmetic.reference(inputs))
        return self.clamped(self.op.reference(self, inputs))

    def slot(self, name: str | None) -> int | None:
        """Where an operand, such as `op.roles.bias`, is among the inputs, if the job has it."""
        return self.names.index(name) if name in self.names else None

    def check_output(self, dtype: DType | None, shape: Shape | None) -> None:
        """Refuse a declared output that is not the one that this job gives."""
        if dtype not in (None, self.out.dtype):
            problem = f"type is {self.out.dtype}, not the declared {dtype}"
        elif shape is not None and tuple(shape) != self.out.shape:
            problem = f"shape is {list(self.out.shape)}, not the declared {list(shape)}"
        else:
            return
        raise TensoropError(f"{self.op.name}: the output's {problem}")

    def launches(self) -> Sequence[Launch]:
        """The kernel description, over dense arguments in slots: the inputs, then the output."""
        assert self.op.kernel
        *inputs, out = (argument(*slot) for slot in enumerate((*self.inputs, self.out)))
        if self.arithmetic:
            launches: Sequence[Launch] = self.arithmetic.kernel(out, *inputs)
        else:
            operands = self.op.arguments(self.names, inputs)
            which = {} if self.output == OUT else {"output": self.output}
            launches = self.op.kernel(self.params, out, *operands, **which)
        if not self.limits:
            return launches
        return [clamping.clamped_launch(launch, out, *self.stored_limits) for launch in launches]

    def call_declared(self, operands: Sequence[Any]) -> Any:
        """Call the declared function; it gets the job itself if it has a keyword `job`."""
        job = {"job": self} if self.op.takes_job else {}
        own = {name: self.params[name] for name in self.op.own_parameters}
        result = self.op.declared(*self.op.arguments(self.names, operands), **own, **job)
        return result[self.output] if isinstance(result, dict) else result


def only_job(jobs: Sequence[Job]) -> Job:
    if len(jobs) > 1:
        outputs = " and ".join(job.output for job in jobs)
        raise TensoropError(f"{jobs[0].op.name} gives {outputs}, and only one output can go here")
    return jobs[0]


def _names_given(params: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in params.items() if value is not None)


def _under_profile(job: Job, given: frozenset[str]) -> Job:
    layer = Layer(job.inputs, job.params, job.out)
    params, scheme = settle_profile(job.op.name, layer, given, job.accuracy.is_exact)
    return replace(job, params=params, scheme=scheme)


def _check_outputs(jobs: Sequence[Job], out_quant: Quant | None) -> None:
    if out_quant and all(job.out.quant != out_quant for job in jobs):
        raise TensoropError(f"the output, {jobs[0].out}, cannot take the quantization {out_quant}")
    for job in jobs:
        check_shape(job.out.shape)
        clamping.limits_of(job.params, job.out)
        if job.out.quant:
            job.out.quant.check(job.out.dtype, job.out.shape)
        if isinstance(job.accuracy, Codes) and job.out.dtype.size > 2:
            raise TensoropError(f"float32 cannot resolve one code of {job.out.dtype}")


DECLARED: dict[str, Operator] = {}  # by the families that have been imported


def operator(
    types: tuple[DType, ...],
    rule: Rule,
    kernel: Callable[..., Sequence[Launch]] | None,
    reference: Callable[[Job, Inputs], Array] = Job.call_declared,
    **traits: Any,
) -> Callable[[Function], Function]:
    """Declare a function from tensors to the output's stored elements as an operator."""

    def register(declared: Function) -> Function:
        op = Operator(declared, types, rule, reference, kernel, **traits)
        DECLARED[op.name] = op
        return declared

    return register
