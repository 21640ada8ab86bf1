"""What is left of a scene without its points, and the work of each way to solve for that."""

import functools

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from ..problem.problem import Problem
from ..problem.structure import Structure
from ..sparse import schur
from ..sparse.tracks import Tracks

# The work of a factorisation for each observation, in passes over it: the dense one, and the sparse
# one, whose fronts fetch each point's panel from memory again.
_DENSE_PASSES, _SPARSE_PASSES = 3, 20


class Reduction:
    """The reduced columns are in *clusters*: those that one row brings in, as a pose with its lens.

    Work is counted in products with the Schur complement.

    Attributes:
        has_all_points: whether every point is eliminated.
        labels: the part of each reduced scalar column.
    """

    def __init__(self, structure: Structure, points: np.ndarray) -> None:
        pattern, (rows, columns) = structure.pattern, structure.pattern.blocks
        count, points = points.sum(), points & (pattern.widths == 3)
        # Points that a factor joins to each other cannot be eliminated one by one.
        for own in structure.batch_columns:
            if sum(points[argument].any() for argument in own.T) > 1:
                points[own[points[own].sum(1) > 1]] = False
        self.has_all_points = points.sum() == count
        first_row = np.full(len(points), len(pattern.heights))
        first_row[columns[::-1]] = rows[::-1]
        reduced = np.flatnonzero(~points & ~structure.fixed)
        self._reduced = reduced = reduced[np.argsort(first_row[reduced], kind="stable")]
        self._cluster_of = np.unique(first_row[reduced], return_inverse=True)[1]
        self._sizes = np.bincount(self._cluster_of, pattern.widths[reduced]).astype(np.int64)
        self.tracks = Tracks(pattern, _like_together(structure, points), reduced)
        self.size = len(self.tracks.scalars)
        self.labels = structure.parts.columns.labels[self.tracks.scalars]
        self._pass = schur.PAIR_WORK * max(int(self.tracks.layout.track_starts[-1]), 1)
        self._products = 3 * float(np.square(self.tracks.layout.spans, dtype=float).sum())

    @classmethod
    def of(cls, problem: Problem) -> "Reduction":
        structure, points = problem.structure, problem.points
        return structure.derived(("reduction",), points.tobytes(), lambda: cls(structure, points))

    @functools.cached_property
    def whole(self) -> schur.Plan:
        """To form all of the complement."""
        return schur.Plan(self.tracks, np.array([0, self.size]))

    @functools.cached_property
    def by_clusters(self) -> schur.Plan:
        """To form its diagonal blocks."""
        return schur.Plan(self.tracks, np.append(0, np.cumsum(self._sizes)))

    @property
    def dense_work(self) -> float:
        return _DENSE_PASSES + (self._products + self.size**3 / 3) / self._pass

    @property
    def least_sparse_work(self) -> float:
        """That for the points alone, which takes no ordering to find."""
        return _SPARSE_PASSES + self._products / self._pass

    @property
    def sparse_work(self) -> float:
        return self.least_sparse_work + float(self._sizes @ self._heights**2) / self._pass

    @property
    def sparse_entries(self) -> float:
        """Of the sparse factor."""
        return float(3 * self.tracks.layout.spans.sum() + self._sizes @ self._heights)

    @functools.cached_property
    def _heights(self) -> np.ndarray:
        """For each cluster, the rows that its columns have in the factor, by a quick ordering.

        That is the envelope under reverse Cuthill-McKee, with the clusters that are linked to most
        others, such as a shared lens, last. The real ordering may be a few times better.
        """
        pattern, count = self.tracks.pattern, len(self._sizes)
        cluster_of = np.full(len(pattern.widths), -1, np.int32)
        cluster_of[self._reduced] = self._cluster_of
        rows, columns = pattern.blocks
        clusters = cluster_of[columns]
        ends = self.tracks.of_row[rows[clusters >= 0]].astype(np.int32), clusters[clusters >= 0]
        shape = len(self.tracks), count
        seen = scipy.sparse.csr_array((np.ones(len(ends[0]), np.float32), ends), shape)
        links = scipy.sparse.csr_array(seen.T @ seen + scipy.sparse.eye_array(count))
        is_hub = np.diff(links.indptr) > count / 2
        heights, rest = np.full(count, float(self._sizes[is_hub].sum())), np.flatnonzero(~is_hub)
        heights[is_hub] = np.cumsum(self._sizes[is_hub])
        if len(rest):
            order = rest[scipy.sparse.csgraph.reverse_cuthill_mckee(links[rest][:, rest], True)]
            links, sizes = links[order][:, order], self._sizes[order]
            # A row is in every column from its first link to its own.
            entering = np.minimum.reduceat(links.indices, links.indptr[:-1])
            heights[order] += np.cumsum(np.bincount(entering, sizes, len(sizes)) - sizes) + sizes
        return heights


def _like_together(structure: Structure, points: np.ndarray) -> np.ndarray:
    """The points in their order, but each behind the first that the same cameras see.

    A sum of random numbers tells which those are. Were it mistaken, that would only cost time.
    """
    marks = np.random.default_rng(0).integers(2**30, size=len(points)) * ~points
    sums, chosen = np.zeros(len(points)), np.flatnonzero(points)
    for own in structure.batch_columns:
        of_factor = sum(marks[argument] for argument in own.T)
        for argument in (x for x in own.T if points[x].any()):
            sums += np.bincount(argument, of_factor, len(points))
    _, firsts, kinds = np.unique(sums[chosen], return_index=True, return_inverse=True)
    return chosen[np.argsort(firsts[kinds] * len(chosen) + np.arange(len(chosen)))]
