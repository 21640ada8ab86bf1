"""Tells installed libraries, which a key knows by version, from the user's code, which it reads."""

import dis
import functools
import importlib.metadata
import importlib.util
import site
import sys
import sysconfig
import zlib
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[2]


class Reach(NamedTuple):
    """What code takes from outside: globals, every name in it, and (module, level, members) imports."""

    globals: tuple[str, ...]
    names: tuple[str, ...]
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]


@functools.lru_cache(maxsize=4096)
def reach(code: CodeType) -> Reach:
    """Of the code and of the functions, classes and comprehensions inside it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = [
        (step.argval, steps[at - 2].argval, steps[at - 1].argval or ())
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    names = list(code.co_names)
    for inner in (reach(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        found, names, imports = (
            [*found, *inner.globals],
            [*names, *inner.names],
            [*imports, *inner.imports],
        )
    return Reach(tuple(sorted(set(found))), tuple(sorted(set(names))), tuple(imports))


@functools.cache
def is_library_file(filename: str) -> bool:
    if filename.startswith("<"):
        return filename.startswith("<frozen")
    folders = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        _PACKAGE,
    ]
    path = Path(filename).resolve()
    return any(path.is_relative_to(Path(str(folder)).resolve()) for folder in folders)


def is_library(module: str | None) -> bool:
    """Whether a module's name is that of an installed one. It imports nothing."""
    top = (module or "").partition(".")[0]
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
    return spec.origin in ("built-in", "frozen") or (
        bool(places) and all(map(is_library_file, places))
    )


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


def loads_first_constant(code: CodeType) -> bool:
    """Whether the slot that holds a docstring is also used as a value."""
    return any(step.opcode in dis.hasconst and step.arg == 0 for step in dis.get_instructions(code))
