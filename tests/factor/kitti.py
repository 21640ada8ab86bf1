"""The KITTI IMU and GPS logs of the `gtsam` wheel as one batch problem, here and in GTSAM.

The noise and priors are those of GTSAM's example: a state for each GPS time from the second, and
every tenth fix.
"""

import gtsam
import numpy as np

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

GRAVITY, ACCELEROMETER, GYROSCOPE, GPS = 9.8, 0.01, 0.000175, 0.07**0.5
BIAS_PRIOR, BIAS_WALK = np.repeat([0.1, 5e-5], 3), np.repeat([0.000167, 2.91e-6], 3)
# Online, the first state has a prior: iSAM2 stops at a rotation that is not determined yet.
TILT, SPEED = 0.3, 5.0


class Drive:
    def __init__(self):
        log = np.loadtxt(gtsam.findExampleDataFile("KittiEquivBiasedImu.txt"), skiprows=1)
        fixes = np.loadtxt(
            gtsam.findExampleDataFile("KittiGps_converted.txt"), skiprows=2, delimiter=","
        )
        times, self.positions = fixes[:, 0], fixes[:, 1:]
        ends = np.searchsorted(log[:, 0], times, side="right")
        ends[0] = np.searchsorted(log[:, 0], times[0])
        self.samples, self.counts = log[ends[0] : ends[-1]], np.diff(ends)
        self.used = np.arange(9, len(times), 10)
        self.velocities = np.gradient(self.positions, times, axis=0)
        headings = np.arctan2(self.velocities[:, 1], self.velocities[:, 0])
        self.poses = Pose(headings[:, None] * [0, 0, 1], self.positions)
        self.walks = np.sqrt(self.counts)[:, None] * BIAS_WALK

    def ours(self):
        graph = factor.Graph()
        x, v = graph.add_poses(self.poses), graph.add_vectors(self.velocities)
        b = graph.add_vectors(len(x), dim=6)
        measured = factor.preintegrate(
            self.samples[:, 2:5],
            self.samples[:, 5:],
            self.samples[:, 1],
            accelerometer_sigma=ACCELEROMETER,
            gyroscope_sigma=GYROSCOPE,
            counts=self.counts,
        )
        graph.add(factor.imu(x[:-1], v[:-1], x[1:], v[1:], b[:-1], measured, [0, 0, -GRAVITY]))
        graph.add(factor.between(b[:-1], b[1:], [0] * 6), sigmas=self.walks)
        graph.add(factor.gps(x[self.used], self.positions[self.used]), sigmas=GPS)
        graph.add(factor.gps(x[0], self.positions[0]))
        graph.add(factor.prior(v[0], [0] * 3), sigmas=1000)
        graph.add(factor.prior(b[0], [0] * 6), sigmas=BIAS_PRIOR)
        return graph

    def gtsams_positions(self):
        from gtsam.symbol_shorthand import B, V, X

        graph, guess, zero = (
            gtsam.NonlinearFactorGraph(),
            gtsam.Values(),
            gtsam.imuBias.ConstantBias(),
        )
        sigmas, settings = (
            gtsam.noiseModel.Diagonal.Sigmas,
            imu_settings(ACCELEROMETER, GYROSCOPE, 0),
        )
        for k, matrix in enumerate(self.poses.matrix().numpy()):
            guess.insert(X(k), gtsam.Pose3(matrix))
            guess.insert(V(k), self.velocities[k])
            guess.insert(B(k), zero)
        for k, samples in enumerate(np.split(self.samples, np.cumsum(self.counts)[:-1])):
            measured = gtsam.PreintegratedImuMeasurements(settings, zero)
            for sample in samples:
                measured.integrateMeasurement(sample[2:5], sample[5:], sample[1])
            graph.add(gtsam.ImuFactor(X(k), V(k), X(k + 1), V(k + 1), B(k), measured))
            graph.add(gtsam.BetweenFactorConstantBias(B(k), B(k + 1), zero, sigmas(self.walks[k])))
        for k in [0, *self.used]:
            graph.add(
                gtsam.GPSFactor(X(k), self.positions[k], sigmas(np.full(3, GPS if k else 1.0)))
            )
        graph.addPriorVector(V(0), np.zeros(3), sigmas(np.full(3, 1000.0)))
        graph.addPriorConstantBias(B(0), zero, sigmas(BIAS_PRIOR))
        stopping = gtsam.LevenbergMarquardtParams()
        stopping.setRelativeErrorTol(1e-10)
        solved = gtsam.LevenbergMarquardtOptimizer(graph, guess, stopping).optimize()
        return np.array([solved.atPose3(X(k)).translation() for k in range(len(self.positions))])

    def ours_online(self):
        """Each position as it was newest, and all of them at the end. Only the first has a guess."""
        graph = factor.Graph()
        smoother, newest = factor.Smoother(graph), []
        x, v = graph.add_poses(self.poses[0]), graph.add_vectors(self.velocities[0])
        b, imu = (
            graph.add_vectors([0] * 6),
            factor.Preintegrator(accelerometer_sigma=ACCELEROMETER, gyroscope_sigma=GYROSCOPE),
        )
        graph.add(factor.prior(x, self.poses[0]), sigmas=[1] * 3 + [TILT] * 3)
        graph.add(factor.prior(v, self.velocities[0]), sigmas=SPEED)
        graph.add(factor.prior(b, [0] * 6), sigmas=BIAS_PRIOR)
        for k, samples in enumerate(np.split(self.samples, np.cumsum(self.counts)[:-1]), 1):
            imu.reset()
            for sample in samples:
                imu.add(sample[2:5], sample[5:], sample[1])
            before, last_b = (x, v), b
            x, v, b = (
                graph.add_poses(1, dim=3)[0],
                *(graph.add_vectors(1, dim=n)[0] for n in (3, 6)),
            )
            graph.add(factor.imu(*before, x, v, last_b, imu.result(), [0, 0, -GRAVITY]))
            graph.add(factor.between(last_b, b, [0] * 6), sigmas=self.walks[k - 1])
            if k in self.used:
                graph.add(factor.gps(x, self.positions[k]), sigmas=GPS)
            estimate = smoother.update()
            newest.append(estimate[x].t.numpy())
        return np.array(newest), estimate[graph.poses].t.numpy()

    def isam2_online(self):
        """The same, by iSAM2 with QR and otherwise its defaults."""
        from gtsam.symbol_shorthand import B, V, X

        settings, zero = gtsam.ISAM2Params(), gtsam.imuBias.ConstantBias()
        settings.setFactorization("QR")
        isam, sigmas, newest = gtsam.ISAM2(settings), gtsam.noiseModel.Diagonal.Sigmas, []
        state = gtsam.NavState(gtsam.Pose3(self.poses[0].matrix().numpy()), self.velocities[0])
        graph, bias = gtsam.NonlinearFactorGraph(), zero
        graph.addPriorPose3(X(0), state.pose(), sigmas(np.repeat([TILT, 1], 3)))
        graph.addPriorVector(V(0), state.velocity(), sigmas(np.full(3, SPEED)))
        graph.addPriorConstantBias(B(0), zero, sigmas(BIAS_PRIOR))
        for k, samples in enumerate(np.split(self.samples, np.cumsum([0, *self.counts[:-1]]))):
            if k:
                measured = gtsam.PreintegratedImuMeasurements(
                    imu_settings(ACCELEROMETER, GYROSCOPE, 0), zero
                )
                for sample in samples:
                    measured.integrateMeasurement(sample[2:5], sample[5:], sample[1])
                graph, state = gtsam.NonlinearFactorGraph(), measured.predict(state, bias)
                graph.add(gtsam.ImuFactor(X(k - 1), V(k - 1), X(k), V(k), B(k - 1), measured))
                graph.add(
                    gtsam.BetweenFactorConstantBias(B(k - 1), B(k), zero, sigmas(self.walks[k - 1]))
                )
            if k in self.used:
                graph.add(gtsam.GPSFactor(X(k), self.positions[k], sigmas(np.full(3, GPS))))
            guess = gtsam.Values()
            for key, value in (X(k), state.pose()), (V(k), state.velocity()), (B(k), bias):
                guess.insert(key, value)
            isam.update(graph, guess)
            state = gtsam.NavState(
                isam.calculateEstimatePose3(X(k)), isam.calculateEstimateVector(V(k))
            )
            bias = isam.calculateEstimateConstantBias(B(k))
            newest.append(state.position())
        solved = isam.calculateEstimate()
        return np.array(newest[1:]), np.array(
            [solved.atPose3(X(k)).translation() for k in range(len(newest))]
        )


def imu_settings(accelerometer, gyroscope, integration):
    settings = gtsam.PreintegrationParams.MakeSharedU(GRAVITY)
    settings.setAccelerometerCovariance(accelerometer**2 * np.eye(3))
    settings.setGyroscopeCovariance(gyroscope**2 * np.eye(3))
    settings.setIntegrationCovariance(integration**2 * np.eye(3))
    return settings
