"""Findings about where the mismatches lie: border, tail, slice, and unwritten regions."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.tensor import Shape, dense_strides
from ..compare.results import Finding, element_text
from ..compare.statistics import distinct
from ..wording import amount
from .evidence import Evidence, remembered, scattered

_LONGEST_TAIL = 4096
_WIDEST_BORDER = 8
_IMPLIED_BY = {"slice": {"tail"}, "period": {"border", "tail", "slice"}}


class Region(NamedTuple):
    """A set of elements that holds every mismatch. `members` gives C-order indices within it."""

    kind: str
    where: str
    size: int
    members: Callable[[], Array]


@remembered
def _regions(evidence: Evidence) -> list[Region]:
    """The smallest telling region of each kind, the smallest first."""
    found = [*_borders(evidence), *_tails(evidence), *_slices(evidence), *_periods(evidence)]
    smallest: dict[str, Region] = {}
    for region in sorted(found, key=lambda region: region.size):
        # A run of last elements lies in some slice too, and so on, which says nothing more.
        if not smallest.keys() & _IMPLIED_BY.get(region.kind, set()):
            smallest.setdefault(region.kind, region)
    return list(smallest.values())


def places(evidence: Evidence) -> list[Finding]:
    """The two smallest regions."""
    actual, holds = evidence.wrong.actual, ""
    if actual.size > 2 and _all_equal(actual, actual[0]) and evidence.is_varied:
        holds = f"hold {element_text(actual[0].item(), evidence.pair.actual.dtype)} and "
    subject = f"{evidence.all_mismatches} {holds}"
    return [Finding(place.kind, f"{subject}lie {place.where}.") for place in _regions(evidence)[:2]]


@remembered
def unwritten(evidence: Evidence) -> Finding | None:
    """A region that holds one value throughout, whether or not that happens to be right."""
    actual, pair = evidence.wrong.actual, evidence.pair
    is_fill = actual.size > 1 and not np.isinf(actual[0]) and _all_equal(actual, actual[0])
    if not (is_fill and evidence.is_varied):
        return None
    found, (first, last) = _regions(evidence), evidence.positions[[0, -1]].tolist()
    ranges = [_progression(coordinate) for coordinate in evidence.coordinates]
    everything = _run("", "", range(pair.size))
    run = _run("", f"from flat index {first:,} to {last:,}", range(first, last + 1))
    box = _box("", f"in {_subscript(ranges, pair.shape)}", ranges, pair.shape)
    for region in (everything, *found, box, run, *_leftovers(evidence)):
        is_telling = region is everything or evidence.is_unlikely(region.size, pair.size)
        if (is_telling or region in found) and evidence.mismatches * 5 >= region.size:
            members = region.members()
            if _all_equal(pair.take(members).actual, actual[0]):
                checked = amount(members.size, members.size < region.size)
                subject = f"All {checked} elements {region.where}".strip()
                value = element_text(actual[0].item(), pair.actual.dtype)
                return Finding("unwritten", f"{subject} hold {value}, as if never written.")
    return None


def _leftovers(evidence: Evidence) -> Iterator[Region]:
    """The last rows and the last columns, which a grid of whole tiles leaves out."""
    shape = evidence.pair.shape
    for plane in pairwise(range(len(shape))):
        rows, columns = (evidence.coordinates[axis] for axis in plane)
        if (rows == 0).any() and (columns == 0).any():
            done = int(rows[columns == 0].min()), int(columns[rows == 0].min())
            if ((rows >= done[0]) | (columns >= done[1])).all():
                covered = dict(zip(plane, done, strict=True))
                yield _outside([covered.get(a, n) for a, n in enumerate(shape)], shape)


def _outside(corner: list[int], shape: Shape) -> Region:
    def members() -> Array:
        indices = scattered(math.prod(shape))
        beyond = np.transpose(np.unravel_index(indices, shape)) >= corner
        return np.asarray(indices[beyond.any(axis=1)])

    where = f"outside {_subscript(list(map(range, corner)), shape)}"
    return Region("tail", where, math.prod(shape) - math.prod(corner), members)


def _all_equal(values: Array, value: float) -> bool:
    return bool((np.isnan(values) if np.isnan(value) else values == value).all())


def _borders(evidence: Evidence) -> Iterator[Region]:
    shape = evidence.pair.shape
    axes = [axis for axis, size in enumerate(shape) if size > 2]
    for plane in [*pairwise(axes), *((a,) for a in axes if shape[a] > 4)]:
        depths = _depths(evidence.coordinates, plane, shape)
        widest = _WIDEST_BORDER if plane[1:] else min(_WIDEST_BORDER, max(shape[plane[0]] // 6, 1))
        if (width := int(depths.min(axis=0).max()) + 1) > widest:
            continue
        on_one_side = (depths < width).all(axis=1).any()
        # A few inner slices lie within some wide frame too, but leave depths of their axis clean.
        along_axes = np.minimum(depths[::2], depths[1::2])
        is_filled = all(np.count_nonzero(np.bincount(d[d < width])) == width for d in along_axes)
        if is_filled and not on_one_side:
            frame = _frame(plane, width, shape)
            if evidence.is_unlikely(frame.size, 2 * len(axes)):
                yield frame


def _frame(plane: tuple[int, ...], width: int, shape: Shape) -> Region:
    def members() -> Array:
        indices = scattered(math.prod(shape))
        depths = _depths(np.unravel_index(indices, shape), plane, shape)
        return np.asarray(indices[depths.min(axis=0) < width])

    inside = math.prod(max(0, n - 2 * width * (axis in plane)) for axis, n in enumerate(shape))
    names = f"axes {plane[0]} and {plane[1]}" if plane[1:] else f"axis {plane[0]}"
    where = f"on the {width}-pixel border of {names}"
    return Region("border", where, math.prod(shape) - inside, members)


def _depths(coordinates: tuple[Array, ...], plane: tuple[int, ...], shape: Shape) -> Array:
    """Each position's distance from each side."""
    return np.array([d for a in plane for d in (coordinates[a], shape[a] - 1 - coordinates[a])])


def _tails(evidence: Evidence) -> Iterator[Region]:
    shape, size = evidence.pair.shape, evidence.pair.size
    for axis, length in enumerate(shape):
        if tail := _tail_along(evidence, axis):
            where = f"in the last {len(tail):,} of the {length:,} indices along axis {axis}"
            ranges = [tail if a == axis else range(n) for a, n in enumerate(shape)]
            yield _box("tail", where, ranges, shape)
    first = int(evidence.positions[0])
    is_dense = size - first < min(2 * evidence.mismatches, size // 2)
    if is_dense and size - first <= _LONGEST_TAIL and evidence.is_unlikely(size - first):
        yield _run("tail", f"from flat index {first:,} to the end", range(first, size))


def _tail_along(evidence: Evidence, axis: int) -> range | None:
    """One last index reads as a slice, such as the last channel, except on the innermost axis."""
    shape, used = evidence.pair.shape, _progression(evidence.coordinates[axis])
    tail = range(used.start, shape[axis])
    shortest = 1 if axis == len(shape) - 1 else 2
    fits = shortest <= len(tail) <= shape[axis] / 2 and 4 * len(used) >= 3 * len(tail)
    is_telling = evidence.is_unlikely(len(tail) * evidence.pair.size // shape[axis])
    return tail if fits and used.step == 1 and is_telling else None


def _slices(evidence: Evidence) -> Iterator[Region]:
    shape = evidence.pair.shape
    ranges, phrases = [range(length) for length in shape], []
    for axis, length in enumerate(shape):
        used = _progression(evidence.coordinates[axis])
        is_few = 2 * len(used) <= length + 1 and not _tail_along(evidence, axis)
        elements, choices = len(used) * evidence.pair.size // length, length ** min(len(used), 2)
        if is_few and evidence.is_unlikely(elements, choices):
            ranges[axis] = used
            phrases.append(f"{_indices(used)} of axis {axis}")
    if phrases:
        where = f"at {' and '.join(phrases)}: {_subscript(ranges, shape)}"
        yield _box("slice", where, ranges, shape)
    step = _progression(evidence.positions).step
    every = range(int(evidence.positions[0]) % step, evidence.pair.size, step)
    if step > 1 and evidence.is_unlikely(len(every), step**2):
        yield _run("slice", f"at flat {_indices(every)}", every)


def _periods(evidence: Evidence) -> Iterator[Region]:
    """The same few indices of each tile or vector."""
    shape, size = evidence.pair.shape, evidence.pair.size

    def members(step: int, length: int, tile: int, taken: Array) -> Array:
        indices = scattered(size)
        return indices[np.isin(indices // step % length % tile, taken)]

    ways = [(f"along axis {a}", step, shape[a]) for a, step in enumerate(dense_strides(shape))]
    for along, step, length in (*ways, ("in memory", 1, size)):
        at = distinct(evidence.positions // step % length)
        for tile in (2**power for power in range(2, min(length.bit_length(), 11))):
            taken = np.flatnonzero(np.bincount(at % tile))
            used = _progression(taken)
            # They may lie on both sides of the tiles' edge.
            width = min(len(used), len(_progression((taken + tile // 2) % tile)))
            elements = math.ceil(size * width / tile)
            is_periodic = at.size >= 2 * taken.size - 1 and 1 < width <= tile / 2
            if is_periodic and evidence.is_unlikely(elements, tile**2):
                which = _indices(used) if width == len(used) else f"indices {taken.tolist()}"
                where = f"at {which} of each {tile} {along}"
                yield Region("period", where, elements, partial(members, step, length, tile, taken))


def _progression(coordinate: Array) -> range:
    """The shortest evenly spaced run of indices that holds all these."""
    low, high = int(coordinate.min()), int(coordinate.max())
    return range(low, high + 1, int(np.gcd.reduce(coordinate - low)) or 1)


def _indices(used: range) -> str:
    if len(used) <= 2:
        return ("index " if len(used) == 1 else "indices ") + " and ".join(map(str, used))
    every = f" in steps of {used.step}" if used.step > 1 else ""
    return f"indices {used[0]} to {used[-1]}{every}"


def _subscript(ranges: list[range], shape: Shape) -> str:
    def text(used: range, length: int) -> str:
        if len(used) == length:
            return ":"
        if len(used) == 1:
            return str(used.start)
        return f"{used.start}:{used.stop}" + (f":{used.step}" if used.step > 1 else "")

    return f"[{', '.join(map(text, ranges, shape))}]"


def _run(kind: str, where: str, flat: range) -> Region:
    return Region(kind, where, len(flat), lambda: flat.start + flat.step * scattered(len(flat)))


def _box(kind: str, where: str, ranges: list[range], shape: Shape) -> Region:
    lengths = [len(used) for used in ranges]

    def members() -> Array:
        steps = np.unravel_index(scattered(math.prod(lengths)), lengths)
        coordinates = (r.start + r.step * step for r, step in zip(ranges, steps, strict=True))
        return np.asarray(np.ravel_multi_index(tuple(coordinates), shape))

    return Region(kind, where, math.prod(lengths), members)
