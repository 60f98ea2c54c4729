"""A tensor: stored elements with their type and quantization."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from .dtypes import FLOAT4, Array, DType, find_dtype, from_numpy
from .errors import TensoropError
from .packing import from_bytes, low_bits, packed_size, unpack
from .quant import Quant, parse_quant
from .rounding import decode

Shape = tuple[int, ...]
Box = tuple[slice, ...]

MAX_RANK = 32
MAX_ELEMENTS = 2**48


class Spec(NamedTuple):
    """All that a file's header says of a tensor."""

    dtype: DType
    shape: Shape
    quant: Quant | None = None

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}" + (f" ({self.quant})" if self.quant else "")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def file_bytes(self) -> int:
        return packed_size(self.size, self.dtype)

    def to_json(self) -> dict[str, Any]:
        quant = {"quant": self.quant.to_json()} if self.quant else {}
        return {"dtype": self.dtype.name, "shape": list(self.shape), **quant}


@dataclass(slots=True, eq=False)
class Tensor:
    """`data` holds `dtype.storage` in any memory or byte order; `numpy.asarray` gives numbers."""

    data: Array
    dtype: DType
    quant: Quant | None = None

    @property
    def shape(self) -> Shape:
        return tuple(self.data.shape)

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.data.shape, self.quant)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.data
        if not self.dtype.in_numpy:
            import ml_dtypes

            array = np.asarray(array, self.dtype.storage)
            bits = low_bits(array, self.dtype) if self.dtype.padding else array
            array = bits.view(getattr(ml_dtypes, self.dtype.name))
        return np.array(array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        from .dlpack import export

        return export(self.data, self.dtype, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()

    def __getitem__(self, box: Box) -> "Tensor":
        """The part inside a box of leading axes, with its share of the quantization."""
        quant = self.quant and self.quant.within(box, self.data.shape)
        index: Any = (*box, ...)  # the ellipsis keeps a scalar an array
        return Tensor(self.data[index], self.dtype, quant)

    @np.errstate(invalid="ignore")  # widening a signalling NaN
    def values(self) -> Array:
        """The numbers, exactly: float64 for floats, and integers or codes as they are."""
        if not self.dtype.is_float:
            return np.asarray(self.data, self.dtype.storage)
        return np.asarray(decode(self.data, self.dtype), np.float64)

    def real_values(self) -> Array:
        """What the elements stand for, as float64."""
        values = np.asarray(self.values(), np.float64)
        return self.quant.reals(values) if self.quant else values

    def with_quant(self, quant: Quant | None) -> "Tensor":
        if quant:
            quant.check(self.dtype, self.shape)
        return Tensor(self.data, self.dtype, quant)

    def reshaped(self, shape: Shape) -> Self:
        return replace(self, data=self.data.reshape(shape))

    def dense(self) -> Array:
        """The stored elements in C order and the machine's byte order, copied only if need be."""
        return np.asarray(self.data, self.dtype.storage, order="C")


@dataclass(slots=True, eq=False)
class TextTensor(Tensor):
    """A tensor that was read from text, which may say less than the elements do."""

    text: str = ""  # the numbers as they were printed
    unknown: Array | None = None  # true where a simulator wrote x or z, and the element is no value

    def with_quant(self, quant: Quant | None) -> "Tensor":
        return replace(self, quant=Tensor.with_quant(self, quant).quant)


def as_tensor(value: Any) -> Tensor:
    """Wrap an array of any framework, copying it only if it is on a device."""
    if type(value) is np.ndarray:
        dtype = from_numpy(value.dtype)
        if dtype.padding:
            return Tensor(from_bytes(value, dtype), dtype)
        return Tensor(value if dtype.in_numpy else value.view(dtype.storage), dtype)
    if isinstance(value, Tensor):
        return value
    # A caller who holds a framework's tensor has imported that framework.
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(value, torch)
    if cupy and isinstance(value, cupy.ndarray):
        return as_tensor(value.get())
    if value is None or callable(value):
        raise TensoropError(f"not an array, but {'None' if value is None else 'a function'}")
    if np.ma.is_masked(value):
        raise TensoropError("masked arrays are not supported; fill the masked elements first")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        if not hasattr(value, "__dlpack__"):
            raise TensoropError(f"not an array: {error}") from None
        array = None
    if array is not None and not (array.dtype == object and hasattr(value, "__dlpack__")):
        return as_tensor(array)
    from .dlpack import take

    return Tensor(*take(value))


def _from_torch(value: Any, torch: Any) -> Tensor:
    try:
        value = value.detach()
        if value.is_quantized:
            return _from_torch(value.int_repr(), torch).with_quant(_torch_quant(value, torch))
        if str(value.dtype) == f"torch.{FLOAT4}_x2":
            return Tensor(unpack(value.cpu().view(torch.uint8).numpy(), FLOAT4), FLOAT4)
        dtype = find_dtype(str(value.dtype).removeprefix("torch."))
        if value.layout != torch.strided:
            value = value.to_dense()
        bits = value.resolve_neg().cpu().view(getattr(torch, dtype.storage.name))
        return Tensor(bits.numpy(), dtype)
    except (TensoropError, RuntimeError, TypeError) as error:
        raise TensoropError(f"a torch tensor: {error}") from None


def _torch_quant(value: Any, torch: Any) -> Quant:
    if value.qscheme() == torch.per_tensor_affine:
        return parse_quant({"scale": value.q_scale(), "zero_point": value.q_zero_point()})
    scales, zero_points = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    fields = {"scale": scales.tolist(), "zero_point": zero_points.tolist()}
    return parse_quant(fields | {"axis": value.q_per_channel_axis()})


def check_shape(sizes: Sequence[Any]) -> Shape:
    """A shape from outside, once it is known to be one that numpy can hold."""
    if len(sizes) > MAX_RANK:
        raise TensoropError(f"a tensor has at most {MAX_RANK} axes, not {len(sizes)}")
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise TensoropError(f"{list(sizes)} is not a shape")
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise TensoropError(f"shape {list(sizes)} is beyond the limit of 2^48 elements")
    return tuple(sizes)


def dense_strides(shape: Sequence[int]) -> Shape:
    """The elements between neighbours along each axis, in C order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def index_of(flat: int, shape: Shape) -> tuple[int, ...]:
    """The index of the element at a C-order position."""
    return tuple(map(int, np.unravel_index(flat, shape)))


def boxes(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut a shape into consecutive C-order pieces of at most `limit` elements."""
    if math.prod(shape) <= limit:
        yield ()
        return
    axis, stride = next((a, n) for a, n in enumerate(dense_strides(shape)) if n <= limit)
    step = limit // stride
    for index in product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*(slice(i, i + 1) for i in index), slice(start, min(start + step, shape[axis])))
