"""Chordal initialisation of rotations, poses and similarities.

Rotations come from a linear problem in their matrices. Scales and translations then follow from one
each.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import ops
from ..compiler.mapping import mapped, mapped_to_several
from ..factors import geometry
from ..manifolds import so3
from ..manifolds.groups import LieGroup
from ..manifolds.protocol import Motion
from ..model.feed import take
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from .network import Network


class _Edges(NamedTuple):
    """Relative transforms, and the diagonal of their information."""

    first: np.ndarray
    second: np.ndarray
    measured: Tensor
    information: Tensor

    def weight(self, entries: slice) -> Tensor:
        """One for all these entries. An edge that says nothing of them still ties its ends."""
        weight = self.information[entries].mean(0)
        return weight + (1e-10 * weight.mean(-1, keepdim=True) + 1e-30)


def is_edge(batch: FactorBatch) -> bool:
    return isinstance(batch.model.residual, geometry.Between) and bool(batch.spaces[0].anchors)


def is_prior(batch: FactorBatch) -> bool:
    return isinstance(batch.model.residual, geometry.Prior) and bool(batch.spaces[0].anchors)


def frames(problem: Problem, state: State, group: LieGroup) -> Tensor | None:
    """The variables of a group from their `between` and `prior` factors, or None if there are none."""
    count, dim = state[group].shape[-1], group.dim
    edges = _edges(problem, group, count)
    if edges is None:
        return None
    columns = problem.structure.columns
    # A prior is an edge from one more frame, which stays at the identity.
    x = torch.nn.functional.pad(state[group], (0, 1))
    held = np.append(problem.still[0, columns.scalars(group)].all(0), True)
    network = problem.structure.shared(
        ("chordal", group),
        [x.tobytes() for x in (held, edges.first, edges.second, problem.points)],
        lambda: Network(problem, columns.of_space[group], edges.first, edges.second, held),
    )
    moved = torch.from_numpy(network.free).to(x.device)

    def improved(entries: slice, solved: Tensor) -> Tensor:
        own = torch.where(moved & solved.to(x).isfinite(), solved.to(x), x[entries])
        return torch.cat([x[: entries.start], own, x[entries.stop :]])

    position = slice(0, dim if Motion.TRANSLATION in group.anchors else 0)
    turn = slice(position.stop, position.stop + 2 * dim - 3)
    x = improved(
        turn, _rotations(network, group, x[turn], edges.measured[turn], edges.weight(turn))
    )
    if Motion.SCALE in group.anchors:
        scale = slice(turn.stop, group.size)
        solved = network.solve(
            x[scale, None], None, edges.measured[scale, None], edges.weight(scale)
        )
        x = improved(scale, solved[:, 0])
    if position.stop:
        firsts = take(x[dim:], edges.first)
        offsets = mapped(_in_the_world, group, firsts, edges.measured[position])
        solved = network.solve(x[position, None], None, offsets[:, None], edges.weight(position))
        x = improved(position, solved[:, 0])
    return x[..., :count]


def _rotations(
    network: Network, group: LieGroup, phi: Tensor, measured: Tensor, weight: Tensor
) -> Tensor:
    # Each row r of a rotation obeys r_second = Rz' r_first. In 2-D one row tells the other.
    rows, turns = mapped(_matrices, group, phi), mapped(_matrices, group, -measured)
    # Around inconsistent loops the rows shrink by many orders, so they are found from zero and
    # rescaled while still in float64.
    kept = torch.from_numpy(~network.free).to(phi.device)
    rows = network.solve(rows[: 1 if group.dim == 2 else 3] * kept, turns, None, weight)
    rows = (rows / rows.abs().amax((0, 1))).to(phi)
    if group.dim == 2:
        return (-rows[0, 1]).atan2(rows[0, 0])[None]
    phi, failed = mapped_to_several(_polar_factors, rows, masks=1)
    # The iteration fails on a reflection and is slow near a singular matrix. Those few get an SVD.
    if failed.any():
        few = nearest_rotations(rows[:, :, failed].movedim(-1, 0).cpu().numpy())
        phi[:, failed] = so3.log(so3.from_matrix(torch.from_numpy(few).to(phi).movedim(0, -1)))
    return phi


def _edges(problem: Problem, group: LieGroup, origin: int) -> _Edges | None:
    batches = [b for b in problem.batches if b.spaces[0] == group and (is_edge(b) or is_prior(b))]
    if not any(map(is_edge, batches)):
        return None
    return _Edges(
        np.concatenate([b.slots[0] if is_edge(b) else np.full(len(b), origin) for b in batches]),
        np.concatenate([batch.slots[-1] for batch in batches]),
        torch.cat([batch.data[0] for batch in batches], -1),
        torch.cat([diagonal_information(batch) for batch in batches], -1),
    )


def diagonal_information(batch: FactorBatch) -> Tensor:
    """(residual entries, graphs, factors)."""
    shape = (batch.size, *batch.data[0].shape[-2:])
    if batch.whitener is None:
        diagonal = batch.data[0].new_ones(shape)
    else:
        square = batch.whitener.square()
        diagonal = (square if square.dim() == 3 else square.sum(0)).expand(shape)
    return diagonal if batch.weights is None else diagonal * batch.weights


def nearest_rotations(matrices: np.ndarray) -> np.ndarray:
    """For (..., dim, dim) matrices, by the SVD."""
    left, _, right = np.linalg.svd(np.nan_to_num(matrices, posinf=0, neginf=0))
    left[..., -1] *= np.linalg.det(left @ right)[..., None]
    return left @ right


def _matrices(group: LieGroup, phi: Tensor) -> Tensor:
    return group.so.matrix(group.so.exp(phi))


def _in_the_world(group: LieGroup, frames: Tensor, offsets: Tensor) -> Tensor:
    """Turned and scaled as by these frames, which come without their positions."""
    return group.act(torch.cat([torch.zeros_like(offsets), frames]), offsets)


def _polar_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest rotations to (3, 3, ...) matrices by Newton's iteration, and where it has failed."""
    for _ in range(6):
        cofactors = ops.cross(x.roll(-1, 0), x.roll(-2, 0), 1)
        determinant = (x[0] * cofactors[0]).sum(0)
        root = (determinant.log() / 3).exp()
        x = (0.5 / root * x).addcmul(0.5 * root / determinant, cofactors)
    return so3.log(so3.from_matrix(x)), ~(x.square().sum((0, 1)) < 3 + 1e-4)
