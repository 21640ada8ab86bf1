"""Turns what users pass into tensors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import GraphError

# Map coordinates and timestamps lose more than this in float32, and little else does.
_COARSE = 0.01


def as_float_tensor(value: Any, name: str, like: Tensor | None = None) -> Tensor:
    """A floating tensor unchanged; anything else in the dtype of `like` if it fits, or float64."""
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
    if like is None or not like.is_floating_point():
        return tensor
    return tensor.to(like.device) if needs_float64(tensor) else tensor.to(like)


def needs_float64(tensor: Tensor) -> bool:
    """Whether numbers that have no noise to be judged by would visibly suffer in float32."""
    exact = tensor.detach()
    return exact.dtype == torch.float64 and bool(((exact - exact.float()).abs() > _COARSE).any())


def is_finite(tensor: Tensor) -> bool:
    # A sum that is finite has finite terms, and is much quicker to test.
    return math.isfinite(tensor.detach().sum().item()) or bool(tensor.isfinite().all())


def require_finite(tensor: Tensor, name: str) -> None:
    if not tensor.isfinite().all():
        where = tuple((~tensor.isfinite()).nonzero()[0].tolist())
        raise GraphError(f"{name} is not finite" + (f" at index {where}" if where else ""))
