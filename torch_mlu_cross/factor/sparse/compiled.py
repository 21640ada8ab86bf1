"""How elimination's loops are compiled, and the BLAS and LAPACK routines that they call."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding
import numba
import scipy.linalg  # noqa: F401 (loads the BLAS that `threadpoolctl` has to find)
import threadpoolctl
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic

from ... import _jit
from ..._numba_internals import cgutils

# Signed indices cost a test for wrapping, which keeps LLVM from vectorising a loop.
unsigned = numba.uint64
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, and cache it on disk."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    _jit.enable_cache(dispatcher, function, on_miss=_announce)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that LLVM copies into each kernel that calls it."""
    return numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True, _nrt=False)(function)


@functools.cache
def _announce() -> None:
    logging.getLogger("torch_mlu_cross").warning(
        "torch-mlu-cross is compiling its solver. This takes some seconds, and is then cached."
    )


def _fortran(name: str, library: str) -> Any:
    """A routine for compiled code. It takes one tuple, of arrays, floats, integers and letters.

    It is linked by name, because code that holds an address cannot be cached.
    """
    symbol = f"torch_mlu_cross_{name}"
    llvmlite.binding.add_symbol(
        symbol, get_cython_function_address(f"scipy.linalg.{library}", name)
    )

    @intrinsic
    def call(context: Any, arguments: Any) -> tuple[Any, Any]:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            pointers = []
            for kind, value in zip(
                arguments, cgutils.unpack_tuple(builder, values[0]), strict=True
            ):
                if isinstance(kind, types.Array):
                    pointer = context.make_array(kind)(context, builder, value).data
                else:
                    passed = kind if kind in (types.float64, types.uint8) else types.int32
                    value = context.cast(builder, value, kind, passed)
                    pointer = cgutils.alloca_once_value(builder, value)
                pointers.append(builder.bitcast(pointer, cgutils.voidptr_t))
            prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
            builder.call(
                cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers
            )
            return context.get_dummy_value()

        return types.void(arguments), emit

    return call


dpotrf, dpotri, dgeqrf = (
    _fortran(name, "cython_lapack") for name in ("dpotrf", "dpotri", "dgeqrf")
)
dtrsm, dsyrk, dgemm = (_fortran(name, "cython_blas") for name in ("dtrsm", "dsyrk", "dgemm"))
LOWER, RIGHT, PLAIN, TRANSPOSED = (numba.uint8(ord(letter)) for letter in "LRNT")

_blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
_lock = threading.Lock()
_limit = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Most fronts are small, and BLAS threads that wait for work take cores from torch's."""
    global _users
    with _lock:
        if _users == 0:
            _limit.enter_context(_blas.limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                _limit.close()
