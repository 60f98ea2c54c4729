"""Strided views of memory that exists only once a backend runs the kernel."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array, DType, from_numpy, unsigned
from ...tensors.quant import Quant
from ...tensors.tensor import Shape, Spec, dense_strides


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """An argument of the job (`slot`: inputs in order, then the output), a constant, or scratch."""

    nbytes: int
    slot: int | None = None
    data: Array | None = None


class View(NamedTuple):
    """Elements of a buffer. Strides and offset count elements, not bytes."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    quant: Quant | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def laid(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> "View":
        """The same memory under another layout, starting `skip` elements further on."""
        layout = tuple(shape), tuple(strides), self.offset + skip
        return View(self.buffer, self.dtype, *layout, self.quant)

    def bits(self) -> "View":
        """The elements as unsigned integers, so that one kernel moves all types of a size."""
        return self._replace(dtype=unsigned(self.dtype.size), quant=None)

    def broadcast(self, shape: Shape) -> "View":
        kept = (s if size != 1 else 0 for size, s in zip(self.shape, self.strides, strict=True))
        return self.laid(shape, (*[0] * (len(shape) - self.rank), *kept))

    def transpose(self, *axes: int) -> "View":
        return self.laid((self.shape[a] for a in axes), (self.strides[a] for a in axes))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = count
        strides[axis] *= step
        return self.laid(shape, strides, start * self.strides[axis])

    def split(self, axis: int, *sizes: int) -> "View":
        """One axis as several, outermost first."""
        axis %= self.rank
        inner = (self.strides[axis] * stride for stride in dense_strides(sizes))
        return self.laid(
            (*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *inner, *self.strides[axis + 1 :]),
        )

    def expand(self, axis: int, size: int = 1) -> "View":
        """A new axis along which the elements repeat."""
        axis %= self.rank + 1
        return self.laid(
            (*self.shape[:axis], size, *self.shape[axis:]),
            (*self.strides[:axis], 0, *self.strides[axis:]),
        )

    def reshape(self, *shape: int) -> "View":
        """Another shape for a view that is dense in C order."""
        assert math.prod(shape) == self.size and (self.size == 0 or self.is_dense())
        return self.laid(shape, dense_strides(shape))

    def is_dense(self) -> bool:
        return merge_axes([self])[0].strides in ((), (1,))


def argument(slot: int, spec: Spec) -> View:
    strides = dense_strides(spec.shape)
    return View(Buffer(spec.nbytes, slot), spec.dtype, spec.shape, strides, 0, spec.quant)


def scratch(dtype: DType, shape: Shape) -> View:
    """Uninitialised memory that lasts for one run of the kernel description."""
    return View(Buffer(math.prod(shape) * dtype.size), dtype, shape, dense_strides(shape))


def constant(values: Array) -> View:
    data = np.asarray(values, order="C")
    buffer = Buffer(data.nbytes, data=data)
    return View(buffer, from_numpy(data.dtype), data.shape, dense_strides(data.shape))


def merge_axes(views: Sequence[View]) -> list[View]:
    """Views of one shape with unit axes dropped, and neighbours merged where all allow it."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for axis, size in enumerate(views[0].shape):
        column = [view.strides[axis] for view in views]
        if size == 1:
            continue
        if columns and columns[-1] == [stride * size for stride in column]:
            shape[-1] *= size
            columns[-1] = column
        else:
            shape.append(size)
            columns.append(column)
    return [view.laid(shape, (column[i] for column in columns)) for i, view in enumerate(views)]
