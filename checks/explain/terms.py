"""Which terms of a sum are wrong, and which elements did a maximum pass over?"""

import math

import numpy as np

from ...ops.accuracy import Running, Summed
from ...ops.pieces import Piece
from ...ops.reference.products import multipliers_of
from ...tensors.dtypes import Array
from ..compare.results import Finding
from ..validate.sample import spread
from .evidence import unclamped
from .failure import Failure
from .normalizers import rows_of
from .runs import Sums, groupings, regressed, whole_divisor

_ELEMENTS, _TERMS = 192, 1 << 19  # that are looked at, at most


def wrong_terms(failure: Failure) -> Finding | None:
    job, piece = failure.job, failure.piece(1 << 16, 1 << 20)
    if any(x.size > 1 << 22 for x in piece.job.inputs):
        return None
    if job.op.terms:
        return regressed(_products(failure, piece))
    if isinstance(job.op.accuracy, Summed) and not isinstance(job.op.accuracy, Running):
        return _in_summands(failure, piece)
    is_extreme = job.op.roles.reduced_axes and job.accuracy.is_exact
    return _passed_over(failure, piece) if is_extreme else None


def _chosen(failure: Failure, piece: Piece, taps: int) -> tuple[Array, Array, Array]:
    """Flat indices of mismatches that no clamp has touched, with their errors and slack."""
    part, job = failure.part(piece.box), failure.job
    usable = part.wrong & np.isfinite(part.errors) & (np.abs(part.errors) > 2 * part.slack)
    if job.out.quant or job.limits:
        usable &= unclamped(part.actual) & unclamped(part.expected)
    at = np.flatnonzero(usable)
    at = at[spread(at.size, min(_ELEMENTS, max(8, _TERMS // max(taps, 1))))]
    slack = np.maximum(part.slack[at], failure.evidence.slack(part.expected[at]))
    return at, part.errors[at], slack + 0.5 * bool(job.out.quant)


def _products(failure: Failure, piece: Piece) -> Sums:
    job = piece.job
    assert job.op.terms
    terms = job.op.terms(job, piece.inputs(failure.inputs))
    at, errors, slack = _chosen(failure, piece, terms.taps)
    origins = terms.arrange(np.arange(math.prod(terms.shape)).reshape(terms.shape)).ravel()
    group, channel, *position = np.unravel_index(origins[at], terms.shape)
    x = np.moveaxis(terms.x, range(1, 1 + terms.tap_axes), range(-terms.tap_axes, 0))
    x = x[(group, *position)]
    products = x * terms.weights[group, channel].reshape(x.shape)
    if (quant := job.out.quant) and quant.fractional_bits is not None:
        products *= 2.0**-quant.fractional_bits
    elif quant:
        # The groups of a transposed convolution share their scales.
        scales = np.resize(multipliers_of(job), math.prod(terms.shape[:2]))
        products = (products.T * scales[group * terms.shape[1] + channel]).T
    if not job.op.roles.window:
        return Sums(products, errors, slack)
    return Sums(products, errors, slack, ("input channel", *_tap_names(terms.tap_axes - 1)))


def _tap_names(axes: int) -> tuple[str, ...]:
    return ("kernel plane", "kernel row", "kernel column")[-axes:] if axes > 1 else ("tap",)


def _in_summands(failure: Failure, piece: Piece) -> Finding | None:
    job, accuracy = piece.job, piece.job.op.accuracy
    assert isinstance(accuracy, Summed)
    terms = accuracy.terms(job, piece.inputs(failure.inputs)[0].real_values())
    taps = terms.shape[len(job.out.shape) :]
    at, errors, slack = _chosen(failure, piece, math.prod(taps))
    if not at.size:
        return None
    where = (0 * at, *np.unravel_index(at, job.out.shape)) if job.out.shape else (0 * at,)
    counts = np.broadcast_to(accuracy.counts(job) if accuracy.counts else 1, job.out.shape)
    chosen = terms[None][where] / (job.out.quant.scale[0] if job.out.quant else 1)
    totals, counts = chosen.reshape(at.size, -1).sum(axis=1), counts[None][where]
    axes = _tap_names(len(taps)) if job.op.roles.window else ("term",)
    sums = Sums((chosen.T / counts).T, errors, slack, axes)
    if divisor := whole_divisor(totals, counts, sums):
        right = f"{counts[0]:,}" if (counts == counts[0]).all() else "each window's own count"
        return sums.finding("divisor", f"dividing the sum by {divisor:,} in place of {right}")
    return regressed(sums)


def _passed_over(failure: Failure, piece: Piece) -> Finding | None:
    """A wrong extreme that is in its row shows that the elements beyond it were not seen."""
    job, part = piece.job, failure.part(piece.box)
    rows = rows_of(piece, piece.inputs(failure.inputs)[0].values().astype(np.float64))
    if len(rows) != job.out.size or not rows.size or part.wrong.sum() < 4:
        return None
    actual, expected = part.actual, part.expected
    if job.op.roles.indices:
        places = (side.astype(np.intp).clip(0, rows.shape[1] - 1) for side in (actual, expected))
        actual, expected = (rows[np.arange(len(rows)), at] for at in places)
    is_found = rows == actual[:, None]
    missed = (rows - actual[:, None]) * np.sign(expected - actual)[:, None] > 0
    seen = is_found & (is_found.sum(axis=1, keepdims=True) == 1)
    if not is_found.any(axis=1).all() or seen.sum() < 8:
        return None
    found = []
    for way in groupings(np.stack([missed.sum(axis=0), seen.sum(axis=0)]), ("element",)):
        if (groups := np.flatnonzero(way.terms[0])).size:
            start, stop, length = int(groups[0]), int(groups[-1]) + 1, way.terms.shape[1]
            # The chance that those seen would all lie outside the run, and those missed inside.
            share = (stop - start) / length
            chance = (1 - share) ** seen.sum() * share ** missed.sum() * length**2
            if not way.terms[1, start:stop].any():
                found.append((chance, way.words(start, stop)))
    chance, run = min(found, default=(1, ""))
    text = f"Every element that was passed over, and none that was chosen, is among {run}."
    return None if chance > 1e-6 else Finding("terms", text)
