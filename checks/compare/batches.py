"""Many small pairs judged as one, since numpy's fixed cost would dwarf the work on each."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from ...tensors.dtypes import DType
from ...tensors.tensor import Tensor
from .measurement import pair_of
from .results import TensorReport
from .statistics import Tally
from .tolerance import Tolerance

SMALL = 1 << 12  # elements


def is_plain_and_small(actual: Tensor, expected: Tensor) -> bool:
    """Whether a report on the two, if they pass, has nothing to say but their largest error."""
    return (
        0 < actual.data.size <= SMALL
        and type(actual) is type(expected) is Tensor
        and actual.dtype is expected.dtype
        and actual.data.shape == expected.data.shape
        and actual.quant is expected.quant is None
    )


@np.errstate(all="ignore")
def clear(
    pairs: Mapping[str, tuple[Tensor, Tensor]], tolerance: Tolerance
) -> dict[str, TensorReport]:
    """Reports on those plain and small pairs whose elements are all finite and right."""
    by_type: dict[DType, list[str]] = defaultdict(list)
    for name, (actual, _) in pairs.items():
        by_type[actual.dtype].append(name)
    reports = {}
    for dtype, names in by_type.items():
        actual, expected = (
            Tensor(np.concatenate([pairs[name][side].data.ravel() for name in names]), dtype)
            for side in (0, 1)
        )
        pair = pair_of(actual, expected, tolerance)
        block, rule = pair.block(), str(pair.rule)
        doubtful = block.wrong | (block.error >= 2**53)  # where float64 rounds an integer's error
        doubtful[block.nonfinite] = True
        starts = np.cumsum([0] + [pairs[name][0].data.size for name in names[:-1]])
        errors = np.maximum.reduceat(block.error, starts).tolist()
        doubts = np.logical_or.reduceat(doubtful, starts).tolist()
        for name, error, doubt in zip(names, errors, doubts, strict=True):
            if not doubt:
                spec = pairs[name][0].spec
                tally = Tally(max_abs_error=error if dtype.is_float else int(error))
                report = reports[name] = TensorReport(name, "passed", spec, spec, rule, tally=tally)
                report.relative_l2 = None if error else 0.0
    return reports
