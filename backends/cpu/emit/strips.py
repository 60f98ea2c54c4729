"""What a product does, in numba, before and after a strip of rows: convert it, finish its sums."""

from typing import NamedTuple

from .host import BLOCK_ROWS, LINE_BYTES
from .intrinsics import get, helper, invoke, put, record_at, stack
from .outer_loops import operand_table
from .packing import Coordinates, coordinates, side_at
from .records import (
    OPERAND_WORDS,
    PIECE_BYTES,
    PIECE_COLUMNS,
    PIECE_PITCH,
    Conversion,
    Epilogue,
    EpilogueOperand,
    Product,
    Tile,
)

epilogue_at, epilogue_operand_at = record_at(Epilogue), record_at(EpilogueOperand)
_EPILOGUE_OPERAND_BYTES = 8 * len(EpilogueOperand._fields)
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
def element(
    view: EpilogueOperand, group: int, row: Coordinates, column: Coordinates, buffers: int
) -> int:
    """The address of one of the epilogue's operands at a row and column."""
    (i, j, k), (p, q, r) = row, column
    address = get(buffers, view.buffer) + get(view.groups, group)
    address += i * view.row_outer + j * view.row_middle + k * view.row_inner
    return int(address + p * view.column_outer + q * view.column_middle + r * view.column_inner)


@helper
def direct_columns(plan: Epilogue, strip: Strip) -> int:
    """How many of a strip's first columns can be summed in the output itself."""
    rows, columns = side_at(plan.rows), side_at(plan.columns)
    # The register block has an even number of rows, and stores them all.
    fits = strip.height % 2 == 0 and strip.top % rows.run + strip.height <= rows.run
    if not (fits and plan.is_copy):
        return 0
    return int(min(strip.breadth, columns.run - strip.left % columns.run))


@helper
def finish(
    address: int, strip: Strip, skip: int, sums: int, pitch: int, size: int, buffers: int
) -> None:
    """Pass a strip's sums, from column `skip` on, to the epilogue's kernel, in rectangles within
    which every operand has constant strides."""
    epilogue = epilogue_at(address)
    rows, columns = side_at(epilogue.rows), side_at(epilogue.columns)
    tile, table = _tile_record(), operand_table()
    group, top, height, left, breadth = strip
    row = 0
    while row < height:
        tall = min(height - row, rows.run - (top + row) % rows.run)
        column, down = skip, coordinates(rows, top + row)
        while column < breadth:
            wide = min(breadth - column, columns.run - (left + column) % columns.run)
            across = coordinates(columns, left + column)
            for index in range(epilogue.operand_count):
                view = epilogue_operand_at(epilogue.operands + index * _EPILOGUE_OPERAND_BYTES)
                place = element(view, group, down, across, buffers)
                _put_operand(table, index, place, view.row_inner, view.column_inner)
            _put_operand(table, 1, sums + row * pitch + column * size, pitch, size)
            _put_tile(tile, tall, wide, epilogue.streaming)
            invoke(epilogue.kernel, tile, table)
            column += wide
        row += tall


@helper
def finish_transposed(plan: Product, strip: Strip, size: int, buffers: int, local: int) -> None:
    """Finish a task's sums where the output runs along the rows, a transposed piece at a time."""
    tile, table, piece = _tile_record(), operand_table(), local + plan.transposed
    for column in range(0, strip.breadth, PIECE_COLUMNS):
        wide = min(PIECE_COLUMNS, strip.breadth - column)
        for row in range(0, strip.height, PIECE_BYTES // size):
            tall = min(PIECE_BYTES // size, strip.height - row)
            sums = local + plan.sums + row * plan.pitch + column * size
            _put_operand(table, 0, piece, PIECE_PITCH, size)
            _put_operand(table, 1, sums, size, plan.pitch)
            _put_tile(tile, PIECE_COLUMNS, max(tall, LINE_BYTES // size), 0)
            invoke(plan.transposer, tile, table)
            turned = Strip(strip.group, strip.left + column, wide, strip.top + row, tall)
            finish(plan.epilogue, turned, 0, piece, PIECE_PITCH, size, buffers)
