"""Findings from two tensors alone, the most specific first. Noise must yield none."""

import math

import numpy as np

from ...tensors.dtypes import BOOL, Array
from ..compare.precision import narrowings_of
from ..compare.results import Finding, TensorReport, element_text
from ..wording import amount, count
from .evidence import Evidence
from .lines import FEWEST, linear
from .origins import carried, misplaced
from .regions import places, unwritten

_TINY = 32  # elements


def patterns(evidence: Evidence, trigger: Finding | None = None) -> list[Finding]:
    """`trigger` is what else the wrong elements share, if the operator and its inputs tell."""
    located, nonfinite = places(evidence), _nonfinite(evidence)
    cause = (
        _clamp(evidence)
        or unwritten(evidence)
        or _wraparound(evidence)
        or _precision(evidence)
        or misplaced(evidence)
        or carried(evidence)
        or linear(evidence)
    )
    if 2 * evidence.tally.misplaced >= evidence.mismatches:
        findings = [cause, trigger, nonfinite, *located]
    else:
        findings = [cause, trigger, *located, None if cause else _rounding(evidence), nonfinite]
    return [finding for finding in findings if finding] or _few(evidence)


def _few(evidence: Evidence) -> list[Finding]:
    """A few mismatches form no pattern, but may be zeros, or gross errors in a tiny tensor."""
    pair, wrong = evidence.pair, evidence.wrong
    if evidence.mismatches > 4 or pair.size < max(4, 2 * evidence.mismatches):
        return []
    where = " and ".join(str(list(map(int, at))) for at in zip(*evidence.coordinates, strict=True))
    if pair.size > _TINY:
        probe = evidence.probe.expected
        is_zero_rare = pair.expected.dtype.is_float and probe.size > 64 * np.sum(probe == 0)
        flat = ", ".join(f"{at:,}" for at in evidence.positions)
        text = f"Only {where} (flat {flat} of {pair.size:,}) is wrong, and holds 0."
        return [Finding("unwritten", text)] if is_zero_rare and not wrong.actual.any() else []
    is_whole = not (pair.expected.dtype.is_float or pair.by_real_value)
    if (wrong.error <= np.maximum(wrong.magnitude / 8, is_whole)).any() or evidence.is_gross:
        return []
    if (wrong.error < evidence.probe.magnitude.mean() / 8).any():
        return []
    others = count(pair.size - evidence.mismatches, "other is", "others are")
    return [Finding("place", f"Far off at {where}, while the {others} right.")]


def _clamp(evidence: Evidence) -> Finding | None:
    pair, wrong, probe = evidence.pair, evidence.wrong, evidence.probe
    if wrong.nonfinite.size or pair.by_real_value or pair.actual.dtype is BOOL:
        return None
    for verb, held, free, all_held, all_free in (
        ("Clamping", wrong.actual, wrong.expected, probe.actual, probe.expected),
        ("Not clamping", wrong.expected, wrong.actual, probe.expected, probe.actual),
    ):
        lows, highs = np.unique(held[held > free]), np.unique(held[held < free])
        if lows.size > 1 or highs.size > 1:
            continue
        low, high = (ends[0] if ends.size else None for ends in (lows, highs))
        if low is not None and high is not None and low >= high:
            continue
        is_beyond = (np.clip(all_held, low, high) != all_held) & ~np.isnan(all_held)
        if is_beyond.any() or np.unique(all_held).size < 3:
            continue
        clamped = int(np.sum(np.clip(all_free, low, high) != all_free)) or 1
        if evidence.is_unlikely(clamped / all_free.size * pair.size) or np.unique(free).size >= 16:
            limits = [
                f"{name} {element_text(end.item(), pair.actual.dtype)}"
                for name, end in (("from below at", low), ("from above at", high))
                if end is not None
            ]
            subject = evidence.all_mismatches.lower()
            return Finding("clamp", f"{verb} the result {' and '.join(limits)} gives {subject}.")
    return None


def _nonfinite(evidence: Evidence) -> Finding | None:
    if not evidence.tally.misplaced:
        return None
    at = evidence.wrong.nonfinite
    actual, expected = evidence.wrong.actual[at], evidence.wrong.expected[at]
    cases = {
        "NaN where a number is expected": np.isnan(actual),
        "infinite where another value is expected": np.isinf(actual),
        "finite where NaN is expected": np.isfinite(actual) & np.isnan(expected),
        "finite where infinity is expected": np.isfinite(actual) & np.isinf(expected),
    }
    parts = [
        f"{mask.sum():,} {words}" if evidence.is_complete else words
        for words, mask in cases.items()
        if mask.any()
    ]
    total = count(evidence.tally.misplaced, "mismatch", "mismatches")
    return Finding("nonfinite", f"NaN or infinity in {total}: {', '.join(parts) or 'few'}.")


def _wraparound(evidence: Evidence) -> Finding | None:
    pair, wrong = evidence.pair, evidence.wrong
    dtype = pair.expected.dtype
    if pair.by_real_value or not (dtype.is_integer and pair.actual.dtype.is_integer):
        return None
    actual, expected = (side.astype(np.int64) for side in (wrong.actual, wrong.expected))
    for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32"):
        if actual.size > 2 and (expected.astype(name) == actual).all():
            text = f"{evidence.all_mismatches} hold the expected value wrapped to {name}."
            return Finding("wraparound", text)

    modulus = int(np.gcd.reduce(expected - actual))
    if modulus >= 8 and np.unique(actual).size >= 5 and (expected % modulus == actual).all():
        text = f"{evidence.all_mismatches} hold the expected value modulo {modulus:,}."
        return Finding("wraparound", text)

    def is_saturated(values: Array) -> Array:
        return np.asarray((values == dtype.max) | (values == dtype.min))

    # Just past one end, a value wraps to the far half of the range.
    is_far = wrong.error > (dtype.max - dtype.min) / 2
    saturated = (is_saturated(evidence.probe.expected).sum() + 1) / evidence.probe.expected.size
    fits = is_saturated(wrong.expected).all() and is_far.mean() > 1 / 3
    if not (fits and evidence.is_unlikely(saturated * pair.size)):
        return None
    return Finding(
        "wraparound",
        f"{evidence.all_mismatches} lie where the expected value is saturated at "
        f"{dtype.min} or {dtype.max}, as if results wrapped around instead.",
    )


def _precision(evidence: Evidence) -> Finding | None:
    """Every actual value fits a narrower format, and the error is of that format's size."""
    pair, probe = evidence.pair, evidence.probe
    if not (pair.actual.dtype.is_float and pair.expected.dtype.is_float):
        return None
    actual, expected = probe.finite(probe.actual), probe.finite(probe.expected)
    error = evidence.statistics.norms.relative_l2
    fitting = [
        narrow
        for narrow in narrowings_of(pair.actual.dtype)
        if error <= 32 * narrow.roundoff and (narrow(actual) == actual).all()
    ]
    if not fitting or np.unique(actual).size < FEWEST:
        return None
    best = min(
        fitting, key=lambda n: ((n(expected) != actual).any(), n.fraction_bits, n.family.size)
    )
    subject = f"All {amount(actual.size, actual.size < pair.size)} values"
    if (best(expected) == actual).all():
        return Finding("precision", f"{subject} are the expected ones {best}.")
    if (best(expected) == expected).mean() > 0.9 or evidence.mismatches < FEWEST:
        return None  # the format is the data's own, and no sign of a narrow kernel
    return Finding(
        "precision",
        f"{subject} fit in {best.precision}, and the relative error of {error:.2g} is the size "
        "of its rounding noise.",
    )


def _rounding(evidence: Evidence) -> Finding | None:
    wrong = evidence.wrong
    worst = evidence.statistics.worst.get("ulp")
    if evidence.tally.misplaced or not worst or worst.error > 1 or not wrong.error.all():
        return None
    if evidence.pair.actual.dtype is BOOL:  # always one step off
        return None
    above = wrong.difference > 0
    outward = above == (wrong.actual / 2 + wrong.expected / 2 > 0)
    if not above.any():
        way = "too low"
    elif above.all():
        way = "too high"
    elif not outward.any():
        way = "toward zero"
    elif outward.all():
        way = "away from zero"
    else:
        way = f"off, {above.sum():,} too high and {(~above).sum():,} too low"
    verb = "is" if above.size == 1 else "are"
    return Finding("rounding", f"{evidence.all_mismatches} {verb} one step {way}.")


def noise_remarks(report: TensorReport) -> list[str]:
    """Hints for small float errors. Their size alone proves no cause, so they are no findings."""
    if not (report.actual and report.tally and report.statistics):
        return []
    if "digits" in report.kinds:
        return []
    error = report.relative_l2 or 0
    if not (report.actual.dtype.is_float and 0 < error < 0.02) or report.tally.misplaced:
        return []
    # A few gross errors leave the relative error of a large tensor small too.
    worst = report.statistics.worst["absolute"]
    typical = math.sqrt(report.statistics.norms.expected / report.elements)
    if worst.error > max(abs(worst.expected), typical) / 8:
        return []
    sizes = {"float32": 2**-24, "float16 or TF32": 2**-11, "bfloat16": 2**-8}
    like = [name for name, roundoff in sizes.items() if roundoff / 4 < error < roundoff * 2]
    size = f", the size of {like[0]} noise" if like and not report.findings else ""
    return [
        f"The errors are small{size}. `tensorop validate OP INPUT... --actual FILE` can tell "
        "rounding noise from a bug."
    ]
