"""Joins the values of cells into one tensor."""

import functools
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


def stack_or_list(values: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """What a reduction receives: the tensor or, if the values do not stack, nested lists of them."""
    try:
        return stack(values, shape)
    except TypeError:
        return objects(values).reshape(shape).tolist()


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
