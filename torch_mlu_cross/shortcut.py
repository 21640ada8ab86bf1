"""Calls on ordinary CPU tensors, without the dispatcher.

A round trip from Python through the dispatcher and back takes as long as all of a small
`torch.cross`. Whatever might see a call on that way, such as a mode, a transform, a tracer or the
profiler, still gets it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.overrides import has_torch_function_variadic

from . import _torch_internals as internals
from . import backends
from ._untraced import untraced
from .backends.choice import this_thread

AVAILABLE = not internals.missing("tensor_keys", "thread_keys", "is_profiling", "unpack_dual")
_tensor_keys, _thread_keys, _is_profiling, _unpack_dual = map(
    internals.get, ("tensor_keys", "thread_keys", "is_profiling", "unpack_dual")
)
# A set of dispatch keys as a value. torch 2.5 compares the sets themselves by identity.
comparable: Callable[[Any], object] = getattr(DispatchKeySet, "raw_repr", repr)


def key_set(first: DispatchKey, *rest: DispatchKey) -> object:
    """The `comparable` set of these keys."""
    return comparable(functools.reduce(DispatchKeySet.add, rest, DispatchKeySet(first)))


_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
# Dense, and neither a lazy view nor a wrapper.
_PLAIN_TENSOR = key_set(
    DispatchKey.CPU, DispatchKey.ADInplaceOrView, DispatchKey.AutogradCPU, DispatchKey.AutocastCPU
)
# What a thread adds to every call by default, and in inference mode.
_PLAIN_THREAD = (
    key_set(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView),
    key_set(DispatchKey.BackendSelect),
)
# Below this many elements, what our kernel saves on three products does not pay for a Python
# `Function`.
_SMALL_WITH_GRADIENT = 4608


@untraced
def attempt(a: Any, b: Any, dim: Any) -> Tensor | None:
    """The product, or None if the call has to go through the dispatcher."""
    if (
        type(a) in _PLAIN_TYPES
        and type(b) in _PLAIN_TYPES
        and type(dim) is int
        and a.is_cpu
        and b.is_cpu
        and AVAILABLE
        and comparable(_thread_keys()) in _PLAIN_THREAD
        and not (has_torch_function_variadic(a, b) or _is_profiling())
    ):
        return without_function(a, b, dim)
    return None


def without_function(a: Tensor, b: Tensor, dim: int) -> Tensor | None:
    """The product of CPU tensors that nothing watches, or None if it needs our derivatives.

    A small one is left to ATen, which brings its own.
    """
    automatic = this_thread.name is None
    if not (automatic and backends.is_small(a, b)):
        if not ((a.requires_grad or b.requires_grad) and torch.is_grad_enabled()):
            plain = comparable(_tensor_keys(a)) == _PLAIN_TENSOR == comparable(_tensor_keys(b))
            if not plain or has_tangent(a) or has_tangent(b):
                return None
            run = backends.run_on_cpu_kernel if automatic else backends.run
            return run(a, b, dim)
        if not (automatic and backends.is_small(a, b, _SMALL_WITH_GRADIENT)):
            return None
    try:
        return torch.cross(a, b, dim)
    except (RuntimeError, IndexError):
        return None  # Our own checks, on the long way, say it better.


def has_tangent(x: Tensor) -> bool:
    # Asks the tensor: compiled graphs open a level without telling `forward_ad`.
    return _unpack_dual(x, 0)[1] is not None


def install(op: Any) -> None:
    """Make `op`, which is `torch.ops.mlu.cross`, try the short cut when it is called."""
    base = type(op)

    @untraced
    def call(self: Any, /, *args: Any, **keywords: Any) -> Tensor:
        if len(args) == 3 and not keywords:
            product = attempt(*args)
        elif len(args) == 2 and len(keywords) == 1:
            product = attempt(*args, keywords.get("dim"))
        else:
            product = None
        return base.__call__(self, *args, **keywords) if product is None else product

    # A subclass for this one object leaves all else about it, and every other op, as it was.
    op.__class__ = type(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})
