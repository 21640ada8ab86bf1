"""Show, prune, clear or merge caches of tensor_orch. Nothing else in their folders is touched."""

import argparse
import contextlib
import math
import time
from pathlib import Path

from ..tensor_orch import CacheError
from ..tensor_orch.physical import store, upkeep

_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["show", "prune", "clear", "merge"], default="show")
    add("folder", nargs="?", default=store.DEFAULT_FOLDER, help="(default: %(default)s)")
    add("sources", nargs="*", metavar="source", help="merge the caches in these into the folder")
    add("--older-than", type=_amount, metavar="DAYS", help="prune what has not been used since")
    add("--max-size", type=_amount, metavar="MB", help="prune the least recently used beyond this")
    add("--function", metavar="NAME", help="show or prune the cells of this function")
    add("--sort", choices=upkeep.ORDERS, help="show cells in this order (default: coords)")
    add("--limit", type=_count, metavar="N", help=f"cells to show a function (default: {_LISTED})")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    if arguments.action == "show":
        limit = _LISTED if arguments.limit is None else arguments.limit
        _show(arguments.folder, arguments.function, arguments.sort or "coords", limit)
    elif arguments.action == "merge":
        _merge(arguments.folder, arguments.sources)
    else:
        _delete(arguments)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    action, ages = arguments.action, (arguments.older_than, arguments.max_size)
    if action == "prune" and (*ages, arguments.function) == (None, None, None):
        raise CacheError("prune needs --older-than, --max-size or --function")
    if action != "prune" and ages != (None, None):
        raise CacheError("--older-than and --max-size go with prune")
    if action not in ("show", "prune") and arguments.function is not None:
        raise CacheError("--function goes with show or prune")
    if action != "show" and (arguments.sort, arguments.limit) != (None, None):
        raise CacheError("--sort and --limit go with show")
    if action == "merge" and not arguments.sources:
        raise CacheError("merge needs the folder to merge into, and then those to merge")
    if action != "merge" and arguments.sources:
        raise CacheError(f"{action} takes one folder")


def _file_in(folder: str) -> Path:
    path = Path(folder).expanduser() / store.FILE_NAME
    if not path.is_file() or not path.stat().st_size:
        raise CacheError(f"there is no cache in {folder}")
    return path


def _delete(arguments: argparse.Namespace) -> None:
    path, days, megabytes = _file_in(arguments.folder), arguments.older_than, arguments.max_size
    try:
        with contextlib.closing(store.Store(arguments.folder)) as cache:
            if arguments.action == "clear":
                count = cache.prune(used_before=math.inf)
            else:
                before = 0 if days is None else time.time() - 86400 * days
                size = None if megabytes is None else 1e6 * megabytes
                count = cache.prune(before, size, arguments.function)
        print(f"deleted {count:,} cells")
        _show(arguments.folder)
    except store.DamagedError:
        if arguments.action != "clear" or not store.bears_our_mark(path):
            raise
        for ending in ("", "-wal", "-shm"):
            Path(f"{path}{ending}").unlink(missing_ok=True)
        print(f"deleted the damaged {path}")


def _merge(folder: str, sources: list[str]) -> None:
    # A mistyped name is found before anything is written.
    for source in sources:
        _file_in(source)
    with contextlib.closing(upkeep.Union(folder)) as union:
        for source in sources:
            with contextlib.closing(upkeep.Catalogue(source)) as cache:
                copied, present, damaged = union.merge(cache)
            lost = f", {damaged:,} damaged and left out" if damaged else ""
            print(f"{source}: {copied:,} cells copied, {present:,} there already{lost}")
    _show(folder)


def _show(folder: str, only: str | None = None, order: str = "coords", limit: int = 0) -> None:
    _file_in(folder)
    with contextlib.closing(upkeep.Catalogue(folder)) as cache:
        rows = cache.summary()
        if only is not None and only not in (names := [row[0] for row in rows]):
            raise CacheError(
                f"the cache has no cells of {only}; it has {', '.join(names) or 'none'}"
            )
        cells, size = sum(row[1] for row in rows), sum(row[2] for row in rows)
        print(f"{cache.path}: {cells:,} cells, {size / 1e6:,.1f} MB")
        for function, cells, size, used in rows:
            if only in (None, function):
                totals = f"{cells:>10,} cells{size / 1e6:>10,.1f} MB"
                print(f"  {function:<30}{totals}   last used {_day(used)}")
                if limit:
                    _list(cache.cells(function, order, limit), cells)


def _list(cells: list[upkeep.Listed], among: int) -> None:
    from tqdm import tqdm

    width = min(60, max([28, *(len(cell.coords or "") for cell in cells)]))
    for coords, seconds, size, used in cells:
        took = "-" if seconds is None else f"{seconds:,.3f} s"
        held = tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size}B"
        print(f"    {coords or '-':<{width}}{took:>16}{held:>13}   last used {_day(used)}")
    if among > len(cells):
        print(f"    and {among - len(cells):,} more; --limit {among} shows all")


def _day(when: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(when))


def _amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number, 0 or more, got {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, got {text!r}")
    return min(int(text), 2**62)
