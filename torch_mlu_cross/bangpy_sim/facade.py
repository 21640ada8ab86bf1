"""The simulator in the shape of the `bangpy` package, which never enters `sys.modules`."""

import builtins
import types
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import runtime, tcp


def _buffer(scope: str) -> str:
    return scope


def _dtype(name: str) -> SimpleNamespace:
    return SimpleNamespace(name=name, bytes=np.dtype(name).itemsize)


_TYPES = ("handle", "int32", "float16", "float32", "string", "boolean")
script = SimpleNamespace(
    tcp=tcp,
    ty=SimpleNamespace(Buffer=_buffer, **{name: name for name in _TYPES}),
    build_module=SimpleNamespace(build=runtime.BuiltKernel),
)
bangpy = SimpleNamespace(script=script, tcp=tcp, device=int, Array=runtime.Array)
MODULES = {
    "bangpy": bangpy,
    "bangpy.script": script,
    "bangpy.common.dtypes": SimpleNamespace(DType=_dtype),
}


def load(path: Path) -> types.ModuleType:
    """Execute a kernel file, giving it the simulator for `bangpy` and nothing else to import."""
    module = types.ModuleType(path.stem)
    vars(module).update(__file__=str(path), __builtins__={**vars(builtins), "__import__": _import})
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str, scope: Any, local: Any, wanted: Any, level: int) -> Any:
    if name not in MODULES:
        raise ImportError(f"a kernel file may import {', '.join(MODULES)}, and not {name!r}")
    return MODULES[name] if wanted else bangpy
