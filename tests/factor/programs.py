"""Seeded quadratic programs, `|M x - b|^2 / 2` within `lower <= A x <= upper`, and Clarabel's answers."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse

from torch_mlu_cross import factor

KINDS = (
    "plain",
    "crowded vertex",
    "repeated rows",
    "idle bounds",
    "badly scaled",
    "singular cost",
    "pinched",
    "contradiction",
    "barely infeasible",
    "random bounds",
)


class Program(NamedTuple):
    """The first `len(start)` rows of A are the identity: the bounds on the variables."""

    kind: str
    M: np.ndarray
    b: np.ndarray
    A: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    start: np.ndarray


def random_program(seed, sizes=(2, 5, 12)):
    random, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    n = sizes[seed // len(KINDS) % len(sizes)]
    m, inside = int(random.integers(3, 3 * n + 1)), random.normal(size=n)
    M = random.normal(size=(n + 2, n))
    b = M @ (inside + 3 * random.normal(size=n)) + random.normal(size=n + 2)
    A = np.r_[np.eye(n), random.normal(size=(m, n)) * (random.random((m, n)) < 0.8)]
    if kind == "repeated rows":
        A[-1], A[-2] = 2 * A[-3], A[-3] + A[0]
    below, above = random.exponential(size=(2, n + m))
    below[random.random(n + m) < 0.3], above[random.random(n + m) < 0.3] = np.inf, np.inf
    equalities = random.choice(n + m, random.integers(n // 2 + 1), replace=False)
    below[equalities] = above[equalities] = 0
    if kind == "crowded vertex":  # More rows meet in one point than it takes to fix it.
        above[random.random(n + m) < 0.7] = 0
    elif kind == "repeated rows":
        above[[0, -3, -2, -1]] = 0
        below[-3:] = 0 if seed % 4 else np.inf
    elif kind == "idle bounds":  # They touch the optimum, with multipliers of zero.
        b, above[random.random(n + m) < 0.5] = M @ inside, 0
    elif kind == "singular cost":
        M[n // 2 :], below[:n], above[:n] = 0, np.fmin(below[:n], 1), np.fmin(above[:n], 1)
    elif kind == "pinched":  # Two inequalities make an equality, so there is no interior.
        A[-1], below[-2:], above[-2:] = -A[-2], np.inf, 0
    lower, upper = A @ inside - below, A @ inside + above
    if kind in ("contradiction", "barely infeasible"):
        # A sum of some rows is asked to be more than their upper bounds allow.
        some = random.choice(n + m - 1, random.integers(1, n + 1), replace=False)
        shares, gap = random.random(len(some)) + 0.1, 1.0 if kind == "contradiction" else 1e-4
        upper[some] = np.fmin(upper[some], A[some] @ inside + 1)
        A[-1], lower[-1], upper[-1] = shares @ A[some], shares @ upper[some] + gap, np.inf
    elif kind == "random bounds":
        shift = 0.7 * random.normal(size=n + m)
        lower, upper = lower + shift, upper + shift
    elif kind == "badly scaled":
        rows = np.r_[np.ones(n), 10 ** random.uniform(-3, 3, m)]
        weights = 10 ** (random.uniform(-4, 4) + random.uniform(-1.5, 1.5, n + 2))
        A, lower, upper = rows[:, None] * A, rows * lower, rows * upper
        M, b = weights[:, None] * M, weights * b
    return Program(kind, M, b, A, lower, upper, 3 * random.normal(size=n))


def _row(x, a, b):
    return a @ x - b


def graph_of(program):
    """The graph, its one vector, and the handles of the bounds and of the other rows."""
    _, M, b, A, lower, upper, start = program
    graph, n = factor.Graph(), len(start)
    x = graph.add_vectors(start[None])
    graph.add(factor.custom(_row, x[[0] * len(M)], a=M, b=b))
    box = graph.constrain(x, lower=lower[:n], upper=upper[:n])
    rows = factor.custom(_row, x[[0] * (len(A) - n)], a=A[n:], b=np.zeros(len(A) - n))
    return graph, x, box, graph.constrain(rows, lower=lower[n:, None], upper=upper[n:, None])


def by_clarabel(program, rows=slice(None)):
    """The minimum within these rows, or None if they cannot be met."""
    import clarabel

    scale = np.abs(program.A[rows]).max(1, initial=1e-30)
    A, lower, upper = program.A[rows] / scale[:, None], program.lower[rows], program.upper[rows]
    lower, upper, equal = lower / scale, upper / scale, lower == upper
    above, below = np.isfinite(upper) & ~equal, np.isfinite(lower) & ~equal
    M, b = (x / np.abs(program.M).max() for x in (program.M, program.b))
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-12
    found = clarabel.DefaultSolver(
        scipy.sparse.csc_matrix(np.triu(M.T @ M)),
        -M.T @ b,
        scipy.sparse.csc_matrix(np.r_[A[equal], A[above], -A[below]]),
        np.r_[upper[equal], upper[above], -lower[below]],
        [clarabel.ZeroConeT(equal.sum()), clarabel.NonnegativeConeT(above.sum() + below.sum())],
        settings,
    ).solve()
    status = str(found.status)
    # Where the gap is tiny it may give up, and HiGHS then has the say.
    assert status in ("Solved", "AlmostSolved", "PrimalInfeasible") or (
        _linear_program(program, 0 * program.start, rows).status == 2
    )
    return np.array(found.x) if "Solved" in status else None


def assert_agrees_with_clarabel(program):
    """Returns the result, or None if the minimum is not unique and the solve says so."""
    (graph, x, *handles), theirs = graph_of(program), by_clarabel(program)
    kind, M, b, A, lower, upper, _ = program
    try:
        result = graph.optimize()
    except factor.UnderconstrainedError:
        # All minima have one M x, so another lies along a direction that keeps it and the bounds.
        assert kind == "singular cost" and _width_of_minima(program, theirs) > 1e-5
        return None
    active, multipliers = (
        np.concatenate([read(one).numpy().ravel() for one in handles])
        for read in (result.active, result.multipliers)
    )
    if theirs is None:
        assert (result.reason, result.feasible) == ("failed", False), result.message
        assert "constraints" in result.message and result.iterations < 30
        assert by_clarabel(program, active) is None, "those that it names could be met"
        return result
    assert result.converged and result.feasible, result.message
    ours, size = result[x[0]].numpy(), np.abs(M).max() ** 2
    assert np.all((lower - 1e-10 <= A @ ours) & (A @ ours <= upper + 1e-10))
    np.testing.assert_allclose(
        result.cost, np.sum((M @ theirs - b) ** 2) / 2, rtol=1e-7, atol=1e-9 * size
    )
    if kind != "singular cost":
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    # The conditions of Karush, Kuhn and Tucker.
    forces = np.abs(A).T @ np.abs(multipliers)
    assert np.abs(M.T @ (M @ ours - b) + A.T @ multipliers).max() < 1e-7 * (size + forces.max())
    held = np.where(multipliers > 0, upper, lower)[multipliers != 0]
    np.testing.assert_allclose((A @ ours)[multipliers != 0], held, atol=1e-9)
    assert not multipliers[~active].any()
    return result


def _linear_program(program, slope, rows=slice(None), **equalities):
    A, limits = program.A[rows], np.r_[program.upper[rows], -program.lower[rows]]
    A, limits = np.r_[A, -A][np.isfinite(limits)], limits[np.isfinite(limits)]
    return scipy.optimize.linprog(slope, A, limits, bounds=(None, None), **equalities)


def _width_of_minima(program, one):
    level = {"A_eq": program.M, "b_eq": program.M @ one}
    return -sum(_linear_program(program, sign * program.start, **level).fun for sign in (1, -1))
