"""Time whole `tensorop.run` calls beside the fastest of numpy, PyTorch and onnxruntime.

    python benchmarks/cpu.py [REGEX] [--seconds S] [--drawn SEED]

Every contender allocates its output and uses all the CPUs. They take turns, in three rounds, and
each keeps the best of its rounds' median calls. onnxruntime gets weights as constants and packs
them once; tensorop packs on every call. A row's share of the limit is of the memory bandwidth or
the float32 multiply-add rate measured at the start; data that fits the cache can exceed it.
Means are geometric.
"""

import argparse
import re
import statistics
import time
from collections import defaultdict

import numpy as np
from cpu_catalogue_rows import catalogue_rows, small_rows
from cpu_core_rows import core_rows, reference_rows
from cpu_drawn_rows import drawn_rows
from cpu_peers import THREADS, draw, peers

import tensorop

CORE = ("conv2d", "min", "div", "tile", "depth_convert")
PRODUCTS = ("conv2d", "matmul")


def wait_until_idle():
    """The last contender's threads spin for a while: up to a tenth of a second."""
    for _ in range(100):
        busy = time.process_time()
        time.sleep(0.01)
        if time.process_time() - busy < 0.002:
            return


def median_seconds(call, seconds):
    wait_until_idle()
    call()
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(contenders, seconds):
    """Each contender's time. One that is far behind after the first round runs no more."""
    best = {name: median_seconds(call, seconds / 3) for name, call in contenders.items()}
    leader = min((taken for name, taken in best.items() if name != "ours"), default=0)
    for name in [name for name in best if name == "ours" or best[name] < 1.5 * leader] * 2:
        best[name] = min(best[name], median_seconds(contenders[name], seconds / 3))
    return best


def limits():
    """Bytes a second of a large copy, and operations a second of a large float32 product."""
    source, matrix = draw("float32", 1 << 26), draw("float32", 2048, 2048)
    target = np.empty_like(source)

    def copy():
        tensorop.run("reshape", source, shape=-1, out=target, backend="numba")

    return (
        2 * source.nbytes / median_seconds(copy, 0.5),
        2 * len(matrix) ** 3 / median_seconds(lambda: matrix @ matrix, 1),
    )


def groups_of(row):
    """The summaries that a row counts toward."""
    if row.group:
        return [row.group]
    dtype = row.label.split()[0]
    groups = ["core five"] if row.op in CORE else [] if row.op in PRODUCTS else ["catalogue"]
    return groups + [f"{dtype} products"] * (row.op in PRODUCTS and dtype in ("float32", "uint8"))


def measure(row, seconds, bandwidth, peak):
    """The row's line of the report, and our speed over the fastest peer's."""
    arrays = row.inputs()

    def ours():
        return tensorop.run(row.op, *arrays, backend=row.backend, **row.params)

    traffic = ours().data.nbytes + sum(array.nbytes for array in arrays)
    times = race({"ours": ours, **dict(peers(row, arrays))}, seconds)
    mine = times.pop("ours")
    work, limit, unit = (traffic, bandwidth, "GB/s")
    if row.operations / peak > traffic / bandwidth:
        work, limit, unit = (row.operations, peak, "GOP/s")
    line = f"{mine * 1e3:9.3f} ms {work / mine / 1e9:6.1f} {unit:5} {work / mine / limit:4.0%}"
    if not times:
        return line, None
    fastest = min(times, key=times.get)
    return f"{line} {times[fastest] / mine:6.2f}x {fastest}", times[fastest] / mine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="rows whose name this matches")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each contender")
    parser.add_argument("--drawn", type=int, metavar="SEED", help="random shapes instead")
    options = parser.parse_args()
    bandwidth, peak = limits()
    print(f"{THREADS} threads; copy {bandwidth / 1e9:.0f} GB/s; BLAS {peak / 1e9:.0f} GFLOP/s")
    ratios = defaultdict(lambda: defaultdict(dict))
    usual = [*core_rows(), *catalogue_rows(), *small_rows(), *reference_rows()]
    for row in usual if options.drawn is None else drawn_rows(options.drawn):
        name = f"{row.group} {row.op} {row.label}".strip()
        if re.search(options.only, name):
            line, ratio = measure(row, options.seconds, bandwidth, peak)
            print(f"{name:56} {line}", flush=True)
            for group in groups_of(row) if ratio else ():
                ratios[group][row.op][name] = ratio
    for group, by_op in ratios.items():
        means = {op: statistics.geometric_mean(rows.values()) for op, rows in by_op.items()}
        rows = {name: ratio for each in by_op.values() for name, ratio in each.items()}
        worst = min(rows, key=rows.get)
        print(
            f"{group}: mean over operators {statistics.geometric_mean(means.values()):.2f}x,"
            f" worst {rows[worst]:.2f}x ({worst})",
            *(f"{op} {mean:.2f}x" for op, mean in means.items() if len(means) < 8),
            sep="; ",
        )


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
