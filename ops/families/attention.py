"""Attention, and the rotation of its queries and keys."""

import math
from typing import Annotated, Literal

import numpy as np

from ...tensors.dtypes import BOOL, FLOATS, INT64, Array, DType
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant
from ...tensors.tensor import Spec, Tensor
from ..accuracy import Attended, Rotated, Rounder
from ..declaration import Alignment, Inputs, Job, Roles, operator
from ..drafts import Draft
from ..generic import Value, absolute
from ..kernel.attention import tiled_attention
from ..kernel.launches import Launch, Map, copy
from ..kernel.numerics import compute_type
from ..kernel.quantized import read, stored
from ..kernel.views import View
from ..kinds.elementwise import broadcast, common_type, result_type
from ..parameters import Count, Integer, OpenParams, Params, Real, Type, per_axis_syntax
from ..reference.attention import attend, head_axes, valid_lengths
from ..reference.codes import rounded

Layout = Annotated[
    Literal["bhsd", "bshd"], "The order of the axes: batch, heads, sequence and depth."
]
Reach = Annotated[tuple[int, int], per_axis_syntax(2, -1, "one number or two (left, right)")]


def _attention_rule(
    params: OpenParams,
    out_quant: Quant | None,
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None,
    lengths: Spec | None,
) -> Spec:
    shapes = f"q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if any(len(x.shape) != 4 for x in (q, k, v)):
        raise TensoropError(f"{shapes} must each have 4 axes: batch, heads, sequence and depth")
    (batch, heads, queries, depth), (_, key_heads, keys, _) = (
        [x.shape[axis] for axis in head_axes(params)] for x in (q, k)
    )
    if k.shape[:3] != v.shape[:3] or k.shape[::3] != (batch, depth) or not depth:
        raise TensoropError(f"{shapes}: k needs q's batch and depth, and v the first 3 axes of k")
    if not key_heads or heads % key_heads:
        raise TensoropError(
            f"{shapes}: in layout {params.layout}, {heads} heads cannot share {key_heads}"
        )
    scores = Spec(BOOL, (batch, heads, queries, keys))
    if mask and mask.dtype not in (BOOL, q.dtype, compute_type(q.dtype)):
        raise TensoropError(f"mask is bool, or {q.dtype} to be added, not {mask.dtype}")
    if mask and broadcast(mask, scores) != scores.shape:
        raise TensoropError(f"mask {list(mask.shape)} must broadcast to {list(scores.shape)}")
    if lengths and (not lengths.dtype.is_integer or lengths.shape != (batch,)):
        raise TensoropError(f"lengths are integers of shape [{batch}], not {lengths}")
    if (params.softcap or 0) < 0 or abs(params.offset or 0) >= 2**31:
        raise TensoropError("softcap must not be negative, and offset must lie within 2^31 of 0")
    if params.scale is None:
        params.update(scale=1 / math.sqrt(depth))
    return Spec(result_type(common_type(q, k, v), params.to), (*q.shape[:3], v.shape[3]))


def _attention_kernel(
    params: Params, out: View, q: View, k: View, v: View, mask: View | None, lengths: View | None
) -> list[Launch]:
    out, q, k, v = (view.transpose(*head_axes(params)) for view in (out, q, k, v))
    return tiled_attention(params, out, q, k, v, mask, lengths)


def _attention_alignment(job: Job) -> Alignment:
    """k and v stay whole but for the batch, and a piece finds its own heads and keys in them."""
    rank = len(job.specs["mask"].shape) if "mask" in job.names else 0
    axes: dict[str, list[int | None]] = {
        "q": [0, 1, 2, None],
        "mask": [*head_axes(job.params)[:3], None][4 - rank :],
        "lengths": [0],
    }
    uncut: list[int | None] = [0, None, None, None]
    sequence = head_axes(job.params)[2]
    return Alignment([axes.get(name, uncut) for name in job.names], [3], [sequence], is_placed=True)


def _sample_attention(draft: Draft) -> None:
    draft.vary("causal", "layout")
    batch, heads, group = (draft.size((1, 1, 2, 3), empty=False) for _ in range(3))
    queries, keys = draft.size(), draft.size()
    keys = draft.pick((keys, queries))
    depth, width = (draft.size((1, 8, 17, 64), empty=False) for _ in range(2))
    for shape in (
        (batch, heads * group, queries, depth),
        (batch, heads, keys, depth),
        (batch, heads, keys, draft.pick((depth, depth, width))),
    ):
        sizes = [shape[axis] for axis in head_axes(Params(draft.params))]
        draft.add_normal(sizes)
    for name, value in (("softcap", 2.5), ("scale", 0.5), ("window", draft.integers(-1, 20, 2))):
        if draft.integer(0, 3) == 0:
            draft.suggest(**{name: value})
    scores = [draft.pick((batch, 1)), draft.pick((heads * group, 1)), queries, keys]
    draft.add(scores[draft.integer(0, 2) :], draft.pick((BOOL, draft.dtype)))
    draft.inputs.append(Tensor(draft.rng.integers(keys // 2, keys + 1, batch), INT64))
    del draft.inputs[draft.integer(3, 5) :]


@operator(
    FLOATS,
    _attention_rule,
    _attention_kernel,
    lambda job, inputs: rounded(attend(job, inputs), job.out),
    sampler=_sample_attention,
    roles=Roles(alignment=_attention_alignment),
    accuracy=Attended(
        "what the scores and the sums lose, probabilities rounded to the operands' type, "
        "and half an ulp"
    ),
    check=valid_lengths,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    causal: Annotated[
        Literal["none", "top_left", "bottom_right"],
        "Hide the keys after a query's own, with the diagonal in this corner.",
    ] = "none",
    scale: Annotated[Real | None, "The factor on q k^T (default 1 / sqrt(depth))."] = None,
    softcap: Annotated[Real | None, "Scores become softcap * tanh(score / softcap)."] = None,
    window: Annotated[
        Reach | None, "The keys seen to the left and to the right of a query's own; -1 is all."
    ] = None,
    offset: Annotated[Integer | None, "The first query's own key, whatever the corner."] = None,
    layout: Layout = "bhsd",
    to: Annotated[Type | None, "The output's type: float32 for 16-bit operands."] = None,
) -> None:
    """softmax(scale * q k^T + mask) v, for each head.

    k and v may have fewer heads than q: with g times fewer, head h reads their head h // g. The
    mask broadcasts to [batch, heads, queries, keys] in either layout. A boolean one is true where
    a key is seen, and a float one is added after softcap. lengths counts each batch's valid keys.

    Query i's own key is i for top_left, as in PyTorch. For bottom_right it is i + keys - queries,
    as in FlashAttention, counting valid keys only. Without causal, a window goes by top_left, or
    with lengths by bottom_right, as in ONNX. A model's sliding window of W keys is W - 1 here.

    A query that sees no key gives zeros. Hidden keys have no effect, though on the fast backends
    a NaN or an infinity in v may spread unless it lies past the lengths.
    """


def _rope_rule(params: OpenParams, out_quant: Quant | None, x: Spec, cos: Spec, sin: Spec) -> Spec:
    if len(x.shape) != 4:
        raise TensoropError(f"x has 4 axes: batch, heads, sequence and depth, not {list(x.shape)}")
    batch, _, sequence, depth = (x.shape[axis] for axis in head_axes(params))
    if cos != sin or cos.shape[:-1] not in ((sequence,), (1, sequence), (batch, sequence)):
        raise TensoropError(
            f"in layout {params.layout}, cos and sin are both [{sequence}, N] or "
            f"[{batch}, {sequence}, N], not {cos} and {sin}"
        )
    if cos.dtype is not compute_type(x.dtype):
        common_type(x, cos)
    width = cos.shape[-1]
    rotated = params.rotary_dim or (depth if width == depth else 2 * width)
    if not 0 < rotated <= depth or rotated % 2 or width not in (rotated // 2, rotated):
        raise TensoropError(f"{width} angles cannot rotate {rotated} of {depth} elements in pairs")
    params.update(rotary_dim=rotated)
    return x


def _rope_kernel(params: Params, out: View, x: View, cos: View, sin: View) -> list[Launch]:
    out, x = (view.transpose(*head_axes(params)) for view in (out, x))
    pairs, rest = params.rotary_dim // 2, x.shape[3] - params.rotary_dim

    def member(view: View, which: int) -> View:
        if view.shape[-1] == pairs:
            return view
        if params.pairing == "half":
            return view.slice(-1, which * pairs, pairs)
        return view.slice(-1, which, pairs, 2)

    launches: list[Launch] = [copy(*(view.slice(3, 2 * pairs, rest) for view in (out, x)))]
    for which in (0, 1):
        c, s = (read(member(view.expand(-3), which)) for view in (cos, sin))
        own, other = read(member(x, which)) * c, read(member(x, 1 - which)) * s
        launches.append(Map(member(out, which), stored(own + other if which else own - other, out)))
    return launches


def _rope_factors(job: Job, inputs: Inputs) -> list[Array]:
    """a, cos, b and sin, with out = a * cos + b * sin."""
    a, cos, sin = (x.values() for x in inputs)
    rotated, pairs = job.params.rotary_dim, job.params.rotary_dim // 2
    first, second = slice(0, pairs), slice(pairs, rotated)
    if job.params.pairing == "interleaved":
        first, second = slice(0, rotated, 2), slice(1, rotated, 2)
    b = np.zeros(a.shape)
    b[..., first], b[..., second] = -a[..., second], a[..., first]

    def spread(angles: Array, rest: float) -> Array:
        full = np.full((*angles.shape[:-1], a.shape[3]), rest)
        for members in (first, second):
            full[..., members] = angles if angles.shape[-1] == pairs else angles[..., members]
        return np.expand_dims(full, -3 if job.params.layout == "bhsd" else -2)

    return [a, spread(cos, 1.0), b, spread(sin, 0.0)]


def _rope_error(params: Params, dtype: DType, result: Value, *factors: Value) -> Value:
    a, cos, b, sin = factors
    return 1.5 * dtype.roundoff * (absolute(a * cos) + absolute(b * sin)) + 2 * dtype.tiny


def _rope_steps(
    params: Params, round: Rounder, a: Value, cos: Value, b: Value, sin: Value
) -> Value:
    return round(a * round(cos)) + round(b * round(sin))


def _rope_alignment(job: Job) -> Alignment:
    angles = [0, head_axes(job.params)[2], None][-len(job.inputs[1].shape) :]
    return Alignment([range(4), angles, angles], whole=[3])


def _sample_rope(draft: Draft) -> None:
    draft.vary("pairing", "layout")
    batch, heads, sequence = draft.size((1, 2, 3)), draft.size((1, 2, 5)), draft.size()
    pairs = max(1, draft.params.get("rotary_dim", 0) // 2 or draft.size((1, 4, 17, 32)))
    shape = batch, heads, sequence, 2 * pairs + draft.pick((0, 0, 6))
    draft.add([shape[axis] for axis in head_axes(Params(draft.params))])
    angles = draft.rng.uniform(0, 7, (batch, sequence, pairs)[draft.integer(0, 1) :])
    draft.add_floats(np.cos(angles))
    draft.add_floats(np.sin(angles))


@operator(
    FLOATS,
    _rope_rule,
    _rope_kernel,
    sampler=_sample_rope,
    roles=Roles(alignment=_rope_alignment),
    accuracy=Rotated(
        "1.5 unit roundoffs of each product, and half an ulp",
        _rope_error,
        {"each product": _rope_steps},
        factors=_rope_factors,
    ),
)
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    pairing: Annotated[
        Literal["half", "interleaved"], "Pair i with i + rotary_dim / 2, or 2i with 2i + 1."
    ] = "half",
    rotary_dim: Annotated[
        Count | None, "How many leading elements rotate (default as many as cos serves)."
    ] = None,
    layout: Layout = "bhsd",
    job: Job,
) -> Array:
    """Rotary position embedding: each pair (a, b) becomes (a cos - b sin, a sin + b cos).

    cos and sin are [sequence, N] or [batch, sequence, N], in x's type or float32. They have a
    value for each pair, as in ONNX, or for each rotated element, as in transformers. The second is
    assumed only where N is the depth, so a partial rotation in that form needs rotary_dim.
    """
    a, c, b, s = _rope_factors(job, [x, cos, sin])
    return rounded(a * c + b * s, job.out)
