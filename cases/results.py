"""What came of checking many cases, as data, text and JSON."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..checks.compare.results import Finding, TensorReport
from ..checks.explain.conditions import Traits
from ..checks.report.json import tensor_json
from ..checks.report.text import describe, labelled
from ..checks.wording import count, safe
from ..tensors.subnormals import FLUSHING

_SHOWN = 5  # loose rules, and causes, in a summary


class CaseResult(NamedTuple):
    """`status` is passed, failed, unsupported, inconclusive or error; or skipped, where there is
    no output to check. `rerun` is a command, and empty unless something is wrong."""

    name: str
    status: str
    message: str = ""
    report: TensorReport | None = None
    rerun: str = ""
    loose_rule: str = ""  # the rule that it passed, if that is looser than the operator's own
    like: str = ""  # an earlier case that failed in the same way, and is shown in full
    operator: str = ""
    traits: Traits | None = None

    def text(self, colour: bool = False) -> str:
        label = "FAIL" if self.status == "failed" else self.status.upper()
        lines = [f"{label} {safe(self.name)}: {safe(self.message)}"]
        if self.like:
            lines.append(f"  {'like':<16}{safe(self.like)}")
        elif self.report is not None and self.report.actual:  # without an output, all is said
            lines += describe(self.report, colour).split("\n")[1:]
        return "\n".join([*lines, f"  {'rerun':<16}{safe(self.rerun)}"])

    def to_json(self) -> dict[str, Any]:
        fields = {"name": self.name, "passed": self.status == "passed", "status": self.status}
        if self.loose_rule:
            fields["loose_rule"] = self.loose_rule
        if self.like:
            fields["like"] = self.like
        if self.rerun:
            fields |= {"message": self.message, "rerun": self.rerun}
        return fields if self.report is None else fields | {"tensors": [tensor_json(self.report)]}


@dataclass
class Cause:
    """The first `case` with this finding, how many were `explained` by one of its kind, and how
    many more look `alike`."""

    case: str
    finding: Finding
    explained: int = 0
    alike: int = 0

    def __str__(self) -> str:
        cases, text = self.explained + self.alike, safe(self.finding.text or "No cause was found.")
        if cases == 1:
            return f"Only {safe(self.case)}: {text}"
        unsearched = f" ({self.alike:,} by their symptoms alone)" if self.alike else ""
        return f"{cases:,} cases like {safe(self.case)}{unsearched}. In that one: {text}"

    def to_json(self) -> dict[str, Any]:
        finding = self.finding._asdict() if self.finding.kind else None
        return vars(self) | {"finding": finding}


@dataclass(repr=False)
class CasesReport:
    """It is true only if a case passed, and none failed or could not be judged."""

    subject: str
    total: int
    allow_unsupported: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    loose_rules: Counter[str] = field(default_factory=Counter)
    cases: list[CaseResult] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)  # what the failing cases share
    flushes_subnormals: bool = False  # the subject is a device that does, and is allowed to

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return "\n".join([*(case.text() for case in self.cases if case.rerun), self.summary()])

    __repr__ = __str__

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def exit_code(self) -> int:
        if self.counts["error"] or (self.counts["unsupported"] and not self.allow_unsupported):
            return 2
        if self.counts["failed"]:
            return 1
        return 0 if self.counts["passed"] and not self.counts["inconclusive"] else 2

    def status_of(self, case: CaseResult) -> str:
        """An unsupported case that is allowed counts as skipped."""
        return "skipped" if self.allow_unsupported and case.status == "unsupported" else case.status

    def summary(self) -> str:
        """What the failures share, and then the verdict."""
        lines = [line for text in self.conditions for line in labelled("condition", safe(text))]
        if self.counts["failed"] > 1:
            for cause in sorted(self.causes, key=lambda c: -c.explained - c.alike)[:_SHOWN]:
                lines += labelled(cause.finding.kind or "unexplained", str(cause))
        return "\n".join([*(["", *lines] if lines else []), self.verdict()])

    def verdict(self) -> str:
        parts = [f"{n:,} {status}" for status, n in self.counts.most_common()]
        if not_run := self.total - self.counts.total():
            parts.append(f"{not_run:,} not run")
        if not self.counts["passed"] and not self.counts["failed"]:
            parts.append("nothing was checked")
        word = ("PASS", "FAIL", "INCOMPLETE")[self.exit_code]
        subject = safe(self.subject) + (f", which {FLUSHING}" if self.flushes_subnormals else "")
        text = f"{word} {count(self.total, 'case')} on {subject}: {', '.join(parts)}"
        if not self.loose_rules:
            return text
        rules = "".join(f"\n  {n:,}: {rule}" for rule, n in self.loose_rules.most_common(_SHOWN))
        if len(self.loose_rules) > _SHOWN:
            rules += "\n  --json has the other rules"
        loose = self.loose_rules.total()
        return f"{text}; {loose:,} under a tolerance looser than the operator's own{rules}"

    def to_json(self) -> dict[str, Any]:
        counts = {"passed": 0, "failed": 0, "unsupported": 0} | self.counts
        return {
            "passed": self.passed,
            "subject": self.subject,
            "flushes_subnormals": self.flushes_subnormals,
            "counts": counts,
            "causes": [cause.to_json() for cause in self.causes],
            "conditions": self.conditions,
            "cases": [case.to_json() for case in self.cases],
        }
