"""Priors and relative measurements, on any manifold."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses
from ..manifolds.protocol import Motion, Space
from ..manifolds.vectors import Vectors
from ..model.factors import Factors
from ..model.model import ABSOLUTE, Model, Symmetry
from ..model.variables import VariablesLike, space_of
from ..pose import Poses


def prior(x: VariablesLike, value: Any) -> Factors:
    """Draws variables of any type to `value`.

    The residual is the step from `value` to `x`. For poses that is `x - value`, translation first.
    """
    space = space_of(x, "prior: x")
    return Factors(prior_model(space), [x], space.tangent_size, {"value": (value, space)})


def between(first: VariablesLike, second: VariablesLike, measured: Any) -> Factors:
    """`second` as seen from `first`: odometry, a loop closure or a LiDAR scan match.

    The residual is `(second - first) - measured`, translation first. It takes poses, vectors,
    rotations, similarities, and any manifold of your own that has a `between`.
    """
    space = space_of(first, "between: first")
    space_of(second, "between: second", space)
    model = _between_model(space)
    return Factors(model, [first, second], space.tangent_size, {"measured": (measured, space)})


def _kept_for_built_in_spaces(make: Callable[[Space], Model]) -> Callable[[Space], Model]:
    """A user's manifold may hold large tensors, and is not kept alive."""
    kept = functools.lru_cache(maxsize=64)(make)
    return lambda space: make(space) if space.is_opaque else kept(space)


@_kept_for_built_in_spaces
def _between_model(space: Space) -> Model:
    if not space.has_between:
        raise GraphError(f"between has no meaning for {space}, as their manifold defines none")
    # A relative pose has a length, which the world's scale changes. A rotation or a similarity has none.
    motions = Motion.RIGID if space.anchors == Motion.RIGID else Motion.SIMILARITY
    return Model(
        "between",
        (_PoseBetween if isinstance(space, Poses) else Between)(space),
        symmetry=Symmetry(motions, (0, 1)) if space.anchors else ABSOLUTE,
        opaque=space.is_opaque,
    )


@_kept_for_built_in_spaces
def prior_model(space: Space) -> Model:
    return Model("prior", Prior(space), opaque=space.is_opaque, affine=isinstance(space, Vectors))


@dataclass(frozen=True)
class Prior:
    space: Space

    def __call__(self, x: Tensor, value: Tensor) -> Tensor:
        return self.space.local(value, x)


@dataclass(frozen=True)
class Between:
    space: Space

    def __call__(self, first: Tensor, second: Tensor, measured: Tensor) -> Tensor:
        return self.space.local(measured, self.space.between(first, second))


class _PoseBetween(Between):
    """`(second - first) - measured` with a single Log."""

    def __call__(self, first: Tensor, second: Tensor, measured: Tensor) -> Tensor:
        so, t_first, phi_first = poses.split(first)
        (_, t_second, phi_second), (_, t, phi) = poses.split(second), poses.split(measured)
        into_first, into_measured = so.exp(-phi_first), so.exp(-phi)
        seen = so.rotate(into_first, t_second - t_first)
        turn = so.compose(into_measured, so.compose(into_first, so.exp(phi_second)))
        return torch.cat([so.rotate(into_measured, seen - t), so.log(turn)])
