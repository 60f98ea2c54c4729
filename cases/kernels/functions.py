"""A kernel that is a Python function of numpy arrays or torch tensors."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache, reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np

from ...ops.declaration import OUT
from ...tensors.errors import TensoropError, Unsupported, require
from ...tensors.tensor import Tensor, as_tensor
from ..case import Fault
from .kernel import Call, Declared, Run
from .memory import Buffer, InMemory

ARRAYS = ("numpy", "torch", "cuda")
QUANT = "quant"


@cache
def load_function(reference: str) -> Callable[..., Any]:
    """What `FILE.py:NAME` or `MODULE:NAME` stands for. This runs the file."""
    source, _, name = reference.rpartition(":")
    if not source or not name or source.endswith(":"):
        raise TensoropError(f"{reference}: name a function, as FILE.py:NAME or LIBRARY.so:NAME")
    if source.endswith(".py") and not os.path.isfile(source):
        raise TensoropError(f"{source}: no such file")
    if not source.endswith(".py") and os.path.isfile(source):
        raise TensoropError(f"{source}: is no Python file; compile C to a library, LIBRARY.so:NAME")
    try:
        module = _run_file(source) if source.endswith(".py") else import_module(source)
        function: Any = reduce(getattr, name.split("."), module)
    except (Exception, SystemExit) as error:
        raise TensoropError(f"{reference}: cannot be loaded: {error_text(error)}") from None
    if not callable(function):
        raise TensoropError(f"{reference}: is no function")
    return function  # type: ignore[no-any-return]


@cache
def _run_file(path: str) -> Any:
    spec = spec_from_file_location(Path(path).stem, path)
    assert spec and spec.loader
    sys.path.append(os.path.dirname(os.path.abspath(path)))  # for the files beside it
    module = module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


def error_text(error: BaseException) -> str:
    """With the line at which the user's outermost function was."""
    ours = (str(Path(__file__).parents[1]), "<frozen")
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)
    ]
    where = f" ({Path(frames[0].filename).name}, line {frames[0].lineno})" if frames else ""
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":") + where


def signature_of(function: Any) -> list[inspect.Parameter]:
    """Empty for a built-in function that has none."""
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:
        return []


def is_operand(parameter: inspect.Parameter) -> bool:
    """One such as `eps=1e-5` is a setting of the function's own."""
    is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return is_positional and (parameter.default is parameter.empty or parameter.default is None)


def as_array(tensor: Tensor, arrays: str) -> Any:
    """A view of the same memory, for numpy or torch."""
    if arrays == "numpy":
        return np.asarray(tensor)
    torch = require("torch")
    return torch.from_numpy(tensor.data).view(getattr(torch, tensor.dtype.name))


class Function(InMemory):
    def __init__(self, function: str | Callable[..., Any], arrays: str) -> None:
        name = function if isinstance(function, str) else name_of(function)
        super().__init__(name, {"kernel": name, "arrays": None if arrays == "numpy" else arrays})
        self.function: Any = function
        self.arrays = arrays

    def start(self) -> None:
        if self.arrays != "numpy":
            torch = require("torch")
            if self.arrays == "cuda" and not torch.cuda.is_available():
                raise TensoropError("--arrays cuda: PyTorch finds no CUDA device")
        if isinstance(self.function, str):
            self.function = load_function(self.function)
        self.signature = signature_of(self.function)

    def arguments(self, declared: Declared) -> dict[str, bool]:
        positional, named = self._matched(declared)
        return positional | named

    def _matched(self, declared: Declared) -> tuple[dict[str, bool], dict[str, bool]]:
        """Its first arguments are the operands, whatever it calls them, and the rest go by name."""
        if not self.signature:
            return {name: True for name, required in declared.operands.items() if required}, {}
        positional: dict[str, bool] = {}
        named: dict[str, bool] = {}
        left = list(declared.operands)
        for p in self.signature:
            if p.kind is p.VAR_POSITIONAL:
                positional |= dict.fromkeys(left, False)
            elif p.kind is p.VAR_KEYWORD:
                named = {n: False for n in declared.parameters if n != "profile"} | named
            elif p.name in declared.parameters or p.name in (OUT, QUANT):
                named[p.name] = p.default is p.empty
            elif left and not named and is_operand(p):
                positional[left.pop(0)] = p.default is p.empty
            elif p.name in left:
                named[p.name] = p.default is p.empty
            elif p.default is p.empty:
                known = [*list(declared.operands)[:8], *declared.parameters, OUT, QUANT]
                raise TensoropError(
                    f"{self.name}: needs {p.name}, which is none of {', '.join(known)}"
                )
        return positional, named

    def invoke(self, call: Call, inputs: dict[str, Buffer], outputs: list[Buffer]) -> Run | None:
        positional, named = self._matched(call.declared)
        copies: dict[Buffer, Any] = {}
        values = call.params | {name: self._array(x, copies) for name, x in inputs.items()}
        if OUT in named:
            outs = tuple(self._array(out, copies) for out in outputs)
            values[OUT] = outs if len(outs) > 1 else outs[0]
        if QUANT in named:
            values[QUANT] = {x.name: x.spec.quant for x in (*inputs.values(), *outputs)}
        names = list(positional)
        while names and names[-1] not in values and not positional[names[-1]]:
            names.pop()  # an optional operand that the case lacks
        operands = [values.get(name) for name in names]
        keywords = {n: values.get(n) for n in named if named[n] or values.get(n) is not None}
        try:
            self._poison_free_memory(outputs)
            with np.errstate(all="ignore"):
                result = self.function(*operands, **keywords)
            if copies:
                sys.modules["torch"].cuda.synchronize()  # every stream
            for buffer, copy in copies.items():
                buffer.region[:] = copy.cpu().numpy()
        except (NotImplementedError, Unsupported) as error:
            raise Unsupported(f"the kernel refused: {error_text(error)}") from None
        except (Exception, SystemExit) as error:
            text = f"the kernel raised {error_text(error)}"
            if self.arrays == "numpy" and "Tensor" in text and "numpy.ndarray" in text:
                text += "; --arrays torch gives it tensors"
            raise Fault("exception", text) from None
        written = outputs if OUT in named else outputs[:1] if call.overwritten else []
        if result is None and written == outputs:
            return None
        results = _tensors(result, list(call.outputs))
        is_new = call.overwritten and OUT not in named and result is not values[call.overwritten]
        if is_new and outputs[0].region.tobytes() == outputs[0].loaded:
            return results  # it writes nowhere, so working in place cannot harm it
        for buffer, returned in zip(written, results, strict=False):
            if returned.data.tobytes() != buffer.array.tobytes():
                raise Fault("result", f"the kernel's result is not what it left in {buffer.name}")
        return results

    def _array(self, buffer: Buffer, copies: dict[Buffer, Any]) -> Any:
        """On a device it lies in a copy of the buffer's region, which goes into `copies`."""
        dtype = buffer.spec.dtype
        if self.arrays != "cuda":
            return as_array(Tensor(buffer.array, dtype), self.arrays)
        torch = sys.modules["torch"]
        if buffer not in copies:
            copies[buffer] = torch.from_numpy(buffer.region).cuda()
        elements = copies[buffer].view(getattr(torch, dtype.name))
        return elements.as_strided(buffer.spec.shape, buffer.strides, buffer.offset)

    def _poison_free_memory(self, outputs: list[Buffer]) -> None:
        """An allocator's next blocks are those last freed, which might hold a right result."""
        for out in outputs:
            size = out.spec.nbytes
            if self.arrays == "numpy":
                blocks = [np.empty(size, np.uint8) for _ in range(3)]
            else:
                torch, device = sys.modules["torch"], "cuda" if self.arrays == "cuda" else "cpu"
                blocks = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(3)]
            for block in blocks:
                block[...] = out.fill


def _tensors(result: Any, names: list[str]) -> Run:
    results = list(result) if len(names) > 1 and isinstance(result, tuple | list) else [result]
    try:
        if len(results) == len(names):
            return [as_tensor(each) for each in results]
    except TensoropError:
        pass
    wanted = f"an array for {'each of ' if len(names) > 1 else ''}{' and '.join(names)}"
    if result is None:
        advice = f"to get a buffer to write into, name that argument {OUT}"
        raise Fault("result", f"the kernel returned None, not {wanted}; {advice}")
    raise Fault("result", f"the kernel returned one {type(result).__name__}, not {wanted}")


def name_of(function: Any) -> str:
    """`FILE.py:NAME` if a command line could find the function so, and otherwise its name."""
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__globals__", {})
    if module.get(name) is function and "__file__" in module:
        return f"{os.path.relpath(module['__file__'])}:{name}"
    return str(name)
