import os
import signal
import subprocess
import sys

import pytest

from torch_mlu_cross import backends
from torch_mlu_cross.benchmark import on_cpu
from torch_mlu_cross.cli import info, main

from .support import run_code, run_python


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
    assert all(f"\n| {size} | " in printed for size in ("4", "1,000", "2,048"))


@pytest.mark.parametrize("count", ["0", "-5", "many", str(1 << 40)])
def test_bench_refuses_a_bad_size(capsys, count):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--vectors", count])
    assert "whole number from 1024" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt, 130, "interrupted"), (MemoryError, 1, "out of memory")],
)
def test_a_command_that_is_cut_short_says_why(capsys, monkeypatch, error, status, message):
    def run(arguments):
        raise error

    monkeypatch.setattr(info, "run", run)
    assert main(["info"]) == status
    assert message in capsys.readouterr().err


def test_ctrl_c_while_torch_loads_shows_no_traceback():
    code = """
        import signal, sys, _torch_mlu_cross_command
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(
            lambda event, about: event == "import" and about[0] == "torch"
            and signal.raise_signal(signal.SIGINT)
        )
        _torch_mlu_cross_command.main()
    """
    assert run_code(code, status=-signal.SIGINT).stderr == ""


@pytest.mark.parametrize(("command", "status"), [("info", 141), ("--help", 0)])
def test_a_closed_pipe_ends_a_command_quietly(command, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "torch_mlu_cross", command],
        stdout=writer,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONUNBUFFERED": ""},
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, b"")
