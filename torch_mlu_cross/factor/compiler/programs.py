"""The trace of a function, kept for as long as it is sure to be the one that tracing would give."""

import collections
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .captures import captures
from .expressions import NotCompilable
from .outside import Prologue
from .tracing import Trace, trace

_T = TypeVar("_T")
# Derivatives of more operations than this would keep LLVM for several seconds.
_MOST_DERIVED = 60_000
# Many more than any graph has, and few enough that their expressions take little memory.
_MOST_KEPT = 128

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A worker that is forked while another thread compiles would inherit the lock, held.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Program:
    """A function as expressions. See `Trace` for its `table`, `inputs`, `outputs` and `tables`."""

    def __init__(self, traced: Trace) -> None:
        self.table, self.inputs, self.outputs, self.tables = traced[:4]
        self._derived: dict[Hashable, Any] = {}

    def derived(self, make: Callable[..., _T], *options: Hashable) -> _T:
        """`make(self, *options)`, such as a kernel, which is made once or refused once."""
        key = (make, options)
        if key not in self._derived:
            with _lock:
                try:
                    self.table.allow(_MOST_DERIVED)
                    self._derived[key] = make(self, *options)
                except NotCompilable as refusal:
                    self._derived[key] = _Refused(str(refusal))
        found = self._derived[key]
        if isinstance(found, _Refused):
            raise NotCompilable(found.reason)
        return found


class _Refused(NamedTuple):
    reason: str


class _Known(NamedTuple):
    """`captured` has the places of the prologue's tensors among all that the function reaches."""

    program: Program
    prologue: Prologue
    captured: list[int]


class _Recent(collections.OrderedDict[Hashable, Any]):
    def find(self, key: Hashable) -> Any:
        found = self.get(key)
        if found is not None:
            self.move_to_end(key)
        return found

    def keep(self, key: Hashable, value: _T) -> _T:
        self[key] = value
        if len(self) > _MOST_KEPT:
            self.popitem(last=False)
        return value


_by_captures, _by_expressions = _Recent(), _Recent()


def program_of(
    function: Callable[..., Sequence[Tensor]],
    layout: Hashable,
    examples: Callable[[], Sequence[Tensor]],
) -> tuple[Program, list[Tensor]]:
    """A function's program, and the tables that it reads, as they are now.

    Args:
        layout: is equal only for `examples` of the same shapes and dtypes.
        examples: makes arguments on which the function runs, in case it has to be traced.

    Raises:
        NotCompilable: the function has to be left to torch.
    """
    reached = captures(function)
    key = reached and (reached.key, layout, torch.get_default_dtype())
    with _lock:
        known = _by_captures.find(key)
        if isinstance(known, _Refused):
            raise NotCompilable(known.reason)
        if reached and known:
            tables = known.prologue.run([reached.tensors[at] for at in known.captured])
            if tables is not None:
                return known.program, tables
        try:
            traced = trace(function, examples())
        except NotCompilable as refusal:
            if key:
                _by_captures.keep(key, _Refused(str(refusal)))
            raise
        # Tracing again mostly gives what it gave before, whose kernels are then there already.
        outline = _outline(traced), layout
        program = _by_expressions.find(outline) or _by_expressions.keep(outline, Program(traced))
        places = {id(x): at for at, x in enumerate(reached.tensors)} if reached else {}
        if key and traced.is_complete and all(id(x) in places for x in traced.captured):
            captured = [places[id(x)] for x in traced.captured]
            _by_captures.keep(key, _Known(program, traced.prologue, captured))
    tables = traced.prologue.run(traced.captured)
    if tables is None:
        raise NotCompilable("it gives something else each time")
    return program, tables


def _outline(traced: Trace) -> Hashable:
    def numbers(scalars: Any) -> tuple[int, ...]:
        return tuple([scalar.number for scalar in scalars])

    return (
        tuple([(node.op, numbers(node.args), repr(node.detail)) for node in traced.table.nodes]),
        tuple([(x.shape, numbers(x.flat)) for x in traced.outputs]),
        numbers(traced.table.requirements),
        tuple(traced.tables),
    )
