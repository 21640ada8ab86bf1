"""A problem as compiled code evaluates it and moves its variables.

An *evaluator* is the address of `Evaluator.words()`. Each operation is a list of launches there. Where
a launch has no kernel, or its kernel's requirements fail, the evaluator is called in Python instead.

A *state* is the address of an array from `Evaluator.pack`. All else is contiguous float64, with an
axis for the graphs first. Each operation returns False once the listener holds an exception.
"""

import array
from collections.abc import Mapping, Sequence

import numpy as np

from ..compiler.emit import ADDRESS, HEADER, UNMET, WORDS_PER_ARRAY
from ..compiler.kernel import Launch
from ..sparse.calls import address_of, call_python, pointer_at, run
from ..sparse.compiled import Floats, Integers, helper, inlined, kernel, pointer, stack

# The operations. The first words of an evaluator say where the launches of each start.
COSTS, LINEARIZE, MOVE, MEASURE, OPERATIONS = range(5)
# After those come the `id` of the evaluator, and the address of the thread pool.
_PYTHON, _POOL = OPERATIONS, OPERATIONS + 1
# A launch starts with these words. Then come its relocations, and then the kernel's block.
_LENGTH, _NUMBER, _FUNCTION, _ITEMS, _GRAIN, _RELOCATIONS, _HEAD = range(7)


def launch_words(
    number: int,
    launch: Launch | None = None,
    addresses: Sequence[int] = (),
    bases: Mapping[int, int] | None = None,
) -> "array.array[int]":
    """One launch of an operation.

    Args:
        number: what Python is told, if it has to take over.
        addresses: of each of the kernel's arrays.
        bases: for each array that lies in an argument of the operation, which argument that is. Its
            address is then counted from there.
    """
    if launch is None or bases is None:
        return array.array("q", [_HEAD, number, 0, 0, 0, 0])
    words = array.array("q", [0, number, launch.function, launch.items, launch.grain, len(bases)])
    for at, base in bases.items():
        words.extend((HEADER + WORDS_PER_ARRAY * at + ADDRESS, base, addresses[at]))
    words += launch.block(addresses)
    words[_LENGTH] = len(words)
    return words


def evaluator_words(
    python: object, pool: int, launches: Mapping[int, Sequence["array.array[int]"]]
) -> "array.array[int]":
    """`python(operation, number, *arguments)` does what a launch cannot."""
    words = array.array("q", [*[0] * OPERATIONS, id(python), pool])
    for operation, own in launches.items():
        words[operation] = len(words)
        for launch in own:
            words += launch
        words.append(0)
    return words


@inlined
def evaluate(
    evaluator: int, state: int, costs: Floats, residuals: Floats, listener: Integers
) -> bool:
    """Each factor's cost, and the whitened residuals."""
    return _perform(evaluator, COSTS, state, address_of(costs), address_of(residuals), 0, listener)


@inlined
def linearize(
    evaluator: int,
    state: int,
    costs: Floats,
    residuals: Floats,
    jacobian: Floats,
    listener: Integers,
) -> bool:
    """The costs, with the residuals and blocks scaled by any loss and weights."""
    first, second, third = address_of(costs), address_of(residuals), address_of(jacobian)
    return _perform(evaluator, LINEARIZE, state, first, second, third, listener)


@inlined
def move(evaluator: int, state: int, step: Floats, target: int, listener: Integers) -> bool:
    """The state after a step over all scalar columns goes to `target`, which is another."""
    return _perform(evaluator, MOVE, state, address_of(step), target, 0, listener)


@inlined
def measure(evaluator: int, state: int, magnitudes: Floats, listener: Integers) -> bool:
    """`Space.magnitudes`, for each scalar column."""
    return _perform(evaluator, MEASURE, state, address_of(magnitudes), 0, 0, listener)


@kernel
def perform(
    evaluator: int, operation: int, state: int, a: int, b: int, c: int, listener: np.ndarray
) -> None:
    """Any operation, from Python."""
    _perform(evaluator, operation, state, a, b, c, pointer(listener, 0))


@helper
def _perform(
    evaluator: int, operation: int, state: int, a: int, b: int, c: int, listener: Integers
) -> bool:
    words, bases = pointer_at(evaluator, np.int64), stack(4)
    bases[0], bases[1], bases[2], bases[3] = state, a, b, c
    launch = pointer(words, words[operation])
    while launch[_LENGTH]:
        is_done = launch[_FUNCTION] != 0
        if is_done:
            block = pointer(launch, _HEAD + 3 * launch[_RELOCATIONS])
            for k in range(launch[_RELOCATIONS]):
                relocation = pointer(launch, _HEAD + 3 * k)
                block[relocation[0]] = bases[relocation[1]] + relocation[2]
            block[UNMET] = 0
            run(words[_POOL], launch[_FUNCTION], launch[_ITEMS], launch[_GRAIN], address_of(block))
            is_done = not block[UNMET]
        arguments = operation, launch[_NUMBER], state, a, b, c
        if not (is_done or call_python(listener, words[_PYTHON], arguments)):
            return False
        launch = pointer(launch, launch[_LENGTH])
    return True
