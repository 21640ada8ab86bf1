"""All that follows from which factors join which variables. A graph keeps it between solves."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..manifolds.protocol import Space
from ..model.feed import Format, take
from ..model.table import Roster, State
from ..sparse import components, ordering, tree
from ..sparse.analysis import Analysis
from ..sparse.block_rows import Pattern, starts_of
from .batch import FactorBatch
from .parts import Parts, Segments

_T = TypeVar("_T")
# By name, the inputs and what was made from them.
_Derived = dict[Hashable, tuple[Any, Any]]


class Columns:
    """The block column of each variable.

    Variables are numbered as the factors first mention them, the factors with most arguments
    first. In a chain such as (x0, u0, x1), (x1, u1, x2), ... that makes each row a single run.
    """

    def __init__(self, rosters: Mapping[Space, Roster], batches: Sequence[FactorBatch]) -> None:
        self.rosters = dict(rosters)
        counts = np.array([len(roster) for roster in rosters.values()], np.int64)
        offsets = dict(zip(rosters, starts_of(counts).tolist(), strict=False))
        mentions = [
            (batch.slots.T + [offsets[space] for space in batch.spaces]).ravel()
            for batch in sorted(batches, key=lambda batch: -len(batch.spaces))
        ]
        mentioned = np.concatenate([*mentions, np.arange(counts.sum())])
        first_mention = np.empty(counts.sum(), np.int64)
        first_mention[mentioned[::-1]] = np.arange(len(mentioned))[::-1]
        variable = np.argsort(first_mention)
        column = tree.ranks(variable, len(variable))
        self.of_space = dict(zip(rosters, np.split(column, starts_of(counts)[1:-1]), strict=True))
        self.widths = np.repeat([space.tangent_size for space in rosters], counts)[variable]
        self.starts = starts_of(self.widths)
        # For each space, where one graph's stored numbers start and end, and its variables.
        self.places: dict[Space, tuple[int, int, int]] = {}
        self.stored = 0
        for space, roster in rosters.items():
            first, self.stored = self.stored, self.stored + space.size * len(roster)
            self.places[space] = first, self.stored, len(roster)

    def __len__(self) -> int:
        return len(self.widths)

    def of_batch(self, batch: FactorBatch) -> np.ndarray:
        """(factors, arguments)."""
        pairs = zip(batch.spaces, batch.slots, strict=True)
        return np.stack([self.of_space[space][slots] for space, slots in pairs], 1)

    def scalars(self, space: Space) -> np.ndarray:
        """(tangent_size, slots): the scalar columns of a space."""
        return self.starts[self.of_space[space]] + np.arange(space.tangent_size)[:, None]

    def any_of(self, scalars: np.ndarray) -> np.ndarray:
        """The block columns in which a mask over the scalar columns is true, for any of its graphs."""
        return np.logical_or.reduceat(np.atleast_2d(scalars).any(0), self.starts[:-1])

    def labels(self, columns: np.ndarray) -> list[str]:
        """The names of the variables in these columns, in the order in which they were added."""
        is_wanted = np.zeros(len(self), bool)
        is_wanted[columns] = True
        return [
            self.rosters[space].label(slot)
            for space, own in self.of_space.items()
            for slot in is_wanted[own].nonzero()[0].tolist()
        ]

    def split(self, vectors: Tensor) -> State:
        """(graphs, scalar columns) as a tensor for each space."""
        return {
            space: take(vectors, self.scalars(space).ravel())
            .unflatten(1, (space.tangent_size, len(own)))
            .transpose(0, 1)
            for space, own in self.of_space.items()
        }

    def join(self, steps: State) -> np.ndarray:
        """The inverse of `split`, on the host in float64. A space that is left out gets zeros."""
        vectors = np.zeros((next(iter(steps.values())).shape[1], self.starts[-1]))
        for space, step in steps.items():
            vectors[:, self.scalars(space)] = step.cpu().numpy().swapaxes(0, 1)
        return vectors

    def move(self, state: State, step: np.ndarray, form: Format) -> State:
        """The state after a step."""
        steps = self.split(torch.from_numpy(step).to(form.dtype).to(form.device))
        return {space: moved(space, values, steps[space]) for space, values in state.items()}


def moved(space: Space, values: Tensor, steps: Tensor) -> Tensor:
    """A variable whose step is zero keeps its exact bits."""
    return torch.where(steps.any(0), space.retract(values, steps), values)


class Structure:
    """The pattern of some batches' Jacobian, and how to eliminate it.

    Args:
        fixed: the block columns that stay as they are.
        order: an order of all columns to reuse, as from a graph of which this is a part.
    """

    def __init__(
        self,
        columns: Columns,
        batches: Sequence[FactorBatch],
        fixed: np.ndarray,
        order: np.ndarray | None = None,
    ) -> None:
        self.columns, self.fixed, self._order = columns, fixed, order
        self.batch_columns = [columns.of_batch(batch) for batch in batches]
        heights = [batch.size for batch in batches]
        self.pattern = Pattern.of_rows(self.batch_columns, heights, columns.widths)
        self._sorts, self._slots = _sorts_of(batches), [batch.slots for batch in batches]
        self._derived: _Derived = {}
        self._shared: _Derived = {}
        # Each batch's first factor, row and entry of the Jacobian, and then the totals.
        self.batch_starts = [(0, 0, 0)]
        for batch in batches:
            (factors, rows, entries), own = self.batch_starts[-1], len(batch) * batch.size
            ends = factors + len(batch), rows + own, entries + own * sum(batch.widths)
            self.batch_starts.append(ends)

    def __getstate__(self) -> dict[str, Any]:
        # Compiled code and its addresses do not carry over to a copy.
        return vars(self) | {
            where: {
                name: own for name, own in [*vars(self)[where].items()] if isinstance(name, str)
            }
            for where in ("_derived", "_shared")
        }

    def like(self, rosters: Mapping[Space, Roster], batches: Sequence[FactorBatch]) -> "Structure":
        """The same for other variables and models of the same shape."""
        other, columns = object.__new__(Structure), object.__new__(Columns)
        vars(columns).update(vars(self.columns), rosters=dict(rosters))
        vars(other).update(vars(self), columns=columns, _sorts=_sorts_of(batches), _derived={})
        return other

    def fits(self, rosters: Mapping[Space, Roster], batches: Sequence[FactorBatch]) -> bool:
        """Whether these are the same variables, joined in the same way by the same models."""
        return (
            rosters == self.columns.rosters
            and self._sorts == _sorts_of(batches)
            and all(map(np.array_equal, self._slots, (batch.slots for batch in batches)))
        )

    def derived(self, name: Hashable, inputs: Any, make: Callable[[], _T]) -> _T:
        """What `make` works out from this structure and the `inputs`, kept while they are equal."""
        return _kept(self._derived, name, inputs, make)

    def shared(self, name: Hashable, inputs: Any, make: Callable[[], _T]) -> _T:
        """As `derived`, for what is never written to, and depends on no model and no label.

        Structures that are `like` this one get it too, on any thread.
        """
        return _kept(self._shared, name, inputs, make)

    @property
    def neighbours(self) -> scipy.sparse.csr_array:
        return self.shared("neighbours", None, lambda: ordering.adjacency(self.pattern))

    @property
    def fixed_scalars(self) -> np.ndarray:
        return self.shared("fixed", None, lambda: np.repeat(self.fixed, self.columns.widths))

    @property
    def parts(self) -> Parts:
        """Nothing passes through a fixed variable. Those, and the factors on them alone, are last."""
        return self.shared("parts", None, self._find_parts)

    def _find_parts(self) -> Parts:
        # The free columns are numbered from 0, and `count` stands for every fixed one.
        count, none = int(np.count_nonzero(~self.fixed)), np.zeros(0, np.int64)
        places = np.where(self.fixed, count, np.cumsum(~self.fixed) - 1)
        leaders, links = [none], [(none, none)]
        for own in self.batch_columns:
            arguments = places[own.T]
            leaders.append(functools.reduce(np.minimum, arguments))
            links += [(leaders[-1], np.where(x < count, x, leaders[-1])) for x in arguments]
        number, labels = components.of_links(count + 1, *np.concatenate(links, 1))
        number, of_column, of_factors = number - 1, labels[places], labels[np.concatenate(leaders)]
        if number == 1 and not of_factors.any():
            of_column[:] = 0
        number = of_column.max() + 1
        return Parts(
            Segments(np.repeat(of_column, self.columns.widths), number),
            Segments(np.repeat(of_factors, self.pattern.heights), number),
            Segments(of_factors, number),
        )

    def order(self, early: np.ndarray) -> np.ndarray:
        """The free block columns in the order of their elimination, with the `early` ones first."""
        if self._order is not None:
            return self._order[~self.fixed[self._order]]
        return self.shared(
            "order",
            early.tobytes(),
            lambda: ordering.fill_reducing(
                self.neighbours, self.columns.widths, ~self.fixed, early
            ),
        )

    def analysis(self, early: np.ndarray) -> Analysis:
        return self.shared(
            "analysis",
            early.tobytes(),
            lambda: Analysis(self.pattern, self.neighbours, self.order(early)),
        )


def _sorts_of(batches: Sequence[FactorBatch]) -> list[tuple[Any, ...]]:
    return [(batch.model, batch.size, batch.spaces) for batch in batches]


def _kept(known: _Derived, name: Hashable, inputs: Any, make: Callable[[], _T]) -> _T:
    found = known.get(name)
    if found is None or found[0] != inputs:
        found = known[name] = inputs, make()
    return found[1]
