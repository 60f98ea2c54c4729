"""Kernels that a command line names: files, libraries and commands. And a user's own reference."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorop

SAMPLES = Path(__file__).parents[2] / "samples/kernels"
SUITE = 'op = "neg"\nproduct.x.shape = [[1], [2], [3], [4]]'


def built(source):
    Path("kernel.c").write_text(source)
    command = "cc -Wall -Werror -shared -fPIC kernel.c -o kernel.so -lm"
    subprocess.run(command.split(), check=True)


def with_body(cli, body):
    stub = cli("stub neg").out.replace("// Your kernel goes here.", body)
    built(
        stub.replace("    if (strcmp", "    float *in = x->data, *y = out->data;\n    if (strcmp")
    )


def test_the_stub_compiles_and_is_caught_writing_nothing(cli):
    built(cli("stub conv2d --quantized").out)
    report = cli("fuzz conv2d --quantized --kernel kernel.so:conv2d_kernel --json", code=1)
    assert json.loads(report.out)["smallest"]["findings"][0]["kind"] == "unwritten"
    assert "exists" in cli("stub neg -o kernel.c", code=2).err


def test_the_c_sample_passes(cli):
    built((SAMPLES / "rms_norm.c").read_text())
    assert "skipped" in cli("fuzz rms_norm --kernel kernel.so:rms_norm_kernel --cases 60").out
    assert "undefined symbol" in cli("fuzz rms_norm --kernel kernel.so:absent", code=2).err


def test_a_read_past_the_end_crashes_and_its_command_reruns_it(cli):
    with_body(
        cli, "for (int i = 0; i < x->size; i++) y[i] = -in[i], ((volatile float *)in)[i + 1];"
    )
    line = "fuzz neg --kernel kernel.so:neg_kernel --max-size 1 --rank 1 --json --junit report.xml"
    smallest = json.loads(cli(line, code=1).out)["smallest"]
    assert smallest["findings"][0]["kind"] == "crash" and smallest["layouts"] == {"x": "unaligned"}
    assert "<failure" in Path("report.xml").read_text()
    assert "crashed" in cli(smallest["rerun"].removeprefix("tensorop"), code=1).out


def test_a_suite_goes_on_after_a_crash_and_a_hang(cli):
    faults = "if (x->size == 2) __builtin_trap();\nfor (volatile int n = x->size; n == 3;) {}"
    with_body(cli, faults + "\nfor (int i = 0; i < x->size; i++) y[i] = -in[i];")
    Path("suite.toml").write_text(SUITE)
    line = "validate cases suite.toml --kernel kernel.so:neg_kernel --timeout 1 --json"
    cases = json.loads(cli(line, code=1).out)["cases"]
    assert [case["status"] for case in cases] == ["passed", "failed", "failed", "passed"]
    assert "crashed" in cases[1]["message"] and "did not finish" in cases[2]["message"]


def test_a_python_file_may_print_and_pooling_keeps_its_option(cli):
    Path("mine.py").write_text("def pool(x):\n    print('noise')\n    return x")
    assert json.loads(cli("fuzz max_pool2d --kernel mine.py:pool --kernel 1 --cases 5 --json").out)
    assert "no such file" in cli("fuzz neg --kernel absent.py:f", code=2).err


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("cp", 0, "3 passed"),
        ("test {x.dtype}{axis} = float32{axis} && cp {x.bin} {out.bin}", 0, "3 passed"),
        ("cp {x.hex} {out.hex}", 0, "3 passed"),
        ("true", 1, "no usable output"),
        ("echo oh dear; exit 3; :", 1, "code 3: oh dear"),
        ("kill -SEGV $$; :", 1, "crashed"),
        ("exit 77; :", 2, "3 skipped"),
        ("./absent", 2, "cannot be run"),
    ],
)
def test_commands(cli, command, code, words):
    result = cli("fuzz clip --cases 3 --exec", command, code=code)
    assert words in result.out + result.err


def test_a_command_gets_parameters_and_can_hang(cli):
    Path("suite.toml").write_text('op = "transpose"\nx.shape = [2, 3]\nperm = [0, 1]')
    cli("validate cases suite.toml --exec", "test {perm}/{x.shape} = 0,1/2,3 && cp")
    result = cli("validate cases suite.toml --timeout 0.1 --exec", "sleep 9; :", code=1)
    assert "did not finish" in result.out


REFERENCE = """
import numpy as np
def swiglu(x, w, beta=1.0):
    gate, up = np.split(x @ w, 2, axis=-1)
    return gate / (1 + np.exp(-beta * gate)) * up
def swapped(x, w):
    return swiglu(x, np.roll(w, w.shape[1] // 2, 1))
"""


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_your_own_reference_allows_rounding_and_no_more(cli, dtype):
    Path("ref.py").write_text(REFERENCE)
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(9, 512)).astype(dtype), rng.normal(0, 0.05, (512, 64)).astype(dtype)
    sums = np.cumsum(np.float32(x)[:, :, None] * np.float32(w), axis=1)[:, -1]  # sequential
    y = (sums[:, :32] / (1 + np.exp(-sums[:, :32])) * sums[:, 32:]).astype(dtype)
    wrong = y.copy()
    wrong[3, np.abs(y[3]).argmax()] *= 1.001 if dtype is np.float32 else 1.1
    for name, array in {"x": x, "w": w, "y": y, "wrong": wrong}.items():
        np.save(name, array)
    line = "validate ref.py:swiglu x.npy w.npy --actual"
    assert "measured" in cli(f"{line} y.npy").out
    assert "1 of 288" in cli(f"{line} wrong.npy", code=1).out
    cli(f"{line} y.npy --param beta=1.2", code=1)
    assert "raised" in cli("validate ref.py:swiglu w.npy w.npy --actual y.npy", code=2).err
    assert not tensorop.validate(lambda x: x * 2, x, actual=x)


def test_a_golden_never_runs_code_by_itself(cli):
    Path("own.py").write_text(REFERENCE)
    line = "fuzz own.py:swiglu --kernel own.py:swapped --json --shapes 'x=M,K w=K,2*N'"
    smallest = json.loads(cli(line, code=1).out)["smallest"]
    assert smallest["shapes"] == {"x": [1, 1], "w": [1, 2]}
    cli(smallest["rerun"].removeprefix("tensorop"), code=1)
    assert "unknown operator" in cli("validate cases", smallest["golden"], code=2).out


def test_torch_functions():
    torch = pytest.importorskip("torch")
    options = {
        "arrays": "torch",
        "dtype": "float32,bfloat16",
        "axis": -1,
        "cases": 40,
        "save": None,
    }
    assert tensorop.fuzz("softmax", lambda x, axis: torch.softmax(x, axis), **options)
    assert not tensorop.fuzz("softmax", lambda x: x.copy_(x.softmax(-1)), **options)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 8), torch.randn(4, 64)
    assert tensorop.validate(layer, x, actual=x @ layer.weight.T + layer.bias)
    assert not tensorop.validate(layer, x, actual=x @ layer.weight.T)


def test_a_ufunc_can_be_the_reference():
    x = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
    assert tensorop.validate(np.tanh, x, actual=np.tanh(x))
    assert not tensorop.validate(np.add, x, x, actual=x * np.float32(2.001))


def test_a_reference_that_is_random_or_overflows_excuses_no_bug():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 300, (16, 256)).astype(np.float16)
    with pytest.raises(tensorop.TensoropError, match="another result each time"):
        tensorop.validate(lambda x: x * (rng.random(x.shape) > 0.1), x, actual=x * np.float16(1.1))

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True))

    y = norm(np.float32(x)).astype(np.float16)
    assert tensorop.validate(norm, x, actual=y)
    y[3] = 0
    assert tensorop.validate(norm, x, actual=y).status == "inconclusive"
