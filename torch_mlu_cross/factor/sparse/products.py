"""Reads the block-row format, and multiplies by a matrix that is held in it."""

import numpy as np

from .block_rows import Pattern
from .compiled import inlined, kernel, unsigned

Arrays = tuple[np.ndarray, ...]


def times(pattern: Pattern, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """J x."""
    rows = np.zeros((len(x), pattern.heights.sum()))
    _multiply(pattern.arrays, values, rows, np.ascontiguousarray(x), False)
    return rows


def transposed_times(pattern: Pattern, values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """J' y."""
    columns = np.zeros((len(y), pattern.column_starts[-1]))
    _multiply(pattern.arrays, values, np.ascontiguousarray(y), columns, True)
    return columns


def point_curvature(
    pattern: Pattern, values: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The determinant and trace of J'J's diagonal blocks, for the `points`, which are 2 or 3 wide."""
    sums = np.zeros((len(values), len(points), 6))
    _add_squares(pattern.arrays, values, points, sums)
    xx, xy, yy, xz, yz, zz = np.moveaxis(sums, 2, 0)
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    return np.where(pattern.widths == 2, xx * yy - xy * xy, determinant), xx + yy + zz


@inlined
def read_row(col_ind: np.ndarray, num_nz: np.ndarray, run: int, out: np.ndarray) -> tuple[int, int]:
    """Put the block columns of the row that starts at `run` in `out`. Gives (count, next run)."""
    count = 0
    while True:
        for block in range(abs(num_nz[run])):
            out[count] = col_ind[run] + block
            count += 1
        run += 1
        if num_nz[run - 1] > 0:
            return count, run


@kernel
def _multiply(
    pattern: Arrays, values: np.ndarray, rows: np.ndarray, columns: np.ndarray, transposed: bool
) -> None:
    col_ind, num_nz, heights, widths, column_starts = pattern
    for graph in range(len(values)):
        val, y, x = values[graph], rows[graph], columns[graph]
        at, top, row = 0, 0, 0
        for run in range(len(col_ind)):
            for column in range(col_ind[run], col_ind[run] + abs(num_nz[run])):
                left, width = column_starts[column], widths[column]
                for i in range(top, top + heights[row]):
                    if transposed:
                        weight = y[unsigned(i)]
                        for j in range(width):
                            x[unsigned(left + j)] += val[unsigned(at + j)] * weight
                    else:
                        total = 0.0
                        for j in range(width):
                            total += val[unsigned(at + j)] * x[unsigned(left + j)]
                        y[unsigned(i)] += total
                    at += width
            if num_nz[run] > 0:
                top += heights[row]
                row += 1


@kernel
def _add_squares(pattern: Arrays, values: np.ndarray, points: np.ndarray, sums: np.ndarray) -> None:
    col_ind, num_nz, heights, widths, _ = pattern
    for graph in range(len(values)):
        val, at, row = values[graph], 0, 0
        for run in range(len(col_ind)):
            for column in range(col_ind[run], col_ind[run] + abs(num_nz[run])):
                if points[column]:
                    width = widths[column]
                    for line in range(at, at + width * heights[row], width):
                        for i in range(width):
                            for j in range(i + 1):
                                sums[graph, column, i * (i + 1) // 2 + j] += (
                                    val[line + i] * val[line + j]
                                )
                at += heights[row] * widths[column]
            row += num_nz[run] > 0
