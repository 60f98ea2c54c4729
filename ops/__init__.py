"""The operators: one declaration each, from which options, help, kernels and checks follow."""

from importlib import import_module

from ..tensors.errors import TensoropError, unknown
from .declaration import DECLARED, Job, Operator

__all__ = ["Job", "Operator", "all_operators", "find_operator", "get_operator"]

# A command starts sooner if it imports one family. An operator that is not listed here is found
# too, by importing them all.
FAMILIES = {
    "activation": "elu geglu gelu hard_sigmoid hard_swish leaky_relu relu sigmoid silu softplus "
    "swiglu tanh",
    "attention": "attention rope",
    "binary": "add div max min mul pow prelu squared_difference sub",
    "calibration": "dynamic_quantize",
    "conversion": "cast depth_convert",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "generation": "random",
    "indexing": "gather_elements gather_nd scatter_elements scatter_nd",
    "logic": "and bit_shift equal greater greater_or_equal less less_or_equal not not_equal or xor",
    "matrix": "fully_connected matmul",
    "movement": "concat depth_to_space expand reshape space_to_depth split tile transpose",
    "normalization": "batch_norm group_norm instance_norm l2_normalize layer_norm log_softmax "
    "rms_norm softmax",
    "pooling": "avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d",
    "quantization": "block_quantize dequantize quantize rescale table",
    "reduction": "argmax argmin cumsum reduce_max reduce_mean reduce_min reduce_prod reduce_sum",
    "resampling": "resize",
    "selection": "gather pad slice sort topk where",
    "unary": "abs ceil clip cos erf exp floor log neg reciprocal round rsqrt sin sqrt",
}
# What frameworks call them, for the hint after an unknown name.
_KNOWN_ELSEWHERE_AS = {
    "attention": "sdpa scaled_dot_product_attention",
    "clip": "clamp",
    "concat": "cat concatenate",
    "conv2d": "conv",
    "fully_connected": "linear dense gemm",
    "matmul": "mm bmm dot",
    "reduce_mean": "mean",
    "reduce_sum": "sum",
    "resize": "interpolate upsample",
    "silu": "swish",
    "transpose": "permute",
}


def all_operators() -> dict[str, Operator]:
    for family in FAMILIES:
        import_module(f".families.{family}", __name__)
    return DECLARED


def get_operator(name: str) -> Operator | None:
    if name in DECLARED:
        return DECLARED[name]
    for family, members in FAMILIES.items():
        if name in members.split():
            import_module(f".families.{family}", __name__)
            return DECLARED[name]
    return all_operators().get(name)


def find_operator(name: str) -> Operator:
    if op := get_operator(name):
        return op
    for ours, theirs in _KNOWN_ELSEWHERE_AS.items():
        if str(name).lower() in theirs.split():
            raise TensoropError(f"unknown operator {name!r}; did you mean {ours!r}?")
    raise unknown("operator", name, all_operators())


def __getattr__(name: str) -> dict[str, Operator]:
    """`OPERATORS` holds them all, by name."""
    if name != "OPERATORS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return all_operators()
