"""`Node`: one call of one function, which can key, script and run itself."""

from collections.abc import Callable
from typing import Any

from .calls import Call, Stack, Task, Vertex
from .engine import Engine
from .plan import Plan
from .scripting import Script

# Users' pickles and saved scripts look for each of these in this module.
__all__ = ["Call", "Node", "Stack", "Task", "make_node"]


class Node(Vertex):
    """`function(*args, **kwargs)`, not yet run. An argument that is a node stands for its value.

    It is immutable, and knows nothing of dimensions. `function` may be plain or `define`d.
    """

    __slots__ = ()

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        task = function if isinstance(function, Task) else Task(function)
        _set_call(self, Call(task, tuple(kwargs)))
        _set_arguments(self, (*args, *kwargs.values()))

    @property
    def key(self) -> str | None:
        """Its cache key in hexadecimal, as things stand now, or None if it has no sound one."""
        plan = Plan([self], warn=True)
        key = plan.keys[plan.roots[0]]
        return key.hex() if key else None

    @property
    def script(self) -> str:
        """A program that computes it, as `result`."""
        script = Script()
        return script.finish(script.calls([self])[0])

    def run(self) -> Any:
        """Its value, by the runtime in whose `with` block this is, or else by a default one."""
        with Engine._current() as engine:
            return engine._compute_one(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Node is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return make_node, (self._call, self._arguments)

    def __repr__(self) -> str:
        return f"<Node {self._call.task._name}>"


_set_call, _set_arguments = (vars(Vertex)[name].__set__ for name in ("_call", "_arguments"))


def make_node(call: Call, arguments: tuple[Any, ...]) -> Node:
    """A node that shares its `call` with others."""
    node = object.__new__(Node)
    _set_call(node, call)
    _set_arguments(node, arguments)
    return node
