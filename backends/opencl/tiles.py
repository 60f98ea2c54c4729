"""The tiles of gemm.cl, and the choice among them. The figures were fitted on an H100."""

from typing import NamedTuple

from ...tensors.dtypes import FLOAT64, DType
from ..integers import ceil_div
from .device import VECTOR_BYTES, Device


class Tile(NamedTuple):
    """A group's share of the output, and each work-item's share of that."""

    rows: int
    columns: int
    item_rows: int
    item_columns: int
    depth: int  # of a stage in local memory, in 16 bytes for each row and column
    stages: int
    speed: float  # on a busy device, relative to the first tile of its list
    resident: int = 1  # groups that a compute unit runs at once, in about the time of one
    teams: int = 1  # that take turns along the sum, in thin.cl
    warpgroups: bool = False  # whether its step is step_wgmma.cl

    @property
    def group_size(self) -> int:
        return self.teams * self.rows * self.columns // (self.item_rows * self.item_columns)

    def fits(self, device: Device) -> bool:
        local_bytes = (self.rows + self.columns) * self.depth * self.stages * VECTOR_BYTES
        return self.group_size <= device.group_size and local_bytes <= device.local_bytes


SMALLEST = Tile(32, 16, 4, 4, 4, 2, speed=0.2, resident=16)
PORTABLE = (
    Tile(128, 128, 8, 8, 4, 2, speed=1, resident=2),
    Tile(128, 64, 8, 8, 4, 2, speed=0.92, resident=3),
    Tile(64, 128, 8, 8, 4, 2, speed=0.92, resident=3),
    Tile(64, 64, 8, 4, 4, 2, speed=0.8, resident=4),
    SMALLEST,
)
DOUBLE = (Tile(64, 64, 4, 4, 4, 2, speed=1, resident=2), SMALLEST)
MATRIX = (
    Tile(128, 128, 8, 16, 4, 3, speed=1),
    Tile(128, 96, 8, 12, 4, 3, speed=0.9),  # estimated from its neighbours
    Tile(128, 64, 8, 8, 4, 3, speed=0.77),
    Tile(64, 128, 8, 8, 4, 3, speed=0.77),
    Tile(64, 64, 8, 8, 4, 4, speed=0.7),
)


def for_warpgroups(tile: Tile) -> Tile:
    return tile._replace(item_rows=2, item_columns=tile.columns // 4, depth=8, warpgroups=True)


def thin(device: Device, matrix: bool, code: DType, rows: int, chunks: int) -> Tile:
    """The tile of thin.cl. It is as deep as registers allow, so that many loads are under way."""
    teams = 8 if rows <= 32 * device.compute_units else 4  # all groups should run at once
    teams = min(teams, device.group_size // 32)
    item_rows = 2 if rows <= 40 * device.compute_units else 4  # and every unit should have one
    steps = ceil_div(chunks, teams * (16 if matrix else 8 if code.size == 4 else 4))
    depth = 4 * ceil_div(chunks, 4 * teams * steps)
    return Tile(8 * item_rows, 16, item_rows, 4, depth, 2, speed=1, teams=teams)


def choose(
    device: Device,
    matrix: bool,
    code: DType,
    total: DType,
    groups: int,
    rows: int,
    columns: int,
    chunks: int,
) -> tuple[Tile, int]:
    """The tile, and the number of parts of each sum, with which the busiest unit ends first."""

    def cost(choice: tuple[Tile, int]) -> float:
        tile, parts = choice
        blocks = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * parts
        rounds = ceil_div(blocks, device.compute_units)
        if rounds > tile.resident:
            rounds = ceil_div(rounds, tile.resident) * tile.resident
        busy = min(1, 0.6 + rounds * tile.group_size / 640)  # few work-items hide less latency
        overhead = 16 if parts == 1 else 48  # as chunks
        return rounds * tile.rows * tile.columns * (chunks / parts + overhead) / tile.speed / busy

    kinds: tuple[Tile, ...] = MATRIX
    if not matrix:
        kinds = DOUBLE if total is FLOAT64 else PORTABLE
    fitting = [tile for tile in kinds if tile.fits(device)]
    splits = [parts for parts in (1, 2, 3, 4, 5, 8, 12) if parts == 1 or chunks >= 64 * parts]
    if matrix and groups * rows * columns > device.compute_units * 8192:
        splits = [1]  # the partial sums' traffic would cost more than the idle units
    tile, parts = min(((tile, parts) for tile in fitting for parts in splits), key=cost)
    if not matrix:  # the portable step widens its chunks, so a stage holds fewer
        tile = tile._replace(depth=max(1, tile.depth * code.size // total.size))
    elif device.warpgroups and device.group_size >= 256 and tile.columns > 64:
        tile = for_warpgroups(tile)  # a narrower one waits for memory, and gains nothing
    return tile, parts
