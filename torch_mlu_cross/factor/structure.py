"""All that follows from which factors join which variables. A graph keeps it between solves."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import torch
from torch import Tensor

from .block_rows import Pattern, starts_of
from .elimination import ordering
from .elimination.analysis import Analysis
from .group import Format, Group, take
from .variables import Kind, State, Table, Variables


class Columns:
    """The block column of each variable.

    Variables are numbered as the factors first mention them, the factors with most arguments
    first. In a chain such as (x0, u0, x1), (x1, u1, x2), ... that makes each row a single run.
    """

    def __init__(self, tables: dict[Kind, Table], groups: Sequence[Group]) -> None:
        self.tables = dict(tables)
        counts = np.array([len(table.ids) for table in tables.values()], np.int64)
        offsets = dict(zip(tables, starts_of(counts).tolist(), strict=False))
        mentions = [
            (group.index.T + [offsets[kind] for kind in group.kinds]).ravel()
            for group in sorted(groups, key=lambda group: -len(group.kinds))
        ]
        mentioned = np.concatenate([*mentions, np.arange(counts.sum())])
        first_mention = np.empty(counts.sum(), np.int64)
        first_mention[mentioned[::-1]] = np.arange(len(mentioned))[::-1]
        self._variable = np.argsort(first_mention)
        column = np.empty_like(self._variable)
        column[self._variable] = np.arange(len(column))
        self.of_kind = dict(zip(tables, np.split(column, starts_of(counts)[1:-1]), strict=True))
        self.widths = np.repeat([kind.size for kind in tables], counts)[self._variable]
        self.starts = starts_of(self.widths)

    def __len__(self) -> int:
        return len(self.widths)

    def of_group(self, group: Group) -> np.ndarray:
        """(factors, arguments)."""
        pairs = zip(group.kinds, group.index, strict=True)
        return np.stack([self.of_kind[kind][index] for kind, index in pairs], 1)

    def scalars(self, kind: Kind) -> np.ndarray:
        """(size, variables): the scalar columns of a kind."""
        return self.starts[self.of_kind[kind]] + np.arange(kind.size)[:, None]

    def scalars_of(self, variables: Variables) -> np.ndarray:
        """(*variables.shape, size)."""
        return self.scalars(variables._table.kind).T[variables._index]

    def labels(self, columns: np.ndarray) -> list[str]:
        """The names of the variables in these columns, in the order in which they were added."""
        return [
            self.tables[kind].label(index)
            for kind, own in self.of_kind.items()
            for index in np.flatnonzero(np.isin(own, columns)).tolist()
        ]

    def split(self, vectors: Tensor) -> State:
        """(graphs, scalar columns) as a tensor for each kind."""
        return {
            kind: take(vectors, self.scalars(kind).ravel())
            .unflatten(1, (kind.size, len(own)))
            .transpose(0, 1)
            for kind, own in self.of_kind.items()
        }

    def move(self, state: State, step: np.ndarray, form: Format) -> State:
        """The state after a step. A variable whose step is zero keeps its exact bits."""
        steps = self.split(torch.from_numpy(step).to(form.dtype).to(form.device))
        return {
            kind: torch.where(steps[kind].any(0), kind.moved(values, steps[kind]), values)
            for kind, values in state.items()
        }


class Structure:
    """The pattern of some groups' Jacobian, and how to eliminate it.

    Args:
        fixed: the block columns that stay as they are.
        order: an order of all columns to reuse, as from a graph of which this is a part.
    """

    def __init__(
        self,
        columns: Columns,
        groups: Sequence[Group],
        fixed: np.ndarray,
        order: np.ndarray | None = None,
    ) -> None:
        self.columns, self.fixed, self._order = columns, fixed, order
        self.group_columns = [columns.of_group(group) for group in groups]
        self.pattern = Pattern.of_rows(self.group_columns, [g.size for g in groups], columns.widths)
        # The points of a scene: many, joined only to cameras, and some barely seen.
        self.points = np.zeros(len(columns), bool)
        for group, own in zip(groups, self.group_columns, strict=True):
            if group.model.symmetry == "similarity":
                self.points[own[:, 1]] = True
        # What other modules derive from this structure alone, by a name of their choosing.
        self.derived: dict[str, Any] = {}

    @functools.cached_property
    def neighbours(self) -> scipy.sparse.csr_array:
        return ordering.adjacency(self.pattern)

    @functools.cached_property
    def parts(self) -> np.ndarray:
        """The number of the connected part that each column is in."""
        return scipy.sparse.csgraph.connected_components(self.neighbours, connection="weak")[1]

    @functools.cached_property
    def order(self) -> np.ndarray:
        if self._order is not None:
            return self._order[~self.fixed[self._order]]
        return ordering.fill_reducing(
            self.neighbours, self.columns.widths, ~self.fixed, self.points
        )

    @functools.cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.pattern, self.neighbours, self.order)
