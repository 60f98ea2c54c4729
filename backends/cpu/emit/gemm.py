"""The product kernel, in numba: packed columns, rows read in place, and a register block.

Both sides find an element at group offset + row or column offset + tap offset, so convolutions of
any stride, dilation and layout, and matrix products, are one loop nest.
"""

from functools import partial

from numba.core import cgutils

from ....ops.kernel.expr import Formula
from ....tensors.dtypes import DType
from .formulas import Reader, evaluate, scalar_reader
from .host import BLOCK_BYTES, BLOCK_ROWS, PREFETCHED_ROWS, VECTOR_BYTES
from .intrinsics import Loop, emitted, get, helper, invoke, record_at, stack
from .outer_loops import base_address
from .packing import coordinates, locate, packing_at, side_at
from .records import Conversion, Product
from .strips import (
    Strip,
    convert,
    direct_columns,
    element,
    epilogue_at,
    epilogue_operand_at,
    finish,
    finish_transposed,
)
from .vectors import I64, Lanes, Value, element_type

_product_at, _conversion_at = record_at(Product), record_at(Conversion)
_SHORT_STEP = 5  # instructions; a longer step takes half the rows at a time, to have registers left
_PANELS_AHEAD = I64(2 * BLOCK_BYTES)
_strip_table = stack(BLOCK_ROWS)
_prefetch = emitted(lambda lanes, address: lanes.prefetch(address, BLOCK_BYTES))


def product(dtype: DType, step: Formula, in_place: bool) -> Loop:
    """Sums of `dtype` by `step`. Without one, each element is a pair of int16 taps.
    `in_place` allows for panels that were not packed."""
    size, pairs = dtype.size, int(not step)
    width = BLOCK_BYTES // size
    multiply_block = emitted(partial(_multiply_block, dtype, step, in_place), width)

    @helper
    def multiply_strip(
        plan: Product, strip: Strip, row: int, first: int, depth: int, buffers: int, local: int
    ) -> None:
        """Advance the strip at `row` of its task by `depth` taps from `first`."""
        rows, columns, packing = side_at(plan.rows), side_at(plan.columns), packing_at(plan.packing)
        sums = local + plan.sums + (row * plan.pitch if plan.keeps_sums else 0)
        sources, taps = local + plan.row_addresses + 8 * row, rows.taps + 8 * first
        next_rows, converted = sources + 8 * BLOCK_ROWS, _strip_table()
        if plan.conversion and depth:
            conversion = _conversion_at(plan.conversion)
            count = min(depth << pairs, conversion.tap_count - (first << pairs))
            convert(
                conversion, get(sources, 0) + get(taps, 0), strip.height, count, converted, local
            )
            sources, taps = converted, conversion.taps

        epilogue = epilogue_at(plan.epilogue)
        finishes = first + depth == plan.depth and not plan.transposer
        out, direct, target = epilogue_operand_at(epilogue.operands), 0, 0
        if finishes:
            direct = direct_columns(epilogue, strip) // width
            down, across = coordinates(rows, strip.top), coordinates(columns, strip.left)
            target = element(out, strip.group, down, across, buffers)
        for top in range(0, strip.height, BLOCK_ROWS):
            height, later = min(BLOCK_ROWS, strip.height - top), next_rows + 8 * top
            in_out, in_sums = target + top * out.row_inner, sums + top * plan.pitch
            for panel in range(-(-strip.breadth // width)):
                for line in range(height if finishes and epilogue.prefetches else 0):
                    _prefetch(in_out + line * out.row_inner + panel * width * out.column_inner)
                for offset in range(0, plan.prefetch_bytes, BLOCK_BYTES):
                    _prefetch(get(later, 0) + panel * plan.prefetch_bytes + offset)
                unpacked = get(local + packing.unpacked, panel)
                multiply_block(
                    sources + 8 * top,
                    height,
                    strip.breadth - panel * width,
                    taps,
                    depth,
                    unpacked or local + packing.panels + panel * packing.panel_bytes,
                    columns.taps + 8 * first if unpacked else packing.panel_taps,
                    (in_out if panel < direct else in_sums) + panel * BLOCK_BYTES,
                    out.row_inner if panel < direct else plan.pitch,
                    first,
                    plan.scalars,
                    later,
                )
        if finishes:
            finish(plan.epilogue, strip, direct * width, sums, plan.pitch, size, buffers)

    def multiply(address: int, task: int, buffers: int, local: int) -> None:
        plan = _product_at(address)
        rows, columns = side_at(plan.rows), side_at(plan.columns)
        task, column_block = divmod(task, -(-columns.size // columns.block))
        group, row_block = divmod(task, -(-rows.size // rows.block))
        top, left = row_block * rows.block, column_block * columns.block
        height, breadth = min(rows.block, rows.size - top), min(columns.block, columns.size - left)
        row_base = base_address(rows.buffer, buffers, local) + get(rows.groups, group)
        locate(
            rows, row_base, top, height, BLOCK_ROWS + PREFETCHED_ROWS, local + plan.row_addresses
        )
        base = base_address(columns.buffer, buffers, local) + get(columns.groups, group)
        pack = packing_at(plan.packing).kernel
        for first in range(0, max(plan.depth, 1), plan.depth_block):
            depth, row = min(plan.depth_block, plan.depth - first), 0
            invoke(pack, plan.packing, plan.columns, base, left, breadth, first, depth, local)
            while row < height:
                # A block of 1 or 2 rows has too few independent sums to keep the multipliers
                # busy, so the last 7 or 8 rows go as 4 and the rest.
                tall = 4 if 6 < height - row <= 8 else min(plan.strip_rows, height - row)
                strip = Strip(group, top + row, tall, left, breadth)
                multiply_strip(plan, strip, row, first, depth, buffers, local)
                row += tall
        if plan.transposer:
            finish_transposed(plan, Strip(group, top, height, left, breadth), size, buffers, local)

    return multiply


def advance(
    lanes: Lanes, step: Formula, read: Reader | None, total: Value, a: Value, b: Value
) -> Value:
    """One register of sums after one more tap, or without a step one more pair of them."""
    if not step:
        return lanes.builder.add(total, lanes.pairwise_dot(a, b))
    return evaluate(lanes, step, {"total": total, "a": a, "b": b}, read)


def _multiply_block(
    dtype: DType, step: Formula, in_place: bool, whole: Lanes, *args: Value
) -> None:
    """Advance up to BLOCK_ROWS rows of one panel's sums by `depth` taps, all in registers."""
    builder, kind = whole.builder, element_type(dtype)
    row_table, height, breadth, taps, depth, panel, panel_taps, sums, pitch, resumes = args[:-2]
    scalars, next_rows = args[-2:]
    # Each register is a value of its own: LLVM would take a vector of three apart, lane by lane.
    lanes = Lanes(builder, VECTOR_BYTES // dtype.size)
    vector, read = lanes.vector(kind), scalar_reader(lanes, step, scalars)

    def advance_rows(rows: range, vectors: int) -> None:
        def across(address: Value) -> list[Value]:
            return [builder.add(address, I64(index * VECTOR_BYTES)) for index in range(vectors)]

        sources = [lanes.word(row_table, I64(row)) for row in rows]
        lines = [builder.add(sums, builder.mul(pitch, I64(row))) for row in rows]
        places = [place for line in lines for place in across(line)]
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in places]
        with builder.if_then(builder.icmp_signed("!=", resumes, I64(0))):
            for total, place in zip(totals, places, strict=True):
                builder.store(lanes.read(place, vector), total)
        for line in lines:  # the next panel's sums
            lanes.prefetch(builder.add(line, I64(BLOCK_BYTES)), BLOCK_BYTES)
        with cgutils.for_range(builder, depth) as loop:
            offset = lanes.word(taps, loop.index)
            if PREFETCHED_ROWS:
                later = lanes.word(next_rows, builder.urem(loop.index, I64(PREFETCHED_ROWS)))
                lanes.prefetch(builder.add(later, offset), 1, cache_level=2)
            line = builder.mul(loop.index, I64(BLOCK_BYTES))
            line = lanes.word(panel_taps, loop.index) if in_place else line
            if in_place and PREFETCHED_ROWS and len(rows) < BLOCK_ROWS:  # too few to hide loads
                lanes.prefetch(builder.add(builder.add(panel, line), _PANELS_AHEAD), BLOCK_BYTES)
            columns = [lanes.read(place, vector) for place in across(builder.add(panel, line))]
            for index, source in enumerate(sources):
                row = lanes.splat(lanes.read(builder.add(source, offset), kind))
                for total, column in zip(totals[index * vectors :], columns, strict=False):
                    advanced = advance(lanes, step, read, builder.load(total), row, column)
                    builder.store(advanced, total)
        for total, place in zip(totals, places, strict=True):
            lanes.write(place, builder.load(total))

    def block(rows: int, vectors: int) -> None:
        together = BLOCK_ROWS if len(step) <= _SHORT_STEP else BLOCK_ROWS // 2
        for first in range(0, rows, together):
            advance_rows(range(first, min(first + together, rows)), vectors)

    def at_most(value: Value, limit: int) -> Value:
        return builder.icmp_signed("<=", value, I64(limit))

    def narrow(vectors: int) -> Value:
        is_tall = builder.icmp_signed(">", height, I64(4))
        return builder.and_(at_most(breadth, vectors * lanes.count), is_tall)

    widest = BLOCK_BYTES // VECTOR_BYTES
    whole.first_of(
        *((narrow(vectors), partial(block, BLOCK_ROWS, vectors)) for vectors in range(1, widest)),
        *((at_most(height, rows), partial(block, rows, widest)) for rows in (2, 4)),
        (None, partial(block, BLOCK_ROWS, widest)),
        odds=1,
    )
