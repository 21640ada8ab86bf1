"""A graph's factors with their current data: its cost and its linearisation at any state."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..manifolds.protocol import Motion
from ..model.feed import Format
from ..model.model import ABSOLUTE
from ..model.table import State
from ..sparse import products
from ..sparse.analysis import Analysis
from .batch import FactorBatch
from .compiled_batch import refusal
from .evaluator import Evaluator
from .parts import Parts
from .prepared import describe
from .structure import Structure


class Evaluation(NamedTuple):
    """A state, and on the host in float64, with a first axis for the graphs, what holds there.

    Attributes:
        costs: each factor's. A constraint has none.
        jacobian: the `VAL` of its block rows, or None if only the cost was wanted.
    """

    state: State
    costs: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray | None

    @property
    def cost(self) -> np.ndarray:
        """Summed in order, as the descent does, so that the two have the same bits."""
        return np.add.accumulate(self.costs, 1)[:, -1:].sum(1)


class Stopwatch:
    """Seconds by phase. A phase inside another counts towards the outer one."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._running: list[tuple[str, float]] = []

    def __call__(self, phase: str) -> "Stopwatch":
        """For a `with`. A generator would cost as much as evaluating a small graph."""
        self._running.append((phase, time.perf_counter()))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        phase, start = self._running.pop()
        if not self._running:
            self.seconds[phase] += time.perf_counter() - start

    def move(self, whole: str, phase: str, seconds: float) -> None:
        """Count some of the time of a phase that has just ended towards another."""
        if not self._running:
            self.seconds[whole] -= seconds
            self.seconds[phase] += seconds


@dataclass(frozen=True)
class Problem:
    """`held` marks the scalar columns, for each graph, that stay still in variables that are free.

    They are the entries that the user has fixed, and those that fix the gauge.
    """

    form: Format
    batches: Sequence[FactorBatch]
    structure: Structure
    held: np.ndarray
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    is_constrained: bool = field(init=False)
    is_opaque: bool = field(init=False)
    # Whether a loss or weights scale the rows, which then differ from one evaluation to the next.
    is_weighted: bool = field(init=False)

    def __post_init__(self) -> None:
        hard = opaque = weighted = False
        for batch in self.batches:
            hard, opaque = hard or batch.hard, opaque or batch.is_opaque
            weighted = weighted or bool(batch.loss) or batch.weights is not None
        vars(self).update(is_constrained=hard, is_opaque=opaque, is_weighted=weighted)

    @property
    def parts(self) -> Parts:
        return self.structure.parts

    @functools.cached_property
    def analysis(self) -> Analysis:
        return self.structure.analysis(early=self.points)

    @functools.cached_property
    def hard_rows(self) -> np.ndarray:
        """The scalar rows that are constraints."""
        hard = np.array([batch.hard for batch in self.batches], bool)
        return np.repeat(hard, [len(batch) * batch.size for batch in self.batches])

    @functools.cached_property
    def still(self) -> np.ndarray:
        """The scalar columns, for each graph, that are held or fixed."""
        return self.held | self.structure.fixed_scalars

    @property
    def points(self) -> np.ndarray:
        """The block columns of a scene's free points: positions of which frames see the direction.

        A factor that is blind to scale can see no more. Such points are many, and some have hardly
        any depth.
        """
        return self._points[0]

    @property
    def has_points(self) -> bool:
        return self._points[1]

    @functools.cached_property
    def _points(self) -> tuple[np.ndarray, bool]:
        def find() -> tuple[np.ndarray, bool]:
            points = np.zeros(len(self.structure.columns), bool)
            for batch, own in self.with_columns():
                motions, moving, _ = batch.symmetry or ABSOLUTE
                if Motion.SCALE in motions and any(batch.spaces[k].anchors for k in moving):
                    points[own[:, [k for k in moving if batch.spaces[k].is_position]]] = True
            points &= ~self.structure.fixed
            return points, bool(points.any())

        return self.structure.shared("points", [batch.symmetry for batch in self.batches], find)

    def with_columns(self) -> Iterator[tuple[FactorBatch, np.ndarray]]:
        """Each batch, with the (factors, arguments) block columns of its variables."""
        return zip(self.batches, self.structure.batch_columns, strict=True)

    def subset(self, keep: Sequence[np.ndarray], reorder: bool = False) -> "Problem":
        """The factors that a mask for each batch keeps. Variables with none stay as they are."""
        batches = [b.select(mask) for b, mask in zip(self.batches, keep, strict=True) if mask.any()]
        whole = self.structure
        unused = np.ones(len(whole.columns), bool)
        for own, mask in zip(whole.batch_columns, keep, strict=True):
            unused[own[mask]] = False
        order = None if reorder else whole.order(self.points)
        structure = Structure(whole.columns, batches, whole.fixed | unused, order)
        return replace(self, batches=batches, structure=structure)

    def evaluate(self, state: State, jacobian: bool) -> Evaluation:
        """Linearise, or only find the costs and residuals."""
        with self.stopwatch("linearisation"):
            costs, residuals, *blocks = self.evaluator.evaluate(state, jacobian)
        return Evaluation(state, costs, residuals, blocks[0] if jacobian else None)

    def move(self, state: State, step: np.ndarray) -> State:
        """The state after a step, which is (graphs, scalar columns)."""
        with self.stopwatch("linearisation"):
            return self.evaluator.move(state, step)

    def why_not_compiled(self) -> list[str | None]:
        """For each batch, or None if it is."""
        return self.evaluator.why_not_compiled()

    @property
    def evaluator(self) -> Evaluator:
        """The one to use at this moment."""
        # It reads what users' functions have captured, so a problem must not outlast its solve.
        reason, last = refusal(self.form.device), vars(self).get("_evaluator")
        if last is None or last.refusal != reason:
            last = Evaluator(self.form, self.batches, self.structure, reason)
            vars(self)["_evaluator"] = last
        return last

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_evaluator"}

    def times(self, evaluation: Evaluation, x: np.ndarray) -> np.ndarray:
        """J x."""
        assert evaluation.jacobian is not None
        return products.times(self.structure.pattern, evaluation.jacobian, x)

    def transposed_times(self, evaluation: Evaluation, y: np.ndarray) -> np.ndarray:
        """J' y."""
        assert evaluation.jacobian is not None
        return products.transposed_times(self.structure.pattern, evaluation.jacobian, y)

    def cost_by_part(self, evaluation: Evaluation) -> np.ndarray:
        """(graphs, parts)."""
        return self.parts.factors.sum(evaluation.costs)

    def by_batch(self, factors: np.ndarray) -> list[np.ndarray]:
        """Each batch's share of an array whose last axis is the factors."""
        return np.split(factors, np.cumsum([len(batch) for batch in self.batches])[:-1], -1)

    def sum_by_factor(self, rows: np.ndarray) -> np.ndarray:
        """(graphs, factors) from (graphs, scalar rows)."""
        return np.add.reduceat(rows, self.structure.pattern.row_starts[:-1], 1)

    def describe(self, factor: int) -> str:
        """A factor, by its place among all, for a message."""
        for batch in self.batches:
            if factor < len(batch):
                return describe(batch, factor, self.structure.columns.rosters)
            factor -= len(batch)
        raise IndexError(factor)
