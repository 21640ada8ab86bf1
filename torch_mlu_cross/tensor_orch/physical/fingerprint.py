"""Digests of values and functions by their content, the same in every process."""

import contextlib
import functools
import inspect
import os
import random
import re
import sys
import types
import typing
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _reach
from ..._reach import Reach
from ..._torch_internals import OP_TYPES
from . import codec, contents, files, origins, pickling
from .calls import Task

_ATOMS = (type(None), bool, float, complex, str, bytes, range, type(...), torch.dtype, torch.device)
LEAVES = frozenset((int, *_ATOMS))
_NO_NAMES = (frozenset[str](), frozenset[str]())
_BY_TEXT = (np.dtype, *OP_TYPES)
# Behind `from random import shuffle` and SciPy's distributions. Their state differs in each process.
GLOBAL_GENERATORS = {id(f.__self__) for f in (random.seed, np.random.rand)}  # type: ignore[union-attr]
# Attributes that say where a thing is, or that Python and pydantic work out from the others.
_BOOKKEEPING = re.compile(
    r"__(module|(qual)?name|doc|dict|weakref|firstlineno|static_attributes|slotnames|annotat\w+"
    r"|abstractmethods|dataclass_(fields|params)|wrapped|builtins|cached|file|loader|package|path"
    r"|spec|warningregistry|pydantic_(core_schema|validator|serializer|parent_namespace))__"
)


class File(os.PathLike[str]):
    """A path whose content, or for a folder that of all its files, is part of a key.

    Pass it as an argument or in `define(depends=...)`. It opens like any path: `open(file)`,
    `Path(file)`. The content is read as each run starts. If it changes during the run, the cells
    that depend on it are no longer cached.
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


class UnkeyableError(Exception):
    """Its text ends a sentence about what the walk has come to."""


class Walk:
    """Goes once through a value and all that its code reaches.

    Attributes:
        ignore: the names of globals and closure variables to leave out.
        ignored_attributes: those of an object to leave out, if its pickle does too.
        user_modules: the names of those reached.
        tensors: each one reached, with its nearest name.
        snapshots: one for each `File`.
        seen: by id, what can contain itself, with the order in which it was reached.
    """

    # Whether it reads tensors, arrays and files.
    reads = True

    def __init__(self, ignore: frozenset[str] = frozenset()) -> None:
        from xxhash import xxh3_128

        self.hasher: Any = xxh3_128()
        self.ignore = self.ignored_attributes = ignore
        self.live = False
        self.user_modules: set[str] = set()
        self.tensors: list[tuple[str, Tensor]] = []
        self.ignored: list[Tensor] = []
        self.snapshots: list[files.Snapshot] = []
        self.path: list[str] = []
        # The object is kept so that its id stays its own.
        self.seen: dict[Any, tuple[int, Any]] = {}
        self._sets_to_enter, self._reads_docstrings = -1, False

    def over(self, value: Any) -> Fingerprint:
        try:
            self.add(value)
            if self._reads_docstrings:
                self._docstrings()
        except (UnkeyableError, RecursionError) as error:
            cause = "is nested too deeply" if isinstance(error, RecursionError) else str(error)
            return Fingerprint(None, True, f"{' -> '.join(self.path[-4:]) or 'it'} {cause}")
        return Fingerprint(self.hasher.digest(), self.live)

    def definitions(self) -> list[Any]:
        """The user's classes and functions among all that it has seen."""
        return [x for _, x in self.seen.values() if is_users_definition(x)]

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
            self._array(value)
        elif kind is File:
            self._file(value)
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
            self._dict(value)
        elif isinstance(value, types.ModuleType):
            self._module(value, reach)
        elif origins.is_single_dispatch(value):
            self._items("dispatch", list(value.registry.items()))
        elif kind is types.FunctionType:
            self._function(value)
        elif isinstance(value, type) and kind is not types.GenericAlias:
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
            self._extension(sys.modules.get(value.__module__))
        elif isinstance(value, Task):
            self._task(value)
        elif id(value) in GLOBAL_GENERATORS:
            self._class(kind)
        # From Python 3.14, a dispatching method is an object that holds its instance.
        elif isinstance(value, functools.partial) or kind.__name__ == "_singledispatchmethod_get":
            self._object(value)
        elif self._is_library(kind.__module__) and "__wrapped__" in dir(value):
            self._items("wrapper", (kind, value.__wrapped__))
            self._options(value)
        else:
            self._object(value)

    def _task(self, task: Task) -> None:
        """A defined function that another uses. What was declared of it holds for that one too."""
        if not task._cache:
            self._unreadable(task, "is defined with cache=False")
        outer, self.ignore = self.ignore, self.ignore | task._ignore
        options = (task._depends, task._vectorize, getattr(task, "_reduce", ()))
        self._items("task", (task.function, *options))
        self.ignore = outer

    def _dict(self, mapping: Any) -> None:
        self._items("dict", list(mapping.items()))

    def _set(self, items: Any) -> None:
        def alone(item: Any) -> bytes:
            # This only has to give an order. Sets that lead back to each other would never end.
            walk = type(self)(self.ignore)
            walk._sets_to_enter = 1 if self._sets_to_enter < 0 else self._sets_to_enter - 1
            with contextlib.suppress(UnkeyableError):
                walk.add(item)
            return walk.hasher.digest()

        if self._sets_to_enter:
            self._items(type(items).__name__, sorted(items, key=alone) if self.reads else items)

    def _object(self, value: Any) -> None:
        if (parts := contents.canonical(value)) is not None:
            self._items("content", (type(value), *parts))
        elif type(value) is np.ndarray and value.dtype == object:
            self._items(f"objects {value.shape}", value.ravel().tolist())
        elif type(value) is functools.singledispatchmethod:
            self.add(value.dispatcher)
        elif type(value) is typing.ForwardRef:
            self.add(value.__forward_arg__)
        else:
            self._pickled(value)

    def _pickled(self, value: Any) -> None:
        """By the recipe from which pickle would rebuild it, and what that leaves out."""
        recipe = None
        if not isinstance(value, Tensor | torch.UntypedStorage):
            with contextlib.suppress(Exception):
                recipe = pickling.recipe_of(value)
        if recipe is None:
            self._unreadable(value, f"is a {type(value).__name__}, whose content cannot be read")
        elif isinstance(recipe, str):
            self._items("global", (type(value), recipe, getattr(value, "__dict__", None)))
        else:
            self._recipe(value, recipe)
            self._left_out(pickling.left_out(value, recipe), recipe)

    def _left_out(self, members: dict[str, Any], recipe: tuple[Any, ...]) -> None:
        self._extra({k: v for k, v in members.items() if k not in self.ignored_attributes})

    def _recipe(self, value: Any, recipe: tuple[Any, ...]) -> None:
        self._items("object", (*recipe[:3], *(items and list(items) for items in recipe[3:5])))

    def _function(self, function: types.FunctionType) -> None:
        code, outside = function.__code__, function.__globals__
        cells = closure_of(function)
        if self._is_library_file(code.co_filename):
            self._library(
                outside.get("__name__", ""), f"{function.__qualname__} {code.co_firstlineno}"
            )
            # A library's decorator or factory may hold the user's function or numbers.
            if not origins.is_exported(function):
                self._named(cells)
            return
        self.user_modules.add(outside.get("__name__", ""))
        reach = _reach.reach(code)
        self._reads_docstrings |= not {"__doc__", "getdoc"}.isdisjoint(reach.names)
        self._text("function", function.__name__)
        with self._part("function", function.__qualname__):
            self._code(code)
            self._items("defaults", (function.__defaults__, function.__kwdefaults__))
            self._outside({name: outside[name] for name in reach.globals if name in outside}, reach)
            self._outside(cells, reach)
            # `globals()[name]` and `sys.modules[__name__]` may take anything from its own module.
            if "globals" in reach.globals or (
                "__name__" in reach.globals and "modules" in reach.names
            ):
                self._outside({name: outside[name] for name in _ordinary(outside)})
            self._named({k: v for k, v in vars(function).items() if not k.startswith("__")})
            for module, level, members in reach.imports:
                if level == 0 and self._is_library(module):
                    self._library(module, "")
                    continue
                try:
                    imported = __import__(module, outside, None, members, level)
                except ImportError:
                    imported = None
                self._imported(module, imported, reach)
            self._annotations(function, outside)
            self._extra(_dunders(vars(function)))

    def _imported(self, name: str, module: types.ModuleType | None, reach: Reach) -> None:
        self._named({name: module}, reach)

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
        if self._is_library(kind.__module__) and "<locals>" not in kind.__qualname__:
            self._library(kind.__module__, kind.__qualname__)
            return
        self.user_modules.add(kind.__module__)
        # The metaclass of Cython's functions has a descriptor in place of its module's name.
        metaclass = type(kind) if isinstance(type(kind).__module__, str) else None
        with self._part("class", kind.__qualname__):
            self._items("class", (kind.__qualname__, kind.__bases__, metaclass))
            fields = vars(kind).get("__dataclass_fields__", {})
            self._items("fields", [(name, dict(field.metadata)) for name, field in fields.items()])
            bookkeeping = (types.GetSetDescriptorType, types.MemberDescriptorType)
            members = {k: v for k, v in vars(kind).items() if not isinstance(v, bookkeeping)}
            plain = {
                name: member
                for name, member in members.items()
                if callable(member) or not name.startswith(("__", "_abc_"))
            }
            self._named(plain)
            self._annotations(kind, getattr(sys.modules.get(kind.__module__), "__dict__", {}))
            self._extra({k: v for k, v in _dunders(members).items() if k not in plain})

    def _module(self, module: types.ModuleType, reach: Reach | None) -> None:
        if self._is_library(module.__name__):
            self._library(module.__name__, "")
            return
        self.user_modules.add(module.__name__)
        members = vars(module)
        wanted = [*(reach.names if reach else _ordinary(members)), "__getattr__"]
        self._outside({name: members[name] for name in wanted if name in members}, reach)
        self._extra({} if reach else _dunders(members))
        self._extension(module)

    def _extension(self, module: types.ModuleType | None) -> None:
        """A module that the user has compiled counts by its file."""
        file = getattr(module, "__file__", None) or ""
        if file.endswith(tuple(EXTENSION_SUFFIXES)) and not self._is_library_file(file):
            self._extra({"__file__": File(file)})

    def _annotations(self, owner: Any, outside: dict[str, Any]) -> None:
        """With the globals that those written as text name. One that cannot be read counts by name."""
        found: dict[str, Any] = {}
        with contextlib.suppress(NameError):  # From Python 3.14, they are evaluated now.
            found = inspect.get_annotations(owner)
        words = [word for x in found.values() if type(x) is str for word in _names_in(x)]
        for name, member in [*found.items(), *((x, outside[x]) for x in words if x in outside)]:
            seen, depth, ignore = len(self.seen), len(self.path), self.ignore
            try:
                self._named({name: member}, Reach((), tuple(words), (), *_NO_NAMES))
            except UnkeyableError:
                self.seen = dict(list(self.seen.items())[:seen])
                self.path, self.ignore = self.path[:depth], ignore

    def _docstrings(self) -> None:
        self._items("docstrings", [definition.__doc__ for definition in self.definitions()])

    def _options(self, wrapper: Any) -> None:
        self._extra(contents.options(wrapper))

    def _extra(self, members: dict[str, Any]) -> None:
        """State that neither a thing's code nor its pickle shows."""
        if members:
            self._named(members)

    def _outside(self, members: dict[str, Any], reach: Reach | None = None) -> None:
        """Globals, closure variables or a module's attributes."""
        self._named(members, reach)

    def _named(self, members: dict[str, Any], reach: Reach | None = None) -> None:
        for name, member in members.items():
            self._member(name, member, reach)
        self._text("end", "")

    def _member(self, name: str, member: Any, reach: Reach | None) -> None:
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

    def _array(self, array: np.ndarray) -> None:
        self._text("array", f"{array.dtype} {array.shape}")
        if self.reads:
            self._bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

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
            self._bytes(codec.tensor_bytes(tensor))

    def _bytes(self, data: memoryview) -> None:
        self.hasher.update(data)

    def _file(self, file: File) -> None:
        self._text("file", str(file))
        with self._part("file", str(file)):
            self.snapshots.append(files.Snapshot(Path(file), self.hasher))

    def _library(self, module: str, name: str) -> None:
        self._text("library", f"{module} {name} {self._version(module)}")

    def _version(self, module: str) -> str:
        return origins.version(module.partition(".")[0])

    def _is_library(self, module: str | None) -> bool:
        return origins.is_library(module)

    def _is_library_file(self, filename: str) -> bool:
        return origins.is_library_file(filename)

    def _unreadable(self, value: Any, why: str) -> None:
        raise UnkeyableError(why)

    def _part(self, kind: str, name: str) -> contextlib.AbstractContextManager[None]:
        """A block for something that a user would call by a name."""
        return contextlib.nullcontext()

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
            self._again(number)
        return number == count

    def _again(self, number: int) -> None:
        self._text("again", str(number))


class ItemisedWalk(Walk):
    """Also has a digest for each function, class, outside value and file, to say which changed."""

    def __init__(self, ignore: frozenset[str] = frozenset()) -> None:
        super().__init__(ignore)
        self._hashers = {"depends": self.hasher}
        self._versions: dict[str, str] = {}
        self._order = self.hasher.copy()

    def over(self, value: Any) -> Fingerprint:
        found = super().over(value)
        if found.digest is None:
            return found
        self._order.update(repr(self.parts()).encode())
        return found._replace(digest=self._order.digest())

    def parts(self) -> dict[str, str]:
        """A digest or a version, by words such as "the function train"."""
        return {name: x.hexdigest() for name, x in self._hashers.items()} | self._versions

    @contextlib.contextmanager
    def _part(self, kind: str, name: str) -> Iterator[None]:
        label, outer = f"the {kind} {name.rpartition('<locals>.')[2]}", self.hasher
        self._text("part", label)
        self.hasher = self._hashers.setdefault(label, type(outer)())
        try:
            yield
        finally:
            self._text("end", "")
            self.hasher = outer

    def _outside(self, members: dict[str, Any], reach: Reach | None = None) -> None:
        for name, member in members.items():
            if name in self.ignore:
                self._member(name, member, reach)
                continue
            with self._part("value", name):
                self._member(name, member, reach)

    def _version(self, module: str) -> str:
        if version := super()._version(module):
            self._versions[f"the version of {module.partition('.')[0]}"] = version
        return ""

    def _again(self, number: int) -> None:
        # In a part, the number would change with every edit that comes before it.
        self._text("again", "")
        self._order.update(b"%d," % number)


def is_users_definition(value: Any) -> bool:
    if type(value) is types.FunctionType:
        return not origins.is_library_file(value.__code__.co_filename)
    return isinstance(value, type) and not origins.is_library(value.__module__)


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    return cells


@functools.lru_cache(maxsize=4096)
def _names_in(expression: str) -> tuple[str, ...]:
    try:
        return compile(expression, "<annotation>", "eval").co_names
    except (SyntaxError, ValueError):
        return ()


def _ordinary(members: dict[str, Any]) -> list[str]:
    return sorted(name for name in members if not name.startswith("__"))


def _dunders(members: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in members.items() if k[:2] == "__" and not _BOOKKEEPING.fullmatch(k)}
