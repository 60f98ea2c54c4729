"""What a product does, in numba, before and after a strip of rows: convert it, finish its sums."""

from typing import NamedTuple

from .drivers import operand_table
from .host import BLOCK_ROWS
from .machine import get, helper, invoke, put, record_at, stack
from .packing import coordinates, side_at
from .records import OPERAND_WORDS, Conversion, Finish, Finishing, Product, Tile

finish_at, finishing_at = record_at(Finish), record_at(Finishing)
_FINISHING_BYTES = 8 * len(Finishing._fields)
_tile_record = stack(len(Tile._fields))


class Strip(NamedTuple):
    """Some rows and columns of one group's product."""

    group: int
    top: int
    height: int
    left: int
    breadth: int


@helper
def _put_tile(address: int, rows: int, columns: int, streaming: int) -> None:
    """Write a `Tile` that has no taps."""
    put(address, 0, rows, columns, columns, 1, 1, streaming)


@helper
def _put_operand(table: int, index: int, address: int, row: int, column: int) -> None:
    """Write an `Operand` that has no taps and prefetches nothing."""
    put(table, index * OPERAND_WORDS, address, row, column, 0, 0, 0)


@helper
def convert(plan: Conversion, start: int, height: int, count: int, rows: int, local: int) -> None:
    """Convert `count` taps of a strip of rows, and list the addresses of the results in `rows`."""
    tile, table = _tile_record(), operand_table()
    for word in range(plan.operand_count * OPERAND_WORDS):
        put(table, word, get(plan.operands, word))
    put(table, 0, local + get(table, 0))
    put(table, OPERAND_WORDS, start)
    _put_tile(tile, height, count, 0)
    invoke(plan.kernel, tile, table)
    for row in range(BLOCK_ROWS):
        put(rows, row, get(table, 0) + min(row, height - 1) * get(table, 1))


@helper
def element(plan: Product, view: Finishing, group: int, row: int, column: int, buffers: int) -> int:
    """The address of one of the finish's operands at a row and column."""
    i, j, k = coordinates(side_at(plan.rows), row)
    p, q, r = coordinates(side_at(plan.columns), column)
    address = get(buffers, view.buffer) + get(view.groups, group)
    address += i * view.row_outer + j * view.row_middle + k * view.row_inner
    return int(address + p * view.column_outer + q * view.column_middle + r * view.column_inner)


@helper
def straight_columns(plan: Product, strip: Strip) -> int:
    """How many of a strip's first columns can be summed in the output itself."""
    rows, columns = side_at(plan.rows), side_at(plan.columns)
    # The register block has an even number of rows, and stores them all.
    fits = strip.height % 2 == 0 and strip.top % rows.run + strip.height <= rows.run
    if not (fits and finish_at(plan.finish).is_copy):
        return 0
    return int(min(strip.breadth, columns.run - strip.left % columns.run))


@helper
def finish(plan: Product, strip: Strip, skip: int, sums: int, size: int, buffers: int) -> None:
    """Pass a strip's sums, but for `skip` columns, to the finishing kernel, in pieces that are
    even in every operand."""
    rows, columns, ending = side_at(plan.rows), side_at(plan.columns), finish_at(plan.finish)
    tile, table = _tile_record(), operand_table()
    group, top, height, left, breadth = strip
    row = 0
    while row < height:
        tall = min(height - row, rows.run - (top + row) % rows.run)
        column = skip
        while column < breadth:
            wide = min(breadth - column, columns.run - (left + column) % columns.run)
            for index in range(ending.operand_count):
                view = finishing_at(ending.operands + index * _FINISHING_BYTES)
                address = element(plan, view, group, top + row, left + column, buffers)
                _put_operand(table, index, address, view.row_inner, view.column_inner)
            _put_operand(table, 1, sums + row * plan.pitch + column * size, plan.pitch, size)
            _put_tile(tile, tall, wide, ending.streaming)
            invoke(ending.kernel, tile, table)
            column += wide
        row += tall
