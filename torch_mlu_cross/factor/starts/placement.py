"""A scene's poses and points on the host, while they are being placed from their rays."""

from collections.abc import Sequence

import numpy as np
import torch

from ..manifolds.protocol import Space
from ..manifolds.vectors import Vectors
from ..model.table import State
from ..pose import POSES
from ..problem.batch import FactorBatch
from ..problem.problem import Problem
from . import resection
from .consensus import Consensus
from .rays import Rays, rays_of
from .triangulation import intersections, squares

_POSES, _POINTS = POSES[3], Vectors(3)
# In radians. Rays that are closer to parallel than this leave a point's depth to the noise.
_SOUND_PARALLAX = 0.02
# A second pose whose squared angles are within this factor of the best one's may cost less.
_RIVAL = 2


class Placement:
    """
    Attributes:
        known_poses, known_points: by slot, those from which others may be placed.
    """

    def __init__(
        self,
        problem: Problem,
        state: State,
        views: Sequence[FactorBatch],
        known_poses: np.ndarray,
        known_points: np.ndarray,
    ) -> None:
        self._problem, self.rays = problem, rays_of(views, state)
        self.known_poses, self.known_points = known_poses, known_points
        # The robust mode sets weights.
        self._wary = any(batch.loss or batch.weights is not None for batch in views)
        self._rivals: np.ndarray | None = None
        self.adopt(state)

    def adopt(self, state: State) -> None:
        """Values are (slots, graphs, ...), and a pose is its position and its quaternion."""
        self._state = state
        poses, self._points = (state[s].cpu().double().numpy().T.copy() for s in (_POSES, _POINTS))
        half = np.sqrt(squares(poses[..., 3:]))[..., None] / 2
        axis = poses[..., 3:] * np.sinc(half / np.pi) / 2
        self._poses = np.concatenate([poses[..., :3], axis, np.cos(half)], -1)
        self._moved: dict[Space, np.ndarray] = {
            space: np.zeros(x.shape[:2], bool)
            for space, x in ((_POSES, poses), (_POINTS, self._points))
        }

    def state(self) -> State:
        """The one that was adopted, itself if nothing has moved."""
        return self._state_with(self._poses)

    def rival_state(self) -> State | None:
        """With the poses that the last `locate` found nearly as good, if there were any."""
        return None if self._rivals is None else self._state_with(self._rivals)

    def known_sightings(self) -> np.ndarray:
        """For each pose, how many of its rays go to known points."""
        rays = self.rays
        return np.bincount(rays.pose, self.known_points[rays.point], len(self.known_poses))

    def locate(self, wanted: np.ndarray, margin: np.ndarray | None = None) -> None:
        """A pose moves if its squared angles become `margin` times smaller."""
        wanted = wanted & (self.known_sightings() >= resection.LEAST_POINTS)
        if not wanted.any():
            return
        rays, slots, bounds = _grouped(
            self.rays, "pose", wanted, self.known_points[self.rays.point]
        )
        points, counts = self._points[rays.point], np.diff(bounds)
        ranked: list[np.ndarray] = []

        def errors(poses: np.ndarray) -> np.ndarray:
            offsets = points - poses[..., :3].repeat(counts, 0)
            local = np.einsum("ngji,ngj->ngi", _matrices(poses).repeat(counts, 0), offsets)
            return _squared_angles(local - rays.origin, rays.direction)

        def candidates(weights: np.ndarray) -> list[np.ndarray]:
            ranked[:] = resection.locate(bounds, points, rays.origin, rays.direction, weights)
            return [ranked[0][0].copy()]

        consensus = Consensus(bounds, rays.weight, errors, self._wary)
        found, cost = consensus.fit(candidates, resection.LEAST_POINTS)
        cost *= 1 if margin is None else margin[slots, None]
        self._move(_POSES, self._poses, slots, found, cost < consensus.cost_of(self._poses[slots]))
        self.known_poses[slots] = True
        (_, second), (least, next_least) = ranked
        if (close := (next_least < _RIVAL * least) & self._moved[_POSES][slots]).any():
            self._rivals = self._poses.copy()
            self._move(_POSES, self._rivals, slots, second, close)

    def triangulate(self, wanted: np.ndarray, least_parallax: float = _SOUND_PARALLAX) -> None:
        """Points become known if their rays have that parallax in most graphs."""
        rays, slots, bounds = _grouped(self.rays, "point", wanted, self.known_poses[self.rays.pose])
        if not len(slots):
            return
        turns, counts = _matrices(self._poses)[rays.pose], np.diff(bounds)
        origins, directions = (np.einsum("ngij,ngj->ngi", turns, x) for x in rays[2:4])
        origins += self._poses[rays.pose, :, :3]

        def errors(points: np.ndarray) -> np.ndarray:
            offsets = points.repeat(counts, 0) - origins
            deep = rays.firmness * np.log(squares(offsets) / rays.length**2) ** 2 / 4
            return _squared_angles(offsets, directions) + deep

        def candidates(weights: np.ndarray) -> list[np.ndarray]:
            return intersections(bounds, origins, directions, weights, rays.length, rays.firmness)

        consensus = Consensus(bounds, rays.weight, errors, self._wary)
        found, cost = consensus.fit(candidates, 2)
        self._move(
            _POINTS, self._points, slots, found, cost < consensus.cost_of(self._points[slots])
        )
        # Seen from the point, and not by the rays, so that those which diverge have none.
        toward = self._points[slots].repeat(counts, 0) - origins
        toward /= np.sqrt(squares(toward))[..., None]
        spread = squares(toward - toward[bounds[:-1]].repeat(counts, 0)) + rays.firmness
        sound = np.maximum.reduceat(spread * rays.weight, bounds[:-1]) >= least_parallax**2
        self.known_points[slots] |= sound.mean(1) >= 0.5

    def _move(
        self,
        space: Space,
        values: np.ndarray,
        slots: np.ndarray,
        new: np.ndarray,
        where: np.ndarray,
    ) -> None:
        where = where & np.isfinite(new).all(-1)
        values[slots] = np.where(where[..., None], new, values[slots])
        self._moved[space][slots] |= where

    def _state_with(self, poses: np.ndarray) -> State:
        axis, w = poses[..., 3:6], poses[..., 6:]
        half = np.arctan2(np.sqrt(squares(axis))[..., None], np.abs(w))
        phi = axis * np.copysign(2, w) / np.sinc(half / np.pi)
        state, rosters = self._state, self._problem.structure.columns.rosters
        for space, new in (
            (_POSES, np.concatenate([poses[..., :3], phi], -1)),
            (_POINTS, self._points),
        ):
            if self._moved[space].any():
                # What only the gauge holds may start anywhere, but what the user has fixed may not.
                moved = self._moved[space].T & ~rosters[space].table.fixed_entries()[:, None]
                values = np.where(moved, new.T, state[space].cpu().numpy())
                state = state | {space: torch.from_numpy(values).to(state[space]).contiguous()}
        return state


def _grouped(
    rays: Rays, by: str, wanted: np.ndarray, usable: np.ndarray
) -> tuple[Rays, np.ndarray, np.ndarray]:
    """The usable rays of the `wanted` poses or points in their order, those slots, and the bounds."""
    owner = getattr(rays, by)
    index = np.flatnonzero(wanted[owner] & usable)
    counts = np.bincount(owner[index], minlength=len(wanted))
    slots = np.flatnonzero(counts)
    bounds = np.append(0, np.cumsum(counts[slots]))
    return rays.select(index[np.argsort(owner[index], kind="stable")]), slots, bounds


def _matrices(poses: np.ndarray) -> np.ndarray:
    """Their rotations, which are quadratic in the quaternions."""
    products = poses[..., 3:, None] * poses[..., None, 3:]
    return (products.reshape(-1, 16) @ _QUADRATIC).reshape(*poses.shape[:-1], 3, 3)


def _quadratic() -> np.ndarray:
    """R = (w^2 - v'v) I + 2 v v' + 2 w [v]."""
    eye, terms = np.eye(3), np.zeros((4, 4, 3, 3))
    terms[:3, :3] = 2 * np.einsum("ai,bj->abij", eye, eye) - np.einsum("ab,ij->abij", eye, eye)
    terms[3, :3], terms[3, 3] = 2 * np.cross(eye[None], eye[:, None]), eye
    return terms.reshape(16, 9)


_QUADRATIC = _quadratic()


def _squared_angles(offsets: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """As squared chords of the unit sphere."""
    return squares(offsets / np.sqrt(squares(offsets))[..., None] - directions)
