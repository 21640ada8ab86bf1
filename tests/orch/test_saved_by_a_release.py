"""Scripts, pickles and a cache that release 61b4163 wrote. `saved_sweep.py` says how."""

import importlib
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from torch_mlu_cross import tensor_orch as orch

SAVED = Path(__file__).with_name("release_61b4163")
EXPECTED = {scale: -(scale * (2 + 4950 / 2) + 0.5) for scale in (2.0, 3.0)}
needs_its_bytecode = pytest.mark.skipif(
    sys.implementation.cache_tag != "cpython-311", reason="it was written by CPython 3.11"
)


@pytest.fixture
def saved_sweep(monkeypatch):
    monkeypatch.syspath_prepend(SAVED)
    yield importlib.import_module("saved_sweep")
    del sys.modules["saved_sweep"]


@pytest.mark.parametrize("kind", ["script", "debug_script", "cell"])
@pytest.mark.parametrize("code", ["imported", pytest.param("embedded", marks=needs_its_bytecode)])
def test_a_saved_script_still_runs(code, kind, request):
    if code == "imported":
        request.getfixturevalue("saved_sweep")
    names = {}
    exec((SAVED / f"{code}.{kind}.txt").read_text(), names)
    result = names["result"]
    if kind == "cell":
        assert result == EXPECTED[3.0]
    else:
        assert dict(zip(result.coords["scale"], result.tensor.tolist(), strict=True)) == EXPECTED


def test_pickled_nodes_still_load():
    totals, cell = pickle.loads((SAVED / "nodes.pickle").read_bytes())
    assert totals.run().tensor.tolist() == [12, 18]
    assert type(cell) is orch.Node and cell.run() == 18
    assert totals.function(orch.Dim("x", [4, 5])).run().sel() == 9


@needs_its_bytecode
def test_a_saved_cache_still_hits(saved_sweep, monkeypatch):
    shutil.copy(SAVED / "tensor_orch.sqlite3", ".")
    # A key covers torch's version.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0+cpu"))
    result = orch.Runtime(".").run(saved_sweep.sweep())
    assert (result.hits, result.computed) == (2, 0)
    assert result.tensor.tolist() == list(EXPECTED.values())


@pytest.fixture
def saved_kinds(monkeypatch):
    monkeypatch.syspath_prepend(SAVED)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0+cpu"))
    Path("data").write_text("7")
    yield importlib.import_module("saved_kinds")
    del sys.modules["saved_kinds"]


def hits_and_values(nodes):
    return [(result.hits, result.sel()) for result in map(orch.Runtime(".").run, nodes)]


@needs_its_bytecode
def test_its_cells_hit_unless_their_keys_missed_something(saved_kinds):
    shutil.copy(SAVED / "kinds.sqlite3", "tensor_orch.sqlite3")
    for again in (0, 1):
        assert hits_and_values(saved_kinds.sound()) == [(1, 8), (1, 6), (1, 7)]
        assert hits_and_values(saved_kinds.unsound()) == [(again, 5), (again, 3), (again, 4)]
    # The former key does not see this edit.
    saved_kinds.annotated.__annotations__["return"] = float
    assert hits_and_values(saved_kinds.sound())[0] == (0, 8)


@needs_its_bytecode
def test_a_cache_of_format_2_still_hits(saved_kinds):
    shutil.copy(SAVED.with_name("format_2") / "tensor_orch.sqlite3", ".")
    # The one left out names this package, which a key knows by its source.
    nodes = [*saved_kinds.sound()[::2], *saved_kinds.unsound()]
    assert hits_and_values(nodes) == [(1, 8), (1, 7), (1, 5), (1, 3), (1, 4)]
