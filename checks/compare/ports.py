"""Rules for a port of a model to another precision or runtime, which judge whole rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.errors import TensoropError, about
from ...tensors.tensor import Tensor
from .rows import ENOUGH_ROWS, RowLimits, measured_limits, row_blocks, row_errors, row_marks
from .tolerance import OPTIONS

# Times the baseline's error. Right ports of SmolLM2 reach 3.5 in one row, and 1.2 in the median.
_EACH_ROW, _MEDIAN_ROW = 6, 2


@dataclass(frozen=True)
class PortRules:
    """All that are given must hold, as must the baseline's if there is one."""

    rel_l2: float | None = None
    kl: float | None = None
    top_k: int | None = None

    @staticmethod
    def parse(**given: Any) -> "PortRules":
        parsed = {}
        for name, value in given.items():
            with about(name):
                parse = OPTIONS["ulp" if name == "top_k" else "atol"]["parse"]
                parsed[name] = None if value is None else parse(value)
        if parsed.get("top_k") == 0:
            raise TensoropError("top_k: must be 1 or more")
        return PortRules(**parsed)

    @np.errstate(all="ignore")
    def apply(
        self, actual: Tensor, expected: Tensor, baseline: Tensor | None
    ) -> tuple[Array, str, list[str]]:
        """The mismatches, the rules in words, and what was measured for them."""
        marks, words, notes = [], [], []
        logits = (expected.shape or (1,))[-1]
        if (self.top_k or self.kl is not None) and logits <= (self.top_k or 1):
            raise TensoropError(
                f"the last axis of {expected.spec} has so few logits that any output would pass; "
                "choose the logits with --only, --slice or --shape, or lower --top-k"
            )
        if baseline is not None:
            marks.append(row_marks(actual, expected, _baseline_limits(actual, expected, baseline)))
            words.append(
                f"measured: error within {_MEDIAN_ROW} times the baseline's in the median row, "
                f"and {_EACH_ROW} times in each"
            )
        if self.rel_l2 is not None:
            rows = row_errors(actual, expected)
            marks.append(row_marks(actual, expected, RowLimits(self.rel_l2 * rows.sizes)))
            words.append(f"relative L2 error <= {self.rel_l2:g} in each row")
            notes.append(f"The worst row's relative L2 error is {rows.worst:.3g}.")
        for limit, figure, name in (
            (self.kl, _divergence, "KL divergence"),
            (self.top_k, _rank, "rank of one side's top choice on the other"),
        ):
            if limit is not None:
                marked, worst = _logit_marks(actual, expected, figure, limit)
                marks.append(marked)
                words.append(f"{name} <= {limit:g} in each row")
                notes.append(f"The worst row's {name} is {worst:.3g}.")
        return np.logical_or.reduce(marks), "; ".join(words), notes


def _baseline_limits(actual: Tensor, expected: Tensor, baseline: Tensor) -> RowLimits:
    ours, theirs = row_errors(actual, expected), row_errors(baseline, expected)
    usual = max(theirs.median, baseline.dtype.roundoff if baseline.dtype.is_float else 0)
    if ours.relative.size >= ENOUGH_ROWS and ours.median > _MEDIAN_ROW * usual:
        return RowLimits(_MEDIAN_ROW * usual * ours.sizes)
    return measured_limits([baseline], expected, _EACH_ROW)


def _logit_marks(
    actual: Tensor, expected: Tensor, figure: Callable[[Array, Array], Array], limit: float
) -> tuple[Array, float]:
    """In each row of the last axis whose figure is over the limit, the worst element."""
    marks, figures = [], []
    for mine, theirs in row_blocks(actual, expected, width=(expected.shape or (1,))[-1]):
        figures.append(figure(mine, theirs))
        errors = np.where(mine == theirs, 0, np.abs(mine - theirs))
        is_worst = np.arange(errors.shape[1]) == errors.argmax(axis=1, keepdims=True)
        marks.append(is_worst & ~(figures[-1] <= limit)[:, None] | np.isnan(errors))
    return np.concatenate(marks).reshape(expected.shape), float(np.concatenate(figures).max())


def _divergence(actual: Array, expected: Array) -> Array:
    """Of the actual softmax from the expected one, in nats."""
    q, p = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (actual, expected))
    return np.asarray(np.where(np.exp(p) == 0, 0, np.exp(p) * (p - q)).sum(axis=1))


def _rank(actual: Array, expected: Array) -> Array:
    """1 where both sides choose alike. Ties go by position, so a constant row chooses the first."""

    def rank(chooser: Array, other: Array) -> Array:
        choice = chooser.argmax(axis=1, keepdims=True)
        chosen = np.take_along_axis(other, choice, axis=1)
        ahead = (other > chosen) | (other == chosen) & (np.arange(other.shape[1]) < choice)
        return np.asarray(1 + ahead.sum(axis=1))

    return np.asarray(np.maximum(rank(actual, expected), rank(expected, actual)))
