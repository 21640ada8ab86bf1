"""Further starts for a plan that has ended in collision, solved together as one batch.

Each start is the best plan that passes through a random clear posture halfway, with the obstacles
left out. It is smooth and keeps every other factor, so the descent from it does not begin by
falling back into the first plan.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse.csgraph
import torch
from torch import Tensor

from ..manifolds.protocol import Space
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from ..solver.descent import Outcome, descend
from ..solver.options import Options
from ..solver.safety import Safety
from .choice import mix

# So many postures are drawn for each that is needed, and the clear ones go first.
_DRAWS = 4
# A posture is at least this share of the way from the first plan's to a random one.
_NEAREST = 0.2
# Iterations and tolerances, for the way through a posture and for the descent from there.
_THROUGH, _ROUGH = (10, 1e-2), (40, 1e-3)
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
    if not (failed.any() and options.retries) or time.perf_counter_ns() > options.deadline:
        return outcome, safety

    state, safe = {s: x.clone() for s, x in outcome.state.items()}, np.zeros(failed.shape, int)
    graphs, entries = np.flatnonzero(failed.any(1)), problem.structure.batch_starts[-1][2]
    at_once = max(1, _MOST_JACOBIAN_ENTRIES // (entries * options.retries))
    with problem.stopwatch("other starts"):
        for some in np.split(graphs, range(at_once, len(graphs), at_once)):
            found, safe[some] = _best_detours(problem, outcome.state, some, failed[some], options)
            for space, values in found.items():
                state[space][:, some] = values
    is_mended = failed & (safe > 0)
    if is_mended.any():
        start = mix(problem, is_mended, state, outcome.state)
        outcome = descend(problem, start, replace(options, multipliers=None))
        safety = Safety.of(problem, outcome) or safety
    where = f" in {len(graphs)} of the graphs" * problem.form.batched
    notes.append(
        f"the first plan was not feasible{where}; {safe[failed].sum()} of "
        f"{options.retries * failed.sum()} other starts led to one that is"
    )
    return outcome, safety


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
    """For these graphs, each part's cheapest safe detour, and how many (graphs, parts) were safe."""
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

    rough = replace(Options.rough(*_ROUGH), deadline=options.deadline)
    others = [np.full(len(batch), not batch.model.clearance) for batch in many.batches]
    if any(map(np.any, others)):
        through = replace(rough, max_iterations=_THROUGH[0], tolerance=_THROUGH[1])
        state = descend(replace(many, held=held).subset(others), state, through).state
    outcome = descend(many, state, replace(rough, constraint_tolerance=_ROUGH[1]))
    safety = Safety.of(many, outcome)
    assert safety is not None
    costs = np.where(safety.holds, many.cost_by_part(outcome.evaluation), np.inf)
    costs = costs.reshape(len(graphs), count, -1)
    tried = {s: x.unflatten(1, (-1, count)) for s, x in outcome.state.items()}
    best = {}
    for space, values in tried.items():
        parts = problem.parts.columns.labels[columns.scalars(space)[0]]
        choice = torch.from_numpy(costs.argmin(1)[:, None, parts]).to(values.device)
        best[space] = values.take_along_dim(choice[None], 2)[:, :, 0]
    return best, np.isfinite(costs).sum(1)


def _obstacles(problem: Problem) -> list[tuple[FactorBatch, np.ndarray]]:
    return [(batch, own) for batch, own in problem.with_columns() if batch.model.clearance]


def _stretches(problem: Problem) -> Iterator[_Stretch]:
    columns, free = problem.structure.columns, ~problem.structure.fixed
    obstacles = _obstacles(problem)
    pairs = np.concatenate([own for _, own in obstacles])
    first, second = pairs[free[pairs].all(1)].T
    links = scipy.sparse.csr_array((np.ones(len(first)), (first, second)), (len(free),) * 2)
    labels = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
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
