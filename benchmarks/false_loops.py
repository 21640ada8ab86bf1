"""The robust mode beside GTSAM's GNC, on graphs with false loop closures and no vertex lines.

python benchmarks/false_loops.py GRAPH... [--cases 10% groups 50% 90%] [--seeds 3]
    [--sigma-scale 1] [--no-gtsam]

A false closure is a real measurement put between two random poses, and a case gives their share of
all closures. In `groups` they are 10%, in runs of ten that agree with each other and with the
odometry at both ends, as when one corridor is taken for another. A run succeeds if it lands within
1 cm RMS of the clean graph's solution.
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

import gtsam
import torch
from pose_graphs import load_in_gtsam, timed

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

# The share of closures that are false, and how many of them agree with each other.
CASES = {"none": (0.0, 1), "10%": (0.1, 1), "groups": (0.1, 10), "50%": (0.5, 1), "90%": (0.9, 1)}
SUCCESS = 0.01


def as_pose(words: list[str], dim: int) -> Pose:
    numbers = torch.tensor([float(word) for word in words], dtype=torch.float64)
    if dim == 2:
        return Pose(numbers[2:3], numbers[:2])
    return Pose.from_quaternion_xyzw(numbers[3:7], numbers[:3])


def as_words(pose: Pose) -> list[str]:
    turn = pose.phi if pose.dim == 2 else pose.quaternion_xyzw()
    return [repr(number) for number in pose.t.tolist() + turn.tolist()]


def with_false_loops(
    graph: factor.Graph, clean: Pose, case: str, seed: int, scale: float = 1.0
) -> factor.Graph:
    """And with every sigma multiplied by `scale`."""
    rng, (share, run), ids = random.Random(seed), CASES[case], graph.poses.ids
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.g2o")
        factor.write(path, graph)
        edges = [line.split() for line in path.read_text().splitlines() if line.startswith("EDGE")]
        loops = [edge for edge in edges if abs(int(edge[1]) - int(edge[2])) != 1]
        wanted = len(edges) + len(loops) * share / (1 - share)
        while len(edges) < wanted:
            i, j = rng.sample(range(len(ids) - run + 1), 2)
            if abs(i - j) <= run:
                continue
            tag, _, _, *words = rng.choice(loops)
            edges.append([tag, str(ids[i]), str(ids[j]), *words])
            for k in range(1, run):
                mistaken = clean[i] + as_pose(words, clean.dim) + (clean[j + k] - clean[j])
                seen = as_words(mistaken - clean[i + k])
                edges.append([tag, str(ids[i + k]), str(ids[j + k]), *seen, *words[len(seen) :]])
        noise = 3 + len(as_words(clean[0]))
        for edge in edges:
            edge[noise:] = [repr(float(word) / scale**2) for word in edge[noise:]]
        path.write_text("".join(" ".join(edge) + "\n" for edge in edges))
        return factor.read(path)


def distance(poses: Pose, clean: Pose) -> float:
    """RMS between positions, each seen from its first pose."""
    return float(((poses - poses[0]).t - (clean - clean[0]).t).square().sum(1).mean().sqrt())


def ours(graph: factor.Graph, clean: Pose) -> tuple[float, float]:
    seconds, result = timed(lambda: graph.optimize(robust=True))
    return distance(result[graph.poses], clean), seconds


def gtsam_gnc(graph: factor.Graph, clean: Pose, probability: float) -> tuple[float, float]:
    """`probability` is that with which a true closure stays under GNC's threshold."""
    theirs, guess, _ = load_in_gtsam(graph)
    keys = [theirs.at(index).keys() for index in range(theirs.size())]
    settings = gtsam.GncLMParams()
    settings.setKnownInliers([i for i, own in enumerate(keys) if max(own) - min(own) <= 1])
    optimizer = gtsam.GncLMOptimizer(theirs, guess, settings)
    optimizer.setInlierCostThresholdsAtProbability(probability)
    seconds, values = timed(optimizer.optimize)
    at = values.atPose3 if clean.dim == 3 else values.atPose2
    matrices = [torch.tensor(at(one).matrix()) for one in graph.poses.ids]
    return distance(Pose.from_matrix(torch.stack(matrices)), clean), seconds


def best_gtsam_gnc(graph: factor.Graph, clean: Pose) -> tuple[float, float]:
    """With its default threshold and, as that drops one true closure in 100, then with a wide one."""
    first = gtsam_gnc(graph, clean, 0.99)
    return first if first[0] < SUCCESS else min(first, gtsam_gnc(graph, clean, 1 - 1e-6))


def cells(runs: list[tuple[float, float]]) -> list[str]:
    misses, seconds = zip(*runs, strict=True)
    successes = sum(miss < SUCCESS for miss in misses)
    return [f"{successes} of {len(runs)}", f"{statistics.median(seconds):.2g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graphs", type=Path, nargs="+")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[1:])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--sigma-scale", type=float, default=1.0)
    parser.add_argument("--no-gtsam", action="store_true")
    arguments = parser.parse_args()

    peer = [] if arguments.no_gtsam else ["GTSAM's GNC", "s", "only GTSAM"]
    print(f"| {' | '.join(['graph', 'false', 'robust mode', 's', *peer])} |")
    print("| --- " * (4 + len(peer)) + "|")
    for path in arguments.graphs:
        graph = factor.read(path)
        clean = graph.optimize()[graph.poses]
        for case in arguments.cases:
            graphs = [
                with_false_loops(graph, clean, case, seed, arguments.sigma_scale)
                for seed in range(arguments.seeds)
            ]
            own = [ours(one, clean) for one in graphs]
            row = [path.stem, case, *cells(own)]
            if peer:
                theirs = [best_gtsam_gnc(one, clean) for one in graphs]
                pairs = zip(own, theirs, strict=True)
                row += [*cells(theirs), str(sum(b[0] < SUCCESS <= a[0] for a, b in pairs))]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
