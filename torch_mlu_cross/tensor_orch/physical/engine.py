"""A cache and an executor, with which to compute nodes."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ..errors import CellError, SweepError
from . import executors, store
from .calls import Vertex
from .plan import Plan
from .reasons import Reasons
from .scheduler import Run

_Self = TypeVar("_Self", bound="Engine")
_entered: contextvars.ContextVar[tuple["Engine", ...]] = contextvars.ContextVar(
    "engines", default=()
)


class Engine:
    def __init__(
        self,
        cache: str | os.PathLike[str] | None = store.DEFAULT_FOLDER,
        executor: Any = "serial",
        *,
        workers: int | None = None,
        keep_going: bool = False,
        progress: bool | None = None,
        allow_pickle: bool = True,
    ) -> None:
        known = executors.NAMES
        if executor not in known and not hasattr(executor, "nthreads"):
            raise SweepError(
                f"unknown executor {executor!r}; choose from {', '.join(known)}, or a Dask client"
            )
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise SweepError(f"workers must be a positive integer, not {workers!r}")
        if not isinstance(cache, str | os.PathLike | None):
            raise SweepError(f"cache must be a folder, or None for no cache, not {cache!r}")
        self._cache, self._kind, self._workers = cache, executor, workers
        self._keep_going, self._progress, self._allow_pickle = keep_going, progress, allow_pickle
        self._executor: executors.Executor | None = None
        self._depth = 0

    @staticmethod
    @contextlib.contextmanager
    def _current(cache: str | None = store.DEFAULT_FOLDER) -> Iterator["Engine"]:
        """The innermost engine whose block this is in, or else a serial one with this `cache`."""
        with _entered.get()[-1] if _entered.get() else Engine(cache) as engine:
            yield engine

    def __enter__(self: _Self) -> _Self:
        self._depth += 1
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        _entered.set(_entered.get()[:-1])
        if not self._depth:
            self._stop_workers()

    def _compute(
        self,
        roots: Sequence[Vertex],
        locate: Callable[[Vertex], dict[str, Any]] = lambda node: {},
        compute: bool = True,
        described: Iterable[tuple[Vertex, str]] = (),
    ) -> Run:
        """`locate` gives the labels by which a failed node is reported, and `described` has
        those of each node as text, to be stored with it.

        Without `compute` nothing runs, and the value of a root that is not cached is a `CellError`.
        """
        from tqdm.auto import tqdm

        plan = Plan(roots, warn=self._cache is not None)
        with self, store.opened(self._cache, create=compute) as cache:
            run = Run(plan, cache, self._allow_pickle, self._keep_going)
            if not compute:
                run.leave_unfinished(locate)
                return run
            run.label(described)
            progress = tqdm(
                total=len(run.missing),
                desc=f"{run.hits} hits, {len(run.missing)} misses",
                unit="cell",
                delay=0 if self._progress else 2,
                disable=None if self._progress is None else not self._progress,
            )
            try:
                with progress:
                    run.finish(self._start_workers, progress)
            except BaseException:
                self._stop_workers()
                raise
            finally:
                for node, error in run.failures:
                    error.coords = locate(node)
        return run

    def _foresee(
        self, roots: Sequence[Vertex], described: Iterable[tuple[Vertex, str]]
    ) -> tuple[int, list[tuple[Vertex, str]]]:
        """How many hits a run would have, and each cell that it would compute, with the reason."""
        plan = Plan(roots, warn=False)
        with store.opened(self._cache, create=False) as cache:
            run = Run(plan, cache, self._allow_pickle, self._keep_going)
            run.label(described)
            why = Reasons(plan, run.ledger, run.coords).of
            if self._cache is None:
                why = lambda number: "there is no cache"  # noqa: E731
            return run.hits, [(plan.nodes[number], why(number)) for number in run.missing]

    def _compute_one(self, node: Vertex) -> Any:
        (value,) = self._compute([node]).values
        if isinstance(value, CellError):
            raise value
        return value

    def _start_workers(self) -> executors.Executor:
        if self._executor is None:
            if self._kind != "dask" and isinstance(self._kind, str):
                self._executor = executors.Local(self._kind, self._workers)
            else:
                from .cluster import Dask

                self._executor = Dask(self._workers, None if self._kind == "dask" else self._kind)
        return self._executor

    def _stop_workers(self) -> None:
        executor, self._executor = self._executor, None
        if executor:
            executor.close()
