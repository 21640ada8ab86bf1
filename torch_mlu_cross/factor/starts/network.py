"""Linear least squares in a vector for each frame, where each edge asks `x_second = A x_first + b`."""

import numpy as np
import torch
from torch import Tensor

from ..manifolds import so3
from ..model.feed import take
from ..model.model import times
from ..problem.problem import Problem
from ..problem.structure import components
from ..sparse import cholesky, ordering, products, tree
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
        self._neighbours = ordering.adjacency(self._pattern(1, len(held)))
        # A piece that these edges do not tie to a held frame keeps its first frame where it is.
        pieces = components(self._neighbours)[1]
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
        root, eye, (first, second) = weight.sqrt(), so3.identity_like(x[0]), self._pairs.T
        predicted = take(x, first)
        predicted = predicted if a is None else torch.stack([times(a, one) for one in predicted])
        errors = (take(x, second) - (predicted if b is None else predicted + b)) * root
        blocks = torch.stack([-root * (eye if a is None else a), root * eye])
        values = blocks.permute(3, 4, 0, 1, 2).flatten(1).cpu().double().contiguous().numpy()

        analysis = self._analysis(x.shape[1])
        triangle = cholesky.factorize(analysis, values, _DAMPING)
        steps = [
            triangle.solve(products.transposed_times(analysis.pattern, values, -error))
            for error in errors.permute(0, 2, 3, 1).flatten(2).cpu().double().numpy()
        ]
        step = np.where(triangle.pivots.min(1, keepdims=True) > 0, np.stack(steps), 0.0)
        return x.cpu() + torch.from_numpy(step).unflatten(2, (-1, x.shape[1])).permute(0, 3, 1, 2)

    def _analysis(self, width: int) -> Analysis:
        if width not in self._analyses:
            pattern = self._pattern(width, len(self.free))
            self._analyses[width] = Analysis(pattern, self._neighbours, self._order)
        return self._analyses[width]

    def _pattern(self, width: int, frames: int) -> Pattern:
        return Pattern.of_rows([self._pairs], [width], np.full(frames, width))
