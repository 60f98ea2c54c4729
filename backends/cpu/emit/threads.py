"""How threads share a run, in numba. The pool's threads never return to Python, because queueing
for the GIL would cost them more than many kernels take."""

from .intrinsics import Loop, c_function, get, helper, increase, invoke, observe, pause, record_at
from .records import (
    CALLERS,
    CONDITION,
    COUNTER_WORDS,
    EPOCH,
    MUTEX,
    OPEN_RUN,
    READERS,
    SHARED,
    WORKERS,
    Phase,
    Run,
)

_phase_at, _run_at = record_at(Phase), record_at(Run)
_PHASE_BYTES, _RUN_BYTES = 8 * len(Phase._fields), 8 * len(Run._fields)
_FINISHED = 0  # a run's first counter
# Beside a busy thread, such as another library's idle spinner, yielding loses a whole time slice.
# So a thread that waits within a run first spins: for about a millisecond, on x86-64.
_PAUSES = 30_000
_YIELDS = 500  # a few hundred microseconds of waiting for the next run, before sleeping

_yield = c_function("sched_yield")
_lock, _unlock = c_function("pthread_mutex_lock"), c_function("pthread_mutex_unlock")
_sleep, _wake_all = c_function("pthread_cond_wait"), c_function("pthread_cond_broadcast")


@helper
def _await(counters: int, counter: int, low: int, high: int) -> None:
    pauses = 0
    while not low <= observe(counters, counter) <= high:
        pauses += 1
        if pauses < _PAUSES:
            pause()
        else:
            _yield()


@helper
def _run_tasks(address: int, thread: int) -> None:
    """Work as thread number `thread` until no task is left to claim."""
    run, counters = _run_at(address), address + _RUN_BYTES
    if thread >= run.threads:
        return
    buffers = counters + 8 * COUNTER_WORDS * (1 + run.phase_count * run.threads)
    local = get(buffers, SHARED) + run.local + thread * run.local_bytes
    for index in range(run.phase_count):
        phase = _phase_at(run.phases + index * _PHASE_BYTES)
        _await(counters, _FINISHED, phase.after, run.tasks)
        # Each thread starts on its own share, whose memory its cache may hold from the phase or the
        # call before, and then steals tasks from the others' shares.
        done = 0
        for turn in range(run.threads):
            share = (thread + turn) % run.threads
            start, end = (
                phase.tasks * share // run.threads,
                phase.tasks * (share + 1) // run.threads,
            )
            claimed = (1 + index * run.threads + share) * COUNTER_WORDS
            while start < end and start + observe(counters, claimed) < end:
                first = start + increase(counters, claimed, phase.batch)
                for task in range(first, min(first + phase.batch, end)):
                    invoke(phase.kernel, phase.plan, task, buffers, local)
                    done += 1
        if done:
            increase(counters, _FINISHED, done)


@helper
def _run_as_caller(run: int, pool: int) -> None:
    """Do a run, with the pool's help unless there is none or another caller has it."""
    helped = pool != 0 and increase(pool, CALLERS, 1) == 0
    if helped:
        increase(pool, OPEN_RUN, run)
        _lock(pool + MUTEX)
        increase(pool, EPOCH, 1)
        _unlock(pool + MUTEX)
        _wake_all(pool + CONDITION)
    _run_tasks(run, 0)
    if helped:
        increase(pool, OPEN_RUN, -run)
        _await(pool, READERS, 0, 0)  # every task is claimed, so the last reader ends the run
    if pool:
        increase(pool, CALLERS, -1)


@helper
def _run_as_worker(pool: int) -> None:
    """Join each run that a caller opens. Between runs, spin for a while and then sleep."""
    thread = increase(pool, WORKERS, 1) + 1
    while True:
        epoch = observe(pool, EPOCH)
        increase(pool, READERS, 1)
        run = increase(pool, OPEN_RUN, 0)
        if run:
            _run_tasks(run, thread)
        increase(pool, READERS, -1)
        yields = 0
        while observe(pool, EPOCH) == epoch and yields < _YIELDS:
            yields += 1
            _yield()
        if yields == _YIELDS:
            _lock(pool + MUTEX)
            while observe(pool, EPOCH) == epoch:
                _sleep(pool + CONDITION, pool + MUTEX)
            _unlock(pool + MUTEX)


def entry() -> Loop:
    def enter(run: int, pool: int) -> None:
        """A caller brings a run. A thread without one joins the pool for good."""
        if run:
            _run_as_caller(run, pool)
        else:
            _run_as_worker(pool)

    return enter
