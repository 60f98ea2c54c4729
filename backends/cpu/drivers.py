"""The loops around a tile, in numba. They know no types, so one kernel serves all operators."""

from .machine import Kernel, get, helper, invoke, put, record_at, stack
from .records import LOCAL, MAX_OPERANDS, OPERAND_WORDS, Sweep

_sweep_at = record_at(Sweep)
operand_table = stack(MAX_OPERANDS * OPERAND_WORDS)


@helper
def base_address(buffer: int, buffers: int, local: int) -> int:
    return local if buffer == LOCAL else int(get(buffers, buffer))


def sweeps() -> Kernel:
    def run_sweeps(plan: int, task: int, buffers: int, local: int) -> None:
        table = operand_table()
        while plan:
            sweep = _sweep_at(plan)
            pitch = 1 + OPERAND_WORDS + sweep.rank
            for operand in range(sweep.operand_count):
                for word in range(1, OPERAND_WORDS):
                    stride = get(sweep.operands, operand * pitch + 1 + word)
                    put(table, operand * OPERAND_WORDS + word, stride)
            for step in range(task * sweep.repeats, (task + 1) * sweep.repeats):
                for operand in range(sweep.operand_count):
                    base = base_address(get(sweep.operands, operand * pitch), buffers, local)
                    put(
                        table,
                        operand * OPERAND_WORDS,
                        base + get(sweep.operands, operand * pitch + 1),
                    )
                rest = step
                for axis in range(sweep.rank - 1, -1, -1):
                    rest, index = divmod(rest, get(sweep.shape, axis))
                    for operand in range(sweep.operand_count):
                        stride = get(sweep.operands, operand * pitch + 1 + OPERAND_WORDS + axis)
                        slot = operand * OPERAND_WORDS
                        put(table, slot, get(table, slot) + index * stride)
                invoke(sweep.kernel, sweep.tile, table)
            plan = sweep.next

    return run_sweeps
