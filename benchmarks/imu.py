"""Preintegrating 100 IMU samples and predicting from them, beside GTSAM.

python benchmarks/imu.py
"""

import gtsam
import numpy as np

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine, median_seconds

NOISE = {"accelerometer_sigma": 0.02, "gyroscope_sigma": 0.003, "integration_sigma": 0.001}
DT = 0.005


def main() -> None:
    random = np.random.default_rng(0)
    force, rate = random.normal([0, 0, 9.81], 1, (100, 3)), random.normal(0, 1, (100, 3))
    samples = list(zip(force, rate, strict=True))
    settings = gtsam.PreintegrationParams.MakeSharedU(9.81)
    settings.setAccelerometerCovariance(NOISE["accelerometer_sigma"] ** 2 * np.eye(3))
    settings.setGyroscopeCovariance(NOISE["gyroscope_sigma"] ** 2 * np.eye(3))
    settings.setIntegrationCovariance(NOISE["integration_sigma"] ** 2 * np.eye(3))
    ours, theirs = factor.Preintegrator(**NOISE), gtsam.PreintegratedImuMeasurements(settings)

    def one_at_a_time() -> factor.Preintegrated:
        ours.reset()
        for acceleration, angular_velocity in samples:
            ours.add(acceleration, angular_velocity, DT)
        return ours.result()

    def in_gtsam() -> None:
        theirs.resetIntegration()
        for acceleration, angular_velocity in samples:
            theirs.integrateMeasurement(acceleration, angular_velocity, DT)

    in_gtsam()
    measured, pose, velocity = one_at_a_time(), factor.Pose.identity(3), np.zeros(3)
    state, bias = gtsam.NavState(), gtsam.imuBias.ConstantBias()
    gap = measured.predict(pose, velocity)[0].t.numpy() - theirs.predict(state, bias).position()
    calls = {
        "GTSAM, a sample at a time": in_gtsam,
        "Preintegrator, a sample at a time": one_at_a_time,
        "preintegrate, the whole log": lambda: factor.preintegrate(force, rate, DT, **NOISE),
        "GTSAM's predict": lambda: theirs.predict(state, bias),
        "predict": lambda: measured.predict(pose, velocity),
    }
    print(machine())
    for name, seconds in median_seconds(calls, rounds=31).items():
        print(f"{name:36} {1e6 * seconds:7.1f} µs")
    print(f"The predicted positions are {np.linalg.norm(gap):.0e} m apart.")


if __name__ == "__main__":
    main()
