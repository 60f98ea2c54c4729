"""What compare takes from a folder, what it leaves out, and the options that choose."""

import json
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorop
from tensorop.checks.compare.results import doubt_valueless
from tensorop.checks.comparison import compare_tensors
from tensorop.checks.report.json import tensor_json
from tensorop.tensors.dtypes import FLOAT32
from tensorop.tensors.formats import safetensors
from tensorop.tensors.quant import Quant
from tensorop.tensors.tensor import Spec, as_tensor

WRITTEN = Path(__file__).parents[1] / "tensors" / "written"
X = np.float32([[0.5, -1.25, 2], [3, 0, -6]])
PT = (WRITTEN / "tensor.pt").read_bytes()


def folders(name, actual, expected):
    for folder, content in (("a", actual), ("e", expected)):
        os.makedirs(folder, exist_ok=True)
        np.save(f"{folder}/input.npy", X)
        Path(folder, name).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "actual", "expected", "code"),
    [
        ("y.csv", b"a,b\n1,2\n", b"a,b\n1,3\n", 1),
        ("y.csv", b"name,score\ncat,2\n", b"name,score\ncat,3\n", 2),
        ("y.out", b"Result:\n1.5 2\n", b"Result:\n1.5 3\n", 1),
        ("y.out", b"100000000\n", b"100000001\n", 1),
        ("y.log", b"out[0] = 1.5\n", b"out[0] = 2.5\n", 1),
        ("y.json", b"[1, 2]", b"[1, 3]", 1),
        ("y.json", b'{"y": [1, 2, 3]}', b'{"y": [1, 2, 4]}', 2),
        ("y.dat", X.tobytes(), (-X).tobytes(), 2),
        ("y.bin", X.tobytes(), (-X).tobytes(), 2),
        ("y.h5", b"\x89HDF\r\n\0", b"\x89HDF\r\n\1", 2),
        ("y.pt", PT.replace(X.tobytes(), (-X).tobytes()), PT, 1),
        ("y.pt", PT[:-50], PT, 2),
        ("y.txt", b"Segmentation fault\n", b"1 2 3\n", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_may_hold_a_tensor_is_compared_or_makes_the_exit_2(
    cli, name, actual, expected, code
):
    folders(name, actual, expected)
    report = json.loads(cli("compare a e --json", code=code).out)
    assert report["counts"]["passed"] == 1 and len(report["tensors"]) == 2
    folders(name, expected, expected)
    cli("compare a e")


@pytest.mark.parametrize(
    ("name", "content", "options"), [("y.bin", b"", ""), ("y.hex", b"xx\n", "--dtype float32")]
)
def test_two_dumps_that_are_broken_alike_do_not_pass(cli, name, content, options):
    folders(name, content, content)
    assert json.loads(cli(f"compare a e {options} --json", code=2).out)["counts"]["passed"] == 1


def test_a_file_is_missed_if_others_of_its_extension_are_compared(cli):
    folders("x.dat", b"1 2\n", b"1 2\n")
    Path("e/y.log").write_text("3 4\n")
    cli("compare a e")
    Path("e/y.dat").write_text("3 4\n")
    assert "missing from actual" in cli("compare a e", code=1).out


def test_one_path_on_both_sides_gets_a_note(cli):
    folders("y.txt", b"1", b"1")
    assert "both sides are" in cli("compare a ./a/").err and not cli("compare a e").err


def test_what_is_left_out_is_named_and_not_counted(cli):
    folders("config.json", b'{"layers": 6, "act": "gelu"}', b'{"layers": 12, "act": "relu"}')
    folders("tokenizer.model", b"\0\1", b"\0\1")
    Path("a/core").write_bytes(b"\0")
    shutil.copy(WRITTEN / "dense.tflite", "e")
    text = cli("compare a e --junit r.xml").out
    assert all(name in text for name in ("config.json", "tokenizer.model", "core", "dense.tflite"))
    report = json.loads(cli("compare a e --json").out)
    assert report["counts"]["passed"] == 1 and len(report["left_out"]) == 4
    assert Path("r.xml").read_text().count("<skipped") == 4


def test_a_models_folder_with_its_other_files_and_both_kinds_of_index(cli):
    os.mkdir("m")
    Path("m/vocab.txt").write_text("[PAD]\n[unused0]\n[unused1]\n!\n0\n1\nthe\n##ing\n")
    Path("m/merges.txt").write_text("#version: 0.2\nĠ t\nh e\n")
    shutil.copy(WRITTEN / "training_args.bin", "m")
    shutil.copy(WRITTEN / "legacy.pth", "m/shard.bin")
    save_file(weights := {"x": X, "row": X[1]}, "m/shard.safetensors")
    for index, shard in (
        ("model.safetensors", "shard.safetensors"),
        ("pytorch_model.bin", "shard.bin"),
    ):
        shards = dict.fromkeys(weights, shard)
        Path(f"m/{index}.index.json").write_text(json.dumps({"weight_map": shards}))
    np.savez("e.npz", **weights)
    assert "training_args.bin" in cli("compare m e.npz").out
    assert "PASS 4 tensors" in cli("compare m m").out
    assert "row" in cli("inspect m").out


def test_a_model_saved_both_ways_pairs_with_itself(cli):
    os.mkdir("old"), os.mkdir("new")
    shutil.copy(WRITTEN / "legacy.pth", "old/pytorch_model.bin")
    save_file({"x": X, "row": X[1], "half": X.astype("f2")}, "new/model.safetensors")
    assert "PASS 3 tensors" in cli("compare old new").out


def test_common_takes_shared_names_and_counts_the_others(cli):
    np.savez("a.npz", x=X, y=X, mine=X)
    np.savez("e.npz", x=X, y=X, theirs=X, more=X)
    np.savez("other.npz", u=X, v=X)
    cli("compare a.npz e.npz", code=1)
    text = cli("compare a.npz e.npz --common").out
    assert "1 left out (only in actual): mine" in text and "2 left out (only in expected)" in text
    assert "in common" in cli("compare a.npz other.npz --common", code=2).err


def test_either_side_can_be_sliced(cli):
    np.save("x.npy", X)
    np.save("padded.npy", np.pad(X, [(0, 0), (0, 5)])[None])
    X[1].tofile("row.bin")
    X.tofile("x.bin")
    cli("compare padded.npy x.npy --slice actual=0,:,:3")
    cli("compare x.npy padded.npy --slice expected=0,:,1:4", code=1)
    cli("compare row.bin x.npy --slice expected=-1")
    assert "2 elements" in cli("compare x.bin x.npy --slice ...,0").out
    assert "slice" in cli("compare x.npy x.npy --slice 5", code=2).err
    assert "no elements" in cli("compare x.npy x.npy --slice 5:", code=2).err


@pytest.mark.parametrize("subscript", ["1", "1,::-1", "...,2", ":,1:"])
def test_a_slice_keeps_each_channels_scale(subscript):
    codes = as_tensor(np.int8(X / [0.5, 0.25, 2] + [1, 2, 3]))
    quantized = codes.with_quant(Quant((0.5, 0.25, 2.0), (1, 2, 3), -1))
    assert tensorop.compare(quantized, X, slice=subscript, atol=0)


def test_inspect_lists_a_huge_file_without_reading_it(cli):
    spec = Spec(FLOAT32, (1 << 18, 1 << 18))
    with open("huge.safetensors", "wb") as file:
        file.truncate(file.write(safetensors.header({"w": spec}, {})) + spec.nbytes)
    result = cli("inspect huge.safetensors")
    assert "[262144, 262144]" in result.out and "--stats" in result.err
    assert "[0. 0.]" in cli("inspect huge.safetensors --slice -1,:2").out


def test_a_rule_that_would_accept_a_constant_is_inconclusive(cli):
    np.save("floats.npy", x := np.random.default_rng(0).uniform(-1, 1, 100).astype("f4"))
    np.save("codes.npy", np.zeros(100, np.int8))
    assert "INCONCLUSIVE" in cli("compare codes.npy floats.npy --quant actual=127", code=2).out
    np.save("offset.npy", 127 + x)
    np.save("codes.npy", np.ones(100, np.int8))
    cli("compare codes.npy offset.npy --quant actual=127", code=2)
    np.save("codes.npy", np.int8(np.rint(x * 7)))
    cli("compare codes.npy floats.npy --quant actual=1/7")


def test_a_correctly_rounded_copy_passes_near_zero_too():
    x = np.array([1.1e-6, 1], ml_dtypes.bfloat16)
    assert tensorop.compare(x, x.astype("f2")) and tensorop.compare(x.astype("f2"), x)
    assert not tensorop.compare(x, np.float16([1.3e-6, 1]))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8", "?"])
@pytest.mark.parametrize("options", [{}, {"ulp": 2}, {"atol": 2.0**60, "max_mismatch": 1}])
def test_small_tensors_get_the_same_reports_together_as_alone(dtype, options):
    rng, actual, expected = np.random.default_rng(1), {}, {}
    for n in range(150):
        x = (rng.normal(size=n % 5) * (2.0**58 if dtype == "i8" else 9)).astype(dtype)
        expected[str(n)], actual[str(n)] = x, x.copy()
        if x.size and dtype != "?":
            actual[str(n)].view(f"u{x.itemsize}")[-1] += rng.choice([0, 0, 1, 3, 99]).item()
        if x.size and n % 7 == 0:
            actual[str(n)][0] = np.nan if x.dtype.kind == "f" else 1
            x[0] = actual[str(n)][0] if n % 2 else x[0]
    tolerance = tensorop.checks.compare.tolerance.Tolerance.parse(options)
    for together in tensorop.compare(actual, expected, explain=False, **options).tensors:
        sides = as_tensor(actual[together.name]), as_tensor(expected[together.name])
        alone = compare_tensors(*sides, tolerance, name=together.name, explain=False)
        if alone.elements:
            doubt_valueless([alone])
        for key in ("status", "rule", "mismatches", "max_abs_error", "nonfinite", "notes"):
            assert tensor_json(together)[key] == tensor_json(alone)[key]
