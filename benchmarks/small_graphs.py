"""What compiled factors are for: small graphs beside GTSAM, custom factors, and a solver layer.

python benchmarks/small_graphs.py [--baseline FOLDER] [--file GRAPH] [--only WORD]

FOLDER holds another copy of the package, such as an earlier release, to be timed in a process of its
own. GRAPH is a file to be solved too.
"""

import argparse
import copy
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cache, partial

import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

F64, SIGMA = torch.float64, 0.05
# The contestants take turns, so that a drift in the machine's speed reaches all alike.
TURNS, SECONDS_A_TURN = 7, 0.06


def median_ms(call: Callable) -> float:
    call()
    times: list[float] = []
    while sum(times) < SECONDS_A_TURN:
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

    def solve_changed(self) -> Callable:
        """A graph keeps its tensors by reference. GTSAM's factors have to be made anew."""
        built, lengths = self.ours(), self.measured.t.numpy()

        def call() -> None:
            lengths[:] += 1e-9
            built.optimize(initialize=False)

        return call

    def solve_shuffled(self) -> Callable:
        """With the factors in another order each time, no graph can take over another's analysis."""
        walks = [copy.copy(self) for _ in range(50)]
        for walk in walks:
            order = torch.randperm(len(self.first))
            walk.first, walk.second = self.first[order], self.second[order]
            walk.measured = self.measured[order]
        turn = itertools.cycle(walks)
        return lambda: next(turn).ours().optimize(initialize=False)


def perspective_n_points(graphs: int = 64, count: int = 20, initialize: bool = True) -> Callable:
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
        graph.optimize(initialize=initialize)[camera].vector().square().sum().backward()

    return forward_and_backward


def cases(file: str | None) -> dict[str, dict[str, Callable]]:
    """What makes each contestant's call. The baseline's is made as ours is."""
    found: dict[str, dict[str, Callable]] = {}
    for count in (10, 100, 2500):
        walk = Walk(count)
        found[f"{count} poses, solved again"] = {
            "ours": partial(walk.solve, again=True),
            "custom": partial(walk.solve, again=True, custom=True),
            "GTSAM": partial(walk.in_gtsam, again=True),
        }
    # There GTSAM's Gauss-Newton gives up at a step that raises the cost.
    del found["2500 poses, solved again"]["GTSAM"]
    walk = Walk(10)
    found["10 poses, solved again with new measurements"] = {
        "ours": walk.solve_changed,
        "GTSAM": partial(walk.in_gtsam, again=False),
    }
    found["10 poses, built and solved"] = {
        "ours": partial(walk.solve, again=False),
        "GTSAM": partial(walk.in_gtsam, again=False),
    }
    found["10 poses, built and solved, each of a new shape"] = {
        "ours": walk.solve_shuffled,
        "GTSAM": partial(walk.in_gtsam, again=False),
    }
    found["64 PnP problems, forward and backward"] = {"ours": perspective_n_points}
    found["64 PnP problems, with initialize=False"] = {
        "ours": partial(perspective_n_points, initialize=False)
    }
    if file:
        found[os.path.basename(file)] = {"ours": lambda: from_scratch(file)}
    return found


def from_scratch(file: str) -> Callable:
    """A graph keeps its ordering, so each solve gets one that has not been solved."""
    graphs = [factor.read(file) for _ in range(3 * TURNS)]
    return lambda: graphs.pop().optimize()


def serve(chosen: dict[str, dict[str, Callable]]) -> None:
    """As the baseline: take a turn at each case that is named on the standard input."""
    make = cache(lambda name: chosen[name]["ours"]())
    for name in sys.stdin:
        print(median_ms(make(name.strip())), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--baseline", "--file"):
        parser.add_argument(option)
    parser.add_argument("--only", default="", help="the cases that have this in their name")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    chosen = {name: case for name, case in cases(options.file).items() if options.only in name}
    if options.serve:
        return serve(chosen)
    baseline = options.baseline and subprocess.Popen(
        [sys.executable, *sys.argv, "--serve"],
        env={**os.environ, "PYTHONPATH": options.baseline},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def baselines_turn(name: str) -> float:
        print(name, file=baseline.stdin, flush=True)
        return float(baseline.stdout.readline())

    columns = ["ours", "custom", "GTSAM", "baseline"]
    print(f"Milliseconds, medians, on {torch.get_num_threads()} threads.\n")
    print(f"| work | {' | '.join(columns)} |\n{'| --- ' * 5}|")
    for name, makers in chosen.items():
        turns = {who: partial(median_ms, make()) for who, make in makers.items()}
        if baseline:
            turns["baseline"] = partial(baselines_turn, name)
        rounds = [{who: turn() for who, turn in turns.items()} for _ in range(TURNS)]
        medians = {who: f"{statistics.median(x[who] for x in rounds):.3g}" for who in turns}
        print(f"| {name} | {' | '.join(medians.get(who, '') for who in columns)} |", flush=True)
    if baseline:
        baseline.communicate()


if __name__ == "__main__":
    main()
