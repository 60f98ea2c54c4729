"""The bound for products of scaled or low-bit factors: a float product's, on their real values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from ....ops import Job, find_operator
from ....ops.declaration import Inputs
from ....ops.generic import Value, absolute, maximum, rounded, sqrt
from ....ops.kinds.mixed import activation_block, factors_of, is_mixed_job
from ....ops.reference.codes import in_int8_blocks, scaled_values
from ....tensors.blocks import Scaled, block_of
from ....tensors.dtypes import FLOAT16, FLOAT32, Array, DType
from ....tensors.rounding import encode, ulp
from ....tensors.tensor import Spec, Tensor
from ..engines import PLAIN, Engine
from ..estimates import Coordinates, Estimate, Formula
from .bound import Bound
from .losses import quick_noise
from .sums import ProductBound, bare

# Hopper's float8 units add 32 products at a time to their total, and truncate each to the 14 bits
# of the largest. cuBLAS moves the total to float32 after every 128 unless asked for speed.
_UNIT_STEP, _UNIT_TERMS, _PROMOTED_AFTER = 2.0**-13, 32, 128
# In such steps of (|sum| + the products' 2-norm), an H200 lost up to 10.5 at any K, or 0.9 sqrt(K)
# without those moves. Sorted signs lose more, which a closer look finds.
_UNIT_LOSS = 12
_TIE = 8 * FLOAT32.roundoff  # kernels reach x / scale by two or three roundings of their own


@dataclass(frozen=True, eq=False)
class MixedBound(ProductBound):
    dequantized_to: DType | None = None  # both factors, before they are multiplied
    rounds_scales: bool = False  # to that type, first
    subtracts_last: bool = False  # the zero points' share, from sums of the raw codes
    rounds_x_sums: bool = False  # of each block, to float16, before they multiply the offsets

    @cached_property
    def on_float8_units(self) -> bool:
        return all(x.dtype.is_minifloat and x.dtype.width == 8 for x in self.job.inputs[:2])

    @cached_property
    def is_unpromoted(self) -> bool:
        return self.on_float8_units and self.tolerance.accumulator is FLOAT16

    @cached_property
    def accumulator(self) -> DType:
        return FLOAT32 if self.is_unpromoted else self.tolerance.accumulator or FLOAT32

    @cached_property
    def text(self) -> str:
        if not self.on_float8_units:
            return super().text
        kept = " and never moved to float32" if self.is_unpromoted else ""
        return (
            f"what a sum of {self.terms:,} products loses when kept in the 14 bits of float8 "
            f"matrix units{kept}, and half an ulp"
        )

    @property
    def truncating(self) -> bool:
        return super().truncating and any(x.dtype.is_float for x in self.job.inputs[:2])

    @property
    def narrow(self) -> DType | None:
        return self.job.out.dtype if self.job.out.dtype.size == 2 else None

    def for_inputs(self, inputs: Inputs) -> Bound:
        if self.tolerance.bound != "global":
            return self
        return super().for_inputs(self._real(self.job, inputs, PLAIN)[1])

    def variants(self) -> Iterator[Bound]:
        x = self.job.inputs[0].dtype
        dtype = x if x.size == 2 else self.narrow
        yield from super().variants()
        if self.job.params.get("quantize_x"):
            yield replace(self, variant="the zero points taken off last", subtracts_last=True)
            if self.job.params.quantize_x == "q8_0" and self._has_offsets_by_32:
                name = "the sum of each block of x rounded to float16, as in Q8_1"
                yield replace(self, variant=name, rounds_x_sums=True)
        elif dtype and is_mixed_job(self.job):
            name = f"the weights dequantized to {dtype}"
            plain = replace(self, variant=name, dequantized_to=dtype)
            by_scales = replace(plain, variant=f"{name} by {dtype} scales", rounds_scales=True)
            for first in (plain, by_scales):
                yield first
                if self.narrow and self.job.slot(self.job.op.roles.bias):
                    name = f"{first.variant}, and the sum rounded before the bias"
                    yield replace(first, variant=name, rounds_sum=True)

    def formula(self, job: Job, inputs: Inputs, engine: Engine) -> Formula:
        plain, reals, slack = self._real(job, inputs, engine)
        if self.subtracts_last:  # each of the two sums is as large as that share, and errs as much
            weights = factors_of(job, inputs)[1]
            zeros = replace(weights.codes, data=np.zeros_like(weights.codes.data))
            shares = [reals[0], self._dequantized(job, weights._replace(codes=zeros), engine)]
            total, squares = (sums(bare(plain), shares) for sums in (engine.values, engine.squares))
            total = total / math.sqrt(32)  # a block of 32 or more is summed exactly
            root = math.sqrt(self.terms)
            slack = slack + quick_noise(total, np.sqrt(squares), root, self.roundoff)
        formula = super().formula(plain, reals, engine)
        if self.rounds_x_sums:
            shift, doubt = _offsets_by_rounded_sums(*factors_of(job, inputs))
            formula = formula.replacing({"total": formula.operands["total"] + shift})
            slack = slack + doubt
        return formula.replacing({"slack": slack})

    @property
    def _has_offsets_by_32(self) -> bool:
        weights = factors_of(self.job, self.job.inputs)[1]
        return bool(weights.offset) and block_of(weights, self.job.params.block) == (1, 32)

    def _estimate(self, *arguments: Value, **operands: Value) -> Estimate:
        operands["drift"] = operands["drift"] + operands.pop("slack")
        if self.on_float8_units:
            steps = max(_UNIT_LOSS, 1.2 * math.sqrt(self.terms) if self.is_unpromoted else 0)
            share = steps * _UNIT_STEP
            operands["noise"] = maximum(share * sqrt(operands["squares"]), operands["noise"])
            operands["drift"] = maximum(share * absolute(operands["total"]), operands["drift"])
        return super()._estimate(**operands)

    def closer(self, job: Job, inputs: Inputs, at: Coordinates) -> Mapping[str, Array]:
        plain, reals, _ = self._real(job, inputs, PLAIN)
        operands = dict(super().closer(plain, reals, at))
        if self.on_float8_units and self.terms:
            codes = [Tensor(x.data, x.dtype) for x in inputs[:2]]
            unscaled = _unscaled(job, codes[0].dtype, codes[1].dtype)
            products = self.rows(unscaled, [*codes, *reals[2:]], at)
            run = self.terms if self.is_unpromoted else _PROMOTED_AFTER
            lost = _unit_loss(products, self.rows(plain, reals, at), run)
            operands["drift"] = operands["drift"] + 2 * lost
        return operands

    def _real(self, job: Job, inputs: Inputs, engine: Engine) -> tuple[Job, Inputs, Value]:
        """The product of the factors' real values, and how far ties in x may move each result."""
        if not is_mixed_job(job):
            return job, inputs, 0.0
        factors = factors_of(job, inputs)
        x, weights = (self._dequantized(job, factor, engine) for factor in factors)
        slack: Value = 0.0
        if job.params.get("quantize_x"):
            real = x.values().astype(np.float32)
            steps, scales = in_int8_blocks(real, *activation_block(job.params, factors[1]))
            codes, is_tie = _nearest_codes(steps)
            x = Tensor(codes * scales, FLOAT32)
            tied = np.flatnonzero(is_tie.any(axis=tuple(range(is_tie.ndim - 1))))
            sizes = np.abs(Tensor(weights.data[:, tied], weights.dtype).values())
            slack = (is_tie * scales)[..., tied] @ sizes.T / 2
        bias = [inputs[slot]] if (slot := job.slot(job.op.roles.bias)) else []
        return _unscaled(job, x.dtype, weights.dtype), [x, weights, *bias], slack

    def _dequantized(self, job: Job, x: Scaled[Tensor], engine: Engine) -> Tensor:
        if x.codes.dtype.size > 1 and not x.parts:
            return x.codes
        to = self.dequantized_to or FLOAT32
        if self.rounds_scales and x.scale:
            x = x._replace(scale=Tensor(encode(x.scale.values(), to), to))
        tensors = {"x": x.codes, **x.parts}
        specs = tuple((name, tensor.spec) for name, tensor in tensors.items())
        return engine.output(_dequantizing(specs, to, job.params.block), list(tensors.values()))


def _nearest_codes(steps: Array) -> tuple[Array, Array]:
    """And which are ties. Those stay halfway, since kernels round them either way."""
    middle = np.floor(steps) + 0.5
    is_tie = np.abs(steps - middle) <= _TIE * np.abs(steps)
    return np.where(is_tie, middle, np.rint(steps)), is_tie


def _offsets_by_rounded_sums(x: Scaled[Tensor], weights: Scaled[Tensor]) -> tuple[Array, Array]:
    """What ggml's Q8_1 adds to each result of Q8_0, and how far ties in x may move that."""
    assert weights.offset
    steps, scales = in_int8_blocks(scaled_values(x, None), 32, False)
    starts = np.arange(0, steps.shape[-1], 32)
    codes, ties = (np.add.reduceat(each, starts, axis=-1) for each in _nearest_codes(steps))
    scales, offsets = scales[..., starts], weights.offset.values().T
    sums = rounded((codes * scales).astype(np.float64), FLOAT16)
    shifts = sums - codes * rounded(scales.astype(np.float64), FLOAT16)
    return shifts @ offsets, (ties > 0) * ulp(np.abs(sums) + ties * scales, FLOAT16) @ abs(offsets)


@lru_cache(256)
def _dequantizing(specs: tuple[tuple[str, Spec], ...], to: DType, block: int | None) -> Job:
    return find_operator("dequantize").bind(dict(specs), {"to": to, "block": block})


@lru_cache(256)
def _unscaled(job: Job, *types: DType) -> Job:
    specs = {n: Spec(dtype, job.specs[n].shape) for n, dtype in zip(job.names, types, strict=False)}
    specs |= {name: x for name, x in job.specs.items() if name == job.op.roles.bias}
    params = job.params | {"quantize_x": None}
    return replace(job, names=tuple(specs), inputs=tuple(specs.values()), params=params)


def _unit_loss(products: Array, scaled: Array, run: int) -> Array:
    """What float8 units cut off each row of the codes' products, in runs of so many, as a part of
    the `scaled` ones."""
    run += -run % _UNIT_TERMS

    def grouped(terms: Array) -> Array:
        rows = terms.reshape(len(terms), -1)
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % run)))
        return rows.reshape(len(terms), -1, run // _UNIT_TERMS, _UNIT_TERMS)

    groups = grouped(products)
    totals = groups.sum(axis=3).cumsum(axis=2)
    sizes = np.maximum(np.abs(totals), np.abs(groups).max(axis=3))
    steps = ulp(sizes, FLOAT32) * 2.0**FLOAT32.fraction_bits * _UNIT_STEP
    lost = np.fmod(groups, steps[..., None]).sum(axis=3) + np.sign(totals) * steps / 2
    lost *= np.nan_to_num(grouped(np.abs(scaled)).sum(axis=3) / np.abs(groups).sum(axis=3))
    # Losses of both signs may cancel here, and not in a kernel that splits the sum elsewhere.
    return np.asarray(np.abs(lost.reshape(len(lost), -1).cumsum(axis=1)).max(axis=1, initial=0))
