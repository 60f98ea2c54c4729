"""A kernel's source: a hand-written template, and ahead of it the launch's formulas as C."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from ...ops.kernel.expr import Expr, Formula, Instruction, trace
from ...ops.kernel.views import Buffer, View, constant
from ...tensors.dtypes import BOOL, FLOAT8_E8M0, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType
from ...tensors.errors import Unsupported
from ...tensors.subnormals import FLUSHING, are_subnormal
from ...tensors.tensor import MAX_RANK
from ..integers import ceil_div
from ..spelling import spelling
from .device import Device
from .walks import OUT, Walk

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_READS = ("load", "take", "scalar")
_ANY_RANK = 2 * MAX_RANK  # tile splits every axis in two

Argument = Buffer | bytes


class Dispatch(NamedTuple):
    """One call of a program's kernel, named `run`."""

    template: str
    source: str
    arguments: Sequence[Argument]
    groups: int
    group_size: int


def c_type(dtype: DType) -> str:
    """bool and the floats narrower than float32 are carried as unsigned integers."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype is FLOAT32 else "double"
    return ("" if dtype.kind == "int" else "u") + _INTEGERS[dtype.size]


def _words(nbytes: int) -> str:
    """The type that moves `nbytes` in the fewest instructions."""
    if nbytes <= 4:
        return f"u{_INTEGERS[nbytes]}"
    return f"uint{nbytes // 4}" if nbytes <= 64 else "ulong16"


@cache
def _template(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.cl").read_text()


def _spell(formula: Formula, step: Instruction) -> str:
    op, dtype, args, payload = step
    names = [f"t{arg}" for arg in args]
    operand = formula[args[-1]].dtype if args else dtype
    match op:
        case "literal":
            return f"as_{c_type(dtype)}((u{_INTEGERS[dtype.size]}){payload:#x}ul)"
        case "variable":
            return str(payload)
        case "scalar":
            return f"view{payload}"
        case "load" if dtype is BOOL:
            return f"item.element{payload} != 0"
        case "load":
            return f"item.element{payload}"
        case "take":
            return f"view{payload}[item.place.at[{payload}] + {names[0]}]"
        case "bitcast":
            return f"as_{c_type(dtype)}({names[0]})"
        case "convert" if FLOAT16 in (operand, dtype):
            return f"{'to' if dtype is FLOAT16 else 'from'}_half({names[0]})"
        case "convert" if dtype is FLOAT32 and operand.size < 4:
            return f"from_small({names[0]})"
        case "convert":
            return names[0]
        case "select" if c_type(dtype) == "char":
            return f"SELECT_CHAR({', '.join(names)})"
        case "div" if dtype.size == 1:
            return f"byte_quotient({', '.join(names)})"
        case "div" | "sqrt" if dtype is FLOAT32:
            return f"exact_{op}({', '.join(names)})"
    return spelling(op, operand).c.format(*names, u="ulong" if dtype.size == 8 else "uint")


@cache
def _function(
    name: str, formula: Formula, variables: tuple[tuple[str, DType], ...], subnormals: bool
) -> str:
    """A C function of an item and variables, and a macro that calls it.

    The macro takes the `variables`, and picks up any other from the scope that calls it.
    """
    given = dict(variables)
    every = given | {step.payload: step.dtype for step in formula if step.op == "variable"}
    declared = "".join(f", {c_type(dtype)} {variable}" for variable, dtype in every.items())
    loads = sum(1 << step.payload for step in formula if step.op == "load")
    lines = [f"INLINE {c_type(formula[-1].dtype)} {name}_of(VIEWS, Item item{declared}) {{"]
    for number, step in enumerate(formula):
        kind, value = c_type(step.dtype), _spell(formula, step)
        if not subnormals and step.dtype is FLOAT32:
            if step.op in ("load", "take", "bitcast"):
                value = f"flushed({value})"
            elif step.op == "erf":
                value = f"flushing_{value}"
        lines.append(f"  const {kind} t{number} = ({kind})({value});")
    call = f"{name}_of({', '.join(['PASS_VIEWS', 'item', *every])})"
    return "\n".join(
        [
            *lines,
            f"  return t{len(formula) - 1};\n}}",
            f"#define {name}({', '.join(['item', *given])}) {call}",
            f"#define {name}_loads {loads:#x}ul",
        ]
    )


class KernelBuilder:
    """Gathers what a template needs: formulas, the views that they read, and numbers.

    All views are laid over the shape of `out`. The last template has the kernel itself.
    """

    def __init__(self, device: Device, out: View, *templates: str) -> None:
        self.device = device
        self.views = [out]
        self._written = {out.buffer}
        self._templates = templates
        self._macros: dict[str, Any] = {"WIDTH": 1}
        self._numbers: dict[str, int] = {}
        self._functions: list[str] = []
        self._steps: list[Instruction] = []

    def define(self, **macros: Any) -> None:
        """Values that are compiled in: another one makes another program."""
        self._macros |= macros

    def supply(self, **numbers: int) -> None:
        """Positions that are passed when the kernel runs."""
        self._numbers |= numbers

    def track(self, view: View, written: bool = False) -> int:
        if written:
            self._written.add(view.buffer)
        if view not in self.views:
            self.views.append(view)
        return OUT + self.views.index(view)

    def formula(self, name: str, expr: Expr, *variables: Expr) -> None:
        """Define `name(item, *variables)`. Views of another shape than out's are broadcast."""
        views: list[View] = []
        traced, shape = trace(expr, views), self.views[0].shape
        tracks = [self.track(v if v.shape == shape else v.broadcast(shape)) for v in views]
        formula = tuple(
            step._replace(payload=tracks[step.payload]) if step.op in _READS else step
            for step in traced
        )
        self._steps += formula
        signature = tuple((variable.payload, variable.dtype) for variable in variables)
        self._functions.append(_function(name, formula, signature, self.device.subnormals))

    def dispatch(
        self, items: int, walks: Mapping[str, Walk], group_size: int | None = None, rank: int = 1
    ) -> Dispatch:
        """The first walk starts at the views' offsets. Each has room for `rank` axes or more."""
        self._check_types()
        reach = max(
            items,
            *(view.buffer.nbytes // view.dtype.size for view in self.views),
            *(walk.reach for walk in walks.values()),
            *map(abs, self._numbers.values()),
        )
        position = INT64 if reach >= self.device.long_positions else INT32
        group_size = group_size or self.device.group_size
        parameters = self._view_parameters()
        self.define(GROUP=group_size, POSITION=c_type(position))
        self.define(VIEWS=", ".join(parameters).replace("restrict ", ""))  # as functions take them
        for name, number in self._numbers.items():
            parameters[f"position {name}"] = np.array(number, position.storage).tobytes()
        parameters |= self._walk_parameters(walks, rank, position, len(parameters))
        self.define(PARAMETERS=", ".join(parameters))
        arguments = list(parameters.values())
        return Dispatch(
            self._templates[-1], self._source(), arguments, ceil_div(items, group_size), group_size
        )

    def _view_parameters(self) -> dict[str, Argument]:
        parameters: dict[str, Argument] = {}
        scalars = self._reads("scalar")
        for track, view in enumerate(self.views, OUT):
            kind, buffer = c_type(view.dtype), view.buffer
            if track in scalars and buffer.data is not None:
                parameters[f"{kind} view{track}"] = buffer.data.tobytes()
            elif buffer in self._written:
                parameters[f"__global {kind} *view{track}"] = buffer
            else:
                parameters[f"__global const {kind} *restrict view{track}"] = buffer
        return parameters

    def _walk_parameters(
        self, walks: Mapping[str, Walk], rank: int, position: DType, others: int
    ) -> dict[str, Argument]:
        rank = max(rank, *(len(walk.axes) for walk in walks.values()))
        self.define(RANK=rank if self.device.gpu else _ANY_RANK)
        origin, tables = (0,) * OUT + tuple(view.offset for view in self.views), {}
        for name, walk in walks.items():
            tables[name] = walk.table(origin, rank, position.bits)
            origin = (0,) * len(origin)
        # A GPU reads kernel arguments much sooner than memory, so tables go there if they fit.
        needed = 8 * others + sum(table.nbytes for table in tables.values())
        if self.device.gpu and needed <= self.device.parameter_bytes:
            self.define(TABLE="const", **{name: f"(&{name}_table)" for name in walks})
            return {f"const Walk {name}_table": table.tobytes() for name, table in tables.items()}
        self.define(TABLE="__constant")
        return {f"__constant Walk *{name}": constant(t).buffer for name, t in tables.items()}

    def _source(self) -> str:
        out, width, tracks = self.views[0].dtype, self._macros["WIDTH"], OUT + len(self.views)
        loads = (
            f"DO({track}, {c_type(dtype)}, {_words(width * dtype.size)})"
            for track, dtype in self._reads("load").items()
        )
        self.define(GPU=int(self.device.gpu), TRACKS=tracks, **{"EACH_LOAD(DO)": " ".join(loads)})
        self.define(RUSTICL_VERSION=self.device.rusticl_version)
        self.define(OUT_TYPE=c_type(out), OUT_WORDS=_words(width * out.size))
        self.define(PASS_VIEWS=", ".join(f"view{track}" for track in range(OUT, tracks)))
        parts = [
            *(["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if self._uses(FLOAT64) else []),
            *(f"#define {name} {value}" for name, value in self._macros.items()),
            _template("common"),
            _template("division" if self.device.exact_division else "soft_division"),
            *self._functions,
            *map(_template, self._templates),
        ]
        return "\n".join(parts)

    def _reads(self, op: str) -> dict[int, DType]:
        return {step.payload: step.dtype for step in self._steps if step.op == op}

    def _uses(self, dtype: DType) -> bool:
        return any(step.dtype is dtype for step in self._steps)

    def _check_types(self) -> None:
        device = self.device
        if self._uses(FLOAT64) and not device.float64:
            raise Unsupported(f"{device.name} has no float64; use another device or backend")
        if not device.subnormals and self._needs_subnormals():
            raise Unsupported(
                f"{device.name} {FLUSHING}, and this job's scales or parameters need them; "
                "use another device or backend"
            )

    def _needs_subnormals(self) -> bool:
        if self.views[0].dtype is FLOAT8_E8M0 and self._uses(FLOAT32):
            return True  # it has no zero, and its least value is one of them
        constants = (view.buffer.data for view in self.views if view.dtype is FLOAT32)
        return any(data is not None and are_subnormal(data).any() for data in constants)
