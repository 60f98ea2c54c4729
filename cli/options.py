"""Options that several commands share, and their parsers."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from typer import Option

from ..tensors.dtypes import DType, parse_dtype
from ..tensors.errors import TensoropError, about, unknown
from ..tensors.files import load_tensor, split_reference
from ..tensors.quant import Quant, parse_quant, parse_real
from ..tensors.tensor import Shape, check_shape

T = TypeVar("T")

_DTYPE_HELP = "The type of a raw, hex or text input; for others, a type to read the bits as."
_SHAPE_HELP = "The shape of a raw, hex or text input; for others, a shape to read it in."

CheckedBackend = Annotated[
    str | None, Option(metavar="NAME", help="numba (the default), opencl or reference.")
]
Device = Annotated[
    str | None,
    Option("--device", metavar="DEVICE", help="An OpenCL device; see tensorop backends."),
]
Threads = Annotated[
    int | None, Option("--threads", metavar="N", help="CPU threads (default: all available).")
]
Jobs = Annotated[
    int | None,
    Option("--jobs", "-j", metavar="N", min=1, max=1024, help="Processes (default: one a core)."),
]
OnlyCases = Annotated[
    list[str] | None, Option("--only", metavar="GLOB", help="Take only cases of such names.")
]
Tags = Annotated[
    list[str] | None, Option("--tag", metavar="TAG", help="Take only precommit or nightly cases.")
]
Shard = Annotated[
    str | None, Option("--shard", metavar="K/N", help="Take share K of N, counting from 1.")
]
Lanes = Annotated[
    Literal["little", "big"],
    Option("--lanes", help="Whether a hex word's first element is in its lowest or highest bits."),
]
Force = Annotated[bool, Option("--force", help="Replace files that tensorop did not write.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Quants = Annotated[
    list[str] | None,
    Option(
        "--quant",
        metavar="NAME=SCALE[,ZERO]",
        help="Quantize an operand or out. NAME=q5 is fixed point, NAME=none removes it, and "
        "NAME=FILE[,ZERO[,AXIS]] takes per-channel scales from a tensor.",
    ),
]
InputDtypes = Annotated[
    list[str] | None, Option("--input-dtype", metavar="[NAME=]TYPE", help=_DTYPE_HELP)
]
InputShapes = Annotated[
    list[str] | None, Option("--input-shape", metavar="[NAME=]N,N", help=_SHAPE_HELP)
]
# For commands without operator parameters, which leave the short spellings free.
Dtypes = Annotated[
    list[str] | None, Option("--dtype", "--input-dtype", metavar="[NAME=]TYPE", help=_DTYPE_HELP)
]
Shapes = Annotated[
    list[str] | None, Option("--shape", "--input-shape", metavar="[NAME=]N,N", help=_SHAPE_HELP)
]


def parse_shape(text: str) -> Shape:
    """`2,3` or `2x3`; an empty text is the shape of a scalar."""
    from ..ops.parameters import integers  # compare and inspect need nothing else of ops

    return check_shape(integers(re.sub(r"(?<=\d)x(?=\d)", ",", text)))


class PerInput(dict[str, T]):
    """The values of a `[NAME=]VALUE` option. One without a name stands for every other input."""

    def of(self, name: str) -> T | None:
        return self.get(name, self.get(""))


def input_dtypes(texts: Sequence[str] | None, names: Sequence[str]) -> PerInput[DType]:
    return PerInput(_by_name("--input-dtype", texts, names, parse_dtype))


def input_shapes(texts: Sequence[str] | None, names: Sequence[str]) -> PerInput[Shape]:
    return PerInput(_by_name("--input-shape", texts, names, parse_shape))


def subscripts(texts: Sequence[str] | None, names: Sequence[str]) -> PerInput[str]:
    return PerInput(_by_name("--slice", texts, names, str))


def parse_quants(texts: Sequence[str] | None, names: Sequence[str]) -> dict[str, Quant | None]:
    quants = _by_name("--quant", texts, names, _quant)
    if "" in quants:
        raise TensoropError(f"--quant needs a name before an =, one of {', '.join(names)}")
    return quants


def _by_name(
    option: str, texts: Sequence[str] | None, names: Sequence[str], parse: Callable[[str], T]
) -> dict[str, T]:
    values: dict[str, T] = {}
    for text in texts or ():
        name, value = text.split("=", 1) if "=" in text else ("", text)
        with about(f"{option} {text}"):
            if (name := name.strip()) and name not in names:
                raise unknown("name", name, names)
            if name in values:
                raise TensoropError(f"{name or 'a value'} is given twice")
            values[name] = parse(value)
    return values


def _quant(text: str) -> Quant | None:
    if text.strip().lower() == "none":
        return None
    if re.fullmatch(r"\s*[qQ][-+]?\d+\s*", text):
        return parse_quant(text)
    fields = [text] if os.path.isfile(text) else text.split(",")
    if len(fields) > 3:
        raise TensoropError("expected SCALE[,ZERO_POINT] or FILE[,ZERO_POINT[,AXIS]]")
    keys = ("scale", "zero_point", "axis")
    values = {key: _number_or_tensor(field) for key, field in zip(keys, fields, strict=False)}
    if "axis" in values and isinstance(values["scale"], str):
        raise TensoropError("an axis goes with per-channel scales from a file, not with one scale")
    return parse_quant(values)


def _number_or_tensor(text: str) -> Any:
    try:
        parse_real(text)
    except TensoropError:
        if not os.path.exists(split_reference(text)[0]):
            raise TensoropError(f"{text!r} is neither a number nor a file") from None
        return load_tensor(text).values()
    return text
