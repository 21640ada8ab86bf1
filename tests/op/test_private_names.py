"""torch's and Numba's private names have one home each, and the package outlives any of them."""

import ast
import importlib
import os
import pkgutil
import re
import sys
import traceback

import pytest
import torch

from ..support import ROOT, run_code
from .samples import assert_same_bits

PACKAGE = ROOT / "torch_mlu_cross"
PRIVATE = {
    "_torch_internals.py": r"torch(?!\.ops\.mlu)(\.\w+)*\._(?!_)",
    "_numba_internals.py": r"numba(\.\w+)*\.(_(?!_)|(core|np|cpython|misc)\b)",
}


def dotted_names(path):
    """What a file imports, and each attribute that it takes of those, spelt out in full."""
    nodes, imported = list(ast.walk(ast.parse(path.read_text("utf-8")))), {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    yield from imported.values()
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            yield f"{imported.get(first, first)}.{rest}"


def test_private_names_are_used_in_their_own_module_alone():
    users = {
        (path.name, home)
        for path in PACKAGE.rglob("*.py")
        for name in dotted_names(path)
        for home, pattern in PRIVATE.items()
        if re.match(pattern, name)
    }
    assert ("_numba_internals.py",) * 2 in users
    assert not {(user, home) for user, home in users if user != home}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_package_imports_and_is_right_without_each_of_torchs():
    from torch_mlu_cross import _torch_internals as internals

    late = ("torch._dynamo", "torch._inductor", "torch.utils")
    paths = [path for path in internals.PATHS.values() if not path.startswith(late)]
    run_code(f"from {__name__} import without_each; without_each({paths})")


def without_each(paths):
    """Imports the package in a child process for each path, while that name is gone."""
    importlib.import_module("torch._dynamo")  # Or else each child would.
    for path in paths:
        if (child := os.fork()) == 0:
            try:
                import_without(path)
                use_the_op()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0, path


def import_without(path):
    parent, _, name = path.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(parent)
    # torch itself needs the name, so it comes back once the package has found it missing.
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name, raising=False)
        patch.setitem(sys.modules, "numba", None)
        internals = importlib.import_module("torch_mlu_cross._torch_internals")
        (alias,) = (alias for alias, known in internals.PATHS.items() if known == path)
        assert name in internals.missing(alias)
    sys.modules["numba"] = None  # It would take most of this test's time to load.


def use_the_op():
    from torch_mlu_cross import BackendError, accelerate, cross, use_backend

    def results(f, a, b):
        yield f(a.detach(), b, 1)
        yield f(a.detach(), b, 1, out=torch.empty_like(b))
        yield torch.autograd.grad(f(a, b, 1).sum(), a)[0]
        yield torch.vmap(lambda x: f(x, b, 1))(a[None])

    for rows in (4, 2000):
        a, b = torch.randn(rows, 3, requires_grad=True), torch.randn(rows, 3)
        expected = list(results(torch.cross, a, b))
        for pair in zip(results(cross, a, b), expected, strict=True):
            assert_same_bits(*pair)
        with accelerate():
            assert_same_bits(torch.cross(a, b, 1), expected[0])
        with pytest.raises(RuntimeError, match="must match the size"):
            cross(a, b[1:], 1)
    with use_backend("bangpy-sim"), pytest.raises(BackendError, match=r"cannot take|has no torch"):
        cross(a.double(), b.double(), 1)


def test_the_kernel_runs_without_torchs_private_allocator(monkeypatch):
    from torch_mlu_cross import _torch_internals as internals
    from torch_mlu_cross import cross, use_backend

    monkeypatch.setitem(internals.PATHS, "empty_strided_cpu", "torch:gone")
    a, b = torch.randn(2, 50, 3)
    with use_backend("cpu"), torch.device("meta"):
        assert_same_bits(cross(a, b, 1), torch.cross(a, b, 1))


def test_without_torchs_pytrees_poses_work_and_a_sweep_says_why_not():
    run_code("""
        import pytest
        from torch_mlu_cross import _torch_internals
        _torch_internals.PATHS["pytree"] = "torch:gone"
        from torch_mlu_cross import factor, tensor_orch
        assert factor.Pose(0.0, [1, 2]).inverse().t.tolist() == [-1, -2]
        with pytest.raises(Exception, match="has no torch.gone"):
            tensor_orch.Runtime(cache=None).run(tensor_orch.define(lambda: [1])())
    """)


def test_without_a_name_that_fusion_needs_a_warning_says_which(monkeypatch):
    from torch_mlu_cross import _torch_internals as internals
    from torch_mlu_cross import integrations
    from torch_mlu_cross.integrations import inductor

    monkeypatch.setattr(inductor.dynamo, "SUPPORTED", True)
    for name in inductor._NEEDED:
        with monkeypatch.context() as patch, pytest.warns(match=r"not be fused.*no torch\.gone"):
            patch.setitem(internals.PATHS, name, "torch:gone")
            integrations._register("torch._inductor.lowering")


@pytest.mark.parametrize("module", ["caching", "ccallback", "registry"])
def test_the_kernel_compiles_without_each_of_numbas(monkeypatch, module):
    import builtins

    from torch_mlu_cross import cross, use_backend
    from torch_mlu_cross.backends.cpu import kernel

    real, built = builtins.__import__, []

    def hiding(name, scope=None, *rest, **keywords):
        if name == f"numba.core.{module}" and scope["__name__"].startswith("torch_mlu_cross"):
            raise ImportError(name)
        return real(name, scope, *rest, **keywords)

    def build(*variant, uncached=kernel.build.__wrapped__):
        built.append(uncached(*variant))
        return built[-1]

    monkeypatch.setattr(kernel, "build", build)
    monkeypatch.setattr(builtins, "__import__", hiding)
    a, b = torch.randn(2, 50, 3)
    with use_backend("cpu"):
        assert_same_bits(cross(a, b, 1), torch.cross(a, b, 1))
    assert built
    assert module != "registry" or os.uname().machine != "x86_64" or not kernel.converts_float16()
