"""The `torch-mlu-cross` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

from .. import BackendError, __version__
from .._extras import MissingExtraError
from ..factor import GraphError
from ..tensor_orch import CacheError, SweepError
from . import bench, cache, info, run, solve

COMMANDS = {"info": info, "bench": bench, "solve": solve, "run": run, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    parser = argparse.ArgumentParser(prog="torch-mlu-cross")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    try:
        arguments, rest = parser.parse_known_args(argv)
        # argparse cannot take a subcommand's KEY=VALUEs on both sides of an option.
        if rest and (arguments.command != "run" or any(x.startswith("-") for x in rest)):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        if rest:
            arguments.overrides += rest
        status = COMMANDS[arguments.command].run(arguments)
        _flush_output()
        return status
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        return 141
    except (
        BackendError,
        CacheError,
        GraphError,
        MemoryError,
        MissingExtraError,
        OSError,
        SweepError,
    ) as error:
        print(f"torch-mlu-cross: {_cause(error)}", file=sys.stderr)
        return 1
    finally:
        try:
            _flush_output()
        except OSError:
            # Python flushes once more as it exits, and would complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _flush_output() -> None:
    # Unlike `sys.stdout.flush()`, this allows for a stdout that was closed from the start.
    print(end="", flush=True)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"out of memory. {error}".strip() if isinstance(error, MemoryError) else str(error)
