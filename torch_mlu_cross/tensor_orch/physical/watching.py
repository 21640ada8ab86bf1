"""Notices a cell that changes what it shares with others, which would corrupt them unseen."""

import contextlib
import functools
import marshal
import mmap
import os
import sys
import time
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _reach
from ..._reach import Reach
from . import codec, origins, pickling, shelf
from .calls import Task
from .fingerprint import File, ItemisedWalk, closure_of
from .survey import Survey

SCALARS = frozenset((float, int, str, bool, type(None), bytes, complex))
# From this size cells share a value and do not copy it, and a worker is sent it only once.
LARGE_BYTES = 1 << 20
_WATCHED_TENSORS, _WATCHED_ELEMENTS, _PIECE_BYTES = 1000, 4096, 1 << 24


class ChangedError(RuntimeError):
    """A cell changed something that it shares."""


class Watch:
    """A value as it is now, to compare with later.

    With `with_code` that takes in all that its functions and classes reach. Otherwise those are only
    listed in `definitions`. `ignore` has names to leave out.

    Attributes:
        is_lent: whether a cell has had it.
        seconds: about how long a comparison takes.
        objects: by id, all in it that can change.
        codes: the ids of its code objects, and `taken` each (module, attribute) that they name.
        opaque: the things in it whose content cannot be read.
    """

    def __init__(self, value: Any, ignore: frozenset[str], with_code: bool) -> None:
        self.value, self._ignore, self._with_code = value, ignore, with_code
        self.is_lent = False
        look, self._state = self._look()
        self.objects = {id(x): x for _, x in look.seen.values()} | look.arrays
        self.codes, self.taken, self.opaque = look.codes, look.taken, look.opaque
        self.definitions, self.tensors = look.met, [tensor for _, tensor in look.tensors]
        self.names_ops = look.names_ops
        if self._state is None:
            self.opaque.append(value)

    def change(self) -> str:
        """The words for a part that has changed, such as "the value x", or else nothing."""
        then, now = self._state, self._look()[1]
        if then is None or then == now:
            return ""
        named = (part for part in _changed(then, now or {}) if part.startswith("the "))
        return next(named, "an outside value")

    def accept_changes(self, writer: "Watch") -> bool:
        """Compare with how it is now from here on, if the `writer` reaches all that has changed.

        Whether there was a change, and it was accepted.
        """
        then, (look, now) = self._state, self._look()
        if then is None or now is None or then == now:
            return False
        if id(self.value) not in writer.objects:
            # By name, or else by identity, as the writer may have a value under another name.
            reached = {part for part in writer._state or () if part.startswith("the ")}
            # A package gains an attribute for each submodule. Its other values are parts of their own.
            reached |= {
                f"the value {name}"
                for name, value in look.named
                if id(value) in writer.objects or isinstance(value, types.ModuleType)
            }
            if not reached.issuperset(filter(None, _changed(then, now))):
                return False
        self._state = now
        return True

    def _look(self) -> tuple["_Look", dict[str, str] | None]:
        start, look, state = time.thread_time(), _Look(self._ignore), None
        look.with_code = self._with_code
        # Another thread may change it meanwhile, and an odd tensor may refuse to be read.
        with contextlib.suppress(Exception):
            if digest := look.over(self.value).digest:
                state = {**look.parts(), "": digest.hex()}
        self.seconds = time.thread_time() - start
        return look, state


class _Look(ItemisedWalk):
    """Its digests hold only within a process, which lets it take short cuts."""

    with_code = True

    def __init__(self, ignore: frozenset[str] = frozenset()) -> None:
        super().__init__(ignore)
        self.arrays: dict[int, Any] = {}
        self.codes: set[int] = set()
        self.taken: set[tuple[str, str]] = set()
        self.opaque: list[Any] = []
        self.met: list[Any] = []
        self.named: list[tuple[str, Any]] = []
        self.names_ops = False

    def _function(self, function: types.FunctionType) -> None:
        if self.with_code:
            super()._function(function)
            self._take(function.__globals__, _reach.reach(function.__code__).globals)
            return
        self.met.append(function)
        if not origins.has_its_name(function):
            self._outside(closure_of(function))

    def _class(self, kind: type) -> None:
        if self.with_code:
            super()._class(kind)
        elif not origins.is_library(kind.__module__):
            self.met.append(kind)

    def _module(self, module: types.ModuleType, reach: Reach | None) -> None:
        if not self.with_code:
            self.met.append(module)
            return
        super()._module(module, reach)
        if module.__name__ in self.user_modules:
            self._take(vars(module), reach.names if reach else (*vars(module), "__dict__"))

    def _take(self, members: dict[str, Any], names: Iterable[str]) -> None:
        # A worker is sent copies of modules, which cover nothing of those that it imports.
        module = members.get("__name__", "")
        if getattr(sys.modules.get(module), "__dict__", None) is members:
            self.taken.update((module, name) for name in names)

    def _imported(self, name: str, module: types.ModuleType | None, reach: Reach) -> None:
        # A worker imports it for itself, and may not get what the key describes. So it is not taken
        # as covered, and its use is recorded.
        codes, taken, self.codes, self.taken = self.codes, self.taken, set(), set()
        self._outside({name: module}, reach)
        self.codes, self.taken = codes, taken

    def _member(self, name: str, member: Any, reach: Reach | None) -> None:
        if name in self.ignore:
            # What is left out of the key is left out of the record too.
            self.codes.update(map(id, _ignored_code(member)))
        # An `enum.Flag` notes there each combination that it has made.
        elif name != "_value2member_map_":
            self.named.append((name, member))
            super()._member(name, member, reach)

    def _code(self, code: types.CodeType) -> None:
        self.codes.update(map(id, _nested(code)))
        self.names_ops |= "ops" in code.co_names
        self._text("code", str(id(code)))

    def _object(self, value: Any) -> None:
        if pickling.holds_no_data(value):
            return
        if isinstance(value, weakref.ref):
            self.add(value())
        elif isinstance(value, Tensor):
            self._tensor(value)
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._array(np.asarray(value))
            self.add(None if isinstance(value, np.memmap) else getattr(value, "__dict__", None))
        else:
            super()._object(value)

    def _recipe(self, value: Any, recipe: tuple[Any, ...]) -> None:
        if len(recipe) > 2 and type(recipe[2]) is dict:
            lazy = pickling.cached_properties(type(value))
            state = {name: member for name, member in recipe[2].items() if name not in lazy}
            recipe = (*recipe[:2], state or None, *recipe[3:])
        super()._recipe(value, (*recipe, None, None, None)[:5])

    def _unreadable(self, value: Any, why: str) -> None:
        try:
            self._bytes(memoryview(value).cast("B"))
        except (TypeError, ValueError, BufferError):
            self.opaque += [value] * (not isinstance(value, Task))

    def _array(self, array: np.ndarray) -> None:
        self.arrays[id(array)] = array
        self._text("array", f"{array.dtype.str} {array.shape}")
        if is_read_only(array):
            return
        array = array.T if array.flags.f_contiguous else array
        rows = max(1, len(array) * _PIECE_BYTES // max(array.nbytes, 1)) if array.ndim else 0
        pieces = [array] if array.flags.c_contiguous else _pieces(array, rows)
        for piece in pieces:
            self._bytes(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)

    def _content(self, tensor: Tensor) -> None:
        self.arrays[id(tensor)] = tensor
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            # In the order of its memory it may need no copy.
            tensor = tensor.detach().permute(np.argsort(tensor.stride())[::-1].tolist())
        super()._content(tensor)

    def _bytes(self, data: memoryview) -> None:
        written = _is_written(data) if data.nbytes >= LARGE_BYTES else None
        self.hasher.update(data if written is None else os.urandom(16 * written))

    def _dict(self, mapping: Any) -> None:
        self._items("keys", list(mapping))
        self._items("values", list(mapping.values()))

    def _set(self, items: Any) -> None:
        self.arrays[id(items)] = items
        self._items("set", list(items))

    def _items(self, tag: str, items: Any) -> None:
        if len(items) > 8 and SCALARS.issuperset(map(type, items)):
            # Later versions of the format depend on reference counts.
            self.hasher.update(marshal.dumps(list(items), 2))
        else:
            super()._items(tag, items)

    def _file(self, file: File) -> None:
        self._text("file", str(file))

    def _annotations(self, owner: Any, outside: dict[str, Any]) -> None:
        pass

    def _version(self, module: str) -> str:
        return ""


def is_read_only(array: np.ndarray) -> bool:
    """Whether nothing can write to its memory, as when it lies in `bytes` or a file opened to read."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, bytes | mmap.mmap) and memoryview(owner).readonly


def watchable(tensors: list[tuple[Any, Tensor]]) -> list[tuple[Any, Tensor]]:
    """As many as can be looked at around every cell."""
    return tensors[:_WATCHED_TENSORS]


def stamp(tensor: Tensor | None) -> Any:
    """Something cheap that changes when torch changes the tensor or its gradient."""
    if tensor is None:
        return None
    version = 0 if tensor.is_inference() else tensor._version
    if not (tensor.requires_grad and tensor.is_leaf):
        return id(tensor), version
    # A step written as `p.data -= ...` leaves the version as it was.
    small = type(tensor) is torch.nn.Parameter and tensor.numel() <= _WATCHED_ELEMENTS
    readable = small and tensor.is_cpu and codec.is_plain_tensor(tensor.data)
    return version, stamp(tensor.grad), readable and bytes(codec.tensor_bytes(tensor))


def _changed(then: dict[str, str], now: dict[str, str]) -> list[str]:
    """The parts that both states have, with different digests."""
    return [part for part, digest in then.items() if now.get(part, digest) != digest]


def _pieces(array: np.ndarray, rows: int) -> Iterator[np.ndarray]:
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _nested(constant)


def _ignored_code(value: Any) -> list[types.CodeType]:
    """The code that comes with a value, without a look at its data."""
    (survey := Survey()).over(value if callable(value) else type(value))
    functions = [x for x in survey.definitions() if type(x) is types.FunctionType]
    return [code for function in functions for code in _nested(function.__code__)]


def _is_written(data: memoryview) -> bool | None:
    """For memory that a worker has mapped privately, whether any page was written. Else None.

    Linux lists each page as present (bit 63) or swapped (62), and as still the file's (61).
    """
    start = np.frombuffer(data, np.uint8).ctypes.data
    if not (shelf.is_mapped(start) and _has_page_map()):
        return None
    first, last = start // mmap.PAGESIZE, (start + data.nbytes - 1) // mmap.PAGESIZE
    with open("/proc/self/pagemap", "rb") as file:
        file.seek(8 * first)
        flags = np.frombuffer(file.read(8 * (last - first + 1)), np.uint64) >> np.uint64(61)
    return bool(((flags > 1) & (flags % 2 == 0)).any())


@functools.cache
def _has_page_map() -> bool:
    return os.access("/proc/self/pagemap", os.R_OK)
