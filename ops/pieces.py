"""A job as smaller jobs, each of which gives one box of its output."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ..tensors.dtypes import Array
from ..tensors.tensor import Box, Shape, Spec, Tensor
from .declaration import Alignment, Inputs, Job, Rows
from .windows import image_of, spans_of


class Piece(NamedTuple):
    box: Box  # along every axis of the whole output
    job: Job
    sources: tuple[Box, ...]  # what it reads of each operand

    def inputs(self, whole: Inputs) -> list[Tensor]:
        return [x[box] for x, box in zip(whole, self.sources, strict=True)]

    @property
    def indices(self) -> tuple[Array, ...]:
        """Of its elements in the whole output: one array for each axis, to broadcast together."""
        return np.ix_(*(np.arange(cut.start, cut.stop) for cut in self.box))


def broadcasting(job: Job) -> Alignment:
    """Operands that line up with the output's last axes, and rows that are not cut."""
    rank, reduced = len(job.out.shape), job.op.roles.reduced_axes
    axes = [range(rank - len(x.shape), rank) for x in job.inputs]
    return Alignment(axes, reduced(job) if reduced else ())


def reducing(job: Job) -> Alignment:
    """One operand, whose reduced axes the output lacks or has with size 1."""
    assert job.op.roles.reduced_axes
    reduced, rank = job.op.roles.reduced_axes(job), len(job.inputs[0].shape)
    kept = [axis for axis in range(rank) if axis not in reduced or len(job.out.shape) == rank]
    return Alignment([[None if axis in reduced else kept.index(axis) for axis in range(rank)]])


def image_axes(job: Job) -> Shape:
    """The output's axis of channels and then its spatial ones, which are the input's too."""
    return image_of(tuple(range(len(job.out.shape))), job.params)


def rows_of(job: Job, kernel: Shape) -> Rows:
    return Rows(image_axes(job)[1], job.params.stride[0], spans_of(job.params, kernel)[0])


def alignment_of(job: Job) -> Alignment:
    if job.is_divisible:
        return broadcasting(job)
    if job.op.roles.alignment and not job.arithmetic:
        return job.op.roles.alignment(job)
    return Alignment([[None] * len(x.shape) for x in job.inputs], range(len(job.out.shape)))


def aligned(job: Job, slot: int, data: Array) -> Array:
    """An array like an operand that has no axes of its own, to broadcast against the output."""
    if job.op.elementwise:
        return data
    sizes = dict(zip(alignment_of(job).axes[slot], data.shape, strict=True))
    return data.reshape([sizes.get(axis, 1) for axis in range(len(job.out.shape))])


@lru_cache(256)
def pieces(job: Job, outputs: int, inputs: int) -> list[Piece]:
    """Pieces with at most so many elements in the output and in each operand, as far as the
    operator can be cut. Those of one shape share a job, and so a backend's plan."""
    if not job.out.size:
        return []
    counts = _counts(job, outputs, inputs)
    cuts = [
        [slice(*ends) for ends in pairwise(size * part // count for part in range(count + 1))]
        for size, count in zip(job.out.shape, counts, strict=True)
    ]
    jobs = {_key(job): job}
    found = (piece_of(job, box) for box in product(*cuts))
    return [piece._replace(job=jobs.setdefault(_key(piece.job), piece.job)) for piece in found]


def piece_around(job: Job, index: Sequence[int], outputs: int, inputs: int) -> Piece:
    """The one of those `pieces` that holds an element."""
    box = []
    for at, size, count in zip(index, job.out.shape, _counts(job, outputs, inputs), strict=True):
        part = ((at + 1) * count - 1) // size
        box.append(slice(size * part // count, size * (part + 1) // count))
    return piece_of(job, tuple(box))


def taps_of(job: Job) -> int:
    """How many products make up each output of a sum of products."""
    if job.out.size and max(x.size for x in job.inputs) > 1 << 12:
        job = piece_around(job, [0] * len(job.out.shape), 1, 1).job
    assert job.op.terms
    zeros = [Tensor(np.zeros(x.shape, x.dtype.storage), x.dtype, x.quant) for x in job.inputs]
    return job.op.terms(job, zeros).taps


def _key(job: Job) -> object:
    return job.inputs, job.out, tuple(job.params.values()), job.part_of


def _counts(job: Job, outputs: int, inputs: int) -> list[int]:
    """Into how many parts to cut each axis of the output."""
    alignment, shape = alignment_of(job), job.out.shape
    most = [1 if axis in alignment.whole else size for axis, size in enumerate(shape)]
    if (rows := alignment.rows) and (window := job.op.roles.window):
        # A band reads more rows than it shares with its neighbours, and never padding alone.
        margin = rows.span + sum(job.params[window.padding])
        most[rows.axis] = max(1, shape[rows.axis] // math.ceil(2 * margin / rows.stride))
    counts = [1] * len(shape)
    tensors: list[tuple[Spec, Sequence[int | None], int]] = [(job.out, range(len(shape)), outputs)]
    tensors += [(x, axes, inputs) for x, axes in zip(job.inputs, alignment.axes, strict=True)]
    for spec, axes, limit in reversed(tensors):
        along = [a for a, size in zip(axes, spec.shape, strict=True) if a is not None and size > 1]
        for axis in sorted(along, key=lambda axis: axis in alignment.last):
            excess = math.ceil(spec.size / math.prod(counts[a] for a in along) / limit)
            counts[axis] = min(counts[axis] * max(excess, 1), most[axis])
    return counts


def piece_of(job: Job, box: Box) -> Piece:
    """`box` has a slice, with both its ends, for each of the output's leading axes."""
    alignment, params = alignment_of(job), job.params
    cuts: dict[int | None, slice] = {
        axis: cut for axis, cut in enumerate(box) if cut.stop - cut.start < job.out.shape[axis]
    }
    if (rows := alignment.rows) and rows.axis in cuts and (window := job.op.roles.window):
        height = job.inputs[0].shape[alignment.axes[0].index(rows.axis)]
        pad = list(params[window.padding])
        cuts[rows.axis], pad[0], pad[window.axes] = _band(
            cuts[rows.axis], rows, height, pad[0], pad[window.axes]
        )
        params = params | {window.padding: tuple(pad)}
    sources = tuple(
        tuple(
            cuts.get(axis, slice(None)) if size > 1 else slice(None)
            for axis, size in zip(axes, x.shape, strict=True)
        )
        for x, axes in zip(job.inputs, alignment.axes, strict=True)
    )
    if not cuts:
        return Piece(box, job, sources)
    inputs = tuple(map(_spec_within, job.inputs, sources))
    part = replace(job, inputs=inputs, params=params, out=_spec_within(job.out, box))
    if alignment.is_placed:
        part = replace(part, part_of=(job, tuple(cut.start for cut in box)))
    return Piece(box, part, sources)


def _band(cut: slice, rows: Rows, height: int, before: int, after: int) -> tuple[slice, int, int]:
    """The input's rows that these of the output read, and the padding before and after them."""
    start = cut.start * rows.stride - before
    end = (cut.stop - 1) * rows.stride + rows.span - before
    return slice(max(start, 0), min(end, height)), max(-start, 0), min(max(end - height, 0), after)


def _spec_within(spec: Spec, box: Box) -> Spec:
    return Tensor(np.broadcast_to(np.uint8(0), spec.shape), spec.dtype, spec.quant)[box].spec
