"""Compiles a loop template to object code that needs neither numba nor Python to run."""

from typing import Any

import llvmlite.binding as llvm
import numba

from . import drivers, gemm, host, threads, tiles

_TEMPLATES: dict[str, Any] = {
    "entry": threads.entry,
    "sweeps": drivers.sweeps,
    "mapping": tiles.mapping,
    "folding": tiles.folding,
    "product": gemm.product,
}


def compile_kernel(symbol: str, template: str, arguments: tuple[Any, ...]) -> bytes:
    function = _TEMPLATES[template](*arguments)
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    # With the rest internal, LLVM sees that nothing raises and drops numba's error reporting.
    machine = host.target_machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    needed = [f.name for f in module.functions if f.name.startswith(("numba", "NRT", "Py"))]
    assert not needed, f"the {template} kernel needs numba's runtime: {needed}"
    return bytes(machine.emit_object(module))
