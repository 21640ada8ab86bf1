"""One factor's terms as a program, and the kernels that follow from it.

A kernel's arrays are the program's inputs, which are each argument's point, each one's step, the
data and the whitener. Then come the program's tables, any weights and mask of muted factors, what
else that kernel reads, and what it writes. Steps are never read: they are there to be differentiated
by, and are then zero.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.arrays import each, total
from ..compiler.derivatives import jacobian
from ..compiler.emit import Array
from ..compiler.expressions import NotCompilable, Scalar, ancestry
from ..compiler.kernel import Kernel
from ..compiler.programs import Program
from ..manifolds.protocol import Space
from ..model import losses, noise
from ..model.losses import CustomLoss, Loss

# Results go to the host in float64, with each factor's entries end to end.
HOST = Array(torch.float64, packed=True)


@dataclass(frozen=True)
class Terms:
    """What is traced. It gives the residual, that whitened, its square, and any loss's rho and slope."""

    residual: Any
    spaces: tuple[Space, ...]
    whitened: bool
    loss: Loss | None

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        count = len(self.spaces)
        points, steps, data = (
            tensors[:count],
            tensors[count : 2 * count],
            list(tensors[2 * count :]),
        )
        whitener = data.pop() if self.whitened else None
        moved = (
            s.perturbed(x, step) for s, x, step in zip(self.spaces, points, steps, strict=True)
        )
        raw = self.residual(*moved, *data)
        residual = raw if whitener is None else noise.whiten(whitener, raw)
        square = residual.square().sum(0)
        if self.loss is None:
            return [raw, residual, square, square]
        found = [raw, residual, square, losses.rho(self.loss, square)]
        return (
            found
            if isinstance(self.loss, CustomLoss)
            else [*found, losses.slope(self.loss, square)]
        )


class Sort(NamedTuple):
    """All that the kernels depend on, beyond the program. `dtypes` are those of its inputs."""

    arguments: int
    size: int
    dtypes: tuple[torch.dtype, ...]
    whitened: bool
    weighted: bool
    muted: bool
    hard: bool


class Factor:
    """The program's scalars by their meaning, and the arrays of a kernel that is being made."""

    def __init__(self, program: Program, sort: Sort) -> None:
        self.table, self.sort, count = program.table, sort, sort.arguments
        if program.outputs[0].shape != (sort.size, 1, 1) or program.outputs[3].shape != (1, 1):
            raise NotCompilable("it is not a function of each factor alone")
        self.raw, self.residual, square, rho, *slope = (x.ravel() for x in program.outputs)
        self.square, self.rho, self.slope = square[0], rho[0], slope[0][0] if slope else None
        self.arrays = [Array(dtype, indexed=k < count) for k, dtype in enumerate(sort.dtypes)]
        self.arrays += [Array(dtype, packed=True) for dtype in program.tables]
        self.weight = self.read(1, Array(sort.dtypes[0]))[0] if sort.weighted else None
        self.muted = self.read(1, Array(torch.bool))[0] if sort.muted else self.table.nil

        self.widths = [len(step) for step in program.inputs[count : 2 * count]]
        self.steps = [x for step in program.inputs[count : 2 * count] for x in step.flat]
        self.known = dict.fromkeys(self.steps, self.table.nil)
        self.whitener = program.inputs[-1][..., 0, 0] if sort.whitened else None
        if self.whitener is not None and self.whitener.ndim == 2:
            below = self.whitener[np.tril_indices(sort.size, -1)]
            self.known |= dict.fromkeys(below, self.table.nil)

    def read(self, size: int, array: Array) -> list[Scalar]:
        self.arrays.append(array)
        return [self.table.input(len(self.arrays) - 1, entry) for entry in range(size)]

    def kernel(self, outputs: Iterable[Any], array: Array) -> Kernel:
        """A muted factor gives zeros by a select, so even if its residual is not finite."""
        selected = [[self.muted.where(0, x) for x in output] for output in outputs]
        return Kernel([*self.arrays, *[array] * len(selected)], selected, self.known)

    def cost(self) -> Scalar:
        if self.sort.hard:
            return self.table.nil
        cost = 0.5 * self.rho
        return cost if self.weight is None else cost * self.weight

    def row_weight(self, slope: Scalar | None) -> Scalar:
        """The derivative of twice the cost by the square, given the loss's if that is known."""
        slope = slope or jacobian([self.rho], [self.square])[0, 0]
        return slope if self.weight is None else slope * self.weight

    def forces(self) -> np.ndarray:
        """The derivative of the Lagrangian by the residual. A constraint's is read."""
        if self.sort.hard:
            return np.array(self.read(self.sort.size, Array(self.sort.dtypes[0])))
        return self.residual * self.row_weight(None)

    def work(self, forces: np.ndarray) -> Scalar:
        """With the Lagrangian's gradient by the steps, and forces that do not vary."""
        return total(each(Scalar.detach, forces) * self.residual)

    def along(self, term: Scalar, direction: list[Scalar]) -> Scalar:
        return total(jacobian([term], self.steps)[0] * direction)

    def pulled(
        self, wanted: tuple[tuple[int, int], ...], read_rows: Callable[[Array], Any]
    ) -> np.ndarray:
        """What `pullback` writes."""
        dtype = self.sort.dtypes[0]
        gathered = Array(dtype, packed=True, indexed=True)
        direction = [x for width in self.widths for x in self.read(width, gathered)]
        forces, rows = self.forces(), self.residual
        if not self.sort.hard:
            weight = self.row_weight(self.slope).detach()
            rows = forces * weight.equals(0).where(1, 1 / weight.call("sqrt"))
        value = self.along(self.work(forces), direction)
        value += total(rows * read_rows(Array(dtype, packed=True)))
        if any(x.op == "lookup" and x.detail in dict(wanted) for x in ancestry([value])):
            raise NotCompilable("it looks up a table that needs a gradient")
        self.table.reserve(sum(size for _, size in wanted))
        inputs = [self.table.input(array, k) for array, size in wanted for k in range(size)]
        return jacobian([value], inputs)[0]


def costs(program: Program, sort: Sort) -> Kernel:
    """Writes the cost and the whitened residual."""
    factor = Factor(program, sort)
    return factor.kernel([[factor.cost()], factor.residual], HOST)


def linearization(program: Program, sort: Sort) -> Kernel:
    """Writes the cost, and the scaled residual and blocks."""
    factor = Factor(program, sort)
    # Rows are sparser before they are whitened, and so take less to differentiate.
    matrix, whitener = jacobian(list(factor.raw), factor.steps), factor.whitener
    if whitener is not None:
        matrix = whitener[:, None] * matrix if whitener.ndim == 1 else np.triu(whitener) @ matrix
    blocks = [x.ravel() for x in np.split(matrix, np.cumsum(factor.widths)[:-1], 1)]
    scale = factor.row_weight(factor.slope).call("sqrt")
    scaled = factor.residual * scale, np.concatenate(blocks) * scale
    return factor.kernel([[factor.cost()], *scaled], HOST)


def hessian_product(program: Program, sort: Sort) -> Kernel:
    """Reads a direction and any multipliers, and writes the Hessian less J'J times the direction.

    Code for a whole Hessian would be as many times longer as it has rows.
    """
    factor = Factor(program, sort)
    direction = factor.read(len(factor.steps), HOST)
    term = factor.work(factor.forces())
    if factor.rho is not factor.square:
        # The loss's own curvature. At this point the term has the Hessian rho'' / 2 times the outer
        # product of the square's gradient, and nothing else.
        weight, square = factor.row_weight(None), factor.square
        term += 0.25 * (weight - weight.detach()) * (square - square.detach())
    slope = factor.along(term, direction)
    return factor.kernel(jacobian([slope], factor.steps), HOST)


def pullback(program: Program, sort: Sort, wanted: tuple[tuple[int, int], ...]) -> Kernel:
    """Writes the derivative of v . gradient + u . rows by each (array, its size) in `wanted`.

    It reads each argument's v, any multipliers, and u. See `CompiledBatch.conditions`.
    """
    factor = Factor(program, sort)
    slopes = factor.pulled(wanted, lambda array: factor.read(sort.size, array))
    return factor.kernel([slopes], Array(sort.dtypes[0]))
