"""Calls a function of each item as compiled code, where that can be.

Tensors have their own axes and then (graphs, items), in which they broadcast. The function treats
each item alone. Results that are not masks get the dtype of the first tensor.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .direct import can_leave_torch
from .emit import Array
from .expressions import NotCompilable
from .kernel import SHARED, Kernel, Launch, Strides, components_first
from .programs import Program, program_of


def mapped(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`. Arguments that are no tensors count as part of the function."""
    return mapped_to_several(function, *arguments)[0]


def mapped_to_several(
    function: Callable[..., Any], *arguments: Any, masks: int = 0, items_first: bool = False
) -> list[Tensor]:
    """The same for several results, of which the last so many are `masks`.

    With `items_first`, compiled code lays each item's entries side by side in memory.
    """
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    bound = _Bound(function, tuple([... if isinstance(x, Tensor) else x for x in arguments]))
    if can_leave_torch(*tensors) and not torch.is_autocast_enabled("cpu"):
        with contextlib.suppress(NotCompilable):
            return _compiled(bound, tensors, masks, items_first)
    results = bound(*tensors)
    return [x if x.dtype == torch.bool else x.to(tensors[0].dtype) for x in results]


@dataclass(frozen=True)
class _Bound:
    """`arguments` has an ellipsis for each tensor."""

    function: Any
    arguments: tuple[Any, ...]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        results = self.function(*(next(given) if x is ... else x for x in self.arguments))
        return [results] if isinstance(results, Tensor) else list(results)


def _compiled(
    function: _Bound, tensors: Sequence[Tensor], masks: int, items_first: bool
) -> list[Tensor]:
    ((rows,), (columns,)) = ({x.shape[axis] for x in tensors} - {1} or {1} for axis in (-2, -1))
    if not rows * columns:
        raise NotCompilable("there is no item to trace it on")
    layout = tuple([(x.shape[:-2], x.dtype) for x in tensors])
    program, tables = program_of(function, layout, lambda: [x[..., :1, :1] for x in tensors])
    if not can_leave_torch(*tables):
        raise NotCompilable("it has captured a tensor that needs a gradient")
    dtypes = (tensors[0].dtype,) * (len(program.outputs) - masks) + (torch.bool,) * masks
    kernel = program.derived(_values, tuple([x.dtype for x in tensors]), dtypes)
    results, strides = [], [*map(components_first, tensors), *[SHARED] * len(tables)]
    for output, dtype in zip(program.outputs, dtypes, strict=True):
        shape = output.shape[:-2]
        if items_first:
            result = torch.empty(rows, columns, *shape, dtype=dtype, device="cpu")
            results.append(result.movedim((0, 1), (-2, -1)))
            strides.append(Strides(columns * math.prod(shape), math.prod(shape)))
        else:
            results.append(torch.empty(*shape, rows, columns, dtype=dtype, device="cpu"))
            strides.append(components_first(results[-1]))
    arrays = [x.contiguous() for x in (*tensors, *tables)] + results
    if not Launch(kernel, rows, columns, strides)([x.data_ptr() for x in arrays]):
        raise NotCompilable("an index, an integer or a pivot is out of range")
    return results


def _values(
    program: Program, given: tuple[torch.dtype, ...], results: tuple[torch.dtype, ...]
) -> Kernel:
    if any(x.shape[-2:] != (1, 1) or not x.size for x in program.outputs):
        raise NotCompilable("it is not a function of each item alone")
    arrays = [*map(Array, given), *(Array(own, packed=True) for own in program.tables)]
    return Kernel([*arrays, *map(Array, results)], [list(x.flat) for x in program.outputs], {})
