"""Takes a call to the back end that the thread named, or else to the best one for its tensors."""

import math

from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _arguments
from . import aten, cpu
from .choice import BackendError, load, this_thread

# Below this many elements ATen finishes before our kernel has been launched. The bits are the same.
_SMALL = 3072
# Calls that have passed the checks, by all that the checks and the plan depend on. Doing both
# anew takes a fifth as long as 250,000 products.
_launches: dict[tuple[object, ...], cpu.Launch] = {}
_MAX_LAUNCHES = 512


def run(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """The op's kernel for any device."""
    dim, shape = _arguments.check(a, b, dim)
    name = this_thread.name
    if name is None:
        if a.is_cpu:
            return run_automatically_on_cpu(a, b, dim)
        on_bangpy = a.device.type == "mlu" and not load("bangpy").refusal(a.dtype, a.device)
        return load("bangpy" if on_bangpy else "aten").cross(a, b, dim, shape)
    backend = load(name)
    if reason := backend.refusal(a.dtype, a.device):
        raise BackendError(f"the {name!r} back end cannot take {a.dtype} on {a.device}: {reason}")
    return backend.cross(a, b, dim, shape)


def run_on_cpu(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """`run` for dense CPU tensors."""
    if dim is None or this_thread.name is not None:
        return run(a, b, dim)
    return run_automatically_on_cpu(a, b, dim)


def run_automatically_on_cpu(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """Run dense CPU tensors on the faster kernel, whatever the thread has named."""
    if is_small(a, b):
        try:
            return aten.cross(a, b, dim)
        except (RuntimeError, IndexError):
            pass  # Our own checks, below, say it better.
    call = (dim, a.dtype, b.dtype, a.shape, b.shape, a.stride(), b.stride())
    launch = _launches.get(call)
    if launch is None:
        dim, shape = _arguments.check(a, b, dim)
        if not _suits_cpu_kernel(a, shape):
            return aten.cross(a, b, dim)
        if len(_launches) >= _MAX_LAUNCHES:
            _launches.clear()
        launch = _launches[call] = cpu.Launch(a, b, dim, shape)
    return launch.cross(a, b)


def run_on_cpu_into(a: Tensor, b: Tensor, dim: int, out: Tensor) -> None:
    """Copy the product to `out`, which may overlap the inputs."""
    name = this_thread.name
    on_kernel = (
        _suits_cpu_kernel(a, out.shape)
        if name is None
        else name == "cpu" and not cpu.refusal(a.dtype, a.device)
    )
    if on_kernel:
        # A recorded graph replays this call on any tensors, and the kernel trusts its addresses.
        dim, shape = _arguments.check(a, b, dim)
        if out.shape == shape and out.dtype == a.dtype and cpu.can_fill(out, a, b):
            cpu.Launch(a, b, dim, shape, out.stride()).fill(out, a, b)
            increment_version(out)
            return
    out.copy_(run_on_cpu(a, b, dim))


def is_small(a: Tensor, b: Tensor) -> bool:
    """Whether the result is sure to be too small for our kernel, judged without a check."""
    m, n = a.numel(), b.numel()
    # Inputs that broadcast against each other can give m * n / 3 elements.
    return m * n < 3 * _SMALL or (m < _SMALL and a.shape == b.shape)


def _suits_cpu_kernel(a: Tensor, shape: tuple[int, ...]) -> bool:
    return math.prod(shape) >= _SMALL and not cpu.refusal(a.dtype, a.device)
