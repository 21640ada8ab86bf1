"""Show, prune or clear the cache of tensor_orch. Nothing else in its folder is touched."""

import argparse
import contextlib
import math
import time
from pathlib import Path

from ..tensor_orch import CacheError
from ..tensor_orch.physical import store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["show", "prune", "clear"], default="show")
    add("folder", nargs="?", default=store.DEFAULT_FOLDER, help="(default: %(default)s)")
    add("--older-than", type=_amount, metavar="DAYS", help="prune what has not been used since")
    add("--max-size", type=_amount, metavar="MB", help="prune the least recently used beyond this")
    add("--function", metavar="NAME", help="prune the cells of this function")


def run(arguments: argparse.Namespace) -> int:
    criteria = (arguments.older_than, arguments.max_size, arguments.function)
    if (arguments.action == "prune") == (criteria == (None, None, None)):
        raise CacheError(
            "--older-than, --max-size and --function go with prune, which needs one of them"
        )
    path = Path(arguments.folder).expanduser() / store.FILE_NAME
    if not path.is_file() or not path.stat().st_size:
        raise CacheError(f"there is no cache in {arguments.folder}")
    try:
        with contextlib.closing(store.Store(arguments.folder)) as cache:
            if arguments.action == "clear":
                print(f"deleted {cache.prune(used_before=math.inf):,} cells")
            elif arguments.action == "prune":
                days, megabytes, function = criteria
                before = 0 if days is None else time.time() - 86400 * days
                count = cache.prune(
                    before, None if megabytes is None else 1e6 * megabytes, function
                )
                print(f"deleted {count:,} cells")
            _show(cache)
    except store.DamagedError:
        if arguments.action != "clear" or not store.bears_our_mark(path):
            raise
        for ending in ("", "-wal", "-shm"):
            Path(f"{path}{ending}").unlink(missing_ok=True)
        print(f"deleted the damaged {path}")
    return 0


def _show(cache: store.Store) -> None:
    rows = cache.summary()
    print(
        f"{cache.path}: {sum(row[1] for row in rows):,} cells, {sum(row[2] for row in rows) / 1e6:,.1f} MB"
    )
    for function, cells, size, used in rows:
        day = time.strftime("%Y-%m-%d", time.localtime(used))
        print(f"  {function:<30}{cells:>10,} cells{size / 1e6:>10,.1f} MB   last used {day}")


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number, 0 or more, got {text!r}")
