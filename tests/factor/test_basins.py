"""With no options, a solve ends in the right minimum."""

import bz2
import math

import numpy as np
import pytest
import torch

from benchmarks.random_problems import KINDS, Bundle, compose, finds_the_basin, jitter
from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.starts import restarts

from ..support import shared_file
from .worlds import F64, World, assert_same_poses

both_dims = pytest.mark.parametrize("dim", [2, 3])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [10, 11, 12])
def test_random_problems(kind, seed):
    assert finds_the_basin(KINDS[kind](seed))


@both_dims
@pytest.mark.parametrize(
    "known_by", ["gps", "fixed positions", "fixed landmarks", "surveyed landmarks"]
)
def test_the_start_finds_any_heading_at_map_coordinates(dim, known_by):
    turns = torch.tensor([[0], [math.pi], [2], [-1.5]], dtype=F64) * torch.eye(2 * dim - 3)[-1]
    world, arm = World(dim, count=9, loops=0, sigma=0.0), [0.5] * dim
    truth = Pose(turns[:, None], torch.tensor([4.5e5, 5.4e6, 100], dtype=F64)[:dim]) + world.truth
    graph = factor.Graph(batch=4)
    x, some = graph.add_poses(9, dim=dim), [0, 3, 5, 8]
    graph.add(factor.between(x[:-1], x[1:], world.measured), sigmas=0.05)
    if known_by == "gps":
        graph.add(factor.gps(x[some], truth[:, some].transform(arm), arm))
    elif known_by == "fixed positions":
        graph.fix(x[some], Pose([0] * (2 * dim - 3), truth.t[:, some]), entries=slice(dim))
    else:
        marks = graph.add_vectors(where := truth[:, some].transform(arm))
        graph.add(factor.landmark_position(x[some], marks, arm))
        graph.fix(marks) if known_by == "fixed landmarks" else graph.add(factor.prior(marks, where))
    assert_same_poses(graph.optimize(max_iterations=0)[x], truth, 1e-5)


def add_ring(graph, dim, sides, felt):
    """It is a figure of eight, which turns by nothing in all, if `felt` is over one."""
    turns = torch.full((sides,), 2 * math.pi / sides, dtype=F64)
    if felt > 1:
        turns = 2 * turns * (torch.arange(sides) < sides // 2).double().mul(2).sub(1)
    axis, ahead = torch.eye(2 * dim - 3, dtype=F64)[-1], torch.eye(dim)[0]
    truth = compose(Pose.identity(dim), Pose(turns[:-1, None] * axis, ahead.double()))
    measured = Pose((turns + (felt - 1) * 2 * math.pi / sides)[:, None] * axis, ahead.double())
    x = graph.add_poses(sides, dim=dim)
    # In space a ring could tilt its way out, so there it is kept level.
    sigmas = [0.05] * dim + [0.02] * (2 * dim - 4) + [0.5]
    graph.add(factor.between(x, x[[*range(1, sides), 0]], measured), sigmas=sigmas)
    return x, truth


@both_dims
@pytest.mark.parametrize(("sides", "felt"), [(12, 0.45), (40, 1.56), (25, 0.2)])
@pytest.mark.parametrize("beside_an_easy_one", [False, True])
def test_a_ring_whose_headings_add_up_to_the_wrong_number_of_turns(
    dim, sides, felt, beside_an_easy_one
):
    graph = factor.Graph()
    x, truth = add_ring(graph, dim, sides, felt)
    easy = add_ring(graph, dim, 8, 0.99) if beside_an_easy_one else (x, truth)
    from_truth = graph.optimize(graph.guess().replace(x, truth).replace(*easy))
    assert graph.optimize().cost <= (1 + 1e-6) * from_truth.cost


def test_no_second_start_is_made_once_time_is_up(monkeypatch):
    graph = factor.Graph()
    add_ring(graph, 2, 12, 0.45)
    monkeypatch.setattr(restarts, "Linkage", None)
    assert graph.optimize(time_limit=0).reason == "time_limit"


@pytest.mark.parametrize(("loss", "off"), [(factor.Tukey(4), 500), (factor.GemanMcClure(3), 5e6)])
def test_one_false_fix_does_not_drag_the_start_away(loss, off):
    world = World(2, count=30, loops=0, sigma=0.01)
    graph, truth = world.graph(), Pose(2.5, [100, 50]) + world.truth
    fixes = truth.t + off * (torch.arange(30) == 7)[:, None]
    graph.add(factor.gps(graph.poses, fixes), sigmas=0.5, loss=loss)
    assert (graph.optimize()[graph.poses].t - truth.t).abs().max() < 0.5


@both_dims
def test_gps_written_by_hand_on_a_drive_due_west(dim):
    graph, ahead = factor.Graph(), torch.eye(dim, dtype=F64)[0]
    x, fixes = graph.add_poses(5, dim=dim), -2 * torch.arange(5)[:, None] * ahead
    graph.add(factor.between(x[:-1], x[1:], Pose(torch.zeros(2 * dim - 3), 2 * ahead)), sigmas=0.05)
    graph.add(factor.custom(lambda pose, at: pose.t - at, x, at=fixes), sigmas=0.5)
    if dim == 3:
        graph.add(factor.custom(lambda pose: pose.rotation_matrix()[2, :2], x))
    assert graph.optimize().cost < 1e-12


def test_an_easy_graph_pays_for_no_second_start(monkeypatch):
    monkeypatch.setattr(restarts, "Linkage", None)
    assert World(3, count=60, loops=60, sigma=0.02).graph().optimize().converged


def test_range_beacons_from_a_poor_guess_are_reached_by_damped_steps():
    """The Plaza2 data set, on which whole Gauss-Newton steps end at 1,464."""
    gtsam = pytest.importorskip("gtsam")
    moves, ranges = (np.loadtxt(gtsam.findExampleDataFile(f"Plaza2_{n}.txt")) for n in ("DR", "TD"))
    steps, graph = Pose(moves[:, 2], moves[:, 1:2] * [1, 0]), factor.Graph()
    path = compose(Pose(1.120504, [-34.2086, 45.3008]), steps)
    x, beacons = (
        graph.add_poses(path),
        graph.add_vectors(np.random.default_rng(42).normal(0, 100, (4, 2))),
    )
    graph.add(factor.prior(x[0], path[0]), sigmas=[1, 1, math.pi])
    graph.add(factor.between(x[:-1], x[1:], steps), sigmas=[0.05, 0.01, 0.1])
    when = (np.searchsorted(moves[:, 0], ranges[:, 0]) + 1).clip(max=len(moves))
    which = np.unique(ranges[:, 2], return_inverse=True)[1]
    graph.add(factor.range_only(x[when], beacons[which], ranges[:, 3]))
    result = graph.optimize(initialize=False, max_iterations=60)
    assert result.converged and result.cost == pytest.approx(567.966, abs=0.01)


@pytest.mark.parametrize("seed", [30, 60])
def test_points_that_get_stuck_behind_a_camera_are_brought_back(seed):
    bundle = Bundle.draw(seed)
    bundle.guess = (
        bundle.guess[0],
        bundle.points + jitter(np.random.default_rng(seed), 3, 80, 0, 1.2).t,
    )
    graph, best = bundle.graph(False), bundle.graph(True).optimize().cost
    assert graph.optimize(initialize=False).cost > 2 * best
    assert graph.optimize().cost == pytest.approx(best, rel=1e-3)


def test_a_curved_valley_is_followed_by_the_second_order_correction():
    graph = factor.Graph()
    x = graph.add_poses(compose(Pose(1.5, [0, 0]), Pose(torch.zeros(50), torch.eye(2)[[0] * 50])))
    graph.add(factor.between(x[:-1], x[1:], Pose(0.0, [1, 0])), sigmas=1e-3)
    graph.add(factor.prior(x[0], Pose.identity(2)), sigmas=[1e-3, 1e-3, 1])
    result = graph.optimize(initialize=False, max_iterations=20)
    assert result.converged and result[x[-1]].t.tolist() == pytest.approx([50, 0], abs=1e-4)


@both_dims
@pytest.mark.parametrize("sensor", ["range", "bearing"])
def test_landmarks_with_only_ranges_or_bearings_need_no_guess(dim, sensor):
    world, marks = World(dim, count=8, loops=0, sigma=0.0), 5 * torch.randn(3, dim, dtype=F64)
    graph, (seer, seen) = world.graph(sigmas=1.0), np.divmod(np.arange(24), 3)
    v, local = graph.add_vectors(3, dim=dim), world.truth[seer].inverse().transform(marks[seen])
    bearing = local if dim == 3 else local[:, 1].atan2(local[:, 0])
    graph.add(
        factor.range_only(v[seen], graph.poses[seer], local.norm(dim=1))
        if sensor == "range"
        else factor.bearing_only(graph.poses[seer], v[seen], bearing)
    )
    torch.testing.assert_close(graph.optimize(max_iterations=0)[v], marks)


def test_ranges_from_a_straight_line_put_a_beacon_to_one_side():
    graph, along = factor.Graph(), torch.arange(5, dtype=F64)
    x, beacon = graph.add_poses(5, dim=2), graph.add_vectors([0.0, 0.0])
    graph.add(factor.between(x[:-1], x[1:], Pose(0.0, [1, 0])))
    graph.add(factor.range_only(x, beacon, (along - 1).hypot(torch.tensor(3.0))))
    assert graph.optimize()[beacon].abs().tolist() == pytest.approx([1, 3])
    for side in (1, -1):
        start = graph.guess().replace(beacon, [1.3, 2.5 * side])
        assert graph.optimize(start, initialize=True)[beacon].tolist() == pytest.approx(
            [1, 3 * side]
        )


@both_dims
def test_chi_squared_is_about_one_with_the_stated_noise_and_is_noted_far_above(dim):
    world = World(dim, count=100, loops=400, sigma=0.02)
    honest, understated = (world.graph(sigmas=sigma).optimize() for sigma in (0.02, 0.004))
    assert honest.reduced_chi_squared == pytest.approx(2 * honest.cost / (400 * (3 * dim - 3)))
    assert 0.85 < honest.reduced_chi_squared < 1.15 and len(honest.notes) == 1
    assert f"{25 * honest.reduced_chi_squared:.3g} times what the noise" in understated.notes[1]
    assert math.isnan(World(dim, loops=0).graph().optimize().reduced_chi_squared)


@pytest.mark.parametrize(
    ("name", "cost"), [("M3500c.g2o", 1277.3662), ("problem-49-7776-pre.txt.bz2", 13344.2439)]
)
def test_public_problems_with_a_worse_minimum_nearby(name, cost, tmp_path):
    data = shared_file(name).read_bytes()
    (tmp_path / "in").write_bytes(bz2.decompress(data) if name.endswith("bz2") else data)
    result = factor.read(tmp_path / "in").optimize()
    assert result.converged and result.cost == pytest.approx(cost, rel=1e-5)
