"""Binds compiled kernels for one factor or one variable at a time, with torch behind each."""

import array
import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.derivatives import jacobian
from ..compiler.emit import HEADER, WORDS_PER_ARRAY, Array
from ..compiler.expressions import NotCompilable
from ..compiler.kernel import SHARED, Kernel, Launch, address
from ..compiler.programs import Program, program_of
from ..errors import GraphError
from ..manifolds.protocol import Space
from ..model import losses
from ..model.losses import CustomLoss, Loss
from ..problem import terms
from ..problem.batch import FactorBatch
from ..problem.compiled_batch import refusal
from ..problem.structure import moved
from . import state
from .records import new, numbers_at

_PACKED = Array(torch.float64, packed=True)
# Arrays that a kernel looks up through an index have only the one item.
_FIRST = np.zeros(1, np.int64)


class Routine:
    """A `state.Routine`, and all that it points at. Whatever it reads and writes is float64.

    Args:
        function: what is traced, on the `examples`.
        make: gives the kernel of its program.
        in_torch: takes tensors like the examples, and gives each of the kernel's outputs.
        sizes: of those outputs.
        unread: the examples that stand for zeros, and are not bound.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        examples: list[Tensor],
        make: tuple[Any, ...],
        in_torch: Callable[..., Sequence[Tensor]],
        sizes: Sequence[int],
        unread: range = range(0),
    ) -> None:
        self._function, self._examples, self._unread = function, examples, unread
        outputs = len(sizes)
        self._program, self._tables, launch = None, list[Tensor](), None
        with contextlib.suppress(NotCompilable):
            if not refusal(torch.device("cpu")):
                self._program, self._tables = self._traced()
                kernel = self._program.derived(*make)
                arrays = len(examples) + len(self._tables) + outputs
                launch = Launch(kernel, 1, 1, [SHARED._replace(index=address(_FIRST))] * arrays)
        first_output = len(examples) + len(self._tables)
        if launch:
            tables = [table.data_ptr() for table in self._tables]
            block = launch.block([0] * len(examples) + tables + [0] * outputs)
        else:
            block = array.array(
                "q", bytes(8 * (HEADER + WORDS_PER_ARRAY * (first_output + outputs)))
            )

        def callback(_: int) -> None:
            places = block[HEADER::WORDS_PER_ARRAY]
            inputs = [
                x if k in unread else torch.tensor(numbers_at(at, x.numel()), device="cpu").to(x)
                for k, (x, at) in enumerate(zip(examples, places, strict=False))
            ]
            with torch.inference_mode(False), torch.no_grad():
                found = in_torch(
                    *(x.view_as(like) for x, like in zip(inputs, examples, strict=True))
                )
            for at, x, size in zip(places[first_output:], found, sizes, strict=True):
                if x.numel() != size:
                    raise GraphError("a custom function has changed the size of what it returns")
                numbers_at(at, size)[:] = x.reshape(-1).numpy()

        self._kept = launch, block, callback
        self.record, self.address = new(
            state.Routine,
            function=launch.function if launch else 0,
            block=block.buffer_info()[0],
            callback=id(callback),
            first_output=first_output,
        )

    def is_outdated(self) -> bool:
        """Whether something that the function takes from outside has changed since it was bound."""
        if self._program is None:
            return False
        try:
            program, tables = self._traced()
        except NotCompilable:
            return True
        return program is not self._program or not all(map(torch.equal, tables, self._tables))

    def _traced(self) -> tuple[Program, list[Tensor]]:
        layout = tuple([(x.shape[:-2], x.dtype) for x in self._examples])
        program, tables = program_of(self._function, layout, lambda: self._examples)
        return program, [x.detach().clone(memory_format=torch.contiguous_format) for x in tables]


def identity_of(space: Space, dtype: torch.dtype = torch.float64) -> Tensor:
    """As one variable of one graph."""
    return space.identity().to("cpu", dtype)[:, None, None]


def retraction(space: Space) -> Routine:
    function, x = _Retraction(space), identity_of(space)
    return Routine(function, [x, space.zero_step(x)], (_values,), function, [space.size])


def linearization(batch: FactorBatch, dtype: torch.dtype) -> Routine:
    """For a batch of one factor that has a whitener. It leaves out the loss."""
    count, examples = len(batch.spaces), _examples(batch, dtype)
    wide = (torch.float64,) * len(examples)
    sort = terms.Sort(count, batch.size, wide, True, False, False, False)

    def in_torch(*tensors: Tensor) -> list[Tensor]:
        own = replace(batch, data=tensors[2 * count : -1], whitener=tensors[-1], loss=None)
        residual, matrix, cost = own.linearize(tensors[:count])
        return [cost, residual, torch.cat([x.reshape(-1) for x in matrix.split(batch.widths, 1)])]

    function = terms.Terms(batch.model.residual, batch.spaces, True, None)
    make = terms.linearization, sort
    sizes = 1, batch.size, batch.size * sum(batch.widths)
    return Routine(function, examples, make, in_torch, sizes, range(count, 2 * count))


def depth(batch: FactorBatch, dtype: torch.dtype) -> Routine:
    """It takes the inputs of `linearization`."""
    count = len(batch.spaces)
    function, examples = _Depth(batch.model.depth, count), _examples(batch, dtype)
    return Routine(function, examples, (_values,), function, [1], range(count, 2 * count))


def loss(given: Loss) -> Routine:
    """From a square to rho and its slope."""

    def in_torch(square: Tensor) -> list[Tensor]:
        return [torch.cat([losses.rho(given, square), losses.slope(given, square)])]

    square = torch.ones(1, 1, dtype=torch.float64, device="cpu")
    return Routine(_Rho(given), [square], (_rho_and_slope,), in_torch, [2])


def _examples(batch: FactorBatch, dtype: torch.dtype) -> list[Tensor]:
    points = [identity_of(space, dtype) for space in batch.spaces]
    steps = [space.zero_step(x) for space, x in zip(batch.spaces, points, strict=True)]
    assert batch.whitener is not None
    return [*points, *steps, *batch.data, batch.whitener]


@dataclass(frozen=True)
class _Retraction:
    space: Space

    def __call__(self, x: Tensor, step: Tensor) -> list[Tensor]:
        return [moved(self.space, x, step)]


@dataclass(frozen=True)
class _Depth:
    function: Any
    arguments: int

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return [self.function(*tensors[: self.arguments], *tensors[2 * self.arguments : -1])]


@dataclass(frozen=True)
class _Rho:
    loss: Loss

    def __call__(self, square: Tensor) -> list[Tensor]:
        if isinstance(self.loss, CustomLoss):
            return [losses.rho(self.loss, square)]
        return [losses.rho(self.loss, square), losses.slope(self.loss, square)]


def _kernel(program: Program, output: list[Any]) -> Kernel:
    tables = [Array(dtype, packed=True) for dtype in program.tables]
    return Kernel([*[_PACKED] * len(program.inputs), *tables, _PACKED], [output], {})


def _values(program: Program) -> Kernel:
    (output,) = program.outputs
    if math.prod(output.shape[-2:]) != 1:
        raise NotCompilable("it is not a function of each item alone")
    return _kernel(program, list(output.flat))


def _rho_and_slope(program: Program) -> Kernel:
    rho, *slope = (x.item() for x in program.outputs)
    return _kernel(program, [rho, *(slope or jacobian([rho], [program.inputs[0].item()])[0])])
