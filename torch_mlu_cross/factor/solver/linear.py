"""The linear problem at a point: its factorisation, its step, and how exact either can be."""

from typing import NamedTuple

import numpy as np
import torch

from ..elimination import cholesky, products, qr
from ..elimination.triangle import Triangle, damping_of
from ..problem import Point, Problem
from . import constraints
from .constraints import dot

_EPSILON = np.finfo(np.float64).eps
# A pivot below this share of its diagonal entry is rounding error.
_LOST_PIVOT = {"cholesky": 4 * _EPSILON, "qr": (30 * _EPSILON) ** 2}
_TRUSTED_PIVOT = 1e-13
# A scene's point is weakly seen if the square of its parallax, in radians, is below about this.
_WEAK_PARALLAX = 1e-7


class Factorization(NamedTuple):
    """
    Attributes:
        least: the damping below which elimination broke down: zero unless J is singular.
        curvature: the diagonal of the cost's own J'J.
        added: what was added to the diagonal, in all.
        row_scale: by what the rows were multiplied, if some are constraints.
        solution: the step itself, where QR has given it.
    """

    triangle: Triangle
    least: np.ndarray
    curvature: np.ndarray
    added: np.ndarray
    row_scale: np.ndarray | None
    solution: np.ndarray | None

    @property
    def is_unsure(self) -> np.ndarray:
        """The graphs in which some direction has too few digits left to judge convergence by."""
        limit = _TRUSTED_PIVOT ** (1 if self.solution is None else 2)
        return (self.least > 0) | (self.triangle.weakest < limit)


class Step(NamedTuple):
    """
    Attributes:
        size: half its squared length by the cost's curvature, which is the gain without constraints.
        predicted: by how much it would lower `merit` if the residuals were linear.
        gradient: of the cost, or of the Lagrangian.
        multipliers, penalties: an entry for each row, zero unless it is a constraint.
    """

    change: np.ndarray
    size: np.ndarray
    predicted: np.ndarray
    gradient: np.ndarray
    multipliers: np.ndarray | None = None
    penalties: np.ndarray | None = None

    def merit(self, point: Point) -> np.ndarray:
        """The cost, with a price on violated constraints under which this step leads downhill."""
        if self.penalties is None:
            return point.cost
        return point.cost + dot(self.penalties, np.abs(point.residuals))


def factorize(
    problem: Problem,
    point: Point,
    damping: np.ndarray | None = None,
    elimination: str = "cholesky",
    spent: Factorization | None = None,
) -> Factorization:
    """Eliminate with `damping` times the diagonal added, or as much more as it takes."""
    assert point.values is not None
    analysis, least = problem.structure.analysis, np.zeros(len(point.cost))
    damping = least if damping is None else damping
    with problem.stopwatch("elimination"):
        values, row_scale, absolute = point.values, None, steadying(problem, point)
        if problem.is_constrained:
            row_scale, curvature = constraints.row_scale(problem, values)
            values = constraints.scale_rows(problem.structure.pattern, values, row_scale)
            # The constraints' stiff rows must not set the scale of the damping.
            absolute, damping = absolute + damping[:, None] * curvature, 0 * damping
        triangle, solution = spent.triangle if spent else None, None
        while True:
            used = np.maximum(damping, least)
            if elimination == "qr":
                triangle, solution = qr.factorize(analysis, values, point.residuals, used, absolute)
            else:
                triangle = cholesky.factorize(analysis, values, used, absolute, spent=triangle)
            broke = (triangle.weakest < _LOST_PIVOT[elimination]) & (used < 1)
            if not broke.any():
                added = np.where(problem.held, 0.0, damping_of(triangle.diagonal, used, absolute))
                curvature = triangle.diagonal if row_scale is None else curvature
                return Factorization(triangle, least, curvature, added, row_scale, solution)
            least = np.where(broke, np.maximum(100 * used, 1e-13), least)


def step(problem: Problem, point: Point, factorization: Factorization) -> Step:
    assert point.values is not None
    with problem.stopwatch("elimination"):
        if problem.is_constrained:
            return _constrained_step(problem, point, factorization)
        pattern, triangle = problem.structure.pattern, factorization.triangle
        gradient = products.transposed_times(pattern, point.values, point.residuals)
        change = factorization.solution
        change = np.where(
            problem.held, 0.0, triangle.solve(-gradient) if change is None else change
        )
        if factorization.solution is None:
            descent = -dot(gradient, change)
        else:
            # Where QR is needed, the gradient is swamped by the rounding of the heaviest rows.
            image = products.times(pattern, point.values, change)
            descent = dot(image, image) + dot(change * factorization.added, change)
        predicted = 0.5 * (descent + dot(change * factorization.added, change))
        return Step(change, predicted, predicted, gradient)


def correction(
    problem: Problem, point: Point, factorization: Factorization, residuals: np.ndarray
) -> np.ndarray:
    """The least change, by the linearisation at `point`, that cancels these violations."""
    with problem.stopwatch("elimination"):
        system = _constrained_system(problem, point, factorization)
        return system.solve(np.zeros(problem.held.shape), residuals)[0]


def steadying(problem: Problem, point: Point) -> np.ndarray:
    """What is always added to the diagonal: enough to hold the gauge, and to calm weak points."""
    return problem.held * cholesky.HELD + weak_point_damping(problem, point)


def weak_point_damping(problem: Problem, point: Point) -> np.ndarray:
    """Keeps a point whose rays are nearly parallel, or that has only one, from sliding along them."""
    structure, damping = problem.structure, np.zeros(problem.held.shape)
    if structure.points.any() and point.values is not None:
        determinant, trace = products.point_curvature(
            structure.pattern, point.values, structure.points
        )
        is_weak = structure.points & (determinant < _WEAK_PARALLAX * trace**3 / 8)
        damping = np.repeat(is_weak * _WEAK_PARALLAX * trace, structure.columns.widths, 1)
    return damping


def rounding(problem: Problem, point: Point) -> np.ndarray:
    """The precision of each scalar of the state."""
    sizes = np.zeros(problem.held.shape)
    for kind, values in point.state.items():
        size = np.abs(values.cpu().double().numpy())
        if kind.is_pose:
            size[: kind.dim], size[kind.dim :] = size[: kind.dim].max(0, initial=0), 1.0
        sizes[:, problem.structure.columns.scalars(kind)] = size.swapaxes(0, 1)
    return torch.finfo(problem.form.dtype).eps * sizes


def _constrained_system(
    problem: Problem, point: Point, factorization: Factorization
) -> constraints.System:
    values, pattern, soft = point.values, problem.structure.pattern, ~problem.hard_rows
    assert values is not None and factorization.row_scale is not None

    def curvature(x: np.ndarray) -> np.ndarray:
        rows = soft * products.times(pattern, values, x)
        return products.transposed_times(pattern, values, rows) + factorization.added * x

    return constraints.System(
        problem, values, factorization.row_scale, factorization.triangle, curvature
    )


def _constrained_step(problem: Problem, point: Point, factorization: Factorization) -> Step:
    pattern, hard, residuals = problem.structure.pattern, problem.hard_rows, point.residuals
    assert point.values is not None and factorization.row_scale is not None
    gradient = products.transposed_times(pattern, point.values, ~hard * residuals)
    change, multipliers = _constrained_system(problem, point, factorization).solve(
        gradient, residuals
    )
    image = products.times(pattern, point.values, change)
    bend = 0.5 * dot(~hard * image, image)
    # Any price above the multiplier will do. The second term is for a graph that has no cost.
    springs = hard * factorization.row_scale**2 / constraints.STIFFNESS
    penalties = 2 * np.abs(multipliers) + springs * np.abs(residuals)
    relief = dot(penalties, np.abs(residuals) - np.abs(residuals + image))
    return Step(
        change,
        bend + dot(change * factorization.added, change),
        relief - dot(gradient, change) - bend,
        gradient + products.transposed_times(pattern, point.values, multipliers),
        multipliers,
        penalties,
    )
