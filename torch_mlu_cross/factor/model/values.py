"""Values for a graph's variables."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import autograd
from ..errors import GraphError
from ..manifolds.protocol import Space
from ..manifolds.vectors import Vectors
from ..tensors import needs_float64
from .feed import Datum, Format, Layout, components_first, spread, stack
from .reuse import numbers_of
from .table import Roster, State
from .variables import VariablesLike, are_variables, selection_of


class Snapshot(NamedTuple):
    """A state, and the variables that its slots stand for."""

    rosters: dict[Space, Roster]
    state: State
    batched: bool


class Values:
    """A value for each variable of a graph.

    `values[variables]` is a `Pose`, a `Rotation`, a `Similarity` or a tensor, with the graph's batch
    axis first if it has one, and then the axis of the variables.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __getitem__(self, variables: VariablesLike) -> Any:
        space, slots = locate(self._snapshot.rosters, variables)
        values = self._snapshot.state[space]
        if _is_plain(space, values):
            picked = values.numpy().transpose(1, 2, 0).take(slots, 1)
            return torch.from_numpy(picked if self._snapshot.batched else picked[0])
        values = values.index_select(2, torch.tensor(slots.ravel(), device=values.device))
        values = values if self._snapshot.batched else values[:, 0]
        return space.unpack(values if slots.ndim else values[..., 0])

    def replace(self, variables: VariablesLike, new: Any) -> "Values":
        """A copy in which `variables` have the `new` values, such as a plan shifted by a step."""
        rosters, state, batched = self._snapshot
        space, slots = locate(rosters, variables)
        what = "the new value"
        datum, old = Datum.of(space.accept(new, what), 1, new), state[space]
        if _is_plain(space, old) and (numbers := numbers_of(datum.tensor)) is not None:
            copy, shape = old.numpy().copy(), (*slots.shape, space.size)
            fits = numbers.shape in (shape, (copy.shape[1], *shape)[not batched :])
            if fits and numbers.dtype == copy.dtype:
                copy.transpose(1, 2, 0)[:, slots] = numbers
                return Values(Snapshot(rosters, state | {space: torch.from_numpy(copy)}, batched))
        if state[space].dtype != torch.float64 and needs_float64(stack([datum.value])):
            state = {own: values.double() for own, values in state.items()}
        old = state[space]
        form = Format(old.shape[1], True, old.dtype, old.device)
        layout = Layout.of(datum, slots.shape, form, what)
        rows = space.normalized(components_first(spread(stack([datum.value]), layout, form)))
        changed = old.index_copy(2, torch.tensor(slots.ravel(), device=old.device), rows)
        return Values(Snapshot(rosters, state | {space: changed}, batched))


def _is_plain(space: Space, values: Tensor) -> bool:
    """Whether NumPy can stand in for torch. A control loop feels the difference."""
    is_data = type(values) is Tensor and values.is_cpu and not values.requires_grad
    return is_data and type(space) is Vectors and not autograd.is_transforming()


def snapshot_of(values: Values) -> Snapshot:
    if not isinstance(values, Values):
        raise GraphError(f"expected a result or graph.guess(), not a {type(values).__name__}")
    return values._snapshot


def locate(rosters: dict[Space, Roster], variables: VariablesLike) -> tuple[Space, np.ndarray]:
    """The space of some variables, and their slots."""
    if not are_variables(variables):
        raise TypeError(f"values are indexed by variables, as in graph.poses, not {variables!r}")
    selection = selection_of(variables, "the index")
    roster = rosters.get(selection.table.space)
    if roster and roster.table is selection.table and len(roster) == roster.table.labels.count:
        return selection.table.space, selection.serials
    if roster is None or not roster.has(selection).all():
        raise GraphError(
            "these variables belong to another graph, were added later, or had been removed"
        )
    return selection.table.space, roster.slots_of(selection.serials)
