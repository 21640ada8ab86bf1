"""Runs a chunk of cells of one function, wherever an executor has put it."""

import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _torch_internals
from . import stacking
from .calls import Call
from .values import Settler
from .watching import SCALARS, ChangedError, guarded

# A chunk hands back what it has after this long, so that it is stored and its dependents start.
_RETURN_SECONDS = 0.25


class Done(NamedTuple):
    """A cell's value, and whether it holds a gradient that storing it would lose."""

    value: Any
    attached: bool


class Failed(NamedTuple):
    """`fatal` is whether other cells can no longer be trusted, so that the run must stop."""

    traceback: str
    error: BaseException | None = None
    fatal: bool = False


class Chunk(NamedTuple):
    """`rows` has each cell's arguments, and `live` whether a gradient may be wanted through it.

    `shared` has the tensors that the function reaches by itself, each with a name.
    """

    call: Call
    rows: list[tuple[Any, ...]]
    live: list[bool]
    shared: list[tuple[str, Tensor]]

    def run(self) -> Iterator[Done | Failed]:
        """An outcome for each of the first cells, and for one at least."""
        if self.call.mapped:
            yield from self._run_vectorized()
            return
        call, shared, settler = self.call, self.shared, Settler(self.call.task)
        deadline = time.monotonic() + _RETURN_SECONDS
        for row, live in zip(self.rows, self.live, strict=True):
            try:
                value = guarded(call, row, call, shared)
                outcome: Done | Failed = (
                    Done(value, False)
                    if type(value) in SCALARS
                    else Done(*settler.settle(value, row, live))
                )
            except (Exception, SystemExit) as error:
                outcome = _failed(error)
            yield outcome
            if type(outcome) is Failed or time.monotonic() > deadline:
                return

    def _run_vectorized(self) -> list[Done | Failed]:
        """One `vmap` call for each set of cells whose mapped arguments stack."""
        mapped, settler = self.call.mapped, Settler(self.call.task)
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
                in_dims = tuple(0 if at in batched else None for at in range(len(row)))
                function = torch.vmap(self.call.__call__, in_dims) if batched else self.call
                whole, attached = settler.settle(
                    guarded(function, row, self.call, self.shared),
                    row,
                    any(self.live[number] for number in numbers),
                )
                values = [whole] * len(numbers)
                if batched:
                    leaves, tree = _torch_internals.pytree.tree_flatten(whole)
                    cells = zip(*(leaf.unbind() for leaf in leaves), strict=True)
                    values = [_torch_internals.pytree.tree_unflatten(cell, tree) for cell in cells]
                for number, value in zip(numbers, values, strict=True):
                    outcomes[number] = Done(value, attached)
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


def _failed(error: BaseException) -> Failed:
    return Failed("".join(traceback.format_exception(error)), error, type(error) is ChangedError)
