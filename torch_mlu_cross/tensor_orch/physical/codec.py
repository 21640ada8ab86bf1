"""Values as bytes: a JSON tree, a NUL, and then the buffers that the tree points into.

Only a value that holds other types than those below is pickled. docs/sweep-cache.md gives the format.
"""

import io
import json
import math
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import pickling

_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_CHANGEABLE = frozenset(("list", "set", "dict", "tensor", "array"))
_json, _from_json = json.JSONEncoder(separators=(",", ":")).encode, json.JSONDecoder().raw_decode


class UnavailableError(Exception):
    """An entry is whole, but cannot be loaded here."""


def is_plain_tensor(value: Any) -> bool:
    dense = type(value) is Tensor and value.layout == torch.strided
    return dense and not (value.is_meta or value.is_quantized or value.is_nested)


def tensor_bytes(tensor: Tensor) -> memoryview:
    """The elements in row-major order: those of the view alone, with any lazy conjugation done."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy().data


def encode(value: Any) -> bytes:
    kind = type(value)
    if (kind is float and math.isfinite(value)) or (kind is int and value.bit_length() < 64):
        return b"%r\0" % value
    try:
        tree = (writer := _Writer()).tree(value)
    except (_NotPlainError, RecursionError):
        # As one pickle, or a model and its optimiser would no longer share their parameters.
        _Pickler(file := io.BytesIO(), 4).dump(value)
        tree = ["pickle", *(writer := _Writer()).stored(file.getbuffer())]
    return b"".join([_json(tree).encode(), b"\0", *writer.buffers])


def decode(data: bytes, allow_pickle: bool = True) -> Any:
    """Stored pickles name this function."""
    end = data.index(b"\0")
    tree = _from_json(data[:end].decode())[0]
    if type(tree) is not list:
        return tree
    return _Reader(memoryview(data)[end + 1 :], allow_pickle).value(tree)


class _NotPlainError(Exception):
    pass


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's own way is ten times slower, and keeps the whole storage behind a slice.
        if is_bare_tensor(value) and value.is_contiguous() and not value.requires_grad:
            return decode, (encode(value),)
        if isinstance(value, Tensor | type):
            return NotImplemented
        return pickling.with_left_out(value, pickle.Pickler)


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self._length = 0
        # By id, the number of each list, set, dict, tensor and array, in the order that they end.
        self._numbers: dict[int, int] = {}

    def stored(self, buffer: Any) -> list[int]:
        self.buffers.append(buffer)
        self._length += len(buffer)
        return [self._length - len(buffer), self._length]

    def tree(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, float, str) or (kind is int and value.bit_length() < 64):
            return value
        if id(value) in self._numbers:
            return ["again", self._numbers[id(value)]]
        node = self._node(value, kind)
        if node[0] in _CHANGEABLE:
            self._numbers[id(value)] = len(self._numbers)
        return node

    def _node(self, value: Any, kind: type) -> list[Any]:
        if kind in _CONTAINERS.values():
            return [kind.__name__, *map(self.tree, value)]
        if kind is dict:
            return ["dict", *(self.tree(item) for pair in value.items() for item in pair)]
        if kind is int:
            return ["int", hex(value)]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if kind is bytes:
            return ["bytes", *self.stored(value)]
        if is_bare_tensor(value):
            dtype, device = str(value.dtype).removeprefix("torch."), str(value.device)
            return ["tensor", *self.stored(tensor_bytes(value)), dtype, list(value.shape), device]
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
            tag, order = "array" if kind is np.ndarray else "scalar", ["F"] * value.flags.fnc
            data = self.stored(value.tobytes(*order))
            return [tag, *data, value.dtype.str, list(value.shape), *order]
        raise _NotPlainError


class _Reader:
    def __init__(self, buffer: memoryview, allow_pickle: bool) -> None:
        self._buffer, self._allow_pickle = buffer, allow_pickle
        self._changeable: list[Any] = []

    def value(self, tree: Any) -> Any:
        if type(tree) is not list:
            return tree
        value = self._node(*tree)
        if tree[0] in _CHANGEABLE:
            self._changeable.append(value)
        return value

    def _node(self, tag: str, *rest: Any) -> Any:
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](map(self.value, rest))
        if tag == "dict":
            items = list(map(self.value, rest))
            return dict(zip(items[::2], items[1::2], strict=True))
        if tag == "again":
            return self._changeable[rest[0]]
        if tag == "int":
            return int(rest[0], 16)
        if tag == "complex":
            return complex(*rest)
        data, details = self._buffer[rest[0] : rest[1]], rest[2:]
        if tag == "bytes":
            return bytes(data)
        if tag == "tensor":
            return _tensor(data, *details)
        if tag in ("array", "scalar"):
            dtype, shape = details[:2]
            order: Any = "F" if details[2:] else "C"
            array = np.frombuffer(data, dtype).reshape(shape, order=order).copy(order)
            return array if tag == "array" else array[()]
        if not self._allow_pickle:
            raise UnavailableError("it is pickled, and allow_pickle is off")
        return pickle.loads(data)


def is_bare_tensor(value: Any) -> bool:
    """Whether the user has set no attribute on it. Those with an underscore are torch's notes."""
    return is_plain_tensor(value) and all(name[0] == "_" for name in vars(value))


def _tensor(data: memoryview, dtype: str, shape: list[int], device: str) -> Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    if len(data):
        tensor.view(-1).view(torch.uint8).numpy().data[:] = data
    try:
        return tensor if device == "cpu" else tensor.to(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UnavailableError(
            f"it was computed on {device}, which cannot be used here ({error})"
        ) from None
