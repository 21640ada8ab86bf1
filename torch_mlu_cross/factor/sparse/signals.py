"""Lets compiled code hear Ctrl-C, and any other signal that has a handler in Python.

Python runs a handler only when it is asked to. So a kernel reports its work to `interrupted`,
which now and then takes the GIL and asks. What a handler raises is put by in the kernel's
`listener`. The kernel returns as usual, which frees what it holds, and `raise_heard` raises it.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..._numba_internals import cgutils
from .compiled import Integers, inlined
from .emitter import Code

# Work is counted in flops of a dense product. This many take some tens of milliseconds, against
# which the 5 ms that a busy Python thread may keep the GIL are little.
WORK_BETWEEN_CHECKS = 2 * 10**9
# The work of following an index to anywhere in memory, and of passing over one entry.
STEP, ENTRY = 1000, 100
# A listener's entries. The exception takes three: its type, value and traceback.
_WORK_LEFT, _INTERVAL, EXCEPTION, LISTENER_SIZE = 0, 1, 2, 5
_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))


def new_listener() -> list[int]:
    """Only the main thread runs handlers, so no other ever asks."""
    is_main = threading.current_thread() is threading.main_thread()
    return [WORK_BETWEEN_CHECKS if is_main else 2**63 - 1, WORK_BETWEEN_CHECKS, 0, 0, 0]


def raise_heard(listener: np.ndarray) -> None:
    if listener[EXCEPTION]:
        _restore(*listener[EXCEPTION:LISTENER_SIZE].tolist())


def listening(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Call a kernel whose last parameter is a listener."""
    listener = np.array(new_listener())
    result = kernel(*arguments, listener)
    raise_heard(listener)
    return result


@inlined
def interrupted(listener: Integers, work: int) -> bool:
    """Count some work. True from when a handler has raised, and the kernel should return."""
    listener[_WORK_LEFT] -= work
    if listener[_WORK_LEFT] < 0 and not listener[EXCEPTION]:
        listener[_WORK_LEFT] = listener[_INTERVAL]
        _run_handlers(listener)
    return listener[EXCEPTION] != 0


def put_by(builder: ir.IRBuilder, listener: ir.Value) -> None:
    """Write code that moves Python's exception, if there is one, to a listener. It needs the GIL."""
    places = (cgutils.gep(builder, listener, k) for k in range(EXCEPTION, LISTENER_SIZE))
    slots = [builder.bitcast(place, cgutils.voidptr_t.as_pointer()) for place in places]
    Code(builder).call("PyErr_Fetch", ir.VoidType(), *slots)


@intrinsic
def _run_handlers(context: Any, listener: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        call = Code(builder).call
        state = call("PyGILState_Ensure", cgutils.int32_t).ir
        call("PyErr_CheckSignals", cgutils.int32_t)
        put_by(builder, values[0])
        call("PyGILState_Release", ir.VoidType(), state)
        return context.get_dummy_value()

    return types.void(listener), emit
