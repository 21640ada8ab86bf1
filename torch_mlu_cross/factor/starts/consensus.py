"""Fits a pose or a point to each range of rays, of which some may be false."""

from collections.abc import Callable, Sequence

import numpy as np

# In square radians. A ray's cost is the logarithm of this plus its squared angle.
_NOISE = 2e-3**2
# A ray that is off by less than this agrees with a fit.
_AGREES = 1e-2**2
# Sampling ends when the chance is this small that no sample was of true rays alone.
_MISSED, _MOST_SAMPLES = 1e-4, 200


class Consensus:
    """For the ranges of rays between two `bounds`.

    Args:
        weights: (rays, graphs).
        errors: gives each ray's squared angle at (ranges, graphs, ...) values.
        wary: whether a ray may be false. If not, the cost is the sum of the errors.
    """

    def __init__(
        self,
        bounds: np.ndarray,
        weights: np.ndarray,
        errors: Callable[[np.ndarray], np.ndarray],
        wary: bool,
    ) -> None:
        self._bounds, self._weights, self._errors, self._wary = bounds, weights, errors, wary

    def cost_of(self, values: np.ndarray) -> np.ndarray:
        """As a mean squared angle, geometric if wary. An angle that has no value is a half turn."""
        errors = np.fmin(self._errors(values), 4.0)
        if self._wary:
            return np.asarray(np.exp(self._mean(np.log(errors + _NOISE))))
        return self._mean(errors)

    def fit(
        self, candidates: Callable[[np.ndarray], Sequence[np.ndarray]], sample: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best values and their cost. `candidates` fits weighted rays, and needs `sample` of them."""
        bounds, weights, counts = self._bounds, self._weights, np.diff(self._bounds)
        best, *others = candidates(weights)
        cost = self.cost_of(best)

        def offer(offers: Sequence[np.ndarray]) -> None:
            for values in offers:
                better = (own := self.cost_of(values)) < cost
                best[better], cost[better] = values[better], own[better]

        offer(others)
        if not self._wary:
            return best, cost
        random, live = np.random.default_rng(0), np.add.reduceat(weights, bounds[:-1])
        ranges = np.arange(len(counts)).repeat(counts)[:, None]
        first = np.arange(len(ranges))[:, None] - bounds[ranges] < sample
        for drawn in range(_MOST_SAMPLES):
            missed = 1 - self._mean(self._errors(best) < _AGREES) ** sample
            # A few rays have only so many samples.
            needy = (missed ** (drawn + 1) > _MISSED) & (live > sample) & (drawn < live**sample)
            if not needy.any():
                break
            keys = 2 * ranges + (weights == 0) + random.random(ranges.shape)
            chosen = np.zeros(weights.shape)
            np.put_along_axis(chosen, keys.argsort(0), first, 0)
            offer(candidates(chosen * needy.repeat(counts, 0)))
        for _ in range(2):
            offer(candidates(weights / (1 + np.fmin(self._errors(best), 4.0) / _AGREES) ** 2))
        return best, cost

    def _mean(self, x: np.ndarray) -> np.ndarray:
        starts, weights = self._bounds[:-1], self._weights
        return np.asarray(np.add.reduceat(weights * x, starts) / np.add.reduceat(weights, starts))
