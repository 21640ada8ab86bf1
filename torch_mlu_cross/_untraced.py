"""Keeps Dynamo out of the op's Python kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from . import _torch_internals as internals

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """`function`, never compiled as a frame of its own, nor anything that it calls.

    Where a compiled function falls back to Python, Dynamo tries each frame that starts, and
    that includes kernels called by the dispatcher. The public `torch.compiler.disable` is the last
    resort: it imports Dynamo, which takes seconds, and adds a wrapper to every call.
    """
    if internals.missing("set_frame_strategy", "FrameStrategy", "FrameAction"):
        disable = internals.get("disable_dynamo") or torch.compiler.disable
        return cast(_Function, disable(function))
    skip = internals.FrameAction.SKIP
    internals.set_frame_strategy(function.__code__, internals.FrameStrategy(skip, skip))
    return function
