"""The robust mode beside GTSAM's GNC, on graphs with false loop closures and no vertex lines.

python benchmarks/false_loops.py GRAPH.g2o [--seeds 5] [--no-gtsam]

One false closure is added for every ten true ones: a real measurement between two random poses.
"""

import argparse
import random
import tempfile
from pathlib import Path

import gtsam
import torch
from pose_graphs import load_in_gtsam, timed

from torch_mlu_cross import factor


def with_false_loops(path: Path, seed: int) -> tuple[str, set[tuple[int, int]]]:
    rng = random.Random(seed)
    edges = [line.split() for line in path.read_text().splitlines() if line.startswith("EDGE")]
    ids = sorted({int(one) for edge in edges for one in edge[1:3]})
    loops = [edge for edge in edges if abs(int(edge[1]) - int(edge[2])) != 1]
    false = set()
    while len(false) < len(loops) // 10:
        first, second = rng.sample(ids, 2)
        if abs(first - second) != 1 and (first, second) not in false:
            false.add((first, second))
            edges.append([loops[0][0], str(first), str(second), *rng.choice(loops)[3:]])
    return "".join(" ".join(edge) + "\n" for edge in edges), false


def distance(poses: factor.Pose, clean: factor.Pose) -> float:
    """RMS between positions, each seen from its first pose."""
    return float(((poses - poses[0]).t - (clean - clean[0]).t).square().sum(1).mean().sqrt())


def gtsam_gnc(graph: factor.Graph) -> tuple[float, factor.Pose]:
    theirs, guess, _ = load_in_gtsam(graph)
    keys = [theirs.at(index).keys() for index in range(theirs.size())]
    settings = gtsam.GncLMParams()
    settings.setKnownInliers([i for i, own in enumerate(keys) if max(own) - min(own) <= 1])
    seconds, values = timed(lambda: gtsam.GncLMOptimizer(theirs, guess, settings).optimize())
    at = values.atPose3 if graph.guess()[graph.poses].dim == 3 else values.atPose2
    matrices = [torch.tensor(at(one).matrix()) for one in graph.poses.ids]
    return seconds, factor.Pose.from_matrix(torch.stack(matrices))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graph", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--no-gtsam", action="store_true")
    arguments = parser.parse_args()

    graph = factor.read(arguments.graph)
    clean = graph.optimize()[graph.poses]
    print("| seed | plain, m | robust, m | false kept | true lost | s | GTSAM GNC, m | s |")
    print("| --- " * 8 + "|")
    for seed in range(arguments.seeds):
        text, false = with_false_loops(arguments.graph, seed)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "graph.g2o").write_text(text)
            graph = factor.read(Path(folder, "graph.g2o"))
        seconds, result = timed(lambda graph=graph: graph.optimize(robust=True))
        plain = graph.optimize(max_iterations=20)
        rejected = {one.ids for one in result.rejected}
        cells = [f"{distance(r[graph.poses], clean):.2g}" for r in (plain, result)]
        cells += [len(false - rejected), len(rejected - false), f"{seconds:.2f}"]
        if not arguments.no_gtsam:
            seconds, poses = gtsam_gnc(graph)
            cells += [f"{distance(poses, clean):.2g}", f"{seconds:.1f}"]
        print(f"| {seed} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
