"""Finds by trial what a custom factor's arguments are, and which motions of the world it ignores."""

import functools
import itertools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from ..compiler.mapping import mapped
from ..manifolds.protocol import Motion, Space
from ..model.model import ABSOLUTE, Symmetry
from ..model.table import State
from ..problem.batch import FactorBatch

# Each subset of the arguments takes a call, so beyond this many only the likeliest two are tried.
_MOST_ARGUMENTS = 4
# How far from the guess the trial is. A guess is often all zeros, and looks more symmetric than it is.
_AWAY = 0.1
_SCALE = 1.5


def by_trial(batch: FactorBatch, state: State, dims: Collection[int], exactly: bool) -> Symmetry:
    """The most arguments that can move with a world of one of `dims`, near `state` or `exactly` there."""
    spaces = batch.spaces
    movable = sorted(
        (k for k, space in enumerate(spaces) if space.world_dim in dims),
        key=lambda k: not spaces[k].anchors,
    )
    if not movable:
        return ABSOLUTE
    dim = spaces[movable[0]].world_dim
    assert dim
    trial = _Trial(batch, state, dim, exactly)
    for moving in _subsets(batch, sorted(k for k in movable if spaces[k].world_dim == dim)):
        may_invert = len(moving) > 1 and any(spaces[k].anchors for k in moving)
        for inverted in (False, True)[: 1 + may_invert]:
            rigid = Symmetry(Motion.RIGID, moving, inverted)
            if trial.is_unchanged(rigid, scale=1.0):
                # A wall that nothing touches is zero at any scale, and is no camera for that.
                scales = (exactly or bool(trial.before.any())) and trial.is_unchanged(rigid, _SCALE)
                return rigid._replace(motions=Motion.SIMILARITY) if scales else rigid
    return ABSOLUTE


def _subsets(batch: FactorBatch, movable: list[int]) -> Iterator[tuple[int, ...]]:
    """Largest first: an argument with no effect is then taken to move, and so to be able to anchor."""
    if len(movable) > _MOST_ARGUMENTS:
        yield tuple(movable)
        yield tuple(k for k in movable if batch.spaces[k].anchors)
        return
    for count in range(len(movable), 0, -1):
        yield from itertools.combinations(movable, count)


def moved_with_world(space: Space, scale: float, inverted: bool, x: Tensor, pose: Tensor) -> Tensor:
    """`Space.moved`, for frames that may be stored `inverted`."""
    return space.placed(space.moved(space.placed(x, inverted), pose, scale), inverted)


class _Trial:
    def __init__(self, batch: FactorBatch, state: State, dim: int, exactly: bool) -> None:
        self._batch, self._generator = batch, torch.Generator().manual_seed(0)
        self._arguments = batch.gather(state)
        if not exactly:
            self._arguments = self._shaken(_AWAY)
        self.before = self._residuals(self._arguments)
        self._pose = self._noise_like(self.before.new_zeros(3 * (dim - 1), 1, 1))
        # Residuals have any unit and offset, so the yardstick is what a motion of each variable
        # does: to this factor, or to a typical one. A little under half the digits must agree.
        moved = (self._residuals(self._shaken(1.0)) - self.before).abs().nan_to_num(0, 0)
        typical = moved.cpu().flatten(1).median(1).values.to(moved)[:, None, None]
        epsilon = torch.finfo(moved.dtype).eps
        self._slack = epsilon**0.4 * (moved + typical) + 8 * epsilon * self.before.abs()

    def is_unchanged(self, symmetry: Symmetry, scale: float) -> bool:
        _, moving, inverted = symmetry
        pairs = enumerate(zip(self._batch.spaces, self._arguments, strict=True))
        moved = [
            mapped(functools.partial(moved_with_world, s, scale, inverted), x, self._pose)
            if k in moving
            else x
            for k, (s, x) in pairs
        ]
        return not ((self._residuals(moved) - self.before).abs() > self._slack).any()

    def _residuals(self, arguments: list[Tensor]) -> Tensor:
        return mapped(self._batch.model.residual, *arguments, *self._batch.data)

    def _shaken(self, length: float) -> list[Tensor]:
        pairs = zip(self._batch.spaces, self._arguments, strict=True)
        return [mapped(s.retract, x, length * self._noise_like(s.zero_step(x))) for s, x in pairs]

    def _noise_like(self, x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=self._generator, dtype=x.dtype, device="cpu")
        return noise.to(x.device)
