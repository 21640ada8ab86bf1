"""Places points where their rays come closest to meeting."""

import numpy as np

# A direction in which the rays hold a point with less than this share of their weight is left open.
_OPEN = 1e-12
# Rays that do not meet put their point this many times as far off as their origins are apart.
_FAR = 1e3


def intersections(
    bounds: np.ndarray,
    origins: np.ndarray,
    directions: np.ndarray,
    weights: np.ndarray,
    lengths: np.ndarray,
    firmness: np.ndarray,
) -> list[np.ndarray]:
    """Two candidates for each range of rays between two `bounds`: where they meet, and far along them.

    The arrays are as in `Rays`, but in the world. A candidate is (ranges, graphs, 3), or NaN.
    """
    starts, counts = bounds[:-1], np.diff(bounds)

    def mean(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weights = weights.reshape(weights.shape + (1,) * (x.ndim - 2))
        return np.add.reduceat(weights * x, starts) / np.add.reduceat(weights, starts)

    centre = mean(origins, weights)
    origins = origins - centre.repeat(counts, 0)
    along = directions[..., None] * directions[..., None, :]
    holds = np.eye(3) - (1 - firmness[..., None, None]) * along
    pulls = np.einsum("ngij,ngj->ngi", holds, origins + lengths[..., None] * directions)
    ahead, spread = mean(directions, weights), np.sqrt(mean(squares(origins), weights))
    # The second pass weighs angles in place of distances, which matters beside a near camera.
    scaled = weights
    for _ in range(2):
        meeting = _solve(mean(holds, scaled), mean(pulls, scaled))
        scaled = weights / squares(meeting.repeat(counts, 0) - origins)
    # One ray leaves the distance open, and it may as well be that of the other points.
    reach = np.sqrt(squares(meeting[np.isfinite(meeting).all(-1)]))
    usual = np.median(reach) if len(reach) else 1.0
    return [centre + meeting, centre + ahead * np.maximum(_FAR * spread, usual)[..., None]]


def squares(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("...i,...i->...", vectors, vectors))


def _solve(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """By Cramer's rule, for symmetric matrices whose largest eigenvalues are about 1."""
    cofactors = np.cross(matrices[..., [1, 2, 0], :], matrices[..., [2, 0, 1], :])
    determinant = (cofactors[..., 0, :] * matrices[..., 0, :]).sum(-1, keepdims=True)
    scale = np.where(determinant > _OPEN, determinant, np.nan)
    return np.asarray(np.einsum("...ij,...j->...i", cofactors, right) / scale)
