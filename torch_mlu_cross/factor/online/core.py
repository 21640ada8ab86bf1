"""An update as one transaction over the engine, the graph and the window."""

# `signal` wraps these functions in conversions to enums, which take a tenth of a small update.
import _signal  # type: ignore[import-not-found]
import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from ..errors import GraphError
from ..graph import Graph, contents_of
from ..model.table import Selection
from ..model.values import snapshot_of
from ..problem.entry import Entry
from ..sparse.signals import raise_heard
from . import covariances, window
from .engine import Engine, factor_at
from .estimate import Estimate
from .evaluation import PythonRaisedError
from .linearization import NotFiniteError
from .mirror import Mirror, Start
from .publisher import Publisher
from .rows import describe
from .warm_up import warm_up

_T = TypeVar("_T")
# A first update with so many variables takes its start from the batch solver, which finds one
# where chaining the factors would end in a local minimum.
_MANY = 200


class Core:
    """All that a `Smoother` holds. Threads take turns at it."""

    def __init__(self, graph: Graph, lag: float | None, tolerance: float) -> None:
        self.graph, self.engine, self.ages = graph, Engine(tolerance), window.Ages(lag)
        self.mirror, self.lock = Mirror(contents_of(graph), self.engine), threading.RLock()
        self._publisher = Publisher()

    def update(self, time: float | None) -> Estimate:
        with self.lock:
            mirror, is_done = self.mirror, False
            try:
                departure = self._explained(self._solve, time)
                with _Uninterrupted():
                    if departure:
                        departure.apply(mirror)
                    discarded = departure.discarded if departure else 0
                    estimate = self._publisher.publish(mirror, discarded, self._covariances)
                    mirror.finish(True)
                    is_done = True
            finally:
                if not is_done:
                    self._put_back()
            return estimate

    def chi_squared(self, entry: Entry) -> np.ndarray:
        with self.lock:
            try:
                self.engine.begin()
                return self._explained(covariances.chi_squared, self.mirror, entry)
            finally:
                self._put_back()

    def _put_back(self) -> None:
        with _Uninterrupted():
            self.mirror.finish(False)

    def _solve(self, time: float | None) -> window.Departure | None:
        mirror, engine = self.mirror, self.engine
        warm_up(self.ages.lag is not None)
        engine.begin()
        if not mirror.keys and not mirror.starts:
            self._start_from_a_batch_solve()
        mirror.take_in()
        leaving = [] if self.ages.lag is None else self.ages.advance(mirror, time)
        engine.solve()
        if not leaving:
            return None
        departure = window.marginalize(mirror, leaving)
        engine.solve()
        return departure

    def _start_from_a_batch_solve(self) -> None:
        mirror = self.mirror
        if sum(map(len, mirror.contents.rosters.values())) >= _MANY:
            # What the batch solver refuses, such as a landmark seen once, may be fine here.
            with contextlib.suppress(GraphError), torch.no_grad():
                rosters, values, _ = snapshot_of(self.graph.optimize())
                for space, roster in rosters.items():
                    rows, still = values[space][:, 0].T.cpu().numpy(), np.zeros(space.tangent_size)
                    for serial, row in zip(roster.serials.tolist(), rows, strict=True):
                        mirror.changes.put(
                            mirror.starts, (roster.table, serial), Start(row, row, still)
                        )

    def _explained(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call what runs compiled code, and raise for that what it could not."""
        try:
            return function(*arguments)
        except PythonRaisedError:
            pass
        except NotFiniteError:
            factor = factor_at(self.engine.record.culprit)
            added = self.mirror.added.get(factor.entry)
            name = describe(added.entry.measurement, factor.position) if added else "a prior"
            raise GraphError(
                f"{name} has a residual or a slope that is not finite; the smoother is as it was, "
                "so update or remove that factor and go on"
            ) from None
        raise_heard(self.engine.listener)
        raise AssertionError("compiled code stopped for no reason")

    def _covariances(
        self, estimate: Estimate, selections: list[Selection], is_joint: bool
    ) -> np.ndarray:
        with self.lock:
            self._publisher.require_latest(estimate)
            tables = self.mirror.contents.tables
            variables = [
                self.mirror.address_of((tables[table.space], serial))
                for table, serials in selections
                for serial in serials.ravel().tolist()
            ]
            if is_joint:
                return covariances.joint(self.engine, variables)
            ((table, serials),) = selections
            width = table.space.tangent_size
            found = covariances.of_each(self.engine, variables, width)
            return found.reshape(*serials.shape, width, width)


class _Uninterrupted:
    """Ctrl-C takes effect only afterwards. Only the main thread hears it."""

    def __enter__(self) -> None:
        self._handler, self._heard = _signal.getsignal(signal.SIGINT), list[Any]()
        if threading.current_thread() is threading.main_thread() and callable(self._handler):
            _signal.signal(signal.SIGINT, lambda *arguments: self._heard.append(arguments))
        else:
            self._handler = None

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(signal.SIGINT, self._handler)
            if self._heard:
                self._handler(*self._heard[0])
