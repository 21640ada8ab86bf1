"""The surprise beyond which a factor is false: by the stated noise, or by the noise that is seen.

Suspects of one sort in one connected part are a population, and share a threshold. All that is learnt
is a multiple of their quantiles, so a common scale of the stated noise drops out.
"""

from typing import NamedTuple

import numpy as np
import scipy.special
import torch

from ..problem.problem import Problem
from .surprises import Surprises

# A true factor with Gaussian noise exceeds its threshold with this probability.
_FALSE_ALARMS = 1e-6
# So many true factors give the scale of their noise to about a fifth.
_ENOUGH = 30
# The first guess is from this quantile, as some of the factors that it is made from are false.
_LOW = 0.25
# The share of the factors that fit a threshold which starts low.
_FEW = 0.1
# Real errors have long tails. Where the ratio of the 90th percentile to the median is x times a
# Gaussian's, the largest surprise on public pose graphs is under x^5 times a Gaussian's threshold,
# and under 100 times that percentile.
_TAIL_POWER, _LONGEST_TAIL = 5, 100
# A threshold that lets more of the decoys through was learnt from false factors.
_DECOYS_PASSING = 0.25
# The share of the decoys that are as convincing as the factors admitted first.
_IMITATORS = 0.01
# Beyond a Gaussian's reach, a factor is rejected at these odds of being false, and not at even odds.
_ODDS_IN_THE_TAIL = 0.05
# A gap in log volume that sets a factor apart from those below it.
_APART = 3
# The log of the number of decoys under a log volume has about this slope on public pose graphs.
_DECOY_SLOPE = 0.6
# Errors below this share of the stated sigmas, or so many epsilons of a decoy's, are rounding.
_LEAST_SCALE, _ROUNDING = 1e-6, 100


class Population(NamedTuple):
    """`members` are places among all factors, and `size` is the length of their residuals."""

    name: str
    size: int
    members: np.ndarray


def populations(problem: Problem, suspects: np.ndarray) -> list[Population]:
    """Those that are large enough to learn from. How their noise was given makes no difference."""
    sorts = [(batch.model.name, batch.size, batch.spaces) for batch in problem.batches]
    sort = np.repeat([sorts.index(one) for one in sorts], [len(b) for b in problem.batches])
    keys = np.where(suspects, problem.parts.factors.labels * len(sorts) + sort, -1)
    order = keys.argsort(kind="stable")
    runs = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return [
        Population(sorts[sort[run[0]]][0], sorts[sort[run[0]]][1], run)
        for run in runs
        if len(run) >= _ENOUGH and suspects[run[0]]
    ]


def _quantile(values: np.ndarray, where: np.ndarray, share: float) -> np.ndarray:
    """(graphs, 1): over all other axes, of the values in the mask `where`. NaN if there are none."""
    ordered = np.sort(np.where(where, values, np.nan).reshape(len(values), -1), 1)
    count = (~np.isnan(ordered)).sum(1, keepdims=True)
    return np.take_along_axis(ordered, (share * count).astype(np.int64), 1)


class Thresholds:
    """
    Attributes:
        values, stated: (graphs, factors), the thresholds now and by the stated noise.
        gaussian: likewise, the thresholds for the noise that was seen, if it had no long tail.
        scales: (graphs, populations), the noise that was seen over the stated, or NaN.
        learning: (graphs, populations), those that have not gone back to the stated noise.
    """

    def __init__(self, problem: Problem, suspects: np.ndarray) -> None:
        self._problem, self._epsilon = problem, torch.finfo(problem.form.dtype).eps
        self.populations = populations(problem, suspects)
        sizes, of_factor = np.unique(problem.structure.pattern.heights, return_inverse=True)
        stated = _chi_squared(sizes, 1 - _FALSE_ALARMS)[of_factor]
        self.stated = np.tile(stated, (problem.form.graphs, 1))
        self.values, self.gaussian = self.stated.copy(), self.stated.copy()
        self.learning = np.ones((problem.form.graphs, len(self.populations)), bool)
        self.scales = np.full(self.learning.shape, np.nan)
        self._limits: list[tuple[np.ndarray, np.ndarray]] = []

    def limit(self, decoys: np.ndarray) -> None:
        """Bound what may be learnt, by the (graphs, rows, shuffles) residuals of decoys."""
        squares = self._problem.sum_by_factor(decoys**2)
        self._limits = []
        for _, _, members in self.populations:
            most = _quantile(squares[:, members], np.array(True), _DECOYS_PASSING)
            least = _LEAST_SCALE**2 * self.stated[:, members[:1]]
            self._limits.append((np.fmax(least, (_ROUNDING * self._epsilon) ** 2 * most), most))

    def medians(self, values: np.ndarray, among: np.ndarray) -> np.ndarray:
        """For each factor that of its population, over a (factors,) mask, or else infinity."""
        medians = np.full(values.shape, np.nan)
        for _, _, members in self.populations:
            own = values[:, members]
            medians[:, members] = _quantile(own, among[members] & (own > 0), 0.5)
        return np.where(among & (medians > 0), medians, np.inf)

    def guess(self, judged: Surprises, among: np.ndarray) -> None:
        """Before any factor is judged. Too low a guess is mended later, and too high a one is not."""
        surprises, telling = judged.values, judged.checked & among
        for number, (_, size, members) in enumerate(self.populations):
            low = _quantile(surprises[:, members], telling[:, members], _LOW)
            self._set(number, low / _chi_squared(size, _LOW) * self.stated[:, members[:1]])

    def start_low(self, needed: np.ndarray) -> None:
        """Where the guess was made from a solution that false factors had bent, start far below it.

        A threshold that is too high confirms itself, while one that is too low rises at each review.
        """
        for number, (_, size, members) in enumerate(self.populations):
            if needed[members].mean() > 0.5:
                variance = self.values[:, members[:1]] / self.stated[:, members[:1]]
                share = max(_FEW, 0.5 * _ENOUGH / len(members))
                self._set(number, variance * _chi_squared(size, share))

    def learn(self, judged: Surprises, kept: np.ndarray) -> None:
        """From the factors that are kept, and that others check."""
        surprises, telling = judged.values, judged.checked & kept
        for number, (_, size, members) in enumerate(self.populations):
            own, count = telling[:, members], telling[:, members].sum(1, keepdims=True)
            middle, high = (_quantile(surprises[:, members], own, share) for share in (0.5, 0.9))
            variance = high / _chi_squared(size, 0.9)
            tail = variance / (middle / _chi_squared(size, 0.5))
            gaussian = variance * self.stated[:, members[:1]]
            # With room for the error of the quantiles.
            longer = np.fmax(tail**_TAIL_POWER, 1 + 3 / np.sqrt(count))
            self._set(number, np.minimum(gaussian * longer, _LONGEST_TAIL * high))
            self.gaussian[:, members] = gaussian
            sound = (count >= _ENOUGH) & ~(gaussian > self._limits[number][1])
            self.scales[:, number] = np.where(sound, np.sqrt(variance), np.nan)[:, 0]

    def convincing(self, judged: Surprises, admitted: np.ndarray) -> np.ndarray:
        """The factors that fit better than nearly all the decoys of those not yet `admitted`."""
        convincing = np.ones(self.values.shape, bool)
        for _, _, members in self.populations:
            bar = _quantile(judged.decoy_volumes[:, members], ~admitted[members, None], _IMITATORS)
            convincing[:, members] = ~(judged.volumes[:, members] >= bar)
        return convincing

    def coincidence(self, judged: Surprises) -> np.ndarray:
        """Above 1 for a factor whose fit is probably chance, even if it is under its threshold.

        Among many false factors a few fit. The decoys of those that do not fit tell how many should
        fit as well as this one. The odds are that number over the number that fit about as badly or
        worse. Beyond a Gaussian's reach a factor also needs peers in surprise, and much lower odds.
        """
        fitting, odds = judged.values <= self.values, np.zeros(self.values.shape)
        for _, _, members in self.populations:
            for graph in np.flatnonzero(~fitting[:, members].all(1)):
                values, checked, volumes, _, decoys = (x[graph, members] for x in judged)
                fits = fitting[graph, members]
                false = _count_up_to(decoys[~fits], volumes) / decoys.shape[1]
                others = volumes[fits & checked]
                in_tail = _ODDS_IN_THE_TAIL * np.minimum(
                    _count_from(values[fits], values / 2), _count_from(others, volumes - _APART)
                )
                in_tail[values <= self.gaussian[graph, members]] = np.inf
                peers = np.minimum(_count_from(others, volumes - np.log(2)), in_tail)
                odds[graph, members] = np.where(checked, false / peers, 0.0)
        # The root puts it on the scale of a surprise over its threshold.
        return np.sqrt(odds)

    def give_up_where_unsound(self, judged: Surprises, kept: np.ndarray) -> bool:
        """Go back to the stated noise where too few factors fit, or decoys would. Did any?"""
        for number, (_, _, members) in enumerate(self.populations):
            telling = (kept & judged.checked)[:, members, None]
            most = _quantile(judged.decoy_values[:, members], telling, _DECOYS_PASSING)
            self.scales[self.gaussian[:, members[0]] > most[:, 0], number] = np.nan
        unsound = self.learning & np.isnan(self.scales)
        self.learning &= ~unsound
        for number in range(len(self.populations)):
            self._set(number, np.nan)
        return bool(unsound.any())

    def _set(self, number: int, values: np.ndarray | float) -> None:
        """A NaN leaves a threshold as it is."""
        members, (least, most) = self.populations[number].members, self._limits[number]
        bounded = np.maximum(np.fmin(values, most), least)
        learnt = np.where(np.isnan(values), self.values[:, members], bounded)
        self.values[:, members] = np.where(
            self.learning[:, [number]], learnt, self.stated[:, members]
        )


def _count_up_to(decoys: np.ndarray, volumes: np.ndarray) -> np.ndarray:
    """How many of the decoys' volumes are under each. Below the least it is a fraction of one."""
    ordered = np.sort(decoys, None)
    fraction = np.exp(_DECOY_SLOPE * np.minimum(volumes - ordered[0], 0))
    return np.fmax(ordered.searchsorted(volumes), fraction)


def _count_from(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """How many of the values reach each bound, and at least 1."""
    return np.maximum(len(values) - np.sort(values).searchsorted(bounds), 1)


def _chi_squared(size: np.ndarray | int, share: float) -> np.ndarray:
    return scipy.special.chdtri(size, 1 - share)
