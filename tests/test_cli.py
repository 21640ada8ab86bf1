import pytest

from torch_mlu_cross import backends
from torch_mlu_cross.benchmark import on_cpu
from torch_mlu_cross.cli import main

from .support import run_python


def test_info_lists_every_back_end_and_why_one_is_unusable():
    printed = run_python("-m", "torch_mlu_cross", "info", env={"NUMBA_DISABLE_JIT": "1"}).stdout
    rows = {line.split()[0]: line for line in printed.splitlines()}
    assert set(backends.NAMES) <= set(rows)
    assert "unusable" in rows["cpu"] and "NUMBA_DISABLE_JIT" in rows["cpu"]
    assert "unusable" not in rows["aten"]


def test_info_gives_the_rounding_of_each_dtype(capsys):
    assert main(["info"]) == 0
    assert "bfloat16: rounds both products" in capsys.readouterr().out


def test_bench_prints_its_table(capsys, monkeypatch):
    monkeypatch.setattr(on_cpu, "_ROUNDS", 1)
    assert main(["bench", "--quick", "--vectors", "2048"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("| yes |") == 11 and "geometric mean" in printed


@pytest.mark.parametrize("count", ["0", "-5", "many", str(1 << 40)])
def test_bench_refuses_a_bad_size(capsys, count):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--vectors", count])
    assert "whole number from 1024" in capsys.readouterr().err
