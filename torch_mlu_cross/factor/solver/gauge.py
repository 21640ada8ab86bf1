"""Holds what the measurements cannot tell: where each floating piece is, and a scene's scale.

Each factor names the arguments that move with the world. Those that some factor moves together form
a piece. A piece floats unless one of its variables is pinned: fixed, or needed still by a factor.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..copies import changed
from ..errors import listed
from ..manifolds.protocol import Motion, Space
from ..model.feed import take
from ..model.model import ABSOLUTE, Symmetry
from ..model.reuse import bytes_of
from ..model.table import State
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from ..sparse import components
from . import baselines, symmetry


@dataclass(frozen=True, eq=False)
class Pieces:
    """
    Attributes:
        of_column: the piece of each block column, or -1 if no factor moves it.
        motions: for each piece, those that all its factors ignore.
        pinned: the block columns that some factor needs still.
        inverted: those that are frames stored as the inverse of their place in the world.
    """

    of_column: np.ndarray
    motions: np.ndarray
    pinned: np.ndarray
    inverted: np.ndarray


def fix(problem: Problem, state: State, solved: State | None = None) -> tuple[Problem, list[str]]:
    """The problem with the first frame of each floating piece held, and notes that say so.

    Custom factors are tried out near `state`, or else at the `solved` values.
    """
    problem = _with_symmetries(problem, solved or state, exactly=bool(solved))
    pieces, columns = pieces_of(problem), problem.structure.columns
    held, pinned, floating, grows = problem.structure.shared(
        "anchors", (pieces, problem.held.tobytes()), lambda: _anchors(problem, pieces)
    )
    notes = [
        f"held {listed(columns.labels(frames))} in place, as nothing anchors {what}"
        for frames, what in floating
    ]
    if grows is not None:
        held = held.copy()
        for space in _frames(problem):
            if space.anchors == Motion.RIGID:
                notes += _hold_scales(problem, space, state, pieces, pinned, grows.copy(), held)
    return replace(problem, held=held) if notes else problem, notes


def rests_on_a_trial(gauged: Problem, problem: Problem) -> bool:
    """Whether something may be held because a custom factor seemed to be relative."""
    tried = any(batch.model.symmetry is None for batch in problem.batches)
    return tried and gauged.held is not problem.held


def pieces_of(problem: Problem) -> Pieces:
    """For a problem that has been through `fix`."""
    # A factor that has no weight in any graph ties and pins nothing.
    live = [slice(None) if b.muted is None else (~b.muted.all(0)).tolist() for b in problem.batches]
    inputs = [batch.symmetry for batch in problem.batches], live
    return problem.structure.shared("pieces", inputs, lambda: _find_pieces(problem, live))


class _Anchors(NamedTuple):
    """
    Attributes:
        held, pinned: with the `floating` frames, which come with what it is that they anchor.
        grows: the pieces that are blind to scale and have one pin, or None if there are none.
    """

    held: np.ndarray
    pinned: np.ndarray
    floating: list[tuple[np.ndarray, str]]
    grows: np.ndarray | None


def _frames(problem: Problem) -> list[Space]:
    """One that rules out more motions is preferred, as a pose is to a rotation."""
    spaces = problem.structure.columns.of_space
    return sorted((space for space in spaces if space.anchors), key=lambda s: -s.tangent_size)


def _anchors(problem: Problem, pieces: Pieces) -> _Anchors:
    columns, held, found = problem.structure.columns, problem.held.copy(), []
    pinned = (pieces.pinned | columns.any_of(problem.still[0])) & (pieces.of_column >= 0)
    for space in _frames(problem):
        own = columns.of_space[space]
        own = own[pieces.of_column[own] >= 0]
        numbers, firsts = np.unique(pieces.of_column[own], return_index=True)
        floats = (pieces.motions[numbers] & space.anchors) == space.anchors
        floating = own[firsts[floats & ~np.isin(numbers, pieces.of_column[pinned])]]
        if len(floating):
            held[:, columns.starts[floating][:, None] + np.arange(space.tangent_size)] = True
            pinned[floating] = True
            what = "the graph" if len(numbers) == 1 else "the connected part of each"
            found.append((floating, what))
    pins = np.bincount(pieces.of_column[pinned], minlength=len(pieces.motions))
    grows = (pins == 1) & ((pieces.motions & Motion.SCALE.value) > 0)
    return _Anchors(held, pinned, found, grows if grows.any() else None)


def _with_symmetries(problem: Problem, state: State, exactly: bool) -> Problem:
    if all(batch.model.symmetry for batch in problem.batches):
        return problem
    dims = {space.world_dim for space in state if space.anchors and space.world_dim}

    def tried(batch: FactorBatch, own: np.ndarray) -> FactorBatch:
        def find() -> Symmetry:
            return symmetry.by_trial(batch, state, dims, exactly)

        frames = own[:, [bool(space.anchors) for space in batch.spaces]]
        if batch.hard and frames.shape[1] > 1 and _pinned_outright(problem)[frames].all():
            # As for a controller's dynamics. A trial could change nothing, and outlasts the solve.
            found = ABSOLUTE
        else:
            # With no world to move with, the values have no say.
            place = bytes_of([state[space] for space in set(batch.spaces) if dims])
            name = f"trial {exactly}"
            found = find() if place is None else batch.derived(name, (dims, place), find)
        return batch.derived("with symmetry", found, lambda: replace(batch, symmetry=found))

    batches = [b if b.model.symmetry else tried(b, own) for b, own in problem.with_columns()]
    return changed(problem, batches=batches)


def _pinned_outright(problem: Problem) -> np.ndarray:
    """The block columns that are fixed, or that a built-in factor such as a prior needs still."""
    pinned = problem.structure.fixed.copy()
    for batch, own in problem.with_columns():
        if batch.model.symmetry == ABSOLUTE and batch.muted is None:
            pinned[own] = True
    return pinned


def _find_pieces(problem: Problem, live: list[Any]) -> Pieces:
    count = len(problem.structure.columns)
    # Whether a column moves as it is stored, and whether it moves inverted.
    moves, pinned = np.zeros((2, count), bool), np.zeros(count, bool)
    links, ignored = [np.zeros((2, 0), np.int64)], []
    for (batch, every), which in zip(problem.with_columns(), live, strict=True):
        assert batch.symmetry
        (motions, moving, inverted), own = batch.symmetry, every[which]
        pinned[np.delete(own, moving, 1)] = True
        if moving:
            for k in moving:
                moves[int(inverted and bool(batch.spaces[k].anchors)), own[:, k]] = True
            links += [own[:, [moving[0], other]].T for other in moving[1:]]
            ignored.append((own[:, moving[0]], motions))
    number, labels = components.of_links(count, *np.concatenate(links, 1))
    of_piece = np.full(number, Motion.SIMILARITY.value)
    for touched, motions in ignored:
        of_piece[labels[touched]] &= motions.value
    return Pieces(np.where(moves.any(0), labels, -1), of_piece, pinned | moves.all(0), moves[1])


def _hold_scales(
    problem: Problem,
    space: Space,
    state: State,
    pieces: Pieces,
    pinned: np.ndarray,
    grows: np.ndarray,
    held: np.ndarray,
) -> list[str]:
    """A piece that is blind to scale can grow about its one pinned pose. Hold the farthest other."""
    columns, dim, notes = problem.structure.columns, space.world_dim, []
    own = columns.of_space[space]
    piece = pieces.of_column[own]
    scaled = pieces.of_column[baselines.scaled_poses(problem, state)]
    grows[scaled[scaled >= 0]] = False
    assert dim
    for centre in np.flatnonzero(pinned[own] & grows[piece]):
        others = np.flatnonzero((piece == piece[centre]) & ~pinned[own])
        if len(others):
            x, inverted = take(state[space], others), pieces.inverted[own[centre]]
            about = space.placed(state[space][:, :, centre, None], inverted)
            # Doubling about c is doubling about the origin, and then a shift by -c.
            shift = torch.cat([-about[:dim], torch.zeros_like(about[dim:])])
            doubled = symmetry.moved_with_world(space, 2.0, inverted, x, shift)
            steps = space.local(x, doubled)[:dim].abs()
            best = steps.permute(1, 2, 0).flatten(1).argmax(1).cpu().numpy()
            chosen = own[others[best // dim]]
            held[np.arange(len(held)), columns.starts[chosen] + best % dim] = True
            names = listed(columns.labels(chosen))
            notes.append(f"held one coordinate of {names}, as nothing gives the scene a scale")
    return notes
