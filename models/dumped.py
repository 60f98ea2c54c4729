"""A model's tensors in a dump: by the names, types and layouts in which runtimes write them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..checks.compare.matching import Selection
from ..tensors.dtypes import FLOAT32
from ..tensors.dumps import Dump
from ..tensors.errors import TensoropError
from ..tensors.formats.contents import Hints
from ..tensors.rounding import encode, saturate
from ..tensors.tensor import Shape, Spec, Tensor
from .graph import Declared, Graph

_OFF_GRID = 0.05  # of a step: what float32 or float16 may lose of a dequantized value


def sanitized(name: str) -> str:
    return re.sub(r"[^0-9A-Za-z]+", "_", name).strip("_")


def match_names(graph: Graph, dump: Dump, selection: Selection) -> dict[str, tuple[str, str]]:
    """For each of the graph's tensors that is dumped, its name there and how the two matched."""
    tensors, spellings, taken = graph.tensors, {}, set()
    matched: dict[str, tuple[str, str]] = {}
    for key, source in dump.sources.items():
        name = selection.renamed(key)
        in_folder = name.rpartition("/")[2] if source.file else name
        spellings[key] = [name, selection.renamed(source.inner_name or key), in_folder]
    own = _unambiguous((name, name) for name in (*tensors, *graph.constants))
    short = _unambiguous((sanitized(name), name) for name in own)
    ways: dict[str, Callable[[str], str | None]] = {
        "by name": own.get,
        "by sanitized name": lambda name: short.get(sanitized(name)),
        "by index": lambda name: graph.aliases.get(re.sub(r"(?<!\d)0+(?=\d)", "", name)),
    }
    for how, find in ways.items():
        for key, names in spellings.items():
            if key in taken or not (tensor := next(filter(None, map(find, names)), None)):
                continue
            if tensor in matched and matched[tensor][1] == how:
                raise TensoropError(f"{matched[tensor][0]!r} and {key!r} both stand for {tensor!r}")
            matched.setdefault(tensor, (key, how))
            taken.add(key)
    return {name: matched[name] for name in tensors if name in matched}


def _unambiguous(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    groups = defaultdict(set)
    for key, name in pairs:
        groups[key].add(name)
    return {key: names.pop() for key, names in groups.items() if len(names) == 1}


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass
class Dumped:
    """`places` has each tensor's dump and its name there. `forms` counts what was converted."""

    places: Mapping[str, tuple[Dump, str]]
    channels_last: frozenset[str] = frozenset()  # the tensors that are so, if they have four axes
    forms: Counter[str] = field(default_factory=Counter)
    images: set[str] = field(default_factory=set)  # those of four axes that were read

    def read(self, name: str, like: Spec) -> Tensor:
        """The tensor as the graph has it, or else as it is, for a check to say what differs."""
        dump, key = self.places[name]
        is_moved = len(like.shape) == 4 and name in self.channels_last
        shape = (like.shape[0], *like.shape[2:], like.shape[1]) if is_moved else like.shape
        try:
            x = dump.read(key, Spec(like.dtype, shape))
        except TensoropError as error:
            try:  # some tools write every tensor as float32
                x = dump.read(key, Spec(FLOAT32, shape))
            except TensoropError:
                raise error from None
        if len(like.shape) == 4:
            self.images.add(name)
        if x.shape != shape and _squeezed(x.shape) in (_squeezed(shape), [like.size]):
            x = Tensor(x.data.reshape(shape), x.dtype, x.quant)
        if is_moved and x.shape == shape:
            self.forms["channels last"] += 1
            x = Tensor(np.moveaxis(x.data, 3, 1), x.dtype, x.quant)
        if x.shape == like.shape and x.dtype is not like.dtype:
            x = self._converted(x, like)
        is_like = x.dtype is like.dtype and x.shape == like.shape
        return Tensor(x.data, x.dtype, x.quant or like.quant) if is_like else x

    def read_input(self, name: str, declared: Declared | None) -> Tensor:
        """Its sizes may differ from those declared: it may be resized, or channels last."""
        x = self.read_declared(name, declared)
        if not declared:
            return x
        fits = all(size in (-1, own) for size, own in zip(declared.shape, x.shape, strict=False))
        if len(x.shape) != len(declared.shape) or (fits and x.dtype is not declared.dtype):
            wanted = f"{declared.dtype} {list(declared.shape)}".replace("-1", "any")
            raise TensoropError(f"the model's input {name} is {wanted}, not {x.spec}")
        return x

    def read_declared(self, name: str, declared: Declared | None) -> Tensor:
        """A tensor that no node here computed. Of its open sizes, the last takes what is left."""
        dump, key = self.places[name]
        if not declared:
            return dump.read(key)
        shape = list(declared.shape)
        if -1 in shape:
            if dump.sources[key].headerless:
                size = dump.sources[key].read(Hints(declared.dtype)).data.size
                last = len(shape) - 1 - shape[::-1].index(-1)
                shape = [abs(size) for size in shape]
                shape[last] = size // max(math.prod(shape), 1)
            else:
                shape = list(dump.read(key, listing=True).shape)
                if len(shape) + 1 == len(declared.shape) and declared.shape[0] in (-1, 1):
                    shape.insert(0, 1)  # a batch of one
                if len(shape) == 4 and name in self.channels_last:
                    shape.insert(1, shape.pop())
        return self.read(name, Spec(declared.dtype, tuple(shape), declared.quant))

    @np.errstate(all="ignore")
    def _converted(self, x: Tensor, like: Spec) -> Tensor:
        """Dequantized codes, or values in another type, in the graph's type if nothing is lost."""
        values = x.real_values()
        if like.quant and x.dtype.is_float:
            rank = len(like.shape)
            steps = values / like.quant.scales(rank) + like.quant.zero_points(rank)
            codes = saturate(np.rint(np.nan_to_num(steps)), like.dtype)
            if (np.abs(steps - codes) <= _OFF_GRID).all():
                self.forms["dequantized"] += 1
                return Tensor(codes, like.dtype)
        dtype = like.dtype
        data = encode(values, dtype) if dtype.is_float else values.astype(dtype.storage)
        converted = Tensor(data, dtype)
        if np.array_equal(converted.values(), values, equal_nan=True):
            self.forms[f"{dtype} written as {x.dtype}"] += 1
            return converted
        return x
