"""ATen's reductions and small linear algebra, on NumPy arrays of scalars."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .elementwise import power
from .expressions import NotCompilable, Scalar

_Dims = int | Sequence[int] | None


def each(function: Callable[..., Scalar], *arrays: Any) -> np.ndarray:
    """`function` of the entries of arrays that broadcast."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays))


def _reduce(function: Callable[[list[Scalar]], Scalar], x: np.ndarray, dim: _Dims) -> np.ndarray:
    """A result for each fibre along `dim`, in order. The tracer gives it torch's shape."""
    x = np.atleast_1d(x)
    dims = [dim] if isinstance(dim, int) else list(dim or range(x.ndim))
    length = math.prod(x.shape[one] for one in dims)
    if not length:
        raise NotCompilable("it reduces an empty axis")
    fibres = np.moveaxis(x, dims, range(-len(dims), 0)).reshape(-1, length)
    return np.array([function(fibre) for fibre in fibres.tolist()])


def _reduction(function: Callable[[list[Scalar]], Scalar]) -> Callable[..., np.ndarray]:
    return lambda x, dim=None, keepdim=False, dtype=None: _reduce(function, x, dim)


def _scan(function: Callable[[list[Scalar]], list[Scalar]]) -> Callable[..., np.ndarray]:
    def along(x: np.ndarray, dim: int, half_to_float: bool = False, dtype: Any = None) -> Any:
        return np.apply_along_axis(lambda fibre: np.array(function(list(fibre))), dim, x)

    return along


def total(values: Sequence[Scalar]) -> Scalar:
    return functools.reduce(operator.add, values)


def _sum(values: list[Scalar]) -> Scalar:
    # torch's sums start from +0, so none of them is -0.
    return total(values) + 0


def _first_best(beats: Callable[..., Scalar], values: list[Scalar]) -> tuple[Scalar, Scalar]:
    """The first of the best values, and its place. A NaN beats any number."""
    best, place = values[0], values[0].table.of(0)
    for at, value in enumerate(values[1:], 1):
        better = beats(value, best) | (value.is_nan() & ~best.is_nan())
        best, place = better.where(value, best), better.where(at, place)
    return best, place


def _shared_best(beats: Callable[..., Scalar], values: list[Scalar]) -> Scalar:
    """The best value. Those that tie share its derivative."""
    best = _first_best(beats, values)[0]
    ties = [value.equals(best) for value in values]
    parts = [tie.where(value, 0) for tie, value in zip(ties, values, strict=True)]
    return best.like(total(parts) / total(ties))


def _extremes(name: str, beats: Callable[..., Scalar]) -> dict[str, Callable[..., Any]]:
    shared = _reduction(functools.partial(_shared_best, beats))
    value = _reduction(lambda values: _first_best(beats, values)[0])
    place = _reduction(lambda values: _first_best(beats, values)[1])

    def with_places(x: np.ndarray, dim: int | None = None, keepdim: bool = False) -> Any:
        return shared(x) if dim is None else (value(x, dim), place(x, dim))

    return {name: with_places, f"a{name}": shared, f"arg{name}": place}


def _norm(order: float, values: list[Scalar]) -> Scalar:
    if order == 0:
        return total([value.truth() for value in values])
    if math.isinf(order):
        return _shared_best(operator.gt if order > 0 else operator.lt, list(map(abs, values)))
    if order < 1:
        raise NotCompilable(f"it takes a norm of order {order}")
    summed = total([power(value if order == 2 else abs(value), order) for value in values])
    # As in torch, a norm has no slope at zero.
    return summed.equals(0).where(0, power(summed, 1 / order))


def _variance(x: np.ndarray, dim: _Dims = None, correction: Any = None, keepdim: Any = 0) -> Any:
    def of(values: list[Scalar]) -> Scalar:
        mean = total(values) / len(values)
        freedom = max(0, len(values) - (1 if correction is None else correction))
        return total([power(value - mean, 2) for value in values]) / freedom

    return _reduce(of, x, dim)


def _shifted(values: list[Scalar]) -> tuple[Scalar, list[Scalar]]:
    """A shift after which no exponential overflows, and those exponentials."""
    largest = _first_best(operator.gt, values)[0]
    shift = abs(largest).equals(math.inf).where(0, largest).detach()
    return shift, [(value - shift).call("exp") for value in values]


def _logsumexp(values: list[Scalar]) -> Scalar:
    shift, terms = _shifted(values)
    return shift + total(terms).call("log")


def _softmax(values: list[Scalar]) -> list[Scalar]:
    terms = _shifted(values)[1]
    summed = total(terms)
    return [term / summed for term in terms]


def _log_softmax(values: list[Scalar]) -> list[Scalar]:
    shift, terms = _shifted(values)
    logarithm = total(terms).call("log")
    return [value - shift - logarithm for value in values]


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if not a.size or not b.size:
        raise NotCompilable("it multiplies an empty matrix")
    a.flat[0].table.reserve(a.size * (b.shape[-1] if b.ndim > 1 else 1))
    return np.asarray(a @ b + 0)


def _add_product(x: np.ndarray, a: Any, b: Any, beta: float = 1, alpha: float = 1) -> np.ndarray:
    product = _product(a, b) * alpha
    return x * beta + product if beta else product


def _cross(a: np.ndarray, b: np.ndarray, dim: int) -> np.ndarray:
    (ax, ay, az), (bx, by, bz) = (np.split(x, 3, dim) for x in (a, b))
    return np.concatenate([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], dim)


def _solved(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`matrix^-1 right` for one matrix, by Gaussian elimination with partial pivoting."""
    rows, size = np.concatenate([matrix, right], 1), len(matrix)
    for k in range(size):
        for other in range(k + 1, size):
            swap = (abs(rows[other, k]) > abs(rows[k, k])).where
            pair = rows[k, k:], rows[other, k:]
            rows[k, k:], rows[other, k:] = each(swap, *pair[::-1]), each(swap, *pair)
        rows[k, k].table.require(rows[k, k].truth())
        rows[k, k:] = rows[k, k:] / rows[k, k]
        rows[k + 1 :, k:] -= rows[k + 1 :, k, None] * rows[k, k:]
    for k in reversed(range(size)):
        rows[:k, size:] -= rows[:k, k, None] * rows[k, size:]
    return rows[:, size:]


def _solve(a: np.ndarray, b: np.ndarray, left: bool = True, check_errors: bool = False) -> Any:
    if not left:
        raise NotCompilable("it solves with a matrix on the right")
    b = b[..., None] if b.ndim == 1 or b.shape == a.shape[:-1] else b
    solution = np.vectorize(_solved, [object], signature="(n,n),(n,k)->(n,k)")(a, b)
    return solution, None, None, np.zeros(a.shape[:-2])


def _inverse(a: np.ndarray, check_errors: bool = False) -> Any:
    table = a.flat[0].table
    identity = np.where(np.eye(a.shape[-1], dtype=bool), table.of(1), table.nil)
    return _solve(a, identity.reshape((1,) * (a.ndim - 2) + identity.shape))[::3]


def _determinant(a: np.ndarray) -> Any:
    """By minors, which has its derivative at a singular matrix too."""

    @functools.cache
    def minor(columns: tuple[int, ...]) -> Any:
        row = a[..., a.shape[-1] - len(columns), :]
        if len(columns) == 1:
            return row[..., columns[0]]
        rests = (minor(columns[:k] + columns[k + 1 :]) for k in range(len(columns)))
        return total([row[..., columns[k]] * rest * (-1) ** k for k, rest in enumerate(rests)])

    return minor(tuple(range(a.shape[-1]))), None, None


# A rule may give its result in any shape that has the right order. None is one that nobody may read.
RULES: dict[str, Callable[..., Any]] = {
    "sum": _reduction(_sum),
    "mean": _reduction(lambda values: _sum(values) / len(values)),
    "prod": _reduction(functools.partial(functools.reduce, operator.mul)),
    "any": _reduction(functools.partial(functools.reduce, operator.or_)),
    "all": _reduction(functools.partial(functools.reduce, operator.and_)),
    **_extremes("max", operator.gt),
    **_extremes("min", operator.lt),
    "linalg_vector_norm": lambda x, order=2, dim=None, keepdim=False, dtype=None: _reduce(
        functools.partial(_norm, order), x, dim
    ),
    "var": _variance,
    "logsumexp": _reduction(_logsumexp),
    "cumsum": _scan(lambda values: list(itertools.accumulate(values[1:], initial=values[0] + 0))),
    "cumprod": _scan(lambda values: list(itertools.accumulate(values, operator.mul))),
    "_softmax": _scan(_softmax),
    "_log_softmax": _scan(_log_softmax),
    "trace": lambda x: np.trace(x) + 0,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _add_product),
    "linalg_cross": lambda a, b, dim=-1: _cross(a, b, dim),
    "cross": lambda a, b, dim=None: _cross(a, b, a.shape.index(3) if dim is None else dim),
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "_linalg_det": _determinant,
}
