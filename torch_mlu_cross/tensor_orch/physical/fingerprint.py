"""Digests of values and functions by their content, the same in every process."""

import contextlib
import copyreg
import functools
import os
import random
import types
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _reach
from ..._reach import Reach
from ..._torch_internals import OP_TYPES
from . import codec, origins
from .calls import Task

_ATOMS = (type(None), bool, float, complex, str, bytes, range, type(...), torch.dtype, torch.device)
_BY_TEXT = (np.dtype, *OP_TYPES)
# Behind `from random import shuffle` and SciPy's distributions. Their state differs in each process.
_GLOBAL_GENERATORS = {id(f.__self__) for f in (random.seed, np.random.rand)}  # type: ignore[union-attr]


class File(os.PathLike[str]):
    """A path whose content, or for a folder that of all its files, is part of a key.

    Pass it as an argument or in `define(depends=...)`. It opens like any path: `open(file)`,
    `Path(file)`. The content is read as each run starts.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)

    def __fspath__(self) -> str:
        return str(self._path)

    def __str__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"File({str(self._path)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self._path == other._path

    def __hash__(self) -> int:
        return hash(self._path)


class Fingerprint(NamedTuple):
    """With no sound `digest`, `problem` says why. `live` is whether a gradient may be wanted of it."""

    digest: bytes | None
    live: bool = False
    problem: str = ""


def fingerprint(
    value: Any,
    user_modules: set[str],
    ignore: frozenset[str] = frozenset(),
    tensors: list[tuple[str, Tensor]] | None = None,
) -> Fingerprint:
    """`ignore` has outside names to leave out.

    `user_modules` gains the names of those reached, and `tensors` each tensor with its nearest name.
    """
    walk = _Walk(user_modules, ignore)
    walk.tensors = walk.tensors if tensors is None else tensors
    try:
        walk.add(value)
    except (_UnkeyableError, RecursionError) as error:
        cause = "is nested too deeply" if isinstance(error, RecursionError) else str(error)
        return Fingerprint(None, True, f"{' -> '.join(walk.path[-4:]) or 'it'} {cause}")
    return Fingerprint(walk.hasher.digest(), walk.live)


def tensors_in(value: Any) -> list[Tensor] | None:
    """All that it holds or its code reaches, or None if some part of it cannot be read."""
    walk = _Walk(set(), frozenset(), reads=False)
    try:
        walk.add(value)
    except (_UnkeyableError, RecursionError):
        return None
    return [*(tensor for _, tensor in walk.tensors), *walk.ignored]


class _UnkeyableError(Exception):
    pass


class _Walk:
    """`reads` is whether to read tensors, arrays and files, and `sets` how many to go into."""

    def __init__(
        self, user_modules: set[str], ignore: frozenset[str], reads: bool = True, sets: int = -1
    ) -> None:
        import xxhash

        self.hasher, self.user_modules, self.ignore = xxhash.xxh3_128(), user_modules, ignore
        self.reads, self.sets, self.live = reads, sets, False
        self.tensors: list[tuple[str, Tensor]] = []
        self.ignored: list[Tensor] = []
        self.path: list[str] = []
        # What has been visited, with its number. The object is kept so that its id stays its own.
        self.seen: dict[Any, tuple[int, Any]] = {}

    def add(self, value: Any, reach: Reach | None = None) -> None:
        """If `value` is a module, `reach` limits the attributes that may be taken from it."""
        kind = type(value)
        if kind is int:
            self._text("int", hex(value))
        elif kind in _ATOMS or isinstance(value, _BY_TEXT):
            self._text(kind.__name__, repr(value))
        elif kind in (tuple, torch.Size):
            self._items(kind.__name__, value)
        elif kind in (set, frozenset):
            self._set(value)
        elif kind in (Tensor, torch.nn.Parameter):
            self._tensor(value)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._text("array", f"{value.dtype} {value.shape}")
            if self.reads:
                self.hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif kind is File:
            self._file(Path(value))
        elif kind is types.CodeType:
            self._code(value)
        elif self._is_new(value, reach if isinstance(value, types.ModuleType) else None):
            self._reference(value, reach)

    def _reference(self, value: Any, reach: Reach | None) -> None:
        """Whatever can contain itself."""
        kind = type(value)
        if kind is list:
            self._items("list", value)
        elif kind in (dict, types.MappingProxyType):
            self._items("dict", list(value.items()))
        elif isinstance(value, types.ModuleType):
            self._module(value, reach)
        elif origins.is_single_dispatch(value):
            self._items("dispatch", list(value.registry.items()))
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
        elif isinstance(value, Task):
            self._task(value)
        elif id(value) in _GLOBAL_GENERATORS:
            self._class(kind)
        elif isinstance(value, functools.partial):
            self._object(value)
        elif origins.is_library(kind.__module__) and "__wrapped__" in dir(value):
            self._items("wrapper", (kind, value.__wrapped__))
        else:
            self._object(value)

    def _task(self, task: Task) -> None:
        """A defined function that another uses. What was declared of it holds for that one too."""
        if not task._cache and self.reads:
            raise _UnkeyableError("is defined with cache=False")
        outer, self.ignore = self.ignore, self.ignore | task._ignore
        options = (task._depends, task._vectorize, getattr(task, "_reduce", ()))
        self._items("task", (task.function, *options))
        self.ignore = outer

    def _set(self, items: Any) -> None:
        def alone(item: Any) -> bytes:
            # This only has to give an order. Sets that lead back to each other would never end.
            walk = _Walk(set(), self.ignore, sets=1 if self.sets < 0 else self.sets - 1)
            with contextlib.suppress(_UnkeyableError):
                walk.add(item)
            return walk.hasher.digest()

        if self.sets:
            self._items(type(items).__name__, sorted(items, key=alone) if self.reads else items)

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
            if not origins.is_exported(function):
                self._named(cells)
            return
        self.user_modules.add(outside.get("__name__", ""))
        reach = _reach.reach(code)
        self._text("function", function.__name__)
        self._code(code)
        self._items("defaults", (function.__defaults__, function.__kwdefaults__))
        self._named({name: outside[name] for name in reach.globals if name in outside}, reach)
        self._named(cells, reach)
        # `globals()[name]` and `sys.modules[__name__]` may take anything from its own module.
        if "globals" in reach.globals or ("__name__" in reach.globals and "modules" in reach.names):
            self._named({name: outside[name] for name in _ordinary(outside)})
        self._named({k: v for k, v in vars(function).items() if not k.startswith("__")})
        for module, level, members in reach.imports:
            if level == 0 and origins.is_library(module):
                self._library(module, "")
                continue
            try:
                imported = __import__(module, outside, None, members, level)
            except ImportError:
                imported = None
            self._named({module: imported}, reach)

    def _code(self, code: types.CodeType) -> None:
        constants = code.co_consts
        if origins.has_idle_docstring(code):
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
        # The metaclass of Cython's functions has a descriptor in place of its module's name.
        metaclass = type(kind) if isinstance(type(kind).__module__, str) else None
        self._items("class", (kind.__qualname__, kind.__bases__, metaclass))
        fields = vars(kind).get("__dataclass_fields__", {})
        self._items("fields", [(name, dict(field.metadata)) for name, field in fields.items()])
        bookkeeping = (types.GetSetDescriptorType, types.MemberDescriptorType)
        self._named(
            {
                name: member
                for name, member in vars(kind).items()
                if (callable(member) or not name.startswith(("__", "_abc_")))
                and not isinstance(member, bookkeeping)
            }
        )

    def _module(self, module: types.ModuleType, reach: Reach | None) -> None:
        if origins.is_library(module.__name__):
            self._library(module.__name__, "")
            return
        self.user_modules.add(module.__name__)
        members = vars(module)
        wanted = [*(reach.names if reach else _ordinary(members)), "__getattr__"]
        self._named({name: members[name] for name in wanted if name in members}, reach)

    def _named(self, members: dict[str, Any], reach: Reach | None = None) -> None:
        for name, member in members.items():
            if name not in self.ignore:
                self.path.append(name)
                self._text("name", name)
                self.add(member, None if reach and name in reach.whole else reach)
                self.path.pop()
            elif isinstance(member, Tensor | torch.nn.Module):
                # Out of the key, but a gradient may still be wanted of it.
                held = [member] if isinstance(member, Tensor) else list(member.parameters())
                self.live |= any(tensor.requires_grad for tensor in held)
                self.ignored += held
        self._text("end", "")

    def _tensor(self, tensor: Tensor) -> None:
        self.live |= tensor.requires_grad
        self.tensors.append((self.path[-1] if self.path else "", tensor))
        if self.reads:
            self._content(tensor)
        if tensor.is_leaf and tensor.grad is not None and self.reads:
            self._text("grad", "")
            self._content(tensor.grad)
        if vars(tensor) and self._is_new(tensor, None):
            self._named(vars(tensor))

    def _content(self, tensor: Tensor) -> None:
        self._text(
            "tensor",
            f"{tensor.dtype} {tensor.shape} {tensor.device} {tensor.requires_grad} {tensor.layout}",
        )
        if tensor.layout != torch.strided:
            entries = tensor.detach().to_sparse().coalesce()
            self._content(entries.indices())
            self._content(entries.values())
        elif tensor.is_quantized:
            self._content(tensor.dequantize())
        elif not tensor.is_meta:
            self.hasher.update(codec.tensor_bytes(tensor))

    def _file(self, path: Path) -> None:
        self._text("file", str(path))
        for one in _files(path) if self.reads else ():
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


def _ordinary(members: dict[str, Any]) -> list[str]:
    return sorted(name for name in members if not name.startswith("__"))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # `rglob` would pass over a linked folder, which is how data sets are often put together.
    folders = os.walk(path, followlinks=True)
    found = (Path(folder, name) for folder, _, names in folders for name in names)
    return sorted(one for one in found if one.is_file())
