"""Replaying ONNX models: blame, spans, the forms of dumps, bad models and the page."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from built import onnx_dump, onnx_model

import tensorop

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1, 8, 8, 8)).astype(np.float32)
WEIGHTS = {
    "w1": RNG.normal(0, 0.1, (8, 8, 3, 3)).astype(np.float32),
    "b1": RNG.normal(size=8).astype(np.float32),
    "w2": RNG.normal(0, 0.1, (8, 8, 3, 3)).astype(np.float32),
    "w3": RNG.normal(0, 0.03, (160, 512)).astype(np.float32),  # large enough to be mapped
}
NODES = [
    ("Conv", "x w1 b1", "/a/conv:0", {"pads": [1] * 4}),
    ("Relu", "/a/conv:0", "/a/relu", {}),
    ("Conv", "/a/relu w2", "/b/conv", {"auto_pad": "SAME_UPPER"}),
    ("Add", "/b/conv /a/relu", "/b/sum", {}),
    ("Flatten", "/b/sum", "flat", {}),
    ("Gemm", "flat w3", "logits", {"transB": 1}),
    ("Softmax", "logits", "y", {}),
]
MODEL = onnx_model(NODES, WEIGHTS, X)
RIGHT = onnx_dump(MODEL, X)
NO_BIAS = onnx_dump(MODEL, X, {"/a/conv:0": lambda y: y - WEIGHTS["b1"][:, None, None]})


@pytest.fixture(autouse=True)
def saved_model(cli):
    onnx.save(MODEL, "m.onnx")


def statuses(dump, **keywords):
    report = tensorop.replay("m.onnx", dump, explain=False, **keywords)
    return "".join(node.status[0] for node in report.nodes)


def test_a_bug_fails_its_node_and_no_other():
    assert statuses(RIGHT) == "p" * 7
    for index, (_, _, name, _) in enumerate(NODES):
        dump = onnx_dump(MODEL, X, {name: lambda y: y * 1.001})
        assert statuses(dump) == "p" * index + "f" + "p" * (6 - index)


def test_the_report_gives_the_cause_and_a_command_that_reproduces_it(cli):
    np.savez("dump.npz", **NO_BIAS)
    text = cli("replay m.onnx dump.npz --junit r.xml", code=1).out
    assert text.startswith("FAIL 7 nodes: 6 passed, 1 failed") and "bias" in text
    assert 'failures="1"' in Path("r.xml").read_text()
    result = json.loads(cli("replay m.onnx dump.npz --json", code=1).out)
    assert result["counts"] == {"passed": 6, "failed": 1, "inconclusive": 0, "unchecked": 0}
    first, second, *_ = result["nodes"]
    assert (first["op"], first["outputs"]) == ("Conv", ["/a/conv:0"]) and first["rerun"] in text
    assert first["findings"][0]["kind"] == "bias"
    assert second["own_error"] == 0 and second["accumulated_error"] > 0.1
    assert "bias" in cli(shlex.join(shlex.split(first["rerun"])[1:]), code=1).out


def test_spans_between_dumped_tensors():
    def kept(dump, *names):
        return {name: dump[name] for name in ("x", *names)}

    report = tensorop.replay("m.onnx", kept(RIGHT, "/b/sum", "y"))
    assert report and report.nodes[3].is_measured and "measured" in str(report)
    slightly = onnx_dump(MODEL, X, {"/b/conv": lambda y: y * 1.001})
    assert statuses(kept(slightly, "/b/sum", "y")) == "iiifppp"
    assert statuses(kept(slightly, "/b/sum", "y"), atol=0.1) == "p" * 7
    # The sum reads the first convolution's result past the dumped second one.
    assert statuses(kept(NO_BIAS, "/b/conv", "/b/sum")) == "iifiuuu"


def test_a_span_that_would_allow_anything_is_inconclusive():
    nodes = [("Exp", "x", "e", {}), ("Mul", "e big", "angle", {}), ("Sin", "angle", "y", {})]
    onnx.save(model := onnx_model(nodes, {"big": np.float32(1e9)}, X), "m.onnx")
    assert statuses({"x": X, "y": onnx_dump(model, X)["y"]}) == "iii"


def test_what_is_not_checked_does_not_pass(cli):
    model = onnx_model([*NODES[:1], ("Mystery", *NODES[1][1:]), *NODES[2:]], WEIGHTS, X)
    onnx.save(model, "m.onnx")
    np.savez("dump.npz", **RIGHT)
    assert statuses(RIGHT) == "puppppp"
    assert "tensorop has no Mystery" in cli("replay m.onnx dump.npz", code=2).out
    cli("replay m.onnx dump.npz --allow-unchecked")
    assert statuses({name: x for name, x in RIGHT.items() if name != "/a/relu"}) == "puuuppp"
    assert "--rename" in cli("replay m.onnx dump.npz --rename ^=other", code=2).err


def test_a_dump_without_a_number_proves_nothing():
    assert statuses({name: x * np.nan for name, x in RIGHT.items()}) == "iiiiiii"
    assert statuses({name: x[:0] for name, x in RIGHT.items()}) == "iiiiiii"


def test_a_truncated_tensor_is_not_allowed_as_unchecked(cli):
    os.mkdir("dump")
    for name in ("x", "/a/conv:0", "y"):
        RIGHT[name].tofile(f"dump/{name.replace('/', '_')}.bin")
    cli("replay m.onnx dump --allow-unchecked")
    os.truncate("dump/y.bin", 40)
    assert "holds 40 bytes" in cli("replay m.onnx dump --allow-unchecked", code=2).out


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_operators_of_exported_transformers(dtype):
    nodes = [
        ("Einsum", "x x", "scores", {"equation": "bihd,bjhd->bihj"}),
        ("Trilu", "scores", "causal", {"upper": 0}),
        ("IsNaN", "causal", "lost", {}),
        ("Where", "lost x causal", "kept", {}),
        ("ReduceL2", "kept", "y", {}),
    ]
    x = X.astype(dtype)
    onnx.save(model := onnx_model(nodes, {}, x), "m.onnx")
    assert statuses(onnx_dump(model, x)) == "ppppp"
    assert statuses(onnx_dump(model, x, {"scores": lambda y: y.swapaxes(1, 2)})) == "fpppp"
    assert statuses(onnx_dump(model, x, {"lost": np.logical_not})) == "ppfpp"
    assert statuses(onnx_dump(model, x, {"y": lambda y: y * 1.02})) == "ppppf"


def test_nodes_may_be_stored_in_any_order_but_not_in_a_cycle(cli):
    onnx.save(onnx_model([*NODES[3:], *NODES[2::-1]], WEIGHTS, X), "m.onnx")
    assert statuses(NO_BIAS) == "fpppppp"
    onnx.save(onnx_model([("Relu", "b", "a", {}), ("Relu", "a", "b", {})], {}, X), "m.onnx")
    with pytest.raises(tensorop.TensoropError, match="before anything writes it"):
        statuses(RIGHT)


def test_a_float16_dump_is_held_to_the_float32_model_unless_a_tolerance_is_given():
    dump = {name: y.astype(np.float16) for name, y in RIGHT.items()}
    assert statuses(dump) == "fpffpff"
    report = tensorop.replay("m.onnx", dump, atol=0.01)
    assert report and "looser than the operator's own in 7 nodes" in str(report)


def test_a_dump_may_leave_out_a_batch_of_one():
    assert statuses({name: y[0] for name, y in RIGHT.items()}) == "p" * 7


@pytest.mark.parametrize("x", [X[0, 0], X * np.float64(1.1)])
def test_an_input_that_the_model_does_not_take(cli, x):
    np.save("x.npy", x)
    np.savez("dump.npz", **RIGHT)
    for command in ("replay m.onnx dump.npz", "golden m.onnx -o layers"):
        assert "x is float32 [any, 8, 8, 8]" in cli(f"{command} --input x.npy", code=2).err


def test_a_shape_vouches_for_no_values():
    model = onnx_model([*NODES[:2], ("Shape", "/a/relu", "shape", {})], WEIGHTS, X)
    onnx.save(model, "m.onnx")
    assert statuses({"x": X, "shape": np.array(X.shape)}) == "uup"


def test_raw_files_that_are_channels_last(cli):
    for dump, code in ((RIGHT, 0), (NO_BIAS, 1)):
        os.makedirs("dump", exist_ok=True)
        for name, x in dump.items():
            x = np.moveaxis(x, 1, 3) if x.ndim == 4 else x
            x.tofile(f"dump/{re.sub('[/:]', '_', name)}.raw")
        assert "5 channels last" in cli("replay m.onnx dump", code=code).out
    os.remove("dump/x.raw")
    X.tofile("x.bin")
    assert "give it with --input" in cli("replay m.onnx dump", code=2).out
    assert "6 passed, 1 failed" in cli("replay m.onnx dump --input x=x.bin", code=1).out
    # One tensor in another layout than the rest is a bug.
    assert statuses(onnx_dump(MODEL, X, {"/a/relu": lambda y: np.moveaxis(y, 1, 3)})) == "pfppppp"


def test_sixteen_bit_tensors_that_were_wider_in_the_run():
    nodes = [("Mul" if n % 2 else "Add", f"{n or 'x'} x", str(n + 1), {}) for n in range(12)]
    x = RNG.uniform(0.5, 1, (4, 64)).astype(np.float16)
    wide = onnx_dump(onnx_model(nodes, {}, x.astype(np.float32)), x.astype(np.float32))
    onnx.save(model := onnx_model(nodes, {}, x), "m.onnx")
    report = tensorop.replay("m.onnx", {name: y.astype(np.float16) for name, y in wide.items()})
    assert report and report.unrounded > 5 and "wider inputs" in str(report)
    # Where the others read what was dumped, one step of error is a bug.
    dump = onnx_dump(model, x, {"4": lambda y: np.nextafter(y, np.float16(9))})
    assert statuses(dump) == "pppfpppppppp"


def test_wider_inputs_excuse_only_what_their_rounding_can_cause():
    x = np.random.default_rng(1).normal(size=(16, 64)).astype(np.float16)
    x[0, 0] = 1e-4  # whose square is dumped as zero, though the root of that is not
    nodes = [
        ("Mul", "x x", "square", {}),
        ("Sqrt", "square", "size", {}),
        ("Sub", "square size", "gap", {}),
        ("Add", "gap bias", "sum", {}),
        ("Transpose", "sum", "moved", {}),
        ("Cast", "moved", "y", {"to": onnx.TensorProto.FLOAT}),
    ]
    bias = np.full(64, 3e-4, np.float16)  # under a step of the usual element
    onnx.save(onnx_model(nodes, {"bias": bias}, x), "m.onnx")
    wide = onnx_model(nodes, {"bias": np.float32(bias)}, np.float32(x))

    def dump(**bugs):
        run = onnx_dump(wide, np.float32(x), bugs)
        return {name: y if name == "y" else np.float16(y) for name, y in run.items()}

    assert statuses(dump()) == "pppppp"
    assert statuses(dump(sum=lambda y: y - bias)) == "pppfpp"
    assert statuses(dump(moved=lambda y: y * 1.001)) == "ppppfp"
    assert statuses(dump(y=lambda y: y + 1e-4)) == "pppppf"


def test_a_product_that_reads_wider_inputs_may_not_be_cut_to_bfloat16():
    x, w = (np.random.default_rng(n).normal(size=(64, 64)).astype(np.float16) for n in (1, 2))
    x, w = x + np.float16(8), w - w.mean(axis=0)  # so that a step of an input is several of y
    nodes = [("Mul", "x x", "square", {}), ("MatMul", "square w", "y", {})]
    onnx.save(onnx_model(nodes, {"w": w}, x), "m.onnx")
    square = np.float32(x) ** 2
    dump = {"x": x, "square": np.float16(square), "y": np.float16(square @ np.float32(w))}
    assert statuses(dump) == "pp"
    assert statuses(dump | {"y": dump["y"].astype(ml_dtypes.bfloat16).astype(np.float16)}) == "pf"


def wide_dump(nodes, weights, x, **bugs):
    """Of a 16-bit model that is run in float32, as onnxruntime runs it."""
    onnx.save(onnx_model(nodes, weights, x), "m.onnx")
    wide = onnx_model(nodes, {name: np.float32(w) for name, w in weights.items()}, np.float32(x))
    dump = onnx_dump(wide, np.float32(x), bugs)
    return {name: y.astype(x.dtype) if y.dtype == np.float32 else y for name, y in dump.items()}


def test_wider_inputs_are_recomputed_so_that_two_steps_fail():
    x, w = (np.random.default_rng(n).normal(size=(64, 64)).astype(np.float16) for n in (1, 2))
    nodes = [
        ("Mul", "x x", "square", {}),
        ("MatMul", "square w", "product", {}),
        ("Softmax", "product", "shares", {}),
        ("Mul", "square x", "cube", {}),
        ("ReduceMean", "cube", "mean", {}),
    ]
    weights = {"w": w / np.float16(4)}
    assert statuses(wide_dump(nodes, weights, x)) == "ppppp"
    for name, expected in (("product", "pfppp"), ("shares", "ppfpp"), ("mean", "ppppf")):
        assert statuses(wide_dump(nodes, weights, x, **{name: lambda y: y * 1.0015})) == expected
    # The digits of a wrong tensor cannot be recomputed, and the nodes that read them say so.
    report = tensorop.replay("m.onnx", wide_dump(nodes, weights, x, product=lambda y: y * 1.1))
    assert ["a few steps" in node.reason for node in report.nodes[:3]] == [False, False, True]


def test_a_wider_input_may_be_dumped_as_whole_numbers():
    x = np.random.default_rng(1).uniform(40, 200, (4, 64)).astype(np.float16)
    nodes = [("Mul", "x x", "square", {}), ("Div", "square x", "y", {})]
    assert statuses(wide_dump(nodes, {}, x)) == "pp"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_comparison_may_turn_on_the_digits_that_the_dump_lacks(dtype):
    x = np.random.default_rng(1).normal(size=(8, 64)).astype(dtype)
    nodes = [
        ("Mul", "x x", "square", {}),
        ("Concat", "square nothing", "joined", {"axis": 1}),
        ("Mul", "nothing nothing", "empty", {}),
        ("Mul", "joined x", "cube", {}),
        ("Greater", "square rounded", "y", {}),
    ]
    weights = {"rounded": x * x, "nothing": np.zeros((8, 0), dtype)}
    assert statuses(wide_dump(nodes, weights, x)) == "ppppp"
    assert statuses(wide_dump(nodes, weights, x, y=np.logical_not)) == "ppppf"


def test_a_span_that_rounds_to_bfloat16_does_not_pass():
    x, *factors = np.random.default_rng(1).uniform(0.5, 2, (25, 16, 64)).astype(np.float16)
    weights = {f"w{n}": w for n, w in enumerate(factors)}
    nodes = [("Div" if n % 2 else "Mul", f"{n or 'x'} w{n}", str(n + 1), {}) for n in range(24)]

    def ends(dump):
        return statuses({name: dump[name] for name in ("x", "6", "12", "18", "24")})[5::6]

    def cut(dtype, count):
        def bug(y):
            y[:, :count] = y[:, :count].astype(dtype)
            return y

        return wide_dump(nodes, weights, x, **{"9": bug})

    assert ends(wide_dump(nodes, weights, x)) == ends(cut(np.float16, 64)) == "pppp"
    assert ends(onnx_dump(onnx.load("m.onnx"), x)) == "pppp"  # which rounds every tensor
    assert ends(cut(ml_dtypes.bfloat16, 64)) == "pfpp"
    # No more than rounding every tensor would cause, but the other spans show that none was.
    assert ends(cut(ml_dtypes.bfloat16, 20)) == "pipp"


def test_a_masked_score_may_overflow_only_once_it_is_rounded():
    x = np.float16([[-5.332, -1.1, -7.1, 0.3]])  # three times the first is -16 in float16
    nodes = [("Mul", "x three", "scores", {}), ("Add", "scores mask", "y", {})]
    constants = {"three": np.float16(3), "mask": np.float16([-65504] * 3 + [0])}
    onnx.save(onnx_model(nodes, constants, x), "m.onnx")
    dump = {"x": x, "scores": x * np.float16(3)}
    for y, expected in (
        ([-65504, -65504, -np.inf], "pp"),
        ([-65504, -np.inf, -np.inf], "pf"),
        ([-65504, -65504, -65504], "pf"),
    ):
        last = np.nextafter(dump["scores"][0, 3], np.float16(9))
        assert statuses(dump | {"y": np.float16([[*y, last]])}) == expected


def test_fused_quantized_layers():
    constants = {"s": np.float32(0.03), "z": np.int8(2), "ws": np.float32(0.002)}
    constants["w"] = RNG.integers(-99, 99, (8, 8, 3, 3), np.int8)
    nodes = [
        ("QuantizeLinear", "x s z", "q", {}),
        ("DequantizeLinear", "q s z", "real", {}),
        ("DequantizeLinear", "w ws", "weights", {}),
        ("Conv", "real weights", "sums", {}),
        ("QuantizeLinear", "sums s z", "y", {}),
    ]
    onnx.save(model := onnx_model(nodes, constants, X), "m.onnx")
    for bugs, expected in (({}, "ppppp"), ({"sums": lambda y: y - 0.015}, "piiif")):
        dump = onnx_dump(model, X, bugs)
        assert statuses({name: dump[name] for name in ("x", "q", "y")}) == expected


def test_codes_are_plain_integers_to_other_nodes():
    nodes = [("QuantizeLinear", "x s z", "q", {}), ("Add", "q q", "y", {})]
    onnx.save(model := onnx_model(nodes, {"s": np.float32(0.2), "z": np.int8(9)}, X), "m.onnx")
    assert statuses(onnx_dump(model, X)) == "pp"


def test_external_data_stays_inside_the_folder(cli):
    np.savez("dump.npz", **RIGHT)
    os.mkdir("model")
    onnx.save(onnx.load("m.onnx"), "model/m.onnx", save_as_external_data=True, location="data")
    cli("replay model/m.onnx dump.npz")
    shutil.move("model/data", "data")
    assert "not beside it" in cli("replay model/m.onnx dump.npz", code=2).err
    os.symlink("../data", "model/data")
    assert "outside its folder" in cli("replay model/m.onnx dump.npz", code=2).err
    model = onnx.load("model/m.onnx", load_external_data=False)
    for location in ("../data", os.path.abspath("data")):
        model.graph.initializer[0].external_data[0].value = location
        Path("model/m.onnx").write_bytes(model.SerializeToString())
        assert "outside its folder" in cli("replay model/m.onnx dump.npz", code=2).err


def test_damaged_and_absurd_models(cli):
    np.savez("dump.npz", **RIGHT)
    content = MODEL.SerializeToString()
    loop = onnx_model([("Relu", "y", "flat", {}), ("Relu", "flat", "y", {})], {}, X)
    huge = onnx_model([("ConstantOfShape", "n", "y", {})], {"n": np.array([1 << 40])}, X)
    bad = [b"", b"\xff" * 99, content[:5000], loop.SerializeToString(), huge.SerializeToString()]
    for each in bad:
        Path("m.onnx").write_bytes(each)
        cli("replay m.onnx dump.npz", code=2)


# It runs after the page's own script, and writes what a reader would see into the title.
PROBE = """<script nonce="sort">
const seen = selector => [...document.querySelectorAll(selector)].filter(e => e.checkVisibility());
const rows = () => seen("#tensors tbody tr").length;
const facts = [seen("#chart .guilty").length, seen("section")[0].id, rows()];
seen("#chart .guilty")[1].dispatchEvent(new MouseEvent("click", {bubbles: true}));
const type = (input, change) =>
  Object.assign(input, change).dispatchEvent(new Event("input", {bubbles: true}));
type(filter, {value: "CONV"});
facts.push(rows());
type(problems, {checked: true});
facts.push(rows());
setTimeout(() => document.title = [...facts, ...seen("section").map(e => e.id)].join(" "), 50);
</script>"""


def page_of_two_bugs(cli):
    model = onnx.load("m.onnx")
    model.graph.node[0].name = "<script>alert(1)</script>"
    onnx.save(model, "m.onnx")
    np.savez("dump.npz", **onnx_dump(MODEL, X, dict.fromkeys(("/a/conv:0", "logits"), np.negative)))
    cli("replay m.onnx dump.npz --html r.html", code=1)
    return Path("r.html").read_text()


def test_the_page_links_the_guilty_and_keeps_names_as_text(cli):
    page = page_of_two_bugs(cli)
    assert page.count("<script") == 1 and "axis 3<span>7</span>" in page
    assert (
        re.findall(r'class="guilty" href="#(\w+)"', page)
        == re.findall(r'<section id="(\w+)"', page)
        == ["t0", "t5"]
    )


@pytest.mark.nightly
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(cli):
    Path("r.html").write_text(page_of_two_bugs(cli).replace("</body>", f"{PROBE}</body>"))
    options = [
        "--headless",
        "--no-sandbox",
        "--user-data-dir=profile",
        "--virtual-time-budget=2000",
    ]
    options += ["--disable-background-networking", "--disable-component-update"]
    command = ["chromium", *options, "--dump-dom", Path("r.html").resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>2 t0 7 2 1 t5</title>" in shown
