"""`Smoother` beside GTSAM's iSAM2 and `BatchFixedLagSmoother`, driven from Python a pose at a time.

    python benchmarks/online.py graphs FILE.g2o ... [--plot PNG]
    python benchmarks/online.py window [--steps N]
    python benchmarks/online.py endurance [--steps N]

An update is timed from making its factors, of poses and information matrices, to having read the
newest pose. The two libraries take turns, a few hundred updates at a time, so that both meet the same
load on the machine.
"""

import argparse
import collections
import gc
import itertools
import os
import resource
import time
from pathlib import Path

import gtsam
import numpy as np
import torch

from torch_mlu_cross import factor
from torch_mlu_cross.factor import Pose

TURN = 250
CLOCKS = {"wall": time.perf_counter, "cpu": time.thread_time}


def edges_of(path):
    """For each pose the edges of which it is the later end: (i, j, pose's numbers, information)."""
    edges = collections.defaultdict(list)
    for line in Path(path).read_text("utf-8").splitlines():
        if line.startswith("EDGE"):
            tag, i, j, *numbers = line.split()
            stored, size = (3, 3) if tag == "EDGE_SE2" else (7, 6)
            numbers, upper = np.array(numbers, float), np.zeros((size, size))
            upper[np.triu_indices(size)] = numbers[stored:]
            edge = int(i), int(j), numbers[:stored], upper + np.triu(upper, 1).T
            edges[max(edge[:2])].append(edge)
    return [edges[k] for k in range(1, max(edges) + 1)]


class Ours:
    def __init__(self, steps, lag=None):
        self.dim = 2 if len(steps[0][0][2]) == 3 else 3
        self.steps = [[self.edge(*edge) for edge in own] for own in steps]
        self.graph = factor.Graph()
        self.smoother = factor.Smoother(self.graph, lag=lag)
        self.poses = {0: self.graph.add_poses(1, dim=self.dim)[0]}
        self.graph.add(factor.prior(self.poses[0], Pose.identity(self.dim)), sigmas=1e-3)
        self.smoother.update()

    def edge(self, i, j, z, information):
        pose = Pose(z[2], z[:2]) if self.dim == 2 else Pose.from_quaternion_xyzw(z[3:], z[:3])
        return i, j, pose, torch.from_numpy(information)

    def step(self, k):
        graph, poses = self.graph, self.poses
        poses[k] = graph.add_poses(1, dim=self.dim)[0]
        for i, j, measured, information in self.steps[(k - 1) % len(self.steps)]:
            graph.add(factor.between(poses[i], poses[j], measured), information=information)
        self.estimate = self.smoother.update()
        return self.estimate[poses[k]]


class Peer:
    """iSAM2 with its defaults or with QR, or else the fixed-lag smoother."""

    def __init__(self, steps, lag=None, qr=False):
        self.is_flat, self.lag = len(steps[0][0][2]) == 3, lag
        self.steps = [[self.edge(*edge) for edge in own] for own in steps]
        pose, prior, self.between = (
            (gtsam.Pose2, gtsam.PriorFactorPose2, gtsam.BetweenFactorPose2)
            if self.is_flat
            else (gtsam.Pose3, gtsam.PriorFactorPose3, gtsam.BetweenFactorPose3)
        )
        if lag:
            # It keeps the poses that are at most this old, which is one more than that.
            self.solver = gtsam.BatchFixedLagSmoother(lag - 1)
            self.read = self.solver.calculateEstimatePose2 if self.is_flat else self.pose3
        else:
            settings = gtsam.ISAM2Params()
            settings.setFactorization("QR" if qr else "CHOLESKY")
            self.solver = solver = gtsam.ISAM2(settings)
            self.read = (
                solver.calculateEstimatePose2 if self.is_flat else solver.calculateEstimatePose3
            )
        factors = gtsam.NonlinearFactorGraph()
        factors.add(
            prior(0, pose(), gtsam.noiseModel.Isotropic.Sigma(3 if self.is_flat else 6, 1e-3))
        )
        self.update(0, factors, pose())

    def pose3(self, key):
        return self.solver.calculateEstimate().atPose3(key)

    def edge(self, i, j, z, information):
        if self.is_flat:
            return i, j, gtsam.Pose2(*z), information
        pose = gtsam.Pose3(gtsam.Rot3.Quaternion(*np.roll(z[3:], 1) / np.linalg.norm(z[3:])), z[:3])
        return i, j, pose, np.roll(information, 3, (0, 1))

    def step(self, k):
        factors, guess = gtsam.NonlinearFactorGraph(), None
        for i, j, measured, information in self.steps[k - 1]:
            noise = gtsam.noiseModel.Gaussian.Information(information)
            factors.add(self.between(i, j, measured, noise))
            if abs(i - j) == 1:
                guess = self.last.compose(measured if i < j else measured.inverse())
        return self.update(k, factors, guess)

    def update(self, k, factors, guess):
        values = gtsam.Values()
        values.insert(k, guess)
        self.solver.update(factors, values, *([{k: float(k)}] if self.lag else []))
        self.last = self.read(k)
        return self.last


def in_turns(runners, count, clock):
    """Each runner's seconds for each update, and what it read."""
    seconds, read = np.zeros((len(runners), count)), [[] for _ in runners]
    # The collector stays on, but what loading and earlier runs have left is not this run's to pay for.
    gc.collect()
    for first in range(0, count, TURN):
        for runner, own, poses in zip(runners, seconds, read, strict=True):
            for k in range(first, min(first + TURN, count)):
                start = clock()
                pose = runner.step(k + 1)
                own[k] = clock() - start
                poses.append(pose.t.tolist() if isinstance(pose, Pose) else pose.translation())
    return seconds * 1e3, np.array(read)


def graphs(arguments):
    print(
        "| graph | ours, mean | iSAM2 | ratio | ours, 99th percentile | iSAM2 | cost over the optimum |"
    )
    print("| --- " * 7 + "|")
    runs, clock = {}, CLOCKS[arguments.clock]
    for path in arguments.files:
        steps, name = edges_of(path), Path(path).stem
        in_turns([Ours(steps)], min(500, len(steps)), clock)
        try:
            ours = Ours(steps)
            times, _ = in_turns([ours, Peer(steps)], len(steps), clock)
        except RuntimeError:  # An "indeterminate linear system".
            ours, name = Ours(steps), f"{name} (QR)"
            times, _ = in_turns([ours, Peer(steps, qr=True)], len(steps), clock)
        excess = ours.graph.cost(ours.estimate) / ours.graph.optimize().cost - 1
        runs[name], means, tails = times, times.mean(1), np.percentile(times, 99, axis=1)
        cells = [f"{x:.3g}" for x in (*means, means[1] / means[0], *tails)]
        print("|", " | ".join([name, *cells, f"{excess:.3%}"]), "|", flush=True)
    ratios = [times[1].mean() / times[0].mean() for times in runs.values()]
    print(
        f"\nTimes are in ms. The geometric mean of the ratios is {np.exp(np.log(ratios).mean()):.2f}."
    )
    if arguments.plot:
        plot(runs, arguments.plot)


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.6 * len(runs), 3.2), layout="constrained")
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    for axes, (name, times) in zip(panels, runs.items(), strict=True):
        for own, label, colour in zip(
            times[::-1], ("iSAM2", "Smoother"), ("C1", "C0"), strict=True
        ):
            axes.plot(own, ".", color=colour, markersize=1, alpha=0.25)
            parts = np.array_split(np.arange(len(own)), 40)
            axes.plot(
                [x.mean() for x in parts], [own[x].mean() for x in parts], colour, label=label
            )
        axes.set(title=name, xlabel="pose", yscale="log")
    panels[0].set_ylabel("ms an update (dots), and the mean")
    panels[0].legend(loc="upper left")
    figure.savefig(path, dpi=90)


def drive(count, dim):
    """A winding path. Each pose is matched with the last, and with the fifth before it."""
    generator, size = np.random.default_rng(0), 3 * dim - 3
    sigmas = np.array([0.02] * dim + [0.002] * (size - dim))
    truth = [Pose.identity(dim)]
    for turn in 0.1 * generator.standard_normal((count, size - dim)):
        truth.append(truth[-1] + Pose(turn, np.eye(dim)[0] / 2))
    truth, steps = Pose.stack(truth), [[] for _ in range(count)]
    for back in (1, 5):
        noise = sigmas * generator.standard_normal((count + 1 - back, size))
        z = (truth[back:] - truth[:-back]) + Pose(noise[:, dim:], noise[:, :dim])
        rows = z.vector() if dim == 2 else torch.cat([z.t, z.quaternion_xyzw()], 1)
        for i, row in enumerate(rows.numpy()):
            steps[i + back - 1].append((i, i + back, row, np.diag(sigmas**-2)))
    return steps


def window(arguments):
    print("| a window of 20 poses | ours, ms | GTSAM | ratio | farthest apart, mm |")
    print("| --- " * 5 + "|")
    for dim in (2, 3):
        steps, clock = drive(arguments.steps or 1000, dim), CLOCKS[arguments.clock]
        in_turns([Ours(steps, 20)], 50, clock)
        times, read = in_turns([Ours(steps, 20), Peer(steps, 20)], len(steps), clock)
        (ours, peer), apart = times.mean(1), np.linalg.norm(read[0] - read[1], axis=1).max()
        print(f"| {dim}-D | {ours:.3f} | {peer:.3f} | {peer / ours:.2f} | {1e3 * apart:.3f} |")


def endurance(arguments):
    count, clock = arguments.steps or 200_000, CLOCKS[arguments.clock]
    ours = Ours(drive(5, 3), 20)
    ahead = Pose([0, 0, 0.05], [0.5, 0, 0])
    fifth, generator = ahead + ahead + ahead + ahead + ahead, np.random.default_rng(0)
    noises = 0.002 * generator.standard_normal((997, 2, 6))
    pairs = [
        [z + Pose(x[:3], 10 * x[3:]) for z, x in zip((ahead, fifth), own, strict=True)]
        for own in noises
    ]
    information, measured = ours.steps[0][0][3], itertools.cycle(pairs)

    def seconds_for(runner, steps):
        start = clock()
        for _ in range(steps):
            k = max(runner.poses) + 1
            edges = zip((k - 1, k - 5), next(measured), strict=True)
            runner.steps = [[(i, k, z, information) for i, z in edges if i >= 0]]
            runner.step(k)
            runner.poses.pop(k - 5, None)
        return clock() - start

    print("| tenth | ms an update | against a young window | resident MiB |")
    print("| --- " * 4 + "|")
    for tenth in range(10):
        # A new window runs in between, and shows what is due to the machine's load.
        young = Ours(drive(5, 3), 20)
        seconds_for(young, 30)
        turns = [(seconds_for(ours, 500), seconds_for(young, 50)) for _ in range(count // 5000)]
        each, fresh = np.mean(turns, 0) / [500, 50]
        pages = int(Path(f"/proc/{os.getpid()}/statm").read_text("ascii").split()[1])
        size = pages * resource.getpagesize() / 2**20
        print(f"| {tenth + 1} | {1e3 * each:.3f} | {each / fresh:.2f} | {size:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["graphs", "window", "endurance"])
    parser.add_argument("files", nargs="*", help="g2o pose graphs")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--plot", metavar="PNG")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    given = parser.parse_args()
    {"graphs": graphs, "window": window, "endurance": endurance}[given.what](given)
