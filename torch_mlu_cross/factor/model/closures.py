"""A user's function: when two of them are the same, and what one takes from outside."""

import contextlib
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from ..._reach import reach


@dataclass(frozen=True, eq=False)
class UserFunction:
    """Equal for the copies of a function that a loop makes, if they can only act alike."""

    call: Callable[..., Any]

    @property
    def name(self) -> str:
        return getattr(self.call, "__name__", type(self.call).__name__)

    def captured(self) -> "Captured":
        """What the names that it takes from outside stand for at this moment."""
        function, found = self.call, Captured()
        if isinstance(function, types.FunctionType):
            code, outside = function.__code__, function.__globals__
            found.update({name: outside[name] for name in reach(code).globals if name in outside})
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    found[name] = cell.cell_contents
        return found

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> Hashable:
        function = self.call
        if isinstance(function, types.MethodType):
            return function.__func__, id(function.__self__)
        if not isinstance(function, types.FunctionType) or function.__kwdefaults__:
            return id(function)
        cells, defaults = function.__closure__ or (), function.__defaults__ or ()
        return id(function.__code__), tuple(map(id, (function.__globals__, *cells, *defaults)))


class Captured(dict[str, Any]):
    """Outside names with their values. It pickles as empty, since those may be anything."""

    def changed_since(self, earlier: "Captured") -> str | None:
        """A name that now stands for something else."""
        for name, value in self.items():
            before = earlier.get(name, value)
            both_numbers = isinstance(before, int | float) and isinstance(value, int | float)
            if before is not value and not (both_numbers and before == value):
                return name
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Captured, ()
