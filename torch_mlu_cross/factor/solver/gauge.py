"""Holds what the measurements cannot tell: where each floating part is, and a scene's scale."""

from dataclasses import replace

import numpy as np
import torch

from .. import rigid
from ..errors import listed
from ..factors import geometry
from ..group import Group, take
from ..problem import Problem
from ..variables import Kind, State

_CAMERAS = Kind(True, 3)


def fix(problem: Problem, state: State, solved: State | None = None) -> tuple[Problem, list[str]]:
    """The problem with the first pose of each floating part held, and notes that say so.

    Custom factors are tried out near `state`, or else at the `solved` values.
    """
    structure, columns = problem.structure, problem.structure.columns
    parts, held, notes = structure.parts, problem.held.copy(), []
    # A camera's intrinsics say nothing of where it is, however well they are known.
    spatial = np.ones(len(columns), bool)
    for group, own in zip(problem.groups, structure.group_columns, strict=True):
        if group.model.symmetry == "similarity":
            spatial[own[:, 2:]] = False
    anchored = _anchored_parts(problem, solved or state, spatial, exactly=bool(solved))

    has_factor, pinned = np.diff(structure.neighbours.indptr) > 0, structure.fixed & spatial
    for kind, own in columns.of_kind.items():
        if kind.is_pose:
            firsts = own[np.unique(parts[own], return_index=True)[1]]
            floating = firsts[~anchored[parts[firsts]] & has_factor[firsts]]
            held[:, columns.starts[floating][:, None] + np.arange(kind.size)] = True
            pinned[floating] = True
            if len(floating):
                notes.append(
                    f"held {listed(columns.labels(floating))} in place, as nothing anchors "
                    + (
                        "the graph"
                        if has_factor[firsts].sum() == 1
                        else "the connected part of each"
                    )
                )
    if structure.points.any():
        notes += _hold_scales(problem, state, spatial, pinned, held)
    return replace(problem, held=held), notes


def rests_on_a_trial(problem: Problem) -> bool:
    """Whether something may be held because a custom factor seemed to be relative."""
    return bool(problem.held.any()) and any(g.model.symmetry == "unknown" for g in problem.groups)


def _anchored_parts(
    problem: Problem, state: State, spatial: np.ndarray, exactly: bool
) -> np.ndarray:
    """In doubt a part counts as anchored: that ends in an error, and a needless hold would not."""
    structure = problem.structure
    parts, anchored = structure.parts, np.zeros(len(spatial), bool)
    anchored[parts[structure.fixed & spatial]] = True
    # Custom factors last: they have to be tried out, and a part may be anchored without them.
    pairs = zip(problem.groups, structure.group_columns, strict=True)
    for group, own in sorted(pairs, key=lambda pair: pair[0].model.symmetry == "unknown"):
        touched, symmetry = parts[own[spatial[own].any(1), 0]], group.model.symmetry
        if symmetry in ("none", "unknown") and not anchored[touched].all():
            anchored[touched] |= symmetry == "none" or not _is_relative(group, state, exactly)
    return anchored


def _hold_scales(
    problem: Problem, state: State, spatial: np.ndarray, pinned: np.ndarray, held: np.ndarray
) -> list[str]:
    """Where only cameras measure a part and one alone is pinned, hold the farthest one's distance."""
    structure, columns = problem.structure, problem.structure.columns
    parts, has_scale, pinned = structure.parts, np.zeros(len(columns), bool), pinned.copy()
    for group, own in zip(problem.groups, structure.group_columns, strict=True):
        if group.model == geometry.POSE_PRIOR:
            pinned[own] = True
        elif group.model.symmetry != "similarity":
            has_scale[parts[own[spatial[own].any(1), 0]]] = True
    cameras, notes = columns.of_kind[_CAMERAS], []
    alone = (np.bincount(parts[pinned], minlength=len(columns)) == 1) & ~has_scale
    for origin in np.flatnonzero(pinned[cameras] & alone[parts[cameras]]):
        others = np.flatnonzero((parts[cameras] == parts[cameras[origin]]) & ~pinned[cameras])
        if len(others):
            centre = state[_CAMERAS][:3, :, origin, None]
            # As each camera sees it, because that is the frame of the camera's steps.
            baselines = rigid.to_local(take(state[_CAMERAS], others), centre).abs()
            camera, axis = np.divmod(
                baselines.permute(1, 2, 0).flatten(1).argmax(1).cpu().numpy(), 3
            )
            held[np.arange(len(held)), columns.starts[cameras[others[camera]]] + axis] = True
            names = listed(columns.labels(cameras[others[camera]]))
            notes.append(f"held one coordinate of {names}, as nothing gives the scene a scale")
    return notes


def _is_relative(group: Group, state: State, exactly: bool) -> bool:
    """Whether the residuals stay the same when all poses move, with or without the vectors."""
    kind = next((kind for kind in group.kinds if kind.is_pose), None)
    if kind is None:
        return False
    generator = torch.Generator().manual_seed(0)

    def noise_like(x: torch.Tensor) -> torch.Tensor:
        return torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu").to(x.device)

    # Away from the guess, which is often all zeros and so looks more symmetric than it is.
    arguments = [x + (0 if exactly else 0.1) * noise_like(x) for x in group.gather(state)]
    motion = noise_like(state[kind][:, :1, :1])
    before = group.model.residual(*arguments, *group.data)
    # Residuals have any unit and offset, so the yardstick is what a motion of each variable does.
    shaken = group.model.residual(*(x + noise_like(x) for x in arguments), *group.data)
    yardstick = (shaken - before).abs().nan_to_num(0, 0).amax((1, 2), keepdim=True)
    epsilon = torch.finfo(before.dtype).eps
    slack = epsilon**0.4 * yardstick + 8 * epsilon * before.abs()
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
        if not ((after - before).abs() > slack).any():
            return True
    return False
