"""A long residual whose rows all follow one formula."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Repeated:
    """A `Model.residual` on vectors, with a row for each combination of some counters.

    The compiler makes a loop for each counter, the first outermost, so its code is as long as one
    row's. What depends on the first alone is computed once for all the rows that share it.

    Attributes:
        row: takes the variables, the data and then the counters, and gives one number. Its batch axes
            may be any, and broadcast. The counters are integers that have those axes alone.
        counts: how many values each counter takes. From row to row the first changes fastest.
        variables: how many of the arguments are variables.
    """

    row: Callable[..., Tensor]
    counts: tuple[int, ...]
    variables: int

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self._rows(*map(self._with_counter_axes, arguments))

    def linearize(self, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        """As `Model.linearize`. Each row gets its own copy of the variables, so one pull serves all."""
        given = list(map(self._with_counter_axes, arguments))
        copies = [x.expand(-1, *self.counts[::-1], -1, -1) for x in given[: self.variables]]
        data = given[self.variables :]
        rows, pull = torch.func.vjp(lambda *own: self._rows(*own, *data), *copies)[:2]
        return rows, torch.cat(pull(torch.ones_like(rows))).flatten(1, -3).transpose(0, 1).clone()

    def hinged(self) -> "Repeated":
        """With zero for each row that is negative."""
        return replace(self, row=_Hinge(self.row))

    def one_row(self, *arguments: Tensor) -> Tensor:
        """As a residual of one entry, whose last data are the counters."""
        return self.row(*arguments)[None]

    def _with_counter_axes(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-2], *[1] * len(self.counts), *x.shape[-2:])

    def _rows(self, *arguments: Tensor) -> Tensor:
        device, rank = arguments[0].device, len(self.counts) + 2
        counters = [
            torch.arange(count, device=device).view(*[1] * (rank - 3 - k), -1, *[1] * (2 + k))
            for k, count in enumerate(self.counts)
        ]
        return self.row(*arguments, *counters).flatten(0, -3)


@dataclass(frozen=True)
class _Hinge:
    row: Callable[..., Tensor]

    def __call__(self, *arguments: Tensor) -> Tensor:
        return self.row(*arguments).relu()
