"""The commands in the docs print what the docs show, and the staged example does what it says."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from torch_mlu_cross.cli import main

from ..support import ROOT, run_python


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command as a new process would, which reads the user's files anew."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(line):
        monkeypatch.setattr(sys, "path_importer_cache", {})
        try:
            assert main(shlex.split(line)) == 0, capsys.readouterr().err
        finally:
            for path in Path().glob("*.py"):
                sys.modules.pop(path.stem, None)
        return capsys.readouterr()

    return run


def followed(page, command):
    """Saves the page's files and makes its edits. Yields what each command shows and prints."""
    steps = r"```\w+\n# (\S+\.(?:py|yaml))(?:, continued)?\n(.*?)```|```console\n\$ \S+ (.*?)\n(.*?)```|In `(\S+)`, change `(.*?)` to `(.*?)`"  # noqa: E501
    text = (ROOT / "docs" / page).read_text("utf-8")
    for file, content, line, shown, edited, old, new in re.findall(steps, text, re.DOTALL):
        if file:
            Path(file).parent.mkdir(exist_ok=True, parents=True)
            with open(file, "a") as opened:
                opened.write(content)
        elif edited:
            Path(edited).write_text(Path(edited).read_text().replace(old, new))
        else:
            yield shown, command(line).out


@pytest.mark.parametrize("page", ["first-sweep.md", "sweep-config.md", "sweep-porting.md"])
def test_a_page_shows_what_its_commands_print(page, command):
    shown, printed = zip(*followed(page, command), strict=True)
    assert shown == printed


def test_the_port_gives_hydras_results(command):
    pytest.importorskip("hydra")
    ((_, ours),) = followed("sweep-porting.md", command)
    overrides = ["model=small,large", "optim.lr=1e-2,1e-3", "seed=0,1"]
    theirs = run_python("with_hydra.py", "--multirun", *overrides, cwd=Path.cwd()).stdout
    rows = [re.findall(r"(w\d+-s\d) +(\S+)", text) for text in (ours, theirs)]
    assert rows[0] == rows[1] and len(rows[0]) == 8


def test_after_an_edit_to_a_stage_the_dry_run_names_it_and_the_cells_that_then_run(command):
    for name in ("staged.py", "staged.yaml", "pictures.py"):
        shutil.copy(ROOT / "examples" / name, name)
    line = "run staged:experiment -c staged.yaml --maximize accuracy finetune.schedule.steps=25"
    first = command(line)
    assert "is tried again: ConnectionError" in first.err and "32 computed" in first.out
    assert first.out.count("\n32 ") == 2 and "best accuracy: width=" in first.out
    assert Path("out/staged.png").read_bytes().startswith(b"\x89PNG")

    source = Path("staged.py").read_text()
    Path("staged.py").write_text(source.replace("argmax(1)", "argmax(-1)"))
    report = command(f"{line} --dry-run").out
    assert "finetune, 16 cells: the function finetune changed" in report
    assert "pretrain" not in report and "7 hits, 25 misses" in report
    assert "7 from the cache, 25 computed" in command(line).out
