"""ONNX's operators in terms of ours. Most differ only in what is an input and what an attribute."""

import math
import re
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ..tensors.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, find_dtype
from ..tensors.errors import TensoropError, require
from ..tensors.rounding import encode
from ..tensors.tensor import Tensor, as_tensor
from .graph import Lowering, Node
from .steps import Operand, Step, check_size, step, steps

# Attributes that go by other names here.
_ATTRIBUTES = {
    "strides": "stride",
    "dilations": "dilation",
    "pads": "pad",
    "kernel_shape": "kernel",
    "group": "groups",
    "num_groups": "groups",
}
# Those that have no bearing on our results.
_IGNORED = ("opset", "stash_type", "momentum", "sorted", "storage_order")
# Values that ask for nothing special, of attributes that we lack or spell otherwise.
_NEUTRAL = {"training_mode": 0, "spatial": 1, "p": 2, "antialias": 0, "auto_pad": "NOTSET"}


def _params(node: Node, *handled: str) -> dict[str, Any]:
    params = {}
    for name, value in node.attributes.items():
        is_neutral = name in _NEUTRAL and value == _NEUTRAL[name]
        if not (is_neutral or name in _IGNORED or name in handled):
            params[_ATTRIBUTES.get(name, name)] = value
    return params


def _plain(op: str, *parameters: str) -> Lowering:
    """`parameters` name the inputs after the first, which older opsets have as attributes."""

    def lower(node: Node, *inputs: Tensor | None) -> list[Operand]:
        given = {name: x for name, x in zip(parameters, inputs[1:], strict=False) if x}
        params: dict[str, Any] = _params(node) | given
        return list(steps(op, *(inputs[:1] if parameters else inputs), **params))

    return lower


def _filled(value: float, dtype: DType) -> Tensor:
    data = encode(np.array(float(value)), dtype) if dtype.is_float else value
    return Tensor(np.array(data, dtype.storage), dtype)


def dtype_of(code: int) -> DType:
    return find_dtype(require("onnx").helper.tensor_dtype_to_np_dtype(code).name)


def _axes(node: Node, given: Tensor | None) -> Any:
    return tuple(given.values().ravel().tolist()) if given else node.attributes.get("axes")


def _identity(node: Node, x: Tensor, *unused: Tensor) -> Step:
    return step("reshape", x, shape=x.shape, allowzero=True)


def _dropout(node: Node, x: Tensor, ratio: Any = None, training: Tensor | None = None) -> Step:
    if training and training.data.any() and (not ratio or ratio.data.any()):
        raise TensoropError("it draws random numbers")
    return _identity(node, x)


def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Step:
    function: Any = np.squeeze if node.op == "Squeeze" else np.expand_dims
    chosen = _axes(node, axes)
    return _identity(node, replace(x, data=function(x.data, chosen and tuple(chosen))))


def _flatten(node: Node, x: Tensor) -> Step:
    axis = node.attributes.get("axis", 1)
    return _identity(node, x.reshaped((math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))))


def _softmax(op: str, node: Node, x: Tensor) -> Step:
    if node.attributes["opset"] >= 13:
        return step(op, x, **_params(node))
    axis = node.attributes.get("axis", 1)  # and all later axes count as one
    return step(op, x.reshaped((*x.shape[:axis], math.prod(x.shape[axis:])))).reshaped(x.shape)


def _cast(node: Node, x: Tensor, like: Tensor | None = None) -> Step:
    to = like.dtype if like else dtype_of(node.attributes["to"])
    if to is BOOL:
        return step("not_equal", x, _filled(0, x.dtype))
    if not to.is_float:
        return step("cast", x, to=to, policy="wrap", rounding="toward_zero")
    if to.name == "float8_e8m0fnu" and node.attributes.get("round_mode") != "nearest":
        raise TensoropError("it rounds up or down to a power of two")
    saturates = to.size == 1 and node.attributes.get("saturate", 1)
    return step("cast", x, to=to, policy="saturate" if saturates else "wrap")


def _folded(op: str, node: Node, first: Tensor, *others: Tensor) -> Operand:
    start: Operand = first
    return reduce(partial(step, op), others, start) if others else _identity(node, first)


def _mean(node: Node, *inputs: Tensor) -> Step:
    return step("div", _folded("add", node, *inputs), _filled(len(inputs), inputs[0].dtype))


def _pow(node: Node, a: Tensor, b: Tensor) -> Step:
    if a.dtype.is_float:
        exponent = Tensor(encode(b.real_values(), a.dtype), a.dtype)
        if np.array_equal(exponent.values(), b.values(), equal_nan=True):
            return step("pow", a, exponent)
    power = step("pow", *(Tensor(x.real_values(), FLOAT64) for x in (a, b)))
    rounding = "half_even" if a.dtype.is_float else "toward_zero"
    return step("cast", power, to=a.dtype, policy="wrap", rounding=rounding)


def _gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Step:
    alpha, beta = (node.attributes.get(name, 1) for name in ("alpha", "beta"))
    x = replace(a, data=a.data.mT) if node.attributes.get("transA") else a
    weights = b if node.attributes.get("transB") else replace(b, data=b.data.T)
    if c and alpha == beta == 1 and c.shape in (weights.shape[:1], (1, weights.shape[0])):
        return step("fully_connected", x, weights, c.reshaped((-1,)))
    out = step("fully_connected", x, weights)
    if alpha != 1:
        out = step("mul", out, _filled(alpha, a.dtype))
    return step("add", out, step("mul", c, _filled(beta, a.dtype))) if c else out


def window(op: str, node: Node, x: Tensor, *operands: Tensor | None, **more: Any) -> Step:
    params = _params(node, "auto_pad", "output_shape") | more
    rank, auto = x.data.ndim - 2, node.attributes.get("auto_pad", "")
    if operands:
        params.pop("kernel", None)
    if auto.startswith("SAME"):
        params["pad"] = "same" if auto == "SAME_UPPER" else "same_lower"
    if sizes := node.attributes.get("output_shape"):
        whole = step(f"{op}{rank}d", x, *operands, **params | {"pad": 0})
        excess = np.subtract(whole.shape[2:], sizes[-rank:])
        crop = np.maximum(excess, 0)
        before = crop // 2 if auto == "SAME_UPPER" else crop - crop // 2
        params["pad"] = (*before, *crop - before)
        params["output_padding"] = crop - excess + params.get("output_padding", 0)
    return step(f"{op}{rank}d", x, *operands, **params)


def _global_pool(op: str, node: Node, x: Tensor) -> Step:
    return step(op, x, axes=tuple(range(2, x.data.ndim)))


def _pad(node: Node, x: Tensor, pads: Any = None, value: Any = None, axes: Any = None) -> Step:
    fill = value.values().item() if value else node.attributes.get("value")
    pads, mode = pads or node.attributes["pads"], node.attributes.get("mode")
    return step("pad", x, pads=pads, mode=mode, constant_value=fill, axes=axes)


def _resize(node: Node, x: Tensor, *inputs: Tensor | None) -> Step:
    params = _params(node, "keep_aspect_ratio_policy", "extrapolation_value")
    if node.attributes["opset"] < 11:
        inputs = (None, *inputs)
        params["coordinate_transformation_mode"] = "asymmetric"
        if params.get("mode", "nearest") == "nearest":
            params["nearest_mode"] = "floor"
    for name, given in zip(("scales", "sizes"), inputs[1:], strict=False):
        if given and given.data.size:
            params[name] = given.values()
    if (policy := node.attributes.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        shape = np.array(x.shape)[params.get("axes", ...)]
        scale = (min if policy == "not_larger" else max)(params["sizes"] / shape)
        params["sizes"] = (scale * shape + 0.5).astype(int)
    return step("resize", x, **params)


def _split(node: Node, x: Tensor, sizes: Tensor | None = None) -> list[Operand]:
    given = sizes or node.attributes.get("split")
    parts = None if given else len(node.outputs)
    return list(steps("split", x, axis=node.attributes.get("axis"), sizes=given, parts=parts))


def _top_k(node: Node, x: Tensor, k: Tensor | None = None) -> list[Operand]:
    count = k.values().item() if k else node.attributes["k"]
    return list(steps("topk", x, **_params(node) | {"k": count}))


def _swish(node: Node, x: Tensor) -> Step:
    if (alpha := node.attributes.get("alpha", 1)) == 1:
        return step("silu", x)
    return step("mul", x, step("sigmoid", step("mul", x, _filled(alpha, x.dtype))))


def _lp_normalization(node: Node, x: Tensor) -> Step:
    axis = node.attributes.get("axis", -1)
    if node.attributes.get("p", 2) == 2:
        return step("l2_normalize", x, axis=axis)
    total = step("reduce_sum", step("abs", x), axes=axis)
    return step("div", x, step("max", total, _filled(x.dtype.tiny, x.dtype)))


def _mish(node: Node, x: Tensor) -> Step:
    return step("mul", x, step("tanh", step("softplus", x)))


def _selu(node: Node, x: Tensor) -> Step:
    curve = step("elu", x, alpha=node.attributes.get("alpha", 1.6732632))
    return step("mul", curve, _filled(node.attributes.get("gamma", 1.050701), x.dtype))


def _norm(node: Node, x: Tensor, axes: Tensor | None = None) -> Step:
    is_narrow = x.dtype.is_float and x.dtype.size == 2  # and its squares would overflow
    wide = step("cast", x, to=FLOAT32, policy="wrap") if is_narrow else x
    terms = step("abs", wide) if node.op == "ReduceL1" else step("mul", wide, wide)
    out = step("reduce_sum", terms, **_params(node) | {"axes": _axes(node, axes)})
    out = step("sqrt", out) if node.op == "ReduceL2" else out
    return step("cast", out, to=x.dtype, policy="wrap") if is_narrow else out


def _einsum(node: Node, *factors: Tensor) -> Step:
    """As a batch of matrix products."""
    equation = node.attributes["equation"].replace(" ", "")
    if not (match := re.fullmatch(r"([A-Za-z]*),([A-Za-z]*)->([A-Za-z]+)", equation)):
        raise TensoropError("it is no product of two tensors whose output axes are named")
    left, right, out = match.groups()
    sizes = dict(zip(left + right, factors[0].shape + factors[1].shape, strict=True))
    batch = [axis for axis in out if axis in left and axis in right]
    rows, columns = ([axis for axis in out if axis not in other] for other in (right, left))
    summed = [axis for axis in left if axis not in out]

    def matrices(x: Tensor, axes: str, *groups: list[str]) -> Tensor:
        order = [axis for group in groups for axis in group]
        if sorted(order) != sorted(axes) or len(set(axes)) < len(axes):
            raise TensoropError("it takes a diagonal, or sums one factor alone")
        moved = replace(x, data=x.data.transpose([axes.index(axis) for axis in order]))
        return moved.reshaped(tuple(math.prod(map(sizes.__getitem__, group)) for group in groups))

    a = matrices(factors[0], left, batch, rows, summed)
    b = matrices(factors[1], right, batch, summed, columns)
    made = [*batch, *rows, *columns]
    product = step("matmul", a, b).reshaped(tuple(sizes[axis] for axis in made))
    if made == list(out):
        return product
    return step("transpose", product, perm=[made.index(axis) for axis in out])


def _is_infinite(node: Node, x: Tensor) -> Tensor:
    above, below = (node.attributes.get(f"detect_{side}", 1) for side in ("positive", "negative"))
    return as_tensor(np.isinf(x.values()) & np.where(x.values() > 0, bool(above), bool(below)))


def _triangle(node: Node, x: Tensor, k: Tensor | None = None) -> Step:
    keep = np.triu if node.attributes.get("upper", 1) else np.tril
    kept = keep(np.ones(x.shape[-2:], bool), k.values().item() if k else 0)
    return step("where", as_tensor(kept), x, _filled(0, x.dtype))


@np.errstate(all="ignore")
def _remainder(node: Node, a: Tensor, b: Tensor) -> Tensor:
    check_size(math.prod(np.broadcast_shapes(a.shape, b.shape)))
    return as_tensor((np.fmod if node.attributes.get("fmod") else np.mod)(a, b))


def _shape(node: Node, x: Tensor) -> Tensor:
    sizes = x.shape[node.attributes.get("start") : node.attributes.get("end")]
    return Tensor(np.array(sizes if node.op == "Shape" else x.data.size, np.int64), INT64)


def _constant_of_shape(node: Node, shape: Tensor) -> Step:
    value = node.attributes.get("value", lambda: as_tensor(np.float32(0)))()
    return step("expand", value.reshaped(()), shape=shape)


def _range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Step:
    first, end, stride = (x.values().item() for x in (start, limit, delta))
    check_size(count := max(math.ceil((end - first) / stride), 0))
    places = step("cast", as_tensor(np.arange(count)), to=start.dtype)
    return step("add", step("mul", places, delta.reshaped(())), start.reshaped(()))


def _random(node: Node, *inputs: Tensor) -> Step:
    raise TensoropError("it draws random numbers")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


_SAME_NAME = (
    "Abs Add And BitShift Ceil Concat Cos DepthToSpace Div Elu Equal Erf Exp Floor Gather "
    "GatherElements GatherND Gelu Greater GreaterOrEqual HardSigmoid HardSwish LeakyRelu Less "
    "LessOrEqual Log Mul Neg Not Or Reciprocal Relu Round ScatterElements ScatterND Sigmoid Sin "
    "Softplus SpaceToDepth Sqrt Sub Tanh Transpose Where Xor"
)
_RENAMED = {
    **{name: name.lower() for name in ("ArgMax", "ArgMin", "MatMul", "PRelu")},
    **{f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor", "Not")},
    **{f"{kind}Normalization": f"{kind.lower()}_norm" for kind in ("Batch", "Layer", "RMS")},
    "InstanceNormalization": "instance_norm",
    "GroupNormalization": "group_norm",
    "SimplifiedLayerNormalization": "rms_norm",
    "DynamicQuantizeLinear": "dynamic_quantize",
    "Scatter": "scatter_elements",
    "com.microsoft.Gelu": "gelu",
}
_REDUCTIONS = ("Sum", "Mean", "Prod", "Min", "Max")

OPERATORS: dict[str, Lowering] = {
    **{name: _plain(_snake_case(name)) for name in _SAME_NAME.split()},
    **{name: _plain(op) for name, op in _RENAMED.items()},
    **{f"Reduce{name}": _plain(f"reduce_{name.lower()}", "axes") for name in _REDUCTIONS},
    "Clip": _plain("clip", "min", "max"),
    "CumSum": _plain("cumsum", "axis"),
    "Expand": _plain("expand", "shape"),
    "Reshape": _plain("reshape", "shape"),
    "Slice": _plain("slice", "starts", "ends", "axes", "steps"),
    "Tile": _plain("tile", "multiples"),
    "Conv": partial(window, "conv"),
    "ConvTranspose": partial(window, "conv_transpose"),
    "MaxPool": partial(window, "max_pool"),
    "AveragePool": partial(window, "avg_pool"),
    "GlobalAveragePool": partial(_global_pool, "reduce_mean"),
    "GlobalMaxPool": partial(_global_pool, "reduce_max"),
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "Sum": partial(_folded, "add"),
    "Min": partial(_folded, "min"),
    "Max": partial(_folded, "max"),
    "Mean": _mean,
    "Pow": _pow,
    "Gemm": _gemm,
    "Swish": _swish,
    "LpNormalization": _lp_normalization,
    "Mish": _mish,
    "Selu": _selu,
    "Einsum": _einsum,
    "Trilu": _triangle,
    "Mod": _remainder,
    "Sign": lambda node, x: as_tensor(np.sign(x)),
    "IsNaN": lambda node, x: step("not_equal", x, x),
    "IsInf": _is_infinite,
    "Pad": _pad,
    "Resize": _resize,
    "Split": _split,
    "TopK": _top_k,
    "Flatten": _flatten,
    "Identity": _identity,
    "Dropout": _dropout,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "NonZero": lambda node, x: as_tensor(np.argwhere(x.values()).T.astype(np.int64)),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _norm),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("Squeeze", "Unsqueeze"), _squeeze),
    **dict.fromkeys(("Shape", "Size"), _shape),
    **{f"Random{kind}{like}": _random for kind in ("Normal", "Uniform") for like in ("", "Like")},
}
