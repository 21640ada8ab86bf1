"""One attempt at a chunk: its cells timed, on as many threads as their function asks for."""

import contextlib
import inspect
import time
from collections.abc import Generator, Iterator

import torch

from .cells import Chunk, Done, Failed

# An outcome and its seconds. None stands for a cell that is still to be run.
Timed = tuple[Done | Failed, float] | None


class TimedOut(Failed):
    """A cell that was ended for running too long."""

    __slots__ = ()


def attempt(chunk: Chunk, whole_process: bool = True) -> Generator[Timed, None, None]:
    """`whole_process` is whether no other cell runs in it, so that BLAS may be limited too."""
    threads, clock = chunk.call.task._threads, time.perf_counter
    with _limited(threads, whole_process) if threads else contextlib.nullcontext():
        start = clock()
        if chunk.call.mapped:
            outcomes = list(chunk.run())
            seconds = (clock() - start) / len(outcomes)
            yield from ((outcome, seconds) for outcome in outcomes)
            return
        for outcome in chunk.run():
            yield outcome, clock() - start
            start = clock()


def inside_a_cell() -> bool:
    frame = inspect.currentframe()
    while frame and frame.f_code is not attempt.__code__:
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def _limited(threads: int, whole_process: bool) -> Iterator[None]:
    from threadpoolctl import threadpool_limits

    before = torch.get_num_threads()
    try:
        with threadpool_limits(threads) if whole_process else contextlib.nullcontext():
            torch.set_num_threads(threads)
            yield
    finally:
        torch.set_num_threads(before)
