"""Compiled calls outside a solve, for functions of vectors: over many items, or along a sequence.

A function takes and gives tensors of (entries, items), and treats each item alone. Its callers hold
them the other way round, as (items, entries). torch runs it wherever compiled code would lose
something: a gradient, a device, a chosen back end, or a transform or tracer that is watching.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ... import _torch_internals as internals
from ... import autograd, shortcut
from ...backends import choice
from .emit import Array
from .expressions import NotCompilable

if TYPE_CHECKING:
    from .kernel import Kernel
    from .programs import Program

_Function = Callable[..., Tensor]
_PACKED = Array(torch.float64, packed=True)
_BY_SLOT = Array(torch.float64, packed=True, indexed=True)


def for_each(function: _Function, *arguments: Tensor) -> Tensor:
    """(items, m), for arguments of one dtype that are (items, k), or (1, k) if all items share them."""
    compiled = _compiled(function, arguments, is_fold=False)
    if compiled:
        from .kernel import SHARED, Launch, Strides

        kernel, tables, size = compiled
        count = max(map(len, arguments)) if all(map(len, arguments)) else 0
        given = [x.double().contiguous() for x in arguments]
        found = given[0].new_empty(count, size)
        strides = [Strides(0, x.shape[1] * (len(x) > 1)) for x in given]
        launch = Launch(kernel, 1, count, [*strides, *[SHARED] * len(tables), Strides(0, size)])
        if launch([x.data_ptr() for x in (*given, *tables, found)]):
            return found.to(arguments[0].dtype)
    count = torch.broadcast_shapes(*(x.shape[:1] for x in arguments))[0]
    return function(*(x.expand(count, -1).T for x in arguments)).T


def fold(
    step: _Function, states: Tensor, sequence: Tensor, counts: Sequence[int], shared: Tensor
) -> Tensor:
    """Each of the (items, m) `states` after `state = step(state, row, shared)` for its own rows.

    Args:
        sequence: (rows, k), with the items' rows end to end. A row of zeros must change nothing.
        counts: how many rows each item has.
        shared: (1, j), the same for all.
    """
    compiled = _compiled(step, (states, sequence, shared), is_fold=True)
    if compiled:
        from .kernel import SHARED, Launch, Strides, address

        kernel, tables, size = compiled
        # Each item has two slots for its state, and a row reads the one and writes the other.
        slots = states.double().repeat_interleave(2, 0)
        lengths = np.asarray(counts)
        firsts = 2 * np.arange(len(lengths))
        places = np.arange(len(sequence)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        read = np.repeat(firsts, lengths) + places % 2
        written = read ^ 1
        given = [slots, sequence.double().contiguous(), shared.double().contiguous()]
        strides = [Strides(0, size, 1, address(read)), Strides(0, sequence.shape[1])]
        strides += [*[SHARED] * (1 + len(tables)), Strides(0, size, 1, address(written))]
        launch = Launch(kernel, 1, len(sequence), strides)
        if launch([x.data_ptr() for x in (*given, *tables, slots)]):
            return torch.from_numpy(slots.numpy()[firsts + lengths % 2]).to(states.dtype)
    state = states.T
    for row in torch.nn.utils.rnn.pad_sequence(list(sequence.split(list(counts)))):
        state = step(state, row.T, shared.T)
    return state.T


@dataclass(frozen=True)
class _Listed:
    function: _Function

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        return [self.function(*arguments)]


def _compiled(
    function: _Function, arguments: Sequence[Tensor], is_fold: bool
) -> tuple["Kernel", list[Tensor], int] | None:
    """The kernel, the tables that it reads and the size of its result, or None to use torch."""
    if _is_watched() or not all(map(_is_plain, arguments)):
        return None
    # It loads LLVM, which importing the package must not.
    from .programs import program_of

    sizes = tuple([x.shape[1] for x in arguments])
    try:
        program, tables = program_of(
            _Listed(function),
            sizes,
            lambda: [torch.zeros(n, 1, dtype=torch.float64, device="cpu") for n in sizes],
        )
        if not all(map(_is_plain, tables)):
            return None
        kernel = program.derived(_kernel, is_fold)
    except NotCompilable:
        return None
    return kernel, [table.contiguous() for table in tables], program.outputs[0].size


def _kernel(program: "Program", is_fold: bool) -> "Kernel":
    from .kernel import Kernel

    state = _BY_SLOT if is_fold else _PACKED
    tables = [Array(dtype, packed=True) for dtype in program.tables]
    arrays = [state, *[_PACKED] * (len(program.inputs) - 1), *tables, state]
    kernel = Kernel(arrays, [list(program.outputs[0].flat)], {})
    if is_fold:
        # Each row needs the one before, so one thread takes them all.
        kernel.grain = sys.maxsize
    return kernel


def _is_watched() -> bool:
    if not shortcut.AVAILABLE or torch.compiler.is_compiling() or autograd.is_transforming():
        return True
    keys = internals.thread_keys()
    is_traced = keys.has(torch.DispatchKey.Python) or torch.jit.is_tracing()
    return bool(is_traced or choice.chosen() or torch.is_autocast_enabled("cpu"))


def _is_plain(x: Tensor) -> bool:
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and not (is_recorded or x.is_neg())
