"""What the compiled loop asks of Python: second-order terms, weak points, and elimination by QR."""

from typing import Any

import numpy as np
import torch

from ...compiler.kernel import address
from ...problem.problem import Evaluation, Problem
from ...sparse import native, products, qr
from ...sparse.calls import array_at
from ...sparse.cholesky import HELD
from ...sparse.triangle import Damping, Triangle
from .. import augmented, hessians, weak_points
from ..pivots import FEW_DIGITS
from .work import CONVEX, FACTORIZE_BY_QR, GAUSS_NEWTON, IDLE, SECOND_ORDER, TRY_QR, WEAK_POINTS
from .workspace import Workspace


class Services:
    """For one descent."""

    def __init__(self, problem: Problem, workspace: Workspace) -> None:
        self._problem, self._workspace = problem, workspace
        self._blocks: list[np.ndarray] = []
        self._blocks_of_proposal = -1
        self._kept: Any = None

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
        own, evaluator, graphs = (
            self._workspace.own,
            self._problem.evaluator,
            self._problem.form.graphs,
        )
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
        """Each factor's S, as far as its part's model has it."""
        problem, own, parts = self._problem, self._workspace.own, self._workspace.parts
        if self._kept is None:
            pattern, identity = hessians.square_rows(problem)
            multiplier = native.multiplier(pattern, problem.form.graphs)
            image = np.empty((problem.form.graphs, int(pattern.row_starts[-1])))
            self._second = np.zeros(identity.shape)
            self._kept = pattern, identity, multiplier, image
            own["second_rows"] = products.rows_of(pattern).address
            own["second_multiplier"], own["second_image"] = multiplier.address, address(image)
            own["second"], own["identity"] = address(self._second), address(identity)
        if self._blocks_of_proposal != own["proposals"]:
            self._blocks, self._blocks_of_proposal = self._exact_blocks(), own["proposals"]
        chosen = []
        labels = problem.by_batch(problem.parts.factors.labels)
        for batch, exact, label in zip(problem.batches, self._blocks, labels, strict=True):
            model, blocks = parts["model"][:, label], exact.copy()
            blocks[
                (model == GAUSS_NEWTON) | (parts["is_restoring"][:, label] & (not batch.hard))
            ] = 0
            if (clipped := (model == CONVEX) & blocks.any((2, 3))).any():
                values, vectors = np.linalg.eigh(blocks[clipped])
                blocks[clipped] = (vectors * values.clip(min=0)[:, None]) @ vectors.swapaxes(1, 2)
            chosen.append(torch.from_numpy(blocks).permute(2, 3, 0, 1))
        self._second[:] = hessians.as_values(problem, chosen)

    def _exact_blocks(self) -> list[np.ndarray]:
        """(graphs, factors, widths, widths). A restoration's forces are the penalised violations."""
        problem, arrays, here = self._problem, self._workspace.arrays, self._here()
        off = here.residuals - here.residuals.clip(arrays["lower"], arrays["upper"])
        is_restoring = problem.parts.rows.spread(self._workspace.parts["is_restoring"])
        forces = np.where(is_restoring, arrays["penalties"] * off, arrays["multipliers"])
        found = []
        for batch, own in zip(
            problem.batches, hessians.split_multipliers(problem, forces), strict=True
        ):
            width = sum(batch.widths)
            blocks = np.zeros((problem.form.graphs, len(batch), width, width))
            if (batch.loss or not batch.model.affine) and (own is None or own.any()):
                blocks[:] = (
                    hessians.of_batch(batch, here.state, own).permute(2, 3, 0, 1).cpu().numpy()
                )
                blocks[~np.isfinite(blocks).all((2, 3))] = 0
            found.append(blocks)
        return found
