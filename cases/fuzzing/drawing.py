"""The cases for one kernel. They start small, and each depends only on the seed and its number."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from ...checks.compare.tolerance import Tolerance
from ...ops import Operator
from ...ops.drafts import SIZES, Coding, Draft
from ...ops.parameters import REQUIRED
from ...tensors.dtypes import INT64, Array, DType
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant
from ...tensors.rounding import encode
from ...tensors.tensor import Tensor
from ..case import Case
from ..kernels.memory import LAYOUTS
from ..references import OwnOperator
from .limits import Limits
from .values import ORDINARY, SPECIAL, drawn

_CASES_PER_DOUBLING = 5  # at the start, so that a slow kernel meets large sizes too
_MOST_ELEMENTS = 1 << 18
_MOST_FAR_ROWS = 64  # each takes a page
_ATTEMPTS = 2000


@cache
def ladder(largest: int) -> list[int]:
    """The first few sizes, then each power of two with its neighbours, and two ragged sizes."""
    powers = (1 << n for n in range(3, largest.bit_length() + 1))
    around = (size for p in powers for size in (p - 1, p, p + 1, p + p // 4 + 1, p + p // 2))
    return sorted({size for size in (*range(1, 8), *around, largest) if size <= largest})


class Unsuitable(TensoropError):
    """A draw that the limits or the kernel's signature rule out."""


@dataclass(kw_only=True)
class _Draft(Draft):
    """It takes over the sizes and values of the operator's sampler."""

    space: "Space"
    kind: str
    variables: dict[str, int] = field(default_factory=lambda: {"": 1})

    def size(self, among: Sequence[int] = SIZES, empty: bool = True) -> int:
        limits = self.space.limits
        if max(among) <= 8 or (limits.empty and self.rng.random() < 0.2):
            return super().size(among, empty and limits.empty)
        if limits.multiple > 1 and self.rng.random() < 0.7:
            return limits.multiple * self._length(self.largest // limits.multiple)
        # A sampler that names its own sizes has a costly operator.
        return self._length(self.largest if among is SIZES else min(self.largest, 2 * max(among)))

    def _length(self, largest: int) -> int:
        """Often short, which leaves room for another axis to be long."""
        sizes = ladder(max(largest, 1))
        return self.pick(self.pick((sizes[:4], sizes, sizes[-5:])))

    def shape(self, least: int = 0, most: int = 4, empty: bool = True) -> list[int]:
        limits, first = self.space.limits, self.space.operand(0)
        pattern = limits.pattern(first)
        rank = limits.rank if pattern is None else len(pattern)
        # A sampler that allows four axes allows any number.
        if rank is None or self.inputs or rank < least or (rank > most and most < 4):
            rank = self.integer(least if limits.empty else max(least, 1), max(least, most))
        elif pattern is not None:
            return self._matching(first, [])
        return [self.size(empty=empty) for _ in range(rank)]

    def _matching(self, name: str, shape: Sequence[int]) -> list[int]:
        if (pattern := self.space.limits.pattern(name)) is None:
            return list(shape)
        for factor, variable in pattern:
            if variable not in self.variables:
                self.variables[variable] = max(self.size(), factor) // factor
        return [factor * self.variables[variable] for factor, variable in pattern]

    def add(
        self,
        shape: Sequence[int],
        dtype: DType | None = None,
        quant: Quant | None = None,
        special: bool = False,
    ) -> None:
        shape, name = self._next_shape(shape), self.space.operand(len(self.inputs))
        dtype = self.space.operand_types.get(name) or dtype or self.dtype
        kind = self.kind if not self.inputs or self.flip() else "normal"
        if self.kind in SPECIAL and not self.inputs and self.operand_count > 1 and self.flip():
            kind = "normal"
        if kind == "nonfinite" and name == self.space.op.roles.weight:
            kind = "normal"  # right norms differ on it, as some fold the mean into the bias
        data = drawn(self.rng, kind, dtype, shape, self.space.op.accuracy.is_exact)
        self.inputs.append(Tensor(data, dtype, quant))

    def add_normal(self, shape: Sequence[int]) -> None:
        """Never NaN, since attention's kernels differ on one in a hidden key."""
        self.kind = "normal" if self.kind == "nonfinite" else self.kind
        self.add(shape)

    def add_floats(self, reals: Array | float) -> None:
        """These values are the sampler's for a reason, such as that a variance is positive."""
        super().add_floats(np.resize(reals, self._next_shape(np.shape(reals))))

    def conformed(self, name: str, x: Tensor) -> Tensor:
        """With any shape and type that the user named, since samplers make scales themselves."""
        if name in self.space.limits.patterns:
            shape = self._limited(self._matching(name, x.shape))
            x = x if x.shape == tuple(shape) else replace(x, data=np.resize(x.data, shape))
        dtype = self.space.operand_types.get(name, x.dtype)
        return x if dtype is x.dtype else Tensor(encode(x.real_values(), dtype), dtype)

    def _next_shape(self, shape: Sequence[int]) -> list[int]:
        return self._limited(self._matching(self.space.operand(len(self.inputs)), shape))

    def _limited(self, shape: list[int]) -> list[int]:
        if math.prod(shape) > self.space.most_elements:
            raise Unsuitable("the tensors are too large")
        return shape


@dataclass(frozen=True)
class Space:
    """`takes` has the kernel's operands and parameters, with whether it insists on each."""

    op: Operator
    dtypes: Sequence[DType]
    operand_types: Mapping[str, DType]  # of those that the user named
    coding: Coding
    fixed: Mapping[str, Any]
    takes: Mapping[str, bool]
    limits: Limits
    tolerance: Tolerance
    in_place: bool

    def __post_init__(self) -> None:
        for name, parameter in self.op.parameters.items():
            if parameter.default is REQUIRED and name not in self.fixed and name not in self.takes:
                raise TensoropError(
                    f"{self.op.name} needs {name}: give it, or let the kernel take it"
                )
        for operand in self.op.operands:
            needed = operand.default is operand.empty and not self.op.is_variadic
            if needed and operand.name not in self.takes:
                raise TensoropError(f"{self.op.name} needs {operand.name}, which the kernel lacks")

    def operand(self, position: int) -> str:
        operands = self.op.operands
        return f"{operands[0].name}{position}" if self.op.is_variadic else operands[position].name

    @cached_property
    def most_elements(self) -> int:
        least = (math.prod(n for n, _ in pattern) for pattern in self.limits.patterns.values())
        return max(_MOST_ELEMENTS, 2 * self.limits.max_size, 8 * max(least, default=0))

    @cached_property
    def varied(self) -> list[str]:
        return [
            name for name in self.op.parameters if name in self.takes and name not in self.fixed
        ]

    @cached_property
    def held(self) -> dict[str, Any]:
        """The defaults of the parameters that the kernel does not take."""
        return {
            name: p.default
            for name, p in self.op.parameters.items()
            if name not in self.takes and p.default is not None and p.default is not REQUIRED
        }

    def draw(self, seed: int, number: int, special: bool = True, largest: int = 0) -> Case:
        """`special` allows extreme and nonfinite values."""
        rng = np.random.default_rng([seed, number])
        top, level = math.log2(self.limits.max_size), 1 + number / _CASES_PER_DOUBLING
        level = level if level <= top else rng.uniform(min(top, 2), top + 1)
        largest = min(
            largest or max(int(2**level) + 1, self.limits.multiple * int(level)),
            self.limits.max_size,
        )
        kinds = ["normal", "normal", *ORDINARY, *(SPECIAL if special and number > 9 else ())]
        kinds = [kind for kind in kinds if kind not in self.limits.without]
        kind = kinds[rng.integers(len(kinds))]
        refusal: TensoropError | None = None
        for attempt in range(_ATTEMPTS):
            try:
                return self._drawn(rng, min(largest + attempt // 20, self.limits.max_size), kind)
            except Unsuitable as error:
                refusal = refusal or error
            except TensoropError as error:
                refusal = error
        lacks_scales = self.op.terms and self.coding == "plain" and self.dtypes[0].is_integer
        advice = "; --quantized gives integers their scales" if lacks_scales else ""
        raise TensoropError(f"no case of {self.op.name} could be made: {refusal}{advice}")

    def _drawn(self, rng: np.random.Generator, largest: int, kind: str) -> Case:
        op, dtype = self.op, self.dtypes[int(rng.integers(len(self.dtypes)))]
        coding = self.coding if dtype.is_integer else "plain"
        given = self.held | dict(self.fixed)
        draft = _Draft(
            rng,
            dtype,
            coding,
            largest,
            len(op.operands),
            op.parameters,
            dict(given),
            space=self,
            kind=kind,
        )
        for name in self.varied:  # samplers leave some alone
            parameter = op.parameters[name]
            if (parameter.choices or parameter.syntax.metavar == "BOOL") and draft.flip():
                draft.vary(name)
            elif parameter.syntax.metavar == "X" and parameter.default and draft.flip():
                draft.suggest(**{name: parameter.default * draft.pick((1, 0.5, 10))})
        op.sampler(draft)
        inputs = {n: draft.conformed(n, x) for n, x in op.name_operands(draft.inputs, {}).items()}
        for operand in op.operands:
            is_wanted = operand.name in self.takes and (self.takes[operand.name] or draft.flip())
            if operand.default is None and not is_wanted:
                inputs.pop(operand.name, None)
        params = {n: value for n, value in draft.params.items() if n in given or n in self.takes}
        case = draft.pick(self.cases(inputs, params, draft.out_quant))
        return replace(case, layouts=self._layouts(draft, inputs))

    def _layouts(self, draft: Draft, inputs: Mapping[str, Tensor]) -> dict[str, str]:
        layouts = [name for name in LAYOUTS if name not in self.limits.without]
        if not layouts or self.in_place or draft.rng.random() < 0.6:
            return {}
        chosen = {name: draft.pick(layouts) for name in inputs if len(inputs) == 1 or draft.flip()}
        for name, x in inputs.items():
            if chosen.get(name) == "far" and not (x.shape and 1 < x.shape[0] <= _MOST_FAR_ROWS):
                del chosen[name]
        return chosen

    def bound(
        self, inputs: Mapping[str, Tensor], params: Mapping[str, Any], out_quant: Quant | None
    ) -> list[Case]:
        """A case for each output."""
        if isinstance(self.op, OwnOperator):
            return [self.op.case(inputs, params, self.tolerance)]
        jobs = self.op.bind_outputs({name: x.spec for name, x in inputs.items()}, params, out_quant)
        return [Case(job, list(inputs.values()), self.tolerance, job.output) for job in jobs]

    def cases(
        self, inputs: Mapping[str, Tensor], params: Mapping[str, Any], out_quant: Quant | None
    ) -> list[Case]:
        """`bound`, but it raises `TensoropError` for what the limits or the kernel rule out too."""
        op, tensors = self.op, list(inputs.values())
        if not self.limits.admit(op, {name: x.shape for name, x in inputs.items()}):
            raise Unsuitable("no shapes are within the limits")
        if op.is_variadic and not inputs.keys() <= self.takes.keys():
            raise Unsuitable("the kernel takes fewer operands")
        if op.is_variadic and self.takes.get(self.operand(len(inputs))):
            raise Unsuitable("the kernel takes more operands")
        cases = self.bound(inputs, params, out_quant)
        job = cases[0].job
        if job.out.size > self.most_elements or not (job.out.size or self.limits.empty):
            raise Unsuitable("the output is empty or too large")
        if self.in_place and job.out != job.inputs[0]:
            raise Unsuitable("the output is unlike the first input, so it cannot take its place")
        is_partial = job.params.get("rotary_dim") not in (None, *job.out.shape[-1:])
        if is_partial and "rotary_dim" not in (*self.takes, *self.fixed):
            raise Unsuitable("the kernel rotates whole heads")
        if op.check:
            op.check(job, tensors)
        elif any(x.dtype is INT64 for x in tensors[1:]):
            job.compute(tensors)  # which refuses indices that are out of range
        return [replace(case, in_place=True) for case in cases] if self.in_place else cases
