"""Camera models, rigs and shared intrinsics."""

import numpy as np
import pytest
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose
from torch_mlu_cross.factor.factors.lenses import LENSES

from .scenes import Scene, intrinsics_of, pixels_of
from .test_factors import assert_jacobian_is_right
from .worlds import F64, assert_same_poses, random_poses

COLMAPS = [name for name in LENSES if name != "STEREO"]


def division(point, intrinsics):
    f, k = intrinsics
    x, y, z = point
    return 2 * f * point[:2] / (z + (z * z - 4 * k * (x * x + y * y)).sqrt())


@pytest.mark.parametrize("name", COLMAPS)
def test_projections_are_colmaps(name):
    pycolmap = pytest.importorskip("pycolmap")
    points = torch.randn(200, 3, dtype=F64) + torch.tensor([0, 0, 4])
    points[:50, :2] *= torch.logspace(-12, -1, 50)[:, None]
    points[0, :2] = 0
    usual = intrinsics_of(name)
    for intrinsics in (usual, torch.where(usual.abs() < 2, usual / 200, usual)):
        camera = pycolmap.Camera(model=name, width=640, height=480, params=intrinsics.numpy())
        assert camera.params_info == ", ".join(LENSES[name].parameters)
        expected = camera.img_from_cam(points.numpy())
        np.testing.assert_allclose(pixels_of(name, points, intrinsics), expected, 0, 1e-9)


@pytest.mark.parametrize("name", ["FOV", "RAD_TAN_THIN_PRISM_FISHEYE"])
def test_jacobians_are_right_on_the_axis_too(name):
    graph = factor.Graph()
    points = torch.tensor([[0, 0, 2], [0.5, -1, 3], [1e-3, 0, 2]], dtype=F64)
    seen, lens = graph.add_vectors(points), graph.add_vectors(intrinsics_of(name))
    camera = graph.add_poses(Pose.identity(3))
    graph.fix(camera)
    graph.add(factor.reprojection(camera, seen, lens, [0, 0], model=name))
    assert not graph.uncompiled()
    assert_jacobian_is_right(graph)
    points.requires_grad_()
    assert torch.autograd.grad(graph.cost(), points)[0].isfinite().all()


def test_a_fisheye_sees_behind_itself():
    angles = torch.tensor([1.0, 2.0, 3.0], dtype=F64)
    points = torch.stack([angles.sin(), 0 * angles, angles.cos()], 1)
    torch.testing.assert_close(pixels_of("simple_fisheye", points, [1, 0, 0])[:, 0], angles)


def test_the_stereo_pair_is_gtsams():
    gtsam = pytest.importorskip("gtsam")
    pair = gtsam.StereoCamera(gtsam.Pose3(), gtsam.Cal3_S2Stereo(500, 480, 0, 320, 240, 0.2))
    point = torch.tensor([[0.3, -0.4, 5]], dtype=F64)
    ours = pixels_of("STEREO", point, [500, 480, 320, 240, 0.2])[0]
    np.testing.assert_allclose(ours, pair.project(point[0].numpy()).vector())


def rig_graph(scene, model, truth, sensors):
    """Each of the (sensor, its true pose) pairs sees all that the scene's cameras do."""
    graph = factor.Graph()
    x = graph.add_poses(scene.cameras + random_poses(3, 6, turn=0.01, reach=0.01))
    points = graph.add_vectors(scene.points + 0.02 * torch.randn_like(scene.points))
    for make, offset in sensors:
        local = (scene.cameras + offset)[scene.seer].inverse().transform(scene.points[scene.seen])
        pixels, sensor = pixels_of(model, local, truth), make(graph, offset)
        graph.add(
            factor.reprojection(
                x[scene.seer], points[scene.seen], truth, pixels, model=model, sensor=sensor
            )
        )
    return graph, points


def none(graph, offset):
    return None


def given(graph, offset):
    return offset


def free(graph, offset):
    return graph.add_poses(offset + random_poses(3, 1, turn=0.01, reach=0.01)[0], name="sensor")


def fixed(graph, offset):
    sensor = graph.add_poses(offset, name="sensor")
    graph.fix(sensor)
    return sensor


def with_prior(graph, offset):
    sensor = free(graph, offset)
    graph.add(factor.prior(sensor, offset))
    return sensor


def with_depth(point, intrinsics):
    return torch.cat([intrinsics * point[:2] / point[2], point[2:]])


HERE, TURNED = Pose.identity(3), Pose([0, 0.1, 0], [0, 0, 0])
ASIDE = Pose([0.1, 0, 0], [0.5, 0.1, 0])


@pytest.mark.parametrize(
    ("model", "sensors", "has_scale"),
    [
        ("PINHOLE", [(none, HERE), (given, ASIDE)], True),
        ("PINHOLE", [(none, HERE), (fixed, ASIDE)], True),
        ("PINHOLE", [(none, HERE), (with_prior, ASIDE)], True),
        ("PINHOLE", [(none, HERE), (free, ASIDE)], False),
        ("PINHOLE", [(none, HERE), (given, TURNED)], False),
        ("PINHOLE", [(given, ASIDE)], False),
        ("STEREO", [(none, HERE)], True),
        (with_depth, [(none, HERE)], True),
        (division, [(none, HERE)], False),
    ],
)
def test_the_scale_is_held_only_where_no_camera_measures_it(model, sensors, has_scale):
    scene = Scene(points=30)
    truth = intrinsics_of(model) if isinstance(model, str) else torch.tensor([500, -0.1], dtype=F64)
    graph, points = rig_graph(scene, model, truth, sensors)
    result = graph.optimize()
    assert result.converged and result.cost < 1e-14 and not graph.uncompiled()
    assert any("scale" in note for note in result.notes) != has_scale
    ratios = torch.pdist(result[points]) / torch.pdist(scene.points)
    torch.testing.assert_close(ratios, torch.ones_like(ratios) * (1 if has_scale else ratios[0]))


def test_shared_intrinsics_and_a_sensor_are_calibrated():
    scene, graph, truth = Scene(), factor.Graph(), intrinsics_of("OPENCV")
    x, points = graph.add_poses(scene.cameras), graph.add_vectors(scene.points)
    graph.fix(x), graph.fix(points)
    lens, sensor = graph.add_vectors([450, 450, 300, 200, 0, 0, 0, 0]), graph.add_poses(HERE)
    local = (scene.cameras + ASIDE)[scene.seer].inverse().transform(scene.points[scene.seen])
    pixels = pixels_of("OPENCV", local, truth)
    views = x[scene.seer], points[scene.seen], lens, pixels
    graph.add(factor.reprojection(*views, model="OPENCV", sensor=sensor))
    result = graph.optimize()
    torch.testing.assert_close(result[lens], truth)
    assert_same_poses(result[sensor], ASIDE)


@pytest.mark.parametrize(
    ("intrinsics", "pixel", "options", "message"),
    [
        ([1, 2], [0, 0], {"model": "EQUIRECTANGULAR"}, "'EQUIRECTANGULAR' is not built in"),
        ([1, 2], [0, 0], {"model": 4}, "model 4 is not built in"),
        ([1, 2, 3], [0, 0], {"model": "PINHOLE"}, r"\(fx, fy, cx, cy\), not 3 numbers"),
        ([1, 2, 3, 4], [0, 0], {}, "name the model"),
        ([1, 1, 0, 0, 1], [0, 0], {"model": "STEREO"}, r"pixel must end in the axes \(3,\)"),
        ([1, 0], [0, 0, 0], {"model": division}, "gives 2 numbers .* has 3"),
        (1.0, [0, 0], {"model": division}, "intrinsics must be a row"),
        ([1, 0, 0], [0, 0], {"sensor": Pose.identity(2)}, "sensor"),
    ],
)
def test_what_does_not_fit_is_refused(intrinsics, pixel, options, message):
    graph = factor.Graph()
    camera, point = graph.add_poses(1, dim=3), graph.add_vectors(1, dim=3)
    with pytest.raises(GraphError, match=message):
        graph.add(factor.reprojection(camera, point, intrinsics, pixel, **options))
