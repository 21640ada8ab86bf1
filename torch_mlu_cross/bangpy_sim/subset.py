"""Checks that a kernel class keeps to the Python that public BANGPy kernels are seen to use."""

import ast
from collections.abc import Iterable
from typing import NoReturn

from . import scalars, tcp
from .errors import SimulationError

_PLAIN_EXPRESSIONS = (
    *(ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.keyword),
    *(ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Name, ast.Constant),
    *(ast.And, ast.Or, ast.USub, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
    *(ast.Load, ast.Store),
    *(getattr(ast, name) for name in scalars.OPERATORS),
)
_GLOBALS = frozenset({"DType", "tcp", "ty", "range"})
_BUFFER_METHODS = ("reshape", "flatten")


def check(kernel: ast.ClassDef, filename: str) -> None:
    """Raise `SimulationError`, with file and line, at the first construct outside the subset."""
    _Checker(filename).check_class(kernel)


class _Checker:
    def __init__(self, filename: str) -> None:
        self.filename = filename
        self.helpers: set[str] = set()

    def check_class(self, kernel: ast.ClassDef) -> None:
        if kernel.bases or kernel.decorator_list:
            self._refuse(kernel, "a base class or a decorator")
        for member in _without_docstring(kernel):
            if not isinstance(member, ast.FunctionDef):
                self._refuse(member, "a class member that is no method")
            self._check_method(member)
            self.helpers.add(member.name)

    def _check_method(self, method: ast.FunctionDef) -> None:
        signature = method.args
        extras = (signature.defaults, signature.kwonlyargs, signature.vararg, signature.kwarg)
        if method.decorator_list or any(extras):
            self._refuse(method, "a decorator, a default or a starred parameter")
        for parameter in signature.args[1:]:
            if parameter.annotation is None:
                self._refuse(parameter, f"the parameter {parameter.arg!r}, having no annotation,")
        if method.returns and ast.unparse(method.returns) != "None":
            self._refuse(method, f"the annotation `-> {ast.unparse(method.returns)}`")
        body = _without_docstring(method)
        last = body[-1] if body else None
        if isinstance(last, ast.Return) and last.value and method.name != "main":
            if isinstance(last.value, ast.Tuple):
                self._refuse(last, "returning several values")
            body = [*body[:-1], ast.Expr(last.value)]
        self._check_scope(body, _GLOBALS | {parameter.arg for parameter in signature.args})

    def _check_scope(self, body: list[ast.stmt], outer: Iterable[str]) -> None:
        """A name that is first set in a branch, loop or block ends with it, as in C."""
        names = set(outer)
        for statement in body:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._check_expression(value, names)
                    names.add(name)
                case (
                    ast.Assign(targets=[ast.Attribute() as target], value=value)
                    | ast.AugAssign(target=ast.Name() | ast.Attribute() as target, value=value)
                ):
                    operator = getattr(statement, "op", ast.Add())
                    both = ast.copy_location(ast.BinOp(target, operator, value), statement)
                    self._check_expression(both, names)
                case ast.Expr(value=value):
                    self._check_expression(value, names)
                case ast.If(test=test):
                    self._check_expression(test, names)
                    self._check_scope(statement.body, names)
                    self._check_scope(statement.orelse, names)
                case ast.For(target=ast.Name(id=name), iter=loop, orelse=[]) if _calls(
                    loop, "range", "tcp.thread_binding"
                ):
                    self._check_expression(loop, names)
                    self._check_scope(statement.body, names | {name})
                case ast.With(items=[ast.withitem(context_expr=block, optional_vars=None)]) if (
                    _calls(block, "tcp.block")
                ):
                    self._check_expression(block, names)
                    self._check_scope(statement.body, names)
                    if "data_copy" in ast.unparse(block):
                        self._check_copies(statement)
                case _:
                    self._refuse(statement, f"`{ast.unparse(statement).splitlines()[0]}`")

    def _check_copies(self, block: ast.With) -> None:
        for node in ast.walk(block):
            match node:
                case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                    self._refuse(node, f"calling the helper {name!r} in a data_copy block")
                case ast.For() if any(_calls(inner, "tcp.memcpy") for inner in ast.walk(node)):
                    self._refuse(node, "a memcpy in a loop in a data_copy block")

    def _check_expression(self, expression: ast.expr, names: set[str]) -> None:
        for node in ast.walk(expression):
            if not isinstance(node, _PLAIN_EXPRESSIONS):
                self._refuse(expression, f"{type(node).__name__} in `{ast.unparse(expression)}`")
            match node:
                case ast.Name(id=name) if name not in names:
                    self._refuse(node, f"{name!r}, a built-in or a name from another scope,")
                case ast.Compare(ops=[_, _, *_]):
                    self._refuse(node, "a chained comparison")
                case ast.Attribute(value=ast.Name(id="tcp"), attr=name) if name not in tcp.__all__:
                    self._refuse(node, f"tcp.{name}")
                case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                    if name not in self.helpers:
                        self._refuse(node, f"the helper {name!r}, not defined above its caller,")
                case ast.Call(func=ast.Attribute(value=owner, attr=name)):
                    if ast.unparse(owner) != "tcp" and name not in _BUFFER_METHODS:
                        self._refuse(node, f"the method {name!r}")

    def _refuse(self, node: ast.stmt | ast.expr | ast.arg, what: str) -> NoReturn:
        raise SimulationError(f"{self.filename}:{node.lineno}: {what} is outside the subset")


def _calls(node: ast.AST, *functions: str) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) in functions


def _without_docstring(node: ast.ClassDef | ast.FunctionDef) -> list[ast.stmt]:
    return node.body[1:] if ast.get_docstring(node) is not None else node.body
