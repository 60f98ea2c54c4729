"""Profiles against the outputs of real runtimes, and how a profile meets other parameters."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import tensorop
from tensorop import TensoropError
from tensorop.ops import OPERATORS
from tensorop.ops.profiles.table import PROFILES

HERE = Path(__file__).parent
VECTORS = {path.stem: path for path in sorted(HERE.glob("vectors/*.safetensors"))}

# One of each kernel's formula. `make nightly` runs every vector on every backend.
QUICK_ON_KERNELS = [
    ("add-broadcast-int8", "litert-optimized"),
    ("avg_pool2d-int8", "tflite-micro"),
    ("avg_pool2d-int8", "onnxruntime"),
    ("conv2d-depthwise-int8", "litert-optimized"),
    ("fully_connected-int16", "tflite-micro"),
    ("reduce_mean-int8", "tflite-micro"),
    ("resize-int8", "xnnpack"),
    ("softmax-int8", "tflite-micro"),
    ("softmax-int8", "litert-optimized"),
]


def vector(name):
    """The operator, its inputs, its keywords, and each runtime's output."""
    with safe_open(VECTORS[name], "numpy") as file:
        case = json.loads(file.metadata()["case"])
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    outputs = {profile: arrays.pop(profile) for profile in PROFILES if profile in arrays}
    inputs = [arrays[name] for name in OPERATORS[case["op"]].operand_names(len(arrays))]
    return case["op"], inputs, {"quant": case["quant"], **case["params"]}, outputs


def assert_reproduced(name, profile, backend):
    op, inputs, keywords, outputs = vector(name)
    result = tensorop.run(op, *inputs, profile=profile, backend=backend, **keywords)
    np.testing.assert_array_equal(result.data, outputs[profile], profile, strict=True)


@pytest.mark.parametrize("name", VECTORS)
def test_the_reference_gives_each_runtimes_output(name):
    profiles = vector(name)[-1]
    assert profiles
    for profile in profiles:
        assert_reproduced(name, profile, "reference")


@pytest.mark.parametrize(("name", "profile"), QUICK_ON_KERNELS)
def test_kernels_give_a_runtimes_output(fast_backend, name, profile):
    assert_reproduced(name, profile, fast_backend)


@pytest.mark.nightly
@pytest.mark.parametrize("name", VECTORS)
def test_kernels_give_each_runtimes_output(fast_backend, name):
    for profile in vector(name)[-1]:
        assert_reproduced(name, profile, fast_backend)


@pytest.mark.parametrize(
    ("name", "profile"),
    [("mul-int8", "tflite-micro"), ("quantize-int8", "xnnpack"), ("conv2d-int16", "tosa")],
)
def test_a_failure_names_the_profile_that_reproduces_it(name, profile):
    op, inputs, keywords, outputs = vector(name)
    start = {"profile": "litert-reference", "rounding": "float64"} if op == "conv2d" else {}
    report = tensorop.validate(op, *inputs, actual=outputs[profile], **keywords, **start)
    finding = next(f for f in report.tensors[0].findings if profile in f.text)
    assert not report and "exactly" in finding.text
    recommended = finding.option.removeprefix("--profile ")
    assert tensorop.validate(op, *inputs, actual=outputs[profile], profile=recommended, **keywords)


def test_the_rule_is_exact_where_it_allowed_one_code():
    op, inputs, keywords, outputs = vector("softmax-int8")
    off = outputs["tflite-micro"].copy()
    off.flat[np.argmin(off)] += 1
    assert tensorop.validate(op, *inputs, actual=off, **keywords)
    assert not tensorop.validate(op, *inputs, actual=off, profile="tflite-micro", **keywords)


@pytest.mark.parametrize(
    ("name", "rounding"), [("conv2d-int8", "single"), ("mul-int8", "floor"), ("relu-int8", "floor")]
)
@pytest.mark.parametrize("profile", ["xnnpack", "onnxruntime"])
def test_an_explicit_rounding_wins(name, rounding, profile):
    op, inputs, keywords, outputs = vector(name)
    result = tensorop.run(op, *inputs, profile=profile, rounding=rounding, **keywords).data
    assert np.array_equal(result, tensorop.run(op, *inputs, rounding=rounding, **keywords).data)
    assert not np.array_equal(result, outputs[profile])


@pytest.mark.parametrize(
    ("op", "dtype", "profile", "words"),
    [
        ("exp", "int8", "xnnpack", "no scheme for this operator; leave the profile out"),
        ("relu", "int8", "tosa", "tflite-micro, cmsis-nn, litert-reference"),
        ("relu", "uint8", "tflite-micro", "it needs int8"),
        ("relu", "int16", "xnnpack", "it needs int8 or uint8 codes"),
        ("sigmoid", "int8", "tflite-micro", "scale 1/256 and zero point -128"),
        ("relu", "int8", "tflite", "did you mean 'tflite-micro'"),
    ],
)
def test_what_has_no_scheme_is_refused(op, dtype, profile, words):
    with pytest.raises(TensoropError, match=words):
        tensorop.run(op, np.ones(3, dtype), quant={"x": "0.1,1"}, profile=profile)


def test_a_golden_records_a_profile_only_where_it_decides_something(cli):
    Path("s.toml").write_text(
        """
        profile = "TFLite_Micro"
        x = { dtype = "int8", shape = [2, 3], quant = "0.1,3" }
        cases = [
            { name = "relu", op = "relu", out.quant = "0.2,0" },
            { name = "acl", op = "relu", profile = "acl" },
            { name = "moved", op = "transpose" },
            { name = "real", op = "dequantize" },
        ]
        """
    )
    cli("golden s.toml -o g")
    recorded = {path.stem[2:]: b"tflite-micro" in path.read_bytes() for path in Path("g").iterdir()}
    assert recorded == {"relu": True, "acl": False, "moved": False, "real": False}
    assert "4 passed" in cli("validate cases g --backend reference").out


def test_leftovers_are_counted_over_the_whole_of_a_large_tensor(cli):
    """LiteRT rounds -1/2 up in vectors of 16 codes, and away from zero in what they leave."""
    np.save("x.npy", np.full((3, 2**19 + 1), -2, np.int8))
    options = "--quant x=1 --quant out=4 --to int8 --profile litert-optimized"
    cli(f"run quantize x.npy {options} --backend reference -o y.npy")
    assert np.flatnonzero(np.load("y.npy")).tolist() == [3 * 2**19 + n for n in range(3)]
    cli(f"validate quantize x.npy {options} --actual y.npy")


def test_the_manual_prints_the_table():
    page = (HERE.parents[1] / "docs/arithmetic.md").read_text()
    header, _, *rows = re.search(r"(?ms)^\| Operator \|.*?\n\n", page)[0].strip().splitlines()
    choices = OPERATORS["add"].parameters["profile"].choices
    assert ("acl", *re.findall("`(.*?)`", header)) == ("acl", *PROFILES) == choices
    printed = {name: {} for name in PROFILES}
    for row in rows:
        ops, *cells = (cell.strip(" *-") for cell in row.strip("|").split("|"))
        for name, cell in zip(PROFILES, cells, strict=True):
            if cell:
                printed[name] |= dict.fromkeys(re.findall("`(.*?)`", ops), cell)
    for name, profile in PROFILES.items():
        assert printed[name].keys() == profile.cells.keys()
        for op, schemes in profile.cells.items():
            assert printed[name][op] in [scheme.name for scheme in schemes], (name, op)


def test_the_advice_for_a_profile_names_the_option_in_its_way():
    op, inputs, keywords, outputs = vector("mul-int8")
    keywords = keywords | {"actual": outputs["tflite-micro"], "rounding": "floor"}
    report = tensorop.validate(op, *inputs, **keywords)
    finding = next(f for f in report.tensors[0].findings if "tflite-micro" in f.text)
    assert finding.full_text.endswith("add --profile tflite-micro and leave out --rounding.")
    assert tensorop.validate(op, *inputs, **keywords | finding.settings)
    assert not tensorop.validate(op, *inputs, **keywords, profile="tflite-micro")
    del keywords["rounding"]
    assert "leave out" not in str(tensorop.validate(op, *inputs, **keywords))
