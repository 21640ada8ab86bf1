"""The handles by which users name variables."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
from torch import Tensor

from ..errors import GraphError
from ..manifolds.protocol import Space
from .table import Selection

_Space = TypeVar("_Space", bound=Space)


class Variables:
    """One variable of a graph, or a row of like ones. Index it as a 1-D array: `x[0]`, `x[1:]`.

    Whatever takes variables also takes a list of them, as if it had been through `join`.
    """

    __slots__ = ("_selection",)

    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    @classmethod
    def join(cls, variables: Sequence["Variables"]) -> "Variables":
        """One row of all these, which are of one graph and one type."""
        return cls(selection_of(variables, "what is joined"))

    @property
    def shape(self) -> tuple[int, ...]:
        """() or (n,)."""
        return self._selection.serials.shape

    @property
    def ids(self) -> list[int]:
        """The ids, as in the file or as given."""
        table, serials = self._selection
        return table.labels.ids(serials.ravel().tolist())

    def with_ids(self, ids: int | Sequence[int]) -> "Variables":
        """Those of these variables that have the given id or ids."""
        table, serials = self._selection
        serial_of = dict(zip(self.ids, serials.ravel().tolist(), strict=True))
        wanted = np.array(ids.tolist() if isinstance(ids, Tensor) else ids, dtype=object)
        try:
            found = [serial_of[one] for one in wanted.ravel()]
        except KeyError as error:
            raise GraphError(f"none of these variables has the id {error}") from None
        return Variables(Selection(table, np.array(found, np.int64).reshape(wanted.shape)))

    def __len__(self) -> int:
        return len(self._selection.serials)

    def __iter__(self) -> Iterator["Variables"]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> "Variables":
        table, serials = self._selection
        chosen = np.asarray(serials[as_index(key)])
        if chosen.ndim > 1:
            raise GraphError(
                f"variables have one axis at most, and this index gives {chosen.shape}"
            )
        return Variables(Selection(table, chosen))

    def __repr__(self) -> str:
        return f"<Variables {self.shape} of {self._selection.table.space}>"


VariablesLike: TypeAlias = Variables | Sequence[Variables]


def as_index(key: Any) -> Any:
    """A user's index, for NumPy."""
    return key.cpu().numpy() if isinstance(key, Tensor) else key


def are_variables(value: Any) -> bool:
    """Whether a value is meant as variables, as opposed to numbers."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Variables)


def selection_of(variables: VariablesLike, what: str) -> Selection:
    """What a handle, or a list of handles, stands for."""
    if isinstance(variables, Variables):
        return variables._selection
    if not are_variables(variables):
        raise GraphError(f"{what} must be variables of a graph, not a {type(variables).__name__}")
    parts = [selection_of(one, f"each item of {what}") for one in variables]
    table = parts[0].table
    for other, _ in parts:
        if other.space != table.space:
            raise GraphError(f"{what} mixes {table.space} with {other.space}")
        if other is not table:
            raise GraphError(f"{what} mixes the variables of two graphs")
    return Selection(table, np.concatenate([part.serials.ravel() for part in parts]))


@overload
def space_of(variables: VariablesLike, what: str, wanted: type[_Space] | _Space) -> _Space: ...
@overload
def space_of(variables: VariablesLike, what: str, wanted: None = None) -> Space: ...
def space_of(variables: VariablesLike, what: str, wanted: Any = None) -> Any:
    """The manifold of a factor's argument, which must be the `wanted` one or of that class."""
    space = selection_of(variables, what).table.space
    if isinstance(wanted, type):
        if not isinstance(space, wanted):
            raise GraphError(f"{what} must be {wanted.__name__.lower()}, not {space}")
    elif wanted is not None and wanted is not space and wanted != space:
        raise GraphError(f"{what} must be {wanted}, not {space}")
    return space


class Ids:
    """The ids of a graph's variables of one name. By default they count on from `issued`."""

    def __init__(self, name: str) -> None:
        self._name, self.issued = name, 0
        self._taken: set[int] = set()

    def claim(self, ids: Any, count: int) -> list[int]:
        """`ids` as a checked list or, if they are None, the next free ones."""
        new = self._following(count) if ids is None else self._checked(ids, count)
        self._taken.update(new)
        self.issued += count
        return new

    def release(self, one: int) -> None:
        self._taken.remove(one)

    def _following(self, count: int) -> list[int]:
        is_free = self._taken.isdisjoint(range(self.issued, self.issued + count))
        first = self.issued if is_free else max(self._taken) + 1
        return list(range(first, first + count))

    def _checked(self, ids: Any, count: int) -> list[int]:
        try:
            listed = ids.tolist() if hasattr(ids, "tolist") else ids
            new = list(map(operator.index, [listed] if isinstance(listed, int) else listed))
        except TypeError:
            raise GraphError(f"the ids of each {self._name} must be integers") from None
        if len(new) != count:
            raise GraphError(f"{len(new)} ids were given for {count} variables")
        if len(set(new)) != count or not self._taken.isdisjoint(new):
            seen = set(self._taken)
            for one in new:
                if one in seen:
                    raise GraphError(f"there is already a {self._name} {one}")
                seen.add(one)
        return new
