"""Elements for which a simulator wrote x or z. Each is a mismatch, whatever the tolerance."""

from dataclasses import replace

import numpy as np

from ...tensors.dtypes import Array
from ...tensors.rounding import encode
from ...tensors.tensor import Tensor, TextTensor, index_of
from ..wording import count
from .elements import Pair
from .results import Finding, TensorReport
from .statistics import FIRST_MISMATCHES, Element


def has_unknowns(*tensors: Tensor) -> bool:
    return any(_unknown(tensor) is not None for tensor in tensors)


def with_wrong_values(pair: Pair) -> Pair:
    """The pair with a value in each such place that is as far as can be from the other side's."""
    if not has_unknowns(pair.actual, pair.expected):
        return pair
    actual = _filled(pair.actual, pair.expected)
    return replace(pair, actual=actual, expected=_filled(pair.expected, actual))


def count_unknowns(pair: Pair, report: TensorReport) -> None:
    """Name them in a failure's report, and add those whose wrong values the rule forgave."""
    for side, tensor in (("actual", pair.actual), ("expected", pair.expected)):
        if (unknown := _unknown(tensor)) is None:
            continue
        assert report.tally and report.statistics
        places = np.flatnonzero(unknown)
        forgiven = places[~pair.take(places).wrong]
        report.unknown += places.size
        report.tally.mismatches += forgiven.size
        first = report.statistics.first + [_element(pair, at) for at in forgiven[:FIRST_MISMATCHES]]
        report.statistics.first = sorted(first)[:FIRST_MISMATCHES]
        text = (
            f"{count(places.size, 'element')} of {side} with x or z digits, the first at "
            f"{list(_element(pair, places[0]).at)}: never written, or computed from such a value. "
            "The values shown for them are made up."
        )
        report.findings.append(Finding("unknown", text))


def _element(pair: Pair, place: int) -> Element:
    block = pair.take(np.array([place]))
    at = index_of(place, pair.shape)
    return Element(at, block.actual.item(), block.expected.item(), block.error.item())


def _unknown(tensor: Tensor) -> Array | None:
    unknown = tensor.unknown if isinstance(tensor, TextTensor) else None
    return unknown if unknown is not None and unknown.any() else None


def _filled(tensor: Tensor, other: Tensor) -> Tensor:
    if (unknown := _unknown(tensor)) is None:
        return tensor
    dtype, theirs, data = tensor.dtype, other.values()[unknown], np.array(tensor.data)
    if dtype.is_float:
        data[unknown] = encode(np.where(np.isnan(theirs), 0.0, np.nan), dtype)
    else:
        ends = np.array([dtype.max, dtype.min], dtype.storage)
        data[unknown] = np.where(theirs > (dtype.min + dtype.max) / 2, ends[1], ends[0])
    return replace(tensor, data=data)
