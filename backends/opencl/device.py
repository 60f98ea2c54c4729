"""What plans may assume of a device. `drivers.query` fills it in."""

from dataclasses import dataclass

VECTOR_BYTES = 16  # the widest load of a work-item


@dataclass(frozen=True)
class Device:
    name: str
    group_size: int  # work-items in a work-group: a power of two
    compute_units: int
    local_bytes: int
    parameter_bytes: int
    largest_buffer: int
    memory: int
    float64: bool
    subnormals: bool
    exact_division: bool  # and square root
    matrix_units: bool  # NVIDIA's, from compute capability 8.0
    warpgroups: bool  # whether those are Hopper's, which four teams can drive at once
    rusticl_version: int  # Mesa's major one, whose faults common.cl avoids; 0 for other drivers
    # Kernels for a GPU are unrolled and share work within a group. A CPU gains little from
    # either, and takes much longer to compile them.
    gpu: bool
    # With this many outputs, it pays to compile a program for the job's own blocks or tiles.
    specialized_outputs: int
    # Positions that can reach this take 64 bits. The margin keeps the sum of two within 32.
    long_positions: int = 1 << 30

    @property
    def saturating_items(self) -> int:
        """The work-items that keep a GPU busy."""
        return 8 * self.compute_units * self.group_size
