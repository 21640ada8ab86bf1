"""Imports of optional dependencies."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of this package's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module.partition('.')[0]} ({error}); "
            f'run pip install ".[{extra}]" in the torch-mlu-cross folder'
        ) from error
