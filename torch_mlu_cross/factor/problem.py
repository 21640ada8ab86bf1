"""A graph's factors with their current data: its cost and its linearisation at any state."""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .group import Format, Group
from .structure import Structure
from .variables import State


class Point(NamedTuple):
    """A state, and on the host in float64, with a first axis for the graphs, what holds there.

    `values` is the Jacobian's `VAL`. It is None if only the cost was wanted.
    """

    state: State
    cost: np.ndarray
    residuals: np.ndarray
    values: np.ndarray | None


class Stopwatch:
    """Seconds by phase. A phase inside another counts towards the outer one."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._running = False

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        outermost, self._running, start = not self._running, True, time.perf_counter()
        try:
            yield
        finally:
            if outermost:
                self._running = False
                self.seconds[phase] += time.perf_counter() - start


@dataclass(frozen=True)
class Problem:
    """`held` marks the scalar columns, for each graph, that are kept still to fix the gauge."""

    form: Format
    groups: Sequence[Group]
    structure: Structure
    held: np.ndarray
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def is_constrained(self) -> bool:
        return any(group.hard for group in self.groups)

    @property
    def is_opaque(self) -> bool:
        """Whether a factor reads things that the problem has no copy of, and so may change later."""
        return any(group.model.opaque for group in self.groups)

    @functools.cached_property
    def hard_rows(self) -> np.ndarray:
        """The scalar rows that are constraints."""
        hard = np.array([group.hard for group in self.groups], bool)
        return np.repeat(hard, [len(group) * group.size for group in self.groups])

    def part(self, keep: Sequence[np.ndarray], reorder: bool = False) -> "Problem":
        """The factors that a mask for each group keeps. Variables with none stay as they are."""
        groups = [g.select(mask) for g, mask in zip(self.groups, keep, strict=True) if mask.any()]
        whole = self.structure
        unused = np.ones(len(whole.columns), bool)
        for own, mask in zip(whole.group_columns, keep, strict=True):
            unused[own[mask]] = False
        order = None if reorder else whole.order
        structure = Structure(whole.columns, groups, whole.fixed | unused, order)
        return replace(self, groups=groups, structure=structure)

    def evaluate(self, state: State, jacobian: bool) -> Point:
        """Linearise, or only find the residuals, on the graph's device, and copy to the host once."""
        graphs = self.form.graphs
        with self.stopwatch("linearisation"):
            rows = [len(group) * group.size for group in self.groups]
            entries = [
                count * sum(kind.size for kind in group.kinds) * jacobian
                for group, count in zip(self.groups, rows, strict=True)
            ]
            sizes = [graphs, graphs * sum(rows), graphs * sum(entries)]
            whole = torch.empty(sum(sizes), dtype=self.form.dtype, device=self.form.device)
            cost, all_rows, all_entries = whole.split(sizes)
            cost.zero_()
            for group, own_rows, own_entries in zip(
                self.groups,
                all_rows.view(graphs, sum(rows)).split(rows, 1),
                all_entries.view(graphs, sum(entries)).split(entries, 1),
                strict=True,
            ):
                arguments = group.gather(state)
                if jacobian:
                    residuals, blocks, costs = group.linearize(arguments)
                    _store_blocks(group, blocks, own_entries.view(graphs, len(group), -1))
                else:
                    residuals = group.residuals(arguments)
                    costs = group.costs(residuals)
                own_rows.view(graphs, len(group), -1).copy_(residuals.permute(1, 2, 0))
                if not group.hard:
                    cost += costs.sum(1)
            on_host = [part.numpy() for part in whole.cpu().double().split(sizes)]
        values = on_host[2].reshape(graphs, sum(entries)) if jacobian else None
        return Point(state, on_host[0].copy(), on_host[1].reshape(graphs, sum(rows)), values)

    def move(self, state: State, step: np.ndarray) -> State:
        with self.stopwatch("linearisation"):
            return self.structure.columns.move(state, step, self.form)

    def describe_row(self, row: int) -> str:
        """The factor that a scalar row belongs to."""
        for group in self.groups:
            if row < len(group) * group.size:
                tables, index = self.structure.columns.tables, group.index[:, row // group.size]
                labels = [tables[k].label(i) for k, i in zip(group.kinds, index, strict=True)]
                return f"{group.model.name} on {' and '.join(labels)}"
            row -= len(group) * group.size
        raise IndexError(row)


def _store_blocks(group: Group, jacobian: Tensor, rows: Tensor) -> None:
    """Lay (m, columns, graphs, factors) out as each factor's blocks, end to end."""
    widths = [kind.size for kind in group.kinds]
    targets = rows.split([group.size * width for width in widths], 2)
    for target, block in zip(targets, jacobian.split(widths, 1), strict=True):
        target.unflatten(2, (group.size, -1)).copy_(block.permute(2, 3, 0, 1))
