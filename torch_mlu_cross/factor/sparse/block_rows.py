"""The block-row format in which a Jacobian is held."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where the blocks are: as runs of adjacent block columns, row after row.

    Attributes:
        col_ind: each run's first block column.
        num_nz: each run's number of blocks, negated if its row goes on in the next run.
        heights, widths: the size of each block row and block column.
    """

    col_ind: np.ndarray
    num_nz: np.ndarray
    heights: np.ndarray
    widths: np.ndarray

    @classmethod
    def of_rows(
        cls, columns: list[np.ndarray], heights: list[int], widths: np.ndarray
    ) -> "Pattern":
        """From batches of like rows, each given as its (rows, blocks) block columns and height."""
        firsts, counts = [np.zeros(0, np.int32)], [np.zeros(0, np.int32)]
        for batch in columns:
            starts_run = np.ones(batch.shape, bool)
            starts_run[:, 1:] = batch[:, 1:] != batch[:, :-1] + 1
            starts = np.flatnonzero(starts_run)
            ends = np.append(starts[1:], batch.size)
            firsts.append(batch.ravel()[starts])
            counts.append(np.where(ends % batch.shape[1], starts - ends, ends - starts))
        return cls(
            np.concatenate(firsts).astype(np.int32),
            np.concatenate(counts).astype(np.int32),
            np.repeat(np.array(heights, np.int32), [len(batch) for batch in columns]),
            widths.astype(np.int32),
        )

    def widened(self, times: int) -> "Pattern":
        """With each block so many times as high and as wide."""
        if times == 1:
            return self
        other = Pattern(self.col_ind, self.num_nz, times * self.heights, times * self.widths)
        vars(other)["blocks"] = self.blocks
        return other

    @functools.cached_property
    def column_starts(self) -> np.ndarray:
        """The first scalar column of each block column, and then their number."""
        return starts_of(self.widths)

    @functools.cached_property
    def row_starts(self) -> np.ndarray:
        """The first scalar row of each block row, and then their number."""
        return starts_of(self.heights)

    @functools.cached_property
    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """The block row and block column of each block."""
        lengths, ends_row = np.abs(self.num_nz), self.num_nz > 0
        return np.repeat(np.cumsum(ends_row) - ends_row, lengths), spans(self.col_ind, lengths)

    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The scalar row and scalar column of each entry."""
        rows, columns = self.blocks
        sizes = self.heights[rows] * self.widths[columns]
        down, across = np.divmod(spans(0 * sizes, sizes), np.repeat(self.widths[columns], sizes))
        return (
            np.repeat(self.row_starts[rows], sizes) + down,
            np.repeat(self.column_starts[columns], sizes) + across,
        )


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each piece starts if they lie end to end, and then the total."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    starts[1:] = sizes
    return starts.cumsum(out=starts)


def spans(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges `first, first + 1, ...` of the given lengths, end to end."""
    starts = starts_of(lengths)
    return np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])
