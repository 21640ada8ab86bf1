"""Worker processes, each of which can crash or be ended without harm to the others.

They are fresh interpreters, as a fork hangs after any parallel torch op, and need no main guard.
"""

import contextlib
import faulthandler
import math
import mmap
import multiprocessing
import os
import pickle
import signal
import struct
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import resources, shelf, shipping
from .attempts import TimedOut
from .cells import Failed

# At the start of a worker's log: the cell that it is at, and when by `time.monotonic` that began.
# The stacks of a crash follow.
_PLACE = struct.Struct("qd")
_IDLE, _LOADING = -2, -1
_POLL_SECONDS, _PIECE_BYTES = 0.1, 1 << 20
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# Starting a process polls all the others, which is not safe from two threads at once.
_starting = threading.Lock()
# A working directory, and `sys.path`.
Home = tuple[str, list[str]]


class Pool:
    """Starts a process whenever none with the right devices is idle. `threads` is for each."""

    def __init__(self, threads: int, folders: Sequence[str]) -> None:
        self._threads, self._folders, self._lock = threads, folders, threading.Lock()
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._closed = False

    def run(
        self,
        job: shipping.Job,
        paths: dict[str, str],
        devices: tuple[str, ...],
        runner: Callable[..., Any] = shipping.run_job,
    ) -> Any:
        """The job's reply, once it has one. `paths` has the file of each of its parcels."""
        while True:
            worker = self._take(devices)
            reply, used, worker.used = None, worker.used, True
            try:
                reply = worker.run(job, paths, runner)
            finally:
                self._give_back(worker, reply is not None)
            # One that was killed while idle has failed no cell.
            if reply is None and (worker.cell != _IDLE or not used):
                reply = worker.blame(job)
            if reply is not None:
                return reply

    def close(self) -> None:
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
            for worker in self._busy:
                kill_tree(worker.pid)
        for worker in idle:
            worker.end()

    def _take(self, devices: tuple[str, ...]) -> "_Worker":
        with self._lock:
            if self._closed:
                raise RuntimeError("the workers were stopped")
            worker = next((w for w in reversed(self._idle) if w.devices == devices), None)
            if worker:
                self._idle.remove(worker)
            else:
                # An idle process still holds memory on its devices.
                for other in [w for w in self._idle if set(w.devices) & set(devices)]:
                    self._idle.remove(other)
                    other.end()
                worker = _Worker(self._threads, devices, self._folders)
            self._busy.add(worker)
            return worker

    def _give_back(self, worker: "_Worker", sound: bool) -> None:
        with self._lock:
            self._busy.remove(worker)
            if sound and not self._closed:
                self._idle.append(worker)
                return
        worker.end()


class _Worker:
    """After `end`, `cell` is where it was, and `stacks` what it said of that."""

    def __init__(self, threads: int, devices: tuple[str, ...], folders: Sequence[str]) -> None:
        from loky.backend import get_context

        self.devices, self.used, self.cell, self.stacks = devices, False, _IDLE, ""
        self._timed_out, context = False, get_context("loky")
        variables = dict.fromkeys(THREAD_VARIABLES, str(threads))
        if devices:
            variables[resources.device_variable()] = ",".join(devices)
        descriptor, self._log = tempfile.mkstemp(prefix="tensor-orch-worker-")
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self._file.write(_PLACE.pack(_IDLE, math.inf))
        self._place = mmap.mmap(descriptor, _PLACE.size)
        self._pipe, theirs = context.Pipe()
        arguments = (theirs, self._log, os.getpid(), folders)
        self._process = context.Process(target=_serve, args=arguments, env=variables, daemon=True)
        with _starting, theirs:
            self._process.start()
        self.pid: int = self._process.pid

    def run(self, job: shipping.Job, paths: dict[str, str], runner: Callable[..., Any]) -> Any:
        """The reply, or None if it died or ran out of time."""
        self._place[:] = _PLACE.pack(_IDLE, math.inf)
        with contextlib.suppress(EOFError, OSError):
            _send(self._pipe, (job, paths, runner, home()))
            # The pipe may outlast it, in the processes that a cell forked.
            while not self._pipe.poll(_POLL_SECONDS):
                if not self._is_alive():
                    return None
                if job.timeout and time.monotonic() - _PLACE.unpack(self._place)[1] > job.timeout:
                    return self._time_out()
            return _receive(self._pipe)
        return None

    def end(self) -> None:
        if self._is_alive():
            kill_tree(self.pid)
        with _starting:
            self._process.join()
        if not self._timed_out:
            self.cell = _PLACE.unpack(self._place)[0]
        self._file.seek(_PLACE.size)
        self.stacks = _own_frames(self._file.read().decode(errors="replace"))
        for handle in (self._pipe, self._place, self._file):
            handle.close()
        Path(self._log).unlink(missing_ok=True)

    def blame(self, job: shipping.Job) -> list[Any]:
        """A reply in which the cell that it ended in has failed, and the others are still to run."""
        code = self._process.exitcode
        how = f"exited with status {code}" if code >= 0 else f"was ended by {_signal(-code)}"
        if self._timed_out:
            failed: Failed = TimedOut(f"it was ended after timeout={job.timeout:g} s{self.stacks}")
        elif self.cell == _IDLE:
            failed = Failed(f"its worker failed to start: the process {how}", fatal=True)
        else:
            failed = Failed(f"its worker failed: the process {how}{self.stacks}")
        return job.failing(failed, self.cell if self.cell >= 0 else None, failed.fatal)

    def _is_alive(self) -> bool:
        with _starting:
            return self._process.is_alive()

    def _time_out(self) -> None:
        self._timed_out, self.cell = True, _PLACE.unpack(self._place)[0]
        if sys.platform != "win32":
            os.kill(self.pid, signal.SIGUSR2)
            time.sleep(_POLL_SECONDS)


def kill_tree(pid: int) -> None:
    """Kill a process, and all that it started."""
    import psutil

    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def home() -> Home:
    try:
        return os.getcwd(), list(sys.path)
    except FileNotFoundError:
        return "", list(sys.path)


def go_to(callers: Home) -> None:
    """In a worker: find files and modules where the caller would."""
    folder, sys.path[:] = callers
    with contextlib.suppress(OSError):
        os.chdir(folder)


def allow_children() -> None:
    """Let the cells in this worker start processes, as a `DataLoader` does."""
    multiprocessing.current_process().daemon = False
    # Only a fork has the user's classes, which came by value and cannot be imported.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)


def _serve(pipe: Any, log: str, parent: int, folders: Sequence[str]) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        leave()

    def leave() -> None:
        shelf.remove(folders)
        kill_tree(os.getpid())

    def mark(cell: int, running: bool) -> None:
        _PLACE.pack_into(place, 0, cell, time.monotonic() if running else math.inf)

    # Ctrl-C reaches the whole group, and it is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    allow_children()
    with open(log, "a+b") as file:
        place = mmap.mmap(file.fileno(), _PLACE.size)
        faulthandler.enable(file, all_threads=False)
        if sys.platform != "win32":
            os.unlink(log)
            faulthandler.register(signal.SIGUSR2, file, all_threads=False)
        while True:
            try:
                while not pipe.poll(1):
                    shipping.forget_dropped()
                job, paths, runner, callers = _receive(pipe)
                mark(_LOADING, False)
                go_to(callers)
                reply = runner(job, paths, mark=mark)
                # It is killed when the run ends, with whatever it had yet to print.
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    with contextlib.suppress(ValueError, OSError):
                        stream.flush()
                _send(pipe, reply)
                del job, reply
            except (EOFError, ConnectionError):
                leave()


def _send(pipe: Any, message: Any) -> None:
    """Large buffers go in pieces, so that neither side copies one whole."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(message, 5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    pipe.send_bytes(pickle.dumps((data, [len(view) for view in views])))
    for view in views:
        for start in range(0, len(view), _PIECE_BYTES):
            pipe.send_bytes(view[start : start + _PIECE_BYTES])


def _receive(pipe: Any) -> Any:
    data, sizes = pickle.loads(pipe.recv_bytes())
    buffers = [np.empty(size, np.uint8) for size in sizes]
    for buffer in buffers:
        for start in range(0, len(buffer), _PIECE_BYTES):
            pipe.recv_bytes_into(buffer, start)
    return pickle.loads(data, buffers=buffers)


def _signal(number: int) -> str:
    if number == 9:
        return "SIGKILL, as it is when memory runs out"
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _own_frames(stacks: str) -> str:
    """The lines of a dump by `faulthandler`, innermost first, as far as they are the cell's."""
    frames = []
    for line in stacks.splitlines():
        if os.path.dirname(__file__) in line:
            break
        frames += [line] * line.startswith("  File ")
    return "\n".join(["; it was at (most recent call first)", *frames]) if frames else ""
