"""Numbers as C programmers write them: suffixes, initializers, and an index before each value."""

import re
from itertools import product, zip_longest

from ..errors import TensoropError
from ..tensor import Shape, check_shape
from . import text

# A real needs its point or its exponent's sign, since 3f is a hex word.
_SUFFIX = re.compile(r"(?i)(\.\d*+|[ep][-+]\d++)f\b|\b(0x[\da-f]++|\d++)(?:ul{0,2}|ll?u?)\b")
_INITIALIZER = re.compile(r"\][^][=;{}\n]{0,100}=\s*(\{[^;=]*\})\s*;")
_INDEXED = re.compile(
    r"(?m)^[ \t]*+(?P<name>[\w.>-]*+ ?(?=\[)|(?=\d+:))(?P<index>(?:\[[\d, ]{1,80}\])+|\d{1,18})"
    r"(?:[ \t]*[=:][ \t]*|(?<=\]) +(?=-?(?:\d|nan|inf)))"
    r"(?=[^\s\[{]+[ \t]*$)"  # and then one value
)


def without_suffixes(source: str) -> str:
    """0.3f, 7u and 7UL as plain numbers."""
    if not any(letter in source for letter in "fFuUlL"):  # far faster than the search
        return source
    return _SUFFIX.sub(r"\1\2", source)


def find_initializer(source: str) -> tuple[int, int] | None:
    """Where the braces of `float y[2] = {1, 2};` begin and end."""
    arrays = list(_INITIALIZER.finditer(source)) if "{" in source else []
    if len(arrays) > 1:
        line = text.line_at(source, arrays[1].start())
        raise TensoropError(f"line {line} begins a second array; keep one in a file")
    return arrays[0].span(1) if arrays else None


def find_indexed(source: str) -> tuple[int, Shape] | None:
    """Where lines such as `y[0][1] = 1.5`, `[7] 1.5` or `7: 1.5` begin, and the indices' shape."""
    has_separator = any(mark in source for mark in ("=", ":", "] "))  # far faster than the search
    labels = list(_INDEXED.finditer(source)) if has_separator else []
    if not labels or (len(labels) == 1 and any(_index(labels[0]))):  # a title, like y[6]: float
        return None
    shape = check_shape([last + 1 for last in _index(labels[-1])])
    in_order = product(*(range(min(size, len(labels))) for size in shape))
    for label, index in zip_longest(labels, in_order):
        if label is None or label["name"] != labels[0]["name"] or _index(label) != index:
            line = text.line_at(source, (label or labels[-1]).start())
            raise TensoropError(
                f"line {line}: the indices must count through one array from 0, in row-major order"
            )
    return labels[0].start(), shape


def without_indices(source: str) -> str:
    return _INDEXED.sub("", source)


def _index(label: re.Match[str]) -> Shape:
    return tuple(map(int, re.findall(r"\d+", label["index"])))
