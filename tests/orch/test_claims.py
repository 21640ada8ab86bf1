"""Runs on one cache share out their cells."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import CellError, Dim
from torch_mlu_cross.tensor_orch.physical import claims, owners

from ..support import ROOT
from .machines import wait_until
from .test_bad_cells import tries

FOLDER = Path(".cache", claims.FOLDER_NAME)


@orch.define
def long(k):
    tries(".", k)
    time.sleep(0.03)
    return k


def tried():
    return [path.stat().st_size for path in Path().glob("tries *")]


def test_runs_at_once_compute_each_long_cell_once():
    node = orch.define(reduce="k")(lambda x: int(x.sum()))(long(Dim("k", range(12))))
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(orch.Runtime(executor=x).run, node) for x in ("serial", "threads") * 2]
    assert [run.result().sel() for run in runs] == [66] * 4
    assert tried() == [1] * 12 and not FOLDER.exists()


def test_a_cell_that_fails_in_one_run_is_taken_up_by_the_run_that_waited(monkeypatch):
    waiting, take = threading.Event(), claims.Claims.take

    def telling(self, keys):
        name, theirs = take(self, keys)
        if theirs:
            waiting.set()
        return name, theirs

    @orch.define(ignore="waiting")
    def cell():
        return 1 / 0 if tries(".", 0) == 1 and waiting.wait(100) else 5

    monkeypatch.setattr(claims.Claims, "take", telling)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(cell().run)
        wait_until(tried)
        assert cell().run().sel() == 5 and waiting.is_set()
    assert isinstance(first.exception(), CellError)


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP])
def test_a_run_waits_for_another_process_until_that_is_killed_or_suspended(end):
    FOLDER.mkdir(parents=True)
    with subprocess.Popen([sys.executable, "-ISc", "input()"], stdin=subprocess.PIPE) as other:
        claim = FOLDER / f"{owners._mark(other.pid)}-0"
        claim.write_bytes(bytes.fromhex(long(Dim("k", [0])).node(k=0).key))
        with ThreadPoolExecutor(1) as pool:
            try:
                run = pool.submit(long(Dim("k", range(3))).run)
                wait_until(lambda: len(tried()) >= 2)
                time.sleep(0.3)
                assert not run.done() and not Path("tries 0").exists()
            finally:
                other.send_signal(end)
        other.kill()
    assert run.result().computed == 3 and claim.exists() == (end == signal.SIGSTOP)


def test_a_claim_whose_process_cannot_be_seen_is_not_waited_for():
    FOLDER.mkdir(parents=True)
    started = int(psutil.Process().create_time())
    for name in (f"00000000-{os.getpid()}-{started}-0", f"{owners.host()}-{os.getpid()}-1-0", "x"):
        (FOLDER / name).write_bytes(bytes.fromhex(long(Dim("k", [0])).node(k=0).key))
    assert not claims.Claims(FOLDER.parent).of_others() and long(0).run().computed == 1


def test_a_sweep_inside_a_cell_does_not_wait_for_that_cells_chunk():
    @orch.define(ignore="step")
    def step(k):
        return k if k != 2 else step(3).run().sel() - 1

    assert step(Dim("k", range(8))).run().tensor.tolist() == list(range(8))


PROGRAM = """
import sys, time
from torch_mlu_cross import tensor_orch as orch

@orch.define
def long(k):
    with open(f"tries {k}", "ab") as file:
        first = file.write(b".") == file.tell()
    time.sleep(600 if first and k == 0 else 0.2)
    return k

assert orch.Runtime(executor=sys.argv[1], workers=1).run(long(orch.Dim("k", range(20)))).tensor.sum() == 190
"""


@pytest.mark.slow
def test_real_runs_share_the_work_and_a_killed_one_leaves_no_claim():
    def start(executor):
        command = [sys.executable, "-c", PROGRAM, executor]
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})

    killed = start("processes")
    wait_until(tried)
    others = [start("serial"), start("processes")]
    wait_until(lambda: len(tried()) == 20)
    assert tried() == [1] * 20
    killed.kill()
    assert [process.wait() for process in (killed, *others)] == [-9, 0, 0]
    assert sorted(tried()) == [*[1] * 19, 2] and not FOLDER.exists()
