"""A kernel's source: a hand-written template, and ahead of it the launch's formulas as C."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from ...ops.kernel.expr import Expr, Formula, Instruction, trace
from ...ops.kernel.views import Buffer, View, constant
from ...tensors.dtypes import FLOAT16, FLOAT32, FLOAT64, UINT32, UINT64, DType
from ...tensors.errors import Unsupported
from ..spelling import spelling
from .device import Device
from .walks import OUT, Walk

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


class Dispatch(NamedTuple):
    """One call of a program's kernel, named `run`."""

    template: str
    source: str
    arguments: Sequence[Buffer | np.generic]
    groups: int
    group: int


def c_type(dtype: DType) -> str:
    """bool and the floats narrower than float32 are carried as unsigned integers."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype is FLOAT32 else "double"
    return ("" if dtype.kind == "int" else "u") + _INTEGERS[dtype.size]


def _words(nbytes: int) -> str:
    """The type that moves so many bytes in the fewest instructions."""
    return (
        f"u{_INTEGERS[nbytes]}" if nbytes <= 4 else f"uint{nbytes // 4}".replace("int32", "long16")
    )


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
        case "load":
            return f"item.element{payload}"
        case "take":
            return f"view{payload}[item.place.at[{payload}] + {names[0]}]"
        case "bitcast":
            return f"as_{c_type(dtype)}({names[0]})"
        case "convert" if FLOAT16 in (operand, dtype):
            return f"{'to' if dtype is FLOAT16 else 'from'}_half({names[0]})"
        case "convert":
            return names[0]
        case "div" | "sqrt" if dtype is FLOAT32:
            return f"exact_{op}({', '.join(names)})"
    return spelling(op, operand).c.format(*names, u="ulong" if dtype.size == 8 else "uint")


@cache
def _function(name: str, formula: Formula, variables: tuple[tuple[str, DType], ...]) -> str:
    """A C function of an item and variables, and a macro that calls it.

    The macro takes the `variables`, and picks up any other from the scope that calls it.
    """
    given = dict(variables)
    every = given | {step.payload: step.dtype for step in formula if step.op == "variable"}
    declared = "".join(f", {c_type(dtype)} {variable}" for variable, dtype in every.items())
    loads = sum(1 << step.payload for step in formula if step.op == "load")
    lines = [f"INLINE {c_type(formula[-1].dtype)} {name}_of(VIEWS, Item item{declared}) {{"]
    for number, step in enumerate(formula):
        kind = c_type(step.dtype)
        lines.append(f"  const {kind} t{number} = ({kind})({_spell(formula, step)});")
    call = f"{name}_of({', '.join(['PASS_VIEWS', 'item', *every])})"
    return "\n".join(
        [
            *lines,
            f"  return t{len(formula) - 1};\n}}",
            f"#define {name}({', '.join(['item', *given])}) {call}",
            f"#define {name}_loads {loads:#x}ul",
        ]
    )


class Kernel:
    """Gathers a kernel's formulas and the views that they read, all laid over one shape."""

    def __init__(self, device: Device, out: View) -> None:
        self.device = device
        self.views = [out]
        self._functions: list[str] = []
        self._steps: list[Instruction] = []

    def track(self, view: View) -> int:
        if view not in self.views:
            self.views.append(view)
        return OUT + self.views.index(view)

    def formula(
        self, name: str, expr: Expr, lay: Callable[[View], View] | None = None, *variables: Expr
    ) -> None:
        """Define `name(item, *variables)`. Its views are broadcast, or laid out by `lay`."""
        views: list[View] = []
        traced = trace(expr, views)
        tracks = [self.track(lay(v) if lay else v.broadcast(self.views[0].shape)) for v in views]
        formula = tuple(
            step._replace(payload=tracks[step.payload])
            if step.op in ("load", "take", "scalar")
            else step
            for step in traced
        )
        self._steps += formula
        signature = tuple((variable.payload, variable.dtype) for variable in variables)
        self._functions.append(_function(name, formula, signature))

    def dispatch(
        self,
        templates: Sequence[str],
        items: int,
        walks: Mapping[str, Walk],
        defines: Mapping[str, Any],
        numbers: Mapping[str, int] | None = None,
        group: int | None = None,
    ) -> Dispatch:
        """`defines` are compiled in. `numbers` and `walks` are passed, and the first walk starts
        at the views' offsets."""
        self._check_types()
        numbers, group = numbers or {}, group or self.device.group
        reach = max(
            items,
            *(view.buffer.nbytes // view.dtype.size for view in self.views),
            *(walk.reach for walk in walks.values()),
            *map(abs, numbers.values()),
        )
        index = UINT64 if reach >= self.device.far else UINT32
        views, arguments = self._parameters()
        origin = (0,) * OUT + tuple(view.offset for view in self.views)
        for walk in walks.values():
            arguments.append(constant(walk.table(origin, index.bits)).buffer)
            origin = (0,) * len(origin)
        arguments += [np.dtype(f"i{index.size}").type(number) for number in numbers.values()]
        passed = [f"__constant Walk *{name}" for name in walks] + [f"position {n}" for n in numbers]
        width = defines.get("WIDTH", 1)
        macros = {
            "WIDTH": width,
            **defines,
            "GROUP": group,
            "POSITION": _INTEGERS[index.size],
            "TRACKS": len(origin),
            "OUT_TYPE": c_type(self.views[0].dtype),
            "OUT_WORDS": _words(width * self.views[0].dtype.size),
            "VIEWS": ", ".join(views),
            "PASS_VIEWS": ", ".join(f"view{track}" for track in range(OUT, len(origin))),
            "PARAMETERS": ", ".join(["VIEWS", *passed]),
            "EACH_LOAD(DO)": " ".join(
                f"DO({track}, {c_type(dtype)}, {_words(width * dtype.size)})"
                for track, dtype in self._reads("load").items()
            ),
        }
        parts = [
            *(["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if self._uses(FLOAT64) else []),
            *(f"#define {name} {value}" for name, value in macros.items()),
            _template("common"),
            _template("division" if self.device.exact_division else "soft_division"),
            *self._functions,
            *map(_template, templates),
        ]
        return Dispatch(templates[-1], "\n".join(parts), arguments, -(-items // group), group)

    def _reads(self, op: str) -> dict[int, DType]:
        return {step.payload: step.dtype for step in self._steps if step.op == op}

    def _uses(self, dtype: DType) -> bool:
        return any(step.dtype is dtype for step in self._steps)

    def _parameters(self) -> tuple[list[str], list[Buffer | np.generic]]:
        declared: list[str] = []
        arguments: list[Buffer | np.generic] = []
        scalars = self._reads("scalar")
        for track, view in enumerate(self.views, OUT):
            kind, buffer = c_type(view.dtype), view.buffer
            if track in scalars and buffer.data is not None:
                declared.append(f"{kind} view{track}")
                arguments.append(buffer.data[()])
            else:
                qualifier = "" if buffer is self.views[0].buffer else "const "
                declared.append(
                    f"__global {qualifier}{kind} *{qualifier and 'restrict '}view{track}"
                )
                arguments.append(buffer)
        return declared, arguments

    def _check_types(self) -> None:
        device = self.device
        if self._uses(FLOAT64) and not device.float64:
            raise Unsupported(f"{device.name} has no float64; use another device or backend")
        if self._uses(FLOAT32) and not device.subnormals:
            raise Unsupported(
                f"{device.name} flushes subnormal floats to zero, so its results would be wrong; "
                "use another device or backend"
            )
