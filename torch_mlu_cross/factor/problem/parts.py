"""The connected parts of a graph. Each is a problem by itself, and the solver steers it alone."""

from typing import NamedTuple

import numpy as np


class Segments(NamedTuple):
    """Reduces (graphs, items) arrays to (graphs, parts), by the part that each item is in."""

    labels: np.ndarray
    parts: int

    def sum(self, x: np.ndarray) -> np.ndarray:
        if self.parts == 1:
            return x.sum(1, keepdims=True)
        sums = np.bincount(self._flat(len(x)), x.ravel(), len(x) * self.parts)
        return sums.reshape(len(x), self.parts)

    def dot(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("gi,gi->g", a, b)[:, None] if self.parts == 1 else self.sum(a * b)

    def max(self, x: np.ndarray, initial: float) -> np.ndarray:
        if self.parts == 1:
            return x.max(1, keepdims=True, initial=initial)
        largest = np.full(len(x) * self.parts, initial, float)
        np.maximum.at(largest, self._flat(len(x)), x.ravel())
        return largest.reshape(len(x), self.parts)

    def geometric_mean(self, x: np.ndarray) -> np.ndarray:
        """Of the positive entries, or 1 where there are none."""
        logs = np.log(x, where=x > 0, out=np.zeros(x.shape))
        return np.exp(self.sum(logs) / np.maximum(self.sum(x > 0), 1))

    def any(self, x: np.ndarray) -> np.ndarray:
        return self.sum(x) > 0

    def spread(self, y: np.ndarray) -> np.ndarray:
        """Each item's entry of a (graphs, parts) array, in a shape that broadcasts to the items."""
        return y if self.parts == 1 else y[:, self.labels]

    def _flat(self, graphs: int) -> np.ndarray:
        return (self.labels + self.parts * np.arange(graphs)[:, None]).ravel()


class Parts(NamedTuple):
    """The part of each scalar column, scalar row and factor."""

    columns: Segments
    rows: Segments
    factors: Segments

    @property
    def number(self) -> int:
        return self.columns.parts
