"""Calls a function of each item as compiled code, where that can be."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compiler.emit import Array
from ..compiler.expressions import NotCompilable
from ..compiler.kernel import SHARED, Kernel, Launch, components_first
from ..compiler.programs import Program, program_of
from .compiled_batch import refusal


def mapped(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, in the dtype of the first. It is compiled if gradients are off.

    The tensors and the result have their own axes and then (graphs, items). The first has all of
    those, the others broadcast to it, and the function treats each item alone.
    """
    if not (torch.is_grad_enabled() or refusal(tensors[0].device)):
        with contextlib.suppress(NotCompilable):
            return _compiled(function, tensors)
    return function(*tensors).to(tensors[0].dtype)


@dataclass(frozen=True)
class _Listed:
    function: Any

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return [self.function(*tensors)]


def _compiled(function: Callable[..., Tensor], tensors: tuple[Tensor, ...]) -> Tensor:
    layout = tuple([(x.shape[:-2], x.dtype) for x in tensors])
    program, tables = program_of(
        _Listed(function), layout, lambda: [x[..., :1, :1] for x in tensors]
    )
    kernel = program.derived(_values, tuple([x.dtype for x in tensors]))
    items = tensors[0].shape[-2:]
    found = tensors[0].new_empty(program.outputs[0].shape[:-2] + items)
    strides = [*map(components_first, tensors), *[SHARED] * len(tables), components_first(found)]
    arrays = [x.contiguous() for x in (*tensors, *tables, found)]
    if not Launch(kernel, items[0], items[1], strides)([x.data_ptr() for x in arrays]):
        raise NotCompilable("an index, an integer or a pivot is out of range")
    return found


def _values(program: Program, dtypes: tuple[torch.dtype, ...]) -> Kernel:
    (output,) = program.outputs
    if output.shape[-2:] != (1, 1) or not output.size:
        raise NotCompilable("it is not a function of each item alone")
    arrays = [*map(Array, dtypes), *(Array(own, packed=True) for own in program.tables)]
    return Kernel([*arrays, Array(dtypes[0])], [list(output.flat)], {})
