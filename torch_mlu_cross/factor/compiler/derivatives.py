"""Reverse-mode derivatives of scalar expressions, with torch's choices at kinks.

A derivative carries the condition under which it flows, and that is applied last, by a select. So
the unused side of a `where` adds nothing, even where its own derivative is infinite or NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .expressions import Scalar, ancestry


class _Flow(NamedTuple):
    """`amount` where `condition` holds or is None, and elsewhere exactly zero."""

    amount: Scalar
    condition: Scalar | None = None

    def selected(self) -> Scalar:
        amount, condition = self
        return amount if condition is None else condition.where(amount, amount.table.nil)

    def plus(self, other: "_Flow") -> "_Flow":
        if self.condition is other.condition:
            return _Flow(self.amount + other.amount, self.condition)
        total = self.selected() + other.selected()
        if self.condition is None or other.condition is None:
            return _Flow(total)
        either = self.condition | other.condition
        return _Flow(total, None if either.value == 1 else either)


def sign(x: Scalar) -> Scalar:
    return (x > 0) - (x < 0)


def _of_pow(y: Scalar, a: Scalar, b: Scalar) -> tuple[_Flow, _Flow]:
    by_base = _Flow(b * a.call("pow", b - 1), ~b.equals(0))
    return by_base, _Flow(y * a.call("log"), ~(a.equals(0) & (b >= 0)))


def _of_atan2(y: Scalar, a: Scalar, b: Scalar) -> tuple[_Flow, _Flow]:
    square = a * a + b * b
    rate, defined = 1 / square, ~square.equals(0)
    return _Flow(b * rate, defined), _Flow(-a * rate, defined)


# For y = f(arguments), the derivative by each argument. Other primitives have none.
_PARTIALS: dict[str, Callable[..., Sequence[Scalar | float | _Flow]]] = {
    "add": lambda y, a, b: (1, 1),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (1 / b, -y * (1 / b)),
    "neg": lambda y, x: (-1,),
    "to_float32": lambda y, x: (1,),
    "like": lambda y, a, b: (0, 1),
    "where": lambda y, c, a, b: (0, _Flow(y.table.of(1), c), _Flow(y.table.of(1), ~c)),
    "sqrt": lambda y, x: (0.5 * (1 / y),),
    "fabs": lambda y, x: (sign(x),),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (x + 1),),
    "log2": lambda y, x: (1 / (x * math.log(2)),),
    "log10": lambda y, x: (1 / (x * math.log(10)),),
    "sin": lambda y, x: (x.call("cos"),),
    "cos": lambda y, x: (-x.call("sin"),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: (1 / (1 - x * x).call("sqrt"),),
    "acos": lambda y, x: (-1 / (1 - x * x).call("sqrt"),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "sinh": lambda y, x: (x.call("cosh"),),
    "cosh": lambda y, x: (x.call("sinh"),),
    "tanh": lambda y, x: (1 - y * y,),
    "asinh": lambda y, x: (1 / (x * x + 1).call("sqrt"),),
    "acosh": lambda y, x: (1 / (x * x - 1).call("sqrt"),),
    "atanh": lambda y, x: (1 / (1 - x * x),),
    "erf": lambda y, x: (2 / math.sqrt(math.pi) * (-x * x).call("exp"),),
    "erfc": lambda y, x: (-2 / math.sqrt(math.pi) * (-x * x).call("exp"),),
    "hypot": lambda y, a, b: (a / y, b / y),
    "fmod": lambda y, a, b: (1, -(a / b).call("trunc")),
    "copysign": lambda y, a, b: (_Flow((y / a).detach(), ~a.equals(0)), 0),
    "atan2": _of_atan2,
    "pow": _of_pow,
}


def jacobian(outputs: Sequence[Scalar], variables: Sequence[Scalar]) -> np.ndarray:
    """(outputs, variables), as scalars. A variable need not be an input."""
    table = outputs[0].table
    # For each node between the two, the arguments that lead to a variable, with its slope by them.
    links: dict[Scalar, list[tuple[Scalar, _Flow]]] = {variable: [] for variable in variables}
    for node in ancestry(outputs):
        if node not in links and node.op in _PARTIALS and any(x in links for x in node.args):
            pairs = zip(node.args, _PARTIALS[node.op](node, *node.args), strict=True)
            slopes = [(x, s if isinstance(s, _Flow) else _Flow(table.of(s))) for x, s in pairs]
            own = [(x, slope) for x, slope in slopes if x in links and slope.amount.value != 0]
            if own:
                links[node] = own

    rows = np.full((len(outputs), len(variables)), table.nil)
    for row, output in zip(rows, outputs, strict=True):
        flows = {output: _Flow(table.of(1))}
        for node in reversed(links):
            if node in flows:
                amount, condition = flows[node]
                for argument, (slope, only) in links[node]:
                    both = condition & only if condition and only else condition or only
                    flow = _Flow(amount * slope, both)
                    flows[argument] = flows[argument].plus(flow) if argument in flows else flow
        row[:] = [flows[x].selected() if x in flows else table.nil for x in variables]
    return rows
