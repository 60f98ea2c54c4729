"""What the planner tells the compiled loops. Each record is a run of int64 in memory.

Strides and offsets count bytes. A field named for a table or a kernel holds its address.
"""

from typing import NamedTuple

# A place in memory is an offset into a buffer. Buffers are numbered: these, then the arguments.
LOCAL = -1  # the running thread's own scratch
ABSOLUTE = 0
SHARED = 1  # scratch that all threads see
FIRST_ARGUMENT = 2
# Spare bytes after each piece of scratch, for vectors that run past its end. It is no multiple of
# 512, so that buffers of equal size fall in different cache sets.
SLACK = 576

# The thread pool's memory starts with these counters, each on a cache line of its own.
COUNTER_WORDS = 8
CALLERS = 0  # threads that have brought a run; the workers help only the first
OPEN_RUN = 1 * COUNTER_WORDS  # the address of the run that workers may join, or 0
EPOCH = 2 * COUNTER_WORDS  # runs opened so far; idle workers wait for it to change
READERS = 3 * COUNTER_WORDS  # workers that may still be reading the open run
WORKERS = 4 * COUNTER_WORDS  # workers started so far
# A pthread mutex and condition follow, at these offsets in bytes.
MUTEX, CONDITION, POOL_BYTES = 384, 512, 640


class Run(NamedTuple):
    """One call. Counters follow it: of the tasks finished, and for each phase of those claimed from
    each thread's share. Last come the buffers' addresses."""

    phases: int
    phase_count: int
    tasks: int  # of all phases
    threads: int  # that may take part, the caller included
    local: int  # the offset in SHARED of `local_bytes` for each thread
    local_bytes: int


class Phase(NamedTuple):
    """Tasks that may run in any order: kernel(plan, task, buffers, local scratch)."""

    kernel: int
    plan: int
    tasks: int
    batch: int = 1  # consecutive tasks that a thread claims at once
    after: int = 0  # how many tasks, of the phases before it, must be finished for it to start


class Tile(NamedTuple):
    """The innermost loops of a `LoopNest`. Columns go `width` at a time down all the rows."""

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

    columns: tuple[int | None, ...] = ()  # each operand's stride, if it is up to 4 elements
    tap_columns: tuple[int | None, ...] = ()
    unrolled_taps: int = 0  # the tile's tap_columns, if they are few enough to unroll
    overreadable: tuple[int, ...] = ()  # operands that a vector may read past the end of
    prefetched: tuple[int, ...] = ()
    # If rows are folded together: each operand's row stride in tap columns, where that is whole.
    slides: tuple[int | None, ...] = ()


class LoopNest(NamedTuple):
    """A nest of loops around kernel(tile, operands). A task makes `repeats` of its steps."""

    kernel: int
    tile: int
    repeats: int
    rank: int
    shape: int  # table of `rank` sizes
    operand_count: int
    operands: int  # for each: its buffer, an Operand holding its offset, and `rank` strides
    next: int  # the nest that the same task runs afterwards, or 0


class Side(NamedTuple):
    """The rows or the columns of a product: `size` of them, spread over three axes."""

    buffer: int
    groups: int  # table of offsets
    taps: int  # table of offsets
    size: int
    block: int  # how many a task takes
    run: int  # the epilogue's operands have one stride within runs of this many
    middle: int  # the sizes of the last two axes
    inner: int
    outer_stride: int
    middle_stride: int
    inner_stride: int


class Product(NamedTuple):
    """sums[row, column] = the sum over `depth` taps of row[tap] * column[tap].

    A tap is one term of the sum: a channel at one position of a convolution's window.
    """

    rows: int
    columns: int
    depth: int
    depth_block: int
    scalars: int  # table of the addresses of the step's scalars
    packing: int
    conversion: int  # or 0
    epilogue: int
    prefetch_bytes: int  # of the next strip of rows to prefetch beside each panel
    strip_rows: int  # that are finished together: those of one register block, or of several
    pitch: int  # between rows of sums
    keeps_sums: int  # whether all of a task's rows have sums of their own, or only one strip's
    transposer: int  # if the output runs along the rows, the kernel that transposes the sums
    # Offsets in local scratch:
    row_addresses: int
    sums: int
    transposed: int


class Dots(NamedTuple):
    """A `Product` with few rows, whose taps lie in contiguous runs on both sides. The sides' `taps`
    list where each run starts."""

    rows: int
    columns: int
    runs: int
    depth: int  # of one run
    scalars: int  # table of the addresses of the scalars that convert the columns
    epilogue: int
    pitch: int
    # Offsets in local scratch:
    row_addresses: int
    column_addresses: int
    sums: int


class Packing(NamedTuple):
    """How a block of columns and taps becomes panels, each with a line for every tap."""

    kernel: int
    scalars: int
    dense_depth: int  # taps, or whole pairs of them, that are contiguous in memory
    in_place: int  # whether a panel's worth of contiguous columns is read without being copied
    safe_offset: int  # up to this offset in a group, a whole vector can be read within the buffer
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


class Epilogue(NamedTuple):
    """kernel(tile, operands) turns a strip of sums, operand 1, into output."""

    kernel: int
    rows: int  # the product's sides, exchanged if its sums are transposed
    columns: int
    streaming: int
    is_copy: int  # the sums are the result, and can be stored directly in the output
    prefetches: int  # whether to prefetch the output while its sums are being made
    operand_count: int
    operands: int  # an EpilogueOperand for each


class EpilogueOperand(NamedTuple):
    """A view's strides along the three axes of each `Side`."""

    buffer: int
    groups: int
    row_outer: int
    row_middle: int
    row_inner: int
    column_outer: int
    column_middle: int
    column_inner: int


# Sums are transposed in pieces that fit the first-level cache. The pitch is an odd number of lines.
PIECE_COLUMNS, PIECE_BYTES, PIECE_PITCH = 16, 16 * 64, 17 * 64
MAX_OPERANDS = 32
OPERAND_WORDS = len(Operand._fields)
NO_TAP = -(2**62)  # the second of a pair that has only a first; a real offset may be negative
