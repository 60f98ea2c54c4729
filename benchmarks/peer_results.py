"""Check that right results from PyTorch and onnxruntime pass validate at its default tolerance.

python benchmarks/peer_results.py [REGEX]

The mean of many values around zero is smaller than its error bound, and so may be inconclusive.
"""

import re
import sys
from collections import Counter
from functools import partial

import numpy as np
import torch
from cpu_peers import BFLOAT16, Onnx, Row, peers
from torch.nn import functional

import tensorop

RNG = np.random.default_rng(0)
CONVOLUTIONS = {  # x, weights, stride, pad, groups
    "7x7 stem": ((1, 3, 112, 112), (64, 3, 7, 7), 2, 3, 1),
    "3x3": ((2, 64, 28, 28), (64, 64, 3, 3), 1, 1, 1),
    "3x3 deep": ((1, 512, 7, 7), (128, 512, 3, 3), 1, 1, 1),
    "1x1": ((1, 256, 14, 14), (100, 256, 1, 1), 1, 0, 1),
    "depthwise": ((1, 96, 28, 28), (96, 1, 3, 3), 2, 1, 96),
}


def normal(dtype, *shapes, positive=False):
    drawn = (RNG.normal(size=shape) for shape in shapes)
    return lambda: [(np.abs(x) if positive else x).astype(dtype) for x in drawn]


def products(dtype, positive):
    label = f"{np.dtype(dtype)}{' positive' * positive}"
    for name, (x, w, stride, pad, groups) in CONVOLUTIONS.items():
        yield Row(
            "conv2d",
            f"{label} {name}",
            normal(dtype, x, w, w[0], positive=positive),
            {"stride": stride, "pad": pad, "groups": groups},
            torch=partial(functional.conv2d, stride=stride, padding=pad, groups=groups),
            onnx=Onnx("Conv", {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups}),
        )
    for rows, depth, columns in ((1, 4096, 1), (64, 3, 64), (128, 768, 200), (8, 20000, 8)):
        inputs = normal(dtype, (rows, depth), (depth, columns), positive=positive)
        yield Row("matmul", f"{label} K={depth}", inputs, torch=torch.matmul, onnx=Onnx("MatMul"))


def quantized_convolutions():
    scales = {"x": (0.02, 120), "weights": (0.004, 131), "out": (0.37, 128)}
    x, w, out = ((np.float32(scale), np.uint8(zero)) for scale, zero in scales.values())
    quant = {name: {"scale": scale, "zero_point": zero} for name, (scale, zero) in scales.items()}
    for name, (*shapes, stride, pad, groups) in CONVOLUTIONS.items():
        inputs = [RNG.integers(0, 256, shape, np.uint8) for shape in shapes]
        inputs.append(RNG.integers(-9999, 9999, shapes[1][0], np.int32))
        params = {"stride": stride, "pad": pad, "groups": groups, "rounding": "float"}
        attributes = {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups}
        node = Onnx("QLinearConv", attributes, (0, *x, 1, *w, *out, 2))
        yield Row("conv2d", f"uint8 {name}", inputs.copy, params | {"quant": quant}, onnx=node)


def others():
    x, image, line = (200, 768), (2, 16, 30, 30), (768,)
    table = {
        "min": ([x, x], {}, torch.minimum, Onnx("Min")),
        "div": ([x, line], {}, torch.div, Onnx("Div")),
        "exp": ([x], {}, torch.exp, Onnx("Exp")),
        "tanh": ([x], {}, torch.tanh, Onnx("Tanh")),
        "sigmoid": ([x], {}, torch.sigmoid, Onnx("Sigmoid")),
        "gelu": ([x], {}, functional.gelu, Onnx("Gelu")),
        "softmax": ([x], {}, partial(torch.softmax, dim=-1), Onnx("Softmax")),
        "reduce_mean": ([x], {}, partial(torch.mean, dim=(0, 1), keepdim=True), Onnx("ReduceMean")),
        "layer_norm": (
            [x, line, line],
            {},
            lambda x, scale, bias: functional.layer_norm(x, line, scale, bias),
            Onnx("LayerNormalization"),
        ),
        "avg_pool2d": (
            [image],
            {"kernel": 3, "stride": 1},
            partial(functional.avg_pool2d, kernel_size=3, stride=1),
            Onnx("AveragePool", {"kernel_shape": [3, 3]}),
        ),
    }
    for op, (shapes, params, call, node) in table.items():
        yield Row(op, "float32", normal("float32", *shapes), params, torch=call, onnx=node)


def rows():
    for dtype in ("float32", "float64", "float16", BFLOAT16):
        for positive in (False, True):
            yield from products(dtype, positive)
    yield from quantized_convolutions()
    yield from others()


def as_array(result):
    if isinstance(result, list):
        return result[0]
    is_bfloat16 = result.dtype == torch.bfloat16
    return result.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else result.numpy()


def main(pattern=""):
    reports = []
    for row in rows():
        if re.search(pattern, f"{row.op} {row.label}"):
            arrays = row.inputs()
            for peer, call in peers(row, arrays):
                report = tensorop.validate(row.op, *arrays, actual=as_array(call()), **row.params)
                reports.append(report)
                used = report.to_json()["tensors"][0]["bound_used"]
                share = "" if used is None else f"{used:7.1%} of the bound"
                print(f"{row.op:12}{row.label:30}{peer:15}{report.status:13}{share}", flush=True)
                if not report:
                    print(report)
    counts = Counter(report.status for report in reports)
    print(", ".join(f"{n} {status}" for status, n in counts.items()))
    return int(not reports or counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
