"""What an update returns."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..manifolds.groups import from_parts
from ..model.feed import Format
from ..model.table import Roster, Selection
from ..model.values import Snapshot, Values, locate
from ..model.variables import Variables, VariablesLike, selection_of
from ..pose import Pose, Poses
from ..tensors import needs_float64

if TYPE_CHECKING:
    from .mirror import Mirror

# Gives for some variables each one's covariance, or else one over all of them.
Covariances = Callable[["Estimate", list[Selection], bool], np.ndarray]
_PLAIN = Format(1, False, torch.float64, torch.device("cpu"))


class Estimate(Values):
    """The values after an update, as `estimate[variables]`. They never change, and carry no gradient.

    Attributes:
        converged: False if the update ran out of iterations. The next one then goes on.
        eliminated: how many variables the update eliminated, counting each every time.
        discarded: how many factors the window has lost in this update, because one of their
            variables left while another had no start yet.
    """

    def __init__(
        self, mirror: "Mirror", values: np.ndarray, discarded: int, covariances: Covariances
    ) -> None:
        record, self._values, self._shelves = mirror.engine.record, values, mirror.shelves
        self._precision, self._form = mirror.contents.precision, mirror.contents.precision.format()
        self._covariances, self._read = covariances, dict[Any, np.ndarray]()
        self.converged = not record.unsettled
        self.eliminated, self.discarded = mirror.engine.eliminated, discarded

    def __getitem__(self, variables: VariablesLike) -> Any:
        if not isinstance(variables, Variables | list | tuple):
            return super().__getitem__(variables)
        selection = selection_of(variables, "the index")
        space = selection.table.space
        rows = self._rows(selection)
        if isinstance(space, Poses) and self._form == _PLAIN:
            parts = rows[..., 2 + space.dim :], rows[..., 2 : 2 + space.dim]
            return from_parts(Pose, map(torch.from_numpy, parts))
        return space.unpack(self._as_tensor(rows[..., 2:].T))

    @functools.cached_property
    def waiting(self) -> tuple[str, ...]:
        """The names of the variables that the factors do not determine yet, such as "landmark 7"."""
        return tuple(
            roster.table.label(serial)
            for roster, rows in self._present.values()
            for serial in rows[rows[:, 1] != 0, 0]
        )

    def is_waiting(self, variables: VariablesLike) -> Tensor:
        """Which of these are `waiting`. The value of such a one is only one of many that fit."""
        rows = self._rows(selection_of(variables, "the index"))
        return torch.from_numpy(np.asarray(rows[..., 1] != 0))

    def covariance(self, variables: VariablesLike) -> Tensor:
        """As `Result.covariance`. That of a variable that is waiting is NaN.

        Raises:
            GraphError: there has been an update since, and it was not read before that.
        """
        return self._covariance([variables], False)

    def joint_covariance(self, *variables: VariablesLike) -> Tensor:
        """One covariance matrix over all these variables, in the order given."""
        return self._covariance(list(variables), True)

    def __repr__(self) -> str:
        count = sum(len(roster) for roster, _ in self._present.values())
        return f"<Estimate: {count} variables, {len(self.waiting)} waiting>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Values, (self._snapshot,)

    def _covariance(self, variables: list[VariablesLike], is_joint: bool) -> Tensor:
        selections = [selection_of(some, "the index") for some in variables]
        key = is_joint, *[(table, x.shape, x.tobytes()) for table, x in selections]
        if key not in self._read:
            for selection in selections:
                self._rows(selection)
            self._read[key] = self._covariances(self, selections, is_joint)
        return torch.tensor(self._read[key], dtype=self._form.dtype, device=self._form.device)

    def _rows(self, selection: Selection) -> np.ndarray:
        """A copy of the variables' rows, each with the serial, whether it waits, and the value."""
        (table, serials), values = selection, self._values
        if not serials.ndim and (shelf := self._shelves.get(table)):
            serial = serials.item()
            _, row = shelf.places.get(serial, (0, len(values)))
            if row < len(values) and values[row] == serial:
                return values[row : row + 2 + table.space.size].copy()
        rosters = {space: roster for space, (roster, _) in self._present.items()}
        space, slots = locate(rosters, Variables(selection))
        return self._present[space][1][slots].copy()

    def _as_tensor(self, values: np.ndarray) -> Tensor:
        tensor, form = torch.from_numpy(values), self._form
        if form.dtype != torch.float64 and (self._precision.is_chosen or not needs_float64(tensor)):
            tensor = tensor.to(form.dtype)
        return tensor if form.device.type == "cpu" else tensor.to(form.device)

    @functools.cached_property
    def _present(self) -> dict[Any, tuple[Roster, np.ndarray]]:
        """For each space its variables, and their rows."""
        found, values = {}, self._values
        for table, shelf in list(self._shelves.items()):
            starts = np.array(shelf.rows, np.int64)
            starts = starts[starts < len(values)]
            starts = starts[values[starts] >= 0]
            starts = starts[values[starts].argsort(kind="stable")]
            rows = values[starts[:, None] + np.arange(2 + table.space.size)]
            found[table.space] = Roster(table, rows[:, 0].astype(np.int64)), rows
        return found

    @functools.cached_property
    def _snapshot(self) -> Snapshot:  # type: ignore[override]
        rosters = {space: roster for space, (roster, _) in self._present.items()}
        state = {
            space: torch.from_numpy(rows[:, 2:].T[:, None].copy()).to(self._form.device)
            for space, (_, rows) in self._present.items()
        }
        return Snapshot(rosters, state, False)
