"""Brings back the points of a scene that a descent has left stuck, as behind a camera.

A point cannot cross the plane of a camera that sees it, where its residual is infinite. So one that
fits badly is put in the middle of what its camera sees. The rest, which it has bent, is solved
without it, and it then moves with all else held.
"""

from dataclasses import replace

import numpy as np
import torch

from ..model.table import State
from ..problem.problem import Problem
from ..problem.structure import Structure
from ..solver.descent import descend
from ..solver.options import Options
from ..solver.outcome import Outcome
from .links import on_host, sum_by

# A view that costs this many times the median is a stray's. With honest noise one in a thousand does.
_STRAY = 10
_ROUGH = Options.rough(max_iterations=10, tolerance=1e-3)


def recalled(problem: Problem, outcome: Outcome, state: State, doubtful: np.ndarray) -> State:
    """`state` with the strays of the `outcome`'s doubtful (graphs, parts) placed anew."""
    columns, form, moved = problem.structure.columns, problem.form, dict(state)
    strays = np.zeros((problem.form.graphs, len(columns)), bool)
    in_doubt = problem.by_batch(doubtful[:, problem.parts.factors.labels])
    costs = problem.by_batch(outcome.evaluation.costs)
    for (batch, own), cost, doubt in zip(problem.with_columns(), costs, in_doubt, strict=True):
        seen = np.flatnonzero(problem.points[own].any(0))
        seers = [k for k, space in enumerate(batch.spaces) if space.anchors]
        if not len(seen) or not seers:
            continue
        space, cameras, points = batch.spaces[seen[0]], batch.slots[seers[0]], batch.slots[seen[0]]
        arguments, inverted = batch.gather(state), bool(batch.symmetry and batch.symmetry.inverted)
        frames = batch.spaces[seers[0]].placed(arguments[seers[0]], inverted)
        centres, offsets = on_host(frames[: space.size]), on_host(arguments[seen[0]])
        middles = centres + _typical(offsets - centres, cameras)[:, cameras]
        is_stray = (
            doubt & problem.points[own[:, seen[0]]] & (cost > _STRAY * np.median(cost, 1)[:, None])
        )
        graphs, views = np.nonzero(is_stray)
        strays[graphs, own[views, seen[0]]] = True
        values = on_host(moved[space])
        at, held = (graphs, points[views]), problem.held[:, columns.scalars(space).T]
        values[at] = np.where(held[at], values[at], middles[graphs, views])
        moved[space] = torch.from_numpy(np.moveaxis(values, -1, 0)).to(state[space])
    if not strays.any():
        return state
    scalars = np.repeat(strays, columns.widths, 1)
    without = [
        replace(batch, weights=torch.from_numpy(~strays[:, own].any(2)).to(form.device, form.dtype))
        for batch, own in problem.with_columns()
    ]
    rest = descend(replace(problem, batches=without, held=problem.held | scalars), moved, _ROUGH)
    # With the rest fixed, each stray is a part by itself, with a line search of its own.
    alone = Structure(columns, problem.batches, ~columns.any_of(scalars))
    problem = replace(problem, structure=alone, held=problem.held | ~scalars)
    return descend(problem, rest.state, _ROUGH).state


def _typical(offsets: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """For each camera, the mean direction at the geometric mean distance, which far points spare."""
    count = cameras.max() + 1
    distances = np.linalg.norm(offsets, axis=-1, keepdims=True).clip(min=1e-30)
    sums = sum_by(cameras, count, np.concatenate([offsets / distances, np.log(distances)], -1))
    means = sums / np.bincount(cameras).clip(min=1)[:, None]
    return means[..., :-1] * np.exp(means[..., -1:])
