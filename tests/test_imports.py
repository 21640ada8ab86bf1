"""Imports point one way, as docs/architecture.md draws them."""

import ast
import importlib.util
from pathlib import Path

import torch_mlu_cross

PACKAGE = Path(torch_mlu_cross.__file__).parent
# A part may import those in the rows below its own.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__", "factor", "tensor_orch", "benchmark"},
    {"functional", "acceleration"},
    {"ops"},
    {"autograd", "integrations"},
    {"shortcut"},
    {"backends"},
    {"_bangpy_kernel", "bangpy_sim", "_arguments"},
    {"_extras", "_jit", "_untraced", "_warn"},
    {"_numba_internals", "_reach", "_slots", "_sources", "_torch_internals", "_version"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imports_of(path):
    """The dotted name of all that a file imports, inside functions too."""
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_each_part_imports_only_the_parts_below_it():
    edges = set()
    for path in PACKAGE.rglob("*.py"):
        source = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            if top == "torch_mlu_cross":
                target = rest.partition(".")[0]
                edges.add((source, target if target in DEPTH else "__init__"))
        assert source in DEPTH, f"give {source} a place in LAYERS"
    assert ("factor", "ops") in edges
    assert not {(a, b) for a, b in edges if a != b and DEPTH[a] >= DEPTH[b]}


def test_the_physical_layer_of_sweeps_knows_no_dimensions():
    paths = (PACKAGE / "tensor_orch/physical").glob("*.py")
    names = [name for path in paths for name in imports_of(path)]
    assert names and not [name for name in names if ".tensor_orch.logical" in name]


def test_the_bangpy_kernel_imports_nothing_but_bangpy():
    assert {name.partition(".")[0] for name in imports_of(PACKAGE / "_bangpy_kernel.py")} == {
        "bangpy"
    }
