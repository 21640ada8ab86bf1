"""Tells when a solve may reuse what the last one worked out from the user's tensors.

A change through NumPy or `.data` leaves no trace on a tensor, so its bytes are compared. What was
read from unchanged bytes is then the very same object, and all that follows compares identities.
"""

import ctypes
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

_T = TypeVar("_T")
# In bytes. Beyond this, reading again is little beside the solve, and a copy would be felt.
_LARGEST = 2**20
_PAGE = 4096
_PLAIN = Tensor, torch.nn.Parameter
_FLOATS = {torch.float32: np.float32, torch.float64: np.float64}


def is_worth_keeping(tensor: Tensor) -> bool:
    return (
        type(tensor) in _PLAIN
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.nbytes <= _LARGEST
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not torch.is_inference_mode_enabled()
    )


def bytes_of(tensors: Iterable[Tensor]) -> list[Any] | None:
    """Equal only for equal values. None unless all are worth keeping."""
    found: list[Any] = []
    for tensor in tensors:
        if not is_worth_keeping(tensor):
            return None
        length = tensor.nbytes
        if not tensor.is_contiguous():
            # Taking the gaps along is quicker than a copy, unless they are most of it.
            shape, strides = tensor.shape, tensor.stride()
            span = (1 + sum(map(operator.mul, shape, strides)) - sum(strides)) * tensor.itemsize
            if span > 2 * length + _PAGE:
                tensor = tensor.contiguous()
            else:
                found.append(strides)
                length = span
        # `numpy()` would forbid the user to resize it ever after.
        found.append(ctypes.string_at(tensor.data_ptr(), length))
    return found


def numbers_of(tensor: Tensor) -> np.ndarray | None:
    """A read-only copy of a float tensor that is worth keeping. On small ones NumPy is far quicker."""
    dtype = _FLOATS.get(tensor.dtype)
    if dtype is None or not is_worth_keeping(tensor) or tensor.is_neg():
        return None
    own = tensor.contiguous()
    return np.ndarray(own.shape, dtype, ctypes.string_at(own.data_ptr(), own.nbytes))


class Last(Generic[_T]):
    """What was last made, while its sources are the very same objects. A copy has nothing."""

    def __init__(self) -> None:
        self._kept: tuple[Sequence[Any], _T] | None = None

    def of(self, sources: Sequence[Any], make: Callable[[], _T]) -> _T:
        kept = self._kept
        if kept and len(sources) == len(kept[0]) and all(map(operator.is_, sources, kept[0])):
            return kept[1]
        self._kept, made = None, make()
        if all(is_worth_keeping(x) for x in sources if isinstance(x, Tensor)):
            self._kept = sources, made
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return Last, ()
