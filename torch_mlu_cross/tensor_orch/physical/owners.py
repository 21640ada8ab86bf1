"""File names that say which process made them, so that what a killed one leaves can be removed."""

import contextlib
import functools
import os
import re
import socket
import zlib
from typing import Literal

_NAME = re.compile(r"([0-9a-f]{8})-(\d{1,9})-(\d+)-\w+$")


def new_name() -> str:
    """One that no other call gives, in this process or another."""
    return f"{_mark(os.getpid())}-{os.urandom(6).hex()}"


def is_own(name: str) -> bool:
    """Whether this process made it."""
    return name.startswith(f"{_mark(os.getpid())}-")


def state(name: str) -> Literal["running", "stopped", "gone", "unknown"]:
    """Of the process whose `new_name()` ends `name`. One on another host is unknown."""
    import psutil

    found = _NAME.search(name)
    if not found or found[1] != host():
        return "unknown"
    try:
        process = psutil.Process(int(found[2]))
        status, started = process.status(), process.create_time()
    except psutil.NoSuchProcess:
        return "gone"
    except psutil.Error:
        return "unknown"
    if status == psutil.STATUS_ZOMBIE:
        return "gone"
    # Either its number was given to a new process, or the clock was set.
    if abs(started - int(found[3])) > 5:
        return "unknown"
    return "stopped" if status == psutil.STATUS_STOPPED else "running"


@functools.cache
def _mark(pid: int) -> str:
    import psutil

    return f"{host()}-{pid}-{int(psutil.Process(pid).create_time())}"


@functools.cache
def host() -> str:
    """Equal for processes that see the same process numbers, as those of two containers do not."""
    name = socket.gethostname()
    with contextlib.suppress(OSError):
        name += os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(name)):08x}"
