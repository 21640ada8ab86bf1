"""`factor` beside GTSAM's Gauss-Newton, from a loaded graph to its optimum.

python benchmarks/pose_graphs.py FOLDER

FOLDER holds the SE-Sync data sets named below.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gtsam

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine

NAMES = ["intel", "manhattan", "city10000", "sphere2500", "parking-garage", "torus3D"]
PHASES = ["set-up", "ordering and analysis", "initialisation", "linearisation", "elimination"]
ROUNDS = 7


def timed(call: Callable):
    time.sleep(0.05)  # Lets the last contestant's threads stop spinning.
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def load_in_gtsam(graph: factor.Graph):
    """Through a file of ours, so that GTSAM has a guess even where the original has no vertices."""
    in_space = graph.guess()[graph.poses].dim == 3
    with tempfile.TemporaryDirectory() as folder:
        factor.write(Path(folder, "graph.g2o"), graph)
        theirs, guess = gtsam.readG2o(str(Path(folder, "graph.g2o")), in_space)
    first = graph.poses.ids[0]
    noise = gtsam.noiseModel.Isotropic.Sigma(6 if in_space else 3, 1e-6)
    if in_space:
        theirs.addPriorPose3(first, guess.atPose3(first), noise)
    else:
        theirs.addPriorPose2(first, guess.atPose2(first), noise)
    return theirs, guess, gtsam.InitializePose3.initialize if in_space else gtsam.lago.initialize


def compare(path: Path) -> float:
    theirs, guess, initialize = load_in_gtsam(factor.read(path))
    routes = {
        "guess": lambda: gtsam.GaussNewtonOptimizer(theirs, guess).optimize(),
        "initialised": lambda: gtsam.GaussNewtonOptimizer(theirs, initialize(theirs)).optimize(),
    }
    optimum = factor.read(path).optimize().cost
    # GTSAM's residual is a little different, so its optimum is too.
    for name, route in list(routes.items()):
        try:
            if theirs.error(route()) > 1.01 * optimum:
                del routes[name]
        except (RuntimeError, ValueError):
            del routes[name]

    reads, ours, times = [], [], {name: [] for name in routes}
    for _ in range(ROUNDS):
        seconds, graph = timed(lambda: factor.read(path))
        reads.append(seconds)
        ours.append(timed(graph.optimize))
        for name, route in routes.items():
            times[name].append(timed(route)[0])
    medians = {name: statistics.median(each) for name, each in times.items()}
    seconds, result = sorted(ours, key=lambda pair: pair[0])[ROUNDS // 2]
    speedup = min(medians.values()) / seconds
    cells = [seconds, medians.get("guess"), medians.get("initialised")]
    cells += [*(result.seconds[phase] for phase in PHASES), statistics.median(reads)]
    cells = ["misses" if cell is None else f"{cell * 1e3:,.0f}" for cell in cells]
    print(f"| {path.stem} | {speedup:.1f} | {' | '.join(cells)} |", flush=True)
    return speedup


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    print(f"{machine()}. Milliseconds, medians of {ROUNDS}.\n")
    print(
        f"| graph | speed-up | ours | GTSAM, guess | GTSAM, initialised | {' | '.join(PHASES)} | read |"
    )
    print("| --- " * (len(PHASES) + 6) + "|")
    speedups = [compare(Path(sys.argv[1], f"{name}.g2o")) for name in NAMES]
    print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.2f} times as fast.")


if __name__ == "__main__":
    main()
