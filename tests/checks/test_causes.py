"""Bugs that no catalogue lists get their cause from the general methods."""

from itertools import pairwise

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from tensorop import compare, fuzz, replay, run, validate, validate_cases
from tensorop.cases.results import Cause
from tensorop.checks.compare.results import Finding


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def codes(*shape, low=-127, high=128, dtype=np.int8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def out(op, *inputs, **keywords):
    return np.asarray(run(op, *inputs, backend="reference", **keywords))


def says(report, kind, *words):
    [first, *_] = report.tensors[0].findings
    assert first.kind == kind and all(word in first.text for word in words), first


def test_rows_in_another_order_and_nothing_inherited_in_a_checkpoint():
    weights = {f"blk.{n}.attn_q.weight": normal(64, 32, seed=n) for n in range(3)}
    moved = {n: w.reshape(-1, 2, 8, 32).swapaxes(1, 2).reshape(64, 32) for n, w in weights.items()}
    moved["blk.2.attn_q.weight"] = weights["blk.2.attn_q.weight"] * np.float32(1.5)
    report = compare(moved, weights)
    says(report, "permutation", "axis 0 in the order 0, 8, 1, 9", "reproduces")
    assert "inherited" not in str(report) and "jump" not in str(report)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize(("length", "pitch"), [(5, 8), (25, 28)])
@pytest.mark.parametrize("expected", [normal(1, 6, 5, 5), codes(1, 6, 5, 5)])
def test_a_pitch(expected, length, pitch, is_whole):
    dump = np.pad(expected.reshape(-1, length), [(0, 0), (0, pitch - length)]).ravel()
    actual = dump if is_whole else dump[:150].reshape(expected.shape)
    says(compare(actual, expected), "pitch", f"each {length} expected values at a pitch of {pitch}")


def test_values_ahead_of_the_right_ones():
    expected = normal(10, 30)
    dump = np.concatenate([normal(32), expected.ravel()])
    says(compare(dump, expected), "shift", "after 32 other values")
    says(compare(dump[:300].reshape(10, 30), expected), "shift", "32")


def test_exchanged_outputs():
    a, b = np.split(x := normal(8, 9), 2)
    says(compare({"a": b, "b": a}, {"a": a, "b": b}), "exchanged", "expected of b")
    says(validate("split", x, parts=2, actual=[b, a]), "exchanged")


@pytest.mark.parametrize(
    ("move", "words"),
    [
        (lambda x: x.transpose(1, 0, 2).reshape(x.shape), "(1, 0, 2)"),
        (lambda x: x.reshape(6, 3, 4, 2, 5).transpose(1, 3, 0, 4, 2).reshape(x.shape), "transpose"),
        (lambda x: x[:, np.random.default_rng(1).permutation(12)], "along axis 1"),
    ],
)
def test_a_permutation_under_noise(move, words):
    expected = normal(6, 12, 10)
    says(compare(move(expected) + 1e-6 * normal(6, 12, 10, seed=1), expected), "permutation", words)


def test_misread_weights():
    x, w = normal(5, 24), normal(16, 24)
    says(validate("fully_connected", x, w, actual=x @ w.reshape(24, 16)), "operand", "transposed")
    x, w = normal(1, 6, 9, 9), normal(4, 6, 3, 3)
    actual = out("conv2d", x, w.reshape(4, 3, 3, 6).transpose(0, 3, 1, 2))
    says(validate("conv2d", x, w, actual=actual), "operand", "weights", "NHWC for NCHW")
    w = normal(6, 1, 3, 3)
    actual = out("conv2d", x, w.reshape(3, 3, 6, 1).transpose(2, 3, 0, 1), groups=6)
    says(validate("conv2d", x, w, groups=6, actual=actual), "operand", "weights", "reproduces")


X, W = codes(12, 300, low=-128), codes(20, 300)
BIAS = codes(20, low=-90_000, high=90_000, dtype=np.int32)
SCALES = np.linspace(0.001, 0.002, 20)
QUANT = {"x": "0.05,-60", "weights": {"scale": SCALES}, "out": "0.4,3"}


CENTRED = X.astype(int) + 60


def requantized(x=CENTRED, bias=BIAS, scales=SCALES, width=32, low=-128):
    sums = (x.astype(int) @ W.T + bias + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)
    return (np.rint(sums * (0.05 * scales / 0.4)) + 3).clip(low, 127).astype(np.int8)


@pytest.mark.parametrize(
    ("bug", "kind", "words"),
    [
        ({"scales": SCALES[0]}, "scale", "channel 0's scale of weights"),
        ({"bias": BIAS.astype(np.int16)}, "overflow", "bias to int16"),
        ({"width": 20}, "overflow", "20 bits"),
        ({"x": X + np.int8(60)}, "overflow", "x less its zero point in int8"),
    ],
)
def test_narrow_integers_and_scales(bug, kind, words):
    inputs, actual = (X, W, BIAS * (5 if "width" in bug else 1)), requantized(**bug)
    actual = requantized(bias=inputs[2], **bug) if "width" in bug else actual
    says(validate("fully_connected", *inputs, quant=QUANT, actual=actual), kind, words)


def test_clamps():
    quant = QUANT | {"out": "0.05,3"}
    actual = out("fully_connected", X, W, BIAS, quant=quant).clip(-127)
    says(validate("fully_connected", X, W, BIAS, quant=quant, actual=actual), "clamp", "at -127")
    a, b = normal(20, 30), normal(30, 10)
    says(validate("matmul", a, b, actual=(a @ b).clip(0, 6)), "activation", "relu6")
    says(compare((a @ b).clip(0, 6), a @ b), "clamp", "below at 0", "above at 6")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_dropped_and_stale_terms(dtype):
    a, b = normal(20, 67, dtype=dtype), normal(67, 48, dtype=dtype)
    actual = out("matmul", a[:, :64], b[:64])
    says(validate("matmul", a, b, actual=actual), "terms", "the last 3 of the 67 terms")
    stale = np.r_[:32, 16:32, 48:67]
    actual = out("matmul", a[:, stale], b[stale])
    says(validate("matmul", a, b, actual=actual), "terms", "16 to 31", "twice", "32 to 47")
    actual = out("matmul", a, b)
    actual[8:16, 32:] = actual[8:16, 16:32]
    says(validate("matmul", a, b, actual=actual), "copy", "16 earlier along axis 1")


def test_an_ignored_dilation():
    x, w = normal(1, 3, 12, 12), normal(4, 3, 3, 3)
    actual = out("conv2d", x, w)[..., :8, :8]
    says(validate("conv2d", x, w, dilation=2, actual=actual), "parameter", "dilation=1,1")


def test_a_softmax_whose_tail_is_padded_with_zeros():
    x = normal(6, 37)
    actual = out("softmax", np.pad(x, [(0, 0), (0, 27)]))[:, :37]
    says(validate("softmax", x, actual=actual), "terms", "64 elements", "extra ones 0")


def test_squares_that_overflow_show_through_noise():
    x = normal(16, 256, dtype=np.float16)
    x[[3, 11], 7] = 8000
    with np.errstate(over="ignore"):
        actual = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + np.float16(1e-5))
    says(validate("rms_norm", x, actual=actual), "overflow", "(3, 11)", "x^2 overflows float16")


@pytest.mark.parametrize("op", ["matmul", "reduce_mean"])
def test_a_float16_accumulator_that_overflows(op):
    x = np.abs(normal(12, 600, dtype=np.float16)) * np.float16(20)
    x[:5] *= np.float16(10)
    signs = np.repeat(np.float16([1, -1]), [550, 50])[:, None]
    with np.errstate(over="ignore"):
        if op == "matmul":
            report = validate(op, x, signs, actual=np.cumsum(x * signs.T, axis=1)[:, -1:])
        else:
            report = validate(op, x, axes=1, actual=np.cumsum(x, axis=1)[:, -1:] / np.float16(600))
    assert "float16" in report.tensors[0].findings[0].text


ROWS, GAIN = normal(8, 96) * np.float32(0.05), normal(96)


@pytest.mark.parametrize(
    ("op", "inputs", "actual", "kind", "words"),
    [
        ("rms_norm", [ROWS], out("rms_norm", ROWS, epsilon=1e-6), "parameter", "epsilon=1e-06"),
        ("layer_norm", [ROWS], out("layer_norm", ROWS, epsilon=0), "parameter", "epsilon=0 "),
        ("leaky_relu", [ROWS], out("leaky_relu", ROWS, alpha=0.2), "parameter", "alpha=0.2 "),
        ("softmax", [ROWS], out("softmax", ROWS, beta=0.125), "parameter", "beta=0.125 "),
        ("silu", [GAIN], out("gelu", GAIN), "operator", "gelu"),
        ("rms_norm", [ROWS, GAIN], out("rms_norm", ROWS, 1 + GAIN), "operand", "1 to scale"),
    ],
)
def test_constants_and_siblings(op, inputs, actual, kind, words):
    says(validate(op, *inputs, actual=actual), kind, words, "reproduces")


def test_the_positions_that_an_output_drew_on():
    q, k, v = (normal(1, 2, 24, 16, seed=seed) for seed in range(3))
    tiles = np.arange(24)[None] // 8 <= np.arange(24)[:, None] // 8
    report = validate(
        "attention", q, k, v, causal="top_left", actual=out("attention", q, k, v, tiles)
    )
    says(report, "mask", "[0, 0, 0] sees 0 to 7, not 0 to 0")
    angles = normal(24, 8)
    cos, sin, order = np.cos(angles), np.sin(angles), np.arange(24) * 7 % 24
    report = validate("rope", q, cos, sin, actual=out("rope", q, cos[order], sin[order]))
    says(report, "operand", "takes 7, not 1")
    actual = out("resize", q[..., :15], sizes=(30, 20), mode="linear")
    says(
        validate("resize", q, sizes=(30, 20), mode="linear", actual=actual), "coordinates", "axis 3"
    )


def test_how_a_right_result_was_stored():
    x = normal(4, 50)
    actual = np.trunc(x / np.float32(0.05) + 0.5).astype(np.int8)
    report = validate("quantize", x, to="int8", quant={"out": "0.05"}, actual=actual)
    says(report, "rounding", "Adding 0.5", "exactly")


def test_noise_in_results_that_cancel_is_no_place_and_keeps_its_option():
    a, b = normal(26, 64, dtype=np.float16) + np.float16(8), normal(64, 40, dtype=np.float16)
    b[:, 27] -= b[:, 27].mean()
    halves = [out("matmul", a[:, run], b[run]) for run in (np.s_[:32], np.s_[32:])]
    [report] = validate("matmul", a, b, actual=halves[0] + halves[1]).tensors
    assert [finding.option for finding in report.findings] == ["--accumulator float16"]


def test_what_the_wrong_elements_inputs_share():
    x = 4 * normal(500)
    actual = np.where(x < -3, 2 * x, out("silu", x))
    says(validate("silu", x, actual=actual), "inputs", "x < -3")


def test_a_tiny_tensor_shows_gross_errors_and_no_cause_for_noise():
    says(compare([1.0, 2, 9, 4, 5, 6], [1.0, 2, 3, 4, 5, 6]), "place", "[2]")
    for seed in range(60):
        size = 2 + seed % 7
        x, w = normal(size, 5, seed=seed), normal(5, 1 + seed % 2, seed=seed)
        noise = 10.0 ** -(seed % 4) * normal(size, 1 + seed % 2, seed=seed + 100)
        assert not compare(x @ w + noise, x @ w).tensors[0].findings, seed
        assert not validate("matmul", x, w, actual=x @ w + noise).tensors[0].findings, seed


SUITE = """
[[cases]]
name = "conv"
op = "conv2d"
inputs.dtype = "float32"
x.shape = [1, {0}, 6, {1}]
weights.shape = [4, {0}, 3, 3]
"""


def two_bugs(x, weights=None):
    if weights is None:
        return out("gelu", x)
    whole = max(x.shape[1] // 8 * 8, 2)
    return out("conv2d", x[:, :whole], weights[:, :whole])


def test_a_suite_says_what_its_failures_share_and_explains_one_of_each_cause(tmp_path):
    cases = [(channels, width) for channels in (3, 8, 17) for width in (5, 6, 7, 8, 9)]
    text = "".join(SUITE.format(*c).replace('"conv"', f'"c{n}"') for n, c in enumerate(cases))
    text += '[[cases]]\nname = "last"\nop = "silu"\ninputs.dtype = "float32"\nx.shape = [40]\n'
    (suite := tmp_path / "suite.toml").write_text(text)
    report = validate_cases(suite, kernel=two_bugs)
    assert report.conditions == [
        "conv2d fails exactly when the channel count of x is no multiple of 8: "
        "with 3, 17, and not with 8"
    ]
    causes = report.to_json()["causes"]
    assert [(c["finding"]["kind"], c["explained"] + c["alike"]) for c in causes] == [
        ("terms", 10),
        ("operator", 1),
    ]
    assert str(report).count("relative L2") == 2 and "Computing gelu" in str(report)


def test_fuzzing_says_what_the_failures_share():
    def kernel(x):
        y = np.maximum(x, 0)
        y[..., x.shape[-1] // 4 * 4 :] = 7
        return y

    smallest = fuzz("relu", kernel, dtype="float32", rank=2, cases=50).to_json()["smallest"]
    assert "exactly when axis -1 of x is no multiple of 4" in smallest["condition"]


def test_a_group_of_failures_claims_its_finding_for_the_first_alone():
    cause = Cause("a\x1b", Finding("tail", "Row 3 is wrong."), explained=2, alike=8)
    expected = r"10 cases like a\x1b (8 by their symptoms alone). In that one: Row 3 is wrong."
    assert str(cause) == expected


def test_replay_says_what_the_failing_nodes_share(tmp_path):
    sizes, x = (8, 3, 16, 5, 24, 7, 32, 9, 40, 11, 48, 13, 56, 15, 64), normal(2, 4)
    weights = {f"w{n}": normal(*pair) / 4 for n, pair in enumerate(pairwise((4, *sizes)))}
    names = ["x", *(f"y{n}" for n in range(len(sizes)))]
    graph = helper.make_graph(
        [helper.make_node("MatMul", [a, f"w{n}"], [b]) for n, (a, b) in enumerate(pairwise(names))],
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_empty_tensor_value_info(names[-1])],
        [numpy_helper.from_array(w, name) for name, w in weights.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), tmp_path / "m.onnx")
    dump = {"x": x}
    for name, w in zip(names[1:], weights.values(), strict=True):
        x = dump[name] = x @ w + np.float32(w.shape[1] % 8 != 0)
    report = replay(tmp_path / "m.onnx", dump)
    [condition] = report.to_json()["conditions"]
    assert condition.startswith("MatMul fails exactly when") and "no multiple of 8" in condition
    assert "fails exactly when" in str(report)
    assert not replay(tmp_path / "m.onnx", dump, explain=False).conditions


@pytest.mark.parametrize(
    ("op", "inputs", "keywords", "actual"),
    [
        ("reduce_max", [codes(4, 0)], {"axes": 1, "keepdims": False}, codes(4)),
        ("matmul", [normal(4, 0), normal(0, 4)], {}, np.full((4, 4), np.inf, np.float32)),
        ("neg", [normal(2, dtype=np.float64)], {}, np.array([1.5e308, 1.6e308])),
    ],
)
def test_empty_operands_and_huge_errors_keep_their_verdict(op, inputs, keywords, actual):
    assert validate(op, *inputs, actual=actual, **keywords).tensors[0].status == "failed"


def test_a_search_that_breaks_off_keeps_the_verdict(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("tensorop.checks.explain.diagnosis.diagnose", exhausted)
    x = normal(8, 8)
    with pytest.warns(RuntimeWarning, match="broke off"):
        says(validate("neg", x, actual=-2 * x), "scale")


def test_an_option_is_named_only_if_the_output_passes_under_it():
    x = normal(8, 64)
    right = out("leaky_relu", x, alpha=0.25)
    assert validate("leaky_relu", x, actual=right).tensors[0].findings[0].option == "--alpha 0.25"
    near = (right.view(np.int32) + 2 * (x < 0)).astype(np.int32).view(np.float32)
    assert not validate("leaky_relu", x, actual=near, alpha=0.25, ulp=1)
    [finding, *_] = validate("leaky_relu", x, actual=near, ulp=1).tensors[0].findings
    assert "alpha=0.25" in finding.text and finding.option is None


def test_scales_that_the_groups_of_a_transposed_convolution_share():
    inputs = codes(1, 4, 5, 5), codes(4, 3, 2, 2)
    quant = {"x": "0.05,0", "weights": {"scale": SCALES[:3], "axis": 1}, "out": "0.04,0"}
    lacking = inputs[1] * np.array([1, 0], np.int8)
    actual = out("conv_transpose2d", inputs[0], lacking, groups=2, quant=quant)
    report = validate("conv_transpose2d", *inputs, groups=2, quant=quant, actual=actual)
    says(report, "terms", "kernel column")


def test_no_constant_is_fitted_to_one_element():
    for seed in range(8):
        x = normal(1, seed=seed)
        actual = np.tanh(x) + normal(1, seed=seed + 8) / 50
        assert not validate("tanh", x, actual=actual).tensors[0].findings, seed


@pytest.mark.parametrize(
    ("op", "shapes", "given", "forgotten"),
    [
        ("reduce_sum", [(4, 9)], {"axes": 1}, {"keepdims": False}),
        ("avg_pool2d", [(1, 2, 15, 15)], {"kernel": 5}, {"stride": (5, 5)}),
        ("conv2d", [(1, 2, 9, 8), (3, 2, 3, 3)], {}, {"stride": (2, 1), "pad": (1, 2, 1, 2)}),
    ],
)
def test_another_shape_gets_the_settings_that_give_its_values_too(op, shapes, given, forgotten):
    inputs = [normal(*shape) for shape in shapes]
    actual = out(op, *inputs, **given, **forgotten)
    [finding] = validate(op, *inputs, actual=actual, **given).tensors[0].findings
    assert finding.settings == forgotten
    assert "parameter" not in validate(op, *inputs, actual=actual + 1, **given).tensors[0].kinds
