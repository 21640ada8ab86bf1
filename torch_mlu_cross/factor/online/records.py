"""Records that point at each other, for compiled code, and the memory in which they live.

A record is a class of annotated fields, each of 64 bits: an `int`, a `float`, `Floats`, `Words`,
another record, or `Many` of those. Compiled code holds one by its address and reads its fields as
attributes, and the null record is false. Python sees one through `view`.
"""

import ctypes
import functools
import typing
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from ..._numba_internals import AttributeTemplate

_R = TypeVar("_R")
_WORD, _BYTE = ir.IntType(64), ir.IntType(8)
Words = Annotated[Any, types.int64]
NULL: Any = 0
_ANY_LENGTH, _ANY_WORDS = ctypes.c_char * 2**40, ctypes.c_int64 * 2**37


class _Class(type):
    """Lets compiled code name a record's class, as in `at(Variable, address)`."""


class Record(metaclass=_Class):
    address: int


class Many(Generic[_R]):
    """A field that points at an array of records."""

    def __getitem__(self, index: int) -> _R:
        raise NotImplementedError

    def __setitem__(self, index: int, value: _R) -> None:
        raise NotImplementedError


class _Reference(types.Integer):
    def __init__(self, kind: type) -> None:
        self.kind = kind
        super().__init__(f"{kind.__module__}.{kind.__name__}", 64, True)

    def __str__(self) -> str:
        # Numba's rules for `==` take an integer's text for the name of a dtype.
        return "int64"

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return context.can_convert(types.int32, types.int64) if other == types.int64 else None

    def can_convert_from(self, context: Any, other: Any) -> Any:
        is_null = types.unliteral(other) == types.int64
        return context.can_convert(types.int32, types.int64) if is_null else None


register_model(_Reference)(models.IntegerModel)


@typeof_impl.register(_Class)
def _type_of_class(kind: type, context: Any) -> Any:
    return types.TypeRef(_Reference(kind))


@functools.cache
def _fields(kind: type) -> dict[str, tuple[int, Any]]:
    """Each field's place and type."""

    def type_of(hint: Any) -> Any:
        if isinstance(hint, _Class):
            return _Reference(hint)
        if typing.get_origin(hint) is Many:
            return types.CPointer(_Reference(typing.get_args(hint)[0]))
        plain = {int: types.int64, float: types.float64}
        return plain.get(hint) or types.CPointer(hint.__metadata__[0])

    hints = typing.get_type_hints(kind, include_extras=True)
    del hints["address"]
    return {name: (place, type_of(hint)) for place, (name, hint) in enumerate(hints.items())}


@infer_getattr
class _Attributes(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, record: _Reference, name: str) -> Any:
        return types.int64 if name == "address" else _fields(record.kind)[name][1]


def _field(context: Any, builder: ir.IRBuilder, record: Any, value: Any, name: str) -> Any:
    # Code that follows records has only short loops. Unrolling and vectorising those, and copying
    # helpers into their callers, would gain nothing and keep LLVM busy for a minute.
    attributes = builder.function.attributes
    if "alwaysinline" not in attributes:
        attributes.add("noinline")
        attributes.add("optsize")
    place, kind = _fields(record.kind)[name]
    word = builder.gep(builder.inttoptr(value, _WORD.as_pointer()), [_WORD(place)])
    return builder.bitcast(word, context.get_value_type(kind).as_pointer())


@lower_getattr_generic(_Reference)
def _get(context: Any, builder: ir.IRBuilder, record: Any, value: Any, name: str) -> Any:
    if name == "address":
        return value
    return builder.load(_field(context, builder, record, value, name))


@lower_setattr_generic(_Reference)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, name: str) -> None:
    builder.store(values[1], _field(context, builder, signature.args[0], values[0], name))


@intrinsic
def at(context: Any, kind: Any, address: Any) -> tuple[Any, Any]:
    """The record of a class that is at an address."""
    return kind.instance_type(kind, types.int64), lambda context, builder, _, values: values[1]


@intrinsic
def floats(context: Any, place: Any) -> tuple[Any, Any]:
    """An address, or a pointer to anything, as a pointer to floats."""
    return _as_pointer(types.float64, place)


@intrinsic
def words(context: Any, place: Any) -> tuple[Any, Any]:
    """Likewise, to integers."""
    return _as_pointer(types.int64, place)


@intrinsic
def many(context: Any, kind: Any, place: Any) -> tuple[Any, Any]:
    """Likewise, to records of a class."""
    signature, emit = _as_pointer(kind.instance_type, place)
    return signature.return_type(kind, place), emit


@intrinsic
def copy(context: Any, target: Any, source: Any, count: Any) -> tuple[Any, Any]:
    """Copy `count` words between two pointers or addresses."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        ends = [_pointer(builder, value, _BYTE) for value in values[:2]]
        move = builder.module.declare_intrinsic("llvm.memcpy", [ends[0].type, ends[1].type, _WORD])
        builder.call(move, [*ends, builder.shl(values[2], _WORD(3)), ir.IntType(1)(0)])
        return context.get_dummy_value()

    return types.void(target, source, types.int64), emit


@intrinsic
def clear(context: Any, target: Any, count: Any) -> tuple[Any, Any]:
    """Set `count` words to zero."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        first = _pointer(builder, values[0], _BYTE)
        fill = builder.module.declare_intrinsic("llvm.memset", [first.type, _WORD])
        builder.call(fill, [first, _BYTE(0), builder.shl(values[1], _WORD(3)), ir.IntType(1)(0)])
        return context.get_dummy_value()

    return types.void(target, types.int64), emit


def _as_pointer(item: Any, place: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        return _pointer(builder, values[-1], context.get_value_type(item))

    return types.CPointer(item)(place), emit


def _pointer(builder: ir.IRBuilder, value: Any, item: ir.Type) -> Any:
    cast = builder.inttoptr if value.type == _WORD else builder.bitcast
    return cast(value, item.as_pointer())


def size_of(kind: type) -> int:
    """In words."""
    return len(_fields(kind))


@functools.cache
def structure(kind: type) -> Any:
    """A ctypes class with a record's layout, in which whatever is not a float is an integer."""
    fields = [
        (name, ctypes.c_double if own == types.float64 else ctypes.c_int64)
        for name, (_, own) in _fields(kind).items()
    ]
    return type(kind.__name__, (ctypes.Structure,), {"_fields_": fields})


def view(kind: type, address: int) -> Any:
    return structure(kind).from_address(address)


def new(kind: type, **fields: Any) -> tuple[Any, int]:
    """A record that lives as long as Python holds it, and its address."""
    record = structure(kind)(**fields)
    return record, ctypes.addressof(record)


def words_at(address: int, count: int) -> list[int]:
    return _ANY_WORDS.from_address(address)[:count]


def numbers_at(address: int, count: int, dtype: Any = np.float64) -> np.ndarray:
    """A view of so many words."""
    return np.ndarray(count, dtype, _ANY_LENGTH.from_address(address))  # type: ignore[arg-type]
