"""The robust mode on generated graphs, whose false factors are known."""

import math

import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.cli import main
from torch_mlu_cross.factor import Pose, Rotation, Similarity

from ..support import shared_file
from .worlds import F64, World, random_poses

SIGMA = 0.01


class Loops:
    """A world's edges, and after them false ones between poses far apart."""

    def __init__(self, dim=2, count=100, loops=200, false=20, sigma=SIGMA):
        self.world = world = World(dim, count=count, loops=loops, sigma=sigma)
        first = torch.randint(count, (false,))
        second = (first + torch.randint(5, count - 5, (false,))) % count
        self.first, self.second = torch.cat([world.first, first]), torch.cat([world.second, second])
        self.measured = Pose.stack([*world.measured, *random_poses(dim, false, turn=2, reach=3)])
        self.false = list(range(len(world.first), len(self.first)))
        self.odometry = torch.arange(len(self.first)) < count - 1

    def add_to(self, graph, scale=1.0, order=slice(None), trust=True):
        x = graph.add_poses(self.world.count, dim=self.world.dim)
        edges = factor.between(x[self.first[order]], x[self.second[order]], self.measured[order])
        graph.add(edges, sigmas=scale * self.world.sigma, trusted=self.odometry[order] & trust)
        return x

    def solve(self, dtype=None, **options):
        graph = factor.Graph(dtype=dtype)
        self.add_to(graph, **options)
        return graph.optimize(robust=True)


def positions(result):
    return [one.position for one in result.rejected]


def doubts(result):
    return " ".join(note for note in result.notes if "cannot tell" in note)


def learnt(result):
    """The figures of the note on the noise."""
    notes = [note.split(", ")[1].split() for note in result.notes if "noise seen" in note]
    return [float(word) for words in notes for word in words if word[0].isdigit()]


@pytest.mark.parametrize(("dim", "trust"), [(2, True), (3, True), (2, False)])
def test_a_common_scale_of_the_noise_changes_nothing_and_is_reported(dim, trust):
    loops = Loops(dim, count=60, loops=240)
    for scale in (0.05, 1, 30):
        result = loops.solve(scale=scale, trust=trust)
        assert positions(result) == loops.false and not doubts(result)
        assert learnt(result) == ([] if scale == 1 else [pytest.approx(1 / scale, rel=0.15)])


@pytest.mark.parametrize("scale", [0.05, 30])
def test_a_clean_graph_keeps_its_loops_even_if_its_errors_have_a_long_tail(scale):
    loops = Loops(false=0)
    spread = SIGMA * (0.6 * torch.randn(len(loops.first), 1, dtype=F64)).exp()
    loops.measured = loops.measured + random_poses(2, len(spread), turn=spread, reach=spread)
    result = loops.solve(scale=scale)
    assert not result.rejected and not doubts(result)


def test_gaussian_noise_gets_a_tight_threshold():
    loops = Loops(count=40, loops=300, false=0)
    off = torch.zeros(len(loops.first), 2, dtype=F64)
    off[50, 0] = 12 * SIGMA
    loops.measured = loops.measured + Pose(0.0, off)
    assert positions(loops.solve(scale=30)) == [50]


def test_measurements_with_no_noise_at_all():
    loops = Loops(sigma=0.0)
    loops.world.sigma = SIGMA
    for dtype in (torch.float32, F64):
        assert positions(loops.solve(dtype)) == loops.false


def test_a_small_graph_goes_by_the_stated_noise():
    loops = Loops(count=20, loops=12, false=1)
    assert positions(loops.solve()) == loops.false
    assert len(loops.solve(scale=0.05).rejected) > 6 and not loops.solve(scale=300).rejected


@pytest.mark.parametrize("true", [0, 12])
def test_the_noise_is_not_learnt_from_false_loops(true):
    loops = Loops(count=40, loops=true, false=80)
    result = loops.solve()
    assert positions(result) == loops.false and not learnt(result)
    assert any("too few of the between factors agree" in note for note in result.notes)


@pytest.mark.parametrize("dim", [2, 3])
def test_nine_loops_in_ten_are_false(dim):
    loops = Loops(dim, loops=120, false=1080)
    assert positions(loops.solve(scale=10)) == loops.false


def test_a_false_loop_that_fits_by_chance_among_a_thousand_is_rejected():
    torch.manual_seed(2)
    loops = Loops(loops=120, false=1000, sigma=0.05)
    assert positions(loops.solve()) == loops.false


def test_parking_garage_whose_sigmas_are_a_hundred_times_too_large():
    file = factor.read(shared_file("parking-garage.g2o"))
    clean, x = file.optimize(), file.poses
    first = torch.randint(len(x), (500,))
    second = (first + torch.randint(5, len(x) - 5, (500,))) % len(x)
    file.add(factor.between(x[first], x[second], random_poses(3, 500, turn=0.1, reach=3)))
    result = file.optimize(robust=True)
    assert positions(result) == list(range(500)) and result.cost == pytest.approx(clean.cost)


def test_the_order_of_the_factors_does_not_matter():
    loops = Loops(false=200)
    order = torch.randperm(len(loops.first))
    assert sorted(order[positions(loops.solve(order=order))].tolist()) == loops.false


def test_each_part_learns_its_own_noise():
    graph, both = factor.Graph(), [Loops(), Loops()]
    for loops, scale in zip(both, (0.05, 30), strict=True):
        loops.add_to(graph, scale)
    result = graph.optimize(robust=True)
    assert positions(result) == both[0].false + both[1].false
    assert learnt(result) == pytest.approx([1 / 30, 20], rel=0.15)


def test_each_graph_of_a_batch_learns_its_own_noise():
    loops, graph = Loops(), factor.Graph(batch=2)
    x = graph.add_poses(100, dim=2)
    sound = loops.world.truth[loops.second] - loops.world.truth[loops.first]
    sound = sound + random_poses(2, len(sound), turn=SIGMA / 100, reach=SIGMA / 100)
    edges = factor.between(x[loops.first], x[loops.second], Pose.stack([sound, loops.measured]))
    graph.add(edges, sigmas=SIGMA / 10, trusted=loops.odometry)
    result = graph.optimize(robust=True)
    assert [(one.graph, one.position) for one in result.rejected] == [(1, k) for k in loops.false]
    assert learnt(result) == pytest.approx([0.1, 10], rel=0.15)


def test_padding_says_nothing_of_the_noise():
    loops, graph = Loops(), factor.Graph()
    x = loops.add_to(graph, scale=0.05)
    padding = factor.between(x[[0] * 3000], x[[50] * 3000], Pose.identity(2))
    graph.add(padding, information=torch.zeros(3, 3, dtype=F64))
    assert positions(graph.optimize(robust=True)) == loops.false


def test_a_run_of_true_loops_wins_against_a_false_one_that_came_first():
    loops = Loops(count=200, loops=0, false=0)
    graph, truth = factor.Graph(), loops.world.truth
    x, k = loops.add_to(graph), torch.arange(198)
    # Short loops teach the noise, and leave the two ends loose against each other.
    short = (truth[k + 2] - truth[k]) + random_poses(2, 198, turn=SIGMA, reach=SIGMA)
    graph.add(factor.between(x[k], x[k + 2], short), sigmas=SIGMA)
    drifted = graph.optimize()[x]
    false = graph.add(factor.between(x[3], x[196], drifted[196] - drifted[3]), sigmas=SIGMA)
    k = torch.arange(8)
    graph.add(factor.between(x[k], x[199 - k], truth[199 - k] - truth[k]), sigmas=SIGMA)
    assert [one.factors for one in graph.optimize(robust=True).rejected] == [false]


def test_float32():
    loops = Loops(3)
    assert positions(loops.solve(torch.float32, scale=30)) == loops.false


def normal(count, size):
    return torch.randn(count, size, dtype=F64)


@pytest.mark.parametrize(
    ("manifold", "draw"),
    [
        (factor.SO2, lambda n, s: Rotation(s * normal(n, 1))),
        (factor.SO3, lambda n, s: Rotation(s * normal(n, 3))),
        (
            factor.Sim3,
            lambda n, s: Similarity(s * normal(n, 3), s * normal(n, 3), (s * normal(n, 1)).exp()),
        ),
    ],
    ids=["SO2", "SO3", "Sim3"],
)
@pytest.mark.parametrize("scale", [0.05, 30])
def test_other_manifolds(manifold, draw, scale):
    loops, graph, sigma = Loops(count=50), factor.Graph(), 1e-3
    truth, x = draw(50, 0.7), graph.add_variables(manifold, 50)
    size = torch.full((len(loops.first), 1), sigma, dtype=F64)
    size[loops.false] = 1.0
    measured = (truth[loops.second] - truth[loops.first]) + draw(len(size), size)
    edges = factor.between(x[loops.first], x[loops.second], measured)
    graph.add(edges, sigmas=scale * sigma, trusted=loops.odometry)
    assert positions(graph.optimize(robust=True)) == loops.false


def wrong_sightings(false, scale=1, drift=SIGMA):
    """Three rounds of a ring of landmarks. Returns the result, and the places in the slice `false`."""

    def ring(radius, angle):
        return radius * torch.stack([angle.cos(), angle.sin()], 1)

    angles = torch.linspace(0, 6 * math.pi, 90, dtype=F64)
    truth, points = (
        Pose(angles, ring(10, angles)),
        ring(12, torch.arange(12, dtype=F64) * math.pi / 6),
    )
    seer, seen = (torch.cdist(truth.t, points) < 8).nonzero().T
    local = truth[seer].inverse().transform(points[seen]) + SIGMA * normal(len(seer), 2)
    false = list(range(len(seer)))[false]
    seen[false] = (seen[false] + torch.randint(1, 12, (len(false),))) % 12
    steps = (truth[1:] - truth[:-1]) + random_poses(2, 89, turn=drift, reach=drift)
    graph = factor.Graph()
    x, landmarks = graph.add_poses(90, dim=2), graph.add_vectors(12, dim=2)
    graph.add(factor.between(x[:-1], x[1:], steps), sigmas=scale * drift, trusted=True)
    graph.add(factor.landmark_position(x[seer], landmarks[seen], local), sigmas=scale * SIGMA)
    return graph.optimize(robust=True), false


@pytest.mark.parametrize("scale", [0.05, 1, 30])
def test_sightings_of_the_wrong_landmark(scale):
    result, false = wrong_sightings(slice(5, None, 10), scale)
    assert positions(result) == false and not doubts(result)


def test_a_search_that_began_with_far_too_high_a_threshold_is_repeated():
    torch.manual_seed(1)
    result, false = wrong_sightings(slice(1, None, 5), drift=0.05)
    assert positions(result) == false


@pytest.mark.parametrize("wild", [0, 60, 140])
@pytest.mark.parametrize("scale", [0.05, 30])
def test_a_line_through_wild_points(wild, scale):
    t, graph = 5 * torch.rand(200, dtype=F64), factor.Graph()
    y = 2 * t - 1 + SIGMA * torch.randn(200, dtype=F64)
    side = torch.where(torch.arange(wild) % 3 > 0, 1, -1)
    y[:wild] += side * (0.5 + 5 * torch.rand(wild, dtype=F64))
    line = graph.add_vectors([[0.0, 0.0]])[[0] * 200]
    fit = factor.custom(lambda p, t, y: p[0] * t + p[1] - y, line, t=t, y=y)
    graph.add(fit, sigmas=scale * SIGMA)
    assert positions(graph.optimize(robust=True)) == list(range(wild))


@pytest.mark.parametrize("scale", [0.05, 30])
def test_gps_fixes_that_jump(scale):
    world = World(2, count=150, loops=0, sigma=SIGMA)
    graph = world.graph(sigmas=scale * SIGMA, trusted=True)
    fixes, false = world.truth.t + SIGMA * normal(150, 2), list(range(1, 150, 3))
    fixes[false] += 0.3 + torch.rand(50, 2, dtype=F64)
    graph.add(factor.gps(graph.poses, fixes), sigmas=scale * SIGMA)
    assert positions(graph.optimize(robust=True)) == false


def corridors(sides, sigma=0.02):
    """A long drive and back, with a run of loops for each (count, shift) between its two ends."""
    truth = Pose(0.0, torch.tensor([[min(k, 199 - k), k // 100] for k in range(200)], dtype=F64))
    graph = factor.Graph()
    x = graph.add_poses(200, dim=2)
    graph.add(factor.between(x[:-1], x[1:], truth[1:] - truth[:-1]), sigmas=sigma, trusted=True)
    for count, shift in sides:
        k = torch.arange(count)
        seen = (Pose(0.0, [0.0, shift]) + truth[199 - k]) - truth[k]
        graph.add(factor.between(x[k], x[199 - k], seen), sigmas=sigma)
    return graph


@pytest.mark.parametrize("count", [1, 4, 10])
def test_two_explanations_with_equal_support_are_both_named(count):
    result = corridors([(count, 0.0), (count, 3.0)]).optimize(robust=True)
    assert len(result.rejected) >= count
    assert doubts(result).count("between on") == 2 * count
    assert "between on pose 0 and pose 199" in doubts(result)


def test_the_better_supported_explanation_wins_with_no_doubt():
    graph = corridors([(3, 0.0), (10, 3.0)])
    result = graph.optimize(robust=True)
    assert [one.factors for one in result.rejected] == [graph.factors[1]] * 3 and not doubts(result)


def test_a_loop_that_anything_would_fit_is_doubtful_and_the_command_says_so(tmp_path, capsys):
    factor.write(tmp_path / "in.g2o", corridors([(1, 0.0)], sigma=1.0))
    assert main(["solve", str(tmp_path / "in.g2o"), "--robust"]) == 0
    assert "which were kept: between on pose 0 and pose 199" in capsys.readouterr().out


def test_a_verdict_near_the_threshold_is_doubtful():
    for sigmas, doubtful in ((6, True), (20, False)):
        graph = factor.Graph()
        x = graph.add_vectors([[0.0]])
        graph.add(factor.prior(x[[0] * 10], [[0.0]] * 9 + [[sigmas]]))
        result = graph.optimize(robust=True)
        assert positions(result) == [9] and bool(doubts(result)) == doubtful
