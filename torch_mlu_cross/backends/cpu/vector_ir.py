"""LLVM IR for the cross products of one block: load by layout, round as torch does, store.

The vectors are explicit because LLVM's loop vectoriser gives up on most of these layouts, and
because Numba has neither a CPU float16 nor a fused multiply-add.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..._numba_internals import cgutils
from .layout import PACKED, PLANAR, REPEATED, VECTOR_BYTES, Block, stays_interleaved
from .rounding import FIRST, NEITHER

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
# The type that a dtype is moved as, and its size in bytes.
_STORED = {
    "float16": (_I16, 2),
    "bfloat16": (_I16, 2),
    "float32": (ir.FloatType(), 4),
    "float64": (ir.DoubleType(), 8),
}


def variant(dtype: str, fused: str, block: Block) -> str:
    """The name by which `cross_block` knows what to emit. It is a string to be cacheable."""
    return "_".join([dtype, fused, str(block.rows), str(block.step), *block.access])


@intrinsic(prefer_literal=True)
def cross_block(
    context: Any, name: Any, bases: Any, row: Any, along: Any, across: Any
) -> tuple[Any, Any] | None:
    """Do the block that starts at `row`, in the variant `name`.

    The triples hold, for (a, b, out), the address of row 0 and the bytes from row to row and from
    component to component.
    """
    if not isinstance(name, types.StringLiteral):
        return None
    dtype, fused, rows, step, *access = name.literal_value.split("_")

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        triples = [cgutils.unpack_tuple(builder, values[index]) for index in (1, 3, 4)]
        a, b, out = (
            _Operand(how, builder.add(base, builder.mul(values[2], row_bytes)), row_bytes, apart)
            for how, base, row_bytes, apart in zip(access, *triples, strict=True)
        )
        memory = _Memory(builder, dtype, int(rows), int(step))
        arithmetic = _Arithmetic(builder, dtype, fused, memory.lanes)
        if stays_interleaved(access, memory.itemsize):
            # a x b = turn(a * turn(b) - turn(a) * b)
            first, second = memory.load_pieces(a), memory.load_pieces(b)
            factors = first, memory.turn(second), memory.turn(first), second
            memory.store_pieces(out, memory.turn(list(map(arithmetic.difference, *factors))))
        else:
            memory.store(out, arithmetic.cross(memory.load(a), memory.load(b)))
        return context.get_dummy_value()

    return types.void(name, bases, types.int64, along, across), emit


class _Operand(NamedTuple):
    access: str
    address: ir.Value
    row_bytes: ir.Value
    component_bytes: ir.Value


class _Memory:
    """Moves a block between memory and three vectors, one for each component."""

    def __init__(self, builder: ir.IRBuilder, dtype: str, rows: int, step: int) -> None:
        self.builder, self.step, self.used = builder, step, rows * step
        self.element, self.itemsize = _STORED[dtype]
        # Whole registers shuffle far better than odd lengths do. Spare lanes repeat the last.
        self.lanes = min(1 << (self.used - 1).bit_length(), VECTOR_BYTES // self.itemsize)

    def load(self, operand: _Operand) -> list[ir.Value]:
        if operand.access != PACKED:
            return [self._load_component(operand, component) for component in range(3)]
        pieces = list(zip(self.load_pieces(operand), self._packed_pieces(), strict=True))
        return [self._gather(pieces, self._packed_positions(c)) for c in range(3)]

    def store(self, operand: _Operand, vectors: list[ir.Value]) -> None:
        if operand.access == PACKED:
            sources = [(vector, self._packed_positions(c)) for c, vector in enumerate(vectors)]
            self.store_pieces(operand, [self._gather(sources, p) for p in self._packed_pieces()])
            return
        for component, vector in enumerate(vectors):
            if operand.access == PLANAR:
                self._write(self._address(operand, component, 0), vector)
                continue
            for lane in range(self.lanes):
                one = self._shuffle(vector, vector, [lane])
                self._write(self._address(operand, component, lane), one)

    def load_pieces(self, operand: _Operand) -> list[ir.Value]:
        """A packed block as it lies in memory, with its components interleaved."""
        return [self._read(self._offset(operand, p[0]), self.lanes) for p in self._packed_pieces()]

    def store_pieces(self, operand: _Operand, vectors: list[ir.Value]) -> None:
        for piece, vector in zip(self._packed_pieces(), vectors, strict=True):
            self._write(self._offset(operand, piece[0]), vector)

    def turn(self, vectors: list[ir.Value]) -> list[ir.Value]:
        """The pieces of a packed block, with every (x, y, z) made (y, z, x)."""
        pieces, row = self._packed_pieces(), 3 * self.step
        sources = list(zip(vectors, pieces, strict=True))
        return [
            self._gather(sources, [at - at % row + (at + self.step) % row for at in piece])
            for piece in pieces
        ]

    def _load_component(self, operand: _Operand, component: int) -> ir.Value:
        if operand.access == PLANAR:
            return self._read(self._address(operand, component, 0), self.lanes)
        if operand.access == REPEATED:
            one = self._read(self._address(operand, component, 0), 1)
            return self._shuffle(one, one, [0] * self.lanes)
        vector = ir.VectorType(self.element, self.lanes)(ir.Undefined)
        for lane in range(self.lanes):
            one = self._read(self._address(operand, component, lane), 1)
            value = self.builder.extract_element(one, _I32(0))
            vector = self.builder.insert_element(vector, value, _I32(lane))
        return vector

    def _packed_pieces(self) -> list[list[int]]:
        """Register-sized ranges that cover a packed block. The last steps back to stay inside."""
        size = 3 * self.used
        starts = (min(start, size - self.lanes) for start in range(0, size, self.lanes))
        return [list(range(start, start + self.lanes)) for start in starts]

    def _packed_positions(self, component: int) -> list[int]:
        """Where in a packed block each lane of a component lies."""
        lanes = (min(lane, self.used - 1) for lane in range(self.lanes))
        return [
            (lane // self.step * 3 + component) * self.step + lane % self.step for lane in lanes
        ]

    def _gather(self, sources: list[tuple[ir.Value, list[int]]], wanted: list[int]) -> ir.Value:
        """The vector of the `wanted` positions, from vectors that come with their positions."""
        result = sources[0][0]
        for vector, held in sources:
            picks = [
                self.lanes + held.index(position) if position in held else lane
                for lane, position in enumerate(wanted)
            ]
            result = self._shuffle(result, vector, picks)
        return result

    def _offset(self, operand: _Operand, elements: int) -> ir.Value:
        return self.builder.add(operand.address, _I64(elements * self.itemsize))

    def _address(self, operand: _Operand, component: int, row: int) -> ir.Value:
        add, mul = self.builder.add, self.builder.mul
        start = add(operand.address, mul(operand.component_bytes, _I64(component)))
        return add(start, mul(operand.row_bytes, _I64(row)))

    def _read(self, address: ir.Value, count: int) -> ir.Value:
        pointer = self.builder.inttoptr(address, ir.VectorType(self.element, count).as_pointer())
        return self.builder.load(pointer, align=self.itemsize)

    def _write(self, address: ir.Value, vector: ir.Value) -> None:
        pointer = self.builder.inttoptr(address, vector.type.as_pointer())
        self.builder.store(vector, pointer, align=self.itemsize)

    def _shuffle(self, first: ir.Value, second: ir.Value, picks: Iterable[int]) -> ir.Value:
        mask = list(picks)
        return self.builder.shuffle_vector(first, second, ir.VectorType(_I32, len(mask))(mask))


class _Arithmetic:
    """The product of component vectors. 16-bit types compute in float32 and round every step."""

    def __init__(self, builder: ir.IRBuilder, dtype: str, fused: str, lanes: int) -> None:
        self.builder, self.dtype, self.fused, self.lanes = builder, dtype, fused, lanes
        self.floats = ir.VectorType(ir.FloatType(), lanes)
        self.halves = ir.VectorType(ir.HalfType(), lanes)
        self.words = ir.VectorType(_I32, lanes)
        self.shorts = ir.VectorType(_I16, lanes)

    def cross(self, a: list[ir.Value], b: list[ir.Value]) -> list[ir.Value]:
        return [self.difference(a[i], b[j], a[j], b[i]) for i, j in ((1, 2), (2, 0), (0, 1))]

    def difference(self, *factors: ir.Value) -> ir.Value:
        """`p*q - u*v` of the stored values `p, q, u, v`."""
        return self._narrow(self._difference(*map(self._widen, factors)))

    def _difference(self, p: ir.Value, q: ir.Value, u: ir.Value, v: ir.Value) -> ir.Value:
        build = self.builder
        if self.fused == NEITHER:
            return build.fsub(self._round(build.fmul(p, q)), self._round(build.fmul(u, v)))
        name = f"llvm.fma.v{self.lanes}{p.type.element.intrinsic_name}"
        signature = ir.FunctionType(p.type, [p.type] * 3)
        fma = cgutils.get_or_insert_function(build.module, signature, name)
        if self.fused == FIRST:
            return build.call(fma, [p, q, build.fneg(build.fmul(u, v))])
        return build.call(fma, [build.fneg(u), v, build.fmul(p, q)])

    def _widen(self, stored: ir.Value) -> ir.Value:
        build = self.builder
        if self.dtype == "float16":
            return build.fpext(build.bitcast(stored, self.halves), self.floats)
        if self.dtype == "bfloat16":
            bits = build.shl(build.zext(stored, self.words), self._words(16))
            return build.bitcast(bits, self.floats)
        return stored

    def _narrow(self, value: ir.Value) -> ir.Value:
        build = self.builder
        if self.dtype == "float16":
            return build.bitcast(build.fptrunc(value, self.halves), self.shorts)
        if self.dtype == "bfloat16":
            return build.trunc(build.lshr(self._carried(value), self._words(16)), self.shorts)
        return value

    def _round(self, value: ir.Value) -> ir.Value:
        if self.dtype == "bfloat16":
            upper_half = self.builder.and_(self._carried(value), self._words(-1 << 16))
            return self.builder.bitcast(upper_half, self.floats)
        return self._widen(self._narrow(value))

    def _carried(self, value: ir.Value) -> ir.Value:
        """A float32's bits, with the upper half rounded to nearest even.

        The processor's own conversion would flush subnormals. A NaN stays one, because here it
        comes from bfloat16 operands and so has nothing in its lower half to carry.
        """
        build = self.builder
        bits = build.bitcast(value, self.words)
        odd = build.and_(build.lshr(bits, self._words(16)), self._words(1))
        return build.add(build.add(bits, self._words(0x7FFF)), odd)

    def _words(self, value: int) -> ir.Constant:
        return self.words([value] * self.lanes)
