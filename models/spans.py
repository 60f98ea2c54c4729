"""Holding the spans of a 16-bit model to the error that real roundings make in their usual row.

A walk holds every row to the worst that each rounding may do, which adds up to several times that.
"""

import zlib
from typing import NamedTuple

import numpy as np

from ..checks.compare.results import Finding
from ..checks.compare.rows import ENOUGH_ROWS, row_errors
from ..tensors.dtypes import DType
from ..tensors.rounding import ulp
from ..tensors.tensor import Tensor
from .float32_runs import Float32Run, float32, rounded, widened
from .judging import MARGIN, Check
from .steps import Operand, Step, computes, has_fractions, is_narrow, random_signs
from .walk import Walk

_DEVIATION = 0.3  # of a rounding's error, in steps
_TELLING = 1.6  # a span tells the runs apart if the narrow one errs so many times as much
_LIKE_WIDE = 1.1  # times the wide run's error; onnxruntime's is 1.0
_VOTERS = 3  # such spans
# onnxruntime folds the weights of the first together in 16 bits, and runs the others in that type.
_FOLDED = ("Conv", "BatchNormalization")
_NATIVE = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")


class Runs(NamedTuple):
    """A tensor in three float32 runs. The last two start from dumped tensors that are blurred."""

    centre: Tensor  # nothing is rounded
    wide: Tensor  # only the nodes that move elements round them, as in onnxruntime
    narrow: Tensor  # every node rounds, and so may whatever folds weights together


class Errors(NamedTuple):
    """A span's error in its middle row, as a multiple of those of two `Runs`."""

    check: Check
    dtype: DType
    of_wide: float
    of_narrow: float


def settle_spans(walk: Walk) -> None:
    """Fail a span that errs more than rounding everywhere would. Where most show that the runtime
    rounds next to nothing, one that errs as if it did is in doubt."""
    run = _SpanRun(walk)
    run.run()
    telling = [span.of_wide for span in run.spans if span.of_wide >= _TELLING * span.of_narrow]
    is_wide = len(telling) >= _VOTERS and np.median(telling) <= _LIKE_WIDE
    for check, dtype, of_wide, of_narrow in run.spans:
        report = check.report
        if of_narrow > MARGIN:
            report.status = "failed"
            report.problem = "its errors are within the limit, but are no rounding noise"
            text = f"It errs {of_narrow:.2g} times as much as with every tensor in {dtype}."
            report.findings.append(Finding("precision", text))
        elif is_wide and of_wide > MARGIN:
            report.status = "inconclusive"
            report.problem = (
                f"it errs {of_wide:.2g} times as much as the float32 work that other spans show; "
                f"dump more of it to tell a rounding to {dtype} from a bug"
            )


class _SpanRun(Float32Run[Runs]):
    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self.spans: list[Errors] = []
        self._nodes = {n for check in walk.checks if self._is_open(check) for n in check.span}

    def _is_open(self, check: Check) -> bool:
        if not check.is_measured or check.is_recomputed or not check.report:
            return False
        return is_narrow(self.walk.specs[check.report.name].dtype)

    def given(self, name: str, x: Tensor) -> Runs:
        centre = widened(x)
        if not (is_narrow(x.dtype) and has_fractions(x)):  # a mask is not rounded
            return Runs(centre, centre, centre)
        values, signs = x.values(), random_signs(zlib.crc32(name.encode()), 0, x.shape)
        blurred = float32(values + np.sign(values) * signs * _DEVIATION * ulp(values, x.dtype))
        return Runs(centre, centre if name in self.graph.constants else blurred, blurred)

    def follow(self, index: int, slot: int) -> Runs | None:
        node = self.graph.nodes[index]
        name = node.outputs[slot]
        dtype, check = self.walk.specs[name].dtype, self.checks.get(name)
        if not (self._is_open(check) if check else index in self._nodes):
            return None
        inputs = self.inputs(node)
        exact, wide, narrow = ({x: runs[n] for x, runs in inputs.items()} for n in range(3))
        if node.op in _FOLDED:
            wide |= {x: narrow[x] for x in inputs if x in self.graph.constants}
        if node.op in _NATIVE and (first := node.inputs[0]) not in self.walk.dumped.places:
            wide[first] = rounded(wide[first], dtype)
        runs = Runs(
            self.compute(index, slot, exact),
            self.compute(index, slot, wide, run=0),
            rounded(self.compute(index, slot, narrow, run=0), dtype),
        )
        if check or node.op in _NATIVE or _only_moves(self.lower(index, slot, exact)):
            runs = runs._replace(wide=rounded(runs.wide, dtype))
        if not check:
            return runs
        self._measure(check, self.read(name), runs)
        return None

    def _measure(self, check: Check, actual: Tensor, runs: Runs) -> None:
        errors, wide, narrow = (row_errors(x, runs.centre).errors for x in (actual, *runs[1:]))
        rows = (wide > 0) & (narrow > 0)
        if rows.sum() >= ENOUGH_ROWS:
            ratios = (float(np.median(errors[rows] / usual[rows])) for usual in (wide, narrow))
            self.spans.append(Errors(check, actual.dtype, *ratios))


def _only_moves(x: Operand) -> bool:
    return not isinstance(x, Step) or not computes(x.job) or x.job.op.name == "cast"
