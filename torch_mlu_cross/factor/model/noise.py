"""Noise, given in one of three forms, and the whitening that follows from it."""

import array
import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..tensors import as_float_tensor
from .feed import Datum

FORMS = ("sigmas", "covariance", "information")
_REQUIREMENTS = {
    "sigmas": "positive and finite",
    "covariance": "symmetric and positive definite",
    "information": "symmetric and positive semi-definite",
}
# A singular matrix that was printed with six digits is indefinite by about this much.
_SLACK = 1e-5
# Up to so many numbers, Python looks at them sooner than torch does.
_FEW = 32
# For fewer matrices, torch takes hardly longer than for one, and far less than tracing does.
_WORTH_COMPILING = 1000


class Noise(NamedTuple):
    """`value` ends in (m,) or (1,) for sigmas, and otherwise in (m, m).

    `hint` is for a factor's own noise, and tells a user how to make that valid.
    """

    form: str
    value: Tensor
    plain: bool = False
    hint: str = ""

    @property
    def datum(self) -> Datum:
        return Datum(self.value, 1 if self.form == "sigmas" else 2, self.plain)

    @property
    def requirement(self) -> str:
        """What valid noise is like, for messages."""
        return _REQUIREMENTS[self.form] + (self.hint and f"; {self.hint}")

    @property
    def is_one_small_matrix(self) -> bool:
        value = self.value
        if self.form == "sigmas" or (count := value.numel()) > _FEW**2:
            return False
        return value.ndim == 2 or count == value.shape[-1] ** 2

    def is_plainly_valid(self) -> bool:
        """A quick test that nearly all valid noise passes. `whitener` judges the rest."""
        if self.form == "sigmas":
            return are_sigmas(self.value)
        if self.is_one_small_matrix:
            return plain_root(self.value) is not None
        value = self.value.detach().cpu()
        root, failed = torch.linalg.cholesky_ex(value.double())
        pivots = root.diagonal(0, -2, -1).square() / value.diagonal(0, -2, -1)
        return not failed.any() and bool((pivots > _SLACK).all()) and torch.equal(value, value.mT)


def plain_root(matrix: Tensor) -> np.ndarray | None:
    """The upper Cholesky factor of one matrix, if it is plainly valid. It must not be written to."""
    return _root_of(array.array("d", matrix.flatten().tolist()).tobytes())


# Factors that are added one at a time often share their noise, and a smoother asks again at once.
@functools.lru_cache(maxsize=64)
def _root_of(entries: bytes) -> np.ndarray | None:
    size = math.isqrt(len(entries) // 8)
    matrix = np.ndarray((size, size), np.float64, entries)
    diagonal = matrix.diagonal().tolist()
    if matrix.tobytes("F") != entries:
        with np.errstate(invalid="ignore"):
            if not np.abs(matrix - matrix.T).max() <= 1e-12 * min(diagonal):
                return None
    root, failed = _lapack().dpotrf(matrix)
    # Whatever is not finite reaches a pivot.
    for pivot, entry in zip(root.diagonal().tolist(), diagonal, strict=True):
        if not _SLACK * entry < pivot * pivot < math.inf:
            return None
    return None if failed else root


@functools.cache
def _lapack() -> Any:
    from scipy.linalg import lapack

    return lapack


def are_sigmas(value: Tensor) -> bool:
    """Whether all entries are positive and finite."""
    # Both extremes are NaN if any entry is.
    entries = (
        value.flatten().tolist() if value.numel() <= _FEW else map(float, value.detach().aminmax())
    )
    return all(0 < entry < math.inf for entry in entries)


def choose(size: int, **forms: Any) -> Noise | None:
    """The one form that was given for residuals of `size` entries, or None."""
    given = [form for form in FORMS if forms.get(form) is not None]
    if len(given) > 1:
        raise GraphError(f"give the noise in one form, not as {' and '.join(given)}")
    if not given:
        return None
    form, number = given[0], forms[given[0]]
    if form == "sigmas" and type(number) is float:
        return Noise(form, torch.from_numpy(np.array([number])), plain=True)
    value = as_float_tensor(number, form)
    if form == "sigmas":
        value = value[None] if value.dim() == 0 else value
        if value.shape[-1] not in (1, size):
            raise GraphError(
                f"sigmas must be a number or end in an axis of {size} or 1, for residuals of "
                f"{size} entries; got {tuple(value.shape)}"
            )
    elif value.shape[-2:] != (size, size):
        raise GraphError(f"{form} must end in ({size}, {size}); got {tuple(value.shape)}")
    return Noise(form, value, Datum.of(value, None, forms[form]).plain)


def whitener(form: str, value: Tensor, epsilon: float = 0.0) -> tuple[Tensor, Tensor]:
    """W with W'W the information, and where the noise is not valid. Matrix axes come first.

    W is (m, ...), a diagonal, for sigmas, and otherwise (m, m, ...) and upper triangular. `epsilon` is
    that of the dtype in which the noise was given, if that was coarser.
    """
    if form == "sigmas":
        return value.reciprocal(), ~((value > 0) & value.isfinite()).all(0)
    root, invalid = _upper_root(value, epsilon)
    if form == "information":
        return root, invalid
    invalid = invalid | (root.diagonal() == 0).any(-1)
    if invalid.any():
        return root, invalid
    inverse = torch.linalg.inv(value.movedim((0, 1), (-2, -1)).double())
    return _upper_root(inverse.movedim((-2, -1), (0, 1)).to(value.dtype), 0.0)


def whiten(weights: Tensor, residuals: Tensor) -> Tensor:
    """W times `residuals`, which is (m, graphs, n)."""
    return weights * residuals if weights.dim() == 3 else (weights * residuals).sum(1)


def whiten_in_place(weights: Tensor, jacobian: Tensor) -> None:
    """The same for (m, columns, graphs, n), where a fresh array's page faults would cost most."""
    if weights.dim() == 3:
        jacobian.mul_(weights[:, None])
        return
    for k, row in enumerate(jacobian):
        jacobian[:k].addcmul_(weights[:k, k, None], row)
        row.mul_(weights[k, k])


def information(noise: Noise, size: int) -> Tensor:
    """The information matrices, (..., size, size)."""
    if noise.form == "sigmas":
        return torch.diag_embed(noise.value.expand(*noise.value.shape[:-1], size) ** -2)
    return noise.value if noise.form == "information" else torch.linalg.inv(noise.value)


def _upper_root(matrix: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    if matrix.dim() == 4 and math.prod(matrix.shape[2:]) >= _WORTH_COMPILING:
        from ..compiler.mapping import mapped_to_several

        root, invalid = mapped_to_several(_cholesky, matrix, epsilon, masks=1)
        return root, invalid
    return _cholesky(matrix, epsilon)


def _cholesky(matrix: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Across the whole batch at once. It lets a zero pivot through as a zero row."""
    diagonal = matrix.detach().diagonal().movedim(-1, 0).abs()
    bound = diagonal.sqrt()[:, None] * diagonal.sqrt()
    skew = (matrix - matrix.transpose(0, 1)).detach()
    tiny = 4 * max(torch.finfo(matrix.dtype).eps, min(epsilon, torch.finfo(torch.float32).eps))
    rest, rows, scales = 0.5 * (matrix + matrix.transpose(0, 1)), [], []
    for k, least in enumerate(tiny * diagonal):
        scales.append(rest[0, 0].masked_fill(rest[0, 0] <= least, torch.inf).rsqrt())
        rows.append(torch.cat([rest.new_zeros(k, *rest.shape[2:]), rest[0]]))
        row = rest[0, 1:] * scales[-1]
        rest = rest[1:, 1:].addcmul(row[:, None], row, value=-1)
    unscaled = torch.stack(rows)
    pivots = unscaled.detach().diagonal().movedim(-1, 0)
    # Where a pivot vanishes, so must the rest of its row.
    is_indefinite = (pivots < -_SLACK * diagonal) | (unscaled.abs() > _SLACK**0.5 * bound).any(1)
    is_skew = ~(skew.abs() <= 1e-3 * bound).all(1)
    invalid = (is_skew | (is_indefinite & (pivots <= tiny * diagonal))).any(0)
    return unscaled * torch.stack(scales)[:, None], invalid
