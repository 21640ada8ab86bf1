"""A graph's linearisation, as users get it."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from ..model.values import locate
from ..model.variables import VariablesLike
from ..sparse.block_rows import Pattern

if TYPE_CHECKING:
    import scipy.sparse

    from .problem import Evaluation, Problem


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

        where = self._pattern.coordinates()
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


class LinearSystem:
    """The whitened least-squares problem `min |jacobian @ step + residual|` at some values.

    Attributes:
        jacobian: a `BlockRowMatrix` with a column for every variable, fixed ones too.
        residual: (rows,), after the batch axis if there is one. Like factors are adjacent.
    """

    def __init__(self, problem: "Problem", evaluation: "Evaluation") -> None:
        assert evaluation.jacobian is not None
        pick = slice(None) if problem.form.batched else 0
        self.jacobian = BlockRowMatrix(problem.structure.pattern, evaluation.jacobian[pick])
        self.residual = evaluation.residuals[pick]
        self._columns = problem.structure.columns

    def columns(self, variables: VariablesLike) -> np.ndarray:
        """The scalar columns of some variables' steps, (*variables.shape, tangent size)."""
        space, slots = locate(self._columns.rosters, variables)
        return self._columns.scalars(space).T[slots]
