"""Like factors as one batch of tensors, and their evaluation."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import noise, rigid
from .errors import GraphError
from .losses import Loss
from .model import Factors, Model
from .pose import Pose
from .variables import Kind, State, Table


class Format(NamedTuple):
    """How a graph holds its tensors. `batch` is None for a single graph."""

    batch: int | None
    dtype: torch.dtype
    device: torch.device

    @property
    def graphs(self) -> int:
        return self.batch or 1

    def rows(
        self, value: Pose | Tensor, shape: tuple[int, ...], rank: int | None, what: str
    ) -> Tensor:
        """A user's tensor as (graphs, n, own axes), for variables or factors of `shape`.

        `rank` counts its own axes. None means that every leading axis is there.
        """
        tensor, rank = (value.vector(), 1) if isinstance(value, Pose) else (value, rank)
        full = shape if self.batch is None else (self.batch, *shape)
        leading = tensor.shape[: len(full) if rank is None else tensor.dim() - rank]
        fits = len(leading) == len(full) if rank is None else len(leading) <= len(full)
        if not fits or any(
            m not in (1, n) for m, n in zip(leading[::-1], full[::-1], strict=False)
        ):
            raise GraphError(f"{what} has shape {tuple(tensor.shape)}, which does not fit {full}")
        own = tensor.shape[len(leading) :]
        tensor = tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
        if not full:
            return tensor[None, None]
        return tensor.expand(*full, *own).reshape(self.graphs, shape[0] if shape else 1, *own)


def components_first(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors of (graphs, n, own axes) into one of (own axes, graphs, n)."""
    joined = parts[0] if len(parts) == 1 else torch.cat(list(parts), 1)
    # Always a copy, so that nothing changes under a result when its inputs do.
    return joined.movedim((0, 1), (-2, -1)).clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Group:
    """Factors with one model, noise form and loss. Tensors end in the axes (graphs, factors).

    Attributes:
        index: (arguments, factors), each variable's place among those of its kind.
        origin: (2, factors), the `Graph.add` that each factor came from and its place there.
        weights: multiply each factor's cost. The robust mode sets them.
    """

    model: Model
    size: int
    kinds: tuple[Kind, ...]
    index: np.ndarray
    origin: np.ndarray
    data: tuple[Tensor, ...]
    whitener: Tensor | None
    loss: Loss | None
    hard: bool
    trusted: np.ndarray
    weights: Tensor | None = None

    def __len__(self) -> int:
        return self.index.shape[1]

    def select(self, keep: np.ndarray) -> "Group":
        """The factors where the mask `keep` is true."""
        at = torch.from_numpy(np.flatnonzero(keep))

        def pick(x: Tensor) -> Tensor:
            return x.index_select(-1, at.to(x.device))

        return replace(
            self,
            index=self.index[:, keep],
            origin=self.origin[:, keep],
            data=tuple(map(pick, self.data)),
            whitener=None if self.whitener is None else pick(self.whitener),
            trusted=self.trusted[keep],
            weights=None if self.weights is None else pick(self.weights),
        )

    def gather(self, state: State) -> list[Tensor]:
        """The value of each argument of each factor."""
        return [take(state[k], index) for k, index in zip(self.kinds, self.index, strict=True)]

    def residuals(self, arguments: Sequence[Tensor]) -> Tensor:
        """Whitened, (m, graphs, factors)."""
        raw = self.model.residual(*arguments, *self.data)
        return raw if self.whitener is None else noise.whiten(self.whitener, raw)

    def costs(self, residuals: Tensor) -> Tensor:
        """Each factor's cost, (graphs, factors), given its whitened residual."""
        square = residuals.square().sum(0)
        cost = 0.5 * (square if self.loss is None else self.loss._rho(square))
        return cost if self.weights is None else cost * self.weights

    def linearize(self, arguments: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Residuals, Jacobians and costs. The first two are scaled to give the cost's gradient."""
        if self.model.linearize is None:
            residuals, jacobian = self.linearize_by_autograd(arguments)
        else:
            residuals, jacobian = self.model.linearize(*arguments, *self.data)
        if self.whitener is not None:
            residuals = noise.whiten(self.whitener, residuals)
            noise.whiten_in_place(self.whitener, jacobian)
        costs, weights = self.costs(residuals), self.weights
        if self.loss is not None:
            slope = self.loss._slope(residuals.square().sum(0))
            weights = slope if weights is None else slope * weights
        if weights is not None:
            residuals, jacobian = residuals * weights.sqrt(), jacobian.mul_(weights.sqrt())
        return residuals, jacobian, costs

    def linearize_by_autograd(self, arguments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """What `Model.linearize` gives. Factors are independent, so one pull serves a row of all."""
        residuals, pull = torch.func.vjp(
            lambda *x: self.model.residual(*x, *self.data), *arguments
        )[:2]
        rows = torch.eye(self.size, dtype=residuals.dtype, device=residuals.device)
        parts = torch.vmap(pull)(rows[..., None, None].expand(-1, *residuals.shape))
        return residuals, self.by_steps(arguments, parts)

    def by_steps(self, arguments: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
        """Join derivatives by each argument's coordinates into one Jacobian by their steps."""
        pieces = zip(self.kinds, arguments, parts, strict=True)
        return torch.cat(
            [rigid.to_step_jacobian(x, d) if k.is_pose else d for k, x, d in pieces], 1
        )


def take(values: Tensor, index: np.ndarray) -> Tensor:
    """Pick along the last axis. `gather` is several times as fast there as `index_select`."""
    at = torch.from_numpy(np.ascontiguousarray(index)).to(values.device)
    return values.gather(-1, at.expand(*values.shape[:-1], -1))


def collect(added: Sequence[Factors], form: Format) -> list[Group]:
    """Batch a graph's factors, in the order in which each sort first appears."""
    sorts: dict[Hashable, list[tuple[int, Factors, list[Tensor]]]] = {}
    for number, factors in enumerate(added):
        if factors.shape != (0,):
            tensors = tensors_of(factors, form)
            key = (
                (factors._model, factors._size, factors._loss, factors._hard),
                tuple(v._table.kind for v in factors._variables),
                factors._noise and factors._noise.form,
                tuple((x.shape[2:], x.dtype) for x in tensors),
            )
            sorts.setdefault(key, []).append((number, factors, tensors))
    return [_join(members) for members in sorts.values()]


def tensors_of(factors: Factors, form: Format) -> list[Tensor]:
    """The data and then the noise, if there is any, each as (graphs, n, own axes)."""
    name, tensors = factors._model.name, []
    for key, value in factors._data.items():
        expected = factors._expected[key]
        rank = None if expected is None else len(expected)
        tensors.append(form.rows(value, factors.shape, rank, f"{name}: {key}"))
    if given := factors._noise:
        tensors.append(form.rows(given.value, factors.shape, given.rank, f"{name}: {given.form}"))
    return tensors


def _same_number(a: object, b: object) -> bool:
    return isinstance(a, int | float) and isinstance(b, int | float) and a == b


def _join(members: list[tuple[int, Factors, list[Tensor]]]) -> Group:
    numbers, added, tensors = zip(*members, strict=True)
    first: Factors = added[0]
    for factors in added[1:]:
        for name, value in factors._captured.items():
            if first._captured.get(name, value) is not value and not _same_number(
                first._captured[name], value
            ):
                raise GraphError(
                    f"{first._model.name} uses the outside name {name!r}, which changed between "
                    f"factors, so all would see its last value; pass it as data, {name}=..."
                )
    counts = [factors._trusted.size for factors in added]
    origin = np.stack([np.repeat(numbers, counts), np.concatenate([np.arange(n) for n in counts])])
    index = np.empty((len(first._variables), origin.shape[1]), np.int64)
    for factors, count, end in zip(added, counts, np.cumsum(counts).tolist(), strict=True):
        for row, variables in zip(index, factors._variables, strict=True):
            row[end - count : end] = variables._index

    def refuse(bad: Tensor, what: str, requirement: str) -> None:
        if bad.any():
            at = int(bad.flatten(0, -2).any(0).nonzero()[0])
            labels = [
                v._table.label(i) for v, i in zip(first._variables, index[:, at], strict=True)
            ]
            raise GraphError(
                f"{first._model.name} on {' and '.join(labels)}: {what} must be {requirement}"
            )

    data = [components_first(parts) for parts in zip(*tensors, strict=True)]
    whitener = None
    if first._noise:
        whitener, invalid = noise.whitener(first._noise.form, data.pop())
        refuse(invalid, first._noise.form, noise.requirement(first._noise.form))
    for name, tensor in zip(first._data, data, strict=True):
        # A sum is finite if its terms are, and is much quicker to test.
        if first._expected[name] is not None and not tensor.sum().isfinite():
            refuse(~tensor.isfinite(), name, "finite")
    assert first._size is not None
    return Group(
        first._model,
        first._size,
        tuple(v._table.kind for v in first._variables),
        index,
        origin,
        tuple(data),
        whitener,
        first._loss,
        first._hard,
        np.concatenate([factors._trusted.ravel() for factors in added]),
    )


def guess_of(table: Table, form: Format) -> Tensor:
    """The guesses for one kind of variable, of shape (size, graphs, variables)."""
    zero = torch.zeros(table.kind.size, dtype=form.dtype, device=form.device)
    parts = [form.rows(zero if x is None else x, shape, 1, "a guess") for shape, x in table.guesses]
    guess = components_first(parts)
    if not guess.sum().isfinite() and not guess.isfinite().all():
        index = int((~guess.isfinite()).flatten(0, 1).any(0).nonzero()[0])
        raise GraphError(f"the guess for {table.label(index)} is not finite")
    return guess
