"""Chordal initialisation: rotations from a linear problem in their matrices, then translations."""

from typing import NamedTuple

import numpy as np
import scipy.sparse.csgraph
import torch
from torch import Tensor

from ... import ops
from .. import rigid, so3
from ..block_rows import Pattern
from ..elimination import cholesky, ordering, products, tree
from ..elimination.analysis import Analysis
from ..factors import geometry
from ..group import Group, take
from ..model import times
from ..problem import Problem
from ..variables import Kind, State


class _Edges(NamedTuple):
    """Relative poses, with an isotropic weight for each half."""

    first: np.ndarray
    second: np.ndarray
    measured: Tensor
    translation_weight: Tensor
    rotation_weight: Tensor


def poses(problem: Problem, state: State, kind: Kind) -> Tensor | None:
    """The poses of a kind from their `between` and `prior` factors, or None if there are none."""
    guess = state[kind]
    count = guess.shape[-1]
    edges = _edges(problem, kind, count)
    if edges is None:
        return None
    # A prior is an edge from one more pose, which stays at the origin.
    guess = torch.nn.functional.pad(guess, (0, 1))
    network = problem.structure.derived.get(f"chordal {kind}")
    if network is None or not np.array_equal(network.held, _held(problem, kind)):
        network = _Network(problem, kind, edges)
        problem.structure.derived[f"chordal {kind}"] = network

    so, t, phi = rigid.split(guess)
    _, measured_t, measured_phi = rigid.split(edges.measured)
    # Each row r of a rotation obeys r_second = Rz' r_first. In 2-D one row tells the other.
    rows = so.matrix(so.exp(phi))[: 1 if kind.dim == 2 else 3]
    back = so.matrix(so.exp(-measured_phi))
    # Around inconsistent loops the rows shrink by many orders, so they are found from zero and
    # rescaled while still in float64.
    moved = torch.from_numpy(network.free).to(guess.device)
    rows = network.solve(rows * ~moved, back, None, edges.rotation_weight)
    rows = (rows / rows.abs().amax((0, 1))).to(guess)
    if kind.dim == 2:
        solved_phi = (-rows[0, 1]).atan2(rows[0, 0])[None]
    else:
        solved_phi = so3.log(so3.from_matrix(_nearest_rotations(rows)))
    phi = torch.where(moved & solved_phi.isfinite(), solved_phi, phi)

    offsets = so.rotate(so.exp(take(phi, edges.first)), measured_t)
    solved_t = network.solve(t[:, None], None, offsets[:, None], edges.translation_weight)
    solved_t = solved_t[:, 0].to(guess)
    t = torch.where(moved & solved_t.isfinite(), solved_t, t)
    return torch.cat([t, phi])[..., :count]


class _Network:
    """Least squares in a vector for each pose, where each edge asks `x_second = A x_first + b`."""

    def __init__(self, problem: Problem, kind: Kind, edges: _Edges) -> None:
        own = problem.structure.columns.of_kind[kind]
        self.first, self.second, self.held = edges.first, edges.second, _held(problem, kind)
        pairs = np.stack([edges.first, edges.second], 1)
        patterns = {
            width: Pattern.of_rows([pairs], [width], np.full(len(own) + 1, width))
            for width in (1, kind.dim)
        }
        neighbours = ordering.adjacency(patterns[1])
        # A piece that these edges do not tie to a held pose keeps its first pose where it is.
        pieces = scipy.sparse.csgraph.connected_components(neighbours, connection="weak")[1]
        firsts = np.unique(pieces, return_index=True)[1]
        self.free = ~self.held
        self.free[firsts[~np.isin(pieces[firsts], pieces[self.held])]] = False
        # Leaving variables out of an order never adds fill, so the whole graph's order will do.
        order = tree.ranks(own, len(problem.structure.columns))[problem.structure.order]
        order = order[order >= 0]
        order = order[self.free[order]]
        self.analyses = {width: Analysis(p, neighbours, order) for width, p in patterns.items()}

    def solve(self, x: Tensor, a: Tensor | None, b: Tensor | None, weight: Tensor) -> Tensor:
        """Improve on `x`, (problems, width, graphs, poses), in float64 on the host. `a` may be I."""
        root, eye = weight.sqrt(), so3.identity_like(x[0])
        predicted = take(x, self.first)
        predicted = predicted if a is None else torch.stack([times(a, one) for one in predicted])
        errors = (take(x, self.second) - (predicted if b is None else predicted + b)) * root
        blocks = torch.stack([-root * (eye if a is None else a), root * eye])
        values = blocks.permute(3, 4, 0, 1, 2).flatten(1).cpu().double().contiguous().numpy()

        analysis = self.analyses[x.shape[1]]
        nothing = np.zeros((len(values), analysis.pattern.column_starts[-1]))
        triangle = cholesky.factorize(analysis, values, np.full(len(values), 1e-15), nothing)
        steps = [
            triangle.solve(products.transposed_times(analysis.pattern, values, -error))
            for error in errors.permute(0, 2, 3, 1).flatten(2).cpu().double().numpy()
        ]
        step = np.where(triangle.weakest[:, None] > 0, np.stack(steps), 0.0)
        return x.cpu() + torch.from_numpy(step).unflatten(2, (-1, x.shape[1])).permute(0, 3, 1, 2)


def _held(problem: Problem, kind: Kind) -> np.ndarray:
    columns = problem.structure.columns
    held = problem.held[0, columns.scalars(kind)].all(0)
    return np.append(held | problem.structure.fixed[columns.of_kind[kind]], True)


def _edges(problem: Problem, kind: Kind, origin: int) -> _Edges | None:
    models = (geometry.BETWEEN, geometry.POSE_PRIOR)
    groups = [g for g in problem.groups if g.model in models and g.kinds[0] == kind]
    if not any(group.model == geometry.BETWEEN for group in groups):
        return None
    firsts = [g.index[0] if len(g.index) == 2 else np.full(len(g), origin) for g in groups]
    information = torch.cat([_diagonal_information(group) for group in groups], -1)
    weights = [half.mean(0) for half in information.split([kind.dim, kind.size - kind.dim])]
    return _Edges(
        np.concatenate(firsts),
        np.concatenate([group.index[-1] for group in groups]),
        torch.cat([group.data[0] for group in groups], -1),
        # An edge that says nothing of one half must still tie its poses together.
        *(weight + (1e-10 * weight.mean(-1, keepdim=True) + 1e-30) for weight in weights),
    )


def _diagonal_information(group: Group) -> Tensor:
    if group.whitener is None:
        diagonal = torch.ones_like(group.data[0])
    else:
        square = group.whitener.square()
        diagonal = (square if square.dim() == 3 else square.sum(0)).expand_as(group.data[0])
    return diagonal if group.weights is None else diagonal * group.weights


def _nearest_rotations(matrices: Tensor) -> Tensor:
    """Project (3, 3, ...) on the rotations, by Newton's iteration for the polar factor."""
    x = matrices
    for _ in range(6):
        cofactors = ops.cross(x.roll(-1, 0), x.roll(-2, 0), 1)
        determinant = (x[0] * cofactors[0]).sum(0)
        root = (determinant.log() / 3).exp()
        x = (0.5 / root * x).addcmul(0.5 * root / determinant, cofactors)
    # It fails on a reflection and is slow near a singular matrix. Those few get an SVD.
    hard = ~(x.square().sum((0, 1)) < 3 + 1e-4)
    if hard.any():
        few = matrices[:, :, hard].movedim(-1, 0).cpu()
        u, _, vh = torch.linalg.svd(few.nan_to_num(0, 0, 0))
        u[..., 2] *= torch.linalg.det(u @ vh)[:, None]
        x[:, :, hard] = (u @ vh).movedim(0, -1).to(x)
    return x
