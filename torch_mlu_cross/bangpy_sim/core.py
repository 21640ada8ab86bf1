"""One core's state while it runs a kernel: its place, its NRAM and its pipeline."""

import builtins
import contextvars
import inspect
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .buffers import Buffer
from .cards import Target
from .counts import CoreCounts
from .errors import SimulationError
from .scalars import RunTime

STAGES = ("data_copy", "compute", "data_copy")
# The least that any public kernel leaves to the compiler.
_RESERVED_BYTES = 4 * 1024
_ALLOCATION_BYTES = 128

running: contextvars.ContextVar["Core"] = contextvars.ContextVar("running")


def kernel_site() -> Hashable:
    """The place in the kernel that called this function's caller.

    Helpers are inlined, so each chain of calls that leads to a line makes a place of its own.
    """
    frame = inspect.currentframe()
    assert frame and frame.f_back and frame.f_back.f_back
    frame = frame.f_back.f_back
    source, site = frame.f_code.co_filename, []
    while frame and frame.f_code.co_filename == source:
        site.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(site)


@dataclass
class Shared:
    """What the cores of one launch have in common."""

    target: Target
    # The bytes of each place in the source that allocates. A compiler reserves them all at once.
    nram: dict[Hashable, int] = field(default_factory=dict)
    # The extent of each thread binding. A kernel without one runs on a single core.
    extents: dict[str, int] = field(default_factory=lambda: {"blockIdx.x": 1, "threadIdx.x": 1})


@dataclass
class _Pass:
    """One run of a pipeline's body, in which only the block number `stage` executes."""

    iteration: int
    stage: int
    blocks_seen: int = 0


class Core:
    def __init__(self, shared: Shared, cluster: int, index: int) -> None:
        self.shared = shared
        self.place = {"blockIdx.x": cluster, "threadIdx.x": index}
        self.number = cluster * shared.target.core_num + index
        self.counts = CoreCounts()
        self.block: str | None = None
        # The length of the strided slice at each place in the source, when first taken.
        self.slice_lengths: dict[Hashable, int] = {}
        self._pass: _Pass | None = None
        self._buffers: dict[Hashable, Buffer] = {}

    def bind(self, begin: int, end: int, thread: str) -> list[int]:
        """This core's one value of a thread-binding loop."""
        target = self.shared.target
        limit = {"blockIdx.x": target.cluster_num, "threadIdx.x": target.core_num}.get(thread)
        if limit is None or begin != 0 or not 1 <= end <= limit or type(end) is RunTime:
            raise SimulationError(f"{target} cannot bind {thread!r} from {begin} to {end}")
        self.shared.extents[thread] = end
        return [RunTime(self.place[thread])]

    def allocate(self, site: Hashable, shape: Sequence[int], dtype: str) -> Buffer:
        """The NRAM buffer of a place in the source. In a pipeline there are two, used in turn."""
        if any(type(extent) is RunTime for extent in shape):
            raise SimulationError("an on-chip extent must be a build-time constant")
        size = math.prod(shape) * np.dtype(dtype).itemsize
        size = -(-size // _ALLOCATION_BYTES) * _ALLOCATION_BYTES * (2 if self._pass else 1)
        if self.shared.nram.setdefault(site, size) != size:
            raise SimulationError("an on-chip extent must be a build-time constant")
        used, free = sum(self.shared.nram.values()), self.shared.target.nram_size - _RESERVED_BYTES
        if used > free:
            raise SimulationError(
                f"NRAM overflow: {used} bytes of {free}, with buffers in a pipeline counted twice"
            )
        key = (site, self._pass.iteration % 2 if self._pass else 0)
        if key not in self._buffers:
            self._buffers[key] = Buffer.whole("nram", np.zeros(shape, dtype))
        return self._buffers[key]

    def range(self, begin: int, end: int, pipeline: bool) -> Iterator[int]:
        """A loop's values. A pipeline overlaps: load i, then compute i - 1, then store i - 2."""
        if not pipeline:
            yield from map(RunTime, builtins.range(begin, end))
            return
        if self._pass:
            raise SimulationError("pipelines cannot nest")
        if end <= begin:
            raise SimulationError("a pipeline of no iterations is not known to work on a card")
        for tick in builtins.range(begin, end + len(STAGES) - 1):
            for stage in builtins.range(len(STAGES)):
                if begin <= tick - stage < end:
                    self._pass = _Pass(tick - stage, stage)
                    yield RunTime(tick - stage)
                    if self._pass.blocks_seen != len(STAGES):
                        raise SimulationError(f"a pipeline's blocks must be {STAGES}")
        self._pass = None

    def enter_block(self, name: str) -> Iterator[None]:
        """Yields once if the block is to execute now, and otherwise not at all."""
        if not self._pass or self.block:
            raise SimulationError("a block belongs directly in a pipeline")
        position = self._pass.blocks_seen
        if STAGES[position : position + 1] != (name,):
            raise SimulationError(f"a pipeline's blocks must be {STAGES}")
        self._pass.blocks_seen += 1
        if position == self._pass.stage:
            self.block = name
            yield
            self.block = None

    def require_block(self, name: str, action: str) -> None:
        if self._pass and self.block != name:
            raise SimulationError(f"in a pipeline, {action} belongs in a {name!r} block")
