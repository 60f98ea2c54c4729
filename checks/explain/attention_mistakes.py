"""Known mistakes of attention, rope and the gated activations."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ...ops import Job, find_operator
from ...ops.accuracy import Attended, Rotated
from ...ops.declaration import Inputs
from ...ops.reference.attention import Block, attend, head_axes, powers
from ...tensors.dtypes import BOOL, Array
from ...tensors.rounding import encode
from ..compare.results import Settings
from ..validate.variants import Setup, Variant
from .alterations import on_data, on_values, with_operands, with_parameters
from .failure import tile_paddings

_TILES = (16, 32, 64, 128)  # keys that kernels take at a time
_OTHER_GATE = {"swiglu": "geglu", "geglu": "swiglu"}


def attention_mistakes(job: Job) -> Iterator[Variant]:
    if isinstance(job.accuracy, Attended):
        for kind, name, settings in _parameters(job):
            yield from with_parameters(job, kind, name, settings)
        yield from (*_operands(job), *_rescalings(job))
    if isinstance(job.accuracy, Rotated):
        yield with_operands("parameter", "rotating the other way", on_values(np.negative), "sin")
    if other := _OTHER_GATE.get(job.op.name):
        yield Variant(
            "activation",
            "applying the activation to up instead of gate",
            setup=lambda job, inputs: (replace(job, inputs=job.inputs[::-1]), inputs[::-1]),
        )
        yield Variant(
            "activation",
            f"computing {other}",
            setup=lambda job, inputs: (find_operator(other).bind(job.inputs, {}), inputs),
        )


def _parameters(job: Job) -> Iterator[tuple[str, str, Settings]]:
    """The kind, the name and the settings of each. Other corners and pairings are tried anyway."""
    params = job.params
    yield "parameter", "leaving out the scale", {"scale": 1}
    yield "parameter", "a scale of 1 / depth", {"scale": 1 / job.inputs[0].shape[3]}
    if params.softcap:
        yield "parameter", "leaving out softcap", {"softcap": 0}
    if params.window:
        left, right = params.window
        yield "mask", "leaving out the window", {"window": (-1, -1)}
        for step, word in ((-1, "fewer"), (1, "more")):
            for name, window in (
                ("to the left", (left + step, right)),
                ("on each side", (left + step, right + step)),
            ):
                yield "mask", f"a window of one key {word} {name}", {"window": window}
    from_end = params.causal == "bottom_right" and params.offset is None
    if params.causal != "none" and not (from_end and job.slot("lengths")):
        queries, keys = (x.shape[head_axes(params)[2]] for x in job.whole.inputs[:2])
        offset = keys - queries if from_end else params.offset or 0
        yield "mask", "a causal mask that hides each query's own key", {"offset": offset - 1}
        yield "mask", "a causal mask that shows one key too many", {"offset": offset + 1}


def _operands(job: Job) -> Iterator[Variant]:
    _, head_axis, key_axis, _ = head_axes(job.params)
    heads, k = job.whole.out.shape[head_axis], job.inputs[1]
    key_heads, keys = k.shape[head_axis], k.shape[key_axis]
    if 1 < key_heads < heads:
        cycled = on_data(partial(np.take, indices=np.arange(heads) % key_heads, axis=head_axis))
        name = f"giving head h the keys of head h % {key_heads}, not h // {heads // key_heads},"
        yield with_operands("heads", name, cycled, "k", "v")
    if mask := job.specs.get("mask"):
        blank = on_data(np.ones_like if mask.dtype is BOOL else np.zeros_like)
        yield with_operands("mask", "leaving out the mask", blank, "mask")
        if mask.dtype is BOOL:
            yield with_operands("mask", "hiding where the mask is true", on_data(np.invert), "mask")
    if job.slot("lengths"):
        name = "leaving the keys past the lengths unmasked"
        yield with_operands("padding", name, on_data(lambda x: np.full(x.shape, keys)), "lengths")
    elif not mask and job.params.causal == "none":
        for count in tile_paddings(keys, _TILES):
            widths = [(0, count if axis == key_axis else 0) for axis in range(4)]
            name = f"padding the keys with zeros to {keys + count} and leaving those unmasked"
            padded = on_data(partial(np.pad, pad_width=widths))
            yield with_operands("padding", name, padded, "k", "v")


def _rescalings(job: Job) -> Iterator[Variant]:
    keys = job.inputs[1].shape[head_axes(job.params)[2]]
    for tile in (tile for tile in _TILES if tile < keys):
        for is_sum_right, what in ((True, "the output"), (False, "the output or the sum")):
            name = f"not rescaling {what} between tiles of {tile} keys"
            yield Variant("rescaling", name, setup=partial(_unrescaled, tile, is_sum_right))


def _unrescaled(tile: int, is_sum_right: bool, job: Job, inputs: Inputs) -> Setup:
    def weigh(block: Block, scores: Array) -> Array:
        ends = np.minimum((block.keys // tile + 1) * tile - 1, block.keys[-1]) - block.keys[0]
        running = np.maximum.accumulate(scores, axis=1)
        weights = powers(scores, running[:, ends])
        terms = powers(scores, running[:, -1:]) if is_sum_right else weights
        return np.asarray(weights / np.maximum(terms.sum(axis=1, keepdims=True), 1))

    def reference(job: Job, inputs: Inputs) -> Array:
        return encode(attend(job, inputs, weigh), job.out.dtype)

    return replace(job, op=replace(job.op, reference=reference)), inputs
