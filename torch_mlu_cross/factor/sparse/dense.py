"""The dense arithmetic of elimination, for compiled code. It takes pointers, and uses no BLAS.

A panel is column-major, with the square of its own columns on top, of which only the lower
triangle counts. Its `height` is also the step from column to column. Columns are taken in *groups*
of 6, 3 or 1, and rows in *strips* of at most one vector. Every sum has a fixed order.

Most panels are a few columns wide, where a call to BLAS costs more than the arithmetic does. BLAS
would also have to write a product out before it could be scattered.
"""

import numpy as np

from ..._numba_internals import target_features
from .compiled import Floats, Indices, helper, inlined, pointer, stack
from .emitter import LANES, Code, Value, emitted

# `subtract_product` reads whole vectors, so this many entries must exist after a source.
PADDING = LANES
_GROUPS = (6, 3, 1)
# A tile has a sum for each strip and column, in 24 of AVX-512's 32 registers, or in 12 of 16.
_TILE_STRIPS = (4, 2, 1) if "+avx512f" in target_features() else (2, 1)
_TALLEST_TILE = _TILE_STRIPS[0]
# As many rows of a source stay in the cache while all of its columns use them.
_CHUNK_STRIPS = 16
_CHUNK_SIZE = 3 * _CHUNK_STRIPS


@inlined
def group_size(columns: int) -> int:
    """How many of the remaining `columns` to take next."""
    return 6 if columns >= 6 else 3 if columns >= 3 else 1


@inlined
def add_product(
    target: Floats, height: int, a: Floats, tall: int, b: Floats, wide: int, depth: int
) -> None:
    """Add A'B to a panel. A is `depth` by `tall`, B is `depth` by `wide`, and both are row-major."""
    j = 0
    while j < wide:
        group, i = group_size(wide - j), 0
        while i < tall:
            at, left, right = pointer(target, j * height + i), pointer(a, i), pointer(b, j)
            _add_tile((at, height, left, tall, right, wide, depth, tall - i, group))
            i += LANES
        j += group


@helper
def subtract_product(
    target: Floats,
    height: int,
    place: Indices,
    source: Floats,
    pitch: int,
    width: int,
    rows: Indices,
    count: int,
    columns: int,
) -> None:
    """Take the first `columns` columns of S S' from a panel, on and below the diagonal.

    S is `count` by `width`, and column-major with a step of `pitch`. Its row i belongs to row
    `place[rows[i]]` of the panel, and those places rise. What is above the diagonal may change too.
    """
    # For each strip its first row in the source, its first in the panel, and its length.
    strips, i = stack(_CHUNK_SIZE), 0
    while i < count:
        end = 0
        while i < count and end < _CHUNK_SIZE:
            at, length = place[rows[i]], min(LANES, count - i)
            if place[rows[i + length - 1]] != at + length - 1:
                length = 1
                while place[rows[i + length]] == at + length:
                    length += 1
            strips[end], strips[end + 1], strips[end + 2] = i, at, length
            i += length
            end += 3
        j = first = 0
        while j < min(columns, i):
            group = group_size(columns - j)
            while strips[first] + strips[first + 2] <= j:
                first += 3
            strip = first
            while strip < end:
                left = end - strip
                tall = _TALLEST_TILE if left >= 3 * _TALLEST_TILE else 2 if left >= 6 else 1
                own, right = pointer(strips, strip), pointer(source, j)
                where = pointer(rows, j)
                _subtract_tile(
                    (target, height, place, where, source, right, pitch, width, own, tall, group)
                )
                strip += 3 * tall
            j += group


@inlined
def factorize(panel: Floats, height: int, width: int, place: Indices, rows: Indices) -> bool:
    """Cholesky of the top square, by which the rest is divided. False if it is not definite.

    `place[rows[i]]` must be i.
    """
    j = np.int64(0)  # For a plain 0, Numba would compile `subtract_product` a second time.
    while j < width:
        group, corner = group_size(width - j), pointer(panel, j * height + j)
        if j:
            done, own = pointer(panel, j), pointer(rows, j)
            subtract_product(panel, height, place, done, height, j, own, height - j, group)
        _factorize_group((corner, height, height - j, group))
        # A pivot that is not positive leaves a zero or a NaN, which spreads to the group's last.
        if not corner[(group - 1) * (height + 1)] > 0:
            return False
        j += group
    return True


@inlined
def substitute_forward(panel: Floats, height: int, width: int, x: Floats) -> None:
    """For a panel [D; B] and x = [u; v], make u = D^-1 u, and then v = v - B u."""
    _stream((panel, height * width, 1))
    j = 0
    while j < width:
        group = group_size(width - j)
        _forward_group((pointer(panel, j * height + j), height, height - j, pointer(x, j), group))
        j += group


@inlined
def substitute_backward(panel: Floats, height: int, width: int, x: Floats) -> None:
    """Likewise, make u = D'^-1 (u - B' v)."""
    _stream((pointer(panel, height * width - 1), height * width, -1))
    j = width
    while j > 0:
        group = group_size(j)
        j -= group
        _backward_group((pointer(panel, j * height + j), height, height - j, pointer(x, j), group))


@emitted
def prefetch(code: Code, first: Value, count: Value) -> None:
    """Ask for every eighth of `count` entries that will soon be read. Floats fill a line so."""
    with code.loop(0, count, 8) as i:
        code.prefetch(first + i)


@emitted
def _stream(code: Code, first: Value, count: Value, direction: Value) -> None:
    """Bring a panel into the cache in one sweep, in the direction in which the next one lies.

    The processor runs ahead of that, as it does not of several short columns side by side. It
    halves the time of a substitution whose factor is larger than the cache.
    """
    with code.loop(0, count, 8) as i:
        code.touch(first + i * direction)


@emitted
def dot(code: Code, a: Value, b: Value, count: Value) -> Value:
    """Of `count` entries."""
    return _dots(code, [a], b, 0, count)[0]


@emitted
def scale(code: Code, target: Value, source: Value, factor: Value, count: Value) -> None:
    """Write `count` entries of the source, times the factor."""
    with code.loop(0, count, LANES) as i:
        mask = code.mask(count - i)
        code.store(target + i, code.load(source + i, mask) * factor, mask)


@emitted
def _add_tile(
    code: Code,
    target: Value,
    height: Value,
    a: Value,
    tall: Value,
    b: Value,
    wide: Value,
    depth: Value,
    rows: Value,
    group: Value,
) -> None:
    mask = code.mask(rows)
    for size in code.each(group, _GROUPS):
        sums = code.sums(size)
        with code.loop(0, depth) as k:
            left = code.load(a + k * tall, mask)
            for j, own in enumerate(sums):
                own[0] += left * (b + k * wide)[j]
        # A load that overlaps an earlier store would wait for it, even where that is masked off.
        results = [code.load(target + height * j, mask) + sums[j][0] for j in range(size)]
        for j, result in enumerate(results):
            code.store(target + height * j, result, mask)


@emitted
def _subtract_tile(
    code: Code,
    target: Value,
    height: Value,
    place: Value,
    columns: Value,
    a: Value,
    b: Value,
    pitch: Value,
    depth: Value,
    strips: Value,
    tall: Value,
    group: Value,
) -> None:
    for size in code.each(group, _GROUPS):
        for count in code.each(tall, _TILE_STRIPS):
            sums = [code.sums(size) for _ in range(count)]
            firsts = [a + strips[3 * s] for s in range(count)]
            with code.loop(0, depth) as k:
                lefts = [code.load(first + k * pitch) for first in firsts]
                for j in range(size):
                    right = (b + k * pitch)[j]
                    for own, left in zip(sums, lefts, strict=True):
                        own[j][0] += left * right
            tops = [target + height * place[columns[j]] for j in range(size)]
            results = []
            for s, own in enumerate(sums):
                mask = code.mask(strips[3 * s + 2])
                for top, product in zip(tops, own, strict=True):
                    at = top + strips[3 * s + 1]
                    results.append((at, code.load(at, mask) - product[0], mask))
            for result in results:
                code.store(*result)


@emitted
def _factorize_group(code: Code, corner: Value, height: Value, rows: Value, group: Value) -> None:
    for size in code.each(group, _GROUPS):
        columns = [corner + height * j for j in range(size)]
        lower, scales = dict[tuple[int, int], Value](), list[Value]()
        for j, column in enumerate(columns):
            for i in range(j, size):
                entry = column[i]
                for k in range(j):
                    entry -= lower[i, k] * lower[j, k]
                if i == j:
                    column[j] = root = code.sqrt(entry)
                    scales.append(code.number(1) / root)
                else:
                    column[i] = lower[i, j] = entry * scales[j]
        with code.loop(size, rows, LANES) as top:
            mask = code.mask(rows - top)
            vectors = [code.load(column + top, mask) for column in columns]
            for j, column in enumerate(columns):
                for k in range(j):
                    vectors[j] -= vectors[k] * lower[j, k]
                vectors[j] *= scales[j]
                code.store(column + top, vectors[j], mask)


@emitted
def _forward_group(
    code: Code, corner: Value, height: Value, rows: Value, x: Value, group: Value
) -> None:
    for size in code.each(group, _GROUPS):
        columns, known = [corner + height * j for j in range(size)], list[Value]()
        for j in range(size):
            entry = x[j]
            for k in range(j):
                entry -= columns[k][j] * known[k]
            known.append(entry * (code.number(1) / columns[j][j]))
            x[j] = known[j]
        with code.loop(size, rows, LANES) as i:
            mask = code.mask(rows - i)
            vector = code.load(x + i, mask)
            for column, weight in zip(columns, known, strict=True):
                vector -= code.load(column + i, mask) * weight
            code.store(x + i, vector, mask)


@emitted
def _backward_group(
    code: Code, corner: Value, height: Value, rows: Value, x: Value, group: Value
) -> None:
    for size in code.each(group, _GROUPS):
        columns, known = [corner + height * j for j in range(size)], dict[int, Value]()
        below = _dots(code, columns, x, size, rows)
        for j in reversed(range(size)):
            entry = x[j] - below[j]
            for k, value in known.items():
                entry -= columns[j][k] * value
            x[j] = known[j] = entry * (code.number(1) / columns[j][j])


def _dots(code: Code, columns: list[Value], x: Value, start: int, stop: Value) -> list[Value]:
    sums = code.sums(len(columns))
    with code.loop(start, stop, LANES) as i:
        mask = code.mask(stop - i)
        vector = code.load(x + i, mask)
        for own, column in zip(sums, columns, strict=True):
            own[0] += code.load(column + i, mask) * vector
    return [code.total(own[0]) for own in sums]
