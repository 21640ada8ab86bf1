"""Factors that keep a body clear of obstacles, and an arm clear of itself."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ..errors import GraphError
from ..model.factors import Factors
from ..model.model import Model
from ..model.repeated import Repeated
from ..model.variables import VariablesLike
from .arm import Arm, counts_along
from .clearance import Clearance
from .distance_grid import DistanceGrid
from .gaps import ArmToItself, ArmToObstacles, Body, Gaps, RoundRobot
from .planning import positions_in

# So many random postures show which of an arm's spheres can meet.
_POSTURES = 2048
# Spheres that stay apart by this share of the arm's length in all of them get no residual.
_OUT_OF_REACH = 0.03
# An arm with no spheres of its own gets at most about this many, for its self-collisions.
_MOST_ALONG = 32


def collision(
    state: VariablesLike,
    next_state: VariablesLike,
    grid: DistanceGrid,
    body: Arm | float = 0.0,
    *,
    margin: float,
    samples: int = 4,
) -> Factors:
    """Keeps a body `margin` away from obstacles as it moves straight from one state to the next.

    Each residual is by how much a point of the body comes closer than that, at one of `samples`
    places on the way. As a constraint, none may. `Result.clearance` checks the whole way.

    Args:
        body: an `Arm`, or the radius of a round robot whose position is the state's.
    """
    if not isinstance(grid, DistanceGrid):
        raise GraphError(f"collision: grid must be a DistanceGrid, not a {type(grid).__name__}")
    size = len(body.axes) if isinstance(body, Arm) else grid.dim
    _check("collision", state, next_state, size, margin, samples)
    if isinstance(body, Arm):
        # Points this far apart leave no gap that the margin does not cover.
        spacing = max(body.radius, margin, grid.cell)
        sparse = Body(body, counts_along(body, spacing), body.radius)
        gaps: Gaps = ArmToObstacles.of(grid, sparse)
        checked: Gaps = ArmToObstacles.of(grid, _covering(body, 0.5 * grid.cell))
    elif not 0 <= body < math.inf:
        raise GraphError(f"collision: body must be an Arm or a radius of 0 or more, not {body!r}")
    else:
        gaps = checked = RoundRobot(grid, float(body))
    depth = _Depth(gaps, float(margin), samples)
    return _factors("collision", state, next_state, depth, checked)


def self_collision(
    state: VariablesLike,
    next_state: VariablesLike,
    arm: Arm,
    *,
    margin: float,
    samples: int = 2,
    ignore: Iterable[tuple[str | int, str | int]] = (),
) -> Factors:
    """Keeps an arm's links `margin` apart, as `collision` keeps them from obstacles.

    Links that share a joint are left out, and so are spheres that overlap in most postures. Two
    spheres that are mostly close keep half their usual gap, if that is less than the margin.

    Args:
        ignore: more pairs of links to leave out, by their numbers or `arm.link_names`.
    """
    if not isinstance(arm, Arm):
        raise GraphError(f"self_collision needs an Arm, not a {type(arm).__name__}")
    _check("self_collision", state, next_state, len(arm.axes), margin, samples)
    body = _covering(arm, max(arm.radius, Body(arm).length / _MOST_ALONG))
    numbers = (arm.axes, arm.links, arm.lower, arm.upper, *body.spheres())
    pairs, least, usual = _survey(body, b"".join(x.numpy(force=True).tobytes() for x in numbers))
    links, counted = body.spheres().link.numpy(force=True)[pairs], usual > 0
    for pair in ignore:
        counted &= np.not_equal(links.T, _link_numbers(arm, pair)).any(1)
    if not counted.any():
        raise GraphError("self_collision: this arm has no two links that could be kept apart")
    near = counted & (least <= max(margin + _OUT_OF_REACH * body.length, least[counted].min()))
    gaps, checked = (ArmToItself.of(body, pairs[:, kept]) for kept in (near, counted))
    depth = _Depth(gaps, float(margin), samples, torch.from_numpy(0.5 * usual[near]))
    return _factors("self_collision", state, next_state, depth, checked)


@dataclass(frozen=True)
class _Depth:
    """By how much one gap is short of the margin, or of its `ceiling`, at one place on the way."""

    gaps: Gaps
    margin: float
    samples: int
    ceiling: Tensor | None = field(default=None, compare=False)

    def __call__(self, state: Tensor, next_state: Tensor, place: Tensor, which: Tensor) -> Tensor:
        size, share = len(state) // 2, (place.to(state.dtype) + 0.5) / self.samples
        gap = self.gaps(state[:size] + share * (next_state - state)[:size], which)
        if self.ceiling is None:
            return self.margin - gap
        return self.ceiling.to(gap).clamp(max=self.margin)[which] - gap


def _factors(
    name: str, state: VariablesLike, next_state: VariablesLike, depth: _Depth, checked: Gaps
) -> Factors:
    rows = Repeated(depth, (depth.samples, depth.gaps.count), variables=2)
    clearance, hinged = Clearance(checked), rows.hinged()
    signed = Model(name, rows, rows.linearize, opaque=True, clearance=clearance, room=checked.room)
    hinge = replace(signed, residual=hinged, linearize=hinged.linearize, signed=signed)
    return Factors(hinge, [state, next_state], rows.size, {})


def _check(
    name: str, state: VariablesLike, following: VariablesLike, due: int, margin: float, samples: int
) -> None:
    size = positions_in(state, name, following)
    if size != due:
        raise GraphError(f"{name}: this body's state has {2 * due} entries, not {2 * size}")
    if not isinstance(samples, int) or samples < 1 or not 0 <= margin < math.inf:
        raise GraphError(f"{name}: samples must be a positive integer, and margin 0 or more")


def _covering(arm: Arm, spacing: float) -> Body:
    """Spheres at most `spacing` apart, which contain the links between them."""
    return Body(arm, counts_along(arm, spacing), math.hypot(arm.radius, 0.5 * spacing))


@functools.lru_cache(maxsize=16)
def _survey(body: Body, numbers: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The (2, n) pairs of spheres whose links share no joint, and their least and median gaps.

    `numbers` are the arm's, so that one that was changed in place is surveyed again.
    """
    link = body.spheres().link.numpy(force=True)
    pairs = np.stack(np.nonzero(link[:, None] + 1 < link))
    if not pairs.size:
        return pairs, np.zeros(0), np.zeros(0)
    lower, upper = body.room()
    # It loads LLVM, which importing the package must not.
    from ..compiler.direct import tabulator

    postures = np.random.default_rng(0).uniform(lower, upper, (_POSTURES, len(lower)))
    with torch.no_grad():
        like = torch.from_numpy(postures)
        gaps = tabulator(ArmToItself.of(body, pairs), like, pairs.shape[1])(postures)
    return pairs, gaps.min(0), np.median(gaps, 0)


def _link_numbers(arm: Arm, pair: tuple[str | int, str | int]) -> list[int]:
    known: dict[str | int, int] = {k: k for k in range(len(arm.link_names))}
    known |= {name: k for k, name in enumerate(arm.link_names)}
    if isinstance(pair, str) or len(pair) != 2 or not all(link in known for link in pair):
        raise GraphError(
            f"self_collision: ignore takes pairs of the links {', '.join(arm.link_names)}, or of "
            f"their numbers; got {pair!r}"
        )
    return sorted(known[link] for link in pair)
