import re

import pytest

from .support import run_python, shared_file


@pytest.mark.parametrize("mesh", [None, "stanford-bunny.obj"])
def test_mesh_normals(tmp_path, mesh):
    source = [shared_file(mesh)] if mesh else []
    picture = tmp_path / "mesh.png"
    printed = run_python("examples/mesh_normals.py", *source, "--output", picture, "--steps", 25)
    assert "bits: True" in printed.stdout and "finite: True" in printed.stdout
    assert f"({1113 if mesh else 0} unused)" in printed.stdout
    before, after = map(float, re.findall(r"off by ([\d.]+)", printed.stdout))
    assert after < before / 2
    assert picture.read_bytes().startswith(b"\x89PNG")
