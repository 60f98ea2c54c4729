"""The three Python verbs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorop
from tensorop import TensoropError

X = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
ONES = np.ones((1, 1, 3, 3), np.float32)


def test_importing_loads_nothing_heavy():
    code = "import sys, tensorop; assert 'numpy' not in sys.modules and 'run' in dir(tensorop)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_run_takes_arrays_results_and_files(tmp_path, backend):
    np.save(tmp_path / "w.npy", ONES)
    y = tensorop.run("conv2d", X, tmp_path / "w.npy", None, backend=backend)
    assert np.asarray(y).tolist() == [[[[45, 54], [81, 90]]]]
    assert np.asarray(tensorop.run("cast", y, to="bf16")).dtype.name == "bfloat16"


def test_quantization_travels_with_a_result():
    codes = tensorop.run("quantize", X, to=np.int8, quant={"out": {"scale": 0.5, "zero_point": 3}})
    assert np.array_equal(tensorop.run("dequantize", codes), X)
    assert np.array_equal(tensorop.run("dequantize", codes, quant={"x": "1,3"}), 2 * X)


def test_out_may_overlap_an_input(backend):
    x = np.arange(1, 101, dtype=np.int32)
    tensorop.run("add", x[:-1], x[:-1], out=x[1:], backend=backend)
    assert x.tolist() == [1, *range(2, 200, 2)]


def test_remembered_jobs_tell_equal_values_apart():
    def padded(value):
        return np.asarray(tensorop.run("pad", np.ones(1, "f4"), pads=(1, 0), constant_value=value))

    assert [np.signbit(padded(zero)[0]) for zero in (0.0, -0.0, 0.0)] == [False, True, False]
    tensorop.run("tile", X, multiples=1)
    for other in (True, 1.0, np.float32(1)):
        with pytest.raises(TensoropError, match="not an integer"):
            tensorop.run("tile", X, multiples=other)


def test_a_repeated_call_takes_its_own_operands():
    for b in (np.float32([1, 2]), np.float32([3, 4]), np.float32([5, 0, 6])[::2]):
        assert np.array_equal(tensorop.run("sub", np.float32([9, 9]), b), 9 - b)
        assert np.array_equal(tensorop.run("sub", np.float32([9, 9]), b=b), 9 - b)


def test_changing_a_parameter_in_place_makes_a_new_job():
    multiples = np.array([2])
    assert tensorop.run("tile", X, multiples=multiples).shape[-1] == 8
    multiples[0] = 3
    assert tensorop.run("tile", X, multiples=multiples).shape[-1] == 12


def test_threads_share_nothing():
    def work(n):
        x = np.full(n % 7 + 1, n, np.int32)
        return np.array_equal(tensorop.run("add", x, x, backend="numba"), 2 * x)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(400)))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"strides": 2}, "did you mean 'stride'"),
        ({"quant": {"weight": "1"}}, "did you mean 'weights'"),
        ({"quant": {"x": "1"}}, "only integers"),
        ({"out": np.empty((1, 1, 2, 2))}, "type is float32"),
        ({"out": np.broadcast_to(np.float32(0), (1, 1, 2, 2))}, "writable"),
    ],
)
def test_refusals(keywords, words):
    with pytest.raises(TensoropError, match=words):
        tensorop.run("conv2d", X, ONES, **keywords)


def test_compare():
    assert tensorop.compare(X * 1.0001, X, rtol=1e-3).passed
    assert not tensorop.compare(X * 1.0001, X).passed
    assert not tensorop.compare({"a": X, "b": X}, {"a": X, "c": X})
    assert tensorop.compare({"ab": X, "b": X}, {"ab": X, "b": -X}, only="ab")


def test_validate():
    right = np.asarray(tensorop.run("conv2d", X, ONES, pad=1))
    assert tensorop.validate("conv2d", X, ONES, pad=1).passed
    assert tensorop.validate("conv2d", X, ONES, actual=right, pad=1).passed
    assert not tensorop.validate("conv2d", X, ONES, actual=right + 1, pad=1).passed
    assert tensorop.validate("conv2d", X, ONES, actual=right + 1, pad=1, atol=1).passed
    with pytest.raises(TensoropError):  # a kernel that returned nothing
        tensorop.validate("conv2d", X, ONES, actual=None, pad=1)


def test_what_is_no_set_of_arrays_is_refused():
    with pytest.raises(tensorop.TensoropError, match="not an array"):
        tensorop.run("abs", [[1], [1, 2]])
    with pytest.raises(tensorop.TensoropError, match="same name"):
        tensorop.compare({1: [1], "1": [2]}, {1: [9], "1": [2]})


def test_replay_names_what_it_could_not_match():
    demo = Path(__file__).parents[2] / "samples/demo"
    model, dump = onnx.load(demo / "model.onnx"), dict(np.load(demo / "dump.npz"))
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
    assert tensorop.replay(demo / "model.onnx", weights | dump | {"odd": X}).unmatched == ["odd"]
    with pytest.raises(TensoropError, match=f"\\({model.graph.output[0].name}\\); use --rename"):
        tensorop.replay(demo / "model.onnx", {"result": X})
    with pytest.raises(TensoropError, match="not a ModelProto"):
        tensorop.replay(model, dump)
