"""Derivatives of the op, and the one home of torch's private autograd API.

`torch.library.register_autograd` gives silent zeros in forward mode, and an ordinary
`autograd.Function` inside an op fails under `torch.func`. A single-level Function on the
Autograd key acts as torch's built-in derivatives do: it records one level and passes the call
on, so that every enclosing transform records its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from . import _arguments, backends
from .backends import aten

# The dispatch keys of a call on ordinary CPU tensors: no transform, mode, subclass or lazy view.
_PLAIN_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU).add(torch.DispatchKey.AutogradCPU)
_PLAIN_CPU_BITS = _PLAIN_CPU.raw_repr() if hasattr(_PLAIN_CPU, "raw_repr") else None


def differentiable_cross(keys: Any, a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """The op's kernel for the Autograd key."""
    if dim is None:
        dim = _arguments.default_dim(a.shape, b.shape)
    plain = keys.raw_repr() == _PLAIN_CPU_BITS if _PLAIN_CPU_BITS else keys == _PLAIN_CPU
    # The Function and a second dispatch cost several times a small product, so they are skipped
    # where nothing would be recorded.
    if plain and not ((a.requires_grad or b.requires_grad) and torch.is_grad_enabled()):
        # ATen carries any tangent by itself, and looking for one costs as much as the product.
        # Under `accelerate()` it is reached through `out=`, which refuses tangents.
        for_aten = (
            forward_ad._current_level < 0
            and not (aten.overridden or backends.chosen())
            and backends.is_small(a, b)
        )
        if for_aten or not (_has_tangent(a) or _has_tangent(b)):
            return backends.run_on_cpu(a, b, dim)
    with enable_single_level_autograd_function():
        return _Cross.apply(a, b, dim, torch.is_grad_enabled())  # type: ignore[attr-defined]


def is_transforming() -> bool:
    """Whether forward mode or a `torch.func` transform is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def can_write_directly(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Whether `out` may be filled behind autograd's back, with no tangent or transform to lose."""
    if torch._C._are_functorch_transforms_active():
        return False
    if out.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if out.is_neg() or out.is_conj():
        return False
    return all(
        type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not _has_tangent(x)
        for x in (a, b, out)
    )


def _has_tangent(x: Tensor) -> bool:
    # Asks the tensor: compiled graphs open a level without telling `forward_ad._current_level`.
    return torch._unpack_dual(x, 0)[1] is not None


def _cross(a: Tensor, b: Tensor, dim: int) -> Tensor:
    return torch.ops.mlu.cross.default(a, b, dim)


class _Cross(_SingleLevelFunction):
    # Compiled autograd asks every node for this, and only the full `Function` defines it.
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def forward(a: Tensor, b: Tensor, dim: int, grad_enabled: bool) -> Tensor:
        # A Function switches both modes off, which would hide this call from outer transforms.
        with (
            torch.set_grad_enabled(grad_enabled),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return _cross(a, b, dim)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, b, ctx.dim, _ = inputs
        ctx.backend = backends.chosen()
        # A missing tangent stays None. As zeros it would turn an infinite input into NaN.
        ctx.set_materialize_grads(False)
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.save_for_forward(a, b)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        if grad is None:
            return None, None, None, None
        a, b = ctx.saved_tensors
        # The engine sums each gradient back over the broadcast axes.
        with backends.choosing(ctx.backend or backends.chosen()):
            grad_a = None if b is None else _cross(b.conj(), grad, ctx.dim)
            grad_b = None if a is None else _cross(grad, a.conj(), ctx.dim)
        return grad_a, grad_b, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        tangent_a, tangent_b = tangents[:2]
        with forward_ad._set_fwd_grad_enabled(True):
            a, b = (forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors)
            if tangent_b is None:
                return _cross(tangent_a, b, ctx.dim)
            if tangent_a is None:
                return _cross(a, tangent_b, ctx.dim)
            return _cross(tangent_a, b, ctx.dim) + _cross(a, tangent_b, ctx.dim)
