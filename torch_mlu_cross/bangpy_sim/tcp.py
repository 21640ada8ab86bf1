"""The simulated part of `bangpy.script.tcp`: allocation, copies, intrinsics and their rules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import scalars
from .buffers import DTYPES, Buffer, paired_segments
from .cards import Target
from .core import kernel_site, running
from .errors import SimulationError

__all__ = [
    "add",
    "alloc_buffer",
    "assign",
    "block",
    "cast",
    "match_buffer",
    "max",
    "memcpy",
    "min",
    "multiply",
    "round_down",
    "round_up",
    "subtract",
    "target",
    "thread_binding",
    "transpose",
]

MAX_SEGMENTS = 65536
_OPERAND_BYTES = 128
_ALIGNMENT_BYTES = 64

min, max = scalars.minimum, scalars.maximum
round_up, round_down = scalars.round_up, scalars.round_down


def target() -> Target:
    return running.get().shared.target


def thread_binding(begin: int, end: int, thread: str) -> list[int]:
    return running.get().bind(begin, end, thread)


def block(name: str) -> Iterator[None]:
    return running.get().enter_block(name)


def cast(value: Any, dtype: str) -> Any:
    return scalars.derived(np.array(value).astype(dtype).item(), value)


def match_buffer(handle: Buffer, shape: Sequence[int], dtype: str) -> Buffer:
    if (tuple(shape), dtype) != (handle.data.shape, handle.data.dtype.name):
        raise SimulationError(
            f"match_buffer expects {dtype} {tuple(shape)}, "
            f"and was given {handle.data.dtype} {handle.data.shape}"
        )
    return handle


def alloc_buffer(shape: Sequence[int], dtype: str, scope: str) -> Buffer:
    if scope != "nram" or dtype not in DTYPES:
        raise SimulationError(f"{dtype} in scope {scope!r} is not simulated")
    return running.get().allocate(kernel_site(), shape, dtype)


def memcpy(destination: Buffer, source: Buffer) -> None:
    core = running.get()
    if _describe(destination) != _describe(source):
        raise SimulationError(f"memcpy to {_describe(destination)} from {_describe(source)}")
    if np.shares_memory(destination.data, source.data):
        raise SimulationError("memcpy between views that overlap")
    starts, length = paired_segments(destination, source)
    segments = len(starts[0])
    if segments > MAX_SEGMENTS:
        raise SimulationError(f"too many segments: {segments} in one copy, of {MAX_SEGMENTS}")

    if destination.scope == source.scope == "nram":
        core.counts.on_chip_segments += segments
    for view, offsets in zip((destination, source), starts, strict=True):
        if view.scope == "gdram":
            core.require_block("data_copy", "a copy to or from GDRAM")
            view.claim(writing=view is destination)
            core.counts._add_gdram_copy(offsets, length, writing=view is destination)

    defined = source.marks if source.scope == "nram" else True
    if destination.scope == "gdram" and not np.all(defined):
        raise SimulationError(f"{np.count_nonzero(~source.marks)} undefined lanes reach GDRAM")
    destination.data[...] = source.data
    if destination.scope == "nram":
        destination.marks[...] = defined


def multiply(destination: Buffer, left: Buffer, right: Buffer | float) -> None:
    _elementwise(np.multiply, destination, left, right)


def subtract(destination: Buffer, left: Buffer, right: Buffer | float) -> None:
    _elementwise(np.subtract, destination, left, right)


def add(destination: Buffer, left: Buffer, right: Buffer | float) -> None:
    _elementwise(np.add, destination, left, right)


def assign(destination: Buffer, value: float) -> None:
    _begin_intrinsic("assign", _OPERAND_BYTES, destination)
    destination.data[...] = value
    destination.marks[...] = True


def transpose(destination: Buffer, source: Buffer) -> None:
    _begin_intrinsic("transpose", _ALIGNMENT_BYTES, destination, source)
    if source.data.ndim != 2 or destination.data.shape != source.data.shape[::-1]:
        raise SimulationError(f"transpose to {_describe(destination)} from {_describe(source)}")
    # MLU3xx is said to be laxer. One rule for all targets errs on the safe side.
    if any(extent * source.data.itemsize % _ALIGNMENT_BYTES for extent in source.data.shape):
        raise SimulationError(
            f"misaligned transpose of {_describe(source)}: "
            f"each extent must be a multiple of {_ALIGNMENT_BYTES} bytes"
        )
    if np.may_share_memory(destination.data, source.data):
        raise SimulationError("transpose cannot work in place")
    destination.data[...] = source.data.T
    destination.marks[...] = source.marks.T


def _elementwise(
    operation: Callable[..., Any], destination: Buffer, left: Buffer, right: Buffer | float
) -> None:
    """Each operation rounds once, to nearest even. An undefined lane gives an undefined lane."""
    sources = [left, right] if isinstance(right, Buffer) else [left]
    _begin_intrinsic(operation.__name__, _OPERAND_BYTES, destination, *sources)
    for source in sources:
        if source.data.shape != destination.data.shape:
            raise SimulationError(f"operands {_describe(destination)} and {_describe(source)}")
        shifted = source.offset != destination.offset
        if shifted and np.may_share_memory(source.data, destination.data):
            raise SimulationError("an operand partly overlaps the destination")
    other = right.data if isinstance(right, Buffer) else left.data.dtype.type(right)
    with np.errstate(all="ignore"):
        operation(left.data, other, out=destination.data)
    destination.marks[...] = left.marks & sources[-1].marks


def _begin_intrinsic(name: str, length_unit: int, *operands: Buffer) -> None:
    core = running.get()
    core.require_block("compute", name)
    core.counts.intrinsic_calls += 1
    for operand in operands:
        if operand.scope != "nram" or not operand.data.flags.c_contiguous:
            raise SimulationError(f"{name} takes dense NRAM operands")
        if operand.data.dtype != operands[0].data.dtype:
            raise SimulationError(f"operands {_describe(operands[0])} and {_describe(operand)}")
        if operand.data.nbytes % length_unit or operand.offset % _ALIGNMENT_BYTES:
            raise SimulationError(
                f"misaligned operand of {name}: {operand.data.nbytes} bytes at offset "
                f"{operand.offset}, where multiples of {length_unit} and {_ALIGNMENT_BYTES} are due"
            )


def _describe(view: Buffer) -> str:
    return f"{view.data.dtype} {view.data.shape}"
