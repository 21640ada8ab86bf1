"""`TensorNode`: a lazy grid of cells over named dimensions."""

import math
import os
from typing import Any

import numpy as np

from ..errors import SweepError
from ..physical.calls import Call, Lazy, Recipe, Task
from ..physical.engine import Engine
from ..physical.node import Node
from . import axes, conditions, display, expansion, nesting, running, scripts
from .axes import Axes, Labelled, Swept
from .dry_run import DryRun
from .labels import MAX_CELLS
from .result import Result


class TensorNode(Labelled, Swept, Lazy):
    """What calling a `define`d function gives. Nothing has run yet. With no dimensions it is one cell.

    Attributes:
        function: that function, or None for a selection, a filter, a field, or an argument that
            holds dimensions.
        inputs: its arguments, by name or by position.
        alignment: `alignment[input][dim]` is an int64 array, of shape (labels,), of where each of
            this node's labels is along that input's dimension. Only inputs that are dims or nodes
            have one. For a selected label the shape is ().

    These three are for reading only.
    """

    # With no function: how each cell is put together from the inputs, or what `where` was given.
    _recipe: Recipe = ()
    _condition: str | np.ndarray | None = None
    # For a reduction over gaps, booleans of shape (cells, *reduced): what each cell takes.
    _taken: np.ndarray | None = None
    # Indexing gives a field, so Python would otherwise iterate for ever.
    __iter__ = None

    def __init__(
        self, function: Task | None, inputs: dict[str | int, Any], reduce: tuple[str, ...] = ()
    ) -> None:
        self.function, self.inputs = function, inputs
        self.alignment: dict[str | int, dict[str, np.ndarray]] = {}
        self._axes: Axes = {}
        self._reduced: Axes = {}
        if function is not None:
            self.inputs = {key: _opened(function, key, value) for key, value in inputs.items()}
            self._align(function._name, reduce)
            _require_no_spelt_dim(function._name, inputs, self._axes | self._reduced)

    @property
    def script(self) -> str:
        """A program with a line for each function call, which leaves the same `result`."""
        return scripts.logical(expansion.ordered([self]))

    def debug_script(self) -> str:
        """A program with a line for each cell, which leaves the same `result` and uses no cache."""
        return scripts.physical(self, expansion.Grid([self]).cells[0])

    def sel(self, /, **wanted: Any) -> "TensorNode":
        """Select by label, so that only those cells are computed.

        One label drops its dimension, and a list of labels keeps it, in the order of the list. A
        paired dimension or a field selects too, and keeps the dimension if several cells match.
        """
        chosen = axes.picks(self._axes, wanted)
        selection = self._view()
        selection._axes = axes.selected(self._axes, chosen)
        selection.alignment[0] |= chosen
        if self._exists is not None:
            left = axes.taken(self._exists, self._axes, chosen).reshape(selection.shape)
            selection._exists = axes.existing(left, f"at {axes.spelt(wanted)}")
        return selection

    def where(self, condition: Any) -> "TensorNode":
        """Keep the cells that meet a condition. The others never run, and reductions skip them.

        Args:
            condition: a function whose parameters are named as dimensions, or text such as
                "lr * batch < 1", or booleans of this node's shape.
        """
        mask, filtered = conditions.mask(self._axes, condition), self._view()
        filtered._condition = condition if isinstance(condition, str) else mask
        mask = np.broadcast_to(mask, self.shape) & (True if self._exists is None else self._exists)
        filtered._exists = axes.existing(mask, "that meets the condition")
        return filtered

    def __getitem__(self, key: Any) -> "TensorNode":
        """A field of each cell's dict, dataclass or tuple. It needs no cell of its own."""
        if nesting.holds_sweep(key) and not isinstance(key, Swept):
            raise SweepError(f"a field is named by a value or by a dimension, not by {key!r}")
        return _assembling([self, key], (("field", 0, 1),), f"the field {key!r}")

    def node(self, /, **wanted: Any) -> Node:
        """The physical node of the cell with these labels."""
        one = self.sel(**wanted)
        if one.dims:
            raise SweepError(f"a cell needs one label for each of {one.dims}")
        cell = expansion.Grid([one]).cells[0][0]
        return cell if isinstance(cell, Node) else Node(identity, cell)

    def run(self) -> Result:
        """Compute it, by the runtime in whose `with` block this is, or else by `Runtime()`."""
        with Engine._current() as engine:
            return running.results(engine, [self])[0]

    def dry_run(self) -> DryRun:
        """Count the hits and misses that `run` would have, and say why each miss is one."""
        with Engine._current() as engine:
            return running.dry_run(engine, [self])

    def finished(self) -> Result:
        """The cells that the cache has now, even while another process runs. The others are NaN."""
        with Engine._current() as engine:
            return running.results(engine, [self], compute=False)[0]

    def __repr__(self) -> str:
        return f"<TensorNode {self._name()} ({self._sizes()})>"

    def __bool__(self) -> bool:
        raise SweepError(
            "a TensorNode has no value yet: run() it or, inside a cell, call f.function"
        )

    def _repr_html_(self) -> str:
        return display.html(repr(self), self)

    def _name(self) -> str:
        if self.function:
            return self.function._name
        return "field" if self._recipe == (("field", 0, 1),) else "selection"

    def _sources(self) -> list[Swept]:
        return [self.inputs[key] for key in self.alignment]

    def _view(self) -> "TensorNode":
        """A node with the same cells."""
        view = TensorNode(None, {0: self})
        view._axes = self._axes
        view.alignment[0] = {name: np.arange(len(axis)) for name, axis in self._axes.items()}
        return view

    def _align(self, name: str, reduce: tuple[str, ...]) -> None:
        for key, source in self.inputs.items():
            if isinstance(source, Swept):
                plan = self.alignment[key] = {}
                for dim, axis in source._axes.items():
                    known = self._axes.get(dim, axis)
                    plan[dim] = known.positions_in(axis)
                    self._axes[dim] = known.joined(axis, plan[dim])
        _require_distinct_names(name, self._axes)
        if math.prod(self.shape) > MAX_CELLS:
            raise SweepError(
                f"{name} over {dict(zip(self.dims, self.shape, strict=True))} would have "
                f"{math.prod(self.shape):,} cells, and the limit is {MAX_CELLS:,}"
            )
        for dim in reduce:
            owners = [x for x in self._axes.values() if dim == x.name or dim in x.paired]
            if not owners:
                raise SweepError(f"{name} reduces {dim!r}, but its inputs have {self.dims}")
            self._reduced[owners[0].name] = owners[0]
        self._axes = {dim: x for dim, x in self._axes.items() if dim not in self._reduced}
        if (mask := self._common_cells()) is not None:
            if self._reduced:
                self._taken = mask.reshape(-1, *mask.shape[len(self._axes) :])
                mask = np.asarray(self._taken.reshape(*self.shape, -1).any(-1))
            self._exists = axes.existing(mask, f"that all the inputs of {name} have")

    def _common_cells(self) -> np.ndarray | None:
        """Where every input has a cell, as booleans over its dimensions and then the reduced ones."""
        every, common = self._axes | self._reduced, None
        for key, plan in self.alignment.items():
            if (own := self.inputs[key]._exists) is not None:
                index = tuple(
                    positions.reshape([-1 if dim == other else 1 for other in every])
                    for dim, positions in plan.items()
                )
                own = np.broadcast_to(own[index], tuple(map(len, every.values())))
                common = own if common is None else common & own
        return common

    def _call(self) -> Call:
        assert self.function is not None
        mapped = tuple(at for at, key in enumerate(self.inputs) if key in self.alignment)
        keywords = tuple(key for key in self.inputs if isinstance(key, str))
        return Call(self.function, keywords, mapped if self.function._vectorize else ())


def identity(value: Any) -> Any:
    """The function of a physical node that is only a field. Saved scripts import it from here."""
    return value


def _opened(function: Task, key: str | int, value: Any) -> Any:
    """An argument that holds dimensions or nodes, as a node."""
    if isinstance(value, Swept | Node) or not nesting.holds_sweep(value):
        return value
    name = f"{function._name}: argument {key!r}"
    try:
        items, recipe = nesting.taken_apart(value)
    except SweepError as error:
        raise SweepError(f"{name}: {error}") from None
    return _assembling(items, recipe, name) if recipe else value


def _require_no_spelt_dim(function: str, inputs: dict[str | int, Any], every: Axes) -> None:
    """f"runs/{lr}.pt" is one text for all cells, which would all write to that file."""
    for key, value in inputs.items():
        if isinstance(value, str | os.PathLike):
            for name in axes.names_of(every):
                if f"Dim({name!r}, [" in str(value):
                    raise SweepError(
                        f"{function}: argument {key!r} is text made from the dimension {name!r} "
                        "and not from its values; make it inside the cell"
                    )


def _assembling(items: list[Any], recipe: Recipe, name: str) -> TensorNode:
    node = TensorNode(None, dict(enumerate(items)))
    node._recipe = recipe
    node._align(name, ())
    return node


def _require_distinct_names(name: str, every: Axes) -> None:
    owners = dict.fromkeys(every, "by itself")
    for axis in every.values():
        for dim in axis.paired:
            if dim in owners:
                raise SweepError(
                    f"{name} has the dimension {dim!r} both along {axis.name!r} and {owners[dim]}; "
                    "rename one"
                )
            owners[dim] = f"along {axis.name!r}"
