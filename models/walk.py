"""One walk through a graph, which recomputes each dumped tensor from the dumped ones before it.

A tensor that the dump lacks is computed, and carries along what it would be under each profile
and if every kernel erred as far as a right one may. The next dumped tensor is judged by those.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..checks.compare.rows import row_errors
from ..checks.compare.tolerance import Tolerance
from ..checks.progress import Progress, no_progress
from ..tensors.errors import TensoropError
from ..tensors.tensor import Spec, Tensor
from .dumped import Dumped
from .graph import QUANTIZERS, SHAPE_READERS, Graph, Node
from .judging import Check, Output, Way, is_same, judge
from .steps import RUNS, Operand, has_fractions, is_narrow, profiled, random_signs, result

_STRAYS = tuple(f"stray {run}" for run in range(RUNS))  # their keys, beside the profiles' names
_EXPLAINED = 10  # failures that get findings and a golden


class Value(NamedTuple):
    """`others` has what it is under each profile and in each run that strays, where that differs.

    `span` has the nodes that it came through since the dump.
    """

    tensor: Tensor
    others: Mapping[str, Tensor] = {}
    span: frozenset[int] = frozenset()


@dataclass
class Walk:
    """Each quantized operator type is held to its entry in `fixed`, or else tries `profiles`.

    With `unrounded`, a node may have read a 16-bit tensor before it was rounded for the dump.
    """

    graph: Graph
    dumped: Dumped
    tolerance: Tolerance
    profiles: Sequence[str]
    explain: bool
    fixed: Mapping[str, str] = field(default_factory=dict)
    unrounded: bool = True

    def __post_init__(self) -> None:
        self.checks: list[Check] = []
        self.reasons: dict[int, str] = {}  # why nodes could not be checked
        self.is_damaged = False  # whether a tensor in the dump could not be read
        self.profiled: set[int] = set()  # the nodes whose arithmetic is a profile's
        self.specs: dict[str, Spec] = {}  # of each tensor that was read or computed
        self._failures = 0
        self._values: dict[str, Value] = {}
        self._clean: dict[str, Tensor] = {}  # our own run from the model's inputs, where it differs

    def again(self, moved: frozenset[str] | None = None, **changes: Any) -> "Walk":
        """Another walk. `moved` names the tensors that are channels last, if others are."""
        dumped = Dumped(self.dumped.places, self.dumped.channels_last if moved is None else moved)
        return replace(self, dumped=dumped, **changes).run()

    def run(self, progress: Progress = no_progress) -> "Walk":
        for name in self.graph.inputs:
            if name in self.dumped.places:
                x = self.dumped.read_input(name, self.graph.declared.get(name))
                self._values[name] = Value(x)
        for index, (node, finished) in enumerate(self.graph.with_last_uses()):
            try:
                self._replay(index, node)
            except TensoropError as error:
                self.reasons[index] = str(error)
            for name in node.outputs:
                if name in self.dumped.places and name not in self._values:
                    self.reasons.setdefault(index, f"tensorop does not compute its output {name}")
                    with suppress(TensoropError):
                        x = self.dumped.read_declared(name, self.graph.declared.get(name))
                        self._values[name] = Value(x)
            for name in finished:
                if value := self._values.pop(name, None):
                    self.specs[name] = value.tensor.spec
                self._clean.pop(name, None)
            progress(1 / len(self.graph.nodes))
        return self

    def _value(self, name: str) -> Value:
        if name in self.graph.constants:
            return Value(self.graph.constants[name]())
        if name not in self._values:
            advice = " (give it with --input)" if name in self.graph.inputs else ""
            raise TensoropError(f"its input {name} is not in the dump{advice}")
        return self._values[name]

    def _replay(self, index: int, node: Node) -> None:
        values = {name: self._value(name) for name in node.inputs if name}
        if node.op in SHAPE_READERS:  # which says nothing of the values before it
            values = {name: Value(value.tensor) for name, value in values.items()}

        def lower(tensors: Mapping[str, Tensor]) -> list[Operand]:
            inputs = [tensors.get(x, values[x].tensor) if x else None for x in node.inputs]
            return self.graph.lower(node, inputs)

        outputs = clean = lower({})
        others = {
            way: lower({name: v.others[way] for name, v in values.items() if way in v.others})
            for way in dict.fromkeys(way for value in values.values() for way in value.others)
        }
        if self._clean.keys() & values.keys():
            with suppress(TensoropError):  # if our run took another turn, it starts again here
                clean = lower(self._clean)
        if any(map(profiled, outputs)):
            self.profiled.add(index)
        span = frozenset({index}).union(*(value.span for value in values.values()))
        profiles = self.profiles if span & self.profiled else self.profiles[:1]
        is_known = not any(v.span and v.others.keys() & _STRAYS for v in values.values())
        is_quantized = any(self.graph.nodes[n].op in QUANTIZERS for n in span)
        for slot, name in enumerate(node.outputs[: len(outputs)]):
            steps = {way: others.get(way, outputs)[slot] for way in (*profiles, *_STRAYS)}
            ways = {p: Way(steps[p], self.fixed.get(node.op, p)) for p in profiles}
            strays = [steps[way] for way in _STRAYS]
            out = Output(name, index, span, ways, strays, is_known, is_quantized)
            ours = None if clean is outputs else clean[slot]
            if name in self.dumped.places:
                self._check(out, ours)
            elif name:
                self._compute(out, ours)

    def _compute(self, out: Output, clean: Operand | None) -> None:
        strays = zip(_STRAYS, out.strayed_results(self.tolerance), strict=True)
        tensors = out.results() | dict(strays)
        tensor = tensors[self.profiles[0]]
        differing = {way: x for way, x in tensors.items() if not is_same(x, tensor)}
        self._values[out.name] = Value(tensor, differing, out.span)
        if clean:
            self._clean[out.name] = result(clean, out.likeliest.profile)

    def _check(self, out: Output, clean: Operand | None) -> None:
        """`clean` gives our own run's tensor, unless that run had the same inputs."""
        like = out.likeliest.steps.spec
        try:
            actual = self.dumped.read(out.name, like)
        except TensoropError:
            self.is_damaged = True
            raise
        is_early = self._failures < _EXPLAINED
        check, expected = judge(out, actual, self.tolerance, self.explain and is_early)
        if check.report or not is_early:
            check.case = None  # which holds tensors
        self.checks.append(check)
        self._failures += not check.report
        profile = out.ways[next(iter(check.fits), self.profiles[0])].profile
        ours = result(clean, profile) if clean else expected
        check.own, check.accumulated = _error(actual, expected), _error(actual, ours)
        if ours.shape == actual.shape and not is_same(ours, actual):
            self._clean[out.name] = ours
        neighbours = {}
        if self.unrounded and is_narrow(actual.dtype) and not self._is_exact(out, actual):
            neighbours = _neighbours(actual, (out.index << 8) + 255)
        self._values[out.name] = Value(actual, neighbours)

    def _is_exact(self, out: Output, actual: Tensor) -> bool:
        """Whether it is a mask or positions, and not just rounded to whole numbers."""
        if has_fractions(actual):
            return False
        return all(is_same(x, actual) for x in out.strayed_results(self.tolerance))


def _neighbours(x: Tensor, seed: int) -> dict[str, Tensor]:
    """A 16-bit float tensor with each element moved a step, for each run that strays."""
    sizes = np.abs(x.values())
    may_move, bits, moved = (sizes > 0) & (sizes < x.dtype.max), x.dense().view(np.int16), {}
    for run, way in enumerate(_STRAYS):
        data = np.asarray(bits + random_signs(seed, run, x.shape) * may_move, np.int16)
        moved[way] = Tensor(data.view(x.dtype.storage), x.dtype)
    return moved


def _error(actual: Tensor, expected: Tensor) -> float | None:
    if actual is expected:
        return 0.0
    return row_errors(actual, expected).overall if actual.shape == expected.shape else None
