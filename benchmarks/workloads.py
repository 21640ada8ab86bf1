"""What whole workloads gain from the op: under `accelerate()`, and fused by Inductor.

Needs the `benchmarks` extra.
"""

import argparse
import contextlib
import functools
import math
import statistics
from collections.abc import Callable
from importlib.metadata import version

import kornia
import roma
import torch
from torch import Tensor
from torch.nn.functional import normalize

import torch_mlu_cross
from torch_mlu_cross.benchmark.timing import machine, median_seconds

Work = Callable[[], object]


def roma_rotation(count: int) -> Work:
    quaternions, points = roma.random_unitquat(count), torch.randn(count, 3)
    return lambda: roma.quat_action(quaternions, points, is_normalized=True)


def roma_training(count: int) -> Work:
    """A loss on rotations that a network gives as six numbers, and its gradient."""
    outputs, targets = torch.randn(count, 3, 2, requires_grad=True), roma.random_rotmat(count)
    return lambda: torch.autograd.grad(
        (roma.special_gramschmidt(outputs) - targets).square().sum(), outputs
    )


def kornia_normals(count: int) -> Work:
    side = math.isqrt(count)
    depth = 1 + torch.rand(1, 1, side, side)
    camera = torch.tensor([[[side, 0, side / 2], [0, side, side / 2], [0, 0, 1]]])
    return lambda: kornia.geometry.depth_to_normals(depth, camera)


def kornia_quaternions(count: int) -> Work:
    first, second = (kornia.geometry.Quaternion(torch.randn(count, 4)) for _ in range(2))
    return lambda: first * second


def mesh_normals(count: int) -> Work:
    """The vertex normals of `count` triangles, and a gradient through them."""
    vertices = torch.randn(count // 2 + 2, 3, requires_grad=True)
    faces = torch.arange(count)[:, None] // 2 + torch.arange(3)

    def work() -> object:
        a, b, c = vertices[faces].unbind(1)
        weighted = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
        normals = normalize(torch.zeros_like(vertices).index_add(0, faces.flatten(), weighted))
        return torch.autograd.grad(normals[:, 2].sum(), vertices)

    return work


def ray_triangle(count: int) -> Work:
    """The Möller-Trumbore test of `count` rays, each against its own triangle."""
    origin, direction, corner, edge_u, edge_v = torch.randn(5, count, 3)

    def work() -> object:
        offset, across = origin - corner, torch.linalg.cross(direction, edge_v)
        along, volume = torch.linalg.cross(offset, edge_u), (edge_u * across).sum(1)
        u, v = (offset * across).sum(1) / volume, (direction * along).sum(1) / volume
        return (u >= 0) & (v >= 0) & (u + v <= 1), (edge_v * along).sum(1) / volume

    return work


WORKLOADS = {
    "roma: rotate points by quaternions": roma_rotation,
    "roma: 6-D rotation loss, with backward": roma_training,
    "kornia: normals from depth": kornia_normals,
    "kornia: quaternion product": kornia_quaternions,
    "mesh normals, with backward": mesh_normals,
    "ray-triangle intersection": ray_triangle,
}


def gain(work: Work, rounds: int) -> float:
    """Its speed under `accelerate()` as a multiple of its speed without, the two taking turns."""

    def seconds(block: Callable[[], contextlib.AbstractContextManager[None]]) -> float:
        with block():
            return median_seconds({"work": work}, 1)["work"]

    return statistics.median(
        seconds(contextlib.nullcontext) / seconds(torch_mlu_cross.accelerate) for _ in range(rounds)
    )


def rotate(cross: Callable[..., Tensor], quaternions: Tensor, points: Tensor) -> Tensor:
    twice = 2 * cross(quaternions[:, 1:], points, -1)
    return points + quaternions[:, :1] * twice + cross(quaternions[:, 1:], twice, -1)


def compiled_ratio(count: int, rounds: int) -> float:
    """The time of a compiled rotation with the op, as a share of its time with `torch.cross`."""
    torch.compiler.reset()
    compiled = torch.compile(rotate, dynamic=False, fullgraph=True)
    inputs = torch.randn(count, 4), torch.randn(count, 3)
    calls = {
        name: functools.partial(compiled, cross, *inputs)
        for name, cross in (("ours", torch.ops.mlu.cross), ("torch", torch.cross))
    }
    ours, theirs = median_seconds(calls, rounds).values()
    return ours / theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, nargs="+", default=[100, 3000, 200_000])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    def table(title: str, rows: dict[str, Callable[[int], float]]) -> None:
        print(f"\n| {title} | {' | '.join(f'{count:,}' for count in arguments.vectors)} |")
        print("| --- " * (len(arguments.vectors) + 1) + "|")
        for name, measure in rows.items():
            cells = (f"{measure(count):.2f}" for count in arguments.vectors)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)

    def accelerated(make: Callable[[int], Work], count: int) -> float:
        return gain(make(count), arguments.rounds)

    def on_threads(threads: int, count: int) -> float:
        torch.set_num_threads(threads)
        return compiled_ratio(count, arguments.rounds)

    print(f"{machine()}, roma {version('roma')}, kornia {version('kornia')}")
    table(
        "speed under `accelerate()`, by vectors",
        {name: functools.partial(accelerated, make) for name, make in WORKLOADS.items()},
    )
    table(
        "compiled rotation, time against `torch.cross`",
        {f"threads: {threads}": functools.partial(on_threads, threads) for threads in (1, 2)},
    )


if __name__ == "__main__":
    main()
