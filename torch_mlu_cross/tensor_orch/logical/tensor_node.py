"""`TensorNode`: a lazy grid of cells over named dimensions."""

import math
from typing import Any

import numpy as np

from ..errors import SweepError
from ..physical.calls import Call, Lazy, Task, in_order
from ..physical.engine import Engine
from ..physical.node import Node
from . import expansion, labels, scripts
from .dim import Dim
from .labels import MAX_CELLS, Labelled, Labels
from .result import Result


class TensorNode(Labelled, Lazy):
    """What calling a `define`d function gives. Nothing has run yet. With no dimensions it is one cell.

    Attributes:
        function: that function, or None for a selection.
        inputs: its arguments, by name or by position.
        alignment: `alignment[input][dim]` is an int64 array, of shape (labels,), of where each of
            this node's labels is along that input's dimension. Only inputs that are dims or nodes
            have one. For a selected label the shape is ().

    These three are for reading only.
    """

    def __init__(
        self, function: Task | None, inputs: dict[str | int, Any], reduce: tuple[str, ...] = ()
    ) -> None:
        self.function, self.inputs = function, inputs
        self.alignment: dict[str | int, dict[str, np.ndarray]] = {}
        self._axes: dict[str, Labels] = {}
        self._reduced: dict[str, Labels] = {}
        if function is not None:
            self._align(function, reduce)

    @property
    def script(self) -> str:
        """A program with a line for each function call, which leaves the same `result`."""
        return scripts.logical(self._in_order())

    def debug_script(self) -> str:
        """A program with a line for each cell, which leaves the same `result` and uses no cache."""
        return scripts.physical(self.coords, expansion.Grid(self._in_order()).roots)

    def sel(self, /, **wanted: Any) -> "TensorNode":
        """Select by label, so that only those cells are computed.

        One label drops its dimension, and a list of labels keeps it, in the order of the list.
        """
        chosen = labels.picks(self._axes, wanted)
        selection = TensorNode(None, {0: self})
        selection._axes = labels.selected(self._axes, chosen)
        whole = {name: np.arange(len(axis)) for name, axis in self._axes.items()}
        selection.alignment[0] = whole | chosen
        return selection

    def node(self, /, **wanted: Any) -> Node:
        """The physical node of the cell with these labels."""
        one = self.sel(**wanted)
        if one.dims:
            raise SweepError(f"a cell needs one label for each of {one.dims}")
        return expansion.Grid(one._in_order()).roots[0]

    def run(self) -> Result:
        """Compute it, by the runtime in whose `with` block this is, or else by `Runtime()`."""
        with Engine._current() as engine:
            return self._run_on(engine)

    def __repr__(self) -> str:
        return f"<TensorNode {self.function._name if self.function else 'selection'} ({self._sizes()})>"

    def __bool__(self) -> bool:
        raise SweepError(
            "a TensorNode has no value yet: run() it or, inside a cell, call f.function"
        )

    def _run_on(self, engine: Engine) -> Result:
        grid = expansion.Grid(self._in_order())
        run = engine._compute(grid.roots, grid.locate)
        result = Result._of(self._axes, run.values)
        result.hits, result.computed = run.hits, run.computed
        result.failures = [error for _, error in run.failures]
        return result

    def _in_order(self) -> list[Any]:
        """The dims and nodes that it needs, and lastly itself."""
        return in_order(
            [self], lambda x: [] if isinstance(x, Dim) else [x.inputs[k] for k in x.alignment]
        )

    def _align(self, function: Task, reduce: tuple[str, ...]) -> None:
        for key, source in self.inputs.items():
            if isinstance(source, Dim | TensorNode):
                for name, axis in source._axes.items():
                    self._axes.setdefault(name, axis)
                self.alignment[key] = {
                    n: self._axes[n].positions_in(a) for n, a in source._axes.items()
                }
            elif _hides_sweep(source):
                raise SweepError(
                    f"{function._name}: argument {key!r} is a {type(source).__name__}, which is one value, "
                    "but holds a Dim or a node; pass that as an argument of its own"
                )
        if math.prod(self.shape) > MAX_CELLS:
            raise SweepError(
                f"{function._name} over {dict(zip(self.dims, self.shape, strict=True))} would have "
                f"{math.prod(self.shape):,} cells, and the limit is {MAX_CELLS:,}"
            )
        for name in reduce:
            if name not in self._axes:
                raise SweepError(
                    f"{function._name} reduces {name!r}, but its inputs have {self.dims}"
                )
            self._reduced[name] = self._axes.pop(name)

    def _call(self) -> Call:
        assert self.function is not None
        mapped = tuple(at for at, key in enumerate(self.inputs) if key in self.alignment)
        keywords = tuple(key for key in self.inputs if isinstance(key, str))
        return Call(self.function, keywords, mapped if self.function._vectorize else ())


def _hides_sweep(value: Any, depth: int = 0) -> bool:
    if depth > 3 or not isinstance(value, list | tuple | dict):
        return bool(depth) and isinstance(value, Dim | TensorNode | Node)
    return any(
        _hides_sweep(x, depth + 1) for x in (value.values() if isinstance(value, dict) else value)
    )
