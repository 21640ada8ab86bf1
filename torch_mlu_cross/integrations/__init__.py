"""Rules for the parts of torch that are slow to import: Inductor, DTensor and ONNX export.

Each is a module with a `register`, which runs once both this package and that part are imported.
"""

import functools
import importlib
import warnings

from .imports import after_import

_RULES = {
    "torch._inductor.lowering": "inductor",
    "torch.distributed.tensor": "dtensor",
    "torch.onnx": "onnx_torchscript",
    "onnxscript": "onnx_dynamo",
}


def install() -> None:
    for part in _RULES:
        after_import(part, functools.partial(_register, part))


def _register(part: str) -> None:
    try:
        importlib.import_module(f"{__name__}.{_RULES[part]}").register()
    except Exception as error:  # The import must go through: the program may not use the op there.
        warnings.warn(f"mlu::cross has no rule for {part}: {error}", stacklevel=1)
