"""What a constrained descent works on, beyond what an unconstrained one does.

A constraint's row has `lower <= c <= upper`, and is an equality if the two are the same. Its
multiplier y is that of the Lagrangian `cost + y c`, and so is positive at an upper bound.
"""

import math

from ...sparse.compiled import Flags, Floats, Integers, helper, inlined
from ...sparse.structs import Struct
from ..unconstrained import work as unconstrained

# What a part's Hessian has beyond J'J: nothing, each factor's positive curvature, or all of it.
GAUSS_NEWTON, CONVEX, EXACT = range(3)
# What a part's quadratic program does next.
IDLE, MINIMIZING, CLOSING = range(3)
# What `Services` are asked for.
SECOND_ORDER, WEAK_POINTS, TRY_QR, FACTORIZE_BY_QR = range(4)
# A constraint is met within this many times its rounding, which the step's own error adds to.
_SLACK = 8


class Part(unconstrained.Part):
    """
    Attributes:
        hard_count: so many of its `rows`, which come first, are constraints.
        has_inequalities: some of those have room between their bounds.
        feasible: all of them are met. `mendable`: one is not, and has a slope.
        infeasibility: half the sum of their squared violations, each times its penalty.
        is_restoring: it has set the cost aside, and minimises that, which was `entered_at` then.
        leftover: what the step would leave of it if the constraints were linear.
        resting_damping: the damping with which it goes on afterwards.
        in_conflict: it has stopped at a minimum of the infeasibility that is not zero.
        load: the sum of the squared multipliers, each over its penalty.
        failures, stalls: how many steps in a row were cut very short, and gained next to nothing.
        vanishing: how many in a row expected to remove nearly all the cost.
        solved: the step is the program's solution, and not only as far as that got.
        stride: half the step's squared length, by the cost's curvature.
        may_land: the step is negligible but for the violation that it mends. `has_landed`: the
            last trial met the constraints.

    The rest is the state of `program.py`:
        takes_whole_steps: so far with no line search. `fewest` is the least count of rows on the
            wrong side, and `patience` how many more steps may fail to lower it.
        softness: the share of their penalty that inequalities have now.
        searches, refinements, closings: how many line searches it has had at that softness, how
            many repeats for lost digits, and how many rounds of conjugate residuals.
        goal: the weighted squared gaps at which those end. `last_reach` is the last round's r'Ar.
    """

    hard_count: int
    has_inequalities: bool
    feasible: bool
    mendable: bool
    infeasibility: float
    is_restoring: bool
    entered_at: float
    leftover: float
    resting_damping: float
    in_conflict: bool
    load: float
    failures: int
    stalls: int
    vanishing: int
    model: int
    solved: bool
    stride: float
    may_land: bool
    has_landed: bool

    phase: int
    takes_whole_steps: bool
    fewest: int
    patience: int
    softness: float
    searches: int
    refinements: int
    closings: int
    goal: float
    last_reach: float


class Work(unconstrained.Work):
    """Of these arrays the first group has an entry for each row, and the second for each column.

    Attributes:
        services: the `id` of the `Services`.
        tolerance: by how much a constraint may be off.
        hard: for one graph, the rows that are constraints.
        penalties: the weight of a constraint's squared row in the matrix. 0 if it has no slope.
        sides: 1 or -1 for a row that is held at its upper or lower bound, and else 0.
        weights: of each row in the matrix as it was last factorised, and `weighted_jacobian` is J
            times those.
        prices: of a unit of violation, in the merit.
        shift, shift_image: the matrix's response to the `forces` on the rows, and J times it.
        is_curved: some residual is not linear.
        second, selection: the second-order term S, as `second_order.Layout` has it, in the rows
            `second_rows`. They are in use if `has_second`, and `second_force` is S times the step.
        weak: the damping of a scene's weak points, if it `has_points`.
        boxes: the block rows that may bound single scalars, `box_count` of them.
        places: for each column, where the state has that scalar, or -1 if it is no vector's.
        floors, ceilings: for each column, the bounds on that scalar.
        start_costs, violations, met, verdicts: for each graph.
        outcome_state, outcome_costs, ...: where the end is written. The first has the start.
    """

    services: int
    tolerance: float
    proposals: int
    is_stale: bool
    by_qr: bool
    may_try_qr: bool
    has_points: bool

    hard: Flags
    lower: Floats
    upper: Floats
    penalties: Floats
    sides: Floats
    multipliers: Floats
    weights: Floats
    prices: Floats
    forces: Floats
    shift_image: Floats
    direction: Floats
    direction_image: Floats

    shift: Floats
    direction_shift: Floats
    second_force: Floats
    weak: Floats
    floors: Floats
    ceilings: Floats
    places: Integers

    weighted_jacobian: Floats
    is_curved: bool
    has_second: bool
    is_second_stale: bool
    second_rows: int
    second_multiplier: int
    second: Floats
    selection: Floats
    second_image: Floats

    boxes: Integers
    box_count: int
    is_single: bool
    was_projected: bool

    met: Flags
    verdicts: Integers
    weakest: float
    outcome_state: Integers
    outcome_costs: Floats
    outcome_residuals: Floats
    outcome_multipliers: Floats
    outcome_sides: Floats
    outcome_jacobian: Floats
    start_costs: Floats
    violations: Floats


PART, WORK = Struct(Part), Struct(Work)
part_at, work_at = PART.at, WORK.at


@inlined
def violation(work: Work, row: int, value: float) -> float:
    """Positive above the row's upper bound and negative below its lower one. A NaN stays one."""
    if value > work.upper[row]:
        return value - work.upper[row]
    return 0.0 if value >= work.lower[row] else value - work.lower[row]


@inlined
def allowance(work: Work, row: int) -> float:
    """The violation that counts as none."""
    return max(work.tolerance, _SLACK * work.residual_rounding[row])


@inlined
def past_bound(work: Work, row: int) -> float:
    """The residual of a row that is held, counted from its bound."""
    return work.residuals[row] - (work.upper[row] if work.sides[row] > 0 else work.lower[row])


@helper
def survey(work: Work, part: Part) -> None:
    """How far the point is from meeting the constraints."""
    total, part.feasible, part.mendable = 0.0, True, False
    for k in range(part.hard_count):
        row = part.rows[k]
        off = violation(work, row, work.residuals[row])
        total += work.penalties[row] * off * off
        if not abs(off) <= allowance(work, row):
            part.feasible = False
            part.mendable |= work.penalties[row] > 0
    part.infeasibility = 0.5 * total


@helper
def switch_goal(work: Work, part: Part) -> None:
    """Begin or end a restoration. What was learned of the other goal's multipliers is of no use."""
    part.is_restoring, part.entered_at = not part.is_restoring, part.infeasibility
    if part.is_restoring:
        part.resting_damping, part.damping = part.damping, 0.0
    else:
        part.damping = part.resting_damping
    part.asked, part.forced, part.probing = part.damping, 0.0, False
    part.failures = part.stalls = part.slow_steps = 0
    part.last_predicted = part.leftover = math.inf
    part.model, work.is_second_stale = GAUSS_NEWTON, True
    for k in range(part.hard_count):
        work.multipliers[part.rows[k]] = work.prices[part.rows[k]] = 0.0
