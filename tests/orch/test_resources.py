"""Threads and devices. No GPU is used: the devices are names in CUDA_VISIBLE_DEVICES."""

import os
import random
import time
from fractions import Fraction
from pathlib import Path

import pytest
import threadpoolctl
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim, SweepError
from torch_mlu_cross.tensor_orch.physical import resources
from torch_mlu_cross.tensor_orch.physical.calls import Task

from .machines import wait_until


@pytest.mark.parametrize(
    "executor",
    ["processes", *(pytest.param(x, marks=pytest.mark.slow) for x in ("threads", "dask"))],
)
def test_each_worker_is_shown_a_device_of_its_own_without_a_gpu(executor, monkeypatch):
    @orch.define(gpus=1)
    def cell(k):
        device = os.environ["CUDA_VISIBLE_DEVICES"]
        Path(f"busy {device}").touch(exist_ok=False)
        Path(f"seen {device}").touch()
        wait_until(lambda: len(list(Path().glob("seen *"))) == 2)
        Path(f"busy {device}").unlink()
        return device

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-5e")
    result = orch.Runtime(None, executor, workers=3).run(cell(Dim("k", range(12))))
    assert {result.sel(k=k) for k in range(12)} == {"3", "GPU-5e"}


@pytest.mark.parametrize("seed", range(20))
def test_nothing_is_given_out_twice_and_everything_gets_its_turn(seed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    draw, allotment, running = random.Random(seed), resources.Allotment(4), []
    for _ in range(100):
        gpus, threads = draw.choice([0, 0.25, 1 / 3, 0.5, 1, 2, 3]), draw.choice([None, 1, 5, 20])
        allotment.check(task := Task(abs, _gpus=gpus, _threads=threads))
        while not allotment.fits(task):
            allotment.give_back(running.pop(draw.randrange(len(running))))
        running.append(grant := allotment.take(task))
        assert grant.threads == (threads or 2)
        assert len(set(grant.devices)) * float(grant.share) == gpus
        assert sum(x.threads for x in running) <= 8 or len(running) == 1
        assert all(sum(x.share for x in running if name in x.devices) <= 1 for name in "012")


def test_fractions_fill_the_devices_evenly_and_wholly(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    allotment, third, taken = resources.Allotment(100), Task(abs, _gpus=1 / 3, _threads=1), []
    allotment.check(third)
    while allotment.fits(third):
        taken.append(allotment.take(third)[1:])
    assert taken == [(("0",), Fraction(1, 3)), (("1",), Fraction(1, 3))] * 3


@pytest.mark.parametrize(("listed", "seen"), [("", 0), ("-1", 0), ("0,0", 1), ("1, -1, 2", 1)])
def test_asking_for_devices_that_are_not_there_is_refused_unless_all_is_cached(
    listed, seen, monkeypatch
):
    cell = orch.define(gpus=2)(abs)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    cell(1).run()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    with pytest.raises(SweepError, match=f"abs asks for gpus=2, and this process sees {seen} "):
        cell(2).run()
    assert cell(1).run().hits == 1


def test_a_cell_has_the_threads_that_its_function_asks_for(anywhere):
    def threads():
        pools = threadpoolctl.threadpool_info()
        return torch.get_num_threads(), {x["num_threads"] for x in pools if x["user_api"] == "blas"}

    ours, usual = threads(), anywhere.run(orch.define(threads)()).sel()
    found, blas = anywhere.run(orch.define(threads=3)(threads)()).sel()
    # Threads of one process share BLAS, so it is left alone there.
    assert found == 3 and blas <= (ours[1] if anywhere.name == "threads" else {3})
    assert threads() == ours and anywhere.run(orch.define(threads)()).sel()[0] == usual[0]


def test_cells_that_ask_for_all_the_threads_run_one_at_a_time():
    @orch.define(threads=max(4, torch.get_num_threads()))
    def cell(k):
        Path("busy").touch(exist_ok=False)
        time.sleep(0.01)
        Path("busy").unlink()

    assert orch.Runtime(None, "threads", workers=4).run(cell(Dim("k", range(8)))).computed == 8
