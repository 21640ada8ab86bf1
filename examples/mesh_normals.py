"""Normals of a mesh through the op, and denoising by gradient descent on them.

python examples/mesh_normals.py [MESH] [--output PNG] [--steps N]
"""

import argparse
from pathlib import Path

import torch
import trimesh
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import normalize

import torch_mlu_cross


def face_normals(vertices: Tensor, faces: Tensor, cross=torch.ops.mlu.cross) -> Tensor:
    """(F, 3), each as long as twice its face's area."""
    first, second, third = vertices[faces].unbind(1)
    return cross(second - first, third - first, -1)


def vertex_normals(vertices: Tensor, faces: Tensor) -> Tensor:
    """(V, 3) unit vectors, weighted by area. A vertex that no face uses gets zero."""
    at_corners = face_normals(vertices, faces).repeat_interleave(3, dim=0)
    return normalize(torch.zeros_like(vertices).index_add(0, faces.flatten(), at_corners))


def smooth(noisy: Tensor, faces: Tensor, neighbours: Tensor, steps: int) -> Tensor:
    """Make the faces in each of the (P, 2) `neighbours` agree, while staying near `noisy`."""
    vertices = noisy.clone().requires_grad_()
    optimizer = torch.optim.Adam([vertices], lr=0.04)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        left, right = normalize(face_normals(vertices, faces))[neighbours].unbind(1)
        inconsistency = (1 - (left * right).sum(-1)).mean()
        (inconsistency + 0.3 * (vertices - noisy).square().sum(-1).mean()).backward()
        if not vertices.grad.isfinite().all():
            raise SystemExit("a gradient is not finite")
        optimizer.step()
        schedule.step()
    return vertices.detach()


def load(path: Path | None) -> trimesh.Trimesh:
    if path is None:
        ball = trimesh.creation.icosphere(subdivisions=5)
        points = torch.tensor(ball.vertices)
        bumps = 1 + 0.25 * (4 * points).sin().prod(-1, keepdim=True)
        return trimesh.Trimesh((points * bumps).numpy(), ball.faces)
    if not path.is_file():
        raise SystemExit(f"{path}: no such file")
    try:
        mesh = trimesh.load(path, force="mesh", process=False, maintain_order=True)
    except Exception as error:  # trimesh has no exception type of its own
        raise SystemExit(f"{path}: cannot be read as a mesh ({error})") from None
    if not torch.tensor(mesh.vertices).isfinite().all():
        raise SystemExit(f"{path}: a vertex is not finite")
    return mesh


def draw(meshes: dict[str, Tensor], faces: Tensor, path: Path) -> None:
    figure = Figure(figsize=(4.5 * len(meshes), 4.6), layout="constrained")
    light = normalize(torch.tensor([0.4, 0.5, 0.8]), dim=0)
    for axes, (title, vertices) in zip(
        figure.subplots(1, len(meshes)), meshes.items(), strict=True
    ):
        far_to_near = faces[vertices[faces][..., 2].mean(1).argsort()]
        brightness = 0.15 + 0.85 * (normalize(face_normals(vertices, far_to_near)) @ light).abs()
        colours = (brightness[:, None] * torch.tensor([0.95, 0.85, 0.7])).clamp(0, 1).numpy()
        corners = vertices[far_to_near][..., :2].numpy()
        axes.add_collection(PolyCollection(corners, facecolors=colours, antialiased=False))
        axes.set(title=title, aspect="equal")
        axes.autoscale()
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90, bbox_inches="tight")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mesh", nargs="?", type=Path, help="left out, a bumpy ball is made")
    parser.add_argument("--output", type=Path, default=Path("out/mesh_normals.png"))
    parser.add_argument("--steps", type=int, default=150)
    arguments = parser.parse_args()
    if arguments.output.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"--output needs a picture's suffix, such as .png: {arguments.output}")

    mesh = load(arguments.mesh)
    if len(mesh.faces) and not len(mesh.face_adjacency):
        mesh.merge_vertices(merge_tex=True, merge_norm=True)  # STL repeats every vertex.
    if not len(mesh.faces) or not len(mesh.face_adjacency):
        raise SystemExit(f"{arguments.mesh}: has no two faces that share an edge")
    faces, neighbours = torch.tensor(mesh.faces), torch.tensor(mesh.face_adjacency)
    # In units of an edge, so that one noise level and learning rate suit any mesh.
    edge = mesh.edges_unique_length.mean()
    if edge == 0:
        raise SystemExit(f"{arguments.mesh}: every edge has zero length")
    clean = torch.tensor((mesh.vertices - mesh.vertices.mean(0)) / edge, dtype=torch.float32)
    print(f"{len(clean)} vertices ({len(clean) - len(faces.unique())} unused), {len(faces)} faces")

    with torch_mlu_cross.use_backend("cpu"):
        normals = face_normals(clean, faces)
        theirs = face_normals(clean, faces, torch.cross)
        same = torch.equal(normals.view(torch.int32), theirs.view(torch.int32))
        print(f"face normals have torch.cross's bits: {same}")
        print(f"vertex normals are finite: {bool(vertex_normals(clean, faces).isfinite().all())}")

        torch.manual_seed(0)
        noisy = clean + 0.15 * torch.randn_like(clean)
        smoothed = smooth(noisy, faces, neighbours, arguments.steps)
        meshes = {}
        for name, vertices in (("noisy", noisy), ("smoothed", smoothed)):
            cosines = torch.cosine_similarity(face_normals(vertices, faces), normals)
            error = cosines.clamp(-1, 1).acos().rad2deg().mean()
            title = f"{name}: normals off by {error:.1f} degrees"
            print(title)
            meshes[title] = vertices
        draw(meshes, faces, arguments.output)
    print(f"saved {arguments.output}")


if __name__ == "__main__":
    main()
