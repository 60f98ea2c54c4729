"""A benchmark row, and the same work in numpy, PyTorch and onnxruntime."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import torch

THREADS = len(os.sched_getaffinity(0))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = (np.dtype("float16"), BFLOAT16)

torch.set_num_threads(THREADS)
onnxruntime.set_default_logger_severity(4)


@dataclass
class Onnx:
    """One node. An input is the index of one of the row's, or a constant array.

    Inputs listed in `weights` become constants too, which onnxruntime packs ahead of time.
    """

    op: str
    attributes: dict = field(default_factory=dict)
    inputs: tuple = ()
    weights: tuple = ()


@dataclass
class Row:
    op: str
    label: str
    inputs: Callable[[], list]
    params: dict = field(default_factory=dict)
    numpy: Callable | None = None
    torch: Callable | None = None
    onnx: Onnx | None = None
    operations: float = 0  # arithmetic, where that and not memory is the limit
    backend: str = "numba"
    group: str = ""  # a summary of its own


def draw(dtype, *shape, low=None, high=None):
    """Random data. Floats are 0.5 to 2 unless told otherwise, and integers never 0 or -1."""
    dtype = BFLOAT16 if dtype == "bfloat16" else np.dtype(dtype)
    rng = np.random.default_rng()
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        top = np.iinfo(dtype).max if high is None else high
        return rng.integers(1 if low is None else low, top, shape, dtype, endpoint=True)
    low, high = (0.5, 2) if low is None else (low, high)
    return (rng.random(shape, np.float32) * (high - low) + low).astype(dtype)


def as_torch(array):
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def session(node, arrays):
    names, constants, fed = [], [], {}
    for position, source in enumerate(node.inputs or range(len(arrays))):
        names.append("" if source is None else f"in{position}")
        if isinstance(source, int) and source not in node.weights:
            fed[names[-1]] = arrays[source]
        elif source is not None:
            value = arrays[source] if isinstance(source, int) else np.asarray(source)
            constants.append(onnx.numpy_helper.from_array(value, names[-1]))
    helper = onnx.helper
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in fed.items()
    ]
    made = helper.make_node(node.op, names, ["out"], **node.attributes)
    graph = helper.make_graph([made], "g", declared, [onnx.ValueInfoProto(name="out")], constants)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    runner = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: runner.run(None, fed)


def peers(row, arrays):
    """Yield (name, call) for each peer that can do the row."""
    tensors = [as_torch(array) for array in arrays]
    makers = {}
    if row.numpy:
        makers["numpy"] = lambda: lambda: row.numpy(*arrays)
    if row.torch:
        makers["torch"] = lambda: lambda: row.torch(*tensors)
    if row.torch and arrays and arrays[0].dtype in HALVES and "to" not in row.params:
        narrow = tensors[0].dtype
        makers["torch via f32"] = lambda: (
            lambda: row.torch(*(tensor.float() for tensor in tensors)).to(narrow)
        )
    if row.onnx:
        makers["onnxruntime"] = lambda: session(row.onnx, arrays)
    for name, make in makers.items():
        try:
            call = make()
            call()
        except Exception:  # each library has its own way to say that it lacks a type
            continue
        yield name, call
