"""Launches over codes whose scales each belong to a block."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product

from ...tensors.blocks import Scaled, block_counts, block_of
from ...tensors.dtypes import FLOAT16, FLOAT32, INT32, INT64
from ...tensors.rounding import Rounding
from ...tensors.tensor import Shape
from .expr import Expr, load, scalar, where
from .launches import Fold, Launch, Map, Reduce
from .numerics import convert, greater, magnitude, maximum, round_whole, saturate, widen
from .quantized import read
from .views import View, scratch

_LANES = 32  # that a CPU sums in one step


def _runs(size: int, block: int) -> list[tuple[int, int, int]]:
    """The first block, the count and the length of the whole blocks, and of a shorter last one."""
    count, rest = divmod(size, block)
    runs = [(0, count, block)] if count else []
    if rest:
        runs.append((count, 1, rest))
    return runs


def regions(x: Scaled[View], other: View, block: Shape) -> Iterator[tuple[Scaled[View], View]]:
    """x and a view of its shape with each axis as (block, element), so that scales broadcast."""
    counts = block_counts(x.codes.shape, block)
    for runs in product(*map(_runs, x.codes.shape, block)):
        codes, beside = x.codes, other
        parts = {
            name: (v.reshape() if v.size == 1 else v).broadcast(counts)
            for name, v in x.parts.items()
        }
        for axis, (first, count, length) in reversed(list(enumerate(runs))):
            codes, beside = (
                view.slice(axis, first * block[axis], count * length).split(axis, count, length)
                for view in (codes, beside)
            )
            parts = {n: v.slice(axis, first, count).expand(axis + 1) for n, v in parts.items()}
        yield Scaled(codes, **parts), beside


def _scale(x: Scaled[View]) -> Expr:
    assert x.scale
    scale, quant = widen(load(x.scale)), x.codes.quant
    return scale * scalar(quant.scale[0], FLOAT32) if quant and quant.scale[0] != 1 else scale


def _zero_points(x: Scaled[View]) -> list[Expr]:
    """The whole tensor's and the block's, in a type that holds any sum of codes."""
    dtype, quant = x.codes.dtype, x.codes.quant
    exact = INT64 if dtype.is_integer and dtype.size > 2 else FLOAT32
    zero_points = []
    if quant and quant.zero_point[0]:
        zero_points.append(scalar(quant.zero_point[0], exact))
    if x.zero_point:
        zero_points.append(widen(load(x.zero_point)).to(exact))
    return zero_points


def _value(x: Scaled[View]) -> Expr:
    if not x.scale:
        return read(x.codes).to(FLOAT32)
    steps = widen(load(x.codes))
    for zero_point in _zero_points(x):
        steps = steps.to(zero_point.dtype) - zero_point
    value = steps.to(FLOAT32) * _scale(x)
    return value + widen(load(x.offset)) if x.offset else value


def dequantizing(out: View, x: Scaled[View], block: int | None) -> list[Launch]:
    parts = regions(x, out, block_of(x, block)) if x.scale else [(x, out)]
    return [Map(target, convert(_value(part), out.dtype)) for part, target in parts]


def quantizing(out: Scaled[View], x: View, block: int | None, rounding: Rounding) -> list[Launch]:
    def code(target: Scaled[View], source: View) -> Expr:
        steps, dtype = read(source) / _scale(target), target.codes.dtype
        if dtype.is_float:
            for zero_point in _zero_points(target):
                steps = where(zero_point.equals(0), steps, steps + zero_point)
            return convert(steps, dtype, rounding)
        whole = convert(steps, INT64 if dtype.size > 2 else INT32, rounding)
        room = 2 ** (dtype.bits + 1)  # beyond which no zero point brings a code back into range
        whole = where(whole > room, room, greater(whole, -room))
        return saturate(sum((z.to(whole.dtype) for z in _zero_points(target)), whole), dtype)

    return [Map(y.codes, code(y, source)) for y, source in regions(out, x, block_of(out, block))]


def rounding_to_int8(out: View, x: View, block: int, in_float16: bool) -> list[Launch]:
    """Rows of float32 as they are once quantized in blocks, each by its largest magnitude."""

    def launch(source: View, target: View) -> Reduce:
        def finish(peak: Expr) -> Expr:
            scale = peak / 127
            steps = round_whole(load(source) / where(scale.equals(0), 1, scale), "half_even")
            return steps * (scale.to(FLOAT16).to(FLOAT32) if in_float16 else scale)

        largest = Fold(maximum, 0, lambda: magnitude(load(source)))
        return Reduce(target, source.shape, (3,), [largest], finish)

    return [launch(part.codes, target) for part, target in regions(Scaled(x), out, (1, block))]


def matrix_vector(
    out: View, x: View, weights: Scaled[View], block: int, finish: Callable[[Expr], Expr]
) -> list[Launch]:
    """out [M, N] = finish(x [M, K] @ weights.T), which reads each code where it lies.

    Vectors run along a block, whose scale they share, and sum over the blocks. Their lanes are
    added up last.
    """
    (rows, depth), columns = x.shape, out.shape[1]
    run = block if block < depth else math.gcd(depth, 4 * _LANES)
    lanes = _LANES if run in (2 * _LANES, 4 * _LANES) else run
    shape = (rows, columns, depth // run, lanes)
    parts = {
        n: (v.reshape(1, 1) if v.size == 1 else v).expand(-1) for n, v in weights.parts.items()
    }
    codes, x = weights.codes.split(1, shape[2], run), x.split(1, shape[2], run).expand(1)
    if codes.quant and codes.quant.axis is not None:
        codes = codes._replace(quant=replace(codes.quant, axis=0))
    first, *others = (
        _value(Scaled(codes.slice(-1, start, lanes), **parts)) * load(x.slice(-1, start, lanes))
        for start in range(0, run, lanes)
    )
    terms = sum(others, first)
    sums, totals = scratch(FLOAT32, (rows, columns, 1, lanes)), scratch(FLOAT32, out.shape)
    return [
        _sum(sums, shape, 2, terms),
        _sum(totals.expand(-1).expand(-1), sums.shape, 3, load(sums)),
        Map(out, finish(load(totals))),
    ]


def _sum(out: View, shape: Shape, axis: int, term: Expr) -> Reduce:
    return Reduce(out, shape, (axis,), [Fold(operator.add, 0, lambda: term)], lambda total: total)
