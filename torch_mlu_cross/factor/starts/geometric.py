"""The start that the built-in geometric factors offer."""

import numpy as np
import torch

from ..factors import sightings
from ..manifolds.groups import LieGroup
from ..model.table import State
from ..pose import Poses
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from ..solver.descent import descend
from ..solver.options import Options
from . import chordal, landmarks, scenes
from .alignment import aligned
from .choice import best, mix
from .intersection import intersected
from .links import Linkage, measures_positions
from .restarts import started_anew

_TRIAL = Options.rough(max_iterations=8, tolerance=1e-5)
# Noise alone can make a cost this many times its mirror image's.
_AS_GOOD = 2


def from_measurements(problem: Problem, given: State) -> State:
    """The best of the starts, or else `given` itself."""
    state = from_frames_alone(problem, given)
    placed = intersected(problem, state)
    if placed is given:
        return given
    if placed is not state:
        # Ranges from a line or a plane fit a mirror image as well, so the guess has the first say.
        trials = [descend(problem, one, _TRIAL) for one in (state, placed)]
        guessed, found = (problem.cost_by_part(one.evaluation) for one in trials)
        state = mix(problem, guessed <= _AS_GOOD * found, trials[0].state, trials[1].state)
    candidates = [state]
    if can_grow(problem):
        # Landmarks close loops that chordal rotations cannot see.
        trial = descend(problem, state, _TRIAL)
        everywhere = np.ones((problem.form.graphs, problem.parts.number), bool)
        anew = started_anew(problem, given, trial, everywhere)
        candidates = [trial.state, *([descend(problem, anew, _TRIAL).state] if anew else [])]
    batches = problem.batches
    if not any(map(chordal.is_edge, batches)) or not all(map(understands, batches)):
        # The guess may know what the other factors say, and the linear problems do not.
        candidates.append(given)
    return best(problem, candidates)


def understands(batch: FactorBatch) -> bool:
    return chordal.is_edge(batch) or chordal.is_prior(batch) or batch.model in sightings.SIGHTINGS


def can_grow(problem: Problem) -> bool:
    """Whether there are landmarks, and odometry along which to come upon them."""
    seers = {batch.spaces[0] for batch in problem.batches if batch.model in sightings.SIGHTINGS}
    return any(chordal.is_edge(batch) and batch.spaces[0] in seers for batch in problem.batches)


def from_frames_alone(problem: Problem, given: State) -> State:
    """Chordal frames, with each landmark where it was first seen, placed by GPS and the like."""
    state = given
    for space in given:
        if isinstance(space, LieGroup):
            solved = chordal.frames(problem, given, space)
            state = state if solved is None else state | {space: solved}
    if any(batch.model in sightings.SIGHTINGS for batch in problem.batches):
        state = landmarks.place(problem, state)
    if state is given:
        return scenes.placed(problem, given)
    candidates = [state]
    for space in given:
        if isinstance(space, Poses) and measures_positions(problem, space):
            linkage = Linkage(problem, given, space)
            layout = aligned(linkage, linkage.layout(candidates[-1]))
            candidates.append(linkage.state(layout, candidates[-1], linkage.in_the_world))
    candidates = [_with_held_entries(problem, one, given) for one in candidates]
    return best(problem, [scenes.placed(problem, one) for one in candidates])


def _with_held_entries(problem: Problem, state: State, given: State) -> State:
    """The starts move whole variables, so entries that are held alone have to be put back."""
    columns = problem.structure.columns
    partly = columns.any_of(problem.held) & columns.any_of(~problem.held)
    if state is given or not partly.any():
        return state
    held = columns.split(torch.from_numpy(problem.held).to(problem.form.device))
    return {
        space: torch.where(held[space], given[space], x) if space.size == space.tangent_size else x
        for space, x in state.items()
    }
