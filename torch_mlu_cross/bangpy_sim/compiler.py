"""Turns a kernel class into Python that behaves as a core would, under the kernel's file name."""

import ast
import copy
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import guards, scalars, subset, tcp
from .core import running
from .errors import SimulationError


def translate(kernel: type) -> tuple[type, list[str]]:
    """The class to execute in `kernel`'s place, and the types of `main`'s parameters."""
    main = vars(kernel).get("main")
    if main is None:
        raise SimulationError(f"{kernel.__name__} has no method main")
    filename = inspect.getfile(main)
    definition = next(
        node
        for node in ast.walk(ast.parse(Path(filename).read_bytes(), filename))
        if isinstance(node, ast.ClassDef)
        and node.lineno < main.__code__.co_firstlineno <= (node.end_lineno or 0)
    )
    subset.check(definition, filename)
    module = ast.fix_missing_locations(ast.Module([_Lowering().visit(definition)], []))
    names = {
        **main.__globals__,
        "tcp": tcp,
        "range": _range,
        "_scalars": scalars,
        "_guards": guards,
    }
    exec(compile(module, filename, "exec", dont_inherit=True), names)
    translated = names[definition.name]
    parameters = list(inspect.signature(translated.main).parameters.values())[1:]
    return translated, [parameter.annotation for parameter in parameters]


def _range(begin: int = 0, end: int | None = None, *, pipeline: bool = False) -> Iterator[int]:
    begin, end = (0, begin) if end is None else (begin, end)
    return running.get().range(begin, end, pipeline)


class _Lowering(ast.NodeTransformer):
    """Sends arithmetic through `scalars`, adds `guards`, and lets the core skip a block.

    Lines are kept.
    """

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.stmt:
        self.generic_visit(node)
        for parameter in node.args.args:
            if parameter.annotation and ast.unparse(parameter.annotation).startswith("ty.Buffer"):
                value = ast.Name(parameter.arg, ast.Load())
                arguments = (ast.Constant(parameter.arg), parameter.annotation, value)
                guard = ast.Expr(_call(parameter, "_guards.buffer_parameter", *arguments))
                node.body.insert(0, ast.copy_location(guard, parameter))
        return node

    def visit_Slice(self, node: ast.Slice) -> ast.expr:
        self.generic_visit(node)
        if node.step is None:
            return node
        bounds = (bound or ast.Constant(None) for bound in (node.lower, node.upper))
        return _call(node, "_guards.strided_slice", *bounds, node.step)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        name = ast.Constant(type(node.op).__name__)
        return _call(node, "_scalars.binary", name, self.visit(node.left), self.visit(node.right))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        return _call(node, "_scalars.negative", self.visit(node.operand))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        current: Any = copy.copy(node.target)
        current.ctx = ast.Load()
        value = self.visit(ast.copy_location(ast.BinOp(current, node.op, node.value), node))
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_With(self, node: ast.With) -> ast.stmt:
        # A context manager cannot skip its body, but a loop over zero or one items can.
        body = [self.visit(statement) for statement in node.body]
        loop = ast.For(ast.Name("_block", ast.Store()), node.items[0].context_expr, body, [])
        return ast.copy_location(loop, node)


def _call(original: ast.AST, function: str, *arguments: ast.expr) -> ast.expr:
    module, name = function.split(".")
    callee = ast.Attribute(ast.Name(module, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(callee, list(arguments), []), original)
