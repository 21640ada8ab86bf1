"""Binds a problem's batches and manifolds to compiled code, as the launches that `native` runs."""

import array
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compiler.emit import ADDRESS, HEADER, WORDS_PER_ARRAY, Array
from ..compiler.expressions import NotCompilable
from ..compiler.kernel import SHARED, Kernel, Launch, Strides, address
from ..compiler.programs import Program, program_of
from ..manifolds.protocol import Space
from ..model.feed import Format
from . import terms
from .batch import FactorBatch
from .compiled_batch import CompiledBatch
from .native import MEASURE, MOVE, launch_words
from .structure import Structure, moved


class Bound(NamedTuple):
    """The words of two launches, what they point into, and why they have no kernel if that is so.

    A batch's are for its costs and its linearisation. It has both kernels or neither, so that the
    costs of one solve all come from one evaluator. A space's are to move it and to measure it.
    """

    first: "array.array[int]"
    second: "array.array[int]"
    kept: Any = None
    refusal: str | None = None


def in_python(number: int, refusal: str | None = None) -> Bound:
    return Bound(launch_words(number), launch_words(number), refusal=refusal)


class _Template(NamedTuple):
    """A batch's launches, and for each of its inputs the words that take its address."""

    bound: Bound
    places: list[tuple[int, int]]


def of_batch(number: int, batch: FactorBatch, form: Format, structure: Structure) -> Bound:
    """Batches that differ only in the values of their data share all but its addresses."""
    last: dict[int, tuple[FactorBatch, Bound]] = structure.derived(("launches",), form, dict)
    if (before := last.get(number)) and before[0] is batch:
        return before[1]
    given = (*batch.data, batch.whitener, batch.weights, batch.muted)
    inputs = [x.contiguous() for x in given if x is not None]
    layout = [None if x is None else (x.shape, x.dtype) for x in given]
    key = batch.outside, batch.hard, form, layout
    known: list[_Template] = structure.shared(("batch", number), key, list)
    if not known:
        try:
            if not len(batch):
                raise NotCompilable("it is empty")
            compiled = CompiledBatch(batch, form.graphs, form.dtype)
            bound, template = _batch_launches(compiled, inputs, number, form, structure)
        except NotCompilable as refusal:
            return in_python(number, str(refusal))
        if template and batch.is_as_read():
            known.append(template)
        return bound
    (first, second, kept, _), places = known[0]
    first, second = first[:], second[:]
    for (in_first, in_second), x in zip(places, inputs, strict=True):
        first[in_first] = second[in_second] = x.data_ptr()
    bound = Bound(first, second, (kept, inputs))
    # A batch that needs a gradient is never given twice, and holds on to its autograd graph.
    if not any(x.requires_grad for x in (*inputs, *batch.bounds)):
        last[number] = batch, bound
    return bound


def of_space(number: int, space: Space, form: Format, structure: Structure) -> Bound:
    def launch(operation: int) -> tuple["array.array[int]", Any]:
        try:
            return _space_launch(operation, number, space, form, structure)
        except NotCompilable:
            return launch_words(number), None

    def bind() -> Bound:
        (first, one), (second, other) = launch(MOVE), launch(MEASURE)
        return Bound(first, second, (one, other))

    return bind() if space.is_opaque else structure.shared(("space", number), form, bind)


def _batch_launches(
    compiled: CompiledBatch, inputs: list[Tensor], number: int, form: Format, structure: Structure
) -> tuple[Bound, _Template | None]:
    """There is no template if the kernels read a copy of one of the `inputs`."""
    batch, starts, arrays = compiled.batch, structure.batch_starts, compiled.arrays
    places = [structure.columns.places[space] for space in batch.spaces]
    points = [form.dtype.itemsize * form.graphs * first for first, _, _ in places]
    words, launches, blocks = [], [], []
    for results, make in ((2, terms.costs), (3, terms.linearization)):
        # Where its share of each result starts and ends, and one graph's total.
        shares = list(zip(starts[number], starts[number + 1], starts[-1], strict=True))[:results]
        strides = [Strides(total, (end - first) // len(batch)) for first, end, total in shares]
        launch = compiled.launch(compiled.kernel(make), [count for *_, count in places], *strides)
        addresses = [*points, *compiled.addresses, *[8 * first for first, _, _ in shares]]
        bases = dict.fromkeys(range(len(points)), 0)
        bases |= {len(addresses) - results + k: 1 + k for k in range(results)}
        words.append(launch_words(number, launch, addresses, bases))
        launches.append(launch)
        blocks.append(len(words[-1]) - len(launch.block(addresses)))

    # The points and the steps come before the arrays.
    others = {id(x): (2 * len(points) + k, x) for k, x in enumerate(arrays)}
    found = [others.pop(id(x), None) for x in inputs]
    kept = launches, compiled.slots, list(others.values())
    bound = Bound(words[0], words[1], (kept, arrays))
    offsets = [HEADER + WORDS_PER_ARRAY * one[0] + ADDRESS for one in found if one]
    if len(offsets) < len(inputs):
        return bound, None
    return bound, _Template(
        bound._replace(kept=kept), [(blocks[0] + at, blocks[1] + at) for at in offsets]
    )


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
) -> tuple["array.array[int]", Any]:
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
    return words, (launch, tables, starts)
