"""Findings name planted bugs, and stay silent about noise."""

import json

import numpy as np
import planted
import pytest
from jobs import values

from tensorop import Tensor, compare, run, validate
from tensorop.checks.compare import statistics
from tensorop.checks.explain import origins
from tensorop.checks.report.page import page
from tensorop.tensors.dtypes import ALL
from tensorop.tensors.quant import parse_quant

SEEDS = range(1000, 1012)


def findings(report):
    assert not report.passed
    return report.tensors[0].findings


def first_kind(report):
    return next((finding.kind for finding in findings(report)), None)


def validated(plant, kind, seed):
    inputs, keywords, actual = plant(np.random.default_rng(seed), kind)
    return validate("conv2d", *inputs, actual=actual, **keywords)


def test_the_first_finding_names_the_planted_bug():
    found = {
        (kind, seed): first_kind(compare(*plant(np.random.default_rng(seed))))
        for kind, plant in planted.PATTERNS.items()
        for seed in SEEDS
    }
    for plant, kind in planted.MISTAKES:
        found |= {(kind, plant, s): first_kind(validated(plant, kind, s)) for s in SEEDS[:6]}
    misses = {case: kind for case, kind in found.items() if kind != case[0]}
    assert len(found) >= 200 and len(misses) <= 0.05 * len(found), misses
    assert set(found.values()) >= {kind for kind, *_ in found}


def test_no_finding_is_invented_for_noise():
    for seed in range(1000, 1200):
        assert not findings(compare(*planted.noise(np.random.default_rng(seed)))), seed


@pytest.mark.parametrize("plant", [planted.quantized_conv, planted.float_conv])
def test_no_mistake_is_invented_for_noise(plant):
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        inputs, keywords, right = plant(rng, None)
        assert validate("conv2d", *inputs, actual=right, **keywords)
        actual = planted.disturbed(rng, right, rng.random(right.shape) < 0.2)
        assert not findings(validate("conv2d", *inputs, actual=actual, **keywords)), seed


def test_a_lone_nan_from_an_infinite_input_names_no_operand():
    gate, up = np.float32([-0.0, np.inf]), np.float32([1, 1])
    report = validate("geglu", gate, up, actual=np.float32([-0.0, np.nan]))
    assert not report and "operand" not in [finding.kind for finding in report.tensors[0].findings]


@pytest.mark.parametrize(("size", "options"), [(1e-6, ["--bound global"]), (0.1, [])])
def test_only_slight_errors_over_padding_are_put_down_to_winograd(size, options):
    rng, pad = np.random.default_rng(0), (1, 3, 0, 2)
    x, w = (rng.standard_normal(shape, "f4") for shape in ((1, 33, 24, 2), (11, 33, 3, 3)))
    actual = run("conv2d", x, w, pad=pad).data
    actual[..., 0] = rng.normal(0, size, actual.shape[:-1])
    findings = validate("conv2d", x, w, pad=pad, actual=actual).tensors[0].findings
    assert [finding.option for finding in findings if finding.option] == options


def test_reproduces_is_said_only_of_every_element():
    inputs, keywords, actual = planted.quantized_conv(np.random.default_rng(0), "bias")
    assert "reproduces your output exactly" in str(
        validate("conv2d", *inputs, actual=actual, **keywords)
    )
    actual[-1, -1, -1, -1] ^= 1
    assert "reproduces" not in str(validate("conv2d", *inputs, actual=actual, **keywords))
    expected = np.arange(90000.0).reshape(300, 300)
    actual = expected.T.copy()
    assert "reproduces" in str(compare(actual, expected))
    actual[123, 45] = -1
    assert "reproduces" not in str(compare(actual, expected))


def test_a_mistake_shows_through_another_rounding():
    inputs, keywords, actual = planted.quantized_conv(np.random.default_rng(0), "kernel_flip")
    actual.reshape(-1)[::50] ^= 1
    finding = findings(validate("conv2d", *inputs, actual=actual, **keywords))[0]
    assert finding.kind == "kernel_flip" and "within one code" in finding.text


def test_claims_about_huge_tensors_say_that_they_are_sampled(monkeypatch):
    monkeypatch.setattr(statistics, "SAMPLE", 500)
    monkeypatch.setattr(origins, "_CHECKED", 500)
    expected = np.random.default_rng(0).normal(size=(8, 60, 60))
    (finding,) = findings(compare(expected.swapaxes(1, 2), expected))
    assert "sampled" in finding.text and "reproduces" not in finding.text
    actual = planted.disturbed(np.random.default_rng(0), expected, 3)
    (finding,) = findings(compare(actual, expected))
    assert "sampled" in finding.text and "[3, :, :]" in finding.text


def test_fortran_order_under_a_c_shape_is_recognised():
    (finding,) = findings(compare([[0, 3, 1], [4, 2, 5]], [[0, 1, 2], [3, 4, 5]]))
    assert finding.kind == "permutation" and "Fortran" in finding.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.transpose(0, 2, 3, 1), "(0, 2, 3, 1) (NHWC for NCHW)"),
        (lambda x: x.reshape(-1), "Reshaping"),
        (lambda x: x[:, ::-1], "axis 1"),
        (lambda x: np.roll(x, (1, -1), (2, 3)), "+1 along axis 2 and -1 along axis 3"),
        (lambda x: x * 1.05, "actual = 1.05 * expected accounts"),
        (lambda x: 2 * x - 3, "actual = 2 * expected - 3"),
        (lambda x: np.where(np.arange(9) < 7, x, 0), "last 2 of the 9 indices along axis 3 hold 0"),
        (lambda x: x.astype("f2").astype("f4"), "rounded to float16"),
        (lambda x: x.reshape(-1, 4)[:, ::-1].reshape(x.shape), "each run of 4"),
        (lambda x: x + (np.arange(720) % 7 == 2).reshape(x.shape), "2 to 716 in steps of 7"),
        (lambda x: x * (np.arange(720) < 717).reshape(x.shape), "index 717 to the end hold 0"),
        (
            lambda x: np.pad(x[..., :6, :6], [(0, 0), (0, 0), (0, 2), (0, 3)]),
            "360 elements outside [:, :, 0:6, 0:6] hold 0",
        ),
    ],
)
def test_findings_give_their_evidence(change, words):
    expected = np.random.default_rng(0).normal(size=(2, 5, 8, 9)).astype(np.float32)
    assert words in findings(compare(change(expected), expected))[0].text


def test_inner_channels_are_no_border():
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(2, 10, 14, 15))
    actual = expected.copy()
    actual[:, [2, 3, 7]] += rng.normal(size=(2, 3, 14, 15))
    assert first_kind(compare(actual, expected)) != "border"


def test_one_gross_error_is_not_called_small():
    expected = np.random.default_rng(0).normal(size=20000)
    actual = expected.copy()
    actual[5] += 1
    assert "errors are small" not in str(compare(actual, expected))
    assert "errors are small" in str(compare(actual, actual.astype("f4"), atol=0))


def test_a_gain_shows_through_rounding_noise():
    rng = np.random.default_rng(0)
    expected = rng.normal(size=5000)
    assert first_kind(compare(1.05 * expected + rng.normal(0, 0.003, 5000), expected)) == "scale"


def test_explanations_can_be_switched_off():
    assert not findings(compare(np.arange(9) * 2, np.arange(9), explain=False))


def test_reports_survive_any_types_shapes_and_values():
    rng = np.random.default_rng(0)
    for _ in range(150):
        check_reports(rng)


def check_reports(rng):
    shape = tuple(rng.choice([1, 1, 2, 3, 9], rng.integers(5)).tolist())
    types = [planted.pick(rng, ALL)] * 2 if rng.random() < 0.6 else rng.choice(ALL, 2)
    sides = [Tensor(values(rng, dtype, shape, rng.random() < 0.5), dtype) for dtype in types]
    for x in sides:
        if x.dtype.is_integer and x.dtype.size < 8 and rng.random() < 0.3:
            x.quant = parse_quant({"scale": rng.uniform(0.1, 1, shape[:1])})
        if rng.random() < 0.2:
            x.data = np.broadcast_to(x.data.flat[0], shape)
    report = compare(*sides, **planted.pick(rng, ({}, {"ulp": 1}, {"rtol": 0.1})))
    json.dumps(report.to_json(), allow_nan=False)
    assert str(report).startswith("PASS" if report else "FAIL") and "</html>" in page(report, "")
    for option, value in report.tensors[0].passing_tolerance.items():
        assert compare(*sides, **{option: value})
