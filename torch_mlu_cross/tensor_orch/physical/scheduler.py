"""One run: takes what it can from the cache, and computes the rest as their inputs arrive."""

import contextlib
import functools
import math
import queue
import random
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..._warn import warn_caller
from ..errors import CellError, SweepError
from . import assembly, copying, tracing
from .attempts import Timed, TimedOut, inside_a_cell
from .calls import Call, Stack, Vertex
from .cells import CHECKS_PER_CHUNK, Chunk, Done, Failed
from .claims import Claims
from .executors import Executor, Session
from .ledger import Ledger
from .loans import Lender
from .plan import Plan
from .store import Store
from .watching import watchable

# A chunk is sized to take about this long, which hides the cost of sending it.
_CHUNK_SECONDS, _CHUNK_CELLS = 0.1, 4096
# How often a run that waits looks about it. Another run is not made to wait for a shorter cell.
_LOOK_SECONDS, _LONG_SECONDS = 0.1, 0.01
_jitter = random.SystemRandom()


@dataclass(eq=False)
class _Queue:
    """The missing cells of one call. `Loans` explains `sole` and `keyed`."""

    call: Call
    depth: int
    sole: frozenset[int]
    keyed: bool = False
    unready: int = 0
    ready: deque[int] = field(default_factory=deque)
    chunk: int = 1


@dataclass(eq=False)
class _Flight:
    """A chunk that is under way."""

    queue: _Queue
    numbers: list[int]
    claim: str | None = None
    started: float = field(default_factory=time.monotonic)


class Run:
    """After `finish`, `values` has one for each root. That of a failed root is its `CellError`."""

    def __init__(
        self, plan: Plan, store: Store | None, allow_pickle: bool, keep_going: bool
    ) -> None:
        self.plan, self.keep_going = plan, keep_going
        self.hits = self.computed = 0
        self.values: list[Any] = []
        self.coords = [""] * len(plan.nodes)
        self.failures: list[tuple[Vertex, CellError]] = []
        self._values: dict[int, Any] = {}
        self._errors: dict[int, CellError] = {}
        self._attached: set[int] = set()
        # No method, or the ledger would hold the run and its values in a cycle.
        self._warn_once = functools.cache(warn_caller)
        # For each node, how many uses of its value are to come, and of its inputs, how many are.
        self._uses, self._waiting = [0] * len(plan.nodes), [0] * len(plan.nodes)
        self._dependents: dict[int, list[int]] = {}
        self._queues: dict[int, _Queue] = {}
        self._active: set[_Queue] = set()
        # For a reduction that goes on without inputs that failed: the first error, and what is left.
        self._skipped: dict[int, CellError] = {}
        self._left: dict[int, tuple[Any, ...]] = {}
        self._tries: dict[int, int] = {}
        self._retried: set[str] = set()
        self._claims = Claims(store.path.parent) if store else None
        # The cells that are ready, but that another run is computing.
        self._elsewhere: list[int] = []
        self._next_look, self._latency = 0.0, math.inf
        self.ledger = Ledger(plan, store, allow_pickle, self._warn_once)
        self._lender = Lender()
        self.missing = self._look_up()

    def label(self, described: Iterable[tuple[Vertex, str]]) -> None:
        """Take the labels of nodes, as the text that is stored with them."""
        for node, text in described if self.missing and self.ledger.store else ():
            if (number := self.plan.number.get(id(node))) is not None:
                self.coords[number] = text

    def finish(self, start_workers: Callable[[], Executor], progress: Any) -> None:
        if self.missing:
            self._enqueue()
            # A sweep inside a cell might wait for a cell that waits for it.
            if inside_a_cell():
                self._claims = None
            with contextlib.ExitStack() as stack:
                session = stack.enter_context(
                    contextlib.closing(start_workers().session(self.plan))
                )
                if self._claims:
                    stack.callback(self._claims.close)
                for own in self._queues.values():
                    session.check(own.call.task)
                    if own.keyed:
                        self._lender.function(own.call)
                self.ledger.store_during_long_cells(self._lender)
                self._finish_in(session, progress)
            self.ledger.commit(last=True)
        # A sweep inside a cell is part of what that cell has used.
        if tracer := tracing.current():
            tracer.inner.append(self.ledger.records.of(self.plan.roots))
        if self.failures and not self.keep_going:
            raise self.failures[0][1]
        self.values = [self._errors.get(root) or self._values[root] for root in self.plan.roots]

    def leave_unfinished(self, locate: Callable[[Vertex], dict[str, Any]]) -> None:
        """In place of `finish`: a root that the cache does not have is a `CellError`."""
        for root in self.plan.roots:
            if root not in self._values:
                node = self.plan.nodes[root]
                error = CellError(node._call.task._name, "not finished", locate(node))
                self._errors[root] = error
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
        for number, value in self.ledger.load(numbers):
            self._values[number] = value
            self.hits += 1

    def _enqueue(self) -> None:
        for number in self.missing:
            depth = 0
            for source in self.plan.inputs(number):
                if source not in self._values:
                    self._waiting[number] += 1
                    self._dependents.setdefault(source, []).append(number)
                    depth = max(depth, self._queue_of(source).depth + 1)
            call, arguments = self.plan.nodes[number]._call, self.plan.nodes[number]._arguments
            own = self._queues.get(id(call)) or self._queues.setdefault(
                id(call), _Queue(call, depth, frozenset(range(len(arguments))))
            )
            own.depth, own.unready = max(own.depth, depth), own.unready + 1
            own.keyed = own.keyed or bool(self.ledger.store and self.plan.keys[number])
            for at in own.sole:
                if not self._is_sole(arguments[at]):
                    own.sole -= {at}
            if not self._waiting[number]:
                self._make_ready(number)

    def _is_sole(self, argument: Any) -> bool:
        """Whether it is made of other cells' values that nothing else takes."""
        if type(argument) is Stack:
            return all(self._is_sole(x) or copying.is_immutable(type(x)) for x in argument.items)
        return isinstance(argument, Vertex) and self._uses[self.plan.number[id(argument)]] == 1

    def _finish_in(self, session: Session, progress: Any) -> None:
        finished: queue.SimpleQueue[tuple[_Flight, Iterable[Timed]]] = queue.SimpleQueue()
        running = 0
        while self._active or running or self._elsewhere:
            capacity, hits = session.capacity(), self.hits
            self._look_elsewhere(progress)
            while running < capacity and (flight := self._take(session, capacity, running)):
                if self._claim(flight) and (chunk := self._assembled(flight)):
                    session.submit(chunk, lambda x, flight=flight: finished.put((flight, x)))  # type: ignore[misc]
                    running += 1
                    del chunk
                else:
                    self._release(flight)
            progress.update(self.hits - hits)
            with contextlib.suppress(queue.Empty):
                wait = running or self._active or self._elsewhere
                self._settle(*finished.get(timeout=_LOOK_SECONDS if wait else 0), progress)
                running -= 1
            for note in session.notes():
                self._warn_once(note)

    def _take(self, session: Session, workers: int, running: int) -> _Flight | None:
        """The next chunk, from as far downstream as there is one."""
        fitting = [own for own in self._active if session.fits(own.call.task)]
        # A vectorised call waits for all its cells, unless nothing else could bring them.
        whole = [own for own in fitting if not (own.call.mapped and own.unready)]
        candidates = whole or (() if running or self._elsewhere else fitting)
        if not candidates:
            return None
        own = max(candidates, key=lambda own: (own.depth, -own.ready[0]))
        count = len(own.ready) if own.call.mapped else min(own.chunk, -(-len(own.ready) // workers))
        numbers = [own.ready.popleft() for _ in range(count)]
        if not own.ready:
            self._active.remove(own)
        return _Flight(own, numbers)

    def _claim(self, flight: _Flight) -> bool:
        """Leave it with the cells that no other run has begun or finished. Whether there are any."""
        keys, live = self.plan.keys, self.plan.live
        # A result that carries a gradient is not stored, so no run can wait for it.
        wanted = [key for number in flight.numbers if (key := keys[number]) and not live[number]]
        if not (wanted and self._claims and self.ledger.store):
            return True
        flight.claim, theirs = self._claims.take(wanted)
        if theirs:
            self._elsewhere += [number for number in flight.numbers if keys[number] in theirs]
            flight.numbers = [number for number in flight.numbers if keys[number] not in theirs]
        if self.ledger.store.changed_elsewhere():
            self._load(flight.numbers)
            found = [number for number in flight.numbers if number in self._values]
            flight.numbers = [number for number in flight.numbers if number not in self._values]
            for number in found:
                self._pass_on(number)
        return bool(flight.numbers)

    def _release(self, flight: _Flight) -> None:
        if self._claims and flight.claim:
            self._claims.release(flight.claim)

    def _look_elsewhere(self, progress: Any) -> None:
        """Take back the cells that other runs have finished or given up."""
        if self._elsewhere and self._claims and time.monotonic() > self._next_look:
            # Two runs that both gave way must not try again in step.
            self._next_look = time.monotonic() + _LOOK_SECONDS * _jitter.uniform(0.5, 2)
            theirs, keys = self._claims.of_others(), self.plan.keys
            self._put_back([number for number in self._elsewhere if keys[number] not in theirs])
            self._elsewhere = [number for number in self._elsewhere if keys[number] in theirs]
            waiting = f"{len(self._elsewhere)} in another run" if self._elsewhere else ""
            progress.set_postfix_str(waiting, refresh=False)

    def _put_back(self, numbers: list[int]) -> None:
        for number in reversed(numbers):
            self._active.add(own := self._queue_of(number))
            own.ready.appendleft(number)

    def _assembled(self, flight: _Flight) -> Chunk | None:
        """Its chunk, without any cell whose arguments cannot be put together. Such a cell fails."""
        with contextlib.suppress(Exception):
            return self._chunk(flight.queue, flight.numbers)
        for number in flight.numbers:
            try:
                self._chunk(flight.queue, [number])
            except Exception as error:
                cause = str(error) if isinstance(error, SweepError) else traceback.format_exc()
                self._fail(number, Failed(cause, error))
                if not self.keep_going:
                    raise self._errors[number] from error
        flight.numbers = [number for number in flight.numbers if number not in self._errors]
        return self._chunk(flight.queue, flight.numbers) if flight.numbers else None

    def _chunk(self, own: _Queue, numbers: list[int]) -> Chunk:
        values, number_of, nodes = self._values, self.plan.number, self.plan.nodes

        def value_of(node: Vertex) -> Any:
            return values[number_of[id(node)]]

        given = [self._left.get(number) or nodes[number]._arguments for number in numbers]
        rows = [tuple([assembly.resolved(x, value_of) for x in row]) for row in given]
        live = [self.plan.live[number] for number in numbers]
        if self._attached:
            live = [
                self.plan.live[number] or not self._attached.isdisjoint(self.plan.inputs(number))
                for number in numbers
            ]
        outside = watchable(self.plan.reached[id(own.call.task)])
        return Chunk(own.call, rows, live, self._lender, outside, own.sole, own.keyed)

    def _settle(self, flight: _Flight, outcomes: Iterable[Timed], progress: Any) -> None:
        own, numbers, again = flight.queue, flight.numbers, []
        count, busy, longest, checking, stopping = 0, 0.0, 0.0, 0.0, None
        try:
            for count, timed in enumerate(outcomes, 1):
                number = numbers[count - 1]
                if timed is None:
                    again.append(number)
                    continue
                outcome, seconds = timed
                busy += seconds
                if seconds > longest:
                    longest = seconds
                if isinstance(outcome, Done):
                    self._succeed(number, outcome, seconds)
                elif self._may_retry(number, outcome):
                    again.append(number)
                else:
                    self._fail(number, outcome)
                    # A time-out is there to let the other cells go on.
                    if not (self.keep_going or stopping or type(outcome) is TimedOut):
                        stopping = self._errors[number]
                if outcome.verdict:
                    self.ledger.judge(own.call.task, outcome.verdict)
                    checking = outcome.verdict.seconds
        finally:
            self.ledger.judge(own.call.task, None)
            if isinstance(outcomes, Generator):
                outcomes.close()
        if stopping:
            raise stopping
        seconds = time.monotonic() - flight.started
        # A run that waits for these cells must find them once the claim is gone.
        if flight.claim and (busy if own.call.mapped else longest) > _LONG_SECONDS:
            self.ledger.commit()
        self._release(flight)
        self._put_back([*again, *numbers[count:]])
        # On a distant cluster even an empty chunk takes longer than `_CHUNK_SECONDS`.
        self._latency = min(self._latency, seconds - busy)
        wanted = max(_CHUNK_SECONDS, 4 * self._latency, CHECKS_PER_CHUNK * checking)
        growth = CHECKS_PER_CHUNK if CHECKS_PER_CHUNK * checking > _CHUNK_SECONDS else 4
        fitting = wanted * count / max(seconds, 1e-9)
        own.chunk = int(max(1, min(fitting, growth * own.chunk, _CHUNK_CELLS)))
        if not (own.ready or own.unready):
            self._lender.forget(own.call)
        progress.update(count - len(again))

    def _may_retry(self, number: int, failed: Failed) -> bool:
        task = self.plan.nodes[number]._call.task
        if failed.fatal or not task._retries:
            return False
        tries = self._tries[number] = self._tries.get(number, 0) + 1
        if tries <= task._retries and task._name not in self._retried:
            self._retried.add(task._name)
            lines = failed.traceback.strip().splitlines()
            cause = lines[-1] if lines[0].startswith("Traceback") else lines[0].partition(";")[0]
            warn_caller(f"a cell of {task._name} failed, and is tried again: {cause}")
        return tries <= task._retries

    def _succeed(self, number: int, done: Done, seconds: float) -> None:
        self.computed += 1
        self._values[number] = self.ledger.add(number, done, self.coords[number], seconds)
        if done.attached:
            self._attached.add(number)
        self._pass_on(number)

    def _pass_on(self, number: int) -> None:
        """Let go of the inputs of a cell that has its value, and wake those that wait for it."""
        for source in self.plan.inputs(number):
            self._uses[source] -= 1
            if not self._uses[source]:
                self._values.pop(source, None)
        for dependent in self._dependents.pop(number, ()):
            self._wake(dependent)

    def _wake(self, number: int) -> None:
        """One more of its inputs has ended."""
        self._waiting[number] -= 1
        if self._waiting[number]:
            return
        if number in self._skipped:
            left = assembly.without_failed(
                self.plan.nodes[number]._arguments,
                lambda node: self.plan.number[id(node)] in self._errors,
            )
            if left is None:
                self._queue_of(number).unready -= 1
                self._give_up(number, self._skipped[number])
                return
            self._left[number] = left
            # Their keys stand for all the inputs.
            tainted = [number]
            while tainted:
                if self.plan.keys[at := tainted.pop()]:
                    self.plan.keys[at] = None
                    tainted += self._dependents.get(at, ())
        self._make_ready(number)

    def _fail(self, number: int, failed: Failed) -> None:
        node = self.plan.nodes[number]
        tries = self._tries.get(number, 1)
        last = f"on the last of {tries} tries, " if tries > 1 else ""
        error = CellError(node._call.task._name, last + failed.traceback)
        error.__cause__ = failed.error
        self.failures.append((node, error))
        if failed.fatal:
            raise error
        self._give_up(number, error)

    def _give_up(self, number: int, error: CellError) -> None:
        """Give up a cell, and those that need it."""
        self._errors[number], failed = error, [number]
        while failed:
            for dependent in self._dependents.pop(failed.pop(), ()):
                if self.plan.nodes[dependent]._call.task._skip_failed and self.keep_going:
                    self._skipped.setdefault(dependent, error)
                    self._wake(dependent)
                elif dependent not in self._errors:
                    self._errors[dependent] = error
                    self._queue_of(dependent).unready -= 1
                    failed.append(dependent)

    def _make_ready(self, number: int) -> None:
        own = self._queue_of(number)
        own.unready -= 1
        own.ready.append(number)
        self._active.add(own)

    def _queue_of(self, number: int) -> _Queue:
        return self._queues[id(self.plan.nodes[number]._call)]
