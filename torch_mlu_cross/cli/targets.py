"""Builds the sweep that `run MODULE:NAME` names, and says where the user's code failed."""

import functools
import importlib
import importlib.machinery
import os
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ..tensor_orch import CacheError, CellError, Function, SweepError, TensorNode
from ..tensor_orch.logical import axes, config

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def nodes(target: str, file: str | None, overrides: list[str]) -> dict[str, TensorNode]:
    """By name. The module is imported inside the configuration, as it may make its calls at once."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise SweepError(f"{target!r} is not of the form MODULE:NAME, such as experiment:train")
    with (settings := config.CommandLine(file, overrides)):
        try:
            found = _attribute(_imported(module), name)
            if callable(found):
                found = _called(found, name, settings)
        except (SweepError, CellError, CacheError):
            raise
        except (Exception, SystemExit) as error:
            where = _own_frames("".join(traceback.format_exception(error)))
            raise SweepError(f"{target} could not be built:\n{where}") from None
        return _named(found, name)


def cell_failure(error: CellError) -> str:
    at = f" at {axes.spelt(error.coords)}" if error.coords else ""
    return f"{error.function} failed{at}:\n{_own_frames(error.traceback)}"


def _imported(name: str) -> ModuleType:
    """As `python -m` or `python FILE` would find it."""
    folder = Path.cwd()
    if name.endswith(".py") or os.sep in name:
        path = Path(name).resolve()
        if not path.is_file():
            raise SweepError(f"there is no file {name}")
        folder, name = path.parent, path.stem
    if str(folder) not in sys.path[:1]:
        sys.path.insert(0, str(folder))
    top = name.partition(".")[0]
    own = importlib.machinery.PathFinder.find_spec(top, [str(folder)])
    if own and own.origin and top in sys.modules:
        loaded = getattr(sys.modules[top], "__file__", None)
        if not loaded or not os.path.samefile(loaded, own.origin):
            raise SweepError(f"{own.origin} has the name of the module {top}; rename the file")
    # The module may read the command line as it is imported, and this one is not for it.
    argv, sys.argv = sys.argv, [name]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise SweepError(f"there is no module {name!r} in {folder}, or installed") from None
        raise
    finally:
        sys.argv = argv


def _attribute(module: ModuleType, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        known = [
            key
            for key, value in vars(module).items()
            if isinstance(value, Function | TensorNode)
            or (callable(value) and getattr(value, "__module__", None) == module.__name__)
        ]
        raise SweepError(f"{module.__name__} has no {name!r}; it has {known}") from None


def _called(function: Any, name: str, settings: config.CommandLine) -> Any:
    defined = isinstance(function, Function)
    name, plain = (function._name, function.function) if defined else (name, function)
    settings.entry = name, config.signature_of(plain)
    try:
        bound, condition = config.bound_for(name, plain, (), {})
    except TypeError as error:
        settings.require_plausible_overrides()
        raise SweepError(f"{name}(): {error}; give it as KEY=VALUE, or in --config") from None
    if defined:
        return function()
    try:
        found = function(*bound.args, **bound.kwargs)
    except TypeError as error:
        if "'Dim'" in str(error):
            raise SweepError(f"{name}: {error}. To sweep {name}, put @orch.define on it") from None
        raise
    return (
        found
        if condition is None
        else {k: x.where(condition) for k, x in _named(found, name).items()}
    )


def _named(found: Any, name: str) -> dict[str, TensorNode]:
    if isinstance(found, list | tuple):
        found = dict(enumerate(found))
    named = {str(k): x for k, x in found.items()} if isinstance(found, Mapping) else {name: found}
    for node in named.values() or [found]:
        if not isinstance(node, TensorNode):
            raise SweepError(
                f"{name} gives a {type(node).__name__}, and not a node; put @orch.define on it, or "
                "have it return the call of a defined function"
            )
    return named


def _own_frames(text: str) -> str:
    """A traceback without its heading, and without the frames of this package and of importing."""
    frames = rf'^  File "({re.escape(_PACKAGE)}|<frozen |.*importlib).*\n(    .*\n)*'
    text = re.sub(frames, "", text.rstrip() + "\n", flags=re.MULTILINE)
    return text.replace("Traceback (most recent call last):\n", "").rstrip()
