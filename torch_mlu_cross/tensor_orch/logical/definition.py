"""`define`: makes a function's calls lazy."""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

from ..errors import SweepError
from ..physical.calls import Task
from . import config, dispatching, nesting
from .tensor_node import TensorNode


class Function(Task):
    """What `define` makes. Calling it gives a `TensorNode`.

    Attributes:
        function: the plain function, which is what to call inside a cell.
    """

    _reduce: tuple[str, ...]

    def __init__(self, task: Task, reduce: tuple[str, ...]) -> None:
        functools.update_wrapper(self, task.function, updated=())
        vars(self).update(vars(task), _reduce=reduce)
        if callable(self.function):
            config.register(self._name, self.function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> TensorNode:
        try:
            bound, condition = config.bound_for(self._name, self.function, args, kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}(): {error}") from None
        for name, parameter in bound.signature.parameters.items():
            if name not in bound.arguments and nesting.holds_sweep(parameter.default):
                bound.arguments[name] = parameter.default
        # By name where that is possible, so that the spelling of a call does not change its key.
        kinds = {bound.signature.parameters[name].kind for name in bound.arguments}
        by_position = kinds & {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL}
        if dispatching.is_dispatching(self.function):
            by_position = kinds
        keys: Iterable[str | int] = range(len(bound.args)) if by_position else bound.arguments
        inputs = dict([*zip(keys, bound.args, strict=False), *bound.kwargs.items()])
        node = TensorNode(self, inputs, self._reduce)
        return node if condition is None else node.where(condition)

    def __get__(self, instance: Any, owner: type | None = None) -> "Function":
        """A method is bound to its instance, which is then part of its key."""
        if instance is None or not dispatching.is_method(self.function):
            return self
        options = {field.name: getattr(self, field.name) for field in dataclasses.fields(Task)}
        bound = self.function.__get__(instance, owner)
        return Function(Task(**options | {"function": bound}), self._reduce)

    @property
    def register(self) -> Callable[..., Any]:
        """That of a `functools.singledispatch` function, to add a case to it."""
        return self.function.register  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"<defined function {self._name}>"


@overload
def define(function: Callable[..., Any], /) -> Function: ...
@overload
def define(
    *,
    reduce: str | Iterable[str] = (),
    skip_failed: bool = False,
    vectorize: bool = False,
    cache: bool = True,
    depends: Any = (),
    ignore: str | Iterable[str] = (),
    retries: int = 0,
    timeout: float | None = None,
    gpus: float = 0,
    threads: int | None = None,
) -> Callable[[Callable[..., Any]], Function]: ...
def define(
    function: Callable[..., Any] | None = None,
    /,
    *,
    reduce: str | Iterable[str] = (),
    skip_failed: bool = False,
    vectorize: bool = False,
    cache: bool = True,
    depends: Any = (),
    ignore: str | Iterable[str] = (),
    retries: int = 0,
    timeout: float | None = None,
    gpus: float = 0,
    threads: int | None = None,
) -> Any:
    """Decorate a function of one cell, so that calling it builds a lazy `TensorNode`.

    Args:
        reduce: dimensions that it consumes. An argument that has any of them arrives as a tensor
            with these as its leading axes, or as nested lists if its cells do not stack.
        skip_failed: under `keep_going`, reduce the cells that did not fail. A result that lacks
            some is not cached, and neither is any that follows from it.
        vectorize: run all its missing cells in one `torch.vmap` call. Swept numbers arrive as tensors.
        cache: False for a function that must always run, and so must everything after it.
        depends: a further value for its key, such as a `File` that it opens, or a list of them.
        ignore: names of globals or closure variables to leave out of its key, such as a counter.
        retries: how many more times to try a cell that raises, crashes or times out.
        timeout: the seconds after which a try is ended. Its cells then run in worker processes, on
            any executor.
        gpus: how many devices each cell has to itself, or a fraction of one that cells may share.
        threads: how many threads each cell has, for torch and BLAS.

    The last four are no part of a key.
    """
    needs = _checked_needs(retries, timeout, gpus, threads)
    reduced, ignored = ((x,) if isinstance(x, str) else tuple(x) for x in (reduce, ignore))
    declared = tuple(depends) if isinstance(depends, list | tuple | Iterator) else (depends,)
    if skip_failed:
        if not reduced:
            raise SweepError("skip_failed is for a reduction; give reduce= too")
        # Nodes of one key are computed once, and one that may lack cells must not stand for another.
        declared, needs["_skip_failed"] = (*declared, "skip_failed"), True

    def decorate(function: Callable[..., Any]) -> Function:
        if not (callable(function) or isinstance(function, functools.singledispatchmethod)):
            raise SweepError(
                f"define takes a function, and its options by keyword; got {function!r}"
            )
        task = Task(function, cache, vectorize, declared, frozenset(ignored), **needs)
        return Function(task, reduced)

    return decorate if function is None else decorate(function)


def _checked_needs(retries: Any, timeout: Any, gpus: Any, threads: Any) -> dict[str, Any]:
    """The fields of a `Task` for these options of `define`."""

    def is_number(value: Any) -> bool:
        return isinstance(value, numbers.Real) and not isinstance(value, bool)

    def is_count(value: Any, least: int) -> bool:
        return is_number(value) and least <= value < math.inf and value == int(value)

    if not is_count(retries, 0):
        raise SweepError(f"retries must be a whole number, 0 or more, not {retries!r}")
    if timeout is not None and not (is_number(timeout) and timeout > 0):
        raise SweepError(f"timeout must be a positive number of seconds, or None, not {timeout!r}")
    if not (is_count(gpus, 0) or (is_number(gpus) and 0.001 <= gpus < 1)):
        raise SweepError(
            f"gpus must be a whole number, or a fraction from 0.001 to 1, not {gpus!r}"
        )
    if threads is not None and not is_count(threads, 1):
        raise SweepError(f"threads must be a whole number, 1 or more, or None, not {threads!r}")
    return {
        "_retries": int(retries),
        "_timeout": None if timeout in (None, math.inf) else float(timeout),
        "_gpus": float(gpus) if 0 < gpus < 1 else int(gpus),
        "_threads": threads and int(threads),
    }
