"""Covariances from the clique tree, and the test of a factor against them."""

from typing import Any

import numpy as np
import scipy.linalg

from ..errors import GraphError, UnderconstrainedError, listed
from ..problem.entry import Entry
from ..sparse.compiled import one_blas_thread
from . import edits, state, substitution
from .engine import Engine, clique_at, factor_at, variable_at
from .mirror import Mirror
from .records import numbers_at
from .rows import describe

# Beyond so many variables, one pass down the tree is quicker than a pass up for each.
_FEW = 100


def joint(engine: Engine, variables: list[int]) -> np.ndarray:
    records = list(map(variable_at, variables))
    waiting = np.repeat([bool(x.waiting) for x in records], [x.width for x in records])
    roots = _whitened(engine, variables, np.eye(len(waiting)))
    roots[waiting] = np.nan
    found = roots @ roots.T
    found[waiting], found[:, waiting] = np.nan, np.nan
    return found


def of_each(engine: Engine, variables: list[int], width: int) -> np.ndarray:
    """(variables, width, width)."""
    found = np.zeros((len(variables), width, width))
    if len(variables) <= _FEW:
        for target, variable in zip(found, variables, strict=True):
            target[:] = joint(engine, [variable])
        return found
    with one_blas_thread():
        blocks = _from_the_roots(engine, variables)
    for target, variable in zip(found, variables, strict=True):
        target[:] = np.nan if variable_at(variable).waiting else blocks.get(variable, 0.0)
    return found


def chi_squared(mirror: Mirror, entry: Entry) -> np.ndarray:
    """For each factor r' (I + J C J')^-1 r. It edits the engine, which has to be put back."""
    engine, measurement = mirror.engine, entry.measurement
    for table, serials in measurement.arguments:
        for serial in serials.ravel().tolist():
            if not mirror.address_of((table, serial)):
                raise GraphError(f"{table.label(serial)} has no estimate yet; call update first")
    kind, data = mirror.kinds.read(entry)
    found, rows = np.empty(measurement.count), entry.size
    for k, arguments in enumerate(mirror.arguments_of(measurement, kind.roles)):
        variables = arguments[::2].tolist()
        _require_known(mirror, variables, kind.roles, describe(measurement, k))
        factor = edits.add_factor(engine.address, kind.address, rows, 0, arguments, data[k], -1, k)
        linear = np.empty(rows * (1 + factor_at(factor).columns))
        substitution.at_estimate(engine.address, factor, linear)
        if not np.isfinite(linear).all():
            raise GraphError(f"{describe(measurement, k)} is not finite at the estimate")
        ends = rows * np.cumsum([1] + [variable_at(one).width for one in variables[:-1]])
        residual, *blocks = np.split(linear, ends)
        roots = _whitened(engine, variables, np.hstack([x.reshape(rows, -1) for x in blocks]))
        triangle: Any = np.linalg.qr(np.vstack([np.eye(rows), roots.T]), "r")
        found[k] = np.square(np.linalg.solve(triangle.T, residual)).sum()
    return found


def _require_known(mirror: Mirror, variables: list[int], roles: list[int], name: str) -> None:
    """A held frame has no covariance, but tells nothing of where its piece of the graph is."""
    records = list(map(variable_at, variables))
    loose = [one for one, record in zip(variables, records, strict=True) if record.waiting]
    substitution.paths(mirror.engine.address, np.array(variables))
    roots = [x for x in map(clique_at, mirror.engine.listed()) if not x.parent]
    is_absolute = any(
        x.fixed if role & state.MOVES else x.moves for x, role in zip(records, roles, strict=True)
    )
    if is_absolute or len(roots) > 1:
        loose += [root.hold for root in roots if root.hold]
    if loose:
        names = [table.label(serial) for table, serial in map(mirror.keys.__getitem__, loose)]
        raise UnderconstrainedError(
            f"{name} cannot be tested, as nothing tells yet where {listed(names)} is", tuple(names)
        )


def _whitened(engine: Engine, variables: list[int], rows: np.ndarray) -> np.ndarray:
    addresses = np.array(variables, np.int64)
    found = np.empty((len(rows), substitution.paths(engine.address, addresses)))
    substitution.whiten(engine.address, addresses, rows, found)
    # What a frozen column's huge pivot leaves of an entry stands for zero.
    found[np.abs(found) < state.RIGID**-0.75] = 0
    return found


def _from_the_roots(engine: Engine, variables: list[int]) -> dict[int, np.ndarray]:
    """With a front [D; B] and its separator's covariance S, its own is D'^-1 (I + B' S B) D^-1."""
    substitution.paths(engine.address, np.array(variables, np.int64))
    below: dict[int, list[int]] = {}
    for address in engine.listed():
        below.setdefault(clique_at(address).parent, []).append(address)
    found = {}
    todo = [(root, dict[int, range](), np.zeros((0, 0))) for root in below.get(0, ())]
    while todo:
        address, above, outer = todo.pop()
        clique, places, size = clique_at(address), {}, 0
        members = numbers_at(clique.variables, clique.variable_count, np.int64).tolist()
        for member in members:
            places[member] = range(size, size := size + variable_at(member).width)
        picked = [row for member in members[clique.frontals :] for row in above[member]]
        width, whole = clique.width, np.empty((size, size))
        panel = numbers_at(clique.front, width * clique.height).reshape(width, -1)
        inverse = scipy.linalg.lapack.dtrtri(np.triu(panel[:, :width]))[0]
        inverse[np.abs(inverse) < state.RIGID**-0.75] = 0
        gain = -inverse @ panel[:, width:size]
        whole[width:, width:] = outer[np.ix_(picked, picked)]
        whole[:width, width:] = gain @ whole[width:, width:]
        whole[width:, :width] = whole[:width, width:].T
        whole[:width, :width] = inverse @ inverse.T + whole[:width, width:] @ gain.T
        for member in members[: clique.frontals]:
            own = slice(places[member].start, places[member].stop)
            found[member] = whole[own, own].copy()
        todo += [(child, places, whole) for child in below.get(address, ())]
    return found
