"""`DryRun`: what a run would take from the cache, what it would compute, and why."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..physical.calls import Vertex
from .axes import spelt

_SHOWN_CELLS = 3


class Miss(NamedTuple):
    """A cell that would run.

    Attributes:
        function: the name of its function.
        coords: its labels, by dimension.
        reason: why the cache does not have it, as a sentence.
    """

    function: str
    coords: dict[str, Any]
    reason: str


class DryRun:
    """What `dry_run` gives. Print it for a line for each function and reason.

    Attributes:
        hits: how many cells a run would load. A hit spares all behind it.
        misses: how many it would compute.
    """

    def __init__(
        self,
        hits: int,
        missing: list[tuple[Vertex, str]],
        locate: Callable[[Vertex], dict[str, Any]],
    ) -> None:
        self.hits, self.misses = hits, len(missing)
        self._missing, self._locate = missing, locate

    @functools.cached_property
    def cells(self) -> list[Miss]:
        """A (function, coords, reason) for each miss. Each comes after those that it needs."""
        return [Miss(x._call.task._name, self._locate(x), reason) for x, reason in self._missing]

    def __str__(self) -> str:
        groups: dict[tuple[str, str], list[Vertex]] = collections.defaultdict(list)
        for node, reason in self._missing:
            groups[node._call.task._name, reason].append(node)
        lines = [f"{self.hits} hits, {self.misses} misses"]
        for (function, reason), nodes in groups.items():
            lines.append(f"{function}, {len(nodes)} cell{'s' * (len(nodes) > 1)}: {reason}")
            shown = [spelt(coords) for x in nodes[:_SHOWN_CELLS] if (coords := self._locate(x))]
            shown += [f"and {len(nodes) - len(shown)} more"] * (0 < len(shown) < len(nodes))
            lines += [f"    {text}" for text in shown]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<DryRun: {self}>"
