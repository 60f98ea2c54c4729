"""ONNX's attention and rotary embedding in terms of ours."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..tensors.errors import TensoropError
from ..tensors.tensor import Tensor
from .graph import Lowering, Node, padded
from .steps import Operand, Step, result, step


def _in_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, sequence, heads * depth] as [batch, sequence, heads, depth]."""
    return x.reshaped((*x.shape[:2], heads, -1))


def _swapped(x: Tensor) -> Tensor:
    return replace(x, data=x.data.swapaxes(1, 2))


def _attention(node: Node, q: Tensor, k: Tensor, v: Tensor, *more: Any) -> list[Operand]:
    attributes, is_flat = node.attributes, q.data.ndim == 3
    mask, past_keys, past_values, lengths = padded(more, 4)
    if is_flat:
        q = _in_heads(q, attributes["q_num_heads"])
        k, v = (_swapped(_in_heads(x, attributes["kv_num_heads"])) for x in (k, v))
    presents: list[Operand] = [k, v]
    if past_keys:
        presents = [step("concat", past_keys, k, axis=2), step("concat", past_values, v, axis=2)]
        k, v = (result(x, "acl") for x in presents)
    if mask and (short := k.shape[2] - mask.shape[-1]) > 0:
        hidden = -np.inf if mask.dtype.is_float else 0
        mask = result(step("pad", mask, pads=(0, short), axes=-1, constant_value=hidden), "acl")
    corner = "bottom_right" if lengths else "top_left"
    reach = tuple(attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    is_placed = attributes.get("is_causal") or reach != (-1, -1)
    params = {
        "causal": corner if attributes.get("is_causal") else "none",
        "offset": past_keys.shape[2] if past_keys and is_placed else None,
        "window": reach,
        "scale": attributes.get("scale"),
        "softcap": attributes.get("softcap") or None,
    }
    if not is_flat:
        return [step("attention", q, k, v, mask, lengths, **params), *presents]
    out = step("attention", q, _swapped(k), _swapped(v), mask, lengths, layout="bshd", **params)
    return [out.reshaped((*q.shape[:2], -1)), *presents]


def _rotary_embedding(node: Node, x: Tensor, cos: Tensor, sin: Tensor, ids: Any = None) -> Step:
    attributes, is_flat = node.attributes, x.data.ndim == 3
    if ids:
        cos, sin = (result(step("gather", table, ids), "acl") for table in (cos, sin))
    if is_flat and not attributes.get("num_heads"):
        raise TensoropError("it does not say how many heads there are")
    out = step(
        "rope",
        _in_heads(x, attributes["num_heads"]) if is_flat else x,
        cos,
        sin,
        pairing="interleaved" if attributes.get("interleaved") else "half",
        rotary_dim=attributes.get("rotary_embedding_dim") or None,
        layout="bshd" if is_flat else "bhsd",
    )
    return out.reshaped(x.shape)


ATTENTION: dict[str, Lowering] = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
