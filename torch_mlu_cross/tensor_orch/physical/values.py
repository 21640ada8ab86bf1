"""Makes a cell's value what the cache would give back, unless a gradient flows through it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch_internals
from ..errors import SweepError
from .calls import Lazy, Task
from .survey import Survey
from .watching import SCALARS


class Settled(NamedTuple):
    """The value to use, and whether a gradient leads from it to something outside the cell.

    It holds these `definitions` of the user's, and `File`s with these `paths`.
    """

    value: Any
    attached: bool
    definitions: Sequence[Any] = ()
    paths: Sequence[Path] = ()


class Settler:
    """For the cells of one chunk, whose function and arguments it looks through once at most."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._known: dict[int, tuple[Any, list[Tensor] | None]] = {}

    def settle(self, value: Any, row: Sequence[Any], live: bool) -> Settled:
        if type(value) is Tensor and not value.requires_grad:
            return Settled(_as_stored(value), False)
        leaves, survey = _torch_internals.pytree.tree_leaves(value), Survey()
        for leaf in leaves:
            if isinstance(leaf, Lazy):
                raise SweepError(
                    f"the cell returned {leaf!r}, which has no value yet: inside a cell, call the "
                    "plain function, as f.function(...)"
                )
        inside = _tensors_in([x for x in leaves if not isinstance(x, Tensor)], survey)
        held = None if inside is None else [*(x for x in leaves if isinstance(x, Tensor)), *inside]
        found = self._without_gradient(value, leaves, held, row, live)
        return Settled(*found, survey.definitions(), survey.paths)

    def _without_gradient(
        self, value: Any, leaves: list[Any], held: list[Tensor] | None, row: Any, live: bool
    ) -> tuple[Any, bool]:
        if held is None and live:
            return value, True
        tracked = [tensor for tensor in held or () if tensor.requires_grad]
        with_grad = [tensor for tensor in tracked if tensor.is_leaf and tensor.grad is not None]
        if (tracked and live) or with_grad:
            outside = self._outside(row)
            if live and (outside is None or _lead_to(tracked, outside)):
                return value, True
            # A pickled module has no `.grad`, so one that the cell made has none either.
            theirs = set(map(id, with_grad if outside is None else outside))
            for tensor in with_grad:
                if id(tensor) not in theirs:
                    tensor.grad = None
        for leaf in leaves:
            if isinstance(leaf, Tensor) and _as_stored(leaf) is not leaf:
                return _torch_internals.pytree.tree_map_only(Tensor, _as_stored, value), False
        return value, False

    def _outside(self, row: Sequence[Any]) -> list[Tensor] | None:
        """The tensors that were there before the cell, or None if they cannot all be found."""
        found = [value for value in row if isinstance(value, Tensor)]
        for value in (self._task, *row):
            if type(value) in SCALARS or isinstance(value, Tensor):
                continue
            if id(value) not in self._known:
                self._known[id(value)] = value, _tensors_in(value, Survey())
            if (tensors := self._known[id(value)][1]) is None:
                return None
            found += tensors
        return found


def _tensors_in(value: Any, survey: Survey) -> list[Tensor] | None:
    """All that it holds or its code reaches, or None if some part of it cannot be read."""
    if survey.over(value).problem or survey.unreadable:
        return None
    return [*(tensor for _, tensor in survey.tensors), *survey.ignored]


def _lead_to(tensors: list[Tensor], outside: list[Tensor]) -> bool:
    """Whether a backward pass from any of `tensors` would reach any of `outside`."""
    leaves, steps = set(map(id, outside)), {tensor.grad_fn for tensor in outside} - {None}
    if not leaves.isdisjoint(map(id, tensors)):
        return True
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while waiting:
        if (step := waiting.pop()) not in seen:
            if step in steps or id(getattr(step, "variable", None)) in leaves:
                return True
            # A reentrant checkpoint keeps the weights that it uses out of the graph.
            if step.name() == "CheckpointFunctionBackward":
                return True
            seen.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return False


def _as_stored(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return tensor if tensor.is_contiguous() else tensor.contiguous()
