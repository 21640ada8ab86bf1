"""`mlu` tensors through the real host code, in processes that have a stand-in card."""

import re
import textwrap

import pytest
import torch

from torch_mlu_cross import bangpy_sim, use_backend
from torch_mlu_cross.backends import bangpy, vendor
from torch_mlu_cross.benchmark import on_mlu
from torch_mlu_cross.cli import main

from ..support import ROOT, run_code, run_python

needs_python_device = pytest.mark.skipif(
    not hasattr(torch._C, "_acc"), reason="this torch cannot define a device in Python"
)

PRELUDE = """
import warnings, pytest, torch, torch_mlu_cross
from torch_mlu_cross import BackendError, bangpy_sim, cli, use_backend
from tests.mlu import python_device, stand_in
cross = torch.ops.mlu.cross
a, b = torch.randn(2, 40, 3)
def runs_on_the_vendors_cross(a, b):
    python_device.calls.clear()
    torch.testing.assert_close(cross(a.to("mlu"), b.to("mlu"), 1).cpu(), torch.cross(a, b, 1))
    return any("linalg_cross" in call for call in python_device.calls)
"""


def run_with_stand_in(code):
    return run_code(PRELUDE + textwrap.dedent(code)).stdout


@needs_python_device
def test_forward_and_backward_reach_one_build_and_warn_once():
    printed = run_with_stand_in("""
        stand_in.install("MLU270-X5K")
        x, y = (t.to("mlu").requires_grad_() for t in (a, b))
        with bangpy_sim.card("mlu270") as launches, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = cross(x, y, 1)
            result.backward(x.detach())
        assert len(launches) == 3 and stand_in.builds == [("mlu270", "cross_float32")]
        assert ['use_backend("aten") avoids' in str(w.message) for w in caught] == [True]
        assert result.device.type == x.grad.device.type == "mlu"
        torch.testing.assert_close(result.detach().cpu(), torch.cross(a, b, 1))
        torch.testing.assert_close(x.grad.cpu(), torch.cross(b, a, 1))

        with bangpy_sim.card("mlu270"):
            assert not runs_on_the_vendors_cross(a.half(), b.half())
            assert runs_on_the_vendors_cross(a.double(), b.double())
            with use_backend("aten"):
                assert runs_on_the_vendors_cross(a, b)
            with torch.autocast("mlu", torch.float16):
                assert cross(a.half().to("mlu"), y, 1).dtype == torch.float32
        assert len(stand_in.builds) == 2
        with use_backend("bangpy"):
            with pytest.raises(BackendError, match="float16 and float32"):
                runs_on_the_vendors_cross(a.double(), b.double())
            with pytest.raises(BackendError, match="runs on mlu tensors"):
                cross(a, b, 1)
        with use_backend("cpu"), pytest.raises(BackendError, match="runs on CPU tensors"):
            cross(x, y, 1)
        with pytest.raises(RuntimeError, match="same device"):
            cross(x, b, 1)
        cli.main(["info"])
    """)
    assert re.search(r"bangpy +usable +bangpy 2.1.2 fits; torch_mlu .* fits; .*\(mlu270\)", printed)


@needs_python_device
@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ("bangpy_version=None", "bangpy is not installed"),
        pytest.param("bangpy_version='1.4.0'", "bangpy 1.4.0 does not fit", marks=pytest.mark.slow),
        ("'MLU590-M9'", "MLU590-M9"),
        ("build=lambda *a, **k: 1 / 0", "could not build"),
    ],
)
def test_the_vendors_cross_takes_over_unless_bangpy_was_named(machine, reason):
    run_with_stand_in(f"""
        stand_in.install({machine})
        assert runs_on_the_vendors_cross(a, b)
        with pytest.raises(BackendError, match={reason!r}), use_backend("bangpy"):
            runs_on_the_vendors_cross(a, b)
    """)


@needs_python_device
def test_the_checks_for_a_card_pass_on_the_stand_in():
    selection = ["-m", "mlu and not slow", "tests/mlu/test_card.py"]
    printed = run_python("-m", "pytest", "-q", "-p", "tests.mlu.stand_in", *selection).stdout
    assert "37 passed" in printed and "skipped" not in printed


@needs_python_device
def test_bench_holds_a_card_to_the_vendors_standard():
    printed = run_with_stand_in("""
        stand_in.install()
        assert cli.main(["bench", "--device", "mlu", "--quick", "--vectors", "8192"]) == 0
    """)
    # 3 tensors of 8192 x 3 x 4 bytes in the stand-in's microsecond, at 307.2 GB/s.
    assert "| float32 (N, 3) | 0, 0 | 1 | 96.0% | met |" in printed
    assert "| float16 (3, N) | 0, 0 | 1 | 48.0% | MISSED |" in printed


@pytest.mark.parametrize(
    ("name", "cores", "cells"),
    [
        ("MLU370-S4", 24, "50.0% | MISSED"),
        ("MLU370-M8", 32, "153.6 GB/s | peak unknown"),
        ("MLU370-X4K", 32, "50.0% | MISSED"),
        ("MLU370-X8", 32, "50.0% | MISSED"),
    ],
)
def test_each_mlu370_gets_the_build_that_the_simulator_runs(monkeypatch, name, cores, cells):
    monkeypatch.setattr(vendor, "card_name", lambda index: name)
    with bangpy_sim.card(name[:9].lower()) as launches, use_backend("bangpy-sim"):
        assert torch.ops.mlu.cross(*torch.eye(3)[:2]).tolist() == [0, 0, 1]
    assert (launches[0].target, len(launches[0].cores)) == (vendor.model_of(0).tag, cores)
    assert on_mlu._efficiency_cells(153.6e9) == cells


def test_bench_without_a_card_says_why(capsys):
    usable, detail = bangpy.status()
    if usable:
        pytest.skip("this machine has a card")
    assert main(["bench", "--device", "mlu"]) == 1
    assert detail in capsys.readouterr().err


def test_the_simulator_never_hides_an_installed_bangpy(tmp_path):
    (tmp_path / "bangpy.py").write_text("mark = 'installed'\n")
    code = """
        import sys, torch, torch_mlu_cross
        with torch_mlu_cross.use_backend("bangpy-sim"):
            torch.ops.mlu.cross(torch.ones(3), torch.ones(3))
        assert "bangpy" not in sys.modules
        import bangpy
        assert bangpy.mark == "installed"
    """
    run_code(code, env={"PYTHONPATH": str(tmp_path)})


def test_no_requirement_names_a_vendor_package():
    requirements = re.findall(
        r'"([\w-]+)(?:[<>=\[;][^"]*)?"', (ROOT / "pyproject.toml").read_text()
    )
    assert "numba" in requirements
    assert not {"bangpy", "torch-mlu", "torch_mlu"} & set(requirements)
