"""Public data sets, where they are at hand."""

import json
import random

import pytest

from torch_mlu_cross import factor
from torch_mlu_cross.cli import main

from ..support import SHARED, run_python, shared_file

POSE_GRAPHS = "tinyGrid3D smallGrid3D MIT intel manhattan kitti_05 city10000 sphere2500"
POSE_GRAPHS = [f"{name}.g2o" for name in [*POSE_GRAPHS.split(), "parking-garage", "torus3D"]]
POSE_GRAPHS.append("w100.graph")


def best_known(name):
    rows = map(str.split, shared_file("optima.tsv").read_text().splitlines())
    return next(float(row[-1]) for row in rows if row[0] == name)


@pytest.mark.parametrize("name", POSE_GRAPHS)
def test_the_written_file_has_the_best_known_cost(name, tmp_path):
    assert main(["solve", str(shared_file(name)), "-o", str(tmp_path / "out.g2o")]) == 0
    for files in ([shared_file(name), tmp_path / "out.g2o"], [tmp_path / "out.g2o"]):
        judged = float(run_python(SHARED / "tools" / "refcost.py", *files).stdout)
        assert judged == pytest.approx(best_known(name), rel=1e-6)


@pytest.mark.parametrize(
    ("name", "cost"), [("victoria_park.txt", 3092.060126), ("example.graph", 279.5234344)]
)
def test_graphs_with_landmarks(name, cost):
    graph = factor.read(shared_file(name))
    result, robust = graph.optimize(), graph.optimize(robust=True)
    assert result.converged and result.cost == pytest.approx(cost, rel=1e-6)
    assert robust.converged and len(robust.rejected) < 0.02 * graph.factors[1].shape[0]
    assert (robust[graph.poses].t - result[graph.poses].t).norm(dim=1).mean() < 1


@pytest.mark.parametrize("name", ["sphere2500.txt", "pose3example-offdiagonal.txt"])
def test_other_files_solve(name, tmp_path):
    graph = factor.read(shared_file(name))
    result = graph.optimize()
    factor.write(tmp_path / "out", graph, result)
    judged = run_python(SHARED / "tools" / "refcost.py", shared_file(name), tmp_path / "out").stdout
    assert result.converged and float(judged) == pytest.approx(result.cost, abs=1e-6)


def test_cubicle():
    with pytest.raises(factor.FileFormatError, match=r"cubicle\.g2o:5753: .*5,021 of"):
        factor.read(shared_file("cubicle.g2o"))
    assert factor.read(shared_file("cubicle.g2o"), repair=True).optimize().converged


def test_on_torus_from_its_guess_the_cost_only_falls():
    result = factor.read(shared_file("torus3D.g2o")).optimize(initialize=False, max_iterations=4)
    assert result.history == sorted(result.history, reverse=True)
    assert result.cost < result.initial_cost and result.reason == "max_iterations"


@pytest.mark.parametrize("name", ["intel.g2o", "sphere2500.g2o"])
def test_false_loop_closures(name, tmp_path, capsys):
    rng = random.Random(0)
    edges = [line.split() for line in shared_file(name).read_text().splitlines() if "EDGE" in line]
    loops = [edge for edge in edges if abs(int(edge[1]) - int(edge[2])) != 1]
    false = [rng.sample(range(1700), 2) for _ in loops[::10]]
    edges += [[loops[0][0], *map(str, pair), *rng.choice(loops)[3:]] for pair in false]
    (tmp_path / "in").write_text("\n".join(map(" ".join, edges)))
    assert main(["solve", str(tmp_path / "in"), "--robust", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rejected"] == false
    assert report["cost"] == pytest.approx(best_known(name), rel=1e-6)


@pytest.mark.parametrize("name", POSE_GRAPHS)
def test_qr_reaches_the_same_cost(name):
    result = factor.read(shared_file(name)).optimize(elimination="qr")
    assert result.converged and result.cost == pytest.approx(best_known(name), rel=1e-6)
