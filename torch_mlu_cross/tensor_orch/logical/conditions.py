"""Conditions on the labels of cells, as `where` takes them."""

import ast
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import SweepError
from . import axes as named
from .axes import Axes

_FUNCTIONS = {"abs": abs, "min": min, "max": max, "len": len}
_SYNTAX = (
    *(
        ast.BoolOp,
        ast.BinOp,
        ast.UnaryOp,
        ast.Compare,
        ast.IfExp,
        ast.Constant,
        ast.List,
        ast.Tuple,
    ),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)


class Expression(ast.NodeTransformer):
    """Text such as "lr * batch <= 0.5". It has arithmetic and comparisons, and can run nothing else."""

    def __init__(self, text: str) -> None:
        self.text, self.names = text, []  # type: ignore[var-annotated]
        try:
            body = self.visit(ast.parse(text.strip(), mode="eval").body)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            cause = getattr(error, "msg", error)
            raise SweepError(f"the condition {text!r} cannot be read: {cause}") from None
        tree: Any = ast.parse(
            f"lambda {', '.join(f'_{at}' for at in range(len(self.names)))}: 0", mode="eval"
        )
        tree.body.body = body
        code = compile(ast.fix_missing_locations(tree), "<condition>", "eval")
        self.function = eval(code, {"__builtins__": _FUNCTIONS})

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute):
            name = ast.unparse(node)
            self.names += [name] * (name not in self.names)
            return ast.Name(f"_{self.names.index(name)}", ast.Load())
        if (
            isinstance(node, ast.Call)
            and ast.unparse(node.func) in _FUNCTIONS
            and not node.keywords
        ):
            return ast.Call(node.func, list(map(self.visit, node.args)), [])
        if not isinstance(node, _SYNTAX):
            raise ValueError(f"{ast.unparse(node)} is neither arithmetic nor a comparison")
        return self.generic_visit(node)


def mask(axes: Axes, condition: Any) -> np.ndarray:
    """Booleans with an axis for each dimension, of size 1 where the condition does not name it."""
    if isinstance(condition, str):
        expression = Expression(condition)
        columns = [_as_shown(axes, name) for name in expression.names]
        return _evaluated(axes, expression.names, columns, expression.function)
    if callable(condition):
        names = _parameters(axes, condition)
        columns = [_as_given(axes, name) for name in names]
        return _evaluated(
            axes, names, columns, lambda *row: condition(**dict(zip(names, row, strict=True)))
        )
    given = np.array(condition.tolist() if hasattr(condition, "tolist") else condition)
    shape = tuple(map(len, axes.values()))
    fits = given.ndim == len(shape) and all(
        n in (1, size) for n, size in zip(given.shape, shape, strict=True)
    )
    if given.dtype != bool or not fits:
        raise SweepError(
            f"where takes a function of dimensions, an expression, or booleans of shape {shape}"
        )
    return given


def _parameters(axes: Axes, condition: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(condition).parameters.values()
    names = [
        p.name
        for p in parameters
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        and (p.default is p.empty or p.name in named.names_of(axes))
    ]
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        names += [name for name in named.names_of(axes) if name not in names]
    return names


def _as_shown(axes: Axes, name: str) -> tuple[str, Sequence[Any]]:
    axis, column = named.require(axes, name)
    if column.name in axis.objects:
        whole = named.whole_value(axis, column.name)
        if fields := [key for key in axis.columns if key.startswith(f"{name}.") and not whole]:
            raise SweepError(f"a condition must name a field of {name!r}, such as {fields[0]}")
        column = whole or column
    return axis.name, column.values


def _as_given(axes: Axes, name: str) -> tuple[str, Sequence[Any]]:
    axis, column = named.require(axes, name)
    values = axis.objects.get(column.name, column.values)
    if values is None:
        raise SweepError(f"the values of {name!r} were not saved; give the condition as text")
    return axis.name, values


def _evaluated(
    axes: Axes,
    names: list[str],
    columns: list[tuple[str, Sequence[Any]]],
    function: Callable[..., Any],
) -> np.ndarray:
    used = {dim for dim, _ in columns}
    shape = [len(axis) if name in used else 1 for name, axis in axes.items()]
    places = [(list(axes).index(dim), values) for dim, values in columns]
    answers = []
    for position in itertools.product(*map(range, shape)):
        row = [values[position[at]] for at, values in places]
        try:
            answer = function(*row)
            if answer is None:
                raise ValueError("it gave None")
            answers.append(bool(answer))
        except Exception as error:
            at = named.spelt(dict(zip(names, row, strict=True)))
            raise SweepError(f"the condition failed at {at}: {error}") from error
    return np.array(answers).reshape(shape)
