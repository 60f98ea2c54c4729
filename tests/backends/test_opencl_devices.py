"""Devices that flush subnormals, and kernels with limits of their own, played by the one here."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from conftest import available
from test_opencl_kernels import PRODUCT, convolution

import tensorop
from tensorop import Unsupported
from tensorop.api.jobs import bind
from tensorop.backends import execute, open_backend
from tensorop.backends.opencl import OpenCLBackend, drivers, runtime
from tensorop.checks.validate.expectation import Expectation
from tensorop.checks.validation import check
from tensorop.tensors.subnormals import LEAST_NORMAL, Flushed
from tensorop.tensors.tensor import as_tensor

F32 = np.float32
NOTE = "flushes float32 subnormals to zero"
EDGES = F32([0, 1e-45, 1e-40, 2e-40, LEAST_NORMAL, 1.5e-38, 1e-20, 0.5, 1 - 2**-24, 3, 1e30])
EDGES = np.concatenate([EDGES, -EDGES, F32([np.inf, np.nan])])


@pytest.fixture(scope="module")
def flushing_backend():
    """Its kernels are built with -cl-denorms-are-zero, which PoCL and NVIDIA honour."""
    device = open_backend(available("opencl")).device
    return OpenCLBackend(drivers.find_device(None), replace(device, subnormals=False))


@pytest.fixture
def flushing(flushing_backend, monkeypatch):
    """Makes it the device that `--backend opencl` gets."""
    monkeypatch.setattr("tensorop.backends.opencl.open_backend", lambda *_: flushing_backend)
    open_backend.cache_clear()
    yield
    open_backend.cache_clear()


@pytest.mark.parametrize("op", ["mul", "min", "div"])
def test_a_flushing_device_passes_but_the_same_output_from_a_user_fails(flushing, op):
    a, b = EDGES[:, None], EDGES
    report = tensorop.validate(op, a, b, backend="opencl")
    assert report and NOTE in str(report), str(report)
    assert report.tensors[0].variant == "subnormals flushed to zero"
    assert not tensorop.validate(op, a, b, actual=tensorop.run(op, a, b, backend="opencl"))


def test_erf_of_tiny_normal_numbers_survives_flushing(flushing):
    assert tensorop.validate("erf", np.geomspace(1e-37, 1, 500, dtype=F32), backend="opencl")


def test_flushing_spares_what_is_copied_and_what_is_normal(flushing):
    assert (
        tensorop.run("tile", EDGES, multiples=1, backend="opencl").data.tobytes() == EDGES.tobytes()
    )
    x = F32([0, 1.2345e-38, -3.21e-37, 1.2345])
    cast = {"to": "bfloat16", "rounding": "floor"}
    report = tensorop.validate("cast", x, backend="opencl", **cast)
    assert report and report.tensors[0].variant is None
    assert tensorop.validate("cast", EDGES, backend="opencl", **cast)


def test_a_flushing_device_adds_codes_unless_a_scale_is_subnormal(flushing):
    x = np.arange(256, dtype="u1")
    quant = {"a": "0.1,3", "b": "0.2,7", "out": "0.3,5"}
    assert tensorop.validate("add", x, x, quant=quant, backend="opencl")
    with pytest.raises(Unsupported, match="scales or parameters"):
        tensorop.run("cast", EDGES, to="float8_e8m0fnu", backend="opencl")
    with pytest.raises(Unsupported, match="scales or parameters"):
        tensorop.run("add", x, x, quant=quant | {"a": "1e-40,3"}, backend="opencl")


def test_backends_and_suites_state_the_flushing(flushing, cli, tmp_path):
    assert NOTE in cli("backends").out
    entries = json.loads(cli("backends --json").out)["backends"]
    assert [entry["flushes_subnormals"] for entry in entries] == [False, False, True]
    (tmp_path / "suite.toml").write_text('op = "mul"\ninputs = { shape = [999], data = "special" }')
    assert (
        f"on opencl, which {NOTE}: 1 passed"
        in cli("validate cases suite.toml --backend opencl").out
    )
    assert NOTE in cli("fuzz mul --backend opencl --cases 2").out
    assert json.loads(cli("fuzz mul --backend opencl --cases 2 --json").out)["flushes_subnormals"]
    for name in ("opencl", "reference"):
        report = json.loads(cli(f"validate cases suite.toml --backend {name} --json").out)
        assert (report["subject"], report["flushes_subnormals"]) == (name, name == "opencl")


def status(op, inputs, output):
    """Of an output that a flushing device is said to have given."""
    tensors = [as_tensor(F32(x)) for x in inputs]
    job = bind(op, tensors, {}, None)
    output = Flushed(F32(output).reshape(job.out.shape), job.out.dtype)
    return check(Expectation(job, tensors), output, own=True).status


@pytest.mark.parametrize(
    ("op", "inputs", "right", "wrong"),
    [
        ("mul", ([1e-40], [1e30]), [0], [2e-10]),
        ("mul", ([1e-20], [1e-20]), [0], [2e-40]),
        ("mul", ([LEAST_NORMAL] * 2, [1 - 2**-24, 1]), [0, LEAST_NORMAL], [0, 0]),
        ("mul", ([1e-40, 0], [1, 1]), [0, 0], [0, 1e-45]),
        ("mul", ([1e-40, 0], [1, 1]), [0, 0], [0, -0.0]),
        ("add", ([1e-40, 1], [0, 1]), [0, 2], [0, 2 + 2**-22]),
        ("exp", ([-90, -87],), [0, np.exp(-87)], [0, 0]),
        ("log", ([1e-40],), [-np.inf], [-90]),
        ("swiglu", ([2e-38, 3e-38], [1e9, 1e9]), [0, 1.5e-29], [0, 0]),
        ("swiglu", ([2e-38], [1e9]), [1e-29], [5e-30]),
        ("rope", ([[[[4e-38, 1.5e-38]]]], [[0.8]], [[0.6]]), [3.2e-38, 3.6e-38], [3e-38, 3.6e-38]),
        ("matmul", ([[1e-40, 1]], [[1e38], [1]]), [1], [1.005]),
    ],
)
def test_nothing_but_the_flushing_is_allowed(op, inputs, right, wrong):
    assert (status(op, inputs, right), status(op, inputs, wrong)) == ("passed", "failed")


def test_a_sum_that_passes_through_subnormals_is_inconclusive():
    factors = np.full((1, 4), 1e-19), np.full((4, 1), 1e-19)
    found = [status("matmul", factors, [total]) for total in (4e-38, 0, 1e-36)]
    assert found == ["passed", "inconclusive", "failed"]


def test_the_forms_that_rusticl_gets_compute_the_same():
    device = replace(open_backend(available("opencl")).device, rusticl_version=25)
    x = as_tensor(np.random.default_rng(0).integers(-128, 30, (1, 1, 9, 9), "i1"))
    job = bind("max_pool2d", [x], {"kernel": 3, "pad": 1}, None)
    actual = execute(job, [x], OpenCLBackend(drivers.find_device(None), device))
    np.testing.assert_array_equal(actual.data, execute(job, [x], open_backend("reference")).data)


def limited(monkeypatch, limits):
    """A GPU whose driver reports `limits(a kernel's own group size, its local bytes)`."""

    def kernel_limits(kernel, handle):
        required = drivers.opencl().kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
        group_size = kernel.get_work_group_info(required, handle)[0]
        return limits(group_size, drivers.kernel_limits(kernel, handle)[1])

    monkeypatch.setattr(runtime, "kernel_limits", kernel_limits)
    traits = {"gpu": True, "matrix_units": False, "specialized_outputs": 0, "compute_units": 2}
    device = replace(open_backend(available("opencl")).device, **traits)
    return OpenCLBackend(drivers.find_device(None), device)


@pytest.mark.parametrize(
    ("limits", "fitted"),
    [
        (lambda group_size, local_bytes: (24, local_bytes), 16),
        (lambda group_size, local_bytes: (256, (group_size > 128) << 30), 128),
    ],
    ids=["work-items", "local memory"],
)
def test_a_kernel_gets_no_larger_a_group_than_it_allows(monkeypatch, limits, fitted):
    backend = limited(monkeypatch, limits)
    x = as_tensor(np.arange(5 * 700, dtype="i4").reshape(5, 700))
    job = bind("reduce_sum", [x], {"axes": 1}, None)
    np.testing.assert_array_equal(execute(job, [x], backend).data.ravel(), x.data.sum(1))
    assert [dispatch.group_size for dispatch in backend._plans[job]] == [fitted]


def test_a_product_without_room_for_a_tile_takes_another_template(monkeypatch):
    job, inputs = convolution((2, 5, 6, 7), (17, 5, 3, 2), pad=(1, 2, 0, 1), dilation=(1, 2))
    backend = limited(monkeypatch, lambda group_size, local_bytes: (16, local_bytes))
    assert [d.template for d in runtime.plan(backend.device, job.launches())] == PRODUCT
    expected = execute(job, inputs, open_backend("reference"))
    np.testing.assert_array_equal(execute(job, inputs, backend).data, expected.data)
    assert [(d.template, d.group_size) for d in backend._plans[job]] == [("window", 16)]


def test_a_kernel_that_cannot_run_at_all_is_refused(monkeypatch):
    backend, x = limited(monkeypatch, lambda *_: (0, 0)), as_tensor(np.ones(3, "i4"))
    with pytest.raises(Unsupported, match="no room"):
        execute(bind("reduce_sum", [x], {}, None), [x], backend)


# Spawned workers import the main module too, under another name.
CROWDED = """
import sys, pyopencl as cl
from tensorop.cases import workers
from tensorop.cli.main import main

def refuse(*_):
    raise cl.RuntimeError(cl._cl._ErrorRecord("Context", cl.status_code.OUT_OF_HOST_MEMORY, ""))

if __name__ != "__main__" or not {contexts}:
    cl.Context = refuse
if __name__ == "__main__":
    workers.ALONE_SECONDS = 0
    sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("contexts", [0, 1], ids=["full", "full for the workers"])
def test_a_device_without_room_for_a_context_ends_the_run(tmp_path, contexts):
    available("opencl")
    (tmp_path / "suite.toml").write_text('op = "add"\nproduct.inputs.shape = [[1], [2], [3]]')
    (tmp_path / "crowded.py").write_text(CROWDED.format(contexts=contexts))
    words = "crowded.py validate cases suite.toml --backend opencl --jobs 2 --allow-unsupported"
    done = subprocess.run(
        [sys.executable, *words.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "cannot be opened" in done.stderr and "OUT_OF_HOST_MEMORY" in done.stderr
