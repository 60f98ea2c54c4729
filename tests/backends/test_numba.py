"""The numba backend's kernel cache, threads and memory discipline."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import nightly

import tensorop
from tensorop.backends.cpu.runtime import loader

DIVIDE = """
import sys, numpy, tensorop
x = numpy.arange(1, 100, dtype=sys.argv[1])
assert (tensorop.run("div", x, x, backend="numba").data == 1).all()
print("numba" in sys.modules)
"""


def start(cache, dtype="float32"):
    environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
    command = [sys.executable, "-c", DIVIDE, dtype]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def compiled(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output == "True\n"


@pytest.mark.parametrize(
    "types", [["float32", "int8"], nightly(["float32", "float64", "int8", "int32"])]
)
def test_the_cache_is_filled_concurrently_reused_and_repaired(tmp_path, types):
    racing = [start(tmp_path, dtype) for dtype in types * 2]
    assert sum(map(compiled, racing)) >= len(types)
    assert not any(compiled(start(tmp_path, dtype)) for dtype in types)

    kernels = sorted((tmp_path / "tensorop" / "numba").glob("mapping_*"))
    assert len(kernels) == len(types)
    contents = [kernel.read_bytes() for kernel in kernels]
    for kernel, neighbour in zip(kernels, contents[1:] + contents[:1], strict=True):
        kernel.write_bytes(neighbour)
    next((tmp_path / "tensorop" / "numba").glob("entry_*")).write_bytes(b"cut short")
    assert compiled(start(tmp_path))
    assert not compiled(start(tmp_path))


def test_only_the_emitting_source_keys_the_cache(monkeypatch):
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    loader._toolchain.__wrapped__()
    cpu = Path(loader.__file__).parents[1]
    assert {path for path in read if cpu in path.parents} == set(cpu.glob("emit/*.py"))
    assert cpu.parent / "spelling.py" in read


def test_an_unusable_cache_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert compiled(start(tmp_path / "file"))


def test_a_new_size_compiles_nothing():
    def kernels_after(*pairs):
        for a, b in pairs:
            result = tensorop.run("div", np.ones(a, "f4"), np.full(b, 4, "f4"), backend="numba")
            assert (result.data == 0.25).all()
        return len(loader._addresses)

    before = kernels_after((3, 3), (100_000, 100_000))
    small = [((), ()), ((5, 1, 7), (4, 1)), ((1000, 3), (3,))]
    large = [(shape, shape) for shape in ((3000, 2001), (65_541,), (4099, 4091))]
    assert kernels_after(*small, *large) == before


@pytest.mark.parametrize(
    "chosen",
    [
        # What has code of its own without AVX2, SSSE3 or F16C: products of bytes, and float16.
        pytest.param("conv2d-qu8-01 or conv2d-qs8-01 or (pattern or tie) and not float8", id="few"),
        nightly("outside or pattern or tie or exactly or defined or sound"),
    ],
)
def test_kernels_compiled_for_a_generic_cpu(chosen):
    tests, chosen = Path(__file__).parents[1], f"numba and ({chosen}) or widened_as_they_are_packed"
    files = [tests / f"ops/test_{name}.py" for name in ("vectors", "conversions", "arithmetic")]
    files.append(tests / "backends/test_planning.py")
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def product(seed):
    a = np.random.default_rng(seed).integers(-9, 9, (200 + seed, 300)).astype("f4")
    return (tensorop.run("matmul", a, a.T, backend="numba", threads=3).data == a @ a.T).all()


def test_calls_from_many_threads():
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(product, list(range(6)) * 5))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_gets_its_own_threads():
    assert product(0)
    if (child := os.fork()) == 0:
        os._exit(int(not product(1)))
    assert os.waitpid(child, 0)[1] == 0
