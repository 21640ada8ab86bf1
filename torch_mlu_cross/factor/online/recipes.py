"""Models, manifolds and losses as JSON, and back again.

What is built in goes by its module's and its own name, with its fields. Whatever is the user's goes
by its name alone, and is supplied again. Reading imports nothing that a file names, and calls none
of its functions.
"""

import dataclasses
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import GraphError
from ..factors import lenses
from ..manifolds.protocol import Motion
from ..model.closures import Captured

_ROOT = __name__.rsplit(".", 2)[0] + "."
_HOMES = tuple(
    _ROOT + x for x in ("factors.", "manifolds.", "model.", "pose", "formats.record_factors")
)
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def name_of(own: Any) -> str:
    """Of something that is the user's: a function's name, or an object's class's."""
    return getattr(own, "__name__", type(own).__name__)


class Writer:
    """
    Attributes:
        custom: the user's objects, by the names that they have been given.
    """

    def __init__(self) -> None:
        self.custom: dict[str, Any] = {}
        self._names = {id(value): name for name, value in _built_in().items()}

    def recipe(self, value: Any) -> Any:
        if isinstance(value, Motion):
            return ["motion", value.value]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.dtype):
            return ["dtype", str(value)]
        if type(value) is torch.Tensor:
            return ["tensor", str(value.dtype), value.tolist()]
        if type(value) is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, Captured):
            return ["captured"]
        if id(value) in self._names:
            return ["built-in", self._names[id(value)]]
        if type(value) is tuple:
            return ["tuple", *map(self.recipe, value)]
        if id(type(value)) in self._names:
            names = getattr(value, "_fields", None) or [x.name for x in dataclasses.fields(value)]
            fields = {name: self.recipe(getattr(value, name)) for name in names}
            return ["record", self._names[id(type(value))], fields]
        if (
            type(value) is functools.partial
            and id(value.func) in self._names
            and not value.keywords
        ):
            return ["partial", *map(self.recipe, (value.func, *value.args))]
        if isinstance(value, types.MethodType) and id(type(value.__self__)) in self._names:
            return ["method", self.recipe(value.__self__), value.__name__]
        return ["custom", self._custom_name(value)]

    def _custom_name(self, value: Any) -> str:
        for name, own in self.custom.items():
            if own is value or (isinstance(value, types.MethodType) and own == value):
                return name
        name, count = name_of(value), 1
        while name in self.custom:
            count += 1
            name = f"{name_of(value)} {count}"
        self.custom[name] = value
        return name


class Reader:
    """A recipe that is not valid raises a `LookupError`, a `TypeError` or a `ValueError`."""

    def __init__(self, custom: Mapping[str, Any]) -> None:
        self._custom, self._built_in = custom, _built_in()

    def made(self, recipe: Any) -> Any:
        match recipe:
            case ["motion", int(value)]:
                return Motion(value)
            case ["dtype", str(name)]:
                return _DTYPES[name]
            case ["tensor", str(name), list(numbers)]:
                return torch.tensor(numbers, dtype=_DTYPES[name], device="cpu")
            case ["bytes", str(digits)]:
                return bytes.fromhex(digits)
            case ["captured"]:
                return Captured()
            case ["built-in", str(name)]:
                return self._built_in[name]
            case ["tuple", *items]:
                return tuple(map(self.made, items))
            case ["record", str(name), dict(fields)] if _is_record(self._built_in[name]):
                return self._built_in[name](**{key: self.made(x) for key, x in fields.items()})
            case ["partial", ["built-in", str(name)], *arguments]:
                return functools.partial(self._built_in[name], *map(self.made, arguments))
            case ["method", ["record", *_] as owner, str(name)] if not name.startswith("__"):
                return getattr(self.made(owner), name)
            case ["custom", str(name)]:
                return self._custom[name]
            case list() | dict():
                raise GraphError(f"{str(recipe)[:60]} describes nothing")
        return recipe


def _built_in() -> dict[str, Any]:
    """The functions and the records of the modules that define factors, and the camera models."""
    found: dict[str, Any] = {f"lens {name}": lens for name, lens in lenses.LENSES.items()}
    found |= {f"lens of {size}": lens for size, lens in lenses.BY_SIZE.items()}
    for home, module in list(sys.modules.items()):
        for name, value in vars(module).items() if home.startswith(_HOMES) else ():
            is_code = isinstance(value, types.FunctionType) or _is_record(value)
            if is_code and value.__module__ == home:
                found[f"{home.rpartition('.')[2]}.{name}"] = value
    return found


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))
