"""Expressions as a loop over the items of some arrays, and its launch on torch's threads."""

import array
import ctypes
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...backends.cpu import system
from . import emit, machine
from .emit import Array
from .expressions import Scalar, settled

# A thread is worth waking for about 50 microseconds of work.
_OPERATIONS_PER_THREAD = 200_000
# Where a NumPy array keeps the address of its data, as `PyArray_DATA` has it.
_DATA = object.__basicsize__
_word_at = ctypes.c_int64.from_address


class Strides(NamedTuple):
    """In elements. `index` is the address of int64s, through which the column is looked up."""

    row: int
    column: int
    entry: int = 1
    index: int = 0  # type: ignore[assignment]


# Of an array that every item reads whole.
SHARED = Strides(0, 0)


class Kernel:
    """For each item, reads the first `arrays` and writes `outputs` to the rest.

    Args:
        known: inputs that are not read, with their values.

    Attributes:
        zeros: the (array, entry) of outputs that are known to be zero whatever is read.
    """

    zeros: frozenset[tuple[int, int]] = frozenset()

    def __init__(
        self,
        arrays: Sequence[Array],
        outputs: Sequence[Sequence[Scalar]],
        known: Mapping[Scalar, Scalar],
    ) -> None:
        values = {
            (number, entry): scalar
            for number, output in enumerate(outputs, len(arrays) - len(outputs))
            for entry, scalar in enumerate(output)
        }
        table = next(iter(values.values())).table
        requirement = functools.reduce(operator.and_, table.requirements, table.of(1))
        requirement, *scalars = settled([requirement, *values.values()], known)
        self.zeros = frozenset(at for at, x in zip(values, scalars, strict=True) if x.value == 0)
        self.load(emit.emit(arrays, dict(zip(values, scalars, strict=True)), requirement))

    def load(self, source: emit.Source) -> None:
        self.code = machine.compiled(source.text, tuple(source.functions))
        self.constants = array.array("d", source.constants).tobytes()
        self.grain = max(1, _OPERATIONS_PER_THREAD // source.operations)


class Launch:
    """A kernel over (rows, columns) items, in arrays of these strides."""

    def __init__(self, kernel: Kernel, rows: int, columns: int, strides: Sequence[Strides]) -> None:
        # The machine code lives as long as this does.
        self._code, self.function, self.items = kernel.code, kernel.code.address, rows * columns
        self.grain = kernel.grain if self.items >= 2 * kernel.grain else self.items
        self._block = array.array("q", [columns, 0])
        for own in strides:
            self._block.extend((0, *own))
        self._addresses = slice(emit.HEADER, len(self._block), emit.WORDS_PER_ARRAY)
        self._block.frombytes(kernel.constants)

    def __call__(self, addresses: list[int]) -> bool:
        """Whether the requirements held. If not, what it wrote is not what torch would give.

        Each item is computed alone, so the bits do not depend on the number of threads.
        """
        block = self.block(addresses)
        run = system.parallel_for(self.items, self.grain, self.function)
        if self.items and run(ctypes.c_char_p(block.buffer_info()[0])):  # type: ignore[arg-type]
            raise RuntimeError("torch_parallel_for failed")
        return not block[emit.UNMET]

    def block(self, addresses: Sequence[int]) -> "array.array[int]":
        """The argument of the C `function`, for arrays at these addresses."""
        block = self._block[:]
        block[self._addresses] = array.array("q", addresses)
        return block


def address(values: np.ndarray) -> int:
    """Of an array's first entry. This is several times as quick as `values.ctypes.data`."""
    assert isinstance(values, np.ndarray)
    return _word_at(id(values) + _DATA).value


def components_first(tensor: Tensor) -> Strides:
    """Of a contiguous tensor that ends in the axes (rows, columns). One of size 1 is broadcast."""
    rows, columns = tensor.shape[-2:]
    return Strides(columns * (rows > 1), int(columns > 1), rows * columns)
