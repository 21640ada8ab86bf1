"""Takes variables out of a graph, and leaves what their factors knew as dense priors."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .errors import GraphError
from .factors.marginal import MarginalPrior, marginal_prior
from .manifolds.protocol import Motion
from .model.factors import Measurement
from .model.model import ABSOLUTE, Symmetry
from .model.table import Selection
from .model.values import Snapshot
from .problem.contents import Contents
from .problem.entry import Entry
from .problem.prepared import describe
from .solver import gauge
from .sparse.marginals import Term, eliminated

# A prior is trusted, and is there.
_YES = np.ones(1, bool)


class Source(NamedTuple):
    """A factor that is absorbed: which of the graph's it is, and its arguments."""

    number: int
    position: int
    variables: list[Any]
    symmetry: Symmetry


def _term_of(
    source: Source, blocks: Sequence[np.ndarray], residual: np.ndarray, fixed: Collection[Any]
) -> Term:
    """Without the fixed variables, and with one block for a variable that is given twice."""
    own: dict[Hashable, np.ndarray] = {}
    for variable, block in zip(source.variables, blocks, strict=True):
        if variable not in fixed:
            own[variable] = own[variable] + block if variable in own else block
    return Term(list(own), np.concatenate([*own.values(), residual[:, None]], 1), [source])


def _symmetry_of(prior: Term, is_still: Callable[[Any], bool]) -> Symmetry:
    """A prior anchors the graph only if what it stands for did.

    `is_still` tells of a variable that the prior does not have whether it was fixed or held.
    """
    motions, inverted, moved, pinned = Motion.SIMILARITY.value, False, set[Any](), set[Any]()
    for _, _, variables, symmetry in prior.sources:
        motions, inverted = motions & symmetry.motions.value, inverted or symmetry.inverted
        for k, variable in enumerate(variables):
            (moved if k in symmetry.moving else pinned).add(variable)
    if moved & pinned or any(map(is_still, moved.difference(prior.variables))):
        return ABSOLUTE
    moving = tuple([k for k, variable in enumerate(prior.variables) if variable in moved])
    return Symmetry(Motion(motions), moving, inverted)


def replace_by_priors(
    contents: Contents,
    leaving: Iterable[Selection],
    absorbed: Mapping[int, list[int]],
    priors: Iterable[Measurement],
) -> list[int]:
    """`absorbed` has for each entry the positions of the factors that go. Gives the priors' numbers."""
    store, numbers = contents.store, []
    for prior in priors:
        entry = Entry(prior, prior.size or 0, None, False, _YES, _YES)
        numbers.append(store.number_of(store.add(entry)))
    for number, positions in absorbed.items():
        store.remove(number, positions)
    for selection in leaving:
        contents.drop_variables(selection, marginalised=True)
    return numbers


def marginalize(
    contents: Contents,
    selections: Sequence[Selection],
    values: Snapshot,
    rejected: Collection[tuple[int, int, int]],
) -> None:
    """`rejected` has the number, position and graph of the factors that count for nothing."""
    form = contents.working_format(values)
    problem, state = contents.problem(form), contents.start(values, form)
    problem, rosters = gauge.fix(problem, state)[0], contents.rosters
    columns, still = problem.structure.columns, problem.still
    chosen = np.zeros(len(columns), bool)
    for table, serials in selections:
        chosen[columns.of_space[table.space][table.roster.slots_of(serials)]] = True
    fixed = set(np.flatnonzero(problem.structure.fixed).tolist())
    near = chosen | problem.structure.fixed
    for _, every in problem.with_columns():
        near[every[chosen[every].any(1)]] = True

    terms: list[list[Term]] = [[] for _ in range(form.graphs)]
    for whole, every in problem.with_columns():
        taken = chosen[every].any(1)
        if isinstance(whole.model.residual, MarginalPrior):
            taken |= near[every].all(1)
        if not taken.any():
            continue
        batch = whole.select(taken)
        if batch.hard:
            raise GraphError(
                f"the constraint {describe(batch, 0, rosters)} cannot be marginalised; remove it first"
            )
        residuals, jacobians = (
            x.cpu().double().numpy() for x in batch.linearize(batch.gather(state))[:2]
        )
        for k, (origin, variables) in enumerate(zip(batch.origin.T, every[taken], strict=True)):
            assert batch.symmetry
            source = Source(int(origin[0]), int(origin[1]), variables.tolist(), batch.symmetry)
            for graph, own in enumerate(terms):
                blocks = np.split(jacobians[..., graph, k], np.cumsum(batch.widths)[:-1], 1)
                own.append(_term_of(source, blocks, residuals[:, graph, k], fixed))
                if (source.number, source.position, graph) in rejected:
                    own[-1].rows[:] = 0
                if not np.isfinite(own[-1].rows).all():
                    raise GraphError(f"{describe(batch, k, rosters)} is not finite at these values")

    starts, leaving = columns.starts, np.flatnonzero(chosen).tolist()
    absorbed: dict[int, list[int]] = {}
    for term in terms[0]:
        absorbed.setdefault(term.sources[0].number, []).append(term.sources[0].position)
    widths = dict(enumerate(np.diff(starts).tolist()))
    found = [
        eliminated(own, widths, {k: ~mask[starts[k] : starts[k + 1]] for k in leaving})
        for own, mask in zip(terms, still, strict=True)
    ]
    places = {
        column: (space, slot)
        for space, own in columns.of_space.items()
        for slot, column in enumerate(own.tolist())
        if near[column]
    }
    is_still, priors = columns.any_of(still[0]), []
    for alike in zip(*found, strict=True):
        first = alike[0]
        rows = np.zeros((form.graphs, max(len(x.rows) for x in alike), first.rows.shape[1]))
        for target, term in zip(rows, alike, strict=True):
            target[: len(term.rows)] = term.rows
        if rows.size:
            where = [places[column] for column in first.variables]
            origins = (
                torch.cat([state[s][:, :, slot] for s, slot in where]).T.cpu().double().numpy()
            )
            variables = [
                Selection(rosters[s].table, np.array(rosters[s].serials[slot])) for s, slot in where
            ]
            data = (origins, rows) if form.batched else (origins[0], rows[0])
            priors.append(marginal_prior(variables, _symmetry_of(first, is_still.item), *data))
    gone = [Selection(x.table, x.serials[chosen[columns.of_space[s]]]) for s, x in rosters.items()]
    replace_by_priors(contents, [one for one in gone if len(one.serials)], absorbed, priors)
