"""Eliminates some variables from a few linear terms, by dense QR, and keeps what that leaves."""

import heapq
import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

# A column says nothing new if elimination leaves it this share of its norm.
_NULL = 1e-11


class Term(NamedTuple):
    """Rows of `[J | r]`, with a block for each of its distinct `variables`.

    `sources` names the given terms that went into it.
    """

    variables: list[Any]
    rows: np.ndarray
    sources: list[Any]


def eliminated(
    terms: list[Term], widths: Mapping[Any, int], leaving: Mapping[Any, np.ndarray | None]
) -> list[Term]:
    """Terms on the other variables whose squares sum to the least that the given ones can.

    A constant is left out of that sum. Which terms result depends on no number, so some may have no
    rows. `leaving` has for each variable the mask of its free columns, or None if all are.
    """
    live, numbers = dict(enumerate(terms)), itertools.count(len(terms))
    around: dict[Hashable, set[int]] = {variable: set() for variable in leaving}
    for number, term in live.items():
        for variable in term.variables:
            if variable in around:
                around[variable].add(number)

    def reach(variable: Hashable) -> dict[Hashable, None]:
        return {other: None for n in sorted(around[variable]) for other in live[n].variables}

    # By least degree. A degree is looked at again only when its turn comes.
    queue = [(len(own), turn, variable) for turn, (variable, own) in enumerate(around.items())]
    heapq.heapify(queue)
    while queue:
        degree, turn, variable = heapq.heappop(queue)
        if not around.get(variable):
            continue
        front, own = reach(variable), set(around[variable])
        if queue and len(front) > max(degree, queue[0][0]):
            heapq.heappush(queue, (len(front), turn, variable))
            continue
        pivots = [one for one in front if one in around and around[one] <= own]
        for one in pivots:
            del front[one], around[one]
        number = next(numbers)
        parts = [live.pop(n) for n in sorted(own)]
        live[number] = _joined(parts, widths, {one: leaving[one] for one in pivots}, list(front))
        for other in front:
            if other in around:
                around[other] -= own
                around[other].add(number)
    return _merged([term for term in live.values() if term.variables], widths)


def _merged(terms: list[Term], widths: Mapping[Any, int]) -> list[Term]:
    """A term goes into another that has all its variables, so that terms cannot pile up."""
    if len(terms) == 1:
        return terms
    groups: list[tuple[set[Hashable], list[Term]]] = []
    holding: dict[Hashable, list[int]] = {}
    for term in sorted(terms, key=lambda term: -len(term.variables)):
        own = set(term.variables)
        host = next((n for n in holding.get(term.variables[0], ()) if own <= groups[n][0]), None)
        if host is None:
            for variable in own:
                holding.setdefault(variable, []).append(len(groups))
            groups.append((own, [term]))
        else:
            groups[host][1].append(term)
    return [_joined(parts, widths, {}, parts[0].variables) for _, parts in groups]


def _joined(
    parts: list[Term],
    widths: Mapping[Any, int],
    pivots: Mapping[Any, np.ndarray | None],
    others: list[Any],
) -> Term:
    starts, columns = {}, 0
    for variable in (*pivots, *others):
        starts[variable] = columns
        columns += widths[variable]
    front, top = np.zeros((sum([len(part.rows) for part in parts]), columns + 1), order="F"), 0
    for variables, rows, _ in parts:
        band, first = front[top : top + len(rows)], 0
        for variable in variables:
            start, width = starts[variable], widths[variable]
            band[:, start : start + width] = rows[:, first : first + width]
            first += width
        band[:, -1] = rows[:, -1]
        top += len(rows)
    for variable, free in pivots.items():
        if free is not None:
            front[:, starts[variable] + np.flatnonzero(~free)] = 0
    gone = starts[others[0]] if others else columns
    # The longest list is added to, as a chain of eliminations would otherwise copy it each time.
    sources, *more = sorted([part.sources for part in parts], key=len, reverse=True)
    for some in more:
        sources += some
    return Term(others, _remainder(front, gone), sources)


def _remainder(front: np.ndarray, gone: int) -> np.ndarray:
    """The triangle of what the first `gone` columns cannot explain."""
    if not len(front):
        return front[:, gone:]
    head, triangle = front[:, :gone], scipy.linalg.lapack.dgeqrf(front)[0]
    squares = np.einsum("ij,ij->j", head, head)
    if len(front) < gone or (triangle.diagonal()[:gone] ** 2 <= _NULL**2 * squares).any():
        # A null column has taken a row that belongs to the others.
        basis, ranked, _ = scipy.linalg.qr(head / np.sqrt(squares + (squares == 0)), pivoting=True)
        rank = np.count_nonzero(np.abs(ranked.diagonal()) > _NULL)
        return _remainder(basis[:, rank:].T @ front[:, gone:], 0)
    return np.triu(triangle[gone : front.shape[1] - 1, gone:])
