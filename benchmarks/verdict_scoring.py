"""What tensorop and torch.testing.assert_close say of one result, and whether a bug must show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from verdict_attention import passes_flash_rule
from verdict_bugs import bugs
from verdict_cases import Case, as_array
from verdict_peers import peer_kernels
from verdict_plain import plain_kernels, written_out
from verdict_torch import Kernel, stored, widened

import tensorop

ELEMENTWISE = ("activations", "unary", "binary", "rope", "gates")


@dataclass
class Score:
    name: str
    family: str
    status: str  # validate's, or "refused"
    close: bool  # assert_close passes it at its defaults
    loosely_close: bool  # and at 1e-2
    detail: str
    approximation: str | None = None
    explained: bool = False  # a finding has an option with which it passes
    bug: bool = False
    large: bool = False  # the bug moves an element by two steps and ten times a right error
    told: bool = False  # assert_close tells the bug from the right result
    flash: bool | None = None  # FlashAttention's rule passes it, if that applies


class Judge:
    """Scores the results of one case."""

    def __init__(self, case: Case):
        self.case = case
        self.results: dict[str, torch.Tensor] = {}

    def result(self, kernel: Kernel) -> torch.Tensor:
        if kernel.name not in self.results:
            self.results[kernel.name] = kernel.call(*self.case.inputs, **self.case.params)
        return self.results[kernel.name]

    def output(self, kernel: Kernel) -> torch.Tensor:
        return stored(self.case, self.result(kernel))

    @cached_property
    def truth(self) -> torch.Tensor:
        return self.result(Kernel("truth", widened(self.case, torch.float64)))

    @cached_property
    def step(self) -> torch.Tensor | int:
        """The spacing of the output's type at each true value."""
        if self.case.scales:
            return 1
        info = torch.finfo(self.case.out)
        return self.truth.abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps

    @cached_property
    def noise(self) -> torch.Tensor:
        """The most that the CPU's right kernels lose in float32, before any rounding to 16 bits.

        Where terms are summed an element's error is luck, so it is the worst of its row.
        """
        kernels = [*peer_kernels(self.case), *plain_kernels(self.case)]
        results = [self.result(kernel) for kernel in kernels if not kernel.approximation]
        errors = [(y - self.truth).abs() for y in results if y.dtype == torch.float32]
        errors.append(self.truth.abs() * 2.0**-24)  # one rounding, however lucky they were
        noise = torch.stack(errors).nan_to_num(posinf=0).amax(0)
        if self.case.family == "reductions":
            return noise.max()
        return noise if self.case.family in ELEMENTWISE else noise.amax(-1, keepdim=True)

    def close(self, output: torch.Tensor, **tolerance) -> bool:
        try:
            torch.testing.assert_close(output, stored(self.case, self.truth), **tolerance)
        except AssertionError:
            return False
        return True

    def flash(self, output: torch.Tensor) -> bool | None:
        if self.case.op != "attention" or self.case.dtype == "float32":
            return None
        return passes_flash_rule(output, self.case.inputs, self.case.params)

    def validate(self, output: torch.Tensor, explain: bool = False, **options):
        """The status and the findings."""
        case, inputs = self.case, map(as_array, self.case.inputs)
        options = case.keywords | options
        try:
            report = tensorop.validate(
                case.op, *inputs, actual=as_array(output), explain=explain, **options
            )
        except tensorop.TensoropError:
            return "refused", []
        return report.status, report.tensors[0].findings

    def score(self, kernel: Kernel, **known) -> Score:
        output = self.output(kernel)
        finite = stored(self.case, self.truth).isfinite()
        error = (output - self.truth).where(finite, 0)
        steps = (error.abs() / self.step).max()
        share = error.norm() / self.truth[finite].norm()
        return Score(
            f"{self.case.name}/{kernel.name}",
            self.case.family,
            self.validate(output)[0],
            self.close(output),
            self.close(output, rtol=1e-2, atol=1e-2),
            f"{steps:.3g} steps, relative L2 {share:.1e}",
            flash=self.flash(output),
            **known,
        )

    def right(self, kernel: Kernel) -> Score:
        score = self.score(kernel, approximation=kernel.approximation)
        if score.status in ("failed", "inconclusive"):
            output = self.output(kernel)
            for finding in self.validate(output, explain=True)[1]:
                score.detail += f"; {finding.kind} {finding.option or ''}".rstrip()
                if finding.option and not score.explained:
                    status, _ = self.validate(output, **finding.settings)
                    score.explained = status == "passed"
                    score.detail += f" ({status})"
        return score

    def planted(self, bug: Kernel, host: Kernel) -> Score | None:
        """None for a bug too slight to count."""
        wrong, right = self.output(bug), self.output(host)
        moved = (wrong.double() - right).abs()
        error = torch.maximum((right - self.truth).abs(), self.noise)
        large = bool(((moved >= 2 * self.step) & (moved >= 10 * error)).any())
        told = self.close(right) and not self.close(wrong)
        counts = large or told or (self.flash(right) and not self.flash(wrong))
        return self.score(bug, bug=True, large=large, told=told) if counts else None


def planted_scores(judge: Judge, wanted: Callable[[Kernel], bool]) -> Iterator[Score]:
    case = judge.case
    if case.dtype == "float64":  # there is no wider truth to size a bug by
        return
    hosts = [(Kernel("host", widened(case, torch.float32)), bugs(case))]
    if case.dtype != "float32":
        hosts += [(variant, bugs(case, variant)) for variant in written_out(case)]
    for host, planted in hosts:
        for bug in filter(wanted, planted):
            if score := judge.planted(bug, host):
                yield score
