"""Buffers and their views, with what is known of each element."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .errors import SimulationError
from .scalars import RunTime

DTYPES = ("float16", "float32", "int16", "int32")


@dataclass(frozen=True, eq=False)
class Buffer:
    """A view of NRAM or GDRAM. Every allocation is taken to start on a 128-byte boundary.

    `marks` has an entry for each element of `data`. In NRAM it says whether the element is
    defined. In GDRAM it is the core that wrote the element in this launch, counted from 1.
    """

    scope: str
    data: np.ndarray
    marks: np.ndarray
    origin: int

    @classmethod
    def whole(cls, scope: str, data: np.ndarray) -> "Buffer":
        marks = np.zeros(data.shape, bool if scope == "nram" else np.uint8)
        return cls(scope, data, marks, data.ctypes.data)

    @property
    def offset(self) -> int:
        """Bytes from the start of the allocation."""
        return self.data.ctypes.data - self.origin

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if len(keys) > self.data.ndim:
            raise SimulationError(f"{len(keys)} indices into a buffer of shape {self.data.shape}")
        for index, extent in zip(keys, self.data.shape, strict=False):
            _check_bounds(index, extent)
        data, marks = self.data[keys], self.marks[keys]
        if data.ndim:
            return Buffer(self.scope, data, marks, self.origin)
        if self.scope == "nram" and not marks:
            raise SimulationError("a scalar is read from an undefined lane")
        return RunTime(data) if data.dtype.kind == "i" else float(data)

    def reshape(self, shape: tuple[int, ...]) -> "Buffer":
        if not self.data.flags.c_contiguous:
            raise SimulationError("only a dense view can be reshaped")
        if min(shape) < 1 or math.prod(shape) != self.data.size:
            raise SimulationError(f"cannot reshape {self.data.shape} to {tuple(shape)}")
        return replace(self, data=self.data.reshape(shape), marks=self.marks.reshape(shape))

    def flatten(self) -> "Buffer":
        return self.reshape((self.data.size,))

    def segments(self) -> tuple[np.ndarray, int]:
        """The byte offset of each contiguous run, and the bytes in one."""
        length = self.data.itemsize
        axes = [a for a in zip(self.data.shape, self.data.strides, strict=True) if a[0] > 1]
        while axes and axes[-1][1] == length:
            length *= axes.pop()[0]
        if len(axes) > 1:
            raise SimulationError("a copy can have one stride, and this view needs several")
        count, stride = axes[0] if axes else (1, 0)
        return self.offset + stride * np.arange(count, dtype=np.int64), length


def _check_bounds(index: Any, extent: int) -> None:
    """NumPy would clip a slice and wrap a negative index. A core touches whatever lies there."""
    if not isinstance(index, slice):
        index = slice(index, index + 1)
    touched = range(
        index.start or 0,
        extent if index.stop is None else index.stop,
        1 if index.step is None else index.step,
    )
    if touched.step < 0 or not touched:
        raise SimulationError(f"the view {touched.start}:{touched.stop} is empty or runs backwards")
    if touched[0] < 0 or touched[-1] >= extent:
        raise SimulationError(
            f"the view from {touched[0]} to {touched[-1]} is out of bounds for extent {extent}"
        )
