"""What a check found, as data."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...tensors.dtypes import FLOAT32, FLOAT64, Array, DType
from ...tensors.tensor import Spec
from ..wording import option_words
from .statistics import Statistics, Tally

Settings = dict[str, Any]  # parameters and tolerances by name; None for one that must not be given


class Finding(NamedTuple):
    """A cause or a pattern with its evidence, and any settings under which the output passes."""

    kind: str
    text: str
    option: str | None = None  # the settings, as the command line takes them
    settings: Settings | None = None

    def under(self, settings: Settings | None) -> "Finding":
        if not settings:
            return Finding(self.kind, self.text)
        return Finding(self.kind, self.text, " ".join(option_words(settings)), settings)

    @property
    def full_text(self) -> str:
        if not self.settings:
            return self.text
        unwanted = option_words({n: True for n, value in self.settings.items() if value is None})
        removal = f" and leave out {' and '.join(unwanted)}" if unwanted else ""
        return f"{self.text} If that is intended, add {self.option}{removal}."


def exchanged(other: str) -> Finding:
    return Finding("exchanged", f"It holds what is expected of {ascii(other)[1:-1]}.")


class LeftOut(NamedTuple):
    """A file or tensor that was not compared, and is counted neither as passed nor as failed."""

    name: str
    reason: str


class HeatMap(NamedTuple):
    """The largest error among the mismatches in each cell of a grid over two axes.

    A cell without any is -1, and one with a misplaced NaN or infinity is infinite.
    """

    axes: tuple[int, ...]
    cells: Array
    sampled: bool


@dataclass(eq=False)
class TensorReport:
    """`status` is passed, failed or inconclusive. `problem` is a cause beyond the mismatches,
    such as a missing tensor."""

    name: str
    status: str
    actual: Spec | None
    expected: Spec | None
    rule: str = ""
    problem: str | None = None
    context: str | None = None  # what was checked, if not the output that was asked about
    tally: Tally | None = None
    statistics: Statistics | None = None
    relative_l2: float | None = None
    row_error: float | None = None  # the relative L2 error of the median row
    worst_row_error: float = 0.0
    baseline_error: float | None = None  # the baseline's `row_error`
    jump: bool = False  # the error is far above that of the tensors before it
    derived: bool = False  # judged by a bound derived from the inputs
    unknown: int = 0  # elements for which a simulator wrote x or z
    variant: str | None = None  # the known way of computing the operator that the output follows
    loose: bool = False  # the tolerance that was given is looser than the operator's own
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list, repr=False)

    def __bool__(self) -> bool:
        return self.passed

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def kinds(self) -> list[str]:
        return [finding.kind for finding in self.findings]

    @property
    def spec(self) -> Spec | None:
        return self.expected or self.actual

    @property
    def elements(self) -> int:
        return self.spec.size if self.spec else 0

    @property
    def mismatches(self) -> int:
        """Where the two could not be compared, every element counts."""
        return self.tally.mismatches if self.tally else self.elements

    @property
    def passing_tolerance(self) -> dict[str, float]:
        """The smallest `atol`, and `rtol`, that alone would let every element pass."""
        if not (self.tally and self.statistics) or self.tally.misplaced or self.unknown:
            return {}
        if not 0 < self.tally.max_abs_error < 1e308:
            return {}
        worst = self.statistics.worst
        errors = {"atol": worst["absolute"].error, "rtol": worst["relative"].error}
        return {option: _rounded_up(e) for option, e in errors.items() if 0 < e < 1e308}


def doubt_valueless(reports: Sequence[TensorReport]) -> None:
    """Two broken runs agree on NaN, and on nothing at all. One empty tensor of many is usual."""
    for report in filter(None, reports):
        if report.tally and report.tally.nans == report.elements > 0:
            report.status, report.notes = "inconclusive", []
            report.problem = "both sides are all NaN, so no number was compared"
    if not any(report.elements for report in reports):
        for report in filter(None, reports):
            report.status, report.problem = "inconclusive", "both sides have no elements"


@dataclass(eq=False, repr=False)
class Results:
    """The outcome of a comparison or validation. It is true only if it passed."""

    tensors: list[TensorReport]
    left_out: list[LeftOut] = field(default_factory=list)
    is_ordered: bool = True  # whether the tensors are known to be in the order in which they ran
    is_brief: bool = True  # whether the text of a long report leaves most tensors out

    def __bool__(self) -> bool:
        return self.passed

    @property
    def passed(self) -> bool:
        return bool(self.tensors) and all(self.tensors)

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(tensor.status for tensor in self.tensors)
        return {status: counts[status] for status in ("passed", "failed", "inconclusive")}

    @property
    def status(self) -> str:
        return "passed" if self.passed else "failed" if self.counts["failed"] else "inconclusive"

    @property
    def exit_code(self) -> int:
        return {"passed": 0, "failed": 1, "inconclusive": 2}[self.status]


class Bar(NamedTuple):
    """So many errors are at least `low` and under `high`."""

    low: float
    high: float
    elements: int


def histogram(statistics: Statistics, most: int = 8) -> list[Bar]:
    """The nonzero errors in bars of equal ratio, from the smallest."""
    counts = statistics.histogram
    if not counts:
        return []
    lowest, top = min(counts), max(counts) + 1
    width = min(-(-(top - lowest) // most), 4)
    starts = list(range(top - width, lowest - width, -width))[:most]
    starts[-1] = lowest
    return [
        Bar(
            2.0**start if start > -1023 else 0.0,
            2.0**end if end < 1024 else math.inf,
            sum(counts[n] for n in range(start, end)),
        )
        for start, end in zip(starts, [top, *starts], strict=False)
    ][::-1]


def _rounded_up(error: float) -> float:
    """Three digits, with a margin for the rounding of the error itself, unless it is whole."""
    from decimal import ROUND_CEILING, Context

    if isinstance(error, int) and error < 2**53:
        return error
    return float(Context(3, ROUND_CEILING).create_decimal(repr(error * (1 + 2**-50))))


def element_text(value: float, dtype: DType) -> str:
    """The fewest digits that name the value in float32 or float64; an int in full."""
    if isinstance(value, int) or dtype is FLOAT64 or not abs(value) <= FLOAT32.max:
        return str(value).removesuffix(".0")
    return str(np.float32(value)).removesuffix(".0")


def is_parameter(name: str) -> bool:
    """Whether it is named as a checkpoint's tensors are, which inherit nothing from one another."""
    return bool(re.search(r"[._/](weight|bias|kernel|running_mean|running_var)$", name))
