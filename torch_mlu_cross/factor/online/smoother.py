"""`Smoother`: an estimate of a growing graph, kept up to date."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..graph import Graph, contents_of
from ..model.factors import Factors, measurement_of
from ..model.table import Table
from ..model.variables import VariablesLike, selection_of
from ..tensors import as_float_tensor
from .estimate import Estimate


class Smoother:
    """Follows a graph as it changes, at a cost that follows the change. It works on the CPU.

    It copies a factor's tensors when it takes the factor in. If you write to one later, tell it so
    with the handle's `update()`.

    Args:
        lag: makes it a window, which marginalises older variables out of the graph. It is a span
            of time if updates have a `time`. Otherwise it is a count of poses or, in a graph that
            has none, of the variables of one name. A landmark is as old as its last sighting.
        tolerance: the share of the cost that may be lost by not linearising again, as estimated.
    """

    def __init__(self, graph: Graph, *, lag: float | None = None, tolerance: float = 3e-4) -> None:
        # It loads SciPy and Numba, which importing the package must not.
        from .core import Core

        if not isinstance(graph, Graph):
            raise GraphError(f"a smoother follows a Graph, not a {type(graph).__name__}")
        if contents_of(graph).precision.format().batched:
            raise GraphError("a smoother follows one graph, and this is a batch")
        if lag is not None and not (lag := _number(lag, "lag")) >= 0:
            raise GraphError(f"lag must not be negative, and is {lag}")
        if not 0 < (tolerance := _number(tolerance, "tolerance")) < 1:
            raise GraphError(f"tolerance must be between 0 and 1, not {tolerance}")
        self._core = Core(graph, lag, tolerance)

    @property
    def graph(self) -> Graph:
        """The one that it follows."""
        return self._core.graph

    def update(self, time: float | None = None) -> Estimate:
        """Take in all that was added to the graph, changed or removed since the last call.

        If it raises, the smoother is as it was, and the next call takes the changes in again.

        Args:
            time: that of the new variables, for a window. The window ends at the latest so far.
        """
        return self._core.update(None if time is None else _number(time, "time"))

    def chi_squared(
        self,
        factors: Factors,
        *,
        sigmas: Any = None,
        covariance: Any = None,
        information: Any = None,
    ) -> Tensor:
        """Test factors, such as loop closures, against the last estimate without adding them.

        Each gets its squared Mahalanobis distance under its own noise and the estimate's covariance.
        That of a true one is chi-squared, with a degree of freedom for each entry of its residual.

        Raises:
            UnderconstrainedError: the estimate does not tell what a factor measures.
        """
        forms = {"sigmas": sigmas, "covariance": covariance, "information": information}
        entry = contents_of(self.graph).entry_of(measurement_of(factors), forms)
        return torch.from_numpy(self._core.chi_squared(entry).reshape(factors.shape))

    def keep(self, variables: VariablesLike) -> None:
        """Have these stay in the window however old they are, as a constant bias or a map must."""
        with self._core.lock:
            self._core.ages.kept.update(dict.fromkeys(self._keys(variables), True))

    def release(self, variables: VariablesLike) -> None:
        """Undo `keep`."""
        with self._core.lock:
            for key in self._keys(variables):
                self._core.ages.kept.pop(key, None)

    def stamp(self, variables: VariablesLike, times: Any) -> None:
        """Give variables their own times, one for all or one each, from the next update on."""
        keys, given = self._keys(variables), as_float_tensor(times, "times").reshape(-1).tolist()
        if len(given) not in (1, len(keys)) or not all(map(math.isfinite, given)):
            raise GraphError(f"times must be one finite number, or {len(keys)} of them")
        with self._core.lock:
            if self._core.ages.lag is None or not self._core.ages.clock.get("timed", True):
                raise GraphError(
                    "times are for a window with a lag, and must start with its first update"
                )
            self._core.ages.given.update(zip(keys, itertools.cycle(given)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph and the state of the run. A file that was there stays whole if that fails."""
        from . import runs

        with self._core.lock:
            runs.save(path, self._core)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], custom: Mapping[str, Any] | Iterable[Any] = ()
    ) -> "Smoother":
        """Resume a saved run, in a new `graph`. Its first `update` gives the estimate again.

        Args:
            custom: your own functions, losses, manifolds, arms and distance grids that the graph
                uses. The file has only their names. Give a dictionary by those names where they are
                not the objects' own.

        Raises:
            FileFormatError: the file is damaged, or of a later format.
        """
        from . import runs

        smoother = object.__new__(cls)
        cls._resume(smoother, runs.load(path, custom))
        return smoother

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Smoother cannot be pickled or copied; use its save and load")

    def _resume(self, core: Any) -> None:
        self._core = core

    def _keys(self, variables: VariablesLike) -> list[tuple[Table, int]]:
        table, serials = contents_of(self.graph).own(selection_of(variables, "variables"))
        return [(table, serial) for serial in serials.ravel().tolist()]


def _number(value: Any, name: str) -> float:
    is_numeric = isinstance(value, int | float | np.number | np.ndarray | Tensor)
    if isinstance(value, bool) or not is_numeric or getattr(value, "ndim", 0) > 0:
        raise GraphError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise GraphError(f"{name} must be finite, not {value}")
    return float(value)
