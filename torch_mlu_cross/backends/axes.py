"""The batch axes of a product, as a kernel that takes any strides wants them."""

import math
from typing import NamedTuple

Ints = tuple[int, ...]


class Axis(NamedTuple):
    """`strides` are those of (a, b, out), in elements."""

    size: int
    strides: Ints


def broadcast_strides(shape: Ints, strides: Ints) -> Ints:
    """The strides of a tensor once its axes of size 1 are stretched."""
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))


def contiguous_strides(shape: Ints) -> Ints:
    """The strides of a new tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_batch_axes(shape: Ints, dim: int, strides: tuple[Ints, ...]) -> list[Axis]:
    """The batch axes in the output's memory order, outermost first. There is at least one."""
    batch = [
        Axis(size, tuple(operand[index] for operand in strides))
        for index, size in enumerate(shape)
        if index != dim and size > 1
    ]
    merged: list[Axis] = []
    for axis in sorted(batch, key=lambda axis: -axis.strides[-1]):
        if merged and merged[-1].strides == tuple(axis.size * s for s in axis.strides):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged or [Axis(1, tuple(3 * operand[dim] for operand in strides))]
