"""How elimination's loops are compiled, and the limit on BLAS's own threads."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import numba
import scipy.linalg  # noqa: F401 (loads the BLAS that `threadpoolctl` has to find)
import threadpoolctl
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from ... import _jit
from ..._numba_internals import cgutils, ignoring_literals, link_only_options

# A contiguous array in Python, and a pointer to its first entry in compiled code.
Floats = Annotated[Any, types.float64]
Integers = Annotated[Any, types.int64]
Indices = Annotated[Any, types.int32]
Flags = Annotated[Any, types.uint8]

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_OF_HELPERS = {**_OPTIONS, **link_only_options(), "no_cpython_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, and cache it on disk."""
    dispatcher = numba.njit(**_OPTIONS, nogil=True)(function)
    _jit.enable_cache(dispatcher, function, on_miss=_announce)
    return dispatcher


def c_kernel(function: Callable[..., Any], signature: Any) -> Any:
    """Compile `function` now as a C function, or load it from the disk."""
    return _jit.c_function(function, signature, _announce, error_model="numpy")


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. It allocates nothing."""
    # Left unsaid, `forceinline` is inherited from an `inlined` caller, and by all that it calls.
    return ignoring_literals(numba.njit(**_OF_HELPERS, forceinline=False)(function))


def inlined(function: Callable[..., Any]) -> Any:
    """A helper that LLVM copies into each kernel that calls it."""
    return register_jitable(**_OF_HELPERS, forceinline=True)(function)


@intrinsic
def pointer(context: Any, data: Any, offset: Any) -> tuple[Any, Any]:
    """To an entry of a contiguous array, or further on from a pointer.

    Pointers compile faster than arrays do, and their indices are not tested for wrapping.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        first = values[0]
        if isinstance(data, types.Array):
            first = context.make_array(data)(context, builder, first).data
        return builder.gep(first, [values[1]])

    return types.CPointer(data.dtype)(data, types.int64), emit


@intrinsic(prefer_literal=True)
def stack(context: Any, count: Any) -> tuple[Any, Any]:
    """Room for a constant number of integers, until the function returns."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return cgutils.alloca_once(builder, ir.IntType(64), count.literal_value)

    return types.CPointer(types.int64)(count), emit


@functools.cache
def _announce() -> None:
    logging.getLogger("torch_mlu_cross").warning(
        "torch-mlu-cross is compiling its solver. This takes some seconds, and is then cached."
    )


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
