"""The product kernel, in numba: packed columns, rows read in place, and a register block.

Both sides find an element at group offset + row or column offset + tap offset, so convolutions of
any stride, dilation and layout, and matrix products, are one loop nest.
"""

from collections.abc import Sequence

from numba.core import cgutils

from ...ops.kernel.expr import Formula, Instruction
from ...tensors.dtypes import INT16, DType
from .drivers import base_address, operand_table
from .formulas import evaluate
from .host import BLOCK_BYTES, BLOCK_ROWS, LINE_BYTES
from .machine import Kernel, emitted, get, helper, invoke, put, record_at, stack
from .records import NO_TAP, OPERAND_WORDS, SLACK, Finishing, Product, Side, Tile
from .vectors import I1, I64, Lanes, Value, element_type

_product_at, _side_at, _finishing_at = record_at(Product), record_at(Side), record_at(Finishing)
_FINISHING_BYTES = 8 * len(Finishing._fields)
_RUN_BYTES = min(LINE_BYTES, BLOCK_BYTES)  # what one copy of the packing moves
_TAPS_AHEAD = 6  # taps often lie a page or more apart, where no hardware prefetcher follows
_tile_record = stack(len(Tile._fields))


def product(dtype: DType, step: Formula) -> Kernel:
    """Sums of `dtype` by `step`. Without one, each element is a pair of int16 taps."""
    size, pairs = dtype.size, int(not step)
    width = BLOCK_BYTES // size
    copy_run = emitted(lambda *args: _copy_run(dtype, not step, *args), _RUN_BYTES // size)
    multiply_block = emitted(lambda *args: _multiply_block(dtype, step, *args), width)

    @helper
    def pack(
        columns: Side, first: int, depth: int, runs: int, count: int, panels: int, safe: bool
    ) -> None:
        for tap in range(depth):
            even, odd = (
                get(columns.taps, (first + tap) << pairs),
                get(columns.taps, (first + tap << pairs) + pairs),
            )
            later = min(first + tap + _TAPS_AHEAD, first + depth - 1) << pairs
            line, ahead = panels + tap * BLOCK_BYTES, get(columns.taps, later) - even
            for run in range(0, 3 * count, 3):
                source, place, length = get(runs, run), get(runs, run + 1), get(runs, run + 2)
                copy_run(line + place, source, columns.inner_stride, length, even, odd, safe, ahead)

    def multiply(plan_address: int, task: int, buffers: int, local: int) -> None:
        plan = _product_at(plan_address)
        rows, columns = _side_at(plan.rows), _side_at(plan.columns)
        task, row_block = divmod(task, -(-rows.size // rows.block))
        group, column_block = divmod(task, -(-columns.size // columns.block))
        top, left = row_block * rows.block, column_block * columns.block
        height, breadth = min(rows.block, rows.size - top), min(columns.block, columns.size - left)

        row_addresses, column_addresses = local + plan.row_offsets, local + plan.column_offsets
        _locate(rows, group, top, height, buffers, local, row_addresses)
        _locate(columns, group, left, breadth, buffers, local, column_addresses)
        for row in range(height, height + BLOCK_ROWS):  # a last block repeats the last row
            put(row_addresses, row, get(row_addresses, height - 1))

        # A spare line after each panel takes the overhang of its last copy.
        panels, panel_bytes = local + plan.panels, (plan.depth_block + 1) * BLOCK_BYTES
        runs = local + plan.runs
        run_count = _find_runs(
            column_addresses, breadth, columns.inner_stride, width, panel_bytes, runs
        )

        last = get(column_addresses, breadth - 1) - base_address(columns.buffer, buffers, local)
        overhang_is_safe = last <= columns.safe_offset

        pitch, first = (columns.block + width) * size, 0
        while True:
            depth = min(plan.depth_block, plan.depth - first)
            pack(columns, first, depth, runs, run_count, panels, overhang_is_safe)
            for row in range(0, height, BLOCK_ROWS):
                strip = min(BLOCK_ROWS, height - row)
                sums = local + plan.sums + (row * pitch if plan.depth > plan.depth_block else 0)
                for panel in range(-(-breadth // width)):
                    multiply_block(
                        row_addresses + 8 * row,
                        strip,
                        rows.taps + 8 * first,
                        depth,
                        panels + panel * panel_bytes,
                        sums + panel * BLOCK_BYTES,
                        pitch,
                        first,
                        plan.scalars,
                    )
                if first + depth == plan.depth:
                    _finish(
                        plan, group, top + row, strip, left, breadth, sums, pitch, size, buffers
                    )
            first += depth
            if first == plan.depth:
                return

    return multiply


@helper
def _coordinates(side: Side, index: int) -> tuple[int, int, int]:
    rest, inner = divmod(index, side.inner)
    outer, middle = divmod(rest, side.middle)
    return outer, middle, inner


@helper
def _locate(
    side: Side, group: int, first: int, count: int, buffers: int, local: int, table: int
) -> None:
    """Write the addresses of `count` rows or columns into a table."""
    base = base_address(side.buffer, buffers, local) + get(side.groups, group)
    done = 0
    while done < count:
        outer, middle, inner = _coordinates(side, first + done)
        line = base + outer * side.outer_stride + middle * side.middle_stride
        length = min(side.inner - inner, count - done)
        for index in range(length):
            put(table, done + index, line + (inner + index) * side.inner_stride)
        done += length


@helper
def _find_runs(
    addresses: int, count: int, stride: int, width: int, panel_bytes: int, runs: int
) -> int:
    """List (source, place in the panels, length) for evenly spaced columns of one panel."""
    found = start = 0
    while start < count:
        panel, lane = divmod(start, width)
        source, length = get(addresses, start), 1
        longest = min(width - lane, count - start, width * _RUN_BYTES // BLOCK_BYTES)
        while length < longest and get(addresses, start + length) == source + length * stride:
            length += 1
        put(runs, 3 * found, source, panel * panel_bytes + lane * (BLOCK_BYTES // width), length)
        found, start = found + 1, start + length
    return found


@helper
def _finish(
    plan: Product,
    group: int,
    top: int,
    height: int,
    left: int,
    breadth: int,
    sums: int,
    pitch: int,
    size: int,
    buffers: int,
) -> None:
    """Pass a strip of sums to the finishing kernel, in pieces that are even in every operand."""
    rows, columns = _side_at(plan.rows), _side_at(plan.columns)
    tile, table = _tile_record(), operand_table()
    row = 0
    while row < height:
        tall = min(height - row, rows.run - (top + row) % rows.run)
        i, j, k = _coordinates(rows, top + row)
        column = 0
        while column < breadth:
            wide = min(breadth - column, columns.run - (left + column) % columns.run)
            p, q, r = _coordinates(columns, left + column)
            for index in range(plan.operand_count):
                view = _finishing_at(plan.operands + index * _FINISHING_BYTES)
                address = get(buffers, view.buffer) + get(view.groups, group)
                address += i * view.row_outer + j * view.row_middle + k * view.row_inner
                address += p * view.column_outer + q * view.column_middle + r * view.column_inner
                _describe(table, index, address, view.row_inner, view.column_inner, 0)
            _describe(table, 1, sums + row * pitch + column * size, pitch, size, SLACK)
            put(tile, 0, tall, wide, wide, 1, 1, plan.streaming)
            invoke(plan.finish, tile, table)
            column += wide
        row += tall


@helper
def _describe(table: int, index: int, address: int, row: int, column: int, slack: int) -> None:
    """Write an `Operand` that has no taps and prefetches nothing."""
    put(table, index * OPERAND_WORDS, address, row, column, 0, 0, 0, slack)


def _word(lanes: Lanes, table: Value, index: Value) -> Value:
    return lanes.read(lanes.builder.add(table, lanes.builder.mul(index, I64(8))), I64)


def _copy_run(dtype: DType, pairs: bool, lanes: Lanes, *args: Value) -> None:
    """Copy one tap of a run as a whole vector. Later runs overwrite what hangs over."""
    builder = lanes.builder
    target, source, stride, length, first, second, safe, ahead = args
    element = INT16 if pairs else dtype
    way = lanes.access(stride, builder.trunc(safe, I1), element)

    def load(tap: Value) -> Value:
        return lanes.load(builder.add(source, tap), stride, length, element, way, ahead)

    even = load(first)
    if not pairs:
        lanes.write(target, even)
        return
    odd = lanes.first_of(
        (builder.icmp_signed("!=", second, I64(NO_TAP)), lambda: load(second)),
        (None, lambda: even.type(None)),
    )
    order = [lane + half for lane in range(lanes.count) for half in (0, lanes.count)]
    lanes.write(target, lanes.shuffle(even, odd, order))


def _multiply_block(dtype: DType, step: Formula, lanes: Lanes, *args: Value) -> None:
    """Advance up to BLOCK_ROWS rows of one panel's sums by `depth` taps, all in registers."""
    builder, element = lanes.builder, element_type(dtype)
    vector = lanes.vector(element)
    row_table, height, taps, depth, panel, sums, pitch, resumes, scalars = args
    uniforms = {
        leaf: lanes.splat(
            lanes.read(_word(lanes, scalars, I64(leaf.payload)), element_type(leaf.dtype))
        )
        for leaf in step
        if leaf.op == "scalar"
    }

    def read(leaf: Instruction, args: Sequence[Value]) -> Value:
        return uniforms[leaf]

    def advance(total: Value, row: Value, columns: Value) -> Value:
        if not step:
            return builder.add(total, lanes.pairwise_dot(row, columns))
        return evaluate(lanes, step, {"total": total, "a": row, "b": columns}, read)

    def block(rows: int) -> Value:
        sources = [_word(lanes, row_table, I64(row)) for row in range(rows)]
        places = [builder.add(sums, builder.mul(pitch, I64(row))) for row in range(rows)]
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in places]
        with builder.if_then(builder.icmp_signed("!=", resumes, I64(0))):
            for total, place in zip(totals, places, strict=True):
                builder.store(lanes.read(place, vector), total)
        with cgutils.for_range(builder, depth) as loop:
            offset = _word(lanes, taps, loop.index)
            columns = lanes.read(
                builder.add(panel, builder.mul(loop.index, I64(BLOCK_BYTES))), vector
            )
            for total, source in zip(totals, sources, strict=True):
                row = lanes.splat(lanes.read(builder.add(source, offset), element))
                builder.store(advance(builder.load(total), row, columns), total)
        stores = [lanes.write(p, builder.load(t)) for t, p in zip(totals, places, strict=True)]
        return stores[-1]

    lanes.first_of(
        (builder.icmp_signed(">", height, I64(4)), lambda: block(BLOCK_ROWS)),
        (builder.icmp_signed(">", height, I64(2)), lambda: block(4)),
        (None, lambda: block(2)),
    )
