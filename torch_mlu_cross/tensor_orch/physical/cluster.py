"""The Dask executor, on the caller's side. `cluster_worker` is what runs on the workers."""

import collections
import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import _extras
from ..errors import SweepError
from . import cluster_worker, owners, processes, remote_imports, shipping
from .calls import Task
from .cells import Chunk, Failed
from .executors import Deliver, Session
from .loopback import LoopbackCluster
from .parcels import Needs, Parcels, Shipment
from .plan import Plan
from .resources import Allotment, Grant
from .supplies import Supplier

_ASK_SECONDS, _PATIENCE_SECONDS, _TIDY_SECONDS, _MOST_SENDS = 1.0, 30.0, 5.0, 200


class Dask:
    """The workers of a `distributed.Client`. With none given it starts a cluster on this machine."""

    def __init__(self, workers: int | None, client: Any = None) -> None:
        self.distributed = _extras.require("distributed", "dask")
        self.client, self.workers = client, workers
        # On a cluster of the user's, Dask shares out the resources.
        self.allotment: Allotment | None = None
        self._own: LoopbackCluster | None = None
        if client is None:
            self.workers = workers or torch.get_num_threads()
            self.allotment = Allotment(self.workers)
            self._own = LoopbackCluster(self.distributed, self.workers, self.allotment.threads_each)
            self.client = self._own.client

    def session(self, plan: Plan) -> Session:
        return _DaskSession(self, plan)

    def close(self) -> None:
        if self._own:
            self._own.close()

    def describe_workers(self) -> list[dict[str, Any]]:
        if self._own:
            self._own.replace_lost_workers()
        # Unlike `scheduler_info`, which repeats its last answer, this fails if nothing answers.
        try:
            self.client.nthreads()
        except (OSError, AttributeError, RuntimeError) as error:
            raise SweepError(f"the Dask client has no scheduler: {error}") from error
        return list(self.client.scheduler_info(n_workers=-1)["workers"].values())


@dataclass(eq=False)
class _Errand:
    """A chunk, through all the times that it is sent. `apart` is as for a `cluster_worker.Visit`."""

    task: Task
    shipment: Shipment
    grant: Grant | None
    deliver: Deliver
    apart: bool = False
    needs: Needs = field(default_factory=dict)
    sends: int = 0


class _DaskSession:
    def __init__(self, executor: Dask, plan: Plan) -> None:
        self._executor, self._client, self._name = executor, executor.client, owners.new_name()
        self._dropped: collections.deque[str] = collections.deque()
        self._parcels = Parcels(
            plan, self._dropped.append, lambda token, frames: frames, not executor.allotment
        )
        # One thread, so that two chunks which lack a parcel do not both send it.
        self._supplier, self._supplying = Supplier(self._client), ThreadPoolExecutor(1)
        self._exporter = remote_imports.Exporter(self._name)
        self._futures: set[Any] = set()
        # The functions, by id, in whose cells a worker was lost.
        self._suspects: set[int] = set()
        self._tasks: list[Task] = []
        self._notes: set[str] = set()
        self._workers = executor.describe_workers()
        self._asked = self._staffed = time.monotonic()

    def capacity(self) -> int:
        # Workers come and go, as a queue's jobs start and end.
        if (now := time.monotonic()) > self._asked + _ASK_SECONDS:
            self._workers, self._asked = self._executor.describe_workers(), now
            self._note_waiting(now)
        threads = self._executor.workers or sum(worker["nthreads"] for worker in self._workers)
        # One spare chunk keeps the workers busy. More would make downstream cells queue.
        return max(1, threads) + 1

    def check(self, task: Task) -> None:
        self._tasks.append(task)
        if self._executor.allotment:
            self._executor.allotment.check(task)
        elif self._workers and not self._is_offered(task):
            raise SweepError(_wanting(task))

    def fits(self, task: Task) -> bool:
        return not self._executor.allotment or self._executor.allotment.fits(task)

    def submit(self, chunk: Chunk, deliver: Deliver) -> None:
        task, allotment = chunk.call.task, self._executor.allotment
        shipment = self._parcels.ship(chunk)
        self._drop(ended=False)
        self._send(_Errand(task, shipment, allotment.take(task) if allotment else None, deliver))

    def notes(self) -> Iterable[str]:
        return list(self._notes)

    def close(self) -> None:
        self._supplier.stopped = True
        self._supplying.shutdown(cancel_futures=True)
        self._parcels.close()
        self._dropped += self._exporter.tokens
        if self._client.status == "running":
            self._client.cancel(list(self._futures))
            self._drop(ended=True)

    def _send(self, errand: _Errand, worker: str | None = None) -> None:
        task, grant, shipment = errand.task, errand.grant, errand.shipment
        errand.apart = bool(id(task) in self._suspects or task._timeout)
        terms, sources = self._exporter.terms(() if grant else shipment.definitions)
        errand.needs, errand.sends = shipment.needs | sources, errand.sends + 1
        if errand.sends > _MOST_SENDS:
            raise SweepError(
                f"it was sent {_MOST_SENDS} times, and no worker had all that it needs"
            )
        visit = cluster_worker.Visit(
            job=shipment.job,
            terms=terms,
            function=(task._name, id(task)),
            apart=errand.apart,
            gpus=task._gpus,
            grant=grant,
            home=processes.home() if grant else None,
            files={parcel.token: parcel.file for parcel in shipment.needs if parcel.file},
            software=cluster_worker.software(),
        )
        future = self._client.submit(
            # As an argument, Dask would search it for futures.
            functools.partial(cluster_worker.run, visit),
            key=f"{task._name}-{os.urandom(16).hex()}",
            resources=None if grant else _resources(task) or None,
            **({"workers": [worker], "allow_other_workers": True} if worker else {}),
        )
        self._futures.add(future)
        future.add_done_callback(lambda _: self._guarded(self._returned, errand, future))

    def _returned(self, errand: _Errand, future: Any) -> None:
        self._futures.discard(future)
        try:
            answer = future.result()
        except self._executor.distributed.KilledWorker:
            if errand.apart:
                raise
            self._suspects.add(id(errand.task))
            return self._send(errand)
        finally:
            future.release()
        if isinstance(answer, cluster_worker.Lacking):
            self._supplying.submit(self._guarded, self._supply, errand, answer)
            return
        self._notes.update(answer.notes)
        if answer.is_repeat:
            self._suspects.add(id(errand.task))
        if self._exporter.accepts(answer.reply):
            self._finish(errand, answer.reply)
        else:
            self._send(errand)

    def _supply(self, errand: _Errand, lacking: cluster_worker.Lacking) -> None:
        # If that worker has gone, the next one says what it lacks.
        with contextlib.suppress(OSError):
            self._supplier.supply(lacking, errand.needs)
        if not self._supplier.stopped:
            self._send(errand, lacking.worker)

    def _guarded(self, step: Callable[[_Errand, Any], None], errand: _Errand, given: Any) -> None:
        """Take a step on a thread whose errors nobody would hear of."""
        try:
            step(errand, given)
        except BaseException as error:
            cause = str(error) if type(error) is SweepError else f"its worker failed: {error!r}"
            self._finish(errand, errand.shipment.job.failing(Failed(cause, error), None))

    def _finish(self, errand: _Errand, reply: list[Any]) -> None:
        if self._executor.allotment and errand.grant:
            self._executor.allotment.give_back(errand.grant)
        errand.deliver(shipping.receive(reply, errand.shipment.definitions))

    def _drop(self, ended: bool) -> None:
        tokens = [self._dropped.popleft() for _ in range(len(self._dropped))]
        if tokens or ended:
            # A worker whose cell holds the interpreter's lock does not answer. It acts later.
            with contextlib.suppress(OSError, self._executor.distributed.TimeoutError):
                options = {"on_error": "ignore", "callback_timeout": _TIDY_SECONDS}
                self._client.run(
                    cluster_worker.drop, tokens, self._name if ended else None, **options
                )

    def _is_offered(self, task: Task) -> bool:
        wanted = {} if self._executor.allotment else _resources(task)
        return any(
            all(worker["resources"].get(name, 0) >= amount for name, amount in wanted.items())
            for worker in self._workers
        )

    def _note_waiting(self, now: float) -> None:
        stranded = [task for task in self._tasks if not self._is_offered(task)]
        if not stranded:
            self._staffed = now
        elif now > self._staffed + _PATIENCE_SECONDS:
            cause = _wanting(stranded[0]) if self._workers else "the Dask cluster has no workers"
            self._notes.add(f"the run is waiting: {cause}")


def _resources(task: Task) -> dict[str, float]:
    asked = {"GPU": task._gpus, "CPU": task._threads}
    return {name: amount for name, amount in asked.items() if amount}


def _wanting(task: Task) -> str:
    wanted = " ".join(f"{name}={amount:g}" for name, amount in _resources(task).items())
    return (
        f"{task._name} needs a Dask worker with the resources {wanted}, and none has them: "
        f'start one with --resources "{wanted}" or more'
    )
