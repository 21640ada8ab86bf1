"""A few spheres that contain the surface of a link."""

import numpy as np

# Spheres are placed by about so many of the triangles, and then sized to hold all.
_TRIANGLES_TO_PLACE_BY = 1500
_LLOYD_STEPS, _BALL_STEPS = 12, 120
# Fewer spheres are taken if on average they stand out at most this many times as far as the best.
_AS_GOOD = 1.25


def covering(triangles: np.ndarray, most: int) -> np.ndarray:
    """(n, 4) centres and radii, for (triangles, 3, 3) corners. Each triangle lies in one sphere.

    The triangles should be small beside the link, as a sphere has to hold its own ones whole.
    """
    from scipy.spatial import ConvexHull

    few = triangles[:: -(-len(triangles) // _TRIANGLES_TO_PLACE_BY)]
    # Joggled, so that a flat plate has a hull too.
    hull = ConvexHull(few.reshape(-1, 3), qhull_options="QJ")
    faces, (a, b, c) = hull.equations, hull.points[hull.simplices].swapaxes(0, 1)
    areas = np.linalg.norm(np.cross(b - a, c - a), axis=1)
    tried = []
    for count in range(1, most + 1):
        means = _means(few.mean(1), count)
        groups = _nearest(few.mean(1), means)
        used = np.unique(groups)
        balls = np.array([_ball(few[groups == k].reshape(-1, 3)) for k in used])
        # How far the spheres stand out past each face of the hull.
        outside = (balls[:, 3:] + balls[:, :3] @ faces[:, :3].T + faces[:, 3]).max(0)
        tried.append((np.average(outside, weights=areas), balls))
    best = min(outside for outside, _ in tried)
    balls = next(balls for outside, balls in tried if outside <= best + (_AS_GOOD - 1) * abs(best))
    # Each triangle goes to the sphere that has to grow least to hold it.
    reaches = np.stack([np.linalg.norm(triangles - ball[:3], axis=2).max(1) for ball in balls])
    owner = (reaches - balls[:, 3:]).argmin(0)
    return np.array([[*balls[k, :3], reaches[k, owner == k].max()] for k in np.unique(owner)])


def _means(points: np.ndarray, count: int) -> np.ndarray:
    """Lloyd's k-means, from even steps along the points' longest axis."""
    middle = points.mean(0)
    axis = np.linalg.svd(points - middle, full_matrices=False)[2][0]
    along = (points - middle) @ axis
    means = middle + np.linspace(along.min(), along.max(), 2 * count + 1)[1::2, None] * axis
    for _ in range(_LLOYD_STEPS):
        groups = _nearest(points, means)
        means = np.array([points[groups == k].mean(0) for k in np.unique(groups)])
    return means


def _nearest(points: np.ndarray, means: np.ndarray) -> np.ndarray:
    return (np.square(means).sum(1) - 2 * points @ means.T).argmin(1)


def _ball(points: np.ndarray) -> list[float]:
    """Nearly the smallest one, by Badoiu and Clarkson's ever shorter steps to the farthest point."""
    origin = 0.5 * (points.min(0) + points.max(0))
    points, centre = points - origin, np.zeros(3)
    squares = np.square(points).sum(1)
    for step in range(_BALL_STEPS):
        centre += (points[(squares - points @ (2 * centre)).argmax()] - centre) / (step + 8)
    return [*(origin + centre), np.linalg.norm(points - centre, axis=1).max()]
