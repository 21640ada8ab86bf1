"""Lets Inductor fuse the op with its neighbours on the CPU, and keep eager's bits.

Fused code cannot hand a product to a named back end, so it takes three steps:

1. While Dynamo traces a call, `dynamo.guard_choice` ties the graph to whether one is named.
2. If none is, `_decompose` turns each `mlu::cross` of that graph into `mlu::_fusible_cross`.
3. `_lower` writes that as arithmetic, rounded as this torch's kernel rounds.

A graph that comes by another way, as from `torch.export`, has no guard and keeps calling the op.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _arguments
from .. import _torch_internals as internals
from ..backends.cpu import rounding
from . import dynamo

_NEEDED = (
    *dynamo.NEEDED,
    *("decompositions", "cached_decompositions", "without_modes", "inductor_config"),
    *("register_lowering", "fallback_handler", "broadcast_lowering", "inductor_state"),
    *("inductor_ops", "is_stored", "ModularIndexing", "Pointwise"),
)

_library = torch.library.Library("mlu", "FRAGMENT")


def register() -> None:
    if not dynamo.SUPPORTED:
        return
    if reason := internals.missing(*_NEEDED):
        raise internals.MissingNameError(f"it will not be fused, as {reason}")
    # torch's disk caches know `_lower` by this name alone, so a change of its bits needs a new one.
    _library.define("_fusible_cross(Tensor a, Tensor b, int dim, str fused) -> Tensor")
    _library.impl("_fusible_cross", _unfused, "CompositeExplicitAutograd")
    op = torch.ops.mlu.cross.default
    lowering = internals.register_lowering
    lowering(torch.ops.mlu._fusible_cross.default, type_promotion_kind=None)(_lower)
    lowering(op, type_promotion_kind=None)(internals.fallback_handler(op))
    internals.decompositions[op] = _decompose
    internals.cached_decompositions.cache_clear()


def _decompose(a: Tensor, b: Tensor, dim: int | None = None) -> Any:
    options = internals.inductor_config.cpp
    if not dynamo.may_fuse(a):
        return NotImplemented
    # These let the C++ compiler round as it likes.
    contracts = options.enable_floating_point_contract_flag not in (False, "off")
    if contracts or options.enable_unsafe_math_opt_flag:
        return NotImplemented
    with internals.without_modes():
        fused = rounding.fused_product(a.dtype)
    if fused is None:
        return NotImplemented
    return torch.ops.mlu._fusible_cross(a, b, _arguments.check(a, b, dim)[0], fused)


def _unfused(a: Tensor, b: Tensor, dim: int, fused: str) -> Tensor:
    return torch.ops.mlu.cross(a, b, dim)


def _lower(a: Any, b: Any, dim: int, fused: str) -> Any:
    state = internals.inductor_state
    # With nothing to fuse with, the op's own kernel is several times as fast as Inductor's loop.
    is_last = all(user.op == "output" for user in state.graph.current_node.users)
    if is_last and internals.is_stored(a) and internals.is_stored(b):
        return internals.fallback_handler(torch.ops.mlu.cross.default)(a, b, dim)
    a, b = internals.broadcast_lowering(a, b)
    load_a, load_b = a.make_loader(), b.make_loader()

    def component(index: list[Any]) -> Any:
        following, last = (
            [*index[:dim], internals.ModularIndexing(index[dim] + shift, 1, 3), *index[dim + 1 :]]
            for shift in (1, 2)
        )
        return _difference(load_a(following), load_b(last), load_a(last), load_b(following), fused)

    return internals.Pointwise.create(
        device=a.get_device(), dtype=a.get_dtype(), inner_fn=component, ranges=list(a.get_size())
    )


def _difference(p: Any, q: Any, u: Any, v: Any, fused: str) -> Any:
    """`p*q - u*v` of Inductor's scalars."""
    ops = internals.inductor_ops
    # Inductor would multiply two constants in float64. It does not look through a `where`, which
    # the C++ compiler then removes.
    p, u = (ops.where(ops.constant(True, torch.bool), x, x) for x in (p, u))
    if fused == rounding.FIRST:
        return ops.fma(p, q, ops.neg(ops.mul(u, v)))
    if fused == rounding.SECOND:
        return ops.fma(ops.neg(u), v, ops.mul(p, q))
    return ops.sub(ops.mul(p, q), ops.mul(u, v))
