"""What a factor is: a `Model` that computes residuals, applied to variables and data."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from . import noise
from .errors import GraphError
from .losses import Loss
from .pose import Pose
from .tensors import as_float_tensor
from .variables import Kind, Variables


@dataclass(frozen=True)
class Model:
    """The computation that like factors share.

    Its functions take the variables and then the data, each with its own axes first and then
    (graphs, factors). Poses are laid out as in `rigid`.

    Attributes:
        key: factors with equal names and keys are evaluated as one batch.
        residual: gives (m, graphs, factors).
        linearize: gives that and its Jacobian by the variables' steps, (m, their sizes summed,
            graphs, factors), in a tensor of its own. Left out, autograd does it.
        symmetry: the motions of the whole world that leave the residual alone.
        opaque: the residual may use tensors that are not among its arguments.
        check: "clearance" or "limit", and a function that gives each factor's, for the result.
    """

    name: str
    residual: Callable[..., Tensor] = field(compare=False)
    linearize: Callable[..., tuple[Tensor, Tensor]] | None = field(default=None, compare=False)
    symmetry: Literal["none", "rigid", "similarity", "unknown"] = "none"
    key: Hashable = None
    opaque: bool = False
    check: tuple[str, Callable[..., Tensor]] | None = field(default=None, compare=False)


class Factors:
    """One factor or a row of like ones, made by a function such as `between`.

    `Graph.add` takes it and returns the graph's own copy, by which it can be updated.
    """

    def __init__(
        self,
        model: Model,
        variables: Sequence[Variables],
        size: int | None,
        data: Mapping[str, tuple[Any, Kind | tuple[int, ...] | None]],
    ) -> None:
        """`data` has each value with what one factor takes: a pose, a shape, or None for any."""
        self._model, self._variables, self._size = model, tuple(variables), size
        self._expected = {name: expected for name, (_, expected) in data.items()}
        self._data = {name: self._accept(name, value) for name, (value, _) in data.items()}
        # Plain numbers have no say in the graph's dtype.
        self._typed = {
            name for name, (value, _) in data.items() if isinstance(value, Tensor | Pose)
        }
        try:
            self._shape = np.broadcast_shapes(*(v.shape for v in variables))
        except ValueError:
            shapes = " and ".join(str(v.shape) for v in variables)
            raise GraphError(f"{model.name}: variables of shapes {shapes} do not pair up") from None
        self._noise: noise.Noise | None = None
        self._loss: Loss | None = None
        self._trusted = np.zeros(self._shape, bool)
        self._hard = False
        self._captured: dict[str, Any] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        """() or (n,)."""
        return self._shape

    @property
    def variables(self) -> tuple[Variables, ...]:
        """For each argument of the factor, the variables that fill it."""
        return tuple(
            Variables(v._table, np.broadcast_to(v._index, self._shape)) for v in self._variables
        )

    def update(self, **changes: Any) -> None:
        """Replace data, by the names that made the factors, or the noise, by its form.

        The graph keeps its analysis, so solving it again is cheaper than building it anew.
        """
        unknown = set(changes) - set(self._data) - set(noise.FORMS)
        if unknown:
            known = ", ".join([*self._data, *noise.FORMS])
            raise GraphError(f"{self._model.name} has no {min(unknown)!r}; it has {known}")
        data = {name: self._accept(name, changes[name]) for name in changes if name in self._data}
        if self._size is None:
            raise GraphError("update the factors that Graph.add returned")
        self._noise = noise.choose(self._size, **changes) or self._noise
        self._data = self._data | data

    def __repr__(self) -> str:
        return f"<Factors {self._shape}: {self._model.name}>"

    def _accept(self, name: str, value: Any) -> Pose | Tensor:
        expected, what = self._expected[name], f"{self._model.name}: {name}"
        if isinstance(expected, Kind):
            if not isinstance(value, Pose) or value.dim != expected.dim:
                got = f"{value.dim}-D Pose" if isinstance(value, Pose) else type(value).__name__
                raise GraphError(f"{what} must be a {expected.dim}-D Pose, not a {got}")
            return value
        if expected is None and isinstance(value, Pose | Tensor):
            return value
        tensor = as_float_tensor(value, what)
        if expected and tensor.shape[-len(expected) :] != expected:
            raise GraphError(f"{what} must end in the axes {expected}; got {tuple(tensor.shape)}")
        return tensor


def kind_of(
    variables: Variables, what: str, is_pose: bool | None = None, dim: int | None = None
) -> Kind:
    """The kind of a factor's argument, which must be as asked."""
    if not isinstance(variables, Variables):
        raise GraphError(f"{what} must be variables of a graph, not a {type(variables).__name__}")
    kind = variables._table.kind
    if is_pose not in (None, kind.is_pose) or dim not in (None, kind.dim):
        wanted = Kind(bool(is_pose), dim) if dim else "poses" if is_pose else "vectors"
        raise GraphError(f"{what} must be {wanted}, not {kind}")
    return kind


def blocks(rows: Sequence[Sequence[Tensor | int]], like: Tensor) -> Tensor:
    """A Jacobian from blocks that are (rows, columns, ...). A number is so many zero columns."""
    heights = [next(len(x) for x in row if isinstance(x, Tensor)) for row in rows]
    width = sum(x if isinstance(x, int) else x.shape[1] for x in rows[0])
    whole = like.new_zeros(sum(heights), width, *like.shape[-2:])
    for band, row in zip(whole.split(heights), rows, strict=True):
        start = 0
        for block in row:
            if isinstance(block, Tensor):
                band[:, start : start + block.shape[1]] = block
            start += block if isinstance(block, int) else block.shape[1]
    return whole


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    """A matrix (m, k, ...) times a vector (k, ...)."""
    return torch.sum(matrix * vector, 1)
