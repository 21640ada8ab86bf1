"""Sees which code a cell runs, and which attributes it takes from the user's modules."""

import cProfile
import importlib
import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any

from . import origins

_monitoring: Any = getattr(sys, "monitoring", None)
_PLACES = frozenset(("__name__", "__file__", "__spec__", "__path__", "__class__", "__package__"))
_lock = threading.RLock()
# By thread, the innermost tracer that is open on it.
_tracers: dict[int, "Tracer"] = {}
_observed: list[ModuleType] = []
_is_users: dict[str, tuple[int, bool]] = {}
_tool: list[int] = []
# After this many calls in one cell, each of the user's functions is heard of only once more.
_HEARD_CALLS, _muted = 1000, threading.Event()
_attribute = ModuleType.__getattribute__


class Observed(ModuleType):
    """The class of the user's modules while cells run."""

    def __getattribute__(self, name: str) -> Any:
        members = _attribute(self, "__dict__")
        # Libraries search all modules for a name, and look into their dunders.
        ordinary = name in members and name[:2] != "__"
        if ordinary or (name not in _PLACES and _is_users_frame(sys._getframe(1))):
            for tracer in _listening():
                tracer.taken.add((members["__name__"], name))
        return _attribute(self, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


class Tracer:
    """For the cells of one thread, one at a time, inside its `with` block.

    From Python 3.12, code that has been seen runs untouched. Before that it takes a profiler.

    Attributes:
        codes: what the last cell ran, with any libraries' code. None if that could not be seen.
        taken: each (module, attribute) that it took.
        modules: the user's, by name, and `imported` those that it was the first to import.
        inner: whatever runs inside it have to add.
    """

    def __init__(self) -> None:
        self.codes: list[CodeType] | None = []
        self.taken: set[tuple[str, str]] = set()
        self.imported: dict[str, ModuleType] = {}
        self.inner: list[Any] = []
        self._started: dict[int, CodeType] = {}
        self._calls = 0
        self._profiler: Any = (
            None if _monitoring else cProfile.Profile(builtins=False, subcalls=False)
        )

    def __enter__(self) -> "Tracer":
        self._others = {thread.ident for thread in threading.enumerate()}
        with _lock:
            self._outer = _tracers.get(threading.get_ident())
            if not _tracers:
                _monitor(True)
            _tracers[threading.get_ident()] = self
            self.modules, self._count = _observe(), len(sys.modules)
        return self

    def __exit__(self, *error: object) -> None:
        with _lock:
            del _tracers[threading.get_ident()]
            if self._outer:
                _tracers[threading.get_ident()] = self._outer
            if not _tracers:
                _monitor(False)
                while _observed:
                    if type(module := _observed.pop()) is Observed:
                        module.__class__ = ModuleType  # type: ignore[assignment]

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        if len(sys.modules) != self._count:
            self._find_imported()
        self.taken, self.imported, self.inner = set(), {}, []
        profiler: Any = self._profiler
        other: Any = sys.getprofile()
        if profiler and other and not (self._outer and other is self._outer._profiler):
            profiler = None
        self._started, self._calls = {}, 0
        if _monitoring and _muted.is_set():
            _muted.clear()
            _monitoring.restart_events()
        try:
            if not profiler:
                return function(*args, **kwargs)
            profiler.enable()
            return function(*args, **kwargs)
        finally:
            self.codes = None
            if profiler:
                if profiler == sys.getprofile():
                    profiler.disable()
                    self.codes = [entry.code for entry in profiler.getstats()]
                profiler.clear()
                if other:
                    other.enable()
            elif _tool:
                self.codes = list(self._started.values())
            if len(sys.modules) != self._count:
                self.imported = self._find_imported()
            if self._outer:
                self._outer.inner.append((self.codes, set(self.taken)))

    def _find_imported(self) -> dict[str, ModuleType]:
        with _lock:
            before, self.modules, self._count = self.modules, _observe(), len(sys.modules)
        return {name: x for name, x in self.modules.items() if before.get(name) is not x}


def current() -> Tracer | None:
    """That of the cell which this thread is running."""
    return _tracers.get(threading.get_ident())


def users_modules() -> dict[str, ModuleType]:
    """Those that are imported, by name."""
    found = {}
    for name, module in sys.modules.copy().items():
        known = _is_users.get(name)
        if known is None or known[0] != id(module):
            known = _is_users[name] = id(module), _is_users_module(name, module)
        if known[1]:
            found[name] = module
    return found


def file_of(module: ModuleType) -> str | None:
    file = _attribute(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def _is_users_module(name: str, module: Any) -> bool:
    if not issubclass(type(module), ModuleType):
        return False
    if file := file_of(module):
        users = not origins.is_library_file(file)
    else:
        users = _attribute(module, "__dict__").get("__name__") == name
    # A library may write modules into a cache of its own, as `torch.compile` does.
    return users and not origins.is_library(name)


def _observe() -> dict[str, ModuleType]:
    modules = users_modules()
    for module in modules.values():
        if type(module) is ModuleType:
            module.__class__ = Observed
            _observed.append(module)
    return modules


def _listening() -> list[Tracer]:
    """This thread's tracer. A thread that a cell has started has none, and tells all that it may."""
    thread = threading.get_ident()
    if tracer := _tracers.get(thread):
        return [tracer]
    return [tracer for tracer in list(_tracers.values()) if thread not in tracer._others]


def _is_users_frame(frame: Any) -> bool:
    return not origins.is_library_file(frame.f_code.co_filename)


def _monitor(on: bool) -> None:
    if not _monitoring:
        return
    start = _monitoring.events.PY_START
    # Numbers 3 and 4 are set aside for no kind of tool.
    if not _tool and (free := [x for x in (4, 3) if _monitoring.get_tool(x) is None]):
        _monitoring.use_tool_id(free[0], "tensor_orch")
        _monitoring.register_callback(free[0], start, _note_start)
        _tool.append(free[0])
    for tool in _tool:
        _monitoring.set_events(tool, start if on else 0)


def _note_start(code: CodeType, offset: int) -> Any:
    if origins.is_library_file(code.co_filename):
        return _monitoring.DISABLE
    for tracer in _listening():
        tracer._started[id(code)] = code
        tracer._calls += 1
        # Listening again has a price, and with two threads each needs to hear of the code.
        if tracer._calls > _HEARD_CALLS and len(_tracers) == 1:
            _muted.set()
            return _monitoring.DISABLE
    return None
