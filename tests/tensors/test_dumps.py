"""compare, inspect and validate as commands: whole dumps, and every form of report."""

import json
import os
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorop.cli.main import main

LAYERS = {
    name: np.random.default_rng(n).normal(size=(4, 50)).astype(np.float32)
    for n, name in enumerate(["l10", "l2", "l1"])
}
NASTY = '</td><script>alert(1)</script>\x1b[2J\n\0"&$rows'


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder and gives its exit code and all its output."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        code = main(line.split())
        return code, "".join(capsys.readouterr())

    return run


def names(command, line):
    tensors = json.loads(command(f"{line} --json")[1].splitlines()[0])["tensors"]
    return [tensor["name"] for tensor in tensors]


def save_folder(path, tensors):
    for name, x in tensors.items():
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"{path}/{name}.npy", x)
    Path(path, "README.txt").write_text("Layers of a model.\n")
    Path(path, "._l1.npy").write_bytes(b"\0\5\x16\7")


def save_shards(path, tensors):
    os.mkdir(path)
    shards = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: x for n, x in tensors.items() if shards[n] == shard}, f"{path}/{shard}")
    Path(path, "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def save_every_form(prefix, tensors):
    np.savez(f"{prefix}.npz", **tensors)
    save_file(tensors, f"{prefix}.safetensors")
    save_folder(f"{prefix}-folder", tensors)
    save_shards(f"{prefix}-shards", tensors)
    os.mkdir(f"{prefix}-model")
    save_file(tensors, f"{prefix}-model/model.safetensors")
    ends = (".npz", ".safetensors", "-folder", "-shards/", "-model")
    return [prefix + end for end in (*ends, "-shards/model.safetensors.index.json")]


def test_dumps_pair_by_name_in_any_mix(command):
    good, bad = save_every_form("a", LAYERS), save_every_form("b", LAYERS | {"l2": LAYERS["l1"]})
    for expected in good:
        for actual in good:
            code, text = command(f"compare {actual} {expected}")
            assert code == 0 and text.startswith("PASS 3 tensors")
            assert text.count("\n") == 1 + text.count("note: both sides are")
        for actual in bad:
            report = json.loads(command(f"compare {actual} {expected} --json")[1])
            assert [tensor["passed"] for tensor in report["tensors"]] == [True, False, True]


def test_a_tensor_missing_on_either_side_fails(command):
    save_file(LAYERS, "all.safetensors")
    save_folder("some", {"l1": LAYERS["l1"], "l2": LAYERS["l2"]})
    for line, side in (("some all.safetensors", "actual"), ("all.safetensors some", "expected")):
        code, text = command(f"compare {line}")
        assert code == 1 and re.search(f"l10 .* missing from {side}", text)
        assert command(f"compare {line} --ignore l1?")[0] == 0


def test_lone_tensors_pair_whatever_their_names(command):
    save_file({"logits": LAYERS["l1"]}, "one.safetensors")
    save_shards("shards", LAYERS)
    assert command("compare one.safetensors shards:l1")[0] == 0
    assert command("compare one.safetensors shards:l2")[0] == 1
    assert "did you mean 'l10'" in command("compare one.safetensors shards:l100")[1]


def test_files_of_one_layout_in_other_cases_do_not_pair(command):
    for folder, case in (("a", "first"), ("b", "second")):
        os.mkdir(folder)
        save_file(LAYERS, f"{folder}/{case}.safetensors")
    assert command("compare a b")[0] == 1


def test_choosing_renaming_and_ordering(command):
    np.savez("a.npz", **{f"module.{name}": x for name, x in LAYERS.items()})
    np.savez("e.npz", **LAYERS)
    line = r"compare a.npz e.npz --rename ^module\.="
    assert command("compare a.npz e.npz")[0] == 1 and command(line)[0] == 0
    assert names(command, line) == ["l10", "l2", "l1"]  # as they were saved
    save_file(LAYERS, "e.safetensors")
    assert names(command, "compare e.safetensors e.safetensors") == ["l1", "l2", "l10"]
    assert names(command, f"{line} --only l1*") == ["l10", "l1"]
    assert names(command, f"{line} --order l2,l1?") == ["l2", "l10", "l1"]
    Path("order.txt").write_bytes(b"\xef\xbb\xbfl10\r\n\r\nl2\r\n")
    assert names(command, f"{line} --order order.txt") == ["l10", "l2", "l1"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--only l1 --only l3", "unknown tensor 'l3'"),
        ("--ignore *", "no tensors to compare"),
        ("--rename [0-9]=", "renamed alike"),
        ("--rename (=x", "rename '(=x'"),
        ("--rename l", "REGEX=REPLACEMENT"),
        ("--order missing.txt", "names no tensor"),
        ("--atol -1", "atol"),
        ("--html e.npz", "will not replace"),
        ("--junit nowhere/r.xml", "no folder"),
    ],
)
def test_options_that_would_check_too_little_or_lose_a_file_are_refused(command, options, words):
    np.savez("e.npz", **LAYERS)
    code, text = command(f"compare e.npz e.npz {options}")
    assert code == 2 and words in text


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ('{"weight_map": {"l1": "../e.safetensors"}}', "outside"),
        ('{"weight_map": {"l1": "sub/../../e.safetensors"}}', "outside"),
        ('{"weight_map": {"l1": "/e.safetensors"}}', "outside"),
        ('{"weight_map": {"l1": "gone.safetensors"}}', "gone.safetensors"),
        ('{"weight_map": {"l1": 3}}', "no index"),
        ('{"weight_map": {}}', "no tensors"),
        ("[1, 2", "no index"),
    ],
)
def test_bad_indexes_are_refused(command, index, words):
    save_file(LAYERS, "e.safetensors")
    os.mkdir("m")
    Path("m/model.safetensors.index.json").write_text(index)
    code, text = command("compare m m")
    assert code == 2 and words in text


def test_folders_nest_follow_links_and_lose_nothing(command):
    save_folder("a", {"block/l1": LAYERS["l1"]})
    os.rename("a/block/l1.npy", "a/block/l1")
    os.symlink("..", "a/block/loop")
    save_folder("e", {"block/l1": LAYERS["l1"], "l2": LAYERS["l2"], "l10": LAYERS["l10"]})
    LAYERS["l2"].tofile("a/l2.bin")
    np.savetxt("a/l10.TXT", LAYERS["l10"], "%.9g")
    assert command("compare a e")[0] == command("compare e a")[0] == 0
    assert names(command, "compare a e") == ["block/l1", "l2", "l10"]
    os.symlink("gone.npy", "a/l3.npy")
    assert command("compare a e")[0] == 2
    os.remove("a/l3.npy")
    np.save("a/l2.npy", LAYERS["l2"])
    assert "two files" in command("compare a e")[1]


def test_the_layer_where_the_error_jumps_is_marked(command):
    rng, errors = np.random.default_rng(5), {"l1": 0.003, "l2": 0.2, "l10": 0.2}
    np.savez(
        "a.npz", **{n: LAYERS[n] + errors[n] * rng.normal(size=LAYERS[n].shape) for n in errors}
    )
    np.savez("e.npz", **{name: LAYERS[name] for name in errors})
    for options in ("", "--atol 0.05"):
        code, text = command(f"compare a.npz e.npz {options}")
        rows = text.splitlines()[1:4]
        assert code == 1 and [row.split()[1] for row in rows] == ["l1", "l2", "l10"]
        assert ["jumps" in row for row in rows] == [False, True, False]
        assert "probably inherited" in rows[2]


def test_details_follow_for_the_first_failures_and_a_late_jump(command):
    x = LAYERS["l1"]
    np.savez("a.npz", **{f"l{n}": x * (1.001 if n < 39 else 2) for n in range(40)})
    np.savez("e.npz", **{f"l{n}": x for n in range(40)})
    text = command("compare a.npz e.npz --all")[1]
    assert re.findall(r"^FAIL (l\d+):", text, re.MULTILINE) == ["l39", "l0", "l1", "l2", "l39"]
    assert "actual = 2 * expected" in text


def test_types_and_quantization_can_be_given(command):
    real = np.float32([1, -2])
    np.save("real.npy", real)
    np.save("bits.npy", real.astype(ml_dtypes.bfloat16).view(np.uint16))
    np.save("void.npy", real.astype(ml_dtypes.bfloat16))
    np.save("codes.npy", np.uint8([12, 6]))
    real.astype(np.float16).tofile("half.bin")
    assert command("compare bits.npy real.npy")[0] == 1
    assert command("compare bits.npy real.npy --dtype actual=bf16")[0] == 0
    assert "actual is bfloat16" in command("compare void.npy real.npy")[1]
    assert command("compare half.bin real.npy --dtype f16")[0] == 0
    assert command("compare codes.npy real.npy --quant actual=0.5,10")[0] == 0


def test_memory_order_and_byte_order_are_no_mismatch(command):
    x = np.int32([[1, 2], [3, 4]])
    np.save("fortran.npy", x.T)
    np.save("big.npy", np.array([[1, 3], [2, 4]], ">i4"))
    assert command("compare fortran.npy big.npy")[0] == 0


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_every_report(command):
    x = LAYERS["l1"]
    save_file({NASTY: np.where(x > 2, np.nan, 2 * x), "ok": x}, "a.safetensors")
    save_file({NASTY: x, "ok": x, "gone": x}, "e.safetensors")
    code, text = command("compare a.safetensors e.safetensors --junit r.xml --html r.html")
    shown = r'</td><script>alert(1)</script>\x1b[2J\n\x00"&$rows'
    assert code == 1 and shown in text and "\x1b" not in text
    assert shown in command("inspect a.safetensors")[1]
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert [(case.get("name"), len(case)) for case in suite] == [(shown, 1), ("gone", 1), ("ok", 0)]
    page = Page(Path("r.html").read_text("utf-8"))
    assert shown in page.text and page.tags.count("script") == 1 and "img" in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_colour_is_for_terminals(command, monkeypatch):
    np.save("x.npy", LAYERS["l1"])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[1;32mPASS" in command("compare x.npy x.npy")[1]


def test_validate_has_three_exit_codes(command):
    np.save("x.npy", np.float32([[1e8, 1, -1e8]]))
    np.save("w.npy", np.ones((3, 1), np.float32))
    for value, code, status in ((1, 0, "passed"), (0, 2, "inconclusive"), (99, 1, "failed")):
        Path("y.txt").write_text(f"{value}\n")
        found, text = command("validate matmul x.npy w.npy --actual y.txt --json --junit r.xml")
        report = json.loads(text)
        assert (found, report["passed"], report["tensors"][0]["status"]) == (code, not code, status)
        assert ElementTree.parse("r.xml").getroot().get("errors") == str(int(code == 2))
    assert command("validate min x.npy x.npy")[0] == 0
    assert command("validate min x.npy x.npy --actual x.npy --backend numba")[0] == 2


def test_inspect_summarises_and_slices(command):
    np.savez(
        "d.npz",
        f=np.float32([[np.nan, -np.inf, 0], [-0.0, 1.5, 4.5]]),
        i=np.int64([2**63 - 1, 2**63 - 2]),
        empty=np.zeros((0, 2), bool),
    )
    f, i, empty = json.loads(command("inspect d.npz --json")[1])["tensors"]
    assert [f[k] for k in ("min", "max", "mean", "nans", "infinities", "zeros")] == [
        0,
        4.5,
        1.5,
        1,
        1,
        2,
    ]
    assert (i["min"], i["mean"], empty["min"]) == (2**63 - 2, 2.0**63, None)
    assert command("inspect d.npz:f --slice 1,1:")[1].endswith("[1.5 4.5]\n")
    for line in (
        "d.npz --slice 0",
        "d.npz:f --slice 2",
        "d.npz:f --slice ::0",
        "d.npz:f --slice x",
    ):
        code, text = command(f"inspect {line}")
        assert code == 2 and "slice" in text


def test_inspect_shows_a_goldens_case(command):
    code, text = command(
        f"inspect {os.path.relpath(Path(__file__).parents[1])}/vectors/conv2d-qu8-01.safetensors"
    )
    assert code == 0 and re.search(r"op +conv2d\n.*stride=", text) and "zero point" in text
