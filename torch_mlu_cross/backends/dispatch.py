"""Takes a call to the back end that the thread named, or else to the best one for its tensors."""

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import _arguments
from . import aten, cpu
from .choice import BackendError, load, this_thread

# Below this many elements ATen finishes before our kernel has been launched. The bits are the same.
_SMALL = 1536
# Calls that have passed the checks, by all that the checks and the plan depend on. Doing both
# anew takes a fifth as long as 250,000 products.
_launches: dict[tuple[object, ...], cpu.Launch] = {}
_MAX_LAUNCHES = 4096


def run(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """The op's kernel for any device."""
    dim, shape = _arguments.check(a, b, dim)
    name = this_thread.name
    if name is None:
        if a.is_cpu:
            return run_on_cpu(a, b, dim)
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
    if is_small(a, b):
        try:
            return torch.cross(a, b, dim)
        except (RuntimeError, IndexError):
            pass  # Our own checks, further on, say it better.
    return run_on_cpu_kernel(a, b, dim)


def run_on_cpu_kernel(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    """Run dense CPU tensors on our kernel if it takes them, whatever the thread has named."""
    call = (dim, a.dtype, b.dtype, a.shape, b.shape, a.stride(), b.stride())
    launch = _launches.get(call)
    if launch is None:
        dim, shape = _arguments.check(a, b, dim)
        if not all(shape) or cpu.refusal(a.dtype, a.device):
            return aten.cross(a, b, dim)
        if len(_launches) >= _MAX_LAUNCHES:
            _launches.clear()
        launch = _launches[call] = cpu.Launch(a, b, dim, shape)
    return launch.cross(a, b)


def run_on_cpu_into(a: Tensor, b: Tensor, dim: int, out: Tensor) -> None:
    """Copy the product to `out`, which may overlap the inputs."""
    name = this_thread.name
    wanted = out.numel() >= _SMALL if name is None else name == "cpu"
    if wanted and not cpu.refusal(a.dtype, a.device):
        # A recorded graph replays this call on any tensors, and the kernel trusts its addresses.
        dim, shape = _arguments.check(a, b, dim)
        if out.shape == shape and out.dtype == a.dtype and cpu.can_fill(out, a, b):
            cpu.Launch(a, b, dim, shape, out.stride()).fill(out, a, b)
            increment_version(out)
            return
    out.copy_(run_on_cpu(a, b, dim))


def is_small(a: Tensor, b: Tensor, limit: int = _SMALL) -> bool:
    """Whether the result is sure to have fewer than `limit` elements, judged without a check."""
    m = a.numel()
    # Inputs that broadcast against each other can give a third of the product of their sizes.
    return m * b.numel() < 3 * limit or (m < limit and a.shape == b.shape)
