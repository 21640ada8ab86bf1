"""Keeps the factors' linear terms close enough to the factors.

After a step, each factor of a variable that moved is evaluated, and compared with its linear terms.
With residuals r and Jacobians J at the estimate, and r0 and J0 from the linear terms, its *error* is

    |r - r0|^2 + sum over the columns j of ((J - J0)' r)_j^2 / (J'J)_jj,

which is about twice the cost that those terms lose. It has no unit, and a linear factor has none.
Variables are linearised again when the errors together, or any one of them, exceed the tolerance.

A loop closure moves most variables, and to evaluate all their factors would take longer than the rest
of the update. A smooth factor's error grows at most as the fourth power of the deltas. So a check tells
how far a variable's delta can grow unwatched, and its factors are left alone within that radius.

A variable that a marginal prior depends on keeps its point. Its factors take their Jacobians there
and their residuals at the estimate, so that all agree on what cannot be observed (first-estimate
Jacobians). It gives up its point only when a Jacobian has become grossly wrong.
"""

import numpy as np

from ..sparse.calls import address_of
from ..sparse.compiled import Floats, helper, inlined, kernel, pointer
from ..sparse.emitter import LANES, Code, Value, emitted
from .edits import account, refresh, relinearize
from .evaluation import dot, evaluate, retract, through_loss
from .memory import push, remember, reserve
from .records import at, copy, floats, many
from .state import (
    FACTOR_STATE,
    Engine,
    Factor,
    Variable,
    allowance,
    link_of,
    new_stamp,
    will_change,
)

# One factor may have the allowance of this many rows, however many others are exact.
_LOCAL = 300
# A first-estimate Jacobian that is off by this share, squared, is given up.
_GROSS = 0.3**2
# Running sums that have fallen to this share of their peak have lost too many digits.
_CANCELLED = 1e-9
# Added to a factor's error, in allowances, to have it linearised again whatever else happens.
_FORCED = 10.0 * _LOCAL
# Verdicts on a step: the errors are small; some of the checked factors' are not; their sum is not;
# the cost has risen; or the `culprit` is not finite.
SETTLED, STALE, ADRIFT, WORSE, NOT_FINITE = range(5)
# What a check first does to the step. All but the first have every factor that it touches evaluated.
AS_IT_IS, REVERSED, HALVED = range(3)
# A squared radius is at least and at most this many times the squared delta that was checked,
# unless that delta was too large.
_LEAST_GROWTH, _MOST_GROWTH = 1.25**2, 8.0**2


class NotFiniteError(Exception):
    """The engine's `culprit` has a residual or a Jacobian that is not."""


@inlined
def _subtract_image(factor: Factor, target: Floats) -> None:
    """Subtract J delta."""
    for k in range(factor.arguments):
        link = link_of(factor, k)
        block, width = pointer(factor.linear, factor.rows * (1 + link.column)), link.variable.width
        for i in range(factor.rows):
            target[i] -= dot(pointer(block, i * width), link.variable.delta, width, 1)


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
        square, apart = evaluate(engine, factor, np.bool_(True), linear), False
        for k in range(factor.arguments):
            variable = link_of(factor, k).variable
            if dot(variable.delta, variable.delta, variable.width, 1):
                # Its neighbours may have other points than they had when the radii were found.
                will_change(engine, variable)
                variable.position_radius = variable.other_radius = 0.0
                apart = True
        if apart:
            other = floats(reserve(engine.d, count))
            evaluate(engine, factor, np.bool_(False), other)
            copy(pointer(linear, factor.rows), pointer(other, factor.rows), count - factor.rows)
            _subtract_image(factor, linear)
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
def check(address: int, change: int, cost_before: float) -> int:
    """Find the errors after a step, and give a verdict on it."""
    engine = at(Engine, address)
    stamp, moved = new_stamp(engine), many(Variable, engine.moved.items)
    engine.checked.count, engine.doubted.count, engine.worst = 0, 0, 0.0
    for number in range(engine.moved.count):
        variable = moved[number]
        delta, former = variable.delta, variable.scratch
        for j in range(0 if change == AS_IT_IS else variable.width):
            if change == HALVED:
                delta[j] = 0.5 * (delta[j] + former[j])
            else:
                delta[j], former[j] = former[j], delta[j]
        retract(engine, variable, variable.point, delta, variable.estimate)
        position, other = _squares(variable)
        is_within = position <= variable.position_radius and other <= variable.other_radius
        if is_within and change == AS_IT_IS and not variable.rough:
            continue
        push(engine.doubted, variable.address)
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
        error, keeps_point = 0.0, False
        for k in range(factor.arguments):
            link = link_of(factor, k)
            variable, first = link.variable, rows * (1 + link.column)
            keeps_point |= variable.priors > 0
            if variable.clique:
                old, new = pointer(factor.linear, first), pointer(found, first)
                step, stiffness, width = variable.delta, variable.stiffness, variable.width
                error += _compare(
                    (old, new, found, predicted, step, stiffness, rows, width, weight)
                )
        if keeps_point:
            error = _is_gross(factor, found) * _FORCED * allowance(engine)
        for i in range(rows):
            error += (weight * found[i] - predicted[i]) ** 2
        if not error + cost < 1e150:
            engine.culprit = factor
            return NOT_FINITE
        engine.curvature = max(engine.curvature, error)
        # After a shortened step the tree has another solution than the variables have.
        error += (change == HALVED) * _FORCED * allowance(engine)
        remember(engine.memory, factor.address, FACTOR_STATE)
        account(engine, factor, cost, square * weight**2, error)
        engine.worst = max(engine.worst, error)

    allowed = allowance(engine)
    for number in range(engine.doubted.count):
        _trust(at(Variable, engine.doubted.items[number]), allowed)
    is_adrift = engine.error > allowed * engine.rows
    # First-estimate Jacobians lead to a point near the least cost, so a small rise is no failure.
    has_risen = engine.cost - cost_before > allowed * (engine.rows + 1 / engine.tolerance)
    if has_risen and (is_adrift or engine.worst > allowed * _LOCAL):
        return WORSE
    if is_adrift or engine.unsettled or _CANCELLED * engine.peak > max(allowed, engine.error):
        return ADRIFT
    return STALE if engine.worst > allowed * _LOCAL else SETTLED


@inlined
def _squares(variable: Variable) -> tuple[float, float]:
    """Of its delta's position, and of the rest. They have different units."""
    dim, rest = variable.type.dim, pointer(variable.delta, variable.type.dim)
    return dot(variable.delta, variable.delta, dim, 1), dot(rest, rest, variable.width - dim, 1)


@inlined
def _trust(variable: Variable, allowed: float) -> None:
    """Set the radii within which its factors, which were just checked, keep to their allowances."""
    link, share, least = variable.first, 1 / _MOST_GROWTH**2, _LEAST_GROWTH
    while link:
        share = max(share, link.factor.error / (allowed * link.factor.rows))
        # Such a factor is linearised again. The radii outlive that, and have to be less than this
        # step, or the next one would go unchecked however large its error is.
        if link.factor.error > _LOCAL * allowed:
            least = 0.0
        link = link.next
    growth, (position, other) = max(1 / np.sqrt(share), least), _squares(variable)
    variable.position_radius, variable.other_radius = growth * position, growth * other


@emitted
def _compare(
    code: Code,
    old: Value,
    new: Value,
    residual: Value,
    predicted: Value,
    step: Value,
    stiffness: Value,
    rows: Value,
    width: Value,
    weight: Value,
) -> Value:
    """For one argument's blocks: add J0 step to `predicted`, and give its columns' part of the error."""
    (error,) = code.sums(1)
    with code.loop(0, width, LANES) as j:
        mask = code.mask(width - j)
        (slope,), own = code.sums(1), code.load(step + j, mask)
        with code.loop(0, rows) as i:
            before = code.load(old + i * width + j, mask)
            slope[0] += (code.load(new + i * width + j, mask) * weight - before) * residual[i]
            predicted[i] += code.total(before * own)
        error[0] += slope[0] * slope[0] / (code.load(stiffness + j, mask) + code.number(1e-150))
    return code.total(error[0]) * weight * weight


@helper
def _is_gross(factor: Factor, found: Floats) -> bool:
    """Whether the linear terms' Jacobian is far from the one that was `found` at the estimate."""
    change = size = 0.0
    for k in range(factor.rows, factor.rows * (1 + factor.columns)):
        change += (factor.weight * found[k] - factor.linear[k]) ** 2
        size += factor.linear[k] ** 2
    return change > _GROSS * size


@kernel
def review(address: int, is_local: bool, share: float) -> bool:
    """Linearise again the worst of the checked factors, or of all. Returns whether there were any.

    Those are the ones that have this `share` of the error that set it off.
    """
    engine = at(Engine, address)
    least = share * _LOCAL * allowance(engine)
    if not is_local:
        engine.cost = engine.square = engine.error = engine.peak = 0.0
        factor, engine.checked.count = engine.first, 0
        while factor:
            engine.cost += factor.cost
            engine.square += factor.square
            engine.error += factor.error
            push(engine.checked, factor.address)
            factor = factor.next
        least = share * allowance(engine) * engine.rows / max(engine.factors, 1)
    factors, count = many(Factor, engine.checked.items), engine.checked.count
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
