"""Evaluates a problem and moves its variables, for Python and for compiled code.

Each batch and each manifold is a launch of compiled code if it can be, and is left to torch if not.
"""

import array
from collections.abc import Sequence

import numpy as np
import torch

from ...backends.cpu import system
from ..compiler.kernel import address
from ..model.feed import Format
from ..model.table import State
from ..sparse.calls import array_at
from ..sparse.signals import listening
from . import launches, native
from .batch import FactorBatch
from .native import COSTS, LINEARIZE, MEASURE, MOVE
from .structure import Structure
from .torch_evaluator import TorchEvaluator

_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
# As the number of a batch or a space.
_ALL = -1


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
        self.size, self.dtype = form.graphs * self._columns.stored, _DTYPES[form.dtype]
        self._of_batches: list[launches.Bound] = []
        self._words = array.array("q")

    def words(self) -> int:
        """The address by which `native` knows it."""
        if not self._words:
            form, structure, spaces = self.form, self._structure, self._columns.places
            if self.refusal:
                batches = [launches.in_python(_ALL)]
                own = [launches.in_python(number) for number in range(len(spaces))]
            else:
                batches = [launches.of_batch(*x, form, structure) for x in enumerate(self._batches)]
                own = [launches.of_space(*x, form, structure) for x in enumerate(spaces)]
            # The words point into what these keep alive.
            self._of_batches, self._of_spaces = batches, own
            operations = {
                COSTS: [x.first for x in batches],
                LINEARIZE: [x.second for x in batches],
                MOVE: [x.first for x in own],
                MEASURE: [x.second for x in own],
            }
            self._words = native.evaluator_words(self, system.pool_address(), operations)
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
            state[space] = torch.from_numpy(own)
        if self.refusal:
            return {space: values.to(self.form.device) for space, values in state.items()}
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
        self.words()
        if self.refusal:
            return [self.refusal] * len(self._batches)
        return [bound.refusal for bound in self._of_batches]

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

    @property
    def _torch(self) -> TorchEvaluator:
        return TorchEvaluator(self.form, self._batches, self._structure)

    def _perform(self, operation: int, state: State, *arrays: np.ndarray) -> None:
        packed = self.pack(state)
        addresses = [*map(address, (packed, *arrays)), 0, 0][:4]
        listening(native.perform, self.words(), operation, *addresses)
