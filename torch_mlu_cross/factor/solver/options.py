"""The settings of a solve. `Graph.optimize` says what each means."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import GraphError

_METHODS = ("gauss-newton", "levenberg-marquardt")
ELIMINATIONS = ("cholesky", "qr", "schur", "iterative-schur")
_DEFAULT_TOLERANCE = 1e-9
# A gradient is that of the exact solution, so while iterations last the solve goes closer to it.
_GRADIENT_TOLERANCE = 1e-14
_MOST_RETRIES = 1024
NEVER = 2**63 - 1


def deadline_after(seconds: float | None) -> int:
    if seconds is None:
        return NEVER
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise GraphError(f"time_limit must be a number of seconds, 0 or more, not {seconds!r}")
    return int(min(time.perf_counter_ns() + 1e9 * seconds, NEVER))


@dataclass(frozen=True)
class Options:
    """
    Attributes:
        differentiable: a gradient of the solution is wanted.
        each_row: a step must be negligible for the residuals one by one, and not only in sum.
        wary: far from a minimum, Gauss-Newton gives way to damping unless its step is as predicted.
        deadline: as `time.perf_counter_ns` counts.
        multipliers: an earlier solve's `Structure`, and its multipliers.
    """

    method: str = "gauss-newton"
    max_iterations: int = 200
    tolerance: float | None = None
    step_tolerance: float = 0.0
    progress: Callable[[str], None] | None = None
    elimination: str | None = None
    constraint_tolerance: float = 1e-10
    initialize: bool = False
    robust: bool = False
    differentiable: bool = False
    each_row: bool = True
    wary: bool = False
    deadline: int = NEVER
    multipliers: tuple[Any, Any] | None = None
    unroll: int | None = None
    retries: int = 0

    def __post_init__(self) -> None:
        if self.method not in _METHODS:
            raise GraphError(f"unknown method {self.method!r}; choose from {', '.join(_METHODS)}")
        if self.elimination not in (None, *ELIMINATIONS):
            raise GraphError(
                f"unknown elimination {self.elimination!r}; choose from {', '.join(ELIMINATIONS)}"
            )
        if not isinstance(self.max_iterations, int) or self.max_iterations < 0:
            raise GraphError(f"max_iterations must be 0 or more, not {self.max_iterations!r}")
        if self.unroll is not None and (type(self.unroll) is not int or self.unroll < 1):
            raise GraphError(f"unroll must be a number of steps, 1 or more, not {self.unroll!r}")
        if not isinstance(self.retries, int) or not 0 <= self.retries <= _MOST_RETRIES:
            raise GraphError(f"retries must be from 0 to {_MOST_RETRIES}, not {self.retries!r}")
        for name in ("tolerance", "step_tolerance", "constraint_tolerance"):
            value = getattr(self, name) or 0.0
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise GraphError(f"{name} must be a number, 0 or more, not {value!r}")

    @classmethod
    def rough(cls, max_iterations: int, tolerance: float) -> "Options":
        """For a descent whose result is only a start."""
        return cls(
            "gauss-newton", max_iterations, tolerance, elimination="cholesky", each_row=False
        )

    @property
    def is_open(self) -> bool:
        """Whether a scene may get a Schur solver unasked. A rough descent only rules out QR."""
        return self.elimination is None or not self.each_row

    @property
    def required(self) -> float:
        """The tolerance that counts as converged once the iterations have run out."""
        return _DEFAULT_TOLERANCE if self.tolerance is None else self.tolerance

    @property
    def target(self) -> float:
        """The tolerance at which a descent stops by itself."""
        polishing = self.differentiable and self.tolerance is None
        return _GRADIENT_TOLERANCE if polishing else self.required

    @property
    def is_overdue(self) -> bool:
        return time.perf_counter_ns() > self.deadline

    def report(self, text: str) -> None:
        if self.progress:
            self.progress(text)
