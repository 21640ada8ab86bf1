"""The `bangpy-sim` back end: the BANGPy kernel and its host code, on the simulator."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from ..bangpy_sim import cards, facade
from . import bangpy_host

_SOURCE = Path(__file__).parent.parent / "_bangpy_kernel.py"


def status() -> tuple[bool, str]:
    return True, f"a simulated {cards.current_tag()}, for checking and not for speed"


def refusal(dtype: torch.dtype, device: torch.device) -> str | None:
    return None if dtype in bangpy_host.DTYPES else bangpy_host.DTYPE_REFUSAL


def cross(a: Tensor, b: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    return build(cards.current_tag(), a.dtype).cross(a, b, dim)


@functools.cache
def build(target: str, dtype: torch.dtype) -> bangpy_host.Kernel:
    """The kernel for a simulated card."""
    return bangpy_host.Kernel(facade.bangpy, facade.load(_SOURCE), target, dtype)
