"""The host code of the BANGPy kernel, the same for a card and for the simulator."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _arguments

DTYPES = {torch.float16: "float16", torch.float32: "float32"}
DTYPE_REFUSAL = "the BANGPy kernel takes float16 and float32"

# The kernel's sizes are 32-bit, and byte offsets are not known to be any wider.
_MAX_BYTES = 2**31 - 1024


class Kernel:
    """The kernel built for one target and dtype.

    Args:
        bangpy: the package, with `bangpy.script` imported, or the simulator's stand-in.
        source: the module `_bangpy_kernel`, as loaded against that package.
    """

    def __init__(self, bangpy: Any, source: Any, target: str, dtype: torch.dtype) -> None:
        self._bangpy, self._dtype = bangpy, DTYPES[dtype]
        self.built = bangpy.script.build_module.build(
            source.Cross(self._dtype), target_tag=target, name=f"cross_{self._dtype}"
        )

    def cross(self, a: Tensor, b: Tensor, dim: int) -> Tensor:
        """The product, copied through the host: BANGPy has no known way to borrow a tensor."""
        left, right = (x.detach().cpu().numpy() for x in (a, b))
        product = self.cross_arrays(left, right, dim, a.device.index or 0)
        # A tensor over NumPy's memory could not be resized, and has zero strides when empty.
        return a.new_empty(product.shape).copy_(torch.from_numpy(product))

    def cross_arrays(self, a: np.ndarray, b: np.ndarray, dim: int, card: int) -> np.ndarray:
        """Check the arguments, which the kernel cannot, and launch it on each piece that fits."""
        dim, shape = _arguments.check_shapes(a.shape, b.shape, dim)
        if not a.dtype == b.dtype == self._dtype:
            raise TypeError(f"this build takes {self._dtype}, not {a.dtype} and {b.dtype}")
        out = np.empty(shape, self._dtype)
        if out.size == 0:
            return out
        group, step = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
        a, b, result = (
            x.reshape(group, 3, step)
            for x in (np.broadcast_to(a, shape), np.broadcast_to(b, shape), out)
        )
        for piece in _pieces(group, step, _MAX_BYTES // (3 * out.itemsize)):
            arguments = self.upload(a[piece], b[piece], card)
            self.built(*arguments)
            result[piece] = arguments[2].numpy().reshape(result[piece].shape)
        return out

    def upload(self, a: np.ndarray, b: np.ndarray, card: int) -> list[Any]:
        """The arguments of the kernel's `main` for (group, 3, step) arrays that fit one launch."""
        device = self._bangpy.device(card)
        flat = (a.ravel(), b.ravel(), np.zeros(a.size, a.dtype))
        return [*(self._bangpy.Array(x, device) for x in flat), a.size, a.shape[0], a.shape[2]]


def _pieces(group: int, step: int, max_vectors: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cut (group, 3, step) between groups, and within a group if even one is too large."""
    width = min(step, max_vectors)
    height = max_vectors // width
    for top in range(0, group, height):
        for left in range(0, step, width):
            yield slice(top, top + height), slice(None), slice(left, left + width)
