"""The simulated part of `bangpy.script.tcp`: allocation, copies, intrinsics and their rules."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import scalars
from .buffers import DTYPES, Buffer
from .cards import Target
from .core import running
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
    # Helpers are inlined, so each chain of calls that leads here has a buffer of its own.
    frame = inspect.currentframe()
    assert frame and frame.f_back
    source, site = frame.f_back.f_code.co_filename, []
    frame = frame.f_back
    while frame and frame.f_code.co_filename == source:
        site.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return running.get().allocate(tuple(site), shape, dtype)


def memcpy(destination: Buffer, source: Buffer) -> None:
    core = running.get()
    if _describe(destination) != _describe(source):
        raise SimulationError(f"memcpy to {_describe(destination)} from {_describe(source)}")
    if np.shares_memory(destination.data, source.data):
        raise SimulationError("memcpy between views that overlap")
    runs = {view: view.segments() for view in (destination, source)}
    segments = int(np.max([len(starts) for starts, _ in runs.values()]))
    if segments > MAX_SEGMENTS:
        raise SimulationError(f"too many segments: {segments} in one copy, of {MAX_SEGMENTS}")

    in_gdram = [view for view in runs if view.scope == "gdram"]
    if not in_gdram:
        core.counts.on_chip_segments += segments
    for view in in_gdram:
        core.require_block("data_copy", "a copy to or from GDRAM")
        others = view.marks[(view.marks != 0) & (view.marks != core.number + 1)]
        if others.size:
            clash = "both write" if view is destination else "write and read"
            raise SimulationError(f"cores {others[0] - 1} and {core.number} {clash} one byte")
        core.counts._add_gdram_copy(*runs[view], writing=view is destination)

    defined = source.marks if source.scope == "nram" else True
    if destination.scope == "gdram" and not np.all(defined):
        raise SimulationError(f"{np.count_nonzero(~source.marks)} undefined lanes reach GDRAM")
    destination.data[...] = source.data
    destination.marks[...] = defined if destination.scope == "nram" else core.number + 1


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
