"""Comparing tensors or dumps."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..checks.compare.jumps import numbered_series
from ..checks.compare.matching import Match, Selection, match_names
from ..checks.compare.ports import PortRules
from ..checks.compare.tolerance import COMPARE_OPTIONS, DEFAULT, Tolerance
from ..checks.comparison import Port, compare_dumps
from ..checks.progress import Progress, no_progress
from ..checks.report import Report
from ..tensors.dumps import Dump, open_dump
from ..tensors.errors import Note, TensoropError, about, unknown
from ..tensors.float_environment import with_subnormals
from ..tensors.tensor import Spec, Tensor
from .arguments import Several, several, tensor_of

SIDES = ("actual", "expected")
_SORTED_BY_CHANCE = 8  # names


@with_subnormals
def compare(
    actual: Any,
    expected: Any,
    *,
    baseline: Any = None,
    rel_l2: float | None = None,
    kl: float | None = None,
    top_k: int | None = None,
    only: Several = None,
    ignore: Several = None,
    rename: Several = None,
    order: Several = None,
    common: bool = False,
    slice: str | Mapping[str, str] | None = None,
    explain: bool = True,
    progress: Progress = no_progress,
    **tolerance: Any,
) -> Report:
    """Compare two arrays, two mappings of names to arrays, or files and folders, in any mix.

    The keywords are the options of `tensorop compare`, atol, rtol, ulp and max_mismatch among
    them. `slice` is a subscript for both sides, or maps "actual" and "expected" to theirs.
    `baseline` is a trusted run at actual's precision, with the names of expected.
    The report is true only if it passed; print it to see why it failed.
    """
    for name in tolerance.keys() - COMPARE_OPTIONS:
        raise unknown("keyword", name, COMPARE_OPTIONS)
    limits = Tolerance.parse(tolerance)
    if limits.rtol and limits.rtol >= 1:  # such as 1e3 for 1e-3
        warnings.warn(f"an rtol of {limits.rtol:g} lets all zeros pass", Note, stacklevel=1)
    subscripts = dict.fromkeys(SIDES, slice) if isinstance(slice, str) else dict(slice or {})
    for side in subscripts.keys() - SIDES:
        raise unknown("side to slice", side, SIDES)
    mine, theirs = (
        replace(_in_order(dump_of(value, side)), subscript=subscripts.get(side))
        for side, value in zip(SIDES, (actual, expected), strict=True)
    )
    selection = Selection(several(only), several(ignore), several(rename), several(order), common)
    matches, unmatched = match_names(mine, theirs, selection)
    port, rules = None, PortRules.parse(rel_l2=rel_l2, kl=kl, top_k=top_k)
    if baseline is not None or rules != PortRules():
        if limits != DEFAULT:
            raise TensoropError("a baseline and the rules by row take the place of a tolerance")
        port = Port(rules, None if baseline is None else _reader(baseline, theirs))
    is_ordered = mine.ordered or theirs.ordered or bool(selection.order)
    tensors, unread = compare_dumps(
        mine,
        theirs,
        matches,
        limits,
        port=port,
        is_ordered=is_ordered,
        explain=explain,
        progress=progress,
    )
    is_ordered = is_ordered or len(numbered_series(tensors)) == len(tensors)
    return Report(tensors, unmatched + unread, is_ordered)


def _reader(baseline: Any, expected: Dump) -> Callable[[Match, Spec], Tensor]:
    dump = replace(dump_of(baseline, "baseline"), subscript=expected.subscript)
    matches, _ = match_names(dump, expected, Selection(common=True))
    names = {match.expected: match.actual for match in matches}

    def read(match: Match, like: Spec) -> Tensor:
        if (name := names.get(match.expected)) is None:
            raise TensoropError("missing from the baseline")
        return dump.read(name, like)

    return read


def _in_order(dump: Dump) -> Dump:
    """In the order that `capture` recorded. Many names in the alphabet's say nothing of a run."""
    order, names = dump.metadata.get("order"), list(dump.sources)
    if isinstance(order, list) and sorted(map(str, order)) == sorted(names):
        return replace(dump, sources={str(n): dump.sources[str(n)] for n in order}, ordered=True)
    is_sorted = len(names) > _SORTED_BY_CHANCE and names == sorted(names)
    return replace(dump, ordered=False) if is_sorted else dump


def dump_of(value: Any, label: str) -> Dump:
    if isinstance(value, Dump):
        return value
    if isinstance(value, str | os.PathLike):
        return open_dump(os.fspath(value))
    if hasattr(value, "state_dict"):  # a torch module
        value = value.state_dict()
    named = list(_flattened(value, "")) if _parts(value) is not None else [("out", value)]
    tensors = {}
    for name, array in named:
        with about(label if array is value else f"{label}[{name!r}]"):
            tensors[name] = tensor_of(array)
    if len(tensors) < len(named):
        raise TensoropError(f"{label}: two keys give the same name")
    return Dump.of(tensors, label)


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a mapping holds, or a sequence of tensors that numpy would not make one array of."""
    if isinstance(value, Mapping):
        return value.items()
    if not (isinstance(value, list | tuple) and value and all(hasattr(x, "shape") for x in value)):
        return None
    is_array = all(
        isinstance(x, np.ndarray | np.generic) and x.shape == value[0].shape for x in value
    )
    return None if is_array else enumerate(value)


def _flattened(nested: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Nested keys are joined by dots, as those of a .pt file are."""
    for key, value in _parts(nested) or ():
        if _parts(value) is None:
            yield f"{prefix}{key}", value
        else:
            yield from _flattened(value, f"{prefix}{key}.")
