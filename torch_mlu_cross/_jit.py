"""Numba compilation with a disk cache that cannot stop a program or serve stale code."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import llvmlite
import numba

from . import _numba_internals, _sources


class _Labelled:
    """Numba's store of compiled code, with each entry saying what it was compiled from.

    Numba writes its index before the entry, and reuses the entries' file names. So after a full
    disk, or a race between two processes, a fresh index can point at other code.
    """

    def __init__(self, store: Any, source: bytes) -> None:
        self._store, self._origin = store, (source, numba.__version__, llvmlite.__version__)

    def load(self, key: Any) -> Any:
        try:
            entry = self._store.load(key)
        except Exception:  # Unpickling a damaged file can raise anything.
            self._store.flush()
            return None
        return entry[1] if entry and entry[0] == (self._origin, key) else None

    def save(self, key: Any, data: Any) -> None:
        self._store.save(key, ((self._origin, key), data))


class _Cache:
    """Numba's cache, for which a damaged entry is a miss and a full disk is no error."""

    cache_path = None

    def __init__(self, function: Any, on_miss: Callable[[], None]) -> None:
        self._function, self._on_miss = function, on_miss

    @functools.cached_property
    def _disk(self) -> Any:
        source = _sources.digest(self._function)
        return source and _numba_internals.disk_cache(
            self._function, lambda store: _Labelled(store, source)
        )

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with contextlib.suppress(Exception):
            if self._disk and (compiled := self._disk.load_overload(signature, target_context)):
                return compiled
        self._on_miss()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._disk:
            with contextlib.suppress(Exception):
                self._disk.save_overload(signature, compiled)


def enable_cache(
    compilable: Any, function: Any, on_miss: Callable[[], None] = lambda: None
) -> None:
    """Cache a Numba dispatcher or C function of `function` that has not been compiled yet."""
    _numba_internals.set_cache(compilable, _Cache(function, on_miss))


def c_function(
    function: Any, signature: Any, on_miss: Callable[[], None] = lambda: None, **options: Any
) -> Any:
    """`numba.cfunc`, through the cache."""
    prepare = functools.partial(enable_cache, function=function, on_miss=on_miss)
    return _numba_internals.c_function(function, signature, prepare, **options)
