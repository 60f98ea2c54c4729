"""Reading the matched tensors of two dumps."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...tensors.dumps import Dump
from ...tensors.errors import TensoropError, Unreadable
from ...tensors.tensor import Spec, Tensor
from . import batches
from .matching import Match
from .results import TensorReport
from .tolerance import Tolerance

_BATCH = 128  # small pairs that are judged together
Sides = tuple[Tensor, Tensor]


def read_in_batches(
    matches: Sequence[Match], actual: Dump, expected: Dump, tolerance: Tolerance | None
) -> Iterator[tuple[Match, Sides | TensorReport | TensoropError]]:
    """Each match in turn with its tensors, or with a report or an error that settles it.

    Without a tolerance, no report settles one.
    """
    waiting: dict[Match, Sides] = {}

    def flush() -> Iterator[tuple[Match, Sides | TensorReport]]:
        named = {match.name: sides for match, sides in waiting.items()}
        cleared = batches.clear(named, tolerance) if tolerance else {}
        for match, sides in waiting.items():
            yield match, cleared.get(match.name, sides)
        waiting.clear()

    for match in matches:
        found: Sides | TensorReport | TensoropError
        try:
            read = _missing if None in match else read_sides
            found = read(match, actual, expected)
        except TensoropError as error:
            found = error
        if tolerance and isinstance(found, tuple) and batches.is_plain_and_small(*found):
            waiting[match] = found
            if len(waiting) == _BATCH:
                yield from flush()
        else:
            yield from flush()
            yield match, found
    yield from flush()


def read_sides(match: Match, actual: Dump, expected: Dump) -> Sides:
    """A file without a header takes its type and shape from the other side."""
    assert match.actual is not None and match.expected is not None
    bare = actual.sources[match.actual].headerless, expected.sources[match.expected].headerless
    if not any(bare):
        return actual.read(match.actual), expected.read(match.expected)
    guess = all(bare) and not expected.dtype
    if not bare[0] or (guess and actual.dtype):
        return _read_like(actual, match.actual, expected, match.expected, guess=False)
    return _read_like(expected, match.expected, actual, match.actual, guess)[::-1]


def _read_like(model: Dump, name: str, bare: Dump, bare_name: str, guess: bool) -> Sides:
    first = model.read(name, guess=guess)
    # A file that is itself sliced is like the whole of the other side.
    whole = replace(model, subscript=None).read(name, guess=guess) if bare.subscript else first
    return first, bare.read(bare_name, whole.spec, guess)


def _missing(match: Match, actual: Dump, expected: Dump) -> TensorReport:
    def spec(dump: Dump, name: str | None) -> Spec | None:
        if name is None or dump.sources[name].headerless:
            return None
        try:
            return dump.read(name, listing=True).spec
        except Unreadable:
            return None

    specs = spec(actual, match.actual), spec(expected, match.expected)
    problem = f"missing from {'actual' if match.actual is None else 'expected'}"
    return TensorReport(match.name, "failed", *specs, problem=problem)


def same_bytes(match: Match, actual: Dump, expected: Dump) -> str | None:
    """The file of a match, if it is spare or lacks only a type, and is the same in both folders."""
    import filecmp

    paths = []
    for dump, name in ((actual, match.actual), (expected, match.expected)):
        source = dump.sources.get(name or "")
        if not (source and source.file) or source.inner_name:  # which is known to be a tensor
            return None
        paths.append(path := os.path.join(dump.label, file := source.file))
        if not os.path.isfile(path):
            return None
        lacks_type = source.headerless and not dump.dtype and os.path.getsize(path) > 0
        if not (source.spare or lacks_type):
            return None
    return file if filecmp.cmp(paths[0], paths[1], shallow=False) else None
