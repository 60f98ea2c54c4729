"""Which tensors of two dumps go together, and in what order."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from ...tensors.dumps import Dump, natural_key
from ...tensors.errors import TensoropError, unknown
from .results import LeftOut


@dataclass(frozen=True)
class Selection:
    """Globs that choose and order tensors, and `REGEX=REPLACEMENT`s for the actual side's names."""

    only: Sequence[str] = ()
    ignore: Sequence[str] = ()
    rename: Sequence[str] = ()
    order: Sequence[str] = ()
    common: bool = False  # whether to leave out the names that only one side has

    def pick(self, names: Iterable[str], ordered: bool = False) -> list[str]:
        """The chosen names: those that `order` lists, then the rest, sorted unless `ordered`."""
        names = list(names) if ordered else sorted(names, key=natural_key)
        # A misspelt glob must not pass for a check that was made.
        for glob in self.only:
            if not any(_matches(name, glob) for name in names):
                raise unknown("tensor", glob, names)
        chosen = dict.fromkeys(filter(self.takes, names) if self.only or self.ignore else names)
        listed = (
            [glob] if glob in chosen else [name for name in chosen if _matches(name, glob)]
            for glob in self.order
        )
        first = dict.fromkeys(name for group in listed for name in group)
        if self.order and chosen and not first:
            raise TensoropError(f"the order names no tensor; it begins with {self.order[0]!r}")
        return list(first | chosen)

    def takes(self, name: str) -> bool:
        if any(_matches(name, glob) for glob in self.ignore):
            return False
        return not self.only or any(_matches(name, glob) for glob in self.only)

    def renamed(self, name: str) -> str:
        for rule in self.rename:
            pattern, equals, replacement = rule.rpartition("=")
            if not equals:
                raise TensoropError(f"rename takes REGEX=REPLACEMENT, not {rule!r}")
            try:
                name = re.sub(pattern, replacement, name)
            except (re.error, IndexError) as error:
                raise TensoropError(f"rename {rule!r}: {error}") from None
        return name


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


class Match(NamedTuple):
    """One name in the report, and the tensor's name in each dump that has it."""

    name: str
    actual: str | None
    expected: str | None


def match_names(
    actual: Dump, expected: Dump, selection: Selection
) -> tuple[list[Match], list[LeftOut]]:
    """What to compare, and what is left out though the selection does not exclude it."""
    originals: dict[str, str] = {}
    for name in actual.sources:
        if (other := originals.setdefault(selection.renamed(name), name)) != name:
            raise TensoropError(f"{other!r} and {name!r} are renamed alike")
    wanted = {name: name for name in expected.sources}
    if (mine := _only_name(actual)) and (theirs := _only_name(expected)):
        name = "out" if expected.sources[theirs].inner_name == "" else theirs
        my_rest = {n: key for n, key in originals.items() if key != mine}
        their_rest = {n: key for n, key in wanted.items() if key != theirs}
        if {mine, theirs, name}.isdisjoint(my_rest | their_rest):
            originals, wanted = {name: mine} | my_rest, {name: theirs} | their_rest
    originals = _by_inner_names(originals, actual, wanted)
    wanted = _by_inner_names(wanted, expected, originals)
    left_out = [
        LeftOut(file, "no tensors")
        for file in dict.fromkeys(expected.other_files + actual.other_files)
    ]
    for side, dump, names, other_dump, others in (
        ("actual", actual, originals, expected, wanted),
        ("expected", expected, wanted, actual, originals),
    ):
        for file in _drop_spare_files(names, dump, others, other_dump):
            left_out.append(LeftOut(file, f"only in {side}"))
    leading = originals | wanted if actual.ordered and not expected.ordered else wanted | originals
    picked = selection.pick(leading, actual.ordered or expected.ordered)
    matches = [Match(name, originals.get(name), wanted.get(name)) for name in picked]
    left_out = [item for item in left_out if selection.takes(item.name)]
    if selection.common:
        left_out += [LeftOut(m.name, "only in actual") for m in matches if m.expected is None]
        left_out += [LeftOut(m.name, "only in expected") for m in matches if m.actual is None]
        matches = [match for match in matches if None not in match]
    if not matches:
        kind = "in common" if selection.common else "to compare"
        raise TensoropError(f"no tensors {kind} in {actual.label} and {expected.label}")
    return matches, left_out


def _only_name(dump: Dump) -> str | None:
    """The name of a dump's one tensor, leaving aside spare files."""
    names = [name for name, source in dump.sources.items() if not source.spare]
    return names[0] if len(names) == 1 else None


def _drop_spare_files(
    names: dict[str, str], dump: Dump, others: dict[str, str], other_dump: Dump
) -> list[str]:
    """Remove and list the spare files of which the other side has neither a tensor nor a copy."""
    spare = {
        name: source.file
        for name, key in names.items()
        if (source := dump.sources[key]).spare and source.file
    }
    if not spare:
        return []
    # Where one .dat or .pb is compared, the others are tensors too.
    kinds = {_kind(file) for name, file in spare.items() if name in others}
    kept: set[str | None] = {file for file in spare.values() if _kind(file) in kinds}
    kept.update(other_dump.other_files, (source.file for source in other_dump.sources.values()))
    for name, file in spare.items():
        if file not in kept:
            del names[name]
    return [file for file in dict.fromkeys(spare.values()) if file not in kept]


def _kind(file: str) -> str:
    return os.path.splitext(file)[1] or file


def _by_inner_names(names: dict[str, str], dump: Dump, others: dict[str, str]) -> dict[str, str]:
    """Lets a folder's FILE:NAME go with the other side's NAME, where that is the only choice."""
    inner = {n: dump.sources[key].inner_name for n, key in names.items() if n not in others}
    counted = {i for n, i in inner.items() if not dump.sources[names[n]].spare}
    inner = {n: i for n, i in inner.items() if not (dump.sources[names[n]].spare and i in counted)}
    uses = Counter(inner.values())
    moved = {
        n: i for n, i in inner.items() if i and i in others and i not in names and uses[i] == 1
    }
    return {moved.get(name, name): key for name, key in names.items()}
