"""How DTensor may shard the op."""

from typing import Any

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .. import _arguments


def register() -> None:
    register_sharding(torch.ops.mlu.cross.default)(_shardings)


def _shardings(a: Any, b: Any, dim: int | None = None) -> list[tuple[list[Any], list[Any]]]:
    """The placements (of the result, of the inputs) with which each rank can work by itself."""
    # With no `dim` each rank searches its own shard, where an earlier axis could have size 3.
    vectors = _arguments.default_dim(a.shape, b.shape) if dim is None else dim
    vectors, shape = _arguments.check_shapes(a.shape, b.shape, vectors)
    shardings: list[tuple[list[Any], list[Any]]] = [([Replicate()], [Replicate(), Replicate()])]
    for axis in range(vectors if dim is None else 0, len(shape)):
        if axis != vectors:
            inputs = [Shard(axis) if x.shape[axis] == shape[axis] else Replicate() for x in (a, b)]
            shardings.append(([Shard(axis)], inputs))
    return shardings
