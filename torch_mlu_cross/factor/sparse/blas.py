"""The BLAS and LAPACK routines that QR and the selected inverse call, from SciPy."""

from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic

from ..._numba_internals import cgutils


def _fortran(name: str, library: str) -> Any:
    """A routine for compiled code. It takes one tuple, of arrays, pointers, numbers and letters.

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
                elif isinstance(kind, types.CPointer):
                    pointer = value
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


dpotri, dgeqrf, dormqr = (
    _fortran(name, "cython_lapack") for name in ("dpotri", "dgeqrf", "dormqr")
)
dtrsm, dgemm = (_fortran(name, "cython_blas") for name in ("dtrsm", "dgemm"))
LOWER, LEFT, RIGHT, PLAIN, TRANSPOSED = (numba.uint8(ord(letter)) for letter in "LLRNT")
