"""Further starts for a plan that has ended in collision, solved together as one batch.

Each start is the best plan that passes through a random clear posture halfway, with the obstacles
left out. It is smooth and keeps every other factor, so the descent from it does not begin by
falling back into the first plan. The batch has penalties for constraints, and is solved roughly.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..manifolds.protocol import Space
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from ..solver.descent import descend
from ..solver.options import Options
from ..solver.outcome import Outcome
from ..solver.safety import Safety
from ..sparse import components
from . import penalties
from .choice import mix

# So many postures are drawn for each that is needed, and the clear ones go first.
_DRAWS = 4
# A posture is at least this share of the way from the first plan's to a random one.
_NEAREST = 0.2
# The best few are solved to the end, under any constraints, until one is feasible.
_MOST_FINISHED = 3
# Bounds a batch's memory, when many graphs have collided.
_MOST_JACOBIAN_ENTRIES = 1 << 24


class _Stretch(NamedTuple):
    """Free states that `obstacles` join, by rising slots, and the part of the graph that has them."""

    space: Space
    slots: np.ndarray
    part: int
    obstacles: list[FactorBatch]


def past_collisions(
    problem: Problem, outcome: Outcome, safety: Safety, options: Options, notes: list[str]
) -> tuple[Outcome, Safety]:
    """The cheapest safe plan that another start leads to, or else the same. It adds to `notes`."""
    # An obstacle may as well have pressed a plan past a limit, or kept it from its goal.
    failed = (safety.clearance < np.inf) & ~safety.holds
    if not failed.any():
        return outcome, safety
    failed &= ~_is_hopeless(problem, outcome.state, notes)
    if not (failed.any() and options.retries) or options.is_overdue:
        return outcome, safety

    graphs, entries = np.flatnonzero(failed.any(1)), problem.structure.batch_starts[-1][2]
    at_once = max(1, _MOST_JACOBIAN_ENTRIES // (entries * options.retries))
    ranked = {s: x[:, :, None].repeat(1, 1, _MOST_FINISHED, 1) for s, x in outcome.state.items()}
    clear, tried = np.zeros(failed.shape, int), options.retries * failed.sum()
    with problem.stopwatch("other starts"):
        soft = penalties.softened(problem, outcome.state)
        for some in np.split(graphs, range(at_once, len(graphs), at_once)):
            found, clear[some] = _best_detours(soft, outcome.state, some, failed[some], options)
            for space, values in found.items():
                ranked[space][:, some, : values.shape[2]] = values
    where = f" in {len(graphs)} of the graphs" * problem.form.batched
    notes.append(
        f"the first plan was not feasible{where}; {clear[failed].sum()} of {tried} other starts "
        "led clear of the obstacles"
    )
    options = replace(options, multipliers=None)
    for rank in range(min(_MOST_FINISHED, options.retries)):
        # A constraint may yet clear what its penalty has yielded to.
        trying = failed & (clear + problem.is_constrained > rank)
        if not trying.any():
            break
        start = mix(problem, trying, {s: x[:, :, rank] for s, x in ranked.items()}, outcome.state)
        again = descend(problem, start, options)
        is_mended = trying & _safety(problem, again).holds
        if is_mended.any():
            if (is_mended != trying).any():
                again = descend(
                    problem, mix(problem, is_mended, again.state, outcome.state), options
                )
            outcome, failed = again, failed & ~is_mended
            safety = _safety(problem, outcome)
    return outcome, safety


def _safety(problem: Problem, outcome: Outcome) -> Safety:
    safety = Safety.of(problem, outcome)
    assert safety is not None
    return safety


def _is_hopeless(problem: Problem, state: State, notes: list[str]) -> np.ndarray:
    """The (graphs, parts) in which a state whose positions are fixed is itself in collision."""
    columns, still = problem.structure.columns, problem.still.min(0)
    hopeless, culprits = np.zeros((problem.parts.number, problem.form.graphs), bool), []
    for batch, own in _obstacles(problem):
        positions = columns.starts[own][..., None] + np.arange(batch.spaces[0].size // 2)
        factors, sides = np.nonzero(still[positions].min(-1))
        touches = _clearances(batch, state[batch.spaces[0]][..., batch.slots[sides, factors]]) <= 0
        parts = problem.parts.columns.labels[columns.starts[own[factors]]].min(1)
        np.logical_or.at(hopeless, parts, touches.T)
        culprits.append(own[factors, sides][touches.any(0)])
    if names := ", ".join(columns.labels(np.concatenate(culprits))[:8]):
        notes.append(f"no plan can be clear, as a fixed state is in collision: {names}")
    return hopeless.T


def _best_detours(
    problem: Problem, solved: State, graphs: np.ndarray, failed: np.ndarray, options: Options
) -> tuple[State, np.ndarray]:
    """Each part's best detours, as (size, graphs, ranks, slots), and how many of all were safe."""
    count, columns = options.retries, problem.structure.columns
    copies = graphs.repeat(count)
    many, state = _of_graphs(problem, copies), {s: x[:, copies] for s, x in solved.items()}
    held = many.held.copy()
    for number, stretch in enumerate(_stretches(problem)):
        space, slots, _, _ = stretch
        values, scalars, halfway = state[space], columns.scalars(space), slots[len(slots) // 2]
        for first in count * np.flatnonzero(failed[:, stretch.part]):
            own = slice(first, first + count)
            postures = _postures(stretch, values[:, first, halfway], count, seed=number)
            stays = torch.from_numpy(many.still[first, scalars[:, None, slots]]).to(values.device)
            values[:, own, slots] = values[:, own, slots].where(stays, postures[..., None])
            held[own, scalars[: space.size // 2, halfway]] = True

    rough = penalties.rough(options)
    others = [np.full(len(batch), not batch.model.clearance) for batch in many.batches]
    if any(map(np.any, others)):
        state = descend(replace(many, held=held).subset(others), state, rough).state
    outcome = descend(many, state, rough)
    costs = many.cost_by_part(outcome.evaluation).reshape(len(graphs), count, -1)
    is_safe = _safety(many, outcome).holds.reshape(costs.shape)
    order, best = np.lexsort([costs, ~is_safe], 1)[:, :_MOST_FINISHED], {}
    for space, values in outcome.state.items():
        parts = problem.parts.columns.labels[columns.scalars(space)[0]]
        choice = torch.from_numpy(order[None, ..., parts]).to(values.device)
        best[space] = values.unflatten(1, (-1, count)).take_along_dim(choice, 2)
    return best, is_safe.sum(1)


def _obstacles(problem: Problem) -> list[tuple[FactorBatch, np.ndarray]]:
    return [(batch, own) for batch, own in problem.with_columns() if batch.model.clearance]


def _stretches(problem: Problem) -> Iterator[_Stretch]:
    columns, free = problem.structure.columns, ~problem.structure.fixed
    obstacles = _obstacles(problem)
    pairs = np.concatenate([own for _, own in obstacles])
    _, labels = components.of_links(len(free), *pairs[free[pairs].all(1)].T)
    for label in np.unique(labels[pairs[free[pairs]]]):
        own = [batch for batch, joined in obstacles if (labels[joined] == label).any()]
        space = own[0].spaces[0]
        slots = np.flatnonzero(labels[columns.of_space[space]] == label)
        part = problem.parts.columns.labels[columns.scalars(space)[0, slots[0]]]
        yield _Stretch(space, slots, part, own)


def _postures(stretch: _Stretch, near: Tensor, count: int, seed: int) -> Tensor:
    """(size, count) states at rest, between the state `near` and random ones."""
    rooms = np.array([batch.model.room() for batch in stretch.obstacles if batch.model.room])
    lower, upper, random = rooms[:, 0].max(0), rooms[:, 1].min(0), np.random.default_rng(seed)
    far = lower + (upper - lower) * random.random((_DRAWS * count, len(lower)))
    shares = random.uniform(_NEAREST, 1, len(far))
    positions = near[: len(lower), None].lerp(near.new_tensor(far.T), near.new_tensor(shares))
    drawn = torch.cat([positions, torch.zeros_like(positions)])
    gaps = np.min([_clearances(batch, drawn[:, None])[0] for batch in stretch.obstacles], 0)
    return drawn[:, np.argsort(gaps <= 0, kind="stable")[:count]]


def _clearances(batch: FactorBatch, states: Tensor) -> np.ndarray:
    """(graphs, n), for (size, graphs, n) states."""
    assert batch.model.clearance
    return batch.model.clearance(states, states, np.arange(states.shape[2]), states.shape[2])


def _of_graphs(problem: Problem, graphs: np.ndarray) -> Problem:
    """A batch of these graphs, which may repeat."""

    def pick(x: Tensor) -> Tensor:
        return x[..., graphs, :]

    batches = [batch.with_tensors(pick) for batch in problem.batches]
    form = problem.form._replace(graphs=len(graphs), batched=True)
    return replace(problem, form=form, batches=batches, held=problem.held[graphs])
