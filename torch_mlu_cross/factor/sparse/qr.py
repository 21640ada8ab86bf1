"""Elimination by Householder QR, variable by variable. It never forms the normal equations.

The rows that touch a variable are gathered into a dense front and made triangular. The top of the
front is that variable's part of R, and the rest goes on as a new factor on its neighbours.
Variables with the same neighbours share a front. R' has the layout of the Cholesky factor.
"""

import numpy as np

from . import products
from .analysis import Analysis, Layout
from .blas import LEFT, TRANSPOSED, dgeqrf, dormqr
from .compiled import Integers, kernel, one_blas_thread, pointer
from .products import Rows, rows_of
from .signals import ENTRY, interrupted, listening
from .threads import read
from .triangle import Damping, Triangle

# One call to LAPACK reduces this many columns, or applies their reflections to this many entries.
# Neither then takes long, even in a front of many gigabytes.
_BLOCK, _APPLIED_ENTRIES = 128, 2**23
# What LAPACK asks for as workspace: this much for each column, and a triangular factor.
_WORK_BY_COLUMN, _WORK = 64, 65 * 64


@one_blas_thread()
def factorize(
    analysis: Analysis,
    values: np.ndarray,
    residuals: np.ndarray,
    damping: Damping,
) -> tuple[Triangle, np.ndarray]:
    """R', and the x that minimises `|J x + residuals|`. Damping is by added rows."""
    pattern, scalars = analysis.pattern, analysis.scalars
    squares = products.transposed_times(pattern, values**2, np.ones(residuals.shape))
    added = damping.of(squares)
    panels, projected = np.zeros((len(values), analysis.entries)), np.zeros(squares.shape)
    listening(
        _factorize,
        analysis.table.address,
        rows_of(pattern).address,
        analysis.fronts,
        *_rows_by_front(analysis),
        (
            np.ascontiguousarray(values),
            np.negative(residuals, order="C"),
            np.sqrt(added, order="C"),
        ),
        panels,
        projected,
    )
    triangle = Triangle(analysis, panels, np.zeros(squares.shape), np.ones(squares.shape))
    triangle.diagonal[:, scalars] = squares[:, scalars]
    with np.errstate(all="ignore"):
        ratios = panels[:, analysis.diagonal_entries] ** 2 / (squares + added)[:, scalars]
    triangle.pivots[:, scalars] = np.where(ratios > 0, ratios, 0.0)
    return triangle, triangle.solve(projected, forward=False)


def _rows_by_front(analysis: Analysis) -> tuple[np.ndarray, np.ndarray]:
    """Where each front's block rows start in their list, and the list."""
    rows = rows_of(analysis.pattern).record
    node_of = np.append(analysis.layout.node_of, analysis.layout.nodes)
    # A row goes to its earliest variable. One that has only fixed ones goes past the last front.
    node = np.minimum.reduceat(node_of[analysis.position[rows.columns]], rows.block_starts[:-1])
    order = np.argsort(node, kind="stable")
    return np.searchsorted(node[order], analysis.fronts), order


@kernel
def _factorize(
    layout_address: int,
    rows_address: int,
    fronts: np.ndarray,
    front_starts: np.ndarray,
    order: np.ndarray,
    data: tuple[np.ndarray, ...],
    panels: np.ndarray,
    projected: np.ndarray,
    listener_array: np.ndarray,
) -> None:
    layout, pattern = read(Layout, layout_address), read(Rows, rows_address)
    column_starts, rows, listener = layout.column_starts, layout.rows, pointer(listener_array, 0)
    place, tallest_row = np.empty(column_starts[layout.nodes], np.int64), 0
    for row in range(pattern.size):
        tallest_row = max(tallest_row, pattern.heights[row])
    for graph in range(len(panels)):
        values, right, damping = data[0][graph], data[1][graph], data[2][graph]
        # The lower rows of finished fronts, which wait for their parent, and their first in `rows`.
        waiting, waiting_rows = [np.empty((0, 0))], [-1]
        for k in range(len(fronts) - 1):
            first, end = column_starts[fronts[k]], column_starts[fronts[k + 1]]
            size, width = layout.heights[fronts[k]], end - first
            low = layout.row_starts[fronts[k]]
            # The front is held transposed, so that it is column-major. It has room for a few
            # triangles, and is reduced whenever it fills up.
            front, used = np.empty((size + 1, 3 * size + tallest_row)), np.int64(0)
            for j in range(size + 1):
                if j < size:
                    place[rows[low + j]] = j
                for i in range(front.shape[1]):
                    front[j, i] = 0.0
                if interrupted(listener, ENTRY * front.shape[1]):
                    return
            for j in range(width):
                if damping[layout.scalars[first + j]] > 0:
                    front[j, used] = damping[layout.scalars[first + j]]
                    used += 1

            while len(waiting) > 1 and first <= rows[waiting_rows[-1]] < end:
                rest, below = waiting.pop(), waiting_rows.pop()
                if used + rest.shape[1] > front.shape[1]:
                    used = _reduce(front, used, listener)
                for j in range(len(rest)):
                    at = place[rows[below + j]] if j + 1 < len(rest) else size
                    for i in range(rest.shape[1]):
                        front[at, used + i] = rest[j, i]
                    if interrupted(listener, ENTRY * rest.shape[1]):
                        return
                used += rest.shape[1]

            for row in order[front_starts[k] : front_starts[k + 1]]:
                height, source = pattern.heights[row], pattern.value_starts[row]
                if used + height > front.shape[1]:
                    used = _reduce(front, used, listener)
                for block in range(pattern.block_starts[row], pattern.block_starts[row + 1]):
                    column = pattern.columns[block]
                    if layout.position[column] >= 0:
                        at, wide = place[layout.position[column]], pattern.widths[column]
                        for i in range(height):
                            for j in range(wide):
                                front[at + j, used + i] += values[source + i * wide + j]
                    source += height * pattern.widths[column]
                for i in range(height):
                    front[size, used + i] = right[pattern.row_starts[row] + i]
                used += height

            used = _reduce(front, used, listener)
            for j in range(width):
                node = layout.node_of[first + j]
                top, across = column_starts[node] - first, first + j - column_starts[node]
                column = layout.panel_starts[node] + across * layout.heights[node] - top
                projected[graph, layout.scalars[first + j]] = front[size, j]
                for i in range(j, size):
                    panels[graph, column + i] = front[i, j]
                if interrupted(listener, ENTRY * size):
                    return
            if used > width:
                rest = np.empty((size + 1 - width, used - width))
                for j in range(len(rest)):
                    for i in range(used - width):
                        rest[j, i] = front[width + j, width + i]
                    if interrupted(listener, ENTRY * used):
                        return
                waiting.append(rest)
                waiting_rows.append(low + width)


@kernel
def _reduce(front: np.ndarray, used: int, listener: Integers) -> int:
    """Make the first `used` rows triangular, and return how many are left: none, if interrupted."""
    size, room = len(front) - 1, front.shape[1]
    # Householder QR keeps light rows accurate beside heavy ones only if the heavy ones come first.
    lightness, sorted_row = np.zeros(used), np.empty(used)
    for j in range(size):
        for i in range(used):
            lightness[i] = min(lightness[i], -abs(front[j, i]))
        if interrupted(listener, ENTRY * used):
            return 0
    order = np.argsort(lightness)
    for j in range(size + 1):
        for i in range(used):
            sorted_row[i] = front[j, order[i]]
        for i in range(used):
            front[j, i] = sorted_row[i]
        if interrupted(listener, ENTRY * used):
            return 0

    scales, status = np.empty(_BLOCK), np.empty(1, np.int32)
    spare = _WORK_BY_COLUMN * (size + 1) + _WORK
    work = np.empty(spare)
    for first in range(0, min(used, size + 1), _BLOCK):
        end, tall = min(first + _BLOCK, size + 1), used - first
        block, step = pointer(front, first * room + first), max(_BLOCK, _APPLIED_ENTRIES // tall)
        count = min(tall, end - first)
        dgeqrf((tall, end - first, block, room, scales, work, spare, status))
        for j in range(end, size + 1, step):
            wide, rest = min(step, size + 1 - j), pointer(front, j * room + first)
            dormqr(
                (
                    LEFT,
                    TRANSPOSED,
                    tall,
                    wide,
                    count,
                    block,
                    room,
                    scales,
                    rest,
                    room,
                    work,
                    spare,
                    status,
                )
            )
            if interrupted(listener, 4 * tall * wide * _BLOCK):
                return 0
        for j in range(first, end):
            for i in range(min(j + 1, size), used):
                front[j, i] = 0.0
        if interrupted(listener, 10 * tall * (end - first) ** 2):
            return 0
    return min(used, size)
