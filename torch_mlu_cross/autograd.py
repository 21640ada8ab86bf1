"""Derivatives of the op.

`torch.library.register_autograd` gives silent zeros in forward mode, and an ordinary
`autograd.Function` inside an op fails under `torch.func`. A single-level Function on the
Autograd key acts as torch's built-in derivatives do: it records one level and passes the call
on, so that every enclosing transform records its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _arguments, backends, shortcut
from . import _torch_internals as internals
from .backends.choice import this_thread

# Why the op cannot have derivatives of its own on this torch, or None.
UNAVAILABLE = internals.missing(
    "SingleLevelFunction", "allow_single_level", "below_autograd", "set_forward_grad"
)
# The dispatch keys of a call on ordinary CPU tensors: no transform, mode, subclass or lazy view.
_PLAIN_CALL = shortcut.key_set(torch.DispatchKey.CPU, torch.DispatchKey.AutogradCPU)


def differentiable_cross(keys: Any, a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """The op's kernel for the Autograd key."""
    if dim is None:
        dim = _arguments.default_dim(a.shape, b.shape)
    if shortcut.comparable(keys) == _PLAIN_CALL and shortcut.AVAILABLE:
        product = shortcut.without_function(a, b, dim)
        return _Cross.apply(a, b, dim, backends.run_on_cpu) if product is None else product
    with internals.allow_single_level():
        return _Cross.apply(a, b, dim, functools.partial(_redispatch, torch.is_grad_enabled()))


def cross_by_aten(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """The kernel for the Autograd key if ours is `UNAVAILABLE`."""
    dim, _ = _arguments.check(a, b, dim)
    if this_thread.name not in (None, "aten"):
        raise backends.BackendError(f"the {this_thread.name!r} back end cannot run: {UNAVAILABLE}")
    return torch.linalg.cross(a, b, dim=dim).contiguous()


def is_transforming() -> bool:
    """Whether forward mode or a `torch.func` transform is known to be under way."""
    in_transform = internals.get("in_transform")
    return internals.in_dual_level() or bool(in_transform and in_transform())


def can_write_directly(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether `out` may be filled behind autograd's back, with no tangent or transform to lose."""
    if internals.missing("in_transform", "unpack_dual") or internals.in_transform():
        return False
    if out.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if out.is_neg() or out.is_conj():
        return False
    return all(
        type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not shortcut.has_tangent(x)
        for x in (a, b, out)
    )


def _cross(a: Tensor, b: Tensor, dim: int) -> Tensor:
    return torch.ops.mlu.cross(a, b, dim)


def _redispatch(grad_enabled: bool, a: Tensor, b: Tensor, dim: int) -> Tensor:
    # A Function switches both modes off, which would hide this call from outer transforms.
    with (
        torch.set_grad_enabled(grad_enabled),
        internals.set_forward_grad(True),
        internals.below_autograd(),
    ):
        return _cross(a, b, dim)


class _Cross(internals.get("SingleLevelFunction") or object):  # type: ignore[misc]
    # Compiled autograd asks every node for this, and only the full `Function` defines it.
    _compiled_autograd_key = staticmethod(internals.get("compiled_autograd_key"))

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, dim: int, product: Callable[[Tensor, Tensor, int], Tensor]
    ) -> Tensor:
        ctx.dim, ctx.backend = dim, this_thread.name
        # A missing tangent stays None. As zeros it would turn an infinite input into NaN.
        ctx.set_materialize_grads(False)
        needs_a, needs_b, _, _ = ctx.needs_input_grad
        # In ATen's order. A checkpoint matches saved tensors by position, and may be recomputed
        # by ATen's derivative where the first run used this one.
        ctx.save_for_backward(b if needs_a else None, a if needs_b else None)
        ctx.save_for_forward(a, b)
        return product(a, b, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        b, a = ctx.saved_tensors
        if ctx.backend is None:
            return _gradients(a, b, grad, ctx.dim)
        with backends.choosing(ctx.backend):
            return _gradients(a, b, grad, ctx.dim)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        tangent_a, tangent_b = tangents[:2]
        with internals.set_forward_grad(True):
            a, b = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
            if tangent_b is None:
                return _cross(tangent_a, b, ctx.dim)
            if tangent_a is None:
                return _cross(a, tangent_b, ctx.dim)
            return _cross(tangent_a, b, ctx.dim) + _cross(a, tangent_b, ctx.dim)


def _gradients(
    a: Tensor | None, b: Tensor | None, grad: Tensor, dim: int
) -> tuple[Tensor | None, ...]:
    """One for each argument of `_Cross`. The engine sums each back over the broadcast axes."""
    grad_a = None if b is None else _cross(b.conj(), grad, dim)
    grad_b = None if a is None else _cross(grad, a.conj(), dim)
    return grad_a, grad_b, None, None
