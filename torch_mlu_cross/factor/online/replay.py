"""Feeds a whole graph to a smoother, a pose at a time."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from ..errors import GraphError
from ..graph import Graph, contents_of
from ..model.table import Selection, Table
from ..model.values import Snapshot, Values, snapshot_of
from ..model.variables import Variables, selection_of
from ..problem.contents import Contents
from .estimate import Estimate
from .rows import Sort, add_rows, rows_of
from .smoother import Smoother

# In seconds, between two lines of progress.
_PAUSE = 0.1


class Replay(Values):
    """The last `estimate`, for the variables of the graph that was given. It is drawn as a `Result` is.

    Attributes:
        seconds: of each step, from adding its factors to having read its pose.
    """

    def __init__(
        self, graph: Graph, snapshot: Snapshot, estimate: Estimate, seconds: np.ndarray
    ) -> None:
        super().__init__(snapshot)
        self.estimate, self.seconds, self.rejected = estimate, seconds, ()
        self.initial_cost, self.cost = graph.cost().item(), graph.cost(self).item()


class _Arrival(NamedTuple):
    """Factors of one entry that come in one step. `slots` has a row for each argument."""

    sort: Sort
    slots: np.ndarray
    rows: np.ndarray


def replay(graph: Graph, keep_guess: bool, progress: Callable[[str], None] | None) -> Replay:
    """A factor comes with the last of its poses, and another variable with its first factor.

    Unless `keep_guess`, a variable has its guess only if the factors cannot be expected to place it.
    """
    contents, poses = contents_of(graph), selection_of(graph.poses, "the poses")
    _refuse_cameras(contents)
    steps, arrivals = _schedule(contents, poses)
    guessed = _guessed(contents, poses, arrivals, keep_guess)
    newcomers: list[list[tuple[Table, int]]] = [[] for _ in arrivals]
    for table, own in steps.items():
        for slot, step in enumerate(own.tolist()):
            newcomers[step].append((table, slot))
    guesses, fixed = snapshot_of(graph.guess()).state, {x: x.fixed_entries() for x in steps}
    serials = {table.space: np.zeros(len(own), np.int64) for table, own in steps.items()}

    smoother, seconds, shown = Smoother(Graph(dtype=torch.float64)), [], -math.inf
    growing, newest = contents_of(smoother.graph), poses.table.roster.slots_of(poses.serials)
    for step, (variables, factors) in enumerate(zip(newcomers, arrivals, strict=True)):
        began = time.perf_counter()
        for table, slot in variables:
            space, (name, number) = table.space, table.labels.of(int(table.roster.serials[slot]))
            guess = space.unpack(guesses[space][:, 0, slot]) if guessed[table][slot] else 1
            added = growing.add_variables(space, guess, number, name)
            serials[space][slot] = added.serials.item()
            if fixed[table][:, slot].any():
                smoother.graph.fix(Variables(added), entries=fixed[table][:, slot])
        for sort, slots, rows in factors:
            ends = [serials[space][x] for space, x in zip(sort.spaces, slots, strict=True)]
            add_rows(growing, sort, ends, rows)
        estimate, space = smoother.update(), poses.table.space
        estimate[
            Variables(Selection(growing.tables[space], np.array(serials[space][newest[step]])))
        ]
        seconds.append(time.perf_counter() - began)
        if progress and began > shown + _PAUSE:
            progress(f"pose {step + 1} of {len(arrivals)}: {1e3 * seconds[-1]:.2f} ms")
            shown = began
    found = snapshot_of(estimate).state
    state = {space: found.get(space, guesses[space])[:, :, own] for space, own in serials.items()}
    return Replay(graph, Snapshot(contents.rosters, state, False), estimate, np.array(seconds))


def _refuse_cameras(contents: Contents) -> None:
    """The first few images determine neither scale nor intrinsics, and the steps run off along those."""
    if any(entry.measurement.model.depth for entry in contents.store.entries.values()):
        raise GraphError(
            "this is a bundle adjustment, with no odometry to carry one camera to the next, so it "
            "cannot be taken in a pose at a time; solve it without --online"
        )


def _schedule(
    contents: Contents, poses: Selection
) -> tuple[dict[Table, np.ndarray], list[list[_Arrival]]]:
    """The step of each variable, and the factors of each step."""
    last = len(poses.serials) - 1
    of_poses = {table: np.full(len(table.roster), -1) for table in contents.tables.values()}
    of_poses[poses.table][poses.table.roster.slots_of(poses.serials)] = np.arange(last + 1)
    steps = {table: np.where(own < 0, last, own) for table, own in of_poses.items()}
    entries = []
    for entry in contents.store.entries.values():
        (sort, rows), kept = rows_of(entry), entry.kept
        arguments = [
            (table, table.roster.slots_of(np.broadcast_to(serials, len(kept))[kept]))
            for table, serials in entry.measurement.arguments
        ]
        when = np.max([of_poses[table][slots] for table, slots in arguments], 0)
        for table, slots in arguments:
            is_other = (when >= 0) & (of_poses[table][slots] < 0)
            np.minimum.at(steps[table], slots[is_other], when[is_other])
        entries.append((sort, arguments, rows[kept]))

    arrivals: list[list[_Arrival]] = [[] for _ in range(last + 1)]
    for sort, arguments, rows in entries:
        when = np.max([steps[table][slots] for table, slots in arguments], 0)
        order, every = when.argsort(kind="stable"), np.stack([slots for _, slots in arguments])
        distinct, firsts = np.unique(when[order], return_index=True)
        for step, own in zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True):
            arrivals[step].append(_Arrival(sort, every[:, own], rows[own]))
    return steps, arrivals


def _guessed(
    contents: Contents, poses: Selection, arrivals: list[list[_Arrival]], keep_guess: bool
) -> dict[Table, np.ndarray]:
    """All but the poses that come with a link to an earlier one and, beside such, the landmarks."""
    found = {table: np.ones(len(table.roster), bool) for table in contents.tables.values()}
    newest, space = poses.table.roster.slots_of(poses.serials), poses.table.space
    for slot, own in zip(newest, arrivals, strict=True):
        found[poses.table][slot] = keep_guess or all(x.sort.spaces != (space, space) for x in own)
    if not found[poses.table].all():
        for sort, slots, _ in (arrival for own in arrivals for arrival in own):
            for k in sort.model.symmetry.moving if sort.model.symmetry else ():
                if sort.spaces[k].is_position:
                    found[contents.tables[sort.spaces[k]]][slots[k]] = False
    return {table: own | table.fixed_entries().any(0) for table, own in found.items()}
