"""Where did each value come from? Findings in which the values are right but misplaced."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice, pairwise, permutations, product
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.tensor import Shape, Tensor, dense_strides, index_of
from ..compare.elements import Pair
from ..compare.results import Finding
from ..compare.statistics import BLOCK
from ..validate.sample import spread
from ..wording import size
from .evidence import Evidence, bits, remembered, scattered
from .views import View, fitted_views

_CHECKED = 1 << 22  # elements beyond which a rearrangement is checked on a sample
_MOST_ORDERS = 720
_SHIFTS = (*range(1, 17), 32, 64, 128)
_DIAGONAL = (1, -1, 2, -2)
_SLICES = 48  # whose origins are looked for
_SHOWN = 10
LAYOUTS: dict[Shape, str] = {(0, 2, 3, 1): " (NHWC for NCHW)", (0, 3, 1, 2): " (NCHW for NHWC)"}


class Move(NamedTuple):
    """`source` maps the C-order indices of expected elements to where the actual tensor has
    them, or to -1 for those that it lacks. If `is_inverse`, it maps the other way."""

    kind: str
    text: str
    source: Callable[[Array], Array]
    is_inverse: bool = False


class Trace(NamedTuple):
    """How many mismatches were traced along an axis, of how many, and the origin of each index."""

    matched: int
    tried: int
    origins: dict[int, int]


@dataclass(frozen=True)
class Matcher:
    """Values match within the pair's rule, or within a `noise` far below their differences."""

    pair: Pair

    @cached_property
    def some_expected(self) -> Array:
        """The tensors may differ in size, so no more than one element of the other is read."""
        return self.pair.take(scattered(self.pair.size, 256), np.zeros(1, np.intp)).expected

    @cached_property
    def noise(self) -> float:
        values = self.some_expected[np.isfinite(self.some_expected)].astype(np.float64)
        usual = float(np.mean(np.abs(values - np.median(values)))) if values.size else 0.0
        is_whole = self.pair.expected.dtype.is_integer and not self.pair.by_real_value
        return float(usual >= 16) if is_whole else usual / 1024

    def __call__(self, expected: Array, actual: Array) -> Array:
        block = self.pair.take(expected, actual)
        is_near = block.error <= self.noise
        is_near[block.nonfinite] = False
        return np.asarray(is_near | ~block.wrong)

    def confirmed(self, move: Move, trial: Array) -> Finding | None:
        if not self(*self._pairs(move, trial)).all():
            return None
        total = self.pair.actual.data.size if move.is_inverse else self.pair.size
        indices, matched, error, passes = scattered(total, _CHECKED), 0, 0.0, True
        for start in range(0, indices.size, BLOCK):
            pairs = self._pairs(move, indices[start : start + BLOCK])
            block = self.pair.take(*pairs)
            if block.wrong.any() and not self(*pairs).all():
                return None
            matched, error = matched + pairs[0].size, max(error, block.error.max(initial=0))
            passes &= not block.wrong.any()
        if matched < indices.size / 3:
            return None
        how = "within the tolerance" if passes else f"to within {size(error)}"
        how = how if error else "exactly"
        if matched == total == indices.size:
            return Finding(move.kind, f"{move.text} reproduces the actual tensor {how}.")
        which = "that overlap" if indices.size == total else "sampled"
        return Finding(move.kind, f"{move.text} matches {how} on all {matched:,} elements {which}.")

    def _pairs(self, move: Move, indices: Array) -> tuple[Array, Array]:
        sources = move.source(indices)
        other = self.pair.size if move.is_inverse else self.pair.actual.data.size
        inside = (sources >= 0) & (sources < other)
        pairs = indices[inside], sources[inside]
        return pairs[::-1] if move.is_inverse else pairs


def rearranged(evidence: Evidence) -> Finding | None:
    """An account of the whole tensor."""
    pair, positions = evidence.pair, evidence.positions
    # Two bytes of one element may fit by chance.
    if pair.actual.dtype.size > 1 and pair.actual.dtype.size * positions.size > 2:
        data = pair.actual.data
        swapped = replace(pair.actual, data=data.view(data.dtype.newbyteorder()))
        move = Move("byte_order", "Reversing the bytes of each expected element", lambda i: i)
        if finding := Matcher(replace(pair, actual=swapped)).confirmed(move, positions[:16]):
            return finding
    matcher, trial = Matcher(pair), positions[scattered(positions.size, 32)]
    # A move must account for mismatches, and not merely match them within the noise.
    trial = trial[~matcher(trial, trial)]
    if trial.size < 2 or not evidence.is_varied:
        return None
    moves = [*_permutations(pair.shape), *_lanes(pair.size), *_shifts(pair.shape)]
    sources = np.array([move.source(trial) for move in moves]).reshape(len(moves), trial.size)
    found = matcher(np.broadcast_to(trial, sources.shape).ravel(), sources.ravel())
    fits = (found.reshape(sources.shape) | (sources < 0)).all(axis=1)
    fits &= (sources >= 0).sum(axis=1) >= min(max(3, trial.size / 4), trial.size)
    likely = (move for move, fit in zip(moves, fits, strict=True) if fit)
    for move in chain(likely, _fitted(matcher)):
        sources = move.source(trial)
        is_telling = ((sources >= 0) & (sources < pair.size)).sum() >= min(trial.size / 4 + 1, 4)
        if is_telling and (finding := matcher.confirmed(move, trial)):
            # Strides are hard to read, and one axis may say the same.
            return (misplaced(evidence) if " strides " in move.text else None) or finding
    return None


def reshaped(pair: Pair) -> list[Finding]:
    """Findings for tensors of different shapes."""
    matcher, shape = Matcher(pair), pair.actual.shape
    moves = []
    if pair.actual.data.size == pair.size:
        text = f"Reshaping the expected tensor to {list(shape)}"
        moves = [Move("permutation", text, lambda i: i), *_permutations(pair.shape, shape)]
    trial = scattered(min(pair.size, pair.actual.data.size), 24)
    findings = (matcher.confirmed(move, trial) for move in chain(moves, _fitted(matcher)))
    return list(islice(filter(None, findings), 1))


def _fitted(matcher: Matcher) -> Iterator[Move]:
    pair = matcher.pair
    sizes = pair.size, pair.actual.data.size
    if min(sizes) < 12 or np.unique(matcher.some_expected).size < 4:
        return  # some view would fit by chance
    for view in fitted_views(matcher, *sizes):
        # A mere reordering is told better the other way round.
        has_gaps = not _is_dense(view) or view.offset or sizes[0] != sizes[1]
        if has_gaps and min(view.strides) > 0 and _is_plausible(view, sizes[0]):
            yield Move(*_stored(view, pair), view.sources)
    for view in fitted_views(lambda actual, expected: matcher(expected, actual), *sizes[::-1]):
        if any(view.strides) and _is_plausible(view, sizes[1]):
            yield Move(*_read(view, pair.shape), view.sources, is_inverse=True)


def _is_plausible(view: View, elements: int) -> bool:
    """Each stride is fitted to one element, so there must be many more elements than axes."""
    return elements >= 6 * len(view.lengths)


def _is_dense(view: View) -> bool:
    axes = sorted(zip(view.strides, view.lengths, strict=True))
    return all(stride == math.prod(n for _, n in axes[:k]) for k, (stride, _) in enumerate(axes))


def _stored(view: View, pair: Pair) -> tuple[str, str]:
    """The kind and the words for expected values that lie in the actual tensor as in this view."""
    after = f" after {view.offset:,} other values" if view.offset else ""
    if view.strides == (1,):
        spare = pair.actual.data.size - pair.size
        if view.offset:
            return "shift", f"Storing the expected values{after}"
        if spare > 0:
            return "length", f"Storing {spare:,} other values after the expected ones"
        return "length", f"Leaving off the last {-spare:,} expected values"
    if view.strides[-1] != 1 or list(view.strides) != sorted(view.strides, reverse=True):
        return "pitch", f"Storing the expected values as {view}"
    steps, blocks = [], np.cumprod(view.lengths[::-1]).tolist()
    for block, stride in zip(blocks, view.strides[-2::-1], strict=False):
        steps.append(f"each {block:,} expected values at a pitch of {stride:,}")
    return "pitch", f"Storing {' and '.join(steps)}{after}"


def _read(view: View, shape: Shape) -> tuple[str, str]:
    """The same for actual values that are this view of the expected tensor."""
    if view.strides == (1,):
        return "shift", f"Leaving off the first {view.offset:,} expected values"
    if view.offset or not _is_dense(view) or view.size != math.prod(shape):
        return "copy" if 0 in view.strides else "pitch", f"Reading the expected values as {view}"
    order = np.argsort(view.strides)[::-1]
    split = ", ".join(str(view.lengths[axis]) for axis in order)
    formula = f"expected.reshape({split}).transpose{tuple(np.argsort(order).tolist())}"
    indices = scattered(view.size, 256)
    mine, theirs = (np.unravel_index(at, shape) for at in (indices, view.sources(indices)))
    moved = np.flatnonzero(np.not_equal(mine, theirs).any(axis=1)).tolist()
    if len(moved) == 1:
        axis, step = moved[0], dense_strides(shape)[moved[0]]
        taken = _listed(view.sources(np.arange(shape[axis]) * step) // step, shape[axis])
        return "permutation", f"Taking axis {axis} in the order {taken}, as {formula} does,"
    return "permutation", f"Rearranging as {formula}"


def _listed(indices: Array, total: int) -> str:
    return ", ".join(map(str, indices[:_SHOWN])) + (", ..." if total > _SHOWN else "")


@remembered
def misplaced(evidence: Evidence) -> Finding | None:
    """Mismatches that hold the expected values of another index along one axis."""
    matcher = Matcher(evidence.pair)
    chosen = scattered(evidence.positions.size, 1 << 13)
    chosen = chosen[~matcher(evidence.positions[chosen], evidence.positions[chosen])]
    axes = range(len(evidence.pair.shape))
    traces = {axis: trace for axis in axes if (trace := _traced(evidence, matcher, chosen, axis))}
    if not traces:
        return None
    axis = max(traces, key=lambda axis: traces[axis].matched)
    matched, tried, origins = traces[axis]
    indices, sources = np.array(list(origins.items())).T
    if (sources == sources[0]).all() and indices.size > 1:
        words = f"index {sources[0]:,}"
    elif np.ptp(distances := sources - indices) == 0:
        words = f"the index {abs(distances[0]):,} {'earlier' if distances[0] < 0 else 'later'}"
    else:
        words = f"{_listed(sources, indices.size)} in place of {_listed(indices, indices.size)}"
    share = f"{matched:,} of the" if matched < tried else "All"
    subject = f"{share} {tried:,} mismatches"
    if tried < evidence.mismatches:
        subject += " tried"
    kind = "permutation" if sorted(sources) == indices.tolist() else "copy"
    return Finding(kind, f"{subject} hold the values expected at {words} along axis {axis}.")


def _traced(evidence: Evidence, matcher: Matcher, chosen: Array, axis: int) -> Trace | None:
    length, step = evidence.pair.shape[axis], dense_strides(evidence.pair.shape)[axis]
    at, wrong = evidence.coordinates[axis][chosen], evidence.wrong
    indices = np.unique(at)[: _SLICES if 1 < length <= 1 << 14 else 0]
    origins: dict[int, int] = {}
    matched, information = 0, 0.0
    for count, index in enumerate(indices.tolist()):
        if count > 4 + 4 * len(origins) and count * length > 1 << 14:
            return None
        members = chosen[at == index]
        positions = evidence.positions[members]
        probes = positions[spread(members.size, 8)]
        places = probes + (np.arange(length)[:, None] - index) * step
        votes = matcher(places.ravel(), np.tile(probes, length)).reshape(places.shape).sum(axis=1)
        nearest = np.abs(np.arange(length) - index) / length
        origin = int((votes - nearest).argmax())
        given = members[matcher(positions + (origin - index) * step, positions)]
        slack = np.maximum(evidence.slack(wrong.actual[given], steps=1), matcher.noise)
        gain = bits(wrong.actual[given], wrong.error[given], slack) - 2 * math.log2(length) - 4
        if given.size >= max(0.6 * members.size, 2) and gain > 0:
            origins[index], matched, information = origin, matched + given.size, information + gain
    tried = int(np.isin(at, indices).sum())
    return Trace(matched, tried, origins) if information > 24 and 3 * matched > tried else None


def traced(evidence: Evidence) -> Finding | None:
    """Where a few mismatches belong, if most are expected values that follow no known rule."""
    pair, chosen = evidence.pair, spread(evidence.positions.size, 64)
    if pair.size > _CHECKED // 4 or chosen.size < 16:
        return None
    expected = pair.block().expected
    order, actual = expected.argsort(kind="stable"), evidence.wrong.actual
    first, last = (np.searchsorted(expected, actual, side, order) for side in ("left", "right"))
    is_single = last - first == 1
    # Where the type has few values, the opposite of a value is found as well.
    if is_single[chosen].mean() < 0.5 or np.isin(-actual[chosen], expected).mean() > 0.1:
        return None
    found = np.flatnonzero(is_single)
    shown = np.unique([*found[:3], found[found.size // 3], found[2 * found.size // 3]])
    examples = ", ".join(
        f"{list(index_of(here, pair.shape))} holds that of {list(index_of(there, pair.shape))}"
        for here, there in zip(evidence.positions[shown], order[first[shown]], strict=True)
    )
    return Finding("copy", f"Most mismatches hold the value expected elsewhere: {examples}.")


def carried(evidence: Evidence) -> Finding | None:
    """Errors that equal the result of another element, always the same distance away."""
    pair, wrong = evidence.pair, evidence.wrong
    usable = np.isfinite(wrong.actual) & (wrong.error > 0)
    if pair.expected.dtype.is_integer:  # saturated results hide it
        usable &= ~np.isin(wrong.actual, (pair.expected.dtype.min, pair.expected.dtype.max))
    chosen = np.flatnonzero(usable)[spread(int(usable.sum()), 64)]
    positions, errors = evidence.positions[chosen], wrong.difference[chosen]
    slack = evidence.slack(np.abs(wrong.actual[chosen]) + np.abs(errors), steps=1)
    if pair.by_real_value or chosen.size < 12 or bits(errors, errors, slack) < 2 * chosen.size:
        return None
    zero = pair.expected.quant.zero_point[0] if pair.expected.quant else 0
    steps = dense_strides(pair.shape)
    along = [np.arange(1, min(n, 1025)) * step for n, step in zip(pair.shape, steps, strict=True)]
    distances = np.unique(np.concatenate([np.arange(1, min(pair.size, 1 << 15)), *along]))

    def fits(side: str, distances: Array, some: slice) -> Array:
        places = positions[some] - distances[:, None]
        earlier = getattr(pair.take(places.clip(0).ravel()), side).reshape(places.shape)
        return np.asarray(np.abs(errors[some] - (earlier - zero)) <= slack[some])

    for side in ("actual", "expected"):
        votes = fits(side, distances, slice(None, None, chosen.size // 12)).sum(axis=1)
        likely = distances[np.argsort(-votes, kind="stable")[:16]]
        counts = fits(side, likely, slice(None)).sum(axis=1)
        by_chance = fits(side, distances[spread(distances.size, 64)], slice(None)).mean()
        if counts.max() >= max(0.3 + 3 * by_chance, 12 / chosen.size) * chosen.size:
            apart = np.unravel_index(likely[counts.argmax()], pair.shape)
            where = " and ".join(f"{n:,} earlier along axis {a}" for a, n in enumerate(apart) if n)
            text = f"In {counts.max()} of the {chosen.size} mismatches tried, the error equals"
            return Finding("carry", f"{text} the {side} value {where}: the two results are added.")
    return None


def restrided(evidence: Evidence, name: str, x: Tensor) -> Finding | None:
    """For an output that is a strided view of an operand, but not the right one."""
    pair = evidence.pair
    is_telling = min(x.data.size, pair.size) >= 24 and evidence.is_varied
    if x.dtype is not pair.actual.dtype or not is_telling:
        return None

    def view_for(output: Tensor) -> View | None:
        matcher = Matcher(Pair(output.with_quant(None), x.with_quant(None), pair.rule))
        views = fitted_views(lambda actual, own: matcher(own, actual), pair.size, x.data.size)
        moves = ((view, Move("", "", view.sources, is_inverse=True)) for view in views)
        return next((view for view, move in moves if matcher.confirmed(move, np.arange(8))), None)

    if not (right := view_for(pair.expected)) or (taken := view_for(pair.actual)) in (None, right):
        return None
    return Finding("operand", f"The output is {name} read as {taken}, where {right} is right.")


def _permutations(shape: Shape, actual_shape: Shape | None = None) -> Iterator[Move]:
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    lengths = [shape[axis] for axis in axes]

    def transposed(order: tuple[int, ...], indices: Array) -> Array:
        coordinates = np.unravel_index(indices, lengths)
        moved = tuple(coordinates[axis] for axis in order)
        return np.asarray(np.ravel_multi_index(moved, [lengths[axis] for axis in order]))

    forward = tuple(range(len(axes)))
    backward = forward[::-1]
    orders = dict.fromkeys([backward, *islice(permutations(forward), _MOST_ORDERS)])
    del orders[forward]
    described = []
    for order in orders:
        moved = iter(axes[axis] for axis in order)
        full = tuple(next(moved) if size > 1 else axis for axis, size in enumerate(shape))
        remark = " (Fortran order)" if order == backward else LAYOUTS.get(full, "")
        described.append((order, full, remark))
    # A true transposition first: it is the simpler account when two give the same elements.
    target = [size for size in actual_shape or shape if size > 1]
    described.sort(key=lambda item: [lengths[axis] for axis in item[0]] != target)
    for order, full, remark in described:
        text = f"Storing the expected tensor with its axes in the order {full}{remark}"
        yield Move("permutation", text, partial(transposed, order))


def _lanes(size: int) -> Iterator[Move]:
    """Words or vectors that were packed from the wrong end."""
    for lanes in (2, 4, 8, 16, 32, 64):
        if size % lanes == 0:
            text = f"Reversing each run of {lanes} expected elements (the other lane order)"
            yield Move("permutation", text, partial(np.bitwise_xor, lanes - 1))


def _shifts(shape: Shape) -> Iterator[Move]:
    def shifted(shape: Shape, distances: dict[int, int], indices: Array) -> Array:
        sources, inside = indices, np.ones(indices.shape, bool)
        for axis, distance in distances.items():
            stride = dense_strides(shape)[axis]
            moved = indices // stride % shape[axis] + distance
            sources = sources + distance * stride
            inside &= (moved >= 0) & (moved < shape[axis])
        return np.where(inside, sources, -1)

    def move(shape: Shape, distances: dict[int, int], where: str = "") -> Iterator[Move]:
        if all(2 * abs(distance) <= shape[axis] for axis, distance in distances.items()):
            steps = (f"{d:+} " + (where or f"along axis {axis}") for axis, d in distances.items())
            text = f"Moving the expected values by {' and '.join(steps)}"
            yield Move("shift", text, partial(shifted, shape, distances))

    axes = [axis for axis, length in enumerate(shape) if length > 1]
    for distance in (sign * length for length in _SHIFTS for sign in (1, -1)):
        if len(axes) > 1:
            yield from move((math.prod(shape),), {0: distance}, "in memory")
        for axis in axes:
            yield from move(shape, {axis: distance})
    for (first, second), down, right in product(pairwise(axes), _DIAGONAL, _DIAGONAL):
        yield from move(shape, {first: down, second: right})
