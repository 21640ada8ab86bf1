"""Dask workers that have none of the caller's files, and that come and go."""

import importlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch import Dim, SweepError
from torch_mlu_cross.tensor_orch.physical import (
    carried,
    cluster,
    cluster_worker,
    loopback,
    supplies,
)

from ..support import ROOT
from .machines import is_running, wait_until
from .test_bad_cells import tries


@pytest.fixture
def runtime(dask_client):
    return orch.Runtime("cache", dask_client, keep_going=True)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module that only the caller can import."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(path, text):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
        importlib.invalidate_caches()
        forget()

    def forget():
        for name in [name for name in sys.modules if name.startswith("mine")]:
            del sys.modules[name]

    yield write
    forget()


def test_a_module_that_a_cell_imports_is_the_callers_as_it_is_now(apart, write, tmp_path):
    @orch.define
    def cell(folder, k):
        tries(folder, k)
        from mine_package import front

        return front.value()

    write("mine_package/__init__.py", "")
    write("mine_package/front.py", "from .back import VALUE\ndef value(): return VALUE\n")
    for value in (1, 2):
        write("mine_package/back.py", f"VALUE = {value}")
        k = Dim("k", range(10 * value, 10 * value + 6))
        assert apart.run(cell(str(tmp_path), k)).tensor.tolist() == [value] * 6
    assert {path.stat().st_size for path in tmp_path.glob("tries *")} == {1}


def test_modules_found_at_run_time_are_lent_and_a_stale_copy_is_not_used(
    runtime, write, dask_cluster
):
    @orch.define
    def cell(name):
        try:
            return importlib.import_module(name).VALUE
        except ImportError:
            return -1

    for worker in dask_cluster.workers:
        write(dask_cluster.folder / worker / "mine_stale.py", "VALUE = 0")
    for value in (1, 2):
        for path in ("mine_stale.py", "mine_space/deep/net.py"):
            write(path, f"VALUE = {value}")
        names = Dim("name", ["mine_stale", "mine_space.deep.net", "mine_absent"])
        assert runtime.run(cell(names)).tensor.tolist() == [
            value,
            value,
            -1,
        ]
        assert runtime.run(cell(names)).hits == 3


def test_a_module_in_a_folder_that_only_the_cell_searches(runtime, write):
    @orch.define
    def cell():
        sys.path.insert(0, "lib")
        try:
            return importlib.import_module("mine_hidden").value()
        finally:
            sys.path.remove("lib")

    for value in (1, 2):
        write("lib/mine_hidden.py", f"def value(): return {value}")
        runs = [runtime.run(cell()) for _ in range(2)]
        assert [(run.sel(), run.hits) for run in runs] == [(value, 0), (value, 1)]


def test_files_and_folders_reach_workers_that_lack_them(runtime, dask_cluster, monkeypatch):
    @orch.define
    def read(file, folder, k):
        inside = {str(x.relative_to(folder)): x.read_text() for x in Path(folder).rglob("*.txt")}
        return Path(file).name, Path(file).read_text(), inside, file, os.path.abspath(file)

    monkeypatch.setattr(supplies, "_PIECE_BYTES", 4)
    of = carried.Original.of
    # As if the caller's disk had other times on it than the one at the same path on the worker.
    monkeypatch.setattr(carried.Original, "of", lambda *x: of(*x)._replace(stamp=1))
    Path("set/deep").mkdir(parents=True)
    for path, text in {"a.csv": "0123456789", "set/e.txt": "", "set/deep/b.txt": "bbbbb"}.items():
        Path(path).write_text(text)
    (dask_cluster.folder / "plain/a.csv").write_text("stale")
    result = runtime.run(read(orch.File("a.csv"), orch.File("set"), Dim("k", range(6))))
    for *found, place in (result.sel(k=k) for k in range(6)):
        inside = {"e.txt": "", "deep/b.txt": "bbbbb"}
        assert found == ["a.csv", "0123456789", inside, orch.File("a.csv")]
        assert not os.path.exists(place), "the copy goes with the run"
    assert runtime.run(read(orch.File("a.csv"), orch.File("set"), 0)).hits == 1
    monkeypatch.setattr(carried, "_MOST_BYTES", 3)
    (error,) = runtime.run(read(orch.File("a.csv"), orch.File("set"), 7)).failures
    assert "put it at that path on each" in str(error)


def test_a_file_on_a_shared_disk_is_not_copied(runtime):
    Path("data").write_text("1")
    assert runtime.run(orch.define(os.path.abspath)(orch.File("data"))).sel() == os.path.abspath(
        "data"
    )


def test_a_dependency_must_be_the_same_on_the_worker(runtime, dask_cluster):
    cell = orch.define(depends=[orch.File("needed")])(lambda: Path("needed").read_text())
    Path("needed").write_text("new")
    for worker in dask_cluster.workers:
        (dask_cluster.folder / worker / "needed").write_text("old")
    assert "has other content there" in str(runtime.run(cell()).failures[0])
    for worker in dask_cluster.workers:
        (dask_cluster.folder / worker / "needed").write_text("new")
    assert runtime.run(cell()).sel() == "new"


def test_a_large_value_crosses_the_network_once_for_a_host(runtime, monkeypatch):
    sent, ask = [], supplies.Supplier._ask

    def counting(self, worker, function, *arguments):
        sent.append(len(arguments[-1]) if function is cluster_worker.take_piece else 0)
        return ask(self, worker, function, *arguments)

    monkeypatch.setattr(supplies.Supplier, "_ask", counting)
    data, cell = np.arange(1e6), orch.define(lambda data, k: float(data[k] + data[-1]))
    assert runtime.run(cell(data, -1)).sel() == 1999998 and not sum(sent), "through memory"
    monkeypatch.setattr(supplies, "owners", type("Elsewhere", (), {"host": lambda: "another"}))
    result = runtime.run(cell(data, Dim("k", range(40))))
    assert result.tensor.tolist() == [999999 + k for k in range(40)]
    assert data.nbytes < sum(sent) < 1.01 * data.nbytes


def test_a_run_survives_the_loss_of_a_worker(runtime, dask_cluster, tmp_path):
    victim = dask_cluster.workers["plain"].pid

    @orch.define
    def cell(data, k):
        time.sleep(0.02)
        if os.getpid() == victim and tries(folder, "victim") == 3:
            os.kill(victim, signal.SIGKILL)
        return float(data[k])

    folder, upstream = str(tmp_path), orch.define(np.arange)(1e6)
    try:
        result = runtime.run(cell(upstream, Dim("k", range(100))))
        assert not is_running(victim) and result.tensor.tolist() == list(range(100))
    finally:
        dask_cluster.start("plain")
        dask_cluster.client.wait_for_workers(2)


def test_resources_choose_the_worker(runtime, dask_cluster):
    cell = orch.define(threads=3)(lambda k: (os.getpid(), torch.get_num_threads()))
    result = runtime.run(cell(Dim("k", range(6))))
    assert {result.sel(k=k) for k in range(6)} == {(dask_cluster.workers["rich"].pid, 3)}
    with pytest.raises(SweepError, match='start one with --resources "GPU=3 CPU=2"'):
        runtime.run(orch.define(gpus=3, threads=2)(abs)(1))


def test_a_worker_with_several_devices_shows_a_cell_one_without_a_gpu(runtime):
    cell = orch.define(gpus=1)(lambda: os.environ["CUDA_VISIBLE_DEVICES"])
    assert runtime.run(cell()).sel() == "4"


def test_a_worker_with_other_software_is_named(runtime, monkeypatch):
    ours = cluster_worker.software()
    monkeypatch.setattr(cluster_worker, "software", lambda: ours | {"torch": "0.1"})
    with pytest.warns(UserWarning, match="has torch .*, and the caller has 0.1"):
        assert runtime.run(orch.define(abs)(-1)).sel() == 1
    monkeypatch.setattr(cluster_worker, "software", lambda: ours | {"Python": "2.7"})
    assert "cannot run the caller's code" in str(runtime.run(orch.define(abs)(-2)).failures[0])


def test_a_client_that_is_closed_is_an_error_and_no_wait(dask_client):
    import distributed

    with distributed.Client(dask_client.scheduler.address, set_as_default=False) as client:
        pass
    with pytest.raises(SweepError, match="has no scheduler"):
        orch.Runtime(None, client).run(orch.define(abs)(1))


def test_workers_that_are_threads_of_the_caller_and_arrive_late(monkeypatch):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "threads_per_worker": 2, **loopback.CLUSTER_OPTIONS}
    monkeypatch.setattr(cluster, "_ASK_SECONDS", 0)
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0)
    finders = list(sys.meta_path)
    with (
        distributed.LocalCluster(n_workers=0, **options) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        notes = cluster._DaskSession.notes
        monkeypatch.setattr(
            cluster._DaskSession, "notes", lambda self: (notes(self), local.scale(1))[0]
        )
        with pytest.warns(UserWarning, match="waiting: the Dask cluster has no workers"):
            assert orch.Runtime(None, client).run(orch.define(os.getpid)()).sel() == os.getpid()
    assert sys.meta_path == finders


UNGUARDED = """
import os, pathlib, sys, time
from torch_mlu_cross import tensor_orch as orch

print("main", flush=True)
with orch.Runtime(None, sys.argv[1], workers=1) as runtime:
    os.chdir("inner")
    print(*runtime.run(orch.define(lambda: (os.getpid(), os.getcwd()))()).sel(), flush=True)
    if input() == "hang":
        runtime.run(orch.define(lambda x: (pathlib.Path("hanging").touch(), time.sleep(600)))(bytes(2**21)))
"""


@pytest.mark.parametrize(
    ("executor", "end"),
    [
        ("dask", ""),
        *(
            pytest.param(executor, end, marks=pytest.mark.slow)
            for executor in ("dask", "processes")
            for end in (signal.SIGINT, signal.SIGKILL)
        ),
    ],
)
def test_a_script_needs_no_main_guard_and_leaves_nothing_behind(executor, end):
    pytest.importorskip("distributed")
    Path("script.py").write_text(UNGUARDED)
    Path("inner").mkdir()
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "script.py", executor], text=True, env=environment, **pipes
    ) as script:
        assert script.stdout.readline() == "main\n"
        pid, folder = script.stdout.readline().split()
        family = [psutil.Process(script.pid), psutil.Process(int(pid))]
        hosts = {x.laddr.ip for process in family for x in process.net_connections()}
        print("hang" if end else "", file=script.stdin, flush=True)
        if end:
            wait_until(Path("inner/hanging").exists)
            script.send_signal(end)
        output, errors = script.communicate(timeout=200)
    assert hosts <= {"127.0.0.1"} and folder == os.path.abspath("inner") and not output
    assert end or (script.returncode, errors) == (0, "")
    wait_until(lambda: not is_running(int(pid)))
    assert not [x for owner in family for x in Path("/dev/shm").glob(f"*-{owner.pid}-*")]
