"""What do the failing cases share? The simplest condition that holds for them and for no others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...ops import Job
from ...ops.pieces import image_axes
from ...tensors.dtypes import Array
from ..wording import listed, value_text

Traits = dict[str, Any]  # by name; a size is an int
_CHANCE = 0.01
_MODULI = (1024, 512, 256, 128, 64, 32, 16, 8, 4, 2, 3)
_FEW_CONDITIONS = 4  # that the cases can tell apart, so that even a few cases say which it is


def traits_of(job: Job) -> Traits:
    """Axes are counted from the end, so that cases of different ranks have them in common."""
    traits: Traits = {}
    for name, spec in (*job.specs.items(), ("out", job.out)):
        names = {len(spec.shape) - 1 - n: f"axis {-1 - n}" for n in range(len(spec.shape))}
        if job.op.roles.window and name in (job.names[0], "out"):
            channels, *spatial = image_axes(job)
            names |= dict(zip(spatial[::-1], ("the width", "the height"), strict=False))
            names[channels] = "the channel count"
        traits[f"the type of {name}"] = spec.dtype.name
        traits |= {f"{words} of {name}": spec.shape[axis] for axis, words in names.items()}
        if spec.quant:
            traits[f"the zero point of {name}"] = "not 0" if any(spec.quant.zero_point) else "0"
            traits[f"the scale of {name}"] = "single" if spec.quant.axis is None else "per channel"
    if job.op.roles.reduced_axes:
        shape = job.inputs[0].shape
        traits["the reduced length"] = math.prod(shape[a] for a in job.op.roles.reduced_axes(job))
    for name, value in job.params.items():
        traits[name] = value_text(value)
        if isinstance(value, tuple) and value and type(value[0]) is int:
            traits[f"the largest {name}"] = max(value)
    traits |= {"the size of out": job.out.size, "the rank of out": len(job.out.shape)}
    return traits


class Condition(NamedTuple):
    trait: str
    words: str
    holds: Array
    values: Array  # of its trait

    def __str__(self) -> str:
        return f"{self.trait} {self.words}"


@dataclass
class Outcomes:
    """For each operator, the traits of its cases and whether each failed."""

    cases: dict[str, list[tuple[Traits, bool]]] = field(default_factory=dict)

    def add(self, operator: str, traits: Traits, status: str) -> None:
        if status in ("passed", "failed"):
            self.cases.setdefault(operator, []).append((traits, status == "failed"))

    def conditions(self) -> list[str]:
        found = {operator: _condition(cases) for operator, cases in self.cases.items()}
        return [f"{operator} fails {words}" for operator, words in found.items() if words]


def _condition(cases: Sequence[tuple[Traits, bool]]) -> str | None:
    failed = np.array([has_failed for _, has_failed in cases])
    if failed.sum() < 2 or failed.all():
        return None
    distinct: dict[bytes, Condition] = {}  # those that hold for every failure
    columns = set()
    for name in dict.fromkeys(name for traits, _ in cases for name in traits):
        values = np.array([traits.get(name) for traits, _ in cases], object)
        columns.add(np.unique(values.astype(str), return_inverse=True)[1].tobytes())
        for words, holds in _holding(values, failed):
            if holds[failed].all() and not holds.all():
                distinct.setdefault(holds.tobytes(), Condition(name, words, holds, values))
    ranked = sorted(distinct.values(), key=lambda condition: int(condition.holds.sum()))
    if not ranked:
        return None
    first, failures = ranked[0], int(failed.sum())
    if (first.holds == failed).all():
        is_telling = _chance(failures, failed.size, failures) * len(columns) < _CHANCE
        is_telling |= len(columns) <= _FEW_CONDITIONS
        return f"exactly when {first}{_examples(first, failed)}" if is_telling else None
    words, holding = str(first), int(first.holds.sum())
    if _chance(failures, failed.size, holding) * 16 * len(columns) > _CHANCE:
        return None
    second = min(ranked, key=lambda other: int((first.holds & other.holds).sum()))
    both = int((first.holds & second.holds).sum())
    if _chance(failures, holding, both) * len(ranked) < _CHANCE:
        words += f" and {second.words if second.trait == first.trait else second}"
        holding = both
    if holding == failures:
        return f"exactly when {words}"
    return f"only when {words}, in {failures:,} of {holding:,} such cases"


def _chance(failures: int, cases: int, holding: int) -> float:
    """That failures at random all fall among those cases for which a condition holds."""
    return math.comb(holding, failures) / math.comb(cases, failures)


def _holding(values: Array, failed: Array) -> Iterator[tuple[str, Array]]:
    """Conditions on one trait, the most telling first."""
    bad, good = ({*values[which]} for which in (failed, ~failed))
    if None in bad:
        return
    if all(type(value) is int for value in bad):
        sizes = np.array([value or 0 for value in values])
        passing = sizes[~failed & (sizes > 0)]
        for modulus in _MODULI:
            if len(bad) > 1 and (passing % modulus == 0).any():
                yield f"is no multiple of {modulus}", sizes % modulus != 0
        if smaller := [size for size in good if size is not None and size < min(bad)]:
            yield f"is over {max(smaller):,}", sizes > max(smaller)
        if larger := [size for size in good if size is not None and size > max(bad)]:
            yield f"is under {min(larger):,}", sizes < min(larger)
    if len(bad) == 1:
        yield f"is {min(bad)}", values == min(bad)
    if len(others := good - bad) == 1 and None not in others:
        yield f"is not {min(others)}", values != min(others)


def _examples(condition: Condition, failed: Array) -> str:
    sides = [{*condition.values[which]} - {None} for which in (failed, ~failed)]
    if not all(sides):
        return ""
    bad, good = (listed(list(map(str, sorted(side))), 4) for side in sides)
    return f": with {bad}, and not with {good}"
