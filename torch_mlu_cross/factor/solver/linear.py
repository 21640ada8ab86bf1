"""The linear problem at a point: its factorisation, its step, and how exact either can be."""

from typing import NamedTuple

import numpy as np
import torch

from ..elimination import cholesky, products
from ..elimination.triangle import Triangle
from ..problem import Point, Problem
from .options import Options

# A pivot below this share of its diagonal entry is rounding error.
_LOST_PIVOT = 4 * np.finfo(np.float64).eps


class Factorization(NamedTuple):
    """`least` is the damping below which elimination broke down: zero unless J is singular."""

    triangle: Triangle
    least: np.ndarray


class Step(NamedTuple):
    """A step, and by how much it would lower the cost if the residuals were linear."""

    change: np.ndarray
    predicted: np.ndarray
    gradient: np.ndarray


def factorize(
    problem: Problem,
    point: Point,
    damping: np.ndarray,
    options: Options,
    spent: Factorization | None = None,
) -> Factorization:
    """Eliminate with `damping` times the diagonal added, or as much more as it takes."""
    assert point.values is not None
    analysis, least = problem.structure.analysis, np.zeros(len(damping))
    with problem.stopwatch("elimination"):
        absolute = problem.held * cholesky.HELD
        triangle = spent.triangle if spent else None
        while True:
            used = np.maximum(damping, least)
            triangle = cholesky.factorize(analysis, point.values, used, absolute, spent=triangle)
            broke = (triangle.weakest < _LOST_PIVOT) & (used < 1)
            if not broke.any():
                return Factorization(triangle, least)
            least = np.where(broke, np.maximum(100 * used, 1e-13), least)


def step(problem: Problem, point: Point, factorization: Factorization, damping: np.ndarray) -> Step:
    assert point.values is not None
    with problem.stopwatch("elimination"):
        triangle = factorization.triangle
        gradient = products.transposed_times(
            problem.structure.pattern, point.values, point.residuals
        )
        change = triangle.solve(-gradient)
        change[problem.held] = 0
        damped = np.maximum(damping, factorization.least) * dot(change * triangle.diagonal, change)
        return Step(change, 0.5 * (damped - dot(gradient, change)), gradient)


def rounding_cost(problem: Problem, point: Point, triangle: Triangle) -> np.ndarray:
    """The cost that comes of rounding every variable to the graph's dtype, were it zero before."""
    sizes = np.zeros(triangle.diagonal.shape)
    for kind, values in point.state.items():
        square = values.cpu().double().numpy() ** 2
        if kind.is_pose:
            square[: kind.dim], square[kind.dim :] = square[: kind.dim].sum(0), 1.0
        sizes[:, problem.structure.columns.scalars(kind)] = square.swapaxes(0, 1)
    return 0.5 * torch.finfo(problem.form.dtype).eps ** 2 * dot(triangle.diagonal, sizes)


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For each graph."""
    return np.einsum("gi,gi->g", a, b)
