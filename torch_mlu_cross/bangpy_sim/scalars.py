"""Scalar arithmetic as on a core: 32-bit, with `/` between integers an integer division."""

import operator
from typing import Any

from .errors import SimulationError

OPERATORS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
}


class RunTime(int):
    """An integer that the compiler cannot know: it comes from an argument, a loop or memory."""


def derived(value: Any, *sources: Any) -> Any:
    """`value`, checked to fit, and known at build time only if all its `sources` are."""
    if not isinstance(value, int):
        return value
    if not -(2**31) <= value < 2**31:
        raise SimulationError(f"{value} overflows int32")
    return RunTime(value) if any(type(source) is RunTime for source in sources) else int(value)


def binary(name: str, left: Any, right: Any) -> Any:
    """The operation that the `ast` class `name` stands for."""
    if not (isinstance(left, int | float) and isinstance(right, int | float)):
        raise SimulationError("Python's operators take scalars; buffers need an intrinsic")
    if name in ("Div", "FloorDiv", "Mod") and isinstance(left, int) and isinstance(right, int):
        if left < 0 or right <= 0:
            raise SimulationError(
                f"integer division of {left} by {right}: Python and a core agree only on a "
                "non-negative dividend and a positive divisor"
            )
        name = "FloorDiv" if name == "Div" else name
    return derived(OPERATORS[name](left, right), left, right)


def negative(value: Any) -> Any:
    return binary("Sub", 0, value)


def minimum(left: Any, right: Any) -> Any:
    return derived(min(left, right), left, right)


def maximum(left: Any, right: Any) -> Any:
    return derived(max(left, right), left, right)


def round_down(value: int, multiple: int) -> int:
    if type(multiple) is RunTime:
        raise SimulationError("rounding to a multiple known only at run time is outside the subset")
    return binary("Sub", value, binary("Mod", value, multiple))


def round_up(value: int, multiple: int) -> int:
    return round_down(binary("Add", value, binary("Sub", multiple, 1)), multiple)
