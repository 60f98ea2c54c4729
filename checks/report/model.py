"""What came of replaying a model, as data, text and JSON."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..compare.results import TensorReport
from ..wording import count, listed, safe, size, table
from .json import finite, tensor_json
from .text import VERDICTS, describe, headline, labelled, verdict

_STATUSES = ("passed", "failed", "inconclusive", "unchecked")
_DETAILED = 3  # guilty nodes whose cause is shown
_ROWS = 12  # of the table, unless all are asked for
_REASONS = 6


@dataclass
class NodeReport:
    """`tensor` is the check of its dumped output, which covers the nodes in `span`.

    The errors are relative L2: against the node on its dumped inputs, and against our own run of
    the model. `rerun` is a command that reproduces a failure from the saved `golden`.
    """

    name: str
    op: str
    outputs: Sequence[str]
    status: str = "unchecked"
    reason: str = ""
    tensor: TensorReport | None = None
    span: Sequence[str] = ()
    is_measured: bool = False
    own_error: float | None = None
    accumulated_error: float | None = None
    golden: str | None = None
    rerun: str | None = None

    @property
    def kinds(self) -> list[str]:
        return [] if self.tensor is None else self.tensor.kinds

    @property
    def remark(self) -> str:
        span = f"ends a span of {len(self.span):,}" if len(self.span) > 1 else ""
        words = (self.reason or ", ".join(self.kinds), span, "measured" if self.is_measured else "")
        return safe("; ".join(filter(None, words)))

    @property
    def facts(self) -> Iterator[tuple[str, str]]:
        if len(self.span) > 1:
            yield "span", f"any of {listed(self.span[::-1], 4)}. Dump their outputs to tell which."
        if self.rerun:
            yield "rerun", safe(self.rerun)

    def to_json(self) -> dict[str, Any]:
        tensor = None if self.tensor is None else tensor_json(self.tensor)
        fields = {name: value for name, value in vars(self).items() if name != "is_measured"}
        fields |= {"tensor": tensor, "findings": tensor["findings"] if tensor else []}
        return dict(finite(fields | {"measured": self.is_measured}, lambda figure: None))


@dataclass(repr=False)
class ModelReport:
    """It is true only if every node passed, or with `allow_unchecked` all that were checked."""

    nodes: list[NodeReport]
    matched: dict[str, str]  # the model's tensors, and their names in the dump
    unmatched: list[str]  # the dump's other names
    matching: str  # how the two were matched, in words
    profiles: dict[str, list[str]] = field(default_factory=dict)  # that fit each operator type
    unrounded: int = 0  # 16-bit nodes that pass only if their inputs were wider than dumped
    allow_unchecked: bool = False
    conditions: list[str] = field(default_factory=list)  # what the guilty nodes share

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(node.status for node in self.nodes)
        return {status: counts[status] for status in _STATUSES}

    @property
    def exit_code(self) -> int:
        counts = self.counts
        if counts["failed"]:
            return 1
        is_open = counts["inconclusive"] or (counts["unchecked"] and not self.allow_unchecked)
        return 2 if is_open or not counts["passed"] else 0

    @property
    def passed(self) -> bool:
        return self.exit_code == 0

    @property
    def status(self) -> str:
        return ("passed", "failed", "incomplete")[self.exit_code]

    def summary(self) -> str:
        parts = [f"{n:,} {status}" for status, n in self.counts.items() if n]
        text = f"{count(len(self.nodes), 'node')}: {', '.join(parts)}"
        if guilty := [node for node in self.nodes if node.status == "failed"]:
            text += f"; the error arises at {listed([node.name for node in guilty], _DETAILED)}"
            if earlier := {name for node in guilty for name in node.span if name != node.name}:
                text += f", or in {count(len(earlier), 'node')} before that the dump lacks"
        return text

    def facts(self) -> Iterator[tuple[str, str]]:
        """What was matched, identified, measured and left unchecked."""
        yield from (("condition", safe(text)) for text in self.conditions)
        yield "matched", self.matching
        if self.unmatched:
            yield "not matched", listed(self.unmatched, 3)
        types = defaultdict(list)
        for op, names in self.profiles.items():
            types[" or ".join(names) or "none fits"].append(op)
        for fitting, ops in types.items():
            yield "profile", f"{fitting}: {listed(ops, 12)}"
        if self.unrounded:
            nodes = count(self.unrounded, "node")
            yield "measured", f"the tolerance of {nodes} that seem to read wider inputs than dumped"
        if (measured := sum(node.is_measured for node in self.nodes) - self.unrounded) > 0:
            yield "measured", f"the tolerance of {count(measured, 'span')} between dumped tensors"
        if vague := [node for node in self.nodes if node.status == "passed" and node.reason]:
            yield "caution", f"{listed([node.name for node in vague], 2)}: {safe(vague[0].reason)}"
        checks = [node.tensor for node in self.nodes if node.tensor is not None]
        if loose := [check for check in checks if check.loose]:
            nodes = count(len(loose), "node")
            yield "tolerance", f"looser than the operator's own in {nodes}: {loose[0].rule}"
        reasons = defaultdict(list)
        for node in self.nodes:
            if node.status == "unchecked":
                reasons[node.reason].append(node.name)
        for reason, names in list(reasons.items())[:_REASONS]:
            yield "unchecked", f"{listed(names, 2)}: {safe(reason)}"
        if len(reasons) > _REASONS:
            yield "unchecked", f"--all gives {count(len(reasons) - _REASONS, 'more reason')}"

    def text(self, colour: bool = False, everything: bool = False) -> str:
        lines = [f"{verdict(self.status, colour)} {self.summary()}"]
        lines += [line for label, text in self.facts() for line in labelled(label, text)]
        status = "failed" if self.counts["failed"] else "inconclusive"
        wrong = [n for n, node in enumerate(self.nodes) if node.status == status]
        wrong = [n for n in wrong if self.nodes[n].tensor is not None]
        groups = defaultdict(list)  # of nodes of one type and one cause
        for node in (self.nodes[index] for index in wrong):
            groups[node.name if everything else (node.op, *node.kinds[:1])].append(node)
        for first, *others in list(groups.values())[: None if everything else _DETAILED]:
            lines += ["", *_cause(first, colour, everything)]
            if others:
                lines += labelled("alike", listed([node.name for node in others], _DETAILED))
        if everything or wrong:
            shown = self.nodes if everything else self._around(wrong)
            lines += ["", _table(shown)]
            if len(shown) < len(self.nodes):
                lines.append(f"--all lists the other {count(len(self.nodes) - len(shown), 'node')}")
        return "\n".join(lines)

    def _around(self, wrong: list[int]) -> list[NodeReport]:
        """The guilty nodes, the dumped ones on either side of each, and the last."""
        dumped = [n for n, node in enumerate(self.nodes) if node.tensor is not None]
        near = [n for at, n in enumerate(dumped) if {*dumped[max(at - 1, 0) : at + 2]} & {*wrong}]
        return [self.nodes[n] for n in dict.fromkeys(near[:_ROWS] + dumped[-1:])]

    def to_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "counts": self.counts,
            "profiles": self.profiles,
            "conditions": self.conditions,
            "unrounded": self.unrounded,
            "matched": self.matched,
            "unmatched": self.unmatched,
            "nodes": [node.to_json() for node in self.nodes],
        }


def _cause(node: NodeReport, colour: bool, everything: bool) -> list[str]:
    title = f"{verdict(node.status, colour)} {safe(node.name)} ({safe(node.op)})"
    assert node.tensor is not None
    lines = [f"{title}: {headline(node.tensor)}"]
    lines += describe(node.tensor, colour, brief=not everything).split("\n")[1:]
    for label, text in node.facts:
        lines += labelled(label, text, wrap=label != "rerun")
    return lines


def _table(nodes: Sequence[NodeReport]) -> str:
    rows = [["", "node", "operator", "own error", "accumulated", ""]]
    for node in nodes:
        errors = ("" if e is None else size(e) for e in (node.own_error, node.accumulated_error))
        rows.append([VERDICTS[node.status], safe(node.name), safe(node.op), *errors, node.remark])
    return table(rows)
