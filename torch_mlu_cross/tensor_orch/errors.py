"""The errors of a sweep."""

from typing import Any


class SweepError(ValueError):
    """A sweep, or its configuration, is not valid."""


class CacheError(RuntimeError):
    """The cache cannot be opened or written."""


class CellError(RuntimeError):
    """A cell failed.

    Attributes:
        function: the name of its function.
        coords: its label on each dimension, by name.
        traceback: the text of its own traceback, wherever it ran.
    """

    def __init__(self, function: str, traceback: str, coords: dict[str, Any] | None = None) -> None:
        super().__init__(function, traceback)
        self.function, self.traceback, self.coords = function, traceback, coords or {}

    def __str__(self) -> str:
        where = ", ".join(f"{name}={label!r}" for name, label in self.coords.items())
        return (
            f"{self.function} failed{f' at {where}' if where else ''}:\n{self.traceback.rstrip()}"
        )
