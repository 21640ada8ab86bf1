"""Problems whose objective is a sum of squares, from W. Hock and K. Schittkowski, "Test Examples for
Nonlinear Programming Codes" (1981), by their numbers there and with their starts and optima.
"""

from collections.abc import Callable
from math import inf, sqrt
from typing import NamedTuple

import torch

from torch_mlu_cross import factor


class Problem(NamedTuple):
    """Each function takes a library with `sin` and `exp`, and then the variables one by one."""

    start: list[float]
    optimum: float
    residuals: Callable
    equal: Callable | None = None
    nonnegative: Callable | None = None
    lower: list[float] | float = -inf
    upper: list[float] | float = inf


def _rosenbrock(_, x, y):
    return [10 * (y - x**2), 1 - x]


def _chain(_, a, b, c, d, e):
    return [a - b, b + c - 2, d - 1, e - 1]


def _ties(_, a, b, c, d, e):
    return [a + 3 * b, c + d - 2 * e, b - e]


def _powers(_, a, b, c, d, e):
    return [a - b, c - 1, (d - 1) ** 2, (e - 1) ** 3]


_ROOT = sqrt(2)
_TIMES = [8, 8, 10, 10, 10, 10, 12, 12, 12, 12, 14, 14, 14, 16, 16, 16, 18, 18, 20, 20, 20, 22]
_TIMES += [22, 22, 24, 24, 24, 26, 26, 26, 28, 28, 30, 30, 30, 32, 32, 34, 36, 36, 38, 38, 40, 42]
_PERCENT = [49, 49, 48, 47, 48, 47, 46, 46, 45, 43, 45, 43, 43, 44, 43, 43, 46, 45, 42, 42, 43, 41]
_PERCENT += [41, 40, 42, 40, 40, 41, 40, 41, 41, 40, 40, 40, 38, 41, 40, 40, 41, 38, 40, 40, 39, 39]

# fmt: off
PROBLEMS = {
    1: Problem([-2, 1], 0, _rosenbrock, lower=[-inf, -1.5]),
    2: Problem([-2, 1], 0.0504261879, _rosenbrock, lower=[-inf, 1.5]),
    6: Problem([-1.2, 1], 0, lambda _, x, y: [1 - x], lambda _, x, y: [10 * (y - x**2)]),
    14: Problem([2, 2], 9 - 2.875 * sqrt(7), lambda _, x, y: [x - 2, y - 1],
                lambda _, x, y: [x - 2 * y + 1], lambda _, x, y: [1 - x**2 / 4 - y**2]),
    15: Problem([-2, 1], 306.5, _rosenbrock, None, lambda _, x, y: [x * y - 1, x + y**2],
                upper=[0.5, inf]),
    16: Problem([-2, 1], 0.25, _rosenbrock, None, lambda _, x, y: [x + y**2, x**2 + y],
                [-0.5, -inf], [0.5, 1]),
    17: Problem([-2, 1], 1, _rosenbrock, None, lambda _, x, y: [y**2 - x, x**2 - y],
                [-0.5, -inf], [0.5, 1]),
    18: Problem([2, 2], 5, lambda _, x, y: [0.1 * x, y], None,
                lambda _, x, y: [x * y - 25, x**2 + y**2 - 25], [2, 0], 50),
    20: Problem([-2, 1], 81.5 - 25 * sqrt(3), _rosenbrock, None,
                lambda _, x, y: [x + y**2, x**2 + y, x**2 + y**2 - 1], [-0.5, -inf], [0.5, inf]),
    # The book's objective is 100 less.
    21: Problem([-1, -1], 0.04, lambda _, x, y: [0.1 * x, y], None,
                lambda _, x, y: [10 * x - y - 10], [2, -50], 50),
    22: Problem([2, 2], 1, lambda _, x, y: [x - 2, y - 1], None,
                lambda _, x, y: [2 - x - y, y - x**2]),
    23: Problem([3, 1], 2, lambda _, x, y: [x, y], None,
                lambda _, x, y: [x + y - 1, x**2 + y**2 - 1, 9 * x**2 + y**2 - 9, x**2 - y, y**2 - x],
                -50, 50),
    26: Problem([-2.6, 2, 2], 0, lambda _, x, y, z: [x - y, (y - z) ** 2],
                lambda _, x, y, z: [(1 + y**2) * x + z**4 - 3]),
    27: Problem([2, 2, 2], 0.04, lambda _, x, y, z: [0.1 * (x - 1), y - x**2],
                lambda _, x, y, z: [x + z**2 + 1]),
    28: Problem([-4, 1, 1], 0, lambda _, x, y, z: [x + y, y + z],
                lambda _, x, y, z: [x + 2 * y + 3 * z - 1]),
    30: Problem([1, 1, 1], 1, lambda _, *x: x, None, lambda _, x, y, z: [x**2 + y**2 - 1],
                [1, -10, -10], 10),
    31: Problem([1, 1, 1], 6, lambda _, x, y, z: [3 * x, y, 3 * z], None,
                lambda _, x, y, z: [x * y - 1], [-10, 1, -10], [10, 10, 1]),
    32: Problem([0.1, 0.7, 0.2], 1, lambda _, x, y, z: [x + 3 * y + z, 2 * (x - y)],
                lambda _, x, y, z: [1 - x - y - z], lambda _, x, y, z: [6 * y + 4 * z - x**3 - 3], 0),
    42: Problem([1, 1, 1, 1], 28 - 10 * _ROOT, lambda _, a, b, c, d: [a - 1, b - 2, c - 3, d - 4],
                lambda _, a, b, c, d: [a - 2, c**2 + d**2 - 2]),
    # With its squares completed. The book's objective is 79.875 less.
    43: Problem([0, 0, 0, 0], 35.875,
                lambda _, a, b, c, d: [a - 2.5, b - 2.5, _ROOT * (c - 5.25), d + 3.5], None,
                lambda _, a, b, c, d: [8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d,
                                       10 - a**2 - 2 * b**2 - c**2 - 2 * d**2 + a + d,
                                       5 - 2 * a**2 - b**2 - c**2 - 2 * a + b + d]),
    46: Problem([_ROOT / 2, 1.75, 0.5, 2, 2], 0, _powers,
                lambda m, a, b, c, d, e: [a**2 * d + m.sin(d - e) - 1, b + c**4 * d**2 - 2]),
    48: Problem([3, 5, -3, 2, -2], 0, lambda _, a, b, c, d, e: [a - 1, b - c, d - e],
                lambda _, a, b, c, d, e: [a + b + c + d + e - 5, c - 2 * (d + e) + 3]),
    49: Problem([10, 7, 2, -3, 0.8], 0, _powers,
                lambda _, a, b, c, d, e: [a + b + c + 4 * d - 7, c + 5 * e - 6]),
    50: Problem([35, -31, 11, 5, -5], 0, lambda _, a, b, c, d, e: [a - b, b - c, (c - d) ** 2, d - e],
                lambda _, *x: [x[k] + 2 * x[k + 1] + 3 * x[k + 2] - 6 for k in range(3)]),
    51: Problem([2.5, 0.5, 2, -1, 0.5], 0, _chain,
                lambda _, a, b, c, d, e: [a + 3 * b - 4, c + d - 2 * e, b - e]),
    52: Problem([2] * 5, 1859 / 349, lambda m, a, *rest: _chain(m, 4 * a, *rest), _ties),
    53: Problem([2] * 5, 176 / 43, _chain, _ties, None, -10, 10),
    57: Problem([0.42, 5], 0.02845966972,
                lambda m, x, y: [p / 100 - x - (0.49 - x) * m.exp(-y * (t - 8))
                                 for t, p in zip(_TIMES, _PERCENT, strict=True)],
                None, lambda _, x, y: [0.49 * y - x * y - 0.09], [0.4, -4]),
    60: Problem([2, 2, 2], 0.03256820025, lambda _, x, y, z: [x - 1, x - y, (y - z) ** 2],
                lambda _, x, y, z: [x * (1 + y**2) + z**4 - 4 - 3 * _ROOT], None, -10, 10),
    65: Problem([-5, 5, 0], 0.9535288567, lambda _, x, y, z: [x - y, (x + y - 10) / 3, z - 5], None,
                lambda _, x, y, z: [48 - x**2 - y**2 - z**2], [-4.5, -4.5, -5], [4.5, 4.5, 5]),
    77: Problem([2] * 5, 0.24150513, lambda m, *x: [x[0] - 1, *_powers(m, *x)],
                lambda m, a, b, c, d, e: [a**2 * d + m.sin(d - e) - 2 * _ROOT,
                                          b + c**4 * d**2 - 8 - _ROOT]),
    79: Problem([2] * 5, 0.0787768209,
                lambda _, a, b, c, d, e: [a - 1, a - b, b - c, (c - d) ** 2, (d - e) ** 2],
                lambda _, a, b, c, d, e: [a + b**2 + c**3 - 2 - 3 * _ROOT,
                                          b - c**2 + d + 2 - 2 * _ROOT, a * e - 2]),
}
# fmt: on


def graph_of(problem, start=None):
    """The graph, whose cost is half the objective, and its one vector."""
    graph = factor.Graph()
    x = graph.add_vectors([start or problem.start])[0]

    def factors(function):
        return factor.custom(lambda x: torch.stack(function(torch, *x)), x)

    graph.add(factors(problem.residuals))
    graph.constrain(x, lower=problem.lower, upper=problem.upper)
    if problem.equal:
        graph.constrain(factors(problem.equal))
    if problem.nonnegative:
        graph.constrain(factors(problem.nonnegative), lower=0)
    return graph, x


def by_ipopt(problem, start=None):
    """The objective that it reaches, or None if it fails."""
    import casadi

    x = casadi.SX.sym("x", len(problem.start))
    residuals, equal, nonnegative = (
        casadi.vertcat(*(function(casadi, *casadi.vertsplit(x)) if function else []))
        for function in (problem.residuals, problem.equal, problem.nonnegative)
    )
    settings = {"print_level": 0, "sb": "yes", "tol": 1e-11, "bound_relax_factor": 0}
    program = {"x": x, "f": casadi.sumsqr(residuals), "g": casadi.vertcat(equal, nonnegative)}
    solver = casadi.nlpsol("peer", "ipopt", program, {"print_time": False, "ipopt": settings})
    above = [0] * equal.numel() + [inf] * nonnegative.numel()
    found = solver(
        x0=start or problem.start, lbx=problem.lower, ubx=problem.upper, lbg=0, ubg=above
    )
    return float(found["f"]) if solver.stats()["success"] else None
