"""The scoreboard's rows for low-bit products: real kernels, and bugs planted in a plain one.

llama.cpp's own kernels join if GGML_LIBRARIES names the folder of its libggml-cpu.so.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product

import gguf
import numpy as np
import torch
from lowbit_peers import (
    as_weights,
    by_ggml,
    by_onnxruntime,
    ggml,
    ggml_blocks,
    int4_blocks,
    write_gguf,
)
from verdict_cases import DATA, Draw, as_array
from verdict_scoring import Score

import tensorop
from tensorop.tensors.blocks import in_blocks
from tensorop.tensors.tensor import Tensor, as_tensor

SIZES = {"vector": (1, 96, 4096), "batch": (16, 48, 768), "deep": (2, 32, 14336)}  # M, N, K
INT8_FIRST = "int8 activations"
Kernels = dict[str, tuple[Callable[[], np.ndarray], str | None]]  # each with its approximation


@dataclass
class Layer:
    x: Tensor
    weights: Tensor
    kernels: Kernels
    params: dict = field(default_factory=dict)

    def plain(self, weights: Tensor, dtype=np.float32) -> np.ndarray:
        return self.x.real_values().astype(dtype) @ weights.real_values().astype(dtype).T

    def stored(self, y: np.ndarray) -> torch.Tensor:
        out = getattr(torch, self.params.get("to", self.x.dtype.name))
        return torch.from_dlpack(as_tensor(y)).to(out)

    @cached_property
    def truth(self) -> torch.Tensor:
        return self.stored(self.plain(self.weights, np.float64))

    def validate(self, y: torch.Tensor, **options):
        options |= self.params
        return tensorop.validate("fully_connected", self.x, self.weights, actual=y, **options)

    def score(self, name: str, y: torch.Tensor, **known) -> Score:
        def close(**tolerance) -> bool:
            try:
                torch.testing.assert_close(y, self.truth, **tolerance)
            except AssertionError:
                return False
            return True

        report = self.validate(y, explain="bug" not in known)
        share = (y.double() - self.truth).norm() / self.truth.double().norm()
        closeness = close(), close(rtol=1e-2, atol=1e-2)
        score = Score(
            name, "low-bit", report.status, *closeness, f"relative L2 {share:.1e}", **known
        )
        for finding in report.tensors[0].findings:
            if finding.settings:
                score.explained |= self.validate(y, **finding.settings).passed
                score.detail += f"; {finding.option}"
        return score

    def bugs(self) -> Iterator[tuple[str, np.ndarray]]:
        weights = self.weights
        codes, quant = weights.data, weights.quant
        scale = quant.parts["scale"]

        def with_scales(values):
            parts = {**quant.parts, "scale": as_tensor(np.float32(values))}
            return self.plain(replace(weights, quant=replace(quant, parts=parts)))

        yield (
            "nibble-order",
            self.plain(replace(weights, data=codes[:, np.arange(codes.shape[1]) ^ 1])),
        )
        if weights.dtype.is_integer:
            moved = replace(quant, zero_point=(quant.zero_point[0] + 1,))
            yield "zero-point", self.plain(replace(weights, quant=moved))
        yield "reciprocal", with_scales(1 / scale.values().clip(1e-30))
        yield "next-scale", with_scales(np.roll(scale.values(), 1))
        yield "scale-2%", with_scales(scale.values() * 1.02)
        x, real = self.x.real_values(), weights.real_values()
        yield "last-block", np.float32(x[:, :-32] @ real[:, :-32].T)
        yield "last-term", np.float32(x[:, :-1] @ real[:, :-1].T)


def nbits(dtype, block, with_zero_points, x, w) -> Layer:
    x, parts = x.astype(dtype), int4_blocks(w.astype(dtype), block, with_zero_points)

    def at_level(level):
        return by_onnxruntime(parts, x.shape[1], block, level)(x)

    kernels = {"onnxruntime": (partial(at_level, 0), None)}
    kernels["onnxruntime-level-4"] = partial(at_level, 4), INT8_FIRST
    return Layer(as_tensor(x), as_weights(parts, x.shape[1], block), kernels)


def by_q8_0(x, weights: Tensor) -> np.ndarray:
    """ggml's dot product: integer sums of each block, scaled and added up in float32."""
    blocks = x.reshape(len(x), -1, 32)
    scale = np.abs(blocks).max(axis=2, keepdims=True) / np.float32(127)
    steps = blocks * (1 / np.where(scale == 0, 1, scale))
    codes = np.int32(np.trunc(np.float64(steps) + np.copysign(0.5, steps)))
    theirs = np.int32(weights.data).reshape(len(weights.data), -1, 32) - weights.quant.zero_point[0]
    scales = np.float32(np.float16(scale))[:, None, :, 0] * weights.quant.parts["scale"].data
    sums = np.float32(np.einsum("mgk,ngk->mng", codes, np.int32(theirs)))
    return (sums * scales).cumsum(axis=2)[..., -1].copy()


def from_gguf(name, x, w) -> Layer:
    kind, x, w = gguf.GGMLQuantizationType[name], np.float32(x), np.float32(w)
    blocks = ggml_blocks(w, kind) if ggml() else gguf.quantize(w, kind)
    with tempfile.TemporaryDirectory() as folder:
        weights = write_gguf(f"{folder}/m.gguf", blocks, kind)
    kernels = {"gguf": (lambda: x @ gguf.dequantize(blocks, kind).T, None)}
    if name in ("Q4_0", "Q8_0"):
        kernels["q8_0"] = partial(by_q8_0, x, weights), INT8_FIRST
    if ggml():
        kernels["llama.cpp"] = partial(by_ggml, blocks, kind, x), INT8_FIRST
    return Layer(as_tensor(x), weights, kernels)


def by_rows(values, to) -> Tensor:
    block = (1, values.shape[1])
    made = tensorop.run("block_quantize", np.float32(values), to=to, block=block)
    return in_blocks(made["codes"], block, {"scale": made["scale"]})


def scaled_mm(device, x, w) -> Layer:
    """float8 on both sides, with a scale for each token and each channel."""
    x, w = by_rows(x, "e4m3"), by_rows(w, "e4m3")

    def call(device, fast):
        a, b = (torch.from_dlpack(side).to(device) for side in (x, w))
        s, t = (torch.from_dlpack(side.quant.parts["scale"]).to(device) for side in (x, w))
        y = torch._scaled_mm(a, b.T, s, t.T, out_dtype=torch.bfloat16, use_fast_accum=fast)
        return as_array(y.cpu())

    kernels = {"torch": (partial(call, "cpu", False), None)}
    if device == "cuda":
        kernels["gpu-cublas"] = partial(call, device, False), None
        kernels["gpu-cublas-fast"] = partial(call, device, True), "fast accumulation"
    return Layer(x, w, kernels, {"to": "bfloat16"})


def int8_weights(x, w) -> Layer:
    x, w = torch.from_numpy(np.float32(x)).bfloat16(), by_rows(w, "int8")
    scale = torch.from_dlpack(w.quant.parts["scale"]).bfloat16()
    w, codes = in_blocks(w, w.quant.block, {"scale": as_tensor(scale)}), torch.from_dlpack(w)
    kernels = {
        "torch": (lambda: as_array(torch._weight_int8pack_mm(x, codes, scale[:, 0])), None),
        "torch-dequantized": (lambda: as_array(x @ (codes.bfloat16() * scale).T), None),
    }
    return Layer(as_tensor(x), w, kernels)


def low_bit_scores(
    seed: int, gpu: bool, wanted: Callable[[str], bool], stride=1
) -> Iterator[Score]:
    """`wanted` takes a row's name."""
    names = ["Q4_0", "Q8_0", "MXFP4", *(("Q5_0", "Q4_K", "Q6_K") if ggml() else ())]
    makers = {name: partial(from_gguf, name) for name in names} | {
        "float32-by-int4": partial(nbits, np.float32, 32, False),
        "float32-by-int4-with-zeros": partial(nbits, np.float32, 128, True),
        "float16-by-int4": partial(nbits, np.float16, 64, True),
        "bfloat16-by-int8": int8_weights,
        "float8": partial(scaled_mm, "cuda" if gpu else "cpu"),
    }
    for kind, data, size in list(product(makers, DATA, SIZES))[::stride]:
        name, (rows, columns, depth) = f"fully_connected/{kind}/{data}/{size}", SIZES[size]
        draw = Draw(seed, name)
        x = draw.values(data, rows, depth)
        layer = makers[kind](x, draw.weights(data, columns, depth, axis=-1, terms=depth))
        for kernel, (call, approximation) in layer.kernels.items():
            if wanted(row := f"{name}/{kernel}"):
                yield layer.score(row, layer.stored(call()), approximation=approximation)
        yield from planted(layer, name, wanted)


def planted(layer: Layer, name: str, wanted: Callable[[str], bool]) -> Iterator[Score]:
    """The bugs that move an element by two steps and by ten times a right kernel's error."""
    truth = layer.truth.double()
    step = truth.abs().clamp(min=1e-30).log2().floor().exp2() * torch.finfo(layer.truth.dtype).eps
    right = [layer.stored(call()) for call, is_rough in layer.kernels.values() if not is_rough]
    error = torch.stack([(y - truth).abs() for y in right]).amax((0, 2))[:, None]
    for bug, values in layer.bugs():
        moved = ((y := layer.stored(values)) - truth).abs()
        if (
            wanted(row := f"{name}/bug-{bug}")
            and ((moved >= 2 * step) & (moved >= 10 * error)).any()
        ):
            yield layer.score(row, y, bug=True, large=True)
