"""The innermost loops, in numba, around a formula: one kernel for every shape and stride."""

from collections.abc import Sequence

from numba.core import cgutils

from ...ops.kernel.expr import Formula, Instruction
from ...tensors.dtypes import DType
from .formulas import evaluate
from .host import VECTOR_BYTES
from .machine import Kernel, emitted, record_at
from .records import OPERAND_WORDS, Operand, Tile
from .vectors import I64, Lanes, Value, element_type

_tile_at, _operand_at = record_at(Tile), record_at(Operand)


class _Position:
    """`active` lanes from one row and column of a tile, in each of its operands."""

    def __init__(self, lanes: Lanes, table: Value, row: Value, column: Value, active: Value):
        self.lanes, self.table, self.active = lanes, table, active
        self.indices = [row, column]

    def field(self, table: Value, word: int) -> Value:
        builder = self.lanes.builder
        value = self.lanes.read(builder.add(table, I64(8 * word)), I64)
        # No store of the kernel changes its tables, so these loads may leave the loops.
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    def locate(self, operand: int) -> tuple[Value, Value, Value]:
        builder = self.lanes.builder
        address, *strides = (
            self.field(self.table, operand * OPERAND_WORDS + word) for word in range(OPERAND_WORDS)
        )
        for index, stride in zip(self.indices, strides, strict=False):
            address = builder.add(address, builder.mul(index, stride))
        return address, strides[1], self.active

    def read(self, leaf: Instruction, args: Sequence[Value]) -> Value:
        lanes = self.lanes
        if leaf.op == "scalar":
            address = self.field(self.table, leaf.payload * OPERAND_WORDS)
            return lanes.splat(lanes.read(address, element_type(leaf.dtype)))
        if leaf.op == "take":
            return lanes.take(*self.locate(leaf.payload), leaf.dtype, args[0])
        return lanes.load(*self.locate(leaf.payload), leaf.dtype)

    def evaluate(self, formula: Formula, **variables: Value) -> Value:
        return evaluate(self.lanes, formula, variables, self.read)


def mapping(count: int, value: Formula, start: Formula = (), step: Formula = ()) -> Kernel:
    """out = value. With a step, value is a function of `total`, folded over the taps from start."""

    def emit(lanes: Lanes, tile: Value, table: Value, *where: Value) -> None:
        builder, position = lanes.builder, _Position(lanes, table, *where)
        fields = Tile(*(position.field(tile, word) for word in range(len(Tile._fields))))
        variables = {}
        if step:
            total = cgutils.alloca_once_value(builder, position.evaluate(start))
            with cgutils.loop_nest(builder, (fields.tap_rows, fields.tap_columns), I64) as taps:
                position.indices[2:] = taps
                builder.store(position.evaluate(step, total=builder.load(total)), total)
            del position.indices[2:]
            variables["total"] = builder.load(total)
        lanes.store(*position.locate(0), position.evaluate(value, **variables), fields.streaming)

    compute, size = emitted(emit, count), value[-1].dtype.size
    alignment = min(VECTOR_BYTES, count * size)

    def map_tile(tile_address: int, table: int) -> None:
        tile, out = _tile_at(tile_address), _operand_at(table)
        left = 0
        while left < tile.columns:
            right = min(left + tile.width, tile.columns)
            for row in range(tile.rows):
                column, active = left, count
                if tile.streaming:  # a short first step aligns the rest, as such stores demand
                    active -= (out.address + row * out.row + left * size) % alignment // size
                while column < right:
                    compute(tile_address, table, row, column, min(active, right - column))
                    column, active = column + active, count
            left = right

    return map_tile


def folding(count: int, dtype: DType, start: Formula, term: Formula, combine: Formula) -> Kernel:
    """Combines the terms of each row into the output, which has one element for the row."""
    element = element_type(dtype)

    def fold_row(lanes: Lanes, table: Value, row: Value, columns: Value) -> None:
        builder = lanes.builder
        neutral = evaluate(lanes, start, {})
        total = cgutils.alloca_once_value(builder, neutral)
        with cgutils.for_range_slice(builder, I64(0), columns, I64(count)) as (column, _):
            rest = builder.sub(columns, column)
            whole = builder.icmp_signed(">=", rest, I64(count))
            active = builder.select(whole, I64(count), rest)
            terms = _Position(lanes, table, row, column, active).evaluate(term)
            masked = lanes.first_of(
                (whole, lambda: terms),
                (None, lambda: builder.select(lanes.below(active), terms, neutral)),
            )
            builder.store(evaluate(lanes, combine, {"a": builder.load(total), "b": masked}), total)
        result = builder.load(total)
        while (half := result.type.count // 2) > 0:
            a, b = (lanes.shuffle(result, result, range(i, i + half)) for i in (0, half))
            result = evaluate(Lanes(builder, half), combine, {"a": a, "b": b})
        address, _, _ = _Position(lanes, table, row, I64(0), I64(1)).locate(0)
        single = Lanes(builder, 1)
        earlier = single.splat(lanes.read(address, element))
        lanes.write(address, evaluate(single, combine, {"a": earlier, "b": result}))

    compute = emitted(fold_row, count)

    def fold_tile(tile_address: int, table: int) -> None:
        tile = _tile_at(tile_address)
        for row in range(tile.rows):
            compute(table, row, tile.columns)

    return fold_tile
