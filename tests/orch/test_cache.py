"""The store: what it keeps, and what happens when things go wrong."""

import contextlib
import fractions
import math
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.cli import main
from torch_mlu_cross.tensor_orch import CacheError, Dim
from torch_mlu_cross.tensor_orch.physical import codec, store

from ..support import run_code

FILE = Path(".cache", store.FILE_NAME)
STORED = Path(__file__).with_name("format_1")


@orch.define
def square(x):
    return torch.full((100,), float(x)) ** 2


def sql(statement):
    with contextlib.closing(sqlite3.connect(FILE)) as database, database:
        return database.execute(statement).fetchall()


def plain_values():
    """What `format_1` holds, each under the key of its position. Never change these."""
    return [
        [
            None,
            True,
            1,
            -0.0,
            math.inf,
            2**70,
            1j,
            "caf\u00e9\0",
            b"\0",
            {1: (2,), "s": {3}},
            frozenset(),
        ],
        torch.tensor([1 + 2j, 3j]).conj(),
        torch.arange(1000.0)[10:16:2].bfloat16(),
        {"empty": torch.zeros(0, 3), "flag": torch.tensor(True), "t": torch.arange(6).view(2, 3).T},
        (np.arange(4, dtype=">i2").reshape(2, 2), np.float32(0.5)),
    ]


def described(value):
    return repr(
        torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: (x.tolist(), x.dtype, x.shape), value
        )
    )


def test_tensors_and_plain_containers_come_back_without_unpickling(monkeypatch):
    node = orch.define(lambda k: plain_values()[k])(Dim("k", range(5)))
    node.run()
    monkeypatch.setattr(pickle, "loads", None)
    warm = node.run()
    assert warm.hits == 5 and described([warm.sel(k=k) for k in range(5)]) == described(
        plain_values()
    )
    assert len(codec.encode(torch.zeros(10**6)[:4])) < 100


def test_a_cache_of_format_1_opens_whole():
    shutil.copytree(STORED, ".cache")
    with contextlib.closing(store.Store(".cache")) as cache:
        found = [
            codec.decode(data) for _, data, _ in cache.get([bytes([k]) * 16 for k in range(6)])
        ]
    assert described(found) == described([*plain_values(), fractions.Fraction(1, 3)])


def test_a_migration_that_fails_leaves_format_1(monkeypatch):
    shutil.copytree(STORED, ".cache")
    before = sql("SELECT * FROM cells")
    monkeypatch.setattr(store, "_TO_FORMAT_2", (*store._TO_FORMAT_2, "CREATE TABLE cells (x)"))
    with pytest.raises(CacheError, match="already exists"):
        store.Store(".cache")
    assert sql("PRAGMA user_version") == [(1,)] and sql("SELECT * FROM cells") == before


def test_a_read_only_cache_of_format_1_is_read_as_it_is(monkeypatch):
    shutil.copytree(STORED, ".cache")
    monkeypatch.setattr(store.Store, "_is_writable", lambda self: False)
    with contextlib.closing(store.Store(".cache")) as cache:
        assert len(list(cache.get([bytes([k]) * 16 for k in range(6)]))) == 6
    assert sql("PRAGMA user_version") == [(1,)]


def test_looking_for_our_mark_keeps_the_locks_of_this_process():
    square(1).run()
    sql("PRAGMA journal_mode = DELETE")
    rival = f"import sqlite3; sqlite3.connect({str(FILE)!r}, 0).execute('BEGIN IMMEDIATE')"
    with contextlib.closing(sqlite3.connect(FILE)) as database:
        database.execute("BEGIN IMMEDIATE")
        assert store.bears_our_mark(FILE)
        assert (
            b"locked" in subprocess.run([sys.executable, "-c", rival], capture_output=True).stderr
        )


def test_other_values_are_pickled_unless_that_is_off():
    node = orch.define(lambda: fractions.Fraction(1, 3))()
    assert [node.run().hits for _ in range(2)] == [0, 1]
    with pytest.warns(UserWarning, match="allow_pickle is off"):
        assert orch.Runtime(allow_pickle=False).run(node).computed == 1
    with pytest.warns(UserWarning, match="cannot be stored"):
        assert orch.define(lambda: lambda: 5)().run().sel()() == 5


def test_a_value_larger_than_one_part(monkeypatch):
    monkeypatch.setattr(store, "_PART_BYTES", 30)
    square(3).run()
    assert square(3).run().hits == 1 and square(3).run().tensor.tolist() == [9] * 100


def test_changing_a_result_in_place_leaves_the_cache_alone():
    for _ in range(3):
        value = square(2).run().sel()
        assert value.tolist() == [4] * 100
        value += 1


@pytest.mark.parametrize(
    "damage", ["x''", "substr(data, 1, 90)", "zeroblob(length(data))", "NULL", "'text'"]
)
def test_a_damaged_entry_is_a_miss_and_is_mended(damage):
    node = square(Dim("x", range(3)))
    expected = node.run().tensor
    sql(f"UPDATE parts SET data = {damage} WHERE rowid = 1")
    result = node.run()
    assert (
        result.computed == 1 and torch.equal(result.tensor, expected) and node.run().computed == 0
    )


@pytest.mark.parametrize("keep", [100, 5000])
def test_a_damaged_file_is_a_warning_until_it_is_cleared(keep):
    node = square(Dim("x", range(50)))
    node.run()
    FILE.write_bytes(FILE.read_bytes()[:keep] + b"rubbish" * 5000)
    with pytest.warns(UserWarning, match="damaged"):
        assert node.run().computed == 50
    assert main(["cache", "show"]) == 1 and main(["cache", "clear"]) == 0
    assert [node.run().hits for _ in range(2)] == [0, 50]


@pytest.mark.parametrize(
    ("pragma", "message"), [("user_version = 3", "format 3"), ("application_id = 5", "other")]
)
def test_a_file_that_is_not_ours_to_read_is_left_alone(pragma, message):
    square(1).run()
    sql(f"PRAGMA {pragma}")
    with pytest.raises(CacheError, match=message):
        square(1).run()
    assert main(["cache", "clear"]) == 1 and sql("SELECT count(*) FROM cells") == [(1,)]


@pytest.mark.parametrize("content", [b"", b"my notes\n" * 100])
@pytest.mark.parametrize("action", ["show", "clear"])
def test_the_command_leaves_a_file_that_only_has_our_name(content, action):
    FILE.parent.mkdir()
    FILE.write_bytes(content)
    assert main(["cache", action]) == 1 and FILE.read_bytes() == content


def test_a_cache_that_has_lost_a_table_is_damaged_and_can_be_cleared():
    square(1).run()
    sql("DROP TABLE parts")
    with pytest.warns(UserWarning, match="damaged"):
        square(1).run()
    assert main(["cache", "clear"]) == 0 and [square(1).run().hits for _ in range(2)] == [0, 1]


def test_a_file_in_place_of_the_folder_is_named():
    Path(".cache").touch()
    with pytest.raises(CacheError, match=r"\.cache is not a folder$"):
        square(1).run()


def test_a_full_disk_is_a_clear_error_and_keeps_what_was_stored(monkeypatch):
    square(1).run()
    prepare = store.Store._prepare
    with monkeypatch.context() as patch, pytest.raises(CacheError, match="disk is full"):
        patch.setattr(
            store.Store,
            "_prepare",
            lambda s: (prepare(s), s._database.execute("PRAGMA max_page_count = 9")),
        )
        square(Dim("x", range(500))).run()
    assert square(1).run().hits == 1


def test_the_command_shows_prunes_and_clears_only_its_own(capsys):
    square(Dim("x", range(10))).run()
    orch.define(abs)(Dim("x", range(4))).run()
    Path(".cache/notes").write_text("mine")
    sql("UPDATE cells SET used = 1000.0 WHERE function = 'square'")
    square(Dim("x", range(3))).run()
    for arguments, left in [
        (["show"], 14),
        (["prune", "--older-than", "30"], 7),
        (["prune", "--function", "abs"], 3),
        (["prune", "--max-size", "0.001"], 2),
        (["clear", ".cache"], 0),
    ]:
        assert main(["cache", *arguments]) == 0
        assert f"sqlite3: {left} cells" in capsys.readouterr().out
    assert Path(".cache/notes").read_text() == "mine"
    assert (
        main(["cache", "prune"]) == main(["cache", "show", "absent"]) == 1
        and not Path("absent").exists()
    )


SWEEP = """
import os, pathlib, sys, time
from torch_mlu_cross import tensor_orch as orch

@orch.define
def slow(x):
    if x == 5 and os.path.exists("hang"):
        pathlib.Path("hanging").touch()
        time.sleep(100)
    time.sleep(0.002)
    return x * x

result = orch.Runtime(executor=sys.argv[1], workers=1).run(slow(orch.Dim("x", range(300))))
assert result.tensor.tolist() == [x * x for x in range(300)]
print(result.hits)
"""


def start(executor):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", SWEEP, executor], start_new_session=True, **pipes
    )


@pytest.mark.parametrize(
    ("executor", "how"),
    [
        ("serial", signal.SIGKILL),
        pytest.param("threads", signal.SIGINT, marks=pytest.mark.slow),
        ("processes", signal.SIGINT),
    ],
)
def test_a_stopped_run_ends_and_the_next_resumes(executor, how):
    Path("hang").touch()
    process = start(executor)
    while not Path("hanging").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    time.sleep(1)
    os.killpg(process.pid, how)
    process.communicate(timeout=30)
    assert process.returncode != 0
    Path("hang").unlink()
    hits = int(start("serial").communicate()[0])
    assert hits == 5 if executor == "serial" else 1 <= hits < 300


def test_runs_at_once_share_one_cache():
    for process in [start("serial"), start("threads")]:
        _, errors = process.communicate()
        assert (process.returncode, errors) == (0, "")
    assert sql("SELECT count(*) FROM cells") == [(300,)] and sql("PRAGMA integrity_check") == [
        ("ok",)
    ]


def test_importing_it_loads_nothing_heavy():
    run_code("""
        import sys, torch
        before = set(sys.modules)
        from torch_mlu_cross import tensor_orch
        heavy = {"omegaconf", "xxhash", "loky", "distributed", "pandas", "xarray", "cloudpickle", "numba"}
        assert not heavy & (set(sys.modules) - before) and "torch_mlu_cross.factor" not in sys.modules
    """)
