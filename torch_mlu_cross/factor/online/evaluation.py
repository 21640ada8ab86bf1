"""Factors and retractions, one at a time, by the kernels that `routines` has bound."""

import numpy as np

from ..compiler.emit import HEADER, UNMET, WORDS_PER_ARRAY
from ..sparse import calls
from ..sparse.calls import address_of
from ..sparse.compiled import Floats, helper, inlined, pointer
from .memory import reserve
from .records import copy, floats
from .state import Engine, Factor, Routine, Variable, link_of


class PythonRaisedError(Exception):
    """Leaves compiled code, whose listener has the real exception."""


@inlined
def bind(routine: Routine, array: int, place: Floats) -> None:
    routine.block[HEADER + WORDS_PER_ARRAY * array] = address_of(place)


@helper
def run(engine: Engine, routine: Routine) -> None:
    if routine.function:
        routine.block[UNMET] = 0
        calls.run(0, routine.function, 1, 1, address_of(routine.block))
        if not routine.block[UNMET]:
            return
    if not calls.call_python(engine.listener, routine.callback, (routine.address,)):
        raise PythonRaisedError


@helper
def retract(engine: Engine, variable: Variable, x: Floats, step: Floats, target: Floats) -> None:
    routine = variable.type.retraction
    bind(routine, 0, x)
    bind(routine, 1, step)
    bind(routine, routine.first_output, target)
    run(engine, routine)


@inlined
def bind_factor(routine: Routine, factor: Factor, at_estimate: bool) -> None:
    for k in range(factor.arguments):
        variable = link_of(factor, k).variable
        bind(routine, k, variable.estimate if at_estimate else variable.point)
    for k in range(factor.kind.inputs):
        bind(routine, 2 * factor.arguments + k, pointer(factor.data, factor.kind.offsets[k]))


@helper
def evaluate(engine: Engine, factor: Factor, at_estimate: bool, target: Floats) -> float:
    """Write the whitened residual and blocks, without any loss, and return the squared residual."""
    rows = factor.rows
    if factor.kind:
        routine, cost = factor.kind.linearization, floats(reserve(engine.e, 1))
        bind_factor(routine, factor, at_estimate)
        bind(routine, routine.first_output, cost)
        bind(routine, routine.first_output + 1, target)
        bind(routine, routine.first_output + 2, pointer(target, rows))
        run(engine, routine)
        return 2 * cost[0]

    origin, stored = factor.data, factor.data
    for k in range(factor.arguments):
        stored = pointer(stored, link_of(factor, k).variable.type.size)
    copy(target, stored, rows)
    for k in range(factor.arguments):
        link = link_of(factor, k)
        variable, first = link.variable, rows * (1 + link.column)
        width, routine = variable.width, variable.type.prior.linearization
        # The step from the origin, and its Jacobian, are those of a plain prior with unit sigmas.
        room = floats(reserve(engine.e, 1 + width * (width + 2)))
        step, slope = pointer(room, 1 + width), pointer(room, 1 + 2 * width)
        for j in range(width):
            room[1 + j] = 1.0
        bind(routine, 0, variable.estimate if at_estimate else variable.point)
        bind(routine, 2, origin)
        bind(routine, 3, pointer(room, 1))
        bind(routine, routine.first_output, room)
        bind(routine, routine.first_output + 1, step)
        bind(routine, routine.first_output + 2, slope)
        run(engine, routine)
        origin = pointer(origin, variable.type.size)
        for i in range(rows):
            row = pointer(stored, first + i * width)
            target[i] += dot(row, step, width, 1)
            for j in range(width):
                target[first + i * width + j] = dot(row, pointer(slope, j), width, width)
    return dot(target, target, rows, 1)


@inlined
def dot(a: Floats, b: Floats, count: int, stride: int) -> float:
    """For a few entries, of which `b`'s are `stride` apart."""
    total, k = 0.0, 0
    while k < count:
        total += a[k] * b[k * stride]
        k += 1
    return total


@inlined
def through_loss(engine: Engine, factor: Factor, square: float) -> tuple[float, float]:
    """The cost, and the root of the weight."""
    if not factor.kind or not factor.kind.loss:
        return 0.5 * square, 1.0
    routine, room = factor.kind.loss, floats(reserve(engine.e, 3))
    room[0] = square
    bind(routine, 0, room)
    bind(routine, routine.first_output, pointer(room, 1))
    run(engine, routine)
    return 0.5 * room[1], np.sqrt(room[2])
