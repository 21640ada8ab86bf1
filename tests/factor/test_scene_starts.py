"""Cameras and points with no guess."""

import pytest
import torch
from scipy.spatial.transform import Rotation

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

from .scenes import Scene, intrinsics_of, pixels_of
from .test_cameras import ASIDE, division
from .worlds import F64, assert_same_poses, random_poses


def sightings(graphs, count, seed=0, distance=6.0, flat=None):
    """Poses of any rotation, and (graphs, count, 3) points in their frames. Some lie on planes."""
    torch.manual_seed(seed)
    turns = torch.from_numpy(Rotation.random(graphs, random_state=seed).as_rotvec())
    truth = Pose(turns[:, None], 10 * torch.randn(graphs, 1, 3, dtype=F64))
    local = 4 * torch.rand(graphs, count, 3, dtype=F64) - 2
    local[slice(0, None, 2) if flat is None else flat, :, 2] = 0
    tilts = Pose(1.4 * torch.rand(graphs, 1, 3, dtype=F64) - 0.7, [0, 0, distance])
    return truth, tilts.transform(local)


def located(points, pixels, intrinsics, guess=None, loss=None, model=None, **options):
    graph = factor.Graph(batch=len(points))
    camera = graph.add_poses(1, dim=3) if guess is None else graph.add_poses(guess)
    known = graph.add_vectors(points)
    graph.fix(known)
    graph.add(factor.reprojection(camera, known, intrinsics, pixels, model=model), loss=loss)
    result = graph.optimize(**options)
    return result, result[camera]


def angles(a, b):
    return (a - b).phi.norm(dim=-1)


@pytest.mark.parametrize(("count", "distance"), [(20, 6), (4, 6), (8, 40)])
def test_a_thousand_cameras_are_located_with_no_guess(count, distance):
    truth, local = sightings(1000, count, distance=distance)
    lens = intrinsics_of("PINHOLE")
    exact, points = pixels_of("PINHOLE", local, lens), truth.transform(local)
    result, found = located(points, exact, lens, model="PINHOLE")
    assert result.converged.all() and angles(found, truth).max() < 1e-6

    noisy = exact + torch.randn_like(exact)
    result, _ = located(points, noisy, lens, model="PINHOLE")
    best, _ = located(points, noisy, lens, truth, model="PINHOLE", initialize=False)
    assert (result.cost <= best.cost * (1 + 1e-6)).all()


@pytest.mark.parametrize("model", ["OPENCV_FISHEYE", "STEREO", division])
def test_any_camera_model_is_located(model):
    truth, local = sightings(20, 10, distance=1.0 if model == "OPENCV_FISHEYE" else 6.0)
    lens = torch.tensor([500, -0.1], dtype=F64) if callable(model) else intrinsics_of(model)
    if model == "OPENCV_FISHEYE":
        lens[4:] = lens[4:].abs() / 10
        assert (local[..., 2] < 0).any()
    pixels = pixels_of(model, local, lens)
    _, found = located(truth.transform(local), pixels, lens, model=model, max_iterations=0)
    assert angles(found, truth).max() < 1e-3


def test_a_wrong_guess_and_far_coordinates_do_not_matter():
    truth, local = sightings(50, 10)
    truth = Pose(truth.phi, truth.t + torch.tensor([4e5, 5e6, 100]))
    pixels, guess = 500 * local[..., :2] / local[..., 2:], random_poses(3, 50, 1)
    result, found = located(truth.transform(local), pixels, [500, 0, 0], guess)
    assert result.converged.all() and angles(found, truth).max() < 1e-6


@pytest.mark.parametrize("options", [{"loss": factor.Cauchy(2.0)}, {"robust": True}], ids=str)
def test_false_matches_do_not_mislead_the_start(options):
    truth, local = sightings(20, 40)
    pixels = 500 * local[..., :2] / local[..., 2:] + 0.5 * torch.randn(20, 40, 2)
    pixels[:, :16] = 300 * torch.randn(20, 16, 2)
    _, found = located(truth.transform(local), pixels, [500, 0, 0], **options)
    assert angles(found, truth).max() < 0.05


def test_padding_in_a_batch_is_ignored():
    truth, local = sightings(8, 12)
    pixels, live = (
        500 * local[..., :2] / local[..., 2:],
        torch.arange(12) < torch.arange(5, 13)[:, None],
    )
    pixels[~live] = torch.nan
    graph = factor.Graph(batch=8)
    camera, known = graph.add_poses(1, dim=3), graph.add_vectors(truth.transform(local))
    graph.fix(known)
    information = live[..., None, None] * torch.eye(2)
    graph.add(factor.reprojection(camera, known, [500, 0, 0], pixels), information=information)
    assert angles(graph.optimize(max_iterations=0)[camera], truth).max() < 1e-4


def test_a_rig_is_located_from_all_its_cameras_together():
    truth, local = sightings(10, 6)
    graph = factor.Graph(batch=10)
    body = graph.add_poses(1, dim=3)
    for own, sensor in zip(
        local.chunk(3, 1), [ASIDE, ASIDE.inverse(), Pose([0, 3, 0], [0, 1, 0])], strict=True
    ):
        known = graph.add_vectors((truth + sensor).transform(own))
        graph.fix(known)
        pixels = 500 * own[..., :2] / own[..., 2:]
        graph.add(factor.reprojection(body, known, [500, 0, 0], pixels, sensor=sensor))
    assert_same_poses(graph.optimize(max_iterations=0)[body], truth, 1e-3)


def blank_graph(scene, known_cameras, known_points=(), fix=True, loss=None):
    """All else has no guess."""
    graph = factor.Graph()
    cameras, points = torch.zeros(len(scene.cameras), 6, dtype=F64), torch.zeros_like(scene.points)
    known_cameras, known_points = list(known_cameras), list(known_points)
    cameras[known_cameras] = scene.cameras.vector()[known_cameras]
    points[known_points] = scene.points[known_points]
    x = graph.add_poses(Pose(cameras[:, 3:], cameras[:, :3]))
    p = graph.add_vectors(points, name="landmark")
    for variables in [*(x[k] for k in known_cameras), *(p[k] for k in known_points)] * fix:
        graph.fix(variables)
    views = x[scene.seer], p[scene.seen], scene.intrinsics[scene.seer], scene.pixels
    graph.add(factor.reprojection(*views), loss=loss)
    return graph


@pytest.mark.parametrize("fix", [True, False])
@pytest.mark.parametrize(
    ("cameras", "points"), [(range(6), ()), ((), range(80)), ((0, 2), ()), ((), range(12))]
)
def test_what_has_no_guess_is_placed_from_what_has(cameras, points, fix):
    scene = Scene(noise=0.0)
    graph = blank_graph(scene, cameras, points, fix)
    result = graph.optimize(max_iterations=0)
    assert_same_poses(result[graph.poses], scene.cameras, 1e-3)
    torch.testing.assert_close(result[graph.landmarks], scene.points, atol=1e-3, rtol=0)


def test_a_false_ray_does_not_mislead_a_point():
    scene = Scene(views=5)
    scene.pixels[::5] += 150
    graph = blank_graph(scene, range(6), loss=factor.Cauchy(2.0))
    start = graph.optimize(max_iterations=0)[graph.landmarks]
    assert (start - scene.points).norm(dim=1).quantile(0.95) < 0.05


def drive(count=40, model="PINHOLE"):
    """A camera that passes a wall of points, and sees each for a few frames."""
    along = torch.arange(count, dtype=F64)[:, None] * torch.tensor([0.5, 0, 0])
    cameras = Pose([0, 0, 0], along) + random_poses(3, count, turn=0.05, reach=0.05)
    cameras = cameras - cameras[0]
    points = along.repeat(10, 1) + torch.randn(10 * count, 3) + torch.tensor([0, 0, 7])
    seer, seen = ((points[:, 0] - along[:, :1]).abs() < 2).nonzero().T
    local = cameras[seer].inverse().transform(points[seen])
    pixels = pixels_of(model, local, intrinsics_of(model))
    return (
        cameras,
        points,
        seer,
        seen.unique(return_inverse=True),
        pixels + 0.5 * torch.randn_like(pixels),
    )


@pytest.mark.parametrize("given", ["two poses", "odometry", "a stereo pair"])
def test_a_drive_is_built_up_from_its_first_frames(given):
    model = "STEREO" if given == "a stereo pair" else "PINHOLE"
    cameras, points, seer, (used, seen), pixels = drive(model=model)
    costs = []
    for guessed in (True, False):
        graph = factor.Graph()
        known = len(cameras) if guessed else 2 * (given == "two poses")
        x = factor.Variables.join(
            [graph.add_poses(cameras[:known]), graph.add_poses(len(cameras) - known, dim=3)]
        )
        p = graph.add_vectors(points[used]) if guessed else graph.add_vectors(len(used), dim=3)
        graph.add(factor.reprojection(x[seer], p[seen], intrinsics_of(model), pixels, model=model))
        if given == "odometry":
            graph.add(factor.between(x[:-1], x[1:], cameras[1:] - cameras[:-1]), sigmas=0.05)
        result = graph.optimize()
        assert result.converged
        costs.append(result.cost)
    assert costs[1] == pytest.approx(costs[0], rel=1e-6)


def test_a_camera_that_is_astray_in_a_scene_is_located_anew():
    scene = Scene()
    graph = blank_graph(scene, range(6), range(80), fix=False)
    graph.add(factor.prior(graph.landmarks, scene.points), sigmas=1e-3)
    best = graph.optimize()
    astray = best.replace(graph.poses[3], scene.cameras[3] + Pose([0, 3, 0], [0, 0, 0]))
    assert graph.optimize(astray, initialize=False).cost > 100 * best.cost
    assert graph.optimize(astray, initialize=True).cost == pytest.approx(best.cost)


def test_surveyed_points_need_no_guess_beside_their_priors():
    truth, local = sightings(1, 8)
    graph = factor.Graph()
    camera, points = graph.add_poses(1, dim=3), graph.add_vectors(8, dim=3)
    graph.add(factor.prior(points, truth[0].transform(local[0])), sigmas=0.01)
    graph.add(factor.reprojection(camera, points, [1, 0, 0], local[0, :, :2] / local[0, :, 2:]))
    assert_same_poses(graph.optimize()[camera], truth[0])


def test_fixed_entries_stay_as_they_are():
    scene = Scene()
    graph = blank_graph(scene, range(6))
    graph.fix(graph.landmarks[0], [0, 0, 0], entries=[2])
    found = graph.optimize()[graph.landmarks]
    assert found[0, 2] == 0 and (found - scene.points)[1:].abs().max() < 0.1
