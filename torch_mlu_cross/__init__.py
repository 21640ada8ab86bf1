"""An exact, differentiable cross product. Importing this registers `torch.ops.mlu.cross`."""

from . import _sources  # noqa: F401 (notes the time of the import)
from ._version import __version__ as __version__
from .acceleration import accelerate
from .backends import BackendError, use_backend
from .functional import cross

__all__ = ["BackendError", "accelerate", "cross", "use_backend"]
