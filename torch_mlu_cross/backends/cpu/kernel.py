"""Compiles the CPU kernel: the loops of a `layout.Plan` around one block of vector code."""

import functools
import platform
from typing import Any

import numba
from numba import types

from ... import _jit, _numba_internals
from . import vector_ir
from .layout import (
    COMPONENT_STRIDES,
    LOOP_COUNT,
    LOOPS,
    RUN_LENGTH,
    RUN_STRIDES,
    TILE,
    TILE_LOOP,
    Block,
)
from .vector_ir import cross_block

NUMBA_VERSION = numba.__version__
JIT_DISABLED = bool(numba.config.DISABLE_JIT)

_SIGNATURE = types.void(types.int64, types.int64, types.CPointer(types.int64))
# The kernel's arguments are three addresses and then the plan's table.
_TABLE = 3


def converts_float16() -> bool:
    """Whether the target converts float16 in hardware. Numba has no library routine for it."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return True
    return "+f16c" in _numba_internals.target_features()


@functools.cache
def build(dtype: str, fused: str, block: Block) -> Any:
    """A C function `(begin, end, arguments)` that does the runs from `begin` up to `end`."""
    rows = block.rows
    whole = vector_ir.variant(dtype, fused, block)
    single = vector_ir.variant(dtype, fused, block._replace(rows=1))

    def cross_runs(begin: int, end: int, arguments: Any) -> None:
        at = _TABLE + RUN_STRIDES
        along = (arguments[at], arguments[at + 1], arguments[at + 2])
        at = _TABLE + COMPONENT_STRIDES
        across = (arguments[at], arguments[at + 1], arguments[at + 2])
        loop_count = arguments[_TABLE + LOOP_COUNT]

        for run in range(begin, end):
            a, b, out = arguments[0], arguments[1], arguments[2]
            length = arguments[_TABLE + RUN_LENGTH]
            rest = run
            for loop in range(loop_count):
                at = _TABLE + LOOPS + 4 * loop
                index = rest
                if loop + 1 < loop_count:
                    rest //= arguments[at]
                    index -= rest * arguments[at]
                a += index * arguments[at + 1]
                b += index * arguments[at + 2]
                out += index * arguments[at + 3]
                if loop == arguments[_TABLE + TILE_LOOP]:
                    length = min(TILE, length - index * TILE)

            if length < rows:
                for row in range(length):
                    cross_block(single, (a, b, out), row, along, across)
            else:
                # The last block steps back over finished rows, which is cheaper than a remainder.
                for row in range(0, length, rows):
                    cross_block(whole, (a, b, out), min(row, length - rows), along, across)

    # A cache index for each variant: processes that add to one index at once lose entries.
    cross_runs.__qualname__ = f"cross_{whole}"
    return _jit.c_function(cross_runs, _SIGNATURE, error_model="numpy")
