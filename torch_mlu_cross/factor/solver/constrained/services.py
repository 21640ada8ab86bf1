"""What the compiled loop asks of Python: second-order terms, weak points, and elimination by QR."""

import numpy as np

from ...model.table import State
from ...problem.problem import Evaluation, Problem
from ...sparse import native, qr
from ...sparse.calls import array_at
from ...sparse.cholesky import HELD
from ...sparse.triangle import Damping, Triangle
from .. import augmented, weak_points
from ..pivots import FEW_DIGITS
from .second_order import SecondOrder
from .work import FACTORIZE_BY_QR, IDLE, SECOND_ORDER, TRY_QR, WEAK_POINTS
from .workspace import Workspace


class Services:
    """For one descent."""

    def __init__(self, problem: Problem, workspace: Workspace) -> None:
        self._problem, self._workspace = problem, workspace
        self._second_order: SecondOrder | None = None
        self._evaluated_at = -1

    def __call__(self, request: int) -> None:
        problem, workspace = self._problem, self._workspace
        if request == SECOND_ORDER:
            self._find_second_order()
        elif request == WEAK_POINTS:
            workspace.arrays["weak"][:] = weak_points.damping(problem, self._here())
        elif request == TRY_QR:
            # If QR fares no better then the matrix is singular, and damping serves as well.
            weakest = -problem.parts.columns.max(-self._by_qr().pivots, -1.0)
            unsure = (workspace.parts["weakest"] < FEW_DIGITS) & (workspace.parts["phase"] != IDLE)
            workspace.own["by_qr"] = (unsure & (weakest >= FEW_DIGITS**2)).any()
        elif request == FACTORIZE_BY_QR:
            # R' is laid out as Cholesky's triangle is, so the loop substitutes through it by itself.
            memory, plan = workspace.arrays["triangle"], workspace.eliminator.record
            found, target = self._by_qr(), native.triangle_in(memory, problem.analysis, plan)
            target.panels[:], target.pivots[:] = found.panels, found.pivots

    def _here(self) -> Evaluation:
        own, evaluator = self._workspace.own, self._problem.evaluator
        graphs = self._problem.form.graphs
        state = evaluator.unpack(array_at(int(own["state"]), (evaluator.size,), evaluator.dtype))
        pairs = zip(("costs", "residuals", "jacobian"), evaluator.totals, strict=True)
        return Evaluation(state, *(array_at(int(own[name]), (graphs, n)) for name, n in pairs))

    def _by_qr(self) -> Triangle:
        problem, arrays, jacobian = self._problem, self._workspace.arrays, self._here().jacobian
        assert jacobian is not None
        scaled = augmented.scale_rows(problem.structure.pattern, jacobian, arrays["weights"] ** 0.5)
        damping = Damping(np.zeros((1, 1)), np.where(problem.held, HELD, arrays["added"]))
        return qr.factorize(problem.analysis, scaled, np.zeros(arrays["weights"].shape), damping)[0]

    def _find_second_order(self) -> None:
        """A restoration's forces are the penalised violations."""
        problem, workspace = self._problem, self._workspace
        arrays, own, is_restoring = workspace.arrays, workspace.own, workspace.parts["is_restoring"]
        if self._evaluated_at != own["proposals"]:
            here, forces, self._evaluated_at = self._here(), arrays["multipliers"], own["proposals"]
            if is_restoring.any():
                off = here.residuals - here.residuals.clip(arrays["lower"], arrays["upper"])
                restores = problem.parts.rows.spread(is_restoring)
                forces = np.where(restores, arrays["penalties"] * off, forces)
            self.second_order(here.state).evaluate(here.state, forces)
        assert self._second_order
        self._second_order.store(workspace.parts["model"], is_restoring)

    def second_order(self, state: State) -> SecondOrder:
        if self._second_order is None:
            workspace = self._workspace
            self._second_order = SecondOrder(self._problem, state, workspace.second_layout)
            workspace.second_layout = self._second_order.layout
            for name, value in self._second_order.layout.fields.items():
                workspace.own[name] = value
        return self._second_order
