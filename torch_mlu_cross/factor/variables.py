"""Variables: their kinds, the handles that name them, and values for them."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import rigid
from .errors import GraphError
from .pose import Pose, unpack
from .tensors import as_float_tensor


class Kind(NamedTuple):
    """Poses in `dim` dimensions, or vectors of length `dim`."""

    is_pose: bool
    dim: int

    @property
    def size(self) -> int:
        """The number of coordinates, and of degrees of freedom."""
        return 3 * (self.dim - 1) if self.is_pose else self.dim

    def moved(self, values: Tensor, step: Tensor) -> Tensor:
        return rigid.plus(values, step) if self.is_pose else values + step

    def __str__(self) -> str:
        return f"{self.dim}-D poses" if self.is_pose else f"vectors of length {self.dim}"


# The values of every variable: for each kind (size, graphs, variables), as `rigid` lays them out.
State = dict[Kind, Tensor]


class Table:
    """A graph's variables of one kind, in the order in which they were added."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.ids: list[int] = []
        self.names: list[str] = []
        self.fixed: set[int] = set()
        # For each batch that was added, its shape and its guess. No guess means zeros.
        self.guesses: list[tuple[tuple[int, ...], Pose | Tensor | None]] = []

    def label(self, index: int) -> str:
        return f"{self.names[index]} {self.ids[index]}"


class Variables:
    """One variable of a graph, or a row of like ones. Index it as a 1-D array: `x[0]`, `x[1:]`."""

    __slots__ = ("_index", "_table")

    def __init__(self, table: Table, index: np.ndarray) -> None:
        self._table, self._index = table, index

    @property
    def shape(self) -> tuple[int, ...]:
        """() or (n,)."""
        return self._index.shape

    @property
    def ids(self) -> list[int]:
        """The ids, as in the file or as given."""
        return [self._table.ids[index] for index in self._index.ravel().tolist()]

    def with_ids(self, ids: int | Sequence[int]) -> "Variables":
        """Those of these variables that have the given id or ids."""
        position = dict(zip(self.ids, self._index.ravel().tolist(), strict=True))
        wanted = np.array(ids.tolist() if isinstance(ids, Tensor) else ids, dtype=object)
        try:
            index = [position[one] for one in wanted.ravel()]
        except KeyError as error:
            raise GraphError(f"none of these variables has the id {error}") from None
        return Variables(self._table, np.array(index, np.int64).reshape(wanted.shape))

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator["Variables"]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> "Variables":
        index = np.asarray(self._index[key.cpu().numpy() if isinstance(key, Tensor) else key])
        if index.ndim > 1:
            raise GraphError(f"variables have one axis at most, and this index gives {index.shape}")
        return Variables(self._table, index)

    def __repr__(self) -> str:
        return f"<Variables {self.shape} of {self._table.kind}>"


class Values:
    """A value for each variable of a graph.

    `values[variables]` is a `Pose` or a tensor, with the graph's batch axis first if it has one,
    and then the axis of the variables.
    """

    def __init__(self, tables: dict[Kind, Table], state: State, batched: bool) -> None:
        self._tables, self._state, self._batched = dict(tables), state, batched

    def __getitem__(self, variables: Variables) -> Any:
        kind, index = self._locate(variables)
        values = self._state[kind]
        values = values.index_select(2, torch.tensor(index.ravel(), device=values.device))
        values = values if self._batched else values[:, 0]
        values = values if index.ndim else values[..., 0]
        return unpack(values) if kind.is_pose else values.movedim(0, -1)

    def replace(self, variables: Variables, new: Any) -> "Values":
        """A copy in which `variables` have the `new` values, such as a plan shifted by a step."""
        kind, index = self._locate(variables)
        old = self._state[kind]
        if isinstance(new, Pose) != kind.is_pose:
            raise GraphError(f"these are {kind}, and cannot take a {type(new).__name__}")
        rows = (new.vector() if kind.is_pose else as_float_tensor(new, "the new values")).to(old)
        shape = (old.shape[1], *index.shape, kind.size)
        pairs = zip(rows.shape[::-1], shape[::-1], strict=False)
        if (
            rows.dim() > len(shape)
            or rows.shape[-1:] != shape[-1:]
            or any(m not in (1, n) for m, n in pairs)
        ):
            raise GraphError(f"values of shape {tuple(rows.shape)} do not fit {variables}")
        rows = rows.expand(shape).reshape(len(old[0]), -1, kind.size).permute(2, 0, 1)
        changed = old.index_copy(2, torch.tensor(index.ravel(), device=old.device), rows)
        return Values(self._tables, self._state | {kind: changed}, self._batched)

    def _locate(self, variables: Variables) -> tuple[Kind, np.ndarray]:
        if not isinstance(variables, Variables):
            raise TypeError(
                f"values are indexed by variables, as in graph.poses, not {variables!r}"
            )
        kind, index = variables._table.kind, variables._index
        known = self._tables.get(kind) is variables._table
        if not known or index.max(initial=-1) >= self._state[kind].shape[-1]:
            raise GraphError("these variables belong to another graph, or were added later")
        return kind, index


def new_ids(ids: Any, count: int, taken: set[int], name: str) -> list[int]:
    """`ids` as a checked list or, if they are None, the next free ones."""
    if ids is None:
        following = range(len(taken), len(taken) + count)
        first = len(taken) if taken.isdisjoint(following) else max(taken) + 1
        return list(range(first, first + count))
    try:
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        new = list(map(operator.index, [listed] if isinstance(listed, int) else listed))
    except TypeError:
        raise GraphError(f"the ids of each {name} must be integers") from None
    if len(new) != count:
        raise GraphError(f"{len(new)} ids were given for {count} variables")
    if len(set(new)) != count or not taken.isdisjoint(new):
        seen = set(taken)
        repeated = next(one for one in new if one in seen or seen.add(one))  # type: ignore[func-returns-value]
        raise GraphError(f"there is already a {name} {repeated}")
    return new
