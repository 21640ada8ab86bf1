"""What can be learnt of Cambricon's packages and cards on this machine."""

import contextlib
import functools
import importlib
import importlib.metadata
import re
from typing import NamedTuple

import torch


class Model(NamedTuple):
    """A kind of card: BANGPy's tag for it, and one device's peak bandwidth if that is public."""

    tag: str
    bytes_per_second: float | None


# By the start of a card's name. docs/mlu.md has the sources.
_MODELS = {
    "mlu220": Model("mlu220-m2", 25.6e9),
    "mlu270": Model("mlu270", 102.4e9),
    "mlu290": Model("mlu290", 1024e9),
    "mlu370-s4": Model("mlu370-s4", 307.2e9),
    "mlu370-m8": Model("mlu370-m8", None),
    # These have no known tag of their own. An X8 is taken to be two devices like an X4.
    "mlu370-x4": Model("mlu370-m8", 307.2e9),
    "mlu370-x8": Model("mlu370-m8", 307.2e9),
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


def core_count(index: int) -> int:
    properties = torch.get_device_module("mlu").get_device_properties(index)
    return properties.cluster_count * properties.core_num_per_cluster


def model_of(index: int) -> Model | None:
    """None if the BANGPy kernel does not cover the card."""
    name = card_name(index).lower()
    return next((model for start, model in _MODELS.items() if name.startswith(start)), None)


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
