"""Turns tensor nodes into physical nodes, for just the cells that are needed.

A cell is known by its flat, row-major position in its tensor node.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from ..physical import stacking
from ..physical.calls import Stack, Vertex
from ..physical.node import Node, make_node
from .dim import Dim


class Grid:
    """`roots` has a node for each cell of the last of `ordered`, which comes after all it needs."""

    def __init__(self, ordered: list[Any]) -> None:
        self._calls = [x for x in ordered if not isinstance(x, Dim)]
        asked = {id(ordered[-1]): [np.arange(math.prod(ordered[-1].shape))]}
        self._needed: dict[int, np.ndarray] = {}
        for node in reversed(self._calls):
            cells = self._needed[id(node)] = np.unique(np.concatenate(asked.pop(id(node))))
            for key in node.alignment:
                if not isinstance(node.inputs[key], Dim):
                    asked.setdefault(id(node.inputs[key]), []).append(
                        _sources(node, key, cells).ravel()
                    )
        self._built: dict[int, np.ndarray] = {}
        for node in self._calls:
            self._built[id(node)] = self._build(node)
        self.roots: list[Node] = self._built[id(ordered[-1])].tolist()

    def locate(self, cell: Vertex) -> dict[str, Any]:
        """The labels of a physical node."""
        if id(cell) not in self._places:
            return {}
        node, flat = self._places[id(cell)]
        positions = np.unravel_index(flat, node.shape)
        return {
            n: axis.values[at] for (n, axis), at in zip(node._axes.items(), positions, strict=True)
        }

    @functools.cached_property
    def _places(self) -> dict[int, tuple[Any, int]]:
        return {
            id(cell): (node, flat)
            for node in self._calls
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
        if node.function is None:
            return stacking.objects(list(columns[0]))
        call, rows = node._call(), zip(*columns, strict=True) if columns else [()] * len(cells)
        return stacking.objects([make_node(call, row) for row in rows])

    def _column(self, node: Any, key: str | int, cells: np.ndarray) -> list[Any]:
        """One argument of each cell."""
        source, wanted = node.inputs[key], _sources(node, key, cells)
        if isinstance(source, Dim):
            items = stacking.objects(source._values)[wanted]
        else:
            items = self._built[id(source)][np.searchsorted(self._needed[id(source)], wanted)]
        if items.ndim == 1:
            return items.tolist()
        return [Stack(block.ravel().tolist(), block.shape) for block in items]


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
