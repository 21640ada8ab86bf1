"""Workers for the tests. All of them listen on 127.0.0.1 alone."""

import contextlib
import contextvars
import os
import subprocess
import time

import psutil

from torch_mlu_cross.tensor_orch.physical import loopback, processes, shelf

from ..support import ROOT


class Cluster(contextlib.ExitStack):
    """A Dask scheduler whose workers are `dask worker` processes, each in an empty folder."""

    def __init__(self, folder):
        import distributed

        super().__init__()
        self.folder, self.workers = folder, {}
        options = loopback.CLUSTER_OPTIONS
        scheduler = self.enter_context(distributed.LocalCluster(n_workers=0, **options))
        self.client = self.enter_context(distributed.Client(scheduler, set_as_default=False))
        self.callback(shelf.remove_abandoned)

    def start(self, name, *flags, **variables):
        (home := self.folder / name).mkdir(exist_ok=True)
        variables |= {"PYTHONPATH": str(ROOT), "DASK_LOGGING__DISTRIBUTED": "error"}
        command = [*loopback.WORKER_COMMAND, self.client.scheduler.address, "--name", name]
        process = self.workers[name] = subprocess.Popen(
            [*command, "--local-directory", str(home), *flags], cwd=home, env=os.environ | variables
        )
        self.callback(process.wait)
        self.callback(lambda: process.poll() is None and processes.kill_tree(process.pid))


@contextlib.contextmanager
def kept(runtime):
    """Entered in a context of its own, so that it does not serve other tests' `node.run()`."""
    elsewhere = contextvars.copy_context()
    try:
        yield elsewhere.run(runtime.__enter__)
    finally:
        elsewhere.run(runtime.__exit__)


def wait_until(condition):
    """It counts tries and not seconds, so a busy machine does not make it give up."""
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.02)
    raise AssertionError("it never happened")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def going_on(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "_keep_going", True)
    return runtime
