"""The native services that the CPU kernel uses: torch's thread pool, its allocator, huge pages."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import _torch_internals as internals
from ..axes import Ints

_Kernel = ctypes.CFUNCTYPE(None, c_int64, c_int64, c_char_p)
# glibc maps every allocation from this size up afresh, and page faults then dominate the time.
_FRESH_BYTES = 32 << 20


def has_thread_pool() -> bool:
    """Whether this torch lends out its threads."""
    return _torch_parallel_for() is not None


def thread_count() -> int:
    """How many threads `parallel_for` may use."""
    return torch.get_num_threads() if has_thread_pool() else 1


def parallel_for(count: int, grain: int, kernel: int) -> Callable[[bytes], int | None]:
    """A function of `arguments` that calls the C function `kernel(begin, end, arguments)`.

    It covers `range(count)`, without the GIL, and returns a true value on failure. Numba's own
    `prange` would start a second OpenMP runtime that ignores `set_num_threads`.
    """
    run_in_pool = _torch_parallel_for()
    if run_in_pool is None or count <= grain:
        return functools.partial(_Kernel(kernel), 0, count)
    return functools.partial(run_in_pool, 0, count, grain, kernel)


@functools.cache
def pool_address() -> int:
    """Of `torch_parallel_for(begin, end, grain, kernel, arguments)`, or 0 if there is none."""
    function: Any = _torch_parallel_for()
    return ctypes.cast(function, c_void_p).value or 0


def allocator(shape: Ints, strides: Ints, dtype: torch.dtype) -> Callable[[], Tensor]:
    """A function that makes a new CPU tensor."""
    # The private one takes half the time, because it skips the dispatcher.
    if empty_strided := internals.get("empty_strided_cpu"):
        allocate = functools.partial(empty_strided, shape, strides, dtype)
    else:
        allocate = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu")
    if math.prod(shape) * dtype.itemsize >= _FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        return lambda: _on_huge_pages(allocate())
    return allocate


def _on_huge_pages(out: Tensor) -> Tensor:
    """Advise Linux to back an untouched tensor with huge pages. It is free to decline."""
    address, size = out.data_ptr(), out.nbytes
    skipped = -address % mmap.PAGESIZE
    length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc().madvise(c_void_p(address + skipped), c_size_t(length), c_int(mmap.MADV_HUGEPAGE))
    return out


@functools.cache
def _torch_parallel_for() -> Callable[..., int] | None:
    # Windows looks for a symbol in the named library alone. Other systems also search its
    # dependencies, which finds libtorch_cpu wherever a distribution has put it.
    if sys.platform == "win32":
        library = str(Path(torch.__file__).parent / "lib" / "torch_cpu.dll")
    else:
        library = internals.get("extension_file")
    try:
        function = ctypes.CDLL(library).torch_parallel_for
    except (OSError, AttributeError):
        return None
    function.argtypes = [c_int64, c_int64, c_int64, c_void_p, c_char_p]
    return function


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
