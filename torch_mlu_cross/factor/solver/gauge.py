"""Holds what the measurements cannot tell: where each floating part of a graph is, and its scale."""

from dataclasses import replace

import numpy as np
import torch

from .. import rigid
from ..errors import listed
from ..group import Group
from ..problem import Problem
from ..variables import Kind, State


def fix(problem: Problem, state: State) -> tuple[Problem, list[str]]:
    """The problem with the first pose of each floating part held, and notes that say so."""
    structure, columns = problem.structure, problem.structure.columns
    parts, held, notes = structure.parts, problem.held.copy(), []
    anchored = np.zeros(len(columns), bool)
    anchored[parts[structure.fixed]] = True
    # Custom factors last: they have to be tried out, and a part may be anchored without them.
    pairs = zip(problem.groups, structure.group_columns, strict=True)
    for group, own in sorted(pairs, key=lambda pair: pair[0].model.symmetry == "unknown"):
        touched, symmetry = parts[own[:, 0]], group.model.symmetry
        has_poses = any(kind.is_pose for kind in group.kinds)
        if symmetry == "none" and (has_poses or _are_places(problem, own)):
            anchored[touched] = True
        if symmetry == "unknown" and has_poses and not anchored[touched].all():
            anchored[touched] |= not _is_relative(group, state)

    has_factor = np.diff(structure.neighbours.indptr) > 0
    for kind, own in columns.of_kind.items():
        if kind.is_pose:
            firsts = own[np.unique(parts[own], return_index=True)[1]]
            floating = firsts[~anchored[parts[firsts]] & has_factor[firsts]]
            held[:, columns.starts[floating][:, None] + np.arange(kind.size)] = True
            if len(floating):
                notes.append(
                    f"held {listed(columns.labels(floating))} in place, as nothing anchors "
                    + ("the graph" if len(firsts) == 1 else "the connected part of each")
                )
    return replace(problem, held=held), notes


def _are_places(problem: Problem, own: np.ndarray) -> bool:
    """Whether any of these vectors is a landmark, as a bias or a calibration is not."""
    pairs = zip(problem.groups, problem.structure.group_columns, strict=True)
    return any(
        np.isin(own, other[:, 1]).any()
        for group, other in pairs
        if group.model.symmetry in ("rigid", "similarity") and not group.kinds[1].is_pose
    )


def _is_relative(group: Group, state: State) -> bool:
    """Whether the residuals stay the same when all poses move together, with or without the vectors."""
    kind = next(kind for kind in group.kinds if kind.is_pose)
    generator = torch.Generator().manual_seed(0)

    def noise_like(x: torch.Tensor) -> torch.Tensor:
        return torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu").to(x.device)

    # Away from the guess, which is often all zeros and so looks more symmetric than it is.
    arguments = [values + 0.1 * noise_like(values) for values in group.gather(state)]
    motion = noise_like(state[kind][:, :1, :1])
    before = group.model.residual(*arguments, *group.data)
    slack = torch.finfo(before.dtype).eps ** 0.4
    for point_kind in (None, Kind(False, kind.dim)):
        moved = [
            rigid.plus(motion, x)
            if k == kind
            else rigid.to_world(motion, x)
            if k == point_kind
            else x
            for k, x in zip(group.kinds, arguments, strict=True)
        ]
        after = group.model.residual(*moved, *group.data)
        if torch.allclose(after, before, rtol=slack, atol=slack, equal_nan=True):
            return True
    return False
