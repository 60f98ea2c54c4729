"""What an output shows as a whole, though each of its elements is within the bound."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ...ops.accuracy import Codes
from ...ops.declaration import Inputs
from ...ops.generic import rounded
from ...ops.pieces import piece_around
from ...tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array
from ...tensors.rounding import ulp
from ...tensors.tensor import Tensor
from ..compare.results import Finding
from .bounds.bound import Bound
from .bounds.losses import length_of
from .engines import PLAIN
from .estimates import Coordinates, excess
from .sample import Sampled, sample_of, shares_sums, spread

_AVERAGED = 256  # elements whose mean error is held to a 16th of their noise
_SEARCHED = 1 << 16  # elements, for the few that show how they were rounded
_TELLING = 8  # distinct results, which do not all go one way by chance
GROSS = 0.02  # of a row's size; no bound that allows more can vouch for a result


class Whole:
    """The sample of an output, with the least error that each of its elements must have."""

    def __init__(self, bound: Bound, inputs: Inputs, parts: Sequence[Sampled]) -> None:
        self.bound, self.inputs, self.parts = bound, inputs, parts
        self.grid, self.dtype = sample_of(bound.job).grid, bound.job.out.dtype
        table = np.empty((4, math.prod(self.grid)))
        for part in parts:
            for row, values in zip(table, (part.actual, *part.formula.evaluate()), strict=True):
                row[part.places] = values
        self.finite = np.asarray(np.isfinite(table).all(axis=0))
        table[:, ~self.finite] = 0
        self.actual, self.centre, self.noise, self.drift = table
        sizes = excess(self.actual, self.centre, self.dtype)
        self.errors = np.copysign(sizes, self.actual - self.centre)

    @cached_property
    def values(self) -> Array:
        """The centres as steps from a real zero."""
        quant = self.bound.job.out.quant
        return self.centre - quant.zero_point[0] * self.finite if quant else self.centre

    def bug(self) -> Finding | None:
        if not self.errors.any():
            return None
        return self._narrowed() or self._shifted() or self._leaning()

    def _narrowed(self) -> Finding | None:
        if self.dtype is not FLOAT32 or self.bound.accumulator.size < 4:
            return None
        if (self.actual.astype(np.float32).view(np.uint32) & 0x1FFF).any():
            return None  # it has bits that neither 16-bit type has
        for dtype in (BFLOAT16, FLOAT16):
            narrow = self.actual == rounded(self.centre, dtype)
            changed = np.unique(self.actual[narrow & (self.errors != 0)]).size
            is_cut = (self.actual == rounded(self.actual, dtype)).all()
            if is_cut and narrow.mean() > 0.5 and changed >= _TELLING:
                text = f"All {self.actual.size:,} sampled values are rounded to {dtype}."
                return Finding("precision", text)
        return None

    def _shifted(self) -> Finding | None:
        """An approximation may lean, but not by a whole code over all of its range."""
        if not self.bound.job.out.quant:
            return None
        codes, first = np.unique(np.rint(self.centre), return_index=True)
        first = first[(codes > self.dtype.min) & (codes < self.dtype.max)]
        if first.size < _TELLING or abs(shift := (self.actual - self.centre)[first].mean()) < 0.8:
            return None
        way = "high" if shift > 0 else "low"
        text = f"Your output is a code too {way} throughout, as with a wrong zero point."
        return Finding("offset", text)

    def _leaning(self) -> Finding | None:
        """Noise averages out, so a mean error must be far smaller than a single one may be."""
        places = spread(self.errors.size, _AVERAGED)
        errors, signs = self.errors[places], np.sign(self.values[places])
        offset, scale = errors.sum(), errors @ signs
        worst = max(abs(offset), abs(scale))
        if worst <= self.drift[places].sum() + self.noise[places].sum() / math.sqrt(places.size):
            return None
        # Equal results share their errors, and so do those of a row that shares its sums,
        # though such an error is slight beside a code.
        count = np.unique(np.frexp(np.abs(self.centre[places]))[0].astype(np.float32)).size
        if self.dtype.is_float and shares_sums(self.bound.job):
            count = min(count, self._distinct_rows())
        noise, drift = self._closer(places)
        allowed = drift + noise / math.sqrt(count)
        if worst <= allowed:
            return None
        subject = f"On {places.size:,} sampled elements your output is"
        limit = f"{worst / allowed:.3g} times what rounding errors could lean"
        if abs(scale) > abs(offset) or (self.dtype.is_float and abs(scale) == abs(offset)):
            share = abs(scale) / np.abs(self.values[places]).sum()
            way = "large" if scale > 0 else "small"
            return Finding("scale", f"{subject} at least {share:.2g} of itself too {way}: {limit}.")
        mean, way = worst / places.size, "high" if offset > 0 else "low"
        return Finding("offset", f"{subject} at least {mean:.2g} too {way} on average: {limit}.")

    def _distinct_rows(self) -> int:
        return len(np.unique(self.centre.reshape(self.grid).astype(np.float32), axis=0))

    def _closer(self, places: Array) -> tuple[float, float]:
        """The sums of the noise and of the drift of these, after a look at their terms."""
        noise, drift = self.noise.copy(), self.drift.copy()
        for part, chosen, at in self._chosen(places):
            closer = self.bound.closer(part.piece.job, part.piece.inputs(self.inputs), at)
            estimate = part.formula.at((chosen,), part.places.shape).replacing(closer).evaluate()
            noise[part.places[chosen]], drift[part.places[chosen]] = estimate.noise, estimate.drift
        return float(noise[places].sum()), float(drift[places].sum())

    def _chosen(self, places: Array) -> Iterator[tuple[Sampled, Array, Coordinates]]:
        """The finite ones among these places, piece by piece and batch by batch."""
        for part in self.parts:
            found = np.flatnonzero(np.isin(part.places, places[self.finite[places]]))
            for batch in self.bound.batches(part.piece.job, tuple(axis[found] for axis in part.at)):
                chosen = found[batch]
                yield part, chosen, tuple(axis[chosen] for axis in part.at)

    def weak_rows(self) -> tuple[int, int]:
        """The rows with errors so large that passing proves nothing, and those that could tell."""
        if not self.errors.any():
            return 0, 1
        values, finite = self.values.reshape(self.grid), self.finite.reshape(self.grid)
        error, size = _sizes(self.errors.reshape(self.grid)), _sizes(values)
        middle = values.sum(axis=1) / np.maximum(finite.sum(axis=1), 1)
        variation = _sizes((values - middle[:, None]) * finite)
        step = ulp(size, self.dtype) if self.dtype.is_float else 0.5
        # Zeros would be right where all rounds to them, and a constant where it barely varies.
        telling = np.abs(values).max(axis=1) > step / (2 if self.dtype.is_float else 1)
        weak = (error > GROSS * size) | ((error > variation / 2) & (variation > 4 * step))
        if weak.any() and (typical := self._typical(weak)):
            weak &= (size > typical) | (error > GROSS * typical)  # a right result may cancel
            telling |= weak
        return int((weak & telling).sum()), int(telling.sum())

    def _typical(self, rows: Array) -> float:
        places = np.flatnonzero(np.repeat(rows, self.grid[1]) & self.finite)
        part, _, at = next(self._chosen(places[spread(places.size, 8)]))
        return self.bound.typical(part.piece.job, part.piece.inputs(self.inputs), at)

    def is_dwarfed(self) -> bool:
        """Whether the bound is so far above some row's results that they must be exact to tell."""
        radius = (self.noise + self.drift).reshape(self.grid).max(axis=1)
        largest = np.abs(self.values).reshape(self.grid).max(axis=1)
        return bool((radius > 1000 * largest).mean() > 0.25)


def truncation(bound: Bound, inputs: Inputs, actual: Tensor) -> Finding | None:
    """In a peaked softmax most codes are 0, and too few are truncated for a sample to lean."""
    job, quant = bound.job, bound.job.out.quant
    if not (quant and isinstance(bound.accuracy, Codes)) or bound.accuracy.may_lean:
        return None
    piece = piece_around(job, [0] * len(job.out.shape), _SEARCHED, 1 << 20)
    centre = bound.formula(piece.job, piece.inputs(inputs), PLAIN).evaluate().centre
    zero_point, codes = quant.zero_point[0], actual[piece.box].values()
    steps, given = centre - zero_point, codes - np.float64(zero_point)
    # Next to a tie or to a whole code, the kernel's own error decides.
    distance = np.abs(steps - np.rint(steps))
    is_clear = (distance > 0.05) & (distance < 0.4)
    for way, cut in (("down", np.floor(steps)), ("toward zero", np.trunc(steps))):
        count = np.unique(steps[is_clear & (cut != np.rint(steps))].astype(np.float32)).size
        if count >= _TELLING and (given == cut)[is_clear].all():
            return Finding("rounding", f"Your output is rounded {way}, not to the nearest code.")
    return None


def _sizes(rows: Array) -> Array:
    """The root mean square of each."""
    return length_of(rows) / math.sqrt(rows.shape[1])
