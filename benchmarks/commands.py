"""Commands as whole processes, each beside the script that it replaces.

Usage: python benchmarks/commands.py [small] [conv2d] [large] [--mib 1024] [--repeats 5]

Each figure is the best of the repeats, with warm caches. `large` needs Linux and four times
`--mib` of disk; private memory is the largest RssAnon seen, of which mapped files are no part.
"""

import argparse
import os
import sys
import tempfile
from contextlib import chdir

import numpy as np
from compare import timed

BASELINE = "import numpy.testing"
DIVIDE = "import numpy as np; np.save('out.npy', np.load('a.npy') / np.load('b.npy'))"
CONVERT = "import numpy as np; np.save('out.npy', np.load('a.npy').astype(np.float16))"
CONVOLVE = """
import numpy as np, torch
x, weights = (torch.from_numpy(np.load(name)) for name in ('a.npy', 'b.npy'))
np.save('out.npy', torch.nn.functional.conv2d(x, weights, padding=1).numpy())
"""


def parts(mib):
    """For each part: the shapes of a.npy and b.npy, and commands with their scripts."""
    small = [
        "run div a.npy b.npy -o out.npy",
        "run div a.npy b.npy -o out.npy --backend numba",
        "compare a.npy a.npy",
        "validate div a.npy b.npy",
    ]
    return {
        "small": ([(64, 64)] * 2, dict.fromkeys(small, BASELINE)),
        "conv2d": (
            [(1, 64, 56, 56), (64, 64, 3, 3)],
            {"run conv2d a.npy b.npy --pad 1 -o out.npy": CONVOLVE},
        ),
        "large": (
            [(mib * 16, 16384)] * 2,
            {
                "run div a.npy b.npy -o out.npy": DIVIDE,
                "run cast a.npy --to float16 -o out.npy": CONVERT,
            },
        ),
    }


def fresh(command):
    measured = timed([sys.executable, *command])
    assert measured[1] == 0, command
    if os.path.exists("out.npy"):
        os.remove("out.npy")
    return measured


def row(line, script, repeats):
    commands = ["-m", "tensorop", *line.split()], ["-c", script]
    runs = [[fresh(command) for command in commands] for _ in range(repeats + 1)][1:]
    (seconds, _, private), (peer, _, peer_private) = map(min, zip(*runs, strict=True))
    print(
        f"{line:<50}{seconds:>7.3f} s{private:>6.0f} MB{peer:>9.3f} s{peer_private:>6.0f} MB"
        f"{peer / seconds:>8.2f}x",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["small", "conv2d", "large"])
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    print(f"{'':<50}{'tensorop':>18}{'script':>20}{'speed':>9}")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in arguments.names:
            shapes, rows = parts(arguments.mib)[name]
            for file, shape in zip(("a.npy", "b.npy"), shapes, strict=True):
                np.save(file, rng.random(shape, np.float32) + 1)
            for line, script in rows.items():
                row(line, script, arguments.repeats)
