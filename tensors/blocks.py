"""Quantization in blocks, whose scales are too many for anything but arrays."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .dtypes import Array, DType
from .errors import TensoropError
from .quant import Quant
from .tensor import Box, Shape, Tensor

T = TypeVar("T")
PARTS = ("scale", "zero_point", "offset")


@dataclass(frozen=True, eq=False)
class BlockQuant(Quant):
    """real = (code - zero_point) * scale + offset, with one of each of the `parts` for a block.

    A scale and a zero point for the whole tensor apply as well. No job sees this: binding turns
    the parts into operands.
    """

    block: Shape = ()  # the last along an axis may be cut short
    parts: Mapping[str, Tensor] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.parts['scale'].dtype} scales for blocks of {list(self.block)}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BlockQuant) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> object:
        digests = [(n, x.dtype, zlib.crc32(x.dense().data)) for n, x in self.parts.items()]
        return self.scale, self.zero_point, self.block, *digests

    def check(self, dtype: DType, shape: Shape) -> None:
        super().check(dtype, shape)
        counts = block_counts(shape, self.block)
        if len(shape) != len(self.block) or any(x.shape != counts for x in self.parts.values()):
            raise TensoropError(f"its {self} do not fit shape {list(shape)}")

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"block": list(self.block)}

    def reals(self, codes: Array) -> Array:
        centred, scales, offsets = self.terms(codes, lambda x: spread(x, self.block, codes.shape))
        return np.asarray(centred * scales + offsets)

    def terms(self, codes: Array, pick: Callable[[Array], Array]) -> tuple[Array, Array, Any]:
        """Codes less their zero points, their scales and their offsets.

        `pick` takes each code's entry from a part.
        """
        parts = {n: Tensor(pick(x.data), x.dtype).values() for n, x in self.parts.items()}
        centred = codes - self.zero_point[0] - parts.get("zero_point", 0)
        return centred, parts["scale"] * self.scale[0], parts.get("offset", 0)

    def within(self, box: Box, shape: Shape) -> "BlockQuant":
        """Where the box cuts through blocks, they are split into smaller ones."""
        block, parts = list(self.block), self.parts
        for axis, cut in enumerate(box):
            start, stop, _ = cut.indices(shape[axis])
            block[axis] = math.gcd(self.block[axis], start)
            kept = np.arange(start, stop, block[axis]) // self.block[axis]
            index: Any = (*[slice(None)] * axis, kept)
            parts = {name: Tensor(x.data[index], x.dtype) for name, x in parts.items()}
        return replace(self, block=tuple(block), parts=parts)


def block_counts(shape: Shape, block: Shape) -> Shape:
    """How many blocks lie along each axis."""
    return tuple(-(-size // length) for size, length in zip(shape, block, strict=False))


def in_blocks(
    codes: Tensor, block: Shape, parts: Mapping[str, Tensor], scale: float = 1, zero_point: int = 0
) -> Tensor:
    """Codes with their quantization. `scale` and `zero_point` are the whole tensor's."""
    return codes.with_quant(BlockQuant((scale,), (zero_point,), block=block, parts=parts))


def split(x: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
    """The codes, quantized only as a whole, and the parts that were for their blocks."""
    if not isinstance(x.quant, BlockQuant):
        return x, {}
    whole = Quant(x.quant.scale, x.quant.zero_point)
    return Tensor(x.data, x.dtype, None if whole == Quant((1.0,)) else whole), x.quant.parts


def spread(values: Array, block: Shape, shape: Shape) -> Array:
    """A value for each block as one for each element, or else so as to broadcast."""
    if values.size <= 1:
        return values
    for axis, count in enumerate(values.shape):
        if 1 < count < shape[axis]:
            before = (slice(None),) * axis
            values = values.repeat(block[axis], axis)[*before, : shape[axis]]
    return values


class Scaled(NamedTuple, Generic[T]):
    """Specs, tensors or views: codes, and what turns each block of them into real values."""

    codes: T
    scale: T | None = None
    zero_point: T | None = None
    offset: T | None = None

    @property
    def parts(self) -> dict[str, T]:
        return {name: x for name, x in zip(PARTS, self[1:], strict=True) if x is not None}


def block_of(x: Scaled[Any], given: int | None) -> Shape:
    """The shape of the elements that share a scale."""
    shape = x.codes.shape
    counts = x.scale.shape if x.scale else ()
    if set(counts) <= {1}:
        return tuple(max(size, 1) for size in shape)
    problem = f"scales of shape {list(counts)} do not fit {list(shape)}"
    if len(counts) != len(shape):
        raise TensoropError(f"{problem}; they need its rank, with 1 along an axis that shares one")
    block = []
    for size, count in zip(shape, counts, strict=True):
        if count in (1, size):
            block.append(1 if count == size else max(size, 1))
        elif given and count == -(-size // given):
            block.append(given)
        elif given:
            raise TensoropError(f"{problem} in blocks of {given}")
        elif 0 < count < size and size % count == 0:
            block.append(size // count)
        else:
            raise TensoropError(f"{problem}; if the last block is shorter, give block")
    return tuple(block)


def blocked_axes(x: Scaled[Any]) -> list[int]:
    """Those along which the codes cannot be cut without regard to their blocks."""
    if not x.scale:
        return []
    sizes = zip(x.scale.shape, x.codes.shape, strict=False)
    return [axis for axis, (count, size) in enumerate(sizes) if 1 < count < size]
