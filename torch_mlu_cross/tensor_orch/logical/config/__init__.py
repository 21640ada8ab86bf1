"""Arguments from YAML, a dict or a command line.

`documents` reads the text, `overrides` edits what was read, `references` turns that into values and
dimensions, and `parameters` fits those to a function.
"""

from .config import CommandLine, Config, bound_for, register, signature_of

__all__ = ["CommandLine", "Config", "bound_for", "register", "signature_of"]
