"""Opening tensor files. Content decides the format; a name helps only where there is no header."""

import atexit
import mmap
import os
import stat
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import IO, Any

import numpy as np

from . import npy, safetensors
from .dtypes import Array, DType
from .errors import TensoropError, about, unknown
from .tensor import Shape, Spec, Tensor

# Formats without a header. Having no tensors to name, they are chosen by FILE:FORMAT.
DUMP_FORMATS = ("raw", "text", "hex", "hex-big")
DUMP_SUFFIXES = {
    **dict.fromkeys((".bin", ".raw"), "raw"),
    **dict.fromkeys((".txt", ".csv", ".tsv"), "text"),
    **dict.fromkeys((".hex", ".mem", ".memh", ".vmem"), "hex"),
}
HEADED_SUFFIXES = (".npy", ".npz", ".safetensors")
PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle")
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")

_MAP_FROM = 1 << 18  # a mapping holds a file descriptor, and a folder may have thousands of files


@dataclass(frozen=True)
class TensorFile:
    """An opened file. A .npy or a dump holds one tensor, whose name is empty."""

    path: str
    format: str  # npy, npz, safetensors or one of DUMP_FORMATS
    names: tuple[str, ...]
    _read: Callable[[str, DType | None, Shape | None], Tensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)  # a golden's case

    @property
    def is_dump(self) -> bool:
        """Whether the type and shape must come from elsewhere."""
        return self.format in DUMP_FORMATS

    def read(
        self,
        name: str | None = None,
        dtype: DType | None = None,
        shape: Shape | None = None,
        like: Spec | None = None,
    ) -> Tensor:
        """A tensor by name, or the only one, mapped where the format allows.

        `dtype` and `shape` describe a dump, and reinterpret the bits of any other file. `like`
        supplies whichever of them is not given, to a dump alone.
        """
        if like and self.is_dump:
            dtype, shape = dtype or like.dtype, like.shape if shape is None else shape
        with about(self.path):
            return _reinterpret(self._read(self._resolve(name), dtype, shape), dtype, shape)

    @cached_property
    def _name_set(self) -> frozenset[str]:
        return frozenset(self.names)

    def _resolve(self, name: str | None) -> str:
        if name in self._name_set:
            return str(name)
        if name is not None and self.names == ("",):
            if self.is_dump:
                raise unknown("dump format", name, DUMP_FORMATS)
            raise TensoropError(f"holds one tensor without a name; leave out :{name}")
        if name is not None:
            raise unknown("tensor", name, self.names)
        if len(self.names) == 1:
            return self.names[0]
        if not self.names:
            raise TensoropError("holds no tensors")
        listed = ", ".join(self.names[:5]) + (", ..." if len(self.names) > 5 else "")
        raise TensoropError(f"holds {len(self.names)} tensors ({listed}); pick one as FILE:NAME")


def load_tensor(
    reference: str, dtype: DType | None = None, shape: Shape | None = None, like: Spec | None = None
) -> Tensor:
    """The tensor that `FILE`, `FILE:NAME` or `-` stands for. FILE may be an index of shards."""
    path, name = split_reference(reference)
    if name and name not in DUMP_FORMATS and path.lower().endswith(".json"):
        from .dumps import open_dump

        return open_dump(reference).sources[name].read(dtype, shape, like)
    file, name = open_reference(reference)
    return file.read(name, dtype, shape, like)


def open_reference(reference: str) -> tuple[TensorFile, str | None]:
    """The file in a reference, and the name of the tensor if it picks one."""
    path, name = split_reference(reference)
    file = open_file(path, name if name in DUMP_FORMATS else None)
    return file, None if file.is_dump and name in DUMP_FORMATS else name


def split_reference(reference: str) -> tuple[str, str | None]:
    """Both paths and names may hold colons, so the path is the longest start that exists."""
    path = reference
    while path != "-" and not os.path.lexists(path):
        path, colon, _ = path.rpartition(":")
        if not colon:
            return reference, None
    return path, reference[len(path) + 1 :] or None


def open_file(path: str | os.PathLike[str], dump_format: str | None = None) -> TensorFile:
    """Open a file, a pipe or `-`. `dump_format` applies if it turns out to have no header."""
    path = os.fspath(path)
    if not path:
        raise TensoropError("the name of an input is empty")
    shown = "standard input" if path == "-" else path
    with about(shown):
        if path == "-":
            if sys.stdin is None:
                raise TensoropError("is closed")
            return _identify(shown, _spooled_input(sys.stdin.buffer), dump_format)
        if "\0" in path:
            raise TensoropError("not a file name")
        with open(path, "rb") as stream:
            mode = os.fstat(stream.fileno()).st_mode
            if stat.S_ISCHR(mode):
                raise TensoropError("is a device, not a file")
            with stream if stat.S_ISREG(mode) else _spool(stream) as file:
                return _identify(shown, file, dump_format)


def _spool(stream: IO[bytes]) -> IO[bytes]:
    """A pipe's content as a file that can be mapped. Having no name, it is never left behind."""
    import shutil
    import tempfile

    if stream.isatty():
        raise TensoropError("is a terminal; pipe a file in, or name one")
    with about(f"copying it to {tempfile.gettempdir()} (TMPDIR names another folder)"):
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        shutil.copyfileobj(stream, copy, 1 << 20)
        copy.flush()
    return copy


@lru_cache(1)  # so that -:a and -:b can both be read
def _spooled_input(stream: IO[bytes]) -> IO[bytes]:
    copy = _spool(stream)
    atexit.register(copy.close)
    return copy


def _identify(path: str, stream: IO[bytes], dump_format: str | None) -> TensorFile:
    content = _content(stream)
    head = content[:4096].tobytes()
    suffix = os.path.splitext(path)[1].lower()
    if head.startswith(npy.MAGIC):
        return TensorFile(path, "npy", ("",), lambda name, dtype, shape: npy.read(content, dtype))
    if head.startswith(ZIP_MAGICS):
        from .npz import Archive

        archive = Archive(content)
        return TensorFile(
            path, "npz", tuple(archive.members), lambda name, dtype, _: archive.read(name, dtype)
        )
    # Raw integers can begin as safetensors does, so a dump's name makes the test stricter.
    named_dump = dump_format or suffix in DUMP_SUFFIXES
    if safetensors.recognise(head) and (head[9:10] == b'"' or not named_dump):
        source = stream.name if isinstance(stream.name, str) else f"/dev/fd/{stream.fileno()}"
        reader = safetensors.Reader(source, content)
        names = tuple(reader.entries)
        return TensorFile(
            path, "safetensors", names, lambda name, *_: reader.read(name), reader.metadata
        )
    refuse_lfs_pointer(head)
    if not head and not named_dump:
        raise TensoropError("is empty")
    if not dump_format and suffix in (*HEADED_SUFFIXES, *PICKLE_SUFFIXES):
        raise TensoropError(_mislabelled(head, suffix))
    if path.lower().endswith(".index.json"):
        raise TensoropError("is an index of shards; pick one of its tensors as FILE:NAME")

    from . import headerless

    kind = dump_format or headerless.guess_format(head, DUMP_SUFFIXES.get(suffix))
    return TensorFile(
        path, kind, ("",), lambda name, dtype, shape: headerless.read(content, kind, dtype, shape)
    )


def refuse_lfs_pointer(head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise TensoropError("is a Git LFS pointer, not the data; fetch that with git lfs pull")


def _content(stream: IO[bytes]) -> Array:
    if os.fstat(stream.fileno()).st_size < _MAP_FROM:
        stream.seek(0)
        return np.frombuffer(stream.read(), np.uint8)
    return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def _mislabelled(head: bytes, suffix: str) -> str:
    if suffix in PICKLE_SUFFIXES or head[:2] in (b"\x80\x02", b"\x80\x04", b"\x80\x05"):
        return "is a pickle, which is never loaded; save the tensor as .npy or safetensors"
    return (
        f"has no {suffix} header: it is cut short or mislabelled. "
        "If it is a dump, give it as FILE:raw, FILE:text or FILE:hex"
    )


def _reinterpret(tensor: Tensor, dtype: DType | None, shape: Shape | None) -> Tensor:
    if dtype and dtype is not tensor.dtype:
        if dtype.size != tensor.dtype.size:
            raise TensoropError(
                f"its {tensor.dtype} bits cannot be read as {dtype}, which has another size; "
                "to convert values, use tensorop run cast"
            )
        storage = dtype.storage.newbyteorder("=" if tensor.data.dtype.isnative else "S")
        tensor = Tensor(tensor.data.view(storage), dtype)
    if shape is not None and shape != tensor.shape:
        if Spec(tensor.dtype, shape).size != tensor.data.size:
            raise TensoropError(f"its {tensor.spec} cannot take the shape {list(shape)}")
        tensor = Tensor(tensor.data.reshape(shape), tensor.dtype).with_quant(tensor.quant)
    return tensor
