"""Measures two claims of the solver's design: its matrix format, and its poses.

python benchmarks/design_claims.py sphere2500.g2o

Both formats get the same Numba loops and the same `VAL`, so that only their indices differ.
"""

import sys

import numba
import numpy as np
import torch
from solver_layer import lqr

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import median_seconds
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.manifolds import poses as rigid


@numba.njit(inline="always")
def visit(val, at, height, left, width, x, update):
    """Multiply by one block, or overwrite it with a function of its column."""
    total = 0.0
    for i in range(height):
        for j in range(width):
            if update:
                val[at + i * width + j] = x[left + j]
            else:
                total += val[at + i * width + j] * x[left + j]
    return total


@numba.njit
def by_runs(val, col_ind, num_nz, heights, starts, x, update):
    at, row, total = 0, 0, 0.0
    for run in range(len(col_ind)):
        for column in range(col_ind[run], col_ind[run] + abs(num_nz[run])):
            width = starts[column + 1] - starts[column]
            total += visit(val, at, heights[row], starts[column], width, x, update)
            at += heights[row] * width
        row += num_nz[run] > 0
    return total


@numba.njit
def by_csr(val, columns, row_ptr, heights, starts, x, update):
    at, total = 0, 0.0
    for row in range(len(heights)):
        for block in range(row_ptr[row], row_ptr[row + 1]):
            column = columns[block]
            width = starts[column + 1] - starts[column]
            total += visit(val, at, heights[row], starts[column], width, x, update)
            at += heights[row] * width
    return total


def formats(name: str, graph: factor.Graph) -> None:
    matrix = graph.linearize().jacobian
    rows, columns = matrix._pattern.blocks
    row_ptr = np.searchsorted(rows, np.arange(len(matrix.row_heights) + 1)).astype(np.int32)
    rest = (matrix.row_heights, matrix._pattern.column_starts, np.ones(matrix.shape[1]))
    ours, csr = (matrix.COL_IND, matrix.NUM_NZ), (columns.astype(np.int32), row_ptr)
    cells = [f"{sum(map(len, ours)):,} / {sum(map(len, csr)):,}"]
    cells.append(f"{sum(x.nbytes for x in csr) / matrix.VAL.nbytes:.1%}")
    for update in (False, True):
        calls = {
            "ours": lambda update=update: by_runs(matrix.VAL, *ours, *rest, update),
            "csr": lambda update=update: by_csr(matrix.VAL, *csr, *rest, update),
        }
        times = median_seconds(calls, 21)
        cells.append(f"{times['ours'] * 1e6:.0f} / {times['csr'] * 1e6:.0f}")
    print(f"| {name} | {' | '.join(cells)} |")


def poses() -> None:
    a, b = (Pose(*torch.randn(2, 100_000, 3, dtype=torch.float64)) for _ in range(2))
    packed, (m, n) = [x.vector().T.contiguous() for x in (a, b)], (a.matrix(), b.matrix())

    def relative_matrix() -> torch.Tensor:
        back = n[:, :3, :3].mT
        return torch.cat([back @ m[:, :3, :3], back @ (m[:, :3, 3:] - n[:, :3, 3:])], 2)

    cases = {
        "compose": (lambda: rigid.plus(*packed), lambda: m @ n),
        "relative pose": (lambda: rigid.minus(*packed), relative_matrix),
        "relative pose as six numbers": (
            lambda: rigid.minus(*packed),
            lambda: Pose.from_matrix(relative_matrix()),
        ),
    }
    print(
        "\n| 100,000 float64 poses | <phi, t> | 4x4 |\n| --- | --- | --- |\n| bytes each | 48 | 128 |"
    )
    for name, (ours, matrices) in cases.items():
        times = median_seconds({"ours": ours, "matrices": matrices}, 15)
        print(f"| {name}, ms | {times['ours'] * 1e3:.1f} | {times['matrices'] * 1e3:.1f} |")


if __name__ == "__main__":
    print(
        "| block rows / block CSR | indices | CSR's, as a share of `VAL` | read all, us | update all, us |"
    )
    print("| --- " * 5 + "|")
    formats("LQR, 10,000 steps", lqr(10_000))
    formats("sphere2500", factor.read(sys.argv[1]))
    poses()
