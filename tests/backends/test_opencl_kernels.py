"""The OpenCL templates in the forms that a GPU gets, on whatever device is here.

test_opencl.py runs this file again under oclgrind, so its cases are small.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from conftest import available

from tensorop.backends import execute, open_backend
from tensorop.backends.opencl import OpenCLBackend, drivers, plans, ptx, tiles, transfers
from tensorop.ops import find_operator
from tensorop.ops.kernel.expr import apply, load, take
from tensorop.ops.kernel.launches import Convolve, Factor, Fold, Map, Pool, Reduce, Window, copy
from tensorop.ops.kernel.numerics import greater
from tensorop.ops.kernel.views import argument
from tensorop.tensors.dtypes import FLOAT32, INT32, parse_dtype
from tensorop.tensors.errors import Unsupported
from tensorop.tensors.quant import parse_quant
from tensorop.tensors.rounding import encode
from tensorop.tensors.subnormals import are_subnormal
from tensorop.tensors.tensor import Tensor, as_tensor


@cache
def backend(**traits):
    available("opencl")
    handle = drivers.find_device(None)
    traits = {"gpu": True, "specialized_outputs": 0, "compute_units": 2, **traits}
    return OpenCLBackend(handle, replace(drivers.query(handle), **traits))


def draw(shape, dtype="int32", seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def check(describe, inputs, expected, **traits):
    """Run describe(out, *inputs) into an array whose every element starts wrong."""
    expected = np.asarray(expected, order="C")
    out = np.asarray(~expected.view(f"u{expected.itemsize}")).view(expected.dtype)
    arrays = [out, *inputs]
    views = [argument(slot, as_tensor(array).spec) for slot, array in enumerate(arrays)]
    backend(**traits).run_launches([describe(*views)], arrays)
    np.testing.assert_array_equal(out, expected, strict=True)


BOTH_WIDTHS = pytest.mark.parametrize("far", [1 << 30, 0], ids=["32-bit", "64-bit"])


@BOTH_WIDTHS
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_map_broadcasts_and_ends_raggedly(dtype, far):
    shapes = [((), ()), ((37,), (37,)), ((3, 32), (32,)), ((3, 32), (3, 1)), ((5, 19), (19,))]
    shapes += [((23, 3), (3,)), ((2, 1, 3, 1, 2), (3, 1, 18, 1))]
    for first, second in shapes:
        a, b = draw(first, dtype), draw(second, dtype, 1)
        check(lambda out, a, b: Map(out, load(a) + load(b)), [a, b], a + b, long_positions=far)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_map_transposes_slices_and_reverses(dtype):
    x = draw((3, 37, 20), dtype)
    for perm in [(0, 2, 1), (2, 1, 0), (2, 0, 1), (1, 0, 2)]:
        check(lambda out, x, perm=perm: copy(out, x.transpose(*perm)), [x], x.transpose(perm))
    check(lambda out, x: copy(out, x.slice(2, 1, 16)), [x], x[..., 1:17])
    check(lambda out, x: copy(out, x.slice(2, 19, 10, -2)), [x], x[..., ::-2])


def test_large_arrays_travel_in_pieces(monkeypatch):
    monkeypatch.setattr(transfers, "_PIECE_BYTES", 100)
    monkeypatch.setattr(transfers, "_PIECES", 10)
    x = draw(1234)
    check(lambda out, x: Map(out, load(x) + load(x)), [x], x + x, compute_units=3)


def test_map_takes_elements_by_offset():
    x, rows = draw((7, 10)), np.array([[6], [0], [3]])

    def gather(out, x, rows):
        return Map(out, take(x.slice(0, 0, 1), load(rows) * 10))

    check(gather, [x, rows], x[rows[:, 0]])


REDUCTIONS = [
    ((5, 67), (1,)),
    ((67, 5), (0,)),
    ((3, 6, 4, 7), (1, 3)),
    ((300, 2), (1,)),
    ((2, 1100), (1,)),
    ((4, 0), (1,)),
    ((3, 1), (1,)),
]


def summed(out, x, axes):
    return Reduce(out, x.shape, axes, [Fold(lambda a, b: a + b, 0, lambda: load(x))], lambda s: s)


@BOTH_WIDTHS
def test_reduce_folds_any_axes(far):
    for shape, axes in REDUCTIONS:
        x = draw(shape)
        expected = x.sum(axes, "int32", keepdims=True)
        check(lambda out, x, axes=axes: summed(out, x, axes), [x], expected, long_positions=far)


def test_reduce_cuts_a_long_fold_into_parts():
    x, view = draw(9001), argument(1, as_tensor(draw(9001)).spec)
    assert (
        len(plans.plan(backend(group_size=32).device, [summed(view.slice(0, 0, 1), view, (0,))]))
        > 1
    )
    check(
        lambda out, x: summed(out, x, (0,)), [x], x.sum(keepdims=True, dtype="int32"), group_size=32
    )


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS[:5])
def test_reduce_chains_folds_and_spreads_the_result(shape, axes):
    def describe(out, x):
        folds = [
            Fold(greater, 0, lambda: load(x)),
            Fold(lambda a, b: a + b, 0, lambda top: top - load(x)),
        ]
        return Reduce(out, shape, axes, folds, lambda top, gaps: load(x) * top + gaps)

    x = draw(shape)
    top = x.max(axes, keepdims=True)
    check(describe, [x], x * top + (top - x).sum(axes, "int32", keepdims=True))


@pytest.mark.parametrize("large", [0, 1 << 20], ids=["unrolled", "looped"])
def test_pool_counts_padding_as_neutral(large):
    x = -1 - draw((2, 11, 9))
    padded = np.pad(x, ((0, 0), (1, 2), (2, 1)), constant_values=-1000)
    taps = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, :, :, ::2]
    window = Window((3, 2), (2, 1), (1, 2), (1, 2))

    def describe(out, x):
        return Pool(out, x, window, lambda x: x, greater, INT32.min, lambda top: top)

    check(describe, [x], taps.max((-2, -1)), specialized_outputs=large)


def convolution(x_shape, weight_shape, dtype="float32", weight_type=None, **params):
    """A job on small whole numbers, which every order of summation adds exactly."""
    rng = np.random.default_rng(0)

    def operand(shape, name, quant=None):
        dtype = parse_dtype(name)
        if dtype.is_float:
            return Tensor(encode(rng.integers(-3, 4, shape).astype("f8"), dtype), dtype)
        codes = rng.integers(dtype.min, dtype.max, shape, dtype.storage, endpoint=True)
        return Tensor(codes, dtype, quant and parse_quant(quant))

    filters = weight_shape[0]
    if weight_type:
        per_filter = {"scale": [0.5 + n / 64 for n in range(filters)], "axis": 0}
        per_filter["zero_point"] = [n % 5 for n in range(filters)]
        inputs = [operand(x_shape, dtype, "0.5,7"), operand(weight_shape, weight_type, per_filter)]
        inputs.append(as_tensor(draw(filters)))
    else:
        inputs = [operand(shape, dtype) for shape in (x_shape, weight_shape, (filters,))]
    out_quant = parse_quant("900,9") if weight_type and "to" not in params else None
    return find_operator("conv2d").bind([x.spec for x in inputs], params, out_quant), inputs


def check_convolution(job, inputs, templates, **traits):
    device = backend(**traits).device
    assert [dispatch.template for dispatch in plans.plan(device, job.launches())] == templates
    expected = execute(job, inputs, open_backend("reference"))
    out = ~expected.data.view(f"u{expected.dtype.size}")
    actual = execute(job, inputs, backend(**traits), out.view(expected.data.dtype))
    np.testing.assert_array_equal(actual.values(), expected.values())


PRODUCT = ["pack", "gemm"]
CORRECTED = ["reduce", "window", *PRODUCT]
NHWC, CODES = {"layout": "nhwc"}, {"dtype": "uint8", "weight_type": "int8"}
HALF = {"dtype": "float16"}
RAW_CODES = {"dtype": "int8", "weight_type": "uint8", "to": "int32"}
CONVOLUTIONS = {
    "few channels": (["window"], (2, 2, 9, 7), (3, 2, 3, 2), {"pad": (1, 2, 0, 1)}),
    "one tap": (["window"], (2, 3, 9, 5), (2, 3, 1, 1), {"stride": (1, 2)}),
    "depthwise": (["window"], (1, 9, 8, 5), (5, 3, 3, 1), {"groups": 5, "stride": 2} | NHWC),
    "thin codes": (["window"], (1, 2, 6, 5), (3, 2, 3, 3), {"pad": 1} | CODES),
    "padded": (PRODUCT, (2, 5, 6, 7), (17, 5, 3, 2), {"pad": (1, 2, 0, 1), "dilation": (1, 2)}),
    "subsampled": (PRODUCT, (1, 19, 9, 8), (18, 19, 1, 1), {"stride": 2}),
    "grouped": (PRODUCT, (1, 7, 9, 16), (34, 2, 2, 8), {"groups": 2, "stride": (1, 2)} | NHWC),
    "float16": (PRODUCT, (1, 9, 5, 7), (19, 9, 2, 2), {"dtype": "float16"}),
    "bfloat16": (PRODUCT, (1, 4, 5, 42), (20, 1, 1, 42), {"dtype": "bfloat16"} | NHWC),
    "float64": (PRODUCT, (1, 5, 5, 7), (19, 5, 2, 2), {"dtype": "float64"}),
    "codes": (CORRECTED, (1, 18, 4, 5), (17, 18, 2, 2), {"pad": 1} | CODES),
    "grouped codes": (CORRECTED, (1, 60, 6, 6), (34, 30, 3, 3), {"groups": 2} | CODES),
    "raw codes": (CORRECTED, (1, 5, 5, 3), (17, 3, 3, 3), {"pad": 1} | RAW_CODES | NHWC),
    "long and thin": (["reduce"], (1, 70, 1, 2), (3, 70, 1, 1), CODES),
    "thin, in parts": (["reduce"] * 3 + ["map"], (1, 70001, 1, 1), (1, 70001, 1, 1), {}),
    "few pixels": (["thin"], (1, 3, 7, 260), (83, 1, 1, 260), NHWC),
    "few filters": (["thin"], (1, 5, 7, 1024), (10, 1, 1, 512), {"groups": 2} | HALF | NHWC),
    "in parts": ([*PRODUCT, "map"], (1, 1030, 4, 4), (16, 1030, 1, 1), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    if name == "float64" and not backend().device.float64:
        pytest.skip("the OpenCL device has no float64")
    templates, *shapes, params = CONVOLUTIONS[name]
    check_convolution(*convolution(*shapes, **params), templates)


@pytest.mark.parametrize("name", ["few channels", "padded"])
def test_convolution_with_64_bit_positions(name):
    templates, *shapes, params = CONVOLUTIONS[name]
    check_convolution(*convolution(*shapes, **params), templates, long_positions=0)


def test_product_of_two_widths():
    """16-bit attention multiplies float32 probabilities by its values."""
    x, weights = draw((16, 20, 1, 1), "float32"), draw((17, 20, 1, 1), "float16")

    def describe(out, x, weights):
        return Convolve(out, Factor(x), Factor(weights), Window((1, 1)), FLOAT32, lambda s: s)

    check(describe, [x, weights], np.einsum("nchw,ochw->nohw", x, weights))


def test_every_tile_that_the_device_may_get(monkeypatch):
    forms = [(tile, "float32") for tile in tiles.PORTABLE]
    if backend().device.matrix_units:
        forms += [(tile, "float16") for tile in tiles.MATRIX]
    if backend().device.warpgroups:
        forms += [(tiles.for_warpgroups(tile), "float16") for tile in tiles.MATRIX]
    for tile, dtype in forms:
        monkeypatch.setattr(tiles, "choose", lambda *_, tile=tile: (tile, 1))
        shapes = (1, 300, 1, tile.rows + 1), (tile.columns + 1, 300, 1, 1)
        check_convolution(*convolution(*shapes, dtype), PRODUCT)
        if dtype == "float16":  # matrix units read aligned factors in place
            shapes = (1, 1, tile.columns + 1, 304), (tile.rows + 1, 1, 1, 304)
            check_convolution(*convolution(*shapes, **HALF, **NHWC), ["gemm"])
            check_convolution(
                *convolution(*shapes, **CODES, **NHWC), ["reduce", "reduce", "window", "gemm"]
            )


def test_hopper_instructions_are_restored_or_the_program_is_refused():
    text = f".target sm_90, texmode_independent\n{ptx.HOPPER_ONLY}wgmma.fence;".encode()
    assert ptx.for_hopper(text) == b".target sm_90a, texmode_independent\nwgmma.fence;"
    with pytest.raises(Unsupported, match="PTX"):
        ptx.for_hopper(b"\x7fELF")


@pytest.mark.parametrize("exact_division", [False, None], ids=["in integers", "as queried"])
def test_division_and_square_root_round_correctly(exact_division):
    traits = {} if exact_division is None else {"exact_division": exact_division}
    edges = [0, 1, 2, 3, 5, 0x7FFFFF, 0x800000, 0x800001, 0x3F7FFFFF, 0x3F800000, 0x40000000]
    edges += [0x40400000, 0x40800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000]
    edges = np.array(edges + [bits | 1 << 31 for bits in edges], "u4")
    pairs = np.random.default_rng(0).integers(0, 2**32, (2, 3000), "u4")
    a, b = np.hstack([pairs, np.reshape(np.meshgrid(edges, edges), (2, -1))]).view("f4")
    with np.errstate(all="ignore"):
        if not backend().device.subnormals:
            normal = ~np.any([are_subnormal(x) for x in (a, b, a / b.astype("f8"))], axis=0)
            a, b = a[normal], b[normal]
        check(lambda out, a, b: Map(out, load(a) / load(b)), [a, b], a / b, **traits)
        check(lambda out, a: Map(out, apply("sqrt", load(a))), [a], np.sqrt(a), **traits)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_every_quotient_of_bytes(dtype):
    a = np.arange(256).astype(dtype)[:, None]
    b = a[(a != 0) & (a != -1)]
    check(lambda out, a, b: Map(out, load(a) / load(b)), [a, b], np.trunc(a / b).astype(dtype))
