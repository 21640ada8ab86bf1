"""Writes expressions as LLVM's text: a loop over rows and columns, with each item in straight code.

The code has no addresses, sizes or constants in it. It reads them from one block of 64-bit words,
so a function whose numbers alone have changed is the same code. No operation is fused or reordered,
so a value has the same bits in every kernel that computes it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from .expressions import COMPARISONS, FUNCTIONS, Scalar, ancestry

ENTRY = "kernel"
# The block starts with these words. Then come those of each array, and then the constants.
COLUMNS, UNMET, HEADER = 0, 1, 2
# An entry is at ADDRESS + row * ROW_STRIDE + column * COLUMN_STRIDE + entry * ENTRY_STRIDE, counted
# in elements. With an index, the column is first looked up in the int64 array at INDEX.
ADDRESS, ROW_STRIDE, COLUMN_STRIDE, ENTRY_STRIDE, INDEX, WORDS_PER_ARRAY = range(6)

_TYPES = {
    torch.float64: ("double", None),
    torch.float32: ("float", "fpext"),
    torch.int64: ("i64", "sitofp"),
    torch.int32: ("i32", "sitofp"),
    torch.uint8: ("i8", "uitofp"),
    torch.bool: ("i8", "uitofp"),
}
# LLVM has instructions for most of these, and it finds a sine and a cosine in one call.
_INTRINSICS = {"sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign", "sin", "cos"}

_LOOP = f"""
define void @{ENTRY}(i64 %begin, i64 %end, i64* %block) nounwind {{
start:
  %columns = load i64, i64* %block
  %first_row = udiv i64 %begin, %columns
  %first_column = urem i64 %begin, %columns
  br label %loop
loop:
  %item = phi i64 [%begin, %start], [%next, %loop]
  %row = phi i64 [%first_row, %start], [%next_row, %loop]
  %column = phi i64 [%first_column, %start], [%next_column, %loop]
  call void @one(i64* %block, i64 %row, i64 %column)
  %next = add i64 %item, 1
  %onward = add i64 %column, 1
  %wraps = icmp eq i64 %onward, %columns
  %carry = zext i1 %wraps to i64
  %next_row = add i64 %row, %carry
  %next_column = select i1 %wraps, i64 0, i64 %onward
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}}
"""


class Array(NamedTuple):
    """What the code knows of an array. If it is `packed`, its entry stride is 1."""

    dtype: torch.dtype
    packed: bool = False
    indexed: bool = False


class Source(NamedTuple):
    text: str
    constants: list[float]
    functions: list[str]
    operations: int


def emit(
    arrays: Sequence[Array], stores: Mapping[tuple[int, int], Scalar], requirement: Scalar
) -> Source:
    """`stores` has the value for each (array, entry). If `requirement` fails, UNMET is set."""
    body = Body(arrays)
    targets: dict[Scalar, list[tuple[int, int]]] = {}
    for target, scalar in stores.items():
        targets.setdefault(scalar, []).append(target)
    nodes = ancestry([*targets, requirement])
    for node in nodes:
        for target in targets.get(node, ()):
            body.store(*target, node)
        if node.args:
            body.value(node)
    return finished(body, requirement, len(nodes))


def finished(body: "Body", requirement: Scalar, operations: int) -> Source:
    """The loop over the items, each of which runs the `body`."""
    unmet = body.line(f"getelementptr i64, i64* %block, i64 {UNMET}")
    met = body.truth(requirement)
    declarations = "".join(
        f"declare double @{name}({', '.join(['double'] * count)}) nounwind readnone\n"
        for name, count in body.functions.items()
    )
    text = (
        f"{declarations}"
        "define internal void @one(i64* %block, i64 %row, i64 %column) nounwind noinline {\n"
        + "\n".join(body.lines)
        + f"\nbr i1 {met}, label %done, label %unmet\n"
        f"unmet:\nstore atomic i64 1, i64* {unmet} monotonic, align 8\nret void\n"
        f"done:\nret void\n}}\n{_LOOP}"
    )
    return Source(text, body.constants, list(body.functions), operations)


class Body:
    def __init__(self, arrays: Sequence[Array]) -> None:
        self.lines: list[str] = []
        self.constants: list[float] = []
        self.functions: dict[str, int] = {}
        self._arrays = arrays
        self._values: dict[Scalar, str] = {}
        self._items: dict[int, tuple[str, str]] = {}

    def line(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, node: Scalar) -> str:
        """A truth as a bit, and anything else as a double. Leaves are loaded when first needed."""
        if node not in self._values:
            self._values[node] = self._computed(node)
        return self._values[node]

    def number(self, node: Scalar) -> str:
        value = self.value(node)
        return self.line(f"uitofp i1 {value} to double") if node.is_truth else value

    def truth(self, node: Scalar) -> str:
        return self.value(node) if node.is_truth else str(bool(node.detail)).lower()

    def store(self, array: int, entry: int | str, node: Scalar) -> None:
        kind, value = _TYPES[self._arrays[array].dtype][0], self.number(node)
        if kind == "float":
            value = self.line(f"fptrunc double {value} to float")
        elif kind == "i8":
            value = self.line(f"fptoui double {value} to i8")
        self.lines.append(f"store {kind} {value}, {kind}* {self._pointer(array, str(entry))}")

    def item(self, array: int) -> tuple[str, str]:
        if array not in self._items:
            self._items[array] = self._item(array)
        return self._items[array]

    def _computed(self, node: Scalar) -> str:
        op, args = node.op, node.args
        if op == "constant":
            if node is node.table.nil:
                return "0.0"
            at = HEADER + WORDS_PER_ARRAY * len(self._arrays) + len(self.constants)
            self.constants.append(node.detail)
            return self.line(f"bitcast i64 {self._word(at)} to double")
        if op == "input":
            return self._load(node.detail[0], str(node.detail[1]))
        if op == "lookup":
            return self._load(node.detail, self.line(f"fptosi double {self.number(*args)} to i64"))
        if op == "not":
            return self.line(f"xor i1 {self.truth(*args)}, true")
        if op in ("and", "or"):
            return self.line(f"{op} i1 {', '.join(map(self.truth, args))}")
        if op == "where":
            sides = ", double ".join(map(self.number, args[1:]))
            return self.line(f"select i1 {self.truth(args[0])}, double {sides}")
        numbers = [self.number(arg) for arg in args]
        if op == "to_float32":
            single = self.line(f"fptrunc double {numbers[0]} to float")
            return self.line(f"fpext float {single} to double")
        if op in FUNCTIONS:
            name = f"llvm.{op}.f64" if op in _INTRINSICS else op
            self.functions[name] = len(args)
            return self.line(f"call double @{name}(double {', double '.join(numbers)})")
        instruction = f"fcmp o{op}" if op in COMPARISONS else f"f{op}"
        return self.line(f"{instruction} double {', '.join(numbers)}")

    def _load(self, array: int, entry: str) -> str:
        kind, conversion = _TYPES[self._arrays[array].dtype]
        value = self.line(f"load {kind}, {kind}* {self._pointer(array, entry)}")
        return self.line(f"{conversion} {kind} {value} to double") if conversion else value

    def _word(self, at: int) -> str:
        pointer = self.line(f"getelementptr i64, i64* %block, i64 {at}")
        return self.line(f"load i64, i64* {pointer}")

    def _pointer(self, array: int, entry: str) -> str:
        (first, stride), kind = self.item(array), _TYPES[self._arrays[array].dtype][0]
        offset = entry if self._arrays[array].packed else self.line(f"mul i64 {stride}, {entry}")
        return self.line(f"getelementptr {kind}, {kind}* {first}, i64 {offset}")

    def _item(self, array: int) -> tuple[str, str]:
        """A pointer to this item's first entry, and the stride of its entries."""
        at, column = HEADER + WORDS_PER_ARRAY * array, "%column"
        kind = _TYPES[self._arrays[array].dtype][0]
        if self._arrays[array].indexed:
            index = self.line(f"inttoptr i64 {self._word(at + INDEX)} to i64*")
            pointer = self.line(f"getelementptr i64, i64* {index}, i64 %column")
            column = self.line(f"load i64, i64* {pointer}")
        down = self.line(f"mul i64 %row, {self._word(at + ROW_STRIDE)}")
        along = self.line(f"mul i64 {column}, {self._word(at + COLUMN_STRIDE)}")
        offset = self.line(f"add i64 {down}, {along}")
        start = self.line(f"inttoptr i64 {self._word(at + ADDRESS)} to {kind}*")
        first = self.line(f"getelementptr {kind}, {kind}* {start}, i64 {offset}")
        return first, self._word(at + ENTRY_STRIDE)
