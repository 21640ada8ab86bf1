"""Compiled calls outside a solve, for functions of vectors: over many items, or along a sequence.

A function takes and gives tensors of (entries, items), and treats each item alone. Callers hold the
tensors the other way round, as (items, entries). torch runs the function wherever compiled code would
lose something: a gradient, a device, a chosen back end, or a transform or tracer that is watching.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _torch_internals as internals
from ... import autograd, shortcut
from ...backends import choice
from .emit import Array
from .expressions import NotCompilable
from .kernel import SHARED, Kernel, Launch, Strides, address
from .loops import LoopKernel, Run
from .programs import Program, program_of
from .tracing import trace

_Function = Callable[..., Tensor]
# Up to this many rows, preparing a fold takes about as long as running it, so the preparation is kept.
_LONGEST_KEPT = 1024


def for_each(function: _Function, rows: Tensor) -> Tensor:
    """(items, m) for (items, k). The function depends on its argument alone."""
    if compiled := _compiled_for(function, [rows], is_fold=False):
        given, found = _numbers(rows), np.empty((len(rows), compiled.size))
        strides = [Strides(0, x.shape[1]) for x in (given, found)]
        if Launch(compiled.kernel, 1, len(rows), strides)([address(given), address(found)]):
            return _as(rows, found)
    return function(rows.T).T


def tabulator(function: _Function, like: Tensor, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """From (items, k) rows to (items, count): `function(row, counter)` for each counter below `count`.

    The function gives one number, and its batch axes broadcast. It may capture tensors, which are
    read now. If torch has to run it, the rows become tensors `like` these.
    """

    def in_torch(rows: np.ndarray) -> np.ndarray:
        counters = torch.arange(count, device=like.device)[None]
        return _numbers(function(torch.from_numpy(rows).to(like).T[..., None], counters))

    def examples() -> list[Tensor]:
        return [like.new_zeros(size, 1, 1).double(), like.new_zeros(1, 1).long()]

    size = like.shape[1]
    if not can_leave_torch(like):
        return in_torch
    try:
        with torch.autocast("cpu", enabled=False):
            program, tables = program_of(_Listed(function), size, examples)
        kernel = program.derived(_table_kernel, count)
    except NotCompilable:
        return in_torch
    tables = [table.contiguous() for table in tables]
    strides = [Strides(0, size), *[SHARED] * (1 + len(tables)), Strides(0, count)]

    def compiled(rows: np.ndarray) -> np.ndarray:
        given, found = np.ascontiguousarray(rows, np.float64), np.empty((len(rows), count))
        addresses = [address(given), 0, *(x.data_ptr() for x in tables), address(found)]
        return found if Launch(kernel, 1, len(rows), strides)(addresses) else in_torch(rows)

    return compiled


def fold(
    step: _Function, states: Tensor, sequence: Tensor, counts: Sequence[int], shared: Tensor
) -> Tensor:
    """Each of the (items, m) `states` after `state = step(state, row, shared)` for its own rows.

    Args:
        step: depends on its arguments alone.
        sequence: (rows, k), with the items' rows end to end. A row of zeros must change nothing.
        counts: how many rows each item has.
        shared: (1, j), the same for all.
    """
    if compiled := _compiled_for(step, [states, sequence, shared], is_fold=True):
        is_short = len(counts) == 1 and counts[0] <= _LONGEST_KEPT
        walk = (_kept_walk if is_short else _Walk)(compiled, sequence.shape[1], *counts)
        slots, rows, same = _numbers(states).repeat(2, 0), _numbers(sequence), _numbers(shared)
        assert (len(slots), len(rows)) == (2 * len(counts), sum(counts))
        if walk.launch([address(slots), address(rows), address(same), address(slots)]):
            return _as(states, slots.take(walk.last, 0))
    state = states.T
    for row in torch.nn.utils.rnn.pad_sequence(list(sequence.split(list(counts)))):
        state = step(state, row.T, shared.T)
    return state.T


def can_leave_torch(*tensors: Tensor) -> bool:
    """Whether nothing is lost by computing with the bare numbers of these tensors."""
    if not shortcut.AVAILABLE or torch.compiler.is_compiling() or autograd.is_transforming():
        return False
    is_traced = internals.thread_keys().has(torch.DispatchKey.Python) or torch.jit.is_tracing()
    if is_traced or choice.chosen():
        return False
    for x in tensors:
        is_recorded = x.requires_grad and torch.is_grad_enabled()
        if is_recorded or type(x) not in (Tensor, torch.nn.Parameter) or not x.is_cpu:
            return False
    return True


@dataclass(frozen=True)
class _Listed:
    function: _Function

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return [self.function(*arguments)]


def _table_kernel(program: Program, count: int) -> Kernel:
    dtypes = torch.float64, torch.int64, *program.tables, torch.float64
    arrays, counter = [Array(dtype, packed=True) for dtype in dtypes], program.table.input(1, 0)
    run = Run(counter, list(program.outputs[0].flat))
    return LoopKernel(arrays, [[run]], {}, {counter: count}, program.table.of(1))


class _Compiled(NamedTuple):
    kernel: Kernel
    size: int


class _Walk:
    """A fold's launch. Each item has two slots for its state: a row reads one and writes the other.

    Attributes:
        last: the slot in which each item's state ends up.
    """

    def __init__(self, compiled: _Compiled, width: int, *counts: int) -> None:
        firsts = np.arange(0, 2 * len(counts), 2)
        read = firsts.repeat(counts) + np.arange(sum(counts)) % 2
        # The launch has their addresses.
        self._slots = read, read ^ 1
        before, after = (Strides(0, compiled.size, 1, address(x)) for x in self._slots)
        strides = before, Strides(0, width), SHARED, after
        self.launch = Launch(compiled.kernel, 1, len(read), strides)
        self.last = firsts + np.cumsum(counts) % 2


_kept_walk = functools.lru_cache(maxsize=64)(_Walk)


def _compiled_for(function: _Function, arguments: list[Tensor], is_fold: bool) -> _Compiled | None:
    if not can_leave_torch(*arguments):
        return None
    return _compiled(function, tuple([x.shape[1] for x in arguments]), is_fold)


@functools.lru_cache(maxsize=64)
def _compiled(function: _Function, sizes: tuple[int, ...], is_fold: bool) -> _Compiled | None:
    examples = [torch.zeros(size, 1, dtype=torch.float64, device="cpu") for size in sizes]
    state = Array(torch.float64, packed=True, indexed=is_fold)
    others = [Array(torch.float64, packed=True)] * (len(sizes) - 1)
    try:
        with torch.autocast("cpu", enabled=False):
            traced = trace(lambda *arguments: [function(*arguments)], examples)
        assert not traced.tables, "it depends on more than its arguments"
        kernel = Kernel([state, *others, state], [list(traced.outputs[0].flat)], {})
    except NotCompilable:
        return None
    if is_fold:
        # Each row needs the one before, so one thread takes them all.
        kernel.grain = sys.maxsize
    return _Compiled(kernel, traced.outputs[0].size)


def _numbers(tensor: Tensor) -> np.ndarray:
    wide = tensor if tensor.dtype is torch.float64 else tensor.double()
    return np.ascontiguousarray(wide.numpy(force=True))


def _as(like: Tensor, numbers: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(numbers)
    return tensor if like.dtype is torch.float64 else tensor.to(like.dtype)
