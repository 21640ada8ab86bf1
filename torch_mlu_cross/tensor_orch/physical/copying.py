"""Copies a cell's arguments, all but the parts that are large or cannot be copied."""

import contextlib
import enum
import functools
import io
import pickle
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._torch_internals import OP_TYPES
from . import codec, contents, origins, pickling
from .calls import Task
from .fingerprint import GLOBAL_GENERATORS, File
from .survey import Survey
from .watching import LARGE_BYTES, SCALARS, is_read_only

# What is copied for one cell: bytes of arrays, items of a nested container, and objects in all.
_BYTES, _ITEMS, _OBJECTS = 8 << 20, 1000, 200_000
_IMMUTABLE = (
    *(np.number, np.bool_, np.character, np.datetime64, np.timedelta64, np.dtype, np.ufunc),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, *OP_TYPES),
    *(enum.Enum, PurePath, File, range, type(...), types.CodeType),
)
_DEFINITIONS = (type, types.FunctionType, types.ModuleType, Task)
# By type, about how many bytes an item takes.
_CONTAINERS: dict[type, int] = {list: 8, tuple: 8, dict: 32, set: 32, frozenset: 32}


@pickling.for_each_type
def is_immutable(kind: Any) -> bool:
    return kind in SCALARS or issubclass(kind, _IMMUTABLE)


def is_small_tensor(value: Any, live: bool) -> bool:
    """Whether `own_tensor` is all that it takes to copy it."""
    return _is_simple_tensor(value, live) and value.nbytes < LARGE_BYTES


def own_tensor(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and not tensor.requires_grad:
        return tensor.clone()
    own = tensor.detach().clone()
    if type(tensor) is torch.nn.Parameter:
        own = torch.nn.Parameter(own, requires_grad=False)
    if tensor.is_leaf and tensor.grad is not None:
        own.grad = tensor.grad.clone()
    return own.requires_grad_(tensor.requires_grad)


class Copier:
    """Makes copies of some values, in which the parts refer to each other as in the originals.

    It is a pickle, with arrays and all that is not copied kept beside it.

    Args:
        whole: for each value, whether to copy even its large parts.
        live: whether tensors that require a gradient must stay themselves, for it to reach them.
        kept: the ids of objects not to copy.

    Attributes:
        shared: each part that can change and is not copied, with the position of its value.
        definitions: the user's functions, classes and modules, which are never copied.
        copied: the ids of the parts that are.
    """

    def __init__(
        self, values: Sequence[Any], whole: Sequence[bool], live: bool, kept: Collection[int]
    ) -> None:
        self._count, kept, careful = len(values), set(kept), False
        while True:
            pickler = _Pickler(file := io.BytesIO(), live, kept, careful)
            try:
                for pickler.position, value in enumerate(values):
                    pickler.whole = whole[pickler.position]
                    pickler.dump(value)
            except Exception:  # It has too many parts, or pickling failed in any way.
                if id(value) in kept:
                    raise
                kept.add(id(value))
                continue
            overlapping = _overlapping(pickler.arrays) - kept
            if not overlapping and careful >= pickler.met_handle:
                break
            kept, careful = kept | overlapping, pickler.met_handle or careful
        self._pickle, self._beside = file.getvalue(), pickler.beside
        self.shared, self.definitions = pickler.shared, pickler.definitions
        self.copied = pickler.copied

    def copies(self) -> list[Any]:
        unpickler: Any = _Unpickler(io.BytesIO(self._pickle))
        made = [make(part) if make else part for make, part in self._beside]
        unpickler.persistent_load = made.__getitem__
        return [unpickler.load() for _ in range(self._count)]


class _Unpickler(pickle.Unpickler):
    """The base class takes no attributes."""


class _Pickler(pickle.Pickler):
    """With `careful`, a library's object that holds something uncopyable is not copied either.

    A queue or a writer with its own buffers and the original's lock or file would be neither.
    """

    def __init__(self, file: io.BytesIO, live: bool, kept: set[int], careful: bool) -> None:
        super().__init__(file, 4)
        self._live, self._kept, self._careful = live, kept, careful
        self.position, self.whole, self.met_handle = 0, False, False
        self.beside: list[tuple[Callable[[Any], Any] | None, Any]] = []
        self.shared: list[tuple[int, Any]] = []
        self.definitions: list[Any] = []
        self.arrays: list[Any] = []
        self.copied: dict[int, Any] = {}
        self._places: dict[int, int] = {}
        self._recipes: dict[int, Any] = {}
        self._bytes, self._objects = _BYTES, _OBJECTS
        self._unshareable: set[int] = set()

    def persistent_id(self, value: Any) -> int | None:
        """Its place beside the pickle, or None for a part to be pickled."""
        kind = type(value)
        self._objects -= not self.whole
        if self._objects < 0 and id(value) not in self._kept:
            raise OverflowError
        if kind in SCALARS and (kind not in (str, bytes) or len(value) < 64):
            return None
        if id(value) not in self._places and id(value) not in self.copied:
            self._sort(value)
        return self._places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        return self._recipes.pop(id(value), NotImplemented)

    def _sort(self, value: Any) -> None:
        kind = type(value)
        if is_immutable(kind) or id(value) in GLOBAL_GENERATORS or value is torch.default_generator:
            self._put(value)
            if isinstance(value, enum.Enum):
                self.definitions.append(kind)
        elif isinstance(value, _DEFINITIONS) or _is_wrapper(value):
            self._definition(value)
        elif pickling.holds_no_data(value):
            self.met_handle = True
            self._put(value)
        elif id(value) in self._kept:
            self._share(value)
        elif isinstance(value, Tensor):
            self.arrays.append(value)
            simple = _is_simple_tensor(value, self._live)
            self._copy(value, own_tensor, value.nbytes) if simple else self._share(value)
        elif isinstance(value, np.ndarray):
            self._array(value)
        elif kind in _CONTAINERS:
            self._container(value)
        elif contents.is_table(value) and self._is_large(np.sum(value.memory_usage())):
            self._share(value, _lazy_table)
        else:
            self._object(value)

    def _definition(self, value: Any) -> None:
        closure = type(value) is types.FunctionType and value.__closure__
        if closure and not origins.has_its_name(value):
            self._share(value)
            return
        self._put(value)
        name = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
        if not (isinstance(value, type | types.ModuleType) and origins.is_library(name)):
            self.definitions.append(value)

    def _array(self, array: np.ndarray) -> None:
        plain, objects = type(array) is np.ndarray, array.dtype.hasobject
        self.arrays.append(array)
        if isinstance(array, np.memmap) or (is_read_only(array) and self._is_large(array.nbytes)):
            self._share(array)
        elif plain and (not objects or SCALARS.issuperset(map(type, array.flat))):
            self._copy(array, _own_array, array.nbytes)
        elif self._is_large(array.nbytes) or (objects and array.size > _ITEMS and not self.whole):
            self._share(array)
        else:
            self._object(array)

    def _container(self, items: Any) -> None:
        kind, size = type(items), len(items) * _CONTAINERS[type(items)]
        if len(items) <= 16:
            self.copied[id(items)] = items
        elif self._is_large(size):
            self._share(items)
        elif SCALARS.issuperset(map(type, [*items, *items.values()] if kind is dict else items)):
            self._copy(items, kind, size)
        elif len(items) > _ITEMS and not self.whole:
            self._share(items)
        else:
            self.copied[id(items)] = items

    def _object(self, value: Any) -> None:
        kind, recipe = type(value), None
        if kind is types.MethodType:
            recipe = kind, (value.__func__, value.__self__)
        # A copy that is collected would close or delete what the original still uses.
        elif kind in (io.StringIO, io.BytesIO) or not (
            hasattr(kind, "__del__") or (self._careful and _holds_a_handle(value))
        ):
            with contextlib.suppress(Exception):
                recipe = pickling.completed(value, pickling.recipe_of(value), lambda *_: True)
        if recipe is None:
            self.met_handle = True
            self._share(value)
        elif isinstance(recipe, str) or _is_a_marker(value, recipe):
            self._put(value)
        else:
            # SciPy puts these in order in place, as it reads them.
            if contents.is_sparse(value) and not getattr(value, "has_canonical_format", True):
                self._unshareable.update(
                    map(id, vars(value).values()) if value.format != "coo" else ()
                )
            self.copied[id(value)], self._recipes[id(value)] = value, recipe

    def _copy(self, value: Any, make: Callable[[Any], Any], size: int) -> None:
        if self._is_large(size) and id(value) not in self._unshareable:
            self._share(value)
            return
        self._bytes -= 0 if self.whole else size
        self.copied[id(value)] = value
        self._put(value, make)

    def _is_large(self, size: int) -> bool:
        return not self.whole and (size >= LARGE_BYTES or size > max(self._bytes, 1024))

    def _share(self, value: Any, make: Callable[[Any], Any] | None = None) -> None:
        self.shared.append((self.position, value))
        self._put(value, make)

    def _put(self, value: Any, make: Callable[[Any], Any] | None = None) -> None:
        self._places[id(value)] = len(self.beside)
        self.beside.append((make, value))


def _is_simple_tensor(value: Any, live: bool) -> bool:
    plain = codec.is_plain_tensor(value.data if type(value) is torch.nn.Parameter else value)
    return plain and not vars(value) and not (live and value.requires_grad)


def _is_wrapper(value: Any) -> bool:
    """Whether it is a function that a library has compiled or memoised."""
    own = getattr(value, "__dict__", ()) if callable(value) else ()
    is_partial = isinstance(value, functools.partial | types.MethodType)
    return "__wrapped__" in own and not is_partial and origins.is_library(type(value).__module__)


def _is_a_marker(value: Any, recipe: tuple[Any, ...]) -> bool:
    """Whether it is a library's object with nothing but an identity, as `dataclasses.MISSING`."""
    bare = (
        len(recipe[1]) == 1 and recipe[1][0] is type(value) and all(x is None for x in recipe[2:])
    )
    fillable = isinstance(value, Collection) or type(value).__module__ == "argparse"
    return bare and not fillable and origins.is_library(type(value).__module__)


def _holds_a_handle(value: Any) -> bool:
    if not origins.is_library(type(value).__module__):
        return False
    (survey := Survey()).over(value)
    return bool(survey.unreadable)


def _own_array(array: np.ndarray) -> np.ndarray:
    own = array.copy("K")
    own.flags.writeable = array.flags.writeable
    return own


def _lazy_table(table: Any) -> Any:
    """From pandas 3, it copies a column when that is first written to."""
    own = table.copy(deep=False)
    vars(own).update({name: x for name, x in vars(table).items() if name[0] != "_"})
    return own


def _overlapping(arrays: list[Any]) -> set[int]:
    """The ids of those that share memory with another. Copies of them would not."""
    found: set[int] = set()
    unended: list[tuple[int, Any]] = []
    spans = sorted(_spans(arrays), key=lambda span: span[0]) if len(arrays) > 1 else ()
    for start, end, array in spans:
        unended = [span for span in unended if span[0] > start]
        for _, other in unended:
            if not {id(array), id(other)} <= found and _share_memory(array, other):
                found |= {id(array), id(other)}
        unended.append((end, array))
    return found


def _spans(arrays: list[Any]) -> Iterator[tuple[int, int, Any]]:
    """The first address of each, and that after its last."""
    for array in arrays:
        if isinstance(array, np.ndarray):
            start, size, strides = array.ctypes.data, array.itemsize, array.strides
        elif _is_simple_tensor(array, live=False):
            start, size = array.data_ptr(), array.element_size()
            strides = tuple(size * stride for stride in array.stride())
        else:
            continue
        if 0 not in array.shape:
            ends = [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
            low, high = sum(x for x in ends if x < 0), sum(x for x in ends if x > 0)
            yield start + low, start + high + size, array


def _share_memory(*pair: Any) -> bool:
    try:
        one, other = (x.detach().numpy() if isinstance(x, Tensor) else x for x in pair)
        return bool(np.shares_memory(one, other, max_work=10_000))  # type: ignore[arg-type]
    except (TypeError, RuntimeError):  # NumPy lacks the dtype or device, or it is too hard to say.
        return True
