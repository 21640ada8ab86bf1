"""The IMU as it arrives: single samples, predictions, a mounted sensor and a drifting bias."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import GraphError, Pose, Preintegrator
from torch_mlu_cross.factor.factors import preintegration

from .test_localisation import IMU_NOISE, random_log
from .worlds import F64, assert_same_poses, random_poses

MOUNT = Pose([0.3, -1.2, 2.0], [0.4, -0.1, 0.25])


def numbers(measured):
    return [measured.motion.vector(), *measured[1:]]


def assert_same(a, b):
    torch.testing.assert_close(numbers(a), numbers(b), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("mount", [None, MOUNT], ids=["at the origin", "mounted"])
def test_machine_code_gives_what_torch_does_and_is_used(mount, monkeypatch):
    force, rate, dt = random_log(9)
    options = {"counts": [2, 6, 1], "bias": torch.randn(3, 6), "sensor_pose": mount, **IMU_NOISE}
    in_torch = factor.preintegrate(force.clone().requires_grad_(), rate, dt, **options)
    monkeypatch.delattr(torch.nn.utils.rnn, "pad_sequence")
    assert in_torch.velocity.requires_grad
    assert_same(factor.preintegrate(force, rate, dt, **options), in_torch)


def test_a_long_log_is_summed_in_order_on_any_number_of_threads():
    log, imu = random_log(5000), Preintegrator(**IMU_NOISE)
    for piece in zip(*(x.split(10) for x in log), strict=True):
        imu.add(*piece)
    assert_same(factor.preintegrate(*log, **IMU_NOISE), imu.result())


def test_gradients_reach_the_samples_the_bias_the_noise_and_the_mount():
    def predicted(force, rate, dt, bias, sigma, mount):
        noise = {**IMU_NOISE, "gyroscope_sigma": sigma}
        imu = Preintegrator(bias=bias, sensor_pose=Pose(mount[3:], mount[:3]), **noise)
        imu.add([0.0, 1, 9], [1, 0, 0], 0.1)
        for sample in zip(force, rate, dt, strict=True):
            imu.add(*sample)
        pose, velocity = imu.result().predict(MOUNT, [1, 2, 3], 2 * bias)
        return pose.vector(), velocity, imu.result().covariance

    given = *random_log(2), torch.randn(6, dtype=F64), torch.tensor(3.0, dtype=F64), MOUNT.vector()
    assert torch.autograd.gradcheck(predicted, [x.requires_grad_() for x in given], fast_mode=True)


def test_forward_mode_is_not_lost_in_machine_code():
    force, rate, dt = random_log(2)

    def gained(force):
        imu = Preintegrator(**IMU_NOISE)
        imu.add(force, rate[0], dt[0])
        return imu.result().velocity

    torch.testing.assert_close(
        torch.func.jvp(gained, (force[0],), (force[1],))[1], force[1] * dt[0]
    )


def test_a_prediction_can_be_part_of_a_compiled_factor():
    measured, graph = factor.preintegrate(*random_log(5), **IMU_NOISE), factor.Graph()
    goal = measured.predict(MOUNT, [1, 2, 3])[1]
    v = graph.add_vectors(1, dim=3)
    graph.add(factor.custom(lambda v: measured.predict(MOUNT, v)[1] - goal, v))
    assert not graph.uncompiled()
    assert graph.optimize()[v][0].tolist() == pytest.approx([1, 2, 3])


@pytest.mark.parametrize("kind", [torch.clone, np.array, torch.Tensor.tolist])
def test_samples_one_at_a_time_give_what_the_log_does(kind, monkeypatch):
    monkeypatch.setattr(preintegration, "_MOST_WAITING", 4)
    log, bias = random_log(20), torch.randn(6, dtype=F64)
    imu, early = Preintegrator(bias=bias, **IMU_NOISE), None
    for k, sample in enumerate(zip(*log, strict=True)):
        given = [kind(x.numpy() if kind is np.array else x) for x in sample]
        imu.add(*given)
        given[0][0] = 99  # A driver reuses its buffer.
        early = imu.result() if k == 6 else early
    imu.add([], [], 0.01)
    assert_same(imu.result(), factor.preintegrate(*log, bias=bias, **IMU_NOISE))
    assert_same(early, factor.preintegrate(*(x[:7] for x in log), bias=bias, **IMU_NOISE))
    for new, used in ((None, bias), (2 * bias, 2 * bias), (None, 2 * bias)):
        imu.add([1.0, 2, 3], [4, 5, 6], 1)
        imu.reset(new)
        assert imu.result().duration == 0
        imu = pickle.loads(pickle.dumps(imu))
        imu.add(*log)
        assert_same(imu.result(), factor.preintegrate(*log, bias=used, **IMU_NOISE))


def test_a_block_of_samples_comes_after_the_single_ones_before_it():
    log, imu = random_log(6), Preintegrator(**IMU_NOISE)
    for part in (0, 1, slice(2, 5), 5):
        imu.add(*(x[part] for x in log))
    assert_same(imu.result(), factor.preintegrate(*log, **IMU_NOISE))


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (([0, 0, np.nan], [0, 0, 0], 0.1), "not finite"),
        (([0.0, 0, 1], [0, 0, 0], -0.1), "not negative"),
        (([0, 1], [0, 0, 0], 0.1), "of one shape"),
        (("abc", [0, 0, 0], 0.1), "a tensor or numbers"),
        ((np.zeros((2, 2, 3)), np.zeros((2, 2, 3)), 0.1), "add takes"),
    ],
)
def test_a_bad_sample_is_refused_and_leaves_the_interval_as_it_was(sample, message):
    imu = Preintegrator(**IMU_NOISE)
    imu.add([0, 0, 2.0], [0, 0, 0], 0.5)
    with pytest.raises(GraphError, match=message):
        imu.add(*sample)
    assert imu.result().velocity.tolist() == [0, 0, 1]


def test_a_mounted_sensor_and_its_prediction_are_gtsams():
    gtsam = pytest.importorskip("gtsam")
    from .kitti import imu_settings

    log, assumed = random_log(60), 0.05 * torch.randn(6, dtype=F64)
    ours = factor.preintegrate(*log, bias=assumed, sensor_pose=MOUNT, **IMU_NOISE)
    settings = imu_settings(*IMU_NOISE.values())
    settings.setBodyPSensor(gtsam.Pose3(MOUNT.matrix().numpy()))
    bias = gtsam.imuBias.ConstantBias(assumed[:3].numpy(), assumed[3:].numpy())
    theirs = gtsam.PreintegratedImuMeasurementsManifold(settings, bias)
    for force, rate, dt in zip(*log, strict=True):
        theirs.integrateMeasurement(force.numpy(), rate.numpy(), float(dt))
    start, velocity = random_poses(3), torch.randn(3, dtype=F64)
    end = theirs.predict(
        gtsam.NavState(gtsam.Pose3(start.matrix().numpy()), velocity.numpy()), bias
    )
    pose, next_velocity = ours.predict(start, velocity, gravity=[0, 0, -9.8])
    np.testing.assert_allclose(pose.matrix(), end.pose().matrix(), atol=1e-11)
    np.testing.assert_allclose(next_velocity, end.velocity(), atol=1e-11)


def test_a_mounted_sensors_covariance_and_bias_slopes_are_those_of_finite_differences():
    force, rate, dt = random_log(12)
    noise = {**IMU_NOISE, "integration_sigma": 0, "sensor_pose": MOUNT}
    measured, step = factor.preintegrate(force, rate, dt, **noise), 1e-6

    def errors(sign):
        nudged = torch.cat([force, rate], 1) + sign * step * torch.eye(72, dtype=F64).view(
            72, 12, 6
        )
        found = factor.preintegrate(*nudged.chunk(2, -1), dt, **noise)
        return torch.cat([found.motion.t, (found.motion - measured.motion).phi, found.velocity], 1)

    slopes = (errors(1) - errors(-1)) / (2 * step)
    densities = torch.tensor([0.02] * 3 + [0.003] * 3, dtype=F64)
    variances = scipy.linalg.block_diag(*[np.diag(densities**2 / seconds) for seconds in dt])
    expected = slopes.T @ torch.tensor(variances) @ slopes
    torch.testing.assert_close(measured.covariance, expected, rtol=1e-5, atol=1e-13)
    torch.testing.assert_close(measured.by_bias, -slopes.view(12, 6, 9).sum(0).T, rtol=0, atol=1e-8)


def test_predictions_leave_the_factor_no_residual():
    measured, graph = factor.preintegrate(*random_log(4, 10), **IMU_NOISE), factor.Graph()
    start, velocity, bias = random_poses(3, 4), torch.randn(3, dtype=F64), 0.1 * torch.randn(4, 6)
    end, next_velocity = measured.predict(start, velocity, bias)
    ends = graph.add_poses(start), graph.add_vectors(velocity)
    ends += graph.add_poses(end), graph.add_vectors(next_velocity)
    graph.add(factor.imu(*ends, graph.add_vectors(bias), measured), sigmas=1)
    assert graph.cost() < 1e-25
    assert_same_poses(measured.interval(2).predict(start[2], velocity, bias[2])[0], end[2])
    with pytest.raises(GraphError, match=r"intervals of shape \(4,\)"):
        measured.predict(start[:3], velocity)
    with pytest.raises(GraphError, match=r"velocity must be \(..., 3\)"):
        measured.predict(start, [0, 0])


@pytest.mark.parametrize("index", [1, -1, slice(1), [1, 0], (1, 2), (..., 0)], ids=str)
def test_intervals_are_picked_by_a_method_and_fields_by_brackets(index):
    log = random_log(2, 3, 4)
    measured, every = factor.preintegrate(*log, **IMU_NOISE), torch.arange(6).view(2, 3)
    alone = factor.preintegrate(*(x.flatten(0, 1)[every[index]] for x in log), **IMU_NOISE)
    assert_same(measured.interval(index), alone)
    assert measured[3] is measured.bias
    with pytest.raises(GraphError, match=r"intervals of shape \(2, 3\)"):
        measured.interval(2)


def test_a_biass_variance_grows_with_time_as_its_density_says():
    graph = factor.Graph()
    b = graph.add_vectors(3, dim=6)
    graph.fix(b[0])
    walk = {"accelerometer_sigma": 0.1, "gyroscope_sigma": 0.02}
    graph.add(factor.bias_walk(b[:-1], b[1:], [0.5, 2.5], **walk))
    expected = 3 * np.diag([0.1**2] * 3 + [0.02**2] * 3)
    np.testing.assert_allclose(graph.optimize().covariance(b[2]), expected, atol=1e-15)
    with pytest.raises(GraphError, match="duration must be positive"):
        factor.bias_walk(b[0], b[1], 0, **walk)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"bias": [np.nan] * 6}, "the bias is not finite"),
        ({"gyroscope_sigma": np.inf}, "a sigma or the sensor_pose is not finite"),
        ({"sensor_pose": Pose.identity(3, 2)}, "must be one pose"),
        ({"sensor_pose": np.eye(4)}, "must be a 3-D Pose"),
    ],
)
def test_bad_settings_are_named(wrong, message):
    with pytest.raises(GraphError, match=message):
        Preintegrator(**IMU_NOISE | wrong)
    with pytest.raises(GraphError, match=message):
        factor.preintegrate(*random_log(2), **IMU_NOISE | wrong)


@pytest.mark.parametrize("part", range(3))
def test_a_gap_in_a_log_is_named(part):
    log = random_log(5)
    log[part][3] = torch.nan
    with pytest.raises(GraphError, match=r"sample is not finite at index \(3, "):
        factor.preintegrate(*log, **IMU_NOISE)
