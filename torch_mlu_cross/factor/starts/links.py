"""A graph's poses and landmarks, with its factors reduced to what is linear in their matrices.

Each link says that a point of one frame is a point of another, `t1 + R1 a = t2 + R2 b`, and may say
that `R2 = R1 Rz`. Odometry, priors, GPS fixes, sightings and fixed values are all of this form, if
the world is taken for one more frame.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..factors import geometry, navigation, sightings
from ..manifolds.vectors import Vectors
from ..model.table import State
from ..pose import Pose, Poses, unpack
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from ..sparse import components
from .chordal import diagonal_information, is_edge, is_prior

WORLD = -1
_OF_POSITIONS = (navigation.GPS, *sightings.SIGHTINGS)
# A fixed value is a link this many times as heavy as the heaviest measured one.
_FIXED = 1e3


class Links(NamedTuple):
    """On the host, as (links,) nodes and (graphs, links, ...) numbers.

    Attributes:
        first, second: the poses come first among the nodes, and then the landmarks. Only `first`
            may be the `WORLD`, and only `second` a landmark.
        tau, kappa: the weights of the squared distance, and of the squared matrix `R2 - R1 Rz`, as
            SE-Sync names them.
    """

    first: np.ndarray
    second: np.ndarray
    a: np.ndarray
    b: np.ndarray
    turn: np.ndarray
    tau: np.ndarray
    kappa: np.ndarray

    def select(self, which: np.ndarray) -> "Links":
        return Links(self.first[which], self.second[which], *(x[:, which] for x in self[2:]))


class Layout(NamedTuple):
    """Values for the nodes: (graphs, poses, rows, dim) and (graphs, nodes, rows), with `rows` = dim."""

    rotations: np.ndarray
    positions: np.ndarray


class Linkage:
    """The links among a problem's poses of one `space`, and the landmarks that those see.

    Attributes:
        pieces: for each node, which rigid body it is in if the links to the world are cut.
    """

    def __init__(self, problem: Problem, given: State, space: Poses) -> None:
        self.problem, self.space, self._points = problem, space, Vectors(space.dim)
        columns, still = problem.structure.columns, problem.still[0]
        self._given, self.poses = given, len(columns.of_space[space])
        seen = [b.slots[1] for b in self._own_batches() if b.model in sightings.SIGHTINGS]
        self._landmarks = np.unique(np.concatenate([np.zeros(0, np.int64), *seen]))
        self.columns = columns.of_space[space]
        if seen:
            is_fixed = problem.structure.fixed[columns.of_space[self._points][self._landmarks]]
            self._landmarks = self._landmarks[~is_fixed]
            self.columns = np.append(self.columns, columns.of_space[self._points][self._landmarks])

        links = _joined([self._links([], []), *self._measured()])
        heaviest = _FIXED * max(links.tau.max(initial=0), links.kappa.max(initial=0))
        held = still[columns.scalars(space)]
        placed, turned = held[: space.dim].all(0), held[space.dim :].all(0)
        at, value = np.flatnonzero(placed | turned), given[space]
        weights = (heaviest * mask[None, at] for mask in (placed, turned))
        self.links = _joined([links, self._relative(WORLD, at, value[..., at], *weights)])

        inner = self.links.select(self.links.first != WORLD)
        self.pieces = components.of_links(len(self.columns), inner.first, inner.second)[1]

    @property
    def in_the_world(self) -> np.ndarray:
        """The nodes whose piece has a link to the world."""
        return self._is_placed[self.pieces]

    @property
    def on_a_loop(self) -> np.ndarray:
        """The nodes whose piece has more links than it takes to hold it together and place it."""
        links = np.bincount(self.pieces[self.links.second], minlength=self.pieces.max() + 1)
        return (links > np.bincount(self.pieces) - 1 + self._is_placed)[self.pieces]

    @property
    def _is_placed(self) -> np.ndarray:
        placed = self.pieces[self.links.second[self.links.first == WORLD]]
        return np.bincount(placed, minlength=self.pieces.max() + 1) > 0

    def layout(self, state: State) -> Layout:
        poses = unpack(state[self.space].cpu().double())
        positions = [poses.t.numpy()]
        if len(self._landmarks):
            positions.append(on_host(state[self._points])[:, self._landmarks])
        return Layout(poses.rotation_matrix().numpy(), np.concatenate(positions, 1))

    def state(self, layout: Layout, others: State, nodes: np.ndarray) -> State:
        """`others`, with these `nodes` as in `layout` but for what stays still."""
        problem, state = self.problem, dict(others)
        positions = torch.from_numpy(layout.positions)
        poses = Pose.from_rotation_matrix(
            torch.from_numpy(layout.rotations), positions[:, : self.poses]
        )
        state[self.space] = poses.vector().movedim(-1, 0).to(others[self.space])
        if len(self._landmarks):
            old = others[self._points]
            new = positions[:, self.poses :].movedim(-1, 0).to(old)
            state[self._points] = old.index_copy(
                2, torch.from_numpy(self._landmarks).to(old.device), new
            )
        columns = problem.structure.columns
        chosen = np.repeat(np.isin(np.arange(len(columns)), self.columns[nodes]), columns.widths)
        moves = columns.split(torch.from_numpy(chosen & ~problem.still).to(problem.form.device))
        for space in {self.space, self._points} & state.keys():
            state[space] = torch.where(
                moves[space] & state[space].isfinite(), state[space], others[space]
            )
        return state

    def _own_batches(self) -> Iterator[FactorBatch]:
        return (batch for batch in self.problem.batches if batch.spaces[0] == self.space)

    def _measured(self) -> Iterator[Links]:
        dim = self.space.dim
        for batch in self._own_batches():
            if not (is_edge(batch) or is_prior(batch) or batch.model in _OF_POSITIONS):
                continue
            information = on_host(diagonal_information(batch))
            if is_edge(batch) or is_prior(batch):
                # |R2 - R1 Rz|^2 is about twice the square of the angle.
                weights = (
                    _isotropic(information[..., :dim]),
                    0.5 * _isotropic(information[..., dim:]),
                )
                first = batch.slots[0] if is_edge(batch) else WORLD
                yield self._relative(first, batch.slots[-1], batch.data[0], *weights)
            elif batch.model == navigation.GPS:
                position, lever_arm = map(on_host, batch.data)
                yield self._links(
                    WORLD, batch.slots[0], position, lever_arm, _isotropic(information)
                )
            else:
                yield from self._sighted(batch, information)
        for batch in self.problem.batches:
            if batch.model == geometry.prior_model(self._points) and len(self._landmarks):
                nodes, known = self._nodes_of(batch.slots[0])
                tau = _isotropic(on_host(diagonal_information(batch)))
                yield self._links(WORLD, nodes, on_host(batch.data[0]), 0.0, tau).select(known)

    def _sighted(self, batch: FactorBatch, information: np.ndarray) -> Iterator[Links]:
        origin = batch.data[0].new_zeros(self.space.size, *batch.data[0].shape[-2:])
        seen = on_host(sightings.sighted_position(batch.model, origin, *batch.data))
        if batch.model != sightings.LANDMARK:
            information[..., :-1] /= np.square(seen).sum(-1, keepdims=True).clip(min=1e-12)
        tau, (nodes, is_free) = _isotropic(information), self._nodes_of(batch.slots[1])
        yield self._links(batch.slots[0], nodes, seen, 0.0, tau).select(is_free)
        where = on_host(self._given[self._points])[:, batch.slots[1]]
        yield self._links(WORLD, batch.slots[0], where, seen, tau).select(~is_free)

    def _nodes_of(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nodes of some vectors, and which of them have one."""
        return self.poses + np.searchsorted(self._landmarks, slots), np.isin(slots, self._landmarks)

    def _relative(
        self,
        first: np.ndarray | int,
        second: np.ndarray,
        z: Tensor,
        tau: np.ndarray,
        kappa: np.ndarray,
    ) -> Links:
        measured = unpack(z.cpu().double())
        links = self._links(first, second, measured.t.numpy(), 0.0, tau)
        turn = measured.rotation_matrix().numpy()
        return links._replace(turn=turn, kappa=np.broadcast_to(kappa, links.tau.shape))

    def _links(
        self,
        first: np.ndarray | list[int] | int,
        second: np.ndarray | list[int],
        a: np.ndarray | float = 0.0,
        b: np.ndarray | float = 0.0,
        tau: np.ndarray | float = 0.0,
    ) -> Links:
        """Links that say nothing of rotations."""
        shape, dim = (self.problem.form.graphs, len(second)), self.space.dim
        ends = (np.broadcast_to(x, len(second)).astype(np.int64) for x in (first, second))
        points = (np.broadcast_to(x, (*shape, dim)) for x in (a, b))
        turn = np.zeros((*shape, dim, dim))
        return Links(*ends, *points, turn, np.broadcast_to(tau, shape), np.zeros(shape))  # type: ignore[call-arg]


def measures_positions(problem: Problem, space: Poses) -> bool:
    """Whether something says where a pose is and not how it is turned, which chordal cannot use."""
    columns, batches = problem.structure.columns, problem.batches
    held = problem.held[0, columns.scalars(space)]
    if (held[0] & ~held[-1]).any() or any(b.model == navigation.GPS for b in batches):
        return True
    seen = [own[:, 1] for b, own in problem.with_columns() if b.model in sightings.SIGHTINGS]
    has_prior = any(batch.model == geometry.prior_model(Vectors(space.dim)) for batch in batches)
    return any(has_prior or problem.structure.fixed[own].any() for own in seen)


def sum_by(labels: np.ndarray, count: int, x: np.ndarray) -> np.ndarray:
    """(graphs, count, ...) from (graphs, items, ...), by each item's label."""
    sums = np.zeros((len(x), count, *x.shape[2:]))
    np.add.at(sums.swapaxes(0, 1), labels, x.swapaxes(0, 1))
    return sums


def on_host(x: Tensor) -> np.ndarray:
    """(components, graphs, n) as (graphs, n, components), in a float64 copy."""
    return np.moveaxis(x.cpu().numpy(), 0, -1).astype(np.float64)


def _isotropic(information: np.ndarray) -> np.ndarray:
    """One weight for the last axis: that of the mean variance, over the entries that have any.

    The mean information would lend a loose heading the weight of a tight roll and pitch.
    """
    variances = np.divide(1, information, out=np.zeros(information.shape), where=information > 0)
    return np.sum(information > 0, -1) / variances.sum(-1).clip(min=1e-300)


def _joined(parts: list[Links]) -> Links:
    fields = list(zip(*parts, strict=True))
    return Links(*(np.concatenate(x, int(x[0].ndim > 1)) for x in fields))
