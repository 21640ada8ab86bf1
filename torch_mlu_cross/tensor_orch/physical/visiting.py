"""The Dask executor, on a worker. It needs no file of the caller's."""

import functools
import threading
from typing import Any

import numpy as np
import torch

from . import processes, resources, shipping
from .calls import Task
from .shelf import Shelf
from .turns import Habits, Turns

_lock = threading.Lock()
_habits: dict[tuple[str, int], Habits] = {}
# Dask's own threads draw from `random`.
_turns = Turns(with_random=False)


# These are plain classes because Dask looks inside tuples and dataclasses for its futures.
class Visit:
    """A job. `function` has the name of its run and a number for its function in that run.

    `apart` is whether it must have a process to itself, and `gpus` how many devices the worker is to
    choose for it, unless the caller has chosen `devices`.
    """

    def __init__(
        self,
        job: shipping.Job,
        function: tuple[str, int],
        name: str,
        apart: bool,
        gpus: float,
        devices: tuple[str, ...],
    ) -> None:
        self.job, self.function, self.name = job, function, name
        self.apart, self.gpus, self.devices = apart, gpus, devices


class Box:
    """A parcel's frames, as arrays, which Dask sends without copying."""

    def __init__(self, token: str, frames: list[Any]) -> None:
        self.token, self.frames = token, [np.frombuffer(frame, np.uint8) for frame in frames]


class Lacking:
    """The answer of a worker whose host does not have these parcels yet."""

    def __init__(self, worker: str, tokens: set[str]) -> None:
        self.worker, self.tokens = worker, tokens


class Answer:
    """`is_repeat` is whether a worker was lost in an earlier try at the job."""

    def __init__(self, reply: list[Any], is_repeat: bool, notes: list[str]) -> None:
        self.reply, self.is_repeat, self.notes = reply, is_repeat, notes


def run(visit: Visit, *boxes: Box) -> Answer | Lacking:
    """Run a job in the worker's own process, where that is safe, and otherwise in a child of it.

    Dask repeats a task whose worker was lost. If a cell caused that, the repeat would cost another
    worker, so it goes to a child, whose death names the cell.
    """
    import distributed

    worker, job = distributed.get_worker(), visit.job
    with _lock:
        shelf, pool, allotment = _equipment()
        habits = _habits.setdefault(visit.function, Habits(visit.name))
    for box in boxes:
        shelf.put(box.token, box.frames)
    paths = {token: path for token in job.tokens if (path := shelf.find(token))}
    if len(paths) < len(job.tokens):
        return Lacking(worker.address, set(job.tokens) - set(paths))
    if not worker.address.startswith("inproc"):
        processes.allow_children()
    # With several devices, a cell is shown only its own.
    if visit.gpus and 1 < worker.state.total_resources["GPU"] <= len(resources.visible_devices()):
        allotment.check(task := Task(run, _gpus=visit.gpus))
        grant = allotment.take(task)
        try:
            return Answer(pool.run(job, paths, grant.devices), False, [])
        finally:
            allotment.give_back(grant)
    if visit.apart:
        return Answer(pool.run(job, paths, visit.devices), False, [])

    def here() -> list[Any]:
        # Dask runs a task on each core.
        torch.set_num_threads(1)
        return shipping.run_job(job, paths, whole_process=worker.state.nthreads == 1)

    # A worker that is a thread of the caller's process cannot be lost.
    if worker.address.startswith("inproc"):
        return Answer(_turns.run(habits, here), False, habits.notes)
    begun = distributed.Event(f"begun-{worker.get_current_task()}")
    is_repeat = begun.is_set()
    begun.set()
    try:
        reply = pool.run(job, paths, ()) if is_repeat else _turns.run(habits, here)
    finally:
        begun.clear()
    return Answer(reply, is_repeat, habits.notes)


def drop(tokens: list[str], ended: str | None) -> None:
    """Let go of these parcels, and of all else of the run that has `ended`."""
    with _lock:
        shelf = _equipment()[0]
        for function in [function for function in _habits if function[0] == ended]:
            del _habits[function]
    for token in tokens:
        shelf.drop(token)
    shipping.forget_dropped()


@functools.cache
def _equipment() -> tuple[Shelf, processes.Pool, resources.Allotment]:
    shelf = Shelf()
    return shelf, processes.Pool(1, shelf.folders), resources.Allotment(1)
