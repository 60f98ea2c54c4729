"""The numba backend's choices of blocks, layouts and kernels, over shapes of middling size.

Values are small integers, so every result is exact. Each array starts or ends where readable
memory does.
"""

import ctypes
import math
import mmap
import random

import ml_dtypes
import numpy as np
import pytest
from conftest import nightly
from hypothesis import settings

import tensorop
from tensorop.backends.cpu.emit.records import Phase
from tensorop.backends.cpu.runtime.program import Program

CODES = {"x": "0.02,120", "weights": "0.01,131", "out": "0.5,128"}


def beside_a_guard_page(array, at_start):
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + size):
        guard = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (0 if at_start else size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def size(rng, most):
    drawn = round(most ** rng.random())
    just_past_a_block = 2 ** (drawn.bit_length() - 1) + rng.randint(0, 3)
    return rng.choice([drawn, drawn, just_past_a_block])


def shape(rng, rank, elements=200_000):
    while True:
        sizes = [size(rng, elements if rank == 1 else 3000) for _ in range(rank)]
        if elements / 100 < math.prod(sizes) < elements:
            return sizes


def window(rng):
    def pair(*choices):
        return [rng.choice(choices) for _ in "hw"]

    pad = rng.choice([[0] * 4, [1] * 4, [rng.randint(0, 2) for _ in "tlbr"]])
    kernel = rng.choice([[1, 1], [3, 3], pair(1, 2, 3, 5, 8)])
    return kernel, {"stride": pair(1, 1, 2, 3), "dilation": pair(1, 1, 1, 2), "pad": pad}


def image(rng):
    batch, channels, height, width = shape(rng, 4, 400_000)
    return min(batch, 3), channels, height + 2, width + 2


def convolution(rng, dtype, depthwise=False, most_filters=99):
    (batch, channels, *plane), (kernel, params) = image(rng), window(rng)
    groups = channels if depthwise else rng.choice([1, 1, 1, 2])
    depth, filters = (
        (1, rng.choice([1, 1, 2])) if depthwise else (min(channels, 200), size(rng, most_filters))
    )
    shapes = [[batch, groups * depth, *plane], [groups * filters, depth, *kernel]]
    if rng.random() < 0.5:
        params["layout"] = "nhwc"
        shapes = [[first, *rest, second] for first, second, *rest in shapes]
    quant = {"u1": CODES, "i1": {"x": "q3", "weights": "q3"}}.get(dtype)
    bias = [] if quant else [[groups * filters]]
    return "conv2d", shapes + bias, params | {"groups": groups, "quant": quant}


def few_filters(rng, dtype):
    return convolution(rng, dtype, most_filters=12)


def depthwise(rng, dtype):
    return convolution(rng, dtype, depthwise=True)


def transposed(rng, dtype):
    _, (x, weights, *_), params = convolution(rng, dtype)
    if params.pop("layout", None):
        x, weights = ([first, last, *rest] for first, *rest, last in (x, weights))
    x[2:] = (min(each, size(rng, 40)) for each in x[2:])
    return "conv_transpose2d", [x, [x[1], min(weights[0], 20), *weights[2:]]], params


def product(rng, dtype):
    m, k, n = shape(rng, 3, 20_000_000)
    params = {"to": "int32"} if dtype == "u1" else {}
    if rng.random() < 0.5:
        return "fully_connected", [[m, k], [n, k]], params
    batch = rng.choice([[], [3]])
    return "matmul", [[*batch, m, k], [*batch, k, n]], params


def few_vectors(rng, dtype):
    op, _, params = product(rng, dtype)
    (m, n), k = rng.sample([rng.randint(1, 9), size(rng, 700)], 2), 30 + size(rng, 700)
    return op, [[m, k], [n, k] if op == "fully_connected" else [k, n]], params


def deep_product(rng, dtype):
    few, depth, many = rng.randint(1, 7), 500 + size(rng, 6000), 30 + size(rng, 300)
    batch = rng.choice([1, 1, 3])
    if rng.random() < 0.5:
        return "conv2d", [[batch, depth, 2, many // 2], [few, depth, 1, 1], [few]], {}
    return "matmul", [[batch, few, depth], [rng.choice([1, batch]), depth, many]], {}


def pool(rng, dtype):
    kernel, params = window(rng)
    return "max_pool2d", [image(rng)], params | {"kernel": kernel}


def broadcast(rng, dtype):
    sizes = shape(rng, rng.randint(1, 4))
    return "sub", [sizes, [rng.choice([1, each, each]) for each in sizes]], {}


def movement(rng, dtype):
    sizes = shape(rng, rank := rng.randint(2, 4))
    steps = [rng.choice([1, 1, 2, 3, 4, 5]) for _ in sizes]
    return rng.choice(
        [
            ("transpose", [sizes], {"perm": rng.sample(range(rank), rank)}),
            ("tile", [sizes], {"multiples": [rng.randint(1, 3) for _ in sizes]}),
            ("slice", [sizes], {"starts": [0] * rank, "ends": sizes, "steps": steps}),
        ]
    )


def reduction(rng, dtype):
    sizes = shape(rng, rank := rng.randint(1, 4), 1_000_000)
    return "reduce_sum", [sizes], {"axes": rng.sample(range(rank), rng.randint(1, rank))}


# Each kind of work in float32, and bytes where they take other paths.
CASES = [
    *((draw, "f4") for draw in (convolution, depthwise, transposed, product)),
    *((draw, "f4") for draw in (pool, broadcast, movement, reduction)),
    *((draw, "u1") for draw in (convolution, product, movement)),
    *((draw, "f4") for draw in (few_vectors, few_filters, deep_product)),
    *(nightly(deep_product, dtype) for dtype in ("f2", "f8")),
    *(nightly(draw, dtype) for draw in (few_vectors, few_filters) for dtype in ("u1", "f2", "f8")),
    *(nightly(convolution, dtype) for dtype in ("f2", "i1")),
    *(nightly(draw, "u1") for draw in (depthwise, transposed)),
    *(nightly(product, dtype) for dtype in ("f2", "f8")),
    *(nightly(draw, "i1") for draw in (pool, broadcast)),
    *(nightly(movement, dtype) for dtype in ("f8", "i2")),
]


@pytest.mark.parametrize(("draw", "dtype"), CASES)
def test_agrees_with_the_reference_and_stays_in_bounds(draw, dtype, seed=""):
    rng, values, checked = random.Random(dtype + seed), np.random.default_rng(0), 0
    while checked < settings().max_examples:
        op, shapes, params = draw(rng, dtype)
        low, high = (110, 140) if dtype == "u1" else (-4, 5)
        inputs = [values.integers(low, high, each).astype(dtype) for each in shapes]
        try:
            expected = tensorop.run(op, *inputs, backend="reference", **params).data
        except tensorop.TensoropError:  # the window is larger than the image
            assert "stride" in params
            continue
        at_start = rng.random() < 0.25
        out, *inputs = (
            beside_a_guard_page(x, at_start) for x in (np.asarray(expected + 1), *inputs)
        )
        if op == "sub" and rng.random() < 0.5:
            out = inputs[0]
        threads = rng.choice([1, 2, 5])
        tensorop.run(op, *inputs, out=out, backend="numba", threads=threads, **params)
        np.testing.assert_array_equal(out, expected, f"{op} {shapes} {params}")
        checked += 1


@pytest.mark.parametrize("dtype", ["f4", nightly("u1")])
def test_an_image_that_is_too_large_to_pad_goes_in_parts(dtype, monkeypatch):
    monkeypatch.setattr("tensorop.backends.cpu.plan.convolutions._COPIED_ELEMENTS", 0)
    test_agrees_with_the_reference_and_stays_in_bounds(few_filters, dtype, seed="parts")


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("fully_connected", [(5, 700), (300, 700)]),
        ("fully_connected", [(90, 500), (70, 500)]),
        ("matmul", [(2, 9000), (9000, 70)]),
    ],
)
def test_a_rounded_sum_is_the_same_on_any_number_of_threads(op, shapes):
    inputs = [np.random.default_rng(0).standard_normal(each, "f4") for each in shapes]
    first, *others = (
        tensorop.run(op, *inputs, backend="numba", threads=threads).data for threads in (1, 2, 5)
    )
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("layout", "channels", "types"), [("nchw", 9, ("i1", "u1")), ("nhwc", 10, ("u1", "i1"))]
)
def test_zero_points_for_each_filter_with_channels_that_fill_no_quad(layout, channels, types):
    rng, shapes = np.random.default_rng(0), [(2, 2 * channels, 5, 7), (18, channels, 3, 3)]
    if layout == "nhwc":
        shapes = [(first, *rest, second) for first, second, *rest in shapes]
    x, weights, zero_points = (
        rng.integers(0, 256, each, "u1").view(dtype)
        for each, dtype in zip([*shapes, 18], [*types, types[1]], strict=True)
    )
    by_filter = {"scale": [1] * 18, "zero_point": zero_points.tolist(), "axis": 0}
    params = {"pad": 1, "groups": 2, "layout": layout, "to": "int32"}
    params["quant"] = {"x": "1,100", "weights": by_filter}
    actual, expected = (
        tensorop.run("conv2d", x, weights, backend=backend, **params).data
        for backend in ("numba", "reference")
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("types", "params"),
    [
        (["i2", "i1"], {"quant": {"x": "0.5,0", "weights": "0.5,0", "out": "1,0"}}),
        ([ml_dtypes.float8_e4m3fn] * 2, {"to": "float32"}),
    ],
    ids=["codes", "float8"],
)
def test_bytes_that_are_widened_as_they_are_packed(types, params):
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-4, 5, (32, 64)).astype(dtype) for dtype in types)
    assert tensorop.validate("fully_connected", x, weights, backend="numba", **params)


def test_a_phase_waits_for_all_before_it_but_those_added_together():
    program, phase = Program(2), Phase(kernel=0, plan=0, tasks=10)
    program.add(phase, 0)
    with program.together():
        program.add(phase, 0)
        with program.together():
            program.add(phase, 0)
        program.add(phase, 0)
    program.add(phase, 0)
    assert [each.after for each in program._phases] == [0, 10, 10, 10, 40]


def test_the_parts_of_a_deep_sum_wait_for_their_staged_factors(monkeypatch):
    phases, seal = [], Program.seal
    monkeypatch.setattr(Program, "seal", lambda self: (phases.extend(self._phases), seal(self)))
    a, b = np.ones((2, 1001), "f4"), np.ones((1001, 1100), "f4")
    assert (tensorop.run("matmul", a, b, backend="numba", threads=3).data == 1001).all()
    staging, product, *_ = phases
    assert staging.kernel != product.kernel and product.after == staging.tasks
