"""Preconditioned conjugate gradients, for a matrix whose diagonal blocks are independent systems."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.sparse

from .block_rows import starts_of
from .compiled import one_blas_thread

Operator = Callable[[np.ndarray], np.ndarray]


class Iteration:
    """Towards `times(x) = right`, from zero. `labels` has each entry's system, and `count` their number.

    Attributes:
        gain: for each system `right' x`, which rises to its value at the solution.
        remainder: `r' M^-1 r` for its residual r. What `gain` still lacks is at most this over the
            least eigenvalue of the preconditioned matrix.
        directions: the first `room`, each with its image and scaled to a product of 1 with that.
    """

    def __init__(
        self,
        times: Operator,
        precondition: Operator,
        right: np.ndarray,
        labels: np.ndarray,
        count: int,
        room: int = 0,
    ) -> None:
        self.directions, self._room = list[np.ndarray](), room
        self._times, self._precondition, self._labels = times, precondition, labels
        self.x, self.gain = np.zeros(len(right)), np.zeros(count)
        self._residual, self._direction = right, precondition(right)
        self.remainder = self.dot(right, self._direction)

    def run(self, is_done: Callable[[], np.ndarray], most: int) -> np.ndarray:
        """Until each system is done, for at `most` so many steps. Returns those that are not."""
        going, broken = np.ones(len(self.gain), bool), np.zeros(len(self.gain), bool)
        for turn in range(most + 1):
            going &= (self.remainder > 0) & ~is_done()
            if turn == most or not going.any():
                break
            image = self._times(self._direction)
            curvature = self.dot(self._direction, image)
            # Rounding can leave none along a direction that the matrix hardly resists.
            broken |= going & ~(curvature > 0)
            going &= ~broken
            if len(self.directions) < self._room and going[0]:
                self.directions.append(np.stack([self._direction, image]) / np.sqrt(curvature[0]))
            self._advance(image, np.where(going, self.remainder / curvature, 0.0), going)
        return going | broken

    def dot(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.bincount(self._labels, a * b, len(self.gain))

    def _advance(self, image: np.ndarray, length: np.ndarray, going: np.ndarray) -> None:
        self.gain = self.gain + length * self.remainder
        self.x = self.x + length[self._labels] * self._direction
        self._residual = self._residual - length[self._labels] * image
        preconditioned, before = self._precondition(self._residual), self.remainder
        self.remainder = self.dot(self._residual, preconditioned)
        kept = np.where(going, self.remainder / before, 0.0)
        self._direction = preconditioned + kept[self._labels] * self._direction


def recycling(precondition: Operator, earlier: Sequence[np.ndarray]) -> Operator:
    """`precondition` improved by the `directions` of `earlier` iterations, on a matrix like this one.

    Most of an iteration goes into finding a few weak directions, such as all cameras moving against
    the one that is held, and those hardly change from step to step. With directions P and their
    images Q, the BFGS update (I - P Q') H (I - Q P') + P P' inverts the matrix along P. It is
    positive definite however the matrix has changed.
    """

    def improved(residual: np.ndarray) -> np.ndarray:
        weights = []
        with one_blas_thread():
            for directions, images in reversed(earlier):
                weights.append(directions @ residual)
                residual = residual - weights[-1] @ images
            x = precondition(residual)
            for directions, images in earlier:
                x = x + (weights.pop() - images @ x) @ directions
        return x

    return improved if earlier else precondition


def block_inverse(
    bounds: np.ndarray, blocks: np.ndarray, added: np.ndarray
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Of a block diagonal matrix with `added` on its diagonal, and its pivots.

    The `blocks` are column-major and end to end, and only their lower triangles count. A pivot that
    is not positive is left out, with its row and column.
    """
    sizes, entries, pivots = np.diff(bounds), np.empty(len(blocks)), np.empty(len(added))
    starts, columns = starts_of(sizes**2), np.empty(len(blocks), np.int64)
    for size in np.unique(sizes).tolist():
        at = starts[:-1][sizes == size, None, None] + np.arange(size**2).reshape(size, size)
        own, every = bounds[:-1][sizes == size, None] + np.arange(size), np.arange(size)
        matrices = np.triu(blocks[at]) + np.triu(blocks[at], 1).swapaxes(1, 2)
        matrices[:, every, every] += added[own]
        # Gauss-Jordan sweeps, after all of which a symmetric matrix is minus its inverse.
        for j in range(size):
            column = matrices[:, j].copy()
            pivots[own[:, j]] = pivot = column[:, j]
            inverse = 1 / np.where(pivot > 0, pivot, np.inf)
            row = column * inverse[:, None]
            matrices -= column[:, :, None] * row[:, None]
            matrices[:, j], matrices[:, :, j], matrices[:, j, j] = row, row, -inverse
        entries[at], columns[at] = -matrices, own[:, None]
    arrays = entries, columns, starts_of(sizes.repeat(sizes))
    return scipy.sparse.csr_array(arrays, (len(added), len(added))), pivots
