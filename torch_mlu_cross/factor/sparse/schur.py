"""The Schur complement S = U - W V^-1 W' that is left of J'J when its points are eliminated.

V is block diagonal, with a block for each point. One pass over the tracks factorises those, and
forms the diagonal blocks of S for any *clusters* of its columns: all of S, if they are one cluster.
Another pass multiplies by S without forming it. Neither stores W.

The tracks are cut into chunks, whose number does not depend on that of the threads. Each chunk sums
into memory of its own, and the chunks are added in order. So the bits are the same on any number.
"""

from typing import Any, NamedTuple

import numpy as np

from . import dense, threads
from .block_rows import starts_of
from .compiled import Floats, Indices, Integers, inlined, pointer
from .emitter import LANES, Code, Value, emitted
from .threads import Threaded, contiguous, read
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
    Tracks,
)

_MOST_CHUNKS = 16
# As long as so many flops: a pass over a pair, and clearing and adding an entry of a chunk's sums.
PAIR_WORK, _ENTRY_WORK = 1000, 200
# The pairs may lie anywhere in the values, so each is fetched this many turns early.
_AHEAD = 8
# The panels of so many neighbours with the same reduced columns are subtracted as one.
_TOGETHER = 8
# Python hears a signal only between two calls. This much work takes about a tenth of a second.
_WORK_OF_A_CALL = 4 * 10**9

_Triple = tuple[float, float, float]


class Plan:
    """For clusters that are the reduced scalar columns between two `bounds`."""

    def __init__(self, tracks: Tracks, bounds: np.ndarray) -> None:
        self.tracks, self.bounds, layout = tracks, bounds, tracks.layout
        sizes = np.diff(bounds)
        self.block_starts = starts_of(sizes**2)
        # For each column its cluster's end and size, and where the entry (0, 0) of S would be.
        origins = self.block_starts[:-1] - bounds[:-1] * (sizes + 1)
        self.clusters = np.stack([bounds[1:], sizes, origins], 1).repeat(sizes, 0)
        self.identity = np.arange(layout.size, dtype=np.int32)
        self.tallest = int(layout.spans.max(initial=0)) + dense.PADDING
        self.longest = int(np.diff(layout.track_starts).max(initial=0))
        passes = PAIR_WORK * np.diff(layout.track_starts)
        products = 6 * layout.spans * np.minimum(layout.spans, sizes.max(initial=0))
        self.forming = _Chunks(tracks, 3 * passes + products, self.block_starts[-1])
        self.multiplying = _Chunks(tracks, passes, layout.size)


class _Chunks:
    def __init__(self, tracks: Tracks, work: np.ndarray, entries: int) -> None:
        self.work = float(work.sum())
        most = min(self.work / threads.WORK_FOR_A_THREAD, self.work / (_ENTRY_WORK * entries + 1))
        self.count = min(2 ** int(np.log2(max(most, 1))), _MOST_CHUNKS)
        self._calls = 1 + int(self.work // _WORK_OF_A_CALL)
        bounds = tracks.chunks(work, self.count * self._calls)
        ranges = np.stack([bounds[:-1], bounds[1:]], 1).reshape(self.count, self._calls, 2)
        self.ranges = np.ascontiguousarray(ranges.swapaxes(0, 1))

    def run(self, kernel: Threaded, job: "_Forming | _Multiplying") -> None:
        count = min(self.count, threads.count_for(self.work))
        for ranges in self.ranges:
            kernel(job._replace(ranges=ranges), self.count, count)


class Complement:
    """Of one graph's damped J'J. The damping is as in `Damping`, for each of J's columns.

    Attributes:
        diagonal, gradient: of the undamped J'J, and J'r, for all the columns.
        weak: the further damping of points whose rays have a squared parallax below `weak_parallax`:
            that times the trace of their block.
        pivots: as in `Triangle`, for the points' columns. The others have 1.
        added: the damping of the reduced columns, which `blocks` and `times` leave out.
        blocks: each cluster's, column-major and end to end. Only the lower triangles count.
        reduced_gradient: what is left of J'r when the points are eliminated.
    """

    def __init__(
        self,
        plan: Plan,
        values: np.ndarray,
        residuals: np.ndarray,
        relative: np.ndarray,
        absolute: np.ndarray,
        weak_parallax: float,
    ) -> None:
        self.plan, self._values, tracks = plan, contiguous(values), plan.tracks
        columns, size, chunks = len(relative), tracks.layout.size, plan.forming
        assert len(residuals) == tracks.pattern.row_starts[-1]
        assert len(absolute) == columns == tracks.pattern.column_starts[-1]
        self.diagonal, self.gradient, self.weak = np.zeros((3, columns))
        self.pivots, self._inverses = np.ones(columns), np.empty((len(tracks), 6))
        blocks = np.zeros((chunks.count, plan.block_starts[-1]))
        # The pad keeps two threads off one cache line.
        vectors = np.zeros((chunks.count, 3 * size + LANES))
        job = _Forming(
            tracks.table.address,
            chunks.ranges,
            self._values,
            contiguous(residuals),
            contiguous(relative),
            contiguous(absolute),
            np.array([weak_parallax]),
            self.weak,
            self.diagonal,
            self.gradient,
            self.pivots,
            self._inverses,
            plan.clusters,
            plan.identity,
            blocks.shape[1],
            blocks,
            vectors,
            plan.tallest,
            np.zeros((chunks.count, 3 * _TOGETHER + 1, plan.tallest)),
            np.empty((chunks.count, 2, plan.tallest), np.int32),
        )
        chunks.run(_form, job)
        self.blocks, sums = _total(blocks), _total(vectors)[: 3 * size].reshape(3, size)
        at = tracks.scalars
        self.diagonal[at], self.gradient[at], self.reduced_gradient = sums
        self.added = relative[at] * np.where(sums[0] > 0, sums[0], 1.0) + absolute[at]

    def times(self, x: np.ndarray) -> np.ndarray:
        """S x."""
        return self._multiply(x, None, True)

    def reduced(self, right: np.ndarray) -> np.ndarray:
        """The right side for S, given that for all the columns."""
        scalars = self.plan.tracks.scalars
        return np.asarray(
            right[scalars] - self._multiply(np.zeros(len(scalars)), right.copy(), True)
        )

    def completed(self, x: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The solution for all the columns, given S's. Those that are not free get zero."""
        tracks, solution = self.plan.tracks, np.zeros(len(right))
        self._multiply(x, right, False, solution)
        solution[tracks.scalars] = x
        return solution

    def _multiply(
        self,
        x: np.ndarray,
        right: np.ndarray | None,
        sums: bool,
        solution: np.ndarray | None = None,
    ) -> np.ndarray:
        plan, chunks = self.plan, self.plan.multiplying
        assert len(x) == plan.tracks.layout.size
        products = np.zeros((chunks.count, len(x) + LANES))
        job = _Multiplying(
            plan.tracks.table.address,
            chunks.ranges,
            self._values,
            self._inverses,
            contiguous(x),
            right is not None,
            contiguous(x if right is None else right),
            sums,
            products if solution is None else solution,
            products,
            2 * plan.longest + LANES,
            np.empty((chunks.count, 2 * plan.longest + LANES)),
        )
        chunks.run(_multiply, job)
        return _total(products)[: len(x)]


def _total(shares: np.ndarray) -> np.ndarray:
    total = shares[0].copy() if len(shares) > 1 else shares[0]
    for share in shares[1:]:
        total += share
    return total


class _Forming(NamedTuple):
    """
    Attributes:
        inverses: for each track, the rows of the inverse of its point's Cholesky factor L.
        blocks, vectors, panels, rows: each chunk's own. A panel is W L^-T of a few like tracks,
            and `rows` has their reduced columns.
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
def _form(begin: int, end: int, address: int) -> None:
    job = read(_Forming, address)
    layout = read(Layout, job.layout)
    for chunk in range(begin, end):
        blocks = pointer(job.blocks, chunk * job.entries)
        vectors = pointer(job.vectors, chunk * (3 * layout.size + LANES))
        panel = pointer(job.panels, (3 * _TOGETHER + 1) * chunk * job.tallest)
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
def _eliminate_point(job: _Forming, layout: Layout, track: int, last_pair: int) -> _Triple:
    """Returns L^-1 times its gradient."""
    column, inverse = layout.point_columns[track], pointer(job.inverses, 6 * track)
    xx = xy = yy = xz = yz = zz = gx = gy = gz = 0.0
    for k in range(layout.track_starts[track], layout.track_starts[track + 1]):
        pair = pointer(layout.pairs, PAIR * k)
        _prefetch(job.values, layout.pairs, min(k + _AHEAD, last_pair))
        p, r = pointer(job.values, pair[BASE]), pointer(job.residuals, pair[ROW])
        for i in range(2):
            if i <= pair[SECOND]:
                x, y, z = p[3 * i], p[3 * i + 1], p[3 * i + 2]
                xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
                xz, yz, zz = xz + x * z, yz + y * z, zz + z * z
                gx, gy, gz = gx + x * r[i], gy + y * r[i], gz + z * r[i]
    _factorize_point(job, column, inverse, xx, xy, yy, xz, yz, zz)
    job.gradient[column], job.gradient[column + 1], job.gradient[column + 2] = gx, gy, gz
    return _lower_times(inverse, gx, gy, gz)


@inlined
def _add_pairs(
    job: _Forming,
    layout: Layout,
    track: int,
    g: _Triple,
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
            a = _lower_times(inverse, base[0], base[1], base[2])
            b = _lower_times(inverse, other[0], other[1], other[2])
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
    job: _Forming, blocks: Floats, panel: Floats, rows: Indices, height: int, width: int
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
    job: _Forming,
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
def _lower_times(m: Floats, x: float, y: float, z: float) -> _Triple:
    return m[0] * x, m[1] * x + m[2] * y, m[3] * x + m[4] * y + m[5] * z


@inlined
def _prefetch(values: Floats, pairs: Integers, pair: int) -> None:
    """A pose's block comes before the point's, and the intrinsics' after it."""
    dense.prefetch((pointer(values, pairs[PAIR * pair + BASE] - 12), 32))


def _rows_of(code: Code, base: Value, piece: Value) -> tuple[Value, Value, object]:
    mask, first = code.mask(piece[WIDTH]), base + piece[OFFSET]
    return code.load(first, mask), code.load(first + piece[PITCH], mask), mask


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
    upper, lower, mask = _rows_of(code, base, piece)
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
    upper, lower, mask = _rows_of(code, base, below)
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


class _Multiplying(NamedTuple):
    """With y = J x and p = V^-1 (right - J' y) for each point, it sums J' (y + J p) or writes p.

    Attributes:
        products, images: each chunk's sums, and its y of one track.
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
def _multiply(begin: int, end: int, address: int) -> None:
    job = read(_Multiplying, address)
    layout = read(Layout, job.layout)
    for chunk in range(begin, end):
        products = pointer(job.products, chunk * (layout.size + LANES))
        last_pair = layout.track_starts[job.ranges[2 * chunk + 1]]
        for track in range(job.ranges[2 * chunk], job.ranges[2 * chunk + 1]):
            first, stop = layout.track_starts[track], layout.track_starts[track + 1]
            column, images = (
                layout.point_columns[track],
                pointer(job.images, chunk * job.room - 2 * first),
            )
            x = y = z = 0.0
            if job.has_right and column >= 0:
                x, y, z = job.right[column], job.right[column + 1], job.right[column + 2]
            for k in range(first, stop):
                pair, image = pointer(layout.pairs, PAIR * k), pointer(images, 2 * k)
                _prefetch(job.values, layout.pairs, min(k + _AHEAD, last_pair))
                p, pieces = (
                    pointer(job.values, pair[BASE]),
                    pointer(layout.pieces, PIECE * pair[FIRST_PIECE]),
                )
                _gather((image, p, pieces, pair[PAIR + FIRST_PIECE] - pair[FIRST_PIECE], job.x))
                if column >= 0:
                    q, r, s = pointer(p, 3 * pair[SECOND]), image[0], image[1] * pair[SECOND]
                    x, y, z = (
                        x - (p[0] * r + q[0] * s),
                        y - (p[1] * r + q[1] * s),
                        z - (p[2] * r + q[2] * s),
                    )
            if column >= 0:
                m = pointer(job.inverses, 6 * track)
                x, y, z = _lower_times(m, x, y, z)
                x, y, z = m[0] * x + m[1] * y + m[3] * z, m[2] * y + m[4] * z, m[5] * z
                if not job.sums:
                    job.solution[column], job.solution[column + 1], job.solution[column + 2] = (
                        x,
                        y,
                        z,
                    )
            for k in range(first, stop if job.sums else first):
                pair, r, s = pointer(layout.pairs, PAIR * k), images[2 * k], images[2 * k + 1]
                p, pieces = (
                    pointer(job.values, pair[BASE]),
                    pointer(layout.pieces, PIECE * pair[FIRST_PIECE]),
                )
                if column >= 0:
                    q = pointer(p, 3 * pair[SECOND])
                    r, s = (
                        r + (p[0] * x + p[1] * y + p[2] * z),
                        s + (q[0] * x + q[1] * y + q[2] * z),
                    )
                count = pair[PAIR + FIRST_PIECE] - pair[FIRST_PIECE]
                _scatter((products, p, pieces, count, r, s * pair[SECOND]))


@emitted
def _gather(code: Code, image: Value, base: Value, pieces: Value, count: Value, x: Value) -> None:
    sums = code.sums(2)
    with code.loop(0, count) as n:
        piece = pieces + n * PIECE
        *rows, mask = _rows_of(code, base, piece)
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
        upper, lower, mask = _rows_of(code, base, piece)
        at = products + piece[POSITION]
        code.store(at, code.load(at, mask) + upper * r + lower * s, mask)
