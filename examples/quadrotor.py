"""A quadrotor tracks a climbing circle by model-predictive control, its dynamics a hard constraint."""

import statistics
import time

import pictures
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

torch.set_default_dtype(torch.float64)
arguments = pictures.parse(__doc__, "quadrotor", 120, "control steps")
DT, HORIZON, GRAVITY = 0.05, 20, 9.81
INERTIA, UP = torch.tensor([0.01, 0.012, 0.02]), torch.tensor([0.0, 0.0, 1.0])


def fly(state, control):
    """One step. A state is position, rotation vector, velocity and body rate; the mass is 1 kg."""
    position, phi, velocity, omega = state.split(3)
    thrust, torque = control[0], control[1:]
    attitude = Pose(phi, 0 * position)
    velocity = velocity + DT * (attitude.transform(thrust * UP) - GRAVITY * UP)
    omega = omega + DT * (torque - torch.ops.mlu.cross(omega, INERTIA * omega, 0)) / INERTIA
    attitude = attitude + Pose(DT * omega, 0 * position)
    return torch.cat([position + DT * velocity, attitude.phi, velocity, omega])


def reference(step):
    t = DT * (step + torch.arange(HORIZON + 1))
    path = torch.stack([2 * t.cos(), 2 * t.sin(), 0.3 * t], 1)
    speed = torch.stack([-2 * t.sin(), 2 * t.cos(), 0.3 + 0 * t], 1)
    return torch.cat([path, 0 * path, speed, 0 * path], 1)


state, hover = torch.zeros(12), torch.tensor([GRAVITY, 0, 0, 0])
state[0] = 1.5
graph = factor.Graph()
x = graph.add_vectors(state.expand(HORIZON + 1, -1).clone(), name="state")
u = graph.add_vectors(hover.expand(HORIZON, -1), name="control")
now = graph.constrain(factor.prior(x[0], state))
graph.constrain(factor.dynamics(fly, x[:-1], u, x[1:]))
weights = torch.tensor([20, 1, 1, 0.1]).repeat_interleave(3).diag()
tracking = graph.add(factor.quadratic_cost(x, weights, reference(0)))
graph.add(factor.quadratic_cost(u, torch.tensor([0.1, 20, 20, 20]).diag(), hover))

plan, flown, seconds, violations, iterations = graph.optimize(), [], [], [], []
for step in range(arguments.size):
    flown.append(state[:3])
    started = time.perf_counter()
    now.update(value=state)
    tracking.update(value=reference(step))
    shifted = plan.replace(x[:-1], plan[x[1:]]).replace(u[:-1], plan[u[1:]])
    plan = graph.optimize(shifted, tolerance=1e-6)
    seconds.append(time.perf_counter() - started)
    if not plan.converged:
        raise SystemExit(f"step {step}: {plan.message}")
    violations.append(plan.violation)
    iterations.append(plan.iterations)
    state = fly(state, plan[u[0]])

flown, wanted = (
    torch.stack(flown),
    torch.stack([reference(k)[0, :3] for k in range(arguments.size)]),
)
misses = (flown - wanted).norm(dim=1)
print(
    f"median {statistics.median(seconds) * 1e3:.0f} ms and {statistics.median(iterations):.0f} "
    f"iterations a step; largest violation {max(violations):.1e}; final miss {misses[-1]:.3f} m"
)
left, right = pictures.panels(2)
left.plot(*wanted[:, :2].T, color="0.75", linewidth=4, label="reference")
left.plot(*flown[:, :2].T, color="tab:blue", label="flown")
left.set(aspect="equal", xlabel="x, m", ylabel="y, m")
left.legend(loc="center")
right.plot(DT * torch.arange(len(misses)), misses)
right.set(xlabel="time, s", ylabel="distance from the reference, m", ylim=(0, None))
pictures.save(right, arguments.output)
