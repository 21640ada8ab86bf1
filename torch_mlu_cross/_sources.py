"""A digest of all the source that can go into a function's compiled code."""

import ast
import functools
import hashlib
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# The package imports this module early, so that no source in memory is older than this.
_IMPORTED_AT = time.time()


def digest(function: Callable[..., Any]) -> bytes | None:
    """Covers the function's file, and all of its package that this imports, directly or not.

    Following imports, and not calls, also catches constants and the Python behind an intrinsic.
    It is None if the files cannot be read, or may no longer hold the code that is in memory.
    """
    enclosed = (cell.cell_contents for cell in function.__closure__ or ())
    modules = {getattr(value, "__module__", None) or "" for value in (function, *enclosed)}
    package = function.__module__.partition(".")[0]
    found: dict[str, bytes] = {}
    try:
        while modules:
            name = modules.pop()
            if name not in found and name.partition(".")[0] == package:
                found[name], imports = _read(name)
                modules |= imports
    except (OSError, SyntaxError):
        return None
    return hashlib.sha256(repr(sorted(found.items())).encode()).digest()


@functools.cache
def _read(module: str) -> tuple[bytes, frozenset[str]]:
    """The hash of a module's file, and the modules that it imports."""
    path = _file_of(module)
    if path is None or _IMPORTED_AT < path.stat().st_mtime <= time.time():
        raise OSError(f"the source of {module} is missing, or has changed since the import")
    source = path.read_bytes()
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    return hashlib.sha256(source).digest(), frozenset(_imports(ast.parse(source), package))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                # `from . import sibling` takes nothing from the folder's `__init__.py`.
                child = f"{parent}.{alias.name}"
                yield child if _file_of(child) else parent


def _file_of(module: str) -> Path | None:
    """Found by name alone, so that the answer does not depend on what has been imported yet."""
    top, *parts = module.split(".")
    for folder in getattr(sys.modules.get(top), "__path__", ()):
        base = Path(folder, *parts)
        for path in (base / "__init__.py", base.with_suffix(".py")):
            if path.is_file():
                return path
    return None
