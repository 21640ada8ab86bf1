"""What `torch.cross` asks of its arguments: its exception types, with the shapes in each text."""

import torch
from torch import Tensor

from . import _torch_internals as internals
from ._warn import warn_caller

_DTYPES = frozenset(
    {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.complex64, torch.complex128}
)

Shape = tuple[int, ...]


def default_dim(a: Shape, b: Shape) -> int:
    """The axis that a missing `dim` means: the first of size 3 in the first input."""
    candidates: list[int] = []
    for axis, size in enumerate(a):
        if _already_three(size) if candidates else size == 3:
            candidates.append(axis)
    if not candidates:
        raise RuntimeError(f"cross: no dimension of size 3 in input {_shapes(a, b)}")
    if len(candidates) > 1:
        warn_caller(
            f"cross: dim was not given and axes {candidates} of shape {tuple(a)} all have size 3. "
            f"Taking dim={candidates[0]}, as torch.cross does; pass dim to choose."
        )
    return candidates[0]


def check_shapes(a: Shape, b: Shape, dim: int) -> tuple[int, Shape]:
    """Return `dim` counted from the front, and the shape of the result."""
    rank = len(a)
    if rank != len(b):
        raise RuntimeError(f"cross: inputs must have the same number of dimensions {_shapes(a, b)}")
    if rank == 0:
        raise IndexError(f"cross: dim is {dim} but the tensor has no dimensions {_shapes(a, b)}")
    if not -rank <= dim < rank:
        raise IndexError(
            f"cross: Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim}) {_shapes(a, b)}"
        )
    if a[dim] != 3 or b[dim] != 3:
        raise RuntimeError(
            f"cross: inputs dimension {dim} must have length 3. "
            f"Got {a[dim]} and {b[dim]} {_shapes(a, b)}"
        )
    shape = []
    for axis, (m, n) in enumerate(zip(a, b, strict=True)):
        if (m == n) is not True and not (_surely_one(m) or _surely_one(n)):
            _require_match(a, b, axis)
        shape.append(n if _surely_one(m) else m)
    return dim % rank, tuple(shape)


def check(a: Tensor, b: Tensor, dim: int | None) -> tuple[int, Shape]:
    """Run every check in torch's order. Returns what `check_shapes` does."""
    a_shape, b_shape = a.shape, b.shape
    if a.layout != torch.strided or b.layout != torch.strided:
        raise NotImplementedError(
            f"cross: inputs must be dense, got {a.layout} and {b.layout} "
            f"{_shapes(a_shape, b_shape)}"
        )
    checked = check_shapes(a_shape, b_shape, default_dim(a_shape, b_shape) if dim is None else dim)
    if a.dtype not in _DTYPES:
        raise NotImplementedError(
            f"\"cross\" not implemented for '{_aten_name(a.dtype)}' {_shapes(a_shape, b_shape)}"
        )
    if a.dtype != b.dtype:
        raise RuntimeError(
            f"cross: expected scalar type {_aten_name(a.dtype)} but found {_aten_name(b.dtype)} "
            f"{_shapes(a_shape, b_shape)}"
        )
    if a.device != b.device:
        raise RuntimeError(
            f"cross: Expected all tensors to be on the same device, got {a.device} and {b.device} "
            f"{_shapes(a_shape, b_shape)}"
        )
    return checked


def _require_match(a: Shape, b: Shape, axis: int) -> None:
    def message() -> str:
        return (
            f"cross: The size of tensor a ({a[axis]}) must match the size of tensor b "
            f"({b[axis]}) at non-singleton dimension {axis} {_shapes(a, b)}"
        )

    # Where both sizes depend on data, this becomes an assertion in the traced graph.
    if check := internals.get("check"):
        check(a[axis] == b[axis], message)
    elif a[axis] != b[axis]:
        raise RuntimeError(message())


def _already_three(size: int) -> bool:
    if isinstance(size, int):
        return size == 3
    # Asking a dynamic size would bar it from being 3, for the sake of a warning alone.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(size == 3)


def _surely_one(size: int) -> bool:
    if isinstance(size, int):
        return size == 1
    # A size that depends on data, such as a mask's count, cannot be compared while tracing.
    from torch.fx.experimental import symbolic_shapes

    decide = getattr(symbolic_shapes, "guard_or_false", None)
    return (decide or symbolic_shapes.guard_size_oblivious)(size == 1)


def _shapes(a: Shape, b: Shape) -> str:
    return f"(shapes {tuple(a)} and {tuple(b)})"


def _aten_name(dtype: torch.dtype) -> str:
    """The name in torch's own messages: `Float` for float32."""
    legacy_type = torch.empty(0, dtype=dtype, device="meta").type()
    return legacy_type.rpartition(".")[2].removesuffix("Tensor")
