"""Registers `mlu::cross` with torch: its schema and its rule for each dispatch key."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import _arguments, autograd, backends
from ._untraced import untraced

# A fragment, so that a vendor library may define ops in the same namespace.
_library = torch.library.Library("mlu", "FRAGMENT")
_library.define(
    "cross(Tensor a, Tensor b, int? dim=None) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)
# Serves `out=`. As an overload of `cross` it would slow every call through torch.ops.mlu.cross.
_library.define("_cross_into(Tensor a, Tensor b, int dim, Tensor(a!) out) -> ()")

cross = torch.ops.mlu.cross.default
cross_into = torch.ops.mlu._cross_into.default


def _fake(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    _, shape = _arguments.check(a, b, dim)
    return a.new_empty(shape)


@untraced
def _vmap(
    info: Any, in_dims: tuple[int | None, ...], a: Tensor, b: Tensor, dim: int | None = None
) -> tuple[Tensor, int]:
    a, b = (
        x.unsqueeze(0) if axis is None else x.movedim(axis, 0)
        for x, axis in zip((a, b), in_dims, strict=False)
    )
    # `dim` and every check refer to one sample, so a batch of 3 is never taken for the vectors.
    if dim is None:
        dim = _arguments.default_dim(a.shape[1:], b.shape[1:])
    dim, _ = _arguments.check_shapes(a.shape[1:], b.shape[1:], dim)
    return cross(a, b, dim + 1), 0


@untraced
def _autocast(key: torch.DispatchKey, a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """Promote to the wider float, as `torch.cross` does on accelerators."""
    if a.is_floating_point() and b.is_floating_point():
        widest = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(widest), b.to(widest)
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(key)):
        return cross(a, b, dim)


def _copy_into(a: Tensor, b: Tensor, dim: int, out: Tensor) -> None:
    out.copy_(cross(a, b, dim))


_library.impl("cross", untraced(backends.run), "CompositeExplicitAutograd")
_library.impl("cross", untraced(backends.run_on_cpu), "CPU")
_library.impl("cross", untraced(autograd.differentiable_cross), "Autograd", with_keyset=True)
torch.library.register_fake("mlu::cross", _fake, lib=_library)
torch.library.register_vmap("mlu::cross", _vmap, lib=_library)

# torch.cross has no autocast rule on the CPU, so neither has this op.
for _name in ("AutocastCUDA", "AutocastMPS", "AutocastXPU", "AutocastPrivateUse1"):
    if _key := torch._C._parse_dispatch_key(_name):
        _library.impl("cross", functools.partial(_autocast, _key), _name)

_library.impl("_cross_into", _copy_into, "CompositeExplicitAutograd")
_library.impl("_cross_into", untraced(backends.run_on_cpu_into), "CPU")
