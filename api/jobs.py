"""From what a caller gives to a checked job. The Python verbs and the commands share this."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..ops import Job, Operator, find_operator
from ..ops.declaration import OUT, only_job
from ..ops.scaling import part_name, scales_as_operands
from ..tensors.errors import TensoropError, about, unknown
from ..tensors.quant import parse_quant
from ..tensors.tensor import Spec, Tensor
from .arguments import tensor_of

_REMEMBERED = 1024
_jobs: dict[object, Sequence[Job]] = {}  # backends keep their plans for as long as a job lives


def bind_call(
    op: str, positional: Sequence[Any], keywords: Mapping[str, Any], quant: Mapping[str, Any] | None
) -> tuple[Sequence[Job], list[Tensor]]:
    """A call's jobs and their operands.

    Once large arrays have emptied the caches, each step of binding takes microseconds, so a call
    on plain arrays is recognized by their headers.
    """
    headers = [(x.dtype, x.shape) for x in positional if type(x) is np.ndarray]
    is_plain = len(headers) == len(positional) and not _names_operands(op, *keywords)
    key = _key(op, headers, keywords, quant) if is_plain else None
    if jobs := _jobs.get(key):
        pairs = zip(positional, jobs[0].inputs, strict=True)
        return jobs, [Tensor(x, spec.dtype, spec.quant) for x, spec in pairs]
    named, params = split_arguments(find_operator(op), positional, keywords)
    jobs = bind_outputs(op, named, params, quant)
    tensors = operands(jobs[0], named)
    if key and [id(x.data) for x in tensors] == list(map(id, positional)):
        _jobs[key] = jobs
    return jobs, tensors


@lru_cache(_REMEMBERED)
def _names_operands(op: str, *keywords: str) -> bool:
    return any(map(find_operator(op).has_operand, keywords))


def _key(op: str, headers: Iterable[object], params: object, quant: object) -> object:
    """What a job is remembered by, or None if it cannot be."""
    try:
        # Unlike equality, a pickle tells 1, True and 1.0 apart, and 0.0 from -0.0.
        return (op, *headers, pickle.dumps((params, quant)) if params or quant else None)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


def split_arguments(
    op: Operator, positional: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A call's operands by name and in the declared order, and its other keywords."""
    named: dict[str, Any] = {}
    params: dict[str, Any] = {}
    for name, value in keywords.items():
        if op.has_operand(name):
            named[name] = value
        else:
            params[name] = value
    given = op.name_operands(positional, named)
    return {name: tensor_of(value) for name, value in given.items()}, params


def bind_outputs(
    op: str,
    inputs: Mapping[str, Tensor],
    params: Mapping[str, Any],
    quant: Mapping[str, Any] | None,
) -> Sequence[Job]:
    """A job for each output. `quant` overrides what the inputs carry, and None there removes it."""
    if isinstance(quant, Mapping):
        inputs = {n: Tensor(x.data, x.dtype) if n in quant else x for n, x in inputs.items()}
    inputs, params = scales_as_operands(find_operator(op), inputs, params)
    specs = {name: x.spec for name, x in inputs.items()}
    if (key := _key(op, specs.items(), params, quant)) is None:
        return _bind(op, specs, params, quant or {})
    if (jobs := _jobs.get(key)) is None:
        if len(_jobs) >= _REMEMBERED:
            _jobs.clear()
        jobs = _jobs[key] = _bind(op, specs, params, quant or {})
    return jobs


def bind(
    op: str, inputs: Sequence[Tensor], params: Mapping[str, Any], quant: Mapping[str, Any] | None
) -> Job:
    """The job of an operator with one output, for inputs in the declared order."""
    return only_job(bind_outputs(op, find_operator(op).name_operands(inputs, {}), params, quant))


def _bind(
    op: str, specs: dict[str, Spec], params: Mapping[str, Any], quant: Mapping[str, Any]
) -> Sequence[Job]:
    if not isinstance(quant, Mapping):
        raise TensoropError("quant maps operand names, and out, to their quantization")
    out_quant = None
    for name, value in quant.items():
        if name != OUT and name not in specs:
            raise unknown("operand to quantize", name, [*specs, OUT])
        with about(f"quantization of {name}"):
            parsed = None if value is None else parse_quant(value)
            if name == OUT:
                out_quant = parsed
                continue
            specs[name] = spec = specs[name]._replace(quant=parsed)
            if parsed:
                parsed.check(spec.dtype, spec.shape)
    jobs = find_operator(op).bind_outputs(specs, params, out_quant)
    return [job.with_options(params) for job in jobs]


def operands(job: Job, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """The inputs in the job's order, carrying the quantization that it gives them."""
    if len(inputs) < len(job.names):  # its other operands are block scales
        coded = {n: x for n, x in inputs.items() if part_name(job.op, n, "scale") in job.names}
        others = {n: Tensor(x.data, x.dtype) for n, x in inputs.items()}
        inputs, _ = scales_as_operands(job.op, {**others, **coded}, {})
    return [Tensor(inputs[name].data, x.dtype, x.quant) for name, x in job.specs.items()]
