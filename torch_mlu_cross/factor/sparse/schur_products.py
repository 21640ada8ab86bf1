"""The pass over the tracks that multiplies by S without forming it, or solves for the points.

With y = J x over the reduced columns, a point's share of the solution is p = V^-1 (right - J' y).
The reduced columns' J' (y + J p) is then S x + W V^-1 right. See `schur`.
"""

from typing import NamedTuple

from .compiled import Floats, Indices, Integers, inlined, pointer
from .emitter import LANES, Code, Value, emitted
from .schur_blocks import Triple, lower_times
from .threads import Threaded, read
from .tracks import (
    BASE,
    FIRST_PIECE,
    PAIR,
    PIECE,
    POSITION,
    SECOND,
    Layout,
    load_piece,
    prefetch_ahead,
)


class Multiplying(NamedTuple):
    """
    Attributes:
        has_right: without, `right` is not read and counts as zero.
        sums: whether to add up J' (y + J p), or else to write each p into the `solution`.
        products, images: each chunk's sums, and its y of one track, for which it has `room`.
    """

    layout: int
    ranges: Integers
    values: Floats
    inverses: Floats
    x: Floats
    has_right: int
    right: Floats
    sums: int
    solution: Floats
    products: Floats
    room: int
    images: Floats


@Threaded
def multiply(begin: int, end: int, address: int) -> None:
    job = read(Multiplying, address)
    layout = read(Layout, job.layout)
    for chunk in range(begin, end):
        products = pointer(job.products, chunk * (layout.size + LANES))
        last_pair = layout.track_starts[job.ranges[2 * chunk + 1]]
        for track in range(job.ranges[2 * chunk], job.ranges[2 * chunk + 1]):
            # It is indexed by the pairs' own numbers.
            images = pointer(job.images, chunk * job.room - 2 * layout.track_starts[track])
            x, y, z = _solve_point(job, layout, track, images, last_pair)
            if job.sums:
                _add_products(job, layout, track, images, (x, y, z), products)
            elif layout.point_columns[track] >= 0:
                own = pointer(job.solution, layout.point_columns[track])
                own[0], own[1], own[2] = x, y, z


@inlined
def _solve_point(
    job: Multiplying, layout: Layout, track: int, images: Floats, last_pair: int
) -> Triple:
    """Write the track's y, and return its p, which is zero if it has no point."""
    column = layout.point_columns[track]
    x = y = z = 0.0
    if job.has_right and column >= 0:
        x, y, z = job.right[column], job.right[column + 1], job.right[column + 2]
    for k in range(layout.track_starts[track], layout.track_starts[track + 1]):
        pair, image = pointer(layout.pairs, PAIR * k), pointer(images, 2 * k)
        prefetch_ahead(job.values, layout.pairs, k, last_pair)
        upper, (pieces, count) = pointer(job.values, pair[BASE]), _pieces_of(layout, pair)
        _gather((image, upper, pieces, count, job.x))
        if column >= 0:
            lower, r, s = pointer(upper, 3 * pair[SECOND]), image[0], image[1] * pair[SECOND]
            x -= upper[0] * r + lower[0] * s
            y -= upper[1] * r + lower[1] * s
            z -= upper[2] * r + lower[2] * s
    if column >= 0:
        # V^-1 = L^-T L^-1.
        m = pointer(job.inverses, 6 * track)
        x, y, z = lower_times(m, x, y, z)
        x, y, z = m[0] * x + m[1] * y + m[3] * z, m[2] * y + m[4] * z, m[5] * z
    return x, y, z


@inlined
def _add_products(
    job: Multiplying, layout: Layout, track: int, images: Floats, p: Triple, products: Floats
) -> None:
    """The track's share of J' (y + J p)."""
    has_point = layout.point_columns[track] >= 0
    for k in range(layout.track_starts[track], layout.track_starts[track + 1]):
        pair, r, s = pointer(layout.pairs, PAIR * k), images[2 * k], images[2 * k + 1]
        upper, (pieces, count) = pointer(job.values, pair[BASE]), _pieces_of(layout, pair)
        if has_point:
            lower = pointer(upper, 3 * pair[SECOND])
            r += upper[0] * p[0] + upper[1] * p[1] + upper[2] * p[2]
            s += lower[0] * p[0] + lower[1] * p[1] + lower[2] * p[2]
        _scatter((products, upper, pieces, count, r, s * pair[SECOND]))


@inlined
def _pieces_of(layout: Layout, pair: Integers) -> tuple[Indices, int]:
    """Its first piece, and their number."""
    first = pair[FIRST_PIECE]
    return pointer(layout.pieces, PIECE * first), pair[PAIR + FIRST_PIECE] - first


@emitted
def _gather(code: Code, image: Value, base: Value, pieces: Value, count: Value, x: Value) -> None:
    sums = code.sums(2)
    with code.loop(0, count) as n:
        piece = pieces + n * PIECE
        *rows, mask = load_piece(code, base, piece)
        own = code.load(x + piece[POSITION], mask)
        for total, row in zip(sums, rows, strict=True):
            total[0] += row * own
    for i, total in enumerate(sums):
        image[i] = code.total(total[0])


@emitted
def _scatter(
    code: Code, products: Value, base: Value, pieces: Value, count: Value, r: Value, s: Value
) -> None:
    with code.loop(0, count) as n:
        piece = pieces + n * PIECE
        upper, lower, mask = load_piece(code, base, piece)
        at = products + piece[POSITION]
        code.store(at, code.load(at, mask) + upper * r + lower * s, mask)
