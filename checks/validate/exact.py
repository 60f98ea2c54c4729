"""Verdicts under a rule that needs only the reference's result: an exact or an explicit one."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...ops import Job
from ...ops.accuracy import REQUANTIZED
from ...ops.declaration import Inputs
from ...ops.pieces import pieces
from ...tensors.dtypes import FLOAT64
from ...tensors.rounding import round_to_integer, saturate
from ...tensors.tensor import Tensor
from ..compare.elements import Pair
from ..compare.fused import WORTHWHILE, fused_tally
from ..compare.measurement import Measurement, measure, settled
from ..compare.statistics import Tally
from ..compare.tolerance import SAME_BITS, Rule, plain_rule
from ..compare.unknowns import has_unknowns
from ..progress import Progress, no_progress
from .engines import PLAIN, Engine
from .expectation import Expectation
from .ties import with_ties_as


def judge_by_rule(
    expectation: Expectation, actual: Tensor, name: str, own: bool, progress: Progress
) -> Measurement:
    """Large outputs are cleared piece by piece; only a failure needs the whole expected one."""
    job, tolerance = expectation.job, expectation.tolerance
    rule = tolerance.rule(SAME_BITS if own and job.out.dtype.is_float else plain_rule())
    engine, pair = expectation.engines(own)[0], Pair(actual, actual, rule)
    is_plain = actual.shape == job.out.shape and not has_unknowns(actual)
    in_pieces = engine is not PLAIN or len(pieces(job, *PLAIN.limits(job))) > 1
    is_stored = expectation.stored is not None and tolerance.is_explicit
    if is_plain and in_pieces and not (own or is_stored):
        if tally := _cleared(expectation, pair, engine, engine.output, progress):
            return settled(pair, name, tally)
        expected = expectation.computed(engine)
    else:
        expected = expectation.expected
    measurement = measure(Pair(actual, expected, rule), name)
    if measurement.report.passed or own or tolerance.is_explicit or not is_plain:
        return measurement
    if job.output == job.op.roles.indices and not job.params.get("select_last_index"):
        tied = with_ties_as(actual, expected, job, expectation.inputs)
        rule = replace(rule, text="indices that select the right values")
        measurement = measure(Pair(actual, tied, rule), name)
        if measurement.report.passed:
            measurement.report.variant = "ties broken another way"
    elif job.accuracy is REQUANTIZED and (
        tally := _cleared(expectation, pair, PLAIN, _exactly_rounded, no_progress)
    ):
        variant = "the real result rounded once"
        pair = replace(pair, rule=replace(rule, text=f"exact, with {variant}"))
        measurement = settled(pair, name, tally)
        measurement.report.variant = variant
    return measurement


def _cleared(
    expectation: Expectation,
    pair: Pair,
    engine: Engine,
    compute: Callable[[Job, Inputs], Tensor],
    progress: Progress,
) -> Tally | None:
    """The tally, if the output passes beside what `compute` gives."""
    job, total = expectation.job, Tally()
    # As a count, so that a piece's allowance is never less than the whole's.
    rule: Rule = replace(pair.rule, max_mismatch=pair.rule.allowed(pair.size))
    for piece in pieces(job, *engine.limits(job)):
        expected = compute(piece.job, piece.inputs(expectation.inputs))
        actual = Tensor(pair.actual[piece.box].dense(), job.out.dtype)
        part = Pair(actual, expected.with_quant(None), rule)
        total.add(fused_tally(part, no_progress, 0 if engine is PLAIN else WORTHWHILE))
        progress(part.size / pair.size)
        if not total.passes(pair):
            return None
    return total


def _exactly_rounded(job: Job, inputs: Inputs) -> Tensor:
    """A quantized elementwise result, with no rounding to float32 on the way."""
    quant = job.out.quant
    assert quant
    rank, wide = len(job.out.shape), [Tensor(x.real_values(), FLOAT64) for x in inputs]
    steps = np.asarray(PLAIN.values(job.unclamped(), wide) / quant.scales(rank))
    steps = np.nan_to_num(round_to_integer(steps, job.params.rounding))
    codes = saturate(steps + quant.zero_points(rank), job.out.dtype)
    return Tensor(job.clamped(codes), job.out.dtype, quant)
