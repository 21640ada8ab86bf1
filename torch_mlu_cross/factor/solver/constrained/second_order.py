"""The second-order term S of the Lagrangian's Hessian, laid out for the compiled loop.

Most of a factor's columns are linear, as a next state is in its dynamics. S has rows only for the
others, the *curved* ones. It is the transpose of a selection of those, times these rows.
"""

from dataclasses import replace

import numpy as np
import torch

from ...compiler.expressions import NotCompilable
from ...compiler.kernel import address
from ...model.table import State
from ...problem.batch import FactorBatch
from ...problem.compiled_batch import CompiledBatch, compiled
from ...problem.problem import Problem
from ...sparse import native, products
from .. import hessians
from .work import CONVEX, GAUSS_NEWTON


class Layout:
    """For the curved columns of each batch. `fields` are those of a `Work`."""

    def __init__(self, problem: Problem, curved: list[list[int]]) -> None:
        graphs, batches = problem.form.graphs, problem.batches
        heights = np.repeat([*map(len, curved)], [*map(len, batches)]).astype(np.int32)
        self.curved, self._pattern = curved, replace(problem.structure.pattern, heights=heights)
        self._multiplier = native.multiplier(self._pattern, graphs)
        pairs = list(zip(batches, curved, strict=True))
        self._ends = np.cumsum([0, *(len(b) * len(own) * sum(b.widths) for b, own in pairs)])
        self.values, self._selection = np.zeros((2, graphs, self._ends[-1]))
        for number, (batch, own) in enumerate(pairs):
            self.store(self._selection, number, batch, np.eye(sum(batch.widths))[None, None, own])
        self._image = np.empty((graphs, heights.sum()))
        self.fields = {
            "is_curved": any(curved),
            "second_rows": products.rows_of(self._pattern).address,
            "second_multiplier": self._multiplier.address,
            "second_image": address(self._image),
            "second": address(self.values),
            "selection": address(self._selection),
        }

    def store(self, target: np.ndarray, number: int, batch: FactorBatch, rows: np.ndarray) -> None:
        """A batch's (graphs, factors, curved, columns) as each factor's blocks, end to end."""
        own = target[:, self._ends[number] : self._ends[number + 1]]
        own, height, first = own.reshape(len(own), len(batch), -1), rows.shape[2], 0
        for width in batch.widths:
            block = rows[..., first : first + width].reshape(*rows.shape[:2], -1)
            own[..., height * first : height * (first + width)] = block
            first += width


class SecondOrder:
    """For one descent. Making it compiles whatever kernels it needs."""

    def __init__(self, problem: Problem, state: State, last: Layout | None) -> None:
        self._problem, self._rows = problem, dict[int, np.ndarray]()
        self._compiled, curved = zip(*(_bound(b, state) for b in problem.batches), strict=True)
        self.layout = last if last and last.curved == [*curved] else Layout(problem, [*curved])

    def evaluate(self, state: State, forces: np.ndarray) -> None:
        """At a new point, with these (graphs, rows) forces on the constraints."""
        problem, self._rows = self._problem, {}
        for number, curved in enumerate(self.layout.curved):
            batch = problem.batches[number]
            if not curved:
                continue
            (_, first, _), (_, end, _) = problem.structure.batch_starts[number : number + 2]
            own = forces[:, first:end].reshape(len(forces), len(batch), -1).transpose(2, 0, 1)
            if batch.hard and not own.any():
                rows = np.zeros((*own.shape[1:], len(curved), sum(batch.widths)))
            else:
                like = state[batch.spaces[0]]
                rows = self._of_batch(
                    number, state, torch.tensor(own).to(like) if batch.hard else None
                )
                rows[~np.isfinite(rows).all((2, 3))] = 0
            self._rows[number] = rows

    def store(self, models: np.ndarray, is_restoring: np.ndarray) -> None:
        """Write each factor's S as far as its part's model has it. Both are (graphs, parts)."""
        problem, layout = self._problem, self.layout
        for number, rows in self._rows.items():
            batch, curved = problem.batches[number], layout.curved[number]
            (first, _, _), (end, _, _) = problem.structure.batch_starts[number : number + 2]
            parts = problem.parts.factors.labels[first:end]
            is_used = (models != GAUSS_NEWTON) & (~is_restoring | batch.hard)
            rows = rows * is_used[:, parts, None, None]
            if (clipped := (is_used & (models == CONVEX))[:, parts]).any():
                own = rows[clipped]
                values, vectors = np.linalg.eigh(own[..., curved])
                own[..., curved] = (vectors * values.clip(min=0)[:, None]) @ vectors.swapaxes(1, 2)
                rows[clipped] = own
            layout.store(layout.values, number, batch, rows)

    def _of_batch(self, number: int, state: State, multiplier: torch.Tensor | None) -> np.ndarray:
        if (bound := self._compiled[number]) is not None:
            try:
                return bound.hessian_rows(state, multiplier)
            except NotCompilable:
                pass
        whole = hessians.of_batch(self._problem.batches[number], state, multiplier)
        return whole[self.layout.curved[number]].permute(2, 3, 0, 1).double().numpy(force=True)


def _bound(batch: FactorBatch, state: State) -> tuple[CompiledBatch | None, list[int]]:
    if batch.model.affine and not batch.loss:
        return None, []
    try:
        bound = compiled(batch, state)
        return bound, bound.curved
    except NotCompilable:
        return None, list(range(sum(batch.widths)))
