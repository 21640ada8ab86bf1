"""The Dask executor, on the caller's side. `visiting` is what runs on the workers."""

import collections
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError
from typing import Any

import torch

from ... import _extras
from ..errors import SweepError
from . import owners, processes, shelf, shipping, visiting
from .calls import Task
from .cells import Chunk, Failed
from .executors import Deliver, Session
from .parcels import Parcels, Shipment
from .plan import Plan
from .resources import Allotment

_ASK_SECONDS, _PATIENCE_SECONDS, _MOST_SENDS = 1.0, 30.0, 20
# `dask worker`, whose processes, unlike a `LocalCluster`'s, do not import the user's main module.
LOOPBACK_WORKER = [
    *(sys.executable, "-m", "distributed.cli.dask_worker", "--host", "127.0.0.1"),
    # Even with no dashboard it serves HTTP, and by default on every interface.
    *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
]
LOOPBACK_CLUSTER = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": None,
    # The scheduler serves HTTP too, by default on a port that a second run would find taken.
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}


class Dask:
    """The workers of a `distributed.Client`. With none given it starts a cluster on this machine."""

    def __init__(self, workers: int | None, client: Any = None) -> None:
        self.distributed = _extras.require("distributed", "dask")
        self.client, self.workers, self._stack = client, workers, contextlib.ExitStack()
        # On a cluster of the user's, Dask shares out the resources.
        self.allotment: Allotment | None = None
        self._process: subprocess.Popen[bytes] | None = None
        if client is None:
            self.workers = workers or torch.get_num_threads()
            self.allotment = Allotment(self.workers)
            with self._stack:
                self._start_cluster()
                self._stack = self._stack.pop_all()

    def session(self, plan: Plan) -> Session:
        return _DaskSession(self, plan)

    def close(self) -> None:
        self._stack.close()

    def describe_workers(self) -> list[dict[str, Any]]:
        if self._process and (code := self._process.poll()) is not None:
            raise SweepError(f"the Dask workers have exited, with status {code}")
        return list(self.client.scheduler_info(n_workers=-1)["workers"].values())

    def _start_cluster(self) -> None:
        import dask.config

        cluster = self._stack.enter_context(
            self.distributed.LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK_CLUSTER)
        )
        self.client = self._stack.enter_context(
            self.distributed.Client(cluster, set_as_default=False)
        )
        environment = {
            "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config),
            "DASK_LOGGING__DISTRIBUTED": "error",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        flags = f"--nworkers {self.workers} --nthreads 1 --death-timeout 60".split()
        self._process = subprocess.Popen(
            [*LOOPBACK_WORKER, cluster.scheduler_address, *flags],
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            # Ctrl-C is for the caller to act on. The workers leave when its scheduler does.
            start_new_session=True,
        )
        self._stack.callback(self._stop_workers, self._process)

    @staticmethod
    def _stop_workers(process: "subprocess.Popen[bytes]") -> None:
        if process.poll() is None:
            processes.kill_tree(process.pid)
        process.wait()
        shelf.remove_abandoned()


class _DaskSession:
    def __init__(self, executor: Dask, plan: Plan) -> None:
        self._executor, self._client, self._name = executor, executor.client, owners.new_name()
        self._dropped: collections.deque[str] = collections.deque()
        self._parcels = Parcels(plan, self._dropped.append, lambda token, frames: frames)
        self._futures: set[Any] = set()
        # The functions, by id, in whose cells a worker was lost.
        self._suspects: set[int] = set()
        self._tasks: list[Task] = []
        self._notes: set[str] = set()
        self._workers, self._closed = executor.describe_workers(), False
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
        grant = allotment.take(task) if allotment else None

        def finish(reply: list[Any]) -> None:
            if allotment and grant:
                allotment.give_back(grant)
            deliver(shipping.receive(reply, shipment.definitions))

        self._send(_Errand(task, shipment, grant.devices if grant else (), finish), None)

    def notes(self) -> Iterable[str]:
        return list(self._notes)

    def close(self) -> None:
        self._closed = True
        self._parcels.close()
        with contextlib.suppress(OSError, RuntimeError):
            self._client.cancel(list(self._futures))
            self._drop(ended=True)

    def _send(self, errand: "_Errand", lacking: visiting.Lacking | None) -> None:
        task, options = errand.task, {}
        errand.sends += 1
        errand.apart = bool(id(task) in self._suspects or task._timeout or errand.devices)
        visit = visiting.Visit(
            errand.shipment.job,
            (self._name, id(task)),
            task._name,
            errand.apart,
            task._gpus if not self._executor.allotment else 0,
            errand.devices,
        )
        parcels = []
        if lacking:
            options = {"workers": [lacking.worker], "allow_other_workers": True}
            boxes = [
                visiting.Box(parcel.token, frames())
                for parcel, frames in errand.shipment.needs.items()
                if parcel.token in lacking.tokens
            ]
            # If that worker has gone, the next one says what it lacks.
            with contextlib.suppress(
                OSError, TimeoutError, self._executor.distributed.TimeoutError
            ):
                parcels = self._client.scatter(boxes, [lacking.worker], hash=False, timeout=2)
        future = self._client.submit(
            visiting.run,
            visit,
            *parcels,
            key=f"{task._name}-{os.urandom(16).hex()}",
            resources=None if self._executor.allotment else _resources(task) or None,
            **options,
        )
        self._futures.add(future)
        future.add_done_callback(lambda future: self._returned(future, errand))

    def _returned(self, future: Any, errand: "_Errand") -> None:
        self._futures.discard(future)
        job = errand.shipment.job
        try:
            try:
                answer = future.result()
            except self._executor.distributed.KilledWorker:
                if errand.apart:
                    raise
                self._suspects.add(id(errand.task))
                answer = None
            except CancelledError:
                # Its parcels were lost with their worker.
                if self._closed or errand.sends >= _MOST_SENDS:
                    raise
                answer = None
            finally:
                future.release()
            if not isinstance(answer, visiting.Answer):
                return self._send(errand, answer)
            self._notes.update(answer.notes)
            if answer.is_repeat:
                self._suspects.add(id(errand.task))
            reply = answer.reply
        except BaseException as error:
            reply = job.failing(Failed(f"its worker failed: {error!r}", error), None)
        errand.finish(reply)

    def _drop(self, ended: bool) -> None:
        tokens = [self._dropped.popleft() for _ in range(len(self._dropped))]
        if tokens or ended:
            self._client.run(visiting.drop, tokens, ended and self._name, on_error="ignore")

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


class _Errand:
    """A chunk, through all the times that it is sent."""

    def __init__(
        self, task: Task, shipment: Shipment, devices: tuple[str, ...], finish: Any
    ) -> None:
        self.task, self.shipment, self.devices, self.finish = task, shipment, devices, finish
        self.sends, self.apart = 0, False


def _resources(task: Task) -> dict[str, float]:
    asked = {"GPU": task._gpus, "CPU": task._threads}
    return {name: amount for name, amount in asked.items() if amount}


def _wanting(task: Task) -> str:
    wanted = " ".join(f"{name}={amount:g}" for name, amount in _resources(task).items())
    return (
        f"{task._name} needs a Dask worker with the resources {wanted}, and none has them: "
        f'start one with --resources "{wanted}" or more'
    )
