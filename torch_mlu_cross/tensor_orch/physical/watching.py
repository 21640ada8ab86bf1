"""Notices a cell that changes what it shares with others, which would corrupt them unseen."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import codec
from .calls import Call

SCALARS = (float, int, str, bool, type(None), bytes, complex)
_WATCHED_ITEMS, _WATCHED_BYTES, _WATCHED_ELEMENTS = 1000, 1 << 20, 4096


class ChangedError(RuntimeError):
    """A cell changed something that it shares."""


def watchable(tensors: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """As many as can be looked at around every cell."""
    return tensors[:_WATCHED_ITEMS]


def guarded(function: Any, row: Sequence[Any], call: Call, shared: list[tuple[str, Tensor]]) -> Any:
    """`function(*row)`. Raises `ChangedError` if that changes an argument or a `shared` tensor."""
    watched = [*row, *(tensor for _, tensor in shared)] if shared else row
    before = list(map(_state, watched))
    try:
        return function(*row)
    finally:
        for at, state in enumerate(before):
            if state is not None and _state(watched[at]) != state:
                raise ChangedError(
                    f"{call.task._name} changed {_described(at, len(row), call, shared)} in place, "
                    "and other cells share it: work on a clone() or a copy.deepcopy(). "
                    "backward() changes .grad, and torch.autograd.grad does not"
                )


def _described(at: int, arguments: int, call: Call, shared: list[tuple[str, Tensor]]) -> str:
    if at >= arguments:
        name = shared[at - arguments][0]
        return f"the outside value {name!r}" if name else "a tensor of its own"
    named = at - (arguments - len(call.keywords))
    return f"its argument {call.keywords[named]!r}" if named >= 0 else f"its argument {at + 1}"


def _state(value: Any, depth: int = 0) -> Any:
    """Something cheap that changes if the value does."""
    if type(value) in SCALARS:
        return id(value) if depth else None
    if isinstance(value, Tensor):
        version = 0 if value.is_inference() else value._version
        if value.requires_grad and value.is_leaf:
            return id(value), version, _state(value.grad), _content(value)
        return id(value), version
    if isinstance(value, torch.nn.Module):
        return [_state(x) for x in (*value.parameters(), *value.buffers())]
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= _WATCHED_BYTES else None
    if isinstance(value, list | tuple | dict | set):
        items = value.values() if isinstance(value, dict) else value
        small = len(value) <= _WATCHED_ITEMS and depth < 3
        return [_state(item, depth + 1) for item in items] if small else len(value)
    return None


def _content(tensor: Tensor) -> bytes | None:
    # A step written as `p.data -= ...` leaves the version as it was.
    if type(tensor) is not torch.nn.Parameter or not tensor.is_cpu:
        return None
    small = tensor.numel() <= _WATCHED_ELEMENTS and codec.is_plain_tensor(tensor.data)
    return bytes(codec.tensor_bytes(tensor)) if small else None
