"""What a descent works on. All graphs take each step together, and each part is steered alone."""

from ...sparse import native
from ...sparse.compiled import Flags, Floats, Integers, helper, inlined
from ...sparse.native import Multiplier
from ...sparse.products import Rows
from ...sparse.structs import Struct
from ...sparse.threads import read

# Why a part has stopped, in rising order of how badly it went.
RUNNING, BELOW_TOLERANCE, SETTLED, FLAT, OUT_OF_STEPS, OUT_OF_TIME, STUCK, NOT_FINITE = range(8)


class Part:
    """A connected part of one graph.

    Attributes:
        columns, rows, factors: its places in the arrays that have all graphs end to end. There are
            `width`, `height` and `factor_count` of them.
        damping: the multiple of J'J's diagonal that is added to it.
        probing: its damped steps have dwindled, so the next is undamped to see if it is over.
        last_decrement, last_predicted: of the last step if that was undamped and taken, or infinite.
        ceiling: the cost at the start, above which rounding must not take it.
        reach: the largest number that it has stored.
        asked, forced: the damping of this step, and that below which elimination broke down.
        weakest: the least ratio of a pivot to its diagonal entry.
        predicted: by how much the step would lower the cost if the residuals were linear.
        decrement: the largest estimate of that, by which convergence is judged.
        plain: L-BFGS has not changed the step, and its factorisation is new. Only then does the
            step speak of damping.
        cost_rounding, rounding_matters: a bound on the cost's rounding, and whether that is felt
            beside the step.
        length: the share of the step that is tried, and in the end taken.
        gain, gain_error: by how much the cost fell, and how far off that may be.
        unconfirmed: a gain was within rounding, whether or not the part then moved.

    `step_control.py` has the fields of the search, and `secant.py` its own.
    """

    graph: int
    columns: Integers
    width: int
    rows: Integers
    height: int
    factors: Integers
    factor_count: int

    verdict: int
    damping: float
    probing: bool
    wary: bool
    last_decrement: float
    last_predicted: float
    ceiling: float
    reach: float

    cost: float
    asked: float
    forced: float
    weakest: float
    predicted: float
    decrement: float
    plain: bool
    undamped: bool
    negligible: bool
    cost_rounding: float
    rounding_matters: bool

    final: bool
    demanding: bool
    trusted: bool
    shortest: float
    length: float
    gain: float
    gain_error: float
    failed: bool
    open: bool
    unconfirmed: bool

    slow_steps: int
    has_secant: bool


class Work:
    """
    Attributes:
        columns, rows, factors, entries: how many one graph has.
        elimination: the `id` of the `Elimination` that takes over where `in_python` is set.
        weighted: a loss or weights scale the rows, which then differ between evaluations.
        state, costs, residuals, jacobian: the point that it has reached, if `is_linearized`. A
            trial has the other set, and `side` says which of the two is which.
        proposed_at: the side at which the last step was proposed, or -1.
        reusable, reused: the last factorisation may serve at a later point, and did so.
        image: J times the step, if `has_image`.
        scales, residual_rounding: as in `Rounding`, if `has_bounds`.
        history: the costs by graph, of which there is room for `room` and are now `recorded`.
    """

    graphs: int
    columns: int
    rows: int
    factors: int
    entries: int
    state_words: int
    part_count: int
    parts: int
    evaluator: int
    multiplier: int
    eliminator: int
    elimination: int
    listener: Integers
    held: Flags
    still: Flags

    max_iterations: int
    deadline: int
    target: float
    required: float
    step_tolerance: float
    epsilon: float
    each_row: bool
    weighted: bool
    first_damping: float
    wary: bool

    side: int
    is_linearized: bool
    state: Integers
    costs: Floats
    residuals: Floats
    jacobian: Floats
    trial_state: Integers
    trial_costs: Floats
    trial_residuals: Floats
    trial_jacobian: Floats
    spare_state: Integers

    in_python: bool
    reusable: bool
    reused: bool
    proposed_at: int
    triangle: Floats
    curvature: Floats
    added: Floats
    gradient: Floats
    change: Floats
    magnitudes: Floats
    spare: Floats
    other_spare: Floats
    has_image: bool
    image: Floats
    has_bounds: bool
    scales: Floats
    residual_rounding: Floats
    spare_rows: Floats

    secants: Floats
    secant_weights: Floats
    secant_count: int
    is_secant_pending: bool

    iterations: int
    history: Floats
    room: int
    recorded: int
    evaluating_ns: int
    eliminating_ns: int


PART, WORK = Struct(Part), Struct(Work)
part_at, work_at = PART.at, WORK.at


@helper
def dot(part: Part, a: Floats, b: Floats) -> float:
    """Over its columns."""
    total = 0.0
    for k in range(part.width):
        total += a[part.columns[k]] * b[part.columns[k]]
    return total


@helper
def cost_of(part: Part, costs: Floats) -> float:
    total = 0.0
    for k in range(part.factor_count):
        total += costs[part.factors[k]]
    return total


@inlined
def block_rows(work: Work) -> Rows:
    """The pattern of one graph's J."""
    return read(Rows, read(Multiplier, work.multiplier).rows)


@helper
def find_image(work: Work) -> None:
    if not work.has_image:
        native.times(work.multiplier, work.jacobian, work.change, work.image)
        work.has_image = True


@inlined
def stop(part: Part, verdict: int) -> None:
    if part.verdict == RUNNING:
        part.verdict = verdict
