"""Grouping a suite's failures by cause, so that one of each group is explained."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..checks.compare.results import Finding, TensorReport
from .results import CaseResult, Cause

_ALIKE = 5  # failures that are explained, of those that look the same
_LOOKS = 12  # beyond so many, only one of each


def _symptom(report: TensorReport) -> tuple[object, ...]:
    """What a failure looks like before any search for its cause."""
    if not (report.tally and report.expected):
        return tuple(report.kinds)
    is_slight = (report.relative_l2 or 0) < 0.02
    return report.expected.dtype, report.tally.misplaced > 0, is_slight


@dataclass
class Causes:
    """Failures are one group if their operator and first finding are. One that is not explained
    joins the group of the last one that looked the same."""

    groups: dict[tuple[str, str], Cause] = field(default_factory=dict)
    _looks: Counter[object] = field(default_factory=Counter)
    _latest: dict[object, Cause] = field(default_factory=dict)

    def sort(self, result: CaseResult, explained: Callable[[], CaseResult]) -> CaseResult:
        """The result, explained if its turn has come, and in full only if its cause is new."""
        assert result.report is not None
        look = result.operator, result.status, *_symptom(result.report)
        self._looks[look] += 1
        if self._looks[look] > (_ALIKE if len(self._looks) <= _LOOKS else 1):
            self._latest[look].alike += 1
            return result._replace(report=None, like=self._latest[look].case)
        result = explained()
        findings = result.report.findings if result.report is not None else []
        finding = findings[0] if findings else Finding("", "")
        key = result.operator, finding.kind or str(look)
        cause = self._latest[look] = self.groups.setdefault(key, Cause(result.name, finding))
        cause.explained += 1
        return result._replace(like=cause.case) if cause.explained > 1 else result
