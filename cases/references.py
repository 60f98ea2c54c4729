"""The user's own operator: a numpy or torch function, judged under a measured tolerance."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..checks.compare.results import TensorReport
from ..checks.compare.rows import MARGIN, measured_limits, row_errors
from ..checks.compare.tolerance import DEFAULT, Tolerance
from ..checks.comparison import compare_rows, compare_tensors
from ..checks.validate.whole import GROSS
from ..ops import Job, Operator
from ..ops.parameters import REQUIRED, Parameter, Params, Syntax
from ..tensors.dtypes import ALL, FLOAT32, FLOAT64, DType
from ..tensors.errors import TensoropError, about
from ..tensors.files import TensorFile
from ..tensors.rounding import encode
from ..tensors.tensor import Spec, Tensor, as_tensor
from .case import Case
from .kernels.functions import (
    as_array,
    error_text,
    is_operand,
    load_function,
    name_of,
    signature_of,
)

_ANY = Syntax("VALUE", lambda value: value)
_NOISY_RUNS = 3
_ROUNDOFFS = 16  # of a narrow type, which a right kernel may lose even if that is over `GROSS`


@dataclass(frozen=True, eq=False)
class OwnOperator(Operator):
    """It has no rule, so its jobs are made from tensors, by `case`. `source` is FILE.py:NAME."""

    source: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return own_operator, (self.source,)

    @cached_property
    def name(self) -> str:
        """Never a built-in operator's, by which its golden would be judged."""
        return self.source if ":" in self.source else f"{self.source}()"

    @cached_property
    def operands(self) -> tuple[inspect.Parameter, ...]:
        declared = signature_of(self.declared)
        named = tuple(p for p in declared if is_operand(p))
        return named or (inspect.Parameter("x", inspect.Parameter.VAR_POSITIONAL),)

    @cached_property
    def own_parameters(self) -> dict[str, Parameter]:
        return {
            p.name: Parameter(p.name, "", _ANY, REQUIRED if p.default is p.empty else p.default)
            for p in signature_of(self.declared)
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and not is_operand(p)
        }

    def case(
        self, inputs: Mapping[str, Tensor], given: Mapping[str, Any], tolerance: Tolerance = DEFAULT
    ) -> Case:
        if tolerance != DEFAULT and not tolerance.is_explicit:
            raise TensoropError(
                "the tolerance of your own reference is measured, or atol, rtol or ulp"
            )
        tensors, params = list(inputs.values()), Params(self._parse(given))
        job = Job(self, tuple(inputs), tuple(x.spec for x in tensors), params, Spec(FLOAT64, ()))
        out = _called(job, tensors)
        floats = [x.dtype for x in tensors if x.dtype.is_float]
        if out.dtype is FLOAT64 and floats:  # numpy widens at the touch of one of its scalars
            out = _as_type(out, max(floats, key=lambda dtype: dtype.size))
        return Case(replace(job, out=out.spec), tensors, tolerance, judge=_judge)

    def read(self, file: TensorFile, name: str) -> Case:
        """A golden's inputs. Its result is made anew."""
        with about(file.path):
            if short_name(str(file.metadata.get("op"))) != short_name(self.name):
                raise TensoropError(f"is no golden of {self.name}")
            inputs = {key: file.read(key) for key in file.names if key != "out"}
            tolerance = Tolerance.parse(file.metadata.get("tolerance", {}))
            case = self.case(
                self.name_operands((), inputs), file.metadata.get("params", {}), tolerance
            )
        return replace(case, name=name, in_place=file.metadata.get("in_place") is True)


def short_name(name: str) -> str:
    """Without the function's file, and fit for a file's name."""
    return re.sub(r"^.*:|[^\w.]", "", name)


def own_operator(reference: str | Callable[..., Any]) -> OwnOperator:
    function = load_function(reference) if isinstance(reference, str) else reference
    source = reference if isinstance(reference, str) else name_of(reference)
    no_rule: Any = None
    return OwnOperator(function, ALL, no_rule, _result, None, source=source)


def _called(job: Job, inputs: Sequence[Tensor]) -> Tensor:
    """On numpy arrays, or else on torch tensors if the function has brought torch with it."""
    failures, declared = [], job.op.parameters
    # A numpy ufunc refuses some of its own defaults.
    params = {name: x for name, x in job.params.items() if x is not declared[name].default}
    for arrays in ("numpy", "torch") if "torch" in sys.modules else ("numpy",):
        copies = [as_array(Tensor(x.dense().copy(), x.dtype), arrays) for x in inputs]
        operands = list(job.op.arguments(job.names, copies))
        while operands and operands[-1] is None:
            operands.pop()
        try:
            with np.errstate(all="ignore"):
                result = job.op.declared(*operands, **params)
        except Exception as error:
            failures.append(f"on {arrays} arrays {error_text(error)}")
            continue
        if result is None or isinstance(result, tuple | list | dict):
            raise TensoropError(f"{job.op.name} must return one array, not {type(result).__name__}")
        return as_tensor(result)
    raise TensoropError(f"{job.op.name} raised {', and '.join(failures)}")


def _as_type(x: Tensor, dtype: DType) -> Tensor:
    return Tensor(encode(x.values(), dtype), dtype) if x.dtype.is_float else x


def _result(job: Job, inputs: Sequence[Tensor]) -> Any:
    """In float64, or in float32 for a function whose own weights allow no more; rounded once."""
    try:
        wide = _called(job, [_as_type(x, FLOAT64) for x in inputs])
    except TensoropError:
        wide = _called(job, [_as_type(x, FLOAT32) for x in inputs])
    return _as_type(wide, job.out.dtype).data


def _judge(case: Case, actual: Tensor, explain: bool) -> TensorReport:
    out = case.job.out
    expected = Tensor(_result(case.job, case.inputs), out.dtype)
    if actual.dtype is FLOAT64:  # as the reference's own result may be
        actual = _as_type(actual, out.dtype if out.dtype.is_float else FLOAT64)
    if actual.dtype is not out.dtype:
        problem = f"the type is {actual.dtype}, not {out.dtype}"
        return TensorReport(case.name, "failed", actual.spec, out, problem=problem)
    is_measurable = out.dtype.is_float and out.size and actual.shape == out.shape
    if is_measurable and not case.tolerance.is_explicit:
        return _measured(case, actual, expected, explain)
    return compare_tensors(actual, expected, case.tolerance, name=case.name, explain=explain)


@np.errstate(all="ignore")
def _measured(case: Case, actual: Tensor, expected: Tensor, explain: bool) -> TensorReport:
    """A kernel rounds in other places than the function does, so runs on inputs that are moved by
    a rounding count as trusted too. They show what cancels."""
    job, dtype, rng = case.job, expected.dtype, np.random.default_rng(0)
    longest = max((size for x in case.inputs for size in x.shape), default=1)
    # A sequential sum loses about sqrt(K) roundings, where numpy's and torch's lose a few.
    noise = max(dtype.roundoff, min(dtype.roundoff, FLOAT32.roundoff) * math.sqrt(longest))

    def moved(x: Tensor) -> Tensor:
        """Whole numbers stay, since they may be a mask or positions."""
        if not x.dtype.is_float:
            return x
        values = x.values()
        factors = np.where(values == np.rint(values), 1, 1 + noise * rng.uniform(-1, 1, x.shape))
        return Tensor(np.asarray(values * factors), FLOAT64)

    noisy = []
    for _ in range(_NOISY_RUNS):
        result = Tensor(_result(job, [moved(x) for x in case.inputs]), dtype)
        noisy.append(_as_type(moved(result), dtype))
    limits = measured_limits([_as_type(_called(job, case.inputs), dtype), *noisy], expected)
    text = f"measured: each row's error within {MARGIN} times the reference's own in {dtype}"
    report = compare_rows(actual, expected, limits, text, case.name, explain)
    if report.passed:
        _refuse_random(case, expected)
        if _is_gross(actual, expected, noisy):
            report.status = "inconclusive"
            report.problem = f"in {dtype} the reference itself is as far off as this output"
    return report


def _refuse_random(case: Case, expected: Tensor) -> None:
    """Its randomness would be measured as rounding error, and excuse as large a bug."""
    again = Tensor(_result(case.job, case.inputs), expected.dtype)
    if row_errors(again, expected).overall > max(expected.dtype.roundoff, 16 * FLOAT32.roundoff):
        raise TensoropError(
            f"{case.job.op.name} gives another result each time; "
            "a torch module with dropout needs .eval()"
        )


def _is_gross(actual: Tensor, expected: Tensor, noisy: Sequence[Tensor]) -> bool:
    """Whether most rows are far off, or any is and only the reference's own precision excuses it,
    as when its squares overflow float16."""
    rows, dtype = row_errors(actual, expected), expected.dtype
    share = min(max(GROSS, _ROUNDOFFS * dtype.roundoff), 0.5)
    is_far = rows.errors > share * rows.sizes + dtype.tiny
    is_unexplained = rows.errors > measured_limits(noisy, expected).errors
    return bool(is_far.mean() > 0.5 or (is_far & is_unexplained).any())
