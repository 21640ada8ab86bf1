"""Run a sweep of tensor_orch, with a YAML file and overrides, and print its table."""

import argparse
import io
import sys
import warnings
from pathlib import Path
from typing import Any

from ..tensor_orch import CellError, Result, Runtime, SweepError, TensorNode
from ..tensor_orch.logical import axes, display
from ..tensor_orch.physical import store
from . import targets

_MOST_FAILURES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="MODULE:NAME",
        help="in a module or a .py file: a defined function, a node, a dict or list of nodes, "
        "or a plain function that returns any of these",
    )
    add(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="such as train.lr=1e-3. lr=1e-2,1e-3 and seed='range(5)' are dimensions",
    )
    add("-c", "--config", metavar="YAML", help="its sections supply the functions' arguments")
    add("--where", metavar="CONDITION", help="run only the cells that meet it, as 'lr < 0.1'")
    add("-o", "--output", "--csv", type=Path, metavar="CSV", help="save the table")
    order = parser.add_mutually_exclusive_group().add_argument
    order("--minimize", metavar="COLUMN", help="put the rows with the least of it first")
    order("--maximize", metavar="COLUMN", help="put the rows with the most of it first")
    add("--rows", type=_count, default=60, help="how many to print (default: %(default)s)")
    cache = parser.add_mutually_exclusive_group().add_argument
    cache("--cache", default=store.DEFAULT_FOLDER, metavar="FOLDER", help="(default: %(default)s)")
    cache("--no-cache", dest="cache", action="store_const", const=None, help="use none")
    add("--executor", choices=["serial", "threads", "processes", "dask"])
    add("--workers", type=_count, help="how many. With no --executor, they are processes")
    add("--keep-going", action="store_true", help="after a cell fails, compute the rest")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--dry-run", action="store_true", help="say which cells would run and why, and run none")
    mode("--finished", action="store_true", help="show what the cache has so far, and run none")


def run(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments.output:
        _require_writable(arguments.output)
    executor = arguments.executor or ("processes" if arguments.workers else "serial")
    options = {"workers": arguments.workers, "keep_going": arguments.keep_going}
    try:
        with warnings.catch_warnings(), Runtime(arguments.cache, executor, **options) as runtime:
            warnings.showwarning = _show_warning
            nodes = targets.nodes(arguments.target, arguments.config, arguments.overrides)
            if arguments.where is not None:
                nodes = {name: _filtered(name, x, arguments.where) for name, x in nodes.items()}
            if arguments.dry_run:
                print(runtime.dry_run(nodes))
                return 0
            results = runtime.finished(nodes) if arguments.finished else runtime.run(nodes)
    except CellError as error:
        print(f"torch-mlu-cross: {targets.cell_failure(error)}", file=sys.stderr)
        print("The finished cells are kept. --keep-going computes the rest.", file=sys.stderr)
        return 1
    _report(display.side_by_side(results), arguments)
    return _summary(next(iter(results.values())), arguments.finished)


def _filtered(name: str, node: TensorNode, condition: str) -> TensorNode:
    try:
        return node.where(condition)
    except SweepError as error:
        hint = "To filter an earlier stage, give FUNCTION._where_=CONDITION"
        raise SweepError(f"--where, on {name}: {error}. {hint}") from None


def _report(results: dict[str, Result], arguments: argparse.Namespace) -> None:
    """The files come first, so that a closed pipe loses nothing."""
    column, printed = arguments.minimize or arguments.maximize, []
    known: dict[str, object] = {}
    for name, result in results.items():
        positions, best = result._positions(), []
        if column is not None:
            known |= (columns := display.table(result, positions))
            if column in columns:
                order, scored = display.ranking(column, columns[column], bool(arguments.maximize))
                positions = positions[order]
                at = axes.spelt(axes.coords_at(result._axes, positions[0]))
                best = [f"best {column}: {at}"] if scored and result.dims else []
        title = [f"{name}:"] if len(results) > 1 else []
        printed.append("\n".join([*title, display.text(result, positions, arguments.rows), *best]))
        if path := arguments.output:
            path = path.with_stem(f"{path.stem}.{_in_a_file_name(name)}") if title else path
            with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                display.write_csv(display.table(result, positions, brief=False), file)
            print(f"saved {path}", file=sys.stderr)
    print("\n\n".join(printed), flush=True)
    if column is not None and column not in known:
        raise SweepError(f"there is no column {column!r}; there are {list(known)}")


def _summary(result: Result, finished_only: bool) -> int:
    failures = [] if finished_only else result.failures
    for error in failures[:_MOST_FAILURES]:
        print(targets.cell_failure(error), file=sys.stderr)
    failed = f", {len(failures):,} failed" if failures else ""
    print(f"{result.hits:,} from the cache, {result.computed:,} computed{failed}")
    return 1 if failures else 0


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    *rest: Any,
    **more: Any,
) -> None:
    """Ours point at whatever started the command, which says nothing."""
    from tqdm import tqdm

    ours = Path(filename).stem == "_torch_mlu_cross_command" or filename.startswith("<frozen")
    place = "" if ours else f" ({filename}:{lineno})"
    tqdm.write(f"warning: {message}{place}", file=sys.stderr)


def _require_writable(path: Path) -> None:
    """Now, and not after a long run."""
    if path.is_dir() or path.suffix.lower() in (".py", ".yaml", ".yml", ".nc", ".xlsx", ".json"):
        raise SweepError(f"the table is saved as CSV, so {path} is no name for it")
    path.parent.mkdir(parents=True, exist_ok=True)


def _in_a_file_name(text: str) -> str:
    """Different for different texts."""
    return "".join(x if x.isalnum() or x in "_-" else f"%{ord(x):02X}" for x in text)


def _count(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, got {text!r}")
