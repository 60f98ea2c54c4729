"""The cause of a wrong output, from the operator and its inputs: each method in its turn."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice

from ...ops import Job
from ...ops.pieces import Piece
from ...ops.reference.products import accumulate
from ...tensors.errors import TensoropError
from ...tensors.tensor import Tensor
from ..compare.results import Finding
from ..validate.expectation import Expectation
from ..validate.variants import Variant
from .accumulators import accumulators
from .constants import constants
from .evidence import Evidence, bits
from .failure import Failure
from .misreads import other_places, other_values
from .mistakes import mistakes_for
from .normalizers import VAGUE, wrong_statistics
from .options import passes_under
from .origins import misplaced, rearranged, restrided, traced
from .overruns import overruns
from .patterns import patterns
from .positions import wrong_positions
from .regions import places, unwritten
from .reruns import PARTIAL_BITS, Claim, Hypothesis, claims, running
from .stores import stores
from .substitutes import substitutes
from .terms import wrong_terms
from .triggers import Triggers


def diagnose(expectation: Expectation, evidence: Evidence) -> tuple[list[Finding], bool]:
    """The findings, and whether the first is a cause that was checked against the output."""
    if not expectation.inputs or not all(x.data.size for x in expectation.inputs):
        return patterns(evidence), False
    failure = Failure(expectation, evidence)
    known = list(claims(failure, _known(failure)))
    if failure.is_integer and any(c.is_whole for c in known) and not any(c.is_exact for c in known):
        # One wrong zero point is much like another, so an exact rival is worth looking for.
        known += [claim for claim in claims(failure, other_values(failure)) if claim.is_exact]
    causes = _causes(failure, [claim.finding for claim in known])
    if found := _distinct(known) or list(islice(filter(None, causes), 1)):
        # Equal integers pass under any rule, which saves a verdict for each.
        sure = [claim.finding for claim in known if claim.is_exact and failure.is_integer]
        found = [finding if finding in sure else _checked(failure, finding) for finding in found]
        return found + places(evidence)[:1], found[0].kind != VAGUE
    return patterns(evidence, Triggers(failure).threshold() or traced(evidence)), False


def _checked(failure: Failure, finding: Finding) -> Finding:
    """A cause may fit more loosely than a verdict does, or on a sample: then it has no settings."""
    actual = failure.evidence.pair.actual.with_quant(failure.job.out.quant)
    if finding.settings and not passes_under(failure.expectation, actual, finding.settings):
        return finding.under(None)
    return finding


def _causes(failure: Failure, parts: list[Finding]) -> Iterator[Finding | None]:
    """Accounts of the whole output come first. `parts` collects those of the mismatches alone."""
    job, evidence, wrong = failure.job, failure.evidence, failure.evidence.wrong
    # A stray element or two of a large output would fit any of hundreds of hypotheses, or none.
    slack = evidence.slack(wrong.actual[:64], steps=1)
    is_telling = bits(wrong.actual[:64], wrong.error[:64], slack) >= PARTIAL_BITS
    is_telling |= evidence.mismatches > min(8, job.out.size / 256)

    def search(*families: Callable[[Failure], Iterator[Hypothesis]]) -> Finding | None:
        hypotheses = chain.from_iterable(family(failure) for family in families)
        for claim in claims(failure, hypotheses) if is_telling else ():
            if claim.is_whole:
                return claim.finding
            parts.append(claim.finding)
        return None

    if blank := unwritten(evidence):  # which has no values to explain
        yield Triggers(failure).overflow() or blank
    yield rearranged(evidence)
    yield wrong_terms(failure) if is_telling else None
    yield search(substitutes, overruns, accumulators, stores)
    statistic = wrong_statistics(failure)
    yield None if statistic and statistic.kind == VAGUE else statistic
    is_constant = (wrong.actual == wrong.actual[0]).all()  # which shows nothing of any operand
    yield search(constants) if is_constant else search(other_values, constants, other_places)
    if job.accuracy.is_exact and not (job.op.elementwise or job.op.terms):
        yield restrided(evidence, job.names[0], failure.inputs[0])
    yield Triggers(failure).overflow()
    yield wrong_positions(failure)
    yield misplaced(evidence)
    yield from parts
    yield statistic


def _distinct(known: list[Claim]) -> list[Finding]:
    """The mistake that fits best, and up to two more that are exact and say something new."""
    findings: list[Finding] = []
    whole = (claim for claim in known if claim.is_whole)
    for finding, _, is_exact in sorted(whole, key=lambda claim: not claim.is_exact):
        rivals = [other.option for other in findings if other.kind == finding.kind]
        is_new = all(rival and finding.option and rival not in finding.option for rival in rivals)
        if not findings or (is_exact and is_new):
            findings.append(finding)
    return findings[:3]


@lru_cache(16)
def _by_name(job: Job) -> dict[str, Variant]:
    return {mistake.name: mistake for mistake in mistakes_for(job)}


def _known(failure: Failure) -> Iterator[Hypothesis]:
    """Mistakes are made piece by piece, as they may copy operands. But a piece has lost the
    padding that lies outside it, so mistakes in that are made on the whole job."""
    job, inputs = failure.job, failure.inputs

    def compute(name: str, piece: Piece) -> Tensor:
        if not (mistake := _by_name(piece.job).get(name)):
            raise TensoropError(f"{name} does not apply to this piece")
        return mistake.output(piece.job, piece.inputs(inputs))

    for mistake in _by_name(job).values():
        if job.op.roles.window and mistake.kind in ("padding", "zero_point"):
            altered, operands = mistake.setup(job, inputs)
            hypothesis = running(mistake.kind, mistake.name, mistake.wrapped(altered), operands)
        else:
            hypothesis = Hypothesis(mistake.kind, mistake.name, job, partial(compute, mistake.name))
        is_stepwise = mistake.accumulate is not accumulate
        if is_stepwise and not failure.evidence.wrong.actual.any():
            continue  # no accumulator turns sums into zeros, and these take long to try
        yield hypothesis._replace(settings=mistake.settings, is_known=True, is_stepwise=is_stepwise)
