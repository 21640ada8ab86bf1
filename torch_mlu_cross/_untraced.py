"""Keeps Dynamo out of the op's Python kernels."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """`function`, never compiled as a frame of its own, nor anything that it calls.

    Where a compiled function falls back to Python, Dynamo tries each frame that starts, and
    that includes kernels called by the dispatcher. The public `torch.compiler.disable` would
    import Dynamo, which takes seconds, and add a wrapper to every call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return cast(_Function, torch._disable_dynamo(function))
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
