"""Structs that Python fills in, and that compiled code reads and changes in place.

A struct is declared as a class of annotations, which are `int`, `bool`, `float` or the pointers of
`compiled`. In Python it is an entry of a structured array, where a pointer is an address.
"""

import struct
import typing
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_T = TypeVar("_T")
_WORD = 8
_CODES = {bool: "?7x", float: "d"}


class Struct(Generic[_T]):
    """
    Attributes:
        at: for compiled code, `at(address, index)` is that struct of an array.
    """

    def __init__(self, declaration: type[_T]) -> None:
        hints = typing.get_type_hints(declaration, include_extras=True)
        self._zeros, size = dict.fromkeys(hints, 0), _WORD * len(hints)
        formats = [hint if hint in (bool, float) else np.int64 for hint in hints.values()]
        layout: Any = {"names": [*hints], "formats": formats, "offsets": range(0, size, _WORD)}
        self.dtype = np.dtype(layout | {"itemsize": size}, align=True)
        self._packing = struct.Struct("".join(_CODES.get(hint, "q") for hint in hints.values()))
        # NumPy has no pointers, so Numba is told of them afterwards.
        record = numba.from_dtype(self.dtype)
        for name, hint in hints.items():
            if hint not in (int, bool, float):
                kind = types.CPointer(hint.__metadata__[0])
                record.fields[name] = record.fields[name]._replace(type=kind)
        # Numba warns at length of a record that starts as another does. This alias ends each its own way.
        record.fields[f"end of {declaration.__module__}"] = record.fields[[*hints][-1]]

        @intrinsic
        def at(context: Any, address: Any, index: Any) -> tuple[Any, Any]:
            def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
                place = builder.add(values[0], builder.mul(values[1], values[1].type(size)))
                return builder.inttoptr(place, context.get_value_type(record))

            return record(types.int64, types.int64), emit

        self.at: Callable[[int, int], _T] = at

    def new(self, **fields: Any) -> np.ndarray:
        """An array of one struct. The fields that are left out are zero."""
        packed = self._packing.pack(*(self._zeros | fields).values())
        return np.ndarray(1, self.dtype, bytearray(packed))
