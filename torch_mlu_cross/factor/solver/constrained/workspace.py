"""The memory of a constrained descent. A structure keeps it, so that a control loop sets up little."""

from typing import Any

import numpy as np
import torch

from ....backends.cpu import system
from ...compiler.kernel import address
from ...manifolds.vectors import Vectors
from ...model.reuse import Last
from ...problem.problem import Problem
from ...sparse import native, signals
from ...sparse.block_rows import starts_of
from ..unconstrained.descent import EPSILON, STEPS_AT_A_TIME
from ..unconstrained.memory import new_parts
from .second_order import Layout
from .work import PART, WORK

_WORD = 8
_BY_ROW = (
    "residuals trial_residuals image scales residual_rounding spare_rows lower upper penalties sides "
    "multipliers weights prices forces shift_image direction direction_image"
)
_BY_COLUMN = (
    "curvature added gradient change magnitudes spare other_spare shift direction_shift second_force weak "
    "floors ceilings"
)


def spare_workspaces(problem: Problem) -> list["Workspace"]:
    """A descent takes one from this list and puts it back, so no two threads ever share one."""
    kinds = [(batch.hard, bool(batch.bounds), batch.model.affine) for batch in problem.batches]
    inputs = problem.form, problem.analysis, system.thread_count(), kinds
    return problem.structure.derived(("workspaces",), inputs, list)


class Workspace:
    """
    Attributes:
        work, own: an array of one `Work`, and that one.
        parts: (graphs, parts) of `Part`.
        arrays: those of the `Work` by name, each with an axis for the graphs unless it is a state.
        bounds: for each batch with bounds its number, and views of the rows for each of its two.
    """

    def __init__(self, problem: Problem) -> None:
        evaluator, form, structure = problem.evaluator, problem.form, problem.structure
        (factors, rows, entries), (graphs, columns) = evaluator.totals, problem.held.shape
        state = -(-evaluator.size * form.dtype.itemsize // _WORD)
        self.second_layout: Layout | None = None
        self._taken: Last[None] = Last()
        self._multiplier = native.multiplier(structure.pattern, graphs)
        self.eliminator = native.eliminator(problem.analysis, graphs)

        self.parts, self._members = new_parts(problem, PART.dtype)
        self.parts["hard_count"] = problem.parts.rows.sum(problem.hard_rows[None])
        self._bytes = self.parts.view(np.uint8)
        self._fresh = self._bytes.copy()

        widths: dict[str, Any] = dict.fromkeys(_BY_ROW.split(), rows)
        widths |= dict.fromkeys(_BY_COLUMN.split(), columns)
        widths |= dict.fromkeys(("jacobian", "trial_jacobian", "weighted_jacobian"), entries)
        widths |= dict.fromkeys(("costs", "trial_costs"), factors)
        arrays: dict[str, np.ndarray] = {x: np.zeros((graphs, n)) for x, n in widths.items()}
        self.arrays = arrays
        arrays |= {name: np.zeros(state) for name in ("state", "trial_state", "spare_state")}
        arrays |= {
            "triangle": np.zeros(self.eliminator.record.memory),
            "history": np.zeros((STEPS_AT_A_TIME, graphs)),
            "listener": np.zeros(signals.LISTENER_SIZE, np.int64),
            "held": np.zeros((graphs, columns), bool),
            "still": np.zeros((graphs, columns), bool),
            "verdicts": np.zeros(graphs, np.int64),
            "met": np.zeros(graphs, bool),
            "hard": problem.hard_rows,
            "places": _places(problem),
            "parts": self.parts,
        }
        self.bounds, boxes = [], [np.zeros(0, np.int64)]
        spans = zip(
            problem.batches, structure.batch_starts, structure.batch_starts[1:], strict=False
        )
        for number, (batch, first, end) in enumerate(spans):
            if batch.bounds:
                shape = graphs, len(batch), batch.size
                sides = (arrays[side][:, first[1] : end[1]] for side in ("lower", "upper"))
                self.bounds.append((number, [x.reshape(shape).transpose(2, 0, 1) for x in sides]))
                boxes += [np.arange(first[0], end[0])] * batch.model.affine
        arrays["boxes"] = np.concatenate(boxes)

        self.work = WORK.new(
            **{name: address(values) for name, values in arrays.items()},
            graphs=graphs,
            columns=columns,
            rows=rows,
            factors=factors,
            entries=entries,
            state_words=state,
            part_count=self.parts.size,
            multiplier=self._multiplier.address,
            eliminator=self.eliminator.address,
            epsilon=EPSILON[form.dtype],
            is_single=form.dtype == torch.float32,
            box_count=len(arrays["boxes"]),
        )
        self.own = self.work[0]
        sizes = {"outcome_state": state, "outcome_costs": graphs * factors}
        sizes |= {f"outcome_{x}": graphs * rows for x in ("residuals", "multipliers", "sides")}
        sizes |= {"outcome_jacobian": graphs * entries, "start_costs": graphs, "violations": graphs}
        starts = starts_of(np.array([*sizes.values()])).tolist()
        self._outcome = list(zip(sizes, starts, starts[1:], strict=False))

    def reset(self, problem: Problem) -> list[np.ndarray]:
        """Take a problem's bounds, and make the flat arrays of an outcome, in the order of `Work`."""
        arrays, own = self.arrays, self.own
        self._bytes[:] = self._fresh
        arrays["listener"][:] = signals.new_listener()
        sources = [problem.held, *[x for batch in problem.batches for x in batch.bounds]]
        self._taken.of(sources, lambda: self._take(problem))
        block = np.empty(self._outcome[-1][2])
        first = address(block)
        for name, start, _ in self._outcome:
            own[name] = first + _WORD * start
        return [block[start:end] for _, start, end in self._outcome]

    def _take(self, problem: Problem) -> None:
        self.arrays["held"][:], self.arrays["still"][:] = problem.held, problem.still
        for number, sides in self.bounds:
            for rows, given in zip(sides, problem.batches[number].bounds, strict=True):
                rows[:] = given.numpy(force=True)


def _places(problem: Problem) -> np.ndarray:
    """(graphs, columns): where a packed state has each scalar of a vector, and -1 for all others."""
    columns, graphs = problem.structure.columns, problem.form.graphs
    places = np.full(problem.held.shape, -1)
    for space, (first, end, count) in columns.places.items():
        if isinstance(space, Vectors):
            own = np.arange(graphs * first, graphs * end).reshape(space.size, graphs, count)
            places[:, columns.scalars(space)] = own.swapaxes(0, 1)
    return places
