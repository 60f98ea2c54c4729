"""From walks through a graph to a verdict on each node: the layout, the profiles and the blame."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ..checks.compare.results import Finding
from ..checks.explain.conditions import Outcomes
from ..checks.report.model import NodeReport
from .judging import Check
from .walk import Walk

_NEARLY_ALL = 5  # to one
_UNSEEN = "neither its output nor a later one that depends on it could be checked"
_VAGUE = "its unrounded inputs are not known, so an error of a few steps could pass"


def identify_profiles(walk: Walk) -> dict[str, list[str]]:
    """For each quantized operator type, the profiles that fit most of its nodes.

    Of those, the ones that fit most of the whole model are kept.
    """
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for check in walk.checks:
        for op in _profiled_types(walk, check):
            # A profile that allows a code of slack must not outvote an exact one by a single bug.
            votes[op].update({way: 3 if exact else 1 for way, exact in check.fits.items()})
    overall = sum(votes.values(), Counter())
    found = {}
    for op, counts in votes.items():
        scores = {profile: (counts[profile], overall[profile]) for profile in walk.profiles}
        found[op] = [profile for profile in scores if scores[profile] == max(scores.values())]
    return found


def _profiled_types(walk: Walk, check: Check) -> list[str]:
    return list(dict.fromkeys(walk.graph.nodes[n].op for n in sorted(check.span & walk.profiled)))


def settle_layout(walk: Walk) -> Walk:
    """If many images fail, the dump may be channels last, with or without the model's inputs."""

    def passed(walk: Walk) -> int:
        return sum(c.report.passed for c in walk.checks if c.report.name in walk.dumped.images)

    inputs, names = set(walk.graph.inputs), frozenset(walk.dumped.places)
    if not walk.dumped.images or passed(walk) > 0.75 * len(walk.dumped.images - inputs):
        return walk
    return max(walk, walk.again(names), walk.again(names - inputs), key=passed)


def settle_rounding(walk: Walk) -> Walk:
    """Where nearly all 16-bit nodes read what was dumped, the few others have no such excuse."""
    votes = Counter(check.reads_wider for check in walk.checks)
    wider, as_dumped = votes[True], votes[False]
    return walk.again(unrounded=False) if 0 < _NEARLY_ALL * wider <= as_dumped else walk


def settle_profiles(first: Walk) -> tuple[Walk, dict[str, list[str]]]:
    """The walk in which each operator type keeps to one profile, and the profiles of each."""
    profiles = identify_profiles(first)
    fixed = {op: names[0] for op, names in profiles.items()}
    fits = [(op, check.fits) for check in first.checks for op in _profiled_types(first, check)]
    fitted = {op for op, names in fits if names}
    reported = {op: names if op in fitted else [] for op, names in profiles.items()}
    if len(first.profiles) == 1 or all(fixed[op] in names for op, names in fits):
        return first, reported
    walk = first.again(fixed=fixed, profiles=first.profiles[:1])
    earlier = {check.report.name: check.fits for check in first.checks}
    for check in walk.checks:
        others = [name for name, exact in earlier.get(check.report.name, {}).items() if exact]
        if others and not check.report:
            ours = ", ".join(dict.fromkeys(fixed[op] for op in _profiled_types(walk, check)))
            text = f"It fits the profile {others[0]}, but other nodes of its type fit {ours}."
            check.report.findings.insert(0, Finding("profile", text))
    return walk, reported


def conditions(walk: Walk) -> list[str]:
    """What the guilty nodes of each type share, and those that pass lack."""
    outcomes = Outcomes()
    for check in walk.checks:
        if check.traits:
            outcomes.add(walk.graph.nodes[check.index].op, check.traits, check.report.status)
    return outcomes.conditions()


def node_reports(walk: Walk) -> list[NodeReport]:
    nodes = [
        NodeReport(node.name, node.op, [name for name in node.outputs if name], reason=_UNSEEN)
        for node in walk.graph.nodes
    ]
    cleared = {index for check in walk.checks if check.report for index in check.span}
    for index in cleared:
        nodes[index].status, nodes[index].reason = "passed", ""
    for index, reason in walk.reasons.items():
        nodes[index].status, nodes[index].reason = "unchecked", reason
    blamed: dict[int, str] = {}  # the nodes of failed spans, and where each span ends
    for check in walk.checks:
        node = nodes[check.index]
        if node.tensor is None or (node.tensor.passed and not check.report):
            node.tensor, node.is_measured = check.report, check.is_measured
            node.own_error, node.accumulated_error = check.own, check.accumulated
            node.span = [nodes[index].name for index in sorted(check.span)]
        if node.status == "passed" and check.reads_wider and not check.is_recomputed:
            node.reason = _VAGUE
        if check.report.status == "failed":
            _blame(nodes, check, blamed)
        elif not check.report:
            for index in (check.span - cleared - blamed.keys()) | {check.index}:
                if nodes[index].status != "failed":
                    nodes[index].status = "inconclusive"
                    nodes[index].reason = f"the check at {node.name} proves nothing"
    return nodes


def _blame(nodes: Sequence[NodeReport], check: Check, blamed: dict[int, str]) -> None:
    """A span that runs through an earlier failed one may only have inherited its error."""
    last, inner = nodes[check.index], check.span - {check.index}
    earlier = next((blamed[index] for index in sorted(inner) if index in blamed), None)
    for index in inner - blamed.keys():
        blamed[index] = earlier or last.name
        if nodes[index].status != "failed":
            reason = f"its output is not dumped, and leads to the failure at {blamed[index]}"
            nodes[index].status, nodes[index].reason = "inconclusive", reason
    if earlier and last.status != "failed":
        last.status, last.reason = "inconclusive", f"its span shares nodes with that of {earlier}"
    else:
        last.status, last.reason = "failed", ""
