"""Values to start from, worked out from the measurements."""

import numpy as np
import torch

from ..factors import geometry
from ..problem import Problem
from ..variables import State
from . import chordal, landmarks
from .descent import descend
from .options import Options

UNDERSTOOD = (geometry.BETWEEN, geometry.POSE_PRIOR, *geometry.SIGHTINGS)
_TRIAL = Options.rough(max_iterations=15, tolerance=1e-5)


def from_measurements(problem: Problem, given: State, options: Options) -> State:
    """The best start that the built-in geometric factors offer, or else `given` itself."""
    state = from_poses_alone(problem, given)
    if state is given:
        return given
    candidates = [state]
    if can_grow(problem):
        # Loop closures between poses make the first dependable. Without them it takes the second.
        candidates.append(landmarks.grow(problem, state, options))
        candidates = [descend(problem, start, _TRIAL).point.state for start in candidates]
    models = {group.model for group in problem.groups}
    if geometry.BETWEEN not in models or not models.issubset(UNDERSTOOD):
        # The guess may know what the other factors say, and the linear problems do not.
        candidates.append(given)
    return best(problem, candidates)


def can_grow(problem: Problem) -> bool:
    """Whether there are landmarks, and odometry along which to come upon them."""
    models = {group.model for group in problem.groups}
    return geometry.BETWEEN in models and not models.isdisjoint(geometry.SIGHTINGS)


def from_poses_alone(problem: Problem, given: State) -> State:
    """Chordal poses, with each landmark where it was first seen."""
    state = given
    for kind in given:
        if kind.is_pose and (solved := chordal.poses(problem, given, kind)) is not None:
            state = state | {kind: solved}
    if any(group.model in geometry.SIGHTINGS for group in problem.groups):
        state = landmarks.place(problem, state)
    return state


def best(problem: Problem, states: list[State]) -> State:
    """For each graph, the state of least cost."""
    chosen = states[0]
    if len(states) > 1:
        costs = [problem.evaluate(state, jacobian=False).cost for state in states]
        choice = np.nan_to_num(costs, nan=np.inf).argmin(0)
        for number, state in enumerate(states):
            chosen = mix(choice == number, state, chosen)
    return chosen


def mix(which: np.ndarray, these: State, others: State) -> State:
    """`these` for the graphs `which`, and `others` for the rest."""
    mask = torch.from_numpy(which)[:, None]
    return {kind: torch.where(mask.to(x.device), x, others[kind]) for kind, x in these.items()}
