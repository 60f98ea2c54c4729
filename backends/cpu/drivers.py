"""The outer loops, in numba. They know no types, so each is compiled once for all operators."""

from .machine import (
    Kernel,
    get,
    helper,
    increase,
    invoke,
    observe,
    put,
    record_at,
    stack,
    yield_cpu,
)
from .records import LOCAL, MAX_OPERANDS, OPERAND_WORDS, Phase, Sweep

_phase_at, _sweep_at = record_at(Phase), record_at(Sweep)
_PHASE_BYTES = 8 * len(Phase._fields)
operand_table = stack(MAX_OPERANDS * OPERAND_WORDS)


@helper
def base_address(buffer: int, buffers: int, local: int) -> int:
    return local if buffer == LOCAL else int(get(buffers, buffer))


def program() -> Kernel:
    def run_phases(phases: int, count: int, buffers: int, counters: int, local: int) -> None:
        """Every thread runs this. One that starts late finds the tasks gone and passes through."""
        for index in range(count):
            phase = _phase_at(phases + index * _PHASE_BYTES)
            claimed, finished = 2 * index, 2 * index + 1
            first = increase(counters, claimed, phase.batch)
            while first < phase.tasks:
                for task in range(first, min(first + phase.batch, phase.tasks)):
                    invoke(phase.kernel, phase.plan, task, buffers, local)
                increase(counters, finished, min(phase.batch, phase.tasks - first))
                first = increase(counters, claimed, phase.batch)
            while observe(counters, finished) < phase.tasks:
                yield_cpu()

    return run_phases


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
