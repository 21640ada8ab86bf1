"""Elimination by Householder QR, variable by variable. It never forms the normal equations.

The rows that touch a variable are gathered into a dense front and made triangular. The top of the
front is that variable's part of R, and the rest goes on as a new factor on its neighbours.
Variables with the same neighbours share a front. R' has the layout of the Cholesky factor.
"""

import numpy as np

from . import products
from .analysis import Analysis, find
from .block_rows import starts_of
from .compiled import dgeqrf, kernel
from .products import Arrays, read_row
from .triangle import Damping, Triangle


def factorize(
    analysis: Analysis,
    values: np.ndarray,
    residuals: np.ndarray,
    damping: Damping,
) -> tuple[Triangle, np.ndarray]:
    """R', and the x that minimises `|J x + residuals|`. Damping is by added rows."""
    pattern = analysis.pattern
    squares = products.transposed_times(pattern, values**2, np.ones(residuals.shape))
    diagonal = squares.take(analysis.scalars, 1)
    added = damping.in_order(analysis).of(diagonal)
    panels, projected = np.zeros((len(values), analysis.entries)), np.zeros(diagonal.shape)
    _factorize(
        pattern.arrays,
        _rows_by_front(analysis),
        analysis.position,
        analysis.layout,
        analysis.longest_row,
        (values, -residuals, np.ascontiguousarray(np.sqrt(added)), panels, projected),
    )
    triangle = Triangle.of(analysis, panels, diagonal, diagonal + added, True)
    return triangle, triangle.substitute(projected, forward=False)


def _rows_by_front(analysis: Analysis) -> Arrays:
    """Where each front's block rows start in their list, the list, and where each row's data is."""
    pattern = analysis.pattern
    rows, columns = pattern.blocks
    first_block = np.searchsorted(rows, np.arange(len(pattern.heights)))
    node_of = np.append(analysis.layout[4], len(analysis.layout[0]) - 1)
    # A row goes to its earliest variable. One that has only fixed ones goes past the last front.
    front = np.minimum.reduceat(node_of[analysis.position[columns]], first_block)
    order = np.argsort(front, kind="stable")
    return (
        np.searchsorted(front[order], np.arange(len(analysis.layout[0]))),
        order,
        np.append(0, np.flatnonzero(pattern.num_nz > 0) + 1),
        starts_of(pattern.heights[rows] * pattern.widths[columns])[first_block],
        pattern.row_starts,
    )


@kernel
def _factorize(
    pattern: Arrays,
    by_front: Arrays,
    position: np.ndarray,
    layout: Arrays,
    longest_row: int,
    data: Arrays,
) -> None:
    col_ind, num_nz, heights, widths, _ = pattern
    front_starts, order, first_run, first_value, first_residual = by_front
    column_starts, row_starts, panel_starts, rows, node_of = layout
    columns, tallest_row = np.full(longest_row, 0), heights.max() if len(heights) else 0
    for graph in range(len(data[0])):
        values, right, damping = data[0][graph], data[1][graph], data[2][graph]
        factor, projected = data[3][graph], data[4][graph]
        # The finished fronts whose lower rows wait for their parent, and those nodes.
        waiting, waiting_nodes = [np.zeros((0, 0))], [-1]
        for node in range(len(column_starts) - 1):
            low, high = row_starts[node], row_starts[node + 1]
            size, width = high - low, column_starts[node + 1] - column_starts[node]
            # The front is held transposed, so that it is column-major. It has room for a few
            # triangles, and is reduced whenever it fills up.
            front, used = np.zeros((size + 1, 3 * size + tallest_row)), np.int64(0)
            for j in range(width):
                if damping[column_starts[node] + j] > 0:
                    front[j, used] = damping[column_starts[node] + j]
                    used += 1

            while len(waiting) > 1:
                child = waiting_nodes[-1]
                below = row_starts[child] + column_starts[child + 1] - column_starts[child]
                if node_of[rows[below]] != node:
                    break
                rest, _ = waiting.pop(), waiting_nodes.pop()
                if used + rest.shape[1] > front.shape[1]:
                    used = _reduce(front, used)
                for j in range(len(rest)):
                    at = find(rows, low, high, rows[below + j]) - low if j + 1 < len(rest) else size
                    for i in range(rest.shape[1]):
                        front[at, used + i] = rest[j, i]
                used += rest.shape[1]

            for row in order[front_starts[node] : front_starts[node + 1]]:
                if used + heights[row] > front.shape[1]:
                    used = _reduce(front, used)
                count, _ = read_row(col_ind, num_nz, first_run[row], columns)
                source = first_value[row]
                for column in columns[:count]:
                    if position[column] >= 0:
                        at = find(rows, low, high, position[column]) - low
                        for i in range(heights[row]):
                            for j in range(widths[column]):
                                front[at + j, used + i] += values[source + i * widths[column] + j]
                    source += heights[row] * widths[column]
                for i in range(heights[row]):
                    front[size, used + i] = right[first_residual[row] + i]
                used += heights[row]

            used = _reduce(front, used)
            for j in range(width):
                projected[column_starts[node] + j] = front[size, j]
                for i in range(j, size):
                    factor[panel_starts[node] + j * size + i] = front[i, j]
            if used > width:
                waiting.append(front[width:, width:used].copy())
                waiting_nodes.append(node)


@kernel
def _reduce(front: np.ndarray, used: int) -> int:
    """Make the first `used` rows triangular, and return how many are left."""
    size, room = len(front) - 1, front.shape[1]
    # Householder QR keeps light rows accurate beside heavy ones only if the heavy ones come first.
    lightness, sorted_row = np.zeros(used), np.empty(used)
    for j in range(size):
        for i in range(used):
            lightness[i] = min(lightness[i], -abs(front[j, i]))
    order = np.argsort(lightness)
    for j in range(size + 1):
        for i in range(used):
            sorted_row[i] = front[j, order[i]]
        for i in range(used):
            front[j, i] = sorted_row[i]
    scales, work = np.empty(size + 1), np.empty(32 * (size + 1))
    dgeqrf((used, size + 1, front, room, scales, work, len(work), np.full(1, np.int32(0))))
    for j in range(size + 1):
        for i in range(min(j + 1, size), used):
            front[j, i] = 0.0
    return min(used, size)
