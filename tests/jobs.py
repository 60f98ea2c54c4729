"""Hypothesis strategies for valid jobs of every operator: `jobs(name, kind)`."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from tensorop import Tensor, TensoropError
from tensorop.ops import OPERATORS
from tensorop.tensors.dtypes import BOOL, INT8, INT32, INT64, UINT8, DType, unsigned
from tensorop.tensors.quant import Quant, parse_quant
from tensorop.tensors.rounding import encode

SIZES = [1, 2, 3, 5, 8, 17, 33, 70, 131]  # around every vector width
PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))
SCALES = st.sampled_from([2 / 255, 5 / 255, 0.5, 0.031, 0.25, 0.1])


class Kind(NamedTuple):
    """The first operand's type and coding: plain, affine or fixed."""

    dtype: DType
    coding: str = "plain"

    def __str__(self):
        return self.dtype.name + ("" if self.coding == "plain" else f"-{self.coding}")


def special_values(dtype):
    if not dtype.is_float:
        near = [0, 1, 2, 7, -1, -2, dtype.min, dtype.min + 1, dtype.max - 1, dtype.max]
        ties = [
            sign * (2**k + 2 ** (k - j)) for k in (9, 30, 60) for j in (4, 8) for sign in (1, -1)
        ]
        return np.array([v for v in near + ties if dtype.min <= v <= dtype.max], dtype.storage)
    edges = [0, 0.5, 1, 1.5, 2, 2.5, 3, 0.49999997, 127.5, 255.5, 2**31, 2**32, 2**63, 65520]
    edges += [dtype.tiny, 2.0**dtype.min_exponent, dtype.max, math.inf, math.nan]
    return encode(np.array([*edges, *(-edge for edge in edges)], np.float64), dtype)


def values(rng, dtype, shape, wild):
    """Ordinary numbers; if `wild`, mixed with special ones and with random bit patterns."""
    if dtype is BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    bits = unsigned(dtype.size)
    noise = np.asarray(rng.integers(0, bits.max, shape, bits.storage, True)).view(dtype.storage)
    if dtype.is_float:
        plain = encode(np.asarray(rng.normal(0, 3, shape)), dtype)
    else:
        plain = np.asarray(rng.integers(max(dtype.min, -40), 41, shape, dtype.storage))
    if not wild:
        return plain if dtype.is_float else noise
    choice = rng.integers(0, 3, shape)
    special = rng.choice(special_values(dtype), shape)
    return np.where(choice == 0, plain, np.where(choice == 1, noise, special))


@dataclass
class Draft:
    """A job being drawn."""

    draw: object
    kind: Kind
    rng: np.random.Generator
    inputs: list = field(default_factory=list)
    params: dict = field(default_factory=dict)
    out_quant: Quant | None = None

    def quant(self, dtype=None, channels=0, axis=0):
        dtype = dtype or self.kind.dtype
        zero_points = st.integers(max(dtype.min, -100), min(dtype.max, 200))
        if channels > 1 and self.draw(st.booleans()):
            scales = self.rng.uniform(0.002, 0.05, channels)
            return parse_quant({"scale": scales, "zero_point": 0, "axis": axis})
        return parse_quant({"scale": self.draw(SCALES), "zero_point": self.draw(zero_points)})

    def own_quant(self):
        return self.quant() if self.kind.coding == "affine" else None

    def add(self, shape, dtype=None, quant=None, wild=False):
        dtype = dtype or self.kind.dtype
        self.inputs.append(Tensor(values(self.rng, dtype, tuple(shape), wild), dtype, quant))
        return self.inputs[-1]

    # Left to hypothesis, which favours simple values, half of all tensors would have one element.
    def size(self, empty=True):
        return 0 if empty and self.rng.random() < 0.04 else int(self.rng.choice(SIZES))

    def shape(self, least=0, most=4, empty=True):
        rank = self.rng.integers(least, most + 1, 2).max()
        while math.prod(shape := tuple(self.size(empty) for _ in range(rank))) > 20_000:
            pass
        return shape

    def axis(self, shape):
        return int(self.rng.integers(-len(shape), len(shape)))

    def axes(self, shape):
        return [int(axis) for axis in self.rng.permutation(len(shape)) if self.rng.random() < 0.5]

    def set(self, **strategies):
        self.params.update({name: self.draw(strategy) for name, strategy in strategies.items()})


def broadcasting_shapes(job, count):
    """Shapes that each lack some of one shape's leading axes, and have 1 for some others."""
    base, shapes = job.shape(), []
    for _ in range(count):
        sizes = [job.draw(st.sampled_from([size, size, 1])) for size in base]
        shapes.append(sizes[job.draw(st.integers(0, len(base))) * (len(shapes) > 0) :])
    return job.draw(st.permutations(shapes))


def elementwise(job, op):
    for shape in broadcasting_shapes(job, len(op.operands)):
        job.add(shape, quant=job.own_quant(), wild=True)
    if "rounding" in op.parameters:
        job.out_quant = job.own_quant()
    for name in {"alpha", "beta", "min", "max"} & set(op.parameters):
        job.params[name] = job.draw(st.sampled_from([0.3, 2] if name == "alpha" else [0, -3, 1]))


def conversion(job, op):
    shape = job.shape()
    axis = job.axis(shape) if shape else 0
    channels = shape[axis] if shape else 0
    quant = job.quant(channels=channels, axis=axis) if job.kind.coding == "affine" else None
    job.add(shape, quant=quant, wild=True)
    if op.name == "quantize":
        job.out_quant = job.quant(job.params.get("to", UINT8), channels, axis)
    if op.name == "depth_convert" and not job.kind.dtype.is_float:
        job.set(shift=st.integers(0, 7))


def rescale(job, op):
    shape = job.shape(1, empty=False)
    job.add(shape, wild=True)
    job.params.setdefault("to", INT8)
    job.set(axis=st.integers(-len(shape), len(shape) - 1), output_zero_point=st.integers(0, 9))
    job.set(input_zero_point=st.integers(0, 9))
    count = job.draw(st.sampled_from([1, shape[job.params["axis"]]]))
    job.params["multiplier"] = job.rng.integers(2**29, 2**31, count)
    job.params["shift"] = job.rng.integers(0, 63, count)


def operands_of_product(job, x_shape, weight_shape, channel_axis, biases):
    dtype, coding = job.kind
    if coding == "affine":
        job.add(x_shape, quant=job.quant())
        other = job.draw(st.sampled_from([dtype, INT8]))
        channels = weight_shape[channel_axis] if len(weight_shape) > 1 else 0
        job.add(weight_shape, other, job.quant(other, channels, channel_axis))
        if "to" not in job.params:
            scale = job.draw(st.sampled_from([0.3, 4.0, 30.0, 0.001, 1e12]))
            job.out_quant = parse_quant({"scale": scale, "zero_point": 7})
            job.set(multiplier_dtype=st.sampled_from(["float32", "float64"]))
    else:
        bits = job.draw(st.integers(0, dtype.bits - 1))
        quant = parse_quant(f"q{bits}") if coding == "fixed" else None
        wild = coding == "fixed" and job.draw(st.booleans())
        job.add(x_shape, quant=quant, wild=wild)
        job.add(weight_shape, quant=quant, wild=wild)
    if biases is not None:
        job.add([biases], INT32 if coding == "affine" else dtype, wild=coding == "affine")


def image(job, channels, layout="nchw"):
    batch = job.draw(st.sampled_from([[1], [2], [3], [], [0]]))
    sizes = [job.draw(st.integers(1, 12)), job.draw(st.integers(1, 12) | st.just(41))]
    return batch + ([channels, *sizes] if layout == "nchw" else [*sizes, channels])


def window(job):
    job.set(
        stride=PAIRS,
        dilation=PAIRS | st.just(1),
        pad=st.tuples(*[st.integers(0, 3)] * 4) | st.just(0),
    )


def convolution(job, op):
    window(job)
    groups = job.params["groups"] = job.draw(st.sampled_from([1, 1, 2, 5]))
    depth, filters = (job.draw(st.sampled_from([3, 1, 2, 8, 19, 67, 0])) for _ in "co")
    kernel, biases = job.draw(PAIRS | st.just((1, 1))), groups * filters
    if op.name == "conv_transpose2d":
        job.set(output_padding=st.integers(0, 2))
        shapes = image(job, groups * depth), [groups * depth, filters, *kernel], 1
    else:
        layout = job.params["layout"] = job.draw(st.sampled_from(["nchw", "nhwc"]))
        weights = [depth, *kernel] if layout == "nchw" else [*kernel, depth]
        shapes = image(job, groups * depth, layout), [groups * filters, *weights], 0
    operands_of_product(job, *shapes, biases)


def matrix_product(job, op):
    rows, columns, depth = job.size(), job.size(), job.size() * job.draw(st.sampled_from([1, 7]))
    left, right = (shape[-2:] for shape in broadcasting_shapes(job, 2))
    left, right = ([min(size, 3) for size in shape] for shape in (left, right))
    left = job.draw(st.sampled_from([[*left, rows, depth], [depth]]))
    if op.name == "fully_connected":
        operands_of_product(job, left, [columns, depth], 0, columns)
    else:
        right = job.draw(st.sampled_from([[*right, depth, columns], [depth]]))
        operands_of_product(job, left, right, len(right) - 1, None)


def pooling(job, op):
    window(job)
    job.set(kernel=PAIRS, ceil_mode=st.booleans(), layout=st.sampled_from(["nchw", "nhwc"]))
    if op.name == "avg_pool2d":
        job.set(count_include_pad=st.booleans())
    shape = image(job, job.size(), job.params["layout"])
    job.add(shape, quant=job.own_quant(), wild=op.name == "max_pool2d")
    job.out_quant = job.own_quant()


def reduction(job, op):
    searching = op.name.startswith("arg")
    shape = job.shape(least=searching)
    exact = searching or op.name in ("reduce_min", "reduce_max") or not job.kind.dtype.is_float
    x = job.add(shape, quant=job.own_quant(), wild=exact and job.draw(st.booleans()))
    if op.name == "reduce_prod" and x.dtype.is_float:  # partial products must not overflow
        x.data = encode(np.asarray(np.exp(x.values() / 500)), x.dtype)
    job.set(keepdims=st.booleans())
    job.params.update({"axis": job.axis(shape)} if searching else {"axes": job.axes(shape)})
    job.params.update({} if searching else {"noop_with_empty_axes": job.draw(st.booleans())})
    job.out_quant = None if searching else job.own_quant()


def normalization(job, op):
    by_channel = op.name in ("batch_norm", "instance_norm")
    shape = job.shape(least=1 + by_channel)
    job.add(shape, quant=job.own_quant())
    if not by_channel:
        job.params["axis"] = job.axis(shape)
    for _ in op.operands[1:]:
        job.add(shape[1:2] if by_channel else shape[job.params["axis"] :])
    if op.name == "batch_norm":
        job.inputs[-1].data = encode(np.abs(job.inputs[-1].values()), job.kind.dtype)
    if "beta" in op.parameters:
        job.set(beta=st.sampled_from([1, 0.5, 20]))


def movement(job, op):
    name = op.name
    shape = job.shape(least=name in ("concat", "gather", "resize"), most=4 - (name == "tile"))
    quant, small = job.own_quant(), st.integers(1, 3)
    if name in ("depth_to_space", "space_to_depth"):
        side = job.params["blocksize"] = job.draw(small)
        factors = (1, side**2, 1, 1) if name == "depth_to_space" else (1, 1, side, side)
        shape = [size * factor for size, factor in zip([*shape, 2, 2, 2, 2], factors, strict=False)]
        job.set(mode=st.sampled_from(["dcr", "crd"]))
    job.add(shape, quant=quant, wild=job.params.get("mode") != "linear")
    axes = job.axes(shape)

    def each(low, high, count=1):
        return [job.draw(st.integers(low, high)) for _ in axes * count]

    if name == "tile":
        job.set(multiples=st.lists(small, max_size=4))
    elif name == "transpose":
        job.set(perm=st.permutations(range(len(shape))))
    elif name == "reshape":
        job.params.update(shape=shape[::-1], allowzero=True)
    elif name == "concat":
        axis = job.params["axis"] = job.axis(shape) % len(shape)
        for size in job.shape(most=2):
            job.add([*shape[:axis], size, *shape[axis + 1 :]], quant=quant, wild=True)
    elif name == "slice":
        steps = [step or 1 for step in each(-3, 3)]
        job.params.update(axes=axes, starts=each(-9, 9), ends=each(-80, 80), steps=steps)
    elif name == "pad":
        job.params.update(axes=axes, pads=each(-1, 6, 2), constant_value=1)
    elif name == "gather":
        size = shape[job.params.setdefault("axis", job.axis(shape))]
        assume(size)
        indices = job.add(job.shape(most=1), INT64)
        indices.data = np.asarray(job.rng.integers(-size, size, indices.shape))
    elif name == "resize":
        sizes = each(1, 40)
        job.params.update(
            {"sizes": sizes} if job.draw(st.booleans()) else {"scales": [s / 16 for s in sizes]}
        )
        job.params["axes"] = axes
        for choice in ("coordinate_transformation_mode", "nearest_mode"):
            job.set(**{choice: st.sampled_from(op.parameters[choice].choices)})


def where(job, op):
    quant = job.own_quant()
    for position, shape in enumerate(broadcasting_shapes(job, 3)):
        job.add(shape, *((job.kind.dtype, quant) if position else (BOOL, None)), wild=True)


_BY_FAMILY = {
    "binary": elementwise,
    "unary": elementwise,
    "activation": elementwise,
    "logic": elementwise,
    "conversion": conversion,
    "quantization": conversion,
    "convolution": convolution,
    "matrix": matrix_product,
    "pooling": pooling,
    "reduction": reduction,
    "normalization": normalization,
    "movement": movement,
    "selection": movement,
    "resampling": movement,
}
_BY_NAME = {"rescale": rescale, "where": where}


@st.composite
def jobs(draw, name, kind, **params):
    """A bound job and its inputs. `params` holds those that choose among kernels."""
    op = OPERATORS[name]
    job = Draft(
        draw,
        kind,
        np.random.default_rng(draw(st.randoms(use_true_random=True)).getrandbits(32)),
        params=dict(params),
    )
    (_BY_NAME.get(name) or _BY_FAMILY[op.declared.__module__.rpartition(".")[2]])(job, op)
    try:
        bound = op.bind([x.spec for x in job.inputs], job.params, job.out_quant)
    except TensoropError as error:
        # Only sizes may be drawn wrong. Any other refusal is a failure.
        assume(not any(cause in str(error) for cause in _SIZE_REFUSALS))
        raise
    assume(bound.out.size < 400_000)
    return bound, job.inputs


_SIZE_REFUSALS = ("does not fit", "leave no", "has no elements", "nothing to resize")
