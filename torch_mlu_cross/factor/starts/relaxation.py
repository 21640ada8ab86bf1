"""A start from rotations and translations together, for when headings alone mislead.

Around a loop with noisy headings, the rotations may fit best with a turn too many or too few. Only
the translations can tell, and no descent in the plane or in space can unwind that. So the graph is
given more dimensions: each rotation becomes a (rows, dim) matrix with orthonormal columns, and each
position has as many rows. The links' cost is still quadratic, and a wrong turn can slip off sideways.
This is the relaxation of SE-Sync (Rosen and others, 2019).

It is minimised by turns: over free matrices X with a pull `|X - Y|^2`, which is one sparse solve
with a constant matrix, and then over the orthonormal Y.
"""

import numpy as np

from ..sparse import cholesky, ordering, products, tree
from ..sparse.analysis import Analysis
from ..sparse.block_rows import Pattern
from ..sparse.triangle import Damping
from .alignment import aligned
from .chordal import nearest_rotations
from .links import Layout, Linkage, Links, sum_by

_EXTRA_ROWS = 2
# The pull, in units of the cost for each pose. A weak one lets whole loops turn in one round, and a
# strong one has the true minimum.
_PULLS, _ROUNDS = (0.01, 0.1, 1.0, 10.0), 15
# Keeps a piece that has no link to the world from being singular.
_DAMPING, _TINY = 1e-12, 1e-30


def relaxed(linkage: Linkage, layout: Layout, cost: np.ndarray) -> Layout:
    """`cost` is (graphs,), for each pose of a solved `layout`: the scale of what stays unmet."""
    system, dim = _System(linkage, layout), linkage.space.dim
    random = np.random.default_rng(0)
    frames = _orthonormal(
        random.standard_normal((*layout.rotations.shape[:2], dim + _EXTRA_ROWS, dim))
    )
    for pull in _PULLS:
        system.factorize(2 * pull * cost + _TINY)
        last = frames
        for done in range(_ROUNDS):
            # Nesterov's momentum.
            matrices = system.solve(frames + done / (done + 3) * (frames - last))
            last, frames = frames, _orthonormal(matrices)
    return aligned(linkage, _flattened(linkage, frames, system.positions()))


class _System:
    """The links' least squares for one row of all matrices and positions. All rows share its matrix."""

    def __init__(self, linkage: Linkage, layout: Layout) -> None:
        links, dim, poses = linkage.links, linkage.space.dim, linkage.poses
        self._poses, self._dim, graphs = poses, dim, len(links.tau)
        # A pose's unknowns are a row of its matrix and of its position. The world is one more pose.
        widths = np.append(np.where(np.arange(len(linkage.pieces)) < poses, dim + 1, 1), dim + 1)
        sorts = [links.select(links.second < poses), links.select(links.second >= poses)]
        ends = [np.stack([own.first % len(widths), own.second], 1) for own in sorts]
        pattern = Pattern.of_rows(ends, [dim + 1, 1], widths)
        self._values = np.concatenate([_pose_blocks(sorts[0]), _landmark_blocks(sorts[1])], 1)

        problem = linkage.problem
        whole = np.append(
            problem.structure.order(problem.points), np.flatnonzero(problem.structure.fixed)
        )
        order = tree.ranks(linkage.columns, len(whole))[whole]
        self._analysis = Analysis(pattern, ordering.adjacency(pattern), order[order >= 0])
        starts = pattern.column_starts
        self._positions = starts[1:-1] - 1

        # The world's matrix is the identity on top of zeros. Positions count from one of the graph's.
        self._centre = layout.positions[:, :1]
        world = np.zeros((dim + _EXTRA_ROWS, graphs, starts[-1]))
        world[:dim, :, -dim - 1 : -1] = np.eye(dim)[:, None]
        world[:dim, :, -1] = -self._centre[:, 0].T
        errors = (products.times(pattern, self._values, row) for row in world)
        self._right = -np.stack(
            [products.transposed_times(pattern, self._values, x) for x in errors]
        )

    def factorize(self, pull: np.ndarray) -> None:
        self._pull, absolute = pull[:, None], np.zeros(self._right[0].shape)
        self._matrices_in(absolute)[:] = self._pull
        damping = Damping(np.full((1, 1), _DAMPING), absolute)
        self._triangle = cholesky.factorize(self._analysis, self._values, damping)

    def solve(self, frames: np.ndarray) -> np.ndarray:
        """The matrices that fit best with a pull towards `frames`."""
        right = self._right.copy()
        for own, column in zip(self._matrices_in(right), frames.transpose(3, 2, 0, 1), strict=True):
            own += self._pull * column
        self._solved = self._triangle.solve(right)
        return self._matrices_in(self._solved).transpose(2, 3, 1, 0)

    def positions(self) -> np.ndarray:
        """Those that go with the last matrices."""
        return self._solved[..., self._positions].transpose(1, 2, 0)

    def _matrices_in(self, unknowns: np.ndarray) -> np.ndarray:
        """A (dim, ..., poses) view."""
        own = unknowns[..., : self._poses * (self._dim + 1)]
        return np.moveaxis(own.reshape(*own.shape[:-1], self._poses, -1), -1, 0)[:-1]


def _pose_blocks(links: Links) -> np.ndarray:
    """For the rows r of the two matrices: `r2 - Rz' r1`, and then `t2 + b . r2 - t1 - a . r1`."""
    dim = links.a.shape[-1]
    blocks = np.zeros((*links.tau.shape, 2, dim + 1, dim + 1))
    blocks[:, :, 0, :dim, :dim], blocks[:, :, 1, :dim, :dim] = (
        -links.turn.swapaxes(2, 3),
        np.eye(dim),
    )
    blocks[:, :, 0, dim, :dim], blocks[:, :, 1, dim, :dim] = -links.a, links.b
    blocks[:, :, :, dim, dim] = -1, 1
    blocks[:, :, :, :dim] *= np.sqrt(links.kappa)[..., None, None, None]
    blocks[:, :, :, dim] *= np.sqrt(links.tau)[..., None, None]
    return blocks.reshape(len(blocks), -1)


def _landmark_blocks(links: Links) -> np.ndarray:
    one = np.ones((*links.tau.shape, 1))
    blocks = np.concatenate([-links.a, -one, one], -1) * np.sqrt(links.tau)[..., None]
    return blocks.reshape(len(blocks), -1)


def _orthonormal(matrices: np.ndarray) -> np.ndarray:
    """The nearest matrices with orthonormal columns: `X (X'X)^(-1/2)`."""
    if matrices.shape[-1] == 2:
        # For M = X'X and s^2 = det M, that root is adj(M + s I) / (s sqrt(trace M + 2 s)).
        x, y = columns = np.ascontiguousarray(matrices.transpose(3, 2, 0, 1))
        xx, xy, yy = (np.einsum("rgn,rgn->gn", *pair) for pair in ((x, x), (x, y), (y, y)))
        s = np.sqrt(np.maximum(xx * yy - xy * xy, 1e-14 * (xx + yy) ** 2 + 1e-200))
        root = np.array([[yy + s, -xy], [-xy, xx + s]]) / (s * np.sqrt(xx + yy + 2 * s))
        found = np.einsum("ijgn,jrgn->irgn", root, columns)
        return (found if np.isfinite(root).all() else np.nan_to_num(found)).transpose(2, 3, 1, 0)
    squares, axes = np.linalg.eigh(np.nan_to_num(matrices.swapaxes(2, 3) @ matrices))
    lengths = np.sqrt(np.maximum(squares, 1e-14 * squares[..., -1:] + 1e-300))
    return matrices @ (axes / lengths[..., None, :]) @ axes.swapaxes(2, 3)


def _flattened(linkage: Linkage, frames: np.ndarray, positions: np.ndarray) -> Layout:
    """Each piece in the `dim` directions that hold most of it, mirrored if most of its frames are."""
    pieces, count, dim = linkage.pieces, linkage.pieces.max() + 1, linkage.space.dim
    of_pose = pieces[: linkage.poses]
    axes = np.linalg.eigh(sum_by(of_pose, count, frames @ frames.swapaxes(2, 3)))[1][..., -dim:]
    handedness = sum_by(of_pose, count, np.linalg.det(axes[:, of_pose].swapaxes(2, 3) @ frames))
    axes[..., 0] *= np.where(handedness < 0, -1.0, 1.0)[..., None]
    down = axes[:, pieces].swapaxes(2, 3)
    rotations = nearest_rotations(down[:, : linkage.poses] @ frames)
    return Layout(rotations, (down @ np.nan_to_num(positions)[..., None])[..., 0])
