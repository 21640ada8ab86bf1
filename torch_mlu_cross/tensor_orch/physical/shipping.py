"""Pickles work for another process, and runs it there."""

import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from . import codec, origins
from .cells import Chunk, Done, Failed
from .context import Context

_registry = threading.Lock()
_Memoised = type(functools.cache(abs))
_LOST_GRADIENT = (
    "its inputs require gradients, which cannot flow between processes: use the serial or threads "
    "executor, or run under torch.no_grad()"
)


class _Pickler(cloudpickle.Pickler):
    """`places` has, by id, the position of each class and function in a list that the reader has."""

    def __init__(self, file: io.BytesIO, places: dict[int, int]) -> None:
        super().__init__(file)
        self.places = places
        self.definitions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            if id(value) in self.places:
                return _original, (self.places[id(value)],)
            if not origins.is_library(value.__module__):
                self.definitions.append(value)
                if origins.is_single_dispatch(value):
                    return _single_dispatch, (dict(vars(value)["registry"]),)
        # torch's own way is ten times slower, sends the whole storage behind a slice, and drops .grad.
        if codec.is_plain_tensor(value):
            grad = value.grad if value.is_leaf else None
            return _tensor, (codec.encode(value), value.requires_grad, grad)
        if type(value) is torch.nn.Parameter and value.grad is not None:
            return _with_grad, (*value.__reduce_ex__(4)[:2], value.grad)
        # The first would go by a name that the worker may lack, and the second may hold a lock.
        if type(value) is _Memoised and not origins.is_library(value.__module__):
            return _memoised, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        # cloudpickle adds submodules by name, and fails on those with a class of their own, as
        # `torch.backends` has.
        if (
            isinstance(value, ModuleType)
            and type(value) is not ModuleType
            and value.__name__ in sys.modules
        ):
            return importlib.import_module, (value.__name__,)
        # cloudpickle drops the file name, and a failed cell's traceback would lose its lines.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, definitions: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.definitions = definitions

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.definitions.__getitem__ if found is _original else found


def dumps(value: Any, places: dict[int, int] | None = None) -> bytes:
    _Pickler(buffer := io.BytesIO(), places or {}).dump(value)
    return buffer.getvalue()


def ship(context: Context, chunk: Chunk, user_modules: Iterable[str]) -> tuple[bytes, list[Any]]:
    """The payload for `run_shipped`, and the user's classes and functions in it, for `receive`.

    The user's modules go by value. A worker's own import might not be what the key describes.
    """
    with _registry:
        already = cloudpickle.list_registry_pickle_by_value()
        modules = [
            sys.modules[name]
            for name in user_modules
            if name in sys.modules and name not in already
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickler = _Pickler(buffer := io.BytesIO(), {})
            pickler.dump((context, chunk))
            # The pickler remembers what it has written, so these are references to the same objects.
            pickler.dump(definitions := list(pickler.definitions))
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue(), definitions


def receive(outcome: bytes, definitions: list[Any]) -> Done | Failed:
    """Classes and functions come back as the originals.

    A copy of a class would replace the methods of the original with ones whose globals are frozen.
    """
    return _Unpickler(outcome, definitions).load()


def run_shipped(payload: bytes) -> list[bytes]:
    """Each outcome is pickled by itself, so that one which cannot be fails alone."""
    context: Context
    chunk: Chunk
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    (context, chunk), definitions = unpickler.load(), unpickler.load()
    places = {id(definition): place for place, definition in enumerate(definitions)}
    with context.applied():
        return [_returned(outcome, places) for outcome in chunk.run()]


def _returned(outcome: Done | Failed, places: dict[int, int]) -> bytes:
    if isinstance(outcome, Failed):
        return dumps(outcome._replace(error=None))
    if outcome.attached:
        return dumps(Failed(_LOST_GRADIENT))
    try:
        return dumps(outcome, places)
    except Exception as error:
        return dumps(Failed(f"its result cannot be sent back from the worker: {error}"))


def _original(place: int) -> Any:
    raise NotImplementedError("only `receive` has the originals")


def _tensor(data: bytes, requires_grad: bool, grad: Any) -> Any:
    return _with_grad(codec.decode(data).requires_grad_, (requires_grad,), grad)


def _with_grad(make: Any, arguments: tuple[Any, ...], grad: Any) -> Any:
    tensor = make(*arguments)
    tensor.grad = grad
    return tensor


def _memoised(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _single_dispatch(registry: dict[type, Any]) -> Any:
    function = functools.singledispatch(registry[object])
    for kind, method in registry.items():
        function.register(kind, method)
    return function
