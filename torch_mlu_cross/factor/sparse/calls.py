"""What compiled code calls by an address: C functions, on the thread pool, Python and the clock.

Addresses are arguments and never constants, so that the code can be cached on disk.
"""

import ctypes
import sys
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..._numba_internals import cgutils
from .compiled import Integers, inlined
from .emitter import Code
from .signals import EXCEPTION, put_by

_WORD = ir.IntType(64)
_CLOCK = "torch_mlu_cross_clock"
_WRITES_ITS_RESULT = sys.version_info >= (3, 13)
_clock = ctypes.pythonapi[
    "PyTime_PerfCounterRaw" if _WRITES_ITS_RESULT else "_PyTime_GetPerfCounter"
]
llvmlite.binding.add_symbol(_CLOCK, ctypes.cast(_clock, ctypes.c_void_p).value)


@intrinsic
def address_of(context: Any, place: Any) -> tuple[Any, Any]:
    """A pointer as an integer."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(values[0], _WORD)

    return types.int64(place), emit


@intrinsic
def pointer_at(context: Any, address: Any, kind: Any) -> tuple[Any, Any]:
    """An integer as a pointer to a `kind` such as `np.float64`."""
    result = types.CPointer(kind.instance_type)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, kind), emit


@intrinsic
def on_stack(context: Any, record: Any) -> tuple[Any, Any]:
    """The address at which `threads.read` finds a record of int64s and pointers, until the return."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        table = cgutils.alloca_once(builder, _WORD, len(record))
        for k, entry in enumerate(cgutils.unpack_tuple(builder, values[0])):
            if isinstance(record[k], types.CPointer):
                entry = builder.ptrtoint(cgutils.alloca_once_value(builder, entry), _WORD)
            else:
                entry = context.cast(builder, entry, record[k], types.int64)
            builder.store(entry, cgutils.gep(builder, table, k))
        return builder.ptrtoint(table, _WORD)

    return types.int64(record), emit


@inlined
def run(pool: int, function: int, items: int, grain: int, address: int) -> None:
    """`function(begin, end, address)` over all items, as `system.parallel_for` does it."""
    if pool and items > grain:
        _call(pool, (0, items, grain, function, address))
    elif items:
        _call(function, (0, items, address))


@inlined
def call_python(listener: Integers, function: int, arguments: tuple[int, ...]) -> bool:
    """Call the object whose `id` is `function`, with integers. What it raises goes to the listener.

    Returns whether all is still well. Once it is not, nothing is called.
    """
    if not listener[EXCEPTION]:
        _call_object(listener, function, arguments)
    return not listener[EXCEPTION]


@intrinsic
def nanoseconds(context: Any) -> tuple[Any, Any]:
    """`time.perf_counter_ns()`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        if not _WRITES_ITS_RESULT:
            return Code(builder).call(_CLOCK, _WORD).ir
        result = cgutils.alloca_once(builder, _WORD)
        Code(builder).call(_CLOCK, cgutils.int32_t, result)
        return builder.load(result)

    return types.int64(), emit


def array_at(address: int, shape: tuple[int, ...], dtype: Any = np.float64) -> np.ndarray:
    """For a function that compiled code calls: a view of memory that it was handed."""
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


@intrinsic
def _call(context: Any, function: Any, arguments: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        prototype = ir.FunctionType(ir.VoidType(), [_WORD] * len(arguments))
        target = builder.inttoptr(values[0], prototype.as_pointer())
        builder.call(target, _words(context, builder, arguments, values[1]))
        return context.get_dummy_value()

    return types.void(types.int64, arguments), emit


@intrinsic
def _call_object(context: Any, listener: Any, function: Any, arguments: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        call, thing, module = Code(builder).call, cgutils.voidptr_t, builder.module
        prototype = ir.FunctionType(thing, [thing, thing], var_arg=True)
        call_function = cgutils.get_or_insert_function(module, prototype, "PyObject_CallFunction")
        layout = context.insert_const_string(module, "L" * len(arguments))
        words = _words(context, builder, arguments, values[2])
        state = call("PyGILState_Ensure", cgutils.int32_t).ir
        result = builder.call(call_function, [builder.inttoptr(values[1], thing), layout, *words])
        put_by(builder, values[0])
        call("Py_DecRef", ir.VoidType(), result)
        call("PyGILState_Release", ir.VoidType(), state)
        return context.get_dummy_value()

    return types.void(listener, types.int64, arguments), emit


def _words(context: Any, builder: ir.IRBuilder, kinds: Any, values: Any) -> list[ir.Value]:
    pairs = zip(cgutils.unpack_tuple(builder, values), kinds, strict=True)
    return [context.cast(builder, value, kind, types.int64) for value, kind in pairs]
