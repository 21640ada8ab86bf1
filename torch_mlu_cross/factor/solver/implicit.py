"""Gradients of a solution, by the implicit function theorem.

At a solution the Lagrangian's gradient and the constraints are zero, whatever the data. If a change
in the data makes them F instead, the solution moves by minus the inverse of the KKT matrix times F.
So F is computed once with autograd recording, and only that linear solve is differentiated by hand.
Its matrix has the true Hessian: J'J lacks a term wherever residuals remain.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..block_rows import Pattern
from ..elimination import cholesky, products
from ..elimination.compiled import one_blas_thread
from ..errors import GraphError
from ..group import Group
from ..problem import Point, Problem
from ..variables import State
from . import constraints, linear
from .descent import Outcome


def is_wanted(problem: Problem, given: State) -> bool:
    """Whether the solution depends on any tensor that requires a gradient."""
    for group in problem.groups:
        tensors = (*group.data, group.whitener)
        if group.model.opaque:
            # Only a call shows what its closure holds.
            few = group.select(np.arange(len(group)) == 0)
            tensors = (few.residuals([x.detach() for x in few.gather(given)]),)
        if any(x is not None and x.requires_grad for x in tensors):
            return True
    return any(values.requires_grad for values in given.values())


def attach(problem: Problem, outcome: Outcome, given: State) -> State:
    """The solved state, with the same values, as a differentiable function of the data."""
    columns, form = problem.structure.columns, problem.form
    still = problem.held | np.repeat(problem.structure.fixed, columns.widths)
    stays = columns.split(torch.from_numpy(still).to(form.device))
    # What was not solved for is an input, like the data.
    state = {
        kind: torch.where(stays[kind].all(0), given[kind], values)
        for kind, values in outcome.point.state.items()
    }
    multipliers = _split_rows(problem, outcome.multipliers)
    steps = torch.zeros(still.shape, dtype=form.dtype, device=form.device, requires_grad=True)
    moved = {kind: kind.moved(state[kind], step) for kind, step in columns.split(steps).items()}
    total, violations = steps.sum() * 0, [steps[:, :0].detach()]
    for group, multiplier in zip(problem.groups, multipliers, strict=True):
        residuals = group.residuals(group.gather(moved))
        total = total + _lagrangian(group, residuals, multiplier)
        if group.hard:
            violations.append(residuals.permute(1, 2, 0).flatten(1))
    (gradient,) = torch.autograd.grad(total, steps, create_graph=True)

    sensitivity = _Sensitivity(problem, outcome, multipliers)
    shift = columns.split(_Solve.apply(gradient, torch.cat(violations, 1), sensitivity))
    shifted = {kind: kind.moved(values, shift[kind]) for kind, values in state.items()}
    return {kind: outcome.point.state[kind] + (x - x.detach()) for kind, x in shifted.items()}


class _Solve(torch.autograd.Function):
    """The Newton step for F, which is zero at a solution but has the solution's derivative."""

    @staticmethod
    def forward(
        ctx: Any, gradient: Tensor, violations: Tensor, sensitivity: "_Sensitivity"
    ) -> Tensor:
        ctx.sensitivity = sensitivity
        return torch.zeros_like(gradient)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        if torch.is_grad_enabled():
            raise GraphError(
                "a solve has first derivatives only, so create_graph=True cannot pass it"
            )
        with one_blas_thread(), np.errstate(all="ignore"):
            both = ctx.sensitivity(upstream[0].cpu().double().numpy())
        by_gradient, by_violations = (torch.from_numpy(x).to(upstream[0]) for x in both)
        return by_gradient, by_violations, None


class _Sensitivity:
    """Minus the inverse of the KKT matrix. It is factorised at the first backward pass."""

    def __init__(
        self, problem: Problem, outcome: Outcome, multipliers: list[Tensor | None]
    ) -> None:
        self.problem, self.multipliers = problem, multipliers
        self.state, self.reasons, self.messages = (
            outcome.point.state,
            outcome.reasons,
            outcome.messages,
        )
        self.solve: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
        self.definite = np.ones(problem.form.graphs, bool)
        # By the backward pass a user's closure may have moved on, as to the next turn of a loop.
        self.derivatives = self._differentiate() if problem.is_opaque else None

    def __call__(self, upstream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        used = np.asarray(upstream.any(1))
        for graph in np.flatnonzero(used & (self.reasons != "converged")):
            raise GraphError(
                f"{self._name(graph)} did not converge ({self.messages[graph]}), so it has no gradient"
            )
        self.solve = self.solve or self._factorize()
        for graph in np.flatnonzero(used & ~self.definite):
            raise GraphError(
                f"{self._name(graph)} has no gradient: its Hessian is not positive definite, so it "
                "is at a saddle, or too badly conditioned"
            )
        by_gradient, by_rows = (np.where(used[:, None], x, 0.0) for x in self.solve(upstream))
        return by_gradient, by_rows[:, self.problem.hard_rows]

    def _name(self, graph: object) -> str:
        return "the solve" if self.problem.form.batch is None else f"the solve of graph {graph}"

    @torch.no_grad()
    def _differentiate(self) -> tuple[Point, list[Tensor]]:
        """The solution's linearisation, as far as it is needed, and each group's Hessians."""
        problem = self.problem
        needs_jacobian = problem.is_constrained or problem.structure.points.any()
        point = problem.evaluate(self.state, jacobian=bool(needs_jacobian))
        pairs = zip(problem.groups, self.multipliers, strict=True)
        return point, [_hessians(group, self.state, multiplier) for group, multiplier in pairs]

    def _factorize(self) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        problem, structure = self.problem, self.problem.structure
        point, hessians = self.derivatives or self._differentiate()
        # Each factor's Hessian goes in as a block row, to be multiplied by a row of the identity.
        pattern = replace(
            structure.pattern,
            heights=np.repeat([len(h) for h in hessians], [len(g) for g in problem.groups]).astype(
                np.int32
            ),
        )
        identities = [torch.eye(len(h))[..., None, None].expand(h.shape) for h in hessians]
        left, right = (_as_values(problem, blocks) for blocks in (identities, hessians))
        weak = linear.weak_point_damping(problem, point)
        if problem.is_constrained:
            return self._factorize_with_springs(point, pattern, left, right, weak)
        triangle = self._cholesky(pattern, left, right, weak)
        return lambda upstream: (
            -triangle.solve(upstream) * ~problem.held,
            np.zeros(point.residuals.shape),
        )

    def _factorize_with_springs(
        self, point: Point, pattern: Pattern, left: np.ndarray, right: np.ndarray, weak: np.ndarray
    ) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        problem, values = self.problem, point.values
        assert values is not None
        scale, _ = constraints.row_scale(problem, values)
        springs = constraints.scale_rows(
            problem.structure.pattern, values, scale * problem.hard_rows
        )

        def curvature(x: np.ndarray) -> np.ndarray:
            return (
                products.transposed_times(pattern, left, products.times(pattern, right, x))
                + weak * x
            )

        triangle = self._cholesky(pattern, left, right, weak, springs)
        system = constraints.System(problem, values, scale, triangle, curvature)
        return lambda upstream: system.solve(upstream, np.zeros(point.residuals.shape))

    def _cholesky(
        self,
        pattern: Pattern,
        left: np.ndarray,
        right: np.ndarray,
        weak: np.ndarray,
        *springs: np.ndarray,
    ) -> cholesky.Triangle:
        problem = self.problem
        terms = [(pattern, left, right), *((problem.structure.pattern, x, x) for x in springs)]
        absolute, undamped = problem.held * cholesky.HELD + weak, np.zeros(len(left))
        triangle = cholesky.factorize_sum(problem.structure.analysis, terms, undamped, absolute)
        self.definite = triangle.weakest > 1e-14
        return triangle


def _lagrangian(group: Group, residuals: Tensor, multiplier: Tensor | None) -> Tensor:
    return (group.costs(residuals) if multiplier is None else multiplier * residuals).sum()


def _split_rows(problem: Problem, rows: np.ndarray | None) -> list[Tensor | None]:
    """Each hard group's part of an array over the rows, shaped as its residuals."""
    if rows is None:
        return [None] * len(problem.groups)
    tensor = torch.from_numpy(rows).to(problem.form.dtype).to(problem.form.device)
    parts = tensor.split([len(group) * group.size for group in problem.groups], 1)
    return [
        part.unflatten(1, (len(group), -1)).permute(2, 0, 1) if group.hard else None
        for group, part in zip(problem.groups, parts, strict=True)
    ]


def _hessians(group: Group, state: State, multiplier: Tensor | None) -> Tensor:
    """Of each factor's term, by its own variables' steps: (sizes, sizes, graphs, factors).

    It is taken by the coordinates, which is cheaper, and then carried over to steps. That leaves
    out a term in the gradient, which sums to zero over the factors.
    """
    arguments, sizes = group.gather(state), [kind.size for kind in group.kinds]

    def term(coordinates: Tensor) -> Tensor:
        return _lagrangian(group, group.residuals(coordinates.split(sizes)), multiplier)

    coordinates = torch.cat(arguments)
    pull = torch.func.vjp(torch.func.grad(term), coordinates)[1]
    rows = torch.eye(len(coordinates), dtype=coordinates.dtype, device=coordinates.device)
    hessians = torch.vmap(pull)(rows[..., None, None].expand(-1, *coordinates.shape))[0]
    for _ in range(2):
        hessians = group.by_steps(arguments, hessians.split(sizes, 1)).transpose(0, 1)
    return hessians


def _as_values(problem: Problem, matrices: list[Tensor]) -> np.ndarray:
    """A `VAL` from a (rows, columns, graphs, factors) tensor for each group."""
    rows = [
        torch.cat(
            [b.permute(2, 3, 0, 1).flatten(2) for b in matrix.split([k.size for k in g.kinds], 1)],
            2,
        )
        for g, matrix in zip(problem.groups, matrices, strict=True)
    ]
    return torch.cat([x.flatten(1) for x in rows], 1).cpu().double().numpy()
