"""Copies the engine's values out, for estimates that never change."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import GraphError
from . import edits
from .estimate import Covariances, Estimate
from .mirror import Mirror


class Publisher:
    """Makes estimates at a cost that follows the change.

    It has two arrays of values, and writes to the older unless somebody still holds its estimate.
    """

    def __init__(self) -> None:
        self._last: tuple[np.ndarray, Callable[[], Any]] = np.zeros(0), lambda: None
        self._older = self._last

    def publish(self, mirror: Mirror, discarded: int, covariances: Covariances) -> Estimate:
        (last, _), (values, holder) = self._last, self._older
        if len(last) < mirror.size:
            values = np.concatenate([last, np.full(mirror.size, -1.0)])
        elif holder() is not None or len(values) < len(last):
            values = last.copy()
        edits.publish(mirror.engine.address, last, values)
        estimate = Estimate(mirror, values, discarded, covariances)
        self._older, self._last = self._last, (values, weakref.ref(estimate))
        return estimate

    def require_latest(self, estimate: Estimate) -> None:
        if self._last[1]() is not estimate:
            raise GraphError(
                "the smoother has been updated since this estimate; read its covariances before "
                "the next update, or those of the latest estimate"
            )
