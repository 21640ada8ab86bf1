"""The descent of a problem with hard constraints."""

from .descent import descend

__all__ = ["descend"]
