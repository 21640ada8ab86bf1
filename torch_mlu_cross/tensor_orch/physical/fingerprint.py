"""Digests of values and functions by their content, the same in every process."""

import contextlib
import copyreg
import functools
import os
import types
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import codec, origins

_ATOMS = (type(None), bool, float, complex, str, bytes, range, type(...), torch.dtype, torch.device)
_BY_TEXT = (np.dtype, torch._ops.OpOverload, torch._ops.OpOverloadPacket)


class File(os.PathLike[str]):
    """A path whose content, or for a folder that of all its files, is part of a key."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"File({str(self.path)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)


class Fingerprint(NamedTuple):
    """With no sound `digest`, `problem` says why. `live` is whether a gradient may be wanted of it."""

    digest: bytes | None
    live: bool = False
    problem: str = ""


def fingerprint(
    value: Any, user_modules: set[str], ignore: frozenset[str] = frozenset()
) -> Fingerprint:
    """`user_modules` gains the names of those reached. `ignore` has outside names to leave out."""
    walk = _Walk(user_modules, ignore)
    try:
        walk.add(value)
    except (_UnkeyableError, RecursionError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else str(error)
        return Fingerprint(None, True, f"{' -> '.join(walk.path[-4:]) or 'it'} {cause}")
    return Fingerprint(walk.hasher.digest(), walk.live)


class _UnkeyableError(Exception):
    pass


class _Walk:
    def __init__(self, user_modules: set[str], ignore: frozenset[str]) -> None:
        import xxhash

        self.hasher, self.user_modules, self.ignore = xxhash.xxh3_128(), user_modules, ignore
        self.live = False
        self.path: list[str] = []
        # What has been visited, with its number. The object is kept so that its id stays its own.
        self.seen: dict[Any, tuple[int, Any]] = {}

    def add(self, value: Any, names: tuple[str, ...] | None = None) -> None:
        """`names` are the attributes that may be taken from `value`, if it is a module."""
        kind = type(value)
        if kind is int:
            self._text("int", hex(value))
        elif kind in _ATOMS or isinstance(value, _BY_TEXT):
            self._text(kind.__name__, repr(value))
        elif kind in (tuple, torch.Size):
            self._items(kind.__name__, value)
        elif kind in (set, frozenset):
            self._items(kind.__name__, sorted(value, key=self._digest_alone))
        elif kind in (Tensor, torch.nn.Parameter):
            self._tensor(value)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._text("array", f"{value.dtype} {value.shape}")
            self.hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif kind is File:
            self._file(value.path)
        elif kind is types.CodeType:
            self._code(value)
        elif self._is_new(value, names if isinstance(value, types.ModuleType) else None):
            self._reference(value, names)

    def _reference(self, value: Any, names: tuple[str, ...] | None) -> None:
        """Whatever can contain itself."""
        kind = type(value)
        if kind is list:
            self._items("list", value)
        elif kind in (dict, types.MappingProxyType):
            self._items("dict", list(value.items()))
        elif isinstance(value, types.ModuleType):
            self._module(value, names)
        elif kind is types.FunctionType:
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif kind is types.MethodType:
            self._items("method", (value.__func__, value.__self__))
        elif kind is property:
            self._items("property", (value.fget, value.fset))
        elif kind is functools.cached_property:
            self.add(value.func)
        elif kind is types.BuiltinFunctionType:
            self._library(value.__module__ or "builtins", value.__qualname__)
            self.add(None if isinstance(value.__self__, types.ModuleType) else value.__self__)
        elif origins.is_library(kind.__module__) and "__wrapped__" in dir(value):
            self._items("wrapper", (kind, value.__wrapped__))
        else:
            self._object(value)

    def _object(self, value: Any) -> None:
        """By the recipe from which pickle would rebuild it."""
        if isinstance(value, Tensor | torch.UntypedStorage):
            raise _UnkeyableError(f"is a {type(value).__name__}, whose content cannot be read")
        try:
            reducer: Any = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            raise _UnkeyableError(
                f"is a {type(value).__name__}, whose content cannot be read"
            ) from None
        if isinstance(recipe, str):
            self._items("global", (type(value), recipe, getattr(value, "__dict__", None)))
        else:
            self._items("object", (*recipe[:3], *(items and list(items) for items in recipe[3:5])))

    def _function(self, function: types.FunctionType) -> None:
        code, outside = function.__code__, function.__globals__
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                cells[name] = cell.cell_contents
        if origins.is_library_file(code.co_filename):
            self._library(
                outside.get("__name__", ""), f"{function.__qualname__} {code.co_firstlineno}"
            )
            # A library's decorator or factory may hold the user's function or numbers.
            if "<locals>" in function.__qualname__ or not origins.is_library(function.__module__):
                self._named(cells)
            return
        self.user_modules.add(outside.get("__name__", ""))
        reach = origins.reach(code)
        names = None if {"getattr", "vars"} & set(reach.globals) else reach.names
        # A docstring that the code never loads changes nothing.
        self._code(code, function.__doc__)
        self._items("defaults", (function.__defaults__, function.__kwdefaults__))
        self._named(
            {**{name: outside[name] for name in reach.globals if name in outside}, **cells}, names
        )
        self._named({k: v for k, v in vars(function).items() if not k.startswith("__")})
        for module, level, members in reach.imports:
            if level == 0 and origins.is_library(module):
                self._library(module, "")
                continue
            try:
                imported = __import__(module, outside, None, members, level)
            except ImportError:
                imported = None
            self._named({module: imported}, names)

    def _code(self, code: types.CodeType, docstring: str | None = None) -> None:
        constants = code.co_consts
        if docstring and constants[:1] == (docstring,) and not origins.loads_first_constant(code):
            constants = (None, *constants[1:])
        counts = (
            code.co_argcount,
            code.co_posonlyargcount,
            code.co_kwonlyargcount,
            code.co_flags & 0x2AC,
        )
        names = (code.co_names, code.co_varnames, code.co_freevars)
        self._items(
            "code",
            (code.co_code, getattr(code, "co_exceptiontable", b""), constants, counts, names),
        )

    def _class(self, kind: type) -> None:
        if origins.is_library(kind.__module__) and "<locals>" not in kind.__qualname__:
            self._library(kind.__module__, kind.__qualname__)
            return
        self.user_modules.add(kind.__module__)
        self._items("class", (kind.__qualname__, kind.__bases__))
        bookkeeping = (types.GetSetDescriptorType, types.MemberDescriptorType)
        self._named(
            {
                name: member
                for name, member in vars(kind).items()
                if (callable(member) or not name.startswith(("__", "_abc_")))
                and not isinstance(member, bookkeeping)
            }
        )

    def _module(self, module: types.ModuleType, names: tuple[str, ...] | None) -> None:
        if origins.is_library(module.__name__):
            self._library(module.__name__, "")
            return
        self.user_modules.add(module.__name__)
        members = vars(module)
        wanted = (
            sorted(name for name in members if not name.startswith("__"))
            if names is None
            else names
        )
        self._named({name: members[name] for name in wanted if name in members}, names)

    def _named(self, members: dict[str, Any], names: tuple[str, ...] | None = None) -> None:
        for name, member in members.items():
            if name not in self.ignore:
                self.path.append(name)
                self._text("name", name)
                self.add(member, names)
                self.path.pop()
        self._text("end", "")

    def _tensor(self, tensor: Tensor) -> None:
        self.live |= tensor.requires_grad
        self._text(
            "tensor",
            f"{tensor.dtype} {tensor.shape} {tensor.device} {tensor.requires_grad} {tensor.layout}",
        )
        if tensor.layout != torch.strided:
            entries = tensor.detach().to_sparse().coalesce()
            self._items("sparse", (entries.indices(), entries.values()))
        elif tensor.is_quantized:
            self.add(tensor.dequantize())
        elif not tensor.is_meta:
            self.hasher.update(codec.tensor_bytes(tensor))

    def _file(self, path: Path) -> None:
        self._text("file", str(path))
        for one in sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]:
            self._text(str(one.relative_to(path)), str(one.stat().st_size))
            with open(one, "rb") as file:
                while block := file.read(1 << 20):
                    self.hasher.update(block)

    def _library(self, module: str, name: str) -> None:
        self._text("library", f"{module} {name} {origins.version(module.partition('.')[0])}")

    def _items(self, tag: str, items: Any) -> None:
        self._text(tag, str(len(items)))
        for item in items:
            self.add(item)

    def _text(self, tag: str, text: str) -> None:
        self.hasher.update(f"{tag}:{len(text)}:{text}".encode(errors="surrogatepass"))

    def _is_new(self, value: Any, detail: Any) -> bool:
        count = len(self.seen)
        number, _ = self.seen.setdefault((id(value), detail), (count, value))
        if number != count:
            self._text("again", str(number))
        return number == count

    def _digest_alone(self, value: Any) -> bytes:
        return fingerprint(value, self.user_modules, self.ignore).digest or b""
