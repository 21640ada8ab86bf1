"""How many random scenes an arm's planner solves, and whether what it calls feasible is.

python benchmarks/arm_scenes.py [--scenes 100] [--urdf FILE --tip LINK]

Each scene has balls and boxes over a floor, and a clear start and goal whose straight way collides.
The check shares no code with the planner: yourdfpy places the file's own shapes, and their surfaces
are held against the exact obstacles and against each other.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import trimesh
import yourdfpy
from scipy.spatial import ConvexHull

from torch_mlu_cross import factor
from torch_mlu_cross.benchmark.timing import machine

URDF = Path(__file__).parent.parent / "examples" / "arm.urdf"
STATES, SECONDS, OBSTACLES, CELL, MARGIN = 32, 5.0, 8, 0.03, 0.02
CORNER, POINTS = np.array([-1.41, -1.41, -0.15]), (95, 95, 56)
# The check looks at postures this far apart in every joint, in radians, and at gaps below FAR.
DENSE, FAR = 0.01, 0.05


class Scene(NamedTuple):
    """Boxes with rounded edges. One of no size is a ball."""

    centres: np.ndarray
    half_sizes: np.ndarray
    radii: np.ndarray

    @classmethod
    def random(cls, random: np.random.Generator) -> "Scene":
        heading, away, height = random.uniform(
            [-np.pi, 0.4, 0.1], [np.pi, 0.9, 1.1], (OBSTACLES, 3)
        ).T
        centres = np.stack([away * np.cos(heading), away * np.sin(heading), height], 1)
        is_box = np.arange(OBSTACLES) % 2
        half_sizes = random.uniform(0.03, 0.22, (OBSTACLES, 3)) * is_box[:, None]
        return cls(centres, half_sizes, random.uniform(0.1, 0.2, OBSTACLES) * (1 - is_box))

    def distance(self, points: np.ndarray) -> np.ndarray:
        least = points[..., 2]
        for centre, half_size, radius in zip(*self, strict=True):
            past = np.abs(points - centre) - half_size
            outside = np.linalg.norm(past.clip(min=0), axis=-1)
            least = np.minimum(least, outside + past.max(-1).clip(max=0) - radius)
        return least

    def grid(self) -> factor.DistanceGrid:
        points = CORNER + CELL * np.moveaxis(np.indices(POINTS), 0, -1)
        return factor.DistanceGrid(self.distance(points), CORNER, CELL)


class Check:
    """Points on the surface of each shape of a URDF, and the planes of its convex hull."""

    def __init__(self, path: Path, arm: factor.Arm, points: int = 300) -> None:
        def mesh_file(fname: str) -> str:
            """yourdfpy would leave out a mesh that it cannot find."""
            places = [x / fname.removeprefix("package://") for x in path.absolute().parents]
            return str(next(filter(Path.is_file, places), places[0]).resolve(strict=True))

        self.arm = arm
        self.robot = yourdfpy.URDF.load(
            path,
            filename_handler=mesh_file,
            load_meshes=False,
            build_collision_scene_graph=True,
            load_collision_meshes=True,
            force_collision_mesh=True,
        )
        scene, self.shapes = self.robot.collision_scene, []
        for node in scene.graph.nodes_geometry:
            mesh, link = scene.geometry[scene.graph[node][1]], node
            while link not in arm.link_names:
                link = scene.graph.transforms.parents.get(link, arm.link_names[0])
            surface = np.vstack(
                [mesh.vertices, trimesh.sample.sample_surface(mesh, points, seed=0)[0]]
            )
            planes = np.unique(ConvexHull(mesh.vertices).equations.round(9), axis=0)
            self.shapes.append((node, arm.link_names.index(link), surface, planes))

    def gaps(self, scene: Scene, states: np.ndarray) -> tuple[float, float]:
        """The least distance from an obstacle, and a number that is positive if no links meet."""
        postures = np.concatenate(
            [
                np.linspace(a, b, 2 + int(np.abs(b - a).max() / DENSE))
                for a, b in itertools.pairwise(states[:, : len(self.arm.axes)])
            ]
        )
        frames = []
        for posture in postures:
            self.robot.update_cfg(dict(zip(self.arm.joint_names, posture, strict=True)))
            frames.append([self.robot.collision_scene.graph[shape[0]][0] for shape in self.shapes])
        to_obstacles = to_itself = FAR
        placed = []
        for (_, link, surface, planes), frame in zip(
            self.shapes, np.swapaxes(frames, 0, 1), strict=True
        ):
            points = surface @ frame[:, :3, :3].swapaxes(1, 2) + frame[:, None, :3, 3]
            # A ball round the shape tells at which postures it is near anything.
            centre, radius = points.mean(1), np.linalg.norm(surface - surface.mean(0), axis=1).max()
            placed.append((link, frame, planes, points, centre, radius))
        for link, _, _, points, centre, radius in placed:
            if link:
                near = scene.distance(centre) < radius + FAR
                to_obstacles = scene.distance(points[near]).min(initial=to_obstacles)
            for other, there, planes, _, its_centre, its_radius in placed:
                if other < link - 1:
                    near = np.linalg.norm(centre - its_centre, axis=1) < radius + its_radius + FAR
                    seen = (points[near] - there[near, None, :3, 3]) @ there[near, :3, :3]
                    outside = (seen @ planes[:, :3].T + planes[:, 3]).max(-1)
                    to_itself = outside.min(initial=to_itself)
        return to_obstacles, to_itself


def graph_for(arm, grid, start, goal, hard=False, states=STATES):
    """`goal` is a posture, or a pose of the tip."""
    is_pose = isinstance(goal, factor.Pose)
    line = np.linspace(start, start if is_pose else goal, states)
    graph = factor.Graph()
    x = graph.add_vectors(np.hstack([line, 0 * line]), name="state")
    graph.fix(x[0])
    graph.fix(x[-1], entries=slice(len(start) * is_pose, None))
    if is_pose:
        graph.constrain(factor.reach(x[-1], arm, goal))
    graph.add(factor.smoothness(x[:-1], x[1:], SECONDS / (states - 1)))
    for limit in (
        factor.collision(x[:-1], x[1:], grid, arm, margin=MARGIN, samples=3),
        factor.self_collision(x[:-1], x[1:], arm, margin=MARGIN),
        factor.joint_limits(x, arm.lower, arm.upper, margin=0 if hard else 0.03),
        factor.speed_limit(x, arm.max_speed, margin=0 if hard else 0.03, each=True),
    ):
        graph.constrain(limit) if hard else graph.add(limit, sigmas=0.01)
    return graph, x


def task(arm: factor.Arm, seed: int) -> tuple[Scene, factor.DistanceGrid, np.ndarray, np.ndarray]:
    """A scene, its grid, and a start and a goal that keep the margin."""
    random = np.random.default_rng(seed)
    scene = Scene.random(random)
    grid, (link, _, radius) = scene.grid(), (x.numpy() for x in arm.spheres)
    lower, upper = arm.lower.clamp(min=-np.pi), arm.upper.clamp(max=np.pi)
    while True:
        ends = lower.numpy() + (upper - lower).numpy() * random.uniform(0.1, 0.9, (2, len(lower)))
        gaps = scene.distance(arm.centres(np.linspace(*ends, 30)).numpy()) - radius
        gaps = gaps[:, link > 0].min(1)
        if gaps.min() < -0.03 and gaps[[0, -1]].min() > MARGIN + 0.01:
            resting = (graph_for(arm, grid, end, end, states=2)[0].cost() for end in ends)
            if not any(resting):
                return scene, grid, *ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scenes", type=int, default=100)
    parser.add_argument("--urdf", type=Path, default=URDF)
    parser.add_argument("--tip")
    parser.add_argument("--hard", action="store_true", help="constraints in place of penalties")
    parser.add_argument("--pose", action="store_true", help="the goal is the tip's pose")
    arguments = parser.parse_args()
    arm = factor.Arm.from_urdf(arguments.urdf, arguments.tip)
    check, seconds, gaps = Check(arguments.urdf, arm), {False: [], True: []}, []
    torch.set_num_threads(1)
    print(machine(), "(times are of the processor, for optimize() alone)")
    for seed in range(arguments.scenes):
        scene, grid, start, goal = task(arm, seed)
        goal = arm.pose(goal) if arguments.pose else goal
        graph, x = graph_for(arm, grid, start, goal, arguments.hard)
        began = time.process_time()
        result = graph.optimize()
        took = time.process_time() - began
        print(f"scene {seed}: feasible {result.feasible} in {took:.2f} s", *result.notes, sep="; ")
        if result.feasible:
            seconds["other starts" in result.seconds].append(took)
            gaps.append(check.gaps(scene, result[x].numpy()))
            print("  gaps {:.3f} m to obstacles and {:.3f} m between links".format(*gaps[-1]))
    for retried, times in seconds.items():
        start = "other starts" if retried else "the first start"
        print(
            f"{len(times)} solved from {start}, in a median {statistics.median(times or [0]):.2f} s"
        )
    to_obstacles, to_itself = np.min(gaps, 0)
    print(
        f"{(np.min(gaps, 1) > 0).sum()} of these {len(gaps)} are clear under the check, by at least "
        f"{1e3 * to_obstacles:.0f} mm from obstacles and {1e3 * to_itself:.0f} mm between links"
    )


if __name__ == "__main__":
    main()
