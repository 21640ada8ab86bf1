"""Initialisation of graphs with landmarks, which close loops that chordal rotations cannot see."""

import numpy as np
import torch

from .. import rigid
from ..factors import geometry
from ..group import take
from ..problem import Problem
from ..variables import State
from .descent import descend
from .options import Options

# Stages are few enough that the time grows linearly with the graph.
_MOST_STAGES, _LEAST_POSES = 64, 10
_STAGE = Options.rough(max_iterations=4, tolerance=1e-2)


def place(problem: Problem, state: State, wanted: np.ndarray | None = None) -> State:
    """Put each landmark, or each in the `wanted` columns, where its earliest sighting says."""
    columns, state = problem.structure.columns, dict(state)
    wanted = ~problem.structure.fixed & (True if wanted is None else wanted)
    earliest = np.full(len(columns), np.iinfo(np.int64).max)
    sightings = [
        (group, own[:, 1])
        for group, own in zip(problem.groups, problem.structure.group_columns, strict=True)
        if group.model in geometry.SIGHTINGS
    ]
    for group, seen in sightings:
        np.minimum.at(earliest, seen, group.index[0])
    for group, seen in sightings:
        first = group.select(wanted[seen] & (group.index[0] == earliest[seen]))
        if len(first):
            positions = geometry.sighted_position(first.model, first.gather(state)[0], *first.data)
            at = torch.from_numpy(first.index[1]).to(positions.device)
            state[first.kinds[1]] = state[first.kinds[1]].index_copy(2, at, positions)
    return state


def grow(problem: Problem, base: State, options: Options) -> State:
    """Solve ever longer stretches of the trajectory, so that each loop closes while it is small.

    Poses are taken to be in time order. New ones follow on from the last as they do in `base`.
    """
    structure, columns = problem.structure, problem.structure.columns
    kind = next(g.kinds[0] for g in problem.groups if g.model in geometry.SIGHTINGS)
    pose_columns = columns.of_kind[kind]
    count, parts = len(pose_columns), structure.parts[pose_columns]
    # A factor arrives with its last pose, and a landmark with its first factor.
    time = np.full(len(columns), -1)
    time[pose_columns] = np.arange(count)
    arrivals = [time[own].max(1) for own in structure.group_columns]
    first_seen = np.full(len(columns), count)
    for own, arrival in zip(structure.group_columns, arrivals, strict=True):
        np.minimum.at(first_seen, own[arrival >= 0], arrival[arrival >= 0, None])
    arrivals = [
        np.where(arrival >= 0, arrival, first_seen[own].max(1))
        for own, arrival in zip(structure.group_columns, arrivals, strict=True)
    ]
    movable = ~structure.fixed[pose_columns] & ~problem.held[0, columns.scalars(kind)].all(0)

    state, latest_in_part = dict(base), np.full(len(columns), -1)
    stride = max(_LEAST_POSES, -(-count // _MOST_STAGES))
    for begin in range(0, count, stride):
        new = np.arange(begin, min(begin + stride, count))
        options.report(f"initialising: {new[-1] + 1} of {count} poses")
        following = new[movable[new] & (latest_in_part[parts[new]] >= 0)]
        if len(following):
            leaders = latest_in_part[parts[following]]
            onward = rigid.minus(take(base[kind], following), take(base[kind], leaders))
            at = torch.from_numpy(following).to(onward.device)
            state[kind] = state[kind].index_copy(
                2, at, rigid.plus(take(state[kind], leaders), onward)
            )
        np.maximum.at(latest_in_part, parts[new], new)
        state = place(problem, state, (first_seen >= begin) & (first_seen <= new[-1]))
        so_far = [arrival <= new[-1] for arrival in arrivals]
        if any(mask.any() for mask in so_far):
            state = dict(descend(problem.part(so_far), state, _STAGE).point.state)
    return state
