"""A generated scene of 2,000 cameras and 500,000 points, beside each of Ceres' Schur solvers.

python benchmarks/large_scene.py ./ceres_peer [--arc N] [--cameras N] [--solvers NAME...]

`beside_ceres.py` says how to build `ceres_peer`. Each point is seen by five cameras among `--arc`
neighbours on a ring: a short arc is like a video, and all of the ring like a photo collection.
Both sides start from a loaded problem, and are timed to within 1e-4 of our converged cost.
"""

import argparse
import resource
import subprocess
import tempfile
from pathlib import Path

import torch
from beside_ceres import CLOSE, by_steps
from bundle_adjustment import generate

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine


def run_ours(path: Path) -> tuple[float, float]:
    """The seconds until it was close, and the converged cost."""
    whole, stamps, result = by_steps(factor.read(path))
    steps = next(k for k, cost in enumerate(result.history) if cost <= (1 + CLOSE) * result.cost)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"ours: {stamps[steps]:.1f} s, {steps} steps; {result.reason} at {result.cost:.9g} after "
        f"{whole:.1f} s and {result.iterations} steps; peak {peak:.1f} GiB",
        flush=True,
    )
    return stamps[steps], result.cost


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("program")
    parser.add_argument("--cameras", type=int, default=2000)
    parser.add_argument("--arc", type=int)
    parser.add_argument("--solvers", nargs="*", default=["ITERATIVE_SCHUR", "SPARSE_SCHUR"])
    parser.add_argument("--patience", type=float, default=600, help="seconds for each of those")
    parser.add_argument("--keep", type=Path, help="a file for the scene, made only if it is absent")
    parser.add_argument("--cost", type=float, help="our converged cost, to time Ceres alone")
    arguments = parser.parse_args()
    cameras, ours, cost = arguments.cameras, None, arguments.cost
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.keep or Path(folder, "scene.txt")
        if not path.exists():
            generate(path, cameras, 250 * cameras, arc=arguments.arc or cameras)
        if cost is None:
            ours, cost = run_ours(path)
        goal = (1 + CLOSE) * cost
        for solver in arguments.solvers:
            command = [arguments.program, path, str(torch.get_num_threads()), repr(goal), solver]
            try:
                report = subprocess.check_output(command, timeout=arguments.patience)
            except subprocess.TimeoutExpired:
                print(f"{solver}: not there after {arguments.patience:.0f} s", flush=True)
                continue
            peer, steps, reached = map(float, report.split())
            ratio = f"; {peer / ours:.1f} times ours" if ours else ""
            verdict = ratio if reached <= goal else "; it stopped short"
            print(f"{solver}: {peer:.1f} s, {steps:.0f} steps, cost {reached:.9g}{verdict}")


if __name__ == "__main__":
    main()
