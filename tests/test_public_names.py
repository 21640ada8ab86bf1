"""What is public keeps working, so a line of public_names.txt may be added or extended, never lost.

`python -m tests.test_public_names` prints the list as the code has it.
"""

import argparse
import ast
import functools
import inspect
from pathlib import Path

import torch

import torch_mlu_cross
from torch_mlu_cross import bangpy_sim, cli, factor, tensor_orch
from torch_mlu_cross.factor.result import Rejected
from torch_mlu_cross.tensor_orch.logical.dry_run import Miss
from torch_mlu_cross.tensor_orch.physical import scripting

PINNED = Path(__file__).with_name("public_names.txt")
# Users get these from the package and never build them.
HANDED_OUT = {
    bangpy_sim.CoreCounts,
    bangpy_sim.Launch,
    factor.BlockRowMatrix,
    factor.Estimate,
    factor.Factors,
    factor.LinearSystem,
    factor.Preintegrated,
    factor.Result,
    factor.Values,
    factor.Variables,
    tensor_orch.CellError,
    tensor_orch.DryRun,
    tensor_orch.Function,
    tensor_orch.TensorNode,
}
# The items of `result.rejected` and `dry_run.cells`. Users unpack them, so their order is pinned.
ITEMS = [Rejected, Miss]
OPERATORS = {"__add__", "__sub__", "__call__", "__getitem__", "__len__", "__iter__", "__enter__"}


def public_objects():
    for module in (torch_mlu_cross, bangpy_sim, factor, tensor_orch):
        prefix = module.__name__.rpartition(".")[2]
        yield from ((f"{prefix}.{name}", getattr(module, name)) for name in module.__all__)
    # The scripts that users have saved import these.
    yield from ((f"{scripting.__name__}.{n}", getattr(scripting, n)) for n in ("restore", "stack"))


def attributes(cls):
    """Its fields, and what its methods set on `self`."""
    yield from inspect.get_annotations(cls)
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        match node:
            case ast.Attribute(value=ast.Name("self"), ctx=ast.Store()):
                yield node.attr


def members(cls):
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("torch_mlu_cross"):
            found |= dict.fromkeys(attributes(base)) | vars(base)
    return {n: found[n] for n in sorted(found) if not n.startswith("_") or n in OPERATORS}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def python_lines():
    for name, value in public_objects():
        if isinstance(value, factor.Manifold):
            yield f"{name} is a Manifold"
            continue
        if not inspect.isclass(value):
            yield name + signature(value)
            continue
        if issubclass(value, Exception):
            yield f"{name} is a {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            yield name + ("" if value in HANDED_OUT else signature(value))
        for member, raw in members(value).items():
            is_method = inspect.isfunction(raw) or isinstance(raw, classmethod)
            yield f"{name}.{member}" + (signature(getattr(value, member)) if is_method else "")


def item_lines():
    return (f"a {cls.__name__} is ({', '.join(cls._fields)})" for cls in ITEMS)


def command_lines():
    for name, module in cli.COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield f"torch-mlu-cross {name}"
        for action in parser._actions:
            words = [*(action.option_strings or [action.dest.upper()]), *(action.choices or ())]
            yield f"torch-mlu-cross {name} {' '.join(words)}"


def listing():
    schema = str(torch.ops.mlu.cross.default._schema)
    return [schema, *python_lines(), *item_lines(), *command_lines()]


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert listing() == PINNED.read_text("utf-8").splitlines()


def test_all_that_is_public_has_a_docstring():
    documented = dict(public_objects())
    for name, cls in public_objects():
        for member, raw in members(cls).items() if inspect.isclass(cls) else ():
            is_code = callable(raw) or isinstance(
                raw, classmethod | property | functools.cached_property
            )
            is_listed = f"    {member}: " in (cls.__doc__ or "")
            if is_code and member not in OPERATORS and not is_listed:
                documented[f"{name}.{member}"] = raw
    assert not [name for name, value in documented.items() if not value.__doc__]


if __name__ == "__main__":
    print("\n".join(listing()))
