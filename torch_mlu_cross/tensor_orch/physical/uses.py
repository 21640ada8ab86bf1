"""The parts of the user's source that a cell used beyond its key, and what each is like now."""

import ast
import gc
import importlib
import importlib.machinery
import os
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

from . import files, tracing
from .fingerprint import Fingerprint, Walk

# For a module that is there and lacks the name, and for a path at which there is nothing.
ABSENT = "absent"
WHOLE_MODULE = "__dict__"


class Use(NamedTuple):
    """One thing that a cell used. docs/sweep-cache.md explains the kinds.

    Attributes:
        name: in the module, or else a path.
        digest: empty until the caller's process works it out.
        lazy: whether a cell imported the module, so that "source" uses stand for this one wherever
            the module is not imported.
        ignore: names that are left out of the digest.
    """

    kind: Literal["value", "function", "mentions", "source", "file"]
    module: str
    name: str
    digest: str = ""
    lazy: bool = False
    ignore: tuple[str, ...] = ()

    @property
    def is_a_path(self) -> bool:
        return self.kind in ("source", "file")

    @property
    def is_a_lambda(self) -> bool:
        return self.kind == "function" and self.name.endswith("<lambda>")

    def __str__(self) -> str:
        if self.is_a_path:
            return f"the file {self.name}"
        whole = self.name == WHOLE_MODULE
        name = f"the module {self.module}" if whole else f"{self.module}.{self.name}"
        return f"a statement that names {name}" if self.kind == "mentions" else name


class Present:
    """Digests of things as they are in this process. `may_import` lets it import a module to see."""

    def __init__(self, may_import: bool = False) -> None:
        self._may_import = may_import
        self._functions: list[FunctionType] | None = None

    def holds(self, use: Use) -> bool:
        if (now := self.digest_or_unique(use)) is None:
            return use.lazy
        # A module's lambdas all have one name, and come and go.
        return use.digest in now.split() if use.is_a_lambda else use.digest == now

    def digest_or_unique(self, use: Use) -> str | None:
        """None if it is in a module that is not imported. If it cannot be read, it equals no other."""
        try:
            return self._digest(use)
        except Exception:  # Importing can raise anything, and a file may not be Python any more.
            return os.urandom(16).hex()

    def _digest(self, use: Use) -> str | None:
        if use.kind == "file":
            return _file_digest(Path(use.name))
        if use.kind == "source":
            return _source_digest(_find(use.module) or use.name)
        if use.module not in sys.modules and self._may_import and not use.lazy:
            importlib.import_module(use.module)
        if (module := sys.modules.get(use.module)) is None:
            return None
        if use.kind == "mentions":
            return _mentions_digest(module, use.name)
        if use.kind == "function":
            values = self.namesakes(module, use.name)
        else:
            values = [value_in(module, use.name)] if has(module, use.name) else []
        found = (Walk(frozenset(use.ignore)).over(value) for value in values)
        return joined(list(found))

    def functions(self, again: bool = False) -> list[FunctionType]:
        """All of the user's modules' functions that are alive, even those that only C++ holds."""
        if self._functions is None or again:
            spaces = {id(vars(module)) for module in tracing.users_modules().values()}
            self._functions = [
                x
                for x in gc.get_objects()
                if type(x) is FunctionType and id(x.__globals__) in spaces
            ]
        return self._functions

    def namesakes(self, module: ModuleType, name: str) -> list[FunctionType]:
        space = vars(module)
        return [x for x in self.functions() if x.__globals__ is space and x.__qualname__ == name]


def has(module: ModuleType, name: str) -> bool:
    return name == WHOLE_MODULE or name in vars(module)


def value_in(module: ModuleType, name: str) -> Any:
    return module if name == WHOLE_MODULE else vars(module)[name]


def joined(found: list[Fingerprint]) -> str:
    """One digest for the values of one name. If any has none, it equals no other."""
    return " ".join(sorted({(x.digest or os.urandom(16)).hex() for x in found})) or ABSENT


def code_digest(code: CodeType) -> str:
    return joined([Walk().over(code)])


def _source_digest(path: str) -> str:
    if path.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
        return _file_digest(Path(path))
    return code_digest(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True))


def _file_digest(path: Path) -> str:
    try:
        return files.Snapshot(path).digest.hex()
    except OSError:
        return ABSENT


def _mentions_digest(module: ModuleType, name: str) -> str:
    """Of the module's statements that name a definition, as those do that register it."""
    path = tracing.file_of(module)
    if not (path and path.endswith(".py") and os.path.isfile(path)):
        return ABSENT
    found: list[ast.AST] = []
    for statement in ast.parse(Path(path).read_bytes()).body:
        if getattr(statement, "name", None) == name:
            found += getattr(statement, "decorator_list", ())
        elif any(
            getattr(node, "id", None) == name or (name == "<lambda>" and type(node) is ast.Lambda)
            for node in ast.walk(statement)
        ):
            found.append(statement)
    return joined([Walk().over(tuple(map(ast.dump, found)))])


def _find(name: str) -> str | None:
    """The file that a module has or would be imported from. It imports nothing."""
    if name in sys.modules:
        return tracing.file_of(sys.modules[name])
    spec, folders = None, sys.path
    for part in name.split(".") if name else ():
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders))
        folders = (spec and spec.submodule_search_locations) or []
    return spec.origin if spec else None
