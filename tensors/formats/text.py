"""What the text formats share: comments, tokens, numbers, and errors that give the line."""

import math
import re
from array import array
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from itertools import islice
from typing import Any

import numpy as np

from ..dtypes import BOOL, INT64, Array, DType
from ..errors import TensoropError
from ..rounding import encode
from ..tensor import Shape, Spec, TextTensor

MAX_TEXT = 256 << 20

# A spreadsheet's #DIV/0! and MSVC's 1.#INF are bad values, not comments.
_COMMENT = re.compile(r"(?://|#(?![A-Z]{3}|N/A))[^\n]*|/\*(?:.*?\*/|(?P<open>.*))", re.DOTALL)


def decode(content: Array) -> str:
    if content.size > MAX_TEXT:
        raise TensoropError("a text file holds at most 256 MiB; write it raw instead")
    try:
        return str(content.data, "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise TensoropError(
            f"byte {error.start} is not UTF-8; save text as UTF-8, or give binary data as FILE:raw"
        ) from None


def uncommented(text: str) -> str:
    return _COMMENT.sub(lambda match: "/*" if match["open"] else blanked(match[0]), text)


def blanked(text: str) -> str:
    """Only the ends of lines, so that later ones keep their numbers."""
    return "\n" * text.count("\n")


def line_at(text: str, offset: int) -> int:
    return 1 + text.count("\n", 0, offset)


def last_line(text: str) -> int:
    return line_at(text, len(text.rstrip()))


def tokens(text: str) -> Iterator[str]:
    """`text.split()`, a piece at a time: a whole list takes twenty times the text's memory."""
    for piece in re.finditer(r"(?s).{1,65536}\S*", text):
        yield from piece[0].split()


def fault(text: str, index: int, problem: str) -> TensoropError:
    """The error for the `index`-th token."""
    token = next(islice(re.finditer(r"\S+", text), index, None))
    return TensoropError(f"line {line_at(text, token.start())}: {token[0][:40]!r} {problem}")


def miscount(text: str, count: int, spec: Spec) -> TensoropError:
    if not count:  # a simulator's transcript begins every line with #
        return TensoropError("is empty, apart from any comments: text after # or //")
    return TensoropError(
        f"ends at line {last_line(text)} after {count:,} values, and {spec} needs {spec.size:,}"
    )


def guess_dtype(text: str, real: DType) -> DType:
    """`real`, unless every value is written as an integer or as a truth value."""
    if re.match(r"(?i)\s*(true|false)", text):
        return BOOL
    return real if re.search(r"[^-+\d\s,]|\d{19}", text) else INT64


def numbers(text: str, dtype: DType, shape: Shape | None) -> TextTensor:
    """The values between spaces. Without a shape, the tensor is flat."""
    if (gap := text.find("...")) >= 0:
        raise TensoropError(
            f"line {line_at(text, gap)}: the print is elided (...), so values are missing; "
            "print all of them, or save the tensor"
        )
    parse: Callable[[str], float] = _float if dtype.is_float else _integer
    values: array[Any] = array("d" if dtype.is_float else "q" if dtype.min else "Q")
    for index, token in enumerate(tokens(text)):
        try:
            value = parse(token)
        except (ValueError, OverflowError, InvalidOperation):
            problem = "is not a number" if dtype.is_float else "is not a whole number"
            if re.fullmatch(r"(?i)[0-9a-fxz_]+", token):
                problem += "; a hex image is given as FILE:hex"
            raise fault(text, index, problem) from None
        if not dtype.is_float and not dtype.min <= value <= dtype.max:
            if not (token.lower().startswith("0x") and value <= dtype.max - dtype.min):
                raise fault(text, index, f"is outside the range of {dtype}")
            value += 2 * dtype.min  # two's complement, as in int8_t x = 0xf8
        values.append(value)
    if shape is not None and len(values) != math.prod(shape):
        raise miscount(text, len(values), Spec(dtype, shape))
    data = np.asarray(values).reshape(len(values) if shape is None else shape)
    stored = encode(data, dtype) if dtype.is_float else data.astype(dtype.storage)
    return TextTensor(stored, dtype, text=text)


def _float(token: str) -> float:
    try:
        return float(token)
    except ValueError:
        if re.fullmatch(r"(?i)[-+]?nan\(\w*\)", token):
            return math.nan
        if re.fullmatch(r"(?i)[-+]?0x.*p.*", token):  # %a; without the p it may be a bit pattern
            return float.fromhex(token)
        raise


def _integer(token: str) -> int:
    try:
        return int(token, 16 if "x" in token.lower() else 10)
    except ValueError:
        if token.lower() in ("false", "true"):
            return token.lower() == "true"
        # numpy.savetxt writes 3 as 3.000e+00. Demanding the sign keeps hex such as 1e2 out.
        if re.fullmatch(r"[-+]?\d+(\.\d*)?([eE][-+]\d\d)?", token) and not Decimal(token) % 1:
            return int(Decimal(token))
        raise
