"""What someone without tensorop would write to make the goldens of samples/acl.

Usage: python benchmarks/plain_goldens.py CASES.json FOLDER    (benchmarks/goldens.py runs it)

It uses PyTorch where that has the arithmetic and numpy elsewhere. Its float sums are not correctly
rounded and its files have no checksum, so it does less than `tensorop golden`.
"""

import json
import sys

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional


def draw(rng, spec):
    if "float" in spec["dtype"]:
        uniform = rng.random(spec["shape"], np.float32) * 2 - 1
        return torch.from_numpy(uniform).to(getattr(torch, spec["dtype"]))
    limits = np.iinfo(spec["dtype"])
    codes = rng.integers(limits.min, limits.max, spec["shape"], spec["dtype"], endpoint=True)
    return torch.from_numpy(codes)


def clamped(values, dtype):
    return np.clip(values, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def conv2d(case, x, weights, bias):
    stride, pad = case["params"]["stride"], case["params"]["pad"][:2]
    quant = case["out"].get("quant")
    if quant is None:
        return functional.conv2d(x.float(), weights.float(), bias.float(), stride, pad).to(x.dtype)
    if "fractional_bits" in quant:
        return fixed_point(case, x.numpy(), weights.numpy(), bias.numpy(), stride, pad)
    zero = quant["zero_point"]
    sums = functional.conv2d(x.double() - zero, weights.double() - zero, bias.double(), stride, pad)
    fraction, exponent = np.frexp(quant["scale"])
    high = (sums.numpy().astype(np.int64) * round(fraction * 2**31) + 2**30) >> 31
    return clamped(np.sign(high) * ((abs(high) + (1 << -exponent - 1)) >> -exponent) + zero, "u1")


def fixed_point(case, x, weights, bias, stride, pad):
    bits, wide = case["out"]["quant"]["fractional_bits"], np.iinfo(f"i{2 * x.itemsize}")
    *_, height, width = shape = case["out"]["shape"]
    image = np.pad(x.astype(np.int64), [(0, 0)] * (x.ndim - 2) + [(p, p) for p in pad])
    total = np.zeros(shape, np.int64)
    for channel, row, column in np.ndindex(weights.shape[1:]):
        taps = image[..., channel, None, row :: stride[0], column :: stride[1]]
        product = taps[..., :height, :width] * weights[:, channel, row, column, None, None]
        total = np.clip(total + ((product + (1 << bits - 1)) >> bits), wide.min, wide.max)
    return clamped(np.clip(total + bias[:, None, None], wide.min, wide.max), x.dtype)


def depth_convert(case, x):
    to, shift = case["out"]["dtype"], case["params"]["shift"]
    if x.is_floating_point():
        if "float" in to:
            return x.to(getattr(torch, to))
        values = x.numpy().astype(np.float64)
        return clamped(np.nan_to_num(np.trunc(values + np.copysign(0.5, values))), to)
    values = x.numpy().astype(np.int64)
    if np.dtype(to).itemsize > x.element_size():
        return (values << shift).astype(to)
    wraps = "float" in to or case["params"]["policy"] == "wrap"
    return (values >> shift).astype(to) if wraps else clamped(values >> shift, to)


def minimum(case, a, b):
    if "quant" not in case["out"]:
        return torch.minimum(a, b)
    quants = [spec["quant"] for spec in (*case["inputs"].values(), case["out"])]
    a, b = (
        (x.float() - q["zero_point"]) * q["scale"] for x, q in zip((a, b), quants, strict=False)
    )
    steps = (torch.minimum(a, b) / quants[2]["scale"]).round() + quants[2]["zero_point"]
    return steps.clamp(0, 255).byte()


OPERATORS = {
    "conv2d": conv2d,
    "depth_convert": depth_convert,
    "div": lambda case, a, b: torch.div(
        a, b, rounding_mode=None if a.is_floating_point() else "trunc"
    ),
    "min": minimum,
    "tile": lambda case, x: x.tile(case["params"]["multiples"]),
}


def main(listing, folder):
    np.seterr(all="ignore")
    with open(listing) as file:
        cases = json.load(file)
    for seed, case in enumerate(cases):
        rng = np.random.default_rng(seed)
        tensors = {name: draw(rng, spec) for name, spec in case["inputs"].items()}
        tensors["out"] = torch.as_tensor(
            OPERATORS[case["op"]](case, *tensors.values())
        ).contiguous()
        save_file(tensors, f"{folder}/{case['name']}.safetensors", {"case": json.dumps(case)})


if __name__ == "__main__":
    main(*sys.argv[1:])
