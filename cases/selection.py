"""Finding the cases in suites, goldens and folders, and choosing among them."""

import os
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ..checks.wording import count
from ..tensors.dumps import natural_key
from ..tensors.errors import TensoropError, about, unknown
from ..tensors.files import open_file
from ..tensors.folders import walk_files
from ..tensors.formats import SAFETENSORS, recognize
from . import unfinished
from .goldens import GoldenEntry, is_golden
from .suites.expansion import TAGS, Suite, SuiteEntry, load_suite
from .suites.recipes import seed_of
from .suites.settings import plan_case

Entry = SuiteEntry | GoldenEntry  # a case that is named, but not yet loaded


@dataclass(frozen=True)
class Filter:
    """A case must match one of `only` and have one of `tags`, where those are given."""

    only: Sequence[str] = ()
    tags: Sequence[str] = ()
    shard: tuple[int, int] = (1, 1)

    @staticmethod
    def parse(
        only: Sequence[str] | None, tags: Sequence[str] | None, shard: str | None
    ) -> "Filter":
        for tag in tags or ():
            if tag not in TAGS:
                raise unknown("tag", tag, TAGS)
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "1/1" if shard is None else shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise TensoropError(f"a shard is K/N with K from 1 to N, not {shard!r}")
        return Filter(only or (), tags or (), (int(match[1]), int(match[2])))

    def globs_matching(self, name: str) -> set[str]:
        return {glob for glob in self.only if name == glob or fnmatchcase(name, glob)}

    def takes(self, case: Entry) -> bool:
        index, shards = self.shard
        return (
            any(tag in case.tags for tag in self.tags or TAGS)
            and (not self.only or bool(self.globs_matching(case.name)))
            and (shards == 1 or seed_of(case.name) % shards == index - 1)
        )


class Entries:
    """The chosen cases. Suites are expanded anew for each pass, so memory does not grow with them.

    Making this checks names, filters and every setting, before any work is done.
    """

    def __init__(self, paths: Sequence[str], chosen: Filter, goldens: bool = True) -> None:
        self._sources: list[Suite | GoldenEntry] = []
        self._chosen, self.count = chosen, 0
        kinds = "suites or goldens" if goldens else "suites"
        if not paths:
            raise TensoropError(f"no {kinds} were named")
        for path in paths:
            # Passing over a folder of outputs that lacks its --actual would check numba instead.
            if not (found := list(_sources(path, chosen, goldens))):
                raise TensoropError(f"no {kinds} in {path}")
            self._sources += found
        unmatched, hashes = set(chosen.only), array("q")
        checked: set[int] = set()
        for case in self._every():
            unmatched -= chosen.globs_matching(case.name)
            taken = chosen.takes(case)
            if taken:
                self.count += 1
            if isinstance(case, SuiteEntry):
                hashes.append(hash(case.name))
                if taken and not checked.issuperset(map(id, case.choices)):
                    checked.update(map(id, case.choices))  # each is tried in one case at least
                    plan_case(case)
        self._refuse_namesakes(np.sort(np.frombuffer(hashes, np.int64)))
        if unmatched:  # a misspelt name must not pass for a check that was made
            raise unknown("case", min(unmatched), (c.name for c in islice(self._every(), 2000)))

    def __iter__(self) -> Iterator[Entry]:
        return filter(self._chosen.takes, self._every())

    def of_suites(self) -> Iterator[SuiteEntry]:
        return (entry for entry in self if isinstance(entry, SuiteEntry))

    def in_every_shard(self) -> Iterator[Entry]:
        return filter(replace(self._chosen, shard=(1, 1)).takes, self._every())

    def _every(self) -> Iterator[Entry]:
        return chain.from_iterable(s if isinstance(s, Suite) else (s,) for s in self._sources)

    def _refuse_namesakes(self, hashes: np.ndarray[tuple[int], np.dtype[np.int64]]) -> None:
        repeated = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist())
        paths: dict[str, str] = {}
        if not repeated:
            return
        for case in self._every():
            if isinstance(case, SuiteEntry) and hash(case.name) in repeated:
                if case.name in paths:
                    raise TensoropError(
                        f"{' and '.join(sorted({paths[case.name], case.path}))}: two cases are "
                        f"named {case.name}; remove a repeated value, or give their groups names"
                    )
                paths[case.name] = case.path


def _sources(path: str, chosen: Filter, goldens: bool) -> Iterator[Suite | GoldenEntry]:
    named = not os.path.isdir(path)
    with about(path):
        files = [path] if named else sorted(walk_files(path), key=natural_key)
    for name in files:
        if name.endswith(unfinished.SUFFIX):
            if goldens:
                _refuse_unfinished(name, chosen)
        elif recognize(name) is SAFETENSORS:
            if goldens and is_golden(file := open_file(name)):
                tags = file.metadata.get("tags")
                known = [tag for tag in TAGS if isinstance(tags, list) and tag in tags]
                yield GoldenEntry(name, _stem(name), known or TAGS[:1])
            elif named:
                raise TensoropError(
                    f"{name}: holds {'no case' if goldens else 'tensors'}, and is no suite"
                )
        elif named or name.lower().endswith(".toml"):
            yield load_suite(name)


def _refuse_unfinished(note: str, chosen: Filter) -> None:
    absent = filter(chosen.takes, unfinished.missing(note))
    if first := next(absent, None):
        raise TensoropError(
            f"the goldens are incomplete: a run of `golden` has not finished and left "
            f"{count(1 + sum(1 for _ in absent), 'file')} lacking, from {first.path} on. "
            f"Run it again, or delete {note} to check the others alone"
        )


def _stem(path: str) -> str:
    return re.sub(r"(?i)\.safetensors$", "", Path(path).name)
