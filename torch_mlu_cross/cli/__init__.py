"""The `torch-mlu-cross` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import BackendError, __version__
from .._extras import MissingExtraError
from ..factor import GraphError
from ..tensor_orch import CacheError
from . import bench, cache, info, solve

_COMMANDS = {"info": info, "bench": bench, "solve": solve, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(prog="torch-mlu-cross")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args(argv)
    try:
        status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BackendError, CacheError, GraphError, MissingExtraError, OSError) as error:
        about_a_file = isinstance(error, OSError) and error.filename
        cause = f"{error.filename}: {error.strerror}" if about_a_file else error  # type: ignore[union-attr]
        print(f"torch-mlu-cross: {cause}", file=sys.stderr)
        return 1
    return status
