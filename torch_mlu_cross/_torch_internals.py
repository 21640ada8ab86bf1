"""The one home of torch's private names.

Each is an attribute of this module, looked up on first use. If this torch lacks it, that raises
`MissingNameError`, so a feature asks `missing` first, or uses `get`, and takes a slower way.
"""

import functools
import pkgutil
from typing import Any

import torch

# The classes of `torch.ops.aten.add` and of `torch.ops.aten.add.Tensor`.
OP_TYPES = (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor))

PATHS = {
    # Derivatives.
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    "allow_single_level": "torch._functorch.utils:enable_single_level_autograd_function",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "compiled_autograd_key": "torch.autograd.function:Function._compiled_autograd_key",
    "set_forward_grad": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "unpack_dual": "torch:_unpack_dual",
    # What else would see a call.
    "in_transform": "torch._C:_are_functorch_transforms_active",
    "is_profiling": "torch._C._autograd:_profiler_enabled",
    "tensor_keys": "torch._C:_dispatch_keys",
    "thread_keys": "torch._C:_dispatch_tls_local_include_set",
    # vmap.
    "add_batch_dim": "torch._C._functorch:_add_batch_dim",
    "exclude_keys": "torch._C:_ExcludeDispatchKeyGuard",
    "transform_level": "torch._C._functorch:current_level",
    "unwrap_batched": "torch._C._functorch:_unwrap_batched",
    # The CPU kernel.
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "extension_file": "torch._C:__file__",
    # Containers of tensors.
    "pytree": "torch.utils._pytree",
    # Tracing.
    "check": "torch:_check",
    "disable_dynamo": "torch:_disable_dynamo",
    "FrameAction": "torch._C:_dynamo.eval_frame._FrameAction",
    "FrameStrategy": "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "set_frame_strategy": "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    # The compiler of factors.
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    # Dynamo's guards. These and the rest import their modules, which takes seconds.
    "AttrSource": "torch._dynamo.source:AttrSource",
    "current_node": "torch._dynamo.utils:get_current_node",
    "current_tracer": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "GuardBuilder": "torch._dynamo.guards:GuardBuilder",
    "install_guard": "torch._dynamo.guards:install_guard",
    # Inductor.
    "broadcast_lowering": "torch._inductor.lowering:broadcast_tensors",
    "cached_decompositions": "torch._inductor.decomposition:fast_random_decomps",
    "decompositions": "torch._inductor.decomposition:decompositions",
    "fallback_handler": "torch._inductor.lowering:fallback_handler",
    "inductor_config": "torch._inductor.config",
    "inductor_ops": "torch._inductor.virtualized:ops",
    "inductor_state": "torch._inductor.virtualized:V",
    "is_stored": "torch._inductor.ir:is_storage_and_layout",
    "ModularIndexing": "torch.utils._sympy.functions:ModularIndexing",
    "Pointwise": "torch._inductor.ir:Pointwise",
    "register_lowering": "torch._inductor.lowering:register_lowering",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
}


class MissingNameError(AttributeError):
    """This torch no longer has a private name that a feature needs."""


def get(name: str) -> Any:
    """What `name` stands for, or None if this torch lacks it."""
    return _resolve(PATHS[name])


def missing(*names: str) -> str | None:
    """A phrase that says which of `names` this torch lacks, or None if it has them all."""
    absent = [PATHS[name].replace(":", ".") for name in names if get(name) is None]
    return f"torch {torch.__version__} has no {', '.join(absent)}" if absent else None


def in_dual_level() -> bool:
    """Whether `forward_ad.dual_level` is known to be open."""
    return getattr(torch.autograd.forward_ad, "_current_level", -1) >= 0


def dispatch_mode() -> Any:
    """A base for modes that do not import Dynamo, which takes seconds. `object` if there is none."""
    without_dynamo = {"_should_skip_dynamo": classmethod(lambda cls: False)}
    return type("Mode", (get("DispatchMode") or object,), without_dynamo)


def storage_identity(tensor: torch.Tensor) -> int:
    """The same for tensors that are views of each other, and for no others that are alive."""
    return tensor.untyped_storage()._cdata


def writes_to_an_argument(op: Any) -> bool:
    """Whether an overload, such as `torch.ops.aten.add_.Tensor`, is in place or has an `out`."""
    return op._schema.is_mutable


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if reason := missing(name):
        raise MissingNameError(reason)
    return get(name)


@functools.cache
def _resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None
