"""A matrix by a few vectors, or an image by a few filters, in numba. Vectors run along the taps,
so nothing is packed and no lane is idle."""

from functools import partial

from llvmlite import ir
from numba.core import cgutils

from ....ops.kernel.expr import Formula
from ....tensors.dtypes import DType
from .formulas import evaluate, scalar_reader
from .gemm import advance
from .host import DOT_COLUMNS, DOT_ROWS, PREFETCH_BYTES, VECTOR_BYTES
from .intrinsics import Loop, emitted, get, record_at
from .outer_loops import base_address
from .packing import locate, side_at
from .records import Dots
from .strips import Strip, finish
from .vectors import I32, I64, Lanes, Value, element_type

_dots_at = record_at(Dots)


def dots(dtype: DType, step: Formula, source: DType, value: Formula, overlapping: bool) -> Loop:
    """Sums of `dtype` by `step`, of the rows' elements and value(the columns', of type `source`).
    Without a step, the factors are int16, taken in pairs. The columns are a matrix's, or
    an image's `overlapping` windows."""
    size, count = dtype.size, VECTOR_BYTES // value[-1].dtype.size
    multiply_block = emitted(
        partial(_multiply_block, dtype, step, source, value, overlapping), count
    )

    def multiply(address: int, task: int, buffers: int, local: int) -> None:
        plan = _dots_at(address)
        rows, columns = side_at(plan.rows), side_at(plan.columns)
        group, column_block = divmod(task, -(-columns.size // columns.block))
        left = column_block * columns.block
        breadth = min(columns.block, columns.size - left)
        row_table, column_table = local + plan.row_addresses, local + plan.column_addresses
        base = base_address(rows.buffer, buffers, local) + get(rows.groups, group)
        locate(rows, base, 0, rows.size, 0, row_table)
        base = base_address(columns.buffer, buffers, local) + get(columns.groups, group)
        locate(columns, base, left, breadth, DOT_COLUMNS, column_table)
        # A block's columns of a matrix lie far apart, so that each goes on where the last block's
        # ended. Its windows are neighbours, which share most of their taps.
        blocks = -(-breadth // DOT_COLUMNS)
        apart, onward = (1, DOT_COLUMNS) if overlapping else (blocks, 1)
        for column in range(0, blocks * onward, onward):
            for row in range(0, rows.size, rows.block):
                multiply_block(
                    row_table + 8 * row,
                    min(rows.block, rows.size - row),
                    column_table + 8 * column,
                    apart,
                    plan.runs,
                    rows.taps,
                    columns.taps,
                    plan.depth,
                    local + plan.sums + row * plan.pitch + column * size,
                    plan.pitch,
                    plan.scalars,
                )
        strip = Strip(group, 0, rows.size, left, breadth)
        finish(plan.epilogue, strip, 0, local + plan.sums, plan.pitch, size, buffers)

    return multiply


def _multiply_block(
    dtype: DType,
    step: Formula,
    source: DType,
    value: Formula,
    overlapping: bool,
    lanes: Lanes,
    *args: Value,
) -> None:
    """The sums of up to DOT_ROWS rows by DOT_COLUMNS columns. A run must fill a vector."""
    builder, factor = lanes.builder, value[-1].dtype
    row_table, height, column_table, apart, runs, row_runs, column_runs = args[:7]
    depth, sums, pitch, scalars = args[7:]
    wide, read = Lanes(builder, VECTOR_BYTES // dtype.size), scalar_reader(lanes, value, scalars)
    indices = [builder.mul(apart, I64(column)) for column in range(DOT_COLUMNS)]
    columns = [lanes.word(column_table, index) for index in indices]

    def at(start: Value, tap: Value, kind: DType) -> Value:
        return builder.add(start, builder.mul(tap, I64(kind.size)))

    def block(count: int) -> None:
        rows = [lanes.word(row_table, I64(row)) for row in range(count)]
        zeros = wide.vector(element_type(dtype))(None)
        totals = [[cgutils.alloca_once_value(builder, zeros) for _ in columns] for _ in rows]

        def include(starts: list[Value], tap: Value, repeated: Value | None = None) -> None:
            def fresh(factors: Value) -> Value:
                if repeated is None:
                    return factors
                return builder.select(repeated, factors.type(None), factors)

            kind = lanes.vector(element_type(factor))
            down, across = at(starts[0], tap, factor), at(starts[1], tap, source)
            row_factors = [fresh(lanes.read(builder.add(row, down), kind)) for row in rows]
            for index, column in enumerate(columns):
                address = builder.add(column, across)
                if not overlapping:
                    lanes.prefetch(builder.add(address, I64(PREFETCH_BYTES)), 1)
                stored = lanes.read(address, lanes.vector(element_type(source)))
                factors = fresh(evaluate(lanes, value, {"x": stored}, read))
                for line, row in zip(totals, row_factors, strict=True):
                    total = advance(wide, step, None, builder.load(line[index]), row, factors)
                    builder.store(total, line[index])

        # A run's last step overlaps the one before, so that nothing is read past its end.
        last = builder.sub(depth, I64(lanes.count))
        repeated = lanes.below(builder.and_(builder.neg(depth), I64(lanes.count - 1)))
        with cgutils.for_range(builder, runs) as run:
            starts = [lanes.word(table, run.index) for table in (row_runs, column_runs)]
            with cgutils.for_range_slice(builder, I64(0), last, I64(lanes.count)) as (tap, _):
                include(starts, tap)
            include(starts, last, repeated)
        for row, line in enumerate(totals):
            start = builder.add(sums, builder.mul(pitch, I64(row)))
            results = _sum_each(lanes, [builder.load(total) for total in line])
            for lane, index in enumerate(indices):
                lanes.write(at(start, index, dtype), builder.extract_element(results, I32(lane)))

    cases = [
        (builder.icmp_signed("==", height, I64(count)), partial(block, count))
        for count in range(1, DOT_ROWS)
    ]
    lanes.first_of(*cases, (None, partial(block, DOT_ROWS)), odds=1)


def _sum_each(lanes: Lanes, vectors: list[Value]) -> Value:
    """A vector whose lane i is the sum of the lanes of vector i."""
    whole, length = lanes.joined(vectors), vectors[0].type.count
    add = lanes.builder.add if isinstance(whole.type.element, ir.IntType) else lanes.builder.fadd
    while length := length // 2:
        low = [lane for lane in range(whole.type.count) if not lane & length]
        whole = add(*(lanes.shuffle(whole, whole, [i + half for i in low]) for half in (0, length)))
    return whole
