"""Other frameworks' arrays in, results out, and the verbs as assertions."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorop
from tensorop.tensors.tensor import as_tensor

X = np.float32([[0.5, -1, 2], [3, 0, -6]])
TYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "bool"]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def typed(name):
    return X.astype(getattr(ml_dtypes, name, name))


@pytest.mark.parametrize("name", TYPES)
def test_dlpack_keeps_type_and_strides_without_a_copy(name):
    x = typed(name).T
    back = np.asarray(as_tensor(OnlyDLPack(as_tensor(x))))
    np.testing.assert_array_equal(back, x, strict=True)
    assert np.shares_memory(back, x)


@pytest.mark.parametrize("x", [X[::-1], X.astype(">f4"), np.broadcast_to(X, X.shape)])
def test_what_a_consumer_could_not_handle_goes_out_as_a_copy(x):
    shared = np.from_dlpack(as_tensor(x))
    assert np.array_equal(shared, x) and not np.shares_memory(shared, x)
    with pytest.raises(BufferError):
        np.from_dlpack(as_tensor(x), copy=False)


@pytest.mark.parametrize("name", TYPES)
def test_torch_tensors_in_and_out(name):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).to(getattr(torch, name)).T
    for given in (x, OnlyDLPack(x)):
        np.testing.assert_array_equal(as_tensor(given), typed(name).T, strict=True)
    back = torch.from_dlpack(tensorop.run("cast", X.T, to=x.dtype, backend="reference"))
    assert back.dtype == x.dtype and torch.equal(back.float(), x.float())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_parameters_modules_and_unusual_tensors():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, layer = torch.from_numpy(X), torch.nn.Linear(3, 2).bfloat16()
    y = layer(x.bfloat16())
    tensorop.assert_valid("fully_connected", x.bfloat16(), layer.weight, layer.bias, actual=y)
    report = tensorop.assert_close(layer, layer.state_dict())
    assert [tensor.name for tensor in report.tensors] == ["weight", "bias"]
    quantized = torch.quantize_per_tensor(x, 0.5, 3, torch.qint8)
    for other in (x.to_sparse(), torch.complex(x, -x).conj().imag, quantized):
        assert np.array_equal(as_tensor(other).real_values(), X)
    scales = torch.tensor([0.5, 2], dtype=torch.bfloat16, requires_grad=True)
    real = tensorop.run("dequantize", np.int8([1, 1]), quant={"x": {"scale": scales}})
    assert np.asarray(real).tolist() == [0.5, 2]
    for bad in (x.to("meta"), torch.complex(x, x)):
        with pytest.raises(tensorop.TensoropError):
            tensorop.compare(bad, X)
    with pytest.raises(tensorop.TensoropError):
        as_tensor([y, y])
    assert not tensorop.compare([y, y], X)  # which takes a list for several tensors


@pytest.mark.parametrize("name", TYPES)
def test_jax_arrays_in_and_out(name):
    jnp = pytest.importorskip("jax.numpy")
    np.testing.assert_array_equal(as_tensor(jnp.asarray(typed(name))), typed(name), strict=True)
    back = jnp.from_dlpack(as_tensor(typed(name)))
    np.testing.assert_array_equal(np.asarray(back), typed(name), strict=True)


def test_assertions_raise_the_report_unless_it_passed():
    assert tensorop.assert_close(X, X) and tensorop.assert_valid("abs", X, actual=abs(X))
    with pytest.raises(AssertionError, match=r"^FAIL out: 2 of 6 elements"):
        tensorop.assert_valid("abs", X, actual=X)
    for keywords in ({}, {"backend": None}):
        with pytest.raises(TypeError, match="actual="):
            tensorop.assert_valid("abs", X, **keywords)
    with pytest.raises(AssertionError, match=r"^INCONCLUSIVE"):
        tensorop.assert_close(np.float16([0, 0]), np.float32([1e-9, 2e-9]))


def test_pytest_shows_the_callers_line_and_no_framework_is_imported(tmp_path):
    lines = [
        "import sys, tensorop",
        "def test():",
        "    tensorop.assert_close([1.0], [1.0])",
        "    assert not {'torch', 'jax', 'cupy'} & {*sys.modules}",
        "    tensorop.assert_close([1.0], [2.0])",
    ]
    (tmp_path / "test_mine.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "test_mine.py"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "test_mine.py:5: AssertionError" in shown and "asserting.py" not in shown
    assert "AssertionError: FAIL out" in shown


def test_a_mapping_keeps_its_order(tmp_path):
    layers = {"stem": X, "block10": X, "head": {"weight": X, "bias": X}}
    names = ["stem", "block10", "head.weight", "head.bias"]
    np.savez(file := tmp_path / "e.npz", **dict.fromkeys(names, X))
    for sides in ((layers, layers), (layers, file), (file, layers)):
        assert [tensor.name for tensor in tensorop.compare(*sides).tensors] == names
