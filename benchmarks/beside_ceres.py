"""Bundle adjustment beside Ceres: the time that each takes to come within 1e-4 of the best cost.

c++ -O3 -DNDEBUG -std=c++17 $(pkg-config --cflags eigen3) benchmarks/ceres_peer.cc \\
    -lceres -lglog -o ceres_peer
python benchmarks/beside_ceres.py ./ceres_peer BAL_FILE... [--method METHOD]

Both start from a loaded problem, use as many threads as torch does, and report their time at the end
of the first step that is close enough. "Returned" is the whole of a call that stops there, with the
further elimination that checks for convergence.
"""

import argparse
import statistics
import subprocess
import time
from pathlib import Path

import torch
from pose_graphs import PHASES, timed

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine

CLOSE = 1e-4


def run_ceres(program: str, path: Path, cost: float) -> tuple[float, ...]:
    """Its seconds, steps and cost, when it has reached `cost` or has converged."""
    command = [program, str(path), str(torch.get_num_threads()), repr(cost)]
    return tuple(map(float, subprocess.check_output(command, text=True).split()))


def by_steps(graph: factor.Graph, **options) -> tuple[float, list[float], factor.Result]:
    """The seconds of the whole call, those until the end of each step, and the result."""
    stamps = []

    def solve():
        stamps.append(time.perf_counter())
        return graph.optimize(progress=lambda _: stamps.append(time.perf_counter()), **options)

    seconds, result = timed(solve)
    return seconds, [stamp - stamps[0] for stamp in stamps], result


def compare(program: str, path: Path, rounds: int, options: dict) -> None:
    history = [float(cost) for cost in factor.read(path).optimize(**options).history]
    goal = (1 + CLOSE) * min(history[-1], run_ceres(program, path, 0.0)[2])
    steps = next((k for k, cost in enumerate(history) if cost <= goal), None)
    ours, theirs = [], []
    for _ in range(rounds):
        limit = len(history) if steps is None else steps
        ours.append(by_steps(factor.read(path), max_iterations=limit, **options))
        theirs.append(run_ceres(program, path, goal))
    whole, (*_, seconds), result = sorted(ours, key=lambda run: run[1][-1])[rounds // 2]
    peer, (_, peer_steps, peer_cost) = statistics.median(run[0] for run in theirs), theirs[0]
    speedup = "we miss" if steps is None else "it misses" if peer_cost > goal else peer / seconds
    cells = [path.name, speedup if isinstance(speedup, str) else f"{speedup:.1f}"]
    cells += [f"{x * 1e3:,.0f}" for x in (seconds, whole)]
    cells += [str(result.iterations), f"{result.cost:.7g}"]
    cells += [f"{peer * 1e3:,.0f}", f"{peer_steps:.0f}", f"{peer_cost:.7g}"]
    cells += [f"{result.seconds.get(phase, 0) * 1e3:,.0f}" for phase in PHASES]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("program")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--method")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    options = {"method": arguments.method} if arguments.method else {}
    print(f"{machine()}. Milliseconds, medians of {arguments.rounds}.\n")
    headings = [
        "problem",
        "speed-up",
        "ours",
        "returned",
        "steps",
        "cost",
        "Ceres",
        "steps",
        "cost",
    ]
    headings += PHASES
    print(f"| {' | '.join(headings)} |\n{'| --- ' * len(headings)}|")
    for path in arguments.files:
        compare(arguments.program, path, arguments.rounds, options)


if __name__ == "__main__":
    main()
