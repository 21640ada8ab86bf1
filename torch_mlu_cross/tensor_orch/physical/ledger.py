"""One run's dealings with the cache: which stored cells it may trust, and which it may store."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import codec
from .calls import Task
from .cells import Done
from .loans import Lender, Verdict
from .plan import Plan
from .records import Records, name_of
from .store import Entry, Store, forgiving_damage
from .watching import SCALARS


class Ledger:
    """Cells go by their numbers in the plan. `warn` may be given one message many times.

    Attributes:
        store: None if there is no cache, or once it is found damaged.
        stale: for a cell that is stored under its key and yet is no hit, the reason.
    """

    def __init__(
        self, plan: Plan, store: Store | None, allow_pickle: bool, warn: Callable[[str], None]
    ) -> None:
        self.store, self._plan, self._allow_pickle, self._warn = store, plan, allow_pickle, warn
        self.stale: dict[int, str] = {}
        self.records = Records(self.note, may_import=allow_pickle)
        self._former_keys: dict[int, bytes] = {}
        self._calls: dict[int, tuple[str, bytes]] = {}
        # The cells that wait for a verdict, and those from which nothing stored may come.
        self._held: list[tuple[int, Entry | None]] = []
        self._doubted: set[int] = set()
        # The ids of the tasks during whose cells an outside value changed.
        self._impure_tasks: set[int] = set()
        # The flusher's thread sets these.
        self._outdated: set[bytes | None] = set()
        self._changed: dict[int, str] = {}
        self._next_commit = 0.0
        if store:
            store.vet = self._vetted
            with self._forgiving():
                self._find_former(store)

    def load(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """Those of the cells that are hits, each with its value."""
        if self.store is None:
            return
        keys, former = self._plan.keys, self._former_keys
        by_key = {key: number for number in numbers if (key := former.get(number, keys[number]))}
        with self._forgiving():
            for key, data, record in self.store.get(sorted(by_key)):
                number = by_key[key]
                if record and (change := self.records.accept(number, record)):
                    self.stale[number] = change
                    continue
                try:
                    value = codec.decode(data, self._allow_pickle)
                except Exception as error:  # Unpickling can raise anything.
                    self.stale[number] = f"its stored value cannot be loaded: {error}"
                    self._warn(
                        f"a cached result of {self._name(number)} is computed again: {error}"
                    )
                else:
                    yield number, value

    def add(self, number: int, done: Done, coords: str, seconds: float) -> Any:
        """Hold a cell until there is a verdict. Returns its value as the cache would give it."""
        plan, store, value, entry = self._plan, self.store, done.value, None
        if not (store and (key := plan.keys[number])):
            return value
        inputs = plan.inputs(number)
        if done.doubt:
            self._warn(f"{self._name(number)} is not cached: {done.doubt}; see define(ignore=...)")
        if done.doubt or (self._doubted and not self._doubted.isdisjoint(inputs)):
            self._doubted.add(number)
            return value
        record = self.records.make(number, done.uses, inputs, store.notes)
        name, call = self._calls.get(id(plan.nodes[number]._call)) or self._describe(store, number)
        try:
            if not done.attached:
                data = codec.encode(value)
                value = value if type(value) in SCALARS else codec.decode(data)
                entry = Entry(
                    key, name, data, coords, seconds, call, plan.arguments[number], record
                )
        except Exception as error:  # So can pickling.
            self._warn(f"a result of {name} is not cached, as it cannot be stored: {error}")
        self._held.append((number, entry))
        return value

    def judge(self, task: Task, verdict: Verdict | None) -> None:
        """Store the cells that are held, which are all of this task, or else give them up."""
        held, self._held = self._held, []
        if verdict and verdict.change and id(task) not in self._impure_tasks:
            # A worker may keep what was changed, and take it as the original for its next chunk.
            self._impure_tasks.add(id(task))
            self._warn(
                f"{task._name} is not cached: {verdict.change} changed while its cells ran, so a "
                "cell may depend on those before it. If no result does, as with a counter or a "
                "memo, name it in define(ignore=...)"
            )
        if verdict is None or id(task) in self._impure_tasks:
            self._doubted.update(number for number, _ in held)
        elif self.store and held:
            with self._forgiving():
                self.store.put(*[entry for _, entry in held if entry])

    def store_during_long_cells(self, lender: Lender) -> None:
        """Quick cells on this thread must not wait for their verdict until a long one has ended."""
        thread, store = threading.get_ident(), self.store
        last: list[Any] = [None, None]

        def tick() -> None:
            held, loans = self._held.copy(), lender.latest.get(thread)
            newest = held[-1][0] if held else None
            # It acts once, when no cell has ended for a whole tick.
            is_due = last[0] != last[1] == newest
            last[:] = last[1], newest
            if (
                store
                and held
                and loans
                and is_due
                and not self._impure_tasks
                and loans.is_unchanged()
            ):
                store.put(*[entry for _, entry in held if entry])

        if store:
            store.tick = tick

    def commit(self, last: bool = False) -> None:
        if self.store and (last or time.monotonic() > self._next_commit):
            with self._forgiving():
                self.store.flush()
        for message in list(self._changed.values()):
            self._warn(message)

    def note(self, name: bytes) -> str | None:
        """The text that a stored cell names as its call or record, if that is whole."""
        text = None
        with self._forgiving():
            text = self.store.note(name) if self.store else None
        return text if text and name_of(text) == name else None

    def _describe(self, store: Store, number: int) -> tuple[str, bytes]:
        node = self._plan.nodes[number]
        text = self._plan.description(node._call, len(node._arguments))
        store.notes[name := name_of(text)] = text
        return self._calls.setdefault(id(node._call), (self._name(number), name))

    def _find_former(self, store: Store) -> None:
        plan = self._plan
        if not store.has_former(plan.functions):
            return
        former = Plan(plan.nodes, warn=False, former=True)
        pairs = {
            (old, new): number
            for number, (root, new) in enumerate(zip(former.roots, plan.keys, strict=True))
            if new and (old := former.keys[root])
        }
        self._former_keys = {pairs[pair]: pair[0] for pair in store.adopt(list(pairs))}

    def _vetted(self, entries: list[Entry]) -> list[Entry]:
        """Without those that depend on a `File` or an argument that is no longer as it was keyed."""
        plan, known, started = self._plan, len(self._changed), time.monotonic()
        for owner, what in self._changes():
            self._changed[owner] = (
                f"{what} changed during the run, so the cells that depend on it were no longer cached"
            )
        if len(self._changed) > known:
            for number, key in enumerate(plan.keys):
                after = any(plan.keys[source] in self._outdated for source in plan.inputs(number))
                if after or not self._changed.keys().isdisjoint(map(id, plan.given(number))):
                    self._outdated.add(key)
        # A folder of many files takes a while, which must stay a small part of the run.
        self._next_commit = started + 10 * (time.monotonic() - started)
        return [x for x in entries if x.key not in self._outdated] if self._outdated else entries

    def _changes(self) -> Iterator[tuple[int, str]]:
        plan = self._plan
        for owner, snapshots in plan.snapshots.items():
            for snapshot in snapshots:
                if owner not in self._changed and not snapshot.is_current():
                    yield owner, str(snapshot.path)
        # An outside value that a cell has changed may be another's argument too.
        for argument, task in plan.changeable if self._impure_tasks else ():
            if id(argument) not in self._changed and not plan.is_as_keyed(argument, task):
                yield id(argument), f"an argument of {task._name}"

    def _name(self, number: int) -> str:
        return self._plan.nodes[number]._call.task._name

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        whole = False
        with forgiving_damage():
            yield
            whole = True
        if not whole:
            self.store = None
