"""Pickles work for another process, and runs it there."""

import importlib
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Iterable
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from . import codec
from .cells import Chunk, Done, Failed
from .context import Context

_registry = threading.Lock()
_LOST_GRADIENT = (
    "its inputs require gradients, which cannot flow between processes: use the serial or threads "
    "executor, or run under torch.no_grad()"
)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own way is ten times slower, and sends the whole storage behind a slice.
        if codec.is_plain_tensor(value):
            return _tensor, (codec.encode(value), value.requires_grad)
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


def dumps(value: Any, user_modules: Iterable[str] = ()) -> bytes:
    """The user's modules go by value. A worker's own import might not be what the key describes."""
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
            _Pickler(buffer := io.BytesIO()).dump(value)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def run_shipped(payload: bytes) -> list[bytes]:
    """Each outcome is pickled by itself, so that one which cannot be fails alone."""
    context: Context
    chunk: Chunk
    context, chunk = pickle.loads(payload)
    with context.applied():
        return [_returned(outcome) for outcome in chunk.run()]


def _returned(outcome: Done | Failed) -> bytes:
    if isinstance(outcome, Failed):
        return dumps(Failed(outcome.traceback))
    if outcome.attached:
        return dumps(Failed(_LOST_GRADIENT))
    try:
        return dumps(outcome)
    except Exception as error:
        return dumps(Failed(f"its result cannot be sent back from the worker: {error}"))


def _tensor(data: bytes, requires_grad: bool) -> Any:
    return codec.decode(data).requires_grad_(requires_grad)
