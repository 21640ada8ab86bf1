"""`Model`: the computation that like factors share, and what it says of its arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..manifolds.protocol import Motion


class Symmetry(NamedTuple):
    """The residual stays the same under these `motions` of the world.

    Attributes:
        moving: the arguments that are part of the world, and move with it. The others, such as a
            camera's intrinsics or the subject of a prior, have to stay as they are.
        inverted: the frames among them map the world to themselves, as OpenCV's cameras do.
    """

    motions: Motion
    moving: tuple[int, ...]
    inverted: bool = False


# The residual pins all its arguments.
ABSOLUTE = Symmetry(Motion.SIMILARITY, ())


@dataclass(frozen=True)
class Model:
    """Factors whose models are equal, which takes equal `residual`s, are evaluated as one batch.

    Its functions take the variables and then the data, each with its own axes first and then
    (graphs, factors). Variables are laid out as their manifold stores them.

    Attributes:
        residual: gives (m, graphs, factors).
        linearize: gives that and its Jacobian by the variables' steps, (m, their sizes summed,
            graphs, factors), in a tensor of its own. It is optional, and only spares the torch
            evaluator a pass for each row of a long residual.
        symmetry: None if it is not known, and has to be found by trial.
        opaque: the residual may use tensors that are not among its arguments.
        clearance: takes the variables, each factor's group and the number of groups, and gives
            (graphs, groups) least distances from obstacles, which should be positive.
        room: gives the (2, positions) bounds within which to look for a way round those.
        excess: gives by how much each factor is past a limit.
        limits_rates: that limit is on the second half of a state, its rates.
        slip: gives by how much the mean rates between two states exceed what their own rates say.
        signed: what takes its place as a constraint, with the same arguments and data, and a
            residual of any size that has to be 0 or less. A hinge has no slope at its limit.
        affine: each entry of the residual is an affine function of the variables, which are
            vectors. A bound on an entry that has one scalar in it is then a bound on that scalar.
        depth: gives how far each factor's point is in front of its camera.
    """

    name: str
    residual: Callable[..., Tensor]
    linearize: Callable[..., tuple[Tensor, Tensor]] | None = field(default=None, compare=False)
    symmetry: Symmetry | None = ABSOLUTE
    opaque: bool = False
    clearance: Callable[..., Any] | None = field(default=None, compare=False)
    excess: Callable[..., Tensor] | None = field(default=None, compare=False)
    depth: Callable[..., Tensor] | None = field(default=None, compare=False)
    signed: "Model | None" = field(default=None, compare=False)
    affine: bool = field(default=False, compare=False)
    room: Callable[[], Any] | None = field(default=None, compare=False)
    limits_rates: bool = field(default=False, compare=False)
    slip: Callable[..., Tensor] | None = field(default=None, compare=False)

    @property
    def is_measurement(self) -> bool:
        """An obstacle or a limit is none, and so cannot be false."""
        return not (self.clearance or self.excess)


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """A matrix (m, k, ...) times a vector (k, ...)."""
    return torch.sum(matrix * vector, 1)
