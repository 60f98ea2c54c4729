"""What came of fuzzing, as text, JSON and a golden file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...checks.compare.results import TensorReport, element_text
from ...checks.report.json import finite, tensor_json
from ...checks.report.text import describe, headline
from ...checks.wording import count, safe
from ..case import Case
from ..goldens import checksum, golden_path
from ..kernels.memory import LAYOUTS
from ..references import short_name
from ..results import CasesReport
from ..saving import save_case
from .shrinking import SHOWN, specials_in, way_of

_OPTIONS = {"nonfinite": "--finite", "extreme": "--without extreme"}


def case_json(case: Case) -> dict[str, Any]:
    specs = case.job.specs
    return {
        "shapes": {name: list(x.shape) for name, x in specs.items()},
        "dtypes": {name: x.dtype.name for name, x in specs.items()},
        "params": case.job.params.to_json(),
        "layouts": dict(case.layouts),
    }


def case_text(case: Case) -> str:
    job = case.job
    parts = [f"{name} {x} {case.layouts.get(name, '')}".rstrip() for name, x in job.specs.items()]
    for name, value in job.params.to_json().items():
        if job.params[name] != job.op.parameters[name].default:
            parts.append(f"{name}={value}")
    return ", ".join(parts + ([f"out {job.out}"] if job.out.quant else []))


@dataclass
class Failure:
    """The smallest case, with the one that it was shrunk from and the nearest that passes."""

    case: Case
    report: TensorReport
    found: Case
    passing: Case | None
    golden: str | None = None
    rerun: str = ""
    condition: str | None = None  # what other failing cases share with it

    def save(self, folder: str) -> str:
        """Its name is from its contents, so it replaces no other case."""
        job = self.case.job
        settings = case_json(self.case) | self.case.tolerance.to_json() | {"output": job.output}
        contents = checksum(settings, dict(zip(job.names, self.case.inputs, strict=True)))
        name = f"{short_name(job.op.name)}-{contents}"
        save_case(folder, replace(self.case, name=name))
        return golden_path(folder, name)

    def facts(self) -> Iterator[tuple[str, str]]:
        case = self.case
        yield "smallest", case_text(case)
        for name, x in zip(case.job.names, case.inputs, strict=True):
            if 0 < x.data.size <= SHOWN:
                numbers = (element_text(n, x.dtype) for n in np.ravel(x.values()).tolist())
                yield "", f"{name} = {' '.join(numbers)}"
        if self.passing:
            text = case_text(self.passing)
            yield "passes", "the same with other values" if text == case_text(case) else text
        if self.condition:
            yield "condition", self.condition
        for kind in sorted(specials_in(case)):
            advice = f"If the kernel is not meant for them, add {_OPTIONS[kind]}."
            yield "needs", f"{kind} values. {advice}"
        for name, layout in case.layouts.items():
            yield "needs", f"that {name} {LAYOUTS[layout]}. If it never is so, add --contiguous."
        if way_of(self.report) == "exception":
            advice = "set limits such as --rank, or raise NotImplementedError"
            yield "note", f"To skip such cases, {advice}."
        if self.rerun:
            yield "rerun", self.rerun

    def text(self, colour: bool = False) -> str:
        first, *details = describe(self.report, colour).split("\n")
        facts = [f"  {label:<16}{safe(text)}" for label, text in self.facts()]
        return "\n".join([first, *facts, *(["", *details] if self.report.actual else [])])

    def to_json(self) -> dict[str, Any]:
        tensor = tensor_json(self.report)
        return case_json(self.case) | {
            "message": headline(self.report),
            "findings": tensor["findings"],
            "special_values": sorted(specials_in(self.case)),
            "condition": self.condition,
            "golden": self.golden,
            "rerun": self.rerun,
            "tensors": [tensor],
            "found": case_json(self.found),
            "nearest_passing": self.passing and case_json(self.passing),
        }


@dataclass(repr=False)
class FuzzReport(CasesReport):
    """It is true only if a case passed and none failed. `refusal` is the first one's reason."""

    seed: int = 0
    smallest: Failure | None = None
    refusal: str = ""
    longest: int = 0  # axis of a case that passed
    unsteady: int = 0  # cases that passed, though a repeat gave other bits
    unvaried: Sequence[str] = ()  # the parameters that the kernel does not take

    @property
    def exit_code(self) -> int:
        if self.counts["failed"]:
            return 1
        return 0 if self.counts["passed"] > self.counts["inconclusive"] else 2

    def text(self, colour: bool = False) -> str:
        lines = [self.smallest.text(colour), ""] if self.smallest else []
        first, *rules = self.verdict().split("\n")
        reach = f"; axes of up to {self.longest:,}" if self.passed else ""
        lines += [f"{first}{reach}; seed {self.seed}", *rules]
        if self.passed and self.unvaried:
            names = ", ".join(self.unvaried)
            lines.append(f"  {'not varied':<16}{names}: the kernel takes none by such a name")
        if self.refusal:
            lines.append(f"  {'skipped':<16}{safe(self.refusal)}")
        if self.unsteady:
            cases = count(self.unsteady, "case")
            lines.append(
                f"  {'unsteady':<16}In {cases} a repeat gave other bits, within the tolerance."
            )
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def to_json(self) -> dict[str, Any]:
        counts = {"passed": 0, "failed": 0, "skipped": 0, "inconclusive": 0} | self.counts
        fields = {
            "passed": self.passed,
            "counts": counts,
            "flushes_subnormals": self.flushes_subnormals,
            "seed": self.seed,
            "unsteady": self.unsteady,
        }
        return dict(
            finite(fields | ({"smallest": self.smallest.to_json()} if self.smallest else {}))
        )
