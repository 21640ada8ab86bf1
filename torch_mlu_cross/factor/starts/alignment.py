"""Places each rigid piece of a graph in the world: the orthogonal Procrustes problem."""

import numpy as np

from .links import WORLD, Layout, Linkage, nearest_rotations, sum_by

# A rotation that the links leave open, as about a straight road, is settled by this share of a pull
# towards no turn at all.
_INERTIA = 1e-9


def aligned(linkage: Linkage, layout: Layout) -> Layout:
    """Each piece turned and shifted as a whole, to fit its links to the world best."""
    links, dim = linkage.links.select(linkage.links.first == WORLD), linkage.space.dim
    piece, count = linkage.pieces[links.second], linkage.pieces.max() + 1
    # A landmark has no rotation, and its links need none.
    rotations = layout.rotations[:, np.minimum(links.second, linkage.poses - 1)]
    now = layout.positions[:, links.second] + (rotations @ links.b[..., None])[..., 0]

    tie = links.tie[..., None]
    total = sum_by(piece, count, tie).clip(min=1e-300)
    centre, target = (sum_by(piece, count, tie * x) / total for x in (now, links.a))
    outer = (tie * (links.a - target[:, piece]))[..., None] * (now - centre[:, piece])[..., None, :]
    turns = links.twist[..., None, None] * links.turn @ rotations.swapaxes(2, 3)
    correlation = sum_by(piece, count, outer + turns)
    size = np.abs(correlation).max((2, 3), keepdims=True).clip(min=1e-200)
    turn = nearest_rotations(correlation / size + _INERTIA * np.eye(dim))[:, linkage.pieces]

    offsets = (layout.positions - centre[:, linkage.pieces])[..., None]
    positions = (turn @ offsets)[..., 0] + target[:, linkage.pieces]
    return Layout(turn[:, : linkage.poses] @ layout.rotations, positions)
