"""What an answer must not depend on: units, the world's frame, order, scale, and other parts."""

import dataclasses

import numpy as np
import pytest
import torch

from benchmarks.random_problems import Bundle, Drive
from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

from .worlds import F64, World, random_poses

drives = pytest.mark.parametrize(("seed", "gps"), [(2, True), (5, True), (4, False), (9, False)])


def positions(drive, change=lambda graph: None):
    graph = drive.graph(from_truth=False)
    x = graph.poses
    change(graph)
    result = graph.optimize()
    assert result.converged
    return result[x].t


def assert_same(actual, expected):
    """To a thousandth of the odometry's noise of one step, give or take."""
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@drives
def test_units_frame_order_and_the_scale_of_the_noise(seed, gps):
    drive, rng = Drive.draw(seed, gps), np.random.default_rng(seed)
    expected, dim = positions(drive), drive.truth.dim

    def in_units(unit, scale):
        other = dataclasses.replace(
            drive,
            measured=Pose(drive.measured.phi, unit * drive.measured.t),
            sigmas=[scale * s * (unit if k < dim else 1) for k, s in enumerate(drive.sigmas)],
            fixes=unit * drive.fixes,
            fix_sigma=scale * unit * drive.fix_sigma,
            seen=unit * drive.seen,
        )
        other.BEARING_SIGMA = scale * drive.BEARING_SIGMA
        other.RANGE_SIGMA = scale * unit * drive.RANGE_SIGMA
        return positions(other) / unit

    for unit, scale in [(1e3, 1), (1e-3, 1), (1, 1e5), (1, 1e-5)]:
        assert_same(in_units(unit, scale), expected)

    frame = random_poses(dim, turn=3, reach=1e6)
    moved = dataclasses.replace(drive, fixes=frame.transform(drive.fixes))
    found = positions(moved, lambda graph: None if gps else graph.fix(graph.poses[0], frame))
    assert_same(found, frame.transform(expected))

    edges, views = rng.permutation(len(drive.measured)), rng.permutation(len(drive.seen))
    shuffled = dataclasses.replace(
        drive,
        edges=drive.edges[:, edges],
        measured=drive.measured[edges],
        views=drive.views[:, views],
        seen=drive.seen[views],
    )
    assert_same(positions(shuffled), expected)


def contradiction(graph):
    v = graph.add_vectors([0.0])
    graph.add(factor.prior([v, v], [[0], [1e3]]), sigmas=1e-9)


def slow_descent(graph):
    v = graph.add_vectors([40.0])
    graph.add(factor.custom(lambda x: torch.cat([x.atan(), 1e-3 * x]), v), sigmas=1e-6)


@pytest.mark.parametrize("other", [contradiction, slow_descent])
def test_an_unrelated_part(other):
    for drive in (Drive.draw(2, True), Drive.draw(9, False)):
        assert_same(positions(drive, other), positions(drive))
    bundle = Bundle.draw(0)
    alone, joined = bundle.graph(False), bundle.graph(False)
    other(joined)
    assert_same(joined.optimize()[joined.landmarks], alone.optimize()[alone.landmarks])


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("targets", [[1.0, 1.0], [1.0, 3.0]], ids=["tight", "contradictory"])
@pytest.mark.parametrize("sigma", [1e-6, 1e-12])
def test_tight_priors_on_one_variable_do_not_hide_its_neighbour(dtype, targets, sigma):
    graph = factor.Graph(dtype=dtype)
    a, b = graph.add_vectors([1.5]), graph.add_vectors([30.0])
    graph.add(factor.prior([a, a], [[x] for x in targets]), sigmas=sigma)
    graph.add(factor.custom(lambda a, b: b**3 - a, a, b))
    result = graph.optimize()
    assert result.converged and result[b].item() ** 3 == pytest.approx(np.mean(targets), rel=1e-5)


@pytest.mark.parametrize("dim", [2, 3])
def test_a_tight_prior_does_not_end_a_float32_solve_early(dim):
    world = World(dim, count=100, loops=40)
    graph, exact = world.graph(dtype=torch.float32), world.graph()
    first, expected = random_poses(dim).to(torch.float32), exact.optimize()
    graph.add(factor.prior(graph.poses[0], first), sigmas=1e-8)
    result = graph.optimize()
    assert result.converged and result[graph.poses].t.dtype == torch.float32
    assert (result[graph.poses].t - first.transform(expected[exact.poses].t)).abs().max() < 1e-3


def test_a_stiff_wall_that_lets_go_does_not_pass_for_convergence():
    graph = factor.Graph()
    v = graph.add_vectors([1 + 1e-6])
    graph.add(factor.prior([v, v], [[-1e3], [1e3]]))
    graph.add(factor.custom(lambda x: 1e6 * (x - 1).relu(), v))
    assert graph.optimize()[v].item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("huge", [1e5, 1e8])
def test_huge_rows_do_not_hide_a_small_one_of_the_same_factor(huge):
    graph = factor.Graph()
    a, b = graph.add_vectors([0.0]), graph.add_vectors([3.0])
    graph.add(factor.custom(lambda a, b: torch.cat([a - huge, a + huge, b**3 - 1]), a, b))
    assert graph.optimize()[b].item() == pytest.approx(1)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_an_answer_with_exact_zeros_converges_like_any_other(dtype):
    graph = factor.Graph(dtype=dtype)
    v, x = graph.add_vectors(3, dim=1), graph.add_poses(20, dim=2)
    graph.add(factor.prior(v, [[0], [0.7], [1.4]]), sigmas=0.3)
    graph.add(factor.between(v[:-1], v[1:], [0.7]), sigmas=0.05)
    graph.add(factor.between(x[:-1], x[1:], Pose(0.0, [1.3, 0])), sigmas=0.05)
    graph.add(factor.gps(x, np.arange(20)[:, None] * [-1.3, 0]))
    result = graph.optimize()
    assert result.converged and result.iterations < 10
