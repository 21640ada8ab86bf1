"""`accelerate()`: puts our CPU kernel behind `torch.cross` and `torch.linalg.cross`."""

import collections
import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from . import backends
from ._untraced import untraced
from .backends import aten

_lock = threading.Lock()
_open_blocks = 0
_override: torch.library.Library | None = None
# Another thread may be waiting for the GIL inside a kernel as it comes off, and torch would
# free the kernel under it. A handle keeps it alive.
_recent_kernels: collections.deque[Any] = collections.deque(maxlen=1024)


@contextlib.contextmanager
def accelerate() -> Iterator[None]:
    """Make `torch.cross`, `torch.linalg.cross` and their derivatives use our CPU kernel.

    Results keep their bits. torch has one kernel table, so this holds for every thread until
    the last open block ends. Calls with `out=` and tensors on other devices are left alone.
    """
    global _open_blocks
    with _lock:
        if _open_blocks == 0:
            _install()
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                _remove()


def _install() -> None:
    global _override
    aten.overridden = True
    _override = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        # Once a call is in Python, even a tiny one gets to our kernel sooner than back to torch's.
        _override.impl("linalg_cross", untraced(backends.run_on_cpu_kernel), "CPU")
    if hasattr(torch.library, "get_kernel"):
        _recent_kernels.append(torch.library.get_kernel("aten::linalg_cross", "CPU"))


def _remove() -> None:
    global _override
    _override = None  # A library takes its kernels with it.
    aten.overridden = False
