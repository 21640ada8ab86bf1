"""One run: takes what it can from the cache, and computes the rest as their inputs arrive."""

import queue
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..._warn import warn_caller
from ..errors import CellError
from . import assembly, codec
from .calls import Call, Vertex
from .cells import Chunk, Done, Failed
from .executors import Executor
from .plan import Plan
from .store import Entry, Store, forgiving_damage
from .watching import watchable

# A chunk is sized to take about this long, which hides the cost of sending it.
_CHUNK_SECONDS, _CHUNK_CELLS = 0.1, 4096


@dataclass(eq=False)
class _Queue:
    """The missing cells of one call."""

    call: Call
    depth: int
    unready: int = 0
    ready: deque[int] = field(default_factory=deque)
    chunk: int = 1


class Run:
    """After `finish`, `values` has one for each root. That of a failed root is its `CellError`."""

    def __init__(
        self, plan: Plan, store: Store | None, allow_pickle: bool, keep_going: bool
    ) -> None:
        self.plan, self.store, self.allow_pickle, self.keep_going = (
            plan,
            store,
            allow_pickle,
            keep_going,
        )
        self.hits = self.computed = 0
        self.values: list[Any] = []
        self.failures: list[tuple[Vertex, CellError]] = []
        self._values: dict[int, Any] = {}
        self._errors: dict[int, CellError] = {}
        self._attached: set[int] = set()
        self._warned: set[str] = set()
        # For each node, how many uses of its value are to come, and of its inputs, how many are.
        self._uses, self._waiting = [0] * len(plan.nodes), [0] * len(plan.nodes)
        self._dependents: dict[int, list[int]] = {}
        self._queues: dict[int, _Queue] = {}
        self._active: set[_Queue] = set()
        self.missing = self._look_up()

    def finish(self, executor: Executor | None, progress: Any) -> None:
        self._enqueue()
        if executor is None:
            while taken := self._take(1, idle=True):
                own, numbers = taken
                self._settle(
                    own, numbers, self._chunk(own, numbers).run(), time.monotonic(), progress
                )
        else:
            self._finish_on(executor, progress)
        self.values = [self._errors.get(root) or self._values[root] for root in self.plan.roots]

    def _look_up(self) -> list[int]:
        """From the roots back, so that a hit spares everything behind it. Returns the misses."""
        wanted, missing = [], []
        for number in self.plan.roots:
            self._uses[number] += 1
            wanted += [number] * (self._uses[number] == 1)
        while wanted:
            self._load(wanted)
            absent, wanted = [number for number in wanted if number not in self._values], []
            for number in absent:
                for source in self.plan.inputs(number):
                    self._uses[source] += 1
                    wanted += [source] * (self._uses[source] == 1)
            missing += absent
        return sorted(missing)

    def _load(self, numbers: list[int]) -> None:
        if self.store is None:
            return
        by_key = {key: number for number in numbers if (key := self.plan.keys[number])}
        store, self.store = self.store, None
        with forgiving_damage():
            for key, data, _ in store.get(sorted(by_key)):
                try:
                    self._values[by_key[key]] = codec.decode(data, self.allow_pickle)
                    self.hits += 1
                except Exception as error:  # Unpickling can raise anything.
                    name = self.plan.nodes[by_key[key]]._call.task._name
                    self._warn_once(f"a cached result of {name} is computed again: {error}")
            self.store = store

    def _enqueue(self) -> None:
        for number in self.missing:
            depth = 0
            for source in self.plan.inputs(number):
                if source not in self._values:
                    self._waiting[number] += 1
                    self._dependents.setdefault(source, []).append(number)
                    depth = max(depth, self._queue_of(source).depth + 1)
            call = self.plan.nodes[number]._call
            own = self._queues.get(id(call)) or self._queues.setdefault(
                id(call), _Queue(call, depth)
            )
            own.depth, own.unready = max(own.depth, depth), own.unready + 1
            if not self._waiting[number]:
                self._make_ready(number)

    def _finish_on(self, executor: Executor, progress: Any) -> None:
        finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        running = 0
        while True:
            # One spare chunk keeps the workers busy. More would make downstream cells queue.
            while running <= executor.workers and (
                taken := self._take(executor.workers, not running)
            ):
                started = time.monotonic()
                executor.submit(
                    self._chunk(*taken),
                    self.plan,
                    lambda outcomes, taken=taken, started=started: finished.put(
                        (*taken, outcomes, started)
                    ),  # type: ignore[misc]
                )
                running += 1
            if not running:
                return
            running -= 1
            own, numbers, outcomes, started = finished.get()
            self._settle(own, numbers, outcomes, started, progress)

    def _take(self, workers: int, idle: bool) -> tuple[_Queue, list[int]] | None:
        """The next chunk, from as far downstream as there is one."""
        # A vectorised call waits for all its cells, unless nothing else could bring them.
        whole = [own for own in self._active if not (own.call.mapped and own.unready)]
        candidates = whole or (self._active if idle else ())
        if not candidates:
            return None
        own = max(candidates, key=lambda own: (own.depth, -own.ready[0]))
        count = len(own.ready) if own.call.mapped else min(own.chunk, -(-len(own.ready) // workers))
        numbers = [own.ready.popleft() for _ in range(count)]
        if not own.ready:
            self._active.remove(own)
        return own, numbers

    def _chunk(self, own: _Queue, numbers: list[int]) -> Chunk:
        values, number_of, nodes = self._values, self.plan.number, self.plan.nodes

        def value_of(node: Vertex) -> Any:
            return values[number_of[id(node)]]

        rows = [
            tuple([assembly.resolved(x, value_of) for x in nodes[number]._arguments])
            for number in numbers
        ]
        live = [self.plan.live[number] for number in numbers]
        if self._attached:
            live = [
                self.plan.live[number] or not self._attached.isdisjoint(self.plan.inputs(number))
                for number in numbers
            ]
        return Chunk(own.call, rows, live, watchable(self.plan.reached[id(own.call.task)]))

    def _settle(
        self,
        own: _Queue,
        numbers: list[int],
        outcomes: Iterable[Done | Failed],
        started: float,
        progress: Any,
    ) -> None:
        count, first_failure = 0, len(self.failures)
        for count, outcome in enumerate(outcomes, 1):
            if isinstance(outcome, Done):
                self._succeed(numbers[count - 1], outcome)
            else:
                self._fail(numbers[count - 1], outcome)
        if len(self.failures) > first_failure and not self.keep_going:
            raise self.failures[first_failure][1]
        if count < len(numbers):
            own.ready.extendleft(reversed(numbers[count:]))
            self._active.add(own)
        fitting = _CHUNK_SECONDS * count / max(time.monotonic() - started, 1e-9)
        own.chunk = int(max(1, min(fitting, 4 * own.chunk, _CHUNK_CELLS)))
        progress.update(count)

    def _succeed(self, number: int, done: Done) -> None:
        self.computed += 1
        self._values[number], key = done.value, self.plan.keys[number]
        if done.attached:
            self._attached.add(number)
        elif self.store and key:
            self._store(self.store, key, self.plan.nodes[number]._call.task._name, done.value)
        for source in self.plan.inputs(number):
            self._uses[source] -= 1
            if not self._uses[source]:
                del self._values[source]
        for dependent in self._dependents.pop(number, ()):
            self._waiting[dependent] -= 1
            if not self._waiting[dependent]:
                self._make_ready(dependent)

    def _store(self, store: Store, key: bytes, name: str, value: Any) -> None:
        try:
            data = codec.encode(value)
        except Exception as error:  # So can pickling.
            self._warn_once(f"a result of {name} is not cached, as it cannot be stored: {error}")
            return
        self.store = None
        with forgiving_damage():
            store.put(Entry(key, name, data))
            self.store = store

    def _fail(self, number: int, failed: Failed) -> None:
        node = self.plan.nodes[number]
        error = CellError(node._call.task._name, failed.traceback)
        error.__cause__ = failed.error
        self.failures.append((node, error))
        if failed.fatal:
            raise error
        self._errors[number], doomed = error, [number]
        while doomed:
            for dependent in self._dependents.pop(doomed.pop(), ()):
                if dependent not in self._errors:
                    self._errors[dependent] = error
                    self._queue_of(dependent).unready -= 1
                    doomed.append(dependent)

    def _make_ready(self, number: int) -> None:
        own = self._queue_of(number)
        own.unready -= 1
        own.ready.append(number)
        self._active.add(own)

    def _queue_of(self, number: int) -> _Queue:
        return self._queues[id(self.plan.nodes[number]._call)]

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_caller(message)
