"""Like factors as one batch of tensors, and their evaluation in torch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..compiler.captures import Watch
from ..manifolds.protocol import Space
from ..model import losses, noise
from ..model.feed import take
from ..model.losses import CustomLoss, Loss
from ..model.model import Model, Symmetry
from ..model.reuse import bytes_of
from ..model.table import State

_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class FactorBatch:
    """Factors with one model, noise form and loss. Tensors end in the axes (graphs, factors).

    Attributes:
        size: the entries of a residual.
        slots: (arguments, factors), the variables.
        origin: (2, factors), each factor's identity: the number of its `add`, and its place there.
        symmetry: the model's or, where that has none, what a trial has found.
        weights: multiply each factor's cost. The robust mode sets them.
        bounds: the lower and the upper ones of inequalities, each (size, graphs, factors).
        read_as: its model and loss when it was read, and their `outside_state` then.
    """

    model: Model
    size: int
    spaces: tuple[Space, ...]
    slots: np.ndarray
    origin: np.ndarray
    data: tuple[Tensor, ...]
    whitener: Tensor | None
    loss: Loss | None
    hard: bool
    trusted: np.ndarray
    symmetry: Symmetry | None
    weights: Tensor | None = None
    bounds: tuple[Tensor, ...] = ()
    read_as: tuple[Model | None, Loss | None, object] = None, None, None

    def __len__(self) -> int:
        return self.slots.shape[1]

    @property
    def widths(self) -> list[int]:
        """The columns of each argument in the Jacobian."""
        return [space.tangent_size for space in self.spaces]

    @property
    def is_opaque(self) -> bool:
        """Whether it reads things that it has no copy of, which may change or need a gradient."""
        return self.model.opaque or isinstance(self.loss, CustomLoss)

    @property
    def outside(self) -> object:
        """Equal only for batches whose functions act alike. None if that is not known."""
        model, loss, state = self.read_as
        return state if model is self.model and loss is self.loss else None

    def is_as_read(self) -> bool:
        """Whether its functions are sure to act now as they did when it was read."""
        known = self.outside
        return known is not None and known == outside_state(self.model, self.spaces, self.loss)

    def derived(self, name: str, inputs: Any, make: Callable[[], _T]) -> _T:
        """What `make` works out from it and the `inputs`, kept if its functions are as they were.

        A graph gives the same batch again only while its data and its `outside` are unchanged.
        """
        kept = vars(self).setdefault("_derived", {})
        if name in kept and kept[name][0] == inputs:
            return kept[name][1]
        made = make()
        if self.is_as_read():
            kept[name] = inputs, made
        return made

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_derived": {}, "read_as": (None, None, None)}

    @functools.cached_property
    def muted(self) -> Tensor | None:
        """(graphs, factors): those of zero weight or zero information. None if there are none.

        Their rows are exactly zero whatever their residual is, so that padding may hold anything.
        """
        masks = [] if self.weights is None else [self.weights == 0]
        # Sigmas are finite, so only a matrix can vanish. It then starts with a zero.
        if self.whitener is not None and self.whitener.dim() == 4 and not self.whitener[0, 0].all():
            masks.append((self.whitener == 0).flatten(0, 1).all(0))
        muted = functools.reduce(torch.logical_or, masks) if masks else None
        return muted if muted is not None and muted.any() else None

    def select(self, keep: np.ndarray) -> "FactorBatch":
        """The factors where the mask `keep` is true."""
        at = torch.from_numpy(np.flatnonzero(keep))
        return self.with_tensors(
            lambda x: x.index_select(-1, at.to(x.device)),
            slots=self.slots[:, keep],
            origin=self.origin[:, keep],
            trusted=self.trusted[keep],
        )

    def with_tensors(self, pick: Callable[[Tensor], Tensor], **others: Any) -> "FactorBatch":
        """With `pick` of each of its tensors, and any other fields replaced."""
        return replace(
            self,
            **others,
            data=tuple(map(pick, self.data)),
            whitener=None if self.whitener is None else pick(self.whitener),
            weights=None if self.weights is None else pick(self.weights),
            bounds=tuple(map(pick, self.bounds)),
        )

    def gather(self, state: State) -> list[Tensor]:
        """The value of each argument of each factor."""
        return [take(state[s], slots) for s, slots in zip(self.spaces, self.slots, strict=True)]

    def residuals(self, arguments: Sequence[Tensor]) -> Tensor:
        """Whitened, (m, graphs, factors)."""
        raw = self._silenced(self.model.residual(*self._inputs(arguments)))
        return raw if self.whitener is None else noise.whiten(self.whitener, raw)

    def costs(self, residuals: Tensor) -> Tensor:
        """Each factor's cost, (graphs, factors), given its whitened residual."""
        square = residuals.square().sum(0)
        cost = 0.5 * (square if self.loss is None else losses.rho(self.loss, square))
        return cost if self.weights is None else cost * self.weights

    def evaluate(self, arguments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Whitened residuals and costs, at the very points at which `linearize` takes them."""
        pairs = zip(self.spaces, arguments, strict=True)
        points = [
            x if space.is_chart else space.perturbed(x, space.zero_step(x)) for space, x in pairs
        ]
        residuals = self.residuals(points)
        return residuals, self.costs(residuals)

    def perturbed(self, arguments: Sequence[Tensor], steps: Tensor) -> list[Tensor]:
        """The arguments after (widths summed, graphs, factors) steps."""
        triples = zip(self.spaces, arguments, steps.split(self.widths), strict=True)
        return [space.perturbed(x, step) for space, x, step in triples]

    def zero_steps(self, arguments: Sequence[Tensor]) -> Tensor:
        return arguments[0].new_zeros(sum(self.widths), *arguments[0].shape[1:])

    def linearize(self, arguments: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Residuals, Jacobians and costs. The first two are scaled to give the cost's gradient."""
        if self.model.linearize is None:
            residuals, jacobian = self.linearize_by_autograd(arguments)
        else:
            residuals, jacobian = self.model.linearize(*self._inputs(arguments))
        residuals, jacobian = self._silenced(residuals), self._silenced(jacobian)
        if self.whitener is not None:
            residuals = noise.whiten(self.whitener, residuals)
            noise.whiten_in_place(self.whitener, jacobian)
        costs, weights = self.costs(residuals), self.weights
        if self.loss is not None:
            slope = losses.slope(self.loss, residuals.square().sum(0))
            weights = slope if weights is None else slope * weights
        if weights is not None:
            residuals, jacobian = residuals * weights.sqrt(), jacobian.mul_(weights.sqrt())
        return residuals, jacobian, costs

    def linearize_by_autograd(self, arguments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """What `Model.linearize` gives. Factors are independent, so one pull serves a row of all."""
        residuals, pull = torch.func.vjp(
            lambda steps: self.model.residual(*self._inputs(self.perturbed(arguments, steps))),
            self.zero_steps(arguments),
        )[:2]
        rows = torch.eye(self.size, dtype=residuals.dtype, device=residuals.device)
        return residuals, torch.vmap(pull)(rows[..., None, None].expand(-1, *residuals.shape))[0]

    def _inputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        """The arguments and data. A muted factor gets a live one's, as 0 times a NaN slope is NaN."""
        inputs = [*arguments, *self.data]
        if self.muted is None:
            return inputs
        graph, live = divmod(int(self.muted.cpu().flatten().byte().argmin()), len(self))
        return [
            torch.where(self.muted, x[..., graph, live, None, None].detach(), x) for x in inputs
        ]

    def _silenced(self, rows: Tensor) -> Tensor:
        return rows if self.muted is None else rows.masked_fill(self.muted, 0.0)


def outside_state(
    model: Model, spaces: tuple[Space, ...], loss: Loss | None, watch: Watch | None = None
) -> object:
    """Equal only while all that these functions reach is unchanged. None if that cannot be told."""
    reached = (watch or Watch()).captures((model.residual, loss, *spaces))
    if reached is None or (contents := bytes_of(reached.tensors)) is None:
        return None
    # Compiled code points into the tensors.
    places = tuple([x.data_ptr() for x in reached.tensors])
    return reached.key, contents, places, torch.get_default_dtype()
