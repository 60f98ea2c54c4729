"""What the planner tells the compiled loops. Each record is a run of int64 in memory.

Strides and offsets count bytes. A field named for a table or a kernel holds its address.
"""

from typing import NamedTuple

# A place in memory is an offset into a buffer. Buffers are numbered: these, then the arguments.
LOCAL = -1  # the running thread's own scratch
ABSOLUTE = 0
SHARED = 1  # scratch that all threads see
FIRST_ARGUMENT = 2
# Bytes behind all scratch; no multiple of 512, so that equal buffers fall in different cache sets.
SLACK = 576

# The pool: counters at these indices, a line apart; then a pthread mutex and condition, in bytes.
COUNTER_WORDS = 8
CALLERS, OPEN_RUN, EPOCH, GUESTS, MEMBERS = range(0, 5 * COUNTER_WORDS, COUNTER_WORDS)
MUTEX, CONDITION, POOL_BYTES = 384, 512, 640


class Run(NamedTuple):
    """One call. The buffers' addresses follow it, and then counters for each phase: of the tasks
    finished, and of those claimed from each seat's share."""

    phases: int
    phase_count: int
    buffer_count: int
    seats: int  # threads that may take part
    local_bytes: int
    local: int  # scratch for each seat


class Phase(NamedTuple):
    """Tasks that may run in any order: kernel(plan, task, buffers, local scratch)."""

    kernel: int
    plan: int
    tasks: int
    batch: int = 1  # consecutive tasks that a thread claims at once


class Tile(NamedTuple):
    """The innermost loops of a sweep. Columns go `width` at a time down all the rows."""

    rows: int
    columns: int
    width: int
    tap_rows: int = 1
    tap_columns: int = 1
    streaming: int = 0  # the output is too large for the cache, so stores should bypass it


class Operand(NamedTuple):
    """One view as a tile kernel sees it. The output comes first."""

    address: int
    row: int
    column: int
    tap_row: int = 0
    tap_column: int = 0
    ahead: int = 0  # how far past each step to prefetch


class Layout(NamedTuple):
    """What is compiled into a tile kernel beside its formula. The default suits any operands."""

    columns: tuple[int | None, ...] = ()  # each operand's stride, where it is short
    tap_columns: tuple[int | None, ...] = ()
    unrolled_taps: int = 0  # the tile's tap_columns, where they are few
    roomy: tuple[int, ...] = ()  # operands that a vector may overhang
    prefetched: tuple[int, ...] = ()


class Sweep(NamedTuple):
    """A nest of loops around kernel(tile, operands). A task makes `repeats` of its steps."""

    kernel: int
    tile: int
    repeats: int
    rank: int
    shape: int  # table of `rank` sizes
    operand_count: int
    operands: int  # for each: its buffer, an Operand holding its offset, and `rank` strides
    next: int  # the sweep that the same task runs afterwards, or 0


class Side(NamedTuple):
    """The rows or the columns of a product: `size` of them, spread over three axes."""

    buffer: int
    groups: int  # table of offsets
    taps: int  # table of offsets
    size: int
    block: int  # how many a task takes
    run: int  # the finish's operands step evenly within runs of this many
    middle: int  # the sizes of the last two axes
    inner: int
    outer_stride: int
    middle_stride: int
    inner_stride: int


class Product(NamedTuple):
    """sums[row, column] over taps, and what happens to them and their factors on the way."""

    rows: int
    columns: int
    depth: int
    depth_block: int
    scalars: int  # table of the addresses of the step's scalars
    packing: int
    conversion: int  # or 0
    finish: int
    fetched: int  # bytes of the next strip of rows to prefetch beside each panel
    pitch: int  # between rows of sums
    # Offsets in local scratch:
    row_addresses: int
    sums: int


class Packing(NamedTuple):
    """How a block of columns and taps becomes panels, each with a line for every tap."""

    kernel: int
    scalars: int
    dense_depth: int  # where taps are neighbours in memory, how many fill their word
    in_place: int  # a panel's worth of columns that are neighbours is not copied
    safe_offset: int  # up to here in a group, a whole copy's source lies inside the buffer
    panel_bytes: int
    panel_taps: int  # table of the lines' offsets
    # Offsets in local scratch:
    panels: int
    unpacked: int  # for each panel, the address of its columns if they were left in place, or 0
    runs: int


class Conversion(NamedTuple):
    """kernel(tile, operands) turns a strip of rows, operand 1, into factors in local scratch."""

    kernel: int
    tap_count: int  # in a whole row
    taps: int  # table of offsets in a converted row
    operand_count: int
    operands: int


class Finish(NamedTuple):
    """kernel(tile, operands), with a strip of sums as operand 1."""

    kernel: int
    streaming: int
    is_copy: int  # of sums made in one go, which can then go straight to the output
    prefetches: int  # the output's lines, while their sums are being made
    operand_count: int
    operands: int  # a Finishing for each


class Finishing(NamedTuple):
    buffer: int
    groups: int
    row_outer: int
    row_middle: int
    row_inner: int
    column_outer: int
    column_middle: int
    column_inner: int


MAX_OPERANDS = 32
OPERAND_WORDS = len(Operand._fields)
NO_TAP = -(2**62)  # the second of a pair that has only a first; a real offset may be negative
