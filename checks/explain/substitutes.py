"""Did the kernel do another job: a sibling operator, on other operands, with other parameters?"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ...ops import Job, Operator, all_operators
from ...ops.parameters import REQUIRED
from ...ops.pieces import Piece, image_axes
from ...tensors.errors import TensoropError
from ...tensors.tensor import Tensor
from ..compare.results import Settings
from ..wording import value_text
from .failure import COPIED, Failure
from .reruns import Hypothesis, running


def substitutes(failure: Failure) -> Iterator[Hypothesis]:
    for family in (_in_place, _operands, _parameters, _siblings, _groups):
        yield from family(failure)


def other_job(
    failure: Failure,
    kind: str,
    name: str,
    params: Settings | None = None,
    operands: Mapping[str, Tensor] | None = None,
    op: Operator | None = None,
    may_grow: bool = False,
) -> Iterator[Hypothesis]:
    """Nothing, unless the job can be bound and its output is like the user's."""
    job, params = failure.job, params or {}
    op, tensors = op or job.op, operands or failure.operands
    kept = {n: value for n, value in job.params.to_json().items() if n in op.parameters}
    with suppress(TensoropError):
        specs = {n: x.spec for n, x in tensors.items()}
        jobs = op.bind_outputs(specs, {**kept, **params}, job.out.quant)
        other = next((other for other in jobs if other.output == job.output), jobs[0])
        mine, theirs = job.out.shape, other.out.shape
        covers = may_grow and len(mine) == len(theirs) and np.less_equal(mine, theirs).all()
        if other.out.dtype is job.out.dtype and (mine == theirs or covers):
            hypothesis = running(kind, name, other, [tensors[n] for n in other.names])
            is_same_job = not operands and mine == theirs  # but for the parameters
            yield hypothesis._replace(settings=params) if is_same_job else hypothesis


def _in_place(failure: Failure) -> Iterator[Hypothesis]:
    """An operand that the output was to be written over."""
    job, pair = failure.job, failure.evidence.pair
    for name, x in failure.operands.items():
        if x.spec[:2] != job.out[:2]:
            continue
        yield Hypothesis("operator", f"leaving {name} as it is", job, partial(_part_of, x))
        if x.data.size <= COPIED:
            results, is_wrong = pair.expected.data, pair.block().wrong.reshape(x.shape)
            mixed = np.where(is_wrong, x.data, results)
            for words, data in (
                (f"applying {job.op.name} to {name} twice", results),
                (f"reading {name} after the right results were written over it", mixed),
            ):
                operands = failure.operands | {name: replace(x, data=data)}
                yield from other_job(failure, "overwritten", words, operands=operands)


def _part_of(x: Tensor, piece: Piece) -> Tensor:
    return x[piece.box]


def _operands(failure: Failure) -> Iterator[Hypothesis]:
    tensors, ways = failure.operands, {}
    for slot, (name, x) in enumerate(tensors.items()):
        others = {other: y for other, y in tensors.items() if other != name}
        if slot:
            ways[f"leaving out {name}"] = others
        for other in failure.job.names[slot + 1 :]:
            ways[f"exchanging {name} and {other}"] = tensors | {name: tensors[other], other: x}
        for other, y in others.items():
            if y.shape == x.shape:
                ways[f"reading {other} in place of {name}"] = tensors | {name: y}
    for words, operands in ways.items():
        yield from other_job(failure, "operand", words, operands=operands)


def _parameters(failure: Failure) -> Iterator[Hypothesis]:
    """Whole numbers. A kernel with a wrong one still fills the right shape, so the job may grow."""
    job, window = failure.job, failure.job.op.roles.window
    for name, parameter in job.op.own_parameters.items():
        value = job.params[name]
        kind = "padding" if window and name == window.padding else "parameter"
        for other in dict.fromkeys(_other_numbers(job, name, parameter.default)):
            words = f"using {name}={value_text(other)} in place of {value_text(value)}"
            for more, params in enumerate(_with_more_padding(job, {name: other})):
                jobs = other_job(failure, kind, words, params, may_grow=True)
                if found := next(jobs, None):
                    yield found._replace(settings=None) if more else found
                    break


def _with_more_padding(job: Job, params: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """As they are, and then with room at the end for windows that would no longer fit."""
    yield params
    if (window := job.op.roles.window) and not window.transposed:
        pad = params.get(window.padding, job.params[window.padding])
        for more in (1, 2, 4, 16, 64):
            after = (end + more for end in pad[window.axes :])
            yield params | {window.padding: (*pad[: window.axes], *after)}


def _other_numbers(job: Job, name: str, default: Any) -> list[Any]:
    value, axes = job.params[name], range(len(job.inputs[0].shape))
    others: list[Any] = [] if default in (None, REQUIRED) else [default]
    if type(value) is int:
        others += axes if name == "axis" else (value - 1, value + 1)
    elif type(value) is tuple and value and all(type(item) is int for item in value):
        wholes = [*others, *(tuple(item + step for item in value) for step in (-1, 1))]
        others = [*wholes, value[::-1], *((item,) * len(value) for item in value)]
        for whole in wholes:  # wrong along one axis alone
            others += [(*value[:n], item, *value[n + 1 :]) for n, item in enumerate(whole)]
        if sorted(value) == list(axes):
            others.append(tuple(np.argsort(value).tolist()))
        if name == "axes":
            others += [(axis,) for axis in axes]
    else:
        return []
    return [other for other in others if other != value]


def _siblings(failure: Failure) -> Iterator[Hypothesis]:
    own = failure.job.op
    for op in all_operators().values():
        is_family = op.declared.__module__ == own.declared.__module__
        is_sibling = op is not own and (is_family or (op.elementwise and own.elementwise))
        has_room = len(failure.inputs) <= len(op.operands) + bool(own.roles.bias)
        if not (is_sibling and has_room) or op.is_variadic:
            continue
        operands = dict(zip((p.name for p in op.operands), failure.inputs, strict=False))
        yield from other_job(failure, "operator", f"computing {op.name}", {}, operands, op)
        if "approximate" in op.parameters:
            words = f"computing {op.name} with approximate=tanh"
            yield from other_job(failure, "operator", words, {"approximate": "tanh"}, operands, op)


def _groups(failure: Failure) -> Iterator[Hypothesis]:
    job, x = failure.job, failure.inputs[0]
    groups = job.params.get("groups", 1) if job.op.terms else 1
    if groups == 1 or x.data.size * job.inputs[1].shape[0] > COPIED * groups:
        return
    filters, axis = job.inputs[1].shape[0], image_axes(job)[0]
    taken = np.arange(x.shape[axis]).reshape(groups, -1)[np.arange(filters) % groups]
    operands = failure.operands | {job.names[0]: replace(x, data=x.data.take(taken.ravel(), axis))}
    words = f"giving filter i the input of group i % {groups}, not i // {filters // groups},"
    yield from other_job(failure, "operand", words, {"groups": filters}, operands)
