"""Noise, to and from the numbers of a record."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..model import noise
from .records import SQUARE_ROOT, Record, Rows

_OTHER_FORMS = ". If it is in another form, say which with noise=, or --noise on the command line"


def read(rows: Rows, repair: bool, notes: list[str]) -> dict[str, Any]:
    """The noise as `Graph.add` takes it. What `repair` does goes in the `notes`."""
    record = rows.record
    if len(rows.bare) == len(rows.lines):
        return {}
    if record.form == "sigmas":
        sigmas = rows.numbers[:, -record.noise :]
        rows.require((sigmas > 0).all(1), "has a sigma that is not positive")
        return {"sigmas": torch.from_numpy(sigmas)}
    matrices = _matrices(rows, record.order)
    by_row = matrices.permute(2, 0, 1)
    if record.form == SQUARE_ROOT:
        return {"information": by_row.triu().mT @ by_row.triu()}
    invalid = noise.whitener(record.form, matrices)[1].numpy()
    if record.form == "covariance":
        rows.require(~invalid, f"has a covariance that is not positive definite{_OTHER_FORMS}")
    elif invalid.any():
        count = f"{invalid.sum():,} of the {len(invalid):,} {rows.tag} records"
        rows.require(
            ~invalid | repair,
            f"has an indefinite information matrix, so the cost has no minimum ({count} do); "
            "repair=True, or --repair on the command line, mends them"
            + (_OTHER_FORMS if rows.tag in ("EDGE2", "EDGE3") else ""),
        )
        by_row[invalid] = _repaired(by_row[invalid])
        notes.append(f"repaired the indefinite information matrices of {count}")
    return {record.form: by_row}


def is_invalid(rows: Rows, form: str, order: tuple[int, ...] | None = None) -> np.ndarray:
    """Which records have no such matrix, if their triangles are in that `order`, or by rows."""
    return noise.whitener(form, _matrices(rows, order))[1].numpy()


def numbers_of(given: noise.Noise | None, size: int, tag: str, record: Record) -> Tensor:
    """The noise of residuals of `size` entries, as such a record holds it."""
    form, value, *_ = given or noise.Noise("sigmas", torch.ones(size))
    given = noise.Noise(form, value.detach().cpu().double())
    if form == record.form == "sigmas":
        return given.value.expand(*given.value.shape[:-1], size)
    matrix = given.value if form == record.form else noise.information(given, size)
    if record.form == "sigmas":
        if matrix[..., 0, 1].any():
            raise GraphError("a BR record holds two sigmas, and this noise is correlated")
        return matrix.diagonal(dim1=-2, dim2=-1).rsqrt()
    if record.form == SQUARE_ROOT:
        root = noise.whitener("information", matrix.reshape(-1, size, size).permute(1, 2, 0))[0]
        matrix = root.permute(2, 0, 1)
    elif record.form == "covariance" != form:
        matrix, singular = torch.linalg.inv_ex(matrix)
        if singular.any():
            raise GraphError(f"a {tag} record holds a covariance, and this information has none")
    upper = matrix[(..., *np.triu_indices(size))]
    return upper[..., np.argsort(record.order or range(record.noise))]


def _matrices(rows: Rows, order: tuple[int, ...] | None) -> Tensor:
    """Symmetric, with the matrix axes first in memory, where the solver wants them."""
    size, count = rows.record.noise_size, rows.record.noise
    matrices, (down, across) = np.empty((size, size, len(rows.lines))), np.triu_indices(size)
    upper = rows.numbers[:, -count:].T[list(order or range(count))]
    matrices[down, across] = matrices[across, down] = upper
    return torch.from_numpy(matrices)


def _repaired(matrices: Tensor) -> Tensor:
    """Keep the diagonal's sizes, which carry the units, and mend the correlations between them.

    Raising a negative eigenvalue only to zero would leave a direction unmeasured, so the
    eigenvalues of the correlation matrix are kept above a hundredth.
    """
    scale = matrices.diagonal(dim1=1, dim2=2).abs().sqrt()
    outer = scale[:, :, None] * scale[:, None]
    values, vectors = torch.linalg.eigh((matrices / outer).nan_to_num(0, 0, 0))
    mended = vectors * values.clamp(min=0.01)[:, None] @ vectors.mT
    spread = mended.diagonal(dim1=1, dim2=2).sqrt()
    return 0.5 * (mended + mended.mT) / (spread[:, :, None] * spread[:, None]) * outer
