"""Where chunks of cells run: what the scheduler asks of an executor, and those of this machine."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from .attempts import Timed, attempt
from .calls import Task
from .cells import Chunk, Failed
from .plan import Plan
from .resources import Allotment, Grant
from .turns import RandomUse, Turns

NAMES = ("serial", "threads", "processes", "dask")
Deliver = Callable[[Iterable[Timed]], None]


class Session(Protocol):
    """An executor's part in one run."""

    def capacity(self) -> int:
        """How many chunks to keep going. It is asked several times a second."""

    def check(self, task: Task) -> None:
        """Raise `SweepError` if no cell of it could ever run."""

    def fits(self, task: Task) -> bool:
        """Whether the threads and devices that it asks for are free."""

    def submit(self, chunk: Chunk, deliver: Deliver) -> None:
        """Start a chunk. `deliver` gets the outcomes of its first cells, once, on any thread."""

    def notes(self) -> Iterable[str]:
        """Warnings for the user. They may repeat."""

    def close(self) -> None:
        """Let go of what the run has sent."""


class Executor(Protocol):
    def session(self, plan: Plan) -> Session: ...

    def close(self) -> None:
        """Stop at once, whatever is running."""


class Local:
    """The executors "serial", "threads" and "processes". Each starts what it needs on first use."""

    def __init__(self, kind: str, workers: int | None) -> None:
        self.kind = kind
        self.workers = 1 if kind == "serial" else workers or torch.get_num_threads()
        self.allotment, self.turns = Allotment(self.workers), Turns()
        self.threads = None if kind == "serial" else self._start_threads()
        self._processes: Any = None

    def session(self, plan: Plan) -> Session:
        return _LocalSession(self, plan)

    def processes(self) -> tuple[Any, Any]:
        """The pool, and the shelf from which its workers read."""
        from .processes import Pool
        from .shelf import Shelf

        if not self._processes:
            shelf = Shelf()
            self._processes = Pool(self.allotment.threads_each, shelf.folders), shelf
        return self._processes

    def close(self) -> None:
        processes, self._processes = self._processes, None
        if processes:
            processes[0].close()
            processes[1].close()
        if self.threads:
            self.threads.terminate()

    def _start_threads(self) -> Any:
        from multiprocessing.pool import ThreadPool

        own, ready = torch.get_num_threads(), threading.Barrier(self.workers + 1)

        def start() -> None:
            # A thread takes its count from a process-wide one on first use, so use it first.
            torch.get_num_threads()
            torch.set_num_threads(self.allotment.threads_each)
            ready.wait()

        # Unlike those of `concurrent.futures`, its threads do not hold up an exit after Ctrl-C.
        pool = ThreadPool(self.workers, start)
        ready.wait()
        torch.set_num_threads(own)
        return pool


class _LocalSession:
    def __init__(self, executor: Local, plan: Plan) -> None:
        self._executor, self._plan, self._threads = executor, plan, torch.get_num_threads()
        self._random_use: dict[int, RandomUse] = {}
        self._parcels: Any = None

    def capacity(self) -> int:
        return self._executor.workers

    def check(self, task: Task) -> None:
        self._executor.allotment.check(task)

    def fits(self, task: Task) -> bool:
        return self._executor.kind == "serial" or self._executor.allotment.fits(task)

    def submit(self, chunk: Chunk, deliver: Deliver) -> None:
        executor, task = self._executor, chunk.call.task
        # Only a process can be ended, or be shown one device and not the others.
        apart = executor.kind == "processes" or task._timeout or (task._gpus and executor.threads)
        if not executor.threads:
            deliver(self._in_a_process(chunk)(Grant(0)) if apart else attempt(chunk))
            return
        work = self._in_a_process(chunk) if apart else self._on_a_thread(chunk)
        grant = executor.allotment.take(task)

        def run() -> list[Timed]:
            try:
                return work(grant)
            except BaseException as error:
                return [(Failed(repr(error), error), 0)]
            finally:
                executor.allotment.give_back(grant)

        executor.threads.apply_async(run, callback=deliver)

    def notes(self) -> Iterable[str]:
        return [note for random_use in self._random_use.values() for note in random_use.notes]

    def close(self) -> None:
        if self._parcels:
            self._parcels.close()
        # A worker thread that sets its own count also sets the one that new threads start with.
        if self._executor.kind == "threads":
            torch.set_num_threads(self._threads)

    def _on_a_thread(self, chunk: Chunk) -> Callable[[Grant], list[Timed]]:
        task = chunk.call.task
        random_use = self._random_use.setdefault(id(task), RandomUse(task._name))

        def cells() -> list[Timed]:
            with self._plan.context.applied():
                return list(attempt(chunk, whole_process=False))

        return lambda grant: self._executor.turns.run(random_use, cells)

    def _in_a_process(self, chunk: Chunk) -> Callable[[Grant], list[Timed]]:
        from . import shipping
        from .parcels import Parcels

        pool, shelf = self._executor.processes()

        def kept(token: str, frames: list[Any]) -> list[Any]:
            shelf.put(token, frames)
            return []

        self._parcels = self._parcels or Parcels(self._plan, shelf.drop, kept)
        shipment = self._parcels.ship(chunk)
        paths = {
            parcel.token: shelf.find(parcel.token) or shelf.put(parcel.token, frames())
            for parcel, frames in shipment.needs.items()
        }
        return lambda grant: shipping.receive(
            pool.run(shipment.job, paths, grant.devices), shipment.definitions
        )
