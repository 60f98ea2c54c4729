"""A kernel that is a shell command on files, such as a simulator."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...tensors.errors import TensoropError, Unsupported, unknown
from ...tensors.files import load_tensor
from ...tensors.formats import SUFFIXES
from ...tensors.tensor import Tensor
from ..case import Fault
from .isolation import ending
from .kernel import REFUSED, Call, Declared, Kernel, Run

_FIELD = re.compile(r"(?<!\$)\{(\w+)(?:\.(\w+))?\}")
_FORMATS = ("npy", "bin", "hex")
_NOT_FOUND = (126, 127)  # the shell's codes for a program that it cannot start


class Command(Kernel):
    def __init__(self, template: str, timeout: float) -> None:
        super().__init__(template, {"exec": template})
        self.timeout = timeout

    def start(self) -> None:
        if not self.name.strip():
            raise TensoropError("the command is empty")

    def arguments(self, declared: Declared) -> dict[str, bool]:
        names = [name for name, _ in _FIELD.findall(self.name)]
        if declared.operands.keys().isdisjoint(names):
            names += [name for name, required in declared.operands.items() if required]
        return dict.fromkeys(names, True)

    def runs(self, call: Call) -> list[Run]:
        with tempfile.TemporaryDirectory(prefix="tensorop-") as folder:
            files: dict[str, str] = {}
            line = _FIELD.sub(lambda f: _word(call, f, folder, files), self.name)
            for name in (*call.inputs, *call.outputs):
                if name not in files:
                    line += " " + shlex.quote(_file(call, name, "npy", folder, files))
            self._run(line, Path(folder, "log"))
            try:
                return [[load_tensor(files[name], like=x) for name, x in call.outputs.items()]]
            except TensoropError as error:
                cause = str(error).replace(folder + os.sep, "")
                if unfilled := re.search(r"(?<!\$)\{\w[\w.\[\]]*\}", line):
                    cause += f"; {unfilled[0]} is no field, as those of {', '.join(files)} are"
                raise Fault("result", f"the command left no usable output: {cause}") from None

    def _run(self, line: str, log: Path) -> None:
        with log.open("wb") as file:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(line, shell=True, process_group=0, **streams)
        try:
            status = process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            raise ending(-signal.SIGALRM, self.timeout) from None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        said = " ".join(log.read_bytes()[-300:].decode(errors="replace").split())
        if status == REFUSED:
            raise Unsupported(f"the command refused. {said}".strip())
        if status in _NOT_FOUND:
            raise TensoropError(f"the command cannot be run: {said}")
        if status:
            fault = ending(128 - status if 128 < status < 160 else status, self.timeout)
            raise Fault(fault.kind, f"{fault}: {said}" if said else str(fault))


def _word(call: Call, field: re.Match[str], folder: str, files: dict[str, str]) -> str:
    """What a field stands for. Braces around any other name are the shell's."""
    name, attribute = field.groups()
    specs = {name: x.spec for name, x in call.inputs.items()} | call.outputs
    if name in call.params:
        value = call.params[name]
    elif name not in specs:
        return "''" if name in call.declared.operands else field[0]
    elif attribute is None or attribute in _FORMATS:
        value = _file(call, name, attribute or "npy", folder, files)
    else:
        spec = specs[name]
        facts = {"shape": spec.shape, "size": spec.size, "dtype": spec.dtype}
        facts |= {key: getattr(spec.quant, key, None) for key in ("scale", "zero_point")}
        if attribute not in facts:
            raise unknown(f"field of {name}", attribute, [*_FORMATS, *facts])
        value = facts[attribute]
    items = value if isinstance(value, tuple) else [] if value is None else [value]
    return shlex.quote(",".join(json.dumps(x) if isinstance(x, bool) else str(x) for x in items))


def _file(call: Call, name: str, suffix: str, folder: str, files: dict[str, str]) -> str:
    """A tensor's path, which goes into `files`. An input is written there."""
    files[name] = path = os.path.join(folder, f"{name}.{suffix}")
    if x := call.inputs.get(name):
        with open(path, "wb") as file:
            file.writelines(SUFFIXES[f".{suffix}"].write(Tensor(x.data, x.dtype)))
    return path
