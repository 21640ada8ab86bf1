"""`Node`: one call of one function."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Task:
    """A function, and how its calls are to be run and keyed. `define` explains the options."""

    function: Callable[..., Any]
    _cache: bool = True
    _vectorize: bool = False
    _depends: tuple[Any, ...] = ()
    _ignore: frozenset[str] = frozenset()

    @property
    def _name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


class Call(NamedTuple):
    """How a node's arguments are passed: the last of them by `keywords`.

    `mapped` has the positions that a vectorised task takes as a batch.
    """

    task: Task
    keywords: tuple[str, ...]
    mapped: tuple[int, ...] = ()

    def __call__(self, *values: Any) -> Any:
        split = len(values) - len(self.keywords)
        return self.task.function(
            *values[:split], **dict(zip(self.keywords, values[split:], strict=True))
        )


class Stack:
    """An argument that is many nodes or values, to be passed as one tensor with leading `shape`."""

    __slots__ = ("items", "shape")

    def __init__(self, items: list[Any], shape: tuple[int, ...]) -> None:
        self.items, self.shape = items, shape


class Lazy:
    """A base for what stands for values that have not been computed."""

    __slots__ = ()


class Node(Lazy):
    """`function(*args, **kwargs)`, not yet run. An argument that is a node stands for its value.

    It is immutable, and knows nothing of dimensions. `function` may be plain or `define`d.
    """

    __slots__ = ("_arguments", "_call")
    _call: Call
    _arguments: tuple[Any, ...]

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        task = function if isinstance(function, Task) else Task(function)
        _set_call(self, Call(task, tuple(kwargs)))
        _set_arguments(self, (*args, *kwargs.values()))

    @property
    def key(self) -> str | None:
        """Its cache key in hexadecimal, as things stand now, or None if it has no sound one."""
        from .plan import Plan

        plan = Plan([self], warn=True)
        key = plan.keys[plan.roots[0]]
        return key.hex() if key else None

    @property
    def script(self) -> str:
        """A program that computes it, as `result`."""
        from .scripting import Script

        script = Script()
        return script.finish(script.calls([self])[0])

    def run(self) -> Any:
        """Its value, by the runtime in whose `with` block this is, or else by a default one."""
        from .engine import Engine

        with Engine._current() as engine:
            return engine._compute_one(self)

    def _upstream(self) -> Iterator["Node"]:
        """The nodes among its arguments."""
        for argument in self._arguments:
            if type(argument) is Node:
                yield argument
            elif type(argument) is Stack:
                yield from (item for item in argument.items if type(item) is Node)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Node is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return make_node, (self._call, self._arguments)

    def __repr__(self) -> str:
        return f"<Node {self._call.task._name}>"


_set_call, _set_arguments = (vars(Node)[name].__set__ for name in ("_call", "_arguments"))


def make_node(call: Call, arguments: tuple[Any, ...]) -> Node:
    """A node that shares its `call` with others."""
    node = object.__new__(Node)
    _set_call(node, call)
    _set_arguments(node, arguments)
    return node


def in_order(roots: Iterable[Any], upstream: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Everything that the roots need, once each and after all that it needs. It does not recurse."""
    seen: set[int] = set()
    ordered: list[Any] = []
    path = [(None, iter(roots))]
    while path:
        for item in path[-1][1]:
            if id(item) not in seen:
                seen.add(id(item))
                path.append((item, iter(upstream(item))))
                break
        else:
            ordered.append(path.pop()[0])
    return ordered[:-1]
