"""Known shortcuts that a kernel may take on purpose, each with the option that accepts it.

An option is named only once the output has passed under it.
"""

from collections.abc import Iterator

import numpy as np

from ...ops.accuracy import APPROXIMABLE, Attended, Normalized, Softmax
from ...ops.kinds.mixed import is_mixed_job
from ...tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ...tensors.rounding import encode
from ...tensors.tensor import Tensor
from ..compare.measurement import Measurement
from ..compare.results import Finding, Settings
from ..validate.expectation import Expectation
from ..validate.verdict import passes
from .options import passes_under

_FAST_ULPS = 3  # OpenCL's limit for division and sqrt, which GPUs' fast forms keep
_PLACES = {"border", "tail", "slice", "period"}
_SHAPED = _PLACES | {"unwritten", "copy", "permutation", "shift", "nonfinite", "digits"}


def approximations(expectation: Expectation, measurement: Measurement) -> list[Finding]:
    # Rounding errors are spread all over, and an option must not excuse a bug in one place.
    shapes = _SHAPED.intersection(measurement.report.kinds)
    if isinstance(expectation.job.accuracy, Normalized | Softmax):
        shapes.discard("slice")  # a row shares the error of its sum
    pair, _, positions = measurement
    is_convolution = expectation.job.op.terms and expectation.job.op.roles.window
    if is_convolution and positions is not None and not pair.take(positions).expected.any():
        shapes -= _PLACES  # a window of padding alone shows any error that is spread to it
    if expectation.tolerance.is_explicit or shapes:
        return []
    if expectation.job.accuracy is APPROXIMABLE:
        return _fast_instruction(measurement)
    for shortcuts in (_quantized_activations, _cancelling_formula, _wider_bounds):
        for text, settings in shortcuts(expectation):
            if passes_under(expectation, measurement.pair.actual, settings):
                return [Finding("precision", text).under(settings)]
    return []


def _quantized_activations(expectation: Expectation) -> Iterator[tuple[str, Settings]]:
    job = expectation.job
    if "quantize_x" in job.params and is_mixed_job(job):
        text = "It is the right result for an x that was first quantized to int8 in blocks."
        for way in job.op.parameters["quantize_x"].choices:
            if way != job.params.quantize_x:
                yield text, {"quantize_x": way}


def _cancelling_formula(expectation: Expectation) -> Iterator[tuple[str, Settings]]:
    """Usual formulas whose error goes with an intermediate that is larger than the result."""
    job, accuracy = expectation.job, expectation.job.accuracy
    if job.op.name == "erf":
        atol = 5e-7  # the formula errs by 1.5e-7, and by a few roundoffs of 1 in float32
        cause = (
            "Abramowitz and Stegun's 1 - p(x) exp(-x^2), which PyTorch uses for 16 bits on a CPU"
        )
    elif isinstance(accuracy, Softmax) and accuracy.logarithm:
        sizes = np.abs(expectation.inputs[0].real_values() * job.params.beta)
        atol = float(f"{4 * FLOAT32.roundoff * sizes.max(initial=1, where=sizes < 1e4):.1g}")
        cause = "x - (max + log(sum)), in which the brackets are rounded at the size of x"
    else:
        return
    text = f"The errors are small but not beside results near 0, as with {cause}."
    yield text, {"atol": f"{atol:g}".replace("e-0", "e-"), "ulp": 1}


def _wider_bounds(expectation: Expectation) -> Iterator[tuple[str, Settings]]:
    given = expectation.tolerance.to_json()
    for option, value, cause in _shortcuts(expectation):
        if given.get(option) != value:
            yield f"The errors are no larger than those of {cause}.", {option: value}


def _fast_instruction(measurement: Measurement) -> list[Finding]:
    pair, report, _ = measurement
    assert report.tally and report.statistics
    worst = report.statistics.worst.get("ulp")
    most = _FAST_ULPS if pair.actual.dtype.size > 2 else 1
    if report.tally.misplaced or not worst or worst.error > most:
        return []
    text = (
        f"No element is more than {worst.error:.0f} ulp off, as when dividing by way of a "
        "reciprocal, or with a fast instruction for division or square roots."
    )
    return [Finding("precision", text).under({"ulp": round(worst.error)})]


def _shortcuts(expectation: Expectation) -> Iterator[tuple[str, str, str]]:
    """Options with their values, the tightest first."""
    job = expectation.job
    if not expectation.bound or not job.out.dtype.is_float:
        return
    dtype = job.inputs[0].dtype
    if isinstance(job.accuracy, Normalized) and job.accuracy.centred:
        yield "bound", "global", "a variance taken as E[x^2] - E[x]^2, which cancels"
    if (job.op.terms or isinstance(job.accuracy, Attended)) and dtype is FLOAT32:
        yield "input_precision", "tf32", "matrix units, which cut factors to TF32 and truncate sums"
    if job.op.terms and job.op.roles.window:
        yield "bound", "global", "Winograd's method or an FFT, which spread errors over a tile"
    if getattr(expectation.bound, "on_float8_units", False):
        yield "accumulator", "float16", "float8 matrix units with fast accumulation"
    if dtype in (FLOAT16, BFLOAT16):
        yield "accumulator", dtype.name, f"sums and intermediates kept in {dtype}"


def wider_output(expectation: Expectation, actual: Tensor) -> list[Finding]:
    """For an output that was never rounded to the operator's narrower type."""
    job, dtype = expectation.job, actual.dtype
    is_wider = dtype.is_float and job.out.dtype.is_float and dtype.size > job.out.dtype.size
    if not is_wider or actual.shape != job.out.shape:
        return []
    if passes_under(expectation, actual, settings := {"to": dtype.name}):
        return [Finding("precision", f"It is the right result, kept in {dtype}.").under(settings)]
    if passes(expectation, Tensor(encode(actual.values(), job.out.dtype), job.out.dtype)):
        text = f"It passes once it is rounded to {job.out.dtype}, as tensorop run cast does."
        return [Finding("precision", text)]
    return []
