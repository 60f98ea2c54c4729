"""Checking the cases of suites and goldens, by the thousand."""

import shlex
from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..backends import execute, open_backend
from ..checks.compare.elements import Pair
from ..checks.compare.measurement import measure
from ..checks.compare.results import TensorReport
from ..checks.compare.tolerance import SAME_BITS, Tolerance
from ..checks.explain.conditions import traits_of
from ..checks.report.text import headline
from ..checks.wording import option_words
from ..ops.parameters import Params
from ..tensors.errors import TensoropError, Unsupported
from ..tensors.files import open_file
from .case import Case, NoOutput, check_case
from .causes import Causes
from .folder import Folder
from .goldens import SOURCE, GoldenEntry, is_unedited, read_golden
from .kernels.kernel import Kernel
from .kernels.memory import parse_layouts
from .overrides import operator_of, overridden, taken_by
from .references import OwnOperator
from .results import CaseResult
from .selection import Entries, Entry
from .subjects import OurBackend
from .suites.data import draw_case
from .suites.settings import Refusal, plan_case
from .workers import parallel_map


def load_case(entry: Entry, reference: OwnOperator | None = None) -> Case | Refusal:
    """`reference` is the operator of a golden that was saved for it."""
    if isinstance(entry, GoldenEntry):
        file = open_file(entry.path)
        case = reference.read(file, entry.name) if reference else read_golden(file, entry.name)
        return replace(case, layouts=parse_layouts(file.metadata.get("layouts", {})))
    if reference:
        raise TensoropError("your own reference goes with goldens, and this is a suite")
    plan = plan_case(entry)
    if isinstance(plan, Refusal):
        return plan
    return Case(*draw_case(plan), plan.tolerance, entry.name, in_place=plan.in_place)


@dataclass(frozen=True)
class Runner:
    """What to check cases on, and under which tolerance."""

    subject: OurBackend | Folder | Kernel
    tolerance: Mapping[str, Any] = field(default_factory=dict)  # over each case's own
    default_tolerance: bool = False  # in place of each case's own
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the operators' parameters
    reference: OwnOperator | None = None

    def results(
        self, entries: Entries, processes: int, explain: bool, causes: Causes
    ) -> Generator[CaseResult, None, None]:
        """Each case's result, in order. Only failures that `causes` picks keep their reports."""

        def explained(entry: Entry, result: CaseResult) -> CaseResult:
            again = self.check(entry, explain=True) if explain else result
            return again if again.status == result.status else result  # though it does not recur

        with closing(parallel_map(self.check, entries, entries.count, processes)) as checked:
            for entry, result in checked:
                if result.report is not None:
                    result = causes.sort(result, partial(explained, entry, result))
                if result.status not in ("passed", "skipped"):
                    result = result._replace(rerun=self.rerun_command(entry))
                yield result

    def check(self, entry: Entry, explain: bool = False) -> CaseResult:
        if isinstance(self.subject, OurBackend):
            self.subject.start()  # a worker without a device ends the run: no case is at fault
        try:
            return self._check(entry, explain)
        except NoOutput as error:
            return CaseResult(entry.name, "failed", str(error))
        except Unsupported as error:
            return CaseResult(entry.name, "unsupported", str(error))
        except TensoropError as error:
            return CaseResult(entry.name, "error", str(error))
        except MemoryError as error:
            return CaseResult(entry.name, "error", f"not enough memory. {error}")

    def _check(self, entry: Entry, explain: bool) -> CaseResult:
        case = load_case(entry, self.reference)
        if isinstance(case, Refusal):
            if case.met and not self.subject.is_ours:
                return CaseResult(entry.name, "skipped", "must be refused, so it has no output")
            return CaseResult(entry.name, "passed" if case.met else "failed", case.outcome)
        if case.stored and case.stored.spec != case.job.out:
            problem = f"the golden's out is {case.stored.spec}, not {case.job.out}"
            return CaseResult(case.name, "failed", problem)
        case = overridden(case, self.overrides)
        on_reference = isinstance(self.subject, OurBackend) and self.subject.name == "reference"
        if on_reference and case.stored and open_file(entry.path).metadata.get("source") == SOURCE:
            return self._audit(case, entry.path)
        case = replace(case, tolerance=self._tolerance(case.tolerance))
        result = result_of(check_case(case, self.subject, explain))
        return result._replace(operator=case.job.op.name, traits=traits_of(case.job))

    def _tolerance(self, own: Tolerance) -> Tolerance:
        """A given atol, rtol or ulp replaces the case's whole rule; other fields amend it."""
        if self.default_tolerance or Tolerance.parse(self.tolerance).is_explicit:
            return Tolerance.parse(self.tolerance)
        return Tolerance.parse({**own.to_json(), **self.tolerance})

    def _audit(self, golden: Case, path: str) -> CaseResult:
        """Our own golden must be what the reference gives now, whatever its tolerance."""
        assert golden.stored
        fresh = execute(golden.job, golden.inputs, open_backend("reference"))
        report = measure(Pair(fresh, golden.stored, SAME_BITS), golden.name).report
        report.context = "the golden is stale or edited"
        if report.passed and not is_unedited(open_file(path)):
            problem = "the golden was edited: its checksum does not match"
            return CaseResult(golden.name, "failed", problem)
        return result_of(report)

    def rerun_command(self, entry: Entry) -> str:
        options: dict[str, Any] = {} if isinstance(entry, GoldenEntry) else {"only": entry.name}
        match self.subject:
            case Folder(path, lanes):
                options |= {"actual": path, "lanes": None if lanes == "little" else lanes}
            case OurBackend(name, device, threads):
                options |= {"backend": name, "device": device}
                options["threads"] = None if threads == 1 else threads
            case Kernel():
                options |= self.subject.options
        options["reference"] = self.reference and self.reference.source
        words = ["tensorop", "validate", "cases", entry.path]
        options |= self.tolerance
        # Only this case's overrides, since any other would be refused.
        overrides = Params(taken_by(operator_of(entry), self.overrides) if self.overrides else {})
        words += option_words(options) + option_words(overrides.to_json())
        if self.default_tolerance:
            words.append("--default-tolerance")
        return shlex.join(words)


def result_of(report: TensorReport) -> CaseResult:
    if report.passed:
        return CaseResult(report.name, "passed", loose_rule=report.rule if report.loose else "")
    message = f"{report.context}: {headline(report)}" if report.context else headline(report)
    return CaseResult(report.name, report.status, message, report)
