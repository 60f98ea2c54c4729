"""Replaying a model from its dump."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..checks.compare.matching import Selection
from ..checks.compare.results import doubt_valueless
from ..checks.compare.tolerance import Tolerance
from ..checks.progress import Progress, no_progress
from ..checks.report.model import ModelReport, NodeReport
from ..checks.wording import listed
from ..models.dumped import Dumped, match_names, sanitized
from ..models.goldens import save_failure
from ..models.graph import Graph
from ..models.reading import open_model
from ..models.spans import settle_spans
from ..models.unrounded import settle_unrounded
from ..models.verdicts import (
    conditions,
    node_reports,
    settle_layout,
    settle_profiles,
    settle_rounding,
)
from ..models.walk import Walk
from ..ops import find_operator
from ..tensors.dumps import Dump
from ..tensors.errors import Note, TensoropError, unknown
from ..tensors.float_environment import with_subnormals
from .arguments import Path, Several, several
from .comparing import dump_of


@with_subnormals
def replay(
    model: Path,
    dump: Any,
    *,
    inputs: Any = None,
    rename: Several = None,
    profile: str | None = None,
    allow_unchecked: bool = False,
    save: Path | None = None,
    explain: bool = True,
    progress: Progress = no_progress,
    **tolerance: Any,
) -> ModelReport:
    """Recompute each node of an ONNX or TFLite model from the dumped tensors, and judge its output.

    `dump` is a mapping of names to arrays, a file or a folder. `inputs` maps the model's inputs
    that it lacks to arrays or files. Failed nodes are written to the folder `save`, as goldens.
    The other keywords are the options of `tensorop replay`.
    """
    if not isinstance(model, str | os.PathLike):
        raise TensoropError(f"the model is the path of its file, not a {type(model).__name__}")
    limits, graph = Tolerance.parse(tolerance), open_model(os.fspath(model))
    profiles = profiles_to_try(graph, profile)
    tensors = dump_of(dump, "the dump")
    matches = match_names(graph, tensors, Selection(rename=several(rename)))
    if matches.keys() <= set(graph.inputs):
        raise TensoropError(
            f"nothing in {tensors.label} ({listed(list(tensors.sources), 3)}) is named as a "
            f"node's output is ({listed(graph.nodes[-1].outputs, 1)}); use --rename"
        )
    given = given_inputs(graph, inputs)
    places = {name: (tensors, key) for name, (key, _) in matches.items()} | given
    walk = Walk(graph, Dumped(places), limits, profiles, explain).run(progress)
    walk, fitting = settle_profiles(settle_rounding(settle_layout(walk)))
    settle_unrounded(walk)
    settle_spans(walk)
    doubt_valueless([check.report for check in walk.checks])
    nodes = node_reports(walk)
    if save is not None:
        _save_failures(os.fspath(save), walk, nodes)
    ways = Counter(how for _, how in matches.values()) + walk.dumped.forms
    matching = f"{len(matches):,} of the model's {len(graph.tensors):,} tensors: "
    matching += ", ".join(f"{n:,} {how}" for how, n in ways.items())
    matched = {name: key for name, (key, _) in matches.items()}
    # A dump of everything has the constants too, which would crowd out a misnamed tensor.
    used, constants = set(matched.values()), set(map(sanitized, graph.constants))
    unused = (key for key in tensors.sources if key not in used)
    unmatched = [key for key in unused if sanitized(graph.aliases.get(key, key)) not in constants]
    unrounded = sum(bool(check.reads_wider) for check in walk.checks)
    allow_unchecked = allow_unchecked and not walk.is_damaged
    report = ModelReport(nodes, matched, unmatched, matching, fitting, unrounded, allow_unchecked)
    report.conditions = conditions(walk) if explain else []
    return report


def _save_failures(folder: str, walk: Walk, nodes: list[NodeReport]) -> None:
    try:
        for check in walk.checks:
            node = nodes[check.index]
            if check.case and node.tensor is check.report:
                node.golden, node.rerun = save_failure(folder, check.index, node.name, *check.case)
    except TensoropError as error:  # the verdict stands without them
        warnings.warn(Note(f"failed nodes were not saved: {error}"), stacklevel=1)


def profiles_to_try(graph: Graph, profile: str | None) -> list[str]:
    """The one that is named, or else all, with that of the format's usual runtime first."""
    parameter = find_operator("conv2d").parameters["profile"]
    if profile:
        return [parameter.parse(profile)]
    return list(dict.fromkeys([graph.profile, *parameter.choices]))


def given_inputs(graph: Graph, inputs: Any) -> dict[str, tuple[Dump, str]]:
    """Where each input lies. That of a model with only one needs no name."""
    if inputs is None:
        return {}
    places = {}
    for name, value in (inputs if isinstance(inputs, Mapping) else {"": inputs}).items():
        if not name and len(graph.inputs) != 1:
            raise TensoropError(f"the model takes {listed(graph.inputs, 8)}; give NAME=FILE")
        if (name := name or graph.inputs[0]) not in graph.inputs:
            raise unknown("input", name, graph.inputs)
        dump = dump_of(value, name)
        if len(dump.sources) != 1 and name not in dump.sources:
            raise TensoropError(f"{dump.label} holds several tensors; pick one as FILE:NAME")
        places[name] = dump, name if name in dump.sources else next(iter(dump.sources))
    return places
