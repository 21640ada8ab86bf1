"""Numba compilation with a disk cache that cannot stop a program."""

import contextlib
from typing import Any

from numba.core.caching import FunctionCache


class _ForgivingCache(FunctionCache):
    """Numba's cache, for which a damaged entry is a miss and a full disk is no error."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # Unpickling a damaged file can raise anything.
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)


def enable_cache(compilable: Any, function: Any) -> None:
    """Cache a Numba dispatcher or `CFunc` of `function` that has not been compiled yet.

    Numba tries `NUMBA_CACHE_DIR`, the package's folder and the user's cache folder. If all are
    read-only, as in a locked container, each process compiles for itself.
    """
    with contextlib.suppress(RuntimeError):
        compilable._cache = _ForgivingCache(function)
