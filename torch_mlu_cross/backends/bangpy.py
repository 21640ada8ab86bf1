"""The `bangpy` back end: the BANGPy kernel on a Cambricon card. It has never run on one."""

import functools
import importlib
import threading

import torch
from torch import Tensor

from .._warn import warn_caller
from . import bangpy_host, vendor

_building = threading.Lock()


def status() -> tuple[bool, str]:
    packages = (vendor.bangpy(), vendor.torch_mlu())
    notes = [package.description for package in packages]
    if not all(package.fits for package in packages):
        return False, "; ".join(notes)
    models = [vendor.model_of(index) for index in range(vendor.card_count())]
    for index, model in enumerate(models):
        target = model.tag if model else "no kernel"
        notes.append(f"mlu:{index} is an {vendor.card_name(index)} ({target})")
    return any(models), "; ".join(notes if models else [*notes, "no card was found"])


def refusal(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type != "mlu":
        return "it runs on mlu tensors"
    kernel = find_kernel(dtype, device.index or 0)
    return kernel if isinstance(kernel, str) else None


def cross(a: Tensor, b: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
    kernel = find_kernel(a.dtype, a.device.index or 0)
    assert not isinstance(kernel, str)
    _warn_once_of_copies()
    return kernel.cross(a, b, dim)


@functools.cache
def find_kernel(dtype: torch.dtype, card: int) -> bangpy_host.Kernel | str:
    """The build for a card and dtype, or why there is none."""
    if dtype not in bangpy_host.DTYPES:
        return bangpy_host.DTYPE_REFUSAL
    if not vendor.bangpy().fits:
        return vendor.bangpy().description
    model = vendor.model_of(card)
    if model is None:
        return f"the BANGPy kernel does not cover the {vendor.card_name(card)}"
    with _building:
        return _build(model.tag, dtype)


@functools.cache
def _build(target: str, dtype: torch.dtype) -> bangpy_host.Kernel | str:
    try:
        importlib.import_module("bangpy.script")
        source = importlib.import_module("torch_mlu_cross._bangpy_kernel")
        return bangpy_host.Kernel(importlib.import_module("bangpy"), source, target, dtype)
    except Exception as error:  # BANGPy's exception types are not known.
        reason = f"BANGPy could not build the {dtype} kernel for {target}: {error}"
        warn_caller(reason)
        return reason


@functools.cache
def _warn_once_of_copies() -> None:
    warn_caller(
        "the BANGPy kernel copies its tensors through the host; "
        'torch_mlu_cross.use_backend("aten") avoids the copies'
    )
