"""Digits: of data against its noise, and of covariances and gradients. And batches that are ragged."""

import math

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose

from .worlds import F64, World, assert_same_poses, random_poses

F32 = torch.float32
FIXES = [[450000.123, 5400000.456], [450001.123, 5400000.756]]


def two_poses(dtype=None):
    graph = factor.Graph(dtype=dtype)
    x = graph.add_poses(2, dim=2)
    graph.add(factor.between(x[0], x[1], Pose(0.0, torch.tensor([1.0, 0.3]))), sigmas=0.01)
    return graph, x


MAP_DATA = {
    "a list": lambda g, x: g.add(factor.gps(x, FIXES), sigmas=0.02),
    "an update": lambda g, x: g.add(factor.gps(x, torch.zeros(2, 2)), sigmas=0.02).update(
        position=torch.tensor(FIXES, dtype=F64)
    ),
    "custom data": lambda g, x: g.add(
        factor.custom(lambda p, at: p.t - at, x, at=FIXES), sigmas=0.02
    ),
    "fixed points": lambda g, x: (
        g.fix(v := g.add_vectors(FIXES)),
        g.add(factor.landmark_position(x, v, torch.zeros(2)), sigmas=0.02),
    ),
}


@pytest.mark.parametrize("how", MAP_DATA)
def test_a_float32_tensor_does_not_round_map_coordinates(how):
    graph, x = two_poses()
    MAP_DATA[how](graph, x)
    result = graph.optimize()
    np.testing.assert_allclose(result[x].t, FIXES, atol=1e-5, rtol=0)
    assert float(graph.cost(result)) < 1e-6 and graph.optimize(result).initial_cost < 1e-6


def test_float64_data_of_a_custom_factor_keeps_its_digits_though_the_state_is_small():
    graph, start = factor.Graph(), np.array(FIXES[0])
    v = graph.add_vectors(torch.zeros(2))
    graph.add(factor.custom(lambda v, a, b: v - (b - a), v, a=start, b=start + 0.2), sigmas=0.02)
    assert graph.cost().item() == pytest.approx(100) and graph.cost().dtype == F32
    assert graph.optimize()[v].tolist() == pytest.approx([0.2, 0.2])
    graph.add(factor.custom(torch.nn.Linear(2, 2), v))
    assert "float32 has rounded some of the data" in graph.optimize().notes[0]


@pytest.mark.parametrize("east", [1e2, 1e4, 1e5, 3e5])
def test_a_result_is_rounded_to_float32_only_within_a_twentieth_of_a_sigma(east):
    graph, x = two_poses()
    fixes = np.array([[0.123, 0.456], [1.123, 0.756]]) + east
    graph.add(factor.gps(x, fixes), sigmas=0.02)
    np.testing.assert_allclose(graph.optimize()[x].t, fixes, atol=0.02 / 20, rtol=0)


def test_a_guess_keeps_map_coordinates_too():
    graph, _ = two_poses()
    v = graph.add_vectors(FIXES)
    assert graph.guess()[v].tolist() == FIXES == Pose(torch.zeros(2), FIXES).t.tolist()
    graph, x = two_poses()
    assert graph.guess().replace(x, Pose(0.0, FIXES))[x].t.tolist() == FIXES


@pytest.mark.parametrize("custom", [False, True])
def test_a_float32_graph_that_loses_nothing_stays_float32(custom):
    graph, x = two_poses()
    graph.add(factor.gps(x, [[0.1, 0.2], [1.1, 0.5]]), sigmas=0.02)
    if custom:
        layer = torch.nn.Linear(2, 2)
        graph.add(factor.custom(lambda pose: layer(pose.t), x), sigmas=100)
    result = graph.optimize()
    found = result[x].t, result.covariance(x), graph.cost(result), graph.guess()[x].t
    assert {one.dtype for one in found} == {F32} and not result.notes


@pytest.mark.parametrize("why", ["chosen", "network"])
def test_where_float32_has_to_stay_a_note_says_what_it_costs(why):
    graph, x = two_poses(F32 if why == "chosen" else None)
    MAP_DATA["a list"](graph, x)
    if why == "network":
        layer = torch.nn.Linear(1, 1)
        graph.add(factor.custom(lambda pose: layer(pose.phi), x))
    assert "float32 may be too coarse for the noise of between" in str(graph.optimize().notes)


def test_custom_factors_are_solved_again_in_float64_where_float32_merges_points():
    graph, centre = factor.Graph(), np.array([5e6, 5e6])
    beacons, tag = graph.add_vectors(centre + 0.1 * np.eye(2)), graph.add_vectors(centre + 0.01)
    graph.fix(beacons)
    graph.add(
        factor.custom(
            lambda a, b, d: (a - b).square().sum() - d, tag, beacons, d=torch.full((2,), 0.01)
        ),
        sigmas=1e-4,
    )
    np.testing.assert_allclose(graph.optimize()[tag], centre, atol=1e-6, rtol=0)


def test_a_badly_conditioned_custom_graph_gets_float64s_derivatives_in_float32():
    odometry, found = random_poses(2, 60, turn=0.2).to(F32), []
    for dtype in (F32, F64):
        t = odometry.t.to(dtype, copy=True).requires_grad_()
        graph, x, _ = chain(Pose(odometry.phi.to(dtype), t), 10, loops=True)
        graph.add(factor.custom(lambda a, b: (b - a).phi, x[0], x[1]))
        result = graph.optimize()
        result[x[-1]].t.sum().backward()
        found.append((result.covariance(x[-1]).float(), t.grad.float()))
    torch.testing.assert_close(found[0], found[1], rtol=1e-4, atol=1e-5)


def chain(steps, prior_sigma, loops=False):
    graph = factor.Graph()
    x = graph.add_poses(len(steps) + 1, dim=2)
    graph.add(factor.between(x[:-1], x[1:], steps), sigmas=0.01)
    if loops:
        error = Pose(0.01, [0.01, -0.01]).to(steps.t)
        graph.add(
            factor.between(x[:-2], x[2:], (steps[:-1] + steps[1:]).detach() + error), sigmas=0.01
        )
    anchor = graph.add(factor.prior(x[0], Pose.identity(2).to(steps.t)), sigmas=prior_sigma)
    return graph, x, anchor


@pytest.mark.parametrize(
    ("steps", "prior_sigma", "dtype"), [(20_000, 0.1, F64), (300, 1e3, F64), (2000, 1.0, F32)]
)
def test_the_covariances_along_a_chain_are_the_closed_form(steps, prior_sigma, dtype):
    graph, x, _ = chain(Pose(0.0, torch.tensor([1, 0], dtype=dtype).repeat(steps, 1)), prior_sigma)
    result, m = graph.optimize(), np.arange(steps + 1.0)
    along = prior_sigma**2 + 1e-4 * m
    across = along + (prior_sigma * m) ** 2 + 1e-4 * (m - 1) * m * (2 * m - 1) / 6
    found = result.covariance(x).diagonal(0, 1, 2)
    np.testing.assert_allclose(found, np.stack([along, across, along], 1), rtol=2e-4)
    assert result.joint_covariance(x[0], x[-1])[4, 4].item() == pytest.approx(across[-1], rel=2e-4)


@pytest.mark.parametrize("prior_sigma", [1, 30, 100, 300])
def test_a_covariance_has_four_digits_where_cholesky_has_sound_pivots_and_fewer(prior_sigma):
    """A heading is the sum of the turns before it, wherever the chain goes."""
    odometry = random_poses(2, 100, turn=0.05, reach=0.05) + Pose(0.0, [1, 0])
    graph, x, _ = chain(odometry, prior_sigma)
    found = graph.optimize().covariance(x)[:, 2, 2]
    np.testing.assert_allclose(found, prior_sigma**2 + 1e-4 * np.arange(101), rtol=1e-4)


def test_a_small_variance_beside_huge_ones_is_not_cancelled_away():
    graph, x, anchor = chain(random_poses(2, 30, turn=0.3), 1.0)
    graph.remove(anchor)
    for at in (0, 15, 30):
        anchor = graph.add(factor.prior(x[at], Pose.identity(2)), sigmas=[0.01, 0.01, 1e6])
        found = graph.optimize().covariance(x)[at].diagonal()
        assert found.tolist() == pytest.approx([1e-4, 1e-4, 1e12], rel=1e-6)
        graph.remove(anchor)


def test_a_covariance_that_has_no_digits_is_refused_with_the_cure():
    graph, x, _ = chain(random_poses(2, 30, turn=0.3), 1e11, loops=True)
    with pytest.raises(GraphError, match="fix a variable"):
        graph.optimize().covariance(x[-1])


@pytest.mark.parametrize(
    ("steps", "prior_sigma", "loops", "dtype", "due"),
    [
        (100, 1e4, False, F64, True),
        (3000, 100, False, F64, True),
        (200, 1, True, F64, True),
        (200, 0.1, True, F32, True),
        (100, 1e2, True, F64, False),
        (100, 1e4, True, F64, False),
        (100, 1e6, True, F64, False),
    ],
)
def test_a_gradient_along_a_loosely_held_chain_is_right_or_refused(
    steps, prior_sigma, loops, dtype, due
):
    """How loose the prior is cannot matter, so a tight one gives the reference."""
    odometry, found = random_poses(2, steps, turn=0.05, reach=0.05) + Pose(0.0, [1, 0]), []
    for sigma, own in [(1e-3, F64), (prior_sigma, dtype)]:
        t = odometry.t.to(own, copy=True).requires_grad_()
        graph, x, _ = chain(Pose(odometry.phi.to(own), t), sigma, loops)
        try:
            found += torch.autograd.grad(graph.optimize()[x[-1]].t[1], t)
        except GraphError as error:
            assert not due and "fix a variable" in str(error)
            return
    assert (found[1] - found[0]).abs().max() < 1e-3 * found[0].abs().max()


def test_the_gradient_by_a_very_tight_measurement():
    z = torch.tensor([[1.0], [2.0]], dtype=F64, requires_grad=True)
    graph = factor.Graph()
    v = graph.add_vectors(3, dim=1)
    graph.add(factor.between(v[:-1], v[1:], z), sigmas=1e-9)
    graph.add(factor.prior(v, [[0.3], [1.0], [3.5]]))
    graph.optimize()[v[2]].backward()
    assert z.grad.flatten().tolist() == pytest.approx([1 / 3, 2 / 3], rel=1e-5)


def test_a_forced_cholesky_that_has_lost_its_digits_does_not_claim_to_converge():
    graph = factor.Graph()
    v = graph.add_vectors(3, dim=1)
    graph.add(factor.between(v[:-1], v[1:], [[1.0], [2.0]]), sigmas=1e-11)
    graph.add(factor.prior(v, [[0.3], [1.0], [3.5]]))
    forced, chosen = graph.optimize(elimination="cholesky"), graph.optimize()
    assert forced.reason == "failed" and "too badly conditioned for Cholesky" in forced.message
    assert chosen.converged and chosen[v[0]].item() == pytest.approx((0.3 + 0 + 0.5) / 3, rel=1e-4)


def locate(points, pixels, information=None, custom=False):
    graph = factor.Graph(batch=len(points))
    camera, known = graph.add_poses(1, dim=3), graph.add_vectors(points)
    graph.fix(known)
    views = factor.reprojection(camera, known, [500, 0, 0], pixels)
    if custom:
        project = lambda local, pixel: custom * local[:2] / local[2] - pixel  # noqa: E731
        views = factor.custom(
            lambda c, p, pixel: project(c.inverse().transform(p), pixel),
            camera,
            known,
            pixel=pixels,
        )
    graph.add(views, information=information)
    return graph.optimize(), camera


def in_view(*shape):
    points = torch.randn(*shape, 3, dtype=F64) + torch.tensor([0, 0, 6])
    return points, 500 * points[..., :2] / points[..., 2:] + torch.randn(*shape, 2)


def test_a_prior_of_zero_weight_anchors_nothing():
    graph = World(2).graph()
    graph.add(factor.gps(graph.poses, [math.nan] * 2), information=torch.zeros(2, 2))
    assert "held pose 0" in graph.optimize().notes[0]


def test_an_undetermined_graph_fails_alone_and_is_named():
    points, pixels = in_view(4, 10)
    points[2] = points[2, 0].clone()
    result, camera = locate(points, pixels.requires_grad_())
    assert result.converged.tolist() == [True, True, False, True] and "too weakly" not in str(
        result
    )
    assert "do not determine pose 0" in result.message[2]
    assert result.covariance(camera).isnan().flatten(1).all(1).tolist() == [
        False,
        False,
        True,
        False,
    ]
    assert torch.autograd.grad(result[camera].t[0].sum(), pixels)[0].isfinite().all()


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("padding", [0.0, math.nan])
def test_factors_of_zero_weight_pad_a_batch(custom, padding):
    (points, pixels), counts = in_view(3, 9), [9, 5, 7]
    real = torch.arange(9) < torch.tensor(counts)[:, None]
    focal = custom and torch.tensor(500.0, dtype=F64, requires_grad=True)
    pixels = pixels.masked_fill(~real[..., None], padding).requires_grad_()
    # A point at the camera's centre has the image 0 / 0.
    result, camera = locate(
        points * real[..., None], pixels, real[..., None, None] * torch.eye(2), focal
    )
    leaves = [pixels, focal][: 1 + custom]
    for k, count in enumerate(counts):
        alone, own = locate(points[k : k + 1, :count], pixels[k : k + 1, :count], custom=focal)
        assert_same_poses(result[camera][k], alone[own][0], 1e-7)
        assert float(result.reduced_chi_squared[k]) == pytest.approx(
            float(alone.reduced_chi_squared)
        )
        padded = torch.autograd.grad(result[camera].t[k].sum(), leaves, retain_graph=True)
        torch.testing.assert_close(
            padded, torch.autograd.grad(alone[own].t.sum(), leaves), atol=1e-6, rtol=0
        )


@pytest.mark.parametrize(
    "noise",
    [{"sigmas": bad} for bad in (0, -1, math.nan, math.inf, [[1], [0]])]
    + [{"covariance": [[0]]}, {"information": [[[1]], [[-1]]]}],
    ids=str,
)
def test_bad_noise_is_refused_where_it_is_given(noise):
    graph = factor.Graph()
    v = graph.add_vectors(2, dim=1)
    handle = graph.add(factor.prior(v, [1]))
    for give in (lambda: graph.add(factor.prior(v, [2]), **noise), lambda: handle.update(**noise)):
        with pytest.raises(GraphError, match=f"prior on vector .: {next(iter(noise))} must be"):
            give()
    assert graph.optimize()[v].tolist() == [[1], [1]]


def test_an_imu_interval_of_one_sample_names_what_it_lacks():
    graph, noise = factor.Graph(), {"accelerometer_sigma": 1e-2, "gyroscope_sigma": 1e-3}
    x, v, bias = graph.add_poses(2, dim=3), graph.add_vectors(2, dim=3), graph.add_vectors([0] * 6)

    def add(**more):
        motion = factor.preintegrate([[0, 0, 9.81]], [[0, 0, 0]], 0.01, **noise, **more)
        graph.add(factor.imu(x[0], v[0], x[1], v[1], bias, motion))

    with pytest.raises(GraphError, match="needs an integration_sigma"):
        add()
    add(integration_sigma=1e-4)
    assert graph.cost() < 1e-12


def test_feasible_covers_hard_constraints():
    graph = factor.Graph(batch=2)
    q = graph.add_vectors([0.0])
    graph.constrain(factor.prior([q, q], [[[1], [1]], [[1], [2]]]))
    assert graph.optimize().feasible.tolist() == [True, False]
