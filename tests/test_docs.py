"""The Python in the README and the docs runs as printed."""

import re

import pytest

from .support import ROOT


@pytest.mark.parametrize(
    "page",
    [
        p
        for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        if "```python" in p.read_text("utf-8")
    ],
    ids=lambda page: page.name,
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    if "from gtsam import" in text:
        pytest.importorskip("gtsam")
    if "import pycolmap" in text:
        pytest.importorskip("pycolmap")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__docs__"}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
