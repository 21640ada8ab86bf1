"""Dry runs, and reading the finished cells of a run."""

import importlib.metadata
import math
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.tensor_orch.physical import origins

STAGES = """
import numpy, pathlib
from torch_mlu_cross import tensor_orch as orch
SCALE = 2
class Model:
    gain = 3
def helper(x):
    return x + 1
@orch.define(depends=orch.File("data"))
def first(a, size):
    return helper(a) * SCALE + size
@orch.define
def second(x, b):
    return numpy.float64(x * b * Model.gain)
node = second(first(orch.Dim("a", [1, 2]), size=10), orch.Dim("b", [5, 6]))
"""
INPUT = "its input from first changed"


def sweep(old="", new=""):
    assert old in STAGES
    exec(STAGES.replace(old, new), names := {"__name__": "__main__"})
    return names["node"]


def foreseen(node):
    """Each function's reason, having checked that a run then does what was foreseen."""
    report, result = node.dry_run(), node.run()
    assert (report.hits, report.misses) == (result.hits, result.computed)
    assert len(report.cells) == report.misses and node.dry_run().misses == 0
    return {(cell.function, cell.reason) for cell in report.cells}


@pytest.fixture(autouse=True)
def data():
    Path("data").write_text("1")


@pytest.mark.parametrize(
    ("old", "new", "first", "second"),
    [
        ("x + 1", "x + 2", "the function helper changed", INPUT),
        ("SCALE = 2", "SCALE = 3", "the value SCALE changed", INPUT),
        ("size=10", "size=11", "the argument size changed", INPUT),
        ("gain = 3", "gain = 4", None, "the class Model changed"),
        ("x * b", "x + b", None, "the function second changed"),
        ("[5, 6]", "[5, 6, 7]", None, "it is new"),
        ("x + 1", "x + 1  # Why.", None, None),
    ],
)
def test_it_names_the_edit(old, new, first, second):
    assert foreseen(sweep()) == {("first", "it is new"), ("second", "it is new")}
    expected = {x for x in (("first", first), ("second", second)) if x[1]}
    assert foreseen(sweep(old, new)) == expected


def test_it_names_a_file_a_version_and_a_setting(monkeypatch):
    sweep().run()
    Path("data").write_text("2")
    assert ("first", "the file data changed") in foreseen(sweep())
    monkeypatch.setattr(origins, "version", lambda top: "9.9" * (top == "numpy"))
    was = importlib.metadata.version("numpy")
    assert foreseen(sweep()) == {("second", f"the version of numpy changed from {was} to 9.9")}
    with torch.no_grad():
        assert ("first", "the setting grad changed from True to False") in foreseen(sweep())


def test_it_lists_and_prints_the_cells_and_computes_nothing():
    assert sweep().dry_run().misses == 6 and not Path(".cache").exists()
    sweep().sel(b=5).run()
    report = orch.Runtime().dry_run({"z": sweep()})
    assert [cell.coords for cell in report.cells] == [{"a": 1, "b": 6}, {"a": 2, "b": 6}]
    assert str(report).splitlines() == [
        "4 hits, 2 misses",
        "second, 2 cells: it is new",
        "    a=1, b=6",
        "    a=2, b=6",
    ]


def test_it_says_why_a_cell_is_never_cached():
    lock = threading.Lock()
    node = orch.define(abs)(orch.define(lambda: lock.locked())())
    assert [cell.reason for cell in node.dry_run().cells] == [
        "it is never cached: lock is a lock, whose content cannot be read",
        "it is never cached: nor is its input from <lambda>",
    ]
    assert orch.Runtime(None).dry_run(sweep()).cells[0].reason == "there is no cache"


HALTING = """
import os, time
from torch_mlu_cross import tensor_orch as orch
@orch.define
def square(x):
    while x == 3 and not os.path.exists("go"):
        time.sleep(0.05)
    return x * x
node = square(orch.Dim("x", range(5)))
"""


def test_finished_cells_are_read_while_another_process_runs():
    exec(HALTING, names := {"__name__": "__main__"})
    node = names["node"]
    assert node.finished().tensor.isnan().all() and not Path(".cache").exists()
    with subprocess.Popen([sys.executable, "-c", HALTING + "node.run()"]) as process:
        try:
            deadline = time.monotonic() + 120
            while (result := node.finished()).hits < 3:
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            Path("go").touch()
    assert result.tensor[:3].tolist() == [0, 1, 4] and math.isnan(result.tensor[3])
    assert result.computed == 0 and not result.failures
    assert orch.Runtime().finished([node])[0].tensor.tolist() == [0, 1, 4, 9, 16]
