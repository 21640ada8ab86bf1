"""Turns what users pass into tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import GraphError


def as_float_tensor(value: Any, name: str, like: Tensor | None = None) -> Tensor:
    """A floating tensor unchanged; anything else in the dtype of `like`, or else float64."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise GraphError(f"{name} must be real, not {value.dtype}")
        return value if value.is_floating_point() else value.double()
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        # Through NumPy these would lose their gradients.
        like = next(item for item in value if isinstance(item, Tensor))
        return torch.stack([as_float_tensor(item, name, like) for item in value])
    try:
        tensor = torch.from_numpy(np.array(value, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise GraphError(f"{name} must be a tensor or numbers: {error}") from None
    return tensor.to(like) if like is not None and like.is_floating_point() else tensor


def require_finite(tensor: Tensor, name: str) -> None:
    if not tensor.isfinite().all():
        where = tuple((~tensor.isfinite()).nonzero()[0].tolist())
        raise GraphError(f"{name} is not finite" + (f" at index {where}" if where else ""))
