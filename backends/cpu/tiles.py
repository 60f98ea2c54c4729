"""The innermost loops, in numba, around a formula: one kernel for every shape and stride."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils

from ...ops.kernel.expr import Formula, Instruction
from ...tensors.dtypes import DType
from .formulas import evaluate
from .host import LINE_BYTES
from .machine import Kernel, emitted, record_at
from .records import OPERAND_WORDS, Operand, Tile
from .vectors import ACCESS_BITS, CONTIGUOUS, EVERY_OTHER, I64, REPEATED, Lanes, Value, element_type

_LONG_ROW = 12  # steps
_FOLD_BLOCK = 1 << 13  # a long sum goes in blocks, which keeps its rounding error small
_tile_at, _operand_at = record_at(Tile), record_at(Operand)


def _fields(lanes: Lanes, address: Value, first: int, count: int) -> list[Value]:
    builder = lanes.builder
    fields = [lanes.read(builder.add(address, I64(8 * (first + i))), I64) for i in range(count)]
    for field in fields:  # no store of the kernel changes its tables, so these may leave the loops
        field.set_metadata("invariant.load", builder.module.add_metadata([]))
    return fields


def _tile(lanes: Lanes, address: Value) -> Any:
    return Tile(*_fields(lanes, address, 0, len(Tile._fields)))


def _operand(lanes: Lanes, table: Value, index: int) -> Any:
    return Operand(*_fields(lanes, table, index * OPERAND_WORDS, OPERAND_WORDS))


def _loads(*formulas: Formula) -> list[Instruction]:
    return list(
        dict.fromkeys(leaf for formula in formulas for leaf in formula if leaf.op == "load")
    )


def _classifier(count: int, loads: Sequence[Instruction]) -> Any:
    """ways(tile, table, overhang) packs, for each load, the quickest access that is safe when
    vectors reach `overhang` lanes past the tile's last column."""
    assert len(loads) * ACCESS_BITS < 64

    def emit(lanes: Lanes, tile_address: Value, table: Value, overhang: Value) -> Value:
        builder, tile, ways = lanes.builder, _tile(lanes, tile_address), I64(0)
        for position, leaf in enumerate(loads):
            last, *strides, _, slack = operand = _operand(lanes, table, leaf.payload)
            for size, stride in zip(
                (tile.rows, tile.columns, tile.tap_rows, tile.tap_columns), strides, strict=True
            ):
                reach = builder.mul(builder.sub(size, I64(1)), stride)
                last = builder.add(
                    last, builder.select(builder.icmp_signed(">", reach, I64(0)), reach, I64(0))
                )
            # Anything before the tile's last element is the same buffer, so only that one matters.
            span = builder.mul(builder.add(overhang, I64(1)), operand.column)
            safe = builder.or_(
                lanes.stays_in_page(last, span), builder.icmp_signed("<=", span, slack)
            )
            way = lanes.access(operand.column, safe, leaf.dtype)
            ways = builder.or_(ways, builder.shl(way, I64(position * ACCESS_BITS)))
        return ways

    return emitted(emit, count, types.int64)


class _Position:
    """`active` lanes from one row and column of a tile, in each of its operands."""

    def __init__(
        self, lanes: Lanes, loads: Sequence[Instruction], table: Value, ways: Value, *where: Value
    ) -> None:
        self.lanes, self.loads, self.table, self.ways = lanes, loads, table, ways
        *self.indices, self.active = where

    def locate(self, index: int) -> tuple[Value, Value, Value]:
        builder = self.lanes.builder
        address, *strides = operand = _operand(self.lanes, self.table, index)
        for step, stride in zip(self.indices, strides, strict=False):
            address = builder.add(address, builder.mul(step, stride))
        return address, operand.column, self.active

    def read(self, leaf: Instruction, args: Sequence[Value]) -> Value:
        lanes = self.lanes
        if leaf.op == "scalar":
            address = _operand(lanes, self.table, leaf.payload).address
            return lanes.splat(lanes.read(address, element_type(leaf.dtype)))
        if leaf.op == "take":
            return lanes.take(*self.locate(leaf.payload), leaf.dtype, args[0])
        way = lanes.builder.lshr(self.ways, I64(self.loads.index(leaf) * ACCESS_BITS))
        ahead = None if self.indices[2:] else _operand(lanes, self.table, leaf.payload).ahead
        return lanes.load(*self.locate(leaf.payload), leaf.dtype, way, ahead)

    def evaluate(self, formula: Formula, **variables: Value) -> Value:
        return evaluate(self.lanes, formula, variables, self.read)


def _fold_taps(lanes: Lanes, start: Formula, step: Formula, *args: Value) -> Value:
    """The loop over taps, with copies of it for the usual ways of reading an image and weights."""
    tile_address, table, ways, row, column, active = args
    builder, loads, tile = lanes.builder, _loads(step), _tile(lanes, tile_address)

    def loop(ways: Value) -> Value:
        total = cgutils.alloca_once_value(builder, evaluate(lanes, start, {}))
        with cgutils.loop_nest(builder, (tile.tap_rows, tile.tap_columns), I64) as taps:
            position = _Position(lanes, loads, table, ways, row, column, *taps, active)
            builder.store(position.evaluate(step, total=builder.load(total)), total)
        return builder.load(total)

    own = builder.and_(ways, I64((1 << len(loads) * ACCESS_BITS) - 1))
    weights = REPEATED << ACCESS_BITS if len(loads) > 1 else 0
    usual = [I64(image | weights) for image in (CONTIGUOUS, EVERY_OTHER)]
    cases = [(builder.icmp_signed("==", own, known), partial(loop, known)) for known in usual]
    return lanes.first_of(*cases, (None, partial(loop, ways)), odds=1)


def mapping(count: int, value: Formula, start: Formula = (), step: Formula = ()) -> Kernel:
    """out = value. With a step, value is a function of `total`, folded over the taps from start."""
    loads = _loads(step, value)

    def emit(
        lanes: Lanes, tile: Value, streaming: Value, table: Value, ways: Value, *where: Value
    ) -> None:
        lanes.builder.function.attributes.add("optsize")  # unrolling would only slow the compiler
        variables = (
            {"total": _fold_taps(lanes, start, step, tile, table, ways, *where)} if step else {}
        )
        position = _Position(lanes, loads, table, ways, *where)
        result = position.evaluate(value, **variables)
        lanes.store(*position.locate(0), result, streaming, _operand(lanes, table, 0).ahead)

    compute, classify, size = emitted(emit, count), _classifier(count, loads), value[-1].dtype.size
    alignment = min(LINE_BYTES, count * size)

    def map_tile(tile_address: int, table: int) -> None:
        tile, out = _tile_at(tile_address), _operand_at(table)
        whole, ragged = classify(tile_address, table, 0), classify(tile_address, table, count - 1)
        streaming = tile.streaming and out.address % size == 0
        aligns = streaming or (out.column == size and tile.width >= _LONG_ROW * count)
        left = 0
        while left < tile.columns:
            right = min(left + tile.width, tile.columns)
            for row in range(tile.rows):
                column, end = left, left + count
                if aligns:  # a short first step aligns the stores that follow
                    end -= (out.address + row * out.row + left * size) % alignment // size
                while column < right:
                    active = min(end, right) - column
                    ways = whole if active == count else ragged
                    compute(tile_address, streaming, table, ways, row, column, active)
                    column, end = end, end + count
            left = right

    return map_tile


def folding(count: int, dtype: DType, start: Formula, term: Formula, combine: Formula) -> Kernel:
    """Combines the terms of each row into the output, which has one element for the row."""
    loads = _loads(term)

    def fold_row(
        lanes: Lanes,
        table: Value,
        whole_ways: Value,
        ragged_ways: Value,
        row: Value,
        left: Value,
        columns: Value,
    ) -> None:
        builder = lanes.builder
        builder.function.attributes.add("optsize")
        neutral = evaluate(lanes, start, {})
        total = cgutils.alloca_once_value(builder, neutral)

        def include(terms: Value) -> None:
            builder.store(evaluate(lanes, combine, {"a": builder.load(total), "b": terms}), total)

        rest = builder.urem(columns, I64(count))
        end = builder.sub(columns, rest)
        with cgutils.for_range_slice(builder, left, end, I64(count)) as (at, _):
            include(_Position(lanes, loads, table, whole_ways, row, at, I64(count)).evaluate(term))
        with builder.if_then(builder.icmp_signed("!=", rest, I64(0))):
            terms = _Position(lanes, loads, table, ragged_ways, row, end, rest).evaluate(term)
            include(builder.select(lanes.below(rest), terms, neutral))
        result = builder.load(total)
        while result.type.count > 1:
            a, b = lanes.halves(result)
            result = evaluate(Lanes(builder, a.type.count), combine, {"a": a, "b": b})
        out, single = _operand(lanes, table, 0), Lanes(builder, 1)
        address = builder.add(out.address, builder.mul(row, out.row))
        earlier = single.splat(lanes.read(address, element_type(dtype)))
        lanes.write(address, evaluate(single, combine, {"a": earlier, "b": result}))

    compute, classify = emitted(fold_row, count), _classifier(count, loads)

    def fold_tile(tile_address: int, table: int) -> None:
        tile = _tile_at(tile_address)
        whole, ragged = classify(tile_address, table, 0), classify(tile_address, table, count - 1)
        for row in range(tile.rows):
            for left in range(0, tile.columns, _FOLD_BLOCK):
                compute(table, whole, ragged, row, left, min(left + _FOLD_BLOCK, tile.columns))

    return fold_tile
