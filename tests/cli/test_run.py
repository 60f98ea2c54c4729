"""tensorop run, the listings, and what the command line does around every command."""

import json
import os
import re
import resource
import signal
import stat
import subprocess
import sys
import time
import tracemalloc
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import tensorop
from tensorop import TensoropError
from tensorop.api import running
from tensorop.cli.main import COMMANDS
from tensorop.cli.options import parse_quants
from tensorop.ops import OPERATORS
from tensorop.tensors.files import load_tensor

ROOT = Path(__file__).parents[2]
TENSOROP = [sys.executable, "-m", "tensorop"]
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def files(cli):
    np.save("x.npy", X)
    np.save("codes.npy", np.array([[30, 40], [50, 60]], np.uint8))


def test_run_to_each_kind_of_output(cli, backend):
    for name in ("y.npy", "y.safetensors", "x.npy"):
        cli(f"run tile x.npy --multiples 2,1 --backend {backend} -o {name}")
    for result in (np.load("y.npy"), load_file("y.safetensors")["out"], np.load("x.npy")):
        np.testing.assert_array_equal(result, np.tile(X, (2, 1)), strict=True)


def test_standard_output_keeps_quantization(cli):
    assert cli("run min x.npy x.npy").raw == Path("x.npy").read_bytes()
    line = "run min codes.npy codes.npy --quant a=5/255,20 --quant b=2/255,10 --quant out=1/255,5"
    Path("y").write_bytes(cli(line).raw)
    y = load_tensor("y")
    assert y.data.tolist() == [[45, 65], [85, 105]] and y.quant.zero_point == (5,)
    assert cli("run tile y --multiples 1 --dry-run").out.endswith("zero point 5)\n")
    assert cli("run tile y --multiples 1 --dry-run --quant x=none").out == "uint8 [2, 2]\n"


def test_per_channel_scales_from_a_file(cli):
    save_file({"scales": np.float32([0.5, 2]), "zeros": np.int32([30, 0])}, "q.safetensors")
    cli("run dequantize codes.npy --quant x=q.safetensors:scales -o rows.npy")
    cli("run dequantize codes.npy --quant x=q.safetensors:scales,q.safetensors:zeros,1 -o cols.npy")
    assert np.load("rows.npy").tolist() == [[15, 20], [100, 120]]
    assert np.load("cols.npy").tolist() == [[0, 80], [10, 120]]


def test_an_input_from_a_sharded_checkpoint(cli):
    save_file({"w": X, "v": -X}, "shard.safetensors")
    shards = dict.fromkeys("wv", "shard.safetensors")
    Path("model.index.json").write_text(json.dumps({"weight_map": shards}))
    assert cli("run abs model.index.json:w").raw == Path("x.npy").read_bytes()
    cli("validate abs x.npy --actual model.index.json:w")
    assert "FILE:NAME" in cli("run abs model.index.json", code=2).err


def test_bfloat16_in_npy_is_read_with_a_note(cli):
    cli("run cast x.npy --to bf16 -o y.npy")
    result = cli("run cast y.npy --to f32")
    assert result.raw == Path("x.npy").read_bytes() and result.err.startswith("note: ")


def test_a_dry_run_checks_the_backend(cli):
    assert "numba" in cli("run tile x.npy --multiples 2 --dry-run --backend nuba", code=2).err


def test_dry_run_and_json(cli):
    result = cli("run tile x.npy --multiples 3,1,2 --out-shape 3,2,6 --dry-run --json -o y.npy")
    assert json.loads(result.out) == {
        "op": "tile",
        "params": {"multiples": [3, 1, 2]},
        "dtype": "float32",
        "shape": [3, 2, 6],
    }
    assert not os.path.exists("y.npy")


def test_flags_and_dumps_as_inputs(cli):
    Path("x.txt").write_text("1 2 3 4")
    cli("run reduce_sum x.txt --input-dtype S32 --input-shape x=2x2 --axes -1 --no-keepdims -o y")
    assert np.load("y").tolist() == [3, 7]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("rn", "did you mean 'run'"),
        ("run conv2", "did you mean 'conv2d'"),
        ("validate linear", "did you mean 'fully_connected'"),
        ("validate case x.npy", "validate cases"),
        ("run tile x.npy --multiple 2", "--multiples"),
        ("run tile x.npy", "multiples is required"),
        ("run min x.npy", "takes a, b"),
        ("run cast x.npy --to flaot16", "did you mean 'float16'"),
        ("run neg x.npy --backend numpa", "did you mean 'numba'"),
        ("run neg x.npy --out-dtype f16", "type is float32, not the declared float16"),
        ("run neg x.npy --out-shape 6", "shape is [2, 3], not the declared [6]"),
        ("run neg codes.npy --quant y=1", "unknown name 'y'"),
        ("run neg codes.npy --quant 1,2", "needs a name"),
        ("run neg codes.npy --quant x=-1", "must be positive"),
        ("run neg codes.npy --quant x=0,5,3", "an axis goes with"),
        ("run neg codes.npy --quant x=1 --quant x=2", "given twice"),
        ("run neg x.npy --json", "name a file with -o"),
        ("run neg x.npy -o y.hex", "tensorop export"),
        ("run neg x.npy -o model.index.json", "results are .npy or"),
        ("run neg x.npy -o model.safetensors:conv1.weight", "leave out the :NAME"),
        ("run neg x.npy -o ''", "is empty"),
        ("run neg x.npy -o nowhere/y.npy", "no folder nowhere"),
        ("run neg x.npy -o .", "directory"),
        ("run cast x.npy --to e4m3 -o y.npy", "write a .safetensors"),
        ("run tile x.npy --multiples 9999999,999999 -o y.npy", "its disk has"),
        ("run neg \x1b[2J.npy", "\\x1b[2J.npy: No such file"),
    ],
)
def test_refusals(cli, line, words):
    result = cli(line, code=2)
    assert words in result.err and not result.raw
    assert sorted(os.listdir()) == ["codes.npy", "x.npy"]


@settings(max_examples=300)
@given(st.text("xq=,/.-019e nN\0", max_size=10))
def test_any_quant_option_parses_or_gives_our_error(text):
    with suppress(TensoropError):
        assert all(
            q is None or min(q.scale) > 0 for q in parse_quants([f"x={text}"], ["x"]).values()
        )


def test_a_checkpoint_is_replaced_only_by_force(cli):
    save_file({"a": X, "b": X}, "model.safetensors")
    assert "--force" in cli("run neg x.npy -o model.safetensors", code=2).err
    assert set(load_file("model.safetensors")) == {"a", "b"}
    cli("run neg x.npy -o model.safetensors --force")
    assert set(load_file("model.safetensors")) == {"out"}


def test_so_is_one_that_cannot_be_read(cli):
    save_file({"a": X, "b": X}, "newer.safetensors", {"tensorop": '{"format": 3}'})
    with zipfile.ZipFile("model.ckpt", "w") as archive:
        archive.writestr("model/data.pkl", b".")
    for name in ("newer.safetensors", "model.ckpt"):
        assert "--force" in cli(f"run neg x.npy -o {name}", code=2).err
        cli(f"run neg x.npy -o {name} --force")
    Path("empty.npy").touch()
    cli("run neg x.npy -o empty.npy")


def test_outputs_respect_umask_modes_and_links(cli):
    os.chmod("x.npy", 0o600)
    os.symlink("x.npy", "link.npy")
    previous = os.umask(0o027)
    try:
        cli("run neg x.npy -o new.safetensors")
        cli("run neg x.npy -o link.npy")
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(os.stat(n).st_mode) for n in ("new.safetensors", "x.npy")] == [
        0o640,
        0o600,
    ]
    assert os.path.islink("link.npy") and np.array_equal(np.load("x.npy"), -X)


def test_elementwise_work_streams(cli, monkeypatch):
    monkeypatch.setattr(running, "_BLOCK", 5000)
    a = np.asfortranarray(np.arange(1, 700_001, dtype=">f8").reshape(7, 100, 1000))
    np.save("a.npy", a)
    np.save("b.npy", b := a[0, :, :1].astype("f8"))
    tracemalloc.start()
    cli("run div a.npy b.npy -o a.npy --backend reference")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(np.load("a.npy"), a / b) and peak < a.nbytes / 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [(KeyboardInterrupt, "interrupted"), (MemoryError, "not enough memory"), (EOFError, "a bug")],
)
def test_a_fault_is_exit_2_and_keeps_the_old_output(monkeypatch, capsysbinary, fault, words):
    def fail(*arguments):
        raise fault

    monkeypatch.setattr(running, "execute", fail)
    assert tensorop.cli.main.main(["run", "neg", "x.npy", "-o", "x.npy"]) == 2
    assert words in capsysbinary.readouterr().err.decode()
    assert np.array_equal(np.load("x.npy"), X) and len(os.listdir()) == 2


def test_a_failed_write_keeps_the_old_output():
    result = subprocess.run(
        [*TENSOROP, "run", "tile", "x.npy", "--multiples", "999", "-o", "x.npy"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
    )
    assert (result.returncode, result.stderr) == (2, b"error: x.npy: File too large\n")
    assert np.array_equal(np.load("x.npy"), X) and len(os.listdir()) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
def test_a_kill_keeps_the_old_output(signal_number):
    np.save("column.npy", np.ones((10_000, 1), np.float16))
    np.save("row.npy", np.ones(10_000, np.float16))
    line = "run pow column.npy row.npy --backend reference -o x.npy"
    heed_hangups = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # CI may run under nohup
    with subprocess.Popen([*TENSOROP, *line.split()], preexec_fn=heed_hangups) as process:
        while not list(Path().glob(".tensorop-*")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal_number)
    assert np.array_equal(np.load("x.npy"), X)
    assert signal_number == signal.SIGKILL or not list(Path().glob(".tensorop-*"))


@pytest.mark.parametrize(
    ("line", "code"), [("compare x.npy codes.npy", 1), ("ops", 0), ("run neg x.npy", 2)]
)
def test_a_closed_pipe_is_quiet_and_keeps_the_verdict(line, code):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*TENSOROP, *line.split()], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (code, b"")


def test_a_usage_error_that_nobody_reads_is_no_mismatch():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*TENSOROP, "--wrong"], stderr=writer).returncode == 2
    os.close(writer)


@pytest.mark.parametrize(
    ("line", "unwanted"),
    [
        ("--help", "numpy"),
        ("run conv2d --help", "numba"),
        ("run conv2d --help", "tensorop.ops.reference.attention"),
        ("compare x.npy x.npy", "tensorop.ops"),
        ("validate abs x.npy --actual x.npy", "tensorop.checks.compare.jumps"),
        ("validate softmax long.npy --backend reference", "numpy.ma"),
        ("run cast x.npy --to bf16 -o y.npy --backend reference", "llvmlite"),
    ],
)
def test_light_commands_import_nothing_heavy(line, unwanted):
    np.save("long.npy", np.resize(X, (50, 101)))  # enough to be sampled
    command = [sys.executable, "-X", "importtime", "-m", "tensorop", *line.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"\| +([\w.]+)", log))
    assert "typer" in imported
    assert not imported & {unwanted, "numba", "pyopencl", "ml_dtypes", "rich", "pydantic"}


def test_help_of_every_command_and_operator(cli):
    assert cli("--version").out == f"tensorop {tensorop.__version__}\n"
    for name in COMMANDS:
        assert f"Usage: tensorop {name}" in cli(f"{name} --help").out
    for name, op in OPERATORS.items():
        text = cli(f"run {name} --help").out
        assert "Types: " in text and "Tolerance: " in text
        assert all(f"--{parameter.replace('_', '-')}" in text for parameter in op.parameters)


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("va", "validate"),
        ("run til", "tile"),
        ("run tile --mu", "--multiples"),
        ("run cast --policy w", "wrap"),
    ],
)
def test_shell_completion(cli, monkeypatch, words, offered):
    monkeypatch.setenv("_TENSOROP_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"tensorop {words}")
    monkeypatch.setenv("COMP_CWORD", str(len(words.split())))
    assert cli("").out.split() == [offered]


def test_listings(cli):
    assert {op["name"] for op in json.loads(cli("ops --json").out)["operators"]} == set(OPERATORS)
    assert len(cli("ops").out.splitlines()) == len(OPERATORS) + 1
    backends = json.loads(cli("backends --json").out)["backends"]
    assert [entry["name"] for entry in backends] == ["reference", "numba", "opencl"]
    assert re.search(r"numba +ready", cli("backends").out)


def test_the_operators_page_is_current(cli):
    assert cli("ops --markdown").out == (ROOT / "docs/operators.md").read_text(), "run make docs"
