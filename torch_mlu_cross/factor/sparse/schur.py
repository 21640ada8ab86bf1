"""The Schur complement S = U - W V^-1 W' that is left of J'J when its points are eliminated.

V is block diagonal, with a block for each point. One pass over the tracks, `schur_blocks`, factorises
those, and forms the diagonal blocks of S for any *clusters* of its columns: all of S, if they are one
cluster. Another, `schur_products`, multiplies by S without forming it. Neither stores W.

The tracks are cut into chunks, whose number does not depend on that of the threads. Each chunk sums
into memory of its own, and the chunks are added in order. So the bits are the same on any number.
"""

import numpy as np

from . import dense, threads
from .block_rows import starts_of
from .emitter import LANES
from .schur_blocks import PANEL_COLUMNS, Forming, form
from .schur_products import Multiplying, multiply
from .threads import Threaded, contiguous
from .tracks import Tracks
from .triangle import Damping

_MOST_CHUNKS = 16
# As long as so many flops: a pass over a pair, and clearing and adding an entry of a chunk's sums.
PAIR_WORK, _ENTRY_WORK = 1000, 200
# Python hears a signal only between two calls. This much work takes about a tenth of a second.
_WORK_OF_A_CALL = 4 * 10**9


class Plan:
    """For clusters that are the reduced scalar columns between two `bounds`."""

    def __init__(self, tracks: Tracks, bounds: np.ndarray) -> None:
        self.tracks, self.bounds, layout = tracks, bounds, tracks.layout
        sizes = np.diff(bounds)
        self.block_starts = starts_of(sizes**2)
        # For each column its cluster's end and size, and where the entry (0, 0) of S would be.
        origins = self.block_starts[:-1] - bounds[:-1] * (sizes + 1)
        self.clusters = np.stack([bounds[1:], sizes, origins], 1).repeat(sizes, 0)
        self.identity = np.arange(layout.size, dtype=np.int32)
        self.tallest = int(layout.spans.max(initial=0)) + dense.PADDING
        self.longest = int(np.diff(layout.track_starts).max(initial=0))
        passes = PAIR_WORK * np.diff(layout.track_starts)
        products = 6 * layout.spans * np.minimum(layout.spans, sizes.max(initial=0))
        self.forming = _Chunks(tracks, 3 * passes + products, self.block_starts[-1])
        self.multiplying = _Chunks(tracks, passes, layout.size)


class _Chunks:
    def __init__(self, tracks: Tracks, work: np.ndarray, entries: int) -> None:
        self.work = float(work.sum())
        most = min(self.work / threads.WORK_FOR_A_THREAD, self.work / (_ENTRY_WORK * entries + 1))
        self.count = min(2 ** int(np.log2(max(most, 1))), _MOST_CHUNKS)
        self._calls = 1 + int(self.work // _WORK_OF_A_CALL)
        bounds = tracks.chunks(work, self.count * self._calls)
        ranges = np.stack([bounds[:-1], bounds[1:]], 1).reshape(self.count, self._calls, 2)
        self.ranges = np.ascontiguousarray(ranges.swapaxes(0, 1))

    def run(self, kernel: Threaded, job: Forming | Multiplying) -> None:
        count = min(self.count, threads.count_for(self.work))
        for ranges in self.ranges:
            kernel(job._replace(ranges=ranges), self.count, count)


class Complement:
    """Of one graph's damped J'J. The damping is as in `Damping`, for each of J's columns.

    Attributes:
        diagonal, gradient: of the undamped J'J, and J'r, for all the columns.
        weak: the further damping of points whose rays have a squared parallax below `weak_parallax`:
            that times the trace of their block.
        pivots: as in `Triangle`, for the points' columns. The others have 1.
        added: the damping of the reduced columns, which `blocks` and `times` leave out.
        blocks: each cluster's, column-major and end to end. Only the lower triangles count.
        reduced_gradient: what is left of J'r when the points are eliminated.
    """

    def __init__(
        self,
        plan: Plan,
        values: np.ndarray,
        residuals: np.ndarray,
        relative: np.ndarray,
        absolute: np.ndarray,
        weak_parallax: float,
    ) -> None:
        self.plan, self._values, tracks = plan, contiguous(values), plan.tracks
        columns, size, chunks = len(relative), tracks.layout.size, plan.forming
        assert len(residuals) == tracks.pattern.row_starts[-1]
        assert len(absolute) == columns == tracks.pattern.column_starts[-1]
        self.diagonal, self.gradient, self.weak = np.zeros((3, columns))
        self.pivots, self._inverses = np.ones(columns), np.empty((len(tracks), 6))
        blocks = np.zeros((chunks.count, plan.block_starts[-1]))
        # The pad keeps two threads off one cache line.
        vectors = np.zeros((chunks.count, 3 * size + LANES))
        job = Forming(
            tracks.table.address,
            chunks.ranges,
            self._values,
            contiguous(residuals),
            contiguous(relative),
            contiguous(absolute),
            np.array([weak_parallax]),
            self.weak,
            self.diagonal,
            self.gradient,
            self.pivots,
            self._inverses,
            plan.clusters,
            plan.identity,
            blocks.shape[1],
            blocks,
            vectors,
            plan.tallest,
            np.zeros((chunks.count, PANEL_COLUMNS, plan.tallest)),
            np.empty((chunks.count, 2, plan.tallest), np.int32),
        )
        chunks.run(form, job)
        self.blocks, sums = _total(blocks), _total(vectors)[: 3 * size].reshape(3, size)
        at = tracks.scalars
        self.diagonal[at], self.gradient[at], self.reduced_gradient = sums
        self.added = Damping(relative[at], absolute[at]).of(sums[0])

    def times(self, x: np.ndarray) -> np.ndarray:
        """S x."""
        return self._multiply(x)

    def reduced(self, right: np.ndarray) -> np.ndarray:
        """The right side for S, given that for all the columns."""
        scalars = self.plan.tracks.scalars
        return right[scalars] - self._multiply(np.zeros(len(scalars)), right)

    def completed(self, x: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The solution for all the columns, given S's. Those that are not free get zero."""
        tracks, solution = self.plan.tracks, np.zeros(len(right))
        self._multiply(x, right, solution)
        solution[tracks.scalars] = x
        return solution

    def _multiply(
        self, x: np.ndarray, right: np.ndarray | None = None, solution: np.ndarray | None = None
    ) -> np.ndarray:
        """S x + W V^-1 right. Given a `solution`, it writes the points' columns of that instead."""
        plan, chunks = self.plan, self.plan.multiplying
        assert len(x) == plan.tracks.layout.size
        products, room = np.zeros((chunks.count, len(x) + LANES)), 2 * plan.longest + LANES
        job = Multiplying(
            plan.tracks.table.address,
            chunks.ranges,
            self._values,
            self._inverses,
            contiguous(x),
            right is not None,
            contiguous(x if right is None else right),
            solution is None,
            products if solution is None else solution,
            products,
            room,
            np.empty((chunks.count, room)),
        )
        chunks.run(multiply, job)
        return _total(products)[: len(x)]


def _total(shares: np.ndarray) -> np.ndarray:
    total = shares[0].copy() if len(shares) > 1 else shares[0]
    for share in shares[1:]:
        total += share
    return total
