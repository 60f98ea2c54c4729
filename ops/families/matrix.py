"""Matrix products. Their types and arithmetic are conv2d's."""

import math

import numpy as np

from ...tensors.blocks import Scaled, block_of, blocked_axes
from ...tensors.dtypes import FLOAT4, FLOAT32, INT4, UINT4, Array
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant
from ...tensors.tensor import Shape, Spec, Tensor
from ..axes import per_tensor
from ..declaration import Alignment, Job, Roles
from ..drafts import Draft
from ..kernel.blocks import matrix_vector, rounding_to_int8
from ..kernel.expr import Expr, load
from ..kernel.launches import Launch, Window
from ..kernel.numerics import convert, widen
from ..kernel.views import View, scratch
from ..kinds.contraction import (
    MultiplierType,
    ProductRounding,
    ProductType,
    centred,
    contraction,
    convolve,
    product_spec,
    sample_product,
)
from ..kinds.elementwise import broadcast
from ..kinds.mixed import (
    CODES,
    QuantizeX,
    activation_block,
    factors_of,
    is_mixed,
    mixed_spec,
    real_factors,
    staged,
)
from ..parameters import OpenParams, Params
from ..reference.terms import Terms
from ..scaling import Block, part_name, sample_scales, wrap_low_bit

_FEW_ROWS = 8  # up to here, dequantizing the weights for each row beats storing them


def _product(params: Params, out: View, x: View, weights: View, bias: View | None) -> list[Launch]:
    """out [*G, M, N] = x [*G, M, K] times weights [*G, N, K], as a 1x1 convolution."""
    groups = range(out.rank - 2)
    out, x = (view.transpose(*groups, -1, -2).expand(-2).expand(-4) for view in (out, x))
    return [convolve(params, out, x, weights.expand(-1).expand(-1), bias, Window((1, 1)))]


def _fully_connected_rule(
    params: OpenParams,
    out_quant: Quant | None,
    x: Spec,
    weights: Spec,
    bias: Spec | None,
    x_scale: Spec | None,
    *parts: Spec | None,
) -> Spec:
    if len(weights.shape) != 2 or x.shape[-1:] != weights.shape[1:]:
        raise TensoropError(
            f"x is [..., K] and weights [N, K], not {list(x.shape)} and {list(weights.shape)}"
        )
    count = weights.shape[0]
    factors = {"x": Scaled(x, x_scale), "weights": Scaled(weights, *parts)}
    if is_mixed(params, *factors.values()):
        return mixed_spec(params, (*x.shape[:-1], count), factors, bias)
    return product_spec(params, out_quant, (*x.shape[:-1], count), count, 0, x, weights, bias)


def _rows_by_weights(
    params: Params, out: View, x: View, weights: View, bias: View | None
) -> list[Launch]:
    rows, (count, depth) = math.prod(x.shape[:-1]), weights.shape
    out, x = out.reshape(1, rows, count), x.reshape(1, rows, depth)
    return _product(params, out, x, weights.expand(0), bias)


def _fully_connected_kernel(
    params: Params,
    out: View,
    x: View,
    weights: View,
    bias: View | None,
    x_scale: View | None,
    *parts: View | None,
) -> list[Launch]:
    codes = Scaled(weights, *parts)
    if not is_mixed(params, Scaled(x, x_scale), codes):
        return _rows_by_weights(params, out, x, weights, bias)
    rows, (count, depth) = math.prod(x.shape[:-1]), weights.shape
    x, launches = staged(params, Scaled(x, x_scale))
    x = x.reshape(rows, depth)
    if params.quantize_x:
        exact, x = x, scratch(FLOAT32, x.shape)
        launches += rounding_to_int8(x, exact, *activation_block(params, codes))
    block = block_of(codes, params.block)[1]
    by_row = not weights.quant or weights.quant.axis in (None, 0, -2)
    has_whole_blocks = depth and depth % block == 0 and 0 not in blocked_axes(codes)
    if rows <= _FEW_ROWS and by_row and has_whole_blocks:

        def finish(total: Expr) -> Expr:
            return convert(total + widen(load(bias)) if bias else total, out.dtype)

        return launches + matrix_vector(out.reshape(rows, count), x, codes, block, finish)
    weights, dequantizing = staged(params, codes)
    return launches + dequantizing + _rows_by_weights(params, out, x, weights, bias)


def _factors(job: Job, x: Scaled[Tensor], weights: Scaled[Tensor]) -> tuple[Array, Array]:
    if is_mixed(job.params, x, weights):
        return real_factors(job.params, x, weights)
    return centred(x.codes), centred(weights.codes)


def _terms(x: Array, weights: Array, bias: Array, shape: Shape) -> Terms:
    """Terms from x [G, M, K] and weights [G, N, K]."""
    bias = np.broadcast_to(bias, weights.shape[:2])
    return Terms(
        x.swapaxes(1, 2), weights, bias, 1, lambda sums: sums.swapaxes(1, 2).reshape(shape)
    )


def _sample_shapes(draft: Draft) -> tuple[list[int], list[int]]:
    """[..., M, K] and [..., K, N]. The first may be a vector."""
    rows, columns, depth = draft.size(), draft.size(), draft.size()
    depth *= draft.size((1, 7), empty=False)
    left, right = ([min(size, 3) for size in s[-2:]] for s in draft.broadcasting_shapes(2))
    return draft.pick(([*left, rows, depth], [depth])), [*right, depth, columns]


def _with_scales(job: Job, *factors: list[int | None]) -> Alignment:
    """From the factors' axes, which their scales share. A bias runs along the last axis."""
    axes, whole = dict(zip(job.names, factors, strict=False)), set()
    for (name, own), factor in zip(list(axes.items()), factors_of(job, job.inputs), strict=True):
        whole |= {own[axis] for axis in blocked_axes(factor)}
        for part, spec in factor.parts.items():
            uncut: list[int | None] = [None] * len(spec.shape)
            axes[part_name(job.op, name, part)] = uncut if spec.size == 1 else own
    last = [len(job.out.shape) - 1]
    return Alignment([axes.get(n, last) for n in job.names], [a for a in whole if a is not None])


def _sample_mixed(draft: Draft, x: list[int], weights: list[int]) -> list[Tensor]:
    """Draw factors, of which at least the weights are codes. Gives their scales and zero points."""
    draft.add(x)
    draft.add(weights, draft.dtype if draft.dtype in CODES else draft.pick((INT4, UINT4, FLOAT4)))
    wrap_low_bit(draft)
    draft.suggest(to=FLOAT32)
    left, right = (sample_scales(draft, factor.shape, factor.dtype) for factor in draft.inputs)
    return [left[0], *right]


def _fully_connected_alignment(job: Job) -> Alignment:
    channels = len(job.out.shape) - 1
    return _with_scales(job, [*range(channels), None], [channels, None])


def _sample_fully_connected(draft: Draft) -> None:
    x, (*_, depth, columns) = _sample_shapes(draft)
    if draft.dtype in CODES or "block" in draft.params:
        scales = _sample_mixed(draft, x, [columns, depth])
        draft.add(draft.inputs[1].shape[:1], draft.params["to"])
        draft.inputs += scales
    else:
        sample_product(draft, x, [columns, depth], 0, columns)


@contraction(
    _fully_connected_rule,
    _fully_connected_kernel,
    Roles(factors=("x", "weights"), bias="bias", alignment=_fully_connected_alignment),
    more_types=CODES,
    sampler=_sample_fully_connected,
)
def fully_connected(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    weights_scale: Tensor | None = None,
    weights_zero_point: Tensor | None = None,
    weights_offset: Tensor | None = None,
    *,
    rounding: ProductRounding = None,
    multiplier_dtype: MultiplierType = None,
    to: ProductType = None,
    block: Block = None,
    quantize_x: QuantizeX = None,
    job: Job,
) -> Terms:
    """x @ weights.T + bias, for x [..., K] and weights [N, K].

    Types and arithmetic are conv2d's. Per-channel scales run along the weights' axis 0.

    A mixed product has a float result and a narrower factor: float activations on quantized
    weights, float32 ones on 16-bit weights, float8 or MX on both sides, or int8 with a float `to`.
    Each factor is dequantized to float32 as by dequantize, from its own quantization or from the
    scale operands, and their product is a float one. The output has x's type unless `to` names
    another.
    """
    codes = Scaled(weights, weights_scale, weights_zero_point, weights_offset)
    left, right = _factors(job, Scaled(x, x_scale), codes)
    rows = left.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])
    return _terms(rows, right[None], centred(bias) if bias else np.zeros(1), job.out.shape)


def _matmul_rule(
    params: OpenParams,
    out_quant: Quant | None,
    a: Spec,
    b: Spec,
    a_scale: Spec | None,
    *parts: Spec | None,
) -> Spec:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2:][0]:
        raise TensoropError(
            f"a is [..., M, K] and b [..., K, N], not {list(a.shape)} and {list(b.shape)}"
        )
    if len(b.shape) == 1:
        per_tensor(b.quant)
    batch = broadcast(*(x._replace(shape=x.shape[:-2]) for x in (a, b)))
    rows = a.shape[-2:-1]  # none for a vector
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*batch, *rows, *columns)
    factors = {"a": Scaled(a, a_scale), "b": Scaled(b, *parts)}
    if is_mixed(params, *factors.values()):
        return mixed_spec(params, shape, factors, None)
    return product_spec(params, out_quant, shape, 0, len(b.shape) - 1, a, b, None)


def _matmul_kernel(
    params: Params, out: View, a: View, b: View, a_scale: View | None, *parts: View | None
) -> list[Launch]:
    factors = Scaled(a, a_scale), Scaled(b, *parts)
    if not is_mixed(params, *factors):
        return _plain_matmul(params, out, a, b)
    (a, first), (b, second) = (staged(params, factor) for factor in factors)
    return first + second + _plain_matmul(params, out, a, b)


def _plain_matmul(params: Params, out: View, a: View, b: View) -> list[Launch]:
    if b.rank <= 2:  # one matrix for all of a's rows
        weights = b.expand(0) if b.rank == 1 else b.transpose(1, 0)
        return _rows_by_weights(params, out, a, weights, None)
    if a.rank == 1:
        a, out = a.expand(0), out.expand(-2)
    a, b = (view.broadcast((*out.shape[:-2], *view.shape[-2:])) for view in (a, b))
    return _product(params, out, a, b.transpose(*range(b.rank - 2), -1, -2), None)


def _matmul_alignment(job: Job) -> Alignment:
    a, b = (len(x.shape) for x in job.inputs[:2])
    batch = max(a, b, 2) - 2
    rows, columns = [batch] if a > 1 else [], [len(job.out.shape) - 1] if b > 1 else []
    return _with_scales(
        job,
        [*range(batch + 2 - a, batch), *rows, None],
        [*range(batch + 2 - b, batch), None, *columns],
    )


def _sample_matmul(draft: Draft) -> None:
    a, b = _sample_shapes(draft)
    b = draft.pick((b, a[-1:]))
    if draft.dtype in CODES or "block" in draft.params:
        draft.inputs.extend(_sample_mixed(draft, a, b))
    else:
        sample_product(draft, a, b, len(b) - 1, None)


@contraction(
    _matmul_rule,
    _matmul_kernel,
    Roles(factors=("a", "b"), alignment=_matmul_alignment),
    more_types=CODES,
    sampler=_sample_matmul,
)
def matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    *,
    rounding: ProductRounding = None,
    multiplier_dtype: MultiplierType = None,
    to: ProductType = None,
    block: Block = None,
    job: Job,
) -> Terms:
    """a @ b, as in numpy: leading axes broadcast, and a vector gains and loses an axis.

    Types and arithmetic are conv2d's, with b as the weights. Per-channel scales run along b's
    last axis. Mixed products are as in fully_connected.
    """
    left, right = _factors(job, Scaled(a, a_scale), Scaled(b, b_scale, b_zero_point))
    left = np.atleast_2d(left)
    right = right[None] if right.ndim == 1 else right.swapaxes(-1, -2)
    if right.ndim == 2:
        left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (
        np.broadcast_to(x, (*batch, *x.shape[-2:])).reshape(math.prod(batch), *x.shape[-2:])
        for x in (left, right)
    )
    return _terms(left, right, np.zeros(1), job.out.shape)
