"""Which known mistake, if any, gives a user's output."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...backends import blocks
from ...ops.products import Terms, accumulate
from ...tensors.dtypes import Array
from ...tensors.rounding import round_to_float
from ...tensors.tensor import Tensor
from .. import survey
from ..bounds import absolute_sums, accumulator_of
from ..expectation import Expectation, expect
from ..mistakes import NO_MISTAKE, Mistake, mistakes_for
from ..precision import accepted_narrowings, narrowings_of
from ..reports import Finding
from ..tolerance import Tolerance
from .evidence import Evidence

_CLOSER = 4  # an explanation must leave at most 1/4 of the error, as RMS
_SAMPLE = 1024  # outputs that show narrowed inputs
_TRIAL = 64  # outputs on which a mistake is tried first
_RERUNS = 4  # whole reruns of a sum of products
_STEPWISE_LIMIT = 1 << 28  # products beyond which a tap-by-tap mistake is tried on the sample only
_ELEMENT_LIMIT = 1 << 28  # elements that the reruns of another operator may pass over


class _Sample(NamedTuple):
    """All channels of a sum of products at a few positions, with the actual outputs there."""

    positions: Array
    actual: Array

    @staticmethod
    def around(outputs: Array, terms: Terms, actual: Tensor, least: int) -> "_Sample":
        """The positions of some of these outputs, which are C-order indices."""
        groups, channels, *extent = terms.shape
        size, count = math.prod(terms.shape), math.prod(extent)
        origins = terms.arrange(np.arange(size).reshape(terms.shape)).ravel()
        candidates = np.unique(origins[outputs] % count)
        positions = _spread(candidates, -(-least // (groups * channels)))
        laid = np.empty(size, actual.dtype.storage)
        laid[origins] = actual.data.ravel()
        sampled = Tensor(laid.reshape(groups, channels, count)[..., positions], actual.dtype)
        return _Sample(positions, sampled.real_values())

    def of(self, terms: Terms) -> Terms:
        taps = [slice(None)] * (1 + terms.tap_axes)
        where: tuple[Any, ...] = (*taps, *np.unravel_index(self.positions, terms.shape[2:]))
        return replace(terms, x=terms.x[where])


def _rms(errors: Array) -> float:
    """Of those that are finite."""
    errors = np.abs(errors[np.isfinite(errors)])
    largest = float(errors.max(initial=0))
    return largest and largest * math.sqrt(np.mean((errors / largest) ** 2))


def _spread(values: Array, count: int) -> Array:
    """Up to `count` of them, by the golden ratio so as not to fall in step with rows."""
    if values.size <= count:
        return values
    return np.asarray(values[(np.arange(count) * 0.6180339887 % 1 * values.size).astype(np.intp)])


def narrowed_inputs(expectation: Expectation, actual: Tensor) -> Finding | None:
    """Notice factors that were cut to a narrow format, which a long sum's bound would hide."""
    job, whole = expectation.job, expectation.terms
    sample = _Sample.around(_spread(np.arange(job.out.size), 4 * _SAMPLE), whole, actual, _SAMPLE)
    terms = sample.of(whole)
    x = terms.x.reshape(len(terms.x), terms.taps, sample.positions.size)

    def distance(weights: Array, x: Array) -> float:
        sums = weights @ x + terms.bias[..., None]
        return _rms(sample.actual - round_to_float(sums, job.out.dtype))

    true = distance(terms.weights, x)
    # An error no larger than the accumulator's own noise may lie near anything by chance.
    if true <= 2 * accumulator_of(job, expectation.tolerance).roundoff * _rms(absolute_sums(terms)):
        return None
    dtype = job.inputs[0].dtype
    distances = {n: distance(n(terms.weights), n(x)) for n in narrowings_of(dtype)}
    for accepted in accepted_narrowings(dtype, expectation.tolerance.input_precision):
        true = min(true, distances.pop(accepted))
    best = min(distances, key=distances.__getitem__, default=None)
    if best is None or distances[best] * _CLOSER >= true:
        return None
    text = (
        f"On {sample.actual.size:,} sampled elements your output is {distances[best]:.2g} (RMS) "
        f"from the result for {' and '.join(job.names[:2])} {best}, "
        f"but {true:.2g} from the true one."
    )
    return Finding("precision", text, f"--input-precision {best.precision}")


def known_mistakes(expectation: Expectation, evidence: Evidence) -> list[Finding]:
    """The mistakes that reproduce the output: one of a kind, or each that an option accepts."""
    findings: list[Finding] = []
    for mistake, claim in _reproducing(expectation, evidence):
        alternative = mistake.kind == "rounding" and mistake.option
        if alternative or all(finding.kind != mistake.kind for finding in findings):
            text = f"{mistake.name[0].upper()}{mistake.name[1:]} {claim}."
            findings.append(Finding(mistake.kind, text, mistake.option))
    return findings[:3]


def _reproducing(expectation: Expectation, evidence: Evidence) -> Iterator[tuple[Mistake, str]]:
    job = expectation.job
    mistakes = mistakes_for(job)
    if not job.op.terms:
        size = max(spec.size for spec in (*job.inputs, job.out))
        for mistake in mistakes if job.op.elementwise else mistakes[: _ELEMENT_LIMIT // size + 2]:
            if claim := _rerun(mistake, expectation, evidence):
                yield mistake, claim
        return
    sample = _Sample.around(evidence.positions, expectation.terms, evidence.pair.actual, _TRIAL)
    is_long = expectation.terms.taps * job.out.size > _STEPWISE_LIMIT
    for distance, mistake in _promising(mistakes, expectation, sample)[:_RERUNS]:
        if is_long and mistake.accumulate is not accumulate:
            if distance == 0 and np.isfinite(sample.actual).all():
                yield mistake, f"matches your output on all {sample.actual.size:,} elements tried"
        elif claim := _rerun(mistake, expectation, evidence):
            yield mistake, claim


def _promising(
    mistakes: list[Mistake], expectation: Expectation, sample: _Sample
) -> list[tuple[float, Mistake]]:
    """The mistakes that come near the sampled outputs, with their distances, the nearest first."""

    def distance(mistake: Mistake) -> float:
        job, inputs = mistake.setup(expectation.job, expectation.inputs)
        assert job.op.terms
        whole = (
            expectation.terms if job is expectation.job and inputs is expectation.inputs else None
        )
        terms = mistake.terms(sample.of(whole or job.op.terms(job, inputs)))
        data = mistake.finish(job, mistake.accumulate(terms, job.out))
        return _rms(sample.actual - Tensor(data, job.out.dtype).real_values())

    true = distance(NO_MISTAKE)
    limit = true / _CLOSER if expectation.job.out.dtype.is_float else 0
    distances = [(distance(mistake), mistake) for mistake in mistakes]
    return sorted((item for item in distances if item[0] <= limit), key=lambda item: item[0])


def _rerun(mistake: Mistake, expectation: Expectation, evidence: Evidence) -> str | None:
    """How well the mistake gives every element of the output, if it does."""
    own = expectation.tolerance
    tolerance = Tolerance(accumulator=own.accumulator, bound=own.bound)
    first = evidence.statistics.first[0].at
    pieces = sorted(  # the piece with the first mismatch settles most cases
        blocks(expectation.job, expectation.inputs, survey.BLOCK),
        key=lambda piece: any(
            not c.start <= i < c.stop for c, i in zip(piece[0], first, strict=False)
        ),
    )
    exact, squared_error = True, 0.0
    for box, job, inputs in pieces:
        pair = expect(job, inputs, tolerance, mistake=mistake).pair(evidence.pair.actual[box])
        if survey.tally(pair).mismatches:
            return None
        exact &= survey.is_equal(pair)
        squared_error += survey.norms(pair).error
    if exact:
        return "reproduces your output exactly"
    if squared_error * _CLOSER**2 < evidence.statistics.norms.error:
        return "reproduces your output to within rounding"
    return None
