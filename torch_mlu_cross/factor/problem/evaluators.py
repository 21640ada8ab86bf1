"""The two ways to evaluate a problem's batches and to move its variables.

The torch evaluator serves any device and any function. The compiled one serves the CPU, and leaves
to the other each batch or manifold that it cannot take.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..compiler.emit import Array
from ..compiler.expressions import NotCompilable
from ..compiler.kernel import SHARED, Kernel, Launch, Strides, address
from ..compiler.programs import Program, program_of
from ..manifolds.protocol import Space
from ..model.feed import Format
from ..model.table import State
from . import terms
from .batch import FactorBatch
from .compiled_batch import CompiledBatch
from .structure import Columns, moved


class TorchEvaluator:
    """Its results are each factor's cost, the residuals and the blocks, as (graphs, ...) in float64."""

    def __init__(self, form: Format, batches: Sequence[FactorBatch], columns: Columns) -> None:
        self.form, self.batches, self.columns = form, batches, columns
        # What each batch has of the three results, and where that starts.
        self.lengths = [(len(b), len(b) * b.size, len(b) * b.size * sum(b.widths)) for b in batches]
        self.starts = [(0, 0, 0)]
        for own in self.lengths:
            before = self.starts[-1]
            self.starts.append((before[0] + own[0], before[1] + own[1], before[2] + own[2]))

    def evaluate(self, state: State, jacobian: bool) -> list[np.ndarray]:
        """On the graph's device, with one copy to the host."""
        graphs, totals = self.form.graphs, self.starts[-1][: 2 + jacobian]
        sizes = [graphs * total for total in totals]
        whole = torch.empty(sum(sizes), dtype=self.form.dtype, device=self.form.device)
        results = [part.view(graphs, n) for part, n in zip(whole.split(sizes), totals, strict=True)]
        for number in range(len(self.batches)):
            self._evaluate_batch(number, state, results)
        costs, residuals, *blocks = (
            part.numpy().reshape(graphs, -1) for part in whole.cpu().double().split(sizes)
        )
        # Copies, so that keeping these does not keep the Jacobian.
        return [costs.copy(), residuals.copy(), *blocks]

    def move(self, state: State, step: np.ndarray) -> State:
        return self.columns.move(state, step, self.form)

    def _evaluate_batch(self, number: int, state: State, results: list[Tensor]) -> None:
        batch, places = self.batches[number], zip(*self.starts[number : number + 2], strict=True)
        costs, rows, *entries = (x[:, a:b] for x, (a, b) in zip(results, places, strict=False))
        arguments = batch.gather(state)
        if entries:
            residuals, blocks, own_costs = batch.linearize(arguments)
            store_blocks(blocks, batch.widths, entries[0].unflatten(1, (len(batch), -1)))
        else:
            residuals, own_costs = batch.evaluate(arguments)
        rows.unflatten(1, (len(batch), -1)).copy_(residuals.permute(1, 2, 0))
        if batch.hard:
            costs.zero_()
        else:
            costs.copy_(own_costs)


class CompiledEvaluator(TorchEvaluator):
    """It looks at the users' functions when it is made, so it serves one solve.

    Attributes:
        compiled: for each batch its compiled form, or why it has none.
    """

    def __init__(self, form: Format, batches: Sequence[FactorBatch], columns: Columns) -> None:
        super().__init__(form, batches, columns)
        self.compiled = [_compiled(batch, form) for batch in batches]
        self._shapes = {s: (s.size, form.graphs, len(own)) for s, own in columns.of_space.items()}
        self._launches: dict[bool, list[Launch | None]] = {}
        self._moves: dict[Space, _Move | None] = {}

    def evaluate(self, state: State, jacobian: bool) -> list[np.ndarray]:
        state, graphs = self._readable(state), self.form.graphs
        results = [np.empty((graphs, total)) for total in self.starts[-1][: 2 + jacobian]]
        addresses = list(map(address, results))
        for number, launch in enumerate(self.launches(jacobian)):
            own = [
                first + 8 * at for first, at in zip(addresses, self.starts[number], strict=False)
            ]
            if not (launch and self.compiled[number].run(launch, state, *own)):  # type: ignore[union-attr]
                self._evaluate_batch(number, state, list(map(torch.from_numpy, results)))
        return results

    def move(self, state: State, step: np.ndarray) -> State:
        state, step = self._readable(state), np.ascontiguousarray(step, np.float64)
        assert step.shape == (self.form.graphs, self.columns.starts[-1])
        found = {}
        for space, values in state.items():
            if space not in self._moves:
                self._moves[space] = None
                with contextlib.suppress(NotCompilable):
                    self._moves[space] = _Move(space, self.form, self.columns)
            move = self._moves[space]
            new = move(values, step) if move else None
            found[space] = super().move({space: values}, step)[space] if new is None else new
        return found

    def launches(self, jacobian: bool) -> list[Launch | None]:
        """For each batch. One whose kernel is refused has only the reason from then on."""
        if jacobian not in self._launches:
            self._launches[jacobian] = [self._launch(k, jacobian) for k in range(len(self.batches))]
        return self._launches[jacobian]

    def _launch(self, number: int, jacobian: bool) -> Launch | None:
        compiled, batch = self.compiled[number], self.batches[number]
        if isinstance(compiled, str):
            return None
        try:
            # Asked for in both cases, so that the costs of one solve all come from one evaluator.
            kernel = compiled.kernel(terms.linearization)
            kernel = kernel if jacobian else compiled.kernel(terms.costs)
        except NotCompilable as refusal:
            self.compiled[number] = str(refusal)
            return None
        pairs = zip(self.starts[-1][: 2 + jacobian], self.lengths[number], strict=False)
        strides = [Strides(total, own // len(batch)) for total, own in pairs]
        return compiled.launch(kernel, [self._shapes[s][2] for s in batch.spaces], *strides)

    def _readable(self, state: State) -> State:
        for space, x in state.items():
            # Compiled code would read past the end of anything else.
            assert x.shape == self._shapes[space] and x.dtype == self.form.dtype and x.is_cpu
            if not x.is_contiguous():
                state = {**state, space: x.contiguous()}
        return state


def _compiled(batch: FactorBatch, form: Format) -> CompiledBatch | str:
    try:
        return CompiledBatch(batch, form.graphs, form.dtype) if len(batch) else "it is empty"
    except NotCompilable as refusal:
        return str(refusal)


@dataclass(frozen=True)
class _Retraction:
    space: Space

    def __call__(self, x: Tensor, step: Tensor) -> list[Tensor]:
        return [moved(self.space, x, step)]


def _move_kernel(program: Program, dtype: torch.dtype) -> Kernel:
    steps = Array(torch.float64, packed=True, indexed=True)
    tables = [Array(own, packed=True) for own in program.tables]
    return Kernel([Array(dtype), steps, *tables, Array(dtype)], [list(program.outputs[0].flat)], {})


class _Move:
    """`moved` for all the variables of a space, by a step over all scalar columns."""

    def __init__(self, space: Space, form: Format, columns: Columns) -> None:
        def examples() -> list[Tensor]:
            x = space.identity().to("cpu", form.dtype)[:, None, None]
            return [x, space.zero_step(x)]

        program, tables = program_of(_Retraction(space), form.dtype, examples)
        self._tables = [table.contiguous() for table in tables]
        self._starts = columns.starts[columns.of_space[space]]
        count = len(self._starts)
        points = Strides(count, 1, form.graphs * count)
        steps = Strides(int(columns.starts[-1]), 1, 1, address(self._starts))
        strides = [points, steps, *[SHARED] * len(tables), points]
        self._launch = Launch(
            program.derived(_move_kernel, form.dtype), form.graphs, count, strides
        )

    def __call__(self, values: Tensor, step: np.ndarray) -> Tensor | None:
        new, tables = torch.empty_like(values), [table.data_ptr() for table in self._tables]
        met = self._launch([values.data_ptr(), address(step), *tables, new.data_ptr()])
        return new if met else None


def store_blocks(matrices: Tensor, widths: list[int], rows: Tensor) -> None:
    """Lay (m, columns, graphs, factors) out as each factor's blocks, end to end."""
    targets = rows.split([len(matrices) * width for width in widths], 2)
    for target, block in zip(targets, matrices.split(widths, 1), strict=True):
        target.unflatten(2, (len(matrices), -1)).copy_(block.permute(2, 3, 0, 1))
