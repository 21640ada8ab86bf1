"""Initialisation of graphs with landmarks, which close loops that chordal rotations cannot see."""

import numpy as np
import torch

from ..factors import sightings
from ..manifolds import poses
from ..model.feed import take
from ..model.table import State
from ..problem.problem import Problem
from ..solver.descent import descend
from ..solver.options import Options
from ..sparse import components

# Stages are few enough that the time grows linearly with the graph.
_MOST_STAGES, _LEAST_POSES = 64, 10
_STAGE = Options.rough(max_iterations=4, tolerance=1e-2)


def place(problem: Problem, state: State, wanted: np.ndarray | None = None) -> State:
    """Put each landmark, or each in the `wanted` columns, where its earliest sighting says."""
    columns, state = problem.structure.columns, dict(state)
    wanted = ~problem.structure.fixed & (True if wanted is None else wanted)
    earliest = np.full(len(columns), np.iinfo(np.int64).max)
    seeing = [
        (batch, own[:, 1])
        for batch, own in problem.with_columns()
        if batch.model in sightings.SIGHTINGS
    ]
    for batch, seen in seeing:
        np.minimum.at(earliest, seen, batch.slots[0])
    for batch, seen in seeing:
        first = batch.select(wanted[seen] & (batch.slots[0] == earliest[seen]))
        if len(first):
            positions = sightings.sighted_position(first.model, first.gather(state)[0], *first.data)
            at = torch.from_numpy(first.slots[1]).to(positions.device)
            state[first.spaces[1]] = state[first.spaces[1]].index_copy(2, at, positions)
    return state


def grow(problem: Problem, base: State, options: Options) -> State:
    """Solve ever longer stretches of the trajectory, so that each loop closes while it is small.

    Poses are taken to be in time order. New ones follow on from the last as they do in `base`.
    """
    structure, columns = problem.structure, problem.structure.columns
    space = next(b.spaces[0] for b in problem.batches if b.model in sightings.SIGHTINGS)
    pose_columns = columns.of_space[space]
    count, parts = len(pose_columns), components.of_matrix(structure.neighbours)[1][pose_columns]
    # A factor arrives with its last pose, and a landmark with its first factor.
    time = np.full(len(columns), -1)
    time[pose_columns] = np.arange(count)
    arrivals = [time[own].max(1) for own in structure.batch_columns]
    first_seen = np.full(len(columns), count)
    for own, arrival in zip(structure.batch_columns, arrivals, strict=True):
        np.minimum.at(first_seen, own[arrival >= 0], arrival[arrival >= 0, None])
    arrivals = [
        np.where(arrival >= 0, arrival, first_seen[own].max(1))
        for own, arrival in zip(structure.batch_columns, arrivals, strict=True)
    ]
    movable = ~problem.still[0, columns.scalars(space)].all(0)

    state, latest_in_part = dict(base), np.full(len(columns), -1)
    stride = max(_LEAST_POSES, -(-count // _MOST_STAGES))
    for begin in range(0, count, stride):
        new = np.arange(begin, min(begin + stride, count))
        options.report(f"initialising: {new[-1] + 1} of {count} poses")
        following = new[movable[new] & (latest_in_part[parts[new]] >= 0)]
        if len(following):
            leaders = latest_in_part[parts[following]]
            onward = poses.minus(take(base[space], following), take(base[space], leaders))
            at = torch.from_numpy(following).to(onward.device)
            state[space] = state[space].index_copy(
                2, at, poses.plus(take(state[space], leaders), onward)
            )
        np.maximum.at(latest_in_part, parts[new], new)
        state = place(problem, state, (first_seen >= begin) & (first_seen <= new[-1]))
        so_far = [arrival <= new[-1] for arrival in arrivals]
        if any(mask.any() for mask in so_far):
            state = dict(descend(problem.subset(so_far), state, _STAGE).state)
    return state
