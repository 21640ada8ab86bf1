"""The `aten` back end: torch's own kernel, for every device and dtype that torch supports."""

import torch
from torch import Tensor

# True while `accelerate()` has replaced torch's CPU kernel.
overridden = False


def status() -> tuple[bool, str]:
    return True, "torch's own kernel, on any device"


def refusal(dtype: torch.dtype, device: torch.device) -> str | None:
    return None


def cross(a: Tensor, b: Tensor, dim: int, shape: tuple[int, ...] = ()) -> Tensor:
    if overridden and a.is_cpu:
        # The `out=` overload has a kernel of its own, which is still torch's.
        return torch.linalg.cross(a, b, dim=dim, out=a.new_empty(0))
    # Some devices return the first input's memory format, and the fake rule promises contiguous.
    return torch.linalg.cross(a, b, dim=dim).contiguous()
