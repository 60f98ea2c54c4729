"""Was an operand misread: at other indices, as another type, or with other scales?"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, permutations

import numpy as np

from ...ops.accuracy import Summed
from ...ops.pieces import Piece, alignment_of
from ...tensors.dtypes import INT8, INT16, UINT8, Array, DType, signed, unsigned
from ...tensors.quant import Quant
from ...tensors.rounding import saturate
from ...tensors.tensor import Shape, Tensor, dense_strides
from ..compare.elements import take_flat
from ..compare.precision import narrowings_of
from ..validate.engines import PLAIN
from ..validate.variants import with_input
from .alterations import Change, on_data, with_operands
from .failure import TILES, Failure
from .origins import LAYOUTS
from .reruns import Hypothesis, running, varying

Index = Sequence[Array]
Addresses = Callable[[Index], Array]  # where each element is looked for; a zero if not in memory
Slots = tuple[int, ...]  # of the operands that are misread alike


def other_values(failure: Failure) -> Iterator[Hypothesis]:
    for slot in reversed(range(len(failure.inputs))):
        yield from (*_scales(failure, slot), *_types(failure, slot))


def other_places(failure: Failure) -> Iterator[Hypothesis]:
    """The simplest kinds first, each for every operand, since the first that fits is reported."""
    shapes = [x.shape for x in failure.inputs]
    groups: list[Slots] = [(slot,) for slot in reversed(range(len(shapes)))]
    for shape in shapes:  # those of one shape after the first operand, such as k and v
        groups.append(tuple(slot for slot in range(1, len(shapes)) if shapes[slot] == shape))
    for family in (_layouts, _broadcasts, _indices, _pitches):
        for slots in dict.fromkeys(filter(None, groups)):
            if math.prod(shapes[slots[0]]) > 1:
                yield from family(failure, slots)


def _reading(
    failure: Failure, slots: Slots, name: str, read: Callable[[int, Piece], Array]
) -> Hypothesis:
    """`read(slot, piece)` gives the elements that a piece takes for its share of an operand."""

    def compute(piece: Piece) -> Tensor:
        inputs = piece.inputs(failure.inputs)
        for slot in slots:
            inputs[slot] = replace(inputs[slot], data=read(slot, piece))
        return PLAIN.output(replace(piece.job, inputs=tuple(x.spec for x in inputs)), inputs)

    return Hypothesis("operand", name, failure.job, compute)


def _addressed(failure: Failure, slots: Slots, name: str, addresses: Addresses) -> Hypothesis:
    def read(slot: int, piece: Piece) -> Array:
        whole = failure.inputs[slot].data
        axes = zip(whole.shape, piece.sources[slot], strict=True)
        index = np.ix_(*(np.arange(*cut.indices(size)) for size, cut in axes))
        found = np.broadcast_to(addresses(index), piece.job.inputs[slot].shape)
        inside = (found >= 0) & (found < whole.size)
        return np.where(inside, take_flat(whole, found * inside), np.zeros((), whole.dtype))

    return _reading(failure, slots, name, read)


def _described(failure: Failure, slots: Slots) -> tuple[str, Shape]:
    return " and ".join(failure.job.names[slot] for slot in slots), failure.inputs[slots[0]].shape


def _address(strides: Sequence[int], index: Index) -> Array:
    return np.asarray(sum(map(np.multiply, index, strides)))


def _layouts(failure: Failure, slots: Slots) -> Iterator[Hypothesis]:
    name, shape = _described(failure, slots)
    strides = dense_strides(shape)

    def misread(order: Shape, index: Index) -> Array:
        stored = [shape[axis] for axis in order]
        return _address(dense_strides(stored), [index[axis] for axis in order])

    def repacked(order: Shape, index: Index) -> Array:
        stored = [shape[axis] for axis in order]
        moved = np.unravel_index(_address(strides, index), stored)
        return _address([strides[axis] for axis in order], moved)

    orders: dict[Shape, Shape] = {}  # one for each order of the axes that are longer than 1
    every = islice(permutations(range(len(shape))), 24)
    for order in sorted(every, key=lambda order: order not in LAYOUTS):
        orders.setdefault(tuple(axis for axis in order if shape[axis] > 1), order)
    ways = {misread: "reading {} as if stored {}", repacked: "storing {} {}, but not so reading,"}
    for way, text in ways.items():
        for moved, order in orders.items():
            if list(moved) != sorted(moved):
                words = f"with axes in the order {order}{LAYOUTS.get(order, '')}"
                words = text.format(name, "transposed" if len(shape) == 2 else words)
                yield _addressed(failure, slots, words, partial(way, order))


def _sizes(failure: Failure) -> set[int]:
    """Those that a kernel has at hand, and may take for one another."""
    job = failure.job
    sizes = {size for spec in (*job.inputs, job.out) for size in spec.shape}
    return {n for n in (*sizes, *job.params.values()) if type(n) is int and n > 1}


def _index_errors(failure: Failure, length: int) -> Iterator[tuple[str, Array]]:
    """What a kernel may take for each index i of an axis."""
    i = np.arange(length)
    yield "index 0 for every i", 0 * i
    yield "index i + 1", i + 1
    yield "index i - 1", i - 1
    yield f"index {length - 1} - i", i[::-1]
    divisors = {size for size in _sizes(failure) if length % size == 0}
    for tile in sorted({*TILES, *divisors, *(length // size for size in divisors)}):
        if 1 < tile < length:
            yield f"index i % {tile}", i % tile
            yield f"index i // {tile}", i // tile
            yield f"the first index of each {tile}", i - i % tile
            yield f"index i - {tile}, a tile behind,", np.where(i < tile, i, i - tile)
    for lanes in (n for n in TILES[:5] if n <= length):
        order = np.arange(lanes).reshape(-1, 2).T.ravel()
        ways = {"reversed": lanes - 1 - np.arange(lanes)}
        if lanes > 2:
            ways["with the even lanes first"] = order
            ways["with its halves interleaved"] = order.argsort()
        for words, taken in ways.items():
            moved = np.where(i < length - length % lanes, i - i % lanes + taken[i % lanes], i)
            yield f"each run of {lanes} indices {words}", moved


def _indices(failure: Failure, slots: Slots) -> Iterator[Hypothesis]:
    name, shape = _described(failure, slots)

    def addresses(axis: int, taken: Array, index: Index) -> Array:
        moved = [taken[at] if other == axis else at for other, at in enumerate(index)]
        return _address(dense_strides(shape), moved)

    for axis, length in enumerate(shape):
        if 1 < length <= 1 << 20:
            along = f" along axis {axis}" if len(shape) > 1 else ""
            for words, taken in _index_errors(failure, length):
                text = f"reading {name}{along} at {words}"
                yield _addressed(failure, slots, text, partial(addresses, axis, taken))


def _pitches(failure: Failure, slots: Slots) -> Iterator[Hypothesis]:
    name, shape = _described(failure, slots)
    right, sizes = dense_strides(shape), _sizes(failure)

    def unpadded(padded: Shape, index: Index) -> Array:
        at = np.unravel_index(_address(right, index), padded)
        return np.where((np.stack(at, -1) < shape).all(axis=-1), _address(right, at), -1)

    def unstrided(axis: int, tile: int, index: Index) -> Array:
        return np.asarray(_address(right, index) - index[axis] // tile * tile * (right[axis] - 1))

    def wrapped(limit: int, index: Index) -> Array:
        return _address(right, index) % limit

    for axis, length in enumerate(shape):
        roundings = {length + -length % tile for tile in TILES[:7]}
        for pitch in sorted({*sizes, *roundings, length - 1, length + 1} - {length, 0}):
            taken = (*shape[:axis], pitch, *shape[axis + 1 :])
            if math.prod(shape[:axis]) > 1:
                text = f"a pitch of {pitch} in place of {length} for axis {axis} of {name}"
                yield _addressed(failure, slots, text, partial(_address, dense_strides(taken)))
                if pitch in roundings:
                    text = f"padding axis {axis} of {name} to {pitch}, but stepping by {length},"
                    yield _addressed(failure, slots, text, partial(unpadded, taken))
    specs = (*failure.job.inputs, failure.job.out)
    known = {stride for spec in specs for stride in dense_strides(spec.shape)} | sizes
    for axis, length in enumerate(shape):
        for tile in (tile for tile in TILES if tile < length and right[axis] > 1):
            text = f"advancing {name} by {tile} for each tile of axis {axis}, without the stride,"
            yield _addressed(failure, slots, text, partial(unstrided, axis, tile))
        for stride in sorted(known - {right[axis]}) if length > 1 else ():
            text = f"a stride of {stride:,} in place of {right[axis]:,} for axis {axis} of {name}"
            strides = [*right[:axis], stride, *right[axis + 1 :]]
            yield _addressed(failure, slots, text, partial(_address, strides))
    if (axis := len(shape) - 3) >= 0 and math.prod(shape[:-2]) > 1:
        for plane in sorted({a * b for a in sizes for b in sizes} - {right[axis]}):
            text = f"a size of {plane:,} in place of {right[axis]:,} for each plane of {name}"
            strides = [s // right[axis] * plane if a <= axis else s for a, s in enumerate(right)]
            yield _addressed(failure, slots, text, partial(_address, strides))
    for width in (8, 15, 16):
        if math.prod(shape) > 2**width:
            text = f"an offset into {name} that wraps at 2^{width}"
            yield _addressed(failure, slots, text, partial(wrapped, 2**width))


def _broadcasts(failure: Failure, slots: Slots) -> Iterator[Hypothesis]:
    """A vector that is applied along another axis of the output, or by the flat index."""
    job, (name, shape) = failure.job, _described(failure, slots)
    size, out = math.prod(shape), job.out.shape
    if not job.op.elementwise or job.op.roles.alignment or not max(shape) == size < job.out.size:
        return

    def read(strides: Sequence[int], slot: int, piece: Piece) -> Array:
        return take_flat(failure.inputs[slot].data, _address(strides, piece.indices) % size)

    own = [axis for axis, n in zip(alignment_of(job).axes[slots[0]], shape, strict=True) if n > 1]
    ways = {f"axis {a} of the output": np.eye(len(out), dtype=int)[a] for a in range(len(out))}
    del ways[f"axis {own[0]} of the output"]
    ways[f"the output's flat index modulo {size}"] = np.array(dense_strides(out))
    for words, strides in ways.items():
        text = f"indexing {name} by {words}"
        yield _reading(failure, slots, text, partial(read, strides.tolist()))


def _types(failure: Failure, slot: int) -> Iterator[Hypothesis]:
    job = failure.job
    name, (dtype, _, quant) = job.names[slot], job.inputs[slot]

    def changed(kind: str, words: str, change: Change) -> Hypothesis:
        return varying(failure, with_operands(kind, words, change, name))

    def coded(kind: str, words: str, change: Callable[[Array], Array]) -> Hypothesis:
        return changed(kind, words, on_data(lambda x: _wrapped(dtype, change(x.astype(np.int64)))))

    if dtype.is_float:  # TF32 has float16's digits, so that comes first
        for narrowing in sorted(narrowings_of(dtype), key=lambda narrowing: narrowing.family.size):
            yield changed("precision", f"using {name} {narrowing}", narrowing.tensor)
    if not dtype.is_integer or dtype.padding:
        return
    for narrow in (INT8, UINT8, INT16):
        if narrow.size < dtype.size:
            yield coded("overflow", f"cutting {name} to {narrow}", partial(_wrapped, narrow))
            saturated = partial(saturate, dtype=narrow)
            yield coded("overflow", f"saturating {name} to {narrow}", saturated)
    if slot and not quant and name != job.op.roles.bias:  # indices or lengths
        for step in (1, -1):
            yield coded("operand", f"using {name} {step:+}", partial(np.add, step))
        for tile in TILES:
            for way, words in ((-1, "up"), (1, "down")):
                text = f"rounding {name} {words} to a multiple of {tile}"
                yield coded("operand", text, partial(_rounded, way * tile))
    if dtype.size > 2:
        return
    other = unsigned(dtype.size) if dtype.min else signed(dtype.size)
    top_bit = 2 ** (dtype.bits - 1)
    yield coded("operand", f"flipping the top bit of {name}", partial(np.add, top_bit))
    # Other operators give elements of their operand as they are, and so must have its type.
    computes = job.op.elementwise or isinstance(job.op.accuracy, Summed)
    if job.op.terms or (computes and (quant or job.out.dtype.is_float) and not job.arithmetic):
        yield changed("operand", f"reading {name} as {other}", partial(_viewed, other))
        for narrow in (dtype, other) if quant and any(quant.zero_point) else ():
            text = f"keeping {name} less its zero point in {narrow}, where it wraps,"
            yield changed("overflow", text, partial(_centred, narrow))
    elif job.out.dtype is dtype and len(job.inputs) == 1 and "to" not in job.params:
        yield _in_other_type(failure, other)


def _wrapped(dtype: DType, codes: Array) -> Array:
    return np.asarray(codes).astype(dtype.storage)


def _rounded(step: int, values: Array) -> Array:
    return np.asarray(values - values % step)


def _viewed(dtype: DType, x: Tensor) -> Tensor:
    return Tensor(x.dense().view(dtype.storage), dtype, x.quant)


def _centred(dtype: DType, x: Tensor) -> Tensor:
    assert x.quant
    codes = _wrapped(dtype, x.data - x.quant.zero_points(x.data.ndim))
    return Tensor(codes, dtype, replace(x.quant, zero_point=(0,)))


def _in_other_type(failure: Failure, other: DType) -> Hypothesis:
    dtype = failure.job.out.dtype

    def compute(piece: Piece) -> Tensor:
        given = piece.inputs(failure.inputs)
        inputs = [_viewed(other, x) if x.dtype is dtype else x for x in given]
        out = piece.job.out._replace(dtype=other)
        job = replace(piece.job, inputs=tuple(x.spec for x in inputs), out=out)
        return _viewed(dtype, PLAIN.output(job, inputs))

    return Hypothesis("operand", f"working in {other} in place of {dtype}", failure.job, compute)


def _scales(failure: Failure, slot: int) -> Iterator[Hypothesis]:
    job, x = failure.job, failure.inputs[slot]
    if type(quant := x.quant) is not Quant or quant.fractional_bits is not None:
        return
    name = job.names[slot]

    def hypothesis(kind: str, words: str, values: Sequence[float]) -> Hypothesis:
        altered = replace(x, quant=replace(quant, **{kind: tuple(values)}))  # type: ignore[arg-type]
        return running(kind, words, *with_input(job, failure.inputs, slot, altered))

    for kind in ("scale", "zero_point"):
        values, noun = np.array(getattr(quant, kind)), kind.replace("_", " ")
        for words, taken in _index_errors(failure, values.size) if values.size > 1 else ():
            words = f"taking the {noun} of {name}, for channel i, at {words}"
            if not taken.any():
                words = f"using channel 0's {noun} of {name} for every channel"
            yield hypothesis(kind, words, values.take(taken, mode="clip").tolist())
        for other, spec in (*job.specs.items(), ("out", job.out)):
            theirs = getattr(spec.quant, kind, ())
            if len(theirs) == 1 and theirs != getattr(quant, kind):
                words = f"using the {noun} of {other} for {name}"
                yield hypothesis(kind, words, theirs * values.size)
