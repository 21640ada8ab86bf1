"""The op as standard ONNX nodes, for both of torch's exporters."""

from collections.abc import Callable
from typing import Any


def product(
    a: Any, b: Any, pick: Callable[[Any, list[int]], Any], node: Callable[[str, Any, Any], Any]
) -> Any:
    """`a[i+1] * b[i+2] - a[i+2] * b[i+1]`. `Mul` broadcasts as the op does."""
    following, last = [1, 2, 0], [2, 0, 1]
    return node(
        "Sub",
        node("Mul", pick(a, following), pick(b, last)),
        node("Mul", pick(a, last), pick(b, following)),
    )


def axis_of(dim: int | None, shape: Any) -> int:
    """`dim`, or what its absence means for a first input of `shape`, in which sizes may be unknown."""
    if dim is not None:
        return dim
    for axis, size in enumerate(shape or ()):
        if size == 3:
            return axis
        if not isinstance(size, int):
            break
    raise RuntimeError(
        f"cross: pass dim to export to ONNX, as the shape {shape} does not settle it"
    )
