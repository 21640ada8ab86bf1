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
from beside_ceres import CLOSE
from bundle_adjustment import generate
from pose_graphs import timed

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("program")
    parser.add_argument("--cameras", type=int, default=2000)
    parser.add_argument("--arc", type=int)
    parser.add_argument("--solvers", nargs="*", default=["ITERATIVE_SCHUR", "SPARSE_SCHUR"])
    parser.add_argument("--patience", type=float, default=600, help="seconds for each of those")
    arguments = parser.parse_args()
    cameras = arguments.cameras
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scene.txt")
        generate(path, cameras, 250 * cameras, arc=arguments.arc or cameras)
        seconds, result = timed(factor.read(path).optimize)
        goal = (1 + CLOSE) * result.cost
        print(f"ours: {result.reason} at {result.cost:.9g}, in {result.iterations} steps", end=" ")
        print(f"and {seconds:.1f} s", flush=True)
        steps = next(k for k, cost in enumerate(result.history) if cost <= goal)
        del result
        graph = factor.read(path)
        seconds, result = timed(lambda: graph.optimize(max_iterations=steps))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"ours: {seconds:.1f} s, {steps} steps, cost {result.cost:.9g}; peak {peak:.1f} GiB")
        for solver in arguments.solvers:
            command = [arguments.program, path, str(torch.get_num_threads()), repr(goal), solver]
            try:
                report = subprocess.check_output(command, timeout=arguments.patience)
            except subprocess.TimeoutExpired:
                print(f"{solver}: not there after {arguments.patience:.0f} s", flush=True)
                continue
            peer, peer_steps, cost = map(float, report.split())
            verdict = f"{peer / seconds:.1f} times ours" if cost <= goal else "it stopped short"
            print(f"{solver}: {peer:.1f} s, {peer_steps:.0f} steps, cost {cost:.9g}; {verdict}")


if __name__ == "__main__":
    main()
