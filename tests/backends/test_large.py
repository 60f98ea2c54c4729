"""Sizes at which the backends block, split, stream and thread their work."""

import numpy as np
import pytest

import tensorop
from tensorop.tensors.dtypes import FLOAT32
from tensorop.tensors.rounding import ulp

QUANT = {"quant": {"x": "0.02,120", "weights": "0.01,131", "out": "3,128"}}
FIXED = {"quant": {"x": "q6", "weights": "q6"}}
SATURATING = {"quant": {"x": "q0", "weights": "q0"}}  # so the order of a sum shows

JOBS = {
    "streamed": ("div", "f4", [(4099, 1031), (1031,)], {}),
    "streamed narrowing": ("depth_convert", "i2", [(4099, 4111)], {"to": "int8"}),
    "short rows": ("min", "f4", [(70_001, 3), (3,)], {}),
    "tile": ("tile", "i1", [(40, 131, 27)], {"multiples": (3, 1, 7)}),
    "streamed tile": ("tile", "f4", [(131, 583)], {"multiples": (5, 4, 3)}),
    "transpose": ("transpose", "f4", [(3, 517, 701)], {"perm": (0, 2, 1)}),
    "to planes": ("transpose", "u1", [(301, 307, 3)], {"perm": (2, 0, 1)}),
    "deep": ("conv2d", "f4", [(2, 100, 15, 13), (70, 100, 3, 3), (70,)], {"pad": 1}),
    "deep nhwc": (
        "conv2d",
        "f4",
        [(2, 15, 13, 101), (70, 3, 3, 101)],
        {"pad": 1, "layout": "nhwc"},
    ),
    "wide": ("conv2d", "f2", [(2, 3, 301, 307), (9, 3, 5, 5)], {"stride": (1, 2), "pad": 2}),
    "streamed planes": ("conv2d", "f4", [(1, 1, 601, 603), (13, 1, 2, 2)], {}),
    "quantized": ("conv2d", "u1", [(2, 101, 23, 19), (37, 101, 3, 3)], {"pad": 1} | QUANT),
    "quantized nhwc": (
        "conv2d",
        "u1",
        [(2, 23, 19, 101), (37, 3, 3, 101)],
        {"layout": "nhwc"} | QUANT,
    ),
    "flipped codes": ("conv_transpose2d", "u1", [(3, 67, 1, 1), (67, 19, 3, 5)], QUANT),
    "fixed": ("conv2d", "i1", [(2, 101, 23, 19), (37, 101, 3, 3)], FIXED),
    "fixed depthwise": ("conv2d", "i1", [(2, 5, 43, 47), (5, 1, 3, 3)], {"groups": 5} | SATURATING),
    "depthwise": ("conv2d", "f4", [(3, 70, 29, 31), (70, 1, 3, 3)], {"pad": 1, "groups": 70}),
    "depthwise/2": (
        "conv2d",
        "u1",
        [(3, 70, 29, 31), (70, 1, 3, 3)],
        {"pad": 1, "groups": 70, "stride": 2} | QUANT,
    ),
    "large planes": ("conv2d", "f4", [(1, 2, 301, 307), (2, 1, 3, 3)], {"pad": 1, "groups": 2}),
    "small planes": (
        "conv2d",
        "f4",
        [(3, 70, 7, 9), (70, 1, 5, 5), (70,)],
        {"pad": 2, "groups": 70},
    ),
    "bands": ("avg_pool2d", "f2", [(2, 101, 99, 37)], {"kernel": 3, "pad": 1, "layout": "nhwc"}),
    "one long row": ("max_pool2d", "f4", [(1, 2, 1, 100_003)], {"kernel": (1, 3), "pad": (0, 1)}),
    "few filters": ("conv2d", "f4", [(2, 5, 67, 151), (7, 5, 3, 3)], {"pad": 1}),
    "reflected": ("pad", "f4", [(9, 31, 23, 29)], {"pads": (0, 0, 2, 3) * 2, "mode": "reflect"}),
    "tall": ("matmul", "f4", [(1201, 410), (410, 333)], {}),
    "by a vector": ("fully_connected", "f4", [(1, 1031), (1001, 1031), (1001,)], {}),
    "by many weights": ("fully_connected", "f4", [(37, 301), (150, 301), (150,)], {}),
    "by many codes": ("fully_connected", "u1", [(37, 301), (150, 301)], QUANT),
    "by weights": ("fully_connected", "f4", [(97, 1031), (301, 1031), (301,)], {}),
    "pool": ("max_pool2d", "f4", [(2, 9, 113, 111)], {"kernel": 3, "stride": 2, "pad": 1}),
    "sum of all": ("reduce_sum", "i4", [(1031, 1033)], {}),
    "sum of columns": ("reduce_sum", "i4", [(1031, 3, 1033)], {"axes": 0}),
    "a last column": ("reduce_sum", "i4", [(200, 1025)], {"axes": 0}),
    "last columns": ("argmax", "f4", [(143, 8, 257)], {"axis": 0}),
    "sum of a middle": ("reduce_sum", "i4", [(37, 129, 301)], {"axes": 1}),
    "max of one row": ("argmax", "f4", [(1_000_003,)], {}),
    "softmax": ("softmax", "f4", [(301, 1001)], {}),
    "softmax of columns": ("softmax", "f4", [(3, 101, 2001)], {"axis": 1}),
    "long rows": ("rms_norm", "f4", [(2, 300_001)], {}),
    "layer_norm": ("layer_norm", "f4", [(301, 769), (769,), (769,)], {}),
}


def job(name):
    op, dtype, shapes, params = JOBS[name]
    inputs = [
        tensorop.run("random", shape=s, dtype=np.dtype(dtype), seed=i) for i, s in enumerate(shapes)
    ]
    return op, inputs, params


@pytest.mark.parametrize("name", JOBS)
def test_agrees_with_the_reference(fast_backend, name):
    op, inputs, params = job(name)
    report = tensorop.validate(op, *inputs, backend=fast_backend, **params)
    assert report.passed, report.to_json()


@pytest.mark.parametrize("name", JOBS)
def test_no_bit_depends_on_the_thread_count(name):
    op, inputs, params = job(name)
    one, many = (tensorop.run(op, *inputs, backend="numba", threads=n, **params) for n in (1, 7))
    assert one.data.tobytes() == many.data.tobytes()


@pytest.mark.parametrize(
    ("op", "limit"),
    [("exp", 1.5), ("log", 1.5), ("sin", 2.5), ("cos", 2.5), ("tanh", 3), ("erf", 3)],
)
def test_vectorized_transcendentals_across_all_of_float32(op, limit):
    x = np.arange(0, 2**32, 9973).astype(np.uint32).view(np.float32)
    actual = tensorop.run(op, x, backend="numba").values()
    exact = tensorop.run(op, tensorop.run("cast", x, to="float64"), backend="reference").values()
    finite = np.abs(exact) <= FLOAT32.max
    assert (np.abs(actual[finite] - exact[finite]) / ulp(exact[finite], FLOAT32)).max() <= limit
    assert not np.isfinite(actual[~finite]).any()
