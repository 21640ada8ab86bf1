"""Warnings that point at the user's line, however deep in the dispatcher they arise."""

import inspect
import warnings

_LIBRARIES = ("torch", "torch_mlu_cross")


def warn_caller(message: str) -> None:
    """Issue a `UserWarning` for the nearest frame outside torch and this package."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, UserWarning, stacklevel=level)
