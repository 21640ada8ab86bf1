"""How well each factor agrees with what the kept factors, other than itself, predict for it.

A residual alone misjudges both ways. A false factor can bend a loose graph until it fits, and a true
one that was left out is far off wherever the rest is unsure. With S the covariance of the solution,
the whitened residual r of a factor has the variance V = I + J S J' if it was left out, and I - J S J'
if it was kept. Its surprise r' V^-1 r is by how much it raises the least squared error of the others.

Masks, weights and results are (graphs, factors) on the host, with the batches end to end.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..model.table import State
from ..problem.problem import Evaluation, Problem
from ..solver import linear
from ..sparse.inverse import SelectedInverse

# Added to V, which is zero for a kept factor that nothing else checks.
_SLACK = 1e-6
# Draws from the solution's distribution. So many give a surprise to within a factor of about 2.
_DRAWS = 24
# Decoys for each factor.
_SHUFFLES = 8


class Surprises(NamedTuple):
    """
    Attributes:
        checked: the other factors predict some of this one.
        volumes: the log of the volume of all residuals that would be less surprising. A false factor
            fits as well with a chance in proportion to it, whatever the scale of the noise.
        decoy_values, decoy_volumes: the same for its decoys, on a last axis.
    """

    values: np.ndarray
    checked: np.ndarray
    volumes: np.ndarray
    decoy_values: np.ndarray
    decoy_volumes: np.ndarray

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...]) -> "Surprises":
        blank = np.full((*shape, _SHUFFLES), np.nan)
        return cls(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape), blank, blank)

    def updated(self, where: np.ndarray, new: "Surprises") -> "Surprises":
        """With the `new` ones for the factors in a (factors,) mask."""
        copies = [x.copy() for x in self]
        for whole, part in zip(copies, new, strict=True):
            whole[:, where] = part
        return Surprises(*copies)


def weighted(problem: Problem, weights: np.ndarray) -> Problem:
    form = problem.form
    tensors = (torch.tensor(w).to(form.dtype).to(form.device) for w in problem.by_batch(weights))
    batches = [replace(b, weights=w) for b, w in zip(problem.batches, tensors, strict=True)]
    return replace(problem, batches=batches)


def only(problem: Problem, keep: np.ndarray) -> Problem:
    """With the factors in a (factors,) mask. A false loop fills the triangle in even at weight 0."""
    return problem if keep.all() else problem.subset(problem.by_batch(keep), reorder=True)


def squares(problem: Problem, state: State) -> np.ndarray:
    """Of the residuals of a problem with no weights and no losses."""
    return 2 * problem.evaluate(state, jacobian=False).costs


def decoys(problem: Problem, state: State) -> np.ndarray:
    """(graphs, rows, shuffles): the residuals that false factors would have.

    They are those of the same measurements once the variables of each part have changed places.
    Where that changes nothing, as in a fit of one variable, they are NaN.
    """
    random, columns = np.random.default_rng(0), problem.structure.columns
    real, heights = (
        problem.evaluate(state, jacobian=False).residuals,
        problem.structure.pattern.heights,
    )
    found = []
    for _ in range(_SHUFFLES):
        shuffled = {}
        for space, x in state.items():
            parts = problem.parts.columns.labels[columns.scalars(space)[0]]
            places = np.empty(len(parts), np.int64)
            places[parts.argsort(kind="stable")] = (parts + random.random(len(parts))).argsort()
            shuffled[space] = x.index_select(-1, torch.from_numpy(places).to(x.device))
        residuals = problem.evaluate(shuffled, jacobian=False).residuals
        changed = problem.sum_by_factor(np.abs(residuals - real)) > 0
        found.append(np.where(np.repeat(changed, heights, 1), residuals, np.nan))
    return np.stack(found, -1)


class Prediction:
    """The linear problem of the `kept` factors at a state, and its solution.

    Args:
        problem: has no weights and no losses. Its pattern holds the factors left out too.
    """

    def __init__(self, problem: Problem, state: State, kept: np.ndarray) -> None:
        self._problem, self._kept, self._state = weighted(problem, kept), kept, state
        self._unweighted, self._point = problem, self._problem.evaluate(state, jacobian=True)
        self._solver = linear.Cholesky(self._problem, self._point)
        self._step = self._solver.step(self._point)

    def exact(self, wanted: np.ndarray, decoys: np.ndarray) -> Surprises:
        """For those of the problem's own factors that a (factors,) mask wants."""
        problem, inverse = self._unweighted, SelectedInverse(self._solver.triangle)
        point = self._point if self._kept.all() else problem.evaluate(self._state, jacobian=True)
        columns, spreads = problem.structure.columns, []
        for batch, jacobian, own in zip(
            problem.batches,
            _jacobians(problem, point, wanted),
            problem.by_batch(wanted),
            strict=True,
        ):
            pairs = zip(batch.spaces, batch.slots[:, own], strict=True)
            scalars = np.concatenate([columns.scalars(space)[:, slots] for space, slots in pairs]).T
            spreads.append(jacobian @ inverse.blocks(scalars) @ jacobian.swapaxes(-1, -2))
        return self._judge(problem, point, wanted, spreads, self._kept[:, wanted], decoys)

    def sampled(self, whole: Problem, wanted: np.ndarray, decoys: np.ndarray) -> Surprises:
        """Roughly, for factors outside the problem, with S from draws S J' e for white noise e."""
        random, point = np.random.default_rng(0), whole.evaluate(self._state, jacobian=True)
        images = []
        for _ in range(_DRAWS):
            noise = random.standard_normal((1, self._point.residuals.shape[1]))
            force = self._problem.transposed_times(self._point, noise.repeat(len(self._kept), 0))
            images.append(whole.times(point, self._solver.solve(force)))
        spreads = [
            image @ image.swapaxes(-1, -2) / _DRAWS
            for image in _rows_by_batch(whole, np.stack(images, -1), wanted)
        ]
        return self._judge(whole, point, wanted, spreads, np.zeros((1, wanted.sum()), bool), decoys)

    def strain(self, pulling: np.ndarray) -> np.ndarray:
        """The squared change of each kept residual, if these factors pulled on the solution."""
        problem = weighted(self._unweighted, pulling)
        point = problem.evaluate(self._state, jacobian=True)
        change = self._solver.solve(problem.transposed_times(point, point.residuals))
        return problem.sum_by_factor(self._problem.times(self._point, change) ** 2)

    def _judge(
        self,
        problem: Problem,
        point: Evaluation,
        wanted: np.ndarray,
        spreads: list[np.ndarray],
        kept: np.ndarray,
        decoys: np.ndarray,
    ) -> Surprises:
        solved = point.residuals + problem.times(point, self._step.change)
        rows = _rows_by_batch(problem, np.concatenate([solved[..., None], decoys], -1), wanted)
        masks = np.split(kept, np.cumsum([spread.shape[1] for spread in spreads])[:-1], 1)
        batches = map(_surprises, spreads, rows, masks)
        return Surprises(*(np.concatenate(field, 1) for field in zip(*batches, strict=True)))


def _surprises(spread: np.ndarray, residuals: np.ndarray, kept: np.ndarray) -> Surprises:
    """From J S J', and (graphs, factors, size, 1 + shuffles) residuals with the real one first."""
    size, is_in = spread.shape[-1], kept[..., None, None]
    variance = (1 + _SLACK) * np.eye(size) + np.where(is_in, -spread, spread)
    root, status = torch.linalg.cholesky_ex(torch.from_numpy(variance))
    white = torch.linalg.solve_triangular(root, torch.from_numpy(residuals), upper=False).numpy()
    # A decoy has not pulled on the solution. Without a kept factor, its variance is V^-1.
    lower = root.numpy()
    white[..., 1:] = np.where(is_in, lower.swapaxes(-1, -2) @ residuals[..., 1:], white[..., 1:])
    # Rounding can make V indefinite where it is all but zero.
    sound = status.numpy() == 0
    values = np.where(sound[..., None], (white**2).sum(-2), 0.0)
    log_root = np.log(lower.diagonal(0, -2, -1)).sum(-1)
    volumes = 0.5 * size * np.log(values) + np.where(kept, -log_root, log_root)[..., None]
    is_padding = ~(spread.any((-1, -2)) | residuals[..., 0].any(-1))
    checked = sound & ~is_padding & (variance.trace(0, -2, -1) > 10 * size * _SLACK)
    own = np.nan_to_num(values[..., 0])
    return Surprises(own, checked, volumes[..., 0], values[..., 1:], volumes[..., 1:])


def _rows_by_batch(problem: Problem, rows: np.ndarray, wanted: np.ndarray) -> Iterator[np.ndarray]:
    """(graphs, wanted factors, size, k) for each batch, from (graphs, rows, k)."""
    ends = np.cumsum([len(batch) * batch.size for batch in problem.batches])
    parts = np.split(rows, ends[:-1], 1)
    for batch, part, own in zip(problem.batches, parts, problem.by_batch(wanted), strict=True):
        yield part.reshape(len(rows), len(batch), batch.size, rows.shape[-1])[:, own]


def _jacobians(problem: Problem, point: Evaluation, wanted: np.ndarray) -> Iterator[np.ndarray]:
    """(graphs, wanted factors, size, columns) for each batch."""
    assert point.jacobian is not None
    ends = np.cumsum([len(batch) * batch.size * sum(batch.widths) for batch in problem.batches])
    parts = np.split(point.jacobian, ends[:-1], 1)
    for batch, part, own in zip(problem.batches, parts, problem.by_batch(wanted), strict=True):
        entries = part.reshape(len(part), len(batch), -1)[:, own]
        blocks = np.split(entries, batch.size * np.cumsum(batch.widths)[:-1], -1)
        shape = (*entries.shape[:2], batch.size)
        pairs = zip(blocks, batch.widths, strict=True)
        yield np.concatenate([block.reshape(*shape, width) for block, width in pairs], -1)
