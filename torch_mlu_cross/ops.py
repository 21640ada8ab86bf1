"""Registers `mlu::cross` with torch: its schema and its rule for each dispatch key."""

import contextlib
import functools

import torch
from torch import Tensor

from . import _arguments, autograd, backends, integrations, shortcut
from . import _torch_internals as internals
from ._untraced import untraced
from .integrations import dynamo

# A fragment, so that a vendor library may define ops in the same namespace.
_library = torch.library.Library("mlu", "FRAGMENT")
_library.define(
    "cross(Tensor a, Tensor b, int? dim=None) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)
# Serves `out=`. As an overload of `cross` it would slow every call through torch.ops.mlu.cross.
_library.define("_cross_into(Tensor a, Tensor b, int dim, Tensor(a!) out) -> ()")

cross = torch.ops.mlu.cross.default
cross_into = torch.ops.mlu._cross_into.default

_AUTOCAST_DEVICES = {"CUDA": "cuda", "MPS": "mps", "XPU": "xpu", "PrivateUse1": "privateuseone"}


def _fake(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    _, shape = _arguments.check(a, b, dim)
    dynamo.guard_choice(a)
    return a.new_empty(shape)


@untraced
def _vmap(a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """The batching rule. Not through `register_vmap`, which in torch 2.5 loses gradients."""
    # `dim` and every check refer to one sample, so a batch of 3 is never taken for the vectors.
    if dim is None:
        dim = _arguments.default_dim(a.shape, b.shape)
    dim, _ = _arguments.check_shapes(a.shape, b.shape, dim)
    level = internals.transform_level()
    (a, a_axis), (b, b_axis) = (internals.unwrap_batched(x, level) for x in (a, b))
    with internals.exclude_keys(torch.DispatchKeySet(torch.DispatchKey.FuncTorchBatched)):
        if a_axis is None and b_axis is None:
            return cross(a, b, dim)
        product = cross(_batch_first(a, a_axis), _batch_first(b, b_axis), dim + 1)
    return internals.add_batch_dim(product, 0, level)


def _batch_first(x: Tensor, axis: int | None) -> Tensor:
    return x.unsqueeze(0) if axis is None else x.movedim(axis, 0)


@untraced
def _autocast(device: str, a: Tensor, b: Tensor, dim: int | None = None) -> Tensor:
    """Promote to the wider float, as `torch.cross` does on accelerators."""
    if a.is_floating_point() and b.is_floating_point():
        widest = torch.promote_types(a.dtype, b.dtype)
        a, b = a.to(widest), b.to(widest)
    torch.set_autocast_enabled(device, False)
    try:
        return cross(a, b, dim)
    finally:
        torch.set_autocast_enabled(device, True)


def _copy_into(a: Tensor, b: Tensor, dim: int, out: Tensor) -> None:
    out.copy_(cross(a, b, dim))


_library.impl("cross", untraced(backends.run), "CompositeExplicitAutograd")
_library.impl("cross", untraced(backends.run), "PrivateUse1")
_library.impl("cross", untraced(backends.run_on_cpu), "CPU")
torch.library.register_fake("mlu::cross", _fake, lib=_library)

if autograd.UNAVAILABLE:
    _library.impl("cross", untraced(autograd.cross_by_aten), "Autograd")
else:
    _library.impl("cross", untraced(autograd.differentiable_cross), "Autograd", with_keyset=True)
shortcut.install(torch.ops.mlu.cross)

# Without a rule torch loops over the batch, and warns that this is slow.
if not internals.missing("transform_level", "unwrap_batched", "add_batch_dim", "exclude_keys"):
    _library.impl("cross", _vmap, "FuncTorchBatched")

# torch.cross has no autocast rule on the CPU, so neither has this op.
for _key, _device in _AUTOCAST_DEVICES.items():
    with contextlib.suppress(RuntimeError):  # This torch has no such key.
        _library.impl("cross", functools.partial(_autocast, _device), f"Autocast{_key}")

_library.impl("_cross_into", _copy_into, "CompositeExplicitAutograd")
_library.impl("_cross_into", untraced(backends.run_on_cpu_into), "CPU")

integrations.install()
