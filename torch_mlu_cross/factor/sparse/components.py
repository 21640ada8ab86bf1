"""The connected pieces of a graph, numbered in the order of their first nodes."""

import numpy as np
import scipy.sparse

from .compiled import kernel, pointer


def of_links(count: int, first: np.ndarray, second: np.ndarray) -> tuple[int, np.ndarray]:
    """How many pieces `count` nodes with these links are in, and the piece of each node."""
    labels = np.arange(count, dtype=np.int64)
    return _label(np.array([first, second], np.int64), labels), labels


def of_matrix(links: scipy.sparse.csr_array) -> tuple[int, np.ndarray]:
    """The same for a square matrix whose stored entries are the links."""
    count = links.shape[0]
    return of_links(count, np.arange(count).repeat(np.diff(links.indptr)), links.indices)


@kernel
def _label(links: np.ndarray, labels: np.ndarray) -> int:
    """Union-find. SciPy's search takes many times as long just to check and convert its input."""
    parent, first, second = pointer(labels, 0), pointer(links, 0), pointer(links, links.shape[1])
    for link in range(links.shape[1]):
        # Rem's algorithm: climb on the side with the higher parent, and hang it under the other.
        low, high = first[link], second[link]
        while parent[low] != parent[high]:
            if parent[low] > parent[high]:
                low, high = high, low
            above, parent[high] = parent[high], parent[low]
            high = above
    count = 0
    for node in range(len(labels)):
        # A parent comes before its children, so it has its label already.
        if parent[node] == node:
            parent[node], count = count, count + 1
        else:
            parent[node] = parent[parent[node]]
    return count
