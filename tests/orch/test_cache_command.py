"""`cache show` and `cache merge`."""

import contextlib
import re
import shutil
import sqlite3
import time
from pathlib import Path

import pytest

from torch_mlu_cross import tensor_orch as orch
from torch_mlu_cross.cli import main
from torch_mlu_cross.tensor_orch import Dim
from torch_mlu_cross.tensor_orch.physical import store, upkeep


@orch.define
def padding(n, kind="a"):
    time.sleep(0.05 * (n == 10))
    return bytes(1000 * n)


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(Path(folder, store.FILE_NAME))) as database, database:
        return database.execute(statement).fetchall()


def listed(capsys, *arguments):
    """Each cell's coordinates, time and size."""
    assert main(["cache", "show", ".cache", *arguments]) == 0
    lines = capsys.readouterr().out.splitlines()
    return [re.split(r"\s\s+", line.strip())[:3] for line in lines if line.startswith("    ")]


def test_show_lists_cells_with_coordinates_times_and_sizes(capsys):
    padding(Dim("n", [100, 9, 10]), Dim("kind", ["a"])).run()
    rows = listed(capsys)
    assert [row[0] for row in rows] == [f"n={n}, kind='a'" for n in (9, 10, 100)]
    assert [row[2] for row in rows] == ["9.02kB", "10.0kB", "100kB"]
    assert float(rows[1][1].removesuffix(" s")) >= 0.05
    first, rest = listed(capsys, "--sort", "size", "--limit", "1")
    assert first[0] == "n=100, kind='a'" and rest == ["and 2 more; --limit 3 shows all"]


def test_show_orders_numbers_by_value_and_takes_one_function(capsys):
    rates = [-10, -2.5, 0, 1e-05, 0.001, 0.25, 0.5, 3, 1e20]
    padding(1).run()
    orch.define(abs)(Dim("lr", rates[::-1])).run()
    assert [float(row[0][3:]) for row in listed(capsys, "--function", "abs")] == rates
    assert main(["cache", "show", "--function", "absent"]) == 1
    assert "it has padding, abs" in capsys.readouterr().err


def test_merge_joins_the_caches_of_separate_jobs(capsys, monkeypatch):
    monkeypatch.setattr(upkeep, "_BATCH_BYTES", 2500)
    monkeypatch.setattr(store, "_PART_BYTES", 700)
    node = padding(Dim("n", range(6)))
    orch.Runtime("one").run(node.sel(n=[0, 1, 2, 3]))
    orch.Runtime("two").run(node.sel(n=[3, 4, 5]))
    assert (
        main(["cache", "merge", "all", "one", "two"]) == main(["cache", "merge", "all", "all"]) == 0
    )
    assert "two: 2 cells copied, 1 there already\n" in capsys.readouterr().out
    for table in ("cells", "notes"):
        ours, one, two = (set(sql(x, f"SELECT * FROM {table}")) for x in ("all", "one", "two"))
        assert one <= ours <= one | two
    result = orch.Runtime("all").run(node)
    assert result.hits == 6 and [len(result.sel(n=n)) for n in range(6)] == [*range(0, 6000, 1000)]


def test_merge_leaves_out_damaged_cells_and_mends_its_own(capsys):
    node = padding(Dim("n", range(3)))
    for folder, size in (("into", "< 1000"), ("from", "> 2000")):
        orch.Runtime(folder).run(node)
        sql(folder, f"UPDATE parts SET data = x'' WHERE length(data) {size}")
    assert main(["cache", "merge", "into", "from"]) == 0
    assert "1 cells copied, 1 there already, 1 damaged" in capsys.readouterr().out
    assert orch.Runtime("into").run(node).hits == 3


def test_of_two_versions_of_a_cell_the_later_is_kept():
    for folder in ("old", "new"):
        with contextlib.closing(store.Store(folder)) as cache:
            cache.put(store.Entry(b"k" * 16, "f", folder.encode(), record=folder.encode()))
            cache.flush()
    for into, order in (("a", ["old", "new"]), ("b", ["new", "old"])):
        assert main(["cache", "merge", into, *order]) == 0
        assert sql(into, "SELECT data FROM parts") == [(b"new",)]


def test_a_cache_of_format_1_is_shown_and_merged_and_stays_as_it_is(capsys):
    shutil.copytree(Path(__file__).with_name("format_1"), ".cache")
    assert [row[:2] for row in listed(capsys)] == [["-", "-"]] * 6
    assert main(["cache", "merge", "new", ".cache"]) == 0
    assert "6 cells copied" in capsys.readouterr().out
    assert sql(".cache", "PRAGMA user_version") == [(1,)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("merge new .cache absent", "no cache in absent"),
        ("merge new", "merge needs"),
        ("clear .cache new", "one folder"),
        ("clear .cache --function padding", "goes with"),
        ("clear .cache --limit 1", "go with show"),
        ("show .cache --max-size 1", "go with prune"),
    ],
)
def test_a_mistaken_command_changes_nothing(arguments, message, capsys):
    padding(1).run()
    assert main(["cache", *arguments.split()]) == 1 and message in capsys.readouterr().err
    assert not Path("new").exists() and padding(1).run().hits == 1
