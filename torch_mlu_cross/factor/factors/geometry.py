"""Priors and relative measurements, on any manifold."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from ..manifolds import poses, so3
from ..manifolds.custom import CustomSpace
from ..manifolds.protocol import Motion, Space
from ..manifolds.vectors import Vectors
from ..model.factors import Factors
from ..model.model import ABSOLUTE, Model, Symmetry, blocks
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
    if not space.has_between:
        raise GraphError(f"between has no meaning for {space}, as their manifold defines none")
    # A relative pose has a length, which the world's scale changes. A rotation or a similarity has none.
    motions = Motion.RIGID if space.anchors == Motion.RIGID else Motion.SIMILARITY
    model = Model(
        "between",
        (_PoseBetween if isinstance(space, Poses) else Between)(space),
        {Poses: _linearize_between, Vectors: _linearize_vector_between}.get(type(space)),
        Symmetry(motions, (0, 1)) if space.anchors else ABSOLUTE,
        opaque=isinstance(space, CustomSpace),
    )
    return Factors(model, [first, second], space.tangent_size, {"measured": (measured, space)})


def prior_model(space: Space) -> Model:
    linearize = {Poses: _linearize_pose_prior, Vectors: _linearize_vector_prior}.get(type(space))
    return Model("prior", Prior(space), linearize, opaque=isinstance(space, CustomSpace))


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
    def __call__(self, first: Tensor, second: Tensor, measured: Tensor) -> Tensor:
        return _between_parts(first, second, measured)[0]


def _between_parts(first: Tensor, second: Tensor, measured: Tensor) -> tuple[Any, ...]:
    """`(second - first) - measured` with a single Log, and the parts that its Jacobian needs."""
    so, t_first, phi_first = poses.split(first)
    (_, t_second, phi_second), (_, t, phi) = poses.split(second), poses.split(measured)
    into_first, into_measured = so.exp(-phi_first), so.exp(-phi)
    seen = so.rotate(into_first, t_second - t_first)
    turn = so.compose(into_measured, so.compose(into_first, so.exp(phi_second)))
    error = torch.cat([so.rotate(into_measured, seen - t), so.log(turn)])
    return error, seen, turn, into_measured


def _linearize_between(first: Tensor, second: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    error, seen, turn, into_measured = _between_parts(first, second, measured)
    so, t, phi = poses.split(error)
    back, eye = so.matrix(into_measured), so3.identity_like(phi)
    by_first_phi = so.left_jacobian_inverse(phi, -back if so is so3 else -eye)
    return error, blocks(
        [
            [-back, so.times_hat(back, seen), so.matrix(turn), len(phi)],
            [len(t), by_first_phi, len(t), so.left_jacobian_inverse(-phi, eye)],
        ],
        error,
    )


def _linearize_pose_prior(pose: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    error = poses.minus(pose, value)
    so, t, phi = poses.split(error)
    by_phi = so.left_jacobian_inverse(-phi, so3.identity_like(phi))
    return error, blocks([[so.matrix(so.exp(phi)), len(phi)], [len(t), by_phi]], error)


def _linearize_vector_prior(x: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return x - value, blocks([[so3.identity_like(x)]], x)


def _linearize_vector_between(a: Tensor, b: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    eye = so3.identity_like(a)
    return b - a - measured, blocks([[-eye, eye]], a)
