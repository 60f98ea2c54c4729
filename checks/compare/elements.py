"""Two tensors under a rule, and the judgement of their elements, a block at a time."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...tensors.blocks import BlockQuant
from ...tensors.dtypes import BOOL, FLOAT64, Array, DType
from ...tensors.rounding import ulp
from ...tensors.tensor import Box, Shape, Tensor
from .tolerance import Rule, by_real_value, coarser_float

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """Without Python 3.11's lock, which is one for all blocks and makes threads take turns."""

        def __get__(self, instance, owner=None):
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """Flat runs of corresponding numbers: float64, or integers where that would lose bits.

    `steps_of` is the float type whose steps are ulps. Without one, an ulp is `step`.
    """

    actual: Array
    expected: Array
    rule: Rule
    steps_of: DType | None
    step: Array | float = 1.0
    marked: Array | None = None

    def __getitem__(self, positions: Array) -> "Block":
        step = self.step[positions] if isinstance(self.step, np.ndarray) else self.step
        actual, expected = self.actual[positions], self.expected[positions]
        return Block(actual, expected, self.rule, self.steps_of, step)

    @cached_property
    def nonfinite(self) -> Array:
        """The positions where either side is NaN or infinite."""
        if np.isfinite(self._raw_difference.sum()):
            return np.empty(0, np.intp)
        return np.flatnonzero(~(np.isfinite(self.actual) & np.isfinite(self.expected)))

    @cached_property
    def _raw_difference(self) -> Array:
        if self.actual.dtype.kind == self.expected.dtype.kind == "f":
            return np.asarray(self.actual - self.expected)
        return _subtract(self.actual, self.expected)[0]

    def finite(self, values: Array) -> Array:
        """Values as float64, with zero wherever either side is not finite."""
        values = values.astype(np.float64, copy=self.nonfinite.size > 0)
        if self.nonfinite.size:
            values[self.nonfinite] = 0
        return values

    @cached_property
    def difference(self) -> Array:
        return self.finite(self._raw_difference)

    @cached_property
    def error(self) -> Array:
        return np.asarray(np.abs(self.difference))

    @cached_property
    def magnitude(self) -> Array:
        return np.asarray(np.abs(self.finite(self.expected)))

    @cached_property
    def relative(self) -> Array:
        return np.asarray(np.fmax(self.error / self.magnitude, 0))  # 0 / 0 is no error

    @cached_property
    def ulps(self) -> Array:
        """How many representable values apart the two sides are."""
        if self.steps_of is None:
            return np.asarray(self.error / self.step)
        apart = _steps_apart(self.finite(self.actual), self.finite(self.expected), self.steps_of)
        if self.actual.dtype.kind != "f" or self.expected.dtype.kind != "f":
            # Beyond 2^53, float64 has dropped part of an integer's distance.
            apart = np.maximum(apart, self.error / ulp(self.magnitude + self.error, self.steps_of))
        return np.asarray(apart)

    @cached_property
    def wrong(self) -> Array:
        """True for each mismatch."""
        if self.marked is not None:
            return self.marked
        wrong = self._beyond_limit()
        if self.rule.ulp and wrong.any():
            wrong &= self.ulps > self.rule.ulp
        if self.rule.signed_zeros:
            wrong |= np.signbit(self.actual) != np.signbit(self.expected)
        if self.nonfinite.size:
            actual, expected = self.actual[self.nonfinite], self.expected[self.nonfinite]
            wrong[self.nonfinite] = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
        return wrong

    def _beyond_limit(self) -> Array:
        rule = self.rule
        limit: Any = rule.atol + self.step / 2 if rule.half_step else rule.atol
        if rule.rtol:
            limit = self.magnitude * rule.rtol + limit
        if rule.rtol > 0.5:
            limit = np.minimum(limit, sys.float_info.max)  # an overflowed error must not pass
        wrong: Array = self.error > limit
        if (rule.atol or rule.rtol) and (ties := np.flatnonzero(self.error == limit)).size:
            wrong[ties] = self._unrounded_excess(ties) > 0
        return wrong

    def _unrounded_excess(self, positions: Array) -> Array:
        """How much larger the true errors are than `error`, which is rounded."""
        difference, rest = _subtract(self.actual[positions], self.expected[positions])
        return np.asarray(rest * np.sign(difference))

    def largest_error(self) -> tuple[int | float, int]:
        """The largest finite error, as an exact int between integers, and its position."""
        at = int(self.error.argmax())
        if self.steps_of or isinstance(self.step, np.ndarray):
            return float(self.error[at]), at
        if self.error[at] >= 2**53:
            ties = np.flatnonzero(self.error == self.error[at])
            at = int(ties[self._unrounded_excess(ties).argmax()])
        return abs(int(self.actual[at]) - int(self.expected[at])), at

    def largest_ulps(self) -> tuple[float, int]:
        """And its position, in a block that has an error.

        Steps of a float are slow to count. n of them take a relative error of at least
        (n - 1) roundoffs of the smaller side, which leaves few rivals to the largest such error.
        """
        if self.steps_of is None:
            return float(self.ulps.max()), int(self.ulps.argmax())
        worst = self[np.array([self.relative.argmax()])]
        least = (worst.ulps[0] - 1) * self.steps_of.roundoff / 2  # half, for rounding here
        rivals = np.flatnonzero(self.relative > least / (1 + least))
        ulps = self[rivals].ulps
        return float(ulps.max()), int(rivals[ulps.argmax()])


def _subtract(a: Array, b: Array) -> tuple[Array, Array]:
    """a - b as a float64 and the rest that this lacks, 64-bit integers included."""
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    total, rest = _two_sum(a_high, -b_high)
    return _two_sum(total, np.where(np.isfinite(total), rest + (a_low - b_low), 0))


def _split(values: Array) -> tuple[Array, Any]:
    if values.dtype.kind == "f":
        return values, 0.0
    high, low = (values >> 32) * 2.0**32, (values & 0xFFFFFFFF).astype(np.float64)
    return _two_sum(high, low)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's error-free addition."""
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


def _steps_apart(a: Array, b: Array, dtype: DType) -> Array:
    """The steps of a float type between float64 values, with part of one counted as one."""
    a_place, b_place = _place(a, dtype), _place(b, dtype)
    apart = np.abs(a_place - b_place).view(np.uint64)
    across = np.flatnonzero(np.signbit(a) != np.signbit(b))
    apart[across] = (a_place[across] + b_place[across]).view(np.uint64)
    finer = FLOAT64.fraction_bits - dtype.fraction_bits
    return np.asarray((apart + ((1 << finer) - 1)) >> finer, np.float64)


def _place(values: Array, dtype: DType) -> Array:
    """Once a type's subnormals are scaled onto float64's, the bits count its steps from zero."""
    scale, sizes = 2.0 ** (FLOAT64.min_exponent - dtype.min_exponent), np.abs(values)
    scaled = sizes * scale
    places: Array = scaled.view(np.int64)
    small = np.flatnonzero((sizes <= 2.0**dtype.min_exponent) & (sizes > 0))
    if small.size:  # round to odd, so that a value between two steps stays between them
        rest = sizes[small] - scaled[small] / scale
        places[small] = places[small] - (rest < 0) | (rest != 0)
    return places


@dataclass(frozen=True, eq=False, repr=False)
class Pair:
    """Tensors of one size.

    Where a derived bound has `marked` the mismatches, the rule's limits are only its usual size,
    and serve for elements that are compared out of place.
    """

    actual: Tensor
    expected: Tensor
    rule: Rule
    marked: Array | None = None

    @property
    def shape(self) -> Shape:
        return self.expected.shape

    @property
    def size(self) -> int:
        return self.expected.data.size

    @cached_property
    def by_real_value(self) -> bool:
        return by_real_value(self.actual.spec, self.expected.spec)

    def __getitem__(self, box: Box) -> "Pair":
        marked = None if self.marked is None else Tensor(self.marked, BOOL)[box].data
        return Pair(self.actual[box], self.expected[box], self.rule, marked)

    def block(self, box: Box = ()) -> Block:
        def select(array: Array) -> Array:
            return (array[box] if box else array).reshape(-1)

        return self._gather(select, select, self.marked)

    def take(self, indices: Array, actual_indices: Array | None = None) -> Block:
        """The elements at these C-order positions, which may differ for the actual side."""
        others, marked = (
            (indices, self.marked) if actual_indices is None else (actual_indices, None)
        )
        return self._gather(lambda a: take_flat(a, others), lambda e: take_flat(e, indices), marked)

    def _gather(
        self,
        from_actual: Callable[[Array], Array],
        from_expected: Callable[[Array], Array],
        marked: Array | None,
    ) -> Block:
        actual, actual_step = self._numbers(self.actual, from_actual)
        expected, expected_step = self._numbers(self.expected, from_expected)
        marked = None if marked is None else from_expected(marked)
        if self.by_real_value:
            step = np.maximum(actual_step, expected_step)
            return Block(actual, expected, self.rule, None, step, marked)
        steps_of = coarser_float(self.actual.dtype, self.expected.dtype)
        return Block(actual, expected, self.rule, steps_of, 1.0, marked)

    def _numbers(self, x: Tensor, select: Callable[[Array], Array]) -> tuple[Array, Array | float]:
        values = Tensor(select(x.data), x.dtype).values()
        if x.quant and self.by_real_value:
            return _reals_and_steps(x, values, select)
        return values if x.dtype.size == 8 else np.asarray(values, np.float64), 0.0


def take_flat(array: Array, indices: Array) -> Array:
    # Flattening would copy all of an array that is not contiguous.
    return np.asarray((array.reshape(-1) if array.flags.c_contiguous else array.flat)[indices])


def _reals_and_steps(
    x: Tensor, codes: Array, select: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """For the selected codes: their real values, and the step of the quantization at each."""
    quant, dtype = x.quant, x.dtype
    assert quant

    def selected(array: Array) -> Array:
        return select(np.broadcast_to(array, x.shape))

    steps = ulp(codes, dtype) if dtype.is_float else 1.0
    if not isinstance(quant, BlockQuant):
        scales = selected(quant.scales(x.data.ndim)).astype(np.float64)
        return (codes - selected(quant.zero_points(x.data.ndim))) * scales, steps * scales
    places = zip(np.indices(x.shape, sparse=True), quant.block, strict=True)
    index = tuple(selected(place // block) for place, block in places)
    centred, scales, offsets = quant.terms(codes.astype(np.float64), lambda part: part[index])
    # Block quantizers clip values up to the next power of two.
    top = 2 * quant.zero_point[0] - 1 if quant.zero_point[0] else dtype.max
    beyond = 2 * (2 ** int(top).bit_length() - top)
    steps = np.where(np.abs(codes) == top, np.maximum(beyond, steps), steps)
    # They may round a scale and an offset to 16 bits after use, which moves every real value.
    rounded = {name: part.dtype for name, part in quant.parts.items() if part.dtype.size == 2}
    moved: Any = 0
    if scale_type := rounded.get("scale"):
        if_subnormal = scale_type.tiny * quant.scale[0] * (np.abs(centred) + steps / 2)
        moved = np.maximum(2 * scale_type.roundoff * top * np.abs(scales), if_subnormal)
    if offset_type := rounded.get("offset"):
        moved = moved + ulp(offsets, offset_type)
    return centred * scales + offsets, np.abs(scales) * steps + moved
