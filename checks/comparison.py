"""Comparing tensors and dumps with no knowledge of the operator: measure, then explain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from ..tensors.dumps import Dump
from ..tensors.errors import TensoropError
from ..tensors.tensor import Spec, Tensor
from .compare.elements import Pair
from .compare.jumps import find_jumps, numbered_series
from .compare.matching import Match
from .compare.measurement import Measurement, measure, pair_of
from .compare.ports import PortRules
from .compare.reading import Sides, read_in_batches, read_sides, same_bytes
from .compare.results import LeftOut, TensorReport, doubt_valueless, exchanged
from .compare.rows import RowLimits, measure_rows, row_errors
from .compare.statistics import norms
from .compare.tolerance import DEFAULT, Tolerance, by_real_value, default_rule
from .progress import Progress, no_progress, part_of

_MOSTLY_ERROR = 0.5  # a relative L2 error; rounding to 4 bits gives about 0.1
_RISES = "its error rises against the baseline's, as no earlier layer's does"
EXPLAINED = 25  # failures that get findings, and as many of the later jumps


def compare_tensors(
    actual: Tensor,
    expected: Tensor,
    tolerance: Tolerance = DEFAULT,
    *,
    name: str = "out",
    explain: bool = True,
    progress: Progress = no_progress,
    earlier: int = 0,
) -> TensorReport:
    """`explain` looks for findings on a failure. `earlier` is as for `measure`."""
    measurement = measure(pair_of(actual, expected, tolerance), name, progress, earlier)
    report = measurement.report
    report.notes += _remarks_on_types(actual.spec, expected.spec)
    if report.passed and not tolerance.is_explicit and _proves_nothing(measurement.pair, report):
        report.status = "inconclusive"
        report.problem = (
            "the rule is too coarse for these values: a constant would do about as well"
        )
        report.notes.append("Check the scale and the types, or give --atol, --rtol or --ulp.")
    if explain and report.status == "failed":
        from .explain.findings import add_patterns  # a pass starts sooner without
        from .explain.patterns import noise_remarks

        add_patterns(measurement)
        report.notes += noise_remarks(report)
    return report


def compare_rows(
    actual: Tensor,
    expected: Tensor,
    limits: RowLimits,
    text: str,
    name: str = "out",
    explain: bool = True,
) -> TensorReport:
    """Judge tensors of one shape under a rule by row, which `text` puts in words."""
    return _explained(measure_rows(actual, expected, limits, text, name), explain)


def compare_port(
    actual: Tensor,
    expected: Tensor,
    baseline: Tensor | None,
    rules: PortRules,
    name: str = "out",
    explain: bool = True,
) -> TensorReport:
    """Judge by whole rows. Plain integers, such as token ids, must be equal all the same."""
    if baseline is not None and baseline.shape != expected.shape:
        raise TensoropError(f"the baseline is {baseline.spec}, and expected is {expected.spec}")
    is_real = all(x.dtype.is_float or x.quant for x in (actual, expected))
    if actual.shape != expected.shape or not (is_real and expected.data.size):
        return compare_tensors(actual, expected, name=name, explain=explain)
    marked, text, notes = rules.apply(actual, expected, baseline)
    rule = replace(default_rule(actual.spec, expected.spec), text=text)
    report = _explained(measure(Pair(actual, expected, rule, marked), name), explain)
    report.notes += notes
    if baseline is not None:
        report.baseline_error = row_errors(baseline, expected).median
        if report.passed and report.baseline_error > _MOSTLY_ERROR:
            report.status, report.problem = "inconclusive", "the baseline is itself mostly error"
    return report


def _explained(measurement: Measurement, explain: bool) -> TensorReport:
    if explain and not measurement.report.passed:
        from .explain.findings import add_patterns

        add_patterns(measurement)
    return measurement.report


def _proves_nothing(pair: Pair, report: TensorReport) -> bool:
    """Whether a coarse side has lost the values altogether, and passes all the same."""
    error = report.tally.max_abs_error if report.tally else 0
    if not error or (pair.actual.dtype is pair.expected.dtype and not pair.by_real_value):
        return False
    if not pair.by_real_value and error > pair.rule.atol:
        return False
    actual, expected = (x.data.min() == x.data.max() for x in (pair.actual, pair.expected))
    coded = [x for x in (pair.actual, pair.expected) if x.quant]
    if actual != expected and all(x.quant and x.quant.axis is None for x in coded):
        return True
    sums = norms(pair)
    return sums.error >= _MOSTLY_ERROR**2 * max(sums.actual, sums.expected)


def _remarks_on_types(actual: Spec, expected: Spec) -> list[str]:
    if by_real_value(actual, expected):
        return [f"Compared by real value: actual is {actual}, expected {expected}."]
    if bool(actual.quant) != bool(expected.quant):
        return [f"Compared by code: actual is {actual}, expected {expected}."]
    if actual.dtype is not expected.dtype:
        return [f"Compared by value: actual is {actual.dtype}, expected {expected.dtype}."]
    return []


class Port(NamedTuple):
    """Rules by row in place of the tolerance. `baseline` reads the like of an expected tensor."""

    rules: PortRules
    baseline: Callable[[Match, Spec], Tensor] | None


def compare_dumps(
    actual: Dump,
    expected: Dump,
    matches: Sequence[Match],
    tolerance: Tolerance = DEFAULT,
    *,
    port: Port | None = None,
    is_ordered: bool = True,
    explain: bool = True,
    progress: Progress = no_progress,
) -> tuple[list[TensorReport], list[LeftOut]]:
    """Compare the matched tensors, and mark where the error jumps.

    A tensor that cannot be read hides no other. It is inconclusive, unless it is only a file that
    may hold a tensor and both sides have the same bytes.
    """
    run = _DumpComparison(actual, expected, tolerance, port, explain)
    run.judge(matches, part_of(progress, len(matches)))
    reports = run.reports
    if not reports:
        raise TensoropError(
            f"nothing in {actual.label} and {expected.label} could be read as a tensor; "
            "raw and hex files need their type (--input-dtype)"
        )
    # Only once something may have failed is the error of every tensor of interest.
    if len(reports) > 1 and (not all(reports) or (port and port.baseline)):
        if explain and not port:
            run.mark_exchanged()
        run.measure_rows()
        run.mark_jumps(reports if is_ordered else numbered_series(reports))
    doubt_valueless(reports)
    return reports, run.left_out


@dataclass(eq=False, repr=False)
class _DumpComparison:
    actual: Dump
    expected: Dump
    tolerance: Tolerance
    port: Port | None
    explain: bool
    reports: list[TensorReport] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    matches: dict[str, Match] = field(default_factory=dict)  # by the names of the reports
    elements: int = 0  # that have been compared

    def judge(self, matches: Sequence[Match], advance: Progress) -> None:
        dumps, budget = (self.actual, self.expected), EXPLAINED if self.explain else 0
        for match, found in read_in_batches(matches, *dumps, None if self.port else self.tolerance):
            if isinstance(found, TensoropError):
                if len(matches) == 1:
                    raise found
                if file := same_bytes(match, *dumps):
                    reason = "not read, but the same bytes on both sides"
                    self.left_out.append(LeftOut(file, reason))
                    continue
                found = _inconclusive(match, found)
            if isinstance(found, TensorReport):
                advance(1)
            else:
                found = self._compare(match, found, budget > 0, advance)
            self.reports.append(found)
            self.matches[found.name] = match
            self.elements += found.elements
            if found.statistics:
                budget -= 1

    def _compare(
        self, match: Match, sides: Sides, explain: bool, progress: Progress
    ) -> TensorReport:
        name, port, done = match.name, self.port, self.elements
        if not port:
            return compare_tensors(
                *sides, self.tolerance, name=name, explain=explain, progress=progress, earlier=done
            )
        progress(1)
        try:
            baseline = port.baseline(match, sides[0].spec) if port.baseline else None
            return compare_port(*sides, baseline, port.rules, name, explain)
        except TensoropError as error:
            return _inconclusive(match, error)

    def _sides(self, report: TensorReport) -> Sides:
        return read_sides(self.matches[report.name], self.actual, self.expected)

    def _as_judged(self, report: TensorReport) -> Sequence[Tensor]:
        """Its sides, as codes if those were compared, and any baseline."""
        mine, theirs = self._sides(report)
        if self.port and self.port.baseline and report.baseline_error is not None:
            return mine, theirs, self.port.baseline(self.matches[report.name], mine.spec)
        if by_real_value(mine.spec, theirs.spec):
            return mine, theirs
        return mine.with_quant(None), theirs.with_quant(None)

    def mark_exchanged(self) -> None:
        """Name the tensors that hold what another failing one should."""
        failed = [report for report in self.reports if report.statistics][:EXPLAINED]
        read = [(report, *self._sides(report)) for report in failed]
        for (report, mine, _), (other, _, theirs) in permutations(read, 2):
            if mine.shape == theirs.shape:
                pair = pair_of(mine, theirs, self.tolerance)
                start = pair.take(np.arange(min(pair.size, 256)))
                is_likely = not start.wrong.any() and (start.expected != start.expected[0]).any()
                if is_likely and measure(pair, report.name).report.passed:
                    report.findings = [exchanged(other.name)]

    def measure_rows(self) -> None:
        for report in self.reports:
            if report.tally and report.tally.max_abs_error:
                rows = row_errors(*self._as_judged(report)[:2])
                report.row_error, report.worst_row_error = rows.median, rows.worst
                report.relative_l2 = rows.overall if report.passed else report.relative_l2
            elif report.tally:
                report.row_error = 0.0

    def mark_jumps(self, series: Sequence[TensorReport]) -> None:
        for rank, report in enumerate(find_jumps(series, self._as_judged)):
            report.jump = True
            if report.passed:
                report.status = "failed"
                report.problem = _RISES
            elif self.explain and rank < EXPLAINED and not report.heat_maps:
                match = self.matches[report.name]
                again = self._compare(match, self._sides(report), True, no_progress)
                report.findings, report.notes = again.findings, again.notes
                report.heat_maps = again.heat_maps


def _inconclusive(match: Match, error: TensoropError) -> TensorReport:
    return TensorReport(match.name, "inconclusive", None, None, problem=str(error))
