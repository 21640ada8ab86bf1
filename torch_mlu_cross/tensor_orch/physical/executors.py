"""Where chunks of cells run, other than in the calling thread."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ... import _extras
from ..errors import SweepError
from .cells import Chunk, Done, Failed
from .plan import Plan

Deliver = Callable[[list[Done | Failed]], None]


class Executor(Protocol):
    workers: int

    def submit(self, chunk: Chunk, plan: Plan, deliver: Deliver) -> None:
        """Start a chunk. `deliver` gets the outcomes of its first cells, once, on any thread."""

    def close(self) -> None:
        """Stop at once, whatever is running."""


def _threads_each(workers: int) -> int:
    return max(1, torch.get_num_threads() // workers)


class Threads:
    def __init__(self, workers: int | None) -> None:
        from multiprocessing.pool import ThreadPool

        self.workers, self._own = workers or torch.get_num_threads(), torch.get_num_threads()
        share, ready = _threads_each(self.workers), threading.Barrier(self.workers + 1)

        def start() -> None:
            # A thread takes its count from a process-wide one on first use, so use it first.
            torch.get_num_threads()
            torch.set_num_threads(share)
            ready.wait()

        # Unlike those of `concurrent.futures`, its threads do not hold up an exit after Ctrl-C.
        self._pool = ThreadPool(self.workers, start)
        ready.wait()
        torch.set_num_threads(self._own)

    def submit(self, chunk: Chunk, plan: Plan, deliver: Deliver) -> None:
        def run() -> list[Done | Failed]:
            try:
                with plan.context.applied():
                    return list(chunk.run())
            except BaseException as error:
                return [Failed(repr(error), error)]

        self._pool.apply_async(run, callback=deliver)

    def close(self) -> None:
        self._pool.terminate()


class _Remote:
    def _start(self, function: Callable[[bytes], list[bytes]], payload: bytes) -> Any:
        raise NotImplementedError

    def submit(self, chunk: Chunk, plan: Plan, deliver: Deliver) -> None:
        from . import shipping

        def unpack(future: Any) -> None:
            try:
                outcomes = [shipping.receive(outcome, definitions) for outcome in future.result()]
            except BaseException as error:
                outcomes = [Failed(f"its worker failed: {error!r}", error)] * len(chunk.rows)
            deliver(outcomes)

        try:
            payload, definitions = shipping.ship(plan.context, chunk, plan.user_modules)
        except Exception as error:
            name = chunk.call.task._name
            raise SweepError(
                f"{name} or its arguments cannot be sent to a worker: {error}"
            ) from error
        self._start(shipping.run_shipped, payload).add_done_callback(unpack)


class Processes(_Remote):
    """Fresh interpreters, as a fork hangs after any parallel torch op. They need no main guard."""

    def __init__(self, workers: int | None) -> None:
        self.workers = workers or torch.get_num_threads()
        self._pool = self._new_pool()

    def _new_pool(self) -> Any:
        import loky

        share = _threads_each(self.workers)
        limits = dict.fromkeys(
            ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(share)
        )
        return loky.ProcessPoolExecutor(
            self.workers, initializer=_start_process, initargs=(os.getpid(),), env=limits
        )

    def _start(self, function: Callable[[bytes], list[bytes]], payload: bytes) -> Any:
        import loky

        try:
            return self._pool.submit(function, payload)
        except loky.BrokenProcessPool:
            # A worker crashed, which has failed the cells then running. The others may go on.
            self._pool = self._new_pool()
            return self._pool.submit(function, payload)

    def close(self) -> None:
        self._pool.shutdown(kill_workers=True)


class Dask(_Remote):
    """The workers of a `distributed.Client`. With none given it starts a cluster on this machine."""

    def __init__(self, workers: int | None, client: Any = None) -> None:
        self._owned, self._running = client is None, set()  # type: ignore[var-annotated]
        self._client = client or _extras.require("distributed", "dask").Client(
            n_workers=workers or torch.get_num_threads(),
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            set_as_default=False,
        )
        self.workers = workers or max(1, sum(self._client.nthreads().values()))

    def _start(self, function: Callable[[bytes], list[bytes]], payload: bytes) -> Any:
        future = self._client.submit(_on_one_thread, function, payload, pure=False)
        self._running = {other for other in self._running if not other.done()} | {future}
        return future

    def close(self) -> None:
        self._client.cancel(list(self._running))
        if self._owned:
            self._client.shutdown()


def _on_one_thread(function: Callable[[bytes], list[bytes]], payload: bytes) -> list[bytes]:
    # Dask runs a task on each core.
    torch.set_num_threads(1)
    return function(payload)


def _start_process(parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # Ctrl-C reaches the whole group, and it is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


BY_NAME: dict[str, Callable[[int | None], Executor]] = {
    "threads": Threads,
    "processes": Processes,
    "dask": Dask,
}
