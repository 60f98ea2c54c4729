"""Wrong outputs fail and right ones pass, at real sizes and on data that is hard on a bound."""

import ctypes
import math
import platform
from contextlib import contextmanager

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tensorop import compare, run, validate
from tensorop.checks.validate.bounds.rows import NormBound
from tensorop.checks.validate.bounds.sums import ProductBound
from tensorop.tensors.float_environment import are_flushed

HALVES = [np.float16, bfloat16]
F32 = np.float32


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, F32).astype(dtype)


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, F32)


def in_sequence(terms):
    return terms.astype(F32).cumsum(-1)[..., -1]


def status(*arguments, **keywords):
    return validate(*arguments, explain=False, **keywords).status


def variant(report):
    assert report, report
    assert report.tensors[0].variant in str(report)
    return report.tensors[0].variant


def options(report):
    return [finding.option for finding in report.tensors[0].findings if finding.option]


@pytest.mark.parametrize(("depth", "count"), [(14336, 256), (28672, 64), (131072, 16)])
def test_long_products(depth, count):
    x, w = normal(1, depth), normal(count, depth)
    right = x @ w.T
    mostly_zero = right * (np.arange(count) % 10 == 0)
    wrong = [right * F32(1.01), right * F32(1.001), right.astype(bfloat16).astype(F32), mostly_zero]
    wrong += [x[:, :-dropped] @ w[:, :-dropped].T for dropped in (1, 32)]
    for actual in (right, in_sequence(x * w)[None]):
        assert status("fully_connected", x, w, actual=actual) == "passed"
    for actual in wrong:
        assert status("fully_connected", x, w, actual=actual) == "failed"


def test_a_long_sum_with_a_quarter_left_out():
    x = uniform(2**22)
    assert status("reduce_sum", x, actual=x.sum(keepdims=True)) == "passed"
    assert status("reduce_sum", x, actual=x[2**20 :].sum(keepdims=True)) == "failed"


def test_a_deep_convolution_rounded_through_float16():
    x, w = uniform(1, 512, 7, 7) * 2 - 1, uniform(32, 512, 3, 3) * 2 - 1
    narrow = np.asarray(run("conv2d", x, w, pad=1)).astype(np.float16).astype(F32)
    assert status("conv2d", x, w, pad=1, actual=narrow) == "failed"


HARD_TERMS = {
    "equal": lambda: np.repeat(uniform(40, 1) + 0.1, 14336, axis=1),
    "sorted signs": lambda: np.sort(normal(40, 14336)),
    "alternating signs": lambda: (uniform(40, 14336) + 1) * F32([1, -1] * 7168),
    "too slight to register": lambda: np.hstack(
        [(uniform(40, 1) + 1) * 8192, uniform(40, 8191) / 2e3]
    ),
    "identical rows": lambda: np.repeat(uniform(1, 4096), 300, axis=0),
}


@pytest.mark.parametrize("kind", HARD_TERMS)
@pytest.mark.parametrize("lanes", [1, 2, 8])
def test_sums_that_lose_more_pass_and_still_catch_one_percent(kind, lanes):
    x = HARD_TERMS[kind]()
    sums = in_sequence(in_sequence(x.reshape(len(x), -1, lanes).swapaxes(1, 2)))[:, None]
    ones = np.ones((x.shape[1], 1), F32)
    for op, inputs, params in (("reduce_sum", [x], {"axes": 1}), ("matmul", [x, ones], {})):
        assert status(op, *inputs, actual=sums, **params) == "passed"
        assert status(op, *inputs, actual=sums * F32(1.01), **params) == "failed"


def test_equal_terms_may_be_summed_backwards_with_the_bias_last():
    x = np.repeat(uniform(512, 4), 64, axis=1)
    weights, bias = np.full((1, 256), 0.1, F32), F32([-6])
    actual = in_sequence((x * weights)[:, ::-1])[:, None] + bias
    assert status("fully_connected", x, weights, bias, actual=actual) == "passed"
    assert status("fully_connected", x, weights, bias, actual=actual * F32(1.001)) == "failed"


def test_a_long_row_gets_one_closer_look_for_all_its_elements(monkeypatch):
    looks, closer = [], NormBound.closer
    monkeypatch.setattr(NormBound, "closer", lambda *args: looks.append(1) or closer(*args))
    x = np.where(np.arange(1 << 16) % 2, F32(0.3), F32(-0.3))[None]
    actual = x / np.sqrt(in_sequence(x * x) / F32(x.size) + F32(1e-5))
    assert status("rms_norm", x, actual=actual) != "failed"
    assert 1 <= len(looks) <= 4


def test_terms_that_the_kernel_sorts_are_a_variant():
    x = normal(30, 4096)
    report = validate("reduce_sum", x, axes=1, keepdims=False, actual=in_sequence(np.sort(x)))
    assert variant(report) == "the terms summed in ascending order"


def test_errors_that_lean_fail_though_each_is_within_its_bound():
    x, w = uniform(32, 14336), uniform(14336, 32)
    right = x.astype("f8") @ w
    for bias, kind in ((right * 4e-6, "scale"), (right * -4e-6, "scale")):
        [tensor] = validate("matmul", x, w, actual=(right + bias).astype(F32)).tensors
        assert (tensor.status, tensor.mismatches, tensor.findings[0].kind) == ("failed", 0, kind)
    x = x * 2 - 1
    [tensor] = validate("matmul", x, w, actual=(x.astype("f8") @ w + 3e-4).astype(F32)).tensors
    assert (tensor.status, tensor.mismatches, tensor.findings[0].kind) == ("failed", 0, "offset")
    noisy = right * (1 + 4e-6 * np.sign(normal(32, 32)))
    assert validate("matmul", uniform(32, 14336), w, actual=noisy.astype(F32))


def test_a_float32_result_of_halves_may_not_be_narrowed():
    x, w = uniform(8, 131072).astype(np.float16), (uniform(131072, 8) / 64).astype(np.float16)
    right = (x.astype("f8") @ w.astype("f8")).astype(F32)
    assert validate("matmul", x, w, to="float32", actual=right)
    report = validate("matmul", x, w, to="float32", actual=right.astype(np.float16).astype(F32))
    assert "rounded to float16" in report.tensors[0].findings[0].text and not report


def test_16_bit_transcendentals_get_one_rounding():
    x = normal(4096, dtype=bfloat16)
    wide = x.astype(F32)
    assert validate("erf", x, actual=np.vectorize(math.erf)(wide).astype(bfloat16))
    assert status("erf", x, actual=np.tanh(1.2 * wide).astype(bfloat16)) == "failed"
    powers = np.abs(wide) ** wide
    assert validate("pow", abs(x), x, actual=powers.astype(bfloat16))
    assert status("pow", abs(x), x, actual=(powers * 1.06).astype(bfloat16)) == "failed"


def normalized(op, x, epsilon=1e-5, less=0):
    x = x.astype("f8")
    if op == "softmax":
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    x = x - x.mean(-1, keepdims=True) if op == "layer_norm" else x
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / (x.shape[-1] - less) + epsilon)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "softmax"])
def test_a_narrow_accumulator_excuses_no_gross_error(op):
    x = normal(4, 4096, dtype=np.float16)
    weights = [] if op == "softmax" else [(1 + normal(4096) / 4).astype(np.float16)]
    right = normalized(op, x) * (weights[0] if weights else 1)
    assert validate(op, x, *weights, actual=right.astype(np.float16), accumulator="float16")
    for wrong in (right * 1.5, right * 1.05, *[normalized(op, x)] * len(weights)):
        actual = wrong.astype(np.float16)
        assert not validate(op, x, *weights, actual=actual, accumulator="float16", explain=False)
        assert "--accumulator" not in str(validate(op, x, *weights, actual=actual))


@pytest.mark.parametrize("depth", [768, 4096, 14336])
def test_a_layer_norm_without_epsilon_or_over_one_term_less(depth):
    x = normal(8, depth)
    centred = x - in_sequence(x)[:, None] / F32(depth)
    sequential = centred / np.sqrt(in_sequence(centred * centred)[:, None] / F32(depth) + F32(1e-5))
    assert validate("layer_norm", x, actual=sequential)
    for wrong in (normalized("layer_norm", x, epsilon=0), normalized("layer_norm", x, less=1)):
        assert status("layer_norm", x, actual=wrong.astype(F32)) == "failed"


def codes(*shape):
    return np.random.default_rng(0).integers(-128, 128, shape, np.int8)


def test_a_softmax_of_zeros_is_no_pass_under_one_code():
    x, quant = codes(8, 1000), {"x": "0.02"}
    assert validate("softmax", x, quant=quant, actual=run("softmax", x, quant=quant))
    assert not validate("softmax", x, quant=quant, actual=np.full_like(x, -128))


def test_a_quantized_average_may_round_ties_either_way_but_not_truncate():
    x, keywords = codes(1, 2, 8, 8), {"kernel": 2, "stride": 2, "quant": {"x": "0.1"}}
    sums = x.reshape(1, 2, 4, 2, 4, 2).sum((3, 5))
    for actual, passes in ((sums + 2 >> 2, True), (sums + 1 >> 2, True), (sums >> 2, False)):
        assert validate("avg_pool2d", x, actual=actual.astype(np.int8), **keywords).passed is passes


@contextmanager
def flushing():
    """As torch.set_flush_denormal(True) does: the FTZ and DAZ bits of MXCSR."""
    library, saved = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    library.fegetenv(saved)
    library.fesetenv((ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040))
    try:
        yield
    finally:
        library.fesetenv(saved)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the bits of x86's MXCSR")
def test_verdicts_and_the_reference_hold_under_flush_to_zero():
    x, tiny = np.float16([-10, 0]), F32([1e-40, 1])
    right, flushed = np.exp(x.astype("f8")).astype(np.float16), np.float16([0, 1])
    doubled = tiny + tiny
    with flushing():
        assert validate("exp", x, actual=right) and not validate("exp", x, actual=flushed)
        assert not compare(flushed.astype(F32), tiny)
        for backend in ("reference", "numba"):
            assert run("add", tiny, tiny, backend=backend).data.tobytes() == doubled.tobytes()
        assert are_flushed()  # as the caller wanted it
    assert not are_flushed()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_norm_rounded_before_its_weight_and_a_wrong_epsilon_beside_it(dtype):
    x, weight = (normal(8, 512) / 20).astype(dtype), normal(512, dtype=dtype)

    def llama(epsilon):
        return normalized("rms_norm", x, epsilon).astype(dtype) * weight

    report = validate("rms_norm", x, weight, actual=llama(1e-5))
    assert variant(report) == f"the normalized value rounded to {x.dtype}"
    assert status("rms_norm", x, weight, actual=llama(1e-6)) == "failed"
    spoiled = llama(1e-5)
    spoiled[3, 4] *= dtype(1.1)
    assert validate("rms_norm", x, weight, actual=spoiled).tensors[0].mismatches == 1


@pytest.mark.parametrize("dtype", HALVES)
def test_a_sum_rounded_before_its_bias(dtype):
    x, w, bias = (normal(*shape, dtype=dtype) for shape in ((2, 16, 9, 9), (8, 16, 3, 3), (8,)))
    actual = np.asarray(run("conv2d", x, w)) + bias[:, None, None]
    assert "before the bias" in variant(validate("conv2d", x, w, bias, actual=actual))
    x, w = x.reshape(-1, 144), w.reshape(-1, 144)
    actual = np.asarray(run("fully_connected", x, w)) + bias
    assert "before the bias" in variant(validate("fully_connected", x, w, bias, actual=actual))
    scaled = (actual.astype(F32) * F32(1.01)).astype(dtype)
    assert status("fully_connected", x, w, bias, actual=scaled) == "failed"
    x[0, 0], bias[1] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        actual = np.asarray(run("fully_connected", x, w)) + bias
    assert "before the bias" in variant(validate("fully_connected", x, w, bias, actual=actual))
    actual[1, 1] = 0
    assert status("fully_connected", x, w, bias, actual=actual) == "failed"


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_steps_as_pytorch_takes_them(dtype):
    def cut(values):
        return np.asarray(values).astype(dtype).astype(F32)

    x = normal(16, 300, dtype=dtype)
    wide = x.astype(F32)
    shifted = wide - wide.max(-1, keepdims=True)
    mean, rstd = wide.mean(-1, keepdims=True), 1 / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    ones, zeros = np.ones(16, dtype), np.zeros(16, dtype)
    erf, gain = np.vectorize(math.erf), np.full(16, 1.3, dtype)
    standard = cut(cut(wide - 1) * cut(1 / cut(np.sqrt(cut(cut(1.3) + 1e-5)))))
    for op, inputs, actual in (
        ("batch_norm", [x[None], ones, zeros, ones, gain], standard[None]),
        ("l2_normalize", [x], wide / cut(np.linalg.norm(wide, axis=-1, keepdims=True))),
        ("log_softmax", [x], shifted - cut(np.log(cut(np.exp(shifted).sum(-1, keepdims=True))))),
        ("instance_norm", [x[None], ones, zeros], ((wide - cut(mean)) * cut(rstd))[None]),
        ("silu", [x], wide * cut(1 / (1 + np.exp(-wide)))),
        ("gelu", [x], wide * 0.5 * cut(1 + cut(erf(cut(wide / math.sqrt(2)))))),
    ):
        assert "rounded to" in variant(validate(op, *inputs, actual=actual.astype(dtype))), op
        assert status(op, *inputs, actual=(actual * 1.01).astype(dtype)) == "failed", op


def test_a_transposed_convolution_that_adds_its_taps_in_16_bits():
    x, w = normal(1, 32, 5, 5, dtype=np.float16), normal(32, 4, 3, 3, dtype=np.float16)
    actual = np.zeros((1, 4, 7, 7), np.float16)
    for u, v in np.ndindex(3, 3):
        tap = np.einsum("nchw,co->nohw", x.astype(F32), w[..., u, v].astype(F32))
        actual[..., u : u + 5, v : v + 5] += tap.astype(np.float16)
    assert "each tap" in variant(validate("conv_transpose2d", x, w, actual=actual))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_wider_output_gets_its_option(dtype):
    x, w = normal(8, 600, dtype=dtype), normal(600, 8, dtype=dtype)
    actual = x.astype(F32) @ w.astype(F32)
    assert options(validate("matmul", x, w, actual=actual)) == ["--to float32"]
    assert validate("matmul", x, w, actual=actual, to="float32")
    assert not options(validate("matmul", x, w, actual=actual * F32(1.5)))
    assert "once it is rounded" in str(validate("exp", x, actual=np.exp(x.astype(F32))))


def test_fast_division_and_sqrt_get_their_cause_and_option():
    a, b = normal(1000), uniform(1000) + F32(0.5)
    for op, inputs, actual in (("div", [a, b], a * (1 / b)), ("sqrt", [b], b * (1 / np.sqrt(b)))):
        [option] = options(validate(op, *inputs, actual=actual))
        assert validate(op, *inputs, actual=actual, ulp=int(option.removeprefix("--ulp ")))
        assert not options(validate(op, *inputs, actual=actual * F32(1.00001)))


def test_a_one_pass_variance_needs_its_option_only_beside_a_large_mean():
    def one_pass(x):
        mean = in_sequence(x)[:, None] / F32(768)
        return (x - mean) / np.sqrt(
            in_sequence(x * x)[:, None] / F32(768) - mean * mean + F32(1e-5)
        )

    assert validate("layer_norm", uniform(64, 768), actual=one_pass(uniform(64, 768)))
    x = normal(64, 768) + 100
    assert options(validate("layer_norm", x, actual=one_pass(x))) == ["--bound global"]


def test_subtracting_a_logsumexp_gets_its_cause_and_an_option_that_passes():
    x = normal(64, 10) + F32(100)
    top = x.max(axis=1, keepdims=True)
    actual = x - (top + np.log(np.exp(x - top).sum(axis=1, keepdims=True)))
    assert options(validate("log_softmax", x, actual=actual)) == ["--atol 2e-5 --ulp 1"]
    assert validate("log_softmax", x, actual=actual, atol=2e-5, ulp=1)
    assert not options(validate("log_softmax", x, actual=actual + F32(1e-3)))


def test_a_quantized_sum_may_be_the_exactly_rounded_real_one():
    a, quant = np.int8([29, 31, 33]), {"a": "0.0235", "b": "0.0235", "out": "0.047"}
    assert validate("add", a, a * 0, quant=quant, actual=np.int8([15, 15, 17]))
    assert "rounded once" in variant(
        validate("add", a, a * 0, quant=quant, actual=np.int8([15, 16, 17]))
    )
    assert not validate("add", a, a * 0, quant=quant, actual=np.int8([14, 16, 17]))


@pytest.mark.parametrize("centred", [False, True])
def test_a_right_mean_near_zero_passes(centred):
    x = normal(3, 224, 224)
    x = x - x.mean() if centred else x
    for total in (x.sum(), in_sequence(x.ravel())):
        assert validate("reduce_mean", x, keepdims=False, actual=total / F32(x.size))
    assert status("reduce_mean", x, keepdims=False, actual=x.mean() + F32(1e-4)) == "failed"


@pytest.mark.parametrize("rows", [2, 8])
def test_one_constant_row_spoils_no_other(rows):
    x = normal(rows, 512)
    x[0] = 1e6 + 0.1
    centred = x - in_sequence(x)[:, None] / F32(512)
    actual = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + F32(1e-5))
    report = validate("layer_norm", x, actual=actual)
    assert report and f"little for 1 of {rows} sampled rows" in str(report)
    actual[1] *= F32(1.001)
    assert status("layer_norm", x, actual=actual) == "failed"


def test_a_constant_is_no_pass_where_the_results_barely_vary():
    x = uniform(40, 65536) + 300
    sums = x.astype("f8").sum(-1)
    assert validate("reduce_sum", x, axes=1, keepdims=False, actual=sums.astype(F32))
    constant = np.full(40, sums.mean(), F32)
    assert status("reduce_sum", x, axes=1, keepdims=False, actual=constant) == "inconclusive"


def test_a_pass_shows_a_tolerance_that_is_looser_than_the_operators(cli, tmp_path):
    x = normal(100)
    for keywords, loose in (
        ({"ulp": 2}, False),
        ({"rtol": 0.1}, True),
        ({"max_mismatch": 3}, True),
    ):
        report = validate("exp", x, actual=run("exp", x), **keywords)
        assert report and ("looser than" in str(report)) is loose
    (tmp_path / "s.toml").write_text('op = "exp"\nx.shape = [9]\nproduct.tolerance.atol = [0, 9]')
    shown = cli("validate cases s.toml --backend reference").out
    assert "1 under a tolerance looser" in shown and "1: |actual - expected| <= 9" in shown


def test_each_of_several_outputs_is_judged():
    x = normal(3, 9)
    outputs = run("topk", x, k=2)
    assert validate("topk", x, k=2, actual=outputs)
    report = validate("topk", x, k=2, actual=(outputs["values"], outputs["indices"].data[::-1]))
    assert [tensor.status for tensor in report.tensors] == ["passed", "failed"]


def test_constant_factors_get_one_closer_look_for_all_elements(monkeypatch):
    looked, closer = [], ProductBound.closer

    def counted(bound, job, inputs, at):
        looked.append(at[0].size)
        return closer(bound, job, inputs, at)

    monkeypatch.setattr(ProductBound, "closer", counted)
    a = np.full((64, 1024), 0.1, F32)
    actual = np.full((64, 64), in_sequence(a[0] * a[0]))
    assert status("matmul", a, a.T, actual=actual) == "passed"
    assert 1 <= sum(looked) < 300  # the sample's 256 among them
    actual[40, 50] *= F32(1.001)
    assert status("matmul", a, a.T, actual=actual) == "failed"


@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_running_sum_of_equal_terms(exclusive, reverse):
    x = np.repeat(F32([[0.1, 0.7]]), 50_000, axis=0)
    sums = np.vstack([0 * x[:1], x.cumsum(0)])
    sums = sums[:-1] if exclusive else sums[1:]
    params = {"axis": 0, "exclusive": exclusive, "reverse": reverse}
    direction = -1 if reverse else 1
    assert status("cumsum", x, actual=sums[::direction], **params) == "passed"
    sums[3, 1] *= F32(1 + 1e-5)  # a short prefix has the bound of a short sum
    assert status("cumsum", x, actual=sums[::direction], **params) == "failed"


def test_consecutive_numbers_whose_ties_round_one_way():
    x = np.arange(20_000, dtype=F32)
    assert status("cumsum", x, actual=x.cumsum()) == "passed"
    assert status("cumsum", x, actual=x.cumsum() * F32(1.001)) == "failed"
    centred = x - in_sequence(x) / F32(x.size)
    actual = centred / np.sqrt(in_sequence(centred * centred) / F32(x.size))
    assert status("layer_norm", x, actual=actual) == "passed"
    assert status("layer_norm", x, actual=actual * F32(1.001)) == "failed"


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_an_outlier_widens_the_bound_of_a_resize_only_near_it(mode):
    x, params = normal(64, 64), {"sizes": (100, 100), "mode": mode}
    x[5, 5] = 1e5
    actual = np.array(run("resize", x, **params))
    assert status("resize", x, actual=actual, **params) == "passed"
    actual[-1, -1] += F32(0.01)
    assert status("resize", x, actual=actual, **params) == "failed"


def test_a_norm_that_keeps_its_statistics_in_bfloat16():
    def narrow(values):
        return values.astype(bfloat16).astype("f8")

    x = normal(64, 143, dtype=bfloat16)
    wide = x.astype("f8")
    variance = narrow(narrow(wide.var(-1, keepdims=True) * 143) / 143)
    actual = (wide - narrow(wide.mean(-1, keepdims=True))) * narrow((variance + 1e-5) ** -0.5)
    assert "sum of squares" in variant(validate("layer_norm", x, actual=actual.astype(bfloat16)))
    assert status("layer_norm", x, actual=(actual * 1.005).astype(bfloat16)) == "failed"


@pytest.mark.parametrize("shift", [-1, 1])
def test_one_code_excuses_no_wrong_zero_point(shift):
    x = np.arange(-128, 128, dtype=np.int8)
    quant = {name: {"scale": 0.05, "zero_point": 3} for name in ("x", "out")}
    right = run("gelu", x, quant=quant).data
    shifted = (right.astype(int) + shift).clip(-128, 127).astype(np.int8)
    assert status("gelu", x, actual=np.where(x % 2, shifted, right), quant=quant) == "passed"
    assert "wrong zero point" in str(validate("gelu", x, actual=shifted, quant=quant))


@pytest.mark.parametrize(("shape", "scale"), [((64, 16), 0.01), ((8, 1000), 0.1), ((9, 300), 0.4)])
def test_a_quantized_softmax_may_not_truncate(shape, scale):
    x = codes(*shape)
    quant = {"x": {"scale": scale}, "out": {"scale": 1 / 256, "zero_point": -128}}
    powers = np.exp(x * scale)
    steps = 256 * powers / powers.sum(-1, keepdims=True) - 128
    assert status("softmax", x, actual=np.rint(steps).astype(np.int8), quant=quant) == "passed"
    assert status("softmax", x, actual=np.floor(steps).astype(np.int8), quant=quant) == "failed"


@pytest.mark.parametrize("dtype", HALVES)
def test_the_tail_of_a_vector_loop_may_round_more_than_its_body(dtype):
    x = np.abs(normal(40, 47, dtype=dtype))
    wide, is_tail = x.astype(F32), np.arange(47) >= 32
    roots, powers = np.sqrt(wide), np.exp(wide - wide.max(0))
    actual = (1 / np.where(is_tail, roots.astype(dtype), roots)).astype(dtype)
    assert "tails" in variant(validate("rsqrt", x, actual=actual))
    assert status("rsqrt", x, actual=np.nextafter(actual, dtype(np.inf))) == "failed"
    body, tail = powers / powers.sum(0), powers.astype(dtype) / powers.sum(0)
    actual = np.where(is_tail, tail, body).astype(dtype)
    assert "tails" in variant(validate("softmax", x, axis=0, actual=actual))
    larger = np.maximum(tail, body).astype(dtype)  # a row follows one way
    assert status("softmax", x, axis=0, actual=larger) == "failed"


@pytest.mark.parametrize("dtype", HALVES)
def test_an_erf_with_an_absolute_error_gets_its_cause_and_option(dtype):
    x = (4 * uniform(500) ** 6).astype(dtype)
    t = 1 / (1 + F32(0.3275911) * x.astype(F32))
    series = np.polyval(F32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592]), t)
    actual = (1 - series * t * np.exp(-np.square(x.astype(F32)))).astype(dtype)
    assert options(validate("erf", x, actual=actual)) == ["--atol 5e-7 --ulp 1"]
    assert validate("erf", x, actual=actual, atol=5e-7, ulp=1)


def test_softplus_may_be_x_itself_above_20_only():
    x = np.linspace(-30, 30, 121)
    right = np.logaddexp(x, 0)
    assert "above 20" in variant(validate("softplus", x, actual=np.where(x > 20, x, right)))
    assert status("softplus", x, actual=np.where(x > 19, x, right)) == "failed"


def test_one_wrong_element_fails_where_the_bound_has_no_radius():
    x = normal(300, 300)
    actual = x.copy()
    actual[151, 7] += 1
    keywords = {"mode": "linear", "axes": [], "sizes": []}
    assert status("resize", x, actual=x, **keywords) == "passed"
    assert status("resize", x, actual=actual, **keywords) == "failed"
