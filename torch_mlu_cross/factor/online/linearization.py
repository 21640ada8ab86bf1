"""Keeps the factors' linear terms close enough to the factors.

After a step, each factor of a variable that moved is evaluated, and compared with its linear terms.
With residuals r and Jacobians J at the estimate, and r0 and J0 from the linear terms, its *error* is

    |r - r0|^2 + sum over the columns j of ((J - J0)' r)_j^2 / (J'J)_jj,

which is about twice the cost that those terms lose. It has no unit, and a linear factor has none.
Variables are linearised again when the errors together, or any one of them, exceed the tolerance.

A variable that a marginal prior depends on keeps its point. Its factors take their Jacobians there
and their residuals at the estimate, so that all agree on what cannot be observed (first-estimate
Jacobians). It gives up its point only when a Jacobian has become grossly wrong.
"""

import numpy as np

from ..sparse.calls import address_of
from ..sparse.compiled import Floats, helper, inlined, kernel, pointer
from .edits import account, refresh, relinearize
from .evaluation import dot, evaluate, retract, through_loss
from .memory import push, remember, reserve
from .records import at, copy, floats, many
from .state import FACTOR_STATE, Engine, Factor, Variable, allowance, link_of, new_stamp

# One factor may have the allowance of this many rows, however many others are exact.
_LOCAL = 300
# What is linearised again has at least this share of the error that set it off.
_SHARE = 0.05
# A first-estimate Jacobian that is off by this share, squared, is given up.
_GROSS = 0.3**2
# Running sums that have fallen to this share of their peak have lost too many digits.
_CANCELLED = 1e-9
# Added to a factor's error, in allowances, to have it linearised again whatever else happens.
_FORCED = 10.0 * _LOCAL
# Verdicts on a step: the errors are small; some of the checked factors' are not; their sum is not;
# the cost has risen; or the `culprit` is not finite.
SETTLED, STALE, ADRIFT, WORSE, NOT_FINITE = range(5)


class NotFiniteError(Exception):
    """The engine's `culprit` has a residual or a Jacobian that is not."""


@inlined
def _add_image(factor: Factor, scale: float, target: Floats) -> None:
    """Add `scale` times J delta."""
    for k in range(factor.arguments):
        link = link_of(factor, k)
        block, width = pointer(factor.linear, factor.rows * (1 + link.column)), link.variable.width
        for i in range(factor.rows):
            target[i] += scale * dot(pointer(block, i * width), link.variable.delta, width, 1)


@kernel
def linearize(address: int) -> None:
    """The pending factors that are active."""
    engine = at(Engine, address)
    for number in range(engine.pending.count):
        factor = at(Factor, engine.pending.items[number])
        if not factor.active:
            continue
        count, linear = factor.rows * (1 + factor.columns), factor.linear
        if factor.saved != engine.memory.transaction:
            remember(engine.memory, address_of(linear), count)
            factor.saved = engine.memory.transaction
        square, apart = evaluate(engine, factor, np.bool_(True), linear), 0.0
        for k in range(factor.arguments):
            variable = link_of(factor, k).variable
            apart += dot(variable.delta, variable.delta, variable.width, 1)
        if apart:
            other = floats(reserve(engine.d, count))
            evaluate(engine, factor, np.bool_(False), other)
            copy(pointer(linear, factor.rows), pointer(other, factor.rows), count - factor.rows)
            _add_image(factor, -1.0, linear)
        cost, factor.weight = through_loss(engine, factor, square)
        total = cost
        for k in range(count):
            linear[k] *= factor.weight
            total += abs(linear[k])
        if not total < 1e150:
            engine.culprit = factor
            raise NotFiniteError
        account(engine, factor, cost, square * factor.weight**2, 0.0)


@kernel
def check(address: int, halve: bool, cost_before: float) -> int:
    """Find the errors after a step, which is first halved if asked, and give a verdict on it."""
    engine = at(Engine, address)
    stamp, moved = new_stamp(engine), many(Variable, engine.moved.items)
    engine.checked.count, engine.worst = 0, 0.0
    for number in range(engine.moved.count):
        variable = moved[number]
        if halve:
            for j in range(variable.width):
                variable.delta[j] = 0.5 * (variable.delta[j] + variable.scratch[j])
        retract(engine, variable, variable.point, variable.delta, variable.estimate)
        link = variable.first
        while link:
            if link.factor.active and link.factor.mark != stamp:
                link.factor.mark = stamp
                push(engine.checked, link.factor.address)
            link = link.next

    for number in range(engine.checked.count):
        factor = at(Factor, engine.checked.items[number])
        rows, count = factor.rows, factor.rows * (1 + factor.columns)
        found = floats(reserve(engine.d, count + rows))
        square = evaluate(engine, factor, np.bool_(True), found)
        cost, weight = through_loss(engine, factor, square)
        predicted = pointer(found, count)
        copy(predicted, factor.linear, rows)
        _add_image(factor, 1.0, predicted)
        error, keeps_point = 0.0, False
        for i in range(rows):
            error += (weight * found[i] - predicted[i]) ** 2
        for k in range(factor.arguments):
            keeps_point |= link_of(factor, k).variable.priors > 0
        if keeps_point:
            error += _is_gross(factor, found) * _FORCED * allowance(engine)
        else:
            for k in range(factor.arguments):
                link = link_of(factor, k)
                variable, first = link.variable, rows * (1 + link.column)
                for j in range(variable.width if variable.clique else 0):
                    new = dot(found, pointer(found, first + j), rows, variable.width)
                    old = dot(found, pointer(factor.linear, first + j), rows, variable.width)
                    error += (weight * (weight * new - old)) ** 2 / (variable.stiffness[j] + 1e-150)
        if not error + cost < 1e150:
            engine.culprit = factor
            return NOT_FINITE
        engine.curvature = max(engine.curvature, error)
        # After a shortened step the tree has another solution than the variables have.
        error += halve * _FORCED * allowance(engine)
        remember(engine.memory, factor.address, FACTOR_STATE)
        account(engine, factor, cost, square * weight**2, error)
        engine.worst = max(engine.worst, error)

    allowed = allowance(engine)
    is_adrift = engine.error > allowed * engine.rows
    # First-estimate Jacobians lead to a point near the least cost, so a small rise is no failure.
    has_risen = engine.cost - cost_before > allowed * (engine.rows + 1 / engine.tolerance)
    if has_risen and (is_adrift or engine.worst > allowed * _LOCAL):
        return WORSE
    if is_adrift or engine.unsettled or _CANCELLED * engine.peak > max(allowed, engine.error):
        return ADRIFT
    return STALE if engine.worst > allowed * _LOCAL else SETTLED


@helper
def _is_gross(factor: Factor, found: Floats) -> bool:
    """Whether the linear terms' Jacobian is far from the one that was `found` at the estimate."""
    change = size = 0.0
    for k in range(factor.rows, factor.rows * (1 + factor.columns)):
        change += (factor.weight * found[k] - factor.linear[k]) ** 2
        size += factor.linear[k] ** 2
    return change > _GROSS * size


@kernel
def review(address: int, every: np.ndarray) -> bool:
    """Linearise again the worst of the checked factors, or of `every` factor if those are given.

    Returns whether there were any.
    """
    engine = at(Engine, address)
    factors, count = many(Factor, engine.checked.items), engine.checked.count
    least = _SHARE * _LOCAL * allowance(engine)
    if len(every):
        factors, count = many(Factor, pointer(every, 0)), len(every)
        engine.cost = engine.square = engine.error = engine.peak = 0.0
        for number in range(count):
            engine.cost += factors[number].cost
            engine.square += factors[number].square
            engine.error += factors[number].error
        least = _SHARE * allowance(engine) * engine.rows / max(engine.factors, 1)
    engine.unsettled, engine.worst, stamp = 0, 0.0, new_stamp(engine)
    for number in range(count):
        factor = factors[number]
        if factor.error > least:
            refresh(engine, factor)
            is_gross = False
            for k in range(factor.arguments):
                variable = link_of(factor, k).variable
                if variable.priors and not is_gross:
                    found = floats(reserve(engine.d, factor.rows * (1 + factor.columns)))
                    evaluate(engine, factor, np.bool_(True), found)
                    is_gross = _is_gross(factor, found)
                if variable.clique and variable.mark != stamp and (is_gross or not variable.priors):
                    variable.mark = stamp
                    relinearize(engine, variable, np.bool_(True))
    return engine.pending.count > 0
