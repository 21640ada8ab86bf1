"""The records of a running smoother. Fields that are called scratch mean nothing between kernels."""

from __future__ import annotations

from ..sparse.compiled import Floats, helper, inlined
from .memory import Memory, Stack, push, remember
from .records import Many, Record, Words, at, size_of

# What a clique's front holds: nothing yet, Cholesky's result, or QR's. Each also serves for the lower.
UNDONE, NORMAL, ROOT = 0, 1, 2
# An argument's role in its factor, as bits: it moves with the world; it is a point that a frame in
# the factor sees; and one such sighting is not enough to trust.
MOVES, SEEN, GLIMPSED = 1, 2, 4
# Beside the bits of a `Motion`: the frames of a factor map the world to themselves.
INVERTED = 8
# As `guessed`: a guess that has to be taken as it is.
CERTAIN = 2
# The pivot of a column that has to stay as it is.
RIGID = 1e60


class Routine(Record):
    """A compiled kernel for one item, or 0, and the Python function that does its job otherwise."""

    function: int
    block: Words
    callback: int
    first_output: int


class Type(Record):
    """A manifold. Its points start with a position of `dim` numbers, and `is_frame` can anchor.

    `latest` is the start of the variable that was placed last.
    """

    size: int
    width: int
    dim: int
    is_frame: int
    latest: Floats
    retraction: Routine
    prior: Kind


class Kind(Record):
    """What like factors share. `offsets` are those of its `inputs` in a factor's data."""

    is_smooth: int
    inputs: int
    offsets: Words
    linearization: Routine
    depth: Routine
    loss: Routine


class Variable(Record):
    """
    Attributes:
        number: its place in the order of arrival.
        row: where it is in the published values.
        point: where its factors' Jacobians are taken. The `estimate` is a step of `delta` from there.
        frozen: 1 for each entry of a step that stays as it is.
        slack: how it moves along some direction that the factors leave undetermined.
        stiffness: the diagonal of J'J.
        placed: it has a start. Until then it and its factors stay out of the tree.
        held: it anchors a piece of the graph that would float otherwise.
        moves, pins, priors: how many of its factors move it with the world, do not, and are priors
            from marginalisation.
        rough: how many of its factors are not known to be smooth.
        position_radius, other_radius: squared, how far those two parts of its delta are trusted.
        mark, index, place, moved, scratch: scratch.
        changed, recent, leaving: the last transactions that changed it, that gave it a new factor,
            and that had it marginalised.
    """

    first: Link
    clique: Clique
    stiffness: Floats
    placed: int
    fixed: int
    held: int
    waiting: int
    gone: int
    guessed: int
    moves: int
    pins: int
    priors: int
    rough: int
    position_radius: float
    other_radius: float
    width: int
    type: Type
    number: int
    serial: int
    row: int
    mark: int
    index: int
    place: int
    moved: int
    changed: int
    recent: int
    leaving: int
    # These lie end to end after the record, in this order.
    point: Floats
    estimate: Floats
    delta: Floats
    slack: Floats
    frozen: Floats
    scratch: Floats
    guess: Floats


class Link(Record):
    """One argument of a factor, and an item of its variable's list. `column` is its first in J."""

    next: Link
    previous: Link
    factor: Factor
    variable: Variable
    role: int
    column: int


class Factor(Record):
    """Its links follow it in memory, then its `linear` terms, and then its `data`.

    Attributes:
        next, previous: in the engine's list of all.
        clique: the one that it was assembled into.
        active: all its variables are placed.
        cost, square, error: when last looked at: its cost; its squared residual, times its loss's
            weight; and about twice the cost that is lost by not linearising it again.
        weight: the root of its loss's weight, by which `linear` is multiplied.
        kind: null for a prior from marginalisation. That has as its data its points, and then a
            residual and blocks by the steps from those.
        linear: the residual at a zero delta, and each argument's row-major block.
        breaks: the bits of the `Motion`s that change it, and `INVERTED`.
        entry, position: which of the graph's factors it is.
        pending, saved, mark: marks, of which the first two are transactions.
    """

    next: Factor
    previous: Factor
    clique: Clique
    active: int
    gone: int
    cost: float
    square: float
    error: float
    weight: float
    kind: Kind
    arguments: int
    rows: int
    columns: int
    linear: Floats
    data: Floats
    breaks: int
    entry: int
    position: int
    pending: int
    saved: int
    mark: int


class Clique(Record):
    """Some variables that are eliminated together, and the separator on which they depend.

    The front is a column-major square of `height`, of which the lower triangle counts. It has a row
    for each scalar of the `variables`, and a last one for the residual. Its first `width` columns are
    those of the Cholesky factor. The rest is what the subtree tells the parent: a Schur complement
    if the form is NORMAL, and the Cholesky factor of that if it is ROOT.

    Attributes:
        nulls: how many of its columns the factors leave undetermined.
        frontals: how many of the `variables` are its own. Only the first `masked` can be frozen.
        diagonal: for each row, the sum of J's squares over the subtree.
        probe: a random vector of the size of the diagonal's root, substituted forward. Its entries
            tell by how much elimination has magnified rounding errors.
        anchored, frame, hold, second_hold: of the subtree: whether something ties it to the world,
            its best frame to hold, and those that are held.
        retired: the transaction that took it out of the tree.
    """

    parent: Clique
    front: Floats
    form: int
    nulls: int
    wanted: int
    fresh: int
    retired: int
    mark: int
    width: int
    height: int
    frontals: int
    masked: int
    variable_count: int
    child_count: int
    factor_count: int
    variables: Many[Variable]
    children: Many[Clique]
    factors: Many[Factor]
    diagonal: Floats
    probe: Floats
    anchored: int
    frame: Variable
    hold: Variable
    second_hold: Variable


class Engine(Record):
    """
    Attributes:
        cost, square, error, rows, factors: sums over the active factors, as each was last seen.
        peak: the largest that those sums have been since they were last added up anew.
        first: of the list of all factors.
        curvature: the largest error that a factor has had. It is only rounding if all are linear.
        unsettled: the last update ran out of iterations.
        stamp: counts up, for marks.
        pending: the factors that have to be linearised and assembled.
        dirty: the cliques that have to be eliminated again, with their ancestors.
        unplaced: the variables that may now be given a start.
        top, assembled, orphans: the variables, factors and subtrees from which new cliques are made.
        roots: the new cliques that have no parent.
        moved, doubted, checked: the variables that the last substitution changed, those of them that
            are outside their radii, and the factors of those.
        changed, published: the variables to publish, and the rows that were published last time.
        absorbed, priors: the factors that marginalisation has removed, and that it has made.
        a, b, c, d, e: scratch.
    """

    cost: float
    square: float
    error: float
    peak: float
    rows: int
    factors: int
    unsettled: int
    arrivals: int
    first: Factor
    variables: int
    curvature: float
    tolerance: float
    stamp: int
    culprit: Factor
    worst: float
    memory: Memory
    listener: Words
    pending: Stack
    dirty: Stack
    unplaced: Stack
    top: Stack
    assembled: Stack
    orphans: Stack
    roots: Stack
    moved: Stack
    doubted: Stack
    checked: Stack
    changed: Stack
    published: Stack
    absorbed: Stack
    priors: Stack
    a: Stack
    b: Stack
    c: Stack
    d: Stack
    e: Stack


VARIABLE, LINK, FACTOR, CLIQUE = map(size_of, (Variable, Link, Factor, Clique))
# How many of the first fields can change, and outlive a kernel.
ENGINE_STATE, VARIABLE_STATE, LINK_STATE, FACTOR_STATE, CLIQUE_STATE = 11, 15, 2, 9, 4
# The mean squared residual counts as at least this. Exact data would leave no tolerance otherwise.
_QUIETEST = 1e-8


@inlined
def link_of(factor: Factor, argument: int) -> Link:
    return at(Link, factor.address + 8 * (FACTOR + argument * LINK))


@inlined
def has_starts(factor: Factor) -> bool:
    """Whether all its variables are placed."""
    found = True
    for k in range(factor.arguments):
        found &= link_of(factor, k).variable.placed != 0
    return found


@inlined
def new_stamp(engine: Engine) -> int:
    engine.stamp += 1
    return engine.stamp


@inlined
def allowance(engine: Engine) -> float:
    """The squared error that is tolerated in each row. It follows the noise that the data show."""
    return engine.tolerance * max(min(engine.square / max(engine.rows, 1), 1.0), _QUIETEST)


@helper
def will_change(engine: Engine, variable: Variable) -> None:
    """Call before changing anything of a variable. It is then published, or restored."""
    if variable.changed != engine.memory.transaction:
        remember(engine.memory, variable.address, VARIABLE_STATE)
        count = 2 * variable.type.size + 3 * variable.width
        remember(engine.memory, variable.address + 8 * VARIABLE, count)
        push(engine.changed, variable.address)
        variable.changed = engine.memory.transaction
