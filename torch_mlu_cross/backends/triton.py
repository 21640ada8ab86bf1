"""The `triton` back end. It has never run on a GPU or an MLU, so it is only ever chosen by name."""

import functools
import importlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import axes, vendor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
BLOCK, MAX_RANK = 1024, 4
# From this step up, a component's run fills a warp's load by itself.
PACKED_STEPS = range(1, 32)
_NARROW = 2**31 - BLOCK


def status() -> tuple[bool, str]:
    kernels = _kernels()
    if isinstance(kernels, str):
        return False, kernels
    if kernels.INTERPRETED:
        if not _interpreter_works():
            return False, (
                f"the interpreter of Triton {kernels.VERSION} gives wrong results with NumPy "
                f"{np.__version__}; use Triton 3.2 or later"
            )
        return True, f"Triton {kernels.VERSION}, in its interpreter"
    if torch.cuda.is_available() or vendor.card_count():
        return True, f"Triton {kernels.VERSION}, untested on real devices"
    return (
        False,
        f"Triton {kernels.VERSION} finds no GPU or MLU; TRITON_INTERPRET=1 runs it on the CPU",
    )


def refusal(dtype: torch.dtype, device: torch.device) -> str | None:
    kernels = _kernels()
    if isinstance(kernels, str):
        return kernels
    if dtype not in DTYPES:
        return "it has kernels for float16, bfloat16, float32 and float64"
    if device.type in ("cuda", "mlu") or (device.type == "cpu" and kernels.INTERPRETED):
        return None
    return "it takes cuda and mlu tensors, and CPU ones under TRITON_INTERPRET=1"


def cross(a: Tensor, b: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    out = a.new_empty(shape)
    if out.numel():
        # Triton launches on the current device's current stream. Its interpreter is NumPy.
        current = (
            np.errstate(all="ignore")
            if a.is_cpu
            else torch.get_device_module(a.device).device(a.device)
        )
        with current:
            _launch(a.expand(shape), b.expand(shape), out, dim)
    return out


def _launch(a: Tensor, b: Tensor, out: Tensor, dim: int) -> None:
    kernels, operands = _kernels(), (a, b, out)
    assert not isinstance(kernels, str)
    count, step = out.numel(), math.prod(out.shape[dim + 1 :])
    if step in PACKED_STEPS and all(x.is_contiguous() for x in operands):
        _on_grid(kernels.packed, count, out.device)(*operands, count, STEP=step)
        return
    batch = axes.merged_batch_axes(out.shape, dim, tuple(x.stride() for x in operands))[::-1]
    if len(batch) > MAX_RANK:
        shortest = min(
            (k for k, n in enumerate(out.shape) if k != dim and n > 1), key=out.shape.__getitem__
        )
        for parts in zip(*(x.split(1, shortest) for x in operands), strict=True):
            _launch(parts[0], parts[1], parts[2], dim)
        return
    reach = max(sum(n * s for n, s in zip(x.shape, x.stride(), strict=True)) for x in operands)
    numbers = [number for axis in batch for number in (axis.size, *axis.strides)]
    _on_grid(kernels.strided, count // 3, out.device)(
        *operands,
        count // 3,
        *(x.stride(dim) for x in operands),
        *numbers,
        *[0] * (4 * MAX_RANK - len(numbers)),
        RANK=len(batch),
        WIDE=reach >= _NARROW,
    )


def _on_grid(kernel: Any, lanes: int, device: torch.device) -> Callable[..., object]:
    """The kernel with its grid and options: on a GPU, a program for each block of lanes."""
    programs = blocks = -(-lanes // BLOCK)
    options = {"BLOCK": BLOCK, "enable_fp_fusion": True}
    if device.type == "mlu":
        # The driver takes 65,535 programs at most. torch_mlu's own Triton kernel starts one for
        # each core, of one warp.
        programs = min(blocks, vendor.core_count(device.index or 0))
        options["num_warps"] = 1
    return functools.partial(kernel[(programs,)], CAPPED=programs < blocks, **options)


@functools.cache
def _interpreter_works() -> bool:
    """That of Triton 3.1 stores nothing under NumPy 2, and raises no error."""

    def probe() -> bool:
        x, y, z = torch.eye(3, device="cpu")
        out = torch.zeros_like(z)
        _launch(x, y, out, 0)
        return out.equal(z)

    # The caller may be inside a `torch.func` transform, where new tensors have no storage.
    with ThreadPoolExecutor(1) as plain_thread:
        return plain_thread.submit(probe).result()


@functools.cache
def _kernels() -> ModuleType | str:
    """The `triton_kernels` module, or why it cannot be had."""
    try:
        return importlib.import_module(f"{__package__}.triton_kernels")
    except ImportError as error:
        return f'Triton does not import ({error}); pip install ".[triton]" brings it'
