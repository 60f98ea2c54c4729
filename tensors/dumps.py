"""Collections of named tensors: a file, a sharded checkpoint or a folder."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from . import npy, safetensors
from .dtypes import DType
from .errors import TensoropError, about, unknown
from .files import (
    DUMP_SUFFIXES,
    HEADED_SUFFIXES,
    TensorFile,
    open_file,
    open_reference,
    split_reference,
)
from .quant import Quant
from .tensor import Shape, Spec, Tensor

_INDEX_SUFFIX = ".index.json"
_MAX_INDEX = 100 << 20
_COMMENTS_AND_VALUES = re.compile(rb"(#|//).*|nan|inf(inity)?|ind|true|false", re.IGNORECASE)
Opener = Callable[[str], TensorFile]


class Source(NamedTuple):
    """Where a tensor lies. `read` takes a dtype, a shape and a spec, as `TensorFile.read` does."""

    read: Callable[[DType | None, Shape | None, Spec | None], Tensor]
    inner_name: str | None = None  # in its own file: empty if it has none, None if not yet known
    headerless: bool = False


@dataclass(frozen=True)
class Dump:
    """Tensors by name, read only when asked for. `dtype`, `shape` and `quant` override theirs."""

    label: str
    sources: Mapping[str, Source]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    dtype: DType | None = None
    shape: Shape | None = None
    quant: Callable[[Quant | None], Quant | None] = lambda stored: stored

    def read(self, name: str, like: Spec | None = None) -> Tensor:
        tensor = self.sources[name].read(self.dtype, self.shape, like)
        with about(self.label):
            return tensor.with_quant(self.quant(tensor.quant))

    @staticmethod
    def of(tensors: Mapping[str, Tensor], label: str) -> "Dump":
        def source(tensor: Tensor) -> Source:
            return Source(lambda dtype, shape, like: tensor)

        return Dump(label, {name: source(tensor) for name, tensor in tensors.items()})


def open_dump(reference: str) -> Dump:
    """A file, an index of shards or a folder, or with `:NAME` one tensor of it."""
    path, name = split_reference(reference)
    opener = lru_cache(32)(open_file)  # every mapped file holds a descriptor
    if os.path.isdir(path):
        with about(path):
            files = list(walk_files(path))
        sources = _folder(path, files, opener)
    elif path.lower().endswith(".json"):
        sources, _ = _shards(path, opener)
    else:
        file, name = open_reference(reference)
        stem = "out" if path == "-" else os.path.splitext(os.path.basename(path))[0]
        names = file.names if name is None else [name]
        sources = {n or stem: Source(partial(file.read, n), n, file.is_dump) for n in names}
        return Dump(reference, sources, file.metadata)
    if name is not None and name not in sources:
        with about(path):
            raise unknown("tensor", name, sources)
    return Dump(reference, sources if name is None else {name: sources[name]})


def natural_key(name: str) -> list[str | tuple[int, str]]:
    """Sorts layer2 before layer10."""
    parts = re.split(r"0*([0-9]+)", name)
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)]


def _source(opener: Opener, path: str, name: str | None, headerless: bool = False) -> Source:
    return Source(lambda *overrides: opener(path).read(name, *overrides), name, headerless)


def _shards(path: str, opener: Opener) -> tuple[dict[str, Source], set[str]]:
    """The tensors that an index lists, and the files that hold them."""
    import json

    with about(path), open(path, "rb") as file:
        try:
            shards = json.loads(file.read(_MAX_INDEX))["weight_map"]
            relative = {name: os.path.normpath(shard) for name, shard in shards.items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise TensoropError("is no index of shards: a JSON object with a weight_map") from None
        # By name alone, since model caches link each shard to a file elsewhere.
        for shard in set(relative.values()):
            if os.path.isabs(shard) or shard.split(os.sep)[0] == os.pardir:
                raise TensoropError(f"the shard {shard!r} lies outside the index's folder")
    paths = {name: os.path.join(os.path.dirname(path), shard) for name, shard in relative.items()}
    return {name: _source(opener, shard, name) for name, shard in paths.items()}, {*paths.values()}


def walk_files(folder: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Files at any depth, without hidden ones. A broken link counts, so that it is not lost."""
    if (real := os.path.realpath(folder)) in ancestors:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from walk_files(entry.path, ancestors | {real})
        elif entry.is_file() or not os.path.exists(entry.path):
            yield entry.path


def _folder(folder: str, files: list[str], opener: Opener) -> dict[str, Source]:
    """A file's only tensor is named after the file, and one of several FILE:NAME."""
    sources: dict[str, Source] = {}

    def add(name: str, source: Source) -> None:
        if sources.setdefault(name, source) is not source:
            raise TensoropError(f"{folder}: two files give a tensor the name {name!r}")

    def relative(path: str) -> str:
        return path[len(folder) :].lstrip(os.sep).replace(os.sep, "/")

    sharded: set[str] = set()
    for index in (path for path in files if path.lower().endswith(_INDEX_SUFFIX)):
        listed, shards = _shards(index, opener)
        sharded |= shards
        prefix = relative(index).removesuffix(os.path.basename(index))
        for name, source in listed.items():
            add(prefix + name, source)
    for path in files:
        if path in sharded or not (kind := _kind(path)):
            continue
        stem, suffix = os.path.splitext(relative(path))
        stem += "" if suffix.lower() in (*HEADED_SUFFIXES, *DUMP_SUFFIXES) else suffix
        names = opener(path).names if kind == "several" else [None]
        for inner in names:
            source = _source(opener, path, inner, kind == "headerless")
            add(stem if len(names) == 1 else f"{stem}:{inner}", source)
    return sources


def _kind(path: str) -> str | None:
    """Whether a file in a folder may hold one tensor or several, or is of another kind."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in HEADED_SUFFIXES:
        return "one" if suffix == ".npy" else "several"
    with about(path), open(path, "rb") as file:
        head = file.read(256)
    if head.startswith(npy.MAGIC):
        return "one"
    if safetensors.recognise(head) and head[9:10] == b'"':
        return "several"
    is_text = DUMP_SUFFIXES.get(suffix) == "text"
    return "headerless" if suffix in DUMP_SUFFIXES and not (is_text and _is_prose(head)) else None


def _is_prose(head: bytes) -> bool:
    """Whether the first line has letters that no number, decimal or hex, could have."""
    first_line = _COMMENTS_AND_VALUES.sub(b"0", head).lstrip(b"0 \t\r\n").partition(b"\n")[0]
    return bool(re.search(rb"[g-oq-wy]", first_line, re.IGNORECASE))


def holds_tensors(path: str) -> bool:
    """Whether this is an existing file that a folder's dump would take in."""
    return os.path.isfile(path) and (path.lower().endswith(_INDEX_SUFFIX) or bool(_kind(path)))
