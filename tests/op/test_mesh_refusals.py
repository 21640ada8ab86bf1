"""What `examples/mesh_normals.py` refuses before it starts to work."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "mesh_normals.py")


def refusal(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
    with pytest.raises(SystemExit) as caught:
        runpy.run_path(EXAMPLE, run_name="__main__")
    return str(caught.value)


@pytest.mark.parametrize("name", ["picture", "picture.xyz"])
def test_an_output_that_is_no_picture(monkeypatch, capsys, tmp_path, name):
    refusal(monkeypatch, "--output", tmp_path / name)
    assert "needs a picture's suffix" in capsys.readouterr().err


def test_a_mesh_that_is_one_point(monkeypatch, tmp_path):
    mesh = tmp_path / "point.obj"
    mesh.write_text("v 0 0 0\n" * 4 + "f 1 2 3\nf 2 4 3\n")
    assert "every edge has zero length" in refusal(monkeypatch, mesh)
