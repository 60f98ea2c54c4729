"""Adding its findings and heat maps to a failure's report."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..compare.measurement import Measurement
from ..compare.results import Finding
from .digits import too_few_digits
from .evidence import Evidence
from .origins import rearranged, reshaped
from .patterns import patterns

if TYPE_CHECKING:
    from ..validate.expectation import Expectation

Explainer = Callable[[Evidence], list[Finding]]


def _from_tensors(evidence: Evidence) -> list[Finding]:
    return [finding] if (finding := rearranged(evidence)) else patterns(evidence)


@np.errstate(all="ignore")
def add_patterns(measurement: Measurement, explain: Explainer = _from_tensors) -> None:
    """By default, what the two tensors alone show."""
    pair, report, positions = measurement
    if positions is None:
        if pair.actual.shape != pair.shape and pair.size and pair.actual.data.size:
            report.findings += reshaped(pair)
        return
    evidence = Evidence.of(measurement)
    if report.unknown:  # the values that stand in for those would mislead
        report.findings = [finding for finding in report.findings if finding.kind == "unknown"]
    elif finding := too_few_digits(evidence, report.passing_tolerance):
        report.findings = [finding]
    else:
        report.findings += explain(evidence.gross())
    report.heat_maps = evidence.heat_maps()


@np.errstate(all="ignore")
def add_causes(expectation: "Expectation", measurement: Measurement, own: bool) -> None:
    """What the operator and its inputs show as well. `own` marks our own backends' work."""
    # `compare` starts sooner without the operators.
    from ...ops.kinds.mixed import is_mixed_job
    from .approximations import approximations, wider_output
    from .diagnosis import diagnose
    from .shapes import other_shape

    pair, report, _ = measurement
    if pair.actual.dtype is not expectation.job.out.dtype:
        report.findings += wider_output(expectation, pair.actual)
        return
    if pair.actual.shape != pair.shape and (found := other_shape(expectation, pair.actual)):
        report.findings += found
        return
    is_explained = own

    def explain(evidence: Evidence) -> list[Finding]:
        nonlocal is_explained
        try:
            findings, is_explained = diagnose(expectation, evidence)
        except (ArithmeticError, LookupError, MemoryError, ValueError) as error:
            # The verdict stands without a cause.
            warnings.warn(f"the search for a cause broke off: {error!r}", RuntimeWarning, 1)
            return patterns(evidence)
        return findings

    add_patterns(measurement, _from_tensors if own else explain)
    # On uniform data, quantizing x equals some other change of it, which would hide the option.
    is_about_x = is_mixed_job(expectation.job) and not own
    has_option = any(finding.settings for finding in report.findings)
    if report.tally and (not is_explained or (is_about_x and not has_option)):
        report.findings += approximations(expectation, measurement)
