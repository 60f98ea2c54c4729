"""Ports without a graph: rules by row, jumps, order, and capture."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensorop
from tensorop import TensoropError


def run(dtype, seed=0, wrong=None, layers=30):
    """A residual stack with exact embeddings, and a first token 140 times the others."""
    rng, noise = np.random.default_rng(0), np.random.default_rng(seed)
    x = rng.normal(size=(16, 64)).astype(ml_dtypes.bfloat16).astype(float)
    x[0] *= 128
    states = {"embed": x.astype(dtype)}
    for layer in range(layers):
        update = 0.3 * np.tanh(x @ rng.normal(size=(64, 64)) / 8)
        x = x + update * (0.5 if layer == wrong else 1)
        x = (x * (1 + (0.003 if seed else 0) * noise.normal(size=x.shape))).astype(dtype)
        states[f"layers.{layer}"], x = x, x.astype(float)
    return states


EXPECTED, BASELINE = run(np.float32), run(ml_dtypes.bfloat16, 1)


def jumps(report):
    return [tensor.name for tensor in report.tensors if tensor.jump]


@pytest.mark.parametrize("wrong", [None, 0, 11, 29])
def test_a_bug_is_placed_though_one_token_dwarfs_the_others(wrong):
    port, placed = run(ml_dtypes.bfloat16, 2, wrong), [] if wrong is None else [f"layers.{wrong}"]
    plain = tensorop.compare(port, EXPECTED, explain=False)
    assert not plain and jumps(plain) == placed
    assert str(plain).startswith("FAIL") and len(str(plain).splitlines()) <= 24
    measured = tensorop.compare(port, EXPECTED, baseline=BASELINE, explain=False)
    assert jumps(measured) == placed and measured.passed == (wrong is None)


def test_a_bug_does_not_hide_in_error_that_the_baseline_shares():
    def quantized(seed, wrong=None):
        shared, own = np.random.default_rng(1), np.random.default_rng(seed)
        error, states = 0, {}
        for layer in range(30):
            sizes = 0.01, 0.01 if layer == wrong else 0.002
            error += sizes[0] * shared.normal(size=(16, 64)) + sizes[1] * own.normal(size=(16, 64))
            states[f"layers.{layer}"] = np.float32(EXPECTED[f"layers.{layer}"] + error)
        return states

    options = {"baseline": quantized(2), "only": "layers.*", "explain": False}
    assert tensorop.compare(quantized(3), EXPECTED, **options)
    assert jumps(tensorop.compare(quantized(3, 20), EXPECTED, **options)) == ["layers.20"]


def test_a_baseline_excuses_no_single_element_and_must_be_sound():
    port, expected, baseline = (
        dump["layers.9"].copy() for dump in (run(ml_dtypes.bfloat16, 2), EXPECTED, BASELINE)
    )
    assert tensorop.compare(port, expected, baseline=baseline)
    assert tensorop.compare(port, expected, baseline=0 * baseline).exit_code == 2
    assert tensorop.compare(port, expected, baseline=baseline[:3]).exit_code == 2
    for value in (port[5, 7] + 1, np.nan):
        port[5, 7] = value
        [tensor] = tensorop.compare(port, expected, baseline=baseline).tensors
        assert tensor.status == "failed" and (5, 7) in [e.at for e in tensor.statistics.first]
    fewer = {name: x for name, x in BASELINE.items() if name != "layers.3"}
    assert tensorop.compare(BASELINE, EXPECTED, baseline=fewer).counts["inconclusive"] == 1


def test_rel_l2_holds_for_each_row():
    expected = EXPECTED["layers.3"]
    actual = expected.copy()
    actual[4] *= 1.05
    assert tensorop.compare(actual, expected, rel_l2=0.051)
    assert not tensorop.compare(actual, expected, rel_l2=0.049)
    with pytest.raises(TensoropError, match="take the place"):
        tensorop.compare(actual, expected, rel_l2=0.1, atol=1)


def test_logits():
    expected = np.log([[0.5, 0.3, 0.2, 1e-300], [0.1, 0.2, 0.7, 1e-300]])
    expected[:, 3] = -np.inf
    actual = expected[:, [1, 0, 2, 3]] + 7
    divergence = 0.2 * np.log(5 / 3)
    assert tensorop.compare(actual, expected, kl=divergence * 1.01, top_k=2)
    assert not tensorop.compare(actual, expected, kl=divergence * 0.99)
    assert not tensorop.compare(actual, expected, top_k=1)
    assert not tensorop.compare(np.zeros((2, 4)), expected, top_k=2)
    actual[1, 0] = np.nan
    assert not tensorop.compare(actual, expected, top_k=4)


def test_an_unknown_order_is_not_taken_from_the_alphabet(cli):
    port = run(np.float32, 2, 11)
    for dump, name in ((port, "port"), (EXPECTED, "expected")):
        save_file(dump | {"head": dump["layers.29"]}, f"{name}.safetensors")
    text = cli("compare port.safetensors expected.safetensors --no-explain", code=1).out
    assert "jumps at layers.11; their order is unknown" in text
    text = cli("compare port.safetensors expected.safetensors --rel-l2 0.5 --json").out
    assert json.loads(text)["ordered"] is False


def test_a_tuple_of_unlike_outputs_is_a_dump():
    outputs = np.ones(2), np.ones((3, 2))
    report = tensorop.compare({"out": outputs}, {"out": (outputs[0], outputs[1] + 1)})
    assert [(x.name, x.passed) for x in report.tensors] == [("out.0", True), ("out.1", False)]


class Module:
    """As much of a torch module as capture uses."""

    def __init__(self, **children):
        self.children, self.hooks = children, []

    def named_modules(self):
        return [("", self), *self.children.items()]

    @contextmanager
    def register_forward_hook(self, hook):
        self.hooks.append(hook)
        yield
        self.hooks.clear()

    def __call__(self, x):
        for name in ("z", "a", "z") if self.children else ():
            x = self.children[name](x)
        out = SimpleNamespace(detach=lambda: SimpleNamespace(to=lambda *_, copy: x + 1))
        for hook in self.hooks:
            hook(self, (), (out, None))
        return x + 1


def test_capture_keeps_the_order_run(tmp_path):
    module, path = Module(a=Module(), z=Module()), tmp_path / "dump.safetensors"
    with tensorop.capture(module, path):
        module(np.zeros(3))
    expected = {"out": 4, "z#2": 3, "a": 2, "z": 1}
    save_file(
        {name: np.full(3, float(x)) for name, x in expected.items()}, tmp_path / "e.safetensors"
    )
    report = tensorop.compare(path, tmp_path / "e.safetensors")
    assert report and [tensor.name for tensor in report.tensors] == ["z", "a", "z#2", "out"]
    assert not module.hooks


@pytest.mark.parametrize(
    ("shape", "rule"), [((1, 10, 1, 1), {"kl": 1e-3}), ((10, 1), {"top_k": 1}), (5, {"top_k": 5})]
)
def test_a_rule_on_too_few_logits_to_fail_is_inconclusive(shape, rule):
    actual, expected = (np.random.default_rng(seed).normal(size=shape) for seed in (0, 1))
    assert tensorop.compare(actual, expected, **rule).status == "inconclusive"
