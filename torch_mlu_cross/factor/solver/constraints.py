"""Steps under hard constraints: sequential quadratic programming with an l1 merit."""

import numpy as np

from ..problem.problem import Evaluation, Problem
from . import augmented
from .linear import LinearSolver
from .step import Step


def step(problem: Problem, evaluation: Evaluation, solver: LinearSolver) -> Step:
    """The minimum of the linear problem among the steps that meet the linearised constraints."""
    (columns, rows, _), hard, residuals = problem.parts, problem.hard_rows, evaluation.residuals
    with problem.stopwatch("elimination"):
        gradient = problem.transposed_times(evaluation, ~hard * residuals)
        change, multipliers = _system(problem, evaluation, solver).solve(gradient, residuals)
        image = problem.times(evaluation, change)
    decrement = 0.5 * rows.dot(~hard * image, image)
    # Any penalty above the multiplier makes this a descent. The second term, the cost's own
    # curvature along the row, is for a graph that has no cost and so no multipliers.
    curvature = hard * solver.row_weights**2 / augmented.PENALTY_RATIO
    penalties = 2 * np.abs(multipliers) + curvature * np.abs(residuals)
    penalty_saved = rows.dot(penalties, np.abs(residuals) - np.abs(residuals + image))
    return Step(
        change,
        decrement + columns.dot(change * solver.added, change),
        penalty_saved - columns.dot(gradient, change) - decrement,
        gradient + problem.transposed_times(evaluation, multipliers),
        multipliers,
        penalties,
    )


def least_change(solver: LinearSolver, here: Evaluation, violation: np.ndarray) -> np.ndarray:
    """The least step that cancels the hard rows of `violation`."""
    problem = solver.problem
    return _system(problem, here, solver).solve(np.zeros(problem.held.shape), violation)[0]


def _system(problem: Problem, evaluation: Evaluation, solver: LinearSolver) -> augmented.KKTSystem:
    weights = problem.hard_rows * solver.row_weights
    return augmented.KKTSystem(
        problem, evaluation, weights, lambda x: solver.added * x, solver.solve
    )
