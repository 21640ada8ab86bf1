"""`torch-mlu-cross run`."""

import csv
import io
import sys
from pathlib import Path

import pytest

from torch_mlu_cross.cli import main

MODULE = """
import dataclasses
from torch_mlu_cross import tensor_orch as orch

@dataclasses.dataclass
class Net:
    width: int = 2
    depth: int = 1

@orch.define
def prepare(scale=1):
    return scale

@orch.define
def fit(data=1, lr=0.5, seed=0, net=Net(depth=3), note=""):
    if lr < 0:
        raise ValueError("lr is negative")
    return {"loss": data * lr * net.width * net.depth + seed, "note": note}

@orch.define(reduce="seed")
def average(losses):
    return losses.mean()

def stages():
    return average(fit(prepare(), seed=orch.Dim("seed", [0, 2]))["loss"])

def doubled(lr):
    return fit(lr=orch.define(lambda x: 2 * x)(lr))

def several():
    runs = fit(seed=orch.Dim("seed", [0, 2]))
    return {"each": runs["loss"], "../mean": average(runs["loss"])}

def alike():
    return {"first": fit(seed=0)["loss"], "second": fit(seed=1)["loss"]}

def own_file():
    with orch.Config({"fit": {"lr": 1, "seed": 1, "note": "${.lr}.pt"}}):
        return fit()

def any_keyword(**settings):
    return fit(**settings)

def halves():
    return [fit()["loss"].where("lr == 1"), fit()["loss"].where("lr == 2")]

def other_nets():
    return [fit(net=orch.Dim("net", [Net(n), Net(n + 1)]))["loss"] for n in (2, 6)]

def undecorated(lr=1):
    return 2 * lr

def broken():
    return {}["key"]
"""
PAIRED = "fit: {lr: {dim: [1, 2, 3]}, seed: {dim: [10, 20, 30], along: lr}}"
AT_IMPORT = """
from trial import *
sweep = fit(prepare(), orch.Dim("rate", [1, 2]), net=Net(width=1))
"""


@pytest.fixture(autouse=True)
def modules(monkeypatch):
    Path("trial.py").write_text(MODULE)
    Path("at_import.py").write_text(AT_IMPORT)
    Path("random.py.d").mkdir()
    Path("random.py.d/random.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "path_importer_cache", {})
    yield
    for name in ("trial", "at_import"):
        sys.modules.pop(name, None)


def saved(path="out.csv"):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


def table(*arguments, yaml=None, status=0):
    if yaml:
        Path("c.yaml").write_text(yaml)
    config = ["--config", "c.yaml"] if yaml else []
    assert main(["run", arguments[0], *config, *arguments[1:], "-o", "out.csv"]) == status
    return saved()


def column(name, *arguments, **options):
    return [row[name] for row in table(*arguments, **options)]


def test_it_prints_a_table_and_a_second_run_hits(capsys):
    command = ["run", "trial:fit", "lr=1e-2,1e-3", "--minimize", "loss", "seed=1"]
    assert main(command) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["lr", "loss", "note"],
        ["0.001", "1.006"],
        ["0.01", "1.06"],
        ["best", "loss:", "lr=0.001"],
        ["0", "from", "the", "cache,", "2", "computed"],
    ]
    assert main(command) == 0 and "2 from the cache, 0 computed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "yaml", "expected"),
    [
        ("trial:fit", None, [3]),
        ("trial.py:fit fit.lr=1,2 seed=range(2)", None, [6, 7, 12, 13]),
        ("trial:fit net.width=1,4", None, [1.5, 6]),
        ("trial:fit seed=1", "fit: {lr: {dim: [1, 2]}}", [7, 13]),
        ("trial:fit lr=3", "fit: {lr: {dim: [1, 2]}}", [18]),
        ("trial:fit seed=0,1", "lr: 1\nnet: {width: 1}", [3, 4]),
        ("trial:fit lr=2", "lr: 1", [12]),
        ("trial:fit lr=1,2 seed=${lr}", None, [7, 14]),
        ("trial:fit lr=1,2,3 --where lr!=2 --maximize loss", None, [18, 6]),
        ("trial:fit lr=1,2,3 fit._where_=lr>2", None, [18]),
        ("trial:doubled lr=1,2", None, [12, 24]),
        ("trial:any_keyword lr=1,2", None, [6, 12]),
        ("trial:own_file seed=0 data=2", None, [12]),
        ("trial:fit lr=3,1", PAIRED, [48, 16]),
        ("trial:fit lr=2", PAIRED, [32]),
        ("at_import:sweep scale=10", None, [10, 20]),
        ("at_import:sweep lr=5,6 net.depth=2", None, [10, 12]),
    ],
)
def test_any_parameter_can_be_set(arguments, yaml, expected):
    assert column("loss", *arguments.split(), yaml=yaml) == expected


def test_a_key_that_may_be_a_parameter_or_a_section_is_refused(capsys):
    Path("trial.py").write_text(MODULE + "@orch.define\ndef net(width): return width")
    Path("c.yaml").write_text("net: {width: 1}")
    assert main(["run", "trial:fit", "--config", "c.yaml"]) == 1
    assert "'net' names both a parameter of fit and a function" in capsys.readouterr().err
    assert column("loss", "trial:fit", yaml="fit: {net: {width: 1}}") == [1.5]


def test_an_override_keeps_a_dimension_that_is_reduced():
    assert column("value", "trial:stages", "scale=1,2") == [4, 7]
    assert column("value", "trial:stages", "seed=4") == [7]
    assert column("value", "trial:stages", "seed=0,1,8") == [6]


def test_overrides_reach_the_references_of_the_programs_own_configuration():
    assert column("note", "trial:own_file", "lr=2,3") == ["2.pt", "3.pt"]


def test_text_stays_text_in_the_csv():
    texts = ["007", "1e3", 'a "b", c', "caf\u00e9\nx", "=1+1"]
    quoted = ",".join('"' + x.replace('"', '\\"').replace("\n", "\\n") + '"' for x in texts[1:])
    rows = table("trial:fit", f"note=007,{quoted}", "lr=0.1")
    assert [row["note"] for row in rows] == [*texts[:-1], "'=1+1"]
    assert rows[0]["loss"] == 0.1 * 2 * 3


def test_a_terminal_that_lacks_a_letter_still_gets_the_table(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["run", "trial:fit", "note=caf\u00e9"]) == 0
    assert rb"caf\xe9" in printed.getvalue()


def test_fields_that_never_vary_are_saved_and_not_printed(capsys):
    rows = table(
        "trial:fit", yaml="fit: {net: {dim: [{width: 1, depth: 5}, {width: 2, depth: 5}]}}"
    )
    assert [row["net.depth"] for row in rows] == [5, 5]
    assert capsys.readouterr().out.split()[:2] == ["net.width", "loss"]


def test_nodes_with_other_cells_do_not_share_a_table():
    assert main(["run", "trial:halves", "lr=1,2", "-o", "out.csv"]) == 0
    assert [saved(f"out.{at}.csv")[0]["value"] for at in (0, 1)] == [6, 12]


def test_nodes_with_the_same_labels_for_other_settings_do_not_share_a_table():
    assert main(["run", "trial:other_nets", "lr=1", "-o", "out.csv"]) == 0
    rows = [row for path in sorted(Path().glob("out*.csv")) for row in saved(path)]
    assert [(row["net.width"], row.get("value")) for row in rows] == [(n, n) for n in (2, 3, 6, 7)]


def test_several_nodes_share_a_table_or_each_have_a_file():
    assert table("trial:alike", "lr=1,2")[1] == {"lr": 2, "first": 12, "second": 13}
    assert main(["run", "trial:several", "-o", "new/out.csv"]) == 0
    assert saved("new/out.%2E%2E%2Fmean.csv") == [{"value": 4}]
    assert len(saved("new/out.each.csv")) == 2


def test_a_failed_cell_is_a_row_under_keep_going(capsys):
    bad, good = table("trial:fit", "lr=-1,1", "--keep-going", status=1)
    assert bad["loss"] != bad["loss"] and bad["error"] == "ValueError: lr is negative"
    assert good["loss"] == 6 and "1 computed, 1 failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trial", "MODULE:NAME"),
        ("absent:fit", "no module 'absent'"),
        ("absent.py:fit", "no file absent.py"),
        ("random.py.d/random.py:fit", "rename the file"),
        ("trial:fitt", "has no 'fitt'; it has ['Net', 'prepare', 'fit'"),
        ("trial:undecorated", "put @orch.define"),
        ("trial:undecorated lr=1,2", "put @orch.define"),
        ("trial:broken", 'trial.py", line'),
        ("trial:doubled", "missing a required argument: 'lr'; give it"),
        ("trial:doubled lrr=1", "did you mean 'lr'"),
        ("trial:fit sead=1", "did you mean 'seed'"),
        ("trial:fit fit.sead=1", "fit has no parameter 'sead'"),
        ("trial:fit prepare.scale=1", "sets nothing"),
        ("trial:stages data=1", "the result of another function"),
        ("trial:fit net.widht=1", "did you mean 'width'"),
        ("trial:stages --where seed<1", "FUNCTION._where_"),
        ("trial:fit lr", "key=value"),
        ("trial:fit --config absent.yaml", "absent.yaml: No such file"),
        ("trial:fit -o trial.py", "saved as CSV"),
        ("trial:fit --minimize los", "no column 'los'"),
        ("trial:fit lr=1,-1", "fit failed at lr=-1:"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(capsys, arguments, message):
    assert main(["run", *arguments.split()]) == 1
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed and "tensor_orch" not in printed


def test_a_dry_run_and_a_look_at_what_is_finished_compute_nothing(capsys):
    table("trial:fit", "lr=1")
    assert main(["run", "trial:fit", "lr=1,2", "--dry-run"]) == 0
    done, waiting = table("trial:fit", "lr=1,2", "--finished")
    assert done["loss"] == 6 and waiting["error"] == "not finished"
    capsys.readouterr()
    table("trial:fit", "lr=1,2")
    assert "1 from the cache, 1 computed" in capsys.readouterr().out
