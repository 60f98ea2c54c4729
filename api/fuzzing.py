"""Fuzzing a kernel, and the C file that one starts from."""

import itertools
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..cases.fuzzing.drawing import Space
from ..cases.fuzzing.limits import LARGEST, Limits, parse_patterns
from ..cases.fuzzing.report import FuzzReport
from ..cases.fuzzing.search import Search
from ..cases.fuzzing.values import SPECIAL
from ..cases.goldens import GoldenEntry
from ..cases.kernels import libraries
from ..cases.kernels.functions import QUANT
from ..cases.kernels.isolation import Isolated
from ..cases.kernels.kernel import Declared, Kernel
from ..cases.kernels.memory import LAYOUTS
from ..cases.references import OwnOperator, own_operator
from ..cases.results import CaseResult
from ..cases.runner import Runner, result_of
from ..cases.saving import FAILURES
from ..cases.selection import Filter
from ..cases.subjects import OurBackend
from ..checks.compare.tolerance import OPTIONS, Tolerance
from ..checks.progress import Progress, no_progress
from ..ops import Operator, find_operator
from ..ops.drafts import Coding
from ..ops.parameters import items
from ..ops.sampling import sample
from ..tensors.dtypes import FLOAT32, INT8, DType, parse_dtype
from ..tensors.errors import Note, TensoropError, unknown
from ..tensors.float_environment import with_subnormals
from .arguments import Path
from .subjects import TIMEOUT, Code, started, subject_of, take_kernel


@with_subnormals
def fuzz(
    op: Code,
    code: Code | None = None,
    /,
    *,
    exec: str | None = None,
    arrays: str = "numpy",
    backend: str | None = None,
    device: str | None = None,
    dtype: Any = None,
    quantized: bool = False,
    in_place: bool = False,
    rank: int | None = None,
    shapes: str | Mapping[str, Any] | None = None,
    multiple: int = 1,
    max_size: int = LARGEST,
    contiguous: bool = False,
    finite: bool = False,
    without: Any = (),
    empty: bool = False,
    seconds: float | None = None,
    cases: int | None = None,
    seed: int = 0,
    shard: str | None = None,
    timeout: float = TIMEOUT,
    save: Path | None = FAILURES,
    params: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> FuzzReport:
    """Find the smallest case that a kernel gets wrong. The report is true only if it passed.

    The kernel is a function, or FILE:NAME of one, which then runs in a process of its own. The
    keywords are the options of `tensorop fuzz`, with tolerances and the parameters to fix.
    `params` may hold those too, for one that has an option's name.
    """
    operator = own_operator(op) if callable(op) or ":" in op else find_operator(op)
    kernel = take_kernel(options) if code is None else code
    if kernel is None and exec is None and backend is None:
        raise TensoropError("name what to fuzz, with --kernel, --exec or --backend")
    if not ((seconds is None or seconds > 0) and (cases is None or cases > 0) and seed >= 0):
        raise TensoropError("seconds and cases must be positive, and the seed not negative")
    if in_place and exec is not None:
        raise TensoropError("a command writes its output to a file, so it cannot work --in-place")
    subject = subject_of(kernel, exec, None, backend, device, None, arrays, timeout)
    assert isinstance(subject, Kernel | OurBackend)
    tolerance = Tolerance.parse({name: options.pop(name, None) for name in OPTIONS})
    left_out = {*items(without), *_untestable(operator, subject, arrays)}
    if contiguous:
        left_out.update(LAYOUTS)
    if finite:
        left_out.add("nonfinite")
    limits = Limits(rank, parse_patterns(operator, shapes), multiple, max_size, left_out, empty)
    index, shards = Filter.parse(None, None, shard).shard
    report = FuzzReport(subject.name, 0, seed=seed)
    with started(subject):
        report.flushes_subnormals = isinstance(subject, OurBackend) and subject.is_flushing
        takes = _takes(operator, subject)
        dtype, types = _operand_types(operator, dtype)
        dtypes, coding = _data(operator, dtype, quantized or QUANT in takes)
        fixed = operator.parse_given(options | dict(params or {}))
        space = Space(operator, dtypes, types, coding, fixed, takes, limits, tolerance, in_place)
        Search(space, subject, report).run(
            itertools.count(index - 1, shards), seconds, cases, progress
        )
    _conclude(report, operator, subject, save)
    return report


def _untestable(op: Operator, subject: Kernel | OurBackend, arrays: str) -> list[str]:
    """A wrapped offset is a crash, and on a device the gap would take real memory."""
    traits = list(SPECIAL) if isinstance(op, OwnOperator) else []
    if isinstance(subject, OurBackend) or "exec" in subject.options:
        return [*traits, *LAYOUTS]
    return traits if isinstance(subject, Isolated) and arrays != "cuda" else [*traits, "far"]


def _takes(op: Operator, subject: Kernel | OurBackend) -> dict[str, bool]:
    if not op.operands:
        raise TensoropError(f"{op.name} has no inputs to fuzz")
    if isinstance(subject, Kernel):
        return subject.takes(op)
    operands, parameters = Declared.of(op)
    return operands | dict.fromkeys(parameters, False)


def _operand_types(op: Operator, dtype: Any) -> tuple[Any, dict[str, DType]]:
    """From such as `float16,weights=uint4`: the data's types, and those of the operands named."""
    plain, named = [], {}
    for item in () if dtype is None else items(dtype):
        name, _, own = str(item).rpartition("=")
        if not name or name == op.operands[0].name:
            plain.append(own if name else item)
        elif op.has_operand(name):
            named[name] = parse_dtype(own)
        else:
            raise unknown("operand", name, [p.name for p in op.operands])
    return (plain or None, named) if named or plain else (dtype, named)


def _data(op: Operator, dtype: Any, quantized: bool) -> tuple[list[DType], Coding]:
    """The types of the first operand, and what its integers stand for."""
    quantized = quantized or op.name == "dequantize"
    usual = INT8 if quantized and op.name != "quantize" else FLOAT32
    dtypes = [usual if usual in op.types else op.types[0]]
    if dtype is not None:
        dtypes = list(map(parse_dtype, items(dtype)))
    if not dtypes or not set(dtypes) <= set(op.types):
        known, given = (", ".join(map(str, types)) for types in (op.types, dtypes))
        raise TensoropError(f"{op.name} takes {known}, not {given or 'no type'}")
    return dtypes, "affine" if quantized and dtypes[0].is_integer else "plain"


def _conclude(
    report: FuzzReport, op: Operator, subject: Kernel | OurBackend, folder: Path | None
) -> None:
    """Save the failure. The whole run is one case, as JUnit wants the same names every time."""
    name = f"{op.name} on {subject.name}"
    if not (failure := report.smallest):
        report.cases = [CaseResult(name, "passed" if report else "error", report.summary())]
        return
    try:
        failure.golden = None if folder is None else failure.save(os.fspath(folder))
    except TensoropError as error:  # the finding matters more than its file
        warnings.warn(f"the failing case was not saved: {error}", Note, stacklevel=4)
    if failure.golden:
        own = op if isinstance(op, OwnOperator) else None
        entry = GoldenEntry(failure.golden, name, ())
        failure.rerun = Runner(subject, reference=own).rerun_command(entry)
        sources = [own.source] if own else []
        if isinstance(subject, Kernel) and (kernel := subject.options.get("kernel")):
            sources.append(kernel)
        if not all(":" in source for source in sources):  # no command line can name it
            failure.rerun = f"tensorop.validate_cases({failure.golden!r}, kernel=...)"
    report.cases = [result_of(failure.report)._replace(name=name, rerun=failure.rerun or "none")]


def stub(op: str, dtype: Any = None, quantized: bool = False) -> str:
    """A C file from which to start a kernel."""
    operator = find_operator(op)
    if not operator.operands:
        raise TensoropError(f"{operator.name} has no inputs")
    dtypes, coding = _data(operator, dtype, quantized)
    drawn = sample(operator, np.random.default_rng(0), dtypes[0], coding, largest=2)
    return libraries.stub(drawn.jobs)
