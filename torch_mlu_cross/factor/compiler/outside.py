"""The tensors that a function takes from outside, and what it computes from those alone.

That part is left to torch, which does it again before each use of the compiled code. So it can use
any operator, and gradients reach the captured tensors through it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    """Stands for a tensor in a recorded call: a captured one, or the result of an earlier call."""

    number: int


class _Call(NamedTuple):
    op: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[int]
    seen: str


def map_leaves(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """An operator's arguments or results, with `function` of each that is of this `kind`."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return [map_leaves(function, item, kind) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(function, item, kind) for name, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(found.append, value)
    return found


class Prologue:
    """Recorded calls. It holds no captured tensor, so it serves any others of the same layout.

    Attributes:
        captured: the places of the captured tensors.
        tables: the places of the tensors that compiled code reads.
    """

    def __init__(self) -> None:
        self.captured: list[int] = []
        self.tables: list[int] = []
        self._calls: list[_Call] = []

    def record(
        self, op: Any, args: Any, kwargs: dict[str, Any], result: Any, at: list[int]
    ) -> None:
        """`at` has the place of each tensor in the `result`."""
        self._calls.append(_Call(op, args, kwargs, at, _visible(result)))

    def run(self, captured: Sequence[Tensor]) -> list[Tensor] | None:
        """The tables, or None if the function would see another shape or number than it did."""
        values = dict(zip(self.captured, captured, strict=True))
        for op, args, kwargs, places, seen in self._calls:
            args, kwargs = map_leaves(lambda place: values[place.number], (args, kwargs), Place)
            result = op(*args, **kwargs)
            if _visible(result) != seen:
                return None
            values.update(zip(places, tensors_in(result), strict=True))
        return [values[place] for place in self.tables]


def copy_of(constant: Tensor) -> Tensor:
    """As an operator, by which a constant becomes a table."""
    return torch.clone(constant)


def _visible(result: Any) -> str:
    """What Python could have read of a result. As text, so that NaN equals NaN."""
    return repr(map_leaves(lambda tensor: tensor.shape, result))
