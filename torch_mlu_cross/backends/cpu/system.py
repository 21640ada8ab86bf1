"""The two native services that the CPU kernel uses: torch's thread pool and huge pages."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from ctypes import c_int, c_int64, c_size_t, c_void_p

import torch

_Kernel = ctypes.CFUNCTYPE(None, c_int64, c_int64, c_void_p)
# glibc maps every allocation from this size up afresh, and page faults then dominate the time.
_FRESH_BYTES = 32 << 20


def has_thread_pool() -> bool:
    """Whether this torch lends out its threads."""
    return _torch_parallel_for() is not None


def parallel_for(count: int, grain: int, kernel: int, arguments: int) -> None:
    """Call the C function `kernel(begin, end, arguments)` over `range(count)`, without the GIL.

    Numba's own `prange` would start a second OpenMP runtime that ignores `set_num_threads`.
    """
    run_in_pool = _torch_parallel_for()
    if run_in_pool is None:
        _Kernel(kernel)(0, count, arguments)
    elif run_in_pool(0, count, grain, kernel, arguments):
        raise RuntimeError("cross: torch_parallel_for failed")


def prefer_huge_pages(out: torch.Tensor) -> None:
    """Advise Linux to back a large, untouched output with huge pages. It is free to decline."""
    if out.nbytes >= _FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        address, size = out.data_ptr(), out.nbytes
        skipped = -address % mmap.PAGESIZE
        length = (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(c_void_p(address + skipped), c_size_t(length), c_int(mmap.MADV_HUGEPAGE))


@functools.cache
def _torch_parallel_for() -> Callable[..., int] | None:
    # A symbol is looked up in a library's dependencies too, and libtorch_cpu is one of these.
    function = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    if function is not None:
        function.argtypes = [c_int64, c_int64, c_int64, c_void_p, c_void_p]
    return function


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
