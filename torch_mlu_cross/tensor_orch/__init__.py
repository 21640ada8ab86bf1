"""Cached, parallel, traceable sweeps over named dimensions.

@orch.define
def train(lr, seed): ...

train(orch.Dim("lr", [1e-3, 1e-2]), orch.Dim("seed", range(5))).run().tensor

The names in `__all__` are the interface. The submodules are not.
"""

from .errors import CacheError, CellError, SweepError
from .logical.config import Config
from .logical.definition import Function, define
from .logical.dim import Dim
from .logical.dry_run import DryRun
from .logical.result import Result
from .logical.runtime import Runtime
from .logical.tensor_node import TensorNode
from .physical.context import seeded
from .physical.fingerprint import File
from .physical.node import Node

__all__ = [
    "CacheError",
    "CellError",
    "Config",
    "Dim",
    "DryRun",
    "File",
    "Function",
    "Node",
    "Result",
    "Runtime",
    "SweepError",
    "TensorNode",
    "define",
    "seeded",
]
