"""What the user allows (`Tolerance`), and the rule that this comes to for two tensors (`Rule`)."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ...tensors.blocks import BlockQuant
from ...tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, DType, parse_dtype
from ...tensors.errors import TensoropError, about, unknown
from ...tensors.quant import parse_integer, parse_real
from ...tensors.tensor import Spec
from .precision import PRECISIONS

_DEFAULT_RTOL = {FLOAT64: 1e-7, FLOAT32: 1.3e-6, FLOAT16: 1e-3, BFLOAT16: 1.6e-2}
_PERCENTAGE = r"([0-9]{0,3})(?:\.([0-9]{1,30}))?\s*%"


@dataclass(frozen=True)
class Rule:
    """A finite pair passes if |actual - expected| <= atol + rtol * |expected|, or within `ulp`."""

    text: str
    atol: float = 0.0
    rtol: float = 0.0
    ulp: int = 0
    half_step: bool = False  # half the coarser quantization step is allowed as well
    signed_zeros: bool = False
    max_mismatch: int | str = 0

    def __str__(self) -> str:
        return self.text + (f"; {self.max_mismatch} may fail" if self.max_mismatch else "")

    def allowed(self, elements: int) -> int:
        """How many of so many elements may fail."""
        if isinstance(self.max_mismatch, int):
            return self.max_mismatch
        whole, _, decimals = self.max_mismatch.removesuffix("%").partition(".")
        return int(elements * int(whole + decimals) // (100 * 10 ** len(decimals)))


def _size(value: Any) -> float:
    if not 0 <= (size := parse_real(value)) < math.inf:
        raise TensoropError(f"must be finite and not negative, not {value}")
    return size


def _count(value: Any) -> int:
    count = parse_integer(int(value) if isinstance(value, float) and value.is_integer() else value)
    if not 0 <= count <= 2**53:
        raise TensoropError(f"must be 0 to 2^53, not {value}")
    return count


def _allowance(value: Any) -> int | str:
    share = re.fullmatch(_PERCENTAGE, str(value).strip())
    if share and any(share.groups()) and float(text := share[0][:-1].strip()) <= 100:
        return f"{text}%"
    try:
        return _count(value)
    except TensoropError:
        raise TensoropError(f"is a count or a share such as 7%, not {value!r}") from None


def _accumulator(value: Any) -> DType:
    if (dtype := parse_dtype(value)) not in FLOATS:
        raise TensoropError(f"is one of {', '.join(t.name for t in FLOATS)}, not {dtype}")
    return dtype


def _choice(*choices: str) -> Callable[[Any], str]:
    def choose(value: Any) -> str:
        name = str(value).strip().lower()
        name = {"bf16": "bfloat16", "f16": "float16", "fp16": "float16"}.get(name, name)
        if name not in choices:
            raise unknown("value", value, choices)
        return name

    return choose


def _option(parse: Callable[[Any], Any], metavar: str, help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class Tolerance:
    """Each field is a command-line option, a keyword and a key in suites and goldens.

    Make one from outside values with `parse`.
    """

    atol: float | None = _option(
        _size,
        "X",
        "Allow |actual - expected| <= atol + rtol * |expected|. Any of --atol, --rtol and --ulp "
        "replaces the whole default rule.",
    )
    rtol: float | None = _option(_size, "X", "See --atol.")
    ulp: int | None = _option(_count, "N", "Allow so many steps of the type, or codes.")
    max_mismatch: int | str = _option(
        _allowance, "N|N%", "Let so many elements fail, but never a misplaced NaN or infinity.", 0
    )
    accumulator: DType | None = _option(  # noqa: RUF009
        _accumulator, "TYPE", "The type of float sums (default float32)."
    )
    bound: str = _option(
        _choice("local", "global"),
        "local|global",
        "global bounds sums by the largest |x| and |w|, for Winograd and FFT kernels.",
        "local",
    )
    input_precision: str | None = _option(
        _choice(*PRECISIONS),
        "NAME",
        "Accept factors cut to tf32, bfloat16, float16 or float32 before multiplying.",
    )

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Tolerance":
        """From options, keywords or a golden's JSON. None stands for a value not given."""
        parsed = {}
        for name, value in given.items():
            if name not in OPTIONS:
                raise unknown("tolerance", name, OPTIONS)
            if value is not None:
                with about(name):
                    parsed[name] = OPTIONS[name]["parse"](value)
        return Tolerance(**parsed)

    def to_json(self) -> dict[str, Any]:
        """The fields that were given."""
        given = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        return given | ({"accumulator": self.accumulator.name} if self.accumulator else {})

    @property
    def is_explicit(self) -> bool:
        return (self.atol, self.rtol, self.ulp) != (None, None, None)

    def rule(self, default: Rule) -> Rule:
        """The rule in force where `default` would otherwise hold."""
        if self.is_explicit:
            default = plain_rule(self.atol or 0.0, self.rtol or 0.0, self.ulp or 0)
        return replace(default, max_mismatch=self.max_mismatch)


SAME_BITS = Rule("exact, the sign of zero too", signed_zeros=True)
DEFAULT = Tolerance()
OPTIONS = {option.name: option.metadata for option in fields(Tolerance)}
COMPARE_OPTIONS = ("atol", "rtol", "ulp", "max_mismatch")  # the others shape a derived bound


def plain_rule(atol: float = 0.0, rtol: float = 0.0, ulp: int = 0, remark: str = "") -> Rule:
    limits, ways = [], []
    if atol:
        limits.append(f"{atol:.6g}")
    if rtol:
        limits.append(f"{rtol:.6g} * |expected|")
    if limits:
        ways.append(f"|actual - expected| <= {' + '.join(limits)}")
    if ulp:
        ways.append(f"within {ulp} ulp")
    return Rule((", or ".join(ways) or "exact") + remark, atol, rtol, ulp)


def default_rule(actual: Spec, expected: Spec) -> Rule:
    """The rule for two tensors of which nothing else is known."""
    types = (actual.dtype, expected.dtype)
    layouts = {(x.dtype, getattr(x.quant, "block", None)) for x in (actual, expected)}
    if by_real_value(actual, expected):
        if len(layouts) == 1 and isinstance(actual.quant, BlockQuant):  # neither is the original
            return plain_rule(rtol=4 * FLOAT32.roundoff)
        # Scales are float32 and quantizers divide in it, which moves a tie by this much.
        in_float32 = any(t.is_float for t in types) or all(t.size <= 2 for t in types)
        rtol = 2 * FLOAT32.roundoff if in_float32 else 0
        slack = f" + {rtol:.2g} * |expected|" if rtol else ""
        if any(isinstance(x.quant, BlockQuant) for x in (actual, expected)):
            slack += " + the rounding of block scales"
        text = f"real values within half the coarser quantization step{slack}"
        return Rule(text, rtol=rtol, half_step=True)
    coarser = coarser_float(*types)
    if coarser is None or not all(dtype.is_float for dtype in types):
        return plain_rule()
    if len(layouts) == 1 and (coarser.padding or not coarser.fraction_bits):
        return plain_rule()  # one step of so few is a different number
    remark = f" (the default for {coarser})"
    tiny = max(dtype.tiny for dtype in types)  # float16 is finer than bfloat16, but not near zero
    if coarser in _DEFAULT_RTOL:
        return plain_rule(tiny, _DEFAULT_RTOL[coarser], remark=remark)
    return plain_rule(tiny if tiny > coarser.tiny else 0, ulp=1, remark=remark)


def by_real_value(actual: Spec, expected: Spec) -> bool:
    """Whether a quantization applies. Beside plain integers or its like, codes are compared."""
    if actual.quant and expected.quant:
        return not same_quantization(actual, expected)
    return bool(actual.quant or expected.quant) and (
        actual.dtype.is_float or expected.dtype.is_float
    )


def same_quantization(*specs: Spec) -> bool:
    """Whether codes mean the same: q5 is the scale 1/32, and axis -1 the last."""
    if any(isinstance(spec.quant, BlockQuant) for spec in specs):
        return len({spec.quant for spec in specs}) == 1
    meanings = {
        quant and (quant.scale, quant.zero_point, (quant.axis or 0) % max(len(shape), 1))
        for _, shape, quant in specs
    }
    return len(meanings) == 1


def coarser_float(*types: DType) -> DType | None:
    floats = [dtype for dtype in types if dtype.is_float]
    return min(floats, key=lambda dtype: dtype.fraction_bits, default=None)
