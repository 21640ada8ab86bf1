"""Runs a chunk of cells of one function, wherever an executor has put it."""

import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from . import stacking
from .node import Call

_SCALARS = (float, int, str, bool, type(None), bytes, complex)
# A chunk hands back what it has after this long, so that it is stored and its dependents start.
_RETURN_SECONDS = 0.25
_WATCHED_ITEMS, _WATCHED_BYTES = 1000, 1 << 20


class Done(NamedTuple):
    """A cell's value, and whether it holds a gradient that storing it would lose."""

    value: Any
    attached: bool


class Failed(NamedTuple):
    traceback: str
    error: BaseException | None = None


class Chunk(NamedTuple):
    """`rows` has each cell's arguments, and `live` whether a gradient may be wanted through it."""

    call: Call
    rows: list[tuple[Any, ...]]
    live: list[bool]

    def run(self) -> Iterator[Done | Failed]:
        """An outcome for each of the first cells, and for one at least."""
        if self.call.mapped:
            yield from self._run_vectorized()
            return
        deadline = time.monotonic() + _RETURN_SECONDS
        for row, live in zip(self.rows, self.live, strict=True):
            try:
                outcome: Done | Failed = _done(_guarded(self.call, row, self.call), live)
            except (Exception, SystemExit) as error:
                outcome = _failed(error)
            yield outcome
            if type(outcome) is Failed or time.monotonic() > deadline:
                return

    def _run_vectorized(self) -> list[Done | Failed]:
        """One `vmap` call for each set of cells whose mapped arguments stack."""
        mapped = self.call.mapped
        alike: dict[tuple[Any, ...], list[int]] = {}
        for number, given in enumerate(self.rows):
            alike.setdefault(tuple(_sort(given[at]) for at in mapped), []).append(number)
        outcomes: list[Any] = [None] * len(self.rows)
        for sorts, numbers in alike.items():
            row = list(self.rows[numbers[0]])
            batched = [at for at, sort in zip(mapped, sorts, strict=True) if type(sort) is not int]
            try:
                for at in batched:
                    row[at] = stacking.stack([self.rows[n][at] for n in numbers], (len(numbers),))
                if batched:
                    in_dims = tuple(0 if at in batched else None for at in range(len(row)))
                    leaves, tree = _pytree.tree_flatten(
                        _guarded(torch.vmap(self.call.__call__, in_dims), row, self.call)
                    )
                    cells = zip(*(leaf.unbind() for leaf in leaves), strict=True)
                    values = [_pytree.tree_unflatten(cell, tree) for cell in cells]
                else:
                    values = [_guarded(self.call, row, self.call)] * len(numbers)
                for number, value in zip(numbers, values, strict=True):
                    outcomes[number] = _done(value, self.live[number])
            except Exception as error:
                for number in numbers:
                    outcomes[number] = _failed(error)
        return outcomes


def is_batchable(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.number | float | int | complex)


def _sort(value: Any) -> Any:
    """Equal for values that stack without a change of dtype. For one that cannot stack, its id."""
    if not is_batchable(value):
        return id(value)
    return (type(value), *(getattr(value, name, None) for name in ("shape", "dtype", "device")))


def _guarded(function: Any, row: Any, call: Call) -> Any:
    """Cells share their arguments, so one that changed them would corrupt the others unseen."""
    before = [_state(value) for value in row]
    result = function(*row)
    for at, (value, state) in enumerate(zip(row, before, strict=True)):
        if state is not None and _state(value) != state:
            named = at - (len(row) - len(call.keywords))
            which = repr(call.keywords[named]) if named >= 0 else f"number {at + 1}"
            raise RuntimeError(
                f"{call.task.name} changed its argument {which} in place, and other cells share it: "
                "work on a clone() or a copy.deepcopy()"
            )
    return result


def _state(value: Any, depth: int = 0) -> Any:
    """Something cheap that changes if the value does."""
    if type(value) in _SCALARS:
        return id(value) if depth else None
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, torch.nn.Module):
        return [_state(x) for x in (*value.parameters(), *value.buffers())]
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.nbytes <= _WATCHED_BYTES else None
    if isinstance(value, list | tuple | dict | set):
        items = value.values() if isinstance(value, dict) else value
        small = len(value) <= _WATCHED_ITEMS and depth < 3
        return [_state(item, depth + 1) for item in items] if small else len(value)
    return None


def _done(value: Any, live: bool) -> Done:
    if type(value) in _SCALARS:
        return Done(value, False)
    leaves = _pytree.tree_leaves(value)
    attached = any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves)
    if live:
        return Done(value, attached or any(map(_holds_gradient, leaves)))
    # Nobody outside can want this gradient, and a value from the cache would not have it.
    return Done(_pytree.tree_map_only(Tensor, Tensor.detach, value) if attached else value, False)


def _holds_gradient(leaf: Any) -> bool:
    from .fingerprint import fingerprint

    return (
        type(leaf) not in _SCALARS
        and not isinstance(leaf, Tensor)
        and fingerprint(leaf, set()).live
    )


def _failed(error: BaseException) -> Failed:
    return Failed("".join(traceback.format_exception(error)), error)
