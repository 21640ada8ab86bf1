"""Writes programs that redo a computation. They import `restore` and `stack` from here."""

import base64
import keyword
import math
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch

from . import codec, stacking
from .assembly import assemble
from .calls import Recipe, Stack, Vertex, in_order, vertices_in
from .cells import is_batchable
from .fingerprint import File

stack = stacking.stack_or_list
_MOST_ELEMENTS = 64
_HEADER = [
    "import torch",
    "from torch_mlu_cross import tensor_orch as orch",
    f"from {__name__} import restore, stack",
]


def restore(text: str) -> Any:
    """A value that a script can neither spell out nor import. It is a pickle."""
    return pickle.loads(base64.b64decode(text))


class Script:
    """Every value goes in as a literal, an import or a pickle, so no text of the user's is code."""

    def __init__(self) -> None:
        self.lines = [*_HEADER, ""]
        self._taken = {"torch", "orch", "restore", "stack", "result", "float", "complex", "range"}
        self._counts: dict[str, int] = {}
        self._names: dict[int, tuple[str, Any]] = {}

    def assign(self, hint: str, expression: str) -> str:
        name = self._fresh(hint)
        self.lines.append(f"{name} = {expression}")
        return name

    def finish(self, expression: str) -> str:
        return "\n".join([*self.lines, f"result = {expression}", ""])

    def calls(self, roots: Sequence[Any]) -> list[str]:
        """Add a line for each node that the roots need, and return an expression for each root."""
        names: dict[int, str] = {}

        def spelt(argument: Any) -> str:
            if _has_recipe(argument):
                return self.assembled(argument.recipe, list(map(spelt, argument.items)))
            if type(argument) is Stack:
                return f"stack([{', '.join(map(spelt, argument.items))}], {argument.shape})"
            return names[id(argument)] if isinstance(argument, Vertex) else self.value(argument)

        for node in in_order(vertices_in(roots), Vertex._upstream):
            task, arguments = node._call.task, [spelt(argument) for argument in node._arguments]
            for at in node._call.mapped:
                given = node._arguments[at]
                if isinstance(given, Vertex) or is_batchable(given) or _has_recipe(given):
                    arguments[at] = f"stack([{arguments[at]}], (1,))[0]"
            function = (
                self.value(task) + ".function" if callable(task) else self.value(task.function)
            )
            names[id(node)] = self.assign(
                task._name, call(function, arguments, node._call.keywords)
            )
        return list(map(spelt, roots))

    def assembled(self, recipe: Recipe, items: list[str], lazily: bool = False) -> str:
        """An expression for what a recipe makes of these expressions, or for a stack that will."""
        made = list(items)
        for operation, *operands in recipe:
            parts = [made[at] for at in operands]
            if operation == "field" and lazily:
                made.append(f"{parts[0]}[{parts[1]}]")
            elif operation in ("list", "tuple", "dict"):
                made.append(_display(operation, parts))
            else:
                step, listed = ((operation, *range(len(parts))),), _display("list", parts)
                made.append(
                    f"{self.value(Stack)}({listed}, recipe={step})"
                    if lazily
                    else f"{self.value(assemble)}({step}, {listed})"
                )
        return made[-1]

    def value(self, value: Any) -> str:
        """An expression for a value. One that is not short is given a name, once."""
        if id(value) in self._names:
            return self._names[id(value)][0]
        literal = _literal(value)
        if literal is not None and len(literal) <= 80:
            return literal
        name = (
            self.assign("value", literal) if literal else self._import(value) or self._embed(value)
        )
        self._names[id(value)] = name, value
        return name

    def _import(self, value: Any) -> str | None:
        module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if not isinstance(module, str) or not isinstance(name, str) or module == "__main__":
            return None
        source = sys.modules.get(module)
        if getattr(source, name, None) is not value or getattr(source, "__spec__", None) is None:
            return None
        if not all(map(_is_name, [name, *module.split(".")])):
            return None
        alias = self._fresh(name)
        self.lines.append(
            f"from {module} import {name}" + (f" as {alias}" if alias != name else "")
        )
        return alias

    def _embed(self, value: Any) -> str:
        from . import shipping

        text = base64.b64encode(shipping.dumps(value)).decode()
        return self.assign(str(getattr(value, "__name__", "value")), f'restore("{text}")')

    def _fresh(self, hint: str) -> str:
        name = stem = hint if _is_name(hint) else "value"
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def call(function: str, arguments: Sequence[str], keywords: Sequence[str]) -> str:
    """The text of a call whose last arguments go by `keywords`."""
    split = len(arguments) - len(keywords)
    named = [
        f"{name}={text}" if _is_name(name) else f"**{{{name!a}: {text}}}"
        for name, text in zip(keywords, arguments[split:], strict=True)
    ]
    return f"{function}({', '.join([*arguments[:split], *named])})"


def _has_recipe(argument: Any) -> bool:
    return type(argument) is Stack and bool(argument.recipe)


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _literal(value: Any, depth: int = 0) -> str | None:
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes, range, torch.dtype):
        return ascii(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f'float("{value}")'
    if kind is complex:
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if kind is File:
        return f"orch.File({str(value)!a})"
    if codec.is_plain_tensor(value) and value.is_cpu and 0 < value.numel() <= _MOST_ELEMENTS:
        grad = ", requires_grad=True" if value.requires_grad else ""
        return f"torch.tensor({_literal(value.tolist())}, dtype={value.dtype}{grad})"
    if kind not in (list, tuple, dict) or depth > 20:
        return None
    items: Any = [x for pair in value.items() for x in pair] if kind is dict else value
    items = [_literal(item, depth + 1) for item in items]
    return None if None in items else _display(kind.__name__, items)


def _display(kind: str, items: list[str]) -> str:
    """A list, a tuple, or a dict whose keys and values come in turn."""
    if kind == "dict":
        return "{" + ", ".join(map("{}: {}".format, items[::2], items[1::2])) + "}"
    if kind == "list":
        return f"[{', '.join(items)}]"
    return f"({', '.join(items)}{',' * (len(items) == 1)})"
