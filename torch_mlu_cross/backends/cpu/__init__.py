"""The `cpu` back end: vectorised Numba kernels on torch's thread pool, with torch's exact bits.

`layout` turns shapes and strides into loops, `rounding` asks torch how it rounds, `kernel` and
`vector_ir` compile one variant for the two, and `system` runs it. Numba loads on first use.
"""

import functools
import importlib
import os
import struct
import threading
from types import ModuleType

import torch
from torch import Tensor

from .. import axes
from . import layout, rounding, system

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_ADDRESSES = struct.Struct("3P")
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A DataLoader worker forked in the middle of a compilation would inherit Numba's locks, held.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,  # type: ignore[attr-defined]
    )


def status() -> tuple[bool, str]:
    compiler = _compiler()
    if isinstance(compiler, str):
        return False, compiler
    threads = (
        f"{torch.get_num_threads()} of torch's threads"
        if system.has_thread_pool()
        else "one thread (this torch has no torch_parallel_for)"
    )
    return True, f"Numba {compiler.NUMBA_VERSION}, {threads}"


@functools.cache
def refusal(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it runs on CPU tensors"
    if dtype not in DTYPES:
        return "it has kernels for float16, bfloat16, float32 and float64"
    compiler = _compiler()
    if isinstance(compiler, str):
        return compiler
    if dtype == torch.float16 and not compiler.converts_float16():
        return "this processor has no float16 conversions"
    if rounding.fused_product(dtype) is None:
        return "this build of torch rounds in a way that the kernel cannot reproduce"
    return None


def cross(a: Tensor, b: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    return Launch(a, b, dim, shape).cross(a, b) if all(shape) else a.new_empty(shape)


def can_fill(out: Tensor, a: Tensor, b: Tensor) -> bool:
    """Whether `out` has elements, and is clear of the inputs and of itself."""
    start, end = _byte_range(out)
    clear = all(last <= start or end <= first for first, last in map(_byte_range, (a, b)))
    return clear and out.numel() > 0 and layout.is_free_of_overlap(out.shape, out.stride())


class Launch:
    """A kernel and its loops, for any inputs with the dtype, shapes and strides of `a` and `b`.

    The inputs have been checked and the result is not empty. It is contiguous unless
    `out_strides` says otherwise.
    """

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        dim: int,
        shape: axes.Ints,
        out_strides: axes.Ints | None = None,
    ) -> None:
        out_strides = out_strides or axes.contiguous_strides(shape)
        strides = (
            axes.broadcast_strides(a.shape, a.stride()),
            axes.broadcast_strides(b.shape, b.stride()),
            out_strides,
        )
        block, runs, grain, table = layout.plan(shape, dim, strides, a.element_size())
        compiler, fused = _compiler(), rounding.fused_product(a.dtype)
        assert not isinstance(compiler, str)
        with _compiling:
            kernel = compiler.build(str(a.dtype).removeprefix("torch."), fused, block)
        self._table = table.tobytes()
        self._allocate = system.allocator(shape, out_strides, a.dtype)
        self._run = system.parallel_for(runs, grain, kernel.address)

    def cross(self, a: Tensor, b: Tensor) -> Tensor:
        """The product in a new tensor."""
        out = self._allocate()
        self.fill(out, a, b)
        return out

    def fill(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        """Write the product to `out`, for which `can_fill` holds."""
        if self._run(_ADDRESSES.pack(a.data_ptr(), b.data_ptr(), out.data_ptr()) + self._table):
            raise RuntimeError("cross: torch_parallel_for failed")


@functools.cache
def _compiler() -> ModuleType | str:
    """The `kernel` module, or why it cannot be used."""
    try:
        with _compiling:
            compiler = importlib.import_module(f"{__name__}.kernel")
    except ImportError as error:
        return f"Numba does not import ({error})"
    return "NUMBA_DISABLE_JIT is set" if compiler.JIT_DISABLED else compiler


def _byte_range(x: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
