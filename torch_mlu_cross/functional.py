"""`torch_mlu_cross.cross`: the op with `torch.cross`'s Python signature, `out=` included."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import _arguments, autograd, ops, shortcut
from ._warn import warn_caller

_TORCH_KEYWORDS = {"input": "a", "other": "b", "axis": "dim"}
_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _accept_torch_keywords(function: _Function) -> _Function:
    @functools.wraps(function)
    def renaming(*args: Any, **keywords: Any) -> Tensor:
        for theirs, ours in _TORCH_KEYWORDS.items() if keywords else ():
            if theirs in keywords:
                if ours in keywords:
                    raise TypeError(f"cross() got both '{ours}' and its alias '{theirs}'")
                keywords[ours] = keywords.pop(theirs)
        return function(*args, **keywords)

    return cast(_Function, renaming)


@_accept_torch_keywords
def cross(a: Tensor, b: Tensor, dim: int | None = None, *, out: Tensor | None = None) -> Tensor:
    """The cross product of `a` and `b` along `dim`: a drop-in for `torch.cross`.

    Args:
        a, b: tensors of one rank, dtype and device, of size 3 on `dim`. Other axes broadcast.
            torch's keywords `input`, `other` and `axis` work too.
        dim: left out, it is the first axis of `a` that has size 3, with a warning if several do.
        out: receives the result, and may overlap the inputs. It is resized if need be.

    Returns:
        `out`, or else a new contiguous tensor of the broadcast shape.
    """
    if out is None and not torch.compiler.is_dynamo_compiling():
        product = shortcut.attempt(a, b, dim)
        if product is not None:
            return product
    for name, value in (("a", a), ("b", b), ("out", a if out is None else out)):
        if not torch.overrides.is_tensor_like(value):
            raise TypeError(f"cross(): '{name}' must be a Tensor, not {type(value).__name__}")
    if dim is not None and type(dim) is not int:
        dim = _as_index(dim)
    if out is None:
        return ops.cross(a, b, dim)

    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not traced and autograd.can_write_directly(a, b, out):
        dim, shape = _arguments.check(a, b, dim)
        if out.shape == shape:
            _check_out(a, b, out, a.dtype, shape)
            ops.cross_into(a, b, dim, out)
            return out
    # The product comes before any resizing, because `out` may be one of the inputs.
    product = ops.cross(a, b, dim)
    shape = tuple(product.shape)
    _check_out(a, b, out, product.dtype, shape)
    if out.shape != shape:
        if not traced and out.numel():
            warn_caller(f"cross: out was resized from {tuple(out.shape)} to {shape}")
        out.resize_(shape)
    return out.copy_(product)


def _scripted_cross(
    a: Tensor | None = None,
    b: Tensor | None = None,
    dim: int | None = None,
    out: Tensor | None = None,
    input: Tensor | None = None,
    other: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    """`cross` in the subset of Python that `torch.jit.script` takes."""
    if (
        (a is not None and input is not None)
        or (b is not None and other is not None)
        or (dim is not None and axis is not None)
    ):
        raise TypeError("cross() got both an argument and its alias")
    first, second = input if a is None else a, other if b is None else b
    if first is None or second is None:
        raise TypeError("cross() takes two tensors")
    product = torch.ops.mlu.cross(first, second, axis if dim is None else dim)
    if out is None:
        return product
    if out.dtype != product.dtype or out.device != product.device:
        raise RuntimeError("cross: out must have the dtype and device of the result")
    if product.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError("cross: out=... arguments don't support automatic differentiation")
    if out.shape != product.shape:
        out.resize_(product.shape)
    return out.copy_(product)


cross.__prepare_scriptable__ = lambda: _scripted_cross  # type: ignore[attr-defined]


def _check_out(
    a: Tensor, b: Tensor, out: Tensor, dtype: torch.dtype, shape: tuple[int, ...]
) -> None:
    if out.dtype != dtype or out.device != a.device:
        raise RuntimeError(
            f"cross: out must be {dtype} on {a.device}, like the result of shape {shape}, "
            f"but is {out.dtype} on {out.device}"
        )
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or out.requires_grad):
        raise RuntimeError(
            "cross: functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad"
        )


def _as_index(dim: Any) -> int:
    is_bool = isinstance(dim, bool) or getattr(dim, "dtype", None) is torch.bool
    if is_bool or not hasattr(dim, "__index__"):
        raise TypeError(f"cross(): 'dim' must be an int, not {type(dim).__name__}")
    return operator.index(dim)
