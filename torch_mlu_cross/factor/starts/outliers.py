"""Finds false factors: graduated non-convexity on a truncated square, then a review of each.

In the first part each suspect has a weight that falls from 1 to 0 around its threshold. The fall
starts out gentle, so that all factors have a say, and steepens until it is a step. The review then
judges each factor by what the others predict for it.
"""

from dataclasses import replace

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ..model.losses import Cauchy
from ..model.table import State
from ..problem.problem import Problem
from ..solver import linear
from ..solver.descent import descend
from ..solver.options import Options
from ..sparse.inverse import SelectedInverse
from . import geometric, landmarks

# A true factor with the stated noise exceeds its threshold with this probability.
_FALSE_ALARMS = 1e-6
# Files often overstate their noise, and false factors hide in the slack. So a threshold comes down
# to this multiple of what nine in ten kept factors stay under, if there are enough of them to tell.
_MARGIN, _ENOUGH, _LOWEST = 50, 30, 1e-4
_STEEPENING = 2.0
_MOST_PASSES, _MOST_ROUNDS, _MOST_REVIEWS = 4, 80, 30
_ROUND = Options.rough(max_iterations=2, tolerance=1e-3)
_SETTLE = Options.rough(max_iterations=20, tolerance=1e-6)
# The weight that lets a suspect join what the trusted factors leave apart, and no more.
_TRACE = 1e-9


def reject(
    problem: Problem, given: State, suspects: list[np.ndarray], options: Options, initialize: bool
) -> tuple[State, list[Tensor]]:
    """A state near the solution without the false `suspects`, and each batch's weights, 0 or 1."""
    problem = replace(problem, batches=[replace(batch, loss=None) for batch in problem.batches])
    search = _Search(problem, suspects, options)
    start = search.trusted_start(given) if initialize else given
    for _ in range(_MOST_PASSES):
        state, kept = search.graduate(start)
        before = torch.cat(search.thresholds, 1)
        state, kept = search.review(state, kept)
        if (torch.cat(search.thresholds, 1) > 0.1 * before).all():
            break
    return state, kept


class _Search:
    """Lists have a tensor for each batch: (graphs, factors), or (graphs, 1) for a threshold."""

    def __init__(self, problem: Problem, suspects: list[np.ndarray], options: Options) -> None:
        self.problem, self.options, form = problem, options, problem.form
        self.suspects = [torch.from_numpy(mask).to(form.device)[None] for mask in suspects]
        self.one = torch.ones(form.graphs, 1, dtype=form.dtype, device=form.device)
        self.stated = [
            scipy.special.chdtri(batch.size, _FALSE_ALARMS) * self.one for batch in problem.batches
        ]
        self.thresholds = self.stated

    def trusted_start(self, given: State) -> State:
        weights = [torch.where(suspect, _TRACE, self.one) for suspect in self.suspects]
        state = geometric.from_frames_alone(weighted(self.problem, weights), given)
        if not geometric.can_grow(self.problem):
            return state
        # Without their loops closed one by one, most true sightings would look false.
        wary = [
            replace(b, loss=None if b.trusted.all() else Cauchy(3.0)) for b in self.problem.batches
        ]
        return landmarks.grow(replace(self.problem, batches=wary), state, self.options)

    def graduate(self, state: State) -> tuple[State, list[Tensor]]:
        excess = self._excess(self._squares(state))
        steepness = 1 / (2 * torch.cat(excess, 1).amax(1, keepdim=True) - 1).clamp(min=1.0)
        for _ in range(_MOST_ROUNDS):
            weights = [
                ((steepness * (steepness + 1) / x).sqrt() - steepness).clamp(0, 1) for x in excess
            ]
            if all(((w == 0) | (w == 1)).all() for w in weights):
                break
            state = self._descend(state, weights, _ROUND)
            excess, steepness = self._excess(self._squares(state)), _STEEPENING * steepness
        return state, [(x <= 1).to(x.dtype) for x in excess]

    def review(self, state: State, kept: list[Tensor]) -> tuple[State, list[Tensor]]:
        """Throw out the worst kept factors or, if none is bad, take back those that fit."""
        tried = set()
        for _ in range(_MOST_REVIEWS):
            state = self._descend(state, kept, _SETTLE)
            surprises = _surprises(self.problem, state, kept)
            self.thresholds = list(map(_threshold, surprises, kept, self.suspects, self.stated))
            excess, is_in = torch.cat(self._excess(surprises), 1), torch.cat(kept, 1) > 0
            # A false factor makes its true neighbours look bad too, but less so.
            worst = (excess * is_in).amax(1, keepdim=True)
            purged = is_in & (excess <= (0.5 * worst).clamp(min=1.0))
            verdict = torch.where(worst > 1, purged, excess <= 1)
            key = is_in.cpu().numpy().tobytes()
            # Factors that contradict each other could go out and come back for ever.
            if torch.equal(verdict, is_in) or (key in tried and (worst <= 1).all()):
                break
            tried.add(key)
            kept = list(verdict.to(excess.dtype).split([len(b) for b in self.problem.batches], 1))
        return state, kept

    def _descend(self, state: State, weights: list[Tensor], options: Options) -> State:
        self.options.report(f"{sum(int((w == 0).sum()) for w in weights)} factors rejected so far")
        return descend(without_zeros(self.problem, weights), state, options).state

    def _squares(self, state: State) -> list[Tensor]:
        return [b.residuals(b.gather(state)).square().sum(0) for b in self.problem.batches]

    def _excess(self, squares: list[Tensor]) -> list[Tensor]:
        """Each suspect's square over its threshold, and zero for the others."""
        parts = zip(squares, self.thresholds, self.suspects, strict=True)
        return [
            square.nan_to_num(0.0) / threshold * suspect for square, threshold, suspect in parts
        ]


def _threshold(surprises: Tensor, kept: Tensor, suspects: Tensor, stated: Tensor) -> Tensor:
    # A factor that nothing else checks says nothing of the noise.
    telling = suspects & (kept > 0) & (surprises > 1e-12 * stated)
    usual = surprises.masked_fill(~telling, torch.nan).nanquantile(0.9, 1, keepdim=True)
    lowered = (_MARGIN * usual).clamp(_LOWEST * stated, stated)
    return torch.where(telling.sum(1, keepdim=True) >= _ENOUGH, lowered, stated)


def weighted(problem: Problem, weights: list[Tensor]) -> Problem:
    batches = [replace(b, weights=w) for b, w in zip(problem.batches, weights, strict=True)]
    return replace(problem, batches=batches)


def without_zeros(problem: Problem, weights: list[Tensor]) -> Problem:
    """A false loop closure fills the factor in even at weight zero, so it is taken out."""
    keep = [w.any(0).cpu().numpy() for w in weights]
    problem = weighted(problem, weights)
    return problem if all(mask.all() for mask in keep) else problem.subset(keep, reorder=True)


def _surprises(problem: Problem, state: State, kept: list[Tensor]) -> list[Tensor]:
    """By how much each factor raises the least squared error of the kept factors other than itself.

    A residual alone misjudges both ways. A false factor can bend a loose graph until it fits, and a
    true one that was left out is far off wherever the rest is unsure.
    """
    current = weighted(problem, kept)
    point = current.evaluate(state, jacobian=True)
    triangle = linear.Cholesky(current, point).triangle
    inverse, columns, surprises = SelectedInverse(triangle), problem.structure.columns, []
    for batch, is_in in zip(problem.batches, kept, strict=True):
        residuals, jacobian, _ = (x.cpu().double() for x in batch.linearize(batch.gather(state)))
        residuals, jacobian = residuals.permute(1, 2, 0), jacobian.permute(2, 3, 0, 1)
        pairs = zip(batch.spaces, batch.slots, strict=True)
        scalars = np.concatenate([columns.scalars(space)[:, index] for space, index in pairs]).T
        spread = jacobian @ torch.from_numpy(inverse.blocks(scalars)) @ jacobian.mT
        sign = 1 - 2 * is_in.cpu().double()[..., None, None]
        # The slack is for a factor that nothing else checks, where this is zero over zero.
        variance = (1 + 1e-4) * torch.eye(batch.size, dtype=torch.float64) + sign * spread
        solved = torch.linalg.solve_ex(variance, residuals).result
        surprises.append((residuals * solved).sum(-1).abs().nan_to_num(0.0).to(is_in))
    return surprises
