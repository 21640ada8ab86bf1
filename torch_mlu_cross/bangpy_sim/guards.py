"""The rules of the subset that depend on values, which `compiler` calls from inside the kernel."""

from .buffers import Buffer
from .core import kernel_site, running
from .errors import SimulationError


def buffer_parameter(name: str, annotation: object, value: object) -> None:
    """`annotation` is the scope that `ty.Buffer` was given, or `ty.Buffer` itself if it is bare."""
    scope = "gdram" if annotation == "global" else "nram"
    if not isinstance(value, Buffer) or value.scope != scope:
        raise SimulationError(
            f"the parameter {name!r} takes a buffer in {scope.upper()}: one in GDRAM is annotated "
            'ty.Buffer("global"), and one in NRAM ty.Buffer("nram") or ty.Buffer'
        )


def strided_slice(start: int | None, stop: int | None, step: int) -> slice:
    """On one core, a place in the source can only see two lengths by way of a loop."""
    length = len(range(start or 0, 2**31 if stop is None else stop, step))
    if running.get().slice_lengths.setdefault(kernel_site(), length) != length:
        raise SimulationError(
            "a strided slice whose length depends on a loop variable is outside the subset"
        )
    return slice(start, stop, step)
