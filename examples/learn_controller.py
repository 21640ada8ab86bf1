"""Learn a controller's weights and its torque limit from demonstrations, through the bounded solve.

The demonstrations are the torques with which another controller brings a pendulum to rest. Only the
ratios of weights matter, so that of the torque stays at 1.
"""

import pictures
import torch

from torch_mlu_cross import factor

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
arguments = pictures.parse(__doc__, "learn_controller", 60, "training steps")
DT, HORIZON, NOISE = 0.1, 20, 0.02
NAMES, TRUTH = ("angle's weight", "rate's weight", "torque limit"), torch.tensor([30, 2, 1.5])


def pendulum(state, torque):
    angle, rate = state
    rate = rate + DT * (torque[0] - 4 * angle.sin())
    return torch.stack([angle + DT * rate, rate])


def torques(parameters, starts):
    """The plan from each start, as (starts, HORIZON)."""
    graph = factor.Graph(batch=len(starts))
    x, u = graph.add_vectors(HORIZON + 1, dim=2), graph.add_vectors(HORIZON, dim=1)
    graph.constrain(factor.prior(x[0], starts))
    graph.constrain(factor.dynamics(pendulum, x[:-1], u, x[1:]))
    graph.constrain(u, lower=-parameters[2], upper=parameters[2])
    graph.add(factor.quadratic_cost(x, parameters[:2].diag()))
    graph.add(factor.quadratic_cost(u, [[1.0]]))
    return graph.optimize()[u][..., 0]


def error(parameters, starts, shown):
    return (torques(parameters, starts) - shown).square().mean().sqrt()


training, held_out = 2 * torch.rand(2, 32, 2) - 1
shown = torques(TRUTH, training) + NOISE * torch.randn(32, HORIZON)
logs = torch.tensor([3.0, 10.0, 0.7]).log().requires_grad_()
# Short steps, as a limit that has grown out of reach has no gradient to bring it back.
optimizer, path = torch.optim.Adam([logs], lr=0.2, betas=(0.5, 0.9)), [logs.detach().exp()]
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.size)
for _ in range(arguments.size):
    optimizer.zero_grad()
    error(logs.exp(), training, shown).backward()
    optimizer.step()
    schedule.step()
    path.append(logs.detach().exp())

expected = torques(TRUTH, held_out)
before, after = (error(parameters, held_out, expected) for parameters in (path[0], path[-1]))
print(
    f"held-out RMS error {before:.3f} -> {after:.3f}; "
    f"the parameters are within {100 * (path[-1] / TRUTH - 1).abs().max():.1f}% of the true ones"
)

left, right = pictures.panels(2)
for name, values, truth in zip(NAMES, torch.stack(path).T, TRUTH, strict=True):
    (line,) = left.semilogy(values, ".-", label=name)
    left.axhline(truth, color=line.get_color(), linestyle="--", linewidth=1)
left.set(xlabel="training step", title="learnt, and true (dashed)")
left.legend()
times, which = DT * torch.arange(HORIZON), expected.abs().sum(1).argmax()
right.plot(times, expected[which], color="0.75", linewidth=5, label="demonstrator")
right.plot(times, torques(path[0], held_out)[which], color="tab:red", label="before training")
right.plot(times, torques(path[-1], held_out)[which], color="black", label="after")
right.set(xlabel="time, s", ylabel="torque", title="a held-out start")
right.legend()
pictures.save(left, arguments.output)
