"""Says why cells are misses, by comparing each with the most similar cell in the cache."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from .calls import Call, vertices_in
from .ledger import Ledger
from .plan import Plan
from .store import forgiving_damage

# How many of the latest cells with the same labels are compared, and how many changes are named.
_CANDIDATES, _NAMED = 20, 4
_DIGEST_BYTES = 16
_Stored = tuple[bytes, bytes]


class Reasons:
    """`coords` has the labels of the plan's cells, as they would be stored."""

    def __init__(self, plan: Plan, ledger: Ledger, coords: Sequence[str]) -> None:
        self._plan, self._ledger, self._coords = plan, ledger, coords
        self._note = functools.cache(self._read_note)
        self._call_changes = functools.cache(self._compare_calls)
        # By function and labels, and by function and arguments: a call and its arguments.
        self._alike: dict[tuple[str, str | bytes], list[_Stored]] = {}
        self._former: set[str] = set()
        with forgiving_damage():
            rows = ledger.store.origins(plan.functions) if ledger.store else ()
            for function, labels, call, arguments in rows:
                if call:
                    for shared in (labels, arguments):
                        self._alike.setdefault((function, shared), []).append((call, arguments))
                elif not arguments:
                    self._former.add(function)

    def of(self, number: int) -> str:
        plan, name = self._plan, self._plan.nodes[number]._call.task._name
        if plan.keys[number] is None:
            return f"it is never cached: {self._problem(number)}"
        if number in self._ledger.stale:
            return self._ledger.stale[number]
        candidates = [
            stored
            for shared in (plan.arguments[number], self._coords[number])
            for stored in reversed(self._alike.get((name, shared), [])[-_CANDIDATES:])
        ]
        changes = min(
            filter(None, (self._changes(number, x) for x in candidates)), key=len, default=[]
        )
        if changes:
            more = [f"{len(changes) - _NAMED} more changes"] * (len(changes) > _NAMED)
            return "; ".join([*changes[:_NAMED], *more])
        if plan.live[number]:
            return "it is new, or its result carries a gradient"
        if name in self._former:
            return "it is new, or differs from what an earlier release stored"
        return "it is new"

    def _problem(self, number: int) -> str:
        plan = self._plan
        for value in plan.given(number):
            if id(value) in plan.problems:
                return plan.problems[id(value)]
        source = next(x for x in plan.inputs(number) if plan.keys[x] is None)
        return f"nor is its input from {plan.nodes[source]._call.task._name}"

    def _changes(self, number: int, stored: _Stored) -> list[str]:
        node = self._plan.nodes[number]
        if (then := self._note(stored[0])) is None:
            return []
        names, changes = self._call_changes(node._call, len(node._arguments), stored[0])
        old = dict(zip(then["arguments"], _split(stored[1]), strict=False))
        new = _split(self._plan.arguments[number])
        for name, argument, digest in zip(names, node._arguments, new, strict=True):
            sources = dict.fromkeys(x._call.task._name for x in vertices_in([argument]))
            if name not in old:
                changes = [*changes, f"the argument {name} was added"]
            elif old[name] != digest:
                what = f"its input from {', '.join(sources)}" if sources else f"the argument {name}"
                changes = [*changes, f"{what} changed"]
        removed = (f"the argument {name} was removed" for name in old if name not in names)
        return list(dict.fromkeys([*changes, *removed]))

    def _compare_calls(self, call: Call, count: int, note: bytes) -> tuple[list[str], list[str]]:
        """The names of the call's arguments, and how it differs from a stored one."""
        now = json.loads(self._plan.description(call, count))
        old, new = self._note(note)["parts"], now["parts"]
        changes = [
            f"{part} changed"
            + f" from {old[part]} to {new[part]}" * part.startswith(("the version", "the setting"))
            for part in new
            if old.get(part, new[part]) != new[part]
        ]
        # What is reached only now follows from an edit, and is named only if that is not.
        added = [f"{part} is now used" for part in new if part not in old]
        return now["arguments"], changes or added

    def _read_note(self, name: bytes) -> Any:
        text = self._ledger.note(name)
        return json.loads(text) if text else None


def _split(digests: bytes) -> list[bytes]:
    return [digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES)]
