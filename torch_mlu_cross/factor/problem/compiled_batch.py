"""A batch of factors bound to its compiled kernels."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends import choice
from ..compiler.expressions import NotCompilable
from ..compiler.kernel import SHARED, Kernel, Launch, Strides, address, components_first
from ..compiler.programs import program_of
from ..model.table import State
from . import repeated_terms, terms
from .batch import FactorBatch

_CPU = torch.device("cpu")


def refusal(device: torch.device) -> str | None:
    """Why nothing is compiled at this moment, if that is so."""
    if device != _CPU and device.type != "cpu":
        return f"the graph is on {device}"
    if choice.chosen():
        return f"the back end {choice.chosen()!r} was chosen by name"
    return "autocast is on" if torch.is_autocast_enabled("cpu") else None


def compiled(batch: FactorBatch, state: State) -> "CompiledBatch":
    """For states like this one. Raises `NotCompilable`."""
    like = state[batch.spaces[0]]
    if reason := refusal(like.device):
        raise NotCompilable(reason)
    return CompiledBatch(batch, like.shape[1], like.dtype)


class CompiledBatch:
    """It has what the batch's functions had captured when it was made, so it serves one solve.

    Attributes:
        constants: the data, the whitener and the tables, as differentiable as they came.
        addresses: of a kernel's arrays between the points and its own.

    Raises:
        NotCompilable: here, or from a method whose kernel would be too large.
    """

    def __init__(self, batch: FactorBatch, graphs: int, dtype: torch.dtype) -> None:
        self.batch, self._graphs = batch, graphs
        spaces, whitened = batch.spaces, batch.whitener is not None
        residual: Any = batch.model.residual
        counters, self._loops = [], repeated_terms.loops_of(batch)
        if self._loops:
            residual = residual.one_row
            counters = [torch.zeros(1, 1, dtype=torch.int64, device="cpu")] * len(
                self._loops.counts
            )
        data = [*batch.data, *counters, *_present(batch.whitener)]

        def examples() -> list[Tensor]:
            points = [space.identity().to("cpu", dtype)[:, None, None] for space in spaces]
            steps = [space.zero_step(x) for space, x in zip(spaces, points, strict=True)]
            given = [*points, *steps, *(x[..., :1, :1] for x in data)]
            return [*given[:-1], given[-1][:1]] if self._loops and whitened else given

        function = terms.Terms(residual, spaces, whitened, batch.loss)
        layout = dtype, *[(x.shape[:-2], x.dtype) for x in data]
        self._program, tables = program_of(function, layout, examples)
        dtypes = (dtype,) * (2 * len(spaces)) + tuple([x.dtype for x in data])
        weights, muted = [x.to(dtype) for x in _present(batch.weights)], _present(batch.muted)
        self._sort = terms.Sort(
            len(spaces), batch.size, dtypes, whitened, bool(weights), bool(muted), batch.hard
        )
        self.constants = [x.contiguous() for x in (*data, *tables)]
        self._weights = [torch.atleast_2d(x).contiguous() for x in weights + muted]
        self.slots = np.ascontiguousarray(batch.slots, np.int64)
        self._strides = [
            *[SHARED] * len(spaces),
            *map(components_first, data),
            *[SHARED] * len(tables),
            *map(components_first, self._weights),
        ]
        self.addresses = [0] * len(spaces) + [x.data_ptr() for x in self.arrays]

    @property
    def arrays(self) -> list[Tensor]:
        """What a launch points into after the steps. It points into the `slots` too."""
        return self.constants + self._weights

    def kernel(self, make: Callable[..., Kernel], *options: Any) -> Kernel:
        """`make` is one of `terms`."""
        if self._loops:
            options = self._loops, make, *options
            make = repeated_terms.kernel
        return self._program.derived(make, self._sort, *options)

    def launch(self, kernel: Kernel, counts: Sequence[int], *strides: Strides) -> Launch:
        """For arguments that have `counts` slots, and with the `strides` of its own arrays."""
        first, step = address(self.slots), self.slots.strides[0]
        points = [Strides(n, 1, self._graphs * n, first + k * step) for k, n in enumerate(counts)]
        return Launch(kernel, self._graphs, len(self.batch), [*points, *self._strides, *strides])

    def _run(self, launch: Launch, state: State, *addresses: int) -> bool:
        """`state` is contiguous. False means that torch has to do it, and will mostly raise."""
        points = [state[space].data_ptr() for space in self.batch.spaces]
        return launch([*points, *self.addresses, *addresses])

    @functools.cached_property
    def curved(self) -> list[int]:
        """The columns in which the Hessian may have more than J'J has."""
        linear = {entry for _, entry in self.kernel(terms.hessian_product).zeros}
        return [column for column in range(sum(self.batch.widths)) if column not in linear]

    def hessians(self, state: State, multiplier: Tensor | None) -> Tensor:
        """As `hessians.of_batch`."""
        width = sum(self.batch.widths)
        found = np.zeros((self._graphs, len(self.batch), width, width))
        found[:, :, self.curved] = self.hessian_rows(state, multiplier)
        return torch.from_numpy(found).permute(2, 3, 0, 1)

    def hessian_rows(self, state: State, multiplier: Tensor | None) -> np.ndarray:
        """Only the `curved` ones, as (graphs, factors, curved, columns)."""
        width, multipliers = sum(self.batch.widths), [x.contiguous() for x in _present(multiplier)]
        # Even with none, one run tests the requirements.
        directions = np.eye(width)[self.curved or [0]]
        found = np.empty((self._graphs, len(self.batch), *directions.shape))
        written = Strides(len(self.batch) * directions.size, directions.size)
        strides = SHARED, *map(components_first, multipliers), written
        run = self._runner(self.kernel(terms.hessian_product), state, strides)
        for row, direction in enumerate(directions):
            target = address(found) + row * direction.nbytes
            run(address(direction), *(x.data_ptr() for x in multipliers), target)
        return found[:, :, : len(self.curved)]

    def conditions(
        self, state: State, multiplier: Tensor | None, starts: np.ndarray, columns: int
    ) -> tuple[Tensor, Tensor]:
        """Zeros with the derivatives of J' times constant forces, and of the forces or violations.

        They are (graphs, columns) and (graphs, rows). `starts` has the first scalar column of each
        variable, as (arguments, factors).
        """
        batch, count = self.batch, self._sort.arguments
        self._copy_tables()
        inputs = dict(enumerate(self.constants, 2 * count))
        if any(state[space].requires_grad for space in batch.spaces):
            inputs |= enumerate(batch.gather(state))
        inputs = {array: x for array, x in inputs.items() if x.requires_grad}
        # A table's derivative is found for each factor, and then summed.
        tables = [array >= len(self._sort.dtypes) for array in inputs]
        shapes = [
            x.shape if t else x.shape[:-2] for t, x in zip(tables, inputs.values(), strict=True)
        ]
        sizes, rows = list(map(math.prod, shapes)), len(batch) * batch.size
        dtype, graphs = self._sort.dtypes[0], self._graphs
        zeros = [torch.zeros(graphs, n, dtype=dtype, device="cpu") for n in (columns, rows)]
        if not sum(sizes):
            return zeros[0], zeros[1]

        kernel = self.kernel(terms.pullback, tuple(zip(inputs, sizes, strict=True)))
        if self._program.table.requirements:
            # It raises if they do not hold, while torch can still take over.
            self.hessians(state, multiplier)
        starts = np.ascontiguousarray(starts, np.int64)
        multipliers = [x.contiguous() for x in _present(multiplier)]
        strides = [Strides(columns, 1, 1, address(own)) for own in starts]
        strides += [*map(components_first, multipliers), Strides(rows, batch.size)]
        run = self._runner(kernel, state, [*strides, Strides(len(batch), 1, graphs * len(batch))])

        def pull(by_gradient: Tensor, by_rows: Tensor) -> list[Tensor]:
            # The kernel has the address of `starts`, which this keeps alive.
            upstream = [by_gradient.contiguous()] * len(starts)
            upstream += [*multipliers, by_rows.contiguous()]
            found = torch.empty(sum(sizes), graphs, len(batch), dtype=dtype, device="cpu")
            run(*(x.data_ptr() for x in (*upstream, found)))
            parts = (
                x.view(*own, graphs, -1) for x, own in zip(found.split(sizes), shapes, strict=True)
            )
            return [x.sum((-2, -1)) if t else x for t, x in zip(tables, parts, strict=True)]

        return _Conditions.apply(zeros, pull, *inputs.values())

    def _copy_tables(self) -> None:
        """By the backward pass the user may have written to a captured tensor."""
        first = len(self._sort.dtypes) - 2 * self._sort.arguments
        for at, table in enumerate(self.constants[first:], first):
            self.constants[at] = table.clone()
            self.addresses[self._sort.arguments + at] = self.constants[at].data_ptr()

    def _runner(
        self, kernel: Kernel, state: State, strides: Sequence[Strides]
    ) -> Callable[..., None]:
        state = {space: state[space].detach().contiguous() for space in self.batch.spaces}
        counts = [state[space].shape[2] for space in self.batch.spaces]
        run = functools.partial(self._run, self.launch(kernel, counts, *strides), state)

        def checked(*addresses: int) -> None:
            if not run(*addresses):
                raise NotCompilable("an index, an integer or a pivot is out of range")

        return checked


class _Conditions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, zeros: list[Tensor], pull: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.pull = pull
        return tuple(zeros)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.pull(*upstream)


def _present(tensor: Tensor | None) -> list[Tensor]:
    return [] if tensor is None else [tensor]
