"""The time to plan a 7-joint arm's way round obstacles, beside another copy of the package.

python benchmarks/arm_speed.py [--baseline FOLDER]

FOLDER holds that copy, such as an earlier release. It runs in a process of its own, and the two take
turns. The problem uses only what the first release had: round links, and limits as penalties.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import torch

from torch_mlu_cross import factor

STATES, SECONDS = 32, 4.0
LIMITS = [2.9, 2.0, 2.9, 2.5, 2.9, 2.0, 3.0]


def scene(seed: int) -> tuple[factor.DistanceGrid, torch.Tensor]:
    """Three balls, and a straight sweep of the arm that runs into them."""
    torch.manual_seed(seed)
    ticks = torch.linspace(-1.3, 1.3, 66)
    points = torch.stack(torch.meshgrid(ticks, ticks, ticks + 0.3, indexing="ij"), -1)
    centres = torch.tensor([[0.75, 0.0, 0.5], [0.55, 0.45, 0.2], [0.6, -0.35, 1.0]])
    centres += 0.04 * torch.randn(3, 3)
    distances = (points[..., None, :] - centres).norm(dim=-1).amin(-1) - 0.15
    ends = torch.tensor([[side, 0.8, 0, 1.0, 0, 0.5, 0] for side in (-1.4, 1.6)])
    start, goal = ends + 0.1 * torch.randn(2, 7)
    line = start.lerp(goal, torch.linspace(0, 1, STATES)[:, None])
    return factor.DistanceGrid(distances, [-1.3, -1.3, -1.0], 0.04), line


def plan(arm: factor.Arm, grid: factor.DistanceGrid, line: torch.Tensor) -> factor.Result:
    graph = factor.Graph()
    x = graph.add_vectors(torch.cat([line, 0 * line], 1))
    graph.fix(x[[0, -1]])
    graph.add(factor.smoothness(x[:-1], x[1:], SECONDS / (STATES - 1)))
    graph.add(factor.collision(x[:-1], x[1:], grid, arm, margin=0.06), sigmas=0.02)
    graph.add(factor.joint_limits(x, [-a for a in LIMITS], LIMITS, margin=0.05), sigmas=0.01)
    graph.add(factor.speed_limit(x, [1.7] * 7, margin=0.05, each=True), sigmas=0.01)
    return graph.optimize()


def timed(seed: int) -> dict:
    """A new arm, grid and graph, from building the graph to knowing that the plan is feasible."""
    axes = [[0, k % 2, 1 - k % 2] for k in range(7)]
    links = [[0, 0, length] for length in (0.18, 0.2, 0.2, 0.2, 0.2, 0.08, 0.08)]
    arm, (grid, line) = factor.Arm(axes, links, radius=0.06, base=[0, 0, 0.16]), scene(seed)
    start = time.perf_counter()
    result = plan(arm, grid, line)
    found = {"feasible": result.feasible, "cost": result.cost, "steps": result.iterations}
    return found | {"ms": 1e3 * (time.perf_counter() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--baseline", metavar="FOLDER")
    parser.add_argument("--scenes", type=int, default=10)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    if arguments.serve:
        for seed in sys.stdin:
            print(json.dumps(timed(int(seed))), flush=True)
        return

    from torch_mlu_cross.benchmark.timing import machine

    planners = {"this": timed}
    if arguments.baseline:
        other = subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            env={**os.environ, "PYTHONPATH": arguments.baseline},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

        def baseline(seed: int) -> dict:
            print(seed, file=other.stdin, flush=True)
            return json.loads(other.stdout.readline())

        planners["baseline"] = baseline
    print(machine())
    for planner in planners.values():
        planner(arguments.scenes)  # It compiles.
    times: dict[str, list[float]] = {name: [] for name in planners}
    for seed in range(arguments.scenes):
        for name, planner in planners.items():
            found = planner(seed)
            times[name].append(found["ms"])
            print(
                f"scene {seed} {name:9}{found['ms']:8.1f} ms {found['steps']:4} steps, "
                f"cost {found['cost']:.6f}, feasible {found['feasible']}"
            )
    print(*(f"{name}: median {statistics.median(ms):.1f} ms." for name, ms in times.items()))
    if arguments.baseline:
        ratios = [theirs / ours for ours, theirs in zip(*times.values(), strict=True)]
        print(
            f"{statistics.geometric_mean(ratios):.1f} times as fast in geometric mean, "
            f"from {min(ratios):.1f} to {max(ratios):.1f}."
        )


if __name__ == "__main__":
    main()
