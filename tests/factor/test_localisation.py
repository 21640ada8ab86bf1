"""Cameras, GPS, the IMU and marginal covariances."""

import numpy as np
import pytest
import scipy.linalg
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.cli import main
from torch_mlu_cross.factor import FileFormatError, GraphError, Pose, UnderconstrainedError

from ..support import shared_file
from .scenes import Scene
from .test_factors import assert_jacobian_is_right
from .worlds import F64, World, assert_same_poses, problem_and_guess, random_poses

IMU_NOISE = {"accelerometer_sigma": 0.02, "gyroscope_sigma": 0.003, "integration_sigma": 0.001}


@pytest.mark.parametrize("intrinsics", [[500, -0.1, 0.02], [500, 480, 320, 240, -0.1, 0.02]])
@pytest.mark.parametrize("free", [False, True])
def test_reprojection(intrinsics, free):
    gtsam = pytest.importorskip("gtsam")
    scene, graph = Scene(), factor.Graph()
    x, points = graph.add_poses(scene.cameras), graph.add_vectors(scene.points[:6])
    graph.add(
        factor.reprojection(
            x, points, graph.add_vectors(intrinsics) if free else intrinsics, [0, 0]
        )
    )
    assert_jacobian_is_right(graph)
    fx, fy, cx, cy, k1, k2 = intrinsics if len(intrinsics) == 6 else [500, 500, 0, 0, -0.1, 0.02]
    lens = gtsam.Cal3DS2(fx, fy, 0, cx, cy, k1, k2, 0, 0)
    expected = gtsam.PinholeCameraCal3DS2(gtsam.Pose3(scene.cameras[0].matrix().numpy()), lens)
    np.testing.assert_allclose(
        graph.linearize().residual[:2], expected.project(scene.points[0].numpy())
    )


@pytest.mark.parametrize("anchor", ["nothing", "a fixed camera", "a prior", "fixed intrinsics"])
def test_a_scene_solves_up_to_its_seven_freedoms(anchor):
    scene = Scene(noise=0.0)
    graph = scene.graph()
    if anchor == "a fixed camera":
        graph.fix(graph.poses[2])
    if anchor == "a prior":
        graph.add(factor.prior(graph.poses[2], scene.cameras[2]))
    if anchor == "fixed intrinsics":
        graph.fix(graph.factors[0].variables[2])
    result = graph.optimize()
    assert result.converged and result.cost < 1e-15 and "scale" in result.notes[-1]
    ours, truth = (torch.pdist(points) for points in (result[graph.landmarks], scene.points))
    torch.testing.assert_close(ours / ours.mean(), truth / truth.mean())


def test_points_are_eliminated_before_the_cameras_that_see_them():
    problem = problem_and_guess(Scene().graph())[0]
    cameras, points, _ = problem.analysis.position[problem.structure.batch_columns[0]].T
    assert (points < cameras).all()


def test_weakly_seen_points_do_not_stop_a_solve():
    scene = Scene()
    graph = scene.graph()
    clean = graph.optimize().cost
    far = torch.tensor([[0, 0, 1e7], [1e6, 0, 1e8], [0.1, 0.2, 0.3]], dtype=F64)
    weak = graph.add_vectors(far * 0.9, name="landmark")
    seer, seen = torch.tensor([2, 3, 2, 3, 1]), torch.tensor([0, 0, 1, 1, 2])
    pixels = scene.project(seer, far[seen]) + 0.5 * torch.randn(5, 2)
    intrinsics = graph.factors[0].variables[2].with_ids(seer)
    graph.add(factor.reprojection(graph.poses[seer], weak[seen], intrinsics, pixels))
    result = graph.optimize()
    assert result.converged and clean <= result.cost < clean + 3
    assert any("too weakly" in note and "landmark 82" in note for note in result.notes)


def test_a_camera_with_too_few_points_is_named():
    scene = Scene()
    graph = scene.graph(free=False)
    extra = graph.add_poses(scene.cameras[3])
    pixels = scene.project(torch.tensor([3, 3]), scene.points[:2])
    graph.add(factor.reprojection(extra, graph.landmarks[:2], scene.intrinsics[0], pixels))
    with pytest.raises(UnderconstrainedError, match="determine pose 6:"):
        graph.optimize()


BAL = "2 2 3\n0 0 1 2\n1 0 3 4\n1 1 5 6\n0 0 0 0 0 0 100 0 0\n0 0 0 1 0 0 100 0.5 0\n1 2 -10\n0 0 -5\n"
BUNDLER = (
    "# Bundle file v0.3\n3 2\n100 0 0\n1 0 0\n0 1 0\n0 0 1\n0 0 0\n100 0.5 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0\n"
    + "0 0 0\n" * 5
    + "1 2 -10\n255 0 7\n2 0 11 1 2 1 12 3 4\n0 0 -5\n1 2 3\n1 1 13 5 6\n"
)


@pytest.mark.parametrize("text", [BAL, BUNDLER], ids=["BAL", "Bundler"])
def test_camera_files_read_and_write_back(tmp_path, text):
    (tmp_path / "in").write_text(text.replace("\n", "\r\n"))
    graph = factor.read(tmp_path / "in")
    errors = [10 - 1, 20 - 2, 20 * 1.04 - 3, 20 * 1.04 - 4, 20 * 1.02 - 5, -6]
    assert float(graph.cost()) == pytest.approx(0.5 * np.sum(np.square(errors)))
    factor.write(tmp_path / "out", graph)
    before, after = (
        np.array(t.removeprefix("# Bundle file v0.3").split(), float)
        for t in (text, (tmp_path / "out").read_text())
    )
    np.testing.assert_allclose(after, before, atol=1e-14)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "1000000000 5 5\n0 0 1 2\n",
            ":2: the file ends here, too soon for the 1,000,000,000 cameras",
        ),
        ("1000000000 5\n", ":1: the file ends here"),
        (BAL[:-4], ":8: the file ends here"),
        (BAL + "7\n", ":9: there is more here"),
        (BAL.replace("1 1 5", "2 1 5"), ":4: a camera index must be a whole number below 2"),
        (BAL.replace("1 1 5", "1 0.5 5"), ":4: a point index"),
        (BAL.replace("0.5", "nan"), ":6: a NaN"),
        (BAL.replace("0.5", "0,5"), ":6: '0,5' is not a number"),
        (BUNDLER.replace("1 1 13", "1 2 13"), ":23: this view is from a camera that is all zeros"),
        (BUNDLER.replace("1 1 13", "-1 1 13"), ":23: point 1 cannot have -1 views"),
        (BUNDLER.replace("0 1 0", "0 2 0", 1), ":4: this matrix is not a rotation"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_camera_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "in").write_text(text)
    with pytest.raises(FileFormatError, match=message):
        factor.read(tmp_path / "in")


def test_balbianello(tmp_path):
    arguments = ["-o", str(tmp_path / "out"), "--plot", str(tmp_path / "png")]
    assert main(["solve", str(shared_file("Balbianello.out")), *arguments]) == 0
    assert float(factor.read(tmp_path / "out").cost()) == pytest.approx(125.169594, rel=1e-6)


def test_dubrovnik():
    graph = factor.read(shared_file("dubrovnik-3-7-pre.txt"))
    assert float(graph.cost()) == pytest.approx(2764.22, abs=0.005)
    with pytest.raises(UnderconstrainedError, match=r"fewer residuals \(38\) than unknowns \(41\)"):
        graph.optimize()


@pytest.mark.parametrize("dim", [2, 3])
def test_gps_with_a_lever_arm_places_a_trajectory(dim):
    world, shift, arm = World(dim, sigma=0.0), random_poses(dim, turn=1.5, reach=100), [0.5] * dim
    graph, truth = world.graph(sigmas=0.1), shift + world.truth
    graph.add(factor.gps(graph.poses[::3], truth[::3].transform(arm), arm))
    assert_jacobian_is_right(graph)
    assert_same_poses(graph.optimize()[graph.poses], truth, 1e-7)


def random_log(*shape):
    force = torch.randn(*shape, 3, dtype=F64) + torch.tensor([0, 0, 9.8])
    return (
        force,
        torch.randn(*shape, 3, dtype=F64) + 1,
        0.005 + 0.01 * torch.rand(*shape, dtype=F64),
    )


def test_preintegration_is_that_of_gtsams_manifold_class():
    gtsam = pytest.importorskip("gtsam")
    from .kitti import imu_settings

    log, assumed = random_log(150), 0.05 * torch.randn(6, dtype=F64)
    ours = factor.preintegrate(*log, bias=assumed, **IMU_NOISE)
    settings = imu_settings(*IMU_NOISE.values())
    settings.setImuFactorErrorMode(gtsam.ImuFactorErrorMode.ComponentWise)
    as_bias = lambda b: gtsam.imuBias.ConstantBias(b[:3].numpy(), b[3:].numpy())  # noqa: E731
    theirs = gtsam.PreintegratedImuMeasurementsManifold(settings, as_bias(assumed))
    for force, rate, dt in zip(*log, strict=True):
        theirs.integrateMeasurement(force.numpy(), rate.numpy(), float(dt))
    rotation = theirs.deltaRij().matrix()
    np.testing.assert_allclose(ours.motion.rotation_matrix(), rotation, atol=1e-12)
    np.testing.assert_allclose(ours.motion.t, theirs.deltaPij(), atol=1e-12)
    np.testing.assert_allclose(ours.velocity, theirs.deltaVij(), atol=1e-12)
    # GTSAM puts rotation first, and gives position and velocity in the frame at the end.
    convert = scipy.linalg.block_diag(np.eye(3), rotation, rotation)[[3, 4, 5, 0, 1, 2, 6, 7, 8]]
    expected = convert @ theirs.preintMeasCov() @ convert.T
    np.testing.assert_allclose(ours.covariance, expected, atol=1e-9 * expected.max())

    # With another bias, the state that GTSAM predicts leaves our factor no residual.
    start, velocity, bias = random_poses(3), torch.randn(3, dtype=F64), assumed + 0.01
    state = gtsam.NavState(gtsam.Pose3(start.matrix().numpy()), velocity.numpy())
    end = theirs.predict(state, as_bias(bias))
    graph = factor.Graph()
    x = graph.add_poses(Pose.stack([start, Pose.from_matrix(end.pose().matrix())]))
    v = graph.add_vectors([velocity, torch.tensor(end.velocity())])
    graph.add(
        factor.imu(x[0], v[0], x[1], v[1], graph.add_vectors(bias), ours, [0, 0, -9.8]), sigmas=1
    )
    assert np.abs(graph.linearize().residual).max() < 1e-9
    assert_jacobian_is_right(graph)


def test_intervals_of_unequal_length_are_those_done_alone():
    log = random_log(30)
    together = factor.preintegrate(*log, counts=[12, 18], **IMU_NOISE)
    alone = factor.preintegrate(*(x[:12] for x in log), **IMU_NOISE)
    assert_same_poses(together.motion[0], alone.motion)
    torch.testing.assert_close([x[0] for x in together[1:]], list(alone[1:]))
    with pytest.raises(GraphError, match="add up to the 30 samples"):
        factor.preintegrate(*log, counts=[12, 12], **IMU_NOISE)


def test_the_kitti_drive_fuses_to_gtsams_solution():
    pytest.importorskip("gtsam")
    from .kitti import Drive

    drive = Drive()
    graph = drive.ours()
    result = graph.optimize()
    difference = result[graph.poses].t.numpy() - drive.gtsams_positions()
    print("RMS", np.sqrt(np.square(difference).sum(1).mean()), result)
    assert result.converged and np.sqrt(np.square(difference).sum(1).mean()) < 0.05


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("elimination", ["cholesky", "qr"])
def test_marginals_are_blocks_of_the_dense_inverse(dim, elimination):
    graph = World(dim, count=30, loops=25).graph()
    point = graph.add_vectors([0.0] * dim)
    graph.add(factor.landmark_position(graph.poses[7], point, [1] * dim))
    graph.fix(graph.poses[0]) if dim == 2 else None
    result = graph.optimize(elimination=elimination)
    system = graph.linearize(result)
    columns = np.append(system.columns(graph.poses[1:]), system.columns(point))
    matrix = system.jacobian.to_scipy().toarray()[:, columns]
    dense, size = np.linalg.inv(matrix.T @ matrix), 3 * dim - 3
    blocks = [dense[k : k + size, k : k + size] for k in range(0, 29 * size, size)]
    np.testing.assert_allclose(result.covariance(graph.poses[1:]), blocks, atol=1e-10)
    np.testing.assert_allclose(result.covariance(point), dense[-dim:, -dim:], atol=1e-10)
    np.testing.assert_allclose(result.joint_covariance(graph.poses[1:], point), dense, atol=1e-10)
    assert not result.covariance(graph.poses[0]).any()


def test_a_poses_covariance_is_in_its_own_frame_with_translation_first():
    graph = factor.Graph()
    x = graph.add_poses(Pose(np.pi / 2, [0, 0]))
    graph.add(factor.gps(x, [0, 0]), sigmas=[1, 2])
    graph.add(factor.custom(lambda pose: pose.phi - np.pi / 2, x), sigmas=3)
    np.testing.assert_allclose(graph.optimize().covariance(x), np.diag([4, 1, 9]), atol=1e-12)


def test_marginals_on_intel_are_gtsams():
    gtsam = pytest.importorskip("gtsam")
    graph = factor.read(shared_file("intel.g2o"))
    ours = graph.optimize().covariance(graph.poses[1:]).numpy()
    theirs, guess = gtsam.readG2o(str(shared_file("intel.g2o")), False)
    theirs.addPriorPose2(0, guess.atPose2(0), gtsam.noiseModel.Isotropic.Sigma(3, 1e-6))
    marginals = gtsam.Marginals(theirs, gtsam.GaussNewtonOptimizer(theirs, guess).optimize())
    expected = np.array([marginals.marginalCovariance(one) for one in graph.poses[1:].ids])
    errors = np.linalg.norm(ours - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))
    print("worst", errors.max())
    assert errors.max() < 0.01
