"""Scalar expressions, in which equal ones are one object.

Every value is a float64. Truth is 0 or 1, and an integer is a whole number.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np


class NotCompilable(Exception):
    """The message says why, as a sentence about the function: "it calls ..."."""


Operand: TypeAlias = "Scalar | float"

# The primitives, with what they do to constants. Those of `math` and NumPy have C's meaning.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "log2", "log10")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{f}": getattr(np, f"arc{f}") for f in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("hypot", "fmod", "copysign")},
    "atan2": np.arctan2,
    "pow": np.power,
    "erf": math.erf,
    "erfc": math.erfc,
}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": np.divide,
}
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq}
LOGIC = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}
_FOLDS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    **ARITHMETIC,
    **COMPARISONS,
    **LOGIC,
    "neg": operator.neg,
    "to_float32": np.float32,
}


class Scalar:
    """A node of `Expressions`. Its operators make more, so NumPy can compute with arrays of them.

    Attributes:
        op: a primitive above, or "constant", "input", "lookup", "where" or "like".
        detail: a constant's value, an input's (array, entry), or the array of a lookup.
        number: its place in the table. Its arguments come before it.
    """

    __slots__ = ("args", "detail", "number", "op", "table")

    def __init__(self, table: "Expressions", op: str, args: tuple["Scalar", ...], detail: Any):
        self.table, self.op, self.args, self.detail = table, op, args, detail
        self.number = len(table.nodes)

    @property
    def value(self) -> float | None:
        """The value of a constant."""
        return self.detail if self.op == "constant" else None

    @property
    def is_truth(self) -> bool:
        return self.op in COMPARISONS or self.op in LOGIC

    def __add__(self, other: Operand) -> "Scalar":
        table = self.table
        other = table.of(other)
        if self is table.nil or other is table.nil:
            return other if self is table.nil else self
        return table.commuting("add", self, other)

    def __mul__(self, other: Operand) -> "Scalar":
        table = self.table
        a, b = self, table.of(other)
        if a.op == "constant":
            a, b = b, a
        if b.op == "constant" and a.op != "constant":
            if b is table.nil:
                return b
            if abs(b.detail) == 1:
                return a if b.detail == 1 else -a
        if a.op == "neg" or b.op == "neg":
            # With the sign outside, a product and its negative are computed once.
            return -(a.args[0] * b) if a.op == "neg" else -(a * b.args[0])
        return table.commuting("mul", a, b)

    def __truediv__(self, other: Operand) -> "Scalar":
        other = self.table.of(other)
        if other.value == 1 or (self is self.table.nil and other.op != "constant"):
            return self
        return self.table.node("div", self, other)

    def __neg__(self) -> "Scalar":
        return self.args[0] if self.op == "neg" else self.table.node("neg", self)

    def __sub__(self, other: Operand) -> "Scalar":
        return self + -self.table.of(other)

    def __rsub__(self, other: float) -> "Scalar":
        return -self + other

    def __rtruediv__(self, other: float) -> "Scalar":
        return self.table.of(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __abs__(self) -> "Scalar":
        return self.call("fabs")

    def __lt__(self, other: Operand) -> "Scalar":
        return self.call("lt", other)

    def __le__(self, other: Operand) -> "Scalar":
        return self.call("le", other)

    def __gt__(self, other: Operand) -> "Scalar":
        return self.table.of(other) < self

    def __ge__(self, other: Operand) -> "Scalar":
        return self.table.of(other) <= self

    def equals(self, other: Operand) -> "Scalar":
        return self.table.commuting("eq", self, self.table.of(other))

    def __invert__(self) -> "Scalar":
        truth = self.truth()
        return truth.args[0] if truth.op == "not" else truth.call("not")

    def __and__(self, other: "Scalar") -> "Scalar":
        return self._logic("and", other, neutral=1)

    def __or__(self, other: "Scalar") -> "Scalar":
        return self._logic("or", other, neutral=0)

    def truth(self) -> "Scalar":
        """Whether it is not zero."""
        return self if self.is_truth else self.equals(0).call("not")

    def is_nan(self) -> "Scalar":
        return ~self.equals(self)

    def where(self, then: Operand, otherwise: Operand) -> "Scalar":
        """`then` where this is true. The other side has no effect, even if it is NaN."""
        table, truth = self.table, self.truth()
        then, otherwise = table.of(then), table.of(otherwise)
        if truth.op == "constant" or then is otherwise:
            return then if truth.detail else otherwise
        return table.node("where", truth, then, otherwise)

    def like(self, other: Operand) -> "Scalar":
        """This value with the derivative of `other`."""
        return self.table.node("like", self, self.table.of(other))

    def detach(self) -> "Scalar":
        return self if self.op == "constant" or self.is_truth else self.like(self.table.nil)

    def call(self, op: str, *others: Operand) -> "Scalar":
        """A primitive, with this as its first argument."""
        return self.table.node(op, self, *map(self.table.of, others))

    def _logic(self, op: str, other: "Scalar", neutral: int) -> "Scalar":
        a, b = self.truth(), other.truth()
        for one, rest in ((a, b), (b, a)):
            if one.op == "constant":
                return rest if one.detail == neutral else one
            if one.op == "not" and one.args[0] is rest:
                return self.table.of(1 - neutral)
        return a if a is b else self.table.commuting(op, a, b)


class Expressions:
    """A table of scalars.

    Attributes:
        nil: a zero that is known by construction, such as a missing derivative. It drops out of
            sums and wipes out products. A zero that the function wrote does neither, so that its
            NaNs and signed zeros are torch's.
        requirements: truths without which torch would raise, or give something else.
    """

    def __init__(self, room: int) -> None:
        self.nodes: list[Scalar] = []
        self.requirements: list[Scalar] = []
        self._known: dict[Any, Scalar] = {}
        self._constants: dict[Any, Scalar] = {}
        self._room = self._limit = room
        self.nil = self._new("constant", (), 0.0)

    def allow(self, room: int) -> None:
        """Make room for so many more nodes, and no more."""
        self._room, self._limit = room, len(self.nodes) + room

    def reserve(self, count: int) -> None:
        """Refuse now, if so many more nodes will not fit."""
        if len(self.nodes) + count > self._limit:
            raise NotCompilable(
                f"it takes over {self._room:,} scalar operations, which are better left to torch"
            )

    def of(self, value: Operand) -> Scalar:
        if isinstance(value, Scalar):
            return value
        # The two zeros are equal as keys, and a NaN is not equal to itself.
        key = value if value and value == value else repr(float(value))
        if key not in self._constants:
            self._constants[key] = self._new("constant", (), float(value))
        return self._constants[key]

    def input(self, array: int, entry: int) -> Scalar:
        return self._shared("input", (), (array, entry))

    def lookup(self, array: int, entry: Scalar) -> Scalar:
        """As `input`, at an entry that is computed, and that the caller keeps within the array."""
        if entry.op == "constant":
            return self.input(array, int(entry.detail))
        return self._shared("lookup", (entry,), array)

    def require(self, truth: Scalar) -> None:
        if truth.value != 1 and truth not in self.requirements:
            self.requirements.append(truth)

    def commuting(self, op: str, a: Scalar, b: Scalar) -> Scalar:
        return self.node(op, a, b) if a.number < b.number else self.node(op, b, a)

    def node(self, op: str, *args: Scalar) -> Scalar:
        """With no simplification but that of constants."""
        if args[0].op == args[-1].op == "constant" and op in _FOLDS:
            with np.errstate(all="ignore"):
                value = float(_FOLDS[op](*(arg.detail for arg in args)))
            return self.nil if value == 0 and self.nil in args else self.of(value)
        return self._shared(op, args, None)

    def _shared(self, op: str, args: tuple[Scalar, ...], detail: Any) -> Scalar:
        key = (op, args, detail)
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = self._new(op, args, detail)
        return found

    def _new(self, op: str, args: tuple[Scalar, ...], detail: Any) -> Scalar:
        self.reserve(1)
        self.nodes.append(Scalar(self, op, args, detail))
        return self.nodes[-1]


def ancestry(roots: Iterable[Scalar]) -> list[Scalar]:
    """These and all that they are computed from, each after its arguments."""
    found, waiting = set(), list(roots)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.args
    return sorted(found, key=operator.attrgetter("number"))


_SIMPLIFYING: dict[str, Callable[..., Scalar]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "where": Scalar.where,
    "like": lambda value, _: value,
}


def settled(roots: list[Scalar], known: Mapping[Scalar, Scalar]) -> list[Scalar]:
    """Simplified for inputs that are `known`. The result has the right values, but no derivatives."""
    new = dict(known)
    for node in ancestry(roots):
        args = tuple([new[arg] for arg in node.args])
        if node in new:
            continue
        if args == node.args and node.op != "like":
            new[node] = node
        elif node.op == "lookup":
            new[node] = node.table.lookup(node.detail, *args)
        elif node.op in _SIMPLIFYING:
            new[node] = _SIMPLIFYING[node.op](*args)
        else:
            new[node] = node.table.node(node.op, *args)
    return [new[root] for root in roots]
