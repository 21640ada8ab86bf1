"""How badly conditioned a solution is, and what that may cost its covariances and gradients."""

import numpy as np
import torch

from ..problem.problem import Evaluation, Problem
from .linear import LinearSolver

# The largest relative error of a covariance or a gradient that is returned.
TOLERANCE = {torch.float64: 1e-4, torch.float32: 3e-2}


def condition_number(solver: LinearSolver, here: Evaluation) -> np.ndarray:
    """For each graph, about that of J with its columns scaled to length 1. J'J has its square.

    Two rounds of inverse iteration find the weakest direction. Its stiffness is then taken from J
    itself, so the answer holds even if the factorisation has lost all its digits.
    """
    problem, (columns, rows, _) = solver.problem, solver.problem.parts
    scale = np.sqrt(solver.curvature)
    weakest = solver.solve(scale * np.random.default_rng(0).standard_normal(scale.shape[1]))
    weakest = solver.solve(solver.curvature * weakest)
    image = solver.row_weights * problem.times(here, weakest)
    stiffness = rows.dot(image, image) + columns.dot(solver.added * weakest, weakest)
    length = columns.dot(scale * weakest, scale * weakest)
    return np.sqrt(np.where(length == 0, 1.0, length / stiffness)).max(1)


def perturbed(x: np.ndarray, share: np.ndarray | float, random: np.random.Generator) -> np.ndarray:
    """`x` with a random relative error of up to `share` in each entry."""
    return x * (1 + share * random.uniform(-1, 1, x.shape))


def cure(problem: Problem) -> str:
    """What to tell a user whose digits are lost."""
    in_double = "use float64, " if problem.form.dtype == torch.float32 else ""
    return f"{in_double}fix a variable, tighten a loose prior or loosen a very tight factor"
