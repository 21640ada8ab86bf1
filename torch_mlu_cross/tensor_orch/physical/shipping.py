"""Pickles work for another process, and runs it there."""

import contextlib
import functools
import importlib
import io
import marshal
import math
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from . import codec, origins, pickling, shelf, stale_modules, tracing
from .attempts import Timed, attempt
from .cells import Done, Failed
from .fingerprint import File
from .watching import LARGE_BYTES, SCALARS

# From this size a tensor in a parcel is mapped, and not copied.
_FRAME_BYTES = 1 << 14
# In a worker, by token: a parcel's file, its value, and the user's definitions in it.
_opened: dict[str, tuple[str, Any, list[Any]]] = {}
_registry, _opening = threading.Lock(), threading.Lock()
_Memoised = type(functools.cache(abs))
_LOST_GRADIENT = (
    "its inputs require gradients, which cannot flow between processes: use the serial or threads "
    "executor, or run under torch.no_grad()"
)


class Job(NamedTuple):
    """A pickled chunk of so many `cells`, and the `tokens` of its parcels."""

    payload: bytes
    tokens: tuple[str, ...]
    cells: int
    vectorized: bool
    timeout: float | None

    def failing(self, failed: Failed, cell: int | None, at_once: bool = False) -> list[Any]:
        """A reply in which one cell has failed. If which is not known, they are tried one by one."""
        if self.vectorized:
            return [(failed, 0)] * self.cells
        if cell is None and self.cells > 1 and not at_once:
            return []
        return [*[None] * (cell or 0), (failed, 0)]


class Reference:
    """It is unpickled as the value of a parcel."""

    def __init__(self, token: str) -> None:
        self.token = token

    def __reduce__(self) -> tuple[Any, ...]:
        return _parcel, (self.token,)


class TooLargeError(Exception):
    """A pickle has passed its limit."""


class _Limited(io.BytesIO):
    limit: int | None = None

    def write(self, data: Any) -> int:
        if self.limit and self.tell() + memoryview(data).nbytes > self.limit:
            raise TooLargeError
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    """`places` has, by id, the position of each class and function in a list that the reader has.

    `frames` takes buffers out of the pickle, and `token_of` makes parcels of large arrays and files.
    """

    def __init__(
        self,
        file: io.BytesIO,
        places: dict[int, int],
        frames: list[Any] | None = None,
        token_of: Callable[[Any], str] | None = None,
    ) -> None:
        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if frames is None or buffer.raw().nbytes < _FRAME_BYTES:
                return True
            frames.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        super().__init__(file, 5, in_band)
        self.places, self.frames, self.token_of = places, frames, token_of
        self.definitions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        large = type(value) is np.ndarray and value.nbytes >= LARGE_BYTES
        if large and self.token_of and not value.dtype.hasobject:
            return _parcel, (self.token_of(value),)
        if type(value) is File:
            token = self.token_of and self.token_of(value)
            return (
                (_parcel, (token,))
                if token
                else (File, (vars(value).get("_original", value._path),))
            )
        if isinstance(value, type | FunctionType):
            if id(value) in self.places:
                return _original, (self.places[id(value)],)
            if not origins.is_library(value.__module__):
                self.definitions.append(value)
                if origins.is_single_dispatch(value):
                    return _single_dispatch, (dict(vars(value)["registry"]),)
        # torch's own way is ten times slower, sends the whole storage behind a slice, and drops .grad.
        if codec.is_bare_tensor(value):
            grad = value.grad if value.is_leaf else None
            if self.token_of and value.nbytes >= LARGE_BYTES:
                return _view, (Reference(self.token_of(value)), value.requires_grad, grad)
            if self.frames is not None and value.nbytes >= _FRAME_BYTES:
                layout = (value.dtype, tuple(value.shape), str(value.device))
                data = pickle.PickleBuffer(codec.tensor_bytes(value))
                return _over, (data, *layout, value.requires_grad, grad)
            return _tensor, (codec.encode(value), value.requires_grad, grad)
        if type(value) is torch.nn.Parameter and value.grad is not None:
            return _with_grad, (*value.__reduce_ex__(4)[:2], value.grad)
        # The first would go by a name that the worker may lack, and the second may hold a lock.
        if type(value) is _Memoised and not origins.is_library(value.__module__):
            return _memoised, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is tracing.Observed:
            return self.dispatch_table[ModuleType](value)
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
        if (
            isinstance(value, type | FunctionType | torch.Tensor)
            or type(value) in self.dispatch_table
        ):
            return super().reducer_override(value)
        return pickling.with_left_out(value, cloudpickle.Pickler)


class _Unpickler(pickle.Unpickler):
    def __init__(self, frames: list[Any], definitions: list[Any]) -> None:
        super().__init__(io.BytesIO(frames[0]), buffers=frames[1:])
        self.definitions = definitions

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.definitions.__getitem__ if found is _original else found


def dumps(value: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), {}).dump(value)
    return buffer.getvalue()


@contextlib.contextmanager
def by_value(user_modules: Iterable[str]) -> Iterator[None]:
    """For `pack`. A worker's own import of these modules might not be what the key describes."""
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
            yield
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def pack(
    value: Any,
    token_of: Callable[[Any], str] | None,
    limit: int | None = None,
    in_frames: bool = False,
) -> tuple[list[Any], list[Any]]:
    """A pickle and any buffers that go with it, and the user's classes and functions in it."""
    file, frames = _Limited(), []  # type: ignore[var-annotated]
    file.limit, pickler = limit, _Pickler(file, {}, frames if in_frames else None, token_of)
    pickler.dump(value)
    # The pickler remembers what it has written, so these are references to the same objects.
    pickler.dump(definitions := list(pickler.definitions))
    return [file.getvalue(), *frames], definitions


def array_frames(array: Any) -> list[Any]:
    """Those of the parcel for an array or a tensor. If it is contiguous they share its memory."""
    if isinstance(array, torch.Tensor):
        array = array.detach()
    elif not (array.flags.c_contiguous or array.flags.f_contiguous):
        array = array.copy()
    return pack(array, None, in_frames=True)[0]


def file_frames(path: str, original: str) -> list[Any]:
    """Those of the parcel for a `File` that is at `path` here, and goes back as the `original`."""
    file = File(path)
    vars(file)["_original"] = original
    return [pickle.dumps(file) + pickle.dumps([])]


@stale_modules.renewed()
def run_job(
    job: Job,
    paths: dict[str, str],
    mark: Callable[[int, bool], None] = lambda cell, running: None,
    whole_process: bool = True,
) -> list[Any]:
    """The reply, for `receive`. `mark` hears which cell it is at, and whether that is running."""
    try:
        forget_dropped()
        with _opening:
            for token in job.tokens:
                if token not in _opened:
                    _opened[token] = (paths[token], *_unpack(shelf.mapped(paths[token])))
        (context, head, rows, live), definitions = _unpack([job.payload])
    except Exception:
        failed = Failed(f"its worker could not load it:\n{traceback.format_exc()}")
        return job.failing(failed, None)
    definitions += [definition for token in job.tokens for definition in _opened[token][2]]
    places = {id(definition): place for place, definition in enumerate(definitions)}
    reply: list[Any] = []
    outcomes = attempt(head._replace(rows=rows, live=live), whole_process)
    with context.applied(), contextlib.closing(outcomes):
        mark(0, True)
        for timed in outcomes:
            assert timed
            outcome, seconds = timed
            if type(outcome) is Done and type(outcome.value) in SCALARS:
                reply.append(timed)
            else:
                mark(len(reply), False)
                reply.append((_returned(outcome, places), seconds))
                if not job.vectorized and outcome.verdict and _has_large_frames(reply[-1][0]):
                    break
            mark(min(len(reply), job.cells - 1), True)
    mark(len(reply) - 1, False)
    return reply


def forget_dropped() -> None:
    """In a worker: let go of the parcels whose files have been removed."""
    with _opening:
        for token in [token for token, (path, *_) in _opened.items() if not os.path.exists(path)]:
            del _opened[token]


def receive(reply: list[Any], definitions: list[Any]) -> list[Timed]:
    """Classes and functions come back as the originals.

    A copy of a class would replace the methods of the original with ones whose globals are frozen.
    """
    for at, timed in enumerate(reply):
        if timed and type(timed[0]) is list:
            try:
                outcome = _Unpickler(timed[0], definitions).load()
            except Exception as error:
                outcome = Failed(f"its result cannot be loaded from the worker: {error!r}", error)
            reply[at] = outcome, timed[1]
    return reply


def _unpack(frames: list[Any]) -> tuple[Any, list[Any]]:
    unpickler = pickle.Unpickler(io.BytesIO(frames[0]), buffers=frames[1:])
    return unpickler.load(), unpickler.load()


def _returned(outcome: Done | Failed, places: dict[int, int]) -> Failed | list[Any]:
    """Each value is pickled by itself, into frames, so that one which cannot be fails alone."""
    if isinstance(outcome, Failed):
        return outcome._replace(error=None)
    if outcome.attached:
        return Failed(_LOST_GRADIENT)
    try:
        frames: list[Any] = []
        _Pickler(file := io.BytesIO(), places, frames).dump(outcome)
        # The next cell may use a buffer again. One that is large is not copied, but sent at once,
        # which a cell with no verdict cannot be.
        least = LARGE_BYTES if outcome.verdict else math.inf
        return [file.getvalue(), *(f if f.nbytes >= least else f.copy() for f in frames)]
    except Exception as error:
        return Failed(f"its result cannot be sent back from the worker: {error}")


def _has_large_frames(returned: Failed | list[Any]) -> bool:
    return type(returned) is list and any(frame.nbytes >= LARGE_BYTES for frame in returned[1:])


def _parcel(token: str) -> Any:
    return _opened[token][1]


def _view(whole: torch.Tensor, requires_grad: bool, grad: Any) -> Any:
    return _with_grad(whole.detach().requires_grad_, (requires_grad,), grad)


def _over(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], device: str, *gradient: Any
) -> Any:
    """A tensor on this buffer, if that is mapped. Otherwise it gets memory that torch may resize."""
    flat = torch.frombuffer(data, dtype=dtype)
    return _view(flat.view(shape).to(device, copy=not shelf.is_mapped(flat.data_ptr())), *gradient)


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
