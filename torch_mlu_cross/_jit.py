"""Numba compilation with a disk cache that cannot stop a program or serve stale code."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache, NullCache


class _Places(CompileResultCacheImpl):
    # The package's own folder comes last. pip leaves cached files there when it uninstalls, and
    # what is left then imports as an empty package that hides an editable install.
    _locator_classes = sorted(
        CompileResultCacheImpl._locator_classes, key=lambda place: "InTree" in place.__name__
    )


class _Disk(FunctionCache):
    _impl_class = _Places


class _Cache(NullCache):
    """Numba's cache, for which a damaged entry is a miss and a full disk is no error."""

    def __init__(self, function: Any, on_miss: Callable[[], None]) -> None:
        self._on_miss, self._disk = on_miss, None
        # This tries NUMBA_CACHE_DIR, the user's cache folder and the package's folder. If all are
        # read-only, as in a locked container, each process compiles for itself.
        with contextlib.suppress(RuntimeError):
            self._disk = _Disk(function)
            # Numba watches the function's own file, but its neighbours are compiled into it too.
            index = self._disk._cache_file
            folder = Path(function.__code__.co_filename).parent
            index._source_stamp = (index._source_stamp, _checksum(folder))

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        compiled = None
        if self._disk:
            try:
                compiled = self._disk.load_overload(signature, target_context)
            except Exception:  # Unpickling a damaged file can raise anything.
                with contextlib.suppress(OSError):
                    self._disk.flush()
        if compiled is None:
            self._on_miss()
        return compiled

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._disk:
            with contextlib.suppress(Exception):
                self._disk.save_overload(signature, compiled)


def enable_cache(
    compilable: Any, function: Any, on_miss: Callable[[], None] = lambda: None
) -> None:
    """Cache a Numba dispatcher or `CFunc` of `function` that has not been compiled yet."""
    compilable._cache = _Cache(function, on_miss)


@functools.cache
def _checksum(folder: Path) -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py"))))
