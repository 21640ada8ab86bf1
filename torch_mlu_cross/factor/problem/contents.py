"""All that a `Graph` holds, and the `Problem` that it makes at any moment."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ... import backends
from ..copies import changed
from ..errors import GraphError
from ..manifolds.groups import Transform
from ..manifolds.protocol import Space
from ..model import losses, noise
from ..model.bounds import Bounds
from ..model.factors import Measurement
from ..model.feed import Datum, Format, Layout, components_first, spread, stack, take
from ..model.reuse import Last
from ..model.table import Roster, Selection, State, Table
from ..model.values import Snapshot
from ..model.variables import Ids
from ..tensors import needs_float64
from .batch import FactorBatch
from .entry import Entry, inputs_of
from .precision import Precision
from .store import AddedFactors, FactorStore

if TYPE_CHECKING:
    from .problem import Problem
    from .structure import Structure

# Single factors share their flags, which are never written to.
_OF_ONE = np.array([False]), np.array([True])


class Contents:
    """
    Attributes:
        ids: of the variables of each name.
        source: what a file's reader wants its writer to know.
    """

    def __init__(self, precision: Precision) -> None:
        self.precision, self.store = precision, FactorStore(precision)
        self.tables: dict[Space, Table] = {}
        self.source: Any = None
        self.ids: dict[str, Ids] = {}
        self._structure: Structure | None = None
        self._fixed: list[bytes] = []
        self._last: Last[tuple[Structure, np.ndarray]] = Last()

    @property
    def rosters(self) -> dict[Space, Roster]:
        return {space: table.roster for space, table in self.tables.items()}

    def add_variables(self, space: Space, given: Any, ids: Any, name: str) -> Selection:
        """`given` is a guess, or a count of variables at the identity."""
        what, shape = f"the guess for {name}", tuple[int, ...]()
        if isinstance(given, int):
            if given < 0:
                raise GraphError(f"cannot add {given} variables")
            known = self.tables.get(space)
            guess, shape = known.no_guess if known else Datum(space.identity(), 1, True), (given,)
        else:
            guess = Datum.of(space.accept(given, what), 1, given)
            shape = tuple(guess.tensor.shape[:-1][-1:])
        layout = Layout.of(guess, shape, self.precision.format(), what)
        if name not in self.ids:
            self.ids[name] = Ids(name)
        ids = self.ids[name].claim(ids, layout.count)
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
            self.ids[name].release(number)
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
        flags = _flags(trusted, measurement)
        self.precision.observe(measurement.data.values())
        size = measurement.size or _residual_size(measurement, self.precision.format())
        chosen = None if hard else noise.choose(size, **noise_forms) or measurement.noise
        limits = Bounds.of(size, measurement.model.name, *bounds) if bounds else None
        return Entry(
            changed(measurement, arguments=arguments, size=size, noise=chosen, bounds=limits),
            size,
            losses.accept(loss, self.precision.format()),
            hard,
            flags[0],
            flags[1],
        )

    def own(self, selection: Selection) -> Selection:
        """The same variables in our own table. They may be named by a copy of this graph."""
        table, serials = self.tables.get(selection.table.space), selection.serials
        is_copy = table is not None and table is not selection.table
        if table is None or (is_copy and (serials >= table.shared_with(selection.table)).any()):
            raise GraphError("these variables belong to another graph")
        table.labels.require_present(serials)
        return Selection(table, serials) if is_copy else selection

    def result_format(self, values: Snapshot | None) -> Format:
        """The user's own, in float64 if `values` are a result that needed it."""
        form = self.precision.format()
        if values is None or form.dtype == torch.float64 or self.precision.is_chosen:
            return form
        is_wide = any(x.dtype == torch.float64 for x in values.state.values())
        return form._replace(dtype=torch.float64) if is_wide else form

    def working_format(self, values: Snapshot | None) -> Format:
        """That in which to linearise.

        It is float64 wherever nobody could tell, as that costs a CPU little. A user's function can
        tell, so it gets float64 only for data that needs it, and only if it accepts that.
        """
        form = self.result_format(values)
        if form.dtype == torch.float64 or self.precision.is_chosen or backends.chosen():
            return form
        wide = form._replace(dtype=torch.float64)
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

    def state(self, values: Snapshot | None, form: Format, reuse: bool = False) -> State:
        """The guess, with `values` in its place for the variables that they have."""
        state = {}
        for space, roster in values.rosters.items() if values else ():
            table = self.tables.get(space)
            if table is None or (len(roster) and not table.shared_with(roster.table)):
                raise GraphError("these values belong to another graph")
        for space, table in self.tables.items():
            if values is None or space not in values.rosters:
                state[space] = table.guess(form, reuse)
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
        state = self.state(values, form, reuse=True)
        if values is not None:
            for space, table in self.tables.items():
                state[space] = state[space].detach()
                if table.fixed is not None:
                    mask = torch.from_numpy(table.fixed[:, None]).to(form.device)
                    state[space] = torch.where(mask, table.guess(form, reuse=True), state[space])
        return state

    def problem(self, form: Format) -> "Problem":
        """The factors with their data as it is now. The structure is kept while it still fits."""
        # It loads SciPy and Numba, which importing the package must not.
        from .problem import Problem, Stopwatch

        rosters, stopwatch = self.rosters, Stopwatch()
        if not any(map(len, rosters.values())):
            raise GraphError("this graph has no variables")
        with stopwatch("set-up"):
            batches = self.store.read(form, rosters, reuse=True)
            sources: list[Any] = [*rosters.values(), *[x.fixed for x in self.tables.values()]]
            for batch in batches:
                sources += batch.model, batch.slots
            structure, held = self._last.of(sources, lambda: self._laid_out(batches, form.graphs))
        return Problem(form, batches, structure, held, stopwatch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_structure": None}

    def _laid_out(self, batches: list[FactorBatch], graphs: int) -> tuple["Structure", np.ndarray]:
        """With the scalar columns that are fixed in variables that are otherwise free."""
        from .recent import structure_of

        masks = {space: table.fixed for space, table in self.tables.items()}
        wholes = [b"" if mask is None else mask.all(0).tobytes() for mask in masks.values()]
        fixed, structure = [whole * any(whole) for whole in wholes], self._structure
        if structure is None or fixed != self._fixed or not structure.fits(self.rosters, batches):
            structure = self._structure = structure_of(self.rosters, batches, fixed)
            self._fixed = fixed
        held = np.zeros((graphs, structure.columns.starts[-1]), bool)
        for space, mask in masks.items():
            if mask is not None:
                in_part = mask & ~mask.all(0)
                held[:, structure.columns.scalars(space)] = in_part[: space.tangent_size]
        return structure, held

    def _accepts(self, form: Format) -> bool:
        try:
            for entry in self.store.one_of_each_batch():
                _residual_size(entry.measurement, form)
        except (RuntimeError, TypeError):  # As from a float32 network.
            return False
        return True


def _flags(trusted: Any, measurement: Measurement) -> Any:
    """An entry's `trusted` and `kept`."""
    if type(trusted) is bool and not measurement.shape:
        return _OF_ONE[trusted], _OF_ONE[True]
    trusted = np.array(trusted.tolist() if isinstance(trusted, Tensor) else trusted)
    if trusted.dtype != bool or trusted.shape not in ((), measurement.shape):
        raise GraphError(f"trusted must be a bool or {measurement.shape} of them")
    flags = np.empty((2, measurement.count), bool)
    flags[0], flags[1] = trusted, True
    return flags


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
