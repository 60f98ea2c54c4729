"""Running a 16-bit model again in float32, as onnxruntime does on a CPU.

Such a runtime rounds only the copies that it gives out. A walk allows for whatever digits the dump
lacks, and with them for errors of a few steps. `unrounded` and `spans` narrow that allowance.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import numpy as np

from ..tensors.dtypes import FLOAT32, Array, DType
from ..tensors.errors import TensoropError
from ..tensors.rounding import round_to_float
from ..tensors.tensor import Tensor
from .dumped import Dumped
from .graph import Node
from .steps import Operand, Step, is_narrow, result, step, strayed
from .walk import Walk

Value = TypeVar("Value")


class Float32Run(Generic[Value]):
    """A pass through a graph after its walk. A subclass says what it keeps of each tensor."""

    def __init__(self, walk: Walk) -> None:
        self.walk, self.graph = walk, walk.graph
        self.checks = {check.report.name: check for check in walk.checks}
        self._dumped = Dumped(walk.dumped.places, walk.dumped.channels_last)
        self._values: dict[str, Value | None] = {}

    def given(self, name: str, x: Tensor) -> Value | None:
        """The value of a constant, or of a dumped tensor for which `follow` has none."""
        raise NotImplementedError

    def follow(self, index: int, slot: int) -> Value | None:
        """The value of a node's output, after judging it if it is dumped."""
        raise NotImplementedError

    @np.errstate(all="ignore")
    def run(self) -> None:
        for index, (node, finished) in enumerate(self.graph.with_last_uses()):
            for slot, name in enumerate(node.outputs):
                if name in self.walk.specs:
                    with suppress(TensoropError):  # the walk's verdict then stands
                        self._values[name] = self.follow(index, slot)
            for name in finished:
                self._values.pop(name, None)

    def read(self, name: str) -> Tensor:
        return self._dumped.read(name, self.walk.specs[name])

    def inputs(self, node: Node) -> dict[str, Value]:
        return {name: self._value(name) for name in node.inputs if name}

    def _value(self, name: str) -> Value:
        value = self._values.get(name)
        if name in self.graph.constants:
            value = self.given(name, self.graph.constants[name]())
        elif value is None and name in self._dumped.places and name in self.walk.specs:
            value = self.given(name, self.read(name))
        if value is None:
            raise TensoropError(f"{name} cannot be recomputed")
        return value

    def lower(self, index: int, slot: int, inputs: Mapping[str, Tensor]) -> Operand:
        """A cast to 16 bits is left out, as the runtime may leave it out."""
        node = self.graph.nodes[index]
        out = self.graph.lower(node, [inputs.get(name) for name in node.inputs])[slot]
        if isinstance(out, Step) and out.job.op.name == "cast" and is_narrow(out.dtype):
            return step("cast", *out.inputs, to=FLOAT32, policy="wrap")
        return out

    def compute(
        self, index: int, slot: int, inputs: Mapping[str, Tensor], run: int | None = None
    ) -> Tensor:
        """A node's output: the reference's, or that of a `run` that strays."""
        out, walk = self.lower(index, slot, inputs), self.walk
        profile = walk.fixed.get(self.graph.nodes[index].op, walk.profiles[0])
        if run is None:
            x = result(out, profile)
        else:
            x = strayed(out, profile, walk.tolerance, index << 8, run)
        if x.shape != walk.specs[self.graph.nodes[index].outputs[slot]].shape:
            raise TensoropError("its shape depends on the roundings")
        return widened(x)


def float32(values: Array) -> Tensor:
    return Tensor(np.asarray(values, np.float32), FLOAT32)


def widened(x: Tensor) -> Tensor:
    return float32(x.values()) if is_narrow(x.dtype) else x


def rounded(x: Tensor, dtype: DType) -> Tensor:
    """Still in float32, but with the values that it has in a model where its type is `dtype`."""
    return float32(round_to_float(x.values(), dtype)) if is_narrow(dtype) else x
