"""The places that a walk over a function's captures has read, to tell quickly that none has changed."""

import itertools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

_MISSING = itertools.repeat(object())


class Places:
    """Each list has one kind of place.

    Attributes:
        objects: their types.
        attributes: of an object, by name.
        containers: all their items, and a mapping's values.
        names: those of a namespace, which need not exist.
        measures: a function of an object, whose results are compared by value.
    """

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.attributes: list[tuple[Any, str]] = []
        self.containers: list[Collection[Any]] = []
        self.names: list[tuple[Mapping[str, Any], Collection[str]]] = []
        self.measures: list[tuple[Callable[[Any], Any], Any]] = []
        self._remembered: tuple[list[Any], list[Any]] | None = None

    def remember(self) -> None:
        self._mappings = [x for x in self.containers if isinstance(x, Mapping)]
        self._remembered = self._read()

    def are_unchanged(self) -> bool:
        now, then = self._read(), self._remembered
        return bool(now and then and now[1] == then[1] and all(map(operator.is_, now[0], then[0])))

    def _read(self) -> tuple[list[Any], list[Any]] | None:
        """The objects, and what is compared by value. That has the lengths, which align the objects."""
        found = [*map(type, self.objects), *itertools.chain(*self.containers)]
        for mapping in self._mappings:
            found += mapping.values()
        for namespace, names in self.names:
            found += map(namespace.get, names, _MISSING)
        try:
            found += itertools.starmap(getattr, self.attributes)
        except (AttributeError, ValueError):  # A slot or a cell is empty.
            return None
        return found, [*map(len, self.containers), *[f(x) for f, x in self.measures]]
