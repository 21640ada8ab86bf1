"""The solver in control and in training: LQR by length, the backward pass, batches, QR and reuse.

python benchmarks/solver_layer.py sphere2500.g2o
"""

import statistics
import sys

import torch
from pose_graphs import timed

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose
from torch_mlu_cross.factor.model.factors import measurement_of


def lqr(steps: int) -> factor.Graph:
    """A point mass in 3-D: six states and three inputs."""
    eye = torch.eye(3, dtype=torch.float64)
    graph = factor.Graph()
    x, u = graph.add_vectors(steps + 1, dim=6), graph.add_vectors(steps, dim=3)
    a, b = (
        torch.kron(torch.tensor(m).double(), eye) for m in ([[1, 0.1], [0, 1]], [[0.005], [0.1]])
    )
    graph.constrain(factor.prior(x[0], [1] * 6))
    graph.constrain(factor.linear_dynamics(x[:-1], u, x[1:], a, b))
    graph.add(factor.quadratic_cost(x, torch.eye(6)))
    graph.add(factor.quadratic_cost(u, eye))
    return graph


def median_ms(make_call, rounds: int = 7) -> float:
    make_call()()
    return 1e3 * statistics.median(timed(make_call())[0] for _ in range(rounds))


def backward_pass(path: str) -> None:
    times = []
    for _ in range(8):
        graph = factor.read(path)
        measured = measurement_of(graph.factors[0]).data["measured"].value
        measured.t.requires_grad_(), measured.phi.requires_grad_()
        forward, result = timed(graph.optimize)
        times.append((forward, timed(result[graph.poses].t.square().sum().backward)[0]))
    forward, backward = (1e3 * statistics.median(column) for column in zip(*times[1:], strict=True))
    plain = median_ms(lambda: factor.read(path).optimize)
    print(
        f"| backward pass, sphere2500 | {backward:.0f} ms; the solve takes {forward:.0f} with a "
        f"gradient wanted, and {plain:.0f} without |"
    )
    by_qr = median_ms(lambda: lambda g=factor.read(path): g.optimize(elimination="qr"), 3)  # noqa: B008
    print(f"| sphere2500 by QR | {by_qr:,.0f} ms |")


def ring(measured: Pose) -> None:
    graph = factor.Graph(batch=len(measured) if len(measured.shape) == 2 else None)
    x = graph.add_poses(20, dim=2)
    graph.add(factor.between(x, x[[*range(1, 20), 0]], measured), sigmas=0.05)
    graph.optimize()


def solving_again() -> None:
    torch.manual_seed(0)
    steps = Pose(*0.3 * torch.randn(2, 1000, 3, dtype=torch.float64))
    whole, singly = graphs = factor.Graph(), factor.Graph()
    x, y = (graph.add_poses(1001, dim=3) for graph in graphs)
    whole.add(factor.between(x[:-1], x[1:], steps), sigmas=0.1)
    for k, step in enumerate(steps):
        singly.add(factor.between(y[k], y[k + 1], step), sigmas=0.1)
    rounds = [[timed(graph.optimize)[0] for graph in graphs] for _ in range(31)]
    in_one, in_many = (1e3 * statistics.median(column) for column in zip(*rounds, strict=True))
    print(
        f"| 1,000 factors solved again | {in_one:.1f} ms if they came in one call, {in_many:.1f} if "
        f"singly: {in_many / in_one:.2f} times |"
    )


def main() -> None:
    print("| case | median |\n| --- | --- |")
    short, long = (median_ms(lambda steps=steps: lqr(steps).optimize) for steps in (1000, 10_000))
    print(
        f"| LQR, 1,000 and 10,000 steps | {short:.0f} and {long:.0f} ms: {long / short:.1f} times |"
    )
    backward_pass(sys.argv[1])
    solving_again()
    torch.manual_seed(0)
    error = 0.05 * torch.randn(256, 20, 3, dtype=torch.float64)
    measured = Pose(torch.pi / 10, [1, 0]) + Pose(error[..., 2:], error[..., :2])
    at_once = median_ms(lambda: lambda: ring(measured))
    looped = median_ms(lambda: lambda: [ring(one) for one in measured], 3)
    print(
        f"| 256 graphs of 20 poses | {at_once:.0f} ms as a batch, {looped:,.0f} in a loop: "
        f"{looped / at_once:.0f} times |"
    )


if __name__ == "__main__":
    main()
