"""A report as plain values that strict JSON can hold."""

import math
from collections.abc import Callable
from typing import Any

from ..compare.results import TensorReport, histogram
from ..compare.statistics import Element


def finite(value: Any, spell: Callable[[float], Any] = str) -> Any:
    """Nested values with each NaN and infinity, which JSON lacks, spelled another way."""
    if isinstance(value, dict):
        return {key: finite(item, spell) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item, spell) for item in value]
    return spell(value) if isinstance(value, float) and not math.isfinite(value) else value


def tensor_json(tensor: TensorReport) -> dict[str, Any]:
    """A figure that is not finite is null; an element's value that is not is text."""
    fields: dict[str, Any] = {
        "name": tensor.name,
        "passed": tensor.passed,
        "status": tensor.status,
        "actual": tensor.actual and tensor.actual.to_json(),
        "expected": tensor.expected and tensor.expected.to_json(),
        "rule": tensor.rule,
        "variant": tensor.variant,
        "loose": tensor.loose,
        "problem": tensor.problem,
        "elements": tensor.elements,
        "mismatches": tensor.mismatches,
        "max_abs_error": tensor.tally and tensor.tally.max_abs_error,
        "relative_l2": tensor.relative_l2,
        "row_error": tensor.row_error,
        "baseline_error": tensor.baseline_error,
        "jump": tensor.jump,
        "findings": [{**f._asdict(), "text": f.full_text} for f in tensor.findings],
        "notes": tensor.notes,
    }
    if tally := tensor.tally:
        fields["nonfinite"] = {
            "misplaced": tally.misplaced,
            "nan": tally.nans,
            "infinite": tally.infinities,
        }
        fields["bound_used"] = tally.bound_used if tensor.derived else None
    if statistics := tensor.statistics:
        fields |= {
            "worst": {name: _element(e) for name, e in statistics.worst.items()},
            "first_mismatches": [_element(e) for e in statistics.first],
            "cosine": statistics.norms.cosine,
            "snr_db": statistics.norms.snr_db,
            "histogram": [bar._asdict() for bar in histogram(statistics)],
            "would_pass": tensor.passing_tolerance,
        }
    return dict(finite(fields, lambda figure: None))


def _element(element: Element) -> Any:
    at, actual, expected, error = element
    return finite({"index": at, "actual": actual, "expected": expected, "error": error})
