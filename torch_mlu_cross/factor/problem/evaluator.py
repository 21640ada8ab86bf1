"""Evaluates a problem and moves its variables, for Python and for compiled code.

Each batch and each manifold is a launch of compiled code if it can be, and is left to torch if not.
"""

import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends.cpu import system
from ..compiler.emit import Array
from ..compiler.expressions import NotCompilable
from ..compiler.kernel import SHARED, Kernel, Launch, Strides, address
from ..compiler.programs import Program, program_of
from ..manifolds.protocol import Space
from ..model.feed import Format
from ..model.table import State
from ..sparse.calls import array_at
from ..sparse.signals import listening
from . import native, terms
from .batch import FactorBatch
from .compiled_batch import CompiledBatch
from .native import COSTS, LINEARIZE, MEASURE, MOVE, OPERATIONS, launch_words
from .structure import Structure, moved
from .torch_evaluator import TorchEvaluator

_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
# As the number of a batch or a space.
_ALL = -1


class _Bound(NamedTuple):
    """A launch's words, what they point into, and why they have no kernel if that is so."""

    words: "array.array[int]"
    kept: Any = None
    refusal: str | None = None


class Evaluator:
    """It looks at the users' functions once, so it serves one solve, on one thread.

    Args:
        refusal: why nothing may be compiled, if that is so.

    Attributes:
        totals: one graph's factors, rows and entries of the Jacobian.
        size, dtype: of a packed state.
    """

    def __init__(
        self,
        form: Format,
        batches: Sequence[FactorBatch],
        structure: Structure,
        refusal: str | None,
    ) -> None:
        self.form, self.refusal, self.totals = form, refusal, structure.batch_starts[-1]
        self._batches, self._structure, self._columns = batches, structure, structure.columns
        self._torch = TorchEvaluator(form, batches, structure)
        self.size, self.dtype = form.graphs * self._columns.stored, _DTYPES[form.dtype]
        self._bound: dict[int, list[_Bound]] = {}
        self._words = array.array("q")

    def words(self, operations: Sequence[int] = range(OPERATIONS)) -> int:
        """The address by which `native` knows it. It holds until more operations are asked for."""
        if missing := [operation for operation in operations if operation not in self._bound]:
            for operation in missing:
                self._bind(operation)
            launches = {key: [one.words for one in own] for key, own in self._bound.items()}
            self._words = native.evaluator_words(self, system.pool_address(), launches)
        return self._words.buffer_info()[0]

    def pack(self, state: State) -> np.ndarray:
        """The spaces end to end, on the host. It may be a view of the state."""
        parts = [state[space].numpy(force=True).ravel() for space in self._columns.places]
        packed = parts[0] if len(parts) == 1 else np.concatenate(parts)
        # Compiled code would read past the end of anything else.
        assert packed.dtype == self.dtype and len(packed) == self.size
        return packed

    def unpack(self, packed: np.ndarray) -> State:
        """On the CPU these are views."""
        graphs, state = self.form.graphs, {}
        for space, (first, end, count) in self._columns.places.items():
            own = packed[graphs * first : graphs * end].reshape(space.size, graphs, count)
            state[space] = torch.from_numpy(own).to(self.form.device)
        return state

    def evaluate(self, state: State, jacobian: bool) -> list[np.ndarray]:
        """Each factor's cost, the residuals and any blocks, as (graphs, ...) in float64."""
        if self.refusal:
            return self._torch.evaluate(state, jacobian)
        results = [np.empty((self.form.graphs, total)) for total in self.totals[: 2 + jacobian]]
        self._perform(LINEARIZE if jacobian else COSTS, state, *results)
        return results

    def move(self, state: State, step: np.ndarray) -> State:
        if self.refusal:
            return self._columns.move(state, step, self.form)
        assert step.shape == (self.form.graphs, self._columns.starts[-1])
        target = np.empty(self.size, self.dtype)
        self._perform(MOVE, state, np.ascontiguousarray(step, np.float64), target)
        return self.unpack(target)

    def measure(self, state: State) -> np.ndarray:
        """`Space.magnitudes`, as (graphs, scalar columns)."""
        magnitudes = np.empty((self.form.graphs, self._columns.starts[-1]))
        self._perform(MEASURE, state, magnitudes)
        return magnitudes

    def why_not_compiled(self) -> list[str | None]:
        """For each batch, or None if it is."""
        self.words([LINEARIZE])
        if self.refusal:
            return [self.refusal] * len(self._batches)
        return [bound.refusal for bound in self._bound[LINEARIZE]]

    def __call__(self, operation: int, number: int, packed: int, *addresses: int) -> None:
        """Do in torch what a launch could not."""
        form, columns = self.form, self._columns
        state = self.unpack(array_at(packed, (self.size,), self.dtype))
        if operation in (COSTS, LINEARIZE):
            pairs = zip(addresses, self.totals[: 2 + (operation == LINEARIZE)], strict=False)
            results = [array_at(at, (form.graphs, total)) for at, total in pairs]
            if number != _ALL:
                return self._torch.evaluate_batch(number, state, [*map(torch.from_numpy, results)])
            found = self._torch.evaluate(state, operation == LINEARIZE)
            for target, values in zip(results, found, strict=True):
                target[:] = values
            return None
        space = list(state)[number]
        scalars = array_at(addresses[0], (form.graphs, int(columns.starts[-1])))
        if operation == MEASURE:
            magnitudes = space.magnitudes(state[space]).cpu().numpy()
            scalars[:, columns.scalars(space)] = magnitudes.swapaxes(0, 1)
        else:
            first, end, _ = columns.places[space]
            values = columns.move({space: state[space]}, scalars, form)[space].cpu().numpy()
            target = array_at(addresses[1], (self.size,), self.dtype)
            target[form.graphs * first : form.graphs * end] = values.ravel()
        return None

    def _perform(self, operation: int, state: State, *arrays: np.ndarray) -> None:
        packed = self.pack(state)
        addresses = [*map(address, (packed, *arrays)), 0, 0][:4]
        listening(native.perform, self.words([operation]), operation, *addresses)

    def _bind(self, operation: int) -> None:
        if operation in (MOVE, MEASURE):
            spaces = enumerate(self._columns.places)
            self._bound[operation] = [self._of_space(operation, *one) for one in spaces]
        elif operation not in self._bound:
            pairs: list[tuple[_Bound, ...]] = [(_Bound(launch_words(_ALL)),) * 2]
            if not self.refusal:
                pairs = [self._of_batch(*one) for one in enumerate(self._batches)]
            self._bound[COSTS], self._bound[LINEARIZE] = ([x[k] for x in pairs] for k in (0, 1))

    def _of_batch(self, number: int, batch: FactorBatch) -> tuple[_Bound, ...]:
        """Both launches or neither, so that the costs of one solve all come from one evaluator."""
        starts = self._structure.batch_starts
        places = [self._columns.places[space] for space in batch.spaces]
        where = number, self.form, places, starts[number], starts[number + 1], starts[-1]
        if batch.memo.get("launches", (None,))[0] == where:
            return batch.memo["launches"][1]
        try:
            if not len(batch):
                raise NotCompilable("it is empty")
            compiled = CompiledBatch(batch, self.form.graphs, self.form.dtype)
            bound = _batch_launches(compiled, *where)
        except NotCompilable as refusal:
            return (_Bound(launch_words(number), refusal=str(refusal)),) * 2
        if compiled.is_sealed:
            batch.memo["launches"] = where, bound
        return bound

    def _of_space(self, operation: int, number: int, space: Space) -> _Bound:
        def bind() -> _Bound:
            try:
                return _space_launch(operation, number, space, self.form, self._structure)
            except NotCompilable:
                return _Bound(launch_words(number))

        if self.refusal:
            return _Bound(launch_words(number))
        if space.is_opaque:
            return bind()
        return self._structure.derived(("launch", operation, number), self.form, bind)


def _batch_launches(
    compiled: CompiledBatch,
    number: int,
    form: Format,
    places: list[tuple[int, int, int]],
    *bounds: tuple[int, int, int],
) -> tuple[_Bound, ...]:
    """`bounds` are where its share of each result starts and ends, and one graph's totals."""
    batch, found = compiled.batch, []
    points = [form.dtype.itemsize * form.graphs * first for first, _, _ in places]
    for results, make in ((2, terms.costs), (3, terms.linearization)):
        shares = list(zip(*bounds, strict=True))[:results]
        strides = [Strides(total, (end - first) // len(batch)) for first, end, total in shares]
        launch = compiled.launch(compiled.kernel(make), [count for *_, count in places], *strides)
        addresses = [*points, *compiled.addresses, *[8 * first for first, _, _ in shares]]
        bases = dict.fromkeys(range(len(points)), 0)
        bases |= {len(addresses) - results + k: 1 + k for k in range(results)}
        found.append(
            _Bound(launch_words(number, launch, addresses, bases), (launch, compiled.kept))
        )
    return tuple(found)


@dataclass(frozen=True)
class _OfPoints:
    """A space's retraction, or its magnitudes."""

    space: Space

    def __call__(self, x: Tensor, *step: Tensor) -> list[Tensor]:
        return [moved(self.space, x, *step) if step else self.space.magnitudes(x)]


def _points_kernel(program: Program, dtype: torch.dtype, moves: bool) -> Kernel:
    scalars = Array(torch.float64, packed=True, indexed=True)
    tables = [Array(own, packed=True) for own in program.tables]
    arrays = [scalars, *tables, Array(dtype)] if moves else [*tables, scalars]
    return Kernel([Array(dtype), *arrays], [list(program.outputs[0].flat)], {})


def _space_launch(
    operation: int, number: int, space: Space, form: Format, structure: Structure
) -> _Bound:
    """For all the variables of a space, with a vector over all scalar columns."""
    moves, columns = operation == MOVE, structure.columns

    def examples() -> list[Tensor]:
        x = space.identity().to("cpu", form.dtype)[:, None, None]
        return [x, space.zero_step(x)][: 1 + moves]

    program, tables = program_of(_OfPoints(space), (form.dtype, moves), examples)
    tables = [table.contiguous() for table in tables]
    starts, (first, _, count) = columns.starts[columns.of_space[space]], columns.places[space]
    # Each array's strides, its address, and the argument from which that is counted.
    points = Strides(count, 1, form.graphs * count), form.dtype.itemsize * form.graphs * first
    scalars = Strides(int(columns.starts[-1]), 1, 1, address(starts)), 0, 1
    shared = [(SHARED, table.data_ptr(), None) for table in tables]
    arrays = [(*points, 0), *([scalars, *shared, (*points, 2)] if moves else [*shared, scalars])]
    kernel = program.derived(_points_kernel, form.dtype, moves)
    launch = Launch(kernel, form.graphs, count, [strides for strides, _, _ in arrays])
    bases = {at: base for at, (_, _, base) in enumerate(arrays) if base is not None}
    words = launch_words(number, launch, [at for _, at, _ in arrays], bases)
    return _Bound(words, (launch, tables, starts))
