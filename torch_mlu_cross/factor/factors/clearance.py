"""The least gap along the whole of a plan, by branch and bound.

Between two places with the gaps a and b, over which a gap can change by at most c, it is at least
(a + b - c) / 2. Only the stretches on which that could be the least, or not positive, are divided.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .gaps import Gaps

_PARTS = 4
# The way between two states is cut into at most 4^8 stretches.
_MOST_DIVISIONS = 8
# Bounds the memory of one round.
_GAPS_AT_ONCE = 1 << 18


class _Stretches(NamedTuple):
    """For each, its group in all graphs, its start and its change, and the gaps at its two ends."""

    group: np.ndarray
    start: np.ndarray
    change: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def pick(self, index: np.ndarray | slice) -> "_Stretches":
        return _Stretches(*(x[index] for x in self))


@dataclass(frozen=True)
class Clearance:
    """As `Model.clearance`. It is positive only if every gap is, all the way."""

    gaps: Gaps

    def __call__(
        self, state: Tensor, next_state: Tensor, groups: np.ndarray, count: int
    ) -> np.ndarray:
        # It loads LLVM, which importing the package must not.
        from ..compiler.direct import tabulator

        size, graphs = len(state) // 2, state.shape[1]
        start, end = (x[:size].flatten(1).T.cpu().double().numpy() for x in (state, next_state))
        measure = tabulator(self.gaps, state[:size].flatten(1).T, self.gaps.count)
        rates = self.gaps.rates(np.abs(np.concatenate([start, end])).max(0, initial=0))
        least = np.full(graphs * count, np.inf)
        group = (count * np.arange(graphs)[:, None] + groups).ravel()
        at_once = max(1, _GAPS_AT_ONCE // (_PARTS * self.gaps.count))

        def search(stretches: _Stretches, divisions: int) -> None:
            group, _, change, before, after = stretches
            np.minimum.at(least, group, np.minimum(before, after).min(1))
            most_change = np.abs(change) @ rates
            bound, best = 0.5 * (before + after - most_change), least[group, None]
            may_touch = (bound <= 0) & (best > 0)
            if divisions == _MOST_DIVISIONS:
                np.minimum.at(least, group, np.where(may_touch, bound, np.inf).min(1))
                return
            may_be_least = (bound < best) & (most_change > self.gaps.resolution)
            doubtful = np.flatnonzero((may_touch | may_be_least).any(1))
            for first in range(0, len(doubtful), at_once):
                search(divided(stretches.pick(doubtful[first : first + at_once])), divisions + 1)

        def divided(whole: _Stretches) -> _Stretches:
            change = whole.change / _PARTS
            starts = whole.start + np.arange(_PARTS)[:, None, None] * change
            starts = starts.reshape(-1, size)
            inner = measure(starts[len(change) :])
            before, after = np.vstack([whole.before, inner]), np.vstack([inner, whole.after])
            group, change = np.tile(whole.group, _PARTS), np.tile(change, (_PARTS, 1))
            return _Stretches(group, starts, change, before, after)

        for first in range(0, len(group), at_once):
            own = slice(first, first + at_once)
            ends = measure(start[own]), measure(end[own])
            search(_Stretches(group[own], start[own], end[own] - start[own], *ends), 0)
        return least.reshape(graphs, count)
