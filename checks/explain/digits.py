"""Mismatches that come only from printing too few digits."""

import re
from dataclasses import replace

import numpy as np

from ...tensors.dtypes import FLOAT64
from ...tensors.rounding import ulp
from ...tensors.tensor import TextTensor
from ..compare.elements import Pair
from ..compare.results import Finding, Settings
from ..compare.statistics import tally
from ..compare.tolerance import plain_rule
from .evidence import Evidence

_FEWEST = 3  # significant digits; a tolerance for fewer would accept gross errors
_DECIMAL = re.compile(r"(?<!\S)[-+]?(\d*+)\.?(\d*+)(?:[eE]([-+]?\d{1,3}))?(?!\S)")


def too_few_digits(evidence: Evidence, passing: dict[str, float]) -> Finding | None:
    """`passing` has the smallest tolerances that accept the pair."""
    pair, wrong = evidence.pair, evidence.wrong
    sides = [x for x in (pair.actual, pair.expected) if isinstance(x, TextTensor) and x.text]
    sides = [side for side in sides if side.dtype.is_float]
    if not sides or evidence.tally.misplaced or "atol" not in passing:
        return None
    decimals, significant = min(_digits(side.text) for side in sides)
    if significant < _FEWEST:
        return None
    fixed, relative = 10.0**-decimals, 10.0 ** (1 - significant)
    size = np.maximum(np.abs(wrong.actual), wrong.magnitude)
    step = np.maximum(fixed, relative * 10.0 ** np.floor(np.log10(size)))
    gap = ulp(size, sides[0].dtype)  # reading the text rounds once more
    lost = np.where(step > gap, (step + gap) / 2, 0) * len(sides)
    restored = wrong.actual - np.clip(wrong.difference, -lost, lost)
    restored = np.where(wrong.error <= lost, wrong.expected, restored)
    if replace(wrong, actual=restored).wrong.any():
        return None
    is_fixed = bool((step == fixed).all())
    printed = f"{decimals} decimals" if is_fixed else f"{significant} significant digits"
    enough = "%.17g" if sides[0].dtype is FLOAT64 else "%.9g"
    text = (
        f"{evidence.all_mismatches} can come from printing only {printed}. "
        f"Print with {enough} or %a, or save the tensor."
    )
    limits = {"atol": fixed} if is_fixed else {"rtol": relative}
    return Finding("digits", text).under(_accepting(pair, limits) or {"atol": passing["atol"]})


def _digits(text: str) -> tuple[int, int]:
    """The most decimals and the most significant digits that any number has."""
    decimals, significant = -300, 0
    for number in _DECIMAL.finditer(text):
        whole, fraction, exponent = number.groups()
        if digits := (whole + fraction).lstrip("0"):
            decimals = max(decimals, len(fraction) - int(exponent or 0))
            significant = max(significant, len(digits))
    return min(decimals, 300), significant


def _accepting(pair: Pair, limits: dict[str, float]) -> Settings | None:
    """The limits on top of the rule's own, if that accepts the pair."""
    atol = float(f"{limits.get('atol', 0) + pair.rule.atol:.3g}")
    rtol = float(f"{limits.get('rtol', 0) + pair.rule.rtol:.3g}")
    for given in (limits, {"atol": atol, "rtol": rtol}):
        rule = plain_rule(given.get("atol", 0), given.get("rtol", 0))
        if not tally(Pair(pair.actual, pair.expected, rule)).mismatches:
            return {name: float(f"{value:.3g}") for name, value in given.items()}
    return None
