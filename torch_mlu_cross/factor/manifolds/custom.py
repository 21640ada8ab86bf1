"""A user's manifold, written for one point, as a `Space`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._slots import declared_slots
from ..errors import GraphError
from .protocol import Manifold, Space


def as_space(manifold: Any) -> Space:
    """A built-in manifold as it is, or a user's, checked and batched."""
    if isinstance(manifold, Space):
        return manifold
    if not isinstance(manifold, Manifold):
        raise GraphError(
            f"expected a manifold, such as SO3 or an instance of your own, not {manifold!r}"
        )
    name = type(manifold).__name__
    size, tangent_size = (getattr(manifold, one, None) for one in ("size", "tangent_size"))
    if not (isinstance(size, int) and isinstance(tangent_size, int) and 0 < tangent_size <= size):
        raise GraphError(
            f"{name} needs a size and a tangent_size, whole numbers with 0 < tangent_size <= size; "
            f"got {size!r} and {tangent_size!r}"
        )
    space = CustomSpace(manifold)
    space.identity()
    return space


@dataclass(frozen=True, eq=False)
class CustomSpace(Space):
    """Instances of a user's class are one type of variable if their attributes are equal."""

    manifold: Manifold
    is_opaque = True

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.manifold.size

    @property
    def tangent_size(self) -> int:  # type: ignore[override]
        return self.manifold.tangent_size

    @property
    def noun(self) -> str:  # type: ignore[override]
        return type(self.manifold).__name__.lower()

    @property
    def has_between(self) -> bool:
        return type(self.manifold).between is not Manifold.between

    def identity(self) -> Tensor:
        return self._checked("identity", self.manifold.identity(), self.size).double()

    def retract(self, x: Tensor, step: Tensor) -> Tensor:
        return self._mapped("retract", self.size, x, step)

    def local(self, x: Tensor, y: Tensor) -> Tensor:
        return self._mapped("local", self.tangent_size, x, y)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self._mapped("between", self.size, x, y)

    def magnitudes(self, x: Tensor) -> Tensor:
        """|d local(x, y) / dy| |x|: the step that a relative change of each stored number makes."""
        step, pull = torch.func.vjp(lambda y: self.local(x, y), x)[:2]
        rows = torch.eye(len(step), dtype=x.dtype, device=x.device)
        jacobian = torch.vmap(pull)(rows[..., None, None].expand(-1, *step.shape))[0]
        return (jacobian * x).abs().sum(1)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CustomSpace):
            return False
        return self.manifold is other.manifold or self._key() == other._key()

    def __hash__(self) -> int:
        return hash(type(self.manifold).__name__)

    def __str__(self) -> str:
        return f"points of {type(self.manifold).__name__}"

    def _key(self) -> tuple[type, Any]:
        manifold = self.manifold
        slots = {
            name: getattr(manifold, name, None)
            for base in type(manifold).__mro__
            for name in declared_slots(base)
        }
        return type(manifold), _comparable(vars(manifold) | slots)

    def _mapped(self, name: str, size: int, a: Tensor, b: Tensor) -> Tensor:
        method = getattr(self.manifold, name)
        batch = torch.broadcast_tensors(a[0], b[0])[0].shape
        rows = (x.expand(-1, *batch).reshape(len(x), -1).T for x in (a, b))
        if not batch.numel():
            return a.new_zeros(size, *batch)
        found = torch.vmap(lambda x, y: self._checked(name, method(x, y), size))(*rows)
        return found.T.reshape(size, *batch).to(a.dtype)

    def _checked(self, method: str, value: Any, size: int) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != (size,):
            got = tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            name = type(self.manifold).__name__
            raise GraphError(f"{name}.{method} must return a tensor of shape {(size,)}, not {got}")
        return value


def _comparable(value: Any) -> Any:
    """With lists in place of tensors and arrays, whose `==` gives no single answer."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    return (value.shape, value.tolist()) if hasattr(value, "tolist") else value
