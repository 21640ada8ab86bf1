"""The block-row format in which a Jacobian is held."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    import scipy.sparse


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where the blocks are. See `BlockRowMatrix`."""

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

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """The form in which compiled code takes it."""
        return self.col_ind, self.num_nz, self.heights, self.widths, self.column_starts

    @functools.cached_property
    def column_starts(self) -> np.ndarray:
        """The first scalar column of each block column, and then their number."""
        return starts_of(self.widths)

    @functools.cached_property
    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """The block row and block column of each block."""
        lengths, ends_row = np.abs(self.num_nz), self.num_nz > 0
        return np.repeat(np.cumsum(ends_row) - ends_row, lengths), spans(self.col_ind, lengths)


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each piece starts if they lie end to end, and then the total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def spans(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges `first, first + 1, ...` of the given lengths, end to end."""
    starts = starts_of(lengths)
    return np.repeat(firsts - starts[:-1], lengths) + np.arange(starts[-1])


class BlockRowMatrix:
    """A sparse matrix with a block row for each factor and a block column for each variable.

    A row is stored as runs of blocks in adjacent columns. In a chain each row is one run.

    Attributes:
        VAL: the blocks end to end, each row-major, in float64. A batch of graphs adds a first axis.
        COL_IND: each run's first block column.
        NUM_NZ: each run's number of blocks, negated if its row goes on in the next run.
        row_heights, column_widths: the size of each block row and block column.
    """

    def __init__(self, pattern: Pattern, values: np.ndarray) -> None:
        self._pattern, self.VAL = pattern, values
        self.COL_IND, self.NUM_NZ = pattern.col_ind.copy(), pattern.num_nz.copy()
        self.row_heights, self.column_widths = pattern.heights.copy(), pattern.widths.copy()

    @property
    def shape(self) -> tuple[int, int]:
        """Scalar rows and columns."""
        return int(self.row_heights.sum()), int(self.column_widths.sum())

    def to_scipy(self) -> "scipy.sparse.csr_array":
        """As SciPy's CSR. A batch is laid along the diagonal."""
        import scipy.sparse

        where = self._coordinates()
        each = [scipy.sparse.coo_array((v, where), self.shape) for v in np.atleast_2d(self.VAL)]
        return scipy.sparse.csr_array(scipy.sparse.block_diag(each))

    def to_torch(self) -> torch.Tensor:
        """As a coalesced sparse COO tensor. A batch is laid along the diagonal."""
        matrix = self.to_scipy().tocoo()
        where = torch.from_numpy(np.stack([matrix.row, matrix.col]))
        values = torch.from_numpy(matrix.data)
        return torch.sparse_coo_tensor(
            where, values, matrix.shape, check_invariants=True
        ).coalesce()

    def _coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        pattern = self._pattern
        rows, columns = pattern.blocks
        sizes = pattern.heights[rows] * pattern.widths[columns]
        down, across = np.divmod(spans(0 * sizes, sizes), np.repeat(pattern.widths[columns], sizes))
        return (
            np.repeat(starts_of(pattern.heights)[rows], sizes) + down,
            np.repeat(pattern.column_starts[columns], sizes) + across,
        )
