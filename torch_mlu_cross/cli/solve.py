"""Solve a graph file or a COLMAP model. The exit status is 0 only if the solve converged."""

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import _extras, factor
from ..factor.errors import listed
from ..factor.formats import colmap, drawing, files, is_folder, readings
from ..factor.solver.options import ELIMINATIONS

_NOT_CONVERGED = 3
_STANDARD_OUTPUT = 1
_Progress = Callable[[str], None] | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "input",
        metavar="IN",
        help="a g2o, TORO, iSAM, BAL or Bundler file, - for standard input, or a COLMAP folder",
    )
    add(
        "-o",
        "--output",
        metavar="OUT",
        help="write the solved graph or model; - is standard output",
    )
    add("--robust", action="store_true", help="reject false edges; consecutive ids are trusted")
    add("--plot", metavar="PNG", help="draw the trajectory or the scene before and after")
    add("--json", action="store_true", help="print the report as JSON")
    add("--tum", metavar="FILE", help="write the trajectory in the TUM format")
    add("--kitti", metavar="FILE", help="write the trajectory in the KITTI format")
    add("--repair", action="store_true", help="mend indefinite information matrices")
    add("--noise", choices=list(readings.FORMS), help="what the noise of iSAM's records is")
    add("--skip-unknown", action="store_true", help="skip unknown records, and count them")
    add(
        "--refine",
        metavar="LIST",
        type=lambda text: [] if text == "none" else text.replace(",", " ").split(),
        help=f"what of a COLMAP model is free beside its frames and points: none, or some of "
        f"{', '.join(colmap.REFINABLE)} (default: {','.join(colmap.REFINED)})",
    )
    add("--online", action="store_true", help="take in a pose at a time, and report the latencies")
    add("--keep-guess", action="store_true", help="start from the file's vertices")
    add("--method", choices=["gauss-newton", "levenberg-marquardt"], default="gauss-newton")
    add("--elimination", choices=ELIMINATIONS)
    add("--max-iterations", type=int, default=200, metavar="N", help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    _check_online(arguments)
    _check_outputs(arguments)
    graph = factor.read(
        arguments.input,
        repair=arguments.repair,
        noise=arguments.noise,
        skip_unknown=arguments.skip_unknown,
        refine=arguments.refine,
    )
    with _status_line() as progress:
        solve = _replay if arguments.online else _optimize
        result, report, converged = solve(graph, arguments, progress)
    if arguments.output:
        factor.write(arguments.output, graph, result)
    if arguments.tum:
        factor.write_tum(arguments.tum, result[graph.poses])
    if arguments.kitti:
        factor.write_kitti(arguments.kitti, result[graph.poses])
    if arguments.plot:
        drawing.save(arguments.plot, graph, result)
    # What is written to standard output has it to itself.
    if _STANDARD_OUTPUT not in map(files.descriptor_of, _outputs(arguments)):
        print(report)
    elif sys.stderr:
        print(report, file=sys.stderr)
    return 0 if converged else _NOT_CONVERGED


def _optimize(
    graph: factor.Graph, arguments: argparse.Namespace, progress: _Progress
) -> tuple[Any, str, bool]:
    """The values, the report, and whether it converged."""
    result = graph.optimize(
        initialize=not arguments.keep_guess,
        method=arguments.method,
        max_iterations=arguments.max_iterations,
        elimination=arguments.elimination,
        robust=arguments.robust,
        progress=progress,
    )
    return result, (_as_json if arguments.json else _as_text)(graph, result), result.converged


def _replay(
    graph: factor.Graph, arguments: argparse.Namespace, progress: _Progress
) -> tuple[Any, str, bool]:
    from ..factor.online.replay import replay

    result = replay(graph, arguments.keep_guess, progress)
    estimate, times = result.estimate, 1e3 * result.seconds
    median, tail, worst = np.percentile(times, [50, 99, 100])
    latency = {"mean": times.mean(), "median": median, "99th percentile": tail, "worst": worst}
    if arguments.json:
        report = {
            "cost": _number(result.cost),
            "initial_cost": _number(result.initial_cost),
            "converged": estimate.converged,
            "updates": len(times),
            "latency_ms": latency,
            "waiting": estimate.waiting,
            "notes": graph.notes,
        }
        return result, json.dumps(report), estimate.converged
    lines = [
        _counts(graph),
        *(f"note: {note}" for note in graph.notes),
        f"cost {result.initial_cost:.10g} -> {result.cost:.10g} in {len(times)} updates",
        "ms an update: " + ", ".join(f"{name} {value:.3g}" for name, value in latency.items()),
    ]
    if estimate.waiting:
        lines.append(f"not determined: {listed(list(estimate.waiting))}")
    if not estimate.converged:
        lines.append("the last update ran out of iterations")
    return result, "\n".join(lines), estimate.converged


def _check_online(arguments: argparse.Namespace) -> None:
    defaults = argparse.ArgumentParser()
    add_arguments(defaults)
    for name in ("robust", "method", "elimination", "max_iterations") if arguments.online else ():
        if getattr(arguments, name) != defaults.get_default(name):
            option = name.replace("_", "-")
            raise factor.GraphError(f"--{option} is for a solve of the whole graph, not --online")


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Find out now, and not after a long solve."""
    if arguments.plot:
        _extras.require("matplotlib", "plot")
    for path in _outputs(arguments):
        is_model = path is arguments.output and is_folder(arguments.input)
        (colmap if is_model else files).require_writable(path)
    taken = [_identity(path) for path in _outputs(arguments)]
    if arguments.input != files.STANDARD_STREAM and os.path.isfile(arguments.input):
        taken.append(_identity(arguments.input))
    if is_folder(arguments.input):
        folders = filter(None, (arguments.input, arguments.output))
        taken += [_identity(path) for folder in folders for path in colmap.paths_in(folder)]
    for path in filter(None, (arguments.plot, arguments.tum, arguments.kitti)):
        if path != os.devnull and taken.count(_identity(path)) > 1:
            raise factor.GraphError(f"{path} would overwrite the input or another output")


def _outputs(arguments: argparse.Namespace) -> list[str]:
    return list(filter(None, (arguments.output, arguments.plot, arguments.tum, arguments.kitti)))


def _identity(path: str) -> object:
    """Equal for two names of one file."""
    descriptor = files.descriptor_of(path)
    if descriptor is None and not os.path.exists(path):
        return os.path.realpath(path)
    status = os.stat(path if descriptor is None else descriptor)
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _status_line() -> Iterator[_Progress]:
    def show(text: str) -> None:
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    try:
        yield show
    finally:
        show("")


def _counts(graph: factor.Graph) -> str:
    return repr(graph).removeprefix("<Graph: ").removesuffix(">")


def _number(value: float) -> float | None:
    """JSON has none that is not finite."""
    return value if math.isfinite(value) else None


def _as_text(graph: factor.Graph, result: factor.Result) -> str:
    lines = [
        _counts(graph),
        *(f"note: {note}" for note in graph.notes + result.notes),
        f"cost {result.initial_cost:.10g} -> {result.cost:.10g} in {result.iterations} iterations",
        f"{result.reason}: {result.message}",
    ]
    if math.isfinite(result.reduced_chi_squared):
        lines.insert(
            -1, f"chi-squared for each degree of freedom: {result.reduced_chi_squared:.3g}"
        )
    if result.rejected:
        edges = ["-".join(map(str, one.ids)) for one in result.rejected]
        lines.append(f"rejected {len(edges)} edges (--json lists all): {listed(edges)}")
    return "\n".join(lines)


def _as_json(graph: factor.Graph, result: factor.Result) -> str:
    report = {
        "cost": _number(result.cost),
        "initial_cost": _number(result.initial_cost),
        "reduced_chi_squared": _number(result.reduced_chi_squared),
        "converged": result.converged,
        "reason": result.reason,
        "message": result.message,
        "iterations": result.iterations,
        "history": [_number(cost) for cost in result.history],
        "rejected": [one.ids for one in result.rejected],
        "notes": graph.notes + result.notes,
        "seconds": result.seconds,
    }
    return json.dumps(report)
