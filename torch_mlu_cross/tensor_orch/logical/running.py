"""Runs tensor nodes on an engine, and labels what comes back."""

from collections.abc import Sequence
from typing import Any

from ..errors import CellError
from ..physical import assembly
from ..physical.calls import Vertex, vertices_in
from ..physical.engine import Engine
from .dry_run import DryRun
from .expansion import Grid
from .result import Result


def dry_run(engine: Engine, nodes: Sequence[Any]) -> DryRun:
    grid = Grid(nodes)
    roots = [root for cells in grid.cells for root in vertices_in(cells)]
    return DryRun(*engine._foresee(roots, grid.described()), grid.locate)


def results(engine: Engine, nodes: Sequence[Any], compute: bool = True) -> list[Result]:
    """One run for all, so that what they share is computed once."""
    grid = Grid(nodes)
    roots = [list(vertices_in(cells)) for cells in grid.cells]
    run = engine._compute(
        [root for own in roots for root in own], grid.locate, compute, grid.described()
    )
    found, start = [], 0
    for node, cells, own in zip(nodes, grid.cells, roots, strict=True):
        values, start = run.values[start : start + len(own)], start + len(own)
        if not all(isinstance(cell, Vertex) for cell in cells):
            by_id = dict(zip(map(id, own), values, strict=True))
            values = [_value(cell, by_id) for cell in cells]
        result = Result._of(node._axes, values, node._exists)
        result.hits, result.computed = run.hits, run.computed
        result.failures = [error for _, error in run.failures]
        found.append(result)
    return found


def _value(cell: Any, by_id: dict[int, Any]) -> Any:
    for source in vertices_in([cell]):
        if isinstance(by_id[id(source)], CellError):
            return by_id[id(source)]
    return assembly.resolved(cell, lambda source: by_id[id(source)])
