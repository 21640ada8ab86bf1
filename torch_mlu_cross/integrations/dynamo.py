"""Ties a compiled graph to whether the thread has named a back end, so that it may be fused."""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor

from .. import _torch_internals as internals
from ..backends import choice

# The oldest torch on which fused code has been checked. On 2.5 its `fma` does not compile.
SUPPORTED = torch.__version__ >= "2.13"
NEEDED = ("current_node", "current_tracer", "AttrSource", "GuardBuilder", "install_guard")
# 16-bit floats are left out: Inductor keeps them in float32, and drops the roundings in between.
_FUSIBLE = (torch.float32, torch.float64)
# Set on the graph that Dynamo is building, once it has the guard: whether the choice is automatic.
_VERDICT = "mlu_cross_is_automatic"


def guard_choice(a: Tensor) -> None:
    """If Dynamo is tracing a call on `a` that could be fused, guard its graph on the choice."""
    if not _is_fusible(a) or "torch._dynamo" not in sys.modules:
        return
    # Whatever this torch lacks, the graph is left without a verdict, and so unfused.
    with contextlib.suppress(AttributeError):
        tracer = internals.current_tracer()
        if internals.current_node() and not (tracer.export or hasattr(tracer.output, _VERDICT)):
            _guard(tracer)


def may_fuse(a: Tensor) -> bool:
    """Whether the graph being compiled can run a call on `a` under the automatic choice alone."""
    with contextlib.suppress(AttributeError):
        return _is_fusible(a) and getattr(internals.current_tracer().output, _VERDICT)
    return False


def _is_fusible(a: Tensor) -> bool:
    return SUPPORTED and a.device.type == "cpu" and a.dtype in _FUSIBLE


def _guard(tracer: Any) -> None:
    source = tracer.import_source(choice.__name__)
    for name in ("this_thread", "is_automatic"):
        source = internals.AttrSource(source, name)
    if not choice.this_thread.is_automatic:
        tracer.output.root_tracer.create_node("call_function", _with_a_named_back_end, (), {})
    internals.install_guard(source.make_guard(internals.GuardBuilder.CONSTANT_MATCH))
    setattr(tracer.output, _VERDICT, choice.this_thread.is_automatic)


def _with_a_named_back_end() -> None:
    """Marks a graph. torch's disk caches go by the graph, and would serve it the fused code."""
