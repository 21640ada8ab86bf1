"""Whether a plan is clear of its obstacles and within its limits."""

from typing import NamedTuple

import numpy as np
import torch

from ..model.table import State
from ..problem.problem import Problem
from .outcome import Outcome

# Between two states that are both at a speed limit, the least acceleration takes a plan a little past it.
_SLIP_ALLOWED = 1.05
_SLIPS = (
    "between its states the plan moves faster than its speed limit; it needs more time, or is "
    "jumping past a margin that it cannot keep"
)
_TOUCHES = "{} holds at its samples, but not all the way; it needs more samples or a wider margin"


class Safety(NamedTuple):
    """
    Attributes:
        clearance, excess: (graphs, parts), the least gap and the most by which a limit is passed.
        met: (graphs, 1), whether the hard constraints are.
        notes: why a plan is not feasible, where that is not plain to see.
    """

    clearance: np.ndarray
    excess: np.ndarray
    met: np.ndarray
    notes: set[str]

    @classmethod
    def of(cls, problem: Problem, outcome: Outcome) -> "Safety | None":
        """None if there is neither an obstacle nor a limit. It records no gradient."""
        if all(batch.model.is_measurement for batch in problem.batches):
            return None
        state, shape = outcome.state, (problem.form.graphs, problem.parts.number)
        met = np.ones((shape[0], 1), bool) if outcome.met is None else outcome.met[:, None]
        clearance, excess = np.full(shape, np.inf), np.zeros(shape)
        notes = set()
        with torch.no_grad():
            slipped = _slipped(problem, state)
            for batch, parts in zip(
                problem.batches, problem.by_batch(problem.parts.factors.labels), strict=True
            ):
                if measure := batch.model.clearance:
                    found = measure(*batch.gather(state), parts, shape[1])
                    clearance = np.minimum(clearance, found)
                    if batch.hard and (met & (found <= 0)).any():
                        notes.add(_TOUCHES.format(batch.model.name))
                if measure := batch.model.excess:
                    # A constraint that is met may be past its bound by the tolerance.
                    own = measure(*batch.gather(state), *batch.data).cpu().numpy()
                    found = np.where(batch.hard & met, 0.0, own)
                    if batch.model.limits_rates:
                        later = measure(*batch.gather(slipped), *batch.data).cpu().numpy()
                        if (later.max(1) > found.max(1, initial=0)).any():
                            notes.add(_SLIPS)
                        found = np.maximum(found, later)
                    np.maximum.at(excess.T, parts, found.T)
        return cls(clearance, excess, met, notes)

    @property
    def holds(self) -> np.ndarray:
        return (self.clearance > 0) & (self.excess <= 0) & self.met


def _slipped(problem: Problem, state: State) -> State:
    """With the rates that the way to the next state really takes, less what is allowed.

    Only a penalty ties positions to rates, so a plan with too little time keeps the rates within
    their limit and moves faster all the same.
    """
    slipped = {space: values.clone() for space, values in state.items()}
    for batch in problem.batches:
        if slip := batch.model.slip:
            arguments, slots = batch.gather(state), torch.from_numpy(batch.slots[0])
            added = slip(*arguments, *batch.data)
            slipped[batch.spaces[0]][len(added) :, :, slots] = arguments[0][len(added) :] + added
    return {space: values / _SLIP_ALLOWED for space, values in slipped.items()}
