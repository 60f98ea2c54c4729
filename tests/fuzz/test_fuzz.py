"""The search, its limits, shrinking and reports, on Python kernels in this process."""

import json
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from conftest import nightly

import tensorop
from tensorop import TensoropError
from tensorop.ops import OPERATORS

SAMPLES = Path(__file__).parents[2] / "samples/kernels"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def smallest(op, kernel, **options):
    report = tensorop.fuzz(op, kernel, **{"cases": 100, "max_size": 70} | options)
    assert not report and report.exit_code == 1, report
    assert tensorop.validate_cases(report.smallest.golden, kernel=kernel).exit_code == 1
    return json.loads(json.dumps(report.to_json(), allow_nan=False))["smallest"]


def kinds(failure):
    return [finding["kind"] for finding in failure["findings"]]


def softmax(x, axis):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def test_a_right_kernel_passes_and_nothing_is_saved(tmp_path):
    report = tensorop.fuzz("softmax", softmax, cases=80)
    assert report and report.to_json()["counts"]["passed"] == 80
    assert "smallest" not in report.to_json() and not list(tmp_path.iterdir())


def test_a_failure_is_shrunk_and_shown_beside_a_passing_case():
    failure = smallest("matmul", lambda a, b: a[:, :32] @ b[:32], shapes="a=M,K b=K,N")
    assert failure["shapes"] == {"a": [1, 33], "b": [33, 1]}
    assert failure["nearest_passing"]["shapes"] == {"a": [1, 32], "b": [32, 1]}


def test_a_failure_is_reported_though_it_cannot_be_saved():
    Path("taken").touch()
    with pytest.warns(UserWarning, match="not saved"):
        assert tensorop.fuzz("neg", lambda x: x, save="taken").exit_code == 1


def test_parameters_are_varied_only_if_the_kernel_names_them_and_they_are_not_fixed():
    def last_axis(x, axis):
        return softmax(x, -1)

    assert smallest("softmax", last_axis)["shapes"] == {"x": [2, 1]}
    assert tensorop.fuzz("softmax", last_axis, axis=-1, cases=30)
    assert tensorop.fuzz("softmax", lambda x: softmax(x, -1), cases=30)


def test_shrinking_brings_in_no_broadcasting():
    failure = smallest("layer_norm", lambda x, w, b: x * w + b if x.shape[-1] > 2 else x * 0 + b)
    assert failure["shapes"] == {"x": [2], "scale": [2], "bias": [2]}


def test_a_larger_case_names_the_mistake():
    def no_bias(x, weights, bias):
        return x @ weights.T

    assert "bias" in kinds(smallest("fully_connected", no_bias))


def test_special_values_are_reported_apart_and_hide_nothing():
    assert smallest("max", lambda a, b: np.fmax(a, b))["special_values"] != []
    assert tensorop.fuzz("max", lambda a, b: np.fmax(a, b), finite=True, cases=100, max_size=9)
    calls = []

    def late(x):
        calls.append(0)
        return np.fmax(x, 0) + (len(calls) > 900)

    report = tensorop.fuzz("relu", late, cases=400, max_size=9)
    assert report.counts["failed"] == 2 and report.to_json()["smallest"]["special_values"] == []


def accumulates(x, out):
    out += np.abs(x)


def overruns(x, out):
    out[...] = np.abs(x)
    np.lib.stride_tricks.as_strided(out, (out.size + 1,), (out.itemsize,))[-1] = 0


def leaves_a_gap(x):
    out = np.empty(x.size, x.dtype)
    out[:5] = np.abs(x).ravel()[:5]
    return out.reshape(x.shape)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (accumulates, "unwritten"),
        (leaves_a_gap, "unwritten"),
        (overruns, "out_of_bounds"),
        (lambda x: np.abs(x, out=x), "input_changed"),
        (lambda x: 1 / 0, "exception"),
        (lambda x: None, "result"),
    ],
)
def test_faults_beyond_values(kernel, kind):
    assert kinds(smallest("abs", kernel)) == [kind]


def test_a_stale_result_and_a_wrong_repeat_fail():
    cache, calls = {}, []
    smallest("neg", lambda x: cache.setdefault((x.ctypes.data, x.shape), -x))
    assert "unsteady" in kinds(
        smallest("neg", lambda x: calls.append(0) or -x + (len(calls) % 3 == 0))
    )


def test_a_repeat_within_tolerance_is_only_noted():
    calls = []

    def unsteady(x):
        calls.append(0)
        return np.nextafter(-x, np.float32(len(calls) % 2))

    report = tensorop.fuzz("neg", unsteady, ulp=1, finite=True, cases=9)
    assert report and report.unsteady and "other bits" in str(report)


def test_a_layout_is_kept_in_the_golden_and_can_be_ruled_out():
    def dense_only(x):
        return -np.lib.stride_tricks.as_strided(x, (x.size,), (x.itemsize,)).reshape(x.shape)

    assert smallest("neg", dense_only)["layouts"]
    assert tensorop.fuzz("neg", dense_only, contiguous=True, cases=40)
    assert tensorop.fuzz("abs", lambda x: np.abs(x, out=x), in_place=True, cases=20)


def test_refusals_are_counted_and_never_pass():
    def even_only(x):
        if x.size % 2:
            raise NotImplementedError
        return -x

    counts = tensorop.fuzz("neg", even_only, cases=30).counts
    assert counts["skipped"] and counts["passed"] + counts["skipped"] == 30
    assert tensorop.fuzz("neg", lambda x: even_only(x.flat[:1]), cases=5).exit_code == 2


def seen(**options):
    inputs = []
    assert tensorop.fuzz("neg", lambda x: inputs.append(x.copy()) or -x, **{"cases": 40} | options)
    return inputs[1::3]


def test_limits_hold():
    shapes = {x.shape for x in seen(rank=2, multiple=16, max_size=100)}
    assert len(shapes) > 9 and all(m <= 100 and n <= 100 and n % 16 == 0 for m, n in shapes)
    assert all(x.shape[0] % 4 == 0 and x.shape[1:] == (3,) for x in seen(shapes="4*N,3"))
    assert any(x.size == 0 for x in seen(empty=True, cases=300, max_size=5))
    assert max(x.shape[-1] for x in seen(cases=150)) > 4096


def test_a_seed_gives_the_same_cases_and_shards_share_them():
    def cases(**options):
        return [x.tobytes() for x in seen(**options)]

    assert cases(seed=1) == cases(seed=1) != cases(seed=2)
    assert cases(shard="2/2", cases=20) == cases()[1::2]


def test_quantized_kernels_get_their_scales():
    def dequantize(x, quant):
        return (x - quant["x"].zero_points(x.ndim).astype(x.dtype)) * quant["x"].scales(x.ndim)

    assert smallest("dequantize", dequantize)["shapes"] == {"x": [1]}


def test_a_low_bit_product_gets_the_types_and_the_scales_that_are_named():
    def product(x, weights, *, weights_scale, blocks=None):
        assert (weights.dtype.name, weights_scale.dtype.name) == ("int4", "float16")
        scales = np.float32(weights_scale[:, :blocks]).repeat(32, 1)
        scales = np.pad(scales, ((0, 0), (0, weights.shape[1] - scales.shape[1])), "edge")
        return np.float16(np.float32(x) @ (np.float32(weights) * scales).T)

    options = {
        "dtype": "float16,weights=int4,weights_scale=float16",
        "shapes": "x=M,32*K weights=N,32*K weights_scale=N,K",
        "block": 32,
    }
    assert tensorop.fuzz("fully_connected", product, cases=40, **options).longest > 64
    found = smallest("fully_connected", partial(product, blocks=1), **options)
    assert found["shapes"]["weights_scale"][1] == 2


@pytest.mark.parametrize("dtype", ["float4", "int4", "e3m2"])
def test_types_of_under_8_bits_get_only_their_own_codes(dtype):
    assert tensorop.fuzz("cast", backend="reference", dtype=dtype, to="float32", cases=60)


def test_each_of_several_outputs_is_checked():
    def topk(x, k):
        order = np.argsort(-x, stable=True)[..., :k]
        return np.take_along_axis(x, order, -1), order * 0

    assert smallest("topk", topk, finite=True)["tensors"][0]["name"] == "indices"


@pytest.mark.parametrize("name", [nightly(name) for name, op in OPERATORS.items() if op.operands])
def test_every_operator_can_be_fuzzed(name):
    assert tensorop.fuzz(name, backend="reference", cases=40)


@pytest.mark.parametrize(
    ("op", "kernel", "options", "words"),
    [
        ("softmax", lambda x, dim: x, {}, "needs dim"),
        ("add", lambda a: a, {}, "needs b"),
        ("max_pool2d", lambda x: x, {}, "needs kernel"),
        ("softmax", softmax, {"axes": 1}, "did you mean 'axis'"),
        ("softmax", softmax, {"dtype": "bool"}, "not bool"),
        ("softmax", softmax, {"dtype": "w=int4"}, "unknown operand"),
        ("matmul", lambda a, b: a, {"dtype": "int8", "max_size": 2}, "--quantized"),
        ("softmax", softmax, {"without": "nan"}, "unknown kind"),
        ("softmax", softmax, {"shapes": "x=N+1"}, "an axis of a shape"),
        ("softmax", softmax, {"rank": 1, "axis": 2}, "no case of softmax"),
        ("softmax", softmax, {"backend": "numba"}, "not both"),
        ("softmax", None, {}, "name what to fuzz"),
    ],
)
def test_bad_requests(op, kernel, options, words):
    with pytest.raises(TensoropError, match=words):
        tensorop.fuzz(op, kernel, **options)


def test_the_sample_tests_pass():
    sample = runpy.run_path(str(SAMPLES / "test_kernels.py"))
    sample["test_rms_norm"]("float16")
    sample["test_an_operator_of_your_own"]()


def test_a_result_must_lie_where_it_was_asked_for():
    def fuzz(kernel, **options):
        return tensorop.fuzz("abs", kernel, cases=20, save=None, **options)

    def writes(x):
        np.abs(x, out=x)

    assert fuzz(lambda x, out: np.abs(x, out=out)) and fuzz(writes, in_place=True)
    assert "not what it left in out" in str(fuzz(lambda x, out: np.abs(x)))
    assert fuzz(lambda x: np.abs(x), in_place=True) and not fuzz(lambda x: -x, in_place=True)
    with pytest.raises(tensorop.TensoropError, match="--in-place"):
        tensorop.fuzz("abs", exec="true", in_place=True)
