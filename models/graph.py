"""A model as nodes in the order run, whatever its format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tensors.dtypes import DType
from ..tensors.errors import TensoropError
from ..tensors.formats.contents import parsing
from ..tensors.quant import Quant
from ..tensors.tensor import Tensor
from .steps import Operand


class Node(NamedTuple):
    """An optional input or output that is left out has an empty name."""

    name: str
    op: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]


class Declared(NamedTuple):
    """What a model says of a tensor. A size that only a run decides is -1."""

    dtype: DType
    shape: Sequence[int]
    quant: Quant | None = None


# Takes a node and its inputs, and gives the steps that make its output, or a list for several.
Lowering = Callable[..., Operand | list[Operand]]


def padded(inputs: Sequence[Any], count: int) -> list[Any]:
    """With None for the optional ones that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


# Operators, of either format, that read only a shape, and those that round to whole steps.
SHAPE_READERS = frozenset({"Shape", "Size", "SHAPE"})
QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "QUANTIZE"})


@dataclass(frozen=True)
class Graph:
    nodes: Sequence[Node]
    inputs: Sequence[str]
    constants: Mapping[str, Callable[[], Tensor]]  # read when they are needed
    declared: Mapping[str, Declared]
    lowerings: Mapping[str, Lowering]
    profile: str  # of the format's usual runtime
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names that dumps use
    has_quants: bool = False  # whether its tensors are quantized, or are just the codes

    def __post_init__(self) -> None:
        known = {"", *self.inputs, *self.constants}
        for node in self.nodes:
            if unknown := set(node.inputs) - known:
                raise TensoropError(f"{node.name} reads {min(unknown)!r} before anything writes it")
            known.update(node.outputs)

    @property
    def tensors(self) -> list[str]:
        """The names of those that a run makes."""
        return [*self.inputs, *(name for node in self.nodes for name in node.outputs if name)]

    def lower(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Operand]:
        """The node's outputs, or the first few of them."""
        if node.op not in self.lowerings:
            raise TensoropError(f"tensorop has no {node.op}")
        if not self.has_quants:
            inputs = [x and x.with_quant(None) for x in inputs]
        with parsing("node"):
            outputs = self.lowerings[node.op](node, *inputs)
        return outputs if isinstance(outputs, list) else [outputs]

    def with_last_uses(self) -> Iterator[tuple[Node, set[str]]]:
        """Each node, and the tensors that nothing needs after it."""
        last = {x: n for n, node in enumerate(self.nodes) for x in (*node.inputs, *node.outputs)}
        for index, node in enumerate(self.nodes):
            yield node, {name for name in (*node.inputs, *node.outputs) if last[name] == index}
