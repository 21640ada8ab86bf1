"""Runs compiled code on the thread pool that the CPU back end lends, and lets its threads meet.

The pool passes a C function one pointer. So a kernel's arguments are a *record*: a named tuple of
integers and arrays, which reaches it as a table of integers and addresses.
"""

import array
import ctypes
import functools
import sys
import typing
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..._numba_internals import cgutils, target_features
from ...backends.cpu import system
from .compiled import c_kernel, inlined
from .emitter import Code, emitted

# About 0.3 ms, in flops. With less than this to do, a thread is not worth waking.
WORK_FOR_A_THREAD = 8 * 10**6
# Some tenths of a millisecond of `wait`.
_SPINS = 8192
# Where a NumPy array keeps the address of its data, as `PyArray_DATA` has it. To ask for that in
# Python takes a microsecond an array, which is more than a small graph's arithmetic.
_DATA = object.__basicsize__
_SIGNATURE = types.void(types.int64, types.int64, types.int64)

_YIELD = "torch_mlu_cross_yield"
_system_yield = (
    ctypes.CDLL("kernel32").SwitchToThread
    if sys.platform == "win32"
    else ctypes.CDLL(None).sched_yield
)
llvmlite.binding.add_symbol(_YIELD, ctypes.cast(_system_yield, ctypes.c_void_p).value)


def count_for(work: float) -> int:
    """How many threads to use for this many flops."""
    wanted = int(work // WORK_FOR_A_THREAD)
    return min(wanted, system.thread_count()) if wanted > 1 else 1


def contiguous(floats: np.ndarray) -> np.ndarray:
    """As a record's `Floats` must be."""
    return np.ascontiguousarray(floats, np.float64)


class Table:
    """A record as compiled code reads it, at `address`. It keeps the arrays alive."""

    def __init__(self, record: Any) -> None:
        self.record, self._entries = record, _entries_of(record)
        self.address = self._entries.buffer_info()[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has its arrays at other addresses."""
        return Table, (self.record,)


class Threaded:
    """Decorates `kernel(begin, end, address)`, which does a range of items of the record there."""

    def __init__(self, function: Callable[[int, int, int], None]) -> None:
        self._function = function

    def __call__(self, record: Any, items: int, threads: int) -> None:
        run = system.parallel_for(items, -(-items // threads), self.address)
        if run(_entries_of(record).tobytes()):
            raise RuntimeError("torch_parallel_for failed")

    @property
    def address(self) -> int:
        return self._compiled.address

    @functools.cached_property
    def _compiled(self) -> Any:
        return c_kernel(self._function, _SIGNATURE)


@intrinsic
def read(context: Any, kind: Any, address: Any) -> tuple[Any, Any]:
    """The record of a class that is at an address, with pointers for its arrays."""
    fields = _fields_of(kind.instance_class)
    record = types.BaseTuple.from_types(fields, kind.instance_class)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        table = builder.inttoptr(values[1], ir.IntType(64).as_pointer())
        entries = [builder.load(cgutils.gep(builder, table, k)) for k in range(len(fields))]
        for k, field in enumerate(fields):
            if field != types.int64:
                place = builder.inttoptr(entries[k], context.get_value_type(field).as_pointer())
                entries[k] = builder.load(place)
        return context.make_tuple(builder, record, entries)

    return record(kind, types.int64), emit


@intrinsic
def increment(context: Any, counter: Any) -> tuple[Any, Any]:
    """Add one, and give the value before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), emit


@intrinsic
def announce(context: Any, flag: Any) -> tuple[Any, Any]:
    """Set a flag to 1. Who then `observe`s it sees all that this thread wrote."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        one = context.get_constant(flag.dtype, 1)
        builder.store_atomic(one, values[0], "release", flag.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(flag), emit


@intrinsic
def observe(context: Any, place: Any) -> tuple[Any, Any]:
    """Read what another thread may be writing."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return builder.load_atomic(values[0], "acquire", place.dtype.bitwidth // 8)

    return place.dtype(place), emit


@inlined
def wait(turn: int) -> int:
    """Let a moment pass, for the `turn`th time, and say how long that may have been in flops.

    Now and then it offers the core to another thread, which may be the one that is waited for. To
    do that each time would lose a whole time slice to any other program that is running.
    """
    if turn % _SPINS:
        _pause(())
        return 1000
    _give_way(())
    return 10**8


@emitted
def _pause(code: Code) -> None:
    if "+sse2" in target_features():
        code.call("llvm.x86.sse2.pause", ir.VoidType())


@emitted
def _give_way(code: Code) -> None:
    code.call(_YIELD, cgutils.int32_t)


def _entries_of(record: Any) -> "array.array[int]":
    entries = list(record)
    for index, dtype in _arrays_of(record.__class__):
        own = entries[index]
        assert own.dtype == dtype and own.flags.c_contiguous, record._fields[index]
        entries[index] = id(own) + _DATA
    return array.array("q", entries)


def _fields_of(kind: type) -> list[Any]:
    hints = typing.get_type_hints(kind, include_extras=True).values()
    return [types.int64 if hint is int else types.CPointer(hint.__metadata__[0]) for hint in hints]


@functools.cache
def _arrays_of(kind: type) -> list[tuple[int, np.dtype]]:
    fields = enumerate(_fields_of(kind))
    return [(k, np.dtype(field.dtype.name)) for k, field in fields if field != types.int64]
