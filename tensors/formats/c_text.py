"""Numbers as C programmers write them: suffixes, initializers, and an index before each value."""

import re
from itertools import product, zip_longest

from ..errors import TensoropError
from ..tensor import Shape, check_shape
from . import text

# A real needs its point or its exponent's sign, since 3f is a hex word.
_SUFFIX = re.compile(r"(?i)(\.\d*+|[ep][-+]\d++)f\b|\b(0x[\da-f]++|\d++)(?:ul{0,2}|ll?u?)\b")
_INITIALIZER = re.compile(r"\][^][=;{}\n]{0,100}=\s*(\{[^;=]*\})\s*;")
_NUMBER = r"(?i:[-+]?(?:0x\S+|[\d.][\d.e+-]*|nan\(\w*\)|(?:nan|inf|infinity)\b))"
_SUBSCRIPTS = r"(?: ?\[[\d, ]{1,80}\])++"
_INDEXED = re.compile(
    rf"(?m)^[ \t]*+(?P<name>[\w.>-]*+ ?(?=\[)|(?=\d+:))(?P<index>{_SUBSCRIPTS}|\d{{1,18}})"
    rf"(?:[ \t]*[=:][ \t]*|(?<=\])[ \t]*(?={_NUMBER}(?![^\s,;])))"
    r"(?=[^\s\[{]+[ \t]*$)"  # and then one value
)
_INDEXED_ROW = re.compile(rf"(?m)^[ \t]*+{_SUBSCRIPTS}[ \t]*+{_NUMBER}")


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
    has_index = ":" in source or "]" in source  # far faster than the search
    labels = list(_INDEXED.finditer(source)) if has_index else []
    if not labels or (len(labels) == 1 and _is_title(labels[0])):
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


def refuse_indexed_rows(body: str) -> None:
    """In `[1] 0.5 2`, as R prints, the index must not be taken for a value in brackets."""
    if row := _INDEXED_ROW.search(body):
        raise TensoropError(
            f"line {text.line_at(body, row.start())} begins with an index; remove the indices, "
            "or print one value on each line"
        )


def _is_title(label: re.Match[str]) -> bool:
    """Whether a lone label is like `y[6]: float`, or like `output[0] 3` above its values."""
    return any(_index(label)) or "\n" in label.string[label.end() :].rstrip()


def _index(label: re.Match[str]) -> Shape:
    return tuple(map(int, re.findall(r"\d+", label["index"])))
