"""Makes jobs of one run's chunks. A large value becomes a parcel, which is sent only once."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ... import _torch_internals
from ..errors import SweepError
from . import carried, shipping
from .cells import Chunk
from .fingerprint import File
from .plan import Plan
from .watching import LARGE_BYTES

_SMALL = (float, int, bool, type(None), complex)


@dataclass(eq=False)
class Parcel:
    """`definitions` are the user's classes and functions in it, and `needs` the parcels.

    One that stands for a `file` has no frames.
    """

    token: str = field(default_factory=lambda: os.urandom(16).hex())
    definitions: list[Any] = field(default_factory=list)
    needs: "Needs" = field(default_factory=dict)
    file: carried.Original | None = None


# Each parcel comes after those that it needs, and has a function that gives its frames.
Needs = dict[Parcel, Callable[[], list[Any]]]


class Shipment(NamedTuple):
    """A job, and what stays with the caller: its parcels, and the definitions for `receive`."""

    job: shipping.Job
    needs: Needs
    definitions: list[Any]


class Parcels:
    """Those of one run. `dropped` gets the token of each once the run has let go of its value.

    An array or tensor is a parcel wherever it is. Any other value is one only if it is a whole
    argument, or the function with all that it reaches, since the parts of a value may refer to each
    other. `kept` gets such a parcel's token and frames, and returns the frames to hold on to.
    `with_files` makes a parcel of each `File` too, for workers that may not have the caller's disk.
    """

    def __init__(
        self,
        plan: Plan,
        dropped: Callable[[str], None],
        kept: Callable[[str, list[Any]], list[Any]],
        with_files: bool = False,
    ) -> None:
        self._plan, self._dropped, self._kept, self._with_files = plan, dropped, kept, with_files
        self._files: dict[tuple[File, bool], Parcel] = {}
        self._dependencies: list[File] = []
        self._arrays: dict[Any, tuple[Parcel, weakref.finalize[Any, Any]]] = {}
        self._objects: dict[int, tuple[Any, Parcel, list[Any]]] = {}
        self._heads: dict[int, Chunk] = {}

    def ship(self, chunk: Chunk) -> Shipment:
        self._forget_unused()
        head = self._heads.setdefault(id(chunk.call), chunk._replace(rows=[], live=[]))
        declared = _torch_internals.pytree.tree_leaves(chunk.call.task._depends)
        self._dependencies = [x for x in declared if type(x) is File]
        try:
            with shipping.by_value(self._plan.user_modules):
                with contextlib.suppress(shipping.TooLargeError):
                    return self._shipment(head, chunk, LARGE_BYTES)
                values = {id(x): x for row in chunk.rows for x in row if type(x) not in _SMALL}
                for value in (head, *values.values()):
                    if id(value) not in self._objects:
                        self._wrap_if_large(value)
                return self._shipment(head, chunk, None)
        except Exception as error:
            raise SweepError(
                f"{chunk.call.task._name} or its arguments cannot be sent to a worker: {error}"
            ) from error

    def close(self) -> None:
        for _, finalizer in list(self._arrays.values()):
            finalizer()
        while self._files:
            self._dropped(self._files.popitem()[1].token)
        while self._objects:
            self._dropped(self._objects.popitem()[1][1].token)

    def _shipment(self, head: Chunk, chunk: Chunk, limit: int | None) -> Shipment:
        needs: Needs = {}

        def sent(value: Any) -> Any:
            if id(value) not in self._objects:
                return value
            _, parcel, frames = self._objects[id(value)]
            needs.update(parcel.needs)
            needs[parcel] = lambda: frames
            return shipping.Reference(parcel.token)

        rows = [tuple(map(sent, row)) for row in chunk.rows] if self._objects else chunk.rows
        (payload,), definitions = shipping.pack(
            (self._plan.context, sent(head), rows, chunk.live), self._arrays_into(needs), limit
        )
        definitions += [definition for parcel in needs for definition in parcel.definitions]
        task, tokens = chunk.call.task, tuple(parcel.token for parcel in needs)
        job = shipping.Job(payload, tokens, len(rows), bool(chunk.call.mapped), task._timeout)
        return Shipment(job, needs, definitions)

    def _wrap_if_large(self, value: Any) -> None:
        parcel = Parcel()
        frames, parcel.definitions = shipping.pack(
            value, self._arrays_into(parcel.needs), in_frames=True
        )
        if sum(memoryview(frame).nbytes for frame in frames) >= LARGE_BYTES:
            self._objects[id(value)] = value, parcel, self._kept(parcel.token, frames)

    def _arrays_into(self, needs: Needs) -> Callable[[Any], str]:
        def token_of(array: np.ndarray | Tensor | File) -> str:
            if isinstance(array, File):
                return self._file_into(needs, array) if self._with_files else ""
            key, memory = _place(array)
            if key not in self._arrays:
                self._arrays[key] = Parcel(), weakref.finalize(memory, self._drop_array, key)
            parcel = self._arrays[key][0]
            needs[parcel] = lambda: shipping.array_frames(array)
            return parcel.token

        return token_of

    def _file_into(self, needs: Needs, file: File) -> str:
        if (key := (file, file in self._dependencies)) not in self._files:
            self._files[key] = Parcel(file=carried.Original.of(*key))
        needs[self._files[key]] = list
        return self._files[key].token

    def _drop_array(self, key: Any) -> None:
        self._dropped(self._arrays.pop(key)[0].token)

    def _forget_unused(self) -> None:
        # A list takes no weak reference, so its count is compared with that of a new object.
        unused, *counts = _references([(object(),), *self._objects.values()])
        for key, count in zip(list(self._objects), counts, strict=True):
            if count <= unused:
                self._dropped(self._objects.pop(key)[1].token)


def _references(entries: list[tuple[Any, ...]]) -> Iterator[int]:
    return (sys.getrefcount(entry[0]) for entry in entries)


def _place(array: np.ndarray | Tensor) -> tuple[Any, Any]:
    """What is equal for views of the same elements, and the object that owns their memory."""
    if isinstance(array, Tensor):
        memory = array.untyped_storage()
        layout = (array.storage_offset(), array.stride(), array.is_conj(), array.is_neg())
        return (id(memory), array.dtype, array.shape, *layout), memory
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return (array.__array_interface__["data"], array.dtype, array.shape, array.strides), owner
