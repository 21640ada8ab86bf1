"""The Dask executor, on a worker. It needs no file of the caller's."""

import asyncio
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..._version import __version__
from ..errors import SweepError
from . import carried, owners, processes, remote_imports, resources, shelf, shipping
from .calls import Task
from .turns import RandomUse, Turns

# A caller that was killed drops nothing. One that is still there sends again what it needs.
_KEEP_SECONDS = 3600


class Visit(NamedTuple):
    """A job, as part of the run that `terms` names.

    Attributes:
        function: the name of its function, and a number for that in the run.
        apart: whether it must have a process to itself.
        grant, home: on a cluster of the caller's own, its share of the machine and where it runs.
        files: by token, the parcels that are `File`s.
        software: the caller's.
    """

    job: shipping.Job
    terms: remote_imports.Terms
    function: tuple[str, int]
    apart: bool
    gpus: float
    grant: resources.Grant | None
    home: processes.Home | None
    files: dict[str, carried.Original]
    software: dict[str, str]


# These are plain classes because Dask looks inside tuples and dataclasses.
class Lacking:
    """The answer of a worker that does not have these parcels yet."""

    def __init__(self, worker: str, tokens: set[str]) -> None:
        self.worker, self.host, self.tokens = worker, owners.host(), tokens


class Answer:
    """`is_repeat` is whether a worker was lost in an earlier try at the job."""

    def __init__(self, reply: list[Any], is_repeat: bool, notes: list[str]) -> None:
        self.reply, self.is_repeat, self.notes = reply, is_repeat, notes


class _Equipment:
    """What a worker's process keeps from one job to the next."""

    def __init__(self) -> None:
        self.shelf, self.allotment = shelf.Shelf(), resources.Allotment(1)
        self.pool = processes.Pool(1, self.shelf.folders)
        # Dask's own threads draw from `random`.
        self.turns, self.device_freed = Turns(with_random=False), threading.Condition()
        self.random_use: dict[tuple[str, int], RandomUse] = {}
        self.used: dict[str, float] = {}


_made, _making = functools.cache(_Equipment), threading.Lock()


def software() -> dict[str, str]:
    python = "{}.{}".format(*sys.version_info)
    return {"Python": python, "torch": str(torch.__version__), "torch-mlu-cross": __version__}


def run(visit: Visit) -> Answer | Lacking:
    """Run a job in the worker's own process, where that is safe, and otherwise in a child of it.

    Dask repeats a task whose worker was lost. If a cell caused that, the repeat would cost another
    worker, so it goes to a child, whose death names the cell.
    """
    import distributed

    worker, own, job = distributed.get_worker(), _equipment(), visit.job
    notes, paths = _differences(visit.software), _paths(visit)
    if lacking := {token for token, path in paths.items() if not path}:
        return Lacking(worker.address, lacking)
    name, number = visit.function
    random_use = own.random_use.setdefault((visit.terms.run, number), RandomUse(name))
    # A worker that is a thread of the caller's process has its modules, and cannot be lost.
    is_caller = owners.is_own(visit.terms.run)
    # On a cluster of the user's, Dask runs a task on each core.
    threads = visit.grant.threads if visit.grant else 1
    runner = functools.partial(_run_job, None if is_caller or visit.home else visit.terms, threads)
    if not is_caller:
        processes.allow_children()
    if visit.home:
        processes.go_to(visit.home)

    def here() -> list[Any]:
        return runner(job, paths, whole_process=worker.state.nthreads == 1)

    with _devices(visit, worker) as devices:
        if visit.apart or devices:
            return Answer(own.pool.run(job, paths, devices, runner), False, notes)
    with contextlib.nullcontext(False) if is_caller else _begun(worker) as is_repeat:
        reply = (
            own.pool.run(job, paths, (), runner) if is_repeat else own.turns.run(random_use, here)
        )
    return Answer(reply, is_repeat, notes + random_use.notes)


async def aside(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function off the worker's event loop."""
    try:
        return await asyncio.to_thread(function, *arguments)
    except OSError as error:  # To the caller, that would mean that the worker has gone.
        raise SweepError(f"its worker could not store its data: {error}") from None


def has(token: str) -> bool:
    return bool(_equipment().shelf.find(token))


def take_piece(token: str, size: int, offset: int, piece: bytes) -> None:
    _equipment().shelf.put_piece(token, size, offset, piece)


def take_file_pieces(token: str, file: carried.Original, batch: list[carried.Piece]) -> None:
    carried.write(file.copy_in(_equipment().shelf.annex(token)), batch)


def take_file(token: str, file: carried.Original, path: str | None) -> None:
    """Have a `File` stand for this path, or with None for the copy that has been sent."""
    own = _equipment().shelf
    if path is None:
        copy = file.copy_in(own.annex(token))
        if not copy.exists():
            copy.mkdir(parents=True)
        path = str(copy)
    own.put(token, shipping.file_frames(path, file.path), shared=False)


def drop(tokens: list[str], ended: str | None) -> None:
    """Let go of these parcels, and of all else of the run that has `ended`."""
    own = _equipment()
    for function in [function for function in list(own.random_use) if function[0] == ended]:
        del own.random_use[function]
    long_ago = time.monotonic() - _KEEP_SECONDS
    for token in [*tokens, *(token for token, at in list(own.used.items()) if at < long_ago)]:
        own.used.pop(token, None)
        own.shelf.drop(token)
    shipping.forget_dropped()
    shelf.remove_abandoned()


def _equipment() -> _Equipment:
    with _making:
        return _made()


def _run_job(terms: remote_imports.Terms | None, threads: int, *job: Any, **more: Any) -> list[Any]:
    torch.set_num_threads(threads)
    return remote_imports.run_job(terms, *job, **more) if terms else shipping.run_job(*job, **more)


def _differences(theirs: dict[str, str]) -> list[str]:
    notes = {
        name: f"a Dask worker has {name} {version}, and the caller has {theirs[name]}"
        for name, version in software().items()
        if version != theirs[name]
    }
    if "Python" in notes:
        raise SweepError(f"{notes['Python']}, so it cannot run the caller's code")
    return [f"{note}; results are cached under the caller's version" for note in notes.values()]


def _paths(visit: Visit) -> dict[str, Any]:
    """The file of each parcel that the job needs, or None."""
    own = _equipment()
    for token, file in visit.files.items():
        if not own.shelf.find(token) and (path := file.shared_at()):
            take_file(token, file, path)
    tokens = [*visit.job.tokens, *filter(None, [visit.terms.token])]
    own.used.update(dict.fromkeys(tokens, time.monotonic()))
    return {token: own.shelf.find(token) for token in tokens}


@contextlib.contextmanager
def _devices(visit: Visit, worker: Any) -> Iterator[tuple[str, ...]]:
    """Those that a cell is to be shown. A worker that offers just one leaves it as it is."""
    offered = worker.state.total_resources.get("GPU", 0)
    if visit.grant or not (visit.gpus and 1 < offered <= len(resources.visible_devices())):
        yield visit.grant.devices if visit.grant else ()
        return
    own, task = _equipment(), Task(run, _gpus=visit.gpus)
    own.allotment.check(task)
    # Dask adds up the fractions, so two halves that are free may be on different devices.
    with own.device_freed:
        own.device_freed.wait_for(lambda: own.allotment.has_devices_for(task))
        grant = own.allotment.take(task)
    try:
        yield grant.devices
    finally:
        with own.device_freed:
            own.allotment.give_back(grant)
            own.device_freed.notify_all()


@contextlib.contextmanager
def _begun(worker: Any) -> Iterator[bool]:
    """Leaves a mark on the scheduler while a task runs. It gives whether the mark was there."""
    import distributed

    mark = distributed.Event(f"begun-{worker.get_current_task()}")
    was_set = mark.is_set()
    mark.set()
    try:
        yield was_set
    finally:
        mark.clear()
