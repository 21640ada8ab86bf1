"""A quadrotor tracks a climbing circle by model-predictive control, within its motors' limits."""

import statistics
import time

import pictures
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

torch.set_default_dtype(torch.float64)
arguments = pictures.parse(__doc__, "quadrotor", 120, "control steps")
DT, HORIZON, GRAVITY = 0.05, 20, 9.81
# The thrust in N, and then the three torques in N m.
LOWER, UPPER = torch.tensor([8.0, -0.05, -0.05, -0.05]), torch.tensor([12.0, 0.05, 0.05, 0.05])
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
graph.constrain(u, lower=LOWER, upper=UPPER)
weights = torch.tensor([20, 1, 1, 0.1]).repeat_interleave(3).diag()
tracking = graph.add(factor.quadratic_cost(x, weights, reference(0)))
graph.add(factor.quadratic_cost(u, torch.tensor([0.1, 20, 20, 20]).diag(), hover))

plan, flown, inputs, seconds, violations = graph.optimize(), [], [], [], []
for step in range(arguments.size):
    flown.append(state[:3])
    path, started = reference(step), time.perf_counter()
    now.update(value=state)
    tracking.update(value=path)
    shifted = plan.replace(x[:-1], plan[x[1:]]).replace(u[:-1], plan[u[1:]])
    plan = graph.optimize(shifted)
    seconds.append(time.perf_counter() - started)
    if not plan.converged:
        raise SystemExit(f"step {step}: {plan.message}")
    violations.append(plan.violation)
    inputs.append(plan[u[0]])
    state = fly(state, inputs[-1])

flown, inputs = torch.stack(flown), torch.stack(inputs)
wanted = torch.stack([reference(step)[0, :3] for step in range(arguments.size)])
room = torch.minimum(inputs - LOWER, UPPER - inputs)
print(
    f"median {statistics.median(seconds) * 1e3:.1f} ms a step; largest violation "
    f"{max(violations):.1e}; final miss {(flown - wanted)[-1].norm():.3f} m\n"
    f"the thrust is at a limit in {(room[:, 0] < 1e-9).sum()} steps and a torque in "
    f"{(room[:, 1:] < 1e-9).any(1).sum()}; {(room < 0).sum()} inputs are past one"
)

above, thrust, torques = pictures.panels(3)
above.plot(*wanted[:, :2].T, color="0.75", linewidth=4, label="reference")
above.plot(*flown[:, :2].T, color="tab:blue", label="flown")
above.set(aspect="equal", xlabel="x, m", ylabel="y, m")
above.legend(loc="center")
times = DT * torch.arange(len(inputs))
thrust.step(times, inputs[:, 0], where="post")
torques.step(times, inputs[:, 1:], where="post", label=["roll", "pitch", "yaw"])
for axes, entry, name in ((thrust, 0, "thrust, N"), (torques, 1, "torque, N m")):
    limits = [LOWER[entry], UPPER[entry]]
    axes.hlines(limits, 0, times[-1], "0.4", "dashed", linewidth=1, label="limits")
    axes.set(xlabel="time, s", ylabel=name)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.07))
pictures.save(above, arguments.output)
