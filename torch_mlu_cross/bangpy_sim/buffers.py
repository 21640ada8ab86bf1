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
    defined. In GDRAM it is n + 1 if core n wrote the element in this launch, and otherwise
    -(n + 1) if core n was the first to read it. `core` is the one that holds this view.
    """

    scope: str
    data: np.ndarray
    marks: np.ndarray
    origin: int
    core: int = 0

    @classmethod
    def whole(cls, scope: str, data: np.ndarray) -> "Buffer":
        marks = np.zeros(data.shape, bool if scope == "nram" else np.int8)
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
        # With the ellipsis, even one element is a view.
        keys = (*keys, ...)
        view = Buffer(self.scope, self.data[keys], self.marks[keys], self.origin, self.core)
        if view.data.ndim:
            return view
        if self.scope == "gdram":
            view.claim(writing=False)
        elif not view.marks:
            raise SimulationError("a scalar is read from an undefined lane")
        return RunTime(view.data) if view.data.dtype.kind == "i" else float(view.data)

    def claim(self, writing: bool) -> None:
        """Note that this core touches these GDRAM elements, unless that races with another.

        Cores run to their end in turn, so the first reader is enough to remember: if any earlier
        core has read an element, the first reader is not this one.
        """
        own = self.core + 1
        if not self.marks.any():
            self.marks[...] = own if writing else -own
            return
        clashing = (np.abs(self.marks) != own) & (self.marks != 0 if writing else self.marks > 0)
        if clashing.any():
            other = int(self.marks[clashing][0])
            clash = "read and write" if other < 0 else "both write" if writing else "write and read"
            raise SimulationError(f"cores {abs(other) - 1} and {self.core} {clash} one byte")
        self.marks[...] = own if writing else np.where(self.marks, self.marks, -own)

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


def paired_segments(destination: Buffer, source: Buffer) -> tuple[list[np.ndarray], int]:
    """The `segments` of both sides of a copy. A run ends wherever it does on either side."""
    sides = [destination.segments(), source.segments()]
    length = min(run for _, run in sides)
    return [np.add.outer(at, np.arange(0, run, length)).ravel() for at, run in sides], length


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
