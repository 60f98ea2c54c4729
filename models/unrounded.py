"""Recomputing the digits that a 16-bit dump lacks, and holding each node to its result on them.

They follow from the model's inputs for as long as every node on the way is dumped and right.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from ..checks.compare.elements import Pair
from ..checks.compare.measurement import measure, settled
from ..checks.compare.rows import RowLimits, measured_limits, row_errors, row_marks
from ..checks.compare.statistics import Tally
from ..checks.compare.tolerance import Rule
from ..checks.validate.estimates import excess
from ..tensors.dtypes import FLOAT16, Array
from ..tensors.rounding import encode, round_to_float, ulp
from ..tensors.tensor import Tensor
from .float32_runs import Float32Run, float32, rounded, widened
from .graph import SHAPE_READERS
from .judging import MARGIN, Check, is_same
from .steps import RUNS, is_narrow
from .walk import Walk

_VERSIONS = 4  # of a tensor so small that several readings of its inputs fit the dump
_READINGS = (_VERSIONS + 1) ** 2  # every way to read two inputs
_ALIKE = 1 / 32  # of a step
_SLIGHT = 1 / 8  # of an element's limit; real float32 kernels use about a twentieth
_RULE = "the float32 result of the unrounded inputs, rounded once"


class Unrounded(NamedTuple):
    """What a node may read of a tensor, the likeliest first, and the first in runs that stray."""

    versions: Sequence[Tensor]
    strays: Sequence[Tensor]
    dumped: Tensor | None = None  # the version that is rounded, unless an earlier one equals it


class Fit(NamedTuple):
    """A result beside the dump. `nearest` is that result, moved until it rounds to the dump."""

    centre: Tensor
    nearest: Tensor
    misfit: float
    marks: Array  # the elements that had to move too far


def settle_unrounded(walk: Walk) -> None:
    if any(check.reads_wider for check in walk.checks):
        _UnroundedRun(walk).run()


class _UnroundedRun(Float32Run[Unrounded]):
    def given(self, name: str, x: Tensor) -> Unrounded | None:
        if is_narrow(x.dtype) and not (name in self.graph.constants or name in self.graph.inputs):
            return None
        return _exact(widened(x))

    def follow(self, index: int, slot: int) -> Unrounded | None:
        node = self.graph.nodes[index]
        name = node.outputs[slot]
        spec, check = self.walk.specs[name], self.checks.get(name)
        is_real = spec.dtype.is_float
        if name in self.walk.dumped.places and not (check and bool(check.report) == is_real):
            return None  # a wrong float, or right integers, which lack no digits
        inputs = self.inputs(node)
        if node.op in SHAPE_READERS or not spec.size:
            return _exact(self.compute(index, slot, _readings(inputs)[0]))
        results = [self.compute(index, slot, reading) for reading in _readings(inputs)]
        strays = self._strays(index, slot, inputs)
        if not check:  # nothing shows whether it was rounded, so that must make no difference
            ways = (*results, *strays, rounded(results[0], spec.dtype))
            return _exact(results[0]) if all(is_same(x, results[0]) for x in ways) else None
        actual = self.read(name)
        if not is_real:
            if len(results) > 1:
                _acquit(check, actual, [results[0], *strays])
            return None
        limits = measured_limits(strays, results[0], MARGIN)
        fits = [_fit(actual, x, limits) for x in results]
        best = min(fits, key=lambda fit: (fit.marks.any(), fit.misfit))
        is_thorough = math.prod(len(value.versions) for value in inputs.values()) <= _READINGS
        if check.is_measured and (is_thorough or not best.marks.any()):
            self._settle(check, actual, best, limits)
        if best.marks.any() or not is_narrow(spec.dtype):
            return None
        # Another reading stays open if it fits about as well, as on a few elements it may.
        worst = 2 * best.misfit + _SLIGHT * np.max(limits.peaks)
        others = [x for x in fits if x is not best and x.misfit <= worst and not x.marks.any()]
        centre, reading = results[0], _readings(inputs)[results.index(best.centre)]
        as_dumped = {x: _exact(y) for x, y in reading.items() if y is inputs[x].dumped}
        if as_dumped and not others:  # these inputs have shed the errors before them
            centre, strays = best.centre, self._strays(index, slot, inputs | as_dumped)
        moves = [np.nan_to_num(x.values() - centre.values()) for x in strays]
        others.sort(key=lambda fit: fit.misfit)
        return _anchored(actual, [fit.nearest for fit in (best, *others)], moves)

    def _strays(self, index: int, slot: int, inputs: Mapping[str, Unrounded]) -> list[Tensor]:
        return [
            self.compute(index, slot, {x: value.strays[run] for x, value in inputs.items()}, run)
            for run in range(RUNS)
        ]

    def _settle(self, check: Check, actual: Tensor, fit: Fit, limits: RowLimits) -> None:
        expected = Tensor(encode(fit.centre.values(), actual.dtype), actual.dtype)
        measurement = measure(Pair(actual, expected, Rule(_RULE), fit.marks), check.report.name)
        if self.walk.explain and not measurement.report:
            from ..checks.explain.findings import add_patterns  # a pass starts sooner without

            add_patterns(measurement)
        rows = row_errors(actual, expected)
        check.report, check.own = measurement.report, rows.overall
        # A float32 output of 16-bit inputs is held to their step.
        is_sharp = limits.errors <= 2 * max(actual.dtype.roundoff, FLOAT16.roundoff) * rows.sizes
        check.is_recomputed = bool(np.mean(is_sharp | (rows.sizes == 0)) >= 0.5)


def _exact(x: Tensor) -> Unrounded:
    return Unrounded([x], [x] * RUNS)


def _readings(inputs: Mapping[str, Unrounded]) -> list[dict[str, Tensor]]:
    """The ways to take a version of each input, the likeliest first."""
    ways = product(*(value.versions for value in inputs.values()))
    return [dict(zip(inputs, way, strict=True)) for way in islice(ways, _READINGS)]


def _acquit(check: Check, actual: Tensor, runs: Sequence[Tensor]) -> None:
    """A comparison or a code may turn on the missing digits. Each element must be some run's."""
    if actual.dtype is runs[0].dtype and np.any([x.data == actual.data for x in runs], 0).all():
        check.report = settled(Pair(actual, actual, Rule(_RULE)), check.report.name, Tally()).report
        check.is_measured = check.reads_wider = check.is_recomputed = True
        check.own = check.case = None


def _anchored(actual: Tensor, fitting: Sequence[Tensor], moves: Sequence[Array]) -> Unrounded:
    """A version like another, or one too many, is left out, and the runs stray that far."""
    step = ulp(np.minimum(np.abs(actual.values()), actual.dtype.max), actual.dtype)
    versions, lost = [fitting[0]], np.zeros(actual.shape)
    for x in fitting[1:]:
        gaps = (np.nan_to_num(np.abs(x.values() - y.values()) / step) for y in versions)
        gap = min(gaps, key=np.mean)
        if gap.mean() > _ALIKE and len(versions) < _VERSIONS:
            versions.append(x)
        else:
            lost = np.maximum(lost, gap * step)
    dumped = widened(actual)
    if not any(is_same(x, dumped) for x in versions):
        versions.append(dumped)
    moves = [np.copysign(np.minimum(np.hypot(move, lost), step), move) for move in moves]
    return Unrounded(versions, [float32(versions[0].values() + move) for move in moves], dumped)


def _fit(actual: Tensor, centre: Tensor, limits: RowLimits) -> Fit:
    nearest = _nearest(actual, centre)
    misfit = float(np.linalg.norm(row_errors(nearest, centre).errors))
    return Fit(centre, nearest, misfit, row_marks(nearest, centre, limits))


def _nearest(actual: Tensor, centre: Tensor) -> Tensor:
    if not is_narrow(dtype := actual.dtype):
        return actual
    dumped, values = actual.values(), centre.values()
    beyond = dtype.max + ulp(np.array(dtype.max), dtype)  # the step that overflows
    finite = np.clip(dumped, -beyond, beyond)
    moved = values + np.copysign(excess(finite, values, dtype), finite - values)
    moved = np.where(np.isfinite(moved), moved, dumped)
    return float32(np.where(round_to_float(values, dtype) == dumped, values, moved))
