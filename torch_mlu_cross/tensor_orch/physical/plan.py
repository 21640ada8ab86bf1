"""The nodes that a run needs, numbered and keyed."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._warn import warn_caller
from .calls import Call, Stack, Task, Vertex, in_order
from .context import Context
from .files import Snapshot
from .fingerprint import Fingerprint, ItemisedWalk, Walk
from .former_keys import FormerWalk
from .watching import SCALARS


class Plan:
    """Lists by a node's number. Nodes with one key have one number, and come after their inputs.

    Keys are made anew for each run, because globals, tensors and files may have changed. A key is
    the hash of its call's digest and its arguments' digests. With `former`, they are those of
    format 1.

    Attributes:
        keys: None for a node that is not to be cached.
        arguments: the digests of its arguments, joined.
        live: whether its function, or an argument that is no node, has a tensor that requires a
            gradient.
        functions: the names of all that are called.
        reached: by a task's id, the tensors that its function reaches, each with a name.
        problems: by the id of a task or an argument, why it has no digest.
        snapshots: by the id of a task or an argument, those of the `File`s that it reaches.
        changeable: each argument that is no plain number or text, with a task that takes it.
    """

    def __init__(self, roots: Sequence[Vertex], warn: bool, former: bool = False) -> None:
        from xxhash import xxh3_128_digest

        self.context, self._warn, self._former = Context.capture(), warn, former
        self._hash: Callable[[bytes], bytes] = xxh3_128_digest
        self.nodes: list[Vertex] = []
        self.keys: list[bytes | None] = []
        self.arguments: list[bytes] = []
        self.live: list[bool] = []
        self.functions: set[str] = set()
        self.user_modules: set[str] = set()
        self.reached: dict[int, list[tuple[str, Tensor]]] = {}
        self.problems: dict[int, str] = {}
        self.snapshots: dict[int, list[Snapshot]] = {}
        self.changeable: list[tuple[Any, Task]] = []
        self.number: dict[int, int] = {}
        self._known: dict[Any, bytes | None] = {}
        self._live: set[int] = set()
        self._parts: dict[int, dict[str, str]] = {}
        self._inputs: list[tuple[int, ...]] = []
        self._warned: set[str] = set()
        by_key: dict[bytes, int] = {}
        for node in in_order(roots, Vertex._upstream):
            self._add(node, by_key)
        self.roots = [self.number[id(node)] for node in roots]

    def inputs(self, number: int) -> tuple[int, ...]:
        return self._inputs[number]

    def given(self, number: int) -> Iterator[Any]:
        """Its task, and all that is in its arguments but nodes."""
        waiting = [self.nodes[number]._call.task, *self.nodes[number]._arguments]
        while waiting:
            if type(value := waiting.pop()) is Stack:
                waiting += value.items
            elif not isinstance(value, Vertex):
                yield value

    def is_as_keyed(self, argument: Any, task: Task) -> bool:
        """Whether an argument that has a digest still has the same."""
        keyed = self._known[_name(argument, task)]
        try:
            return keyed is None or keyed == self._argument_walk(task).over(argument).digest
        except (RuntimeError, OSError):  # It is changing even now.
            return False

    def description(self, call: Call, arguments: int) -> str:
        """As JSON, the names of a call's arguments and the named parts of its digest."""
        positional = [str(at + 1) for at in range(arguments - len(call.keywords))]
        settings = {f"the setting {k}": str(v) for k, v in self.context._asdict().items()}
        parts = {
            **self._parts[id(call.task)],
            **settings,
            "the setting vectorize": str(bool(call.mapped)),
            "the version of torch": str(torch.__version__),
            "the version of Python": str(sys.implementation.cache_tag),
        }
        return json.dumps({"arguments": [*positional, *call.keywords], "parts": parts})

    def _add(self, node: Vertex, by_key: dict[bytes, int]) -> None:
        call, known = node._call, self._known
        head = known[id(call)] if id(call) in known else self._call(call)
        inputs: list[int] = []
        digests: Any = [self._argument(x, call.task, inputs) for x in node._arguments]
        number, key, arguments = len(self.nodes), None, b""
        if head is not None and None not in digests:
            key = self._hash(head + (arguments := b"".join(digests)))
            number = by_key.setdefault(key, number)
        self.number[id(node)] = number
        if number == len(self.nodes):
            self.nodes.append(node)
            self.keys.append(key)
            self.arguments.append(arguments)
            self._inputs.append(tuple(inputs))
            live = self._live and not self._live.isdisjoint(map(id, self.given(number)))
            self.live.append(bool(live) and self.context.grad)

    def _call(self, call: Call) -> bytes | None:
        task = call.task
        if id(task) not in self._parts:
            walk = (FormerWalk if self._former else ItemisedWalk)(task._ignore)
            found = walk.over((task.function, task._depends))
            self.reached[id(task)] = walk.tensors
            self._parts[id(task)] = walk.parts() if isinstance(walk, ItemisedWalk) else {}
            if not task._cache:
                found = found._replace(digest=None, problem="it is defined with cache=False")
            elif found.problem:
                self._explain(
                    f"{task._name} is not cached: {found.problem}; see define(ignore=...)"
                )
            self._keep(task, walk, found)
            self._known[id(task)] = found.digest
            self.functions.add(task._name)
        version = b"1" if self._former else b"2"
        passing = self._hash(version + self.context.key() + repr(call[1:]).encode())
        digest = self._known[id(task)]
        return self._known.setdefault(id(call), digest and self._hash(digest + passing))

    def _argument(self, value: Any, task: Task, inputs: list[int]) -> bytes | None:
        """Its digest. `inputs` gains the numbers of the nodes in it."""
        name = _name(value, task) if task._ignore else id(value)
        if name in self._known:
            return self._known[name]
        if isinstance(value, Vertex):
            inputs.append(number := self.number[id(value)])
            return self.keys[number]
        if type(value) is Stack:
            digests: Any = [self._argument(x, task, inputs) for x in value.items]
            form = self._hash(value.form.encode())
            return None if None in digests else self._hash(form + b"".join(digests))
        walk = self._argument_walk(task)
        if (found := walk.over(value)).problem:
            self._explain(f"{task._name} is not cached, for an argument's sake: {found.problem}")
        self._keep(value, walk, found)
        if type(value) not in SCALARS and not isinstance(value, Task):
            self.changeable.append((value, task))
        return self._known.setdefault(name, found.digest)

    def _argument_walk(self, task: Task) -> Walk:
        walk = FormerWalk() if self._former else Walk()
        walk.ignored_attributes = task._ignore
        return walk

    def _keep(self, value: Any, walk: Walk, found: Fingerprint) -> None:
        self.user_modules |= walk.user_modules
        if found.live:
            self._live.add(id(value))
        if found.problem:
            self.problems[id(value)] = found.problem
        if walk.snapshots:
            self.snapshots[id(value)] = walk.snapshots

    def _explain(self, problem: str) -> None:
        if self._warn and problem not in self._warned:
            self._warned.add(problem)
            warn_caller(problem)


def _name(argument: Any, task: Task) -> Any:
    """For remembering its digest, which depends on the attributes that the task ignores."""
    return (id(argument), task._ignore) if task._ignore else id(argument)
