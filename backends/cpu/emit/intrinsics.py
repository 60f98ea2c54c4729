"""What the loops need and numba lacks: raw addresses, atomics, and calls through a pointer."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from .host import IS_X86
from .vectors import I32, I64, Lanes, Value

Loop = Callable[..., None]  # what a template returns: a function of int64s for numba to compile
Function = TypeVar("Function", bound=Callable[..., Any])


def helper(function: Function) -> Function:
    """Let numba code call this function. Nothing in a kernel raises, not even division."""
    register_jitable(error_model="numpy")(function)
    return function


def emitted(emit: Callable[..., Value], lanes: int = 1, result: Any = types.void) -> Any:
    """A function for numba code whose body is `emit(Lanes, *int64 arguments)`."""

    def typer(typing_context: Any, *args: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Value:
            value = emit(Lanes(builder, lanes), *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result is types.void else value

        return result(types.StarArgTuple.from_types([types.int64] * len(args))), generate

    return intrinsic(typer)


def record_at(record: Any) -> Any:
    """A function for numba code that reads a NamedTuple of int64 from an address."""
    words = len(record._fields)
    result = types.NamedUniTuple(types.int64, words, record)
    return emitted(lambda lanes, address: lanes.read(address, ir.ArrayType(I64, words)), 1, result)


def stack(words: int) -> Any:
    """A function for numba code that gives the address of `words` int64 on the stack."""

    def allocate(lanes: Lanes) -> Value:
        return lanes.builder.ptrtoint(cgutils.alloca_once(lanes.builder, I64, words), I64)

    return emitted(allocate, 1, types.int64)


def c_function(name: str) -> Any:
    """A function of the C library that takes only addresses; its status is dropped."""
    return emitted(lambda lanes, *addresses: lanes.call(name, I32, *addresses))


def _word(lanes: Lanes, table: Value, index: Value) -> Value:
    return lanes.builder.gep(lanes.builder.inttoptr(table, I64.as_pointer()), [index])


def _put(lanes: Lanes, table: Value, index: Value, *values: Value) -> None:
    for position, value in enumerate(values):
        lanes.builder.store(value, _word(lanes, table, lanes.builder.add(index, I64(position))))


def _increase(lanes: Lanes, table: Value, index: Value, amount: Value) -> Value:
    return lanes.builder.atomic_rmw("add", _word(lanes, table, index), amount, "seq_cst")


def _observe(lanes: Lanes, table: Value, index: Value) -> Value:
    return lanes.builder.load_atomic(_word(lanes, table, index), "seq_cst", 8)


def _pause(lanes: Lanes) -> None:
    if IS_X86:
        lanes.call("llvm.x86.sse2.pause", ir.VoidType())


def _invoke(lanes: Lanes, function: Value, *args: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(args))
    lanes.builder.call(lanes.builder.inttoptr(function, signature.as_pointer()), args)


get = emitted(Lanes.word, 1, types.int64)  # get(table, index)
put = emitted(_put)  # put(table, index, *values)
increase = emitted(_increase, 1, types.int64)  # atomically; gives the old value
observe = emitted(_observe, 1, types.int64)  # sees all that was written before an increase
pause = emitted(_pause)  # lets the core's other thread work while this one spins
invoke = emitted(_invoke)  # invoke(kernel, *arguments)
