"""The layout of `factor`, as docs/architecture.md draws it, and no circle of imports anywhere."""

import ast
import graphlib

import pytest

from .test_imports import PACKAGE, imports_of

FACTOR = PACKAGE / "factor"
# A row may import those below it.
ROWS = [
    {"__init__"},
    {"formats", "online"},
    {"graph", "result", "solve", "marginalization"},
    {"starts"},
    {"solver"},
    {"problem"},
    {"factors"},
    {"model"},
    {"pose"},
    {"manifolds"},
    {"compiler", "sparse"},
    {"copies", "errors", "tensors"},
]
DEPTH = {part: depth for depth, row in enumerate(ROWS) for part in row}


def files_imported_by(path):
    """The package's own files that a file names: a submodule, or else the module that has the name."""
    for name in imports_of(path):
        parts = name.split(".")
        while parts and parts[0] == PACKAGE.name:
            stem = PACKAGE.parent.joinpath(*parts)
            if found := [x for x in (stem.with_suffix(".py"), stem / "__init__.py") if x.exists()]:
                yield found[0]
                break
            parts.pop()


def part_of(path):
    return path.relative_to(FACTOR).parts[0].removesuffix(".py")


def test_no_files_import_each_other_in_a_circle():
    edges = {path: set(files_imported_by(path)) - {path} for path in PACKAGE.rglob("*.py")}
    assert FACTOR / "solve.py" in edges[FACTOR / "graph.py"], "an import inside a function counts"
    graphlib.TopologicalSorter(edges).prepare()


def test_each_row_of_factor_imports_only_those_below_it():
    assert {part_of(path) for path in FACTOR.rglob("*.py")} == set(DEPTH)
    upward = [
        (path, target)
        for path in FACTOR.rglob("*.py")
        for target in files_imported_by(path)
        if target.is_relative_to(FACTOR) and DEPTH[part_of(target)] < DEPTH[part_of(path)]
    ]
    assert not upward


@pytest.mark.parametrize(
    ("folder", "unknown"),
    [
        ("solver", "torch_mlu_cross.factor.factors"),
        ("problem", "torch_mlu_cross.factor.factors"),
        ("solver", "torch_mlu_cross.factor.pose"),
        ("sparse", "torch"),
        *(("compiler", f"torch_mlu_cross.factor.{part}") for part in ("sparse", "errors")),
    ],
)
def test_what_a_folder_must_not_know(folder, unknown):
    names = [name for path in (FACTOR / folder).rglob("*.py") for name in imports_of(path)]
    assert names and not [name for name in names if f"{name}.".startswith(f"{unknown}.")]


def test_an_underscore_attribute_is_used_only_in_the_file_that_defines_it():
    strangers = []
    for path in FACTOR.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        used = [n for n in nodes if isinstance(n, ast.Attribute) and n.attr.startswith("_")]
        own = {n.attr for n in used if getattr(n.value, "id", None) in ("self", "cls")}
        own |= {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        own |= {"_replace", "_fields"}  # A named tuple's, which are public.
        strangers += [(path.name, n.attr) for n in used if n.attr not in own and n.attr[1] != "_"]
    assert not strangers
