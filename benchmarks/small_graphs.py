"""What compiled factors are for: small graphs beside GTSAM, custom factors, and a solver layer.

python benchmarks/small_graphs.py [--baseline FOLDER] [--file GRAPH] [--only WORD]

FOLDER holds another copy of the package, such as an earlier release, to be timed in a process of its
own. GRAPH is a file to be solved too.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

F64, SIGMA = torch.float64, 0.05
# Each case runs for about this long, and at least three times.
SECONDS = 0.4


def median_ms(call: Callable) -> float:
    call()
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


class Walk:
    """Poses in 3-D with odometry, a loop closure at every third, and a guess near the truth."""

    def __init__(self, count: int) -> None:
        torch.manual_seed(0)
        truth = Pose(0.5 * torch.randn(count, 3, dtype=F64), torch.randn(count, 3).cumsum(0))
        pairs = [(k, k + 1) for k in range(count - 1)] + [
            (k, k + 5) for k in range(0, count - 5, 3)
        ]
        self.first, self.second = torch.tensor(pairs).T
        self.measured = (truth[self.second] - truth[self.first]) + self.noise(len(pairs))
        self.guess = truth + self.noise(count)

    @staticmethod
    def noise(count: int) -> Pose:
        return Pose(*SIGMA * torch.randn(2, count, 3, dtype=F64))

    def ours(self, custom: bool = False) -> factor.Graph:
        graph = factor.Graph()
        x = graph.add_poses(self.guess)
        a, b = x[self.first], x[self.second]
        if custom:
            graph.add(
                factor.custom(lambda a, b, z: (b - a) - z, a, b, z=self.measured), sigmas=SIGMA
            )
        else:
            graph.add(factor.between(a, b, self.measured), sigmas=SIGMA)
        graph.add(factor.prior(x[0], self.guess[0]), sigmas=SIGMA)
        return graph

    def in_gtsam(self, again: bool) -> Callable:
        import gtsam

        guess, measured = self.guess.matrix().numpy(), self.measured.matrix().numpy()
        edges = list(zip(self.first.tolist(), self.second.tolist(), measured, strict=True))

        def build():
            graph, values = gtsam.NonlinearFactorGraph(), gtsam.Values()
            noise = gtsam.noiseModel.Isotropic.Sigma(6, SIGMA)
            for key, matrix in enumerate(guess):
                values.insert(key, gtsam.Pose3(matrix))
            for a, b, matrix in edges:
                graph.add(gtsam.BetweenFactorPose3(a, b, gtsam.Pose3(matrix), noise))
            graph.addPriorPose3(0, values.atPose3(0), noise)
            return graph, values

        built = build()
        return lambda: gtsam.GaussNewtonOptimizer(*(built if again else build())).optimize()

    def solve(self, again: bool, custom: bool = False) -> Callable:
        built = self.ours(custom)
        return lambda: (built if again else self.ours(custom)).optimize(initialize=False)


def perspective_n_points(graphs: int = 64, count: int = 20) -> Callable:
    """Each graph finds a camera from known points. The gradient is by the pixels."""
    torch.manual_seed(0)
    points = torch.randn(graphs, count, 3, dtype=F64) + torch.tensor([0, 0, 8])
    pixels = 500 * points[..., :2] / points[..., 2:] + torch.randn(graphs, count, 2)
    pixels.requires_grad_()
    guess = Pose(*0.05 * torch.randn(2, graphs, 1, 3, dtype=F64))

    def forward_and_backward() -> None:
        graph = factor.Graph(batch=graphs)
        camera, known = graph.add_poses(guess), graph.add_vectors(points)
        graph.fix(known)
        graph.add(factor.reprojection(camera, known, [500, 0, 0], pixels))
        graph.optimize()[camera].vector().square().sum().backward()

    return forward_and_backward


def cases(file: str | None) -> dict[str, tuple[Callable, Callable | None]]:
    """What makes our call, and what makes GTSAM's."""
    found: dict[str, tuple[Callable, Callable | None]] = {}
    for count, again in ((10, True), (10, False), (100, True), (2500, True)):
        walk, name = (
            Walk(count),
            f"{count} poses, {'solved again' if again else 'built and solved'}",
        )
        found[name] = (lambda w=walk, a=again: w.solve(a), lambda w=walk, a=again: w.in_gtsam(a))
        if again:
            found[f"{name}, custom"] = (lambda w=walk: w.solve(True, custom=True), None)
    found["64 PnP problems, forward and backward"] = (perspective_n_points, None)
    if file:
        found[os.path.basename(file)] = (lambda: factor.read(file).optimize, None)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--baseline", "--file"):
        parser.add_argument(option)
    parser.add_argument("--only", default="", help="the cases that have this in their name")
    parser.add_argument("--json", action="store_true", help="print our times alone")
    options = parser.parse_args()
    chosen = {name: case for name, case in cases(options.file).items() if options.only in name}
    ours = {name: median_ms(make()) for name, (make, _) in chosen.items()}
    if options.json:
        return print(json.dumps(ours))
    baseline = {}
    if options.baseline:
        command = [sys.executable, *sys.argv, "--json"]
        printed = subprocess.check_output(
            command, env={**os.environ, "PYTHONPATH": options.baseline}
        )
        baseline = json.loads(printed)
    print(f"Milliseconds, medians, on {torch.get_num_threads()} threads.\n")
    print("| work | ours | GTSAM | baseline |\n| --- | --- | --- | --- |")
    for name, (_, peer) in chosen.items():
        cells = ours[name], peer and median_ms(peer()), baseline.get(name)
        print(f"| {name} | {' | '.join(f'{x:.3g}' if x else '' for x in cells)} |")


if __name__ == "__main__":
    main()
