"""Tensors and goldens in the formats that testbenches read."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from ...tensors import formats
from ...tensors.blocks import split
from ...tensors.dumps import Dump, natural_key
from ...tensors.errors import TensoropError, about
from ...tensors.files import open_file, split_reference
from ...tensors.folders import classify, walk_files
from ...tensors.output import atomic_output, is_marked, mark_as_ours
from ...tensors.tensor import Tensor
from ..case import Case
from ..goldens import golden_of
from ..suites.expansion import file_name
from .bundle import c_bundle
from .constants import case_constants, requantization_images
from .headers import c_header, unique_names, verilog_header

Format = Literal["npy", "raw", "c", "hex"]
_SUFFIXES = {"npy": ".npy", "raw": ".bin", "c": ".h", "hex": ".hex"}


def find_sources(references: Sequence[str]) -> dict[str, str]:
    """Each file to export, by the path that its output gets inside the output folder."""
    sources: dict[str, str] = {}
    for reference, parts in chain.from_iterable(map(_files, references)):
        target = os.path.join(*map(file_name, parts))
        if sources.setdefault(target, reference) != reference:
            raise TensoropError(f"{sources[target]} and {reference} would both become {target}")
    if not sources:
        raise TensoropError(f"no tensor files in {', '.join(references)}")
    return sources


def _files(reference: str) -> Iterator[tuple[str, list[str]]]:
    if not os.path.isdir(reference):
        path, name = split_reference(reference)
        if path.lower().endswith(".toml"):
            raise TensoropError(f"{path}: is a suite; export the files that tensorop golden writes")
        stem = "out" if path == "-" else _stem(PurePath(path).name)
        yield reference, [stem if name is None or formats.parse_choice(name) else f"{stem}.{name}"]
        return
    with about(reference):
        files = sorted(walk_files(reference), key=natural_key)
    for file in files:
        found = classify(file) if os.path.isfile(file) else None
        if found and not (found.spare or found.format.headerless or found.format is formats.SHARDS):
            if found.format is formats.PYTORCH and not open_file(file).names:
                continue  # such as a checkpoint's training_args.bin
            *folders, name = PurePath(file).relative_to(reference).parts
            yield file, [*folders, _stem(name)]


def _stem(name: str) -> str:
    stem = formats.without_suffix(name)
    return _stem(stem) if formats.by_name(name) is formats.SHARDS else stem


class _Output(NamedTuple):
    """A file to write. `size` is a number of bytes that it has at least."""

    path: str
    pieces: Callable[[], Iterable[bytes | memoryview]]
    size: int = 0


@dataclass(frozen=True)
class Exporter:
    folder: str
    format: Format
    word_bits: int | None = None
    lanes: str = "little"
    prefix: str | None = None  # of C identifiers; by default the file's name
    force: bool = False  # whether to replace files that tensorop did not write

    def export(self, target: str, dump: Dump) -> list[str]:
        """Write one source. A lone tensor or a C header is a file, and anything else a folder."""
        return self._write(self._outputs(target, dump))

    def bundle(self, dumps: Callable[[], Iterable[tuple[str, Dump]]]) -> list[str]:
        """Write one C header with a table of all these goldens, reading one at a time."""

        def goldens() -> Iterator[tuple[str, dict[str, Tensor], Case]]:
            for target, dump in dumps():
                tensors, golden = _read(dump)
                if not golden:
                    raise TensoropError(f"{dump.label}: is no golden, so it cannot be bundled")
                yield PurePath(target).as_posix(), tensors, golden

        path = os.path.join(self.folder, "cases.h")
        return self._write([_text(path, lambda: c_bundle(self.prefix or "case", goldens()))])

    def _write(self, outputs: Sequence[_Output]) -> list[str]:
        for output in outputs:
            with about(output.path):
                if not (self.force or _is_replaceable(output)):
                    raise TensoropError("is not as tensorop wrote it; to replace it, add --force")
        for path, pieces, size in outputs:
            with about(os.path.dirname(path)):
                os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with atomic_output(path, size) as file:
                file.writelines(pieces())
            mark_as_ours(path)
        return [output.path for output in outputs]

    def _outputs(self, target: str, dump: Dump) -> list[_Output]:
        tensors, golden = _read(dump)
        base, suffix = os.path.join(self.folder, target), _SUFFIXES[self.format]
        names = list(tensors)
        lone = len(names) == 1 and not golden
        if self.format == "c":
            named = {"" if lone else name: x for name, x in tensors.items()}
            title = os.path.basename(target)
            header = partial(c_header, self.prefix or title, title, named, golden)
            return [_text(base + suffix, header)]
        if lone:
            return [self._data(base + suffix, tensors[names[0]])]
        files = {name: unique + suffix for name, unique in unique_names(names, file_name).items()}
        data = [self._data(os.path.join(base, files[name]), tensors[name]) for name in names]
        if self.format == "hex":
            one_a_word = replace(self, word_bits=None)
            for name, image in requantization_images(golden).items():
                data.append(one_a_word._data(os.path.join(base, name + suffix), image))
        return data + self._descriptions(base, tensors, files, golden)

    def _data(self, path: str, tensor: Tensor) -> _Output:
        if self.format == "hex":
            format = formats.HEX_BIG if self.lanes == "big" else formats.HEX
            pieces = partial(format.write, tensor, self.word_bits)
        else:
            pieces = partial(formats.FORMATS[self.format].write, tensor)
        return _Output(path, pieces, tensor.spec.file_bytes)

    def _descriptions(
        self,
        base: str,
        tensors: Mapping[str, Tensor],
        files: Mapping[str, str],
        golden: Case | None,
    ) -> list[_Output]:
        """What the data files cannot say: shapes, quantization and the case's parameters."""
        listed = {name: {"file": files[name], **x.spec.to_json()} for name, x in tensors.items()}
        facts: dict[str, Any] = {"tensors": listed, **case_constants(golden)}
        outputs = [
            _text(os.path.join(base, "case.json"), lambda: [json.dumps(facts, indent=1), "\n"])
        ]
        if self.format == "hex":
            header = partial(verilog_header, tensors, golden)
            outputs.append(_text(os.path.join(base, "case.vh"), header))
        return outputs


def _read(dump: Dump) -> tuple[dict[str, Tensor], Case | None]:
    """A source's tensors, and its case if it is a whole golden."""
    tensors = {}
    for name in dump.sources:
        tensors[name], parts = split(dump.read(name))
        tensors |= {f"{name}:{part}": values for part, values in parts.items()}
    if not tensors:
        raise TensoropError(f"{dump.label}: holds no tensors")
    is_case = "op" in dump.metadata and split_reference(dump.label)[1] is None
    return tensors, golden_of(dump.label, tensors, dump.metadata) if is_case else None


def _text(path: str, lines: Callable[[], Iterable[str]]) -> _Output:
    return _Output(path, lambda: map(str.encode, lines()))


def _is_replaceable(output: _Output) -> bool:
    """Whether nothing would be lost: the file is absent, tensorop's own, or the same already."""
    path = output.path
    if not os.path.isfile(path) or is_marked(path) or _is_listed(path):
        return True
    with open(path, "rb") as file:
        if b" Written by tensorop export." in file.read(32):
            return True
        file.seek(0)
        is_same = all(file.read(len(piece)) == piece for piece in map(bytes, output.pieces()))
        return is_same and not file.read(1)


def _is_listed(path: str) -> bool:
    """Whether a case.json beside it has the file, and is no older. Copies lose their marks."""
    listing = os.path.join(os.path.dirname(path), "case.json")
    try:
        with open(listing, "rb") as file:
            facts = json.load(file)
        files = [tensor["file"] for tensor in facts["tensors"].values()]
        if "requantization" in facts:
            files += ["requant_multiplier.hex", "requant_shift.hex"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
    is_current = os.stat(path).st_mtime_ns <= os.stat(listing).st_mtime_ns
    return path == listing or (os.path.basename(path) in files and is_current)
