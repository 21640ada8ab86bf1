"""The back ends by name, and which one the calling thread has asked for."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import Protocol, cast

import torch
from torch import Tensor

from .._untraced import untraced

NAMES = ("cpu", "aten", "bangpy", "bangpy-sim", "triton")


class BackendError(RuntimeError):
    """A back end that was chosen by name cannot run here, or cannot take these tensors."""


class Backend(Protocol):
    """What a back end's module provides."""

    def status(self) -> tuple[bool, str]:
        """Whether it can run on this machine, with what it runs on or why it cannot."""

    def refusal(self, dtype: torch.dtype, device: torch.device) -> str | None:
        """Why it cannot take such tensors, or None if it can."""

    def cross(self, a: Tensor, b: Tensor, dim: int, shape: tuple[int, ...]) -> Tensor:
        """The contiguous product, of `shape`, of checked inputs. `dim` is not negative."""


class _ThreadChoice(threading.local):
    name: str | None = None

    @property
    def is_automatic(self) -> bool:
        """What compiled graphs are guarded on, so that all the names share one."""
        return self.name is None


this_thread = _ThreadChoice()


@functools.cache
def load(name: str) -> Backend:
    """The module of the back end `name`."""
    return cast(Backend, importlib.import_module(f"{__package__}.{name.replace('-', '_')}"))


def chosen() -> str | None:
    """The back end that this thread has asked for, or None if the choice is automatic."""
    return this_thread.name


@contextlib.contextmanager
def choosing(name: str | None) -> Iterator[None]:
    """Set this thread's choice, unchecked."""
    if name is not None and torch.compiler.is_dynamo_compiling():
        # Compiled autograd traces the backward, and would lose the choice as in `use_backend`.
        _break_graph()
    previous, this_thread.name = this_thread.name, name
    try:
        yield
    finally:
        this_thread.name = previous


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the op on the back end `name`: in this thread, and in the backward of what ran here.

    A back end chosen by name never falls back to another. `torch-mlu-cross info` lists them.

    Raises:
        ValueError: there is no such back end.
        BackendError: on entry if it cannot run here, and from a call whose tensors it cannot take.
    """
    if torch.compiler.is_dynamo_compiling():
        # A traced block would be over before its graph ran, and the choice would be lost.
        _break_graph()
    _require(name)
    with choosing(name):
        yield


def _break_graph() -> None:
    torch.compiler.disable(lambda: None)()


@untraced
def _require(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(NAMES)}")
    usable, detail = load(name).status()
    if not usable:
        raise BackendError(f"the {name!r} back end cannot run: {detail}")
