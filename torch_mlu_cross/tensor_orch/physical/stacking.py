"""Joins the values of cells into one tensor."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def stack(values: Sequence[Any], shape: tuple[int, ...]) -> Tensor:
    """A tensor with leading `shape`. Python floats become float64. Raises `TypeError` if there is none."""
    kinds = set(map(type, values))
    try:
        if kinds <= _NUMBERS.keys():
            dtypes = [_NUMBERS[kind] for kind in kinds] or [torch.float64]
            dtype = functools.reduce(torch.promote_types, dtypes)
            return torch.tensor(values, dtype=dtype, device="cpu").reshape(shape)
        tensors = [_as_tensor(value) for value in values]
        return torch.stack(tensors).reshape((*shape, *tensors[0].shape))
    except (RuntimeError, ValueError, OverflowError) as error:
        raise TypeError(str(error)) from None


def stack_with_gaps(positions: np.ndarray, values: Sequence[Any], shape: tuple[int, ...]) -> Tensor:
    """As `stack`, for values at some flat `positions`. The rest is NaN, so integers become floats."""
    size = math.prod(shape)
    if len(values) == size:
        return stack(values, shape)
    known = stack(values, (len(values),))
    known = known if known.is_floating_point() or known.is_complex() else known.double()
    whole = known.new_full((size, *known.shape[1:]), math.nan)
    whole[torch.as_tensor(positions, device=known.device)] = known
    return whole.reshape((*shape, *known.shape[1:]))


def stack_or_list(values: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """What a reduction receives: the tensor or, if the values do not stack, nested lists of them."""
    try:
        return stack(values, shape)
    except TypeError:
        return objects(values).reshape(shape).tolist()


def kept(block: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """What a reduction gets of a block with gaps, with as many axes.

    That is a smaller block if the rest is one, and otherwise of shape (n, 1, ...).
    """
    if keep.ndim == 1:
        return block[keep]
    others = [tuple(a for a in range(keep.ndim) if a != axis) for axis in range(keep.ndim)]
    shape = [int(keep.any(axes).sum()) for axes in others]
    whole = np.prod(shape) == keep.sum()
    return block[keep].reshape(shape if whole else (-1, *[1] * (keep.ndim - 1)))


def objects(values: Sequence[Any]) -> np.ndarray:
    """A flat array that holds the values as they are."""
    return np.fromiter(values, object, len(values))


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(np.array(value))
    if type(value) in _NUMBERS:
        return torch.tensor(value, dtype=_NUMBERS[type(value)], device="cpu")
    raise TypeError(f"a cell is a {type(value).__name__}")
