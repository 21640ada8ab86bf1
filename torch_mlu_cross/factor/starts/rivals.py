"""Tries the other explanation: that a rejected factor is true, and the kept ones against it false.

Factors that agree with each other pass a review one by one, even if all are false. So the most
plausible rejected factor of each part is put in, with those that side with it, in the place of those
that resist it most. The side with the lower truncated cost stays.
"""

import numpy as np
import scipy.sparse

from ..problem.parts import Segments
from ..solver.options import Options
from .choice import mix
from .outliers import Search
from .surprises import squares

# Each costs about a solve. A lone factor gets only the first, as most are plainly false.
_MOST_CHALLENGES, _LONE_CHALLENGES = 4, 1
# Factors keep each other company if their ends are within this many trusted factors.
_NEAR = 3
# No more kept factors than this give way to a challenger.
_MOST_RIVALS = 32
# A rejected factor sides with the challenger if that brings its square down to this share.
_EXPLAINED = 0.1
_TRIAL = Options.rough(max_iterations=3, tolerance=1e-2)


def challenge(search: Search) -> np.ndarray:
    """Change sides where that is better. Returns the factors on two sides of about equal number."""
    parts, contested = search.problem.parts.factors, np.zeros(search.kept.shape, bool)
    untried = search.needed | (search.at_first.values <= search.thresholds.values)
    for attempt in range(_MOST_CHALLENGES):
        eligible = untried & ~search.kept & (search.excess > 1)
        company = _company(search, eligible)
        if attempt >= _LONE_CHALLENGES:
            eligible &= company > 1
        challengers = eligible & (_ranks(parts, search.at_first.volumes, -company, ~eligible) == 0)
        if not challengers.any():
            break
        kept, state = search.kept, search.state
        price = parts.max(challengers * search.thresholds.values, 0.0)
        side, rivals, explained = _sides(search, challengers, price)
        untried &= ~(challengers | explained)
        if not side.any():
            continue
        cost = _truncated_cost(search, price)
        search.admit(side)
        search.kept = kept & ~rivals | side
        search.review()
        better = _truncated_cost(search, price) < cost
        counts = parts.sum(search.kept & ~kept), parts.sum(kept & ~search.kept)
        even = 2 * np.minimum(*counts) > np.maximum(*counts)
        contested |= (search.kept != kept) & parts.spread(even)
        untried &= search.kept == kept
        search.kept = np.where(parts.spread(better), search.kept, kept)
        search.state = mix(search.problem, better, search.state, state)
        search.review()
    return contested


def _sides(search: Search, challengers: np.ndarray, price: np.ndarray) -> tuple[np.ndarray, ...]:
    """The challengers' side, their rivals, and the rejected factors that the attempt explained.

    The first two are empty unless the challenger fits once twice its side's number have given way.
    Fitting is raising the squared error by less than the (graphs, parts) `price` of a rejection.
    """
    parts, kept = search.problem.parts.factors, search.kept
    search.admit(challengers)
    resisting = kept & search.suspects
    ranks = _ranks(parts, -search.strain(challengers), ~resisting)
    before = squares(search.problem, search.state)

    def trial(rivals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = kept & ~rivals | challengers
        after = squares(search.problem, search.descend(weights, _TRIAL))
        rise = parts.sum(np.where(weights, after, 0.0) - np.where(kept, before, 0.0))
        return after, parts.spread(rise < price)

    after, fits = trial(resisting & (ranks < _MOST_RIVALS))
    explained = ~kept & (after < _EXPLAINED * before)
    side = fits & (challengers | explained)
    rivals = resisting & (ranks < np.minimum(2 * parts.spread(parts.sum(side)), _MOST_RIVALS))
    if side.any():
        fits = trial(rivals)[1]
    return side & fits, rivals & fits, explained


def _truncated_cost(search: Search, price: np.ndarray) -> np.ndarray:
    own = squares(search.problem, search.state)
    parts = search.problem.parts.factors
    return parts.sum(np.where(search.kept, own, parts.spread(price)))


def _company(search: Search, among: np.ndarray) -> np.ndarray:
    """For each of these factors, how many of them join about the same places, itself included."""
    at, company = np.flatnonzero(among.any(0)), np.zeros(among.shape)
    ends = np.concatenate([own[:, [0, -1]] for own in search.problem.structure.batch_columns])[at]
    identity = scipy.sparse.identity(search.trusted_links.shape[0], format="csr")
    near = [scipy.sparse.csr_array(identity[end]) for end in ends.T]
    first, last = near
    for _ in range(_NEAR):
        near = [each + each @ search.trusted_links for each in near]
    beside = (near[0] @ first.T) * (near[1] @ last.T) + (near[0] @ last.T) * (near[1] @ first.T)
    company[:, at] = ((beside > 0) @ among[:, at].T.astype(float)).T
    return company


def _ranks(parts: Segments, *keys: np.ndarray) -> np.ndarray:
    """The place of each factor within its part, sorted by the last key, then the one before it."""
    order = np.lexsort((*keys, np.broadcast_to(parts.labels, keys[0].shape)))
    return order.argsort(1) - np.sort(parts.labels).searchsorted(parts.labels)
