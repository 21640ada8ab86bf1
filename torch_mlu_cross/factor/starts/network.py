"""Linear least squares in a vector for each frame, where each edge asks `x_second = A x_first + b`."""

import numpy as np
import torch
from torch import Tensor

from ..compiler.mapping import mapped_to_several
from ..manifolds import so3
from ..model.feed import take
from ..model.model import times
from ..problem.problem import Problem
from ..sparse import cholesky, components, ordering, products, tree
from ..sparse.analysis import Analysis
from ..sparse.block_rows import Pattern
from ..sparse.triangle import Damping

# Enough to get past a pivot that rounding has made zero.
_DAMPING = Damping(np.full((1, 1), 1e-15), np.zeros((1, 1)))


class Network:
    """The frames in the problem's block `columns`, and any more that are `held`.

    Attributes:
        free: the frames that are solved for.
    """

    def __init__(
        self,
        problem: Problem,
        columns: np.ndarray,
        first: np.ndarray,
        second: np.ndarray,
        held: np.ndarray,
    ) -> None:
        self._pairs, self._analyses = np.stack([first, second], 1), dict[int, Analysis]()
        self._scalar_pattern = Pattern.of_rows([self._pairs], [1], np.ones(len(held), int))
        self._neighbours = ordering.adjacency(self._scalar_pattern)
        # A piece that these edges do not tie to a held frame keeps its first frame where it is.
        pieces = components.of_links(len(held), first, second)[1]
        firsts = np.unique(pieces, return_index=True)[1]
        self.free = ~held
        self.free[firsts[~np.isin(pieces[firsts], pieces[held])]] = False
        # Leaving variables out of an order never adds fill, so the whole graph's order will do.
        whole = problem.structure
        order = tree.ranks(columns, len(whole.columns))[whole.order(problem.points)]
        order = order[order >= 0]
        self._order = order[self.free[order]]

    def solve(self, x: Tensor, a: Tensor | None, b: Tensor | None, weight: Tensor) -> Tensor:
        """Improve on `x`, (problems, width, graphs, frames), in float64 on the host. `a` may be I."""
        ends = (take(x, own) for own in self._pairs.T)
        blocks, errors = mapped_to_several(_linearized, *ends, a, b, weight, items_first=True)
        values = blocks.permute(3, 4, 0, 1, 2).flatten(1).cpu().double().contiguous().numpy()

        analysis = self._analysis(x.shape[1])
        triangle = cholesky.factorize(analysis, values, _DAMPING)
        gradients = [
            products.transposed_times(analysis.pattern, values, error)
            for error in errors.permute(0, 2, 3, 1).flatten(2).cpu().double().numpy()
        ]
        step = triangle.solve(-np.stack(gradients))
        step[:, ~(triangle.pivots.min(1) > 0)] = 0.0
        return x.cpu() + torch.from_numpy(step).unflatten(2, (-1, x.shape[1])).permute(0, 3, 1, 2)

    def _analysis(self, width: int) -> Analysis:
        if width not in self._analyses:
            pattern = self._scalar_pattern.widened(width)
            self._analyses[width] = Analysis(pattern, self._neighbours, self._order)
        return self._analyses[width]


def _linearized(
    first: Tensor, second: Tensor, a: Tensor | None, b: Tensor | None, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Each edge's two blocks of the Jacobian, and its error in each problem."""
    root, eye = weight.sqrt(), so3.identity_like(first[0])
    predicted = first if a is None else torch.stack([times(a, one) for one in first])
    errors = (second - (predicted if b is None else predicted + b)) * root
    return torch.stack([-root * (eye if a is None else a), root * eye]), errors
