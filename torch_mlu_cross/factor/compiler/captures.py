"""All that a function can reach from outside: through its closure, globals, attributes and helpers.

The result is a key, which is equal only if a trace would be the same, and the tensors, of which
the key has the layouts alone. It is taken before every use of a trace, so it has to be quick.
"""

import collections
import dataclasses
import enum
import functools
import operator
import sys
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from ..._reach import reach
from ..._slots import declared_slots
from ..._torch_internals import OP_TYPES
from .places import Places

# With more to look at, tracing again is as quick.
_MOST_OBJECTS = 20_000
# A sweep over a loss's scale makes ever new ones.
_MOST_SEALED = 1024
# Packages whose functions depend on their arguments alone, but for those named below.
_PURE = {
    *("torch", "torch_mlu_cross", "numpy", "math", "cmath", "builtins", "operator", "_operator"),
    *("functools", "_functools", "itertools", "collections", "contextlib", "copy", "dataclasses"),
    *("abc", "enum", "typing", "types", "numbers", "warnings"),
}
_IMPURE_BUILT_INS = {"open", "input", "eval", "exec", "globals", "__import__", "id", "hash"}
_IMPURE = {"random", "load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap"}
_IMPURE |= {"__globals__"}
# The types of a named tuple's fields, and of NumPy's functions.
_STATELESS = {"_tuplegetter", "_ArrayFunctionDispatcher"}
# Code that names one of these can read attributes that it does not name.
_READS_ANY = {
    *("getattr", "hasattr", "vars", "dir", "__dict__", "__getattribute__", "format", "copy"),
    *("attrgetter", "methodcaller", "asdict", "astuple", "replace", "deepcopy"),
}
_BY_VALUE = {type(None), bool, int, str, bytes, range, type(...), torch.dtype, torch.device}
_BY_VALUE |= {torch.Size, torch.layout, torch.memory_format, np.ufunc}
_BY_VALUE |= {types.MethodDescriptorType, types.WrapperDescriptorType}
_BY_VALUE |= {types.MemberDescriptorType, types.GetSetDescriptorType}
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# The constructors of objects that have no state beyond their attributes and items.
_TRANSPARENT = {
    kind.__new__
    for kind in (object, *_CONTAINERS, types.SimpleNamespace, functools.partial, property)
} | {staticmethod.__new__, classmethod.__new__}
_HIDDEN = {
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Captures(NamedTuple):
    key: Hashable
    tensors: list[Tensor]


# The functions that reach only a library's code and frozen values.
_sealed: dict[Any, Captures] = {}


def captures(function: Any) -> Captures | None:
    """Of a function, or of a tuple of them. None if some state cannot be seen, such as a clock's."""
    return _captures(function)[0]


class Watch:
    """The `captures` of the same functions time after time. A copy has to start afresh."""

    def __init__(self) -> None:
        self._last: tuple[tuple[Any, ...], Captures | None, Places | None] = (), None, None

    def captures(self, functions: tuple[Any, ...]) -> Captures | None:
        before, found, places = self._last
        is_same = len(before) == len(functions) and all(map(operator.is_, before, functions))
        if not (found and is_same and (places is None or places.are_unchanged())):
            found, places = _captures(functions)
            if places:
                places.remember()
            self._last = functions, found, places
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ()


def _captures(function: Any) -> tuple[Captures | None, Places | None]:
    """With the places that were read, unless none of those can change."""
    try:
        if known := _sealed.get(function):
            return known, None
    except TypeError:  # It has no hash.
        pass
    walk = _Walk()
    try:
        walk.add(function)
        walk.finish()
    except (_HiddenStateError, RecursionError):
        return None, None
    found = Captures(tuple(walk.key), walk.tensors)
    if walk.is_frozen:
        if len(_sealed) >= _MOST_SEALED:
            _sealed.clear()
        _sealed[function] = found
    return found, None if walk.is_frozen else walk.places


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    layout = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    return tensor.shape, layout, tensor.dtype, tensor.device, tensor.requires_grad


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return array.shape, array.dtype, xxhash.xxh3_128_digest(content)


def _is_frozen(value: Any, kind: type) -> bool:
    """Whether it can never change, and is equal only to what acts as it does. Its parts may."""
    if kind is types.FunctionType:
        return _is_pure(value.__globals__.get("__name__")) and not value.__closure__
    if dataclasses.is_dataclass(kind) and _is_pure(kind.__module__):
        compared = all(field.compare for field in dataclasses.fields(kind))
        return compared and type(value).__dataclass_params__.frozen
    return kind in (tuple, types.MethodType)


class _HiddenStateError(Exception):
    pass


class _Kind(NamedTuple):
    """What there is to know of the instances of a class.

    Attributes:
        own: the user's classes among its bases.
        is_lazy: only the user's code reads its attributes, so those it never names do not count.
    """

    is_transparent: bool
    slots: tuple[str, ...]
    own: tuple[type, ...]
    is_lazy: bool


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> _Kind:
    bases, slots = cls.__mro__, list[str]()
    for base in bases:
        slots += [*declared_slots(base), *_HIDDEN.get(base, ())]
    own = tuple(base for base in bases if not _is_pure(base.__module__))
    foreign = {base.__module__ for base in bases if base not in own}
    makers = (base.__new__ for base in bases)
    native = next(new for new in makers if not isinstance(new, types.FunctionType))
    is_lazy = bool(own) and foreign <= {"builtins", "abc", "typing"}
    return _Kind(native in _TRANSPARENT, tuple(slots), own, is_lazy)


def _is_pure(module: Any) -> bool:
    parts = module.split(".") if isinstance(module, str) else [""]
    return parts[0] in _PURE and "random" not in parts


class _Walk:
    """Whatever it reads that could change, it lists in `places`."""

    def __init__(self) -> None:
        self.places = Places()
        self.key: list[Any] = []
        self.tensors: list[Tensor] = []
        self.is_frozen = True
        # What has been visited, with its number. The object is kept so that its id stays its own.
        self._seen: dict[int, tuple[int, Any]] = {}
        # The attributes that the user's code names, and the namespaces in which only those count.
        self._names: set[str] = set()
        self._reads_any = False
        self._lazy: list[tuple[Mapping[str, Any], set[str], bool]] = []

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _BY_VALUE:
            self.key += kind, value
        elif kind in (float, complex, slice) or isinstance(value, np.generic | np.dtype):
            self.key += kind, repr(value)
        elif id(value) in self._seen:
            self.key += "again", self._seen[id(value)][0]
        else:
            if len(self.key) > _MOST_OBJECTS:
                raise _HiddenStateError
            self._seen[id(value)] = len(self._seen), value
            self.key.append(kind)
            self.places.objects.append(value)
            self.is_frozen = self.is_frozen and _is_frozen(value, kind)
            self._reference(value, kind)

    def finish(self) -> None:
        """Take the attributes that are named, whose code may name more."""
        before = -1
        while before != len(self.key):
            before = len(self.key)
            for number, (members, taken, is_library) in enumerate(self._lazy):
                takes_all = self._reads_any and not is_library
                wanted = members.keys() if takes_all else self._names & members.keys()
                for name in sorted(wanted - taken):
                    taken.add(name)
                    if name in self._names or not name.startswith(("__", "_abc_")):
                        self.key += number, name
                        self.add(members[name])
        for members, _, is_library in self._lazy:
            if self._reads_any and not is_library:
                self.places.containers.append(members)
            else:
                self.places.names.append((members, self._names))

    def _reference(self, value: Any, kind: type) -> None:
        if kind is types.FunctionType:
            self._function(value)
        elif isinstance(value, Tensor):
            self.key += _layout(value)
            self.places.measures.append((_layout, value))
            self.tensors.append(value)
            self._members(self._whole(value, "__dict__"))
        elif kind is np.ndarray and not value.dtype.hasobject:
            self.key += _contents(value)
            self.places.measures.append((_contents, value))
        elif isinstance(value, types.ModuleType):
            self._module(value)
        elif kind is types.MethodType:
            self._items((value.__func__, value.__self__))
        elif kind is types.BuiltinFunctionType:
            self._built_in(value)
        elif isinstance(value, type):
            self.key.append(value)
            self._class(value, is_called=True)
            self._class(kind, is_called=False)
        elif isinstance(value, enum.Enum):
            self.add(value.value)
            self._class(kind, is_called=False)
        elif isinstance(value, OP_TYPES) or kind.__name__ in _STATELESS:
            self.key.append(value)
        else:
            self._object(value, _kind(kind))

    def _object(self, value: Any, kind: _Kind) -> None:
        if not kind.is_transparent:
            raise _HiddenStateError
        if isinstance(value, _CONTAINERS):
            self.places.containers.append(value)
            self._items(value)
            if isinstance(value, dict):
                self._items(value.values())
        if kind.slots:
            self._items([self._attribute(value, name) for name in kind.slots])
        if kind.own:
            self._class(type(value), is_called=False)
        if not hasattr(value, "__dict__"):
            return
        if kind.is_lazy:
            self._lazy.append((self._attribute(value, "__dict__"), set(), False))
        elif members := self._whole(value, "__dict__"):
            self._members(members)

    def _class(self, cls: type, is_called: bool) -> None:
        kind = _kind(cls)
        if kind.own and not kind.is_transparent and not issubclass(cls, enum.Enum):
            raise _HiddenStateError
        for base in kind.own:
            # Python calls the special methods unnamed, and a library may call any of a subclass.
            members = vars(base)
            self.places.containers.append(members)
            for name, member in members.items():
                is_special = name.startswith("__")
                if name in ("__init__", "__post_init__", "__new__") and not is_called:
                    continue
                if is_special and isinstance(member, types.FunctionType | staticmethod):
                    if name not in ("__repr__", "__hash__", "__setattr__", "__delattr__"):
                        self._members({name: member})
                elif not (kind.is_lazy or is_special or name.startswith("_abc_")):
                    self._members({name: member})
            self._lazy.append((members, set(), False))

    def _module(self, module: types.ModuleType) -> None:
        self.key.append(module)
        is_library = _is_pure(module.__name__)
        self.places.names.append((vars(module), ("__getattr__",)))
        if not is_library and "__getattr__" in vars(module):
            raise _HiddenStateError
        self._lazy.append((vars(module), set(), is_library))

    def _built_in(self, function: Any) -> None:
        owner = function.__self__
        if owner is None or isinstance(owner, types.ModuleType | type):
            module = function.__module__ or getattr(owner, "__module__", "torch")
            if not _is_pure(module) or function.__name__ in _IMPURE | _IMPURE_BUILT_INS:
                raise _HiddenStateError
            self._reads_any |= function.__name__ in _READS_ANY
            self.key.append(function)
        else:
            self._items((function.__name__, owner))

    def _function(self, function: Any) -> None:
        code, outside = self._attribute(function, "__code__"), function.__globals__
        self.key.append(code)
        for cell in function.__closure__ or ():
            self.places.attributes.append((cell, "cell_contents"))
            try:
                self.add(cell.cell_contents)
            except ValueError:  # The variable has not been assigned yet.
                self.key.append(None)
        if _is_pure(outside.get("__name__")):
            if function.__name__ in _IMPURE:
                raise _HiddenStateError
            return
        self._items(self._attribute(function, "__defaults__") or ())
        self._members(self._whole(function, "__kwdefaults__"))
        self._members(self._whole(function, "__dict__"))
        taken = reach(code)
        if _IMPURE_BUILT_INS.intersection(taken.globals) or _IMPURE & taken.attributes:
            raise _HiddenStateError
        self._names |= taken.attributes
        self._reads_any |= not _READS_ANY.isdisjoint(taken.names) or "__dict__" in taken.attributes
        for names in (outside, function.__builtins__):
            self.places.names.append((names, taken.globals))
            self._members({name: names[name] for name in taken.globals if name in names})
        for name, level, _ in taken.imports:
            if level or name not in sys.modules:
                raise _HiddenStateError
            modules = name, name.partition(".")[0]
            self.places.names.append((sys.modules, modules))
            self._items([sys.modules[one] for one in modules])

    def _attribute(self, value: Any, name: str) -> Any:
        self.places.attributes.append((value, name))
        return getattr(value, name, None)

    def _whole(self, value: Any, name: str) -> Mapping[str, Any]:
        """An attribute that is None, or a mapping all of which is read."""
        members = self._attribute(value, name)
        self.places.containers.append({} if members is None else members)
        return members or {}

    def _members(self, members: Mapping[str, Any]) -> None:
        self.key.append(tuple(members))
        for member in members.values():
            self.add(member)

    def _items(self, items: Iterable[Any]) -> None:
        for item in items:
            self.add(item)
        self.key.append("end")
