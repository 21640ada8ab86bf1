"""What a manifold is: `Manifold` as a user writes one, and `Space` as the solver uses one."""

import abc
import enum
from typing import Any

from torch import Tensor

from ..errors import GraphError
from ..tensors import as_float_tensor


class Manifold(abc.ABC):
    """The type of a variable: how a point is stored, and how a step moves it.

    Subclass it for a type of your own, and try that with `check_manifold`. The methods are torch
    functions of one point. They run under `torch.vmap`, so they cannot branch on values.

    Attributes:
        size: the numbers that store a point.
        tangent_size: the numbers in a step, which are the degrees of freedom.
    """

    size: int
    tangent_size: int

    @abc.abstractmethod
    def identity(self) -> Tensor:
        """The (size,) point at which a variable with no guess starts."""

    @abc.abstractmethod
    def retract(self, x: Tensor, step: Tensor) -> Tensor:
        """The point that a (tangent_size,) `step` from `x` leads to."""

    @abc.abstractmethod
    def local(self, x: Tensor, y: Tensor) -> Tensor:
        """The step from `x` to `y`: the inverse of `retract`, and the residual of a prior at `x`."""

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        """The point `y` as `x` sees it. It is optional, and only `factor.between` needs it."""
        raise NotImplementedError


class Motion(enum.IntFlag):
    """Ways in which the whole world can move."""

    NONE = 0
    TRANSLATION = 1
    ROTATION = 2
    SCALE = 4
    RIGID = TRANSLATION | ROTATION
    SIMILARITY = RIGID | SCALE


class Space(Manifold):
    """A manifold whose methods take any batch axes after the components, of one rank in a call.

    Equal spaces are one type of variable. Subclasses are frozen dataclasses, and `str` gives the
    plural for messages.

    Attributes:
        noun: the default name of its variables.
        anchors: the motions of the world that holding one such variable rules out. A space that
            has any is a frame. If they include translation, a point starts with its position.
        is_position: a point of it that moves with the world is a position there, and no more.
        is_chart: its stored numbers are free, and `perturbed` adds to them `retract`'s first-order
            term. That is cheaper, and a zero step leaves even a rotation past a half turn as it is.
        is_opaque: its methods are a user's, and may read things that change.
    """

    noun: str
    anchors = Motion.NONE
    is_position = False
    is_chart = False
    is_opaque = False

    @property
    def world_dim(self) -> int | None:
        """The dimension of the world with which its points can move, if there is one."""
        return None

    @property
    def has_between(self) -> bool:
        return type(self).between is not Manifold.between

    def moved(self, x: Tensor, pose: Tensor, scale: float) -> Tensor:
        """`x` after the world has been scaled about its origin, and then moved by `pose`."""
        raise NotImplementedError

    def placed(self, x: Tensor, inverted: bool) -> Tensor:
        """`x`, or its inverse if it is a frame that is stored `inverted`. That is its own inverse."""
        return self.local(x, self.zero_step(x)) if inverted and self.anchors else x

    def accept(self, value: Any, what: str) -> Any:
        """A user's value in the form that `unpack` gives, with its tensors still the user's."""
        tensor = as_float_tensor(value, what)
        if tensor.shape[-1:] != (self.size,):
            raise GraphError(
                f"{what} must end in the axes {(self.size,)}; got {tuple(tensor.shape)}"
            )
        return tensor

    def normalized(self, x: Tensor) -> Tensor:
        """The point that a user's numbers stand for."""
        return x

    def unpack(self, x: Tensor) -> Any:
        """Points as a user gets them, with the components last."""
        return x.movedim(0, -1)

    def perturbed(self, x: Tensor, step: Tensor) -> Tensor:
        """`retract`, as far as derivatives at a zero step need it. See `is_chart`."""
        return self.retract(x, step)

    def magnitudes(self, x: Tensor) -> Tensor:
        """For each entry of a step, the size that times epsilon is lost in storing `x`."""
        return self.zero_step(x) + 1

    def zero_step(self, x: Tensor) -> Tensor:
        return x.new_zeros(self.tangent_size, *x.shape[1:])
