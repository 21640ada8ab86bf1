"""Visual-inertial odometry in a window of two seconds, with one camera and landmarks that come and go.

A simulated drone flies round a room and looks at the wall. The flight is repeated with other noise,
to compare the errors with the covariances that the smoother reports.
"""

import math

import pictures
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

torch.set_default_dtype(torch.float64)
arguments = pictures.parse(__doc__, "visual_inertial", 50, "flights")
FRAMES, SAMPLES, DT, LAG = 75, 20, 0.01, 2.0
NOISE = {"accelerometer_sigma": 2e-3, "gyroscope_sigma": 2e-4}
WALK = {"accelerometer_sigma": 3e-4, "gyroscope_sigma": 2e-5}
BIAS_SIGMAS = torch.tensor([0.02] * 3 + [0.002] * 3)
# The body moves along its x axis, and the camera looks to its right.
LENS, MOUNT = [400, 400, 0, 0], Pose([math.pi / 2, 0, 0], [0.1, 0, 0])

# The truth, at the IMU's rate.
times = torch.arange(FRAMES * SAMPLES + 1) * DT
angle, speed = 0.35 * times, 1.4 + 0.4 * (1.3 * times).sin()
velocities = torch.stack([-speed * angle.sin(), speed * angle.cos(), 0.5 * (2 * times).cos()], 1)
path = torch.cat([torch.tensor([[4.0, 0, 0]]), DT * (velocities[1:] + velocities[:-1]) / 2]).cumsum(
    0
)
sway = 0.15 * torch.stack([(1.1 * times).sin(), (1.7 * times).sin(), 0 * times], 1)
truth = Pose((angle + math.pi / 2)[:, None] * torch.tensor([0, 0, 1]), path) + Pose(sway, [0, 0, 0])
force = velocities.diff(dim=0) / DT + torch.tensor([0, 0, 9.81])
felt = torch.cat(
    [Pose(-truth.phi[:-1], [0, 0, 0]).transform(force), (truth[1:] - truth[:-1]).phi / DT], 1
)
truth, velocities = truth[::SAMPLES], velocities[::SAMPLES]


def sigmas_of(densities):
    return torch.tensor(list(densities.values())).repeat_interleave(3)


def fly():
    """The poses as each was newest, their covariances, the landmarks, and how many the window had."""
    around, radius = 2 * math.pi * torch.rand(150), 8 + 2 * torch.rand(150)
    wall = torch.stack([radius * around.cos(), radius * around.sin(), 3 * torch.rand(150) - 1.5], 1)
    true_bias = BIAS_SIGMAS * torch.randn(6)

    graph = factor.Graph()
    smoother, imu = factor.Smoother(graph, lag=LAG), factor.Preintegrator(**NOISE)

    def new_state():
        velocity = graph.add_vectors(1, dim=3, name="velocity")[0]
        return graph.add_poses(1, dim=3)[0], velocity, graph.add_vectors(1, dim=6, name="bias")[0]

    x, v, b = new_state()
    off = 0.01 * torch.randn(3, 3)
    graph.add(
        factor.prior(x, truth[0] + Pose(off[0] / 10, off[1])), sigmas=[0.01] * 3 + [0.001] * 3
    )
    graph.add(factor.prior(v, velocities[0] + off[2]), sigmas=0.01)
    graph.add(factor.prior(b, [0] * 6), sigmas=BIAS_SIGMAS)
    tracks, mapped, poses, covariances, counts = {}, {}, [], [], []
    for frame in range(FRAMES + 1):
        if frame:
            samples = felt[(frame - 1) * SAMPLES : frame * SAMPLES] + true_bias
            for sample in samples + sigmas_of(NOISE) / DT**0.5 * torch.randn(SAMPLES, 6):
                imu.add(sample[:3], sample[3:], DT)
            true_bias = true_bias + sigmas_of(WALK) * (SAMPLES * DT) ** 0.5 * torch.randn(6)
            measured, (last_x, last_v, last_b), (x, v, b) = imu.result(), (x, v, b), new_state()
            graph.add(factor.imu(last_x, last_v, x, v, last_b, measured))
            graph.add(factor.bias_walk(last_b, b, measured.duration, **WALK))

        # A landmark is tracked for as long as it is in the image. None gets a guess.
        rays = (truth[frame] + MOUNT).inverse().transform(wall)
        seen = (rays[:, :2].abs().amax(1) < 0.7 * rays[:, 2]).nonzero()[:, 0].tolist()
        tracks = {
            k: tracks[k] if k in tracks else graph.add_vectors(1, dim=3, name="landmark")[0]
            for k in seen
        }
        pixels = 400 * rays[seen, :2] / rays[seen, 2:] + torch.randn(len(seen), 2)
        points = list(tracks.values())
        graph.add(factor.reprojection(x, points, LENS, pixels, model="PINHOLE", sensor=MOUNT))

        estimate = smoother.update(frame * SAMPLES * DT)
        imu.reset(estimate[b])
        poses.append(estimate[x])
        covariances.append(estimate.covariance(x))
        counts.append((len(graph.landmarks), len(estimate.waiting)))
        known = zip(seen, estimate[points], estimate.is_waiting(points), strict=True)
        mapped |= {k: point for k, point, is_waiting in known if not is_waiting}
    return Pose.stack(poses), torch.stack(covariances), torch.stack([*mapped.values()]), counts


flights = []
for seed in range(arguments.size):
    torch.manual_seed(seed)
    flights.append(fly())
errors = torch.stack([(truth - poses).vector() for poses, *_ in flights])
covariances = torch.stack([flight[1] for flight in flights])
# The normalised estimation error squared. If the covariances are right, its mean is the pose's 6.
nees = (errors * torch.linalg.solve(covariances, errors)).sum(-1)
misses, spreads = errors[..., :3].norm(dim=-1), covariances.diagonal(0, -2, -1)[..., :3].sum(-1)
print(f"mean NEES {nees.mean():.2f} over {len(flights)} flights, of 6 expected")
print(
    f"at the end: RMS error {misses[:, -1].square().mean().sqrt():.3f} m, "
    f"predicted {spreads[:, -1].mean().sqrt():.3f} m"
)

above, drift, agreement = pictures.panels(3)
poses, _, landmarks, counts = flights[0]
above.plot(*path[:, :2].T, color="0.75", linewidth=4, label="truth")
above.plot(*poses.t[:, :2].T, ".", markersize=4, label="newest pose")
above.plot(*landmarks[:, :2].T, "+", color="tab:orange", label="landmarks")
above.set(aspect="equal", xlabel="x, m", ylabel="y, m")
above.set_title(f"one flight: up to {max(counts)[0]} landmarks in the window")
above.legend(loc="center", fontsize="small", frameon=False, handlelength=1)
seconds = times[::SAMPLES]
drift.plot(seconds, misses.T, color="0.8", linewidth=0.5)
drift.plot(seconds, misses.square().mean(0).sqrt(), label="RMS over the flights")
drift.plot(seconds, spreads.mean(0).sqrt(), "--", color="tab:red", label="from the covariances")
drift.set(xlabel="seconds", ylabel="m", title="error of the newest position")
drift.legend(loc="upper left")
margin = 2 * (12 / len(flights)) ** 0.5
agreement.axhspan(6 - margin, 6 + margin, color="0.9", label="two sigmas about 6")
agreement.plot(seconds, nees.mean(0), label="mean over the flights")
agreement.set(xlabel="seconds", ylim=(0, 12), title="the pose's NEES")
agreement.legend(loc="lower left")
pictures.save(above, arguments.output)
