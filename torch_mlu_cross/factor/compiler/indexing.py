"""ATen's look-ups, at indices that are computed.

Each rule gives, for every entry of the result, its index along each axis of the source.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .arrays import each
from .expressions import Scalar

_Shape = tuple[int, ...]


def _whole(shape: _Shape) -> list[Any]:
    return list(np.indices(shape, sparse=True))


def _checked(index: np.ndarray, size: int, wraps: bool = False) -> np.ndarray:
    """Within the axis whatever happens, and with a requirement that it was so anyway."""

    def checked(at: Scalar) -> Scalar:
        at = (at < 0).where(at + size, at) if wraps else at
        inside = (at >= 0) & (at < size)
        at.table.require(inside)
        return inside.where(at, 0)

    return each(checked, index)


def _index(shape: _Shape, indices: Sequence[np.ndarray | None]) -> list[Any]:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    common = np.broadcast_shapes(*(index.shape for index in given.values()))
    others = [axis for axis in range(len(shape)) if axis not in given]
    # The indices' own axes stay in place if those are adjacent, and otherwise come first.
    first = min(given) if max(given) - min(given) < len(given) else 0
    sizes = [shape[axis] for axis in others]
    grid = _whole((*sizes[:first], *common, *sizes[first:]))
    found = dict(zip(others, grid[:first] + grid[first + len(common) :], strict=True))
    for axis, index in given.items():
        trailing = (1,) * (len(others) - first)
        found[axis] = _checked(index, shape[axis], wraps=True).reshape(index.shape + trailing)
    return [found[axis] for axis in range(len(shape))]


def _gather(shape: _Shape, dim: int, index: np.ndarray, sparse_grad: bool = False) -> list[Any]:
    found = _whole(index.shape)
    found[dim] = _checked(index, shape[dim])
    return found


def _index_select(shape: _Shape, dim: int, index: np.ndarray) -> list[Any]:
    dim %= len(shape)
    return _index(shape, [None] * dim + [_checked(index.ravel(), shape[dim])])


RULES: dict[str, Callable[..., list[Any]]] = {
    "index": _index,
    "gather": _gather,
    "index_select": _index_select,
}


def entries(shape: _Shape, indices: list[Any]) -> np.ndarray:
    """The places in a contiguous source."""
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # An axis of one entry adds nothing, and most are such under `vmap`.
    terms = [at * stride for at, stride, n in zip(indices, strides, shape, strict=True) if n > 1]
    full = np.broadcast_shapes(*map(np.shape, indices))
    return np.broadcast_to(sum(terms[1:], terms[0]) if terms else 0, full)


def selected(source: np.ndarray, indices: list[Any]) -> np.ndarray:
    """From an array of scalars, by selects."""

    def pick(part: Any, at: Any, *rest: Any) -> Scalar:
        if not isinstance(at, Scalar):
            return pick(part[at], *rest) if rest else part[at]
        found, *others = (pick(part, k, *rest) for k in range(len(part)))
        for k, other in enumerate(others, 1):
            found = at.equals(k).where(other, found)
        return found

    return each(lambda *at: pick(source, *at), *indices)
