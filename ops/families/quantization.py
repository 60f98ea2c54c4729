"""Between real values and integer codes."""

from typing import Annotated, Literal

import numpy as np

from ...tensors.blocks import Scaled, block_counts, blocked_axes, spread
from ...tensors.dtypes import (
    BFLOAT16,
    FLOAT4,
    FLOAT8_E4M3FN,
    FLOAT8_E8M0,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INT64,
    INTEGERS,
    LOW_BIT,
    UINT8,
    UINT32,
    Array,
    DType,
)
from ...tensors.errors import TensoropError
from ...tensors.quant import Quant, parse_quant
from ...tensors.rounding import Rounding, decode, encode, saturate
from ...tensors.tensor import Spec, Tensor
from ..axes import along, normal_axis, per_tensor
from ..declaration import Alignment, Job, Roles, operator
from ..drafts import Draft
from ..kernel import numerics
from ..kernel.blocks import dequantizing, quantizing
from ..kernel.expr import Expr, load, scalar, take
from ..kernel.launches import Launch, Map
from ..kernel.quantized import read, scale_integer, stored
from ..kernel.views import View
from ..kinds.elementwise import require_real
from ..parameters import Integer, Integers, OpenParams, Params, Real, Type
from ..reference.codes import dequantized, scaled_codes, scaled_integers, scaled_values
from ..scaling import Block, check_scaled, sample_scales, scaled_operand, wrap_low_bit

_WHOLE_BYTES = tuple(dtype for dtype in INTEGERS if dtype.size < 8)
_RESCALED = tuple(dtype for dtype in _WHOLE_BYTES if dtype is not UINT32)
_CODES = (*_WHOLE_BYTES, *FLOAT8S, *(dtype for dtype in LOW_BIT if dtype is not FLOAT8_E8M0))
_REALS = (FLOAT16, BFLOAT16, FLOAT32)


def _alignment(job: Job) -> Alignment:
    rank = len(job.out.shape)
    axes = [range(rank) if len(x.shape) == rank else [None] * len(x.shape) for x in job.inputs]
    return Alignment(axes, blocked_axes(scaled_operand(job, job.inputs, 0)))


def _quantize_rule(
    params: Params, out_quant: Quant | None, x: Spec, scale: Spec | None, zero_point: Spec | None
) -> Spec:
    require_real(x)
    if not (out_quant or scale):
        raise TensoropError("out needs a quantization, for example --quant out=0.1,128")
    if params.to.is_minifloat and params.profile not in (None, "acl", "onnxruntime"):
        raise TensoropError(f"the profile {params.profile} has no {params.to}")
    out = Spec(params.to, x.shape, out_quant)
    check_scaled(Scaled(out, scale, zero_point), params.block)
    if scale and (params.to not in _CODES or x.quant or (out_quant and params.profile)):
        raise TensoropError(
            "a scale operand takes a float x to codes, without the arithmetic of a profile"
        )
    return out


def _quantize_kernel(
    params: Params, out: View, x: View, scale: View | None, zero_point: View | None
) -> list[Launch]:
    if scale:
        return quantizing(Scaled(out, scale, zero_point), x, params.block, params.rounding)
    return [Map(out, stored(read(x), out, params.rounding))]


def _sample_quantize(draft: Draft) -> None:
    draft.out_quant = draft.quant(draft.params.get("to", UINT8), *draft.add_with_channels())
    if "block" in draft.params:
        draft.inputs += sample_scales(draft, draft.inputs[0].shape, draft.params.get("to", UINT8))
        draft.out_quant = None


@operator(
    (*_REALS, *_WHOLE_BYTES),
    _quantize_rule,
    _quantize_kernel,
    sampler=_sample_quantize,
    roles=Roles(alignment=_alignment),
    quantized=True,
    elementwise=True,
)
def quantize(
    x: Tensor,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    *,
    to: Annotated[Type, "The codes' type."] = UINT8,
    rounding: Annotated[Rounding, "How x / scale is rounded."] = "half_even",
    block: Block = None,
    job: Job,
) -> Array:
    """round(float32(x / scale)) + zero point, saturated, per tensor, per channel or per block.

    The scales are out's quantization, or operands as in dequantize. The codes are integers, or
    floats of 8 bits or fewer. NaN gives an integer's zero point. A quantized x is dequantized
    first. block_quantize works out the scales too.
    """
    real = dequantized(x) if x.quant else x.values()
    return scaled_codes(real, Scaled(job.out, scale, zero_point), block, rounding)


def _dequantize_rule(params: Params, out_quant: Quant | None, x: Spec, *parts: Spec | None) -> Spec:
    check_scaled(Scaled(x, *parts), params.block)
    if not any(parts):
        require_real(x)
    if params.to not in FLOATS:
        raise TensoropError(f"to must be a float of 16 bits or more, not {params.to}")
    return Spec(params.to, x.shape)


def _dequantize_kernel(params: Params, out: View, x: View, *parts: View | None) -> list[Launch]:
    return dequantizing(out, Scaled(x, *parts), params.block)


def _sample_dequantize(draft: Draft) -> None:
    draft.add_with_channels()
    wrap_low_bit(draft)
    if draft.coding == "plain":
        draft.inputs += sample_scales(draft, draft.inputs[0].shape, draft.dtype)


@operator(
    (*_CODES, *_REALS),
    _dequantize_rule,
    _dequantize_kernel,
    sampler=_sample_dequantize,
    roles=Roles(alignment=_alignment),
    quantized=True,
    elementwise=True,
)
def dequantize(
    x: Tensor,
    scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    offset: Tensor | None = None,
    *,
    to: Annotated[Type, "The output's type."] = FLOAT32,
    block: Block = None,
) -> Array:
    """float32(code - zero point) * scale + offset, in float32, then rounded to the output.

    The scales are x's own quantization, or operands of x's rank with an entry for each block: along
    each axis there is one for all indices, one for each, or one for each `block` of them. With
    both, as in NVFP4, the two scales are multiplied first. The zero point has x's type. A float
    without a scale, such as a GGUF file has among its blocks, is only converted.
    """
    return encode(scaled_values(Scaled(x, scale, zero_point, offset), block), to)


ScaleRule = Literal["absmax", "floor", "ceil", "rceil", "even", "nvfp4"]
_SCALE_TYPES = {"absmax": FLOAT32, "nvfp4": FLOAT8_E4M3FN}


def _block_rule(params: OpenParams, out_quant: Quant | None, x: Spec) -> dict[str, Spec]:
    rule, block = params.scale_rule, params.block
    if params.to not in _CODES or params.to.min == 0 or params.to.size > 1:
        raise TensoropError(f"to must be a signed type of 8 bits or fewer, not {params.to}")
    if rule != "absmax" and not params.to.is_float:
        raise TensoropError(f"the scale rule {rule} is for floats, not for {params.to}")
    if not 0 < len(block) <= len(x.shape) or min(block) < 1:
        raise TensoropError(f"blocks of {list(block)} do not fit the last axes of {list(x.shape)}")
    if params.tensor_scale <= 0:
        raise TensoropError(f"tensor_scale must be positive, not {params.tensor_scale}")
    block = (1,) * (len(x.shape) - len(block)) + block
    quant = None if params.tensor_scale == 1 else parse_quant({"scale": params.tensor_scale})
    scales = Spec(_SCALE_TYPES.get(rule, FLOAT8_E8M0), block_counts(x.shape, block))
    return {"codes": Spec(params.to, x.shape, quant), "scale": scales}


def _sample_blocks(draft: Draft) -> None:
    draft.add(draft.shape(least=2))
    draft.vary("scale_rule")
    draft.suggest(to=draft.pick((FLOAT4, FLOAT8_E4M3FN)), block=draft.pick(((16,), (8, 8))))


def _block_scales(peaks: Array, to: DType, rule: ScaleRule) -> Array:
    """Before they are rounded to their type, from each block's largest magnitude."""
    if rule in _SCALE_TYPES:
        return np.asarray(peaks / np.float32(to.max))
    if rule == "rceil":
        return np.asarray(2.0 ** np.ceil(np.log2(peaks / np.float32(to.max), dtype=np.float64)))
    if rule == "even":  # ties go up
        fraction, exponent = np.frexp(peaks)
        peaks = np.ldexp(fraction + np.float64(to.roundoff / 2), exponent) * (peaks > 0)
    power = 2.0 ** (np.ceil if rule == "ceil" else np.floor)(np.log2(peaks, dtype=np.float64))
    return np.asarray(power / 2.0 ** np.floor(np.log2(to.max)))


@operator(_REALS, _block_rule, None, sampler=_sample_blocks)
def block_quantize(
    x: Tensor,
    *,
    to: Annotated[Type, "The codes' type."],
    block: Annotated[Integers, "The shape of a block, over x's last axes."] = (32,),
    scale_rule: Annotated[ScaleRule, "How a block's scale is chosen."] = "absmax",
    tensor_scale: Annotated[Real, "A second scale, which the codes carry."] = 1,
) -> dict[str, Array]:
    """Codes, and a scale for each block that follows from its largest magnitude, m.

    absmax gives the float32 m / top, where top is the codes' largest value: for float8 in blocks
    of 128,128, or for int8. nvfp4 rounds that to float8_e4m3fn, within 2^-6 and 448; NVFP4 has
    blocks of 16, and a tensor_scale of the tensor's largest magnitude / 2688.

    The others give OCP MX's powers of two, in float8_e8m0fnu. floor and ceil round m to a power
    of two that way, and divide by top's own power. even is floor once m is rounded to the codes'
    precision. rceil rounds m / top up.

    A code is float32(x / scale), saturated and rounded to even; where the scale is 0 it is 0.
    """
    block = (1,) * (x.data.ndim - len(block)) + block
    real = np.asarray(decode(x.data, x.dtype), np.float32)
    peaks = np.abs(real)
    for axis, length in enumerate(block):
        peaks = np.maximum.reduceat(peaks, np.arange(0, x.shape[axis], length), axis)
    wanted = _block_scales(peaks, to, scale_rule) / np.float32(tensor_scale)
    dtype = _SCALE_TYPES.get(scale_rule, FLOAT8_E8M0)
    scale = encode(np.clip(wanted, 2**-6, dtype.max) if scale_rule == "nvfp4" else wanted, dtype)
    divisor = decode(scale, dtype) * np.float32(tensor_scale)
    steps = real / spread(np.where(divisor == 0, 1, divisor), block, x.shape)
    return {"codes": encode(np.clip(steps, to.min, to.max), to), "scale": scale}


def _rescale_rule(params: Params, out_quant: Quant | None, x: Spec) -> Spec:
    if params.to not in _RESCALED:
        raise TensoropError(f"to must be one of {', '.join(map(str, _RESCALED))}, not {params.to}")
    for name, limit in (("multiplier", 2**31 - 1), ("shift", 62)):
        values = params[name]
        if len(values) != 1 and len(values) != x.shape[normal_axis(params.axis, len(x.shape))]:
            raise TensoropError(f"{name} takes one value, or one for each index along the axis")
        if not all(0 <= value <= limit for value in values):
            raise TensoropError(f"{name} must be 0 to {limit}, not {list(values)}")
    for name, dtype in (("input_zero_point", x.dtype), ("output_zero_point", params.to)):
        if not dtype.min <= params[name] <= dtype.max:
            raise TensoropError(f"{name} {params[name]} is outside the range of {dtype}")
    return Spec(params.to, x.shape, out_quant)


def _rescale_kernel(params: Params, out: View, x: View) -> list[Launch]:
    significands, shifts = (
        along(params[name], params.axis, x.rank) for name in ("multiplier", "shift")
    )
    value = load(x).to(INT32) - scalar(params.input_zero_point, INT32)
    value = scale_integer(value, significands, shifts - 31, params.rounding)
    value = numerics.add_saturating(value, scalar(params.output_zero_point, INT32))
    return [Map(out, numerics.saturate(value, out.dtype))]


def _sample_rescale(draft: Draft) -> None:
    shape, axis = draft.shape_with_axis(empty_axis=False)
    draft.add(shape, special=True)
    count = draft.pick((1, shape[axis]))
    draft.suggest(
        to=INT8,
        multiplier=draft.integers(2**29, 2**31 - 1, count),
        shift=draft.integers(0, 62, count),
        input_zero_point=draft.integer(0, 9),
        output_zero_point=draft.integer(0, 9),
    )


@operator(_RESCALED, _rescale_rule, _rescale_kernel, sampler=_sample_rescale, quantized=True)
def rescale(
    x: Tensor,
    *,
    multiplier: Annotated[Integers, "Below 2^31: one, or one for each index along axis."],
    shift: Annotated[Integers, "0 to 62: one, or one for each index along axis."],
    to: Annotated[Type, "The output's type."],
    axis: Annotated[Integer, "The axis of several multipliers or shifts."] = -1,
    input_zero_point: Annotated[Integer, "Taken from x first, wrapping in int32."] = 0,
    output_zero_point: Annotated[Integer, "Added last."] = 0,
    rounding: Annotated[
        Literal["single", "double", "double_up"], "One rounding, or two, as in conv2d."
    ] = "single",
) -> Array:
    """(x - input zero point) * multiplier / 2^shift + output zero point, saturated: TOSA's RESCALE.

    The scaled value saturates to int32 before the zero point is added.
    """
    significands, shifts = (along(values, axis, x.data.ndim) for values in (multiplier, shift))
    centred = np.asarray(x.values().astype(np.int64) - input_zero_point).astype(np.int32)
    scaled = scaled_integers(centred, significands, shifts - 31, rounding)
    return saturate(scaled + output_zero_point, to)


_TABLE_SIZES = {INT8: 256, INT16: 513}


def _table_rule(params: Params, out_quant: Quant | None, x: Spec, table: Spec) -> Spec:
    if table[:2] != (x.dtype, (_TABLE_SIZES[x.dtype],)):
        raise TensoropError(
            f"{x.dtype} takes a table of {x.dtype} [{_TABLE_SIZES[x.dtype]}], not {table}"
        )
    if x.dtype is INT8:
        return Spec(INT8, x.shape, out_quant or per_tensor(table.quant))
    return Spec(INT32, x.shape, out_quant)


def _table_kernel(params: Params, out: View, x: View, table: View) -> list[Launch]:
    def entry(index: Expr) -> Expr:
        return take(table.laid((), ()), index)

    place = load(x).to(INT64) - x.dtype.min
    if x.dtype is INT8:
        return [Map(out, entry(place))]
    low, high = (entry(index).to(INT32) for index in (place >> 7, (place >> 7) + 1))
    return [Map(out, (low << 7) + (high - low) * (place & 127).to(INT32))]


def _sample_table(draft: Draft) -> None:
    draft.add(draft.shape(), quant=draft.data_quant(), special=True)
    draft.add([_TABLE_SIZES[draft.dtype]], quant=draft.data_quant())


@operator(tuple(_TABLE_SIZES), _table_rule, _table_kernel, sampler=_sample_table, quantized=True)
def table_(x: Tensor, table: Tensor) -> Array:
    """Each of x's codes looked up in a table, whose first entry is the lowest's: TOSA's TABLE.

    int8 takes 256 entries. int16 takes 513, one for every 128th code, and interpolates between
    them; the output is then int32, with 7 fractional bits.
    """
    places = x.values().astype(np.int32) - x.dtype.min
    if x.dtype is INT8:
        return np.asarray(table.values()[places])
    entries, (index, share) = table.values().astype(np.int32), np.divmod(places, 128)
    return np.asarray(entries[index] * (128 - share) + entries[index + 1] * share)
