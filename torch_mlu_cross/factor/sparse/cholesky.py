"""Supernodal Cholesky factorisation of the normal equations of a block-row matrix."""

import numpy as np

from .analysis import Analysis, find
from .block_rows import Pattern
from .compiled import (
    LOWER,
    PLAIN,
    RIGHT,
    TRANSPOSED,
    dpotrf,
    dsyrk,
    dtrsm,
    inlined,
    kernel,
    unsigned,
)
from .products import Arrays, read_row
from .triangle import Damping, Triangle

# Added to a diagonal entry, this holds its scalar still to far below rounding.
HELD = 1e150
# A panel narrower than this, or an update with fewer products, is done faster without BLAS.
_BLAS_WIDTH, _BLAS_PRODUCTS = 13, 2000


def factorize(
    analysis: Analysis,
    values: np.ndarray,
    damping: Damping,
    spent: Triangle | None = None,
) -> Triangle:
    """Factorise the damped J'J.

    The memory of a `spent` triangle is taken over, which saves its page faults.
    """
    return factorize_sum(analysis, [(analysis.pattern, values, values)], damping, spent)


def factorize_sum(
    analysis: Analysis,
    terms: list[tuple[Pattern, np.ndarray, np.ndarray]],
    damping: Damping,
    spent: Triangle | None = None,
) -> Triangle:
    """The same for a sum of symmetric products A'B, whose patterns may differ in row heights."""
    panels = spent.panels if spent else np.empty((len(terms[0][1]), analysis.entries))
    panels.fill(0.0)
    for pattern, left, right in terms:
        where = (analysis.position, analysis.targets, analysis.longest_row)
        _assemble(pattern.arrays, left, right, *where, panels)
    diagonal = panels[:, analysis.diagonal_entries]
    damped = diagonal + damping.in_order(analysis).of(diagonal)
    panels[:, analysis.diagonal_entries] = damped
    sound = _factorize(analysis.layout, analysis.deepest, panels)
    return Triangle.of(analysis, panels, diagonal, damped, sound)


@kernel
def _assemble(
    pattern: Arrays,
    lefts: np.ndarray,
    rights: np.ndarray,
    position: np.ndarray,
    targets: np.ndarray,
    longest_row: int,
    panels: np.ndarray,
) -> None:
    col_ind, num_nz, heights, widths, _ = pattern
    columns, starts = np.full(longest_row, 0), np.full(longest_row, 0)
    for graph in range(len(panels)):
        left, right, factor = lefts[graph], rights[graph], panels[graph]
        run, at, pair = np.int64(0), 0, 0
        for height in heights:
            count, run = read_row(col_ind, num_nz, run, columns)
            for p in range(count):
                starts[p] = at
                at += height * widths[columns[p]]
                for q in range(p + 1):
                    target, pitch = targets[pair, 0], targets[pair, 1]
                    pair += 1
                    if target < 0:
                        continue
                    low, high = (p, q) if position[columns[p]] > position[columns[q]] else (q, p)
                    tall, wide = widths[columns[low]], widths[columns[high]]
                    # A factor that names one variable twice adds a product and its transpose.
                    for _ in range(2 if p != q and columns[p] == columns[q] else 1):
                        where = (starts[low], starts[high], target, pitch)
                        # Constant sizes let the compiler unroll the commonest blocks.
                        square = tall if tall == wide == height else 0
                        if square == 6:
                            _add_product(left, right, factor, where, 6, 6, 6)
                        elif square == 3:
                            _add_product(left, right, factor, where, 3, 3, 3)
                        elif square == 2:
                            _add_product(left, right, factor, where, 2, 2, 2)
                        elif square == 1:
                            _add_product(left, right, factor, where, 1, 1, 1)
                        elif height == 2 and tall == wide == 3:
                            _add_product(left, right, factor, where, 2, 3, 3)
                        elif height == 2:
                            _add_product(left, right, factor, where, 2, tall, wide)
                        else:
                            _add_product(left, right, factor, where, height, tall, wide)
                        low, high = high, low


@inlined
def _add_product(
    left: np.ndarray,
    right: np.ndarray,
    factor: np.ndarray,
    at: tuple[int, int, int, int],
    height: int,
    tall: int,
    wide: int,
) -> None:
    """Add A' B to a panel. A diagonal block gets its upper half too, which nothing reads."""
    a, b, target, pitch = at
    for j in range(wide):
        for i in range(tall):
            total = 0.0
            for k in range(height):
                total += left[unsigned(a + k * tall + i)] * right[unsigned(b + k * wide + j)]
            factor[unsigned(target + j * pitch + i)] += total


@kernel
def _factorize(layout: Arrays, deepest: int, panels: np.ndarray) -> np.ndarray:
    """Right-looking: finish a panel, then take its outer product from the panels above it.

    Returns which columns are sound. A panel that is not definite becomes the identity, so that the
    parts of the matrix that have nothing to do with it are factorised all the same.
    """
    column_starts, row_starts, panel_starts, rows, node_of = layout
    sound = np.full((len(panels), len(node_of)), True)
    update, place = np.empty(deepest * deepest), np.full(deepest, 0)
    status = np.full(1, np.int32(0))
    for graph in range(len(panels)):
        factor = panels[graph]
        for node in range(len(column_starts) - 1):
            start, width = panel_starts[node], column_starts[node + 1] - column_starts[node]
            height = row_starts[node + 1] - row_starts[node]
            depth, below = height - width, row_starts[node] + width
            if not _finish_panel(factor, start, width, height, status):
                for i in range(width * height):
                    factor[start + i] = i % (height + 1) == 0
                for j in range(width):
                    sound[graph, column_starts[node] + j] = False
                continue
            _outer_product(factor, start + width, width, depth, height, update)

            j = 0
            while j < depth:
                above = node_of[rows[below + j]]
                first, end = row_starts[above], row_starts[above + 1]
                at = first + rows[below + j] - column_starts[above]
                for i in range(j, depth):
                    if rows[unsigned(at)] != rows[unsigned(below + i)]:
                        at = find(rows, at, end, rows[below + i])
                    place[unsigned(i)] = at - first
                    at += 1
                while j < depth and rows[below + j] < column_starts[above + 1]:
                    column, source = panel_starts[above] + place[j] * (end - first), j * depth
                    for i in range(j, depth):
                        factor[unsigned(column + place[unsigned(i)])] -= update[
                            unsigned(source + i)
                        ]
                    j += 1
    return sound


@kernel
def _finish_panel(
    factor: np.ndarray, start: int, width: int, height: int, status: np.ndarray
) -> bool:
    """Factorise the square on top and divide the rows below by it. False if it is not definite."""
    if width >= _BLAS_WIDTH:
        top, rest = factor[start:], factor[start + width :]
        dpotrf((LOWER, width, top, height, status))
        if status[0] == 0 and height > width:
            depth = height - width
            dtrsm((RIGHT, LOWER, TRANSPOSED, PLAIN, depth, width, 1.0, top, height, rest, height))
        return status[0] == 0
    for j in range(width):
        column = start + j * height
        for k in range(j):
            earlier = start + k * height
            weight = factor[unsigned(earlier + j)]
            for i in range(j, height):
                factor[unsigned(column + i)] -= weight * factor[unsigned(earlier + i)]
        if not factor[column + j] > 0:
            return False
        scale = 1 / np.sqrt(factor[column + j])
        for i in range(j, height):
            factor[unsigned(column + i)] *= scale
    return True


@kernel
def _outer_product(
    factor: np.ndarray, start: int, width: int, depth: int, pitch: int, out: np.ndarray
) -> None:
    """The lower triangle of B B', for the `depth` by `width` block B at `start`."""
    if width * depth * depth >= _BLAS_PRODUCTS:
        dsyrk((LOWER, PLAIN, depth, width, 1.0, factor[start:], pitch, 0.0, out, depth))
        return
    for j in range(depth):
        for i in range(j, depth):
            total = 0.0
            for k in range(width):
                column = start + k * pitch
                total += factor[unsigned(column + i)] * factor[unsigned(column + j)]
            out[unsigned(j * depth + i)] = total
