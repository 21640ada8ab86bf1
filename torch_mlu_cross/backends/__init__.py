"""The ways to run the op, and the choice among them.

A back end is a module with the three functions of `choice.Backend`.
"""

from .choice import NAMES, BackendError, choosing, chosen, load, use_backend
from .dispatch import is_small, run, run_on_cpu, run_on_cpu_into, run_on_cpu_kernel

__all__ = [
    "NAMES",
    "BackendError",
    "choosing",
    "chosen",
    "is_small",
    "load",
    "run",
    "run_on_cpu",
    "run_on_cpu_into",
    "run_on_cpu_kernel",
    "use_backend",
]
