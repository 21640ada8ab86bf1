"""The kernels of `terms` for a `Repeated` residual, from the program of one row.

The counters are the program's last data. They come before the whitener, which has one row there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..compiler.derivatives import jacobian
from ..compiler.emit import Array
from ..compiler.expressions import NotCompilable, Scalar, settled
from ..compiler.kernel import Kernel
from ..compiler.loops import LoopKernel, Run, summed
from ..compiler.programs import Program
from ..model.repeated import Repeated
from . import terms
from .batch import FactorBatch


class Loops(NamedTuple):
    """What the kernels depend on, beyond the `terms.Sort`."""

    counts: tuple[int, ...]
    has_a_sigma_for_each_row: bool


def loops_of(batch: FactorBatch) -> Loops | None:
    """None if the residual is compiled whole. A matrix of noise mixes the rows, so it has to be."""
    residual, whitener = batch.model.residual, batch.whitener
    if not isinstance(residual, Repeated) or (whitener is not None and whitener.dim() > 3):
        return None
    return Loops(residual.counts, whitener is not None and len(whitener) > 1)


def kernel(
    program: Program, sort: terms.Sort, loops: Loops, make: Callable[..., Kernel], *options: object
) -> Kernel:
    """What `make`, one of `terms`, would give for the whole residual."""
    return getattr(_Rows(program, sort, loops), make.__name__)(*options)


class _Rows(terms.Factor):
    def __init__(self, program: Program, sort: terms.Sort, loops: Loops) -> None:
        super().__init__(program, sort._replace(size=1))
        table, self._size, end = self.table, sort.size, len(program.inputs) - sort.whitened
        counters = [table.input(array, 0) for array in range(end - len(loops.counts), end)]
        self._counts = dict(zip(counters, loops.counts, strict=True))
        self._row, self._by_row = table.nil, end if loops.has_a_sigma_for_each_row else None
        for counter, count in reversed(self._counts.items()):
            self._row = self._row * count + counter
        if self._by_row is not None:
            self.known[table.input(end, 0)] = table.lookup(end, self._row)
        self._live = ~self.muted & _is_engaged(self.raw[0])

    def forces(self) -> np.ndarray:
        if self.rho is not self.square:
            raise NotCompilable("a loss joins its rows")
        return self._this_row_of(Array(self.sort.dtypes[0])) if self.sort.hard else super().forces()

    def costs(self) -> Kernel:
        return self._kernel(
            [[self._total_cost()], [Run(self._row, list(self.residual))]], terms.HOST
        )

    def linearization(self) -> Kernel:
        slopes = jacobian(list(self.raw), self.steps)[0]
        slopes = slopes if self.whitener is None else self.whitener * slopes
        scale, blocks, first = self._of_all_rows(self.row_weight(self.slope).call("sqrt")), [], 0
        for width in self.widths:
            start = self._row * width + first * self._size
            blocks.append(Run(start, list(slopes[first : first + width] * scale)))
            first += width
        rows = Run(self._row, list(self.residual * scale))
        return self._kernel([[self._total_cost()], [rows], blocks], terms.HOST)

    def hessian_product(self) -> Kernel:
        direction, forces = self.read(len(self.steps), terms.HOST), self.forces()
        if self.sort.hard:
            self._live &= ~forces[0].equals(0)
        slope = self.along(self.work(forces), direction)
        return self._kernel([list(map(summed, jacobian([slope], self.steps)[0]))], terms.HOST)

    def pullback(self, wanted: tuple[tuple[int, int], ...]) -> Kernel:
        if self._by_row in dict(wanted):
            raise NotCompilable("it needs a gradient for each row's sigma")
        slopes = self.pulled(wanted, self._this_row_of)
        return self._kernel([list(map(summed, slopes))], Array(self.sort.dtypes[0]))

    def _this_row_of(self, array: Array) -> np.ndarray:
        self.arrays.append(array)
        return np.array([self.table.lookup(len(self.arrays) - 1, self._row)])

    def _of_all_rows(self, term: Scalar) -> Scalar:
        """A function of the square, which in the program is that of one row."""
        square = summed(settled([self.square], self.known)[0])
        return settled([term], {**self.known, self.square: square})[0]

    def _total_cost(self) -> Scalar:
        return self.muted.where(0, self._of_all_rows(self.cost()))

    def _kernel(self, outputs: Sequence[Sequence[Scalar | Run]], array: Array) -> Kernel:
        arrays = [*self.arrays, *[array] * len(outputs)]
        return LoopKernel(arrays, outputs, self.known, self._counts, self._live)


def _is_engaged(row: Scalar) -> Scalar:
    """Where a `relu` is not flat, and anything else everywhere. Most of a hinge's rows are idle."""
    source = row.args[1] if row.op == "like" else row
    if source.op == "where" and source.args[1].value == 0:
        idle, _, depth = source.args
        if idle is (depth <= 0) and row.args[0] is (depth < 0).where(0, depth):
            return ~idle
    return row.table.of(1)
