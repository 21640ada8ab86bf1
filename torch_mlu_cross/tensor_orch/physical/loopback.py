"""The Dask cluster of `executor="dask"`. It listens on 127.0.0.1 alone, and has no dashboard."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from types import ModuleType

from ..errors import SweepError
from . import processes, shelf

CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "dashboard_address": None,
    # The scheduler serves HTTP too, by default on a port that a second run would find taken.
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
}
# `dask worker`, which, unlike a `LocalCluster`'s workers, does not import the user's main module.
WORKER_COMMAND = [
    *(sys.executable, "-m", "distributed.cli.dask_worker", "--host", "127.0.0.1"),
    # Even with no dashboard it serves HTTP, and by default on every interface.
    *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    # A nanny is one more process to start, and leaves semaphores behind when it is killed.
    *("--no-nanny", "--nthreads", "1", "--death-timeout", "60"),
    # Dask would pause a worker for good over memory that it shares with the others.
    *("--memory-limit", "0"),
]


class LoopbackCluster:
    """A scheduler in this process, its `client`, and workers that have `threads` each."""

    def __init__(self, distributed: ModuleType, workers: int, threads: int) -> None:
        import dask.config

        self._processes: list[subprocess.Popen[bytes]] = []
        with contextlib.ExitStack() as stack:
            cluster = stack.enter_context(distributed.LocalCluster(n_workers=0, **CLUSTER_OPTIONS))
            self.client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tensor_orch-"))
            self._command = [*WORKER_COMMAND, "--local-directory", scratch]
            self._command.append(cluster.scheduler_address)
            self._environment = os.environ | {
                "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config),
                "DASK_LOGGING__DISTRIBUTED": "error",
                "PYTHONPATH": os.pathsep.join(sys.path),
                **dict.fromkeys(processes.THREAD_VARIABLES, str(threads)),
            }
            stack.callback(self._stop_workers)
            self._processes.extend(self._start_worker() for _ in range(workers))
            self._wait_for_workers()
            self.close = stack.pop_all().close

    def replace_lost_workers(self) -> None:
        for at, process in enumerate(self._processes):
            if process.poll() is not None:
                self._processes[at] = self._start_worker()

    def _start_worker(self) -> "subprocess.Popen[bytes]":
        # Ctrl-C is for the caller to act on. A worker leaves when its scheduler does.
        return subprocess.Popen(
            self._command, env=self._environment, stdin=subprocess.DEVNULL, start_new_session=True
        )

    def _wait_for_workers(self) -> None:
        while len(self.client.nthreads()) < len(self._processes):
            for process in self._processes:
                if (status := process.poll()) is not None:
                    raise SweepError(f"a Dask worker failed to start: it exited with {status}")
            time.sleep(0.05)

    def _stop_workers(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                processes.kill_tree(process.pid)
            process.wait()
        shelf.remove_abandoned()
