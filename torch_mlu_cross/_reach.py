"""What a piece of code can take from outside itself, as read from its instructions."""

import dis
import functools
import itertools
from types import CodeType
from typing import Any, NamedTuple

_READS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")


class Reach(NamedTuple):
    """What code takes from outside: globals, every name in it, and (module, level, members) imports.

    `whole` has the names whose values it passes on, and does not just take an attribute of.
    `attributes` has those that it reads from any object.
    """

    globals: tuple[str, ...]
    names: tuple[str, ...]
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]
    whole: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def reach(code: CodeType) -> Reach:
    """Of the code and of the functions, classes and comprehensions inside it."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    imports = [
        (step.argval, steps[at - 2].argval, steps[at - 1].argval or ())
        for at, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    names = list(code.co_names)
    whole: set[str] = set()
    attributes = {step.argval for step in steps if step.opname in _READS_ATTRIBUTE}
    for inner in (reach(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        found += inner.globals
        names += inner.names
        imports += inner.imports
        whole |= inner.whole
        attributes |= inner.attributes
    for step, after in itertools.pairwise(steps):
        if "LOAD_" in step.opname and step.opname not in ("LOAD_CONST", "LOAD_CLOSURE"):
            loaded = _operands(step)
            dotted = after.opname in ("LOAD_ATTR", "LOAD_METHOD") and after.argval != "__dict__"
            whole.update(loaded[:-1] if dotted else loaded)
    for step, after in itertools.pairwise(steps):
        binds = step.opname in ("IMPORT_NAME", "IMPORT_FROM") and "STORE_" in after.opname
        if binds and _operands(after)[0] in whole:
            whole.add(step.argval)
    if any(step.opname == "MATCH_CLASS" for step in steps):
        # A class pattern reads attributes that no instruction names.
        attributes.add("__dict__")
    found, names = sorted(set(found)), sorted(set(names))
    return Reach(
        tuple(found), tuple(names), tuple(imports), frozenset(whole), frozenset(attributes)
    )


def _operands(step: dis.Instruction) -> tuple[Any, ...]:
    # From Python 3.13, one instruction may name two variables.
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
