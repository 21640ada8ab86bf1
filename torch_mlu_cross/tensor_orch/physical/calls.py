"""The graph of calls, as data: all that keying, running and scripting need to know of a node."""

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
    _retries: int = 0
    _timeout: float | None = None
    _gpus: float = 0
    _threads: int | None = None
    _skip_failed: bool = False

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


# Steps of an operation's name and the positions of its operands, in a list that starts with some
# items and gains the result of each step. `assembly` follows them.
Recipe = tuple[tuple[Any, ...], ...]


class Stack:
    """An argument that is made of nodes, values and other stacks.

    It is passed as what its `recipe` makes of them, or else as one tensor with leading `shape`.
    """

    __slots__ = ("items", "recipe", "shape")

    def __init__(self, items: list[Any], shape: tuple[int, ...] = (), recipe: Recipe = ()) -> None:
        self.items, self.shape, self.recipe = items, shape, recipe

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # Users' older pickles have no recipe.
        Stack.__init__(self, **state[1])

    @property
    def form(self) -> str:
        """For its key: all of it but the items."""
        return f"recipe {self.recipe}" if self.recipe else f"stack {self.shape}"


class Lazy:
    """A base for what stands for values that have not been computed."""

    __slots__ = ()


class Vertex(Lazy):
    """A `_call` and its `_arguments`. An argument that is a vertex stands for its value."""

    __slots__ = ("_arguments", "_call")
    _call: Call
    _arguments: tuple[Any, ...]

    def _upstream(self) -> Iterator["Vertex"]:
        """The vertices among its arguments."""
        return vertices_in(self._arguments)


def vertices_in(arguments: Iterable[Any]) -> Iterator[Vertex]:
    """Those among the arguments, and inside their stacks."""
    for argument in arguments:
        if isinstance(argument, Vertex):
            yield argument
        elif type(argument) is Stack:
            yield from vertices_in(argument.items)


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
