"""Places each rigid piece of a graph in the world: the orthogonal Procrustes problem."""

import numpy as np

from .chordal import nearest_rotations
from .links import WORLD, Layout, Linkage, Links, sum_by

# A rotation that the links leave open, as about a straight road, is settled by this share of a pull
# towards no turn at all.
_PRIOR = 1e-9
# One false fix would drag a piece away, so links are weighted again by Cauchy's loss, at so many
# times the median distance. A fix that is 5,000 km off is forgotten within these rounds.
_ROUNDS, _FAR = 8, 3


def aligned(linkage: Linkage, layout: Layout) -> Layout:
    """Each piece turned and shifted as a whole, to fit most of its links to the world best."""
    links = linkage.links.select(linkage.links.first == WORLD)
    if not len(links.second):
        return layout
    piece, count = linkage.pieces[links.second], linkage.pieces.max() + 1
    # A landmark has no rotation, and its links need none.
    rotations = layout.rotations[:, np.minimum(links.second, linkage.poses - 1)]
    now = layout.positions[:, links.second] + (rotations @ links.b[..., None])[..., 0]
    turns = sum_by(
        piece, count, links.kappa[..., None, None] * links.turn @ rotations.swapaxes(2, 3)
    )

    tau = links.tau
    for _ in range(_ROUNDS):
        turn, centre, target = _procrustes(links._replace(tau=tau), now, piece, turns)
        moved = (turn[:, piece] @ (now - centre[:, piece])[..., None])[..., 0] + target[:, piece]
        distances = np.linalg.norm(moved - links.a, axis=-1)
        usual = np.ma.median(np.ma.masked_where(links.tau == 0, distances), 1).filled(0)[:, None]
        tau = links.tau / (1 + np.nan_to_num(distances / (_FAR * usual), posinf=1e8) ** 2)

    turn, offsets = turn[:, linkage.pieces], layout.positions - centre[:, linkage.pieces]
    positions = (turn @ offsets[..., None])[..., 0] + target[:, linkage.pieces]
    return Layout(turn[:, : linkage.poses] @ layout.rotations, positions)


def _procrustes(
    links: Links, now: np.ndarray, piece: np.ndarray, turns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each piece's rotation, the point that it turns about, and where that point goes.

    `now` is where the links' ends are, and `turns` each piece's sum of what links say of its rotation.
    """
    tau, count = links.tau[..., None], turns.shape[1]
    total = sum_by(piece, count, tau).clip(min=1e-300)
    centre, target = (sum_by(piece, count, tau * x) / total for x in (now, links.a))
    outer = (tau * (links.a - target[:, piece]))[..., None] * (now - centre[:, piece])[..., None, :]
    correlation = sum_by(piece, count, outer) + turns
    size = np.abs(correlation).max((2, 3), keepdims=True).clip(min=1e-200)
    return nearest_rotations(correlation / size + _PRIOR * np.eye(now.shape[-1])), centre, target
