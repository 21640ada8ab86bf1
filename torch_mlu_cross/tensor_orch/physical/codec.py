"""Values as bytes: a JSON tree, a NUL, and then the buffers that the tree points into.

Only values of other types than those below are pickled. docs/sweep-cache.md gives the format.
"""

import json
import pickle
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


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
    buffers: list[Any] = []
    header = json.dumps(_tree(value, buffers, [0]), separators=(",", ":"))
    return b"".join([header.encode(), b"\0", *buffers])


def decode(data: bytes, allow_pickle: bool = True) -> Any:
    end = data.index(b"\0")
    return _value(json.loads(data[:end]), memoryview(data)[end + 1 :], allow_pickle)


def _tree(value: Any, buffers: list[Any], length: list[int]) -> Any:
    kind = type(value)
    if value is None or kind in (bool, float, str) or (kind is int and value.bit_length() < 64):
        return value

    def stored(buffer: Any) -> list[int]:
        buffers.append(buffer)
        length[0] += len(buffer)
        return [length[0] - len(buffer), length[0]]

    if kind in _CONTAINERS.values():
        return [kind.__name__, *(_tree(item, buffers, length) for item in value)]
    if kind is dict:
        return ["dict", *(_tree(item, buffers, length) for pair in value.items() for item in pair)]
    if kind is int:
        return ["int", hex(value)]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is bytes:
        return ["bytes", *stored(value)]
    if is_plain_tensor(value):
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", *stored(tensor_bytes(value)), dtype, list(value.shape), str(value.device)]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        tag = "array" if kind is np.ndarray else "scalar"
        return [tag, *stored(value.tobytes()), value.dtype.str, list(value.shape)]
    return ["pickle", *stored(pickle.dumps(value, protocol=4))]


def _value(tree: Any, buffer: memoryview, allow_pickle: bool) -> Any:
    if type(tree) is not list:
        return tree
    tag, *rest = tree
    if tag in _CONTAINERS or tag == "dict":
        items = [_value(item, buffer, allow_pickle) for item in rest]
        return (
            dict(zip(items[::2], items[1::2], strict=True))
            if tag == "dict"
            else _CONTAINERS[tag](items)
        )
    if tag == "int":
        return int(rest[0], 16)
    if tag == "complex":
        return complex(*rest)
    data, details = buffer[rest[0] : rest[1]], rest[2:]
    if tag == "bytes":
        return bytes(data)
    if tag == "tensor":
        return _tensor(data, *details)
    if tag in ("array", "scalar"):
        array = np.frombuffer(data, details[0]).reshape(details[1]).copy()
        return array if tag == "array" else array[()]
    if not allow_pickle:
        raise UnavailableError("it is pickled, and allow_pickle is off")
    return pickle.loads(data)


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
