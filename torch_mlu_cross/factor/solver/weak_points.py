"""Keeps a point whose rays are nearly parallel, or that has only one, from sliding along them."""

import numpy as np

from ..problem.problem import Evaluation, Problem
from ..sparse import products

# A point is weakly seen if the square of its parallax, in radians, is below about this.
WEAK_PARALLAX = 1e-7


def damping(problem: Problem, evaluation: Evaluation) -> np.ndarray:
    """(graphs, columns): what to add to the diagonal. It is zero but for the weak points."""
    if not problem.has_points:
        return np.zeros(problem.held.shape)
    assert evaluation.jacobian is not None
    pattern, points = problem.structure.pattern, problem.points
    determinant, trace = products.point_curvature(pattern, evaluation.jacobian, points)
    # Across the rays a point's curvatures are about trace / (dim - 1) each, and along them that
    # times the parallax squared. The determinant is their product.
    across = np.where(pattern.widths == 2, trace**2, trace**3 / 8)
    is_weak = points & (determinant < WEAK_PARALLAX * across)
    return np.repeat(is_weak * WEAK_PARALLAX * trace, pattern.widths, 1)
