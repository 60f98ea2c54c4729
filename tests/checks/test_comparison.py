"""The rules of compare, held to exact arithmetic in plain Python."""

import json
import math
from bisect import bisect_left
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tensorop import Tensor, TensoropError, compare
from tensorop.checks.compare import fused, statistics
from tensorop.checks.compare.measurement import pair_of
from tensorop.checks.compare.tolerance import Tolerance
from tensorop.tensors import dtypes as t
from tensorop.tensors.quant import parse_quant
from tensorop.tensors.rounding import encode

NAN, INF = math.nan, math.inf
DEFAULT_RTOL = {t.FLOAT64: 1e-7, t.FLOAT32: 1.3e-6, t.FLOAT16: 1e-3, t.BFLOAT16: 1.6e-2}
LIMITS = [{}, {"atol": 1}, {"rtol": 0.25}, {"atol": 2.0**53}, {"atol": 0.5, "rtol": 3}]


def result(actual, expected, **options):
    return compare(actual, expected, **options).to_json()["tensors"][0]


def quantized(codes, quant, dtype=t.INT8):
    return Tensor(np.array(codes, dtype.storage), dtype, parse_quant(quant))


def awkward(dtype):
    """Values at which limits are met exactly and differences round, wrap or overflow."""
    if dtype.is_float:
        sizes = [0, dtype.tiny, 2 * dtype.tiny, 1e-30, 1, 1 + 2 * dtype.roundoff, 1.25, 4, 5]
        sizes += [2**53, 2**63, dtype.max, INF]
        return encode(np.array([*sizes, *(-size for size in sizes), NAN], float), dtype)
    near = [0, 1, 2, 4, 5, -1, 2**53, 2**53 + 1, 2**63 - 1, dtype.min, dtype.max - 1, dtype.max]
    return np.array([v for v in near if dtype.min <= v <= dtype.max], dtype.storage)


def all_pairs(first, second):
    a, b = np.meshgrid(awkward(first), awkward(second))
    return Tensor(a.ravel(), first), Tensor(b.ravel(), second)


def numbers(x):
    array = np.asarray(x)
    return (array.astype(float) if x.dtype.is_float else array).tolist()


def place(value, dtype):
    """How many steps of a float8 type lie between zero and a value, in Fractions."""
    step = Fraction(dtype.tiny)
    count, size = 0, abs(Fraction(value))
    while size >= step * 2 ** (dtype.fraction_bits + 1):
        step, count = 2 * step, count + 2**dtype.fraction_bits
    return (count + size / step) * (-1 if value < 0 else 1)


def passes(a, e, types, limits):
    if not (math.isfinite(a) and math.isfinite(e)):
        return a == e or (math.isnan(a) and math.isnan(e))
    if not limits and all(dtype.is_float for dtype in types):
        coarser = min(types, key=lambda dtype: dtype.fraction_bits)
        tiny = max(dtype.tiny for dtype in types)
        if coarser in t.FLOAT8S:
            is_near = abs(Fraction(a) - Fraction(e)) <= tiny
            return is_near or abs(place(a, coarser) - place(e, coarser)) <= 1
        limits = {"atol": tiny, "rtol": DEFAULT_RTOL[coarser]}
    limit = min(abs(e) * float(limits.get("rtol", 0)) + limits.get("atol", 0), t.FLOAT64.max)
    return abs(Fraction(a) - Fraction(e)) <= limit


@pytest.mark.parametrize("first", t.ALL, ids=str)
def test_every_pair_of_types_agrees_with_exact_python(first):
    for second in t.ALL:
        actual, expected = all_pairs(first, second)
        pairs = list(zip(numbers(actual), numbers(expected), strict=True))
        for limits in LIMITS:
            with np.errstate(all="ignore"):
                wrong = pair_of(actual, expected, Tolerance.parse(limits)).block().wrong
            verdicts = zip(pairs, wrong, strict=True)
            disputed = [p for p, w in verdicts if passes(*p, (first, second), limits) == w]
            assert not disputed, (second, limits)


@pytest.mark.parametrize("dtype", t.ALL, ids=str)
def test_the_fused_kernel_clears_only_what_passes_exactly(dtype):
    row = 67  # whole vectors and a ragged end
    sides = all_pairs(dtype, dtype)
    pairs = list(zip(*map(numbers, sides), strict=True))
    rows = np.zeros((2, len(pairs), row), dtype.storage)
    rows[:, range(len(pairs)), np.arange(len(pairs)) % row] = [side.data for side in sides]
    for limits in LIMITS:
        flat = pair_of(*(Tensor(side.ravel(), dtype) for side in rows), Tolerance.parse(limits))
        for (a, e), error in zip(pairs, fused.row_errors(flat, row), strict=True):
            if error < INF:
                assert passes(a, e, (dtype, dtype), limits) and error == abs(a - e), (a, e, limits)
            else:
                assert a != e or math.isinf(a)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.int64, ml_dtypes.bfloat16])
def test_screening_and_threads_change_no_report(monkeypatch, dtype, order):
    expected = np.random.default_rng(0).uniform(9, 99, (131, 517)).astype(dtype, order)
    cases = []
    for where in (np.s_[:0], np.s_[0, 0], np.s_[-1, -1], np.s_[40:42], np.s_[::50, 5]):
        for value in (0, NAN) if dtype is not np.int64 else (0,):
            actual = (expected * 1.02).astype(dtype, order)
            actual[where] = value
            cases += [(actual, {"rtol": 0.05, "max_mismatch": most}) for most in (0, 2, "2%")]

    def reports():
        keys = ("passed", "mismatches", "max_abs_error", "nonfinite", "worst", "histogram")
        found = (result(actual, expected, explain=False, **options) for actual, options in cases)
        return [[report.get(key) for key in keys] for report in found]

    plain = reports()
    assert {report[0] for report in plain} == {True, False}
    monkeypatch.setattr(fused, "WORTHWHILE", 1)
    monkeypatch.setattr(fused, "_ROWS", 3)
    monkeypatch.setattr(statistics, "BLOCK", 9000)
    assert reports() == plain


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (np.uint8(1), np.uint8(254), 253),
        (np.int8(127), np.int8(-128), 255),
        (np.int64(2**53 + 1), np.int64(2**53), 1),
        (np.uint64(2**64 - 1), np.int64(-(2**63)), 2**64 - 1 + 2**63),
        (np.int64([2**62, 2**62 + 1]), np.int64([0, 0]), 2**62 + 1),
        (np.int64(2**53 + 1), np.float64(2**53), 1),
    ],
)
def test_integer_differences_are_exact(actual, expected, error):
    report = result(actual, expected)
    assert (report["passed"], report["max_abs_error"]) == (False, error)


def test_rtol_is_relative_to_expected_and_no_atol_is_hidden():
    assert compare(1.0, 1.105, rtol=0.1) and not compare(1.105, 1.0, rtol=0.1)
    assert not compare(1e-9, 2e-9) and not compare(np.float32(1e-9), np.float32(2e-9))
    assert "0.1 * |expected|" in str(compare(1.0, 1.105, rtol=0.1))


def test_an_option_replaces_the_whole_default():
    actual, expected = np.float32([1000.001]), np.float32([1000])
    assert compare(actual, expected) and not compare(actual, expected, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"atol": 1e300}, {"ulp": 2**53}, {"max_mismatch": "100%"}])
def test_a_misplaced_nan_or_infinity_fails_at_any_tolerance(options):
    for actual, expected in [(NAN, 0), (0, NAN), (INF, 1e308), (-INF, INF), (NAN, INF)]:
        assert not compare([actual, 1.0], [expected, 1.0], **options)


def test_a_comparison_without_a_number_is_inconclusive():
    assert compare([NAN, NAN], [NAN, NAN], atol=1).status == "inconclusive"
    assert compare({"x": [1.0], "y": [NAN]}, {"x": [1.0], "y": [NAN]}).status == "inconclusive"
    assert compare([], []).status == "inconclusive"
    assert compare({"x": [1.0], "y": []}, {"x": [1.0], "y": []})


def test_an_rtol_that_zeros_would_meet_gets_a_note():
    with pytest.warns(UserWarning, match="1000 lets all zeros pass"):
        assert compare([0.0], [1.0], rtol=1e3)


def test_expected_nans_pass_and_are_counted_but_kept_out_of_the_figures():
    assert "1 NaN and 1 infinite" in str(compare([NAN, INF], [NAN, INF]))
    report = result([NAN, INF, 3.0, 4.0], [NAN, 7.0, 3.0, 5.0])
    assert report["max_abs_error"] == 1 and report["would_pass"] == {}
    assert report["relative_l2"] == pytest.approx(1 / math.hypot(3, 5))
    json.dumps(report, allow_nan=False)


@pytest.mark.parametrize("dtype", [t.FLOAT16, t.BFLOAT16, *t.FLOAT8S], ids=str)
def test_ulps_count_the_values_in_between(dtype):
    every = Tensor(np.arange(2**dtype.bits, dtype=f"u{dtype.size}").view(dtype.storage), dtype)
    ladder = sorted(set(filter(math.isfinite, every.values().tolist())))
    rng = np.random.default_rng(0)
    for a, e in [*rng.choice(ladder, (20, 2), replace=False), (dtype.tiny, -dtype.tiny)]:
        apart = abs(bisect_left(ladder, a) - bisect_left(ladder, e))
        sides = [Tensor(encode(np.array([v]), dtype), dtype) for v in (a, e)]
        assert compare(*sides, ulp=apart) and not compare(*sides, ulp=apart - 1, explain=False)


def test_ulps_of_float64_and_of_integers():
    above = math.nextafter(math.nextafter(1, 2), 2)
    assert compare(above, math.nextafter(1, 0), ulp=3)
    assert not compare(above, math.nextafter(1, 0), ulp=2)
    assert compare([2**62 + 1], [2**62], ulp=1) and not compare([2**62 + 2], [2**62], ulp=1)
    assert not compare(np.int64(2**62 + 1), np.float64(2**62), ulp=0)


@pytest.mark.parametrize(
    ("most", "allowed"), [("7%", 7), ("7.9 %", 7), (".9%", 0), ("3", 3), (29, 29)]
)
def test_max_mismatch_rounds_down(most, allowed):
    def wrong_in(count):
        return compare(np.arange(100) < count, np.zeros(100, bool), max_mismatch=most)

    assert wrong_in(allowed) and not wrong_in(allowed + 1)


@pytest.mark.parametrize(
    "given",
    [{"atol": -1}, {"rtol": "nan"}, {"atol": "inf"}, {"ulp": 1.5}, {"atoll": 1}, {"bound": "x"}]
    + [{"max_mismatch": text} for text in ("101%", "-1", "0.07", "%", "1e2%")]
    + [{"accumulator": "int32"}, {"input_precision": "fp4"}, {"atol": [1]}, {"atol": True}],
    ids=str,
)
def test_bad_tolerances_are_refused(given):
    with pytest.raises(TensoropError, match=next(iter(given))):
        Tolerance.parse(given)


def test_a_tolerance_survives_json():
    given = {"atol": 0.0, "max_mismatch": "7%", "accumulator": "float16", "bound": "global"}
    assert Tolerance.parse(given).to_json() == given


def test_nothing_is_broadcast_and_empty_tensors_keep_their_shape():
    assert "shape is [1], not [3]" in result(np.ones(1), np.ones(3))["problem"]
    assert not compare(np.ones(()), np.ones(1)) and not compare(np.ones((0, 2)), np.ones((0, 3)))
    assert compare(np.ones((0, 2)), np.ones((0, 2))).status == "inconclusive"


def test_quantized_tensors_go_by_real_value_or_by_code():
    x = quantized([4, 5, 6], "0.5,4")
    assert compare(x, [0.25, 0.5, 0.75]) and not compare(x, [0.26, 0.5, 1.0])
    assert "by real value" in str(compare(x, [0, 0.5, 1]))
    assert compare(x, quantized([0, 4, 9], "0.125")) and not compare(x, quantized([4, 5, 6], "0.5"))
    assert compare(x, np.int32([4, 5, 6])) and not compare(x, quantized([4, 5, 7], "0.5,4"))
    channels = quantized([[1, 1], [1, 1]], {"scale": [1, 10], "axis": 1})
    assert compare(channels, [[1.4, 14], [1, 6]]) and not compare(channels, [[1.6, 10], [1, 10]])


def test_a_tensor_passes_against_its_own_quantization_at_ties():
    scale = np.float32(2 / 255)
    real = (np.arange(-127, 127, dtype=np.float32) + 0.5) * scale
    assert compare(quantized(np.rint(real / scale), {"scale": scale}), real)


def test_the_figures_of_a_failure():
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(3, 400, 300))
    actual = expected + rng.normal(size=expected.shape) * (rng.random(expected.shape) < 0.5)
    report, errors = result(actual, expected), np.abs(actual - expected)
    assert report["mismatches"] == (errors > 1e-7 * np.abs(expected)).sum()
    for measure, sizes in {"absolute": errors, "relative": errors / np.abs(expected)}.items():
        at = np.unravel_index(sizes.argmax(), sizes.shape)
        assert report["worst"][measure] == {
            "index": list(at),
            "actual": actual[at],
            "expected": expected[at],
            "error": sizes.max(),
        }
    assert [m["index"] for m in report["first_mismatches"]] == np.argwhere(errors)[:5].tolist()
    norm = np.linalg.norm
    assert report["snr_db"] == pytest.approx(20 * np.log10(norm(expected) / norm(errors)))
    assert report["cosine"] == pytest.approx(
        np.vdot(actual, expected) / norm(actual) / norm(expected)
    )
    for bar in report["histogram"]:
        assert bar["elements"] == ((bar["low"] <= errors) & (errors < bar["high"])).sum()
    assert sum(bar["elements"] for bar in report["histogram"]) == np.count_nonzero(errors)
    assert set(report["would_pass"]) == {"atol", "rtol"}
    for option, value in report["would_pass"].items():
        assert compare(actual, expected, **{option: value})
        assert not compare(actual, expected, explain=False, **{option: value * 0.98})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_most_ulps_need_not_be_at_the_largest_relative_error(dtype):
    step = np.finfo(dtype).eps
    expected = np.array([1, 1.875], dtype)
    actual = np.array([1 + 8 * step, 1.875 + 9 * step], dtype)
    worst = compare(actual, expected, atol=0).tensors[0].statistics.worst
    assert (worst["relative"].at, worst["ulp"].at, worst["ulp"].error) == ((0,), (1,), 9)
