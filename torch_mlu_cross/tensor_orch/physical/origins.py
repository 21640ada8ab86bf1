"""Tells installed libraries, which a key knows by version, from the user's code, which it reads."""

import contextlib
import csv
import dis
import functools
import importlib.metadata
import importlib.util
import os
import site
import sys
import sysconfig
import zlib
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_PACKAGE = Path(__file__).resolve().parents[2]


def is_exported(function: FunctionType) -> bool:
    """Whether it is what a library has under its name, and not something made from that."""
    return has_its_name(function) and is_library(function.__module__)


def has_its_name(function: FunctionType) -> bool:
    """Whether its module has it under its name, as it does not a function made by another."""
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is function


def is_single_dispatch(value: Any) -> bool:
    made_there = type(value) is FunctionType and value.__globals__ is vars(functools)
    return made_there and hasattr(value, "registry")


@functools.cache
def is_library_file(filename: str) -> bool:
    """Whether it belongs to Python or to an installed distribution, wherever that was put."""
    return is_in_environment(filename) or _is_in_a_distribution(filename)


@functools.cache
def is_in_environment(filename: str) -> bool:
    """Whether it is in this interpreter's own folders, or in this package."""
    if filename.startswith("<"):
        return filename.startswith("<frozen")
    return os.path.join(os.path.realpath(filename), "").startswith(_own_folders())


@functools.cache
def _own_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(os.path.realpath(str(x)), "") for x in (*folders, _PACKAGE))


def _is_in_a_distribution(filename: str) -> bool:
    """As after `pip install --target`, or in another environment that is on `PYTHONPATH`."""
    if filename.startswith("<"):
        return False
    path = Path(filename).absolute()
    for root in path.parents:
        files, packages = _installed_in(root)
        inside = path.relative_to(root)
        if inside.as_posix() in files or inside.parts[0].partition(".")[0] in packages:
            return True
    return False


@functools.cache
def _installed_in(root: Path) -> tuple[frozenset[str], frozenset[str]]:
    """The files and folders that installers have listed, and the packages of those that list none.

    A checkout has an `.egg-info` too, so that counts only in a folder made for packages.
    """
    files: set[str] = set()
    packages: set[str] = set()
    ending = "info" if root.name in ("site-packages", "dist-packages") else "dist-info"
    with contextlib.suppress(OSError, UnicodeError, csv.Error):
        for info in root.glob(f"*.*{ending}"):
            found = importlib.metadata.PathDistribution(info)
            listed = csv.reader((found.read_text("RECORD") or "").splitlines())
            files.update(own := [row[0] for row in listed if row])
            if not own:
                names = found.read_text("top_level.txt") or info.stem.partition("-")[0]
                packages.update(names.split())
    return frozenset(files | {name.partition("/")[0] for name in files}), frozenset(packages)


def is_library(module: str | None, has_file: Callable[..., bool] = is_library_file) -> bool:
    """Whether a module's name is that of an installed one. It imports nothing."""
    top = module.partition(".")[0] if isinstance(module, str) else ""
    if top in ("", "__main__"):
        return False
    spec = (
        getattr(sys.modules[top], "__spec__", None)
        if top in sys.modules
        else importlib.util.find_spec(top)
    )
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return spec.origin in ("built-in", "frozen") or (bool(places) and all(map(has_file, places)))


@functools.cache
def version(top: str) -> str:
    """Of an installed top-level package. This one is known by its source, as it may be a checkout."""
    if top == _PACKAGE.name:
        return str(
            zlib.crc32(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))))
        )
    if top in sys.stdlib_module_names:
        return ""
    try:
        return importlib.metadata.version(top)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        owners = importlib.metadata.packages_distributions().get(top, [])
        return " ".join(importlib.metadata.version(owner) for owner in sorted(owners))


@functools.lru_cache(maxsize=4096)
def has_idle_docstring(code: CodeType) -> bool:
    """Whether its first constant is text that it never uses as a value."""
    if not code.co_consts or type(code.co_consts[0]) is not str:
        return False
    steps = dis.get_instructions(code)
    return not any(step.opcode in dis.hasconst and step.arg == 0 for step in steps)
