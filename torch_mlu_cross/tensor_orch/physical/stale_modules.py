"""Keeps a worker from running modules that it imported for earlier jobs, and that were edited since."""

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from . import tracing
from .files import Snapshot

_lock = threading.Lock()
# By name, the file of each module that a job imported. None if it changed even as that job ran.
_imported: dict[str, Snapshot | None] = {}
_surroundings: list[str] = []


@contextlib.contextmanager
def renewed() -> Iterator[None]:
    """A block for one job."""
    with _lock:
        _drop_if_edited()
    count, before, started = len(sys.modules), tracing.users_modules(), time.time()
    try:
        yield
    finally:
        for name, module in tracing.users_modules().items() if len(sys.modules) != count else ():
            if name not in before and (file := tracing.file_of(module)):
                with _lock, contextlib.suppress(OSError):
                    snapshot = Snapshot(Path(file))
                    _imported[name] = snapshot if os.stat(file).st_mtime <= started else None


def _drop_if_edited() -> None:
    """All of them go, since those that have not changed may hold parts of one that has."""
    edited = [name for name, file in _imported.items() if not (file and file.is_current())]
    surroundings = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
    if edited or surroundings != _surroundings:
        for name in edited:
            # Python takes bytecode as current if the source has the same size and second.
            with contextlib.suppress(KeyError, AttributeError, TypeError, OSError):
                os.unlink(sys.modules[name].__cached__)
        while _imported:
            sys.modules.pop(_imported.popitem()[0], None)
        importlib.invalidate_caches()
    _surroundings[:] = surroundings
