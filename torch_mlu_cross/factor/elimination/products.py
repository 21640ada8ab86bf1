"""Reads the block-row format, and multiplies by a matrix that is held in it."""

import numpy as np

from ..block_rows import Pattern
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
