"""Packs a block of a product's columns into panels, in numba, converting them on the way."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from ....ops.kernel.expr import Formula
from ....tensors.dtypes import DType
from .formulas import evaluate, scalar_reader
from .host import BLOCK_BYTES, LINE_BYTES, TRANSPOSED_BYTES
from .intrinsics import Loop, emitted, get, helper, put, record_at
from .records import NO_TAP, Packing, Side
from .vectors import I1, I64, Lanes, Value, element_type

Coordinates = tuple[int, int, int]  # along a side's three axes

packing_at, side_at = record_at(Packing), record_at(Side)
_RUN_BYTES = min(LINE_BYTES, BLOCK_BYTES)  # what one copy writes
_PREFETCH_TAPS = 6  # taps often lie a page or more apart, where no hardware prefetcher follows


def packing(source: DType, value: Formula, pairs: bool, stride: int | None, dense: bool) -> Loop:
    """Panels of value(source), or of pairs of them. `stride` is the columns', if it is short.
    Where the taps are `dense`, whole squares of them are transposed at once."""
    size, paired = value[-1].dtype.size << pairs, int(pairs)
    width, square = BLOCK_BYTES // size, TRANSPOSED_BYTES // (source.size << pairs)

    def converted(lanes: Lanes, scalars: Value, elements: Value) -> Value:
        lanes = Lanes(lanes.builder, elements.type.count)
        return evaluate(lanes, value, {"x": elements}, scalar_reader(lanes, value, scalars))

    copy_run = emitted(partial(_copy_run, converted, source, pairs, stride), _RUN_BYTES // size)
    copy_square = emitted(partial(_copy_square, converted, source, pairs), width)

    def pack(
        address: int,
        side: int,
        base: int,
        left: int,
        breadth: int,
        first: int,
        depth: int,
        local: int,
    ) -> None:
        """Pack `depth` taps from `first`, of `breadth` columns from `left`, in base's group."""
        plan, columns = packing_at(address), side_at(side)
        table, scalars = local + plan.runs, plan.scalars
        panels, taps = local + plan.panels, columns.taps + (8 * first << paired)
        done = 0
        if dense:
            done = min(depth, plan.dense_depth - first) // square * square
            locate(columns, base, left, breadth, width, table)
            for panel in range(-(-breadth // width)):
                for tap in range(0, done, square):
                    line = panels + panel * plan.panel_bytes + tap * BLOCK_BYTES
                    copy_square(scalars, line, table + 8 * panel * width, get(taps, tap << paired))
        count = _find_runs(plan, columns, base, left, breadth, width, local)
        if not count:
            return
        safe = get(table, 3 * count - 3) <= base + plan.safe_offset
        for tap in range(done, depth):
            line = panels + tap * BLOCK_BYTES
            even, odd = get(taps, tap << paired), get(taps, (tap << paired) + paired)
            later = get(taps, min(tap + _PREFETCH_TAPS, depth - 1) << paired) - even
            for run in range(0, 3 * count, 3):
                start, place, length = get(table, run), get(table, run + 1), get(table, run + 2)
                copy_run(
                    scalars,
                    line + place,
                    start,
                    columns.inner_stride,
                    length,
                    even,
                    odd,
                    safe,
                    later,
                )

    return pack


@helper
def coordinates(side: Side, index: int) -> Coordinates:
    if index < side.inner:  # spares the divisions
        return 0, 0, index
    rest, inner = divmod(index, side.inner)
    outer, middle = divmod(rest, side.middle)
    return outer, middle, inner


@helper
def _line_at(side: Side, base: int, index: int) -> tuple[int, int]:
    """The address of a row or column, and how many follow at a constant stride from there."""
    outer, middle, inner = coordinates(side, index)
    line = base + outer * side.outer_stride + middle * side.middle_stride
    return line + inner * side.inner_stride, side.inner - inner


@helper
def locate(side: Side, base: int, first: int, count: int, spare: int, table: int) -> None:
    """List the addresses of `count` rows or columns, and of the last `spare` more times."""
    done = 0
    while done < count:
        address, length = _line_at(side, base, first + done)
        for index in range(min(length, count - done)):
            put(table, done + index, address + index * side.inner_stride)
        done += length
    for index in range(count, count + spare):
        put(table, index, get(table, count - 1))


@helper
def _find_runs(
    plan: Packing, side: Side, base: int, first: int, count: int, width: int, local: int
) -> int:
    """List (source, place in the panels, length) for evenly spaced columns of one panel, and note
    the panels that can stay in place."""
    found = done = 0
    while done < count:
        address, length = _line_at(side, base, first + done)
        end = min(done + length, count)
        while done < end:
            panel, lane = divmod(done, width)
            length = min(width - lane, end - done)
            in_place = plan.in_place and length == width
            put(local + plan.unpacked, panel, address if in_place else 0)
            if not in_place:
                length = min(length, width * _RUN_BYTES // BLOCK_BYTES)
                place = panel * plan.panel_bytes + lane * BLOCK_BYTES // width
                put(local + plan.runs, 3 * found, address, place, length)
                found += 1
            done, address = done + length, address + length * side.inner_stride
    return found


def _copy_run(
    converted: Callable[..., Value],
    source: DType,
    pairs: bool,
    known_stride: int | None,
    lanes: Lanes,
    *args: Value,
) -> None:
    """Copy one tap of a run as a whole vector. Later runs overwrite the excess."""
    builder = lanes.builder
    scalars, target, start, stride, length, first, second, safe, later = args
    stride = stride if known_stride is None else I64(known_stride)

    def load(tap: Value) -> Value:
        address = builder.add(start, tap)
        lanes.prefetch(builder.add(address, later), lanes.count * (known_stride or 0))
        elements = lanes.load(address, stride, length, source, builder.trunc(safe, I1))
        return converted(lanes, scalars, elements)

    values = load(first)
    if pairs:
        odd = lanes.first_of(
            (builder.icmp_signed("!=", second, I64(NO_TAP)), lambda: load(second)),
            (None, lambda: values.type(None)),
        )
        order = [lane + half for lane in range(lanes.count) for half in (0, lanes.count)]
        values = lanes.shuffle(values, odd, order)
    lanes.write(target, values)


def _copy_square(
    converted: Callable[..., Value], source: DType, pairs: bool, lanes: Lanes, *args: Value
) -> None:
    """Copy a few neighbouring taps of each column of a panel."""
    builder = lanes.builder
    scalars, target, table, offset = args
    starts = [builder.add(lanes.word(table, I64(lane)), offset) for lane in range(lanes.count)]
    elements = ir.VectorType(element_type(source), lanes.count << pairs)
    for tap, words in enumerate(lanes.transposed(starts, source.size << pairs)):
        line = builder.add(target, I64(tap * BLOCK_BYTES))
        lanes.write(line, converted(lanes, scalars, builder.bitcast(words, elements)))
