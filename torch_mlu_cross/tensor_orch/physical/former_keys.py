"""Finds the cells of a cache of format 1, whose keys were made by rules that missed some things.

Such a cell has no record of the source that it used. It is a hit unless its function shows a sign
of what those rules missed.
"""

import types
from collections.abc import Sequence
from typing import Any

from ... import _reach
from ..._reach import Reach
from ..._torch_internals import OP_TYPES
from . import contents, origins
from .fingerprint import UnkeyableError, Walk

# Format 1 knew this package by its source. Nothing that a cell takes from its sweeps has changed.
_SWEEPS, _SWEEPS_VERSION = "torch_mlu_cross.tensor_orch", "3805336497"
_FINDS_CODE = {
    *("__import__", "import_module", "resolve_name", "locate", "entry_points", "__subclasses__"),
    *("run_path", "run_module", "exec_module", "load_module"),
    *("instantiate", "get_class", "get_method", "get_object"),
}
_READS_ANNOTATIONS = {"__annotations__", "get_type_hints", "get_annotations", "annotation"}
_MADE_BY_PYTHON = {
    *("__hash__", "__match_args__", "__slots__", "__orig_bases__", "__parameters__"),
    *("__isabstractmethod__", "__final__", "__override__"),
    *("__total__", "__required_keys__", "__optional_keys__"),
}
_BUILT_IN_OPS = frozenset(("aten", "prims", "mlu"))


class FormerWalk(Walk):
    """Gives the digests of format 1, or none where one may be wrong. They must never change."""

    def add(self, value: Any, reach: Reach | None = None) -> None:
        if isinstance(value, OP_TYPES):
            _doubt(str(value).partition(".")[0] not in _BUILT_IN_OPS)
        # Hydra's configurations.
        _doubt(type(value) is str and value == "_target_")
        super().add(value, reach)

    def _function(self, function: types.FunctionType) -> None:
        if not self._is_library_file(function.__code__.co_filename):
            reach = _reach.reach(function.__code__)
            names = set(reach.names)
            _doubt(names & (_FINDS_CODE | _READS_ANNOTATIONS) or {"fields", "type"} <= names)
            _doubt({"eval", "exec"} & set(reach.globals))
            _doubt({"sys", "modules"} <= names and "__name__" not in names)
            _doubt({"torch", "ops"} <= names and not names & _BUILT_IN_OPS)
        super()._function(function)

    def _imported(self, name: str, module: types.ModuleType | None, reach: Reach) -> None:
        _doubt(module is None and "path" in reach.attributes)
        super()._imported(name, module, reach)

    def _object(self, value: Any) -> None:
        self._pickled(value)

    def _left_out(self, members: dict[str, Any], recipe: tuple[Any, ...]) -> None:
        # A recipe may have attributes by position, as that of a dataclass with slots does.
        there = {id(x) for part in recipe[1:3] if type(part) in (tuple, list) for x in part}
        super()._left_out({k: v for k, v in members.items() if id(v) not in there}, recipe)

    def _annotations(self, owner: Any, outside: dict[str, Any]) -> None:
        pass

    def _docstrings(self) -> None:
        _doubt(True)

    def _options(self, wrapper: Any) -> None:
        _doubt(any(contents.options(wrapper).values()))

    def _extra(self, members: dict[str, Any]) -> None:
        _doubt([k for k, v in members.items() if k not in _MADE_BY_PYTHON and not _is_empty(v)])

    def _version(self, module: str) -> str:
        return _SWEEPS_VERSION if module.startswith(_SWEEPS) else super()._version(module)

    def _is_library(self, module: str | None) -> bool:
        return origins.is_library(module, origins.is_in_environment)

    def _is_library_file(self, filename: str) -> bool:
        return origins.is_in_environment(filename)


def _doubt(sign: Any) -> None:
    if sign:
        raise UnkeyableError("may have had a wrong key")


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | Sequence | set | frozenset) and not value)
