"""Multiplies by a matrix that is held in block rows."""

import weakref
from typing import NamedTuple

import numpy as np

from . import dense, threads
from .block_rows import Pattern, starts_of
from .compiled import Floats, Indices, Integers, kernel, pointer
from .threads import Table, Threaded, contiguous, read

# A product is bound by memory, and takes as long for each entry as this many flops.
_ENTRY = 30


class Rows(NamedTuple):
    """A pattern as compiled code reads it. Each array of starts has a last entry for the end.

    Attributes:
        size, scalars: the number of block rows, and of scalar columns.
        block_starts, value_starts, row_starts: each block row's first block, entry and scalar row.
        columns: each block's block column.
    """

    size: int
    scalars: int
    block_starts: Integers
    value_starts: Integers
    row_starts: Integers
    columns: Integers
    heights: Indices
    widths: Indices
    column_starts: Integers


_tables = weakref.WeakKeyDictionary[Pattern, Table]()


def rows_of(pattern: Pattern) -> Table:
    """Its `Rows`, which are kept as long as it lives."""
    if (table := _tables.get(pattern)) is None:
        rows, columns = pattern.blocks
        heights, widths = pattern.heights, pattern.widths
        block_starts = starts_of(np.bincount(rows, minlength=len(heights)))
        value_starts = starts_of(heights * np.diff(starts_of(widths[columns])[block_starts]))
        starts = block_starts, value_starts, pattern.row_starts
        sizes = len(heights), pattern.column_starts[-1]
        record = Rows(*sizes, *starts, columns, heights, widths, pattern.column_starts)
        table = _tables[pattern] = Table(record)
    return table


def times(pattern: Pattern, values: np.ndarray, x: np.ndarray) -> np.ndarray:
    """J x."""
    table, y = rows_of(pattern), np.zeros((len(x), pattern.row_starts[-1]))
    job = Product(table.address, *_checked(table, values, x, y), False)
    multiply_rows(job, len(values) * len(pattern.heights), threads_for(values.size))
    return y


def transposed_times(pattern: Pattern, values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """J' y."""
    table, x = rows_of(pattern), np.zeros((len(y), pattern.column_starts[-1]))
    job = Product(table.address, *_checked(table, values, x, y), True)
    multiply_rows(job, len(values), threads_for(values.size))
    return x


def threads_for(entries: int) -> int:
    """To multiply by this many entries."""
    return threads.count_for(_ENTRY * entries)


def point_curvature(
    pattern: Pattern, values: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The determinant and trace of J'J's diagonal blocks, for the `points`, which are 2 or 3 wide."""
    sums = np.zeros((len(values), len(points), 6))
    _add_squares(rows_of(pattern).address, contiguous(values), points, sums)
    xx, xy, yy, xz, yz, zz = np.moveaxis(sums, 2, 0)
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    return np.where(pattern.widths == 2, xx * yy - xy * xy, determinant), xx + yy + zz


def _checked(
    table: Table, values: np.ndarray, x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compiled code would read past the end of an array that is too short."""
    rows = table.record
    assert values.shape == (len(x), rows.value_starts[-1]) and x.shape[1] == rows.scalars
    assert y.shape == (len(x), rows.row_starts[-1])
    return contiguous(values), contiguous(x), contiguous(y)


class Product(NamedTuple):
    rows: int
    values: Floats
    x: Floats
    y: Floats
    transposed: int


@Threaded
def multiply_rows(begin: int, end: int, address: int) -> None:
    """An item is a block row. In J' y, whose rows add to the same entries, it is a whole graph."""
    job = read(Product, address)
    rows = read(Rows, job.rows)
    item, end = (begin * rows.size, end * rows.size) if job.transposed else (begin, end)
    while item < end:
        graph, first = divmod(item, rows.size)
        last = min(rows.size, first + end - item)
        item += last - first
        values = pointer(
            job.values, graph * rows.value_starts[rows.size] + rows.value_starts[first]
        )
        x = pointer(job.x, graph * rows.scalars)
        y = pointer(job.y, graph * rows.row_starts[rows.size] + rows.row_starts[first])
        for row in range(first, last):
            height = np.int64(rows.heights[row])
            for block in range(rows.block_starts[row], rows.block_starts[row + 1]):
                column = rows.columns[block]
                own, width = pointer(x, rows.column_starts[column]), np.int64(rows.widths[column])
                if job.transposed:
                    dense.add_product(own, 0, values, width, y, 1, height)
                else:
                    for i in range(height):
                        y[i] += dense.dot((pointer(values, i * width), own, width))
                values = pointer(values, height * width)
            y = pointer(y, height)


@kernel
def _add_squares(address: int, values: np.ndarray, points: np.ndarray, sums: np.ndarray) -> None:
    rows, entry = read(Rows, address), pointer(values, 0)
    for graph in range(len(values)):
        for row in range(rows.size):
            for block in range(rows.block_starts[row], rows.block_starts[row + 1]):
                column = rows.columns[block]
                width, own = rows.widths[column], pointer(sums, 6 * (graph * len(points) + column))
                if points[column]:
                    xx = xy = yy = xz = yz = zz = 0.0
                    for i in range(rows.heights[row]):
                        x, y = entry[i * width], entry[i * width + 1]
                        z = entry[i * width + 2] if width == 3 else 0.0
                        xx, xy, yy = xx + x * x, xy + x * y, yy + y * y
                        xz, yz, zz = xz + x * z, yz + y * z, zz + z * z
                    own[0], own[1], own[2] = own[0] + xx, own[1] + xy, own[2] + yy
                    own[3], own[4], own[5] = own[3] + xz, own[4] + yz, own[5] + zz
                entry = pointer(entry, rows.heights[row] * width)
