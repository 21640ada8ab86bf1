"""The nodes that a run needs, numbered and keyed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._warn import warn_caller
from .calls import Call, Stack, Task, Vertex, in_order
from .context import Context
from .fingerprint import Fingerprint, fingerprint

# Changing how keys are made orphans every stored cell, so this goes with the cache's format.
_KEY_VERSION = b"1"


class Plan:
    """Lists by a node's number. Nodes with one key have one number, and come after their inputs.

    Keys are made anew for each run, because globals, tensors and files may have changed.

    Attributes:
        keys: None for a node that is not to be cached.
        live: whether its function, or an argument that is no node, has a tensor that requires a
            gradient.
        reached: by a task's id, the tensors that its function reaches, each with a name.
    """

    def __init__(self, roots: Sequence[Vertex], warn: bool) -> None:
        from xxhash import xxh3_128_digest

        self.context, self._hash, self._warn = Context.capture(), xxh3_128_digest, warn
        self.nodes: list[Vertex] = []
        self.keys: list[bytes | None] = []
        self.live: list[bool] = []
        self.user_modules: set[str] = set()
        self.reached: dict[int, list[tuple[str, Tensor]]] = {}
        self.number: dict[int, int] = {}
        self._known: dict[int, Fingerprint] = {}
        self._problems: set[str] = set()
        by_key: dict[bytes, int] = {}
        for node in in_order(roots, Vertex._upstream):
            name = node._call.task._name
            parts = [self._call(node._call), *(self._argument(x, name) for x in node._arguments)]
            digest, live, _ = self._joined(parts)
            number = (
                len(self.nodes) if digest is None else by_key.setdefault(digest, len(self.nodes))
            )
            self.number[id(node)] = number
            if number == len(self.nodes):
                self.nodes.append(node)
                self.keys.append(digest)
                self.live.append(live and self.context.grad)
        self.roots = [self.number[id(node)] for node in roots]
        self._known.clear()

    def inputs(self, number: int) -> list[int]:
        return [self.number[id(node)] for node in self.nodes[number]._upstream()]

    def _joined(self, parts: list[Fingerprint]) -> Fingerprint:
        digests: Any
        digests, lives, _ = zip(*parts, strict=True)
        return Fingerprint(
            None if None in digests else self._hash(b"".join(digests)), True in lives
        )

    def _call(self, call: Call) -> Fingerprint:
        if id(call) not in self._known:
            passing = self._hash(_KEY_VERSION + self.context.key() + repr(call[1:]).encode())
            self._known[id(call)] = self._joined([self._task(call.task), Fingerprint(passing)])
        return self._known[id(call)]

    def _task(self, task: Task) -> Fingerprint:
        if id(task) not in self._known:
            reached = self.reached[id(task)] = []
            found = fingerprint(
                (task.function, task._depends), self.user_modules, task._ignore, reached
            )
            if task._cache and found.problem:
                self._explain(
                    f"{task._name} is not cached: {found.problem}; see define(ignore=...)"
                )
            self._known[id(task)] = found if task._cache else found._replace(digest=None)
        return self._known[id(task)]

    def _argument(self, value: Any, function: str) -> Fingerprint:
        if isinstance(value, Vertex):
            return Fingerprint(self.keys[self.number[id(value)]])
        found = self._known.get(id(value))
        if found is None:
            if type(value) is Stack:
                shape = Fingerprint(self._hash(value.form.encode()))
                found = self._joined([shape, *(self._argument(x, function) for x in value.items)])
            else:
                found = fingerprint(value, self.user_modules)
            if found.problem:
                self._explain(f"{function} is not cached, for an argument's sake: {found.problem}")
            self._known[id(value)] = found
        return found

    def _explain(self, problem: str) -> None:
        if self._warn and problem not in self._problems:
            self._problems.add(problem)
            warn_caller(problem)
