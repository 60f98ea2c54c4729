"""A kernel that is a C function in a shared library, and the file that one starts from."""

import ctypes
import math
import os
import re
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from ...ops import Job
from ...tensors.dtypes import Array
from ...tensors.errors import TensoropError, Unsupported, unknown
from ...tensors.quant import Quant
from ..case import Fault
from .kernel import REFUSED, Call, Declared, Run
from .memory import Buffer, InMemory


class _Tensor(ctypes.Structure):
    """`tensorop_tensor` of stub.c."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_char_p),
        ("size", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("channels", ctypes.c_int64),
        ("axis", ctypes.c_int64),
        ("scales", ctypes.POINTER(ctypes.c_float)),
        ("zero_points", ctypes.POINTER(ctypes.c_int64)),
    )


def _pointer(array: Array, dtype: str, quant: Quant | None = None) -> Any:
    integers = ctypes.c_int64 * array.ndim
    strides = integers(*(stride // array.itemsize for stride in array.strides))
    tensor = _Tensor(array.ctypes.data, dtype.encode(), array.size, array.ndim)
    tensor.shape, tensor.strides, tensor.owner = integers(*array.shape), strides, array
    if quant:
        tensor.channels = channels = len(quant.scale)
        tensor.axis = 0 if quant.axis is None else quant.axis % array.ndim
        tensor.scales = (ctypes.c_float * channels)(*quant.scale)
        tensor.zero_points = (ctypes.c_int64 * channels)(*np.resize(quant.zero_point, channels))
    return ctypes.byref(tensor)


def _c_type(metavar: str) -> str:
    if metavar in ("N", "BOOL"):
        return "int64_t "
    if metavar == "X":
        return "double "
    return "const tensorop_tensor *" if "," in metavar else "const char *"


def _c_value(metavar: str, value: Any) -> Any:
    if _c_type(metavar) == "int64_t ":
        return ctypes.c_int64(value or 0)
    if metavar == "X":
        return ctypes.c_double(math.nan if value is None else value)
    if value is None:
        return None
    if "," not in metavar:
        return str(value).encode()
    array = np.array(value, np.float64 if "X" in metavar else np.int64)
    return _pointer(array, array.dtype.name)


def is_library(reference: str) -> bool:
    return bool(re.search(r"\.(so[.\d]*|dylib):\w+$", reference))


class Library(InMemory):
    def __init__(self, reference: str) -> None:
        super().__init__(reference, {"kernel": reference})

    def start(self) -> None:
        path, _, name = self.name.rpartition(":")
        try:
            library = ctypes.CDLL(os.path.abspath(path))
            self.function = library[name]
        except (OSError, AttributeError) as error:
            raise TensoropError(f"cannot be loaded: {error}") from None
        if not hasattr(library, symbol := f"{name}_arguments"):
            raise TensoropError(f"{path}: has no string {symbol}; tensorop stub shows what it is")
        self.names = ctypes.string_at(library[symbol]).decode(errors="replace").split()

    def arguments(self, declared: Declared) -> dict[str, bool]:
        return dict.fromkeys(self.names, False)

    def invoke(self, call: Call, inputs: dict[str, Buffer], outputs: list[Buffer]) -> Run | None:
        operands, parameters = call.declared
        buffers = inputs | dict(zip(call.outputs, outputs, strict=True))
        arguments = []
        for name in self.names:
            if buffer := buffers.get(name):
                arguments.append(_pointer(buffer.array, buffer.spec.dtype.name, buffer.spec.quant))
            elif name in parameters:
                arguments.append(_c_value(parameters[name], call.params[name]))
            elif name in operands:
                arguments.append(None)
            else:
                raise unknown(f"argument of {self.name}", name, [*buffers, *parameters])
        if (status := self.function(*arguments)) == REFUSED:
            raise Unsupported("the kernel refused")
        if status:
            raise Fault("error", f"the kernel returned {status}, not 0")
        return None


def stub(jobs: list[Job], stem: str | None = None) -> str:
    """A C file whose function takes these jobs' tensors and their operator's own parameters.

    `stem` is its name without the suffix, if that is not the operator's.
    """
    job, tensor = jobs[0], "const tensorop_tensor *"
    notes = {p.name: "NULL if absent" for p in job.op.operands if p.default is None}
    types = dict.fromkeys([*job.names, *(each.output for each in jobs)], tensor)
    for name, parameter in job.op.own_parameters.items():
        if job.params[name] is not None:
            types[name] = _c_type(parameter.syntax.metavar)
            notes[name] = ", ".join(parameter.choices) or f"such as {job.params.to_json()[name]}"
    lines = []
    for position, (name, kind) in enumerate(types.items(), 1):
        comma = "," if position < len(types) else ""
        lines.append(f"    {kind}{name}{comma}" + (f"  // {notes[name]}" if name in notes else ""))
    checks = [f"!is_dense({name})" for name in job.names]
    return Template(Path(__file__).with_name("stub.c").read_text()).substitute(
        op=job.op.name,
        stem=stem or job.op.name,
        function=f"{job.op.name}_kernel",  # libm has exp, and C++ has and
        dtype=job.inputs[0].dtype,
        first=job.names[0],
        names=" ".join(types),
        arguments="\n".join(lines),
        strided=" || ".join(checks),
        doc=job.op.doc.replace("*/", "* /").replace("\n", "\n   ").replace("   \n", "\n"),
    )
