"""The linear solve of the backward pass, with the KKT matrix at a solution."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..problem.problem import Evaluation, Problem, store_blocks
from ..sparse import cholesky, products
from ..sparse.triangle import Damping
from . import augmented, hessians, weak_points
from .descent import Outcome

_Solve = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Sensitivity:
    """Minus the inverse of the KKT matrix. It is factorised at the first backward pass."""

    def __init__(
        self, problem: Problem, outcome: Outcome, multipliers: list[Tensor | None]
    ) -> None:
        self.problem, self.multipliers = problem, multipliers
        self.state, self.reasons, self.messages = outcome.state, outcome.reasons, outcome.messages
        self.solve: _Solve | None = None
        self.definite = np.ones(problem.form.graphs, bool)
        # By the backward pass a user's closure may have moved on, as to the next turn of a loop.
        self.derivatives = self._differentiate() if problem.is_opaque else None

    def __call__(self, upstream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        used = np.asarray(upstream.any(1))
        for graph in np.flatnonzero(used & (self.reasons != "converged")):
            raise GraphError(
                f"{self._name(graph)} did not converge ({self.messages[graph]}), so it has no gradient"
            )
        self.solve = self.solve or self._factorize()
        for graph in np.flatnonzero(used & ~self.definite):
            raise GraphError(
                f"{self._name(graph)} has no gradient: its Hessian is not positive definite, so it "
                "is at a saddle, or too badly conditioned"
            )
        by_gradient, by_rows = (np.where(used[:, None], x, 0.0) for x in self.solve(upstream))
        return by_gradient, by_rows[:, self.problem.hard_rows]

    def _name(self, graph: object) -> str:
        return f"the solve of graph {graph}" if self.problem.form.batched else "the solve"

    @torch.no_grad()
    def _differentiate(self) -> tuple[Evaluation, list[Tensor]]:
        """The solution's linearisation, as far as it is needed, and each batch's Hessians."""
        problem = self.problem
        here = problem.evaluate(self.state, bool(problem.is_constrained or problem.points.any()))
        pairs = zip(problem.batches, self.multipliers, strict=True)
        return here, [hessians.of_batch(batch, self.state, own) for batch, own in pairs]

    def _factorize(self) -> _Solve:
        problem, structure = self.problem, self.problem.structure
        here, blocks = self.derivatives or self._differentiate()
        # Each factor's Hessian goes in as a block row, to be multiplied by a row of the identity.
        heights = np.repeat([len(h) for h in blocks], [len(batch) for batch in problem.batches])
        pattern = replace(structure.pattern, heights=heights.astype(np.int32))
        identities = [torch.eye(len(h))[..., None, None].expand(h.shape) for h in blocks]
        left, right = (_as_values(problem, each) for each in (identities, blocks))
        weak, terms = weak_points.damping(problem, here), [(pattern, left, right)]
        if problem.is_constrained:
            assert here.jacobian is not None
            weights = problem.hard_rows * augmented.row_weights(problem, here.jacobian)[0]
            weighted = augmented.scale_rows(structure.pattern, here.jacobian, weights)
            terms.append((structure.pattern, weighted, weighted))
        damping = Damping(np.zeros((1, 1)), problem.held * cholesky.HELD + weak)
        triangle = cholesky.factorize_sum(problem.analysis, terms, damping)
        self.definite = triangle.pivots.min(1) > 1e-14

        def inverse(x: np.ndarray) -> np.ndarray:
            return triangle.solve(x) * ~problem.held

        def hessian(x: np.ndarray) -> np.ndarray:
            image = products.times(pattern, right, x)
            return products.transposed_times(pattern, left, image) + weak * x

        no_rows = np.zeros(here.residuals.shape)
        if not problem.is_constrained:
            return lambda upstream: (-inverse(upstream), no_rows)
        system = augmented.KKTSystem(problem, here, weights, hessian, inverse)
        return lambda upstream: system.solve(upstream, no_rows)


def _as_values(problem: Problem, matrices: list[Tensor]) -> np.ndarray:
    """A `VAL` from a (rows, columns, graphs, factors) tensor for each batch."""
    sizes = [matrix[:, :, 0].numel() for matrix in matrices]
    values = torch.empty(problem.form.graphs, sum(sizes), dtype=torch.float64, device="cpu")
    for batch, matrix, own in zip(problem.batches, matrices, values.split(sizes, 1), strict=True):
        store_blocks(matrix.cpu(), batch.widths, own.view(len(own), len(batch), -1))
    return values.numpy()
