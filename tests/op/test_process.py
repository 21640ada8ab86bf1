"""The op in a real program: import, threads, workers, memory and the disk cache."""

import importlib.util
import os
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from torch_mlu_cross import cross
from torch_mlu_cross.backends.cpu import system
from torch_mlu_cross.integrations import imports

from ..support import ROOT, run_code
from .samples import FLOATS, assert_same_bits

ONE_PRODUCT = """
    import torch, torch_mlu_cross
    a, b = torch.randn(2, 5000, 3)
    with torch_mlu_cross.use_backend("cpu"):
        assert torch.equal(torch.ops.mlu.cross(a, b, 1), torch.cross(a, b, 1))
"""


def test_import_is_silent_and_light():
    done = run_code("""
        import os, sys, warnings, torch
        state = lambda: (dict(os.environ), list(warnings.filters), torch.get_num_threads())
        before, loaded = state(), set(sys.modules)
        import torch_mlu_cross
        assert state() == before
        added = {name.split(".")[0] for name in set(sys.modules) - loaded}
        assert added - set(sys.stdlib_module_names) <= {"torch", "torch_mlu_cross"}, added
        heavy = ("torch._dynamo", "torch._inductor", "torch.onnx", "torch.distributed")
        assert not [name for name in set(sys.modules) - loaded if name.startswith(heavy)]
    """)
    assert done.stdout + done.stderr == ""


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_an_awaited_module_can_be_absent_beside_an_old_finder(monkeypatch):
    old_finder = SimpleNamespace(find_module=lambda name, path: None)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, old_finder])
    monkeypatch.setattr(imports, "_waiting", {})
    imports.after_import("not_installed", pytest.fail)
    assert importlib.util.find_spec("not_installed") is None


def test_many_python_threads_at_once():
    def work(seed):
        generator = torch.Generator().manual_seed(seed)
        a, b = torch.randn(2, 20_000 + seed, 3, generator=generator).to(FLOATS[seed % 4])
        assert_same_bits(cross(a, b, 1), torch.cross(a, b, 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(60)))


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
@pytest.mark.skipif(not system.has_thread_pool(), reason="this torch lends no threads")
def test_the_kernel_runs_on_as_many_threads_as_torch_is_told():
    run_code("""
        import os, torch, torch_mlu_cross
        torch.set_num_threads(1)
        a = torch.randn(400_000, 3)
        torch_mlu_cross.cross(a[:2000], a[:2000], 1)
        count = lambda: len(os.listdir("/proc/self/task"))
        for threads in (1, 3):
            torch.set_num_threads(threads)
            before = count()
            torch_mlu_cross.cross(a, a, 1)
            assert count() - before == threads - 1
    """)


def test_on_windows_the_thread_pool_is_sought_in_the_library_that_defines_it(monkeypatch):
    libraries = {"torch_cpu.dll": SimpleNamespace(torch_parallel_for=SimpleNamespace())}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr("ctypes.CDLL", lambda path: libraries.get(os.path.basename(path)))
        found = system._torch_parallel_for.__wrapped__()
    assert found is libraries["torch_cpu.dll"].torch_parallel_for


class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        a, b = torch.randn(2, 50_000, 3, dtype=FLOATS[index])
        return torch.equal(cross(a, b, 1), torch.cross(a, b, 1))


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers_after_the_parent_has_used_the_pool(start):
    if start == "fork" and sys.platform != "linux":
        pytest.skip("fork is safe on Linux alone")
    assert Products()[2]
    loader = torch.utils.data.DataLoader(
        Products(), num_workers=2, multiprocessing_context=start, timeout=120
    )
    assert [bool(same) for same in loader] == [True] * 4


@pytest.mark.parametrize("layout", ["dense", "broadcast", "sliced", "channels-last", "out"])
def test_nothing_is_allocated_but_the_output(layout):
    b = torch.randn(4, 3, 100, 250)
    a = {
        "broadcast": torch.randn(1, 3, 1, 1),
        "sliced": torch.randn(4, 4, 100, 250)[:, :3],
        "channels-last": b.to(memory_format=torch.channels_last),
    }.get(layout, b)
    out = torch.empty_like(b) if layout == "out" else None
    cross(a, b, 1, out=out)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        result = cross(a, b, 1, out=out)
        _, outside_torch = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == (0 if layout == "out" else result.nbytes)
    assert outside_torch < 50_000


def test_a_second_process_loads_the_kernel_from_disk(tmp_path):
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    assert "data saved" in run_code(ONE_PRODUCT, env=env).stdout
    second = run_code(ONE_PRODUCT, env=env).stdout
    assert "data loaded" in second and "data saved" not in second
    # As a crash or a full disk leaves it.
    for entry in tmp_path.rglob("*.nb[ci]"):
        entry.write_bytes(entry.read_bytes()[:40])
    run_code(ONE_PRODUCT, env=env)
    assert "data loaded" in run_code(ONE_PRODUCT, env=env).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache folder is set as on Linux")
@pytest.mark.parametrize(
    ("writable", "used"),
    [
        ({"home", "torch_mlu_cross"}, {"home"}),
        ({"torch_mlu_cross"}, {"torch_mlu_cross"}),
        pytest.param(set(), set(), marks=pytest.mark.slow),
    ],
)
def test_kernels_are_cached_in_the_package_only_as_a_last_resort(tmp_path, writable, used):
    package = tmp_path / "torch_mlu_cross"
    shutil.copytree(ROOT / "torch_mlu_cross", package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop root, but a file in a folder's place does.
    if package.name not in writable:
        for module in list(package.rglob("__init__.py")):
            (module.parent / "__pycache__").touch()
    home = tmp_path / "home"
    home.mkdir() if home.name in writable else home.touch()
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache"), "NUMBA_CACHE_DIR": ""}
    where = run_code(ONE_PRODUCT + "    print(torch_mlu_cross.__file__)", env=env, cwd=tmp_path)
    assert where.stdout.startswith(str(package))
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbc")} == used
