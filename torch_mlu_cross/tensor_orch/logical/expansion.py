"""Turns tensor nodes into physical nodes, for just the cells that are needed.

A cell is known by its flat, row-major position in its tensor node.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..errors import SweepError
from ..physical import assembly, stacking
from ..physical.calls import Stack, Vertex, in_order
from ..physical.node import make_node
from .axes import coords_at, spelt
from .dim import Given


def ordered(nodes: Sequence[Any]) -> list[Any]:
    """The dims and nodes that these need, and themselves, each after all that it needs."""
    return in_order(nodes, lambda node: node._sources())


class Grid:
    """`cells` has, for each of the nodes, a physical node or a stack for each cell that exists."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self._nodes = [x for x in ordered(nodes) if not isinstance(x, Given)]
        asked = {id(node): [node._positions()] for node in nodes}
        self._needed: dict[int, np.ndarray] = {}
        for node in reversed(self._nodes):
            cells = self._needed[id(node)] = np.unique(np.concatenate(asked.pop(id(node))))
            for key in node.alignment:
                if not isinstance(node.inputs[key], Given):
                    flat = _sources(node, key, cells)
                    gaps = flat.ndim > 1 and node._taken is not None
                    asked.setdefault(id(node.inputs[key]), []).append(
                        flat[node._taken[cells]] if gaps else flat.ravel()
                    )
        self._built: dict[int, np.ndarray] = {}
        for node in self._nodes:
            self._built[id(node)] = self._build(node)
        # No cell is needed that does not exist, so these are all that were built.
        self.cells: list[list[Any]] = [self._built[id(node)].tolist() for node in nodes]

    def locate(self, cell: Vertex) -> dict[str, Any]:
        """The labels of a physical node."""
        if id(cell) not in self._places:
            return {}
        node, flat = self._places[id(cell)]
        return coords_at(node._axes, flat)

    def described(self) -> Iterator[tuple[Vertex, str]]:
        """Each physical node, with its labels as text. For many nodes it is faster than `locate`."""
        for node in self._nodes:
            if node.function:
                cells = self._needed[id(node)]
                texts = np.full(len(cells), "", object)
                positions = np.unravel_index(cells, node.shape) if node.dims else ()
                for at, (name, axis) in enumerate(node._axes.items()):
                    used, inverse = np.unique(positions[at], return_inverse=True)
                    own = [", " * bool(at) + spelt(coords_at({name: axis}, x)) for x in used]
                    texts += stacking.objects(own)[inverse]
                yield from zip(self._built[id(node)].tolist(), texts.tolist(), strict=True)

    @functools.cached_property
    def _places(self) -> dict[int, tuple[Any, int]]:
        return {
            id(cell): (node, flat)
            for node in self._nodes
            if node.function
            for cell, flat in zip(
                self._built[id(node)], self._needed[id(node)].tolist(), strict=True
            )
        }

    def _build(self, node: Any) -> np.ndarray:
        cells = self._needed[id(node)]
        columns = [
            self._column(node, key, cells)
            if key in node.alignment
            else itertools.repeat(value, len(cells))
            for key, value in node.inputs.items()
        ]
        rows = zip(*columns, strict=True) if columns else [()] * len(cells)
        if node.function:
            call = node._call()
            return stacking.objects([make_node(call, row) for row in rows])
        if node._recipe:
            return stacking.objects(list(map(functools.partial(_assembled, node), rows, cells)))
        return stacking.objects(list(columns[0]))

    def _column(self, node: Any, key: str | int, cells: np.ndarray) -> list[Any]:
        """One argument of each cell."""
        source, wanted = node.inputs[key], _sources(node, key, cells)
        if isinstance(source, Given):
            items = stacking.objects(source._values)[wanted]
        else:
            # A gap gets some neighbour, which is dropped below.
            places = np.searchsorted(self._needed[id(source)], wanted)
            items = self._built[id(source)].take(places, mode="clip")
        if items.ndim == 1:
            return items.tolist()
        blocks = items if node._taken is None else map(stacking.kept, items, node._taken[cells])
        return [Stack(block.ravel().tolist(), block.shape) for block in blocks]


def _assembled(node: Any, row: Sequence[Any], flat: int) -> Any:
    """If it needs no other cell it is made now, so that its key is that of the plain value."""
    if any(isinstance(item, Vertex | Stack) for item in row):
        return Stack(list(row), recipe=node._recipe)
    try:
        return assembly.assemble(node._recipe, row)
    except Exception as error:  # A dataclass may check its fields.
        at = spelt(coords_at(node._axes, flat))
        raise SweepError(f"an argument cannot be built at {at}: {error!r}") from error


def _sources(node: Any, key: str | int, cells: np.ndarray) -> np.ndarray:
    """The cell of an input that each of `cells` takes, with further axes for any that are reduced."""
    plan, stride = node.alignment[key], 1
    reduced = node._reduced if node._reduced.keys() & plan.keys() else {}
    own = dict(
        zip(node.dims, np.unravel_index(cells, node.shape) if node.dims else (), strict=True)
    )
    flat = np.zeros((len(cells), *map(len, reduced.values())), np.int64)
    for name, axis in reversed(node.inputs[key]._axes.items()):
        shape = [1] * flat.ndim
        shape[1 + list(reduced).index(name) if name in reduced else 0] = -1
        flat += stride * (plan[name][own[name]] if name in own else plan[name]).reshape(shape)
        stride *= len(axis)
    return flat
