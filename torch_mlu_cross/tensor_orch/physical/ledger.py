"""One run's dealings with the cache: which stored cells it may trust, and which it may store."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from . import codec
from .plan import Plan
from .store import Entry, Store, forgiving_damage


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
        self._former_keys: dict[int, bytes] = {}
        self._calls: dict[int, bytes] = {}
        # The flusher's thread adds to these.
        self._outdated: set[bytes | None] = set()
        self._changed: dict[int, str] = {}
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
            for key, data, _ in self.store.get(sorted(by_key)):
                number = by_key[key]
                try:
                    value = codec.decode(data, self._allow_pickle)
                except Exception as error:  # Unpickling can raise anything.
                    self.stale[number] = f"its stored value cannot be loaded: {error}"
                    self._warn(
                        f"a cached result of {self._name(number)} is computed again: {error}"
                    )
                else:
                    yield number, value

    def add(self, number: int, value: Any, coords: str, seconds: float) -> None:
        plan, key = self._plan, self._plan.keys[number]
        if not (key and self.store):
            return
        name = self._name(number)
        try:
            data = codec.encode(value)
        except Exception as error:  # So can pickling.
            self._warn(f"a result of {name} is not cached, as it cannot be stored: {error}")
            return
        call = self._calls.get(id(plan.nodes[number]._call)) or self._describe(self.store, number)
        with self._forgiving():
            self.store.put(Entry(key, name, data, coords, seconds, call, plan.arguments[number]))

    def note(self, name: bytes) -> str | None:
        """The text that a stored cell names as its call or record, if that is whole."""
        from xxhash import xxh3_64_digest

        text = None
        with self._forgiving():
            text = self.store.note(name) if self.store else None
        return text if text and xxh3_64_digest(text.encode()) == name else None

    def commit(self) -> None:
        if self.store:
            with self._forgiving():
                self.store.flush()
        for message in list(self._changed.values()):
            self._warn(message)

    def _describe(self, store: Store, number: int) -> bytes:
        from xxhash import xxh3_64_digest

        node = self._plan.nodes[number]
        text = self._plan.description(node._call, len(node._arguments))
        name = self._calls[id(node._call)] = xxh3_64_digest(text.encode())
        store.notes[name] = text
        return name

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
        """Without those that depend on a `File` which is no longer as it was keyed."""
        plan, known = self._plan, len(self._changed)
        for owner, snapshots in plan.snapshots.items():
            for snapshot in snapshots:
                if owner not in self._changed and not snapshot.is_current():
                    self._changed[owner] = (
                        f"{snapshot.path} changed during the run, so the cells that depend on it "
                        "were no longer cached"
                    )
        if len(self._changed) > known:
            for number, key in enumerate(plan.keys):
                after = any(plan.keys[source] in self._outdated for source in plan.inputs(number))
                if after or not self._changed.keys().isdisjoint(map(id, plan.given(number))):
                    self._outdated.add(key)
        return [x for x in entries if x.key not in self._outdated] if self._outdated else entries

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
