"""Benchmark rows for conv2d, min, div, tile and depth_convert."""

from dataclasses import replace

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from cpu_peers import BFLOAT16, Onnx, Row, as_torch, draw

FLOATS = ("float32", "float16", "bfloat16", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")

# name: batch, channels, image size, filters, kernel, stride, groups
LAYERS = {
    "3x3 64ch 56px": (4, 64, 56, 64, 3, 1, 1),
    "3x3 256ch 14px": (8, 256, 14, 256, 3, 1, 1),
    "3x3 512ch 7px batch 1": (1, 512, 7, 512, 3, 1, 1),
    "3x3/2 128ch 28px": (8, 128, 28, 256, 3, 2, 1),
    "7x7/2 3ch 224px": (2, 3, 224, 64, 7, 2, 1),
    "1x1 256ch 56px": (2, 256, 56, 64, 1, 1, 1),
    "5x5 3ch to 8, 301px": (4, 3, 301, 8, 5, 1, 1),
    "3x3 37ch to 53, 45px": (3, 37, 45, 53, 3, 1, 1),
    "depthwise 144ch 56px": (4, 144, 56, 144, 3, 1, 144),
    "depthwise/2 384ch 28px": (8, 384, 28, 384, 3, 2, 384),
}
QUANT = {"x": "0.02,120", "weights": "0.01,131", "out": "0.9,128"}


def convolution(dtype, name, label=None, quant=None):
    batch, channels, size, filters, kernel, stride, groups = LAYERS[name]
    pad, bias_type = kernel // 2, "int32" if quant is QUANT else dtype
    params = {"stride": stride, "pad": pad, "groups": groups, "quant": quant}
    attributes = {"strides": [stride] * 2, "pads": [pad] * 4, "group": groups}
    taps = channels // groups * kernel**2
    row = Row(
        "conv2d",
        f"{label or dtype} {name}",
        lambda: [
            draw(dtype, batch, channels, size, size),
            draw(
                dtype,
                filters,
                channels // groups,
                kernel,
                kernel,
                low=-1 if dtype in FLOATS else 0,
                high=1 if dtype in FLOATS else None,
            ),
            draw(bias_type, filters, high=100),
        ],
        params,
        operations=2 * batch * filters * (-(-size // stride)) ** 2 * taps,
    )
    if quant is QUANT:
        x, w, y = ((np.float32(s), np.uint8(z)) for s, z in (q.split(",") for q in quant.values()))
        row.onnx = Onnx("QLinearConv", attributes, (0, *x, 1, *w, *y, 2), (1, 2))
    elif not quant:
        row.torch = lambda x, w, b: F.conv2d(x, w, b, stride, pad, groups=groups)
        row.onnx = Onnx("Conv", attributes, weights=(1, 2))
    return row


def convolutions():
    for name in LAYERS:
        yield convolution("float32", name)
        yield convolution("uint8", name, quant=QUANT)
    for name in ("3x3 64ch 56px", "3x3 37ch to 53, 45px"):
        yield from (convolution(dtype, name) for dtype in FLOATS[1:])
        for dtype, bits in (("int8", "q5"), ("int16", "q12")):
            yield convolution(dtype, name, f"{dtype} {bits}", {"x": bits, "weights": bits})


def binary():
    shapes = {"": ((4096, 4096),) * 2, " broadcast": ((3, 1921, 1083), (3, 1, 1083))}
    for dtype in FLOATS + INTEGERS:
        whole = dtype in INTEGERS
        divide = (lambda a, b: torch.div(a, b, rounding_mode="trunc")) if whole else torch.div
        for suffix, pair in shapes.items():
            if suffix and dtype not in ("float32", "float16", "int16", "int32"):
                continue
            common = f"{dtype}{suffix}", lambda d=dtype, p=pair: [draw(d, *s) for s in p], {}
            yield Row("min", *common, np.minimum, torch.minimum, Onnx("Min"))
            yield Row("div", *common, np.floor_divide if whole else np.divide, divide, Onnx("Div"))
    quant = {"quant": {"a": "5/255,20", "b": "2/255,10", "out": "1/255,5"}}
    for op in ("min", "div"):
        yield Row(op, "uint8 quantized", lambda: [draw("uint8", 4096, 4096) for _ in "ab"], quant)


def tiles():
    for dtype in ("float32", "float16", "int8"):
        for shape, multiples in (
            ((4, 1, 131, 582), (4, 3, 2, 2)),
            ((1024, 1024), (4, 4)),
            ((64, 256, 27), (3, 1, 7)),
        ):
            yield Row(
                "tile",
                f"{dtype} {list(shape)} by {list(multiples)}",
                lambda dtype=dtype, shape=shape: [draw(dtype, *shape)],
                {"multiples": multiples},
                lambda x, m=multiples: np.tile(x, m),
                lambda x, m=multiples: x.repeat(m),
                Onnx("Tile", inputs=(0, np.array(multiples))),
            )


def conversions():
    """Peers truncate and wrap, which is less work than the rounding and saturation asked of us."""
    pairs = """float32 float16, float16 float32, float32 bfloat16, bfloat16 float32, uint8 float32,
        uint8 int16, int16 uint8, int32 int8, int32 float32, float32 int32, float32 uint8,
        float16 int8, uint16 uint32, uint32 float16"""
    for source, target in map(str.split, pairs.split(",")):
        to = BFLOAT16 if target == "bfloat16" else np.dtype(target)
        yield Row(
            "depth_convert",
            f"{source} to {target}",
            lambda source=source: [draw(source, 4099, 4093, low=1, high=100)],
            {"to": target},
            lambda x, to=to: x.astype(to),
            lambda x, like=as_torch(np.empty(1, to)): x.to(like.dtype),  # noqa: B008
            Onnx("Cast", {"to": onnx.helper.np_dtype_to_tensor_dtype(to)}),
        )


def core_rows():
    return [*convolutions(), *binary(), *tiles(), *conversions()]


def reference_rows():
    """The reference on float32 inputs, beside PyTorch in float64."""
    rows = [convolution("float32", name) for name in list(LAYERS)[:5]]
    rows.append(
        Row(
            "matmul",
            "float32 1024x1024x1024",
            lambda: [draw("float32", 1024, 1024, low=-1, high=1) for _ in "ab"],
            torch=torch.matmul,
            operations=2 * 1024**3,
        )
    )
    return [
        replace(
            row,
            backend="reference",
            group="reference",
            onnx=None,
            torch=lambda *x, f=row.torch: f(*map(torch.Tensor.double, x)),
        )
        for row in rows
    ]
