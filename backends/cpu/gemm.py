"""The product kernel, in numba: packed columns, rows read in place, and a register block.

Both sides find an element at group offset + row or column offset + tap offset, so convolutions of
any stride, dilation and layout, and matrix products, are one loop nest.
"""

from functools import partial

from numba.core import cgutils

from ...ops.kernel.expr import Formula
from ...tensors.dtypes import DType
from .drivers import base_address, operand_table
from .formulas import evaluate, scalar_reader
from .host import BLOCK_BYTES, BLOCK_ROWS, VECTOR_BYTES
from .machine import Kernel, emitted, get, helper, invoke, put, record_at, stack
from .packing import coordinates, locate, packing_at, side_at
from .records import OPERAND_WORDS, Conversion, Finish, Finishing, Product, Side, Tile
from .vectors import I64, Lanes, Value, element_type

_product_at, _conversion_at = record_at(Product), record_at(Conversion)
_finish_at, _finishing_at = record_at(Finish), record_at(Finishing)
_FINISHING_BYTES = 8 * len(Finishing._fields)
_tile_record, _strip_table = stack(len(Tile._fields)), stack(BLOCK_ROWS)
_prefetch = emitted(lambda lanes, address: lanes.prefetch(address, BLOCK_BYTES))


def product(dtype: DType, step: Formula) -> Kernel:
    """Sums of `dtype` by `step`. Without one, each element is a pair of int16 taps."""
    size, pairs = dtype.size, int(not step)
    width = BLOCK_BYTES // size
    multiply_block = emitted(partial(_multiply_block, dtype, step), width)

    def multiply(address: int, task: int, buffers: int, local: int) -> None:
        plan = _product_at(address)
        rows, columns = side_at(plan.rows), side_at(plan.columns)
        packing, finish = packing_at(plan.packing), _finish_at(plan.finish)
        task, row_block = divmod(task, -(-rows.size // rows.block))
        group, column_block = divmod(task, -(-columns.size // columns.block))
        top, left = row_block * rows.block, column_block * columns.block
        height, breadth = min(rows.block, rows.size - top), min(columns.block, columns.size - left)
        row_base = base_address(rows.buffer, buffers, local) + get(rows.groups, group)
        base = base_address(columns.buffer, buffers, local) + get(columns.groups, group)
        row_addresses, converted = local + plan.row_addresses, _strip_table()
        locate(rows, row_base, top, height, BLOCK_ROWS, row_addresses)
        out, pitch = _finishing_at(finish.operands), (columns.block + width) * size

        for first in range(0, max(plan.depth, 1), plan.depth_block):
            depth = min(plan.depth_block, plan.depth - first)
            is_last = first + depth == plan.depth
            invoke(
                packing.kernel, plan.packing, plan.columns, base, left, breadth, first, depth, local
            )
            row = 0
            while row < height:
                strip = 4 if 6 < height - row <= 8 else min(BLOCK_ROWS, height - row)
                sums = local + plan.sums + (row * pitch if plan.depth > plan.depth_block else 0)
                sources, taps = row_addresses + 8 * row, rows.taps + 8 * first
                later = get(sources, BLOCK_ROWS)
                if plan.conversion:
                    conversion = _conversion_at(plan.conversion)
                    count = min(depth << pairs, conversion.tap_count - (first << pairs))
                    start = get(sources, 0) + get(taps, 0) if count else 0
                    _convert(conversion, start, strip, count, converted, local)
                    sources, taps = converted, conversion.taps
                target = _element(out, rows, columns, group, top + row, left, buffers)
                for panel in range(-(-breadth // width)):
                    for line in range(strip if is_last and finish.prefetches else 0):
                        _prefetch(target + line * out.row_inner + panel * width * out.column_inner)
                    for offset in range(0, plan.fetched, BLOCK_BYTES):
                        _prefetch(later + panel * plan.fetched + offset)
                    unpacked = get(local + packing.unpacked, panel)
                    multiply_block(
                        sources,
                        strip,
                        breadth - panel * width,
                        taps,
                        depth,
                        unpacked or local + packing.panels + panel * packing.panel_bytes,
                        columns.taps + 8 * first if unpacked else packing.panel_taps,
                        sums + panel * BLOCK_BYTES,
                        pitch,
                        first,
                        plan.scalars,
                    )
                if is_last:
                    _finish(
                        plan, group, top + row, strip, left, breadth, sums, pitch, size, buffers
                    )
                row += strip

    return multiply


@helper
def _convert(plan: Conversion, start: int, height: int, count: int, rows: int, local: int) -> None:
    """Convert `count` taps of a strip of rows, and list the addresses of the results in `rows`."""
    tile, table = _tile_record(), operand_table()
    for word in range(plan.operand_count * OPERAND_WORDS):
        put(table, word, get(plan.operands, word))
    put(table, 0, local + get(table, 0))
    put(table, OPERAND_WORDS, start)
    put(tile, 0, height, count, count, 1, 1, 0)
    invoke(plan.kernel, tile, table)
    for row in range(BLOCK_ROWS):
        put(rows, row, get(table, 0) + min(row, height - 1) * get(table, 1))


@helper
def _element(
    view: Finishing, rows: Side, columns: Side, group: int, row: int, column: int, buffers: int
) -> int:
    (i, j, k), (p, q, r) = coordinates(rows, row), coordinates(columns, column)
    address = get(buffers, view.buffer) + get(view.groups, group)
    address += i * view.row_outer + j * view.row_middle + k * view.row_inner
    return int(address + p * view.column_outer + q * view.column_middle + r * view.column_inner)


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
    rows, columns, finish = side_at(plan.rows), side_at(plan.columns), _finish_at(plan.finish)
    tile, table = _tile_record(), operand_table()
    row = 0
    while row < height:
        tall = min(height - row, rows.run - (top + row) % rows.run)
        column = 0
        while column < breadth:
            wide = min(breadth - column, columns.run - (left + column) % columns.run)
            for index in range(finish.operand_count):
                view = _finishing_at(finish.operands + index * _FINISHING_BYTES)
                address = _element(view, rows, columns, group, top + row, left + column, buffers)
                put(table, index * OPERAND_WORDS, address, view.row_inner, view.column_inner, 0, 0)
            put(table, OPERAND_WORDS, sums + row * pitch + column * size, pitch, size)
            put(tile, 0, tall, wide, wide, 1, 1, finish.streaming)
            invoke(finish.kernel, tile, table)
            column += wide
        row += tall


def _multiply_block(dtype: DType, step: Formula, whole: Lanes, *args: Value) -> None:
    """Advance up to BLOCK_ROWS rows of one panel's sums by `depth` taps, all in registers."""
    builder, element = whole.builder, element_type(dtype)
    row_table, height, breadth, taps, depth, panel, panel_taps, sums, pitch, resumes, scalars = args

    def block(rows: int, count: int) -> Value:
        lanes = Lanes(builder, count)
        vector, read = lanes.vector(element), scalar_reader(lanes, step, scalars)

        def advance(total: Value, row: Value, columns: Value) -> Value:
            if not step:
                return builder.add(total, lanes.pairwise_dot(row, columns))
            return evaluate(lanes, step, {"total": total, "a": row, "b": columns}, read)

        sources = [lanes.word(row_table, I64(row)) for row in range(rows)]
        places = [builder.add(sums, builder.mul(pitch, I64(row))) for row in range(rows)]
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in places]
        with builder.if_then(builder.icmp_signed("!=", resumes, I64(0))):
            for total, place in zip(totals, places, strict=True):
                builder.store(lanes.read(place, vector), total)
        with cgutils.for_range(builder, depth) as loop:
            offset = lanes.word(taps, loop.index)
            columns = lanes.read(builder.add(panel, lanes.word(panel_taps, loop.index)), vector)
            for total, source in zip(totals, sources, strict=True):
                row = lanes.splat(lanes.read(builder.add(source, offset), element))
                builder.store(advance(builder.load(total), row, columns), total)
        stores = [lanes.write(p, builder.load(t)) for t, p in zip(totals, places, strict=True)]
        return stores[-1]

    def at_most(value: Value, limit: int) -> Value:
        return builder.icmp_signed("<=", value, I64(limit))

    def narrow(count: int) -> Value:
        return builder.and_(at_most(breadth, count), builder.icmp_signed(">", height, I64(4)))

    narrower = range(VECTOR_BYTES // dtype.size, whole.count, VECTOR_BYTES // dtype.size)
    whole.first_of(
        *((narrow(count), partial(block, BLOCK_ROWS, count)) for count in narrower),
        *((at_most(height, rows), partial(block, rows, whole.count)) for rows in (2, 4)),
        (None, partial(block, BLOCK_ROWS, whole.count)),
        odds=1,
    )
