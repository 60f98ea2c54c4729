"""Hex images, as Verilog's $readmemh reads and $writememh writes them."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from ..dtypes import Array, DType, unsigned
from ..errors import Note, TensoropError
from ..tensor import Spec, Tensor, TextTensor
from . import text
from .contents import Contents, File, Hints
from .raw import dtype_and_spec, shaped

_MAX_DIGITS = 16384  # of a word
_BLOCK = 1 << 15  # digits unpacked at a time
_UNKNOWN = 16  # the value that stands for an x or z digit
_DIGIT_VALUES = bytes.maketrans(b"0123456789abcdefxz", bytes([*range(16), _UNKNOWN, _UNKNOWN]))
_WORD = re.compile(r"[0-9a-fxz][0-9a-fxz_]*")
_ADDRESS = re.compile(r"@[0-9a-f][0-9a-f_]*")


@dataclass(frozen=True)
class _Layout:
    """How elements lie in words. The first is in the lowest bits, unless `big`."""

    bits: int  # that an element takes
    lanes: int  # elements in a word
    signed: bool
    big: bool


def open_hex(file: File, bits: int | None = None, big: bool = False) -> Contents:
    """`bits` is an element's width in the image, where the user gave it."""
    return Contents.lone(partial(_read, file.content, bits, big))


def open_big(file: File, bits: int | None = None) -> Contents:
    return open_hex(file, bits, big=True)


def _read(content: Array, bits: int | None, big: bool, hints: Hints) -> Tensor:
    dtype, spec = dtype_and_spec(hints, "a hex image")
    bits = bits or (4 if dtype.width == 4 else None)
    source = text.uncommented(text.decode(content)).replace(",", " ").lower()
    words, padded = _words(source, bits or dtype.bits)
    count, width = len(words), 4 * words.shape[1]
    if spec and not bits and width < dtype.bits and count * width == spec.size * dtype.bits:
        words = words.reshape(spec.size, dtype.bits // width, width // 4)  # an element spans words
        words = (words if big else words[:, ::-1]).reshape(spec.size, dtype.bits // 4)
    layout = _layout(words, padded, bits, big, dtype, spec)
    if spec and len(words) != (needed := -(-spec.size // layout.lanes)):
        raise TensoropError(
            f"ends at line {text.last_line(source)} after {count:,} {width}-bit words, and {spec} "
            f"needs {needed:,}. Elements of another width, such as 12 bits, are given as FILE:hex12"
        )
    data, unknown = _elements(words, layout, dtype)
    size = spec.size if spec else data.size
    if data[size:][~unknown[size:]].view(np.uint8).any():
        raise TensoropError(
            f"its last word holds values beyond the {size:,} of {spec}; spare lanes must be "
            "zero or x. Is the lane order right (FILE:hex or FILE:hex-big)?"
        )
    tensor, unknown = shaped(data[:size], dtype, spec), unknown[:size]
    if not bits and layout.bits < dtype.bits and layout.signed and (tensor.data < 0).any():
        message = f"{width}-bit words are read as signed; FILE:hex{dtype.bits} reads them unsigned"
        warnings.warn(message, Note, stacklevel=1)
    if not unknown.any():
        return tensor
    if not hints.like:
        raise _first_unknown(source, int(unknown.argmax()) // layout.lanes * count // len(words))
    return TextTensor(tensor.data, dtype, unknown=unknown.reshape(tensor.shape))


def _first_unknown(source: str, word: int) -> TensoropError:
    places = (index for index, token in enumerate(text.tokens(source)) if token[0] != "@")
    index = next(islice(places, word, None))
    return text.fault(source, index, f"(word {word}) has x or z digits, which stand for no value")


def _words(source: str, element_bits: int) -> tuple[Array, bool]:
    """The value of each digit, a word in each row, and whether all were written at full width."""
    # A simulator's 0x12 has an unknown digit, so 0x is C's prefix only if every word has it.
    if not re.search(r"(?<!\S)(?!0x[0-9a-f]|@)\S", source):
        source = re.sub(r"(?<!\S)0x", "", source)
    count, widths = 0, set[int]()
    for index, token in enumerate(text.tokens(source)):
        if token[0] == "@" and _ADDRESS.fullmatch(token):
            if int(token[1:].replace("_", ""), 16) != count:
                raise text.fault(source, index, f"skips or repeats words; the next is @{count:x}")
            continue
        if not _WORD.fullmatch(token):
            raise text.fault(source, index, f"(word {count}) is not hex")
        widths.add(digits := len(token) - token.count("_"))
        if digits > _MAX_DIGITS or (len(widths) > 1 and 4 * max(widths) > element_bits + 3):
            rule = f"words wider than an element must be of one width, up to {_MAX_DIGITS:,} digits"
            raise text.fault(source, index, f"has {digits} digits; {rule}")
        count += 1
    width, image = max(widths, default=1), bytearray()
    for token in text.tokens(source.replace("_", "")):
        if token[0] != "@":
            image += token.zfill(width).encode().translate(_DIGIT_VALUES)
    return np.frombuffer(image, np.uint8).reshape(count, width), len(widths) == 1


def _layout(
    words: Array, padded: bool, bits: int | None, big: bool, dtype: DType, spec: Spec | None
) -> _Layout:
    width, signed = 4 * words.shape[1], dtype.kind == "int"
    if bits:
        return _Layout(bits, max(width // bits, 1), signed, big)
    if width < dtype.bits:  # a narrow memory, or numbers without their leading zeros
        return _Layout(width, 1, signed and padded, big)
    if width % dtype.bits or (spec and len(words) == spec.size > 1):
        return _Layout(width, 1, signed, big)
    return _Layout(dtype.bits, width // dtype.bits, signed, big)


def _elements(words: Array, layout: _Layout, dtype: DType) -> tuple[Array, Array]:
    """The element in every lane, and which of them have unknown digits."""
    data = np.empty((len(words), layout.lanes), dtype.storage)
    unknown = np.empty(data.shape, bool)
    step = max(_BLOCK // words.shape[1], 1)
    for start in range(0, len(words), step):
        digits = words[start : start + step, ::-1, None]  # from here on the lowest bits come first
        bits = _lanes((digits >> np.arange(4, dtype=np.uint8)) & 1, layout, start)
        undefined = _lanes(np.repeat(digits == _UNKNOWN, 4, axis=2), layout, None)
        kept, extra = bits[..., : dtype.bits], bits[..., dtype.bits :]
        extended = layout.signed & kept[..., -1] & extra.all(axis=2)
        if (wrong := np.flatnonzero((extra.any(axis=2) & (extended == 0)).any(axis=1))).size:
            hint = "; if the digits are binary, dump with $writememh" if words.max() == 1 else ""
            raise TensoropError(
                f"word {start + wrong[0]:,} holds a value that {dtype} cannot{hint}"
            )
        fill = np.repeat(kept[..., -1:] & layout.signed, dtype.bits - kept.shape[2], axis=2)
        packed = np.packbits(np.concatenate([kept, fill], axis=2), axis=2, bitorder="little")
        data[start : start + step] = packed.view(dtype.storage.newbyteorder("<"))[..., 0]
        unknown[start : start + step] = undefined[..., : dtype.bits].any(axis=2)
    return data.ravel(), unknown.ravel()


def _lanes(digit_bits: Array, layout: _Layout, first_word: int | None) -> Array:
    """Bits by word, lane and place. With `first_word`, a set bit outside the lanes is refused."""
    bits, used = digit_bits.reshape(len(digit_bits), -1), layout.lanes * layout.bits
    if first_word is not None and (wrong := np.flatnonzero(bits[:, used:].any(axis=1))).size:
        raise TensoropError(f"word {first_word + wrong[0]:,} has more than {used} bits")
    bits = np.pad(bits[:, :used], [(0, 0), (0, max(used - bits.shape[1], 0))])
    lanes = bits.reshape(len(bits), layout.lanes, layout.bits)
    return lanes[:, ::-1] if layout.big else lanes


def write(tensor: Tensor, word_bits: int | None = None, big: bool = False) -> Iterator[bytes]:
    """Lines for $readmemh, in two's complement. A word is never narrower than an element, and the
    last one is filled with zeros."""
    dtype = tensor.dtype
    bits = 4 if dtype.width == 4 else dtype.bits
    lanes, spare = divmod(max(word_bits or 0, bits), bits)
    if spare:
        raise TensoropError(f"a word of {word_bits} bits holds no whole number of {dtype} elements")
    data, step = tensor.dense().reshape(-1), lanes << 16
    for start in range(0, data.size, step):
        block = data[start : start + step].view(unsigned(dtype.size).storage)
        table = np.pad(block, (0, -block.size % lanes)).reshape(-1, lanes)
        image = (table if big else table[:, ::-1]).astype(block.dtype.newbyteorder(">")).tobytes()
        lines = image.hex("\n", lanes * dtype.size).encode() + b"\n"
        yield re.sub(rb".(.)", rb"\1", lines) if bits == 4 else lines


def write_big(tensor: Tensor, word_bits: int | None = None) -> Iterator[bytes]:
    return write(tensor, word_bits, big=True)
