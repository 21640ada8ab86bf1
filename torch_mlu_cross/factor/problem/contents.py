"""All that a `Graph` holds, and the `Problem` that it makes at any moment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ... import backends
from ..errors import GraphError
from ..manifolds.groups import Transform
from ..manifolds.protocol import Space
from ..model import losses, noise
from ..model.bounds import Bounds
from ..model.factors import Measurement
from ..model.feed import Datum, Format, Layout, components_first, spread, stack, take
from ..model.table import Roster, Selection, State, Table
from ..model.values import Snapshot
from ..model.variables import Ids
from ..tensors import needs_float64
from .precision import Precision
from .prepared import Entry, inputs_of
from .store import AddedFactors, FactorStore

if TYPE_CHECKING:
    from .problem import Problem
    from .structure import Structure


class Contents:
    """
    Attributes:
        source: what a file's reader wants its writer to know.
    """

    def __init__(self, precision: Precision) -> None:
        self.precision, self.store = precision, FactorStore(precision)
        self.tables: dict[Space, Table] = {}
        self.source: Any = None
        self._ids: dict[str, Ids] = {}
        self._structure: Structure | None = None

    @property
    def rosters(self) -> dict[Space, Roster]:
        return {space: table.roster for space, table in self.tables.items()}

    def add_variables(self, space: Space, given: Any, ids: Any, name: str) -> Selection:
        """`given` is a guess, or a count of variables at the identity."""
        what, shape = f"the guess for {name}", tuple[int, ...]()
        if isinstance(given, int):
            if given < 0:
                raise GraphError(f"cannot add {given} variables")
            guess, shape = Datum(space.identity(), 1, True), (given,)
        else:
            guess = Datum.of(space.accept(given, what), 1, given)
            shape = tuple(guess.tensor.shape[:-1][-1:])
        layout = Layout.of(guess, shape, self.precision.format(), what)
        ids = self._ids.setdefault(name, Ids(name)).claim(ids, layout.count)
        self.precision.observe([guess])
        if space not in self.tables:
            self.tables[space] = Table(space)
        table = self.tables[space]
        serials = table.append(ids, name, guess, layout)
        self.store.journals.guess(table, serials, guess)
        return Selection(table, serials.reshape(shape))

    def set_guess(self, selection: Selection, given: Tensor | Transform) -> None:
        (table, serials), what = selection, "the value to fix"
        guess = Datum.of(table.space.accept(given, what), 1, given)
        layout = Layout.of(guess, serials.shape, self.precision.format(), what)
        self.precision.observe([guess])
        table.set_guess(serials.ravel(), guess, layout)
        self.store.journals.guess(table, serials.ravel(), guess)

    def remove_variables(self, selection: Selection) -> None:
        self.store.remove_touching(selection)
        self.drop_variables(Selection(selection.table, np.unique(selection.serials)))

    def drop_variables(self, selection: Selection, marginalised: bool = False) -> None:
        """For a row of distinct variables that have no factors left."""
        table, serials = selection
        for serial in serials.tolist():
            name, number = table.labels.of(serial)
            self._ids[name].release(number)
        table.remove(serials, marginalised)
        self.store.journals.variables(selection)

    def add_factors(self, *arguments: Any, **options: Any) -> AddedFactors:
        """Takes what `entry_of` does."""
        return self.store.add(self.entry_of(*arguments, **options))

    def entry_of(
        self,
        measurement: Measurement,
        noise_forms: Mapping[str, Any],
        loss: Any = None,
        trusted: Any = False,
        hard: bool = False,
        bounds: tuple[Any, Any] | None = None,
    ) -> Entry:
        arguments = tuple(map(self.own, measurement.arguments))
        trusted = np.array(trusted.tolist() if isinstance(trusted, Tensor) else trusted)
        if trusted.dtype != bool or trusted.shape not in ((), measurement.shape):
            raise GraphError(f"trusted must be a bool or {measurement.shape} of them")
        self.precision.observe(measurement.data.values())
        size = measurement.size or _residual_size(measurement, self.precision.format())
        chosen = None if hard else noise.choose(size, **noise_forms) or measurement.noise
        limits = Bounds.of(size, measurement.model.name, *bounds) if bounds else None
        return Entry(
            replace(measurement, arguments=arguments, size=size, noise=chosen, bounds=limits),
            size,
            losses.accept(loss, self.precision.format()),
            hard,
            np.broadcast_to(trusted, measurement.count),
            np.ones(measurement.count, bool),
        )

    def own(self, selection: Selection) -> Selection:
        """The same variables in our own table. They may be named by a copy of this graph."""
        table, serials = self.tables.get(selection.table.space), selection.serials
        is_copy = table is not None and table is not selection.table
        if table is None or (is_copy and (serials >= table.shared_with(selection.table)).any()):
            raise GraphError("these variables belong to another graph")
        table.labels.require_present(serials)
        return Selection(table, serials)

    def result_format(self, values: Snapshot | None) -> Format:
        """The user's own, in float64 if `values` are a result that needed it."""
        form = self.precision.format()
        is_wide = values and any(x.dtype == torch.float64 for x in values.state.values())
        return (
            form._replace(dtype=torch.float64) if is_wide and not self.precision.is_chosen else form
        )

    def working_format(self, values: Snapshot | None) -> Format:
        """That in which to linearise.

        It is float64 wherever nobody could tell, as that costs a CPU little. A user's function can
        tell, so it gets float64 only for data that needs it, and only if it accepts that.
        """
        form = self.result_format(values)
        wide = form._replace(dtype=torch.float64)
        if form == wide or self.precision.is_chosen or backends.chosen():
            return form
        if form.device.type == "cpu" and not self.store.is_opaque:
            return wide
        return wide if self.store.needs_float64 and self._accepts(wide) else form

    def guess(self) -> Snapshot:
        form = self.precision.format()
        state = self.state(None, form)
        if not self.precision.is_chosen and form.dtype == torch.float32:
            exact = self.state(None, form._replace(dtype=torch.float64, device=torch.device("cpu")))
            if any(map(needs_float64, exact.values())):
                state = {space: x.to(form.device) for space, x in exact.items()}
        return Snapshot(self.rosters, state, form.batched)

    def state(self, values: Snapshot | None, form: Format) -> State:
        """The guess, with `values` in its place for the variables that they have."""
        state = {}
        for space, roster in values.rosters.items() if values else ():
            table = self.tables.get(space)
            if table is None or (len(roster) and not table.shared_with(roster.table)):
                raise GraphError("these values belong to another graph")
        for space, table in self.tables.items():
            if values is None or space not in values.rosters:
                state[space] = table.guess(form)
                continue
            roster, given = values.rosters[space], values.state[space].to(form.device, form.dtype)
            if roster is not table.roster:
                known = roster.has(Selection(table, table.roster.serials))
                given = take(given, roster.slots_of(table.roster.serials[known]))
                at = torch.from_numpy(np.flatnonzero(known)).to(form.device)
                given = table.guess(form).index_copy(2, at, given)
            state[space] = given
        return state

    def start(self, values: Snapshot | None, form: Format) -> State:
        """Where a solve starts. What is fixed is at its guess, and `values` pass on no gradient."""
        state = self.state(values, form)
        if values is not None:
            for space, table in self.tables.items():
                state[space] = state[space].detach()
                if (fixed := table.fixed_entries()).any():
                    mask = torch.from_numpy(fixed[:, None]).to(form.device)
                    state[space] = torch.where(mask, table.guess(form), state[space])
        return state

    def problem(self, form: Format) -> "Problem":
        """The factors with their data as it is now. The structure is kept while it still fits."""
        # These load SciPy and Numba, which importing the package must not.
        from .problem import Problem, Stopwatch
        from .structure import Columns, Structure

        rosters, stopwatch = self.rosters, Stopwatch()
        if not any(map(len, rosters.values())):
            raise GraphError("this graph has no variables")
        with stopwatch("set-up"):
            batches, structure = self.store.read(form, rosters), self._structure
            if structure and not structure.fits(rosters, batches):
                structure = None
            columns = structure.columns if structure else Columns(rosters, batches)
            fixed, held = np.zeros(len(columns), bool), np.zeros(columns.starts[-1], bool)
            for space, table in self.tables.items():
                if (entries := table.fixed_entries()).any():
                    fixed[columns.of_space[space]] = whole = entries.all(0)
                    held[columns.scalars(space)] = entries[: space.tangent_size] & ~whole
            if not structure or not np.array_equal(structure.fixed, fixed):
                structure = self._structure = Structure(columns, batches, fixed)
        return Problem(form, batches, structure, np.tile(held, (form.graphs, 1)), stopwatch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_structure": None}

    def _accepts(self, form: Format) -> bool:
        try:
            for entry in self.store.one_of_each_batch():
                _residual_size(entry.measurement, form)
        except (RuntimeError, TypeError):  # As from a float32 network.
            return False
        return True


def _residual_size(measurement: Measurement, form: Format) -> int:
    """The length of a custom residual, from one call."""
    model = measurement.model
    if not measurement.count:
        raise GraphError(f"{model.name}: there are no variables to apply it to")
    with torch.no_grad():
        data = [
            components_first(spread(stack([datum.value]), layout, form)[:1, :1])
            for datum, layout in inputs_of(replace(measurement, noise=None, bounds=None), form)
        ]
        spaces = [argument.table.space for argument in measurement.arguments]
        points = [space.identity().to(form.device, form.dtype) for space in spaces]
        size = len(model.residual(*(x[:, None, None] for x in points), *data))
    if size == 0:
        raise GraphError(f"{model.name} returned an empty residual")
    return size
