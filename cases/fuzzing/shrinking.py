"""From a failing case to a simpler one that fails in the same way."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, combinations, product, takewhile
from typing import Any

import numpy as np

from ...checks.compare.results import TensorReport
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant
from ...tensors.rounding import encode
from ...tensors.tensor import Tensor
from ..case import Case
from .drawing import Space, ladder
from .values import SPECIAL, special_values

SHOWN = 12  # elements of an input that a report lists
_REDRAWN = 150
Inputs = dict[str, Tensor]
Params = dict[str, Any]


def way_of(report: TensorReport) -> str:
    """The kind of fault, or "values" if there was an output to judge."""
    return "values" if report.actual else report.findings[0].kind


def specials_in(case: Case) -> set[str]:
    return {kind for x in case.inputs for kind, where in special_values(x).items() if where.any()}


class Shrinker:
    """`check` gives None for a case that the kernel refuses."""

    def __init__(
        self,
        space: Space,
        check: Callable[[Case], TensorReport | None],
        case: Case,
        report: TensorReport,
    ) -> None:
        self.space, self.check, self.case, self.report = space, check, case, report
        self.nearest_passing: Case | None = None  # of those that are one step simpler

    def shrink(self, seed: int, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._descend()
        # Cutting cannot undo a tie between sizes, such as that of channels and groups.
        for case in self._redrawn(seed, 5):
            if _elements(self.case) <= 8:
                break
            if _elements(case) < _elements(self.case) and self._improves(case, is_near=False):
                self._descend()
        if self.nearest_passing is None and way_of(self.report) not in ("crash", "hang"):
            self.deadline = time.monotonic() + 2
            larger = sorted(self._redrawn(seed, 17), key=_elements)
            in_time = takewhile(lambda _: time.monotonic() < self.deadline, larger)
            self.nearest_passing = next(filter(self.check, in_time), None)

    def _redrawn(self, seed: int, largest: int) -> Iterator[Case]:
        special = bool(specials_in(self.case))
        for number in range(_REDRAWN):
            if time.monotonic() < self.deadline:
                yield self.space.draw(seed + 1, number, special, 1 + number % largest)

    def _descend(self) -> None:
        while any(self._improves(case) for case in self._candidates()):
            pass

    def _improves(self, case: Case, is_near: bool = True) -> bool:
        if self._complexity(case) >= self._complexity(self.case):
            return False
        report = self.check(case)
        if report is not None and report.status == "failed" and way_of(report) in self._ways():
            self.case, self.report, self.nearest_passing = case, report, None
            return True
        if report and is_near:
            self.nearest_passing = max(self.nearest_passing or case, case, key=self._nearness)
        return False

    def _nearness(self, case: Case) -> tuple[bool, tuple[float, ...]]:
        """A size that passes says more than other values do."""
        return _elements(case) < _elements(self.case), self._complexity(case)

    def _ways(self) -> tuple[str, ...]:
        """A stray access that is survived says more than the crash does."""
        way = way_of(self.report)
        return (way, "out_of_bounds") if way == "crash" else (way,)

    def _complexity(self, case: Case) -> tuple[float, ...]:
        params, declared = case.job.params, case.job.op.parameters
        changed = [
            params[name] for name in self.space.varied if params[name] != declared[name].default
        ]
        numbers = [x for value in changed for x in np.ravel(value) if isinstance(x, np.integer)]
        values = [x.values() for x in case.inputs]
        return (
            len(specials_in(case)),
            _elements(case),
            sum(len(x.shape) for x in case.inputs),
            len(case.layouts),
            len(changed) + (case.job.out.quant != _one_scale(case.job.out.quant)),
            sum(abs(int(number)) for number in numbers),
            sum(int(np.count_nonzero(x != np.rint(x))) for x in values),
            sum(int(np.count_nonzero(x != 1)) for x in values),
        )

    def _candidates(self) -> Iterator[Case]:
        case, job = self.case, self.case.job
        for name in case.layouts:
            yield replace(case, layouts={n: x for n, x in case.layouts.items() if n != name})
        inputs = dict(zip(job.names, case.inputs, strict=True))
        params = {n: job.params[n] for n in self.space.varied} | dict(self.space.fixed)
        quant = job.out.quant
        if quant != _one_scale(quant):  # which would hold the length of its axis
            with suppress(TensoropError):
                yield from self.space.cases(inputs, params, _one_scale(quant))
        for new_inputs, new_params in self._simpler(inputs, params):
            if time.monotonic() > self.deadline:
                return
            with suppress(TensoropError):
                cases = self.space.cases(new_inputs, new_params, quant)
                layouts = {n: x for n, x in case.layouts.items() if n in new_inputs}
                yield replace(next(c for c in cases if c.job.output == job.output), layouts=layouts)

    def _simpler(self, inputs: Inputs, params: Params) -> Iterator[tuple[Inputs, Params]]:
        for changed in chain(_ordinary(inputs), self._cuts(inputs, params)):
            yield changed, params
        yield from self._fewer(inputs, params)
        for change in self._plainer(params):
            yield inputs, params | change
        for changed in _rounder(inputs):
            yield changed, params

    def _cuts(self, inputs: Inputs, params: Params) -> Iterator[Inputs]:
        """A kernel may fail at 3 and 129 but not at 128, so sizes are tried upwards."""
        by_length = defaultdict(list)
        for name, x in inputs.items():
            for axis, length in enumerate(x.shape):
                by_length[length].append((name, axis))
        # A long axis is the likeliest to matter, and is cheaper to try once the others are short.
        for length, axes in sorted(by_length.items()):
            if length <= 1:
                continue
            counts = sorted({len(axes), *range(1, min(len(axes), 4))}, reverse=True)
            groups = [group for count in counts for group in combinations(axes, count)]
            groups = [g for g in groups if len(g) == len(axes) or self._is_free(inputs, params, g)]
            sizes = sorted({*ladder(length - 1), (length + 1) // 2})
            for size, group, from_end in product(sizes, groups, (False, True)):
                cut, part = dict(inputs), slice(-size, None) if from_end else slice(size)
                for name, axis in group:
                    cut[name] = cut[name][(*[slice(None)] * axis, part)]
                yield cut

    def _is_free(self, inputs: Inputs, params: Params, axes: Iterable[tuple[str, int]]) -> bool:
        """Whether these axes can grow alone. If not, cutting them to 1 would bring in broadcasting,
        on which the kernel might fail for another reason."""
        grown = dict(inputs)
        for name, axis in axes:
            x = grown[name]
            grown[name] = Tensor(x.data.repeat(2, axis), x.dtype, _one_scale(x.quant))
        try:
            return bool(self.space.bound(grown, params, _one_scale(self.case.job.out.quant)))
        except TensoropError:
            return False

    def _fewer(self, inputs: Inputs, params: Params) -> Iterator[tuple[Inputs, Params]]:
        """Without an optional operand, or an axis of length 1."""
        for p in self.space.op.operands:
            if p.default is None and p.name in inputs and not self.space.takes[p.name]:
                yield {name: x for name, x in inputs.items() if name != p.name}, params
        for axis in range(-max(len(x.shape) for x in inputs.values()), 0):
            having = {name: x for name, x in inputs.items() if len(x.shape) >= -axis}
            if all(_can_squeeze(x, axis) for x in having.values()):
                squeezed = {n: replace(x, data=x.data.squeeze(axis)) for n, x in having.items()}
                for change in ({}, *self._plainer(params)):  # a parameter may name an axis
                    yield inputs | squeezed, params | change

    def _plainer(self, params: Params) -> Iterator[Params]:
        for name, plain in product(self.space.varied, (None, 0, 1, 2)):
            if plain is None or type(value := params[name]) is int:
                yield {name: plain}
            elif isinstance(value, tuple):
                yield from ({name: (*value[:n], plain, *value[n + 1 :])} for n in range(len(value)))


def _elements(case: Case) -> int:
    return sum(x.data.size for x in case.inputs)


def _one_scale(quant: Quant | None) -> Quant | None:
    return quant if quant is None or quant.axis is None else Quant(quant.scale[:1])


def _can_squeeze(x: Tensor, axis: int) -> bool:
    return x.shape[axis] == 1 and len(x.shape) > 1 and x.quant == _one_scale(x.quant)


def _with_values(x: Tensor, values: Any) -> Tensor:
    return replace(x, data=encode(np.asarray(values, np.float64), x.dtype))


def _ordinary(inputs: Inputs) -> Iterator[Inputs]:
    floats = {name: x for name, x in inputs.items() if x.dtype.is_float}
    for kind in SPECIAL:
        plain = {n: np.where(special_values(x)[kind], 1.5, x.values()) for n, x in floats.items()}
        yield inputs | {name: _with_values(x, plain[name]) for name, x in floats.items()}


def _rounder(inputs: Inputs) -> Iterator[Inputs]:
    for name, x in inputs.items():
        if x.data.size <= SHOWN:  # more of one value would only blur the findings
            yield inputs | {name: _with_values(x, np.ones(x.shape))}
        if x.dtype.is_float:
            yield inputs | {name: _with_values(x, np.rint(x.values()))}
