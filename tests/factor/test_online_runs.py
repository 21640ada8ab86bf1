"""Saving and resuming a smoother, and `solve --online`."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.cli import main
from torch_mlu_cross.factor import FileFormatError, GraphError, Pose, Smoother
from torch_mlu_cross.factor.online.replay import replay

from ..support import shared_file
from .online import advance, begun, close
from .test_files import ISAM, SPACE, TRIANGLE
from .test_online import Circle, pointing, soft

FORMAT_1 = Path(__file__).parent / "released" / "smoother-1.npz"


@pytest.mark.parametrize("lag", [None, 6])
def test_a_resumed_run_goes_on_as_if_it_had_not_stopped(tmp_path, lag):
    graph, smoother, poses = begun(anchored=False, lag=lag, tolerance=1e-6)
    landmark = graph.add_vectors(1, dim=2, name="landmark", ids=7)[0]
    graph.add(factor.landmark_position(poses[0], landmark, [1.0, 2.0]), information=np.eye(2) + 1)
    smoother.keep(landmark)
    for _ in range(15):
        smoother.update()
        advance(graph, poses)
    smoother.save(tmp_path / "run")
    Smoother.load(tmp_path / "run").save(tmp_path / "run")
    resumed = Smoother.load(tmp_path / "run")
    same = [None] * (16 - len(resumed.graph.poses)) + list(resumed.graph.poses)
    for _ in range(10):
        first, second = smoother.update(), resumed.update()
        assert graph.poses.ids == resumed.graph.poses.ids
        close(second[resumed.graph.poses], first[graph.poses], 2e-4)
        close(
            second.covariance(resumed.graph.landmarks.with_ids(7)), first.covariance(landmark), 1e-4
        )
        advance(graph, poses)
        advance(resumed.graph, same)


def menagerie():
    """A graph with many kinds of variable, factor and loss."""
    graph, up = factor.Graph(), Pose([0, 0.1, 0], [0, 0, 1.0])
    x, v = graph.add_poses(Pose.stack([up, up + up])), graph.add_vectors(2, dim=3, name="velocity")
    bias, point = graph.add_vectors(2, dim=6, name="bias"), graph.add_vectors([0.0, 1.0, 9.0])
    samples = np.full((4, 3), 0.1)
    measured = factor.preintegrate(samples, samples, 0.1, accelerometer_sigma=1, gyroscope_sigma=1)
    graph.add(factor.imu(x[0], v[0], x[1], v[1], bias[0], measured))
    graph.add(factor.bias_walk(bias[0], bias[1], 2.0, accelerometer_sigma=1, gyroscope_sigma=2))
    graph.add(factor.between(x[0], x[1], up), sigmas=[1, 2, 3, 4, 5, 6], loss=factor.Cauchy(2))
    row = graph.add(factor.gps(x[[0, 1, 1]], np.eye(3)), covariance=np.eye(3) + 0.5, loss=soft)
    graph.remove(row, at=1)
    graph.add(factor.reprojection(x, point, [500, 0, 0], [3, 4]), sigmas=50)
    graph.add(factor.reprojection(x[0], point, [5, 5, 0, 0], [3, 4], model="PINHOLE", sensor=up))
    graph.add(factor.landmark_position(x[0], point, [1, 1, 8]))
    graph.add(factor.bearing_range(x[0], point, [0, 0, 1], 8))
    graph.add(factor.bearing_only(x[1], point, [0, 0, 1]))
    graph.add(factor.range_only(x[1], point, 5))
    graph.add(factor.linear_dynamics(v[0], point, v[1], np.eye(3), np.eye(3)))
    for manifold in (factor.SO2, factor.SO3, factor.Sim3, factor.S2):
        own = graph.add_variables(manifold, 1, name=str(manifold))
        graph.add(factor.prior(own, graph.guess()[own]))
    direction, scale = graph.add_variables(Circle(), 1)[0], graph.add_vectors([1.0], name="scale")
    graph.add(factor.custom(pointing, direction, scale, target=[1, 2]))
    graph.fix(x[0], entries=slice(3))
    graph.fix(scale)
    graph.marginalize(bias[0], at=graph.guess())
    return graph


@pytest.mark.parametrize("saved", ["now", "in format 1"])
def test_all_kinds_of_things_are_saved(tmp_path, saved):
    graph, path = menagerie(), FORMAT_1
    if saved == "now":
        Smoother(graph).save(path := tmp_path / "run")
    with pytest.raises(
        GraphError, match="uses 'Circle', 'soft', 'pointing', which you have to give"
    ):
        Smoother.load(path)
    loaded = Smoother.load(path, [pointing, Circle(), soft]).graph
    assert repr(loaded) == repr(graph) and list(map(repr, loaded.factors)) == list(
        map(repr, graph.factors)
    )
    assert loaded.cost().item() == pytest.approx(graph.cost().item(), rel=1e-12)
    wrong = {"Circle": Circle(), "soft": soft, "pointing": lambda direction, scale, target: scale}
    with pytest.raises(GraphError, match="gives 1 numbers, and gave 2"):
        Smoother.load(path, wrong)


def test_a_run_with_an_arm_and_a_grid_is_resumed_with_those_alone(tmp_path):
    def scene():
        occupied = np.zeros((20, 20), bool)
        occupied[13:15, 11:13] = True
        arm = factor.Arm([[0, 0, 1]] * 3, [[1, 0, 0]] * 3, radius=0.2)
        return arm, factor.DistanceGrid.from_occupancy(occupied, [-4, -4], 0.4)

    graph, (arm, grid) = factor.Graph(), scene()
    x = graph.add_vectors([[0, 0.1, 0.1, 0, 0, 0], [0.2, 3.2, 2.2, 0, 0, 0]])
    graph.add(factor.reach(x[1], arm, [1, 2]))
    graph.add(factor.collision(x[0], x[1], grid, arm, margin=0.5))
    graph.add(factor.self_collision(x[0], x[1], arm, margin=0.5))
    Smoother(graph).save(tmp_path / "run")
    with pytest.raises(GraphError, match="uses 'Arm', 'DistanceGrid', which you have to give"):
        Smoother.load(tmp_path / "run")
    loaded = Smoother.load(tmp_path / "run", scene()).graph
    for theirs, ours in zip(loaded.factors, graph.factors, strict=True):
        before = graph.cost()
        close(loaded.cost(), before)
        loaded.remove(theirs)
        graph.remove(ours)
        assert graph.cost() < before


def test_entries_that_are_fixed_stay_so(tmp_path):
    graph = factor.Graph()
    x = graph.add_vectors([1.0, 2.0])
    graph.add(factor.prior(x, [5, 6]))
    graph.fix(x, entries=[1])
    Smoother(graph).save(tmp_path / "run")
    resumed = Smoother.load(tmp_path / "run")
    close(resumed.update()[resumed.graph.variables("vector")], [[5, 2]])


def test_what_is_saved_is_what_was_taken_in_and_keeps_its_dtype(tmp_path):
    graph, buffer = factor.Graph(), torch.ones(1)
    smoother, x = Smoother(graph), graph.add_vectors(1, dim=1)
    graph.add(factor.prior(x, buffer))
    smoother.update()
    buffer += 1
    smoother.save(tmp_path / "run")
    resumed = Smoother.load(tmp_path / "run")
    value = resumed.update()[resumed.graph.variables("vector")]
    assert value.item() == 1 and value.dtype == torch.float32


def test_files_that_are_not_runs_are_refused(tmp_path):
    path, smoother = tmp_path / "run", begun()[1]
    smoother.save(path)
    whole, arrays = path.read_bytes(), dict(np.load(path))
    for damaged in (b"", whole[:-40], pickle.dumps([1]), whole[:150] + b"x" + whole[151:]):
        path.write_bytes(damaged)
        with pytest.raises(FileFormatError, match="no saved smoother, or is damaged"):
            Smoother.load(path)
    header = json.loads(arrays["header"].tobytes())
    for change, message in [
        ({"format": 2}, "later release"),
        ({"spaces": [["built-in", "os.getcwd"]]}, "damaged"),
    ]:
        with path.open("wb") as file:
            np.savez(
                file,
                **arrays
                | {"header": np.frombuffer(json.dumps(header | change).encode(), np.uint8)},
            )
        with pytest.raises(FileFormatError, match=message):
            Smoother.load(path)
    with pytest.raises(TypeError, match="save and load"):
        pickle.dumps(smoother)


def test_a_save_that_fails_leaves_the_last(tmp_path, monkeypatch):
    graph, smoother, poses = begun()
    smoother.save(tmp_path / "run")
    advance(graph, poses)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        smoother.save(tmp_path / "run")
    assert len(Smoother.load(tmp_path / "run").graph.poses) == 1 and os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("text", [TRIANGLE, SPACE, ISAM], ids=["2-D", "3-D", "landmarks"])
def test_solve_online_ends_at_the_optimum(tmp_path, monkeypatch, capsys, text):
    monkeypatch.chdir(tmp_path)
    Path("in").write_text(text)
    best = factor.read("in").optimize().cost
    assert main(["solve", "in", "--online", "--json", "-o", "out"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["cost"] == pytest.approx(best, rel=1e-3, abs=1e-8)
    assert factor.read("out").cost().item() == pytest.approx(report["cost"], abs=1e-9)
    assert 0 < report["latency_ms"]["median"] <= report["latency_ms"]["worst"]


def test_solve_online_shows_progress_and_refuses_the_options_of_a_batch(tmp_path, capsys):
    (path := tmp_path / "in").write_text(TRIANGLE)
    replay(factor.read(path), False, (lines := []).append)
    assert lines[0].startswith("pose 1 of 3")
    assert main(["solve", str(path), "--online", "--plot", str(tmp_path / "png")]) == 0
    assert "99th percentile" in capsys.readouterr().out
    assert main(["solve", str(path), "--online", "--robust"]) == 1
    assert "--robust is for a solve of the whole graph" in capsys.readouterr().err


def test_solve_online_refuses_a_bundle_adjustment(tmp_path, capsys):
    # Two cameras that see one point, in the BAL format.
    views, cameras = "0 0 1 2\n1 0 3 4\n", "0 0 0 0 0 0 500 0 0\n0 0 0 1 0 0 500 0 0\n"
    (path := tmp_path / "in").write_text(f"2 1 2\n{views}{cameras}0 0 -5\n")
    assert main(["solve", str(path), "--online", "-o", str(tmp_path / "out")]) == 1
    assert "solve it without --online" in capsys.readouterr().err and os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize(
    ("name", "within"),
    [
        ("MIT.g2o", 1e-3),
        *(
            pytest.param(name, within, marks=pytest.mark.slow)
            for name, within in [
                ("victoria_park.txt", 1e-2),
                ("manhattan.g2o", 1e-3),
                ("intel.g2o", 1e-3),
            ]
        ),
    ],
)
def test_public_graphs_replayed(name, within):
    graph = factor.read(shared_file(name))
    assert replay(graph, False, None).cost == pytest.approx(graph.optimize().cost, rel=within)


@pytest.mark.slow
def test_the_kitti_logs_run_online_as_in_isam2():
    pytest.importorskip("gtsam")
    from .kitti import Drive

    drive = Drive()
    (_, ours), (_, theirs) = drive.ours_online(), drive.isam2_online()
    assert np.sqrt(np.square(ours - theirs).sum(1).mean()) < 0.05
