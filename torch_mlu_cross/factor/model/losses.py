"""Robust losses. A factor whose whitened residual has squared norm s costs `rho(s) / 2`."""

import abc
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import GraphError
from .closures import Captured, UserFunction
from .feed import Format


class Loss(abc.ABC):
    @abc.abstractmethod
    def _rho(self, square: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def _slope(self, square: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _ScaledLoss(Loss):
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.scale, int | float) or not 0 < self.scale < math.inf:
            raise GraphError(f"a loss's scale must be a positive number, not {self.scale!r}")


class Huber(_ScaledLoss):
    """Quadratic up to `scale` sigmas, and linear beyond."""

    def _rho(self, square: Tensor) -> Tensor:
        knee = self.scale**2
        beyond = 2 * self.scale * square.clamp(min=knee).sqrt() - knee
        return torch.where(square <= knee, square, beyond)

    def _slope(self, square: Tensor) -> Tensor:
        return self.scale * square.clamp(min=self.scale**2).rsqrt()


class Cauchy(_ScaledLoss):
    """`scale**2 * log(1 + s / scale**2)`: the pull of a residual fades beyond `scale` sigmas."""

    def _rho(self, square: Tensor) -> Tensor:
        return self.scale**2 * (square / self.scale**2).log1p()

    def _slope(self, square: Tensor) -> Tensor:
        return 1 / (1 + square / self.scale**2)


class GemanMcClure(_ScaledLoss):
    """`s / (1 + s / scale**2)`: no residual costs more than `scale**2 / 2`."""

    def _rho(self, square: Tensor) -> Tensor:
        return square / (1 + square / self.scale**2)

    def _slope(self, square: Tensor) -> Tensor:
        return (1 + square / self.scale**2) ** -2


class Tukey(_ScaledLoss):
    """`scale**2 / 3 * (1 - (1 - s / scale**2)**3)`: beyond `scale` sigmas a residual has no pull."""

    def _rho(self, square: Tensor) -> Tensor:
        # Expanded, so that a small square keeps its digits.
        share = (square / self.scale**2).clamp(max=1)
        return self.scale**2 * share * (1 - share * (1 - share / 3))

    def _slope(self, square: Tensor) -> Tensor:
        return (1 - square / self.scale**2).clamp(min=0) ** 2


class DynamicCovarianceScaling(_ScaledLoss):
    """Multiplies a residual by `min(1, 2 Phi / (Phi + s))`, where Phi is `scale**2`."""

    def _rho(self, square: Tensor) -> Tensor:
        phi = self.scale**2
        return torch.where(square <= phi, square, phi * (3 * square - phi) / (phi + square))

    def _slope(self, square: Tensor) -> Tensor:
        return (2 / (1 + square / self.scale**2)).clamp(max=1) ** 2


@dataclass(frozen=True)
class CustomLoss(Loss):
    """A user's `rho`, which acts on each entry of a tensor."""

    function: UserFunction
    captured: Captured = field(compare=False)

    def _rho(self, square: Tensor) -> Tensor:
        found = self.function.call(square)
        if not isinstance(found, Tensor) or found.shape != square.shape:
            raise GraphError(
                f"the loss {self.function.name} must return a tensor of the shape that it is given"
            )
        return found.to(square.dtype)

    def _slope(self, square: Tensor) -> Tensor:
        return torch.func.grad(lambda s: self._rho(s).sum())(square)


def rho(loss: Loss, square: Tensor) -> Tensor:
    return loss._rho(square)


def slope(loss: Loss, square: Tensor) -> Tensor:
    """d rho / ds, the weight of the factor in a linearisation."""
    return loss._slope(square)


def accept(loss: Any, form: Format) -> Loss | None:
    """What a user gave as a loss, checked."""
    if loss is None or isinstance(loss, Loss):
        return loss
    if not callable(loss) or isinstance(loss, type):
        raise GraphError(
            f"loss must be one such as Huber(scale), or a function of the square, not {loss!r}"
        )
    function = UserFunction(loss)
    custom = CustomLoss(function, function.captured())
    with torch.inference_mode(False), torch.no_grad():
        squares = torch.tensor([[0, 0.01, 1, 10, 100]], dtype=form.dtype).to(form.device)
        values, slopes = (f(custom, squares).cpu()[0].tolist() for f in (rho, slope))
    for square, value, rate in zip(squares.cpu()[0].tolist(), values, slopes, strict=True):
        if not (0 <= value < math.inf and 0 <= rate < math.inf):
            raise GraphError(
                f"a loss and its slope must be finite and not negative, but at a square of "
                f"{square:g} {function.name} is {value:g} with the slope {rate:g}"
                + ("; clamp what goes into the unused side of a where" if math.isnan(rate) else "")
            )
    return custom
