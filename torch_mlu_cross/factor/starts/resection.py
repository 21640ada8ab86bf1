"""Locates a pose from rays to known points, whatever its rotation, on a plane or not.

The distance of each point from its ray is linear in [R | t]. With t eliminated, the sum of their
squares is a quadratic in the nine entries of R, however many points there are. Gauss-Newton descends
that from the 24 rotations of a cube, one in each lane of a vector. The ends are then ranked by their
angles to the rays, which tells a point ahead from one behind.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ..sparse import threads
from ..sparse.compiled import Floats, Integers, inlined, pointer
from ..sparse.emitter import LANES, Code, Value, emitted
from ..sparse.threads import Threaded, contiguous, read

# Three points fit up to four poses.
LEAST_POINTS = 4
_STARTS, _STEPS = 24, 10
# As quaternions, (x, y, z, w) by starts. They are turned off the axes, where a symmetric scene has
# its saddles.
_CUBE = contiguous((Rotation.create_group("O") * Rotation.from_rotvec([0.1, 0.2, 0.3])).as_quat().T)
# Two rotations whose quaternions have a product above this, about a degree apart, are one minimum.
_ALIKE = 1 - 4e-5
# A pose's room: the 12 by 13 normal equations of R, by rows, and t; then the ends of the descents.
_PITCH = 13
_ENDS = 12 * _PITCH
_ROOM = _ENDS + 8 * _STARTS
# In flops, for a pose and for each of its rays.
_WORK_OF_A_POSE, _WORK_OF_A_RAY = 10**5, 4000


def locate(
    bounds: np.ndarray,
    points: np.ndarray,
    origins: np.ndarray,
    directions: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """For each range of rays between two `bounds`, the best pose and the best that differs from it.

    The arrays are (rays, graphs, ...). The poses are (2, ranges, graphs, 7), as the position and
    the quaternion (x, y, z, w), and NaN with too few rays. With them come their weighted sums of
    squared angles.
    """
    shape = len(bounds) - 1, weights.shape[1]
    found, items = np.full((*shape, 2, 8), np.nan), shape[0] * shape[1]
    rays = contiguous(points), contiguous(origins), contiguous(directions), contiguous(weights)
    job = _Job(shape[1], bounds, *rays, _CUBE, np.empty((items, _ROOM)), found)
    _locate(job, items, threads.count_for(_WORK_OF_A_POSE * items + _WORK_OF_A_RAY * weights.size))
    found = np.moveaxis(found, 2, 0)
    return found[..., :7], found[..., 7]


class _Job(NamedTuple):
    graphs: int
    bounds: Integers
    points: Floats
    origins: Floats
    directions: Floats
    weights: Floats
    starts: Floats
    room: Floats
    found: Floats


@Threaded
def _locate(begin: int, end: int, address: int) -> None:
    job = read(_Job, address)
    for item in range(begin, end):
        own, graph = divmod(item, job.graphs)
        first, count = job.bounds[own] * job.graphs + graph, job.bounds[own + 1] - job.bounds[own]
        weights, live, anchor = pointer(job.weights, first), 0, first
        for ray in range(count):
            if weights[ray * job.graphs] > 0:
                live, anchor = live + 1, first + ray * job.graphs
        if live < LEAST_POINTS:
            continue
        # Positions count from one of the points, or their squares would lose digits.
        centre, room = pointer(job.points, 3 * anchor), pointer(job.room, item * _ROOM)
        points, origins = pointer(job.points, 3 * first), pointer(job.origins, 3 * first)
        directions, ends = pointer(job.directions, 3 * first), pointer(room, _ENDS)
        _normal_equations((room, centre, points, origins, directions, weights, count, job.graphs))
        _eliminate_translation(room)
        for lane in range(0, _STARTS, LANES):
            start, out = pointer(job.starts, lane), pointer(ends, lane)
            _descend(
                (room, start, out, centre, points, origins, directions, weights, count, job.graphs)
            )
        for rank in range(2):
            _take_best(ends, pointer(job.found, 16 * item + 8 * rank))


@inlined
def _eliminate_translation(matrix: Floats) -> None:
    """Gauss-Jordan on the last three rows, which then give t by R."""
    for k in range(9, 12):
        row = pointer(matrix, k * _PITCH)
        scale = 1 / row[k]
        for j in range(_PITCH):
            row[j] *= scale
        for i in range(12):
            other = pointer(matrix, i * _PITCH)
            share = other[k] * (i != k)
            for j in range(_PITCH):
                other[j] -= share * row[j]


@inlined
def _take_best(ends: Floats, found: Floats) -> None:
    """Copy out the end of least error, and strike it out with those like it."""
    errors, best, least = pointer(ends, 7 * _STARTS), -1, np.inf
    for start in range(_STARTS):
        if errors[start] < least:
            best, least = start, errors[start]
    if best >= 0:
        for k in range(8):
            found[k] = ends[k * _STARTS + best]
        for start in range(_STARTS):
            product = 0.0
            for k in range(3, 7):
                product += found[k] * ends[k * _STARTS + start]
            if abs(product) > _ALIKE:
                errors[start] = np.inf


@emitted
def _normal_equations(
    code: Code,
    matrix: Value,
    centre: Value,
    points: Value,
    origins: Value,
    directions: Value,
    weights: Value,
    count: Value,
    stride: Value,
) -> None:
    """Of `(I - u u') (R p + t - o) = 0`, with the right side as a last column."""
    # Unknown n multiplies entry `columns[n][1]` of (p, 1), in row `columns[n][0]` of R p + t.
    columns = [*itertools.product(range(3), range(3)), (0, 3), (1, 3), (2, 3)]
    pairs = [list(itertools.combinations_with_replacement(range(n), 2)) for n in (3, 4)]
    keys = [*itertools.product(*pairs), *columns]
    sums = {key: matrix + (_ENDS + k) for k, key in enumerate(keys)}
    for total in sums.values():
        total[0] = code.number(0)
    with code.loop(0, count) as ray:
        at = ray * stride
        u, o = ([x[at * 3 + i] for i in range(3)] for x in (directions, origins))
        p = [*(points[at * 3 + i] - centre[i] for i in range(3)), code.number(1)]
        across = {(i, j): (code.number(i == j) - u[i] * u[j]) * weights[at] for i, j in pairs[0]}
        for (i, j), (a, b) in itertools.product(*pairs):
            sums[(i, j), (a, b)][0] += across[i, j] * (p[a] * p[b])
        for i, a in columns:
            sums[i, a][0] += _dot([across[min(i, j), max(i, j)] for j in range(3)], o) * p[a]
    for n, (i, a) in enumerate(columns):
        for m, (j, b) in enumerate(columns):
            matrix[n * _PITCH + m] = sums[(min(i, j), max(i, j)), (min(a, b), max(a, b))][0]
        matrix[n * _PITCH + 12] = sums[i, a][0]


@emitted
def _descend(
    code: Code,
    matrix: Value,
    starts: Value,
    ends: Value,
    centre: Value,
    points: Value,
    origins: Value,
    directions: Value,
    weights: Value,
    count: Value,
    stride: Value,
) -> None:
    """From a vector of starts, to poses and their errors. R and t map the world to the pose."""
    *quaternion, error = code.sums(5)
    for k, entry in enumerate(quaternion):
        entry[0] = code.load(starts + k * _STARTS)
    rows = [matrix + n * _PITCH for n in range(12)]
    with code.loop(0, count * 0 + _STEPS):
        *v, w = (entry[0] for entry in quaternion)
        r = _rotation(v, w)
        # A turn about axis k takes row j of R to row i, and row i to minus row j.
        turns = [
            {3 * i + a: r[3 * j + a] for a in range(3)}
            | {3 * j + a: r[3 * i + a] * -1 for a in range(3)}
            for i, j in ((2, 1), (0, 2), (1, 0))
        ]
        slopes = [_dot(r, row) - row[12] for row in rows[:9]]
        gradient = [_sparse_dot(turn, slopes) for turn in turns]
        images = [[_sparse_dot(turn, row) for row in rows[:9]] for turn in turns]
        hessian = [
            [_sparse_dot(turns[max(i, j)], images[min(i, j)]) for j in range(3)] for i in range(3)
        ]
        # By Cramer's rule the step is -`half` * 2 / determinant. A quaternion has no scale, so this
        # needs no division, and a singular Hessian gives a half turn.
        cofactors = [_cross(hessian[k - 2], hessian[k - 1]) for k in range(3)]
        half, determinant = (
            [_dot(x, gradient) * -0.5 for x in cofactors],
            _dot(cofactors[0], hessian[0]),
        )
        moved = [determinant * v[k] + w * half[k] + x for k, x in enumerate(_cross(half, v))]
        moved.append(determinant * w - _dot(half, v))
        for entry, value in zip(quaternion, _unit(code, moved), strict=True):
            entry[0] = value

    *v, w = (entry[0] for entry in quaternion)
    r = _rotation(v, w)
    t = [(_dot(r, row) - row[12]) * -1 for row in rows[9:]]
    with code.loop(0, count) as ray:
        at = ray * stride
        p = [points[at * 3 + i] - centre[i] for i in range(3)]
        seen = [_dot(r[3 * i : 3 * i + 3], p) + t[i] - origins[at * 3 + i] for i in range(3)]
        chord = [x - directions[at * 3 + i] for i, x in enumerate(_unit(code, seen))]
        error[0] += _dot(chord, chord) * weights[at]
    position = [_dot(r[i::3], t) * -1 + centre[i] for i in range(3)]
    for k, value in enumerate([*position, *v, w * -1, error[0]]):
        code.store(ends + k * _STARTS, value, code.mask(count * 0 + LANES))


def _rotation(v: list[Value], w: Value) -> list[Value]:
    """The matrix of a unit quaternion, by rows."""
    entries = [v[i] * v[j] * 2 for i in range(3) for j in range(3)]
    for k in range(3):
        i, j = (k + 1) % 3, (k + 2) % 3
        entries[4 * k] += w * w * 2 - 1
        entries[3 * j + i] += w * v[k] * 2
        entries[3 * i + j] -= w * v[k] * 2
    return entries


def _dot(a: list[Value], b: Any) -> Value:
    return _sparse_dot(dict(enumerate(a)), b)


def _sparse_dot(a: dict[int, Value], b: Any) -> Value:
    first, *rest = (x * b[k] for k, x in a.items())
    return sum(rest, first)


def _cross(a: list[Value], b: list[Value]) -> list[Value]:
    return [a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)]


def _unit(code: Code, x: list[Value]) -> list[Value]:
    square = _dot(x, x)
    length = code.call(f"llvm.sqrt.v{LANES}f64", square.ir.type, square.ir)
    scale = length / square
    return [entry * scale for entry in x]
