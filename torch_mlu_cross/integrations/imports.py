"""Runs a function once another module has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[], None]] = {}


def after_import(module: str, action: Callable[[], None]) -> None:
    """Run `action` now if `module` has been imported, or else at the end of its import."""
    if sys.modules.get(module):
        action()
        return
    _waiting[module] = action
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


class _Finder:
    """Leaves the search to the other finders, and wraps the loader of a module that is awaited."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name in _waiting:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                # An old finder, such as that of six before 1.16, has only `find_module`.
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if action := _waiting.pop(module.__name__, None):
            action()


_FINDER = _Finder()
