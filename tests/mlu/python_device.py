"""An `mlu` device defined in Python. It cannot be removed, so it needs a process of its own.

Its tensors keep their bytes in host memory, and each torch op runs on the CPU over those bytes.
Like a real device, it refuses to mix with CPU tensors, and NumPy cannot read it.
"""

import types

import torch
from torch.utils import _pytree, backend_registration

aten = torch.ops.aten
_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_libraries = []
# The names of the ATen ops that have run on the device.
calls = []


def install(card_name):
    module = types.ModuleType("torch.mlu")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda index=0: card_name,
        get_amp_supported_dtype=lambda: [torch.float16],
        synchronize=lambda: None,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    backend_registration._setup_privateuseone_for_python_backend("mlu", module)
    kernels, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, fallback])
    kernels.impl("empty.memory_format", _allocator(torch.empty), "PrivateUse1")
    kernels.impl("empty_strided", _allocator(torch.empty_strided), "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    for view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
        kernels.impl(view.default, _on_metadata(view.default), "PrivateUse1")
    fallback.fallback(_run_on_host, "PrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")


def _on_metadata(op):
    return lambda *args: op.redispatch(_CPU, *args)


def _allocator(allocate):
    def allocate_on_device(*args, dtype=None, memory_format=None, **_):
        options = {"memory_format": memory_format} if memory_format else {}
        return _adopt(allocate(*args, dtype=dtype, device="cpu", **options))

    return allocate_on_device


def _adopt(host, tensor=None):
    """A device tensor, new or given, over the memory of `host`."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device("mlu", 0), memory.nbytes()
    )
    storage.host = memory
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    layout = (host.storage_offset(), host.shape, host.stride())
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)


def _host_view(x):
    if x.is_cpu:
        return x
    memory = x.untyped_storage().host
    return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())


def _copy(source, destination, non_blocking=False):
    _host_view(destination).copy_(_host_view(source))
    return destination


def _run_on_host(op, *args, **kwargs):
    calls.append(op.name())
    originals = {}

    def lower(x):
        if isinstance(x, torch.device):
            return torch.device("cpu")
        if not isinstance(x, torch.Tensor):
            return x
        if x.is_cpu and x.dim() > 0 and "index" not in op.name():
            raise RuntimeError(f"{op.name()}: Expected all tensors to be on the same device")
        view = _host_view(x)
        originals[id(view)] = x
        return view

    def lift(x):
        original = originals.get(id(x))
        # An `out=` argument may have been resized.
        return (
            original if original is not None and original.shape == x.shape else _adopt(x, original)
        )

    args, kwargs = _pytree.tree_map(lower, (args, kwargs))
    return _pytree.tree_map_only(torch.Tensor, lift, op(*args, **kwargs))
