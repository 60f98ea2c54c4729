"""Printed numbers: C's, a CSV's, and what numpy, PyTorch, pandas and IREE print."""

import math
import re
import warnings
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from ..dtypes import FLOAT32, FLOAT64, DType, find_dtype, parse_dtype
from ..errors import Note, TensoropError, about
from ..tensor import MAX_RANK, Shape, Spec, Tensor, check_shape
from . import HEAD, c_text, text
from .contents import Contents, File, Hints
from .raw import dtype_and_spec

_IREE = re.compile(r"(?m)^[ \t]*((?:\d{1,20}x)*)((?:[su]?i|b?f)\d+(?:E\w+)?)=(.*)")
_IREE_TYPES = {"i1": "bool", "f8E4M3FN": "float8_e4m3fn", "f8E5M2": "float8_e5m2"}
_CALL = re.compile(r"\b(tensor|[aA]rray)\((?=[-\[\d]|True|False|nan|inf)")
_CALL_END = re.compile(r"(?m)(,\s*[a-z_]+=[^][]{0,300}?)?\)\s*?$")
_SCALAR = re.compile(r"\bnp\.[a-z]+\d+\(([^()]{1,40})\)")  # as numpy 2 prints one in a list
_SERIES_END = re.compile(r"(?m)^(Name: .{0,300}, )?dtype: (\w+)\s*\Z")
_EMPTY_ROW = re.compile(r'(?m)^[,;"][,;" \t]*$')  # as spreadsheets save one
_LINE = re.compile(r".+")
_VALUE = re.compile(r"(?i)[-+]?(\.?\d|(nan|inf|infinity|true|false)\b)|#")  # how one begins
_OTHER_SEPARATOR = re.compile(r'\d([ \t]+|;[ \t]*)[-+]?\d|"[-+]?\d+,\d')
_REAL = r"[-+]?\d{0,40}\.\d{1,40}([eE][-+]?\d+)?"
_TWO_REALS = re.compile(rf"(?<![\w.]){_REAL}[ \t,;]+{_REAL}")
# What comes before a row of values: the start of a line, or the end of a label.
_LABEL = re.compile(r"(?m)(^|[:=])(?=[ \t\[]*+[-+]?\.?\d[\d.eE+-]*+[ \t,;]++[-+]?\.?\d)")
_FIRST_VALUE = re.compile(r"[:=][ \t]*+([-+]?\.?\d[\d.eE+-]*+)\s*+\Z")  # or else the count
_PUNCTUATION = str.maketrans(',;"[]{}', " " * 7)
_MAX_TITLE = 100  # lines
_WRAPPED_FROM = 8  # values on a line; shorter lines of unequal length are ragged rows


class _Print(NamedTuple):
    """The numbers with their punctuation, and what the text around them says."""

    body: str  # its lines keep their numbers
    title: str = ""  # the last line above the numbers
    dtype: DType | None = None
    call: str = ""  # tensor or array, if it is such a repr
    above: str = ""  # all the text before the numbers
    shape: Shape | None = None  # that an index before each value gives


def open_text(file: File) -> Contents:
    if not _IREE.search(str(file.content[:HEAD].data, "utf-8-sig", "replace")):
        return Contents.lone(lambda hints: _read(text.decode(file.content), hints))
    results = list(_IREE.finditer(text.decode(file.content)))
    named = {f"result{n}" if len(results) > 1 else "": r for n, r in enumerate(results)}
    return Contents(list(named), lambda name, hints: _iree(named[name], hints), ordered=True)


def _iree(result: re.Match[str], hints: Hints) -> Tensor:
    sizes, kind, values = result.groups()
    with about(sizes + kind):
        name = _IREE_TYPES.get(kind, kind.replace("si", "int").replace("ui", "uint"))
        shape = check_shape([int(size) for size in sizes.split("x")[:-1]])
        tensor = text.numbers(values.translate(_PUNCTUATION), parse_dtype(name), shape)
    wanted = hints.wanted_dtype
    if kind == f"i{tensor.dtype.bits}" and wanted and wanted.code == f"U{tensor.dtype.bits}":
        return Tensor(tensor.data.view(wanted.storage), wanted)  # IREE's i8 has no sign
    return tensor


def _read(source: str, hints: Hints) -> Tensor:
    source = _SCALAR.sub(r"\1", _EMPTY_ROW.sub("", text.uncommented(source)))
    found = _unwrap(c_text.without_suffixes(source))
    nested = found.call or found.shape or "[" in found.body or "{" in found.body
    if nested:
        c_text.refuse_indexed_rows(found.body)
    body = found.body if nested else _without_labels(found, hints.wanted_shape)
    _check_separators(body)
    plain = body.translate(_PUNCTUATION)
    stated = found.shape if hints.shape is None else hints.shape
    flat = text.numbers(plain, _dtype(found, plain, hints), stated)
    if hints.shape is not None:
        return flat
    count, like = flat.data.size, hints.like
    if like and count != like.size and not found.call:
        raise text.miscount(plain, count, Spec(flat.dtype, like.shape))
    if not (like or count or found.call):
        raise TensoropError("is empty")
    if found.title and not (like or found.call):  # no count confirms it
        first = _FIRST_VALUE.search(found.above)
        first = None if first and first[1] == str(count) else first
        if row := first or _TWO_REALS.search(found.above) or _LABEL.search(found.above):
            raise TensoropError(
                f"line {text.line_at(found.above, row.start())} may be a title or hold values; "
                "remove its label, begin it with #, or give --input-shape"
            )
        warnings.warn(f"{found.title.strip()[:60]!r} is taken for a title", Note, stacklevel=1)
    if nested:
        shape = found.shape or _nested_shape(plain, body, count)
    else:
        shape = _table_shape(plain) if like or hints.guess else None
    if like and count == like.size:
        if _fits(shape, like.shape) or (not nested and _is_wrapped(shape, like.shape)):
            return flat.reshaped(like.shape)
        rows = "rows of unequal length" if shape is None else f"rows that make {list(shape)}"
        message = f"a text has {rows}; --input-shape reads its values whatever the rows"
        warnings.warn(message, Note, stacklevel=1)
    return flat if shape is None else flat.reshaped(shape)


def _dtype(found: _Print, plain: str, hints: Hints) -> DType:
    if stated := hints.dtype or found.dtype:
        return stated
    if hints.guess or (found.call and not hints.like):
        return text.guess_dtype(plain, FLOAT32 if found.call == "tensor" else FLOAT64)
    return dtype_and_spec(hints, "text")[0]


def _unwrap(source: str) -> _Print:
    if braces := c_text.find_initializer(source):
        start, stop = braces
        _refuse_another(source[:start] + text.blanked(source[start:stop]) + source[stop:])
        return _Print(text.blanked(source[:start]) + source[start:stop])
    if indexed := c_text.find_indexed(source):
        start, shape = indexed
        _refuse_another(source[:start])
        body = text.blanked(source[:start]) + c_text.without_indices(source[start:])
        return _Print(body, shape=shape)
    if "(" in source and (call := _CALL.search(source)):
        _refuse_another(source[: call.start()])
        stated = re.search(r"dtype=(?:torch\.)?(\w+)", source[call.end() :])
        body = _CALL_END.sub(lambda end: text.blanked(end[0]), _CALL.sub("", source[call.end() :]))
        dtype = find_dtype(stated[1]) if stated else None
        return _Print(text.blanked(source[: call.start()]) + body, "", dtype, call[1])
    dtype = None
    if "dtype: " in source and (end := _SERIES_END.search(source)):
        source, dtype = source[: end.start()], find_dtype(end[2])
    start, title = _after_title(source)
    return _Print(text.blanked(source[:start]) + source[start:], title, dtype, above=source[:start])


def _after_title(source: str) -> tuple[int, str]:
    """Where the numbers begin, and the line above them."""
    title = None
    for line in islice(_lines(source), _MAX_TITLE):
        if _is_data(line[0]):
            if title is None or title[0].count("[") <= title[0].count("]"):
                return line.start(), title[0] if title else ""
            break
        title = line
    if not title:
        return 0, ""
    label = _LABEL.search(title[0]) or re.search(r"(?<![\w(\[])(?=\[+\s*[-\d])", title[0])
    if not label:
        return 0, ""
    _refuse_another(source[: title.start()])
    return title.start() + label.end(), ""  # y = [1 2 3]


def _refuse_another(rest: str) -> None:
    """Of `got: 1 2` and `expected: 1 3`, the last must not be taken for the output."""
    if label := _LABEL.search(rest):
        line = text.line_at(rest, label.start())
        raise TensoropError(f"line {line} may hold another tensor; remove it, or begin it with #")


def _is_data(line: str) -> bool:
    """Whether a line begins as a value does, even a bad one, or as pandas' row of names does."""
    if re.match(r'("")?[,;]', line):
        return True
    fields = line.translate(_PUNCTUATION).split(maxsplit=1)
    if not fields or (len(fields) == 1 and re.fullmatch(r"(?i)[0-9a-fxz]{2,}", fields[0])):
        return True
    others = [cell.strip(' "') for cell in re.split("[,;]", line)[1:]]
    has_bad_first_cell = len(others) > 1 and all(map(_VALUE.match, others)) and not _counts(others)
    return bool(_VALUE.match(fields[0])) or (has_bad_first_cell and not re.search(r"[:=\[]", line))


def _lines(source: str) -> Iterator[re.Match[str]]:
    return (line for line in _LINE.finditer(source) if not line[0].isspace())


def _cells(line: str) -> list[str]:
    cells = re.split("[,;\t]", line) if re.search("[,;\t]", line) else line.split()
    return [cell.strip(' "') for cell in cells]


def _without_labels(found: _Print, shape: Shape | None) -> str:
    """A table without the names of its columns and its index, as pandas writes them."""
    body, header, names = found.body, found.title, _cells(found.title)
    top = list(islice(_lines(body), 2))
    if not top:
        return body
    first, second = _cells(top[0][0]), _cells(top[-1][0])

    def has_extra(count: int) -> bool:
        values = sum(1 for _ in text.tokens(body.translate(_PUNCTUATION)))
        return shape is not None and values == math.prod(shape) + count

    if not first[0]:  # the corner above an index
        is_header = _counts(list(filter(None, first))) or not any(map(_VALUE.match, first[1:]))
    elif top[0][0].startswith(" ") and len(second) == len(first) + 1:  # printed above an index
        is_header = _counts(first) and not has_extra(0)
    else:
        is_header = _counts(first) and len(first) > 1 and has_extra(len(first))
    if is_header and len(top) == 2:
        header, body = top[0][0], body[: top[0].start()] + body[top[0].end() :]
        names, first = first, second
    if len(names) == len(first) > 1 and names[-1]:  # pandas leaves a NaN's cell empty
        body = re.sub(r"(?m)(?<=,)(?=,|$)|^(?=,.*\d)", "nan", body)
    has_index = bool(found.dtype or (names and not names[0]))  # only a Series states its type
    if not has_index and len(first) > 1 and len(first) - len(names) in (0, 1) and names:
        index = [_cells(line[0])[0] for line in _lines(body)]
        is_printed = header.startswith(" ") and len(first) > len(names)
        has_index = _counts(index) and (is_printed or has_extra(len(index)))
    if has_index and any(re.fullmatch(_REAL, _cells(line[0])[0]) for line in _lines(body)):
        if shape is None:
            raise TensoropError("its first column may be an index or values; give --input-shape")
        has_index = not has_extra(0)
    if has_index:
        body = re.sub(r"(?m)^[^,;\t\n]*[,;\t]|^ *\S+", "", body)
    return body


def _counts(cells: list[str]) -> bool:
    return bool(cells) and all(cell == str(number) for number, cell in enumerate(cells))


def _check_separators(body: str) -> None:
    if gap := re.search(r"(?m)(^|[,;])[ \t]*[,;](?=[ \t]*[^\s,;])", body):
        line = text.line_at(body, gap.start())
        raise TensoropError(f"line {line}: a value is missing between commas")
    if (comma := re.search(r"\d,\d", body)) and _OTHER_SEPARATOR.search(body):
        raise TensoropError(
            f"line {text.line_at(body, comma.start())}: a comma here may be a decimal mark; "
            "write decimal points, and use one kind of separator"
        )


def _table_shape(plain: str) -> Shape | None:
    """Rows and columns, or None if rows are ragged. Values wrapped at a fixed width are flat."""
    widths = (len(line[0].split()) for line in _lines(plain))
    runs = [(sum(1 for _ in rows), width) for width, rows in islice(groupby(widths), 3)]
    match runs:
        case [(rows, width)]:
            return (rows, width) if rows > 1 and width > 1 else (rows * width,)
        case [(rows, width), (1, last)] if rows > 1 and last < width >= _WRAPPED_FROM:
            return (rows * width + last,)
    return None


def _nested_shape(plain: str, body: str, count: int) -> Shape | None:
    """The shape that brackets make of so many values, or None if they are ragged."""
    counts = [0]  # the items so far in each open bracket
    sizes: dict[int, int] = {}  # by depth
    position = 0
    for bracket in re.finditer(r"[][{}]", body):
        counts[-1] += len(plain[position : bracket.start()].split())
        position = bracket.end()
        if bracket[0] in "[{" and len(counts) <= MAX_RANK:
            counts[-1] += 1
            counts.append(0)
        elif len(counts) == 1 or sizes.setdefault(len(counts), counts[-1]) != counts.pop():
            return None
    shape = [sizes[depth] for depth in sorted(sizes)]
    if counts[0] > 1:  # one bracket after another
        shape.insert(0, counts[0])
    return tuple(shape) if math.prod(shape) == count and len(shape) <= MAX_RANK else None


def _fits(shape: Shape | None, wanted: Shape) -> bool:
    """Whether rows hold whole axes of the wanted shape. A vector can be written in any rows."""

    def row_sizes(sizes: Shape) -> set[int]:
        return {math.prod(sizes[axis:]) for axis in range(len(sizes))} - {1}

    if len(row_sizes(wanted)) <= 1:
        return True
    return shape is not None and row_sizes(shape) <= row_sizes(wanted)


def _is_wrapped(table: Shape | None, wanted: Shape) -> bool:
    """Testbenches break lines after a fixed count, which may divide the size. Rows and columns
    that are merely exchanged are another shape."""
    axes = tuple(size for size in wanted if size > 1)
    return table is not None and table[-1] >= _WRAPPED_FROM and table[::-1] != axes
