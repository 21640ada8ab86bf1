"""The bounds within which a constraint keeps its residual."""

import math
from typing import Any, NamedTuple

from ..errors import GraphError
from ..tensors import as_float_tensor
from .feed import Datum


class Bounds(NamedTuple):
    """Each ends in an axis for the residual's entries. A side that is missing is infinite."""

    lower: Datum
    upper: Datum

    @classmethod
    def of(cls, size: int, name: str, lower: Any, upper: Any) -> "Bounds":
        """From what a user gave for the factors `name`, whose residuals have `size` entries."""
        return cls(_side("lower", lower, size, name), _side("upper", upper, size, name))

    def updated(self, size: int, name: str, changes: dict[str, Any]) -> "Bounds":
        sides = {side: _side(side, given, size, name) for side, given in changes.items()}
        return self._replace(**sides)


def _side(side: str, given: Any, size: int, name: str) -> Datum:
    if given is None:
        given = -math.inf if side == "lower" else math.inf
    value = as_float_tensor(given, f"{name}: {side}")
    if value.shape[-1:] not in ((), (1,), (size,)):
        raise GraphError(
            f"{name}: {side} must be a number or end in an axis of {size} or 1, for residuals of "
            f"{size} entries; got {tuple(value.shape)}"
        )
    return Datum.of(value.expand(*value.shape[:-1], size), 1, given)
