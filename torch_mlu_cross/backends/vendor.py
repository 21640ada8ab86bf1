"""What can be learnt of Cambricon's packages and cards on this machine."""

import contextlib
import functools
import importlib
import importlib.metadata
import re
from typing import NamedTuple

import torch

# BANGPy's tag for a card, by the start of the card's name.
_TARGETS = {
    "mlu220": "mlu220-m2",
    "mlu270": "mlu270",
    "mlu290": "mlu290",
    "mlu370-s4": "mlu370-s4",
}


class Package(NamedTuple):
    """Whether a package can be used, and a phrase with its version or what is wrong."""

    fits: bool
    description: str


@functools.cache
def bangpy() -> Package:
    """The kernel is TCP Script, which came with BANGPy 2.1."""
    return _examine("bangpy", r"^(\d+)\.(\d+)", (2, 1), (2, 999), "version 2.1 or a later 2.x")


@functools.cache
def torch_mlu() -> Package:
    """A release is built for one torch, which it names, as in 1.24.1+torch2.5.0."""
    major, minor = map(int, torch.__version__.split(".")[:2])
    wanted = f"a build for torch {major}.{minor}"
    return _examine("torch_mlu", r"torch(\d+)\.(\d+)", (major, minor), (major, minor), wanted)


def card_count() -> int:
    module = torch.get_device_module("mlu") if hasattr(torch, "mlu") else None
    return module.device_count() if module else 0


def card_name(index: int) -> str:
    return torch.get_device_module("mlu").get_device_name(index)


def target_of(index: int) -> str | None:
    """BANGPy's tag for a card, or None if the kernel does not cover it."""
    name = card_name(index).lower()
    return next((tag for start, tag in _TARGETS.items() if name.startswith(start)), None)


def _examine(
    name: str, pattern: str, oldest: tuple[int, int], newest: tuple[int, int], wanted: str
) -> Package:
    try:
        version = str(getattr(importlib.import_module(name), "__version__", ""))
    except Exception as error:  # A vendor wheel that misses its toolkit can raise anything.
        absent = isinstance(error, ModuleNotFoundError) and error.name == name
        return Package(False, f"{name} " + ("is not installed" if absent else f"fails: {error}"))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = version or importlib.metadata.version(name)
    found = re.search(pattern, version)
    if found is None:
        return Package(True, f"{name} {version or 'of unknown version'} may fit ({wanted} is due)")
    if oldest <= (int(found[1]), int(found[2])) <= newest:
        return Package(True, f"{name} {version} fits")
    return Package(False, f"{name} {version} does not fit ({wanted} is due)")
