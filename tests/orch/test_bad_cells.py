"""One bad cell is one failure: crashes, hangs and retries."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import CellError, Dim, SweepError

from .machines import going_on, is_running, wait_until


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def tries(folder, k):
    """How many times this has been called for `k`, in any process."""
    with open(Path(folder, f"tries {k}"), "ab") as file:
        file.write(b".")
        return file.tell()


def test_a_segfault_fails_its_cell_and_no_other(processes, monkeypatch):
    cell = orch.define(lambda k: segfault() if k == 205 else k)
    result = going_on(processes, monkeypatch).run(orch.define(abs)(cell(Dim("k", range(300)))))
    (error,) = result.failures
    assert error.coords == {"k": 205} and "SIGSEGV" in str(error) and "in segfault" in str(error)
    others = [k for k in range(300) if k != 205]
    assert result.sel(k=others).tensor.tolist() == others


def test_a_worker_that_is_killed_while_idle_fails_no_cell(processes):
    pid = processes.run(orch.define(os.getpid)()).sel()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    assert processes.run(orch.define(os.getpid)()).sel() != pid


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_value_that_cannot_travel_fails_its_cell_alone(apart, monkeypatch):
    def cell(k, given):
        return {30: (x for x in ()), 31: Unloadable()}.get(k, k)

    k, given = Dim("k", range(60)), Dim("k", [Unloadable() if k == 40 else k for k in range(60)])
    result = going_on(apart, monkeypatch).run(orch.define(cell)(k, given))
    causes = {error.coords["k"]: error.traceback for error in result.failures}
    assert sorted(causes) == [30, 31, 40] and result.computed == 57
    assert "sent back" in causes[30] and "be loaded" in causes[31] and "not load" in causes[40]


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index**2


@orch.define
def loaded():
    options = {"num_workers": 1, "timeout": 100, "generator": torch.Generator()}
    return torch.cat(list(torch.utils.data.DataLoader(Squares(), 2, **options)))


def test_a_data_loader_with_workers_runs_in_a_cell(anywhere):
    assert anywhere.run(loaded()).tensor.tolist() == [index**2 for index in range(8)]


def test_a_cell_is_tried_again_as_often_as_its_function_says(anywhere, tmp_path, monkeypatch):
    @orch.define(retries=2)
    def flaky(folder, k):
        if (count := tries(folder, k)) <= k:
            raise OSError("the disk is away")
        return count

    with pytest.warns(UserWarning, match="flaky failed, and is tried again: OSError: the disk"):
        result = going_on(anywhere, monkeypatch).run(flaky(str(tmp_path), Dim("k", range(5))))
    assert result.sel(k=[0, 1, 2]).tensor.tolist() == [1, 2, 3]
    assert sorted(error.coords["k"] for error in result.failures) == [3, 4]
    assert "the last of 3 tries" in str(result.failures[0]) and tries(tmp_path, 4) == 4


@pytest.mark.filterwarnings("ignore:.*tried again")
@pytest.mark.parametrize("size", [3, 10**6])
def test_a_second_try_does_not_see_what_the_first_changed(anywhere, size, tmp_path):
    @orch.define(retries=1)
    def cell(folder, data):
        data += 1
        return 1 / 0 if tries(folder, 0) == 1 else float(data[0])

    assert anywhere.run(cell(str(tmp_path), orch.define(np.zeros)(size))).sel() == 1


def hang(folder):
    """As a deadlock in C does, it holds the interpreter's lock. It also leaves a child."""
    child = subprocess.Popen([sys.executable, "-ISc", "import time; time.sleep(600)"])
    Path(folder, "pids").write_text(f"{os.getpid()} {child.pid}")
    ctypes.PyDLL(None).sleep(600)


@pytest.mark.parametrize(
    "executor",
    [
        "serial",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("threads", "processes", "dask")),
    ],
)
def test_a_cell_that_hangs_is_ended_and_the_rest_go_on(executor, tmp_path):
    def cell(k):
        return hang(str(tmp_path)) if k == 3 else k

    with pytest.raises(CellError, match=r"(?s)k=3:.*ended after timeout=1 s.*in hang"):
        orch.Runtime(executor=executor, workers=1).run(
            orch.define(timeout=1)(cell)(Dim("k", range(9)))
        )
    wait_until(lambda: not any(is_running(int(x)) for x in Path("pids").read_text().split()))
    # The options are no part of the key.
    others = orch.define(retries=1, threads=1)(cell)(Dim("k", [0, 1, 2, 4, 5, 6, 7, 8]))
    assert others.run().hits == 8


@pytest.mark.slow
def test_the_time_is_for_each_try_of_each_cell(apart, tmp_path):
    @orch.define(timeout=3, retries=2)
    def cell(folder, k):
        count = tries(folder, k)
        time.sleep(600 if (k, count) == (0, 1) else 1)
        return os._exit(1) if (k, count) == (0, 2) else count

    with pytest.warns(UserWarning, match="tried again: it was ended after timeout=3 s"):
        assert apart.run(cell(str(tmp_path), Dim("k", range(6)))).tensor.tolist() == [3, *[1] * 5]


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["processes", "dask"])
def test_every_way_to_die_is_one_failure(executor):
    ends = {
        50: segfault,
        51: os.abort,
        120: lambda: os._exit(0),
        299: lambda: os.kill(os.getpid(), signal.SIGKILL),
    }
    cell = orch.define(lambda k: ends.get(k, lambda: k)())
    result = orch.Runtime(None, executor, workers=2, keep_going=True).run(
        cell(Dim("k", range(300)))
    )
    assert sorted(error.coords["k"] for error in result.failures) == list(ends)
    assert result.computed == 296


@pytest.mark.parametrize(
    "option",
    [
        *({"retries": x} for x in (-1, 1.5, True, "2")),
        *({"timeout": x} for x in (0, float("nan"), "1m")),
        *({"gpus": x} for x in (-1, 1.5, 1e-9, None)),
        *({"threads": x} for x in (0, 0.5)),
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(SweepError, match=f"^{next(iter(option))} must be"):
        orch.define(**option)
