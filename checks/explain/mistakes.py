"""The catalogue of known mistakes: ways in which real kernels get an operator wrong.

Validation reruns the reference with each to find the one that a user made, and golden scoring
to see which a suite would catch. A mistake alters the job, its inputs or its `Terms`, or replaces
`accumulate` or `finish`; the reference knows nothing of it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from operator import add
from typing import Any

import numpy as np

from ...ops import Job
from ...ops.clamping import ACTIVATIONS
from ...ops.declaration import SET_BY_PROFILES, Inputs
from ...ops.reference import products
from ...ops.reference.terms import Terms
from ...tensors.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT64,
    UINT8,
    Array,
    DType,
)
from ...tensors.errors import TensoropError
from ...tensors.rounding import Rounding, round_to_integer, saturate
from ...tensors.tensor import Spec
from ..compare.precision import narrowings_of
from ..validate.variants import Setup, Variant, narrowed, with_input
from .alterations import on_values, with_operands, with_parameters
from .attention_mistakes import attention_mistakes
from .lowbit import low_bit_mistakes

# What it means to get a parameter wrong. Any other with a fixed set of values is `parameter`.
_PARAMETER_KINDS = {
    "rounding": "rounding",
    "multiplier_dtype": "rounding",
    "policy": "wraparound",
    "count_include_pad": "padding",
    "causal": "mask",
}
_LEFT_TO_PROFILES = ("reduced", "float64", "double_up_8")  # roundings that one runtime alone has


def mistakes_for(job: Job) -> list[Variant]:
    """Every known mistake that applies to a job of these types and parameters."""
    return [mistake for family in CATALOGUE for mistake in family(job)]


def other_parameters(job: Job) -> Iterator[Variant]:
    """Each other value of the parameters that have a few, the nearest to the job's first.

    Other profiles come after the changes of one parameter, and before those of several.
    """
    groups: dict[str, dict[str, Sequence[Any]]] = {}
    for name, parameter in job.op.own_parameters.items():
        if name == "layout" and job.slot("lengths"):
            continue  # they would count along another axis
        value = job.params[name]
        choices = (False, True) if isinstance(value, bool) else parameter.choices
        if choices and value is not None:
            rare = _LEFT_TO_PROFILES if name == "rounding" else ()
            usual = [choice for choice in choices if choice not in rare]
            groups.setdefault(_PARAMETER_KINDS.get(name, "parameter"), {})[name] = [*usual, value]
    single: list[Variant] = []
    several: list[Variant] = []
    for kind, group in groups.items():
        changes = (
            {n: value for n, value in zip(group, values, strict=True) if value != job.params[n]}
            for values in dict.fromkeys(product(*group.values()))
        )
        for change in sorted(filter(None, changes), key=len):
            name = " and ".join(f"{key}={value}" for key, value in change.items())
            found = single if len(change) == 1 else several
            found += with_parameters(job, kind, f"using {name}", change)
    yield from (*single, *_other_profiles(job), *several)


def _other_profiles(job: Job) -> Iterator[Variant]:
    """One for each arithmetic, named after all the profiles that have it."""
    if "profile" not in job.params or not job.out.quant:
        return
    sharing: dict[object, list[str]] = {}
    for profile in job.op.parameters["profile"].choices:
        with suppress(TensoropError):
            sharing.setdefault(_arithmetic_of(job.rebind({"profile": profile})), []).append(profile)
    sharing.pop(_arithmetic_of(job), None)
    in_the_way = {name: None for name in SET_BY_PROFILES if name in job.options}
    for first, *others in sharing.values():
        if first != "acl" or job.scheme:  # without a profile, that is only a parameter's default
            alike = f" (here the same as {', '.join(others)})" if others else ""
            name = f"the profile {first}{alike}"
            yield from with_parameters(job, "rounding", name, {"profile": first, **in_the_way})


def _arithmetic_of(job: Job) -> object:
    build = job.scheme.build if job.scheme else None
    limits = tuple(limit.tobytes() for limit in job.stored_limits)
    return build, job.params.get("rounding"), job.params.get("multiplier_dtype"), limits


def activations(job: Job) -> Iterator[Variant]:
    if not job.op.clamps:
        return
    if job.limits:
        name = "leaving out the activation"
        yield Variant("activation", name, setup=lambda job, inputs: (job.unclamped(), inputs))
    for name in ACTIVATIONS:
        words = f"a fused {name}"
        if job.limits:
            words += f" in place of {job.params.activation or 'the clamp'}"
        elif name == "relu" and job.op.roles.window and job.op.accuracy.is_exact:
            words = "a maximum that starts at 0, or a fused relu,"
        yield from with_parameters(job, "activation", words, {"activation": name})


def plain_requantization(job: Job) -> Iterator[Variant]:
    def finish(rounding: Rounding, job: Job, sums: Array) -> Array:
        assert job.out.quant
        steps = round_to_integer(sums * products.multipliers_for(job, sums), rounding)
        return job.clamped(saturate(steps + job.out.quant.zero_points(), job.out.dtype))

    if job.op.terms and job.params.get("multiplier_dtype"):
        ways: dict[Rounding, str] = {
            "floor": "down (a plain right shift)",
            "toward_zero": "toward zero",
            "half_away": "once, half away from zero",
        }
        for rounding, words in ways.items():
            name = f"rounding the requantized value {words}"
            yield Variant("rounding", name, finish=partial(finish, rounding))


def padding(job: Job) -> Iterator[Variant]:
    if not (window := job.op.roles.window):
        return
    pad, quant = job.params[window.padding], job.inputs[0].quant
    if any(pad) and job.op.terms and quant and (zero_point := quant.zero_point[0]):
        # x is read raw, so that padding is 0, and its zero point comes off each whole sum.
        yield Variant(
            "padding",
            "padding with 0 instead of the zero point",
            setup=partial(_with_zero_point, 0, 0),
            terms=lambda t: replace(t, bias=t.bias - zero_point * t.weights.sum(axis=2)),
        )
        yield Variant(
            "zero_point",
            "padding with the zero point of x but never subtracting it",
            terms=lambda t: replace(t, bias=t.bias + zero_point * t.weights.sum(axis=2)),
        )
    before, after = pad[: window.axes], pad[window.axes :]
    both, none = tuple(map(add, before, after)), (0,) * window.axes
    starts, ends = ("top and left", "bottom and right") if window.axes == 2 else ("start", "end")
    sides = {
        none + both: f"padding only the {ends}",
        both + none: f"padding only the {starts}",
        after + before: "padding the opposite sides",
        before[::-1] + after[::-1]: "exchanging the padding of rows and columns",
    }
    for other, name in sides.items():
        yield from with_parameters(job, "padding", name, {window.padding: other})


def bias(job: Job) -> Iterator[Variant]:
    if (name := job.op.roles.bias) and name in job.names:
        yield with_operands(
            "bias", "leaving out the bias", on_values(lambda x: np.zeros(x.shape)), name
        )
        yield with_operands("bias", "adding the bias twice", on_values(lambda x: 2.0 * x), name)


def zero_points(job: Job) -> Iterator[Variant]:
    specs = (*job.inputs, job.out)
    for slot, (name, spec) in enumerate(zip((*job.names, "out"), specs, strict=True)):
        if spec.quant and any(spec.quant.zero_point):
            for factor, words in ((0, "ignoring"), (-1, "reversing the sign of")):
                setup = partial(_with_zero_point, slot, factor)
                yield Variant("zero_point", f"{words} the zero point of {name}", setup=setup)


def _with_zero_point(slot: int, factor: int, job: Job, inputs: Inputs) -> Setup:
    quant = (*job.inputs, job.out)[slot].quant
    assert quant
    quant = replace(quant, zero_point=tuple(factor * zero for zero in quant.zero_point))
    if slot == len(inputs):
        return replace(job, out=job.out._replace(quant=quant)), inputs
    return with_input(job, inputs, slot, replace(inputs[slot], quant=quant))


def kernel_flip(job: Job) -> Iterator[Variant]:
    def altered(change: Callable[[Array], Array], terms: Terms) -> Terms:
        taps = terms.x.shape[1 : 1 + terms.tap_axes]
        kernels = change(terms.weights.reshape(*terms.weights.shape[:2], *taps))
        return replace(terms, weights=kernels.reshape(terms.weights.shape))

    if not (job.op.terms and (window := job.op.roles.window)):
        return
    flip = partial(np.flip, axis=tuple(range(-window.axes, 0)))
    name = "flipping the kernel, as a true convolution does,"
    yield Variant("kernel_flip", name, terms=partial(altered, flip))
    if window.axes > 1:
        exchange = partial(altered, lambda kernels: kernels.swapaxes(-1, -2))
        yield Variant("kernel_flip", "exchanging the kernel's rows and columns", terms=exchange)


def wraparound(job: Job) -> Iterator[Variant]:
    def widened(job: Job, inputs: Inputs) -> Setup:
        params = job.params | {"to": INT64} if "to" in job.params else job.params
        return replace(job, params=params, out=job.out._replace(dtype=INT64)), inputs

    def finish(job: Job, sums: Array) -> Array:
        return products.finish(widened(job, ())[0], sums).astype(job.out.dtype.storage)

    def accumulate(bias_after: bool, terms: Terms, out: Spec) -> Array:
        sums = products.accumulate(terms, out)
        late = np.expand_dims(terms.bias, tuple(range(2, sums.ndim))) if bias_after else 0
        return np.asarray((sums - late).astype(np.int64).astype(np.int16) + late)

    name = f"wrapping to {job.out.dtype} instead of saturating"
    if job.op.terms and job.out.quant:
        yield Variant("wraparound", name, finish=finish)
    elif _saturates(job):
        yield Variant("wraparound", name, setup=widened)
    if _is_8_bit_product(job):
        name = "accumulating in a wrapping int16"
        yield Variant("precision", name, accumulate=partial(accumulate, False))
        if job.op.roles.bias in job.names:
            name += ", the bias added afterwards,"
            yield Variant("precision", name, accumulate=partial(accumulate, True))


def _saturates(job: Job) -> bool:
    """Whether results are clamped into a narrow integer type, with no `policy` to choose."""
    if job.op.terms or not job.inputs or not (job.out.dtype.is_integer and job.out.dtype.size < 8):
        return False
    if "policy" in job.params and "to" in job.params:
        return job.inputs[0].dtype.is_float
    computes = job.op.elementwise or not job.accuracy.is_exact
    return computes and bool(job.out.quant or job.params.get("to"))


def _is_8_bit_product(job: Job) -> bool:
    quant = job.out.quant
    fixed_point = quant is not None and quant.fractional_bits is not None
    return bool(job.op.terms) and job.inputs[0].dtype in (INT8, UINT8) and not fixed_point


def narrowed_inputs(job: Job) -> Iterator[Variant]:
    if not (factors := job.op.roles.factors):
        return
    for narrowing in narrowings_of(job.inputs[0].dtype):
        name = f"using {' and '.join(factors)} {narrowing}"
        settings = {"input_precision": narrowing.precision}
        yield Variant("precision", name, settings, partial(narrowed, narrowing))


def narrow_accumulator(job: Job) -> Iterator[Variant]:
    def accumulate(
        dtype: DType, run: int, fused: bool, bias_first: bool, terms: Terms, out: Spec
    ) -> Array:
        sums, order = np.empty(terms.shape), _tap_order(terms, job.params.get("layout") == "nhwc")
        for box, weights, x, bias in terms.blocks():
            total = _cut(bias * np.full(x.shape[2], bias_first), dtype)
            for start in range(0, order.size, run):
                taps = order[start : start + run]
                term = np.einsum("gok,gkp->gop", weights[:, :, taps], x[:, taps])
                term = term if fused else _cut(term.astype(np.float32), dtype)
                total = _cut(total + term, dtype)
            sums[box] = (total if bias_first else total + bias).reshape(sums[box].shape)
        return sums

    if not job.op.terms:
        return
    out = job.out.dtype
    types = [t for t in (FLOAT16, BFLOAT16) if t is out or out in (FLOAT32, FLOAT64)]
    orders = (False, True) if job.op.roles.bias in job.names else (False,)
    ways = {
        "": (1, True),
        ", with products rounded too": (1, False),
        ", 16 products at a time as matrix units do": (16, True),
    }
    for dtype, way, bias_first in product(types, ways, orders):
        details = f"{way}, from the bias on" if bias_first else way
        name = f"accumulating in {dtype}{details}," if details else f"accumulating in {dtype}"
        summed = partial(accumulate, dtype, *ways[way], bias_first)
        yield Variant("precision", name, {"accumulator": dtype.name}, accumulate=summed)


def _cut(values: Array, dtype: DType) -> Array:
    """float16 or bfloat16 as kernels make it, which is far quicker than `round_to_float`."""
    if dtype is FLOAT16:
        return values.astype(np.float16)
    bits = values.astype(np.float32).view(np.uint32)
    return np.asarray(bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)


def _tap_order(terms: Terms, channels_last: bool) -> Array:
    taps = np.arange(terms.taps).reshape(terms.x.shape[1 : 1 + terms.tap_axes])
    return (np.moveaxis(taps, 0, -1) if channels_last else taps).ravel()


def pair_saturation(job: Job) -> Iterator[Variant]:
    """x86's pmaddubsw multiplies unsigned by signed codes and clamps each sum of two."""
    if not _is_8_bit_product(job):
        return
    x_quant, weight_quant = (spec.quant for spec in job.inputs[:2])
    x_zero = x_quant.zero_point[0] if x_quant else 0
    zeros = weight_quant.zero_points() if weight_quant else np.array(0)
    if job.inputs[1].dtype is UINT8:
        zeros = zeros - 128

    def accumulate(offset: int, channels_last: bool, terms: Terms, out: Spec) -> Array:
        sums = products.accumulate(terms, out)
        raw = terms.weights + (zeros.reshape(-1, terms.shape[1], 1) if zeros.ndim else zeros)
        order = _tap_order(terms, channels_last)
        for box, weights, x, _ in replace(terms, weights=raw).blocks():
            for pair in order[: order.size // 2 * 2].reshape(-1, 2):
                both = weights[:, :, pair] @ (x[:, pair] + offset)
                sums[box] += (np.clip(both, INT16.min, INT16.max) - both).reshape(sums[box].shape)
        return sums

    offsets = {0: "less its zero point", x_zero: "as stored"}
    if job.inputs[0].dtype is INT8:
        offsets[x_zero + 128] = "made unsigned"
    channels_last = (True, False) if job.op.roles.window else (False,)
    for (offset, words), last in product(offsets.items(), channels_last):
        along = ", paired along channels" if last else ""
        name = f"clamping each pair of products to 16 bits (x {words}{along})"
        yield Variant("pair_saturation", name, accumulate=partial(accumulate, offset, last))


CATALOGUE: tuple[Callable[[Job], Iterator[Variant]], ...] = (
    other_parameters,
    activations,
    attention_mistakes,
    plain_requantization,
    padding,
    bias,
    zero_points,
    low_bit_mistakes,
    kernel_flip,
    wraparound,
    narrowed_inputs,
    narrow_accumulator,
    pair_saturation,
)
