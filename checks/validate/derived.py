"""Verdicts under a bound that is derived from the inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...ops.pieces import Piece, piece_around
from ...tensors.tensor import Tensor
from ..compare.elements import Pair
from ..compare.measurement import Measurement, measure, settled
from ..compare.results import Finding
from ..compare.tolerance import Rule
from ..compare.unknowns import has_unknowns, with_wrong_values
from ..progress import Progress, no_progress
from .bounds.bound import Bound
from .engines import PLAIN
from .expectation import Expectation
from .scan import Scan, Scanner
from .whole import GROSS, Whole, truncation

_TRIAL_TERMS = 1 << 16  # of the piece on which a variant is tried first


class Decision(NamedTuple):
    """`finding` is what fails an output whose elements all pass, and `doubt` counts the rows that
    are too far off for the bound to vouch for, out of how many."""

    status: str
    scanner: Scanner
    scan: Scan
    finding: Finding | None = None
    doubt: tuple[int, int] = (0, 1)


def decide(
    expectation: Expectation, actual: Tensor, own: bool = False, progress: Progress = no_progress
) -> Decision:
    """Under the bound, or else under the first variant of it that the whole output follows."""
    assert expectation.bound
    scanner = Scanner(expectation.bound, expectation.inputs, actual, expectation.engines(own))
    decision = _decided(scanner, progress)
    if decision.status != "failed" or own:
        return decision
    trial = trial_piece(expectation.bound, decision.scan.first)
    for other in _variants(scanner, decision.scan):
        if not other.may_pass(trial, _allowed(scanner)):
            continue
        if (found := _decided(other)).status != "failed":
            return found
    return decision


def _variants(scanner: Scanner, failed: Scan) -> Iterator[Scanner]:
    """Those that could account for the worst error so far."""
    for variant in scanner.bound.variants():
        if variant.reach >= failed.tally.bound_used or _allowed(scanner):
            yield scanner._replace(bound=variant)


def trial_piece(bound: Bound, index: tuple[int, ...] | None) -> Piece:
    """A small piece around an element."""
    outputs = max(_TRIAL_TERMS // max(bound.terms, 16), 2)
    if bound.job.out.shape == bound.job.inputs[0].shape and not bound.job.op.terms:
        outputs = _TRIAL_TERMS // 16  # they share their terms
    return piece_around(bound.job, index or [0] * len(bound.job.out.shape), outputs, 1 << 20)


def _allowed(scanner: Scanner) -> int:
    return _rule(scanner.bound).allowed(scanner.actual.data.size)


def _rule(bound: Bound, atol: float = 0.0, rtol: float = 0.0) -> Rule:
    text = f"{bound.text}, with {bound.variant}" if bound.variant else bound.text
    return Rule(text, atol, rtol, ulp=1, max_mismatch=bound.tolerance.max_mismatch)


def _decided(scanner: Scanner, progress: Progress = no_progress) -> Decision:
    scan = scanner.verdict(allowed := _allowed(scanner), progress)
    if scan.tally.misplaced or scan.tally.mismatches > allowed:
        return Decision("failed", scanner, scan)
    if not scan.tally.max_abs_error:
        return Decision("passed", scanner, scan)
    whole = Whole(scanner.bound, scanner.inputs, scan.samples)
    if scanner.engines[0] is not PLAIN and whole.is_dwarfed():
        return _decided(scanner._replace(engines=(PLAIN,)))
    if finding := whole.bug() or truncation(scanner.bound, scanner.inputs, scanner.actual):
        return Decision("failed", scanner, scan, finding)
    weak, rows = doubt = whole.weak_rows()
    return Decision("inconclusive" if 2 * weak > rows else "passed", scanner, scan, doubt=doubt)


def judge_by_bound(
    expectation: Expectation, actual: Tensor, name: str, own: bool, progress: Progress
) -> Measurement:
    if has_unknowns(actual):
        actual = with_wrong_values(Pair(actual, expectation.expected, Rule(""))).actual
    status, scanner, scan, finding, (weak, rows) = decide(expectation, actual, own, progress)
    if (status == "failed" and not finding) or has_unknowns(actual):
        if not own:
            scanner = _nearest(scanner, scan)
        measurement = _failure(scanner, name)
    else:
        measurement = settled(Pair(actual, actual, _rule(scanner.bound)), name, scan.tally)
        measurement.report.status = status
    report = measurement.report
    report.derived = True
    report.variant = scanner.bound.variant or None
    if finding:
        report.problem = "each element is within its bound, but their errors are no rounding noise"
        report.findings.append(finding)
    elif status == "inconclusive":
        report.problem = (
            f"the bound is too wide for this data: it admits errors of over {GROSS:.0%}, "
            "or a constant, and the output has them"
        )
        report.notes.append(
            "Give a tolerance (--atol, --rtol or --ulp), or use data whose results are larger "
            "beside their terms, such as small integers."
        )
    elif weak:
        report.notes.append(f"The bound proves little for {weak} of {rows} sampled rows.")
    return measurement


def _nearest(scanner: Scanner, scan: Scan) -> Scanner:
    """A bug shows most clearly beside the variant that the rest of the output follows."""
    trial = trial_piece(scanner.bound, scan.first)
    if (misfit := scanner.misfit(trial)) < 4:
        return scanner
    others = (other for other in _variants(scanner, scan) if not other.bound.elsewhere)
    misfits = [(misfit / 4, scanner), *((other.misfit(trial), other) for other in others)]
    return min(misfits, key=lambda item: item[0])[1]


def _failure(scanner: Scanner, name: str) -> Measurement:
    found, out = scanner.mismatches(), scanner.bound.job.out
    whole = Whole(scanner.bound, scanner.inputs, found.samples)
    radius, size = whole.noise + whole.drift, np.abs(whole.centre)
    rtol = np.median(radius[size > 0] / size[size > 0]) if out.dtype.is_float and size.any() else 0
    rule = _rule(scanner.bound, float(np.median(radius)), float(rtol))
    expected = Tensor(found.expected, out.dtype, out.quant)
    measurement = measure(Pair(scanner.actual, expected, rule, found.wrong), name)
    if measurement.report.passed and scanner.engines != (PLAIN,):  # a fused share lay at the edge
        return _failure(scanner._replace(engines=(PLAIN,)), name)
    assert measurement.report.tally
    measurement.report.tally.bound_used = found.worst
    return measurement
