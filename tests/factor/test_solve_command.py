"""`torch-mlu-cross solve`, on small files made here."""

import json
import os
import pty
import subprocess
import sys

import pytest

from torch_mlu_cross import factor
from torch_mlu_cross.cli import main

from .test_files import ISAM, SPACE, TRIANGLE


@pytest.fixture
def triangle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.g2o").write_text(TRIANGLE)


@pytest.mark.parametrize("text", [TRIANGLE, SPACE, ISAM], ids=["2-D", "3-D", "landmarks"])
def test_solve_writes_all_its_outputs(triangle, tmp_path, capsys, text):
    (tmp_path / "in.g2o").write_text(text)
    assert main(["solve", "in.g2o", "-o", "o", "--plot", "p", "--tum", "t", "--kitti", "k"]) == 0
    printed = capsys.readouterr()
    assert "held pose 0" in printed.out and "converged" in printed.out and "\x1b" not in printed.err
    assert (tmp_path / "p").read_bytes().startswith(b"\x89PNG")
    assert [len((tmp_path / f).read_text().splitlines()[0].split()) for f in "tk"] == [8, 12]


def test_solve_exits_non_zero_unless_it_converged(triangle, capsys):
    assert main(["solve", "in.g2o", "--keep-guess", "--max-iterations", "0", "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["reason"] == "max_iterations"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent: No such file"),
        (["."], ".: Is a directory"),
        (["in.g2o", "-o", "no/folder"], "no/folder: No such file"),
        (["in.g2o", "--plot", "in.g2o"], "would overwrite the input"),
        (["in.g2o", "--max-iterations", "-1"], "0 or more"),
        ([__file__], ":1: unknown record"),
    ],
)
def test_solve_explains_bad_input(triangle, capsys, arguments, message):
    assert main(["solve", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_solve_names_the_extra_that_a_plot_needs(triangle, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["solve", "in.g2o", "--plot", "p.png"]) == 1
    assert 'pip install ".[plot]"' in capsys.readouterr().err


def test_solve_shows_progress_on_a_terminal(triangle):
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "torch_mlu_cross", "solve", "in.g2o"], stderr=theirs, check=True
    )
    assert b"step 1: cost" in os.read(ours, 10_000)


@pytest.mark.parametrize("output", ["locked", "new"])
def test_an_unwritable_output_is_refused_before_the_solve(
    triangle, tmp_path, capsys, monkeypatch, output
):
    graph = factor.read("in.g2o")
    (tmp_path / "locked").write_text("kept")
    # Permissions do not bind root, as whom containers run these tests.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    monkeypatch.delattr(factor.Graph, "optimize")
    assert main(["solve", "in.g2o", "-o", output]) == 1
    assert f"{output}: Permission denied" in capsys.readouterr().err
    with pytest.raises(PermissionError):
        factor.write("locked", graph)
    assert (tmp_path / "locked").read_text() == "kept"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_device_is_named(triangle, capsys):
    assert main(["solve", "in.g2o", "-o", "/dev/full"]) == 1
    assert "/dev/full: No space left" in capsys.readouterr().err


def test_solve_needs_no_standard_streams(triangle, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["solve", "in.g2o"]) == 0
