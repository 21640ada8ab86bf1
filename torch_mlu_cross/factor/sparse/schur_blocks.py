"""The pass over the tracks that factorises each point's block of V, and forms blocks of S.

With V = L L', a track takes the product of its *panel* W L^-T with itself from U. See `schur`.
"""

from typing import Any, NamedTuple

import numpy as np

from . import dense
from .compiled import Floats, Indices, Integers, inlined, pointer
from .emitter import LANES, Code, Value, emitted
from .threads import Threaded, read
from .tracks import (
    BASE,
    FIRST_PIECE,
    OFFSET,
    PAIR,
    PIECE,
    PITCH,
    POSITION,
    ROW,
    SECOND,
    SLOT,
    WIDTH,
    Layout,
    load_piece,
    prefetch_ahead,
)

# The panels of so many neighbours with the same reduced columns are subtracted as one.
_TOGETHER = 8
# A chunk's room for those. The last column is padding.
PANEL_COLUMNS = 3 * _TOGETHER + 1

Triple = tuple[float, float, float]


class Forming(NamedTuple):
    """
    Attributes:
        inverses: for each track, the rows of the inverse of its point's Cholesky factor L.
        blocks, vectors, panels, rows: each chunk's own. `rows` has the reduced columns of the few
            like tracks whose panels are waiting.
    """

    layout: int
    ranges: Integers
    values: Floats
    residuals: Floats
    relative: Floats
    absolute: Floats
    weak_parallax: Floats
    weak: Floats
    diagonal: Floats
    gradient: Floats
    pivots: Floats
    inverses: Floats
    clusters: Integers
    identity: Indices
    entries: int
    blocks: Floats
    vectors: Floats
    tallest: int
    panels: Floats
    rows: Indices


@Threaded
def form(begin: int, end: int, address: int) -> None:
    job = read(Forming, address)
    layout = read(Layout, job.layout)
    for chunk in range(begin, end):
        blocks = pointer(job.blocks, chunk * job.entries)
        vectors = pointer(job.vectors, chunk * (3 * layout.size + LANES))
        panel = pointer(job.panels, PANEL_COLUMNS * chunk * job.tallest)
        rows = pointer(job.rows, 2 * chunk * job.tallest)
        stop, width = job.ranges[2 * chunk + 1], 0
        for track in range(job.ranges[2 * chunk], stop):
            has_point, gradient = layout.point_columns[track] >= 0, (0.0, 0.0, 0.0)
            span = layout.spans[track]
            own = pointer(panel, width * span)
            for i in range(3 * span):
                own[i] = 0.0
            if has_point:
                gradient = _eliminate_point(job, layout, track, layout.track_starts[stop])
            _add_pairs(job, layout, track, gradient, blocks, vectors, own, rows)
            width += 3 * has_point
            is_last = track + 1 == stop or width == 3 * _TOGETHER
            if width and (is_last or not _has_columns(layout, track + 1, rows, span)):
                _subtract_panel(job, blocks, panel, rows, span, width)
                width = 0


@inlined
def _has_columns(layout: Layout, track: int, rows: Indices, span: int) -> bool:
    """Whether its reduced columns are these `span` `rows`."""
    if layout.spans[track] != span:
        return False
    n = layout.pairs[PAIR * layout.track_starts[track] + FIRST_PIECE]
    stop = layout.pairs[PAIR * layout.track_starts[track + 1] + FIRST_PIECE]
    while n < stop and rows[layout.pieces[PIECE * n + SLOT]] == layout.pieces[PIECE * n + POSITION]:
        n += 1
    return n == stop


@inlined
def _eliminate_point(job: Forming, layout: Layout, track: int, last_pair: int) -> Triple:
    """Returns L^-1 times its gradient."""
    column, inverse = layout.point_columns[track], pointer(job.inverses, 6 * track)
    xx = xy = yy = xz = yz = zz = gx = gy = gz = 0.0
    for k in range(layout.track_starts[track], layout.track_starts[track + 1]):
        pair = pointer(layout.pairs, PAIR * k)
        prefetch_ahead(job.values, layout.pairs, k, last_pair)
        p, r = pointer(job.values, pair[BASE]), pointer(job.residuals, pair[ROW])
        for i in range(2):
            if i <= pair[SECOND]:
                x, y, z = p[3 * i], p[3 * i + 1], p[3 * i + 2]
                xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
                xz, yz, zz = xz + x * z, yz + y * z, zz + z * z
                gx, gy, gz = gx + x * r[i], gy + y * r[i], gz + z * r[i]
    _factorize_point(job, column, inverse, xx, xy, yy, xz, yz, zz)
    job.gradient[column], job.gradient[column + 1], job.gradient[column + 2] = gx, gy, gz
    return lower_times(inverse, gx, gy, gz)


@inlined
def _add_pairs(
    job: Forming,
    layout: Layout,
    track: int,
    g: Triple,
    blocks: Floats,
    vectors: Floats,
    panel: Floats,
    rows: Indices,
) -> None:
    """Their shares of U, of the reduced columns' vectors, and of the track's panel."""
    inverse, span = pointer(job.inverses, 6 * track), layout.spans[track]
    for k in range(layout.track_starts[track], layout.track_starts[track + 1]):
        pair = pointer(layout.pairs, PAIR * k)
        base, second = pointer(job.values, pair[BASE]), pair[SECOND]
        r, s = job.residuals[pair[ROW]], job.residuals[pair[ROW] + second]
        a = b = (0.0, 0.0, 0.0)
        if layout.point_columns[track] >= 0:
            other = pointer(base, 3 * second)
            a = lower_times(inverse, base[0], base[1], base[2])
            b = lower_times(inverse, other[0], other[1], other[2])
        left = (
            r - (a[0] * g[0] + a[1] * g[1] + a[2] * g[2]),
            s - (b[0] * g[0] + b[1] * g[1] + b[2] * g[2]),
        )
        pieces, weight = range(pair[FIRST_PIECE], pair[PAIR + FIRST_PIECE]), 1.0 * second
        for n in pieces:
            piece = pointer(layout.pieces, PIECE * n)
            own = base, piece, weight, panel, span, vectors, layout.size, r, s
            _add_piece(own + left + a + b)
            position = np.int64(piece[POSITION])
            own_rows, width = pointer(rows, piece[SLOT]), piece[WIDTH]
            for i in range(LANES):
                own_rows[i] = position + i if i < width else own_rows[i]
            cluster = pointer(job.clusters, 3 * position)
            top = pointer(blocks, cluster[2] + position * cluster[1])
            for m in pieces:
                below = pointer(layout.pieces, PIECE * m)
                if position <= below[POSITION] < cluster[0]:
                    _add_outer((top, cluster[1], base, piece, below, weight))


@inlined
def _subtract_panel(
    job: Forming, blocks: Floats, panel: Floats, rows: Indices, height: int, width: int
) -> None:
    """Take its product with itself from each cluster's block."""
    first: Any = np.int64(0)
    while first < height:
        cluster, stop = pointer(job.clusters, 3 * rows[first]), height
        if rows[height - 1] >= cluster[0]:
            stop = first + 1
            while rows[stop] < cluster[0]:
                stop += 1
        target, source = pointer(blocks, cluster[2]), pointer(panel, first)
        own, count = pointer(rows, first), stop - first
        dense.subtract_product(
            target, cluster[1], job.identity, source, height, width, own, count, count
        )
        first = stop


@inlined
def _factorize_point(
    job: Forming,
    column: int,
    inverse: Floats,
    xx: float,
    xy: float,
    yy: float,
    xz: float,
    yz: float,
    zz: float,
) -> None:
    """Damp its block. One that is not definite gets a zero pivot, and its point no step."""
    diagonal, pivots = pointer(job.diagonal, column), pointer(job.pivots, column)
    diagonal[0], diagonal[1], diagonal[2] = xx, yy, zz
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    trace, parallax = xx + yy + zz, job.weak_parallax[0]
    weak = parallax * trace if determinant < parallax * (trace * trace * trace / 8) else 0.0
    for i in range(3):
        scale, absolute = diagonal[i] if diagonal[i] > 0 else 1.0, job.absolute[column + i] + weak
        pivots[i] = diagonal[i] + (job.relative[column + i] * scale + absolute)
        job.weak[column + i] = weak
    a = 1 / np.sqrt(pivots[0])
    second = pivots[1] - (xy * a) ** 2
    b = 1 / np.sqrt(second)
    across = (yz - xy * a * xz * a) * b
    third = pivots[2] - (xz * a) ** 2 - across * across
    c = 1 / np.sqrt(third)
    inverse[0], inverse[1], inverse[2] = a, -xy * a * a * b, b
    inverse[3], inverse[4], inverse[5] = -(xz * a * a + across * inverse[1]) * c, -across * b * c, c
    pivots[0], pivots[1], pivots[2] = 1.0, second / pivots[1], third / pivots[2]
    if not third > 0:
        pivots[1] = pivots[2] = 0.0
        for i in range(6):
            inverse[i] = 0.0


@inlined
def lower_times(m: Floats, x: float, y: float, z: float) -> Triple:
    """For a lower triangle whose rows lie end to end."""
    return m[0] * x, m[1] * x + m[2] * y, m[3] * x + m[4] * y + m[5] * z


@emitted
def _add_piece(
    code: Code,
    base: Value,
    piece: Value,
    weight: Value,
    panel: Value,
    span: Value,
    vectors: Value,
    size: Value,
    *numbers: Value,
) -> None:
    """`numbers` has, for both rows, the residual, the reduced one, and the point's block times L^-T."""
    upper, lower, mask = load_piece(code, base, piece)
    lower *= weight
    sums = [vectors + (piece[POSITION] + size * k) for k in range(3)]
    sums += [panel + (piece[SLOT] + span * k) for k in range(3)]
    factors = [
        (upper, lower),
        numbers[:2],
        numbers[2:4],
        *zip(numbers[4:7], numbers[7:], strict=True),
    ]
    results = [
        code.load(at, mask) + upper * a + lower * b
        for at, (a, b) in zip(sums, factors, strict=True)
    ]
    for at, result in zip(sums, results, strict=True):
        code.store(at, result, mask)


@emitted
def _add_outer(
    code: Code, top: Value, height: Value, base: Value, piece: Value, below: Value, weight: Value
) -> None:
    """Add `below`' `piece` to the columns that start at `top`."""
    upper, lower, mask = load_piece(code, base, below)
    lower *= weight
    first, corner = base + piece[OFFSET], top + below[POSITION]
    second = first + piece[PITCH]
    for width in code.each(piece[WIDTH], range(1, LANES + 1)):
        places = [corner + height * j for j in range(width)]
        results = [
            code.load(at, mask) + upper * first[j] + lower * second[j]
            for j, at in enumerate(places)
        ]
        for at, result in zip(places, results, strict=True):
            code.store(at, result, mask)
