"""`Factors`: a `Model` applied to variables and data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from ..copies import changed
from ..errors import GraphError
from ..manifolds.groups import Transform, group_of, is_list_of_transforms
from ..manifolds.protocol import Space
from ..tensors import as_float_tensor
from . import noise
from .bounds import Bounds
from .closures import Captured
from .feed import Datum
from .model import Model
from .noise import Noise
from .table import Selection
from .variables import Variables, VariablesLike, selection_of

# What one factor takes as a datum: a point of a manifold, a shape, or None for anything.
Expected: TypeAlias = Space | tuple[int, ...] | None


@dataclass(frozen=True)
class Measurement:
    """All that a function such as `between` says of its factors.

    Attributes:
        shape: () or (n,), to which the `arguments` broadcast.
        size: the entries of a residual, or None if only a call can tell.
        captured: what a custom function took from outside when the factors were made.
        bounds: of an inequality.
    """

    model: Model
    arguments: tuple[Selection, ...]
    shape: tuple[int, ...]
    size: int | None
    expected: Mapping[str, Expected]
    data: Mapping[str, Datum]
    noise: Noise | None
    captured: Captured
    bounds: Bounds | None = None

    @property
    def count(self) -> int:
        return self.shape[0] if self.shape else 1

    def updated(self, changes: Mapping[str, Any], options: Sequence[str] = ()) -> "Measurement":
        """With new data or noise. `changes` may also name the caller's `options`."""
        known = [*self.data, *noise.FORMS, *options]
        if unknown := set(changes) - set(known):
            raise GraphError(
                f"{self.model.name} has no {min(unknown)!r}; it has {', '.join(known)}"
            )
        if self.size is None:
            raise GraphError("update the factors that Graph.add returned")
        data = {
            name: _accept(changes[name], self.expected[name], f"{self.model.name}: {name}")
            for name in changes
            if name in self.data
        }
        new_noise = noise.choose(self.size, **changes) or self.noise
        bounds = self.bounds
        if sides := {x: changes[x] for x in Bounds._fields if x in changes and x not in data}:
            bounds = bounds or Bounds.of(self.size, self.model.name, 0, 0)
            bounds = bounds.updated(self.size, self.model.name, sides)
        if bounds and new_noise:
            raise GraphError("a constraint with bounds has no noise")
        return changed(self, data={**self.data, **data}, noise=new_noise, bounds=bounds)


class Factors:
    """One factor or a row of like ones, made by a function such as `between`.

    `Graph.add` takes it and returns the graph's own handle, by which it can be updated or removed.
    """

    def __init__(
        self,
        model: Model,
        variables: Sequence[VariablesLike],
        size: int | None,
        data: Mapping[str, tuple[Any, Expected]],
        noise: Noise | None = None,
        captured: Captured | None = None,
    ) -> None:
        """`data` has each value with what one factor takes. `noise` is the factors' own."""
        arguments = tuple(selection_of(v, f"{model.name}: each variable") for v in variables)
        shapes = [argument.serials.shape for argument in arguments]
        try:
            shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(map(str, shapes))
            raise GraphError(f"{model.name}: variables of shapes {listed} do not pair up") from None
        self._measurement = Measurement(
            model,
            arguments,
            shape,
            size,
            {name: expected for name, (_, expected) in data.items()},
            {name: _accept(*given, f"{model.name}: {name}") for name, given in data.items()},
            noise,
            captured or Captured(),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """() or (n,)."""
        return self._measurement.shape

    @property
    def variables(self) -> tuple[Variables, ...]:
        """For each argument of the factor, the variables that fill it."""
        return tuple(
            Variables(Selection(table, np.broadcast_to(serials, self.shape)))
            for table, serials in self._measurement.arguments
        )

    def update(self, **changes: Any) -> None:
        """Replace data, by the names that made the factors, the noise, by its form, or the `loss`.

        A constraint takes `lower` and `upper`, unless its data has those names. None lifts a bound,
        and the side that is not named stays, which for an equality is 0.

        The graph keeps its analysis, so solving it again is cheaper than building it anew.
        """
        self._measurement = self._measurement.updated(changes)

    def __repr__(self) -> str:
        return f"<Factors {self.shape}: {self._measurement.model.name}>"


def measurement_of(factors: Factors) -> Measurement:
    if not isinstance(factors, Factors):
        raise GraphError(f"expected factors, such as between(...), not {factors!r}")
    return factors._measurement


def as_any_value(value: Any, what: str) -> Tensor | Transform:
    """A datum of a custom factor, which may be of any type and dtype."""
    if is_list_of_transforms(value):
        return group_of(value[0]).accept(value, what)
    return value if isinstance(value, Tensor | Transform) else as_float_tensor(value, what)


def _accept(given: Any, expected: Expected, what: str) -> Datum:
    if expected is None:
        return Datum.of(as_any_value(given, what), None, given)
    if isinstance(expected, Space):
        return Datum.of(expected.accept(given, what), 1, given)
    tensor = as_float_tensor(given, what)
    if expected and tensor.shape[-len(expected) :] != expected:
        raise GraphError(f"{what} must end in the axes {expected}; got {tuple(tensor.shape)}")
    return Datum.of(tensor, len(expected), given)
