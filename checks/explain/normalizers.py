"""The sum that a softmax or a norm must have divided each row by, and what is wrong with it."""

from collections.abc import Callable

import numpy as np

from ...ops.accuracy import Normalized, NormalizedInGroups, Softmax
from ...ops.pieces import Piece
from ...tensors.dtypes import Array
from ...tensors.tensor import Tensor
from ..compare.results import Finding
from ..validate.bounds.bound import operand
from ..validate.engines import PLAIN
from .failure import TILES, Failure, tile_paddings
from .runs import Sums, regressed, whole_divisor

VAGUE = "normalizer"  # the kind of a finding that names the sum but not its fault
_SUM_NOISE = 2e-6  # of a row's sum in float32, as a share of it


def rows_of(piece: Piece, values: Array) -> Array:
    """An array that broadcasts to the piece's first operand, as [rows, reduced elements]."""
    job = piece.job
    assert job.op.roles.reduced_axes
    axes, shape = job.op.roles.reduced_axes(job), job.inputs[0].shape
    moved = np.moveaxis(np.broadcast_to(values, shape), axes, range(-len(axes), 0))
    length = int(np.prod([shape[axis] for axis in axes]))
    groups = job.params.groups if isinstance(job.accuracy, NormalizedInGroups) else 1
    return moved.reshape(-1, length // groups)


def wrong_statistics(failure: Failure) -> Finding | None:
    accuracy = failure.job.op.accuracy
    if not isinstance(accuracy, Softmax | Normalized):
        return None
    piece = failure.piece(1 << 16, 1 << 16)
    out, part = piece.job.out, failure.part(piece.box)
    is_wrong = rows_of(piece, part.wrong.reshape(out.shape)).any(axis=1)
    actual = failure.evidence.pair.actual[piece.box].with_quant(out.quant).real_values()
    is_wrong &= np.isfinite(rows_of(piece, actual)).all(axis=1)

    def rows(values: Array | Tensor | float) -> Array:
        array = values.real_values() if isinstance(values, Tensor) else np.asarray(values)
        return rows_of(piece, array)[is_wrong]

    if not is_wrong.any() or rows(actual).shape[1] < 4:
        return None
    step = out.quant.scales().max() if out.quant else 1.0
    slack = rows(part.slack.reshape(out.shape) * step)
    if isinstance(accuracy, Softmax):
        expected = rows(PLAIN.values(piece.job, piece.inputs(failure.inputs)))
        if accuracy.logarithm:
            return _softmax(np.exp(rows(actual)), np.exp(expected), slack * np.exp(rows(actual)))
        return _softmax(rows(actual), expected, slack)
    return _norm(failure, piece, rows, rows(actual), slack)


def _factors(y: Array, x: Array, slack: Array) -> tuple[Array, Array] | None:
    """For rows in which y is a multiple of x: the factors, and their errors as shares of them."""
    squares = np.square(x).sum(axis=1)
    factors = (x * y).sum(axis=1) / squares
    residuals = y - factors[:, None] * x
    if not (np.abs(residuals) <= 4 * slack).mean() > 0.99:
        return None
    spread = np.sqrt(np.square(x * np.maximum(np.abs(residuals), slack / 16)).sum(axis=1)) / squares
    return factors, 3 * spread / np.abs(factors) + _SUM_NOISE


def _softmax(actual: Array, expected: Array, slack: Array) -> Finding | None:
    if not (fit := _factors(actual, expected, slack)):
        return None
    factors, noise = fit
    sums = Sums(expected, 1 / factors - 1, noise / factors, subject="wrong rows")
    length, peaks = expected.shape[1], np.maximum.accumulate(expected, axis=1)
    for tile in (1, *TILES):
        if tile < length:
            ends = np.minimum(np.arange(length) // tile * tile + tile, length) - 1
            total = np.nansum(expected / peaks[:, ends], axis=1) * peaks[:, -1]
            if sums.is_explained(total - 1):
                words = f"not rescaling it when the maximum rises, in tiles of {tile},"
                return _of("the denominator", sums.finding("rescaling", words))
    if finding := regressed(sums):
        return _of("the denominator", finding)
    what = "the denominator (or the maximum that the numerators subtract)"
    return _ratio(what, 1 / factors, noise)


def _ratio(what: str, ratios: Array, noise: Array) -> Finding | None:
    """Where no fault of the sum is found, it is still the sum that is at fault."""
    logs = np.log(ratios)
    is_varied = np.median(np.abs(logs) / noise) > 8 and np.ptp(logs) > 4 * np.median(noise)
    if not (is_varied and 0 < ratios.min() <= ratios.max() < np.inf):
        return None
    text = f"All {ratios.size:,} wrong rows tried are right but for {what}, which is"
    return Finding(VAGUE, f"{text} {ratios.min():.4g} to {ratios.max():.4g} times the right one.")


def _of(what: str, finding: Finding | None) -> Finding | None:
    if not finding:
        return None
    return finding._replace(text=f"In {what}, {finding.text[0].lower()}{finding.text[1:]}")


def _norm(
    failure: Failure, piece: Piece, rows: Callable[..., Array], actual: Array, slack: Array
) -> Finding | None:
    job, inputs, accuracy = piece.job, piece.inputs(failure.inputs), piece.job.op.accuracy
    assert isinstance(accuracy, Normalized)
    x, scale = rows(inputs[0]), rows(operand(job, inputs, job.op.roles.weight, 1.0))
    y = actual - rows(operand(job, inputs, job.op.roles.bias, 0.0))
    count, epsilon = x.shape[1], job.params.epsilon

    def along_scale(values: Array) -> Array:
        return np.asarray((values * scale).sum(axis=1) / np.square(scale).sum(axis=1))[:, None]

    # y = factor * (x - mean) * scale, whatever the mean: so fit what is at right angles to scale.
    offsets = (along_scale(y), along_scale(x * scale)) if accuracy.centred else (0.0, 0.0)
    if not (fit := _factors(y - offsets[0] * scale, (x - offsets[1]) * scale, slack)):
        return None
    factors, noise = fit
    mean = x.mean(axis=1) * accuracy.centred
    if accuracy.centred:
        used = (offsets[1] - offsets[0] / factors[:, None]).ravel()
        means = Sums(x / count, used - mean, 2 * noise / np.abs(factors), subject="wrong rows")
        if (np.abs(means.errors) > 2 * means.slack).mean() > 0.5:
            return _of("the mean", regressed(means) or _divided(mean, means, count))
    squares = np.square(x - mean[:, None]) / (1 if accuracy.unit_length else count)
    right, used = squares.sum(axis=1), factors**-2.0
    errors = used - right - (0 if accuracy.unit_length else epsilon)
    sums = Sums(squares, errors, 2 * noise * used, subject="wrong rows")
    name = "the variance" if accuracy.centred else "the sum of squares"
    others = {
        "adding epsilon after the square root": np.square(np.sqrt(right) + epsilon),
        "leaving out the square root": np.square(right + epsilon),
        "not subtracting the mean": right + epsilon + np.square(mean),
        "using the first row's": np.full(right.shape, right[0] + epsilon),
    }
    for more in tile_paddings(count, (*TILES, 1 << count.bit_length())):
        words = f"counting {more:,} lanes of padding, each a 0 less the mean,"
        others[words] = right + epsilon + np.square(mean) * more / count
    for words, other in others.items():
        if sums.is_explained(other - used + errors):
            return _of(name, sums.finding("statistic", words))
    found = _divided(right, sums, 1 if accuracy.unit_length else count) or regressed(sums)
    return _of(name, found) or _ratio(name, used / (used - errors), 2 * noise)


def _divided(right: Array, sums: Sums, count: int) -> Finding | None:
    if not (divisor := whole_divisor(right * count, count, sums)):
        return None
    rest, constant = sums.errors - right * (count / divisor - 1), sums.errors - sums.errors.mean()
    if right.size > 2 and 2 * constant @ constant < rest @ rest:  # as another epsilon gives
        return None
    return sums.finding("divisor", f"dividing by {divisor:,} in place of {count:,}")
