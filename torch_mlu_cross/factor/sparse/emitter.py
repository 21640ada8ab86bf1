"""Writes vector code as LLVM IR, for Numba's kernels to call.

LLVM's own vectoriser leaves loops of 3, 6 or 9 entries to scalar code, and does not keep a tile of
sums in registers. Here a vector is explicit, and a mask cuts it to length.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..._numba_internals import cgutils, target_features

LANES = 8 if "+avx512f" in target_features() else 4
_FLOAT, _INTEGER, _INT32 = ir.DoubleType(), ir.IntType(64), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, LANES)
_FUSED = ("contract",)


class Value:
    """An integer, a float, a vector or a pointer in the code, with Python's operators."""

    def __init__(self, builder: ir.IRBuilder, ir_value: ir.Value) -> None:
        self.builder, self.ir = builder, ir_value

    def __add__(self, other: "Value | float") -> "Value":
        if isinstance(self.ir.type, ir.PointerType):
            offset = other.ir if isinstance(other, Value) else _INTEGER(other)
            return Value(self.builder, self.builder.gep(self.ir, [offset]))
        return self._apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply("mul", other)

    def __truediv__(self, other: "Value") -> "Value":
        return self._apply("div", other)

    def __getitem__(self, index: "Value | int") -> "Value":
        value = self.builder.load((self + index).ir)
        if value.type == _INT32:
            value = self.builder.sext(value, _INTEGER)
        return Value(self.builder, value)

    def __setitem__(self, index: "Value | int", value: "Value") -> None:
        self.builder.store(value.ir, (self + index).ir)

    def _apply(self, name: str, other: "Value | float") -> "Value":
        """A float that meets a vector is repeated in every lane."""
        builder = self.builder
        right = other.ir if isinstance(other, Value) else self.ir.type(other)
        if self.ir.type == _INTEGER:
            return Value(builder, getattr(builder, name)(self.ir, right))
        if self.ir.type != right.type:
            right = _repeated(builder, right)
        return Value(builder, getattr(builder, f"f{name}")(self.ir, right, flags=_FUSED))


class Code:
    """The place where code is being written."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def number(self, value: float) -> Value:
        return Value(self.builder, _FLOAT(value))

    def sums(self, count: int) -> list[Value]:
        """Pointers to vectors of zeros, which end up in registers."""
        zero = _VECTOR([0.0] * LANES)
        return [
            Value(self.builder, cgutils.alloca_once_value(self.builder, zero)) for _ in range(count)
        ]

    def mask(self, count: Value) -> ir.Value:
        """The first `count` lanes, or all."""
        lanes = ir.VectorType(_INT32, LANES)(list(range(LANES)))
        limit = _repeated(self.builder, self.builder.trunc(count.ir, _INT32))
        return self.builder.icmp_signed("<", lanes, limit)

    def load(self, pointer: Value, mask: ir.Value | None = None) -> Value:
        address = self.builder.bitcast(pointer.ir, _VECTOR.as_pointer())
        if mask is None:
            return Value(self.builder, self.builder.load(address, align=8))
        name, zero = f"llvm.masked.load.v{LANES}f64.p0", _VECTOR([0.0] * LANES)
        return self.call(name, _VECTOR, address, _INT32(8), mask, zero)

    def store(self, pointer: Value, vector: Value, mask: ir.Value) -> None:
        address = self.builder.bitcast(pointer.ir, _VECTOR.as_pointer())
        name = f"llvm.masked.store.v{LANES}f64.p0"
        self.call(name, ir.VoidType(), vector.ir, address, _INT32(8), mask)

    def prefetch(self, pointer: Value) -> None:
        """Into every cache, for reading. The address need not exist."""
        address = self.builder.bitcast(pointer.ir, cgutils.voidptr_t)
        self.call("llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(3), _INT32(1))

    def touch(self, pointer: Value) -> None:
        """Read an entry for nothing. The load is atomic, so that it is not optimised away."""
        self.builder.load_atomic(pointer.ir, "monotonic", 8)

    def sqrt(self, value: Value) -> Value:
        return self.call("llvm.sqrt.f64", _FLOAT, value.ir)

    def total(self, vector: Value) -> Value:
        """The sum of the lanes, by halves."""
        builder, value, lanes = self.builder, vector.ir, LANES
        while lanes := lanes // 2:
            picks = [ir.VectorType(_INT32, lanes)(list(range(k, k + lanes))) for k in (0, lanes)]
            value = builder.fadd(*(builder.shuffle_vector(value, value, half) for half in picks))
        return Value(builder, builder.extract_element(value, _INT32(0)))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> Value:
        prototype = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, name)
        return Value(self.builder, self.builder.call(function, arguments))

    @contextlib.contextmanager
    def loop(self, start: int, stop: Value, step: int = 1) -> Iterator[Value]:
        """Over a range. It is not unrolled, which would cost compile time and gain nothing."""
        builder, module = self.builder, self.builder.module
        bounds = _INTEGER(start), stop.ir, _INTEGER(step)
        with cgutils.for_range_slice(builder, *bounds) as (index, _):
            yield Value(builder, index)
            last = builder.block
        # LLVM knows a loop's metadata by its naming itself first.
        own = module.add_metadata([f"loop {len(module.metadata)}"])
        own.operands = (own, module.add_metadata(["llvm.loop.unroll.disable"]))
        last.terminator.set_metadata("llvm.loop", own)

    def each(self, value: Value, cases: Sequence[int]) -> Iterator[int]:
        """Write the body of this `for` once for each case. The one that equals `value` runs."""
        builder = self.builder
        end = builder.append_basic_block()
        switch = builder.switch(value.ir, end)
        for case in cases:
            block = builder.append_basic_block()
            switch.add_case(_INTEGER(case), block)
            builder.position_at_end(block)
            yield case
            builder.branch(end)
        builder.position_at_end(end)


def emitted(write: Callable[..., Value | None]) -> Any:
    """Make `write(code, *values)` a routine for compiled code, which passes it one tuple.

    Its result, if it is annotated with one, is a float.
    """

    @intrinsic
    def routine(context: Any, arguments: Any) -> tuple[Any, Any]:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            given = (Value(builder, each) for each in cgutils.unpack_tuple(builder, values[0]))
            result = write(Code(builder), *given)
            return context.get_dummy_value() if result is None else result.ir

        return (types.float64 if write.__annotations__["return"] else types.void)(arguments), emit

    return routine


def _repeated(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    vector = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    vector = builder.insert_element(vector, scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANES)([0] * LANES))
