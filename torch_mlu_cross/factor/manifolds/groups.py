"""Lie groups of transforms, and the operations that their values share."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ... import _torch_internals
from ..errors import GraphError
from ..tensors import as_float_tensor
from . import so2, so3
from .protocol import Space

_Self = TypeVar("_Self", bound="Transform")


class LieGroup(Space):
    """Transforms of a world of `dim` dimensions. A step is one more, in the point's own frame.

    Attributes:
        value_type: the class in which users hold its points.
    """

    dim: int
    is_chart = True

    @property
    @abc.abstractmethod
    def value_type(self) -> type["Transform"]: ...

    @property
    def tangent_size(self) -> int:  # type: ignore[override]
        return self.size

    @property
    def world_dim(self) -> int:
        return self.dim

    @property
    def so(self) -> Any:
        """The module for its rotations."""
        return so2 if self.dim == 2 else so3

    @abc.abstractmethod
    def act(self, x: Tensor, points: Tensor) -> Tensor:
        """Take (dim, ...) points from the frame `x` to the world."""

    @abc.abstractmethod
    def perturbed(self, x: Tensor, step: Tensor) -> Tensor: ...

    def identity(self) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float64)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self.local(x, y)

    def accept(self, value: Any, what: str) -> "Transform":
        if is_list_of_transforms(value):
            value = self.value_type.stack([self.accept(one, what) for one in value])
        if not isinstance(value, Transform) or (
            group_of(value) is not self and group_of(value) != self
        ):
            wanted = f"{self.dim}-D {self.value_type.__name__}"
            raise GraphError(f"{what} must be a {wanted}, not a {_described(value)}")
        return value


class Transform:
    """A batch of rotations, poses or similarities. Each of its tensors is (..., components)."""

    __slots__ = ()
    # The tensors' names, in the constructor's order.
    _PARTS: ClassVar[tuple[str, ...]]
    phi: Tensor

    def __init_subclass__(cls) -> None:
        # Lets the values pass through `torch.vmap` and the other transforms.
        if "_PARTS" in vars(cls) and (pytree := _torch_internals.get("pytree")):
            pytree.register_pytree_node(cls, lambda x: (x._parts(), None), cls._from_leaves)

    @classmethod
    def stack(cls: type[_Self], poses: Sequence[_Self]) -> _Self:
        """Join values of one shape along a new first axis."""
        return cls(*(torch.stack([getattr(one, name) for one in poses]) for name in cls._PARTS))

    @property
    def dim(self) -> int:
        """2 or 3."""
        return 2 if self.phi.shape[-1] == 1 else 3

    @property
    def shape(self) -> torch.Size:
        """The batch axes."""
        return self.phi.shape[:-1]

    def vector(self) -> Tensor:
        """The stored numbers, in the order of every residual and covariance."""
        raise NotImplementedError

    def quaternion_wxyz(self) -> Tensor:
        """(..., 4). In 2-D it turns about z."""
        phi = self.phi if self.dim == 3 else torch.nn.functional.pad(self.phi, (2, 0))
        return torch.cat(so3.exp(phi.movedim(-1, 0))).movedim(0, -1)

    def quaternion_xyzw(self) -> Tensor:
        """(..., 4). In 2-D it turns about z."""
        return self.quaternion_wxyz().roll(-1, -1)

    def rotation_matrix(self) -> Tensor:
        """R, (..., dim, dim)."""
        so = self._group().so
        return so.matrix(so.exp(self.phi.movedim(-1, 0))).movedim((0, 1), (-2, -1))

    def inverse(self: _Self) -> _Self:
        """The transform that undoes this one."""
        group, packed = self._group(), pack(self)
        return group.unpack(group.local(packed, torch.zeros_like(packed)))

    def transform(self, points: Any) -> Tensor:
        """Take (..., dim) points from this frame to the world's."""
        points, group = as_float_tensor(points, "points", self.phi), self._group()
        if points.shape[-1:] != (self.dim,):
            raise GraphError(
                f"a {self.dim}-D {group.noun} cannot move points of {tuple(points.shape)}"
            )
        return group.act(*_aligned(self.vector(), points)).movedim(0, -1)

    def to(self: _Self, *args: Any, **kwargs: Any) -> _Self:
        """As `Tensor.to`."""
        return self._map(lambda part: part.to(*args, **kwargs))

    def detach(self: _Self) -> _Self:
        """As `Tensor.detach`."""
        return self._map(Tensor.detach)

    def __add__(self: _Self, other: _Self) -> _Self:
        group = self._group()
        return group.unpack(group.retract(*self._with(other)))

    def __sub__(self: _Self, other: _Self) -> _Self:
        group, (own, others) = self._group(), self._with(other)
        return group.unpack(group.local(others, own))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"a single {self._group().noun} has no length")
        return self.shape[0]

    def __getitem__(self: _Self, key: Any) -> _Self:
        key = (*(key if isinstance(key, tuple) else (key,)), slice(None))
        # The parts have one shape and dtype already, so there is nothing to check.
        kind = self._group().value_type
        return kind._from_leaves([part[key] for part in self._parts()], None)  # type: ignore[return-value]

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}={getattr(self, name)}" for name in self._PARTS)
        return f"{self._group().value_type.__name__}({parts})"

    def _group(self) -> LieGroup:
        raise NotImplementedError

    def _parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._PARTS]

    def _map(self, function: Callable[[Tensor], Tensor]) -> Any:
        return self._group().value_type(*map(function, self._parts()))

    def _with(self, other: "Transform") -> list[Tensor]:
        group = self._group()
        if not isinstance(other, group.value_type):
            name = group.value_type.__name__
            raise TypeError(f"a {name} combines with a {name}, not a {type(other).__name__}")
        if other.dim != self.dim:
            raise GraphError(
                f"a {self.dim}-D {group.noun} cannot combine with a {other.dim}-D {group.noun}"
            )
        return _aligned(self.vector(), other.vector())

    @classmethod
    def _from_leaves(cls, leaves: Any, context: None) -> "Transform":
        # torch also rebuilds trees from things that are no tensors, such as `in_dims`.
        value = object.__new__(cls)
        for name, leaf in zip(cls._PARTS, leaves, strict=True):
            setattr(value, name, leaf)
        return value


def group_of(value: Transform) -> LieGroup:
    return value._group()


def parts_of(value: Transform) -> list[Tensor]:
    return value._parts()


def from_parts(kind: type[Transform], parts: Iterable[Tensor]) -> Transform:
    """Without the constructor's checks, for tensors that are known to fit."""
    return kind._from_leaves(parts, None)


def pack(value: Transform) -> Tensor:
    """The stored numbers, with the components first."""
    return value.vector().movedim(-1, 0)


def is_list_of_transforms(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Transform)


def broadcast_parts(*parts: Tensor) -> list[Tensor]:
    """Tensors of (..., components) with one batch shape and one dtype."""
    batch, dtype = tuple(parts[0].shape[:-1]), parts[0].dtype
    if all(part.dtype is dtype and part.shape[:-1] == batch for part in parts[1:]):
        return list(parts)
    for part in parts[1:]:
        batch = batch if part.shape[:-1] == batch else _common_shape(batch, part.shape[:-1])
        dtype = torch.promote_types(dtype, part.dtype)
    return [(x if x.shape[:-1] == batch else x.expand(*batch, -1)).to(dtype) for x in parts]


def _aligned(a: Tensor, b: Tensor) -> list[Tensor]:
    return [x.movedim(-1, 0) for x in broadcast_parts(a, b)]


def _common_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    pairs = list(zip(*((1,) * (rank - len(x)) + tuple(x) for x in (a, b)), strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        raise GraphError(f"the batch shapes {tuple(a)} and {tuple(b)} do not broadcast")
    return tuple(n if m == 1 else m for m, n in pairs)


def _described(value: Any) -> str:
    name = type(value).__name__
    return f"{value.dim}-D {name}" if isinstance(value, Transform) else name
